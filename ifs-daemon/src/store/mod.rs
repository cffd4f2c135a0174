//! This node's chunks of file data, in a RAM tier and an optional SSD tier.
//!
//! Every read is checked against the chunk's sum, here or by the node that it is sent to. A damaged chunk then reads as a
//! missing one. A chunk is visible only once it has been written whole, and it is missing for a moment while its writer
//! overwrites it in place. Only cached copies are evicted to make room.
//!
//! Worker threads take the cell map's lock, so once the store is open, no I/O happens under that lock.

mod cell_map;
mod cells;
mod folder;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use ifs_proto::control::TierSpace;
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::messages::Sum;
use ifs_proto::{ChunkId, Error, InodeId, Result, SegmentId, StoreId, Tier};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::config::Config;
use crate::runtime::clock::Instant;
use crate::runtime::{Runtime, SharedLock};
use crate::stats::Stats;
pub use cell_map::Retention;
use cell_map::{CellMap, CellRef, TierUsage};
use cells::{Cells, Tag};
use folder::{Folder, Label};

/// In a checkpoint, each chunk comes after a sum of this length.
pub const PACKED_SUM_BYTES: usize = blake3::OUT_LEN;

/// A chunk's bytes, known to match the sum.
#[derive(Clone)]
pub struct Chunk {
    pub bytes: Bytes,
    pub sum: Sum,
}

impl Chunk {
    pub fn new(bytes: Bytes) -> Self {
        Self { sum: sum_of(&bytes), bytes }
    }

    /// Takes a chunk as checkpoints store it, after its BLAKE3 sum.
    pub fn unpacked(mut packed: Bytes) -> Option<Self> {
        let sum = packed.split_to(PACKED_SUM_BYTES);
        (blake3::hash(&packed) == sum[..]).then(|| Self::new(packed))
    }

    pub fn checked(bytes: Bytes, sum: Sum) -> Result<Self> {
        Some(Self::new(bytes)).filter(|chunk| chunk.sum == sum).ok_or_else(|| Error::failed("a chunk is damaged"))
    }
}

/// It has to find damage and not forgery, and every read and write pays for it, so it is no cryptographic hash.
pub fn sum_of(bytes: &[u8]) -> Sum {
    twox_hash::XxHash3_128::oneshot(bytes).to_le_bytes()
}

/// What happened to chunks without the layers above asking for it.
#[derive(Default)]
struct Losses {
    evicted: FxHashSet<InodeId>,
    /// Held chunks that failed their check.
    damaged: BTreeSet<(InodeId, SegmentId)>,
}

pub struct Store {
    /// This is set while the node is being drained. The store then takes only cached copies.
    pub closed: AtomicBool,
    tiers: Vec<Cells>,
    cell_map: SharedLock<CellMap>,
    losses: Mutex<Losses>,
    label: Label,
    stats: Arc<Stats>,
}

impl Store {
    /// Opens the tiers, and finds the chunks that a daemon of this name held in this pool, if it left any.
    pub async fn open(runtime: &Arc<Runtime>, config: Config, pool: u64, stats: Arc<Stats>) -> anyhow::Result<Self> {
        for tier in [Some(&config.ram), config.ssd.as_ref()].into_iter().flatten() {
            folder::sweep(runtime, tier.dir.clone(), pool).await?;
        }
        runtime.jobs.blocking("store.open", move || Self::open_tiers(&config, pool, stats)).await?
    }

    fn open_tiers(config: &Config, pool: u64, stats: Arc<Stats>) -> anyhow::Result<Self> {
        let mut label = Label { pool_dir: config.pool_dir.clone().into(), pool, store: None };
        let (mut tiers, mut cell_map) = (Vec::<Cells>::new(), CellMap::default());
        for (name, tier) in [("ram", Some(&config.ram)), ("ssd", config.ssd.as_ref())] {
            let Some(tier) = tier else { continue };
            let opened = match config.unnamed_store {
                true => Folder::unnamed(&tier.dir).map(|folder| (folder, None)),
                false => Folder::open(&tier.dir, name, &config.name, &label),
            };
            let opened = opened.and_then(|(folder, store)| {
                label.store = label.store.or(store);
                Cells::open(folder)
            });
            let opened = opened
                .inspect_err(|_| tiers.iter().filter(|_| label.store.is_none()).for_each(|tier| tier.folder.remove()));
            let cells = opened.with_context(|| format!("cannot use the {name} store {:?}", tier.dir))?;
            cell_map.tiers.push(TierUsage::new(tier.size_bytes, cells.block_bytes()));
            tiers.push(cells);
        }
        let (closed, losses) = Default::default();
        let store = Self { closed, tiers, cell_map: SharedLock::new(cell_map), losses, label, stats };
        store.recover();
        Ok(store)
    }

