//! This node's chunks of file data, in a RAM tier and an optional SSD tier.
//!
//! Every read is checked against the chunk's BLAKE3 sum, so a damaged chunk reads as a missing one. A chunk is visible
//! only once it has been written whole, and it is missing for a moment while its writer overwrites it in place. Only
//! cached copies are evicted to make room.
//!
//! Worker threads take the ledger's lock, so once the store is open, no I/O happens under that lock.

mod cells;
mod folder;
mod ledger;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use bytes::Bytes;
use ifs_proto::control::TierSpace;
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::messages::Sum;
use ifs_proto::{ChunkId, Error, InodeId, Result, SegmentId, StoreId, Tier};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::config::Config;
use crate::runtime::Runtime;
use crate::runtime::clock::Instant;
use crate::stats::Stats;
use cells::{Cells, Tag};
use folder::{Folder, Label};
pub use ledger::Keep;
use ledger::{Ledger, Spot, TierLedger};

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

    pub fn checked(bytes: Bytes, sum: Sum) -> Result<Self> {
        Some(Self::new(bytes)).filter(|chunk| chunk.sum == sum).ok_or_else(|| Error::failed("a chunk is damaged"))
    }
}

pub fn sum_of(bytes: &[u8]) -> Sum {
    blake3::hash(bytes).into()
}

/// What happened to chunks without the layers above asking for it.
#[derive(Default)]
pub struct Losses {
    pub evicted: FxHashSet<InodeId>,
    /// Held chunks that failed their check.
    pub damaged: BTreeSet<(InodeId, SegmentId)>,
}

pub struct Store {
    /// Set while the node is drained: it takes nothing new to hold.
    pub closed: AtomicBool,
    tiers: Vec<Cells>,
    ledger: Mutex<Ledger>,
    losses: Mutex<Losses>,
    label: Label,
    stats: Arc<Stats>,
}

impl Store {
    /// Finds the chunks that a daemon of this name held in this pool, if it left any.
    pub async fn open(runtime: &Arc<Runtime>, config: Config, pool: u64, stats: Arc<Stats>) -> anyhow::Result<Self> {
        for tier in [Some(&config.ram), config.ssd.as_ref()].into_iter().flatten() {
            folder::sweep(runtime, tier.dir.clone(), pool).await?;
        }
        runtime.jobs.blocking("store.open", move || Self::open_tiers(&config, pool, stats)).await?
    }

    fn open_tiers(config: &Config, pool: u64, stats: Arc<Stats>) -> anyhow::Result<Self> {
        let mut label = Label { pool_dir: config.pool_dir.clone().into(), pool, store: None };
        let (mut tiers, mut ledger) = (Vec::<Cells>::new(), Ledger::default());
        for (name, tier) in [("ram", Some(&config.ram)), ("ssd", config.ssd.as_ref())] {
            let Some(tier) = tier else { continue };
            let opened = Folder::open(&tier.dir, name, &config.name, &label).and_then(|(folder, store)| {
                label.store = label.store.or(store);
                Cells::open(folder)
            });
            let opened = opened
                .inspect_err(|_| tiers.iter().filter(|_| label.store.is_none()).for_each(|tier| tier.folder.remove()));
            tiers.push(opened.with_context(|| format!("cannot use the {name} store {:?}", tier.dir))?);
            ledger.tiers.push(TierLedger::new(tier.size_bytes));
        }
        let (closed, losses) = Default::default();
        let store = Self { closed, tiers, ledger: Mutex::new(ledger), losses, label, stats };
        store.recover();
        Ok(store)
    }

