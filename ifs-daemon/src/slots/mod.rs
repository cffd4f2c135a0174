//! Routes requests to whoever serves a slot, keeps a backup of this node's slots, and hands them over.
//!
//! The table, the log and the view in force change under one lock. Nothing that depends on a change may leave the node
//! before [`Slots::backed_up`] has returned.

mod log;
mod table;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use ifs_proto::messages::{Append, Load, Rpc};
use ifs_proto::{Change, Error, InodeId, NodeId, Phase, Result, Routing, SERIAL_BITS, SlotId};
use parking_lot::{Mutex, RwLockReadGuard};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, watch};

use crate::cluster::{Cluster, FAILOVER_TIMEOUT};
use crate::runtime::{LockGuard, SharedLock};
use log::{Acknowledged, Log};
pub use table::Table;

pub struct Slots {
    pub cluster: Arc<Cluster>,
    state: SharedLock<State>,
    /// Notified when the log stops being empty.
    logged: Notify,
    /// Notified when someone waits for the backup, so that the next batch goes at once.
    awaited: Notify,
    acknowledged: watch::Sender<Acknowledged>,
    /// The last serial that this node used in each slot.
    serials: Mutex<FxHashMap<SlotId, u32>>,
}

#[derive(Default)]
pub struct State {
    pub table: Table,
    pub routing: Arc<Routing>,
    log: Log,
}

impl State {
    /// Tells whether this node may read and change the slot now.
    pub fn serves(&self, slot: SlotId) -> bool {
        self.routing.view.phase != Phase::Sealed && self.routing.serves(slot)
    }

    pub fn is_backlogged(&self) -> bool {
        self.log.is_full()
    }

    fn adopt(&mut self, routing: Arc<Routing>) {
        let earlier = std::mem::replace(&mut self.routing, routing);
        if earlier.me != self.routing.me {
            self.table = Table::default();
            self.log.discard();
        }
        if earlier.view.since != self.routing.view.since {
            // A move has been completed or given up. Records that it left on this node would go out of date, so they
            // are dropped.
            if matches!(earlier.view.phase, Phase::Moving | Phase::Sealed) && self.routing.view.phase != Phase::Sealed {
                self.table.retain(|slot| self.routing.is_replica_of(slot));
            }
            self.log.enter(&self.routing);
        }
    }
}

impl Slots {
    pub fn start(cluster: Arc<Cluster>) -> Arc<Self> {
        let (state, logged, awaited, acknowledged, serials) = Default::default();
        let slots = Arc::new(Self { cluster, state, logged, awaited, acknowledged, serials });
        slots.cluster.on(&slots, |slots, from, append: Append| async move { slots.apply_batch(from, append) });
        slots.cluster.on(&slots, |slots, _, Load { changes }| async move {
            {
                let mut state = slots.lock();
                if state.routing.view.phase != Phase::Loading {
                    return Err(Error::failed("the pool has started already"));
                }
                slots.commit(&mut state, changes);
            }
            slots.wait_for_backup().await
        });
        slots.cluster.runtime.jobs.spawn("slots.replicate", slots.clone().replicate());
        slots
    }

