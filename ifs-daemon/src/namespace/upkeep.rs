//! The namespace's background work: freeing orphans, deciding stale intents, and giving leases back.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::messages::{Release, Resolve};
use ifs_proto::{Change, Guard, InodeId, Leased, NodeId, Phase, RequestId, Result, SlotId};

use super::cache::MAX_RECORDS;
use super::server::forgettable;
use super::{KERNEL_TTL, Namespace};
use crate::runtime::Job;
use crate::runtime::clock::{Instant, sleep};

const TICK: Duration = Duration::from_millis(500);
/// Ticks after which an intent's sender is presumed stuck.
const INTENT_TICKS: u32 = 4;
/// By then every intent of a dead node has been decided.
const FORGET_DEAD_AFTER: Duration = Duration::from_secs(60);
const REAP_BATCH: usize = 1024;

impl Namespace {
    pub(super) async fn reap_orphans(self: Arc<Self>) {
        loop {
            tokio::select! {
                () = self.chores.orphaned.filled() => sleep(Duration::from_millis(50)).await,
                () = self.cluster.runtime.tick(TICK) => {}
            }
            self.chores.orphaned.take();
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
            if leased || table.unsaved.contains(&id) || table.is_guarded(Guard::Inode(id)) || self.in_use(id) {
                continue;
            }
            self.chores.note_inode(&state, id, None);
            changes.push(Change::Inode(id, None));
            changes.extend(table.cached_of(id).map(|(store, _)| Change::Cached(id, store, None)));
            changes.extend(table.locks.contains_key(&id).then_some(Change::Locks(id, None)));
        }
        drop(leases);
        let reaped = !changes.is_empty();
        self.slots.commit(&mut state, changes);
        batch.last().map(|&last| (last, reaped))
    }

    pub(super) async fn tidy(self: Arc<Self>) {
        let (mut intents, mut steady_since) = (Vec::<((RequestId, SlotId), u32)>::new(), Instant::now());
        loop {
            self.cluster.runtime.tick(TICK).await;
            self.leases.lock().cool();
            self.give_back();
            let mut state = self.slots.lock();
            let served = state.table.intents.keys().filter(|key| state.serves(key.1));
            intents = served
                .map(|&key| (key, intents.iter().find(|seen| seen.0 == key).map_or(0, |seen| seen.1 + 1)))
                .collect();
            for &((id, slot), ticks) in &intents {
                if ticks > 0 && (ticks % INTENT_TICKS == 0 || !state.routing.view.is_live(id.node)) {
                    self.cluster.runtime.jobs.spawn("namespace.resolve_intent", self.clone().decide_for(id, slot));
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
                let changes = dead.into_iter().flat_map(|node| forgettable(&state, node, u64::MAX)).collect();
                self.slots.commit(&mut state, changes);
            }
        }
    }

    async fn decide_for(self: Arc<Self>, id: RequestId, slot: SlotId) -> Result<()> {
        let Some(intent) = self.slots.lock().table.intents.get(&(id, slot)).cloned() else { return Ok(()) };
        let commit = self.slots.call(intent.decider, &Resolve { id, decider: intent.decider }).await?;
        let outdated: Vec<_> = {
            let mut state = self.slots.lock();
            if !state.serves(slot) || !state.table.intents.contains_key(&(id, slot)) {
                return Ok(());
            }
            let outdated = intent.changes.iter().filter(|_| commit).filter_map(|change| match change {
                Change::Inode(id, _) => Some(Leased::Inode(*id)),
                Change::Part(id, _) => Some(Leased::Part(*id)),
                Change::Entry(part, name, _) => {
                    Some(Leased::Entry(*part, name.clone(), state.table.entry(*part, name)?.inode))
                }
                _ => None,
            });
            let (outdated, me) = (outdated.collect(), state.routing.me);
            self.finish(&mut state, id, slot, commit, RequestId { node: me, serial: 0 });
            outdated
        };
        self.recall(&outdated, NodeId::default()).await
    }

    /// Releases the inodes that are no longer in use, and everything if the cache has outgrown its bound.
    pub fn give_back(self: &Arc<Self>) -> Job<()> {
        let mut cache = self.cache.lock();
        cache.cool();
        let (unused, now) = (cache.pins.extract_if(|&id| !self.in_use(id)).collect::<Vec<_>>(), self.tick());
        for &id in &unused {
            if cache.inodes.get(&id).is_some_and(|inode| inode.links == 0) {
                cache.outdate(&Leased::Inode(id), now);
            }
        }
        if cache.records > MAX_RECORDS {
            let (namespace, dropped) = (self.clone(), cache.clear(now));
            self.recalled.set_all(now);
            self.cluster.runtime.jobs.spawn("namespace.release_leases", async move {
                sleep(KERNEL_TTL).await;
                namespace.release(dropped).await;
            });
        }
        let namespace = self.clone();
        self.cluster.runtime.jobs.spawn("namespace.release_leases", async move {
            namespace.release(unused.into_iter().map(Leased::Inode).collect()).await
        })
    }

    async fn release(&self, mut keys: Vec<Leased>) {
        let serial = {
            let (mut cache, now) = (self.cache.lock(), self.tick());
            keys.retain(|key| match *key {
                _ if cache.holds(key) => false,
                Leased::Inode(id) if self.in_use(id) => {
                    cache.pins.insert(id);
                    false
                }
                _ => true,
            });
            keys.iter().for_each(|key| cache.outdate(key, now));
            now.0
        };
        // A release that goes astray is harmless: when slots move, all leases are void.
        let groups = self.slots.by_server(keys, Leased::slot).into_iter();
        join_all(
            groups.map(|(node, leases)| async move { self.cluster.call(node, &Release { serial, leases }).await }),
        )
        .await;
    }
}
