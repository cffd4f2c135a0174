//! The records of other nodes that this node caches under leases.
//!
//! A reply and a recall travel separately, so the recall can arrive first. Each request notes the [`Sequence`] at which it
//! began, and whatever was recalled, changed or released since then is used once and not kept.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use ifs_proto::messages::Found;
use ifs_proto::{Entry, InodeId, Leased, Name, Part, PartId, SharedInode, hash_bytes, mix};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::namespace::owner::CACHEABLE_ENTRIES;
use crate::runtime::clock::Instant;

const BUCKETS: usize = 4096;
pub const MAX_RECORDS: usize = 100_000;
/// One record in this many is evicted at a time.
const EVICTED_SHARE: usize = 16;
/// How long the times of a split directory are reused, without a lease.
const HEAD_FOR: Duration = Duration::from_millis(300);
const SCAN_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub u64);

/// A hash of an inode with its times, or of a name. Unrelated things may share a bucket, which only costs a lookup.
#[derive(Clone, Copy)]
pub struct Bucket(usize);

impl Bucket {
    pub fn inode(id: InodeId) -> Self {
        Self(mix(id.0) as usize % BUCKETS)
    }

    pub fn name(dir: InodeId, name: &[u8]) -> Self {
        Self(mix(dir.0 ^ hash_bytes(name)) as usize % BUCKETS)
    }

    pub fn of(key: &Leased) -> Self {
        match key {
            Leased::Inode(id) | Leased::Part(PartId { dir: id, .. }) => Self::inode(*id),
            Leased::Entry(part, name, _) => Self::name(part.dir, name),
        }
    }
}

/// For each bucket, the sequence number at which something in it last went out of date.
pub struct Invalidations(Box<[AtomicU64]>);

