//! What ties an inode in an attached folder to the global file system: what is there, and what has changed since.

use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{InodeId, Name, Nanos, NodeId};

/// Past this many edited ranges, neighbours are joined, and the bytes between them are saved too.
const MAX_RANGES: usize = 512;

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub dir: InodeId,
    pub name: Name,
}

/// Names can be moved and linked only within one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub root: InodeId,
    pub writable: bool,
    /// Stands for the file system that holds the inode, which differs from the root's below a mount point.
    pub device: u32,
}

/// What the user has chosen for an attached folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// The job sees the folder at the source's own path, so symbolic links keep their text.
    pub in_place: bool,
    /// Patterns for the names that are never written back.
    pub scratch: Vec<String>,
}

/// What an inode becomes part of by getting a name in an attached folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    pub attachment: Attachment,
    pub is_scratch: bool,
    /// What is scratch below a directory may change with this name, even if the directory itself stays as it is.
    pub affects_below: bool,
}

/// Where the folder itself has something that is scratch. The pool reads from it, and never changes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScratchCopy {
    /// From the folder's top, when it was found.
    pub path: OsString,
    /// The nearest directory above it that is no scratch, and so takes it along when it is renamed. The last `depth`
    /// names of `path` lie below that.
    pub anchor: InodeId,
    pub depth: u32,
    /// How many of the file's hard links the pool has come across in scratch.
    pub links: u32,
}

impl ScratchCopy {
    pub fn below_anchor(&self) -> PathBuf {
        let names = Path::new(&self.path).iter();
        names.clone().skip(names.count().saturating_sub(self.depth as usize)).collect()
    }
}

/// How the target's own copy under a name is to count from now on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CopyChange {
    BecomesScratch(ScratchCopy),
    BecomesSaved,
}

/// Tells one state of a file on the global file system from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub mtime: Nanos,
    pub ctime: Nanos,
}

impl Stamp {
    /// Whether both show the same bytes, as far as can be told without reading them. Inode numbers are not compared,
    /// since some file systems make them up anew on each node.
    pub fn has_bytes_of(&self, other: &Self) -> bool {
        (self.size, self.mtime) == (other.size, other.mtime)
    }
}

/// Write-back works to make `saved` match the inode.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub attachment: Attachment,
    /// The attached folder's own path. Only its root has this.
    pub root_path: Option<OsString>,
    /// Only the root has these, and only if they are not the default.
    pub rules: Option<Arc<Rules>>,
    /// The inode's names in the mount that are no scratch, and those that are. Both are sorted.
    pub names: Vec<Place>,
    pub scratch_names: Vec<Place>,
    pub scratch_copy: Option<Box<ScratchCopy>>,
    pub saved: SavedState,
    /// What has been done to the bytes since the last save began.
    pub edits: Edits,
    /// The attributes that have been set since they were last saved.
    pub changed: Changed,
    /// A save that has begun, and whose end is not on record.
    pub saving: Option<Box<Saving>>,
    /// The inode was found on the global file system, not made in the pool. Only such a directory has whiteouts.
    pub imported: bool,
    /// The directory may have names at the source for which the pool has no entry yet.
    pub unlisted: bool,
    /// The directory has been moved, and its entries may lack an origin, or be wrong about which names are scratch.
    pub unadopted: bool,
    /// Counts how often it has been marked so, for an adoption to tell that it was overtaken.
    pub marks: u32,
    /// The nodes that have the file open for writing.
    pub writers: Vec<NodeId>,
}

/// What the global file system holds of an inode.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedState {
    /// Sorted, and without those that are scratch.
    pub names: Vec<Place>,
    pub stamp: Option<Stamp>,
    /// The inode's `version`, `size` and `ctime` when it was saved. The stamp's size is larger if others append too.
    pub version: u64,
    pub size: u64,
    pub ctime: Nanos,
    /// The file's hard links that the pool has not come across.
    pub other_links: u32,
}

impl SavedState {
    /// No inode has this version, so a file that is marked with it counts as unsaved.
    pub const NO_VERSION: u64 = u64::MAX;
}