    fn recover(&self) {
        let mut unwanted = Vec::new();
        let mut cell_map = self.cell_map.lock();
        for (tier, cells) in (0..).zip(&self.tiers) {
            for (cell, tag) in (0..).zip(cells.tags()) {
                cell_map.tiers[usize::from(tier)].next_cell = cell + 1;
                let place = CellRef { tier, cell, len: tag.len, retention: Retention::Held, recent: false };
                if tag.held && u64::from(tag.len) <= CHUNK_BYTES {
                    cell_map.count(&place);
                    unwanted.extend(cell_map.insert(tag.chunk, place));
                } else {
                    unwanted.push(place);
                }
            }
        }
        drop(cell_map);
        self.release_cells(unwanted);
    }

    pub fn earlier_id(&self) -> Option<StoreId> {
        self.label.store
    }

    pub fn set_id(&self, store: StoreId) -> anyhow::Result<()> {
        let label = Label { store: Some(store), ..self.label.clone() };
        self.tiers.iter().try_for_each(|tier| tier.disk.run(|| tier.folder.relabel(&label)))
    }

    pub fn remove(&self) {
        self.tiers.iter().for_each(|tier| tier.disk.run(|| tier.folder.remove()));
    }

    /// Returns the space of the RAM tier and of the SSD tier.
    pub fn space(&self) -> [TierSpace; 2] {
        let cell_map = self.cell_map.read();
        [0, 1].map(|tier| cell_map.tiers.get(tier).map(|tier| tier.space).unwrap_or_default())
    }

    pub fn lock_waits(&self) -> Duration {
        self.cell_map.waited()
    }

    pub fn used_bytes(&self) -> u64 {
        self.space().iter().map(|tier| tier.used_bytes).sum()
    }

    /// Gives the inodes that have lost cached chunks since the last call.
    pub fn take_evicted(&self) -> FxHashSet<InodeId> {
        std::mem::take(&mut self.losses.lock().evicted)
    }

    pub fn has_damage(&self) -> bool {
        !self.losses.lock().damaged.is_empty()
    }

    pub fn take_damaged(&self) -> BTreeSet<(InodeId, SegmentId)> {
        std::mem::take(&mut self.losses.lock().damaged)
    }

    pub fn contains(&self, chunk: ChunkId) -> bool {
        self.cell_map.read().chunks.get(&chunk).is_some_and(|place| place.retention != Retention::Reserved)
    }

    fn place_to_read(&self, chunk: ChunkId) -> Option<CellRef> {
        let place = *self.cell_map.read().chunks.get(&chunk).filter(|place| place.retention != Retention::Reserved)?;
        if !place.recent && place.retention == Retention::Cached {
            self.cell_map.lock().chunks.entry(chunk).and_modify(|place| place.recent = true);
        }
        Some(place)
    }

    /// Reads a chunk for another node, which must check it against the sum.
    pub fn get_unchecked(&self, chunk: ChunkId) -> Option<(Bytes, Sum)> {
        let place = self.place_to_read(chunk)?;
        let (bytes, sum) = self.timed(|| self.tiers[usize::from(place.tier)].read(place.cell, chunk, place.len))?;
        Some((bytes.into(), sum))
    }

    pub fn get(&self, chunk: ChunkId) -> Option<Chunk> {
        loop {
            let place = self.place_to_read(chunk)?;
            let cells = &self.tiers[usize::from(place.tier)];
            let read = || cells.read(place.cell, chunk, place.len).filter(|(bytes, sum)| sum_of(bytes) == *sum);
            if let Some((bytes, sum)) = self.timed(read) {
                return Some(Chunk { bytes: bytes.into(), sum });
            }
            // The chunk may merely have moved during the read, even away and back, so it is read again at rest.
            let is_in_place = |cell_map: &CellMap| cell_map.find_at(chunk, &place).is_some();
            let is_damaged = cells.exclusively(|| {
                let was_in_place = is_in_place(&self.cell_map.lock());
                was_in_place && read().is_none() && {
                    let mut cell_map = self.cell_map.lock();
                    is_in_place(&cell_map) && cell_map.remove(chunk).is_some()
                }
            });
            if is_damaged {
                tracing::warn!(?chunk, "dropping a chunk that fails its checksum");
                self.release_cells(vec![place]);
                let mut losses = self.losses.lock();
                losses.evicted.insert(chunk.inode);
                losses.damaged.extend((place.retention == Retention::Held).then_some((chunk.inode, chunk.segment)));
                return None;
            }
        }
    }

