//! A file's extent list: which bytes of which segment stand at each offset. Gaps are holes.
//!
//! Extents are sorted, disjoint and not empty. `segments` is sorted, and holds exactly those that an extent names. A
//! segment belongs to one inode, so it is garbage as soon as it leaves the list.

use std::ffi::OsString;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::codec::snug;
use crate::limits::CHUNK_BYTES;
use crate::{Extent, Extents, SegmentId, StoreId};

/// Bytes that never change once published.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub id: SegmentId,
    pub len: u64,
    /// Stores that keep all of it until told to free it.
    #[serde(deserialize_with = "crate::codec::small_list")]
    pub holders: SmallVec<[StoreId; 4]>,
    pub backing: Option<Box<Backing>>,
}

/// Where a segment can be had without a holder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backing {
    Inline(Box<[u8]>),
    /// The whole file that the inode's origin names.
    Source,
    Pack(Packed),
}

/// A segment in a checkpoint's pack: each chunk in turn, preceded by its BLAKE3 sum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packed {
    pub file: Arc<OsString>,
    pub offset: u64,
    /// Segments with the same home go to the same node.
    pub home: StoreId,
}

impl Segment {
    pub fn chunk_count(&self) -> u32 {
        self.len.div_ceil(CHUNK_BYTES) as u32
    }

    pub fn chunk_len(&self, index: u32) -> usize {
        self.len.saturating_sub(u64::from(index) * CHUNK_BYTES).min(CHUNK_BYTES) as usize
    }

    pub fn is_source(&self) -> bool {
        matches!(self.backing.as_deref(), Some(Backing::Source))
    }

    /// Tells whether it belongs in stores, as opposed to the inode or an attached folder.
    pub fn needs_holders(&self) -> bool {
        matches!(self.backing.as_deref(), None | Some(Backing::Pack(_)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub extents: Extents,
    // Most files have one, which then costs no allocation.
    #[serde(deserialize_with = "crate::codec::small_list")]
    pub segments: SmallVec<[Segment; 1]>,
}

impl Layout {
    /// Makes a layout from sorted, disjoint extents. It joins neighbours, and drops the segments that none names.
    pub fn new(extents: Vec<Extent>, segments: Vec<Segment>) -> Self {
        Self::of(Extents::new(extents), segments)
    }

    pub(crate) fn of(extents: Extents, mut segments: Vec<Segment>) -> Self {
        let live = extents.live_bytes();
        segments.retain(|segment| live.contains_key(&segment.id));
        segments.sort_by_key(|segment| segment.id);
        segments.dedup_by_key(|segment| segment.id);
        Self { extents, segments: snug(segments) }
    }

    /// A file that is one segment with no holder.
    pub fn backed(id: SegmentId, len: u64, backing: Backing) -> Self {
        let extent = (len > 0).then_some(Extent { offset: 0, len, segment: id, at: 0 });
        let segment = Segment { id, len, holders: SmallVec::new(), backing: Some(Box::new(backing)) };
        Self::new(extent.into_iter().collect(), vec![segment])
    }

    /// A file of `len` bytes that is read from its source, and has data only in these sorted, disjoint ranges.
    pub fn at_source(id: SegmentId, len: u64, data: impl IntoIterator<Item = Range<u64>>) -> Self {
        let whole = Self::backed(id, len, Backing::Source);
        Self::new(data.into_iter().flat_map(|range| whole.slice(range)).collect(), whole.segments.to_vec())
    }

    /// The ranges that are not holes. Neighbours may touch.
    pub fn data_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.extents.iter().map(|extent| extent.range())
    }

    pub fn segment(&self, id: SegmentId) -> Option<&Segment> {
        self.position(id).map(|at| &self.segments[at])
    }

    pub fn segment_mut(&mut self, id: SegmentId) -> Option<&mut Segment> {
        self.position(id).map(|at| &mut self.segments[at])
    }

    fn position(&self, id: SegmentId) -> Option<usize> {
        self.segments.binary_search_by_key(&id, |segment| segment.id).ok()
    }

    pub fn end(&self) -> u64 {
        self.extents.iter().next_back().map_or(0, |last| last.end())
    }

    pub fn data_bytes(&self) -> u64 {
        self.extents.data_bytes()
    }

    pub fn slice(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        self.extents.slice(range)
    }

    /// Returns this layout with `newer` laid over it, moved up by `shift`.
    pub fn overlay(&self, newer: &Self, shift: u64) -> Self {
        let moved = newer.extents.iter().map(|extent| Extent { offset: extent.offset + shift, ..extent });
        let ranges = Vec::from_iter(moved.map(|extent| (extent.range(), Some(extent))));
        Self::of(self.extents.replace(&ranges), [&*self.segments, &*newer.segments].concat())
    }

    pub fn punch(&self, hole: Range<u64>) -> Self {
        Self::of(self.extents.replace(&[(hole, None)]), self.segments.to_vec())
    }

    /// Puts `copy` in the place of `originals`, except where those were overwritten since they were copied.
    pub fn swap(&self, originals: &[Extent], copy: &Self) -> Self {
        let untouched = originals.iter().flat_map(|original| {
            self.slice(original.range()).filter(move |now| original.clip(&now.range()) == Some(*now))
        });
        let extents = untouched.flat_map(|extent| copy.slice(extent.range())).collect();
        self.overlay(&Self::new(extents, copy.segments.to_vec()), 0)
    }

    /// The first offset from `offset` on that is not data.
    pub fn next_hole(&self, offset: u64) -> u64 {
        let mut end = offset;
        for extent in self.slice(offset..u64::MAX) {
            if extent.offset > end {
                break;
            }
            end = extent.end();
        }
        end
    }
}
