//! Records which node caches what, and which directories are too busy to be worth caching.
//!
//! A lease stays on record until its recall has been answered, so a second change recalls it too rather than overtake
//! the first. A lease on an inode that the holder still uses stays after that, and keeps an unlinked file alive.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use ifs_proto::{InodeId, Leased, NodeId, PartId, Phase, Routing};
use rustc_hash::FxHashMap;

use crate::runtime::clock::Instant;

const HOT_FOR: Duration = Duration::from_secs(1);
/// After this many recalls in quick succession, a part is hot and is no longer leased.
const HOT_AFTER: u32 = 3;
/// Removals in quick succession after which a holder gives up the whole directory, and the most it gives up at once.
const SWEEP_AFTER: u32 = 3;
const SWEEP_LEASES: usize = 8192;
/// Kernels may cache a shard's names under leases from the part that it was split from.
const YOUNG_FOR: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
struct Lease {
    node: NodeId,
    serial: u64,
    /// The serial of the last request whose reply may be cached. Without one, the lease only shows that its holder may
    /// use the inode.
    cached: Option<NonZeroU64>,
}

/// Counts events that each came within [`HOT_FOR`] of the last.
#[derive(Default)]
struct Streak(Option<Instant>, u32);

impl Streak {
    fn is_running(&self) -> bool {
        self.0.is_some_and(|last| last.elapsed() < HOT_FOR)
    }

    fn extend(&mut self) -> u32 {
        *self = Self(Some(Instant::now()), if self.is_running() { self.1 + 1 } else { 1 });
        self.1
    }
}

#[derive(Default)]
struct Activity {
    recalls: Streak,
    changes: Streak,
    /// The last few nodes to change the part, the latest last.
    writers: Vec<NodeId>,
    split_at: Option<Instant>,
}

/// What to take back from one node, with the serial of each lease.
#[derive(Default)]
pub struct RecallSet {
    pub changed: Vec<(Leased, u64)>,
    pub unchanged: Vec<(Leased, u64)>,
}

#[derive(Default)]
pub struct Leases {
    held: BTreeMap<Leased, Vec<Lease>>,
    activity: FxHashMap<PartId, Activity>,
    removals: FxHashMap<(PartId, NodeId), Streak>,
    /// This is set during a move, when no node caches and so no lease is recorded.
    suspended: bool,
    /// The records that changes are waiting for. Nobody may begin to cache them.
    changing: FxHashMap<Leased, Changing>,
}

#[derive(Default)]
struct Changing {
    changes: u32,
    /// Counts the renames that have made this very entry again meanwhile. The kernel of such a node has it cached.
    renewals: u64,
}

impl Leases {
    pub fn follow(&mut self, routing: &Routing) {
        match routing.view.phase {
            Phase::Moving | Phase::Sealed if !self.suspended => {
                *self = Self { suspended: true, changing: std::mem::take(&mut self.changing), ..Self::default() }
            }
            Phase::Moving | Phase::Sealed => {}
            // Others may be caching in a `Reassert` that this node has skipped.
            _ => self.suspended = false,
        }
    }

    pub fn grant(&mut self, key: Leased, node: NodeId, serial: u64, may_cache: bool) {
        if self.suspended {
            return;
        }
        let leases = self.held.entry(key).or_insert_with(|| Vec::with_capacity(1));
        let cached = NonZeroU64::new(serial).filter(|_| may_cache);
        match leases.iter_mut().find(|lease| lease.node == node) {
            Some(lease) => *lease = Lease { node, serial: serial.max(lease.serial), cached: cached.max(lease.cached) },
            None => leases.push(Lease { node, serial, cached }),
        }
    }

    pub fn begin_change(&mut self, keys: &[Leased]) {
        keys.iter().for_each(|key| self.changing.entry(key.clone()).or_default().changes += 1);
    }

    pub fn end_change(&mut self, keys: &[Leased]) {
        for key in keys {
            let Some(changing) = self.changing.get_mut(key) else { continue };
            changing.changes -= 1;
            if changing.changes == 0 {
                self.changing.remove(key);
            }
        }
    }

    pub fn is_changing(&self, key: impl FnOnce() -> Leased) -> bool {
        !self.changing.is_empty() && self.changing.contains_key(&key())
    }

    pub fn renew(&mut self, key: impl FnOnce() -> Leased) {
        if !self.changing.is_empty() {
            self.changing.entry(key()).and_modify(|changing| changing.renewals += 1);
        }
    }

    pub fn renewals(&self, keys: &[Leased]) -> u64 {
        keys.iter().filter_map(|key| self.changing.get(key)).map(|changing| changing.renewals).sum()
    }

    pub fn is_cached_by(&self, key: &Leased, node: NodeId) -> bool {
        self.held.get(key).is_some_and(|leases| leases.iter().any(|it| it.node == node && it.cached.is_some()))
    }

    /// Collects, for each node, the leases by which it keeps these unlinked inodes alive.
    pub fn user_sets(&self, orphans: impl Iterator<Item = InodeId>) -> FxHashMap<NodeId, RecallSet> {
        let mut sets: FxHashMap<NodeId, RecallSet> = FxHashMap::default();
        for key in orphans.map(Leased::Inode) {
            for lease in self.held.get(&key).into_iter().flatten() {
                sets.entry(lease.node).or_default().changed.push((key.clone(), lease.serial));
            }
        }
        sets
    }