/// The way from a file's saved bytes to its present ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edits {
    /// The smallest size to which the file was truncated.
    pub cut: Option<u64>,
    /// What was written or punched: sorted, and with gaps between them.
    pub ranges: Vec<Range<u64>>,
    /// Something was done other than appending with `O_APPEND`.
    pub overwrites: bool,
    /// How much of the file's end has been appended since then. Checkpoints do not keep this.
    pub appended_bytes: u64,
    /// A save that left no record may have made some of these edits already.
    pub in_doubt: bool,
}

impl Edits {
    /// For a file of which nothing saved can be used.
    pub fn everything() -> Self {
        let mut edits = Self { cut: Some(0), overwrites: true, ..Self::default() };
        edits.add([0..u64::MAX; 1]);
        edits
    }

    pub fn add(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.ranges.extend(ranges.into_iter().filter(|range| !range.is_empty()));
        self.ranges.sort_by_key(|range| range.start);
        self.join_within(0);
        if self.ranges.len() > MAX_RANGES {
            let mut gaps: Vec<_> = self.ranges.windows(2).map(|pair| pair[1].start - pair[0].end).collect();
            let surplus = self.ranges.len() - MAX_RANGES / 2;
            self.join_within(*gaps.select_nth_unstable(surplus).1);
        }
    }

    fn join_within(&mut self, gap: u64) {
        self.ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end.saturating_add(gap);
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
    }

    pub fn truncate(&mut self, size: u64) {
        self.cut = Some(self.cut.map_or(size, |cut| cut.min(size)));
        self.overwrite();
    }

    pub fn overwrite(&mut self) {
        (self.overwrites, self.appended_bytes) = (true, 0);
    }

    pub fn merge(&mut self, earlier: Self) {
        self.cut = self.cut.into_iter().chain(earlier.cut).min();
        self.appended_bytes += if self.overwrites { 0 } else { earlier.appended_bytes };
        self.overwrites |= earlier.overwrites;
        self.in_doubt |= earlier.in_doubt;
        self.add(earlier.ranges);
    }
}

/// Only these are forced on the target, so that the rest stay as the target or other jobs made them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changed {
    pub mode: bool,
    pub owner: bool,
    pub times: bool,
    /// Access control lists are among these.
    pub xattrs: bool,
}

impl Changed {
    pub const ALL: Self = Self { mode: true, owner: true, times: true, xattrs: true };
}

/// Is put on record before a file is written, so that whoever takes over can tell its traces from other jobs' work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saving {
    pub place: Place,
    pub edits: Edits,
    /// Those of the inode when the save began.
    pub version: u64,
    pub size: u64,
    pub mtime: Nanos,
}

impl Origin {
    pub fn mount_names(&self) -> impl Iterator<Item = &Place> {
        self.names.iter().chain(&self.scratch_names)
    }

    pub fn has_name(&self, place: &Place) -> bool {
        self.names.binary_search(place).is_ok() || self.scratch_names.binary_search(place).is_ok()
    }

    /// Whether it has names in the mount, and all of them are scratch.
    pub fn is_scratch(&self) -> bool {
        self.names.is_empty() && !self.scratch_names.is_empty()
    }

    /// How many of the file's links on the global file system the pool knows.
    pub fn known_links(&self) -> u32 {
        (self.saved.names.len() as u32 + self.scratch_copy.as_ref().map_or(0, |copy| copy.links)).max(1)
    }

    pub fn mark_unadopted(&mut self) {
        (self.unadopted, self.marks) = (true, self.marks.wrapping_add(1));
    }

    /// The names that the mount has given up, and the global file system still has.
    pub fn stale_names(&self) -> impl Iterator<Item = &Place> {
        self.saved.names.iter().filter(|name| self.names.binary_search(name).is_err())
    }

    /// The names that the global file system lacks.
    pub fn missing_names(&self) -> impl Iterator<Item = &Place> {
        self.names.iter().filter(|name| self.saved.names.binary_search(name).is_err())
    }

    /// Takes the save that has begun off the record, and leaves its edits to the next.
    pub fn abandon_save(&mut self, in_doubt: bool) {
        if let Some(saving) = self.saving.take() {
            self.edits.merge(Edits { in_doubt: in_doubt || saving.edits.in_doubt, ..saving.edits });
        }
    }
}
