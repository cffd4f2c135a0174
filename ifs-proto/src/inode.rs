//! The record of a file, directory or link.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::{Error, Hints, InodeId, Layout, Nanos, NodeId, PartId, Result, hash_bytes};

pub type Name = Box<[u8]>;
/// Without the weak count of the standard `Arc`, a small file's inode takes the allocator's next size down.
pub type SharedInode = triomphe::Arc<Inode>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    /// Type and permissions, as in `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Names that lead here. At 0 the inode is an orphan, freed once no node uses it.
    pub links: u32,
    pub size: u64,
    pub atime: Nanos,
    pub mtime: Nanos,
    pub ctime: Nanos,
    /// When `mtime` was last given a value, so that an earlier write that is published later leaves it alone.
    pub mtime_set: Nanos,
    /// Changes whenever the bytes do.
    pub version: u64,
    pub body: Body,
    pub extra: Option<Box<Extra>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    File(Layout),
    Directory { parent: InodeId, home: Option<Box<Home>> },
    Symlink(Box<[u8]>),
    Special { device: u32 },
}

/// Where a directory's entries and times live. It gets one when its first entry is made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    /// Holds the times, and the entries until a split.
    pub head: PartId,
    /// After a split: each part with the lowest name hash that it holds, ascending from 0.
    pub shards: Vec<(u64, PartId)>,
}

impl Home {
    pub fn part_for(&self, name: &[u8]) -> PartId {
        if self.shards.is_empty() {
            return self.head;
        }
        let hash = hash_bytes(name);
        self.shards[self.shards.partition_point(|shard| shard.0 <= hash).saturating_sub(1)].1
    }

    pub fn parts(&self) -> impl Iterator<Item = PartId> {
        std::iter::once(self.head).chain(self.shards.iter().map(|shard| shard.1))
    }
}

/// What most inodes lack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extra {
    pub xattrs: BTreeMap<Name, Box<[u8]>>,
    pub hints: Hints,
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub dir: InodeId,
    pub name: Name,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub root: InodeId,
    pub writable: bool,
}

/// Tells one state of a file on the global file system from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub mtime: Nanos,
    pub ctime: Nanos,
}

/// Ties an inode in an attached folder to the global file system. Write-back works to make `saved` match the inode.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub attachment: Attachment,
    /// The attached folder's own path, on its root alone.
    pub root_path: Option<OsString>,
    /// Its names in the mount.
    pub names: Vec<Place>,
    pub saved: SavedState,
    /// A directory whose entries have not been read from the source yet.
    pub unlisted: bool,
    /// A directory that was moved in, whose entries have no origin yet.
    pub unadopted: bool,
    /// A node that has the file open for writing.
    pub writer: Option<NodeId>,
}

/// What the global file system holds of an inode.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedState {
    pub names: Vec<Place>,
    pub stamp: Option<Stamp>,
    /// The inode's `version` and `ctime` when it was saved.
    pub version: u64,
    pub ctime: Nanos,
}

impl Inode {
    pub fn new(mode: u32, uid: u32, gid: u32, body: Body, now: Nanos) -> Self {
        let size = if let Body::Symlink(target) = &body { target.len() as u64 } else { 0 };
        let (atime, mtime, ctime, mtime_set) = (now, now, now, now);
        Self { mode, uid, gid, links: 1, size, atime, mtime, ctime, mtime_set, version: 0, body, extra: None }
    }

    pub fn is_dir(&self) -> bool {
        matches!(self.body, Body::Directory { .. })
    }

    pub fn layout(&self) -> Result<&Layout> {
        match &self.body {
            Body::File(layout) => Ok(layout),
            Body::Directory { .. } => Err(Error::IsDirectory),
            _ => Err(Error::Invalid),
        }
    }

    pub fn parent(&self) -> Result<InodeId> {
        if let Body::Directory { parent, .. } = self.body { Ok(parent) } else { Err(Error::NotDirectory) }
    }

    pub fn home(&self) -> Result<Option<&Home>> {
        if let Body::Directory { home, .. } = &self.body { Ok(home.as_deref()) } else { Err(Error::NotDirectory) }
    }

    pub fn hints(&self) -> &Hints {
        self.extra.as_ref().map_or(&Hints::NONE, |extra| &extra.hints)
    }

    pub fn origin(&self) -> Option<&Origin> {
        self.extra.as_ref()?.origin.as_ref()
    }

    pub fn origin_mut(&mut self) -> Option<&mut Origin> {
        self.extra.as_mut()?.origin.as_mut()
    }

    pub fn extra_mut(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    pub fn attachment(&self) -> Option<Attachment> {
        self.origin().map(|origin| origin.attachment)
    }

    pub fn is_attachment_root(&self) -> bool {
        self.origin().is_some_and(|origin| origin.root_path.is_some())
    }

    pub fn has_source_bytes(&self) -> bool {
        self.layout().is_ok_and(|layout| layout.segments.iter().any(|segment| segment.is_source()))
    }

    /// Whether write-back has work to do for it.
    pub fn is_unsaved(&self) -> bool {
        let Some(origin) = self.origin().filter(|origin| origin.attachment.writable) else { return false };
        let shown = !origin.names.is_empty() || origin.root_path.is_some();
        origin.names != origin.saved.names || shown && (origin.saved.ctime != self.ctime || origin.unadopted)
    }

    /// Whether the global file system holds this regular file's bytes as they are now.
    pub fn is_data_saved(&self) -> bool {
        let saved = self.origin().map(|origin| &origin.saved);
        matches!(self.body, Body::File(_))
            && saved
                .is_some_and(|saved| saved.stamp.is_some() && !saved.names.is_empty() && saved.version == self.version)
    }
}
