//! The folder for a reduction's intermediates. It is locked while in use, so the next reduction can clear away one
//! whose owner was killed.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

const PREFIX: &str = ".ifs-reduce-";
const LOCK: &str = "lock";

pub struct Scratch {
    pub path: PathBuf,
    _lock: File,
}

impl Scratch {
    /// Makes the folder at the top of the pool, where nothing is written back.
    pub fn new(mount: &Path) -> Result<Self> {
        for entry in
            fs::read_dir(mount)?.flatten().filter(|entry| entry.file_name().as_bytes().starts_with(PREFIX.as_bytes()))
        {
            if File::open(entry.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let made = tempfile::Builder::new().prefix(PREFIX).tempdir_in(mount);
        let dir = made.context("cannot make a folder for intermediates")?;
        // The lock gets its name only once it is held.
        let lock = tempfile::NamedTempFile::new_in(&dir)?;
        lock.as_file().lock()?;
        Ok(Self { _lock: lock.persist(dir.path().join(LOCK))?, path: dir.keep() })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A combiner that is being killed may still create a file.
        for _ in (0..20).take_while(|_| fs::remove_dir_all(&self.path).is_err() && self.path.exists()) {
            thread::sleep(Duration::from_millis(100));
        }
    }
}