impl Default for Invalidations {
    fn default() -> Self {
        Self((0..BUCKETS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Invalidations {
    pub fn set(&self, bucket: Bucket, at: Sequence) {
        self.0[bucket.0].fetch_max(at.0, SeqCst);
    }

    pub fn set_all(&self, at: Sequence) {
        (0..BUCKETS).for_each(|bucket| self.set(Bucket(bucket), at));
    }

    pub fn clear_since(&self, bucket: Bucket, begun: Sequence) -> bool {
        self.0[bucket.0].load(SeqCst) < begun.0
    }
}

struct LeasedPart {
    record: Part,
    missing: FxHashSet<Name>,
    /// Every entry is cached, so any other name is missing.
    complete: bool,
}

/// Lookups in one part that the cache could not answer.
struct Scan {
    at: Instant,
    misses: u64,
    rounds: u32,
    last: Name,
    ascending: u64,
}

pub enum Prefetch {
    WholePart,
    NextPage,
}

#[derive(Default)]
pub struct Cache {
    pub inodes: BTreeMap<InodeId, SharedInode>,
    entries: FxHashMap<PartId, FxHashMap<Name, Entry>>,
    parts: FxHashMap<PartId, LeasedPart>,
    heads: FxHashMap<PartId, (Part, Instant)>,
    scans: FxHashMap<PartId, Scan>,
    /// Inodes whose leases are kept only while this node uses them.
    pub pins: FxHashSet<InodeId>,
    /// The count of inodes, entries, parts and missing names.
    pub records: usize,
    evictions: usize,
    invalidations: Invalidations,
}

impl Cache {
    /// Looks a name up. `Some(None)` is a name that is known to be missing, and `None` one that the cache knows nothing
    /// of.
    pub fn entry(&self, part: PartId, name: &[u8]) -> Option<Option<Entry>> {
        let entry = self.entries.get(&part).and_then(|names| names.get(name)).copied();
        let known =
            entry.is_some() || self.parts.get(&part).is_some_and(|part| part.complete || part.missing.contains(name));
        known.then_some(entry)
    }

    pub fn part(&self, part: PartId) -> Option<Part> {
        self.parts.get(&part).map(|part| part.record)
    }

    pub fn head(&self, part: PartId) -> Option<Part> {
        self.heads.get(&part).filter(|head| head.1.elapsed() < HEAD_FOR).map(|head| head.0)
    }

    pub fn keep_head(&mut self, id: PartId, part: Part) {
        self.heads.insert(id, (part, Instant::now()));
    }

    pub fn listing(&self, part: PartId) -> Option<Vec<(Name, Entry)>> {
        self.parts.get(&part).filter(|part| part.complete)?;
        let mut listing: Vec<_> =
            self.entries.get(&part).into_iter().flatten().map(|(name, entry)| (name.clone(), *entry)).collect();
        listing.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Some(listing)
    }

    pub fn holds(&self, key: &Leased) -> bool {
        match key {
            Leased::Inode(id) => self.inodes.contains_key(id),
            Leased::Part(part) => self.parts.contains_key(part),
            Leased::Entry(part, name, _) => self.entry(*part, name).flatten().is_some(),
        }
    }

    pub fn keep(&mut self, found: &Found, begun: Sequence, entries: bool) {
        for (id, inode) in found.inodes.iter().filter(|_| !found.uncached) {
            if self.invalidations.clear_since(Bucket::inode(*id), begun) {
                self.records += usize::from(self.inodes.insert(*id, inode.clone()).is_none());
            }
        }
        for (part, name, entry) in found.entries.iter().filter(|_| entries && !found.uncached) {
            if self.invalidations.clear_since(Bucket::name(part.dir, name), begun) {
                self.records +=
                    usize::from(self.entries.entry(*part).or_default().insert(name.clone(), *entry).is_none());
            }
        }
        for &(id, record, leased) in &found.parts {
            if leased && self.invalidations.clear_since(Bucket::inode(id.dir), begun) {
                self.records += usize::from(!self.parts.contains_key(&id));
                let fresh = LeasedPart { record, missing: FxHashSet::default(), complete: false };
                self.parts.entry(id).or_insert(fresh).record = record;
            }
        }
    }

    /// Notes that `listing`, begun at `begun`, was all of the part.
    pub fn keep_listing(&mut self, id: PartId, listing: &[(Name, Entry)], begun: Sequence) {
        let all_cached = listing.iter().all(|(name, entry)| self.entry(id, name) == Some(Some(*entry)));
        if all_cached && self.invalidations.clear_since(Bucket::inode(id.dir), begun) {
            self.recount(id);
        }
    }

    fn recount(&mut self, id: PartId) {
        let cached = self.entries.get(&id).map_or(0, FxHashMap::len) as u64;
        if let Some(part) = self.parts.get_mut(&id) {
            part.complete = cached == part.record.entries;
        }
    }

    pub fn keep_missing(&mut self, id: PartId, name: &[u8], begun: Sequence) {
        if let Some(part) =
            self.parts.get_mut(&id).filter(|_| self.invalidations.clear_since(Bucket::inode(id.dir), begun))
        {
            self.records += usize::from(part.missing.insert(name.into()));
        }
    }

    /// Makes whole inodes of a reply's patches, where they fit what is cached.
    pub fn apply_patches(&self, found: &mut Found) {
        for (id, patch) in std::mem::take(&mut found.patches) {
            let before = self.inodes.get(&id).filter(|before| patch.fits(before));
            found.inodes.extend(before.map(|before| (id, SharedInode::new(patch.apply(before)))));
        }
    }

    /// Puts the result of this node's own change in place of the records that it outdated.
    pub fn replace(&mut self, outdated: &[Leased], found: &Found, begun: Sequence, now: Sequence) {
        let renewed = |id: &PartId| found.parts.iter().any(|part| part.0 == *id && part.2);
        let was_complete = |id: &PartId| self.parts.get(id).is_some_and(|part| part.complete);
        let complete: Vec<_> = found.parts.iter().map(|part| part.0).filter(was_complete).collect();
        for key in outdated {
            match key {
                Leased::Part(id) if renewed(id) && self.invalidations.clear_since(Bucket::inode(id.dir), begun) => {}
                _ => self.remove(key),
            }
        }
        for (id, name, _) in &found.entries {
            self.records -= usize::from(self.parts.get_mut(id).is_some_and(|part| part.missing.remove(name)));
        }
        self.keep(found, begun, true);
        complete.into_iter().for_each(|id| self.recount(id));
        outdated.iter().for_each(|key| self.invalidations.set(Bucket::of(key), now));
    }

    pub fn outdate(&mut self, key: &Leased, now: Sequence) {
        self.remove(key);
        self.invalidations.set(Bucket::of(key), now);
    }

    fn remove(&mut self, key: &Leased) {
        let removed = match key {
            Leased::Inode(id) => self.inodes.remove(id).is_some(),
            Leased::Part(id) => {
                self.heads.remove(id);
                let part = self.parts.remove(id);
                self.records -= part.as_ref().map_or(0, |part| part.missing.len());
                part.is_some()
            }
            Leased::Entry(id, name, _) => {
                self.parts.get_mut(id).into_iter().for_each(|part| part.complete = false);
                let removed = self.entries.get_mut(id).is_some_and(|names| names.remove(name).is_some());
                if self.entries.get(id).is_some_and(FxHashMap::is_empty) {
                    self.entries.remove(id);
                }
                removed
            }
        };
        self.records = self.records.saturating_sub(removed.into());
    }

    pub fn clear(&mut self, now: Sequence) {
        let Self { pins, invalidations, .. } = std::mem::take(self);
        invalidations.set_all(now);
        (self.pins, self.invalidations) = (pins, invalidations);
    }

    /// Drops the records of the next few buckets, and returns the leases under which they were kept. That is a random
    /// choice, so a scan of more than fits still finds most of its records here when it comes round again.
    pub fn evict(&mut self, now: Sequence) -> Vec<Leased> {
        self.evictions += 1;
        let is_due = |bucket: Bucket| bucket.0 % EVICTED_SHARE == self.evictions % EVICTED_SHARE;
        let inodes = self.inodes.keys().filter(|id| is_due(Bucket::inode(**id))).map(|id| Leased::Inode(*id));
        let parts = self.parts.keys().filter(|id| is_due(Bucket::inode(id.dir))).map(|id| Leased::Part(*id));
        let entries = self.entries.iter().flat_map(|(part, names)| {
            let due = names.iter().filter(move |(name, _)| is_due(Bucket::name(part.dir, name)));
            due.map(|(name, entry)| Leased::Entry(*part, name.clone(), entry.inode))
        });
        let evicted = Vec::from_iter(inodes.chain(parts).chain(entries));
        evicted.iter().for_each(|key| self.outdate(key, now));
        evicted
    }

    /// Notes a miss. Fetching ahead pays once the misses have cost about as much as it would.
    pub fn missed(&mut self, id: PartId, name: &[u8], entries: u64) -> Option<Prefetch> {
        let fresh = || Scan { at: Instant::now(), misses: 0, rounds: 0, last: Name::default(), ascending: 0 };
        let scan = self.scans.entry(id).or_insert_with(fresh);
        scan.ascending = if *name > *scan.last { scan.ascending + 1 } else { 0 };
        (scan.at, scan.last, scan.misses) = (Instant::now(), name.into(), scan.misses + 1);
        if entries > CACHEABLE_ENTRIES {
            return (scan.ascending >= 16).then_some(Prefetch::NextPage);
        }
        (scan.misses >= (3 + entries / 256) << (3 * scan.rounds.min(8))).then(|| {
            (scan.misses, scan.rounds) = (0, scan.rounds + 1);
            Prefetch::WholePart
        })
    }

    pub fn expire(&mut self) {
        self.scans.retain(|_, scan| scan.at.elapsed() < SCAN_FOR);
        self.heads.retain(|_, head| head.1.elapsed() < HEAD_FOR);
    }
}