    /// Sets room aside, so that the later `put` of this chunk finds some.
    pub fn reserve(&self, chunk: ChunkId, tier: Option<Tier>) -> Result<()> {
        if self.cell_map.read().chunks.contains_key(&chunk) {
            return Ok(());
        }
        let place = self
            .tiers_to_try(tier, Retention::Reserved)
            .find_map(|tier| self.allocate(tier, CHUNK_BYTES as u32, Retention::Reserved));
        let replaced = self.cell_map.lock().insert(chunk, place.ok_or(Error::NoSpace)?);
        self.release_cells(replaced.into_iter().collect());
        Ok(())
    }

    /// Replaces the chunk if it is here, but never by one that is kept less firmly.
    pub fn put(&self, chunk: ChunkId, bytes: &[u8], sum: Sum, retention: Retention, tier: Option<Tier>) -> Result<()> {
        let len = u32::try_from(bytes.len()).ok().filter(|&len| u64::from(len) <= CHUNK_BYTES).ok_or(Error::Invalid)?;
        let tag = Tag { chunk, len, held: retention == Retention::Held, sum };
        let reserved = self.take_own_cell(chunk, len, retention, tier);
        let fresh = self.tiers_to_try(tier, retention).filter_map(|tier| self.allocate(tier, len, retention));
        for place in reserved.into_iter().chain(fresh) {
            let written = self.timed(|| self.tiers[usize::from(place.tier)].write(place.cell, tag, bytes));
            let mut cell_map = self.cell_map.lock();
            let unused = if written.is_ok()
                && cell_map.chunks.get(&chunk).is_none_or(|present| present.retention <= retention)
            {
                cell_map.insert(chunk, place)
            } else {
                cell_map.uncount(&place);
                Some(place)
            };
            drop(cell_map);
            self.release_cells(unused.into_iter().collect());
            match written {
                Ok(()) => return Ok(()),
                Err(error) => tracing::debug!(%error, tier = place.tier, "the store refused a chunk"),
            }
        }
        Err(Error::NoSpace)
    }

    /// A writer fills the cell that it reserved, and overwrites its chunks in place, so neither needs more room.
    fn take_own_cell(&self, chunk: ChunkId, len: u32, retention: Retention, tier: Option<Tier>) -> Option<CellRef> {
        let mut cell_map = self.cell_map.lock();
        let overwritten = |place: &CellRef| place.retention == Retention::Held && place.len == len && tier.is_none();
        cell_map.chunks.get(&chunk).filter(|place| {
            retention == Retention::Held && (place.retention == Retention::Reserved || overwritten(place))
        })?;
        let place = CellRef { len, retention, ..cell_map.remove(chunk)? };
        cell_map.count(&place);
        Some(place)
    }

    fn tiers_to_try(&self, preferred: Option<Tier>, retention: Retention) -> impl Iterator<Item = u8> {
        let open = retention < Retention::Reserved || !self.closed.load(Relaxed);
        let tiers = if preferred == Some(Tier::Ssd) { [1, 0] } else { [0, 1] };
        tiers.into_iter().filter(move |&tier| open && usize::from(tier) < self.tiers.len())
    }

    fn allocate(&self, tier: u8, len: u32, retention: Retention) -> Option<CellRef> {
        let mut evicted = Vec::new();
        let place = {
            let mut cell_map = self.cell_map.lock();
            // A cached copy goes to the SSD if that has room, rather than push another copy out of RAM.
            let free = |tier: &TierUsage| {
                tier.space.used_bytes + tier.space.cached_bytes + CHUNK_BYTES <= tier.space.size_bytes
            };
            let better = retention == Retention::Cached
                && tier == 0
                && !free(&cell_map.tiers[0])
                && cell_map.tiers.get(1).is_some_and(free);
            if better { None } else { cell_map.allocate(tier, len, retention, &mut evicted) }
        };
        if !evicted.is_empty() {
            self.losses.lock().evicted.extend(evicted.iter().map(|(chunk, _)| chunk.inode));
            self.release_cells(evicted.into_iter().map(|(_, place)| place).collect());
        }
        place
    }

