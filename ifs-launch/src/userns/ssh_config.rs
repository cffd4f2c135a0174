//! Keeps ssh working inside a user namespace.
//!
//! There root's files seem to belong to nobody, and ssh refuses an included file that belongs neither to root nor to the
//! user. RHEL and Ubuntu ship such files. So each is covered, in the namespace alone, by a copy that the user owns.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::mount::{self, MountFlags, UnmountFlags};

const SYSTEM_CONFIG: &str = "/etc/ssh/ssh_config";
/// The copies are made on a file system that is mounted here for a moment.
const STAGE: &str = "/dev/shm";

/// The files that ssh accepts outside the namespace and would refuse inside, with their text.
#[derive(Default)]
pub struct RootsFiles(BTreeMap<PathBuf, Vec<u8>>);

impl RootsFiles {
    /// Call this before the namespace is entered, while owners can still be told apart.
    pub fn read() -> Self {
        let (mut found, home) = (Self::default(), crate::machine::home().unwrap_or_default());
        let mut pending =
            vec![(PathBuf::from(SYSTEM_CONFIG), "/etc/ssh".into()), (home.join(".ssh/config"), home.join(".ssh"))];
        let mut seen = Vec::new();
        while let Some((file, base)) = pending.pop() {
            let Some(file) = file.canonicalize().ok().filter(|file| file.is_file() && !seen.contains(file)) else {
                continue;
            };
            let (Ok(info), Ok(text)) = (file.metadata(), fs::read(&file)) else { continue };
            for pattern in includes(&String::from_utf8_lossy(&text)) {
                let pattern = pattern.strip_prefix("~/").map_or(Path::join(&base, &pattern), |rest| home.join(rest));
                let matches = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
                pending.extend(matches.map(|included| (included, base.clone())));
            }
            // ssh does not check the system's main file.
            if info.uid() == 0 && info.mode() & 0o022 == 0 && file != Path::new(SYSTEM_CONFIG) {
                found.0.insert(file.clone(), text);
            }
            seen.push(file);
        }
        found
    }

    /// Call this inside the new mount namespace.
    pub fn cover(&self) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        mount::mount("tmpfs", STAGE, "tmpfs", MountFlags::empty(), None)?;
        let covered = self.0.iter().enumerate().try_for_each(|(index, (file, text))| {
            let copy = Path::new(STAGE).join(index.to_string());
            File::options().write(true).create_new(true).mode(0o444).open(&copy)?.write_all(text)?;
            io::Result::Ok(mount::mount_bind(&copy, file)?)
        });
        mount::unmount(STAGE, UnmountFlags::DETACH)?;
        covered
    }
}

/// Lists the patterns of the `Include` lines.
fn includes(config: &str) -> Vec<String> {
    let patterns = |line: &str| {
        let (keyword, rest) = line.trim().split_once([' ', '\t', '='])?;
        keyword.eq_ignore_ascii_case("include").then(|| shlex::split(rest.trim_start_matches([' ', '\t', '='])))?
    };
    config.lines().filter_map(patterns).flatten().collect()
}

#[test]
fn finds_includes_however_they_are_written() {
    let config = "Include a/*.conf\r\n  include = \"b c\" d # e\n#Include f\nHost include\nINCLUDE\t~/g\n";
    assert_eq!(includes(config), ["a/*.conf", "b c", "d", "~/g"]);
}
