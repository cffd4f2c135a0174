//! A sorted list of disjoint extents, of which a small change costs little however long the list is.
//!
//! A list is flat until it is long and gets such a change. It then becomes a tree, which shares most of its nodes with
//! the list before, and keeps its totals up to date.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use either::Either::{Left, Right};
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::de::Error as _;
use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::limits::CHUNK_BYTES;
use crate::{ChunkId, InodeId, SegmentId, mix};

/// Two extents that touch, and are shorter than this together, would be better as one.
pub const SMALL_EXTENT_BYTES: u64 = 1 << 20;
/// A change is small if the list has this many times as many extents as it touches.
const SMALL_CHANGE_FACTOR: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    pub segment: SegmentId,
    /// The offset within the segment.
    pub at: u64,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    pub fn range(&self) -> Range<u64> {
        self.offset..self.end()
    }

    pub fn clip(&self, range: &Range<u64>) -> Option<Self> {
        let (offset, end) = (self.offset.max(range.start), self.end().min(range.end));
        (offset < end).then(|| Self { offset, len: end - offset, at: self.at + (offset - self.offset), ..*self })
    }

    /// Grows by `next` if that continues it in both the file and the segment.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let continues = (self.segment, self.end(), self.at + self.len) == (next.segment, next.offset, next.at);
        if continues {
            self.len += next.len;
        }
        continues
    }

    /// Lists the chunks that it covers, each with the bytes wanted from it.
    pub fn chunks(self, inode: InodeId) -> impl Iterator<Item = (ChunkId, Range<usize>)> {
        let end = self.at + self.len;
        (self.at / CHUNK_BYTES..end.div_ceil(CHUNK_BYTES)).map(move |index| {
            let base = index * CHUNK_BYTES;
            let within = self.at.saturating_sub(base) as usize..(end - base).min(CHUNK_BYTES) as usize;
            (ChunkId { inode, segment: self.segment, index: index as u32 }, within)
        })
    }
}

#[derive(Clone, Default)]
pub struct Extents(Form);

#[derive(Clone, Default)]
enum Form {
    #[default]
    Empty,
    /// Most files have one extent, which then costs no allocation.
    One(Extent),
    Flat(Arc<[Extent]>),
    Tree(Arc<Tree>),
}

#[derive(Clone, Default)]
struct Tree {
    by_offset: OrdMap<u64, Extent>,
    live_bytes: OrdMap<SegmentId, u64>,
    seams: usize,
    sum: u64,
}

/// What turns one list into another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtentChanges {
    /// The offsets of the extents that go.
    pub removed: Vec<u64>,
    pub added: Vec<Extent>,
}

fn is_seam(first: &Extent, second: &Extent) -> bool {
    first.end() == second.offset && first.len + second.len < SMALL_EXTENT_BYTES
}

fn hash(extent: Extent) -> u64 {
    mix(mix(mix(mix(extent.offset) ^ extent.len) ^ extent.segment.0) ^ extent.at)
}

impl Tree {
    fn neighbours(&self, offset: u64) -> [Option<Extent>; 2] {
        [self.by_offset.get_prev(&offset), self.by_offset.get_next(&offset)].map(|found| found.map(|found| *found.1))
    }

    /// Counts the seams between an extent that is not in the tree and its neighbours.
    fn seams_of(&self, extent: &Extent) -> usize {
        let [before, after] = self.neighbours(extent.offset);
        usize::from(before.is_some_and(|it| is_seam(&it, extent)))
            + usize::from(after.is_some_and(|it| is_seam(extent, &it)))
    }

    fn insert(&mut self, extent: Extent) {
        self.seams += self.seams_of(&extent);
        self.sum ^= hash(extent);
        *self.live_bytes.entry(extent.segment).or_default() += extent.len;
        self.by_offset.insert(extent.offset, extent);
    }

    fn remove(&mut self, offset: u64) {
        let Some(extent) = self.by_offset.remove(&offset) else { return };
        self.seams -= self.seams_of(&extent);
        self.sum ^= hash(extent);
        let left = self.live_bytes.remove(&extent.segment).unwrap_or(0).saturating_sub(extent.len);
        self.live_bytes.extend((left > 0).then_some((extent.segment, left)));
    }

    fn from(&self, offset: u64) -> impl DoubleEndedIterator<Item = Extent> {
        let covering = self.by_offset.get_prev(&offset).filter(|(_, extent)| extent.end() > offset);
        self.by_offset.range(covering.map_or(offset, |(start, _)| *start)..).map(|(_, extent)| *extent)
    }

    fn clear(&mut self, range: &Range<u64>) {
        for extent in Vec::from_iter(self.from(range.start).take_while(|extent| extent.clip(range).is_some())) {
            self.remove(extent.offset);
            [0..range.start, range.end..u64::MAX]
                .iter()
                .filter_map(|rest| extent.clip(rest))
                .for_each(|rest| self.insert(rest));
        }
    }

    /// Fills a hole, and joins the extent to the neighbours that it continues.
    fn fill(&mut self, mut extent: Extent) {
        let [before, after] = self.neighbours(extent.offset);
        if let Some(after) = after.filter(|after| extent.absorb(after)) {
            self.remove(after.offset);
        }
        if let Some(mut before) = before
            && before.absorb(&extent)
        {
            self.remove(before.offset);
            extent = before;
        }
        self.insert(extent);
    }
}

impl Extents {
    /// Makes a list of sorted, disjoint extents, and joins those that continue each other.
    pub fn new(mut extents: Vec<Extent>) -> Self {
        extents.dedup_by(|next, kept| kept.absorb(next));
        Self::unchanged(extents)
    }