    /// Locks the table, after bringing it in line with the newest view.
    pub fn lock(&self) -> LockGuard<'_, State> {
        let mut state = self.state.lock();
        let routing = self.cluster.routing();
        if !Arc::ptr_eq(&routing, &state.routing) {
            state.adopt(routing);
        }
        state
    }

    /// Does what [`Self::lock`] does, beside other readers.
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        let state = self.state.read();
        if Arc::ptr_eq(&self.cluster.routing(), &state.routing) {
            return state;
        }
        drop(state);
        LockGuard::downgrade(self.lock())
    }

    pub fn lock_waits(&self) -> Duration {
        self.state.waited()
    }

    /// Applies changes to slots that this node serves, as one transaction.
    pub fn commit(&self, state: &mut State, mut changes: Vec<Change>) {
        let has_followers = state.routing.has_followers();
        for change in &mut changes {
            let patch = has_followers.then(|| state.table.patch_for(change)).flatten();
            state.table.apply(change);
            if let Some((id, patch)) = patch {
                *change = Change::Patch(id, Box::new(patch));
            }
        }
        if !changes.is_empty() && has_followers && state.log.push(changes) {
            self.logged.notify_one();
        }
    }

    /// Waits until every change made so far would survive this node.
    pub async fn wait_for_backup(&self) -> Result<()> {
        let (end, me) = {
            let state = self.read();
            (state.log.end, state.routing.me)
        };
        if self.acknowledged.borrow().through >= end {
            return Ok(());
        }
        let mut acknowledged = self.acknowledged.subscribe();
        self.awaited.notify_one();
        let waited = self
            .cluster
            .runtime
            .within(FAILOVER_TIMEOUT, acknowledged.wait_for(|now| now.through >= end))
            .await
            .is_some();
        match (waited, self.cluster.me() == me) {
            (true, true) => Ok(()),
            (false, true) => Err(Error::Unreachable),
            (_, false) => Err(Error::Fenced),
        }
    }

    /// Does this layer's part in the phase: it waits for the copy to the next ring, or for the log to run empty.
    pub async fn run_phase(&self, routing: &Routing) -> Result<()> {
        drop(self.lock());
        match routing.view.phase {
            Phase::Moving => {
                let mut acknowledged = self.acknowledged.subscribe();
                self.awaited.notify_one();
                acknowledged.wait_for(|now| now.copied == routing.view.since).await.map(drop).map_err(Error::failed)
            }
            Phase::Sealed => self.wait_for_backup().await,
            _ => Ok(()),
        }
    }

    /// Sends a request to whoever serves the slot, following it through moves and failovers.
    pub async fn call<R: Rpc>(&self, slot: SlotId, request: &R) -> Result<R::Reply> {
        let (begun, me) = (self.cluster.runtime.stopwatch(), self.cluster.me());
        loop {
            let routing = self.cluster.routing();
            if routing.me != me {
                return Err(Error::Fenced);
            }
            let server = routing.server(slot).ok_or(Error::Unreachable)?;
            match self.cluster.call_once(server, request, Bytes::new()).await {
                Err(Error::NotMine | Error::Unreachable) if begun.elapsed() < FAILOVER_TIMEOUT => {
                    self.cluster.back_off(&routing).await
                }
                outcome => return outcome.map(|(reply, _)| reply),
            }
        }
    }

    /// Groups items by the node that serves them now.
    pub fn by_server<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        slot: impl Fn(&T) -> SlotId,
    ) -> FxHashMap<NodeId, Vec<T>> {
        let routing = self.cluster.routing();
        let mut groups: FxHashMap<NodeId, Vec<T>> = FxHashMap::default();
        for item in items {
            groups.entry(routing.server(slot(&item)).unwrap_or_default()).or_default().push(item);
        }
        groups
    }

    /// Puts records into a pool that is in [`Phase::Loading`].
    pub async fn load(&self, records: Vec<Change>) -> Result<()> {
        let groups = self.by_server(records, Change::slot).into_iter();
        try_join_all(groups.map(|(node, changes)| async move { self.cluster.call(node, &Load { changes }).await }))
            .await?;
        Ok(())
    }

    /// Returns an inode number that has never been used. It is in `slot` unless this node has used up its numbers
    /// there.
    pub fn new_number(&self, mut slot: SlotId) -> InodeId {
        let me = self.cluster.me();
        let mut serials = self.serials.lock();
        loop {
            let serial = serials.entry(slot).or_default();
            if *serial + 1 < 1 << SERIAL_BITS {
                *serial += 1;
                return InodeId::new(slot, me, *serial);
            }
            slot = SlotId::wrapping(slot.0 + 1);
        }
    }

    /// Picks a random slot that `node` serves, or any slot if it serves none.
    pub fn slot_of(&self, node: NodeId) -> SlotId {
        let routing = self.cluster.routing();
        let tries = if routing.view.ring.binary_search(&node).is_ok() { 32 * routing.view.ring.len() } else { 0 };
        std::iter::repeat_with(|| self.any_slot())
            .take(tries)
            .find(|&slot| routing.server(slot) == Some(node))
            .unwrap_or_else(|| self.any_slot())
    }

    pub fn any_slot(&self) -> SlotId {
        SlotId::wrapping(self.cluster.runtime.random().u32(..))
    }
}