    /// Ends the node's lease, unless a request after `serial` renewed it.
    pub fn release(&mut self, key: &Leased, node: NodeId, serial: u64) {
        let Some(leases) = self.held.get_mut(key) else { return };
        leases.retain(|lease| lease.node != node || lease.serial > serial);
        if leases.is_empty() {
            self.held.remove(key);
        }
    }

    pub fn holders(&self, key: &Leased) -> impl Iterator<Item = NodeId> {
        self.held.get(key).into_iter().flatten().map(|lease| lease.node)
    }

    /// Collects, for each node other than `changer`, the leases on `outdated` that it must give up.
    pub fn recall_sets(
        &mut self,
        outdated: &[Leased],
        changer: NodeId,
        routing: &Routing,
    ) -> FxHashMap<NodeId, RecallSet> {
        let mut recall_sets: FxHashMap<NodeId, RecallSet> = FxHashMap::default();
        for key in outdated {
            let Some(leases) = self.held.get_mut(key) else { continue };
            leases.retain(|lease| routing.view.is_live(lease.node));
            let others: Vec<_> =
                leases.iter().copied().filter(|lease| lease.cached.is_some() && lease.node != changer).collect();
            if leases.is_empty() {
                self.held.remove(key);
            }
            if let (Leased::Part(part), false) = (key, others.is_empty()) {
                self.activity.entry(*part).or_default().recalls.extend();
            }
            for lease in others {
                let set = recall_sets.entry(lease.node).or_default();
                set.changed.push((key.clone(), lease.serial));
                if let Leased::Entry(part, ..) = key
                    && self.removals.entry((*part, lease.node)).or_default().extend() == SWEEP_AFTER
                {
                    self.removals.remove(&(*part, lease.node));
                    set.unchanged =
                        self.in_part(*part, lease.node).filter(|other| !outdated.contains(&other.0)).collect();
                }
            }
        }
        recall_sets
    }

    fn in_part(&self, part: PartId, node: NodeId) -> impl Iterator<Item = (Leased, u64)> {
        let serial = move |key: Leased| {
            let lease = self.held.get(&key)?.iter().find(|lease| lease.node == node && lease.cached.is_some())?;
            Some((key, lease.serial))
        };
        let from_part = self.held.range(Leased::Entry(part, Box::default(), InodeId(0))..);
        let entries = from_part.map_while(move |(key, _)| match key {
            Leased::Entry(other, _, inode) if *other == part => Some([key.clone(), Leased::Inode(*inode)]),
            _ => None,
        });
        entries.flatten().take(16 * SWEEP_LEASES).filter_map(serial).take(SWEEP_LEASES)
    }

    /// Ends the leases that a node has given up in answer to a recall. `in_use` is sorted.
    pub fn finish_recall(&mut self, node: NodeId, set: &RecallSet, in_use: &[InodeId]) {
        let used = |inode: &InodeId| in_use.binary_search(inode).is_ok();
        for (key, serial) in &set.changed {
            for lease in self.held.get_mut(key).into_iter().flatten().filter(|lease| lease.node == node) {
                lease.cached.take_if(|cached| cached.get() <= *serial);
            }
            if !matches!(key, Leased::Inode(inode) if used(inode)) {
                self.release(key, node, *serial);
            }
        }
        for (key, serial) in set.unchanged.iter().filter(|(key, _)| !key.inode().as_ref().is_some_and(used)) {
            self.release(key, node, *serial);
        }
    }

    /// Notes a change to the part's entries. Returns whether several nodes are busy in it.
    pub fn changed(&mut self, part: PartId, by: NodeId) -> bool {
        let activity = self.activity.entry(part).or_default();
        if activity.changes.extend() == 1 {
            activity.writers.clear();
        }
        if activity.writers.last() != Some(&by) {
            activity.writers.retain(|&writer| writer != by);
            activity.writers.push(by);
            if activity.writers.len() > 3 {
                activity.writers.remove(0);
            }
            if activity.writers.len() > 1 && activity.recalls.is_running() {
                activity.recalls.extend();
            }
        }
        activity.writers.len() == 3
    }

    pub fn is_hot(&self, part: PartId) -> bool {
        self.activity
            .get(&part)
            .is_some_and(|activity| activity.recalls.is_running() && activity.recalls.1 >= HOT_AFTER)
    }

    pub fn was_split_off(&mut self, part: PartId) {
        self.activity.entry(part).or_default().split_at = Some(Instant::now());
    }

    pub fn is_young(&self, part: PartId) -> bool {
        self.activity.get(&part).is_some_and(Activity::is_young)
    }

    pub fn expire(&mut self) {
        self.activity.retain(|_, part| part.recalls.is_running() || part.changes.is_running() || part.is_young());
        self.removals.retain(|_, streak| streak.is_running());
        self.activity.shrink_to(1024);
    }
}

impl Activity {
    fn is_young(&self) -> bool {
        self.split_at.is_some_and(|at| at.elapsed() < YOUNG_FOR)
    }
}