    fn unchanged(extents: Vec<Extent>) -> Self {
        Self(match extents[..] {
            [] => Form::Empty,
            [one] => Form::One(one),
            _ => Form::Flat(extents.into()),
        })
    }

    fn form(&self) -> either::Either<&[Extent], &Tree> {
        match &self.0 {
            Form::Empty => Left(&[]),
            Form::One(one) => Left(std::slice::from_ref(one)),
            Form::Flat(all) => Left(all),
            Form::Tree(tree) => Right(tree),
        }
    }

    fn to_tree(&self) -> Tree {
        self.form().right().cloned().unwrap_or_else(|| Tree {
            by_offset: self.iter().map(|extent| (extent.offset, extent)).collect(),
            live_bytes: self.live_bytes().into_iter().collect(),
            seams: self.seams(),
            sum: self.sum(),
        })
    }

    pub fn len(&self) -> usize {
        self.form().either(<[_]>::len, |tree| tree.by_offset.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Extent> {
        self.from(0)
    }

    /// Lists the extents that end after `offset`.
    fn from(&self, offset: u64) -> impl DoubleEndedIterator<Item = Extent> {
        match self.form() {
            Left(flat) => Left(flat[flat.partition_point(|extent| extent.end() <= offset)..].iter().copied()),
            Right(tree) => Right(tree.from(offset)),
        }
    }

    pub fn slice(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        self.from(range.start).map_while(move |extent| extent.clip(&range))
    }

    pub fn data_bytes(&self) -> u64 {
        self.form().either(|flat| flat.iter().map(|extent| extent.len).sum(), |tree| tree.live_bytes.values().sum())
    }

    /// How much of each segment the list shows.
    pub fn live_bytes(&self) -> BTreeMap<SegmentId, u64> {
        if let Right(tree) = self.form() {
            return tree.live_bytes.iter().map(|(id, bytes)| (*id, *bytes)).collect();
        }
        let mut live = BTreeMap::new();
        self.iter().for_each(|extent| *live.entry(extent.segment).or_default() += extent.len);
        live
    }

    /// Counts the places where two small extents touch.
    pub fn seams(&self) -> usize {
        self.form().either(|flat| flat.windows(2).filter(|pair| is_seam(&pair[0], &pair[1])).count(), |tree| tree.seams)
    }

    /// Lists with the same sum are the same.
    pub fn sum(&self) -> u64 {
        self.form().either(|flat| flat.iter().fold(0, |sum, extent| sum ^ hash(*extent)), |tree| tree.sum)
    }

    /// Returns the list with each of these sorted, disjoint ranges made a hole, or given to the extent that fills it.
    pub fn replace(&self, ranges: &[(Range<u64>, Option<Extent>)]) -> Self {
        let touched = ranges.iter().flat_map(|(range, _)| self.slice(range.clone()).map(drop).chain([()]));
        if touched.take(self.len() / SMALL_CHANGE_FACTOR).count() < self.len() / SMALL_CHANGE_FACTOR {
            let mut tree = self.to_tree();
            for (range, extent) in ranges {
                tree.clear(range);
                extent.iter().for_each(|extent| tree.fill(*extent));
            }
            return Self(Form::Tree(Arc::new(tree)));
        }
        let (mut extents, mut from) = (Vec::new(), 0);
        for (range, extent) in ranges {
            extents.extend(self.slice(from..range.start).chain(*extent));
            from = range.end;
        }
        extents.extend(self.slice(from..u64::MAX));
        Self::new(extents)
    }

    /// `None` if finding the changes would cost as much as sending the whole list.
    pub fn changes_to(&self, after: &Self) -> Option<ExtentChanges> {
        let (Right(old), Right(new)) = (self.form(), after.form()) else {
            return (self == after).then(ExtentChanges::default);
        };
        let mut changes = ExtentChanges::default();
        for difference in old.by_offset.diff(&new.by_offset) {
            let (old, new) = match difference {
                DiffItem::Add(_, new) => (None, Some(new)),
                DiffItem::Update { old, new } => (Some(old.0), Some(new.1)),
                DiffItem::Remove(offset, _) => (Some(offset), None),
            };
            changes.removed.extend(old);
            changes.added.extend(new);
        }
        Some(changes)
    }

    pub fn with_changes(&self, changes: &ExtentChanges) -> Self {
        if *changes == ExtentChanges::default() {
            return self.clone();
        }
        let mut tree = self.to_tree();
        changes.removed.iter().for_each(|&offset| tree.remove(offset));
        changes.added.iter().for_each(|&extent| tree.insert(extent));
        Self(Form::Tree(Arc::new(tree)))
    }
}

impl PartialEq for Extents {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().eq(other.iter())
    }
}

impl Eq for Extents {}

impl std::fmt::Debug for Extents {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_list().entries(self.iter()).finish()
    }
}

impl Serialize for Extents {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut list = out.serialize_seq(Some(self.len()))?;
        self.iter().try_for_each(|extent| list.serialize_element(&extent))?;
        list.end()
    }
}

impl<'de> Deserialize<'de> for Extents {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let extents = Vec::<Extent>::deserialize(input)?;
        let fits = |it: &Extent| it.len > 0 && it.offset.max(it.at).checked_add(it.len).is_some();
        match extents.iter().all(fits) && extents.is_sorted_by(|first, second| first.end() <= second.offset) {
            true => Ok(Self::unchanged(extents)),
            false => Err(D::Error::custom("extents are empty, too long or out of order")),
        }
    }
}
