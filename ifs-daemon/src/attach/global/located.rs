//! Where the global file system has an inode, and whether it has it as scratch.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ifs_proto::scratch::Patterns;
use ifs_proto::{InodeId, Place, ScratchCopy};

use super::path::GlobalPath;

#[derive(PartialEq)]
pub struct Located {
    pub path: GlobalPath,
    /// The same from the attached folder's top.
    pub inside: PathBuf,
    /// Write-back is about to rename it, or a directory above it.
    pub is_moving: bool,
    /// For scratch, its anchor and its depth below that.
    pub(super) anchor: Option<(InodeId, u32)>,
}

impl Located {
    pub(super) fn at_top(path: GlobalPath) -> Self {
        Self { path, inside: PathBuf::new(), is_moving: false, anchor: None }
    }

    pub(super) fn descend(mut self, below: &Path) -> Self {
        if below != Path::new("") {
            self.path = self.path.join(below.as_os_str().as_bytes());
            self.inside.push(below);
            self.anchor.iter_mut().for_each(|anchor| anchor.1 += below.iter().count() as u32);
        }
        self
    }

    /// Whether this is the folder's own scratch, which must not be changed.
    pub fn is_scratch(&self) -> bool {
        self.anchor.is_some()
    }

    /// Whether the same holds for a name in this directory. `in_mount` says whether the mount has the name as scratch.
    /// The two differ while a rename of the directory is pending.
    pub fn holds_as_scratch(&self, patterns: Option<&Patterns>, name: &[u8], is_dir: bool, in_mount: bool) -> bool {
        let matches = |patterns: &Patterns| patterns.match_path(&self.inside.join(OsStr::from_bytes(name)), is_dir);
        self.is_scratch() || in_mount && patterns.is_some_and(matches)
    }

    /// The record for scratch that has this name in this directory.
    pub fn copy_of(&self, place: &Place) -> ScratchCopy {
        let (anchor, depth) = self.anchor.unwrap_or((place.dir, 0));
        ScratchCopy {
            path: self.inside.join(OsStr::from_bytes(&place.name)).into(),
            anchor,
            depth: depth + 1,
            links: 1,
        }
    }
}
