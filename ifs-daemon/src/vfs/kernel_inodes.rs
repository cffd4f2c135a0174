//! The table of the inodes that the kernel knows. It is split by inode, so that calls on different files seldom meet.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::{InodeId, mix};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::open_file::{OpenFile, Pages};
use crate::runtime::clock::Instant;
use crate::runtime::{LockGuard, SharedLock};

const SHARDS: usize = 32;
/// A directory in which taking back a name had to wait gets no cached names for this long.
const CONTENDED_FOR: Duration = Duration::from_secs(10);
const MAX_OTHER_NAMES: usize = 64;

/// No thread holds two shards at once.
#[derive(Default)]
pub struct KernelInodes {
    shards: Box<[SharedLock<Shard>; SHARDS]>,
    /// When all that the kernel has cached expires.
    pub cached_until: AtomicU32,
}

/// An inode that the kernel has looked up. This is kept small, because there may be millions.
pub struct KernelInode {
    pub pages: Pages,
    /// When all that is cached of it expires, and when its names do, in hundredths of a second since the start.
    pub cached_until: u32,
    pub named_until: u32,
    pub lookups: u32,
    /// It has been told to drop the attributes, so it may not have the size that it was last given.
    pub was_recalled: bool,
    /// The name that the kernel has last been given for it.
    pub name: KnownName,
}

pub type KnownName = (InodeId, SmallVec<[u8; 16]>);

#[derive(Default)]
pub struct Shard {
    pub known: FxHashMap<InodeId, KernelInode>,
    /// Known inodes that can be in use without being open here: directories, FIFOs and the like.
    pub special: rustc_hash::FxHashSet<InodeId>,
    /// The earlier names of known files that have several.
    pub other_names: FxHashMap<InodeId, Vec<KnownName>>,
    pub open: FxHashMap<InodeId, (Arc<OpenFile>, u32)>,
    pub contended: FxHashMap<InodeId, Instant>,
    /// The directories that this node has changed at other nodes lately, and when.
    pub shared: FxHashMap<InodeId, Instant>,
}

impl Shard {
    pub fn pages(&self, id: InodeId) -> Pages {
        self.known.get(&id).map_or(Pages::NONE, |known| known.pages)
    }

    pub fn set_pages(&mut self, id: InodeId, pages: Pages) {
        self.known.get_mut(&id).into_iter().for_each(|known| known.pages = pages);
    }

    pub fn note_name(&mut self, id: InodeId, dir: InodeId, name: &[u8], has_others: bool) {
        let is_news = |known: &&mut KernelInode| !name.is_empty() && (known.name.0, &*known.name.1) != (dir, name);
        let Some(known) = self.known.get_mut(&id).filter(is_news) else { return };
        let earlier = std::mem::replace(&mut known.name, (dir, name.into()));
        if (has_others || self.other_names.contains_key(&id)) && !earlier.1.is_empty() {
            let others = self.other_names.entry(id).or_default();
            others.extend((others.len() < MAX_OTHER_NAMES && !others.contains(&earlier)).then_some(earlier));
        }
    }

    /// Tells whether other nodes are likely to want the directory's names back soon.
    pub fn is_fought_over(&self, dir: InodeId) -> bool {
        self.contended.contains_key(&dir) || self.shared.contains_key(&dir)
    }

    pub fn shrink(&mut self) {
        self.contended.retain(|_, since| since.elapsed() < CONTENDED_FOR);
        self.shared.retain(|_, since| since.elapsed() < CONTENDED_FOR);
        if self.known.capacity() > 4 * self.known.len() + 128 {
            self.known.shrink_to_fit();
            self.special.shrink_to_fit();
        }
    }
}

impl KernelInodes {
    /// Locks the shard that has all about this inode.
    pub fn of(&self, id: InodeId) -> LockGuard<'_, Shard> {
        self.shards[mix(id.0) as usize % SHARDS].lock()
    }

    /// Locks one shard after another.
    pub fn shards(&self) -> impl Iterator<Item = LockGuard<'_, Shard>> {
        self.shards.iter().map(SharedLock::lock)
    }

    pub fn waited(&self) -> Duration {
        self.shards.iter().map(SharedLock::waited).sum()
    }

    pub fn path_in(&self, mut dir: InodeId, name: &[u8]) -> Option<PathBuf> {
        let mut names = SmallVec::<[_; 16]>::from_elem(SmallVec::from(name), 1);
        while dir != InodeId::ROOT && names.len() <= MAX_DEPTH {
            let (above, name) = self.of(dir).known.get(&dir)?.name.clone();
            names.push(name);
            dir = above;
        }
        (dir == InodeId::ROOT && !name.is_empty()).then(|| names.iter().rev().map(|it| OsStr::from_bytes(it)).collect())
    }

    pub fn paths_of(&self, id: InodeId) -> Option<SmallVec<[PathBuf; 1]>> {
        let (name, others) = {
            let shard = self.of(id);
            (shard.known.get(&id)?.name.clone(), shard.other_names.get(&id).cloned().unwrap_or_default())
        };
        let paths = [&name].into_iter().chain(&others).filter_map(|(dir, name)| self.path_in(*dir, name));
        Some(SmallVec::from_iter(paths)).filter(|paths| !paths.is_empty() && others.len() < MAX_OTHER_NAMES)
    }
}
