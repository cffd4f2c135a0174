//! Answers reads and changes for the slots that this node serves.
//!
//! A change is applied only after other nodes' leases on it have been recalled. Records that an intent guards are
//! neither read nor changed until it is decided, which is what makes changes across nodes atomic.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::messages::{Action, FileCopies, Found, Query};
use ifs_proto::{
    Change, Entry, Error, Guard, InodeId, Intent, Leased, Lock, Name, NodeId, PartId, RequestId, Result, Role, SlotId,
    Step,
};

use super::leases::Leases;
use super::recall::{Outdated, RecallSets};
use super::{Owner, state_machine};
use crate::runtime::LockGuard;
use crate::runtime::clock::{Instant, timeout};
use crate::slots::{State, Table};

/// How long one request waits here before its sender is told to try again.
const WAIT: Duration = Duration::from_secs(2);
const PAGE_ENTRIES: usize = 8192;
const PAGE_INODES: usize = 1024;
const PAGE_BYTES: usize = 1 << 20;
/// Parts with more entries than this are listed without leases.
pub const CACHEABLE_ENTRIES: u64 = 16_384;

/// What has come of one attempt at an action.
enum Progress {
    Done(Found),
    MustRecall(RecallSets),
}

impl Owner {
    pub(super) fn leases(&self, state: &State) -> LockGuard<'_, Leases> {
        let mut leases = self.leases.lock();
        leases.follow(&state.routing);
        leases
    }

    /// Runs `attempt` under the table's lock until it stops answering `None`.
    async fn serve<T>(&self, slot: SlotId, mut attempt: impl FnMut(&mut State) -> Result<Option<T>>) -> Result<T> {
        let mut begun = None;
        loop {
            self.cluster.wait_for_lease().await?;
            let unblocked = self.unblocked.notified();
            {
                let mut state = self.slots.lock();
                if !state.serves(slot) {
                    return Err(Error::NotMine);
                }
                if let Some(answer) = attempt(&mut state)? {
                    return Ok(answer);
                }
            }
            if begun.get_or_insert_with(Instant::now).elapsed() > WAIT {
                return Err(Error::NotMine);
            }
            let _ = Box::pin(timeout(Duration::from_millis(25), unblocked)).await;
        }
    }

    pub(super) async fn answer(&self, from: RequestId, query: &Query) -> Result<Found> {
        let guard = query.guard();
        let found = self.serve(guard.slot(), |state| {
            if state.table.is_guarded(guard) { Ok(None) } else { self.read_records(state, from, query).map(Some) }
        });
        let found = found.await;
        if from.node != self.cluster.me() {
            self.slots.wait_for_backup().await?;
        }
        found
    }

    fn read_records(&self, state: &State, from: RequestId, query: &Query) -> Result<Found> {
        let (table, mut leases, mut found) = (&state.table, self.leases(state), Found::default());
        let part_of =
            |id: PartId| table.parts.get(&id).filter(|part| part.role != Role::Head).copied().ok_or(Error::Conflict);
        let inode_here = |id: InodeId| {
            let here = state.serves(id.slot()) && !table.is_guarded(Guard::Inode(id));
            table.inodes.get(&id).filter(|_| here).map(|inode| (id, inode.clone()))
        };
        match query {
            Query::Inode(id) => found.inodes.push(inode_here(*id).ok_or(Error::Stale)?),
            Query::Part { part, lease } => {
                found.parts.push((
                    *part,
                    *table.parts.get(part).ok_or(Error::Conflict)?,
                    *lease && !leases.is_hot(*part),
                ));
            }
            Query::Entry(part, name) => {
                let entry = table.entry(*part, name);
                found.parts.push((*part, part_of(*part)?, entry.is_none() && !leases.is_hot(*part)));
                found.entries.extend(entry.map(|entry| (*part, name.clone(), entry)));
                found.inodes.extend(entry.and_then(|entry| inode_here(entry.inode)));
            }
            Query::List { part, after, with_inodes } => {
                let record = part_of(*part)?;
                let leased = record.entries <= CACHEABLE_ENTRIES && !leases.is_hot(*part);
                found.parts.push((*part, record, leased));
                let (mut rest, mut bytes) = (table.entries_after(*part, after.as_deref()), 0);
                for (name, entry) in rest.by_ref().take(if *with_inodes { PAGE_INODES } else { PAGE_ENTRIES }) {
                    found.entries.push((*part, name.clone(), *entry));
                    if let Some((id, inode)) = inode_here(entry.inode).filter(|_| *with_inodes && bytes < PAGE_BYTES) {
                        bytes += 64 + inode.weight();
                        found.inodes.push((id, inode));
                    }
                }
                found.more = rest.next().is_some();
            }
        }
        withhold_changing(&leases, &mut found);
        if from.node != state.routing.me {
            grant(&mut leases, &found, from, query.leases_entries(&found));
        }
        Ok(found)
    }

    /// Recalls what an action outdates, applies it, and for another node's request waits for the backup. `floor` is
    /// `None` for this node's own one-step changes, which are never sent again and need no outcome record.
    pub async fn execute(&self, id: RequestId, floor: Option<u64>, action: &Action) -> Result<Found> {
        let mut outdated = Outdated::new(self, action.outdates(), id.node);
        let done = loop {
            match self.serve(action.slot(), |state| self.try_action(state, id, floor, action, &mut outdated)).await {
                Ok(Progress::MustRecall(sets)) => Box::pin(outdated.recall(sets)).await?,
                Ok(Progress::Done(found)) => break Ok(found),
                Err(error) => break Err(error),
            }
        };
        drop(outdated);
        if id.node != self.cluster.me() {
            Box::pin(self.slots.wait_for_backup()).await?;
        }
        done
    }

    /// Checks the action against the table, and commits it or keeps it as an intent. `None` says that it must wait.
    fn try_action(
        &self,
        state: &mut State,
        id: RequestId,
        floor: Option<u64>,
        action: &Action,
        outdated: &mut Outdated,
    ) -> Result<Option<Progress>> {
        let slot = action.slot();
        let (steps, is_new_change) = match action {
            Action::Finish { commit, .. } => {
                return Ok(Some(Progress::Done(self.finish(state, id, slot, *commit, id))));
            }
            Action::Apply { steps, decides } => (steps, !decides),
            Action::Prepare { steps, first, .. } => (steps, *first),
        };
        // The request may have been waiting since before its sender, and so its sender's locks, were given up.
        if !state.routing.view.is_live(id.node) {
            return Err(Error::Fenced);
        }
        let mut record = Vec::new();
        if let Some(floor) = floor {
            match state.table.outcomes.get(&(id, slot)) {
                Some(true) => return Ok(Some(Progress::Done(Found::default()))),
                Some(false) => return Err(Error::Abandoned),
                None if id.serial < self.raise_floor(id.node, floor) => return Err(Error::Abandoned),
                None => record = expired_outcomes(state, id.node, floor),
            }
            if matches!(action, Action::Prepare { .. }) && state.table.intents.contains_key(&(id, slot)) {
                return Ok(Some(Progress::Done(Found::default())));
            }
        }
        let all_here = steps.iter().all(|step| step.guard().slot() == slot || state.serves(step.guard().slot()));
        if all_here && self.must_wait(state, steps, is_new_change) {
            return Ok(None);
        }
        let now = self.cluster.net.clock.now();
        let checked = if all_here {
            state_machine::run(&state.table, &state.routing.view, now, steps)
        } else {
            Err(Error::Abandoned)
        };
        if let Some(sets) = checked.is_ok().then(|| outdated.still_cached(state)).flatten() {
            return Ok(Some(Progress::MustRecall(sets)));
        }
        let done = match (checked, action) {
            (Ok(changes), Action::Prepare { decider, .. }) => {
                let (guards, is_split) = (steps.iter().map(Step::guard).collect(), steps.iter().any(Step::is_of_split));
                let intent = Intent { changes, guards, decider: *decider, is_split };
                record.push(Change::Intent(id, slot, Some(Arc::new(intent))));
                self.slots.commit(state, record);
                Found::default()
            }
            (Ok(changes), _) => {
                record.extend(changes);
                record.extend(floor.map(|_| Change::Outcome(id, slot, Some(true))));
                self.queues.note_dead_copies(state, steps);
                self.commit_and_grant(state, id, record)
            }
            (Err(error), _) => {
                // A delayed duplicate must not succeed after the sender was told of the failure.
                record.extend(floor.map(|_| Change::Outcome(id, slot, Some(false))));
                self.slots.commit(state, record);
                return Err(error);
            }
        };
        Ok(Some(Progress::Done(done)))
    }

    fn must_wait(&self, state: &State, steps: &[Step], is_new_change: bool) -> bool {
        let in_young_part = |step: &Step| matches!(step, Step::SetEntry { part, from: Some(_), .. } if self.leases(state).is_young(*part));
        state.is_backlogged()
            || is_new_change && self.changes_paused.is_on()
            || steps.iter().any(|step| state.table.is_guarded(step.guard()) || in_young_part(step))
    }

    fn raise_floor(&self, node: NodeId, floor: u64) -> u64 {
        *self.floors.lock().entry(node).and_modify(|known| *known = floor.max(*known)).or_insert(floor)
    }

    /// Commits or drops an intent. The outcome record that it leaves stops a delayed duplicate of the `Prepare` from
    /// making the intent again.
    pub(super) fn finish(&self, state: &mut State, id: RequestId, slot: SlotId, commit: bool, by: RequestId) -> Found {
        let intent = state.table.intents.get(&(id, slot)).filter(|_| commit);
        let mut changes = intent.map(|intent| intent.changes.clone()).unwrap_or_default();
        changes.extend([Change::Intent(id, slot, None), Change::Outcome(id, slot, Some(commit))]);
        self.commit_and_grant(state, by, changes)
    }

    /// Commits, and leases the new records to the node that asked for them.
    fn commit_and_grant(&self, state: &mut State, by: RequestId, changes: Vec<Change>) -> Found {
        let (mut leases, mut found, mut unblocks) = (self.leases(state), Found::default(), false);
        let remote = by.node != state.routing.me;
        for change in &changes {
            match change {
                Change::Inode(id, Some(inode)) => {
                    self.queues.note_inode(state, *id, Some(inode));
                    found.inodes.push((*id, inode.clone()));
                    found.earlier_version = state.table.inodes.get(id).map(|before| before.version);
                }
                Change::Entry(part, name, entry) if remote => {
                    if let Some(before) = state.table.entry(*part, name) {
                        leases.release(&Leased::Entry(*part, name.clone(), before.inode), by.node, u64::MAX);
                    }
                    found.entries.extend(entry.map(|entry| (*part, name.clone(), entry)));
                }
                Change::Entry(part, name, Some(entry)) => {
                    leases.renew(|| Leased::Entry(*part, name.clone(), entry.inode))
                }
                Change::Part(id, Some(part)) => {
                    if part.role == Role::Shard && !state.table.parts.contains_key(id) {
                        leases.was_split_off(*id);
                    }
                    self.queues.note_part(*id, part, leases.changed(*id, by.node));
                    let leased = remote && leases.holders(&Leased::Part(*id)).any(|node| node == by.node);
                    found.parts.push((*id, *part, leased));
                }
                Change::Part(id, None) => leases.release(&Leased::Part(*id), by.node, u64::MAX),
                Change::Locks(..) | Change::Intent(..) => unblocks = true,
                _ => {}
            }
        }
        // Filling a part, for a split or an import, is no sign that the node will use its contents.
        if found.entries.len() > 2 {
            found = Found::default();
        }
        if remote {
            withhold_changing(&leases, &mut found);
            let is_cached = |(id, _): &(InodeId, _)| leases.is_cached_by(&Leased::Inode(*id), by.node);
            let patches = changes.iter().filter_map(|change| state.table.patch_for(change)).filter(is_cached);
            found.patches = patches.filter(|patch| !found.uncached && found.inode(patch.0).is_some()).collect();
            // A kernel keeps a name that it has renamed, whatever the reply says.
            grant(&mut leases, &found, by, true);
            found.inodes.retain(|(id, _)| found.patches.iter().all(|patch| patch.0 != *id));
        }
        drop(leases);
        self.slots.commit(state, changes);
        if unblocks {
            self.unblocked.notify_waiters();
        }
        found
    }

    /// Tells whether a change across nodes was decided here. If it has not been yet, this makes sure that it never will
    /// be.
    pub(super) async fn resolve(&self, id: RequestId, decider: SlotId) -> Result<bool> {
        let outcome = self.serve(decider, |state| {
            let outcome = state.table.outcomes.get(&(id, decider)).copied();
            if outcome.is_none() {
                self.slots.commit(state, vec![Change::Outcome(id, decider, Some(false))]);
            }
            Ok(Some(outcome.unwrap_or(false)))
        });
        let outcome = outcome.await?;
        self.slots.wait_for_backup().await?;
        Ok(outcome)
    }

    pub(super) async fn file_copies(&self, inodes: &[InodeId]) -> Result<Vec<Option<FileCopies>>> {
        self.cluster.wait_for_lease().await?;
        let state = self.slots.lock();
        let of = |&id: &InodeId| {
            if !state.serves(id.slot()) {
                return Err(Error::NotMine);
            }
            let cached = || state.table.cached_of(id).map(|(store, cached)| (store, cached.clone())).collect();
            Ok(state.table.inodes.get(&id).map(|inode| (inode.clone(), cached())))
        };
        inodes.iter().map(of).collect()
    }

    /// Returns the lock that stands in the way of `wanted`, after waiting a while for it to go.
    pub(super) async fn blocker(&self, inode: InodeId, wanted: Lock, wait: Duration) -> Result<Option<Lock>> {
        let begun = Instant::now();
        let blocker = self.serve(inode.slot(), |state| {
            let blocker =
                state_machine::live_locks(&state.table, &state.routing.view, inode).find(|held| held.blocks(&wanted));
            Ok((blocker.is_none() || begun.elapsed() >= wait.min(WAIT / 2)).then_some(blocker))
        });
        blocker.await
    }
}

