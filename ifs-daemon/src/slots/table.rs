//! The records of every slot that this node serves or backs up. The table does not know which is which: the view tells.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use ifs_proto::{
    Cached, Change, Entry, Guard, InodeId, Intent, Lock, Name, Part, PartId, Patch, RequestId, Role, SharedInode,
    SlotId, StoreId,
};

/// Records are written only through [`Table::apply`]. A clone is a snapshot, which shares the inodes.
#[derive(Clone, Default)]
pub struct Table {
    pub inodes: BTreeMap<InodeId, SharedInode>,
    pub parts: BTreeMap<PartId, Part>,
    pub entries: BTreeMap<PartId, BTreeMap<Name, Entry>>,
    pub cached: BTreeMap<(InodeId, StoreId), Cached>,
    pub locks: BTreeMap<InodeId, Vec<Lock>>,
    pub intents: BTreeMap<(RequestId, SlotId), Arc<Intent>>,
    pub outcomes: BTreeMap<(RequestId, SlotId), bool>,
    /// Derived from `inodes`: those without a name, and those that write-back has work for.
    pub orphans: BTreeSet<InodeId>,
    pub unsaved: BTreeSet<InodeId>,
}

fn put<K: Ord, V: Clone>(map: &mut BTreeMap<K, V>, key: K, value: &Option<V>) {
    match value {
        Some(value) => map.insert(key, value.clone()),
        None => map.remove(&key),
    };
}

fn mark(set: &mut BTreeSet<InodeId>, inode: InodeId, member: bool) {
    _ = if member { set.insert(inode) } else { set.remove(&inode) };
}

impl Table {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Inode(id, inode) => {
                mark(&mut self.orphans, *id, inode.as_ref().is_some_and(|inode| inode.links == 0));
                mark(&mut self.unsaved, *id, inode.as_ref().is_some_and(|inode| inode.is_unsaved()));
                put(&mut self.inodes, *id, inode);
            }
            Change::Patch(id, patch) => {
                if let Some(after) = self.inodes.get(id).map(|before| SharedInode::new(patch.apply(before))) {
                    self.apply(&Change::Inode(*id, Some(after)));
                }
            }
            Change::Part(id, part) => {
                if part.is_none_or(|part| part.role == Role::Head) {
                    self.entries.remove(id);
                }
                put(&mut self.parts, *id, part);
            }
            Change::Entry(part, name, Some(entry)) => {
                _ = self.entries.entry(*part).or_default().insert(name.clone(), *entry)
            }
            Change::Entry(part, name, None) => {
                let emptied =
                    self.entries.get_mut(part).is_some_and(|names| names.remove(name).is_some() && names.is_empty());
                if emptied {
                    self.entries.remove(part);
                }
            }
            Change::Cached(inode, store, cached) => put(&mut self.cached, (*inode, *store), cached),
            Change::Locks(inode, locks) => put(&mut self.locks, *inode, locks),
            Change::Intent(id, slot, intent) => put(&mut self.intents, (*id, *slot), intent),
            Change::Outcome(id, slot, outcome) => put(&mut self.outcomes, (*id, *slot), outcome),
        }
    }

    /// Returns what a change that is about to be applied does to a long file, for those who have the file as it is now.
    pub fn patch_for(&self, change: &Change) -> Option<(InodeId, Patch)> {
        let Change::Inode(id, Some(after)) = change else { return None };
        Some((*id, Patch::between(self.inodes.get(id)?, after)?))
    }

    pub fn entry(&self, part: PartId, name: &[u8]) -> Option<Entry> {
        self.entries.get(&part)?.get(name).copied()
    }

    pub fn entries_after<'a>(
        &'a self,
        part: PartId,
        after: Option<&[u8]>,
    ) -> impl Iterator<Item = (&'a Name, &'a Entry)> + use<'a> {
        let from = after.map_or(Unbounded, Excluded);
        self.entries.get(&part).map(|names| names.range::<[u8], _>((from, Unbounded))).into_iter().flatten()
    }

    pub fn cached_of(&self, inode: InodeId) -> impl Iterator<Item = (StoreId, &Cached)> {
        self.cached.range((inode, StoreId(0))..=(inode, StoreId(u32::MAX))).map(|(key, cached)| (key.1, cached))
    }

    pub fn is_guarded(&self, guard: Guard) -> bool {
        self.intents.values().any(|intent| intent.guards.contains(&guard))
    }

    pub fn retain(&mut self, keep: impl Fn(SlotId) -> bool) {
        self.inodes.retain(|inode, _| keep(inode.slot()));
        self.parts.retain(|part, _| keep(part.slot()));
        self.entries.retain(|part, _| keep(part.slot()));
        self.cached.retain(|key, _| keep(key.0.slot()));
        self.locks.retain(|inode, _| keep(inode.slot()));
        self.intents.retain(|key, _| keep(key.1));
        self.outcomes.retain(|key, _| keep(key.1));
        self.orphans.retain(|inode| keep(inode.slot()));
        self.unsaved.retain(|inode| keep(inode.slot()));
    }

    /// Lists every record after the one that `last` changed, in a fixed order, so that a copy can go on where it left
    /// off.
    pub fn records_after<'a>(&'a self, last: Option<&'a Change>) -> impl Iterator<Item = Change> + 'a {
        let reached = last.map_or(0, |last| match last {
            Change::Inode(..) | Change::Patch(..) => 0,
            Change::Part(..) => 1,
            Change::Entry(..) => 2,
            Change::Cached(..) => 3,
            Change::Locks(..) => 4,
            Change::Intent(..) => 5,
            Change::Outcome(..) => 6,
        });
        macro_rules! rest {
            ($turn:expr, $map:ident, $last:pat => $key:expr) => {{
                let from = if let Some($last) = last { Excluded($key) } else { Unbounded };
                self.$map.range((from, Unbounded)).take_while(move |_| (0..=$turn).contains(&reached))
            }};
        }
        let unfinished_part = match last {
            Some(Change::Entry(part, name, _)) => {
                Some(self.entries_after(*part, Some(name)).map(move |named| (part, named)))
            }
            _ => None,
        };
        let later_parts = rest!(2, entries, Change::Entry(part, ..) => *part);
        let later_entries = later_parts.flat_map(|(part, names)| names.iter().map(move |named| (part, named)));
        let entries = unfinished_part.into_iter().flatten().chain(later_entries);
        rest!(0, inodes, Change::Inode(id, _) => *id)
            .map(|(id, inode)| Change::Inode(*id, Some(inode.clone())))
            .chain(rest!(1, parts, Change::Part(id, _) => *id).map(|(id, part)| Change::Part(*id, Some(*part))))
            .chain(entries.map(|(part, (name, entry))| Change::Entry(*part, name.clone(), Some(*entry))))
            .chain(
                rest!(3, cached, Change::Cached(id, store, _) => (*id, *store))
                    .map(|(key, cached)| Change::Cached(key.0, key.1, Some(cached.clone()))),
            )
            .chain(
                rest!(4, locks, Change::Locks(id, _) => *id).map(|(id, locks)| Change::Locks(*id, Some(locks.clone()))),
            )
            .chain(
                rest!(5, intents, Change::Intent(id, slot, _) => (*id, *slot))
                    .map(|(key, intent)| Change::Intent(key.0, key.1, Some(intent.clone()))),
            )
            .chain(
                rest!(6, outcomes, Change::Outcome(id, slot, _) => (*id, *slot))
                    .map(|(key, outcome)| Change::Outcome(key.0, key.1, Some(*outcome))),
            )
    }
}