    fn recover(&self) {
        let mut unwanted = Vec::new();
        let mut ledger = self.ledger.lock();
        for (tier, cells) in (0..).zip(&self.tiers) {
            for (cell, tag) in (0..).zip(cells.tags()) {
                ledger.tiers[usize::from(tier)].next_cell = cell + 1;
                let spot = Spot { tier, cell, len: tag.len, keep: Keep::Held, recent: false };
                if tag.held && u64::from(tag.len) <= CHUNK_BYTES {
                    ledger.count(&spot);
                    unwanted.extend(ledger.insert(tag.chunk, spot));
                } else {
                    unwanted.push(spot);
                }
            }
        }
        drop(ledger);
        self.vacate(unwanted);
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

    /// RAM, then SSD.
    pub fn space(&self) -> [TierSpace; 2] {
        let ledger = self.ledger.lock();
        [0, 1].map(|tier| ledger.tiers.get(tier).map(|tier| tier.space).unwrap_or_default())
    }

    pub fn used_bytes(&self) -> u64 {
        self.space().iter().map(|tier| tier.used_bytes).sum()
    }

    pub fn take_losses(&self) -> Losses {
        std::mem::take(&mut self.losses.lock())
    }

    pub fn contains(&self, chunk: ChunkId) -> bool {
        self.ledger.lock().chunks.get(&chunk).is_some_and(|spot| spot.keep != Keep::Reserved)
    }

    pub fn get(&self, chunk: ChunkId) -> Option<Chunk> {
        loop {
            let spot = {
                let mut ledger = self.ledger.lock();
                let spot = ledger.chunks.get_mut(&chunk).filter(|spot| spot.keep != Keep::Reserved)?;
                spot.recent = true;
                *spot
            };
            let cells = &self.tiers[usize::from(spot.tier)];
            let read = || cells.read(spot.cell, chunk, spot.len);
            if let Some((bytes, sum)) = self.timed(read) {
                return Some(Chunk { bytes: bytes.into(), sum });
            }
            // The chunk may merely have moved during the read, even away and back, so it is read again at rest.
            let is_in_place = |ledger: &Ledger| ledger.find_at(chunk, &spot).is_some();
            let is_damaged = cells.exclusively(|| {
                let was_in_place = is_in_place(&self.ledger.lock());
                was_in_place && read().is_none() && {
                    let mut ledger = self.ledger.lock();
                    is_in_place(&ledger) && ledger.remove(chunk).is_some()
                }
            });
            if is_damaged {
                tracing::warn!(?chunk, "dropping a chunk that fails its checksum");
                self.vacate(vec![spot]);
                let mut losses = self.losses.lock();
                losses.evicted.insert(chunk.inode);
                losses.damaged.extend((spot.keep == Keep::Held).then_some((chunk.inode, chunk.segment)));
                return None;
            }
        }
    }

    /// Sets room aside, so that the later `put` of this chunk finds some.
    pub fn reserve(&self, chunk: ChunkId, tier: Option<Tier>) -> Result<()> {
        if self.ledger.lock().chunks.contains_key(&chunk) {
            return Ok(());
        }
        let spot =
            self.order(tier, Keep::Reserved).find_map(|tier| self.allot(tier, CHUNK_BYTES as u32, Keep::Reserved));
        let replaced = self.ledger.lock().insert(chunk, spot.ok_or(Error::NoSpace)?);
        self.vacate(replaced.into_iter().collect());
        Ok(())
    }

    /// Replaces the chunk if it is here, but never by one that is kept less firmly.
    pub fn put(&self, chunk: ChunkId, bytes: &[u8], sum: Sum, keep: Keep, tier: Option<Tier>) -> Result<()> {
        let len = u32::try_from(bytes.len()).ok().filter(|&len| u64::from(len) <= CHUNK_BYTES).ok_or(Error::Invalid)?;
        let tag = Tag { chunk, len, held: keep == Keep::Held, sum };
        let reserved = self.take_own_cell(chunk, len, keep, tier);
        let fresh = self.order(tier, keep).filter_map(|tier| self.allot(tier, len, keep));
        for spot in reserved.into_iter().chain(fresh) {
            let written = self.timed(|| self.tiers[usize::from(spot.tier)].write(spot.cell, tag, bytes));
            let mut ledger = self.ledger.lock();
            let unused = if written.is_ok() && ledger.chunks.get(&chunk).is_none_or(|present| present.keep <= keep) {
                ledger.insert(chunk, spot)
            } else {
                ledger.uncount(&spot);
                Some(spot)
            };
            drop(ledger);
            self.vacate(unused.into_iter().collect());
            match written {
                Ok(()) => return Ok(()),
                Err(error) => tracing::debug!(%error, tier = spot.tier, "the store refused a chunk"),
            }
        }
        Err(Error::NoSpace)
    }

    /// A writer fills the cell that it reserved, and overwrites its chunks in place, so neither needs more room.
    fn take_own_cell(&self, chunk: ChunkId, len: u32, keep: Keep, tier: Option<Tier>) -> Option<Spot> {
        let mut ledger = self.ledger.lock();
        let overwritten = |spot: &Spot| spot.keep == Keep::Held && spot.len == len && tier.is_none();
        ledger
            .chunks
            .get(&chunk)
            .filter(|spot| keep == Keep::Held && (spot.keep == Keep::Reserved || overwritten(spot)))?;
        let spot = Spot { len, keep, ..ledger.remove(chunk)? };
        ledger.count(&spot);
        Some(spot)
    }

    fn order(&self, preferred: Option<Tier>, keep: Keep) -> impl Iterator<Item = u8> {
        let open = keep < Keep::Reserved || !self.closed.load(Relaxed);
        let tiers = if preferred == Some(Tier::Ssd) { [1, 0] } else { [0, 1] };
        tiers.into_iter().filter(move |&tier| open && usize::from(tier) < self.tiers.len())
    }

    fn allot(&self, tier: u8, len: u32, keep: Keep) -> Option<Spot> {
        let mut evicted = Vec::new();
        let spot = {
            let mut ledger = self.ledger.lock();
            // A copy goes to a later tier that has room, rather than push another copy out.
            let free = |tier: &TierLedger| {
                tier.space.used_bytes + tier.space.cached_bytes + CHUNK_BYTES <= tier.space.size_bytes
            };
            let better =
                keep == Keep::Cached && tier == 0 && !free(&ledger.tiers[0]) && ledger.tiers.get(1).is_some_and(free);
            if better { None } else { ledger.allot(tier, len, keep, &mut evicted) }
        };
        if !evicted.is_empty() {
            self.losses.lock().evicted.extend(evicted.iter().map(|(chunk, _)| chunk.inode));
            self.vacate(evicted.into_iter().map(|(_, spot)| spot).collect());
        }
        spot
    }

    /// Erases cells that the ledger no longer counts, and lets them be used again.
    fn vacate(&self, mut spots: Vec<Spot>) {
        spots.sort_unstable_by_key(|spot| (spot.tier, spot.cell));
        for spots in spots.chunk_by(|a, b| a.tier == b.tier) {
            let tier = usize::from(spots[0].tier);
            let written: Vec<_> =
                spots.iter().filter(|spot| spot.keep != Keep::Reserved).map(|spot| spot.cell).collect();
            self.tiers[tier].erase(&written);
            let is_empty = {
                let ledger = &mut self.ledger.lock().tiers[tier];
                ledger.free_cells.extend(spots.iter().rev().map(|spot| spot.cell));
                ledger.is_empty()
            };
            if is_empty && !written.is_empty() {
                // Truncating gives back the index too. If it fails, the erased cells are simply used again.
                self.tiers[tier].exclusively(|| {
                    let was_reset = self.ledger.lock().tiers[tier].reset_if_empty();
                    was_reset && self.tiers[tier].clear().is_ok()
                });
            }
        }
    }

    /// `None` stands for all the inode's segments.
    pub fn free(&self, segments: &[(InodeId, Option<SegmentId>)]) {
        let mut removed = Vec::new();
        for &(inode, segment) in segments {
            self.ledger.lock().remove_range(span(inode, segment), &mut removed);
        }
        self.vacate(removed);
    }

    /// Changes how firmly a chunk that is here is kept. Returns whether it is here.
    pub fn keep(&self, chunk: ChunkId, keep: Keep) -> bool {
        self.reclass(chunk, keep, |now| now != Keep::Reserved)
    }

    /// As [`Self::keep`], but leaves a held chunk alone.
    pub fn keep_copy(&self, chunk: ChunkId, keep: Keep) {
        self.reclass(chunk, keep, |now| now <= Keep::Pinned);
    }

    fn reclass(&self, chunk: ChunkId, keep: Keep, applies: fn(Keep) -> bool) -> bool {
        loop {
            let Some(spot) = self.ledger.lock().chunks.get(&chunk).copied().filter(|spot| applies(spot.keep)) else {
                return false;
            };
            if spot.keep == keep {
                return true;
            }
            let cells = &self.tiers[usize::from(spot.tier)];
            let current = |ledger: &Ledger| ledger.find_at(chunk, &spot).filter(|now| now.keep == spot.keep);
            // `None` says that the chunk was moved or evicted meanwhile.
            let changed = cells.exclusively(|| {
                current(&self.ledger.lock())?;
                if cells.set_held(spot.cell, keep == Keep::Held).is_err() {
                    return Some(false);
                }
                let mut ledger = self.ledger.lock();
                let spot = Spot { keep, ..current(&ledger)? };
                ledger.count(&spot);
                ledger.insert(chunk, spot);
                Some(true)
            });
            if let Some(changed) = changed {
                return changed;
            }
        }
    }

    /// The inode's chunks that are here, with their length and tier.
    pub fn chunks_of(&self, inode: InodeId) -> Vec<(ChunkId, u32, Keep, Tier)> {
        let ledger = self.ledger.lock();
        let tier = |spot: &Spot| if spot.tier == 0 { Tier::Ram } else { Tier::Ssd };
        ledger.chunks.range(span(inode, None)).map(|(&chunk, spot)| (chunk, spot.len, spot.keep, tier(spot))).collect()
    }

    /// Up to `limit` inodes, from `first` on, that have chunks here.
    pub fn inodes(&self, first: InodeId, limit: usize) -> Vec<InodeId> {
        let ledger = self.ledger.lock();
        let from = |inode| ledger.chunks.range(span(inode, None).start()..).next().map(|(chunk, _)| chunk.inode);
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
