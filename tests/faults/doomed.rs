//! Work that a node does just after it has been cut off, while its lease lasts. It may vanish, but must do no harm.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

const FILES: [&str; 3] = ["a", "b", "c"];
const BYTES: [u8; 5000] = [7; 5000];

pub struct Doomed {
    dir: PathBuf,
    open: File,
}

impl Doomed {
    /// Makes files whose records the node owns.
    pub fn prepare(mount: &Path) -> Self {
        let dir = tempfile::tempdir_in(mount).unwrap().keep();
        let make = |name| {
            let mut file = File::create(dir.join(name)).unwrap();
            file.write_all(&BYTES).and_then(|()| file.sync_all()).unwrap();
            file
        };
        let (open, _) = (make("open"), FILES.map(make));
        Self { dir, open }
    }

    /// Any of this may fail, if the lease has run out already.
    pub fn act(&mut self) -> std::io::Result<()> {
        self.open.write_all(&BYTES)?;
        drop(self.open.try_clone());
        for name in FILES {
            fs::remove_file(self.dir.join(name))?;
            // So that their bytes are not all freed in one go.
            sleep(Duration::from_millis(300));
        }
        Ok(())
    }

    /// Once the node has rejoined.
    pub fn check(self, acted: bool) {
        if acted && self.open.sync_all().is_ok() {
            assert_eq!(fs::read(self.dir.join("open")).unwrap().len(), 2 * BYTES.len(), "fsync hid a lost write");
        }
        for name in FILES {
            match fs::read(self.dir.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                read => assert_eq!(read.expect("a removal that was undone has freed the bytes"), BYTES),
            }
        }
    }
}
