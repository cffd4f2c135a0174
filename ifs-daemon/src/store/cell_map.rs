//! Records which chunk is in which cell and how full each tier is, and picks the cached copies to evict. It does no
//! I/O.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use hashlink::LinkedHashSet;
use ifs_proto::ChunkId;
use ifs_proto::control::TierSpace;
use rustc_hash::FxBuildHasher;

/// Why a chunk is here, from the first to give way to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retention {
    /// A copy that may be evicted.
    Cached,
    /// A copy that the `pin` hint keeps from eviction.
    Pinned,
    /// Room for a chunk that a writer is still filling.
    Reserved,
    /// The file's record lists this store as a holder, or soon will, so the chunk stays until it is freed.
    Held,
}

/// A cell in use.
#[derive(Clone, Copy, Debug)]
pub struct CellRef {
    pub tier: u8,
    pub cell: u32,
    pub len: u32,
    pub retention: Retention,
    /// It has been read since eviction last passed it, which earns it a second chance.
    pub recent: bool,
}

#[derive(Default)]
pub struct TierUsage {
    pub space: TierSpace,
    /// The file system gives out space in multiples of this.
    block_bytes: u64,
    pub next_cell: u32,
    pub free_cells: Vec<u32>,
    /// The cached chunks, in the order in which eviction looks at them.
    queue: LinkedHashSet<ChunkId, FxBuildHasher>,
}

impl TierUsage {
    pub fn new(size_bytes: u64, block_bytes: u64) -> Self {
        Self { space: TierSpace { size_bytes, ..TierSpace::default() }, block_bytes, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.free_cells.len() == self.next_cell as usize
    }

    pub fn reset_if_empty(&mut self) -> bool {
        let is_empty = self.is_empty();
        if is_empty {
            *self = Self::new(self.space.size_bytes, self.block_bytes);
        }
        is_empty
    }

    fn bytes_of(&self, place: &CellRef) -> u64 {
        u64::from(place.len).next_multiple_of(self.block_bytes)
    }

    fn total_of(&mut self, retention: Retention) -> &mut u64 {
        if retention == Retention::Cached { &mut self.space.cached_bytes } else { &mut self.space.used_bytes }
    }
}

#[derive(Default)]
pub struct CellMap {
    pub tiers: Vec<TierUsage>,
    pub chunks: BTreeMap<ChunkId, CellRef>,
}

impl CellMap {
    /// Takes a cell and counts it as used. Cached chunks that must give way are added to `evicted`.
    pub fn allocate(
        &mut self,
        tier: u8,
        len: u32,
        retention: Retention,
        evicted: &mut Vec<(ChunkId, CellRef)>,
    ) -> Option<CellRef> {
        let mut place = CellRef { tier, cell: 0, len, retention, recent: false };
        let tier = usize::from(tier);
        let space = self.tiers[tier].space;
        let room = space.size_bytes.checked_sub(space.used_bytes + self.tiers[tier].bytes_of(&place))?;
        while self.tiers[tier].space.cached_bytes > room {
            let chunk = self.tiers[tier].queue.pop_front()?;
            match self.chunks.get_mut(&chunk) {
                Some(other) if other.recent => {
                    other.recent = false;
                    self.tiers[tier].queue.insert(chunk);
                }
                _ => evicted.extend(self.remove(chunk).map(|place| (chunk, place))),
            }
        }
        let tier = &mut self.tiers[tier];
        place.cell = tier.free_cells.pop().unwrap_or(tier.next_cell);
        tier.next_cell = tier.next_cell.max(place.cell.checked_add(1)?);
        self.count(&place);
        Some(place)
    }

    /// Returns the chunk's entry, if it is still in the cell where it was `seen`.
    pub fn find_at(&self, chunk: ChunkId, seen: &CellRef) -> Option<CellRef> {
        let key = |place: &CellRef| (place.tier, place.cell, place.len);
        self.chunks.get(&chunk).copied().filter(|now| key(now) == key(seen) && now.retention != Retention::Reserved)
    }

    pub fn count(&mut self, place: &CellRef) {
        let tier = &mut self.tiers[usize::from(place.tier)];
        *tier.total_of(place.retention) += tier.bytes_of(place);
    }

    pub fn uncount(&mut self, place: &CellRef) {
        let tier = &mut self.tiers[usize::from(place.tier)];
        *tier.total_of(place.retention) -= tier.bytes_of(place);
    }

    /// Enters a chunk whose cell is counted already, and returns the cell that it had before.
    pub fn insert(&mut self, chunk: ChunkId, place: CellRef) -> Option<CellRef> {
        let replaced = self.chunks.insert(chunk, place).inspect(|replaced| self.forget(chunk, replaced));
        if place.retention == Retention::Cached {
            self.tiers[usize::from(place.tier)].queue.insert(chunk);
        }
        replaced
    }

    pub fn remove(&mut self, chunk: ChunkId) -> Option<CellRef> {
        self.chunks.remove(&chunk).inspect(|place| self.forget(chunk, place))
    }

    fn forget(&mut self, chunk: ChunkId, place: &CellRef) {
        self.uncount(place);
        if place.retention == Retention::Cached {
            self.tiers[usize::from(place.tier)].queue.remove(&chunk);
        }
    }

    pub fn remove_range(&mut self, range: RangeInclusive<ChunkId>, removed: &mut Vec<CellRef>) {
        let chunks: Vec<_> = self.chunks.range(range).map(|(&chunk, _)| chunk).collect();
        removed.extend(chunks.into_iter().filter_map(|chunk| self.remove(chunk)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE_BYTES: u64 = 4096;

    #[test]
    fn the_oldest_unread_copy_gives_way_and_nothing_else_ever_does() {
        let mut map = CellMap { tiers: vec![TierUsage::new(4 * PAGE_BYTES, PAGE_BYTES)], ..CellMap::default() };
        let chunk = |index| ChunkId { index, ..ChunkId::default() };
        let add = |map: &mut CellMap, index, retention| {
            let mut evicted = Vec::new();
            let place = map.allocate(0, PAGE_BYTES as u32, retention, &mut evicted)?;
            map.insert(chunk(index), place);
            Some(Vec::from_iter(evicted.iter().map(|(chunk, _)| chunk.index)))
        };
        for index in 0..4 {
            assert_eq!(add(&mut map, index, Retention::Cached), Some(vec![]));
        }
        // The oldest is pinned, and the next is read.
        let pinned = CellRef { retention: Retention::Pinned, ..map.chunks[&chunk(0)] };
        map.count(&pinned);
        map.insert(chunk(0), pinned);
        map.chunks.get_mut(&chunk(1)).unwrap().recent = true;
        let evictions = [4, 5, 6, 7].map(|index| add(&mut map, index, Retention::Held));
        assert_eq!(evictions, [Some(vec![2]), Some(vec![3]), Some(vec![1]), None]);
    }
}
