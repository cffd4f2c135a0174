//! The owner's background work: freeing orphans, deciding intents whose sender is stuck, and forgetting dead senders.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::messages::Resolve;
use ifs_proto::{Change, Guard, InodeId, Leased, Phase, RequestId, Result, SlotId};

use super::Owner;
use super::server::expired_outcomes;
use crate::runtime::clock::{Instant, sleep};

const TICK: Duration = Duration::from_millis(500);
/// After this many ticks, an intent's sender is presumed to be stuck.
const INTENT_TICKS: u32 = 4;
const SPLIT_TICKS: u32 = 30;
const CHECK_ORPHANS_EVERY: Duration = Duration::from_secs(10);
/// A dead node's outcome records are kept this long, by when all of its intents have been decided.
const FORGET_DEAD_AFTER: Duration = Duration::from_secs(60);
const REAP_BATCH: usize = 1024;

impl Owner {
    pub(super) async fn reap_orphans(self: Arc<Self>) {
        loop {
            tokio::select! {
                () = self.queues.orphaned.filled() => sleep(Duration::from_millis(50)).await,
                () = self.cluster.runtime.tick(TICK) => {}
            }
            self.queues.orphaned.take();
            self.reap().await;
        }
    }

    /// Frees the unlinked inodes that no node uses. Returns whether there were any.
    pub async fn reap(&self) -> bool {
        let (mut from, mut any) = (InodeId(0), false);
        while let Some((last, reaped)) = self.reap_batch(from) {
            (from, any) = (InodeId(last.0 + 1), any || reaped);
            tokio::task::yield_now().await;
        }
        any
    }

    fn reap_batch(&self, from: InodeId) -> Option<(InodeId, bool)> {
        let mut state = self.slots.lock();
        if state.routing.view.phase != Phase::Steady
            || self.changes_paused.is_on()
            || self.cluster.lease_left().is_zero()
        {
            return None;
        }
        let batch: Vec<_> = state.table.orphans.range(from..).take(REAP_BATCH).copied().collect();
        let (table, leases, mut changes) = (&state.table, self.leases(&state), Vec::new());
        for &id in batch.iter().filter(|id| state.serves(id.slot())) {
            let leased = leases.holders(&Leased::Inode(id)).any(|node| state.routing.view.is_live(node));
            if leased || table.unsaved.contains(&id) || table.is_guarded(Guard::Inode(id)) || self.in_local_use(id) {
                continue;
            }
            self.queues.note_inode(&state, id, None);
            changes.push(Change::Inode(id, None));
            changes.extend(table.cached_of(id).map(|(store, _)| Change::Cached(id, store, None)));
            changes.extend(table.locks.contains_key(&id).then_some(Change::Locks(id, None)));
        }
        drop(leases);
        let reaped = !changes.is_empty();
        self.slots.commit(&mut state, changes);
        batch.last().map(|&last| (last, reaped))
    }

    pub(super) async fn maintain(self: Arc<Self>) {
        let (mut intents, mut steady_since) = (Vec::<((RequestId, SlotId), u32)>::new(), Instant::now());
        loop {
            self.cluster.runtime.tick(TICK).await;
            self.leases.lock().expire();
            let mut state = self.slots.lock();
            let served = state.table.intents.keys().filter(|key| state.serves(key.1));
            intents = served
                .map(|&key| (key, intents.iter().find(|seen| seen.0 == key).map_or(0, |seen| seen.1 + 1)))
                .collect();
            for &((id, slot), ticks) in &intents {
                let patience = if state.table.intents[&(id, slot)].is_split { SPLIT_TICKS } else { INTENT_TICKS };
                if ticks > 0 && (ticks % patience == 0 || !state.routing.view.is_live(id.node)) {
                    self.cluster.runtime.jobs.spawn("namespace.resolve_intent", self.clone().resolve_intent(id, slot));
                }
            }
            if state.routing.view.phase != Phase::Steady {
                steady_since = Instant::now();
            } else if steady_since.elapsed() > FORGET_DEAD_AFTER {
                steady_since = Instant::now();
                let view = &state.routing.view;
                self.floors.lock().retain(|&node, _| view.is_live(node));
                let mut dead: Vec<_> =
                    state.table.outcomes.keys().map(|key| key.0.node).filter(|&node| !view.is_live(node)).collect();
                dead.dedup();
                let changes = dead.into_iter().flat_map(|node| expired_outcomes(&state, node, u64::MAX)).collect();
                self.slots.commit(&mut state, changes);
            }
        }
    }

    async fn resolve_intent(self: Arc<Self>, id: RequestId, slot: SlotId) -> Result<()> {
        let Some(intent) = self.slots.lock().table.intents.get(&(id, slot)).cloned() else { return Ok(()) };
        let commit = self.slots.call(intent.decider, &Resolve { id, decider: intent.decider }).await?;
        let mut state = self.slots.lock();
        if state.serves(slot) && state.table.intents.contains_key(&(id, slot)) {
            let me = state.routing.me;
            self.finish(&mut state, id, slot, commit, RequestId { node: me, serial: 0 });
        }
        Ok(())
    }

    /// Asks the nodes that keep unlinked files alive whether they still use them, since a reply or a release may be lost.
    pub(super) async fn check_orphans(self: Arc<Self>) {
        loop {
            self.cluster.runtime.tick(CHECK_ORPHANS_EVERY).await;
            let sets = {
                let state = self.slots.lock();
                self.leases(&state).user_sets(state.table.orphans.iter().copied())
            };
            let _ = self.recall_all(sets).await;
        }
    }
}
