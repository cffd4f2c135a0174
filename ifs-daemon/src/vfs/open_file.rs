//! The state of open files: what each `open` has for itself, and what all opens of one file on this node share.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use ifs_proto::{Error, Extent, Inode, InodeId, Lock, Nanos, NodeId, Result};
use parking_lot::Mutex;

use super::Vfs;
use crate::runtime::clock::Instant;
use crate::transfer::{Cursor, WriteBuffer};

/// What all of this node's descriptors of one file share.
#[derive(Default)]
pub struct OpenFile {
    pub id: InodeId,
    pub unpublished: tokio::sync::Mutex<Option<Unpublished>>,
    pub holders: Mutex<Vec<LockOwner>>,
    /// This is held while the locks of an owner that has ended are freed. A new owner waits for it.
    pub unlocking: tokio::sync::Mutex<()>,
    /// This node's id when the file was written or locked, or 0. If the id has changed since, the node was fenced, and
    /// even published writes may have been lost.
    pub member: AtomicU32,
    /// Writes or locks were lost, so its descriptors give EIO.
    pub broken: AtomicBool,
    /// Some write has been appended only because its descriptor shares an offset with other nodes.
    pub shares_offset: AtomicBool,
    /// Some descriptor appends through a view that is not the newest, which then does not grow with it.
    pub has_earlier_view: AtomicBool,
    /// This is held while its view is brought up to date.
    pub catching_up: tokio::sync::Mutex<()>,
    /// The view through which it was opened has been withdrawn already.
    pub is_given_up: AtomicBool,
    pub writers: AtomicU32,
    /// A job is waiting to publish its writes unasked.
    pub is_queued: AtomicBool,
    /// This is held while the inode's owner is told that this node writes to the file, or no longer does. The kernel
    /// reports a last close late, and that must not undo the next open.
    pub announcing: tokio::sync::Mutex<()>,
    /// These count the opens that can use the page cache, and those of them that can map the file writably.
    pub cachers: AtomicU32,
    pub mappers: AtomicU32,
    /// The kernel may have pages of it. It has none for as long as its descriptors are direct ones that nobody maps.
    pub has_pages: AtomicBool,
    /// The direct write that is waiting for the kernel to drop its pages, with its offset.
    pub direct_write: Mutex<Option<(u64, Vec<u8>)>>,
    /// Where the kernel buffers writes, this is held while this node changes the file's bytes or size at its owner.
    pub changing: tokio::sync::Mutex<()>,
    /// Counts the opens by which it runs as a program.
    pub runners: AtomicU32,
    /// Counts the calls on this node that have set the file's size.
    pub resizes: AtomicU32,
}

/// Counts as a use of the inode for as long as it lives.
pub struct Opened {
    pub vfs: Arc<Vfs>,
    pub file: Arc<OpenFile>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let mut shard = self.vfs.kernel_inodes.of(self.file.id);
        let Some((_, count)) = shard.open.get_mut(&self.file.id) else { return };
        *count -= 1;
        if *count == 0 {
            let last = shard.open.remove(&self.file.id);
            drop(shard);
            drop(last);
        }
    }
}

/// One `open` of a file, which all duplicates of its descriptor share.
pub struct Handle {
    pub(super) opened: Opened,
    pub(super) writes: bool,
    pub(super) runs: bool,
    pub(crate) found: Found,
    /// Its reads and writes bypass the page cache.
    pub direct: bool,
    /// It can use the page cache, if only through a mapping.
    pub(super) caches: bool,
    /// The kernel's pages were current when it was opened, and so are kept.
    pub keeps_pages: bool,
    /// What the pages will show once the kernel has finished this open, which drops them.
    pub(super) pages_after: Mutex<Option<Pages>>,
    pub(super) cursor: Mutex<Cursor>,
    /// How far its pages have been dropped, for as long as it may be the first pass over a large file.
    pub(super) dropped_to: Mutex<Option<u64>>,
    pub(super) shared_offset: Mutex<Option<SharedOffset>>,
}

/// A file as an open has found it.
#[derive(Clone, Copy)]
pub struct Found {
    pub inode: InodeId,
    pub version: u64,
    pub is_empty: bool,
}

/// The state of a descriptor that shares its offset with some on other nodes.
#[derive(Clone, Copy)]
pub struct SharedOffset {
    /// Where its furthest write has ended, by the kernel's count.
    pub end: u64,
    /// It holds while the file's count is this.
    pub resizes: u32,
}

impl Handle {
    pub(super) fn file(&self) -> &OpenFile {
        &self.opened.file
    }

    /// Tells this open from all others that exist at the same time.
    pub(super) fn token(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = &AtomicU32> {
        let file = self.file();
        let counts = [
            (&file.writers, self.writes),
            (&file.cachers, self.caches),
            (&file.mappers, self.writes && self.caches),
            (&file.runners, self.runs),
        ];
        counts.into_iter().filter(|count| count.1).map(|count| count.0)
    }
}

impl OpenFile {
    /// Fails if writes or locks were lost, as they are when the node has been fenced since.
    pub fn check(&self, me: NodeId) -> Result<()> {
        if ![0, me.0].contains(&self.member.load(SeqCst)) {
            self.broken.store(true, SeqCst);
        }
        if self.broken.load(SeqCst) { Err(Error::Fenced) } else { Ok(()) }
    }
}

pub struct Unpublished {
    pub buffer: WriteBuffer,
    /// Appended records get their offset when they are published, at the file's end as it is then. Several nodes can
    /// thus append without waiting for each other, and no record is torn.
    pub append: bool,
    /// Some of it is whole pages that the kernel has written back.
    pub has_pages: bool,
    pub written: Nanos,
    pub begun: Instant,
    pub unfinished: Option<Unfinished>,
}

/// The last bytes that were appended, if they may be only the start of a record. The kernel splits a write that goes
/// through the page cache after its first page, unless that is cached.
#[derive(Clone, Copy)]
pub struct Unfinished {
    pub len: u64,
    /// The open that wrote them, and when.
    pub handle: usize,
    pub at: Instant,
}

impl Unpublished {
    /// Returns the first of its extents within `range` of the file, as things stand.
    pub fn first_in(&self, inode: &Inode, range: Range<u64>) -> Option<Extent> {
        let shift = if self.append { inode.size } else { 0 };
        let found = self.buffer.first_in(range.start.saturating_sub(shift)..range.end.saturating_sub(shift))?;
        Some(Extent { offset: found.offset + shift, ..found })
    }

    pub fn size(&self, inode: &Inode) -> u64 {
        if self.append { inode.size + self.buffer.end() } else { inode.size.max(self.buffer.end()) }
    }
}

/// An owner that may have locks on the file, and the open through which it took them.
pub struct LockOwner {
    pub owner: u64,
    pub flock: bool,
    pub handle: usize,
    /// The ranges that were last locked through this open.
    pub ranges: Vec<Lock>,
}

impl LockOwner {
    pub fn owns(&self, lock: &Lock) -> bool {
        (self.owner, self.flock) == (lock.owner, lock.flock)
    }
}

/// The version of a file that the kernel's cached pages show.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub struct Pages(u64);

impl Pages {
    pub const NONE: Self = Self(u64::MAX);
    pub const STALE: Self = Self(u64::MAX - 1);

    pub fn of(version: u64) -> Self {
        Self(version)
    }
}