/// Takes back the right to cache what a change is waiting for.
fn withhold_changing(leases: &Leases, found: &mut Found) {
    found.parts.iter_mut().for_each(|(id, _, leased)| *leased &= !leases.is_changing(|| Leased::Part(*id)));
    let is_changing =
        |(part, name, entry): &(_, Name, Entry)| leases.is_changing(|| Leased::Entry(*part, name.clone(), entry.inode));
    found.uncached = found.inodes.iter().any(|(id, _)| leases.is_changing(|| Leased::Inode(*id)))
        || found.entries.iter().any(is_changing);
}

fn grant(leases: &mut Leases, found: &Found, to: RequestId, entries: bool) {
    found.inodes.iter().for_each(|(id, _)| leases.grant(Leased::Inode(*id), to.node, to.serial, !found.uncached));
    let parts = found.parts.iter().filter(|part| part.2).map(|part| Leased::Part(part.0));
    let names = found.entries.iter().filter(|_| entries);
    let names = names.map(|(part, name, entry)| Leased::Entry(*part, name.clone(), entry.inode));
    parts.chain(names).for_each(|key| leases.grant(key, to.node, to.serial, true));
}

/// Returns deletions of the outcome records that `node` will not ask about again.
pub(super) fn expired_outcomes(state: &State, node: NodeId, floor: u64) -> Vec<Change> {
    let Table { outcomes, .. } = &state.table;
    let below =
        outcomes.range((RequestId { node, serial: 0 }, SlotId(0))..(RequestId { node, serial: floor }, SlotId(0)));
    below.filter(|(key, _)| state.serves(key.1)).map(|(key, _)| Change::Outcome(key.0, key.1, None)).collect()
}
