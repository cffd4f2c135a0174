//! Which chunk is in which cell, and what each tier has room for. No I/O.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use hashlink::LinkedHashSet;
use ifs_proto::ChunkId;
use ifs_proto::control::TierSpace;
use rustc_hash::FxBuildHasher;

const PAGE_BYTES: u64 = 4096;

/// Why a chunk is here, from the first to give way to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keep {
    Cached,
    /// A copy that the `pin` hint keeps from eviction.
    Pinned,
    /// Room for a chunk that a writer is still filling.
    Reserved,
    Held,
}

/// A cell in use.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub tier: u8,
    pub cell: u32,
    pub len: u32,
    pub keep: Keep,
    /// Read since eviction last passed it.
    pub recent: bool,
}

impl Spot {
    fn bytes(&self) -> u64 {
        u64::from(self.len).next_multiple_of(PAGE_BYTES)
    }
}

#[derive(Default)]
pub struct TierLedger {
    pub space: TierSpace,
    pub next_cell: u32,
    pub free_cells: Vec<u32>,
    /// The cached chunks, in the order in which eviction looks at them.
    queue: LinkedHashSet<ChunkId, FxBuildHasher>,
}

impl TierLedger {
    pub fn new(size_bytes: u64) -> Self {
        Self { space: TierSpace { size_bytes, ..TierSpace::default() }, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.free_cells.len() == self.next_cell as usize
    }

    pub fn reset_if_empty(&mut self) -> bool {
        let is_empty = self.is_empty();
        if is_empty {
            *self = Self::new(self.space.size_bytes);
        }
        is_empty
    }

    fn total_of(&mut self, keep: Keep) -> &mut u64 {
        if keep == Keep::Cached { &mut self.space.cached_bytes } else { &mut self.space.used_bytes }
    }
}

#[derive(Default)]
pub struct Ledger {
    pub tiers: Vec<TierLedger>,
    pub chunks: BTreeMap<ChunkId, Spot>,
}

impl Ledger {
    /// Takes a cell and counts it as used. Cached chunks that must give way are added to `evicted`.
    pub fn allot(&mut self, tier: u8, len: u32, keep: Keep, evicted: &mut Vec<(ChunkId, Spot)>) -> Option<Spot> {
        let mut spot = Spot { tier, cell: 0, len, keep, recent: false };
        let tier = usize::from(tier);
        let space = self.tiers[tier].space;
        let room = space.size_bytes.checked_sub(space.used_bytes + spot.bytes())?;
        while self.tiers[tier].space.cached_bytes > room {
            let chunk = self.tiers[tier].queue.pop_front()?;
            match self.chunks.get_mut(&chunk) {
                Some(other) if other.recent => {
                    other.recent = false;
                    self.tiers[tier].queue.insert(chunk);
                }
                _ => evicted.extend(self.remove(chunk).map(|spot| (chunk, spot))),
            }
        }
        let tier = &mut self.tiers[tier];
        spot.cell = tier.free_cells.pop().unwrap_or(tier.next_cell);
        tier.next_cell = tier.next_cell.max(spot.cell.checked_add(1)?);
        self.count(&spot);
        Some(spot)
    }

    /// Returns the chunk's entry, if it is still in the cell where it was `seen`.
    pub fn find_at(&self, chunk: ChunkId, seen: &Spot) -> Option<Spot> {
        let place = |spot: &Spot| (spot.tier, spot.cell, spot.len);
        self.chunks.get(&chunk).copied().filter(|now| place(now) == place(seen) && now.keep != Keep::Reserved)
    }

    pub fn count(&mut self, spot: &Spot) {
        *self.tiers[usize::from(spot.tier)].total_of(spot.keep) += spot.bytes();
    }

    pub fn uncount(&mut self, spot: &Spot) {
        *self.tiers[usize::from(spot.tier)].total_of(spot.keep) -= spot.bytes();
    }

    /// Names a spot that is counted already. Returns the one that it replaces.
    pub fn insert(&mut self, chunk: ChunkId, spot: Spot) -> Option<Spot> {
        let replaced = self.chunks.insert(chunk, spot).inspect(|replaced| self.forget(chunk, replaced));
        if spot.keep == Keep::Cached {
            self.tiers[usize::from(spot.tier)].queue.insert(chunk);
        }
        replaced
    }

    pub fn remove(&mut self, chunk: ChunkId) -> Option<Spot> {
        self.chunks.remove(&chunk).inspect(|spot| self.forget(chunk, spot))
    }

    fn forget(&mut self, chunk: ChunkId, spot: &Spot) {
        self.uncount(spot);
        if spot.keep == Keep::Cached {
            self.tiers[usize::from(spot.tier)].queue.remove(&chunk);
        }
    }

    pub fn remove_range(&mut self, range: RangeInclusive<ChunkId>, removed: &mut Vec<Spot>) {
        let chunks: Vec<_> = self.chunks.range(range).map(|(&chunk, _)| chunk).collect();
        removed.extend(chunks.into_iter().filter_map(|chunk| self.remove(chunk)));
    }
}
