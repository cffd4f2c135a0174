//! The record of a file, directory or link.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Attachment, Error, Hints, InodeId, Layout, Name, Nanos, Origin, PartId, Result, Rules, hash_bytes};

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

/// The fields that most inodes lack, which are boxed to keep those small.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extra {
    pub xattrs: BTreeMap<Name, Box<[u8]>>,
    pub hints: Hints,
    pub origin: Option<Origin>,
}

impl Inode {
    pub fn new(mode: u32, uid: u32, gid: u32, body: Body, now: Nanos) -> Self {
        let size = if let Body::Symlink(target) = &body { target.len() as u64 } else { 0 };
        let (atime, mtime, ctime, mtime_set) = (now, now, now, now);
        Self { mode, uid, gid, links: 1, size, atime, mtime, ctime, mtime_set, version: 0, body, extra: None }
    }

    /// Estimates how much larger it is on the wire than the smallest.
    pub fn weight(&self) -> usize {
        self.layout().map_or(0, |layout| 32 * (layout.extents.len() + layout.segments.len()))
            + self.xattrs().map(|(name, value)| name.len() + value.len()).sum::<usize>()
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

    /// Answers `SEEK_DATA`, or else `SEEK_HOLE`.
    pub fn seek(&self, offset: u64, to_data: bool) -> Result<u64> {
        let layout = self.layout()?;
        let found = match to_data {
            true => layout.slice(offset..u64::MAX).next().map(|extent| extent.offset),
            false => Some(layout.next_hole(offset)),
        };
        found.filter(|_| offset < self.size).ok_or(Error::PastEnd)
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

    pub fn xattr(&self, name: &[u8]) -> Option<&[u8]> {
        Some(self.extra.as_ref()?.xattrs.get(name)?)
    }

    pub fn xattrs(&self) -> impl Iterator<Item = (&Name, &Box<[u8]>)> {
        self.extra.iter().flat_map(|extra| &extra.xattrs)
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

    pub fn rules(&self) -> Option<&Rules> {
        self.origin()?.rules.as_deref()
    }

    /// Whether this is a directory that may have names at its source for which the pool has no entry.
    pub fn is_unlisted(&self) -> bool {
        self.links > 0 && self.origin().is_some_and(|origin| origin.unlisted)
    }

    pub fn has_source_bytes(&self) -> bool {
        self.layout().is_ok_and(|layout| layout.segments.iter().any(|segment| segment.is_source()))
    }

    /// Whether write-back has work to do for it.
    pub fn is_unsaved(&self) -> bool {
        let Some(origin) = self.origin().filter(|origin| origin.attachment.writable) else { return false };
        let shown = !origin.names.is_empty() || origin.root_path.is_some();
        let differs = shown && origin.saved.ctime != self.ctime || origin.unadopted && (shown || origin.is_scratch());
        differs || origin.names != origin.saved.names || origin.saving.is_some()
    }

    /// Whether this is scratch that the folder itself holds, and that the job has done nothing to.
    pub fn is_untouched_scratch(&self) -> bool {
        self.origin().is_some_and(|origin| {
            let is_only_there = origin.scratch_copy.is_some() && origin.saved.names.is_empty();
            origin.is_scratch() && is_only_there && origin.saved.ctime == self.ctime
        })
    }

    /// Whether the global file system holds this regular file's bytes as they are now.
    pub fn is_data_saved(&self) -> bool {
        let saved = self.origin().map(|origin| &origin.saved);
        matches!(self.body, Body::File(_))
            && saved.is_some_and(|saved| {
                let same_size = saved.stamp.is_some_and(|stamp| stamp.size == self.size);
                same_size && !saved.names.is_empty() && saved.version == self.version
            })
    }
}
