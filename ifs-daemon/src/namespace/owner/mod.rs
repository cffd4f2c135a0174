//! The owner's side of the namespace, which serves the records in this node's slots.
//!
//! `server` takes each read or change under the table's lock, `state_machine` works out what a change does, and `recall` takes
//! back other nodes' leases on what it outdates before the change is applied.

mod cleanup;
mod leases;
mod origin;
mod queues;
mod recall;
mod server;
mod state_machine;
mod update;

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use ifs_proto::messages::{Blocker, Locate, Read, Release, Resolve, Transact};
use ifs_proto::{Error, InodeId, Leased, NodeId, RequestId, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::cluster::Cluster;
use crate::runtime::SharedLock;
use crate::runtime::clock::Pause;
use crate::slots::Slots;
use leases::Leases;
pub use queues::{WorkQueues, file_needs_repair, needs_repair, wanted_copies};
pub use server::CACHEABLE_ENTRIES;

/// This node's own cache and kernel. They hold no leases, so the owner tells them of every change by another node.
pub trait LocalCache: Send + Sync {
    /// Tells whether the inode is open on this node, or may be about to be.
    fn in_use(&self, inode: InodeId) -> bool;
    /// Drops what has changed, and returns those of the inodes that are still in use.
    fn drop_changed<'a>(&'a self, changed: &'a [Leased]) -> BoxFuture<'a, Vec<InodeId>>;
}

pub struct Owner {
    pub queues: WorkQueues,
    /// Holds back new changes. Those that are prepared already run to their end.
    pub changes_paused: Pause,
    cluster: Arc<Cluster>,
    slots: Arc<Slots>,
    local: Weak<dyn LocalCache>,
    leases: SharedLock<Leases>,
    /// For each sender, the serial below which its requests are refused.
    floors: Mutex<FxHashMap<NodeId, u64>>,
    /// Notified when an intent or a lock has gone, so that the requests that wait for it try again.
    unblocked: Notify,
}

impl Owner {
    pub fn start(slots: Arc<Slots>, local: Weak<dyn LocalCache>) -> Arc<Self> {
        let (cluster, (queues, changes_paused, leases, floors, unblocked)) =
            (slots.cluster.clone(), Default::default());
        let owner = Arc::new(Self { queues, changes_paused, cluster, slots, local, leases, floors, unblocked });
        owner.answer_peers();
        let jobs = &owner.cluster.runtime.jobs;
        jobs.spawn("namespace.reap_orphans", owner.clone().reap_orphans());
        jobs.spawn("namespace.check_orphans", owner.clone().check_orphans());
        jobs.spawn("namespace.maintain", owner.clone().maintain());
        owner
    }

    fn answer_peers(self: &Arc<Self>) {
        let cluster = &self.cluster;
        cluster.on(self, |this, node, Read { serial, query }| async move {
            this.answer(RequestId { node, serial }, &query).await
        });
        cluster.on(self, |this, _, Transact { id, floor, action }| async move {
            this.execute(id, Some(floor), &action).await
        });
        cluster.on(self, |this, _, Resolve { id, decider }| async move { this.resolve(id, decider).await });
        cluster.on(self, |this, node, Release { serial, leases }| async move {
            let mut held = this.leases.lock();
            leases.iter().for_each(|key| held.release(key, node, serial));
            this.queues.orphaned.push(());
            Ok(())
        });
        cluster.on(self, |this, _, Blocker { inode, wanted, wait_ms }| async move {
            this.blocker(inode, wanted, Duration::from_millis(wait_ms)).await
        });
        cluster.on(self, |this, _, Locate { inodes }| async move {
            let copies = this.file_copies(&inodes).await?;
            this.slots.wait_for_backup().await.map(|()| copies)
        });
    }

    /// Brings the record of leases in line with the newest view, which may void them all.
    pub fn follow_view(&self) {
        drop(self.leases(&self.slots.lock()));
    }

    /// Tells whether a change to the record is waiting for its recalls. Call it under the table's lock.
    pub fn is_changing(&self, key: impl FnOnce() -> Leased) -> bool {
        self.leases.read().is_changing(key)
    }

    fn in_local_use(&self, inode: InodeId) -> bool {
        self.local.upgrade().is_some_and(|local| local.in_use(inode))
    }

    /// Whether any node may have the inode open. Only its owner can tell.
    pub fn in_use_anywhere(&self, inode: InodeId) -> bool {
        self.leases.lock().holders(&Leased::Inode(inode)).next().is_some() || self.in_local_use(inode)
    }

    /// Waits until the changes across nodes that are prepared here now have been decided.
    pub async fn wait_for_intents(&self) -> Result<()> {
        let served = || {
            let state = self.slots.lock();
            state.table.intents.keys().copied().filter(|key| state.routing.serves(key.1)).collect::<Vec<_>>()
        };
        let prepared = served();
        self.cluster
            .retry(|| async {
                if served().iter().any(|key| prepared.contains(key)) { Err(Error::Conflict) } else { Ok(()) }
            })
            .await
    }
}

/// Fails a step whose sender read something that no longer holds.
fn expect(holds: bool) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Conflict) }
}
