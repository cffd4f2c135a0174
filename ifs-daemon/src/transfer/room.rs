//! Finds room when every store seems full, and remembers if there is none.
//!
//! Looking for room asks every node. After a search that has found none, writes fail without another, until some node
//! hears of a change that may free bytes. Each node that was asked then says so.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::{Error, Inode, NodeId, OriginUpdate, Phase, Update, rpc};
use parking_lot::Mutex;

use super::Transfer;
use crate::cluster::FAILOVER_TIMEOUT;
use crate::runtime::clock::Instant;
use crate::stats::Counter;

/// How much saved output a node drops at a time when the pool is full.
const DEMOTE_BYTES: u64 = 256 << 20;
/// Room also comes free unannounced, as when another program removes files from a store's disk.
const FULL_FOR: Duration = Duration::from_secs(1);

rpc! {
    /// Frees at once what can be freed.
    Reclaim {} -> ();
    /// Says that something has happened since the receiver's last `Reclaim` that may free room.
    MayHaveRoom {} -> ();
}

/// What this node had heard of when a search began.
#[derive(Clone, Copy, PartialEq)]
pub struct Search {
    freeing: u64,
    news: u64,
    members: usize,
}

#[derive(Default)]
pub struct Room {
    /// The last search that has found nothing, and when it ended.
    fruitless: Mutex<Option<(Search, Instant)>>,
    /// The nodes that have asked since this one last heard of room.
    askers: Mutex<BTreeSet<NodeId>>,
    /// How often others have told of room.
    news: Counter,
}

impl Transfer {
    pub(super) fn answer_searches(self: &Arc<Self>) {
        self.cluster.on(self, |this, from, Reclaim {}| async move {
            if this.room.askers.lock().insert(from) {
                let mut freeing = this.namespace.owner.queues.freeing.subscribe();
                let transfer = this.clone();
                this.cluster.runtime.jobs.spawn("transfer.tell_of_room", async move {
                    let _ = freeing.changed().await;
                    transfer.room.askers.lock().remove(&from);
                    transfer.cluster.call(from, &MayHaveRoom {}).await
                });
            }
            this.reclaim().await;
            Ok(())
        });
        self.cluster.on(self, |this, _, MayHaveRoom {}| async move {
            this.room.news.add(1);
            Ok(())
        });
    }

    pub fn begin_search(&self) -> Search {
        Search {
            freeing: *self.namespace.owner.queues.freeing.borrow(),
            news: self.room.news.get(),
            members: self.cluster.routing().up.len(),
        }
    }

    pub fn note_full(&self, search: Search) -> Error {
        *self.room.fruitless.lock() = Some((search, Instant::now()));
        Error::NoSpace
    }

    pub fn is_known_full(&self) -> bool {
        let fruitless = *self.room.fruitless.lock();
        fruitless.is_some_and(|(search, ended)| ended.elapsed() < FULL_FOR && search == self.begin_search())
    }

    /// Has every node free what it can. It is the last resort of a write that found every store full.
    pub(super) async fn make_room(&self) {
        // Nothing is freed while the members change.
        let steady = self.cluster.wait_for_view(|now| now.view.phase == Phase::Steady);
        self.cluster.runtime.within(FAILOVER_TIMEOUT / 2, steady).await;
        // The first round gives leases back, which lets the second free what they kept.
        for _ in 0..2 {
            self.cluster.call_all(&Reclaim {}).await;
        }
    }

    async fn reclaim(&self) {
        let _ = self.namespace.release_unused().await;
        self.namespace.owner.reap().await;
        let in_pool = |inode: &Inode| {
            inode.layout().is_ok_and(|layout| layout.segments.iter().any(|segment| segment.needs_holders()))
        };
        let can_be_read_back = |inode: &Inode| inode.is_data_saved() && inode.mode & libc::S_IRUSR != 0;
        let mut saved =
            self.scan(|inode, _| can_be_read_back(inode) && inode.hints().pin != Some(true) && in_pool(inode)).await;
        saved.sort_unstable_by_key(|(_, inode)| inode.ctime);
        let mut dropped = 0;
        for (id, inode) in saved {
            if dropped < DEMOTE_BYTES
                && self.namespace.update(id, Update::Origin(OriginUpdate::Demote(self.new_segment()))).await.is_ok()
            {
                dropped += inode.size;
            }
        }
        self.free_garbage().await;
    }
}