    /// Erases cells that the cell map no longer counts, and lets them be used again.
    fn release_cells(&self, mut places: Vec<CellRef>) {
        places.sort_unstable_by_key(|place| (place.tier, place.cell));
        for places in places.chunk_by(|a, b| a.tier == b.tier) {
            let tier = usize::from(places[0].tier);
            let written: Vec<_> =
                places.iter().filter(|place| place.retention != Retention::Reserved).map(|place| place.cell).collect();
            self.tiers[tier].erase(&written);
            let is_empty = {
                let cell_map = &mut self.cell_map.lock().tiers[tier];
                cell_map.free_cells.extend(places.iter().rev().map(|place| place.cell));
                cell_map.is_empty()
            };
            if is_empty && !written.is_empty() {
                // Truncating gives back the index too. If it fails, the erased cells are simply used again.
                self.tiers[tier].exclusively(|| {
                    let was_reset = self.cell_map.lock().tiers[tier].reset_if_empty();
                    was_reset && self.tiers[tier].clear().is_ok()
                });
            }
        }
    }

    /// Frees the chunks of these segments. `None` stands for all of the inode's segments.
    pub fn free(&self, segments: &[(InodeId, Option<SegmentId>)]) {
        let mut removed = Vec::new();
        for &(inode, segment) in segments {
            self.cell_map.lock().remove_range(span(inode, segment), &mut removed);
        }
        self.release_cells(removed);
    }

    /// Changes how firmly a chunk that is here is kept. Returns whether it is here.
    pub fn set_retention(&self, chunk: ChunkId, retention: Retention) -> bool {
        self.change_retention(chunk, retention, |now| now != Retention::Reserved)
    }

    /// Does what [`Self::set_retention`] does, but leaves a held chunk alone.
    pub fn set_copy_retention(&self, chunk: ChunkId, retention: Retention) {
        self.change_retention(chunk, retention, |now| now <= Retention::Pinned);
    }

    fn change_retention(&self, chunk: ChunkId, retention: Retention, applies: fn(Retention) -> bool) -> bool {
        loop {
            let Some(place) = self.cell_map.lock().chunks.get(&chunk).copied().filter(|place| applies(place.retention))
            else {
                return false;
            };
            if place.retention == retention {
                return true;
            }
            let cells = &self.tiers[usize::from(place.tier)];
            let current =
                |cell_map: &CellMap| cell_map.find_at(chunk, &place).filter(|now| now.retention == place.retention);
            // `None` says that the chunk was moved or evicted meanwhile.
            let changed = cells.exclusively(|| {
                current(&self.cell_map.lock())?;
                if cells.set_held(place.cell, retention == Retention::Held).is_err() {
                    return Some(false);
                }
                let mut cell_map = self.cell_map.lock();
                let place = CellRef { retention, ..current(&cell_map)? };
                cell_map.count(&place);
                cell_map.insert(chunk, place);
                Some(true)
            });
            if let Some(changed) = changed {
                return changed;
            }
        }
    }

    /// Lists the inode's chunks that are here, with their length, retention and tier.
    pub fn chunks_of(&self, inode: InodeId) -> Vec<(ChunkId, u32, Retention, Tier)> {
        let cell_map = self.cell_map.lock();
        let tier = |place: &CellRef| if place.tier == 0 { Tier::Ram } else { Tier::Ssd };
        cell_map
            .chunks
            .range(span(inode, None))
            .map(|(&chunk, place)| (chunk, place.len, place.retention, tier(place)))
            .collect()
    }

    /// Lists up to `limit` inodes, from `first` on, that have chunks here.
    pub fn inodes(&self, first: InodeId, limit: usize) -> Vec<InodeId> {
        let cell_map = self.cell_map.lock();
        let from = |inode| cell_map.chunks.range(span(inode, None).start()..).next().map(|(chunk, _)| chunk.inode);
        std::iter::successors(from(first), |inode| from(InodeId(inode.0.checked_add(1)?))).take(limit).collect()
    }

    fn timed<T>(&self, work: impl Fn() -> T) -> T {
        let begun = Instant::now();
        let outcome = work();
        self.stats.served_requests.add(1);
        self.stats.serving_nanos.add(begun.elapsed().as_nanos() as u64);
        outcome
    }
}

fn span(inode: InodeId, segment: Option<SegmentId>) -> RangeInclusive<ChunkId> {
    let (first, last) = segment.map_or((SegmentId(0), SegmentId(u64::MAX)), |segment| (segment, segment));
    ChunkId { inode, segment: first, index: 0 }..=ChunkId { inode, segment: last, index: u32::MAX }
}
