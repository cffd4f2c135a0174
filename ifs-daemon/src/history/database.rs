//! This node's share of the history, in sled. No other module knows of sled. Everything here blocks.
//!
//! The database's folder is removed as soon as it is open, so nothing is left of it however the daemon ends. sled needs
//! that folder only for pages of over a quarter of a segment, which the limit on an entry's size rules out.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Context;
use bytes::Bytes;
use ifs_proto::{Error, Result};

pub const MAX_ENTRY_BYTES: usize = 6 << 10;
const SEGMENT_BYTES: usize = 1 << 20;
/// The kernel caches the file. sled keeps several times this all the same, since it evicts in batches.
const CACHE_BYTES: u64 = 256 << 10;
/// The entries take no more than this, nor more than this share of the disk's free space. sled's file is larger.
const MAX_BYTES: u64 = 8 << 30;
const DISK_SHARE: u64 = 16;

pub type Entry = (Bytes, Bytes);

pub struct Database {
    dir: PathBuf,
    /// It is opened for the first entry, so that a pool without tasks pays nothing.
    opened: OnceLock<Result<Opened>>,
}

struct Opened {
    tree: sled::Db,
    room_bytes: AtomicU64,
}

impl Database {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, opened: OnceLock::new() }
    }

    fn open(&self) -> anyhow::Result<Opened> {
        let folder = tempfile::Builder::new().prefix("ifs-history-").tempdir_in(&self.dir)?;
        let config = sled::Config::new().path(folder.path()).temporary(true).flush_every_ms(None);
        let tree = config.segment_size(SEGMENT_BYTES).cache_capacity(CACHE_BYTES).open()?;
        let disk = rustix::fs::statvfs(folder.path())?;
        Ok(Opened { tree, room_bytes: MAX_BYTES.min(disk.f_bavail * disk.f_frsize / DISK_SHARE).into() })
    }

    fn tree(&self) -> Option<&sled::Db> {
        Some(&self.opened.get()?.as_ref().ok()?.tree)
    }

    pub fn is_empty(&self) -> bool {
        self.tree().is_none()
    }

    pub fn insert(&self, entries: &[Entry]) -> Result<()> {
        let open = || self.open().with_context(|| format!("{:?}", self.dir)).map_err(Error::failed);
        let Opened { tree, room_bytes } = self.opened.get_or_init(open).as_ref().map_err(Error::clone)?;
        for (key, value) in entries {
            let bytes = Some(key.len() + value.len()).filter(|&it| it <= MAX_ENTRY_BYTES).ok_or(Error::TooBig)?;
            let taken = room_bytes.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(bytes as u64));
            taken.map_err(|_| Error::Failed(format!("they have filled their share of {:?}", self.dir)))?;
            if tree.insert(key, &**value).map_err(Error::failed)?.is_some() {
                room_bytes.fetch_add(bytes as u64, Relaxed);
            }
        }
        Ok(())
    }

    pub fn get(&self, key: &[u8]) -> Option<Bytes> {
        Some(Bytes::copy_from_slice(&self.tree()?.get(key).ok()??))
    }

    pub fn range(&self, keys: RangeInclusive<Bytes>) -> impl DoubleEndedIterator<Item = Result<Entry>> + use<> {
        let entry = |(key, value): (sled::IVec, sled::IVec)| (Bytes::copy_from_slice(&key), value.to_vec().into());
        let found = self.tree().map(|tree| tree.range(keys));
        found.into_iter().flatten().map(move |found| found.map(entry).map_err(Error::failed))
    }
}
