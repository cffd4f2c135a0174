//! Gives space back: frees what no extent names, and checks what a store holds against the records.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use ifs_proto::messages::{Free, Repair};
use ifs_proto::{Error, InodeId, Phase, Result, SegmentId, StoreId};
use rustc_hash::FxHashMap;

use super::Transfer;
use crate::namespace::{needs_repair, wanted_copies};
use crate::runtime::clock::sleep;
use crate::store::Retention;

const SCRUB_BATCH: usize = 1024;
const RECHECK_AFTER: Duration = Duration::from_secs(3);

impl Transfer {
    pub(super) async fn free_loop(self: Arc<Self>) {
        loop {
            self.namespace.owner.queues.garbage.filled().await;
            self.free_garbage().await;
            sleep(Duration::from_millis(20)).await;
        }
    }

    pub(super) async fn free_garbage(&self) {
        let _turn = self.freeing.lock().await;
        if self.frees_paused.is_on() {
            return;
        }
        let garbage = self.namespace.owner.queues.garbage.take();
        // If the change that dropped them were lost with this node, the segments would be needed again.
        if garbage.is_empty() || self.namespace.slots.wait_for_backup().await.is_err() {
            return garbage.into_iter().for_each(|item| self.namespace.owner.queues.garbage.push(item));
        }
        let mut by_store: FxHashMap<StoreId, Vec<_>> = FxHashMap::default();
        let routing = self.cluster.routing();
        // The changes from before this node was fenced may have been lost.
        for (me, store, inode, segment) in garbage.into_iter().filter(|item| item.0 == routing.me) {
            match segment.and_then(|segment| self.is_holder(store, inode, segment)) {
                Some(true) => continue,
                // A repair may be about to make the store a holder again, and the two must not cross.
                Some(false) => {
                    self.losing_copies.lock().insert(inode);
                    if self.repairs.is_running(&inode) {
                        self.namespace.owner.queues.garbage.push((me, store, inode, segment));
                        continue;
                    }
                }
                None => {}
            }
            by_store.entry(store).or_default().push((inode, segment));
        }
        let me = routing.me;
        let frees = by_store.into_iter().filter_map(|(store, segments)| {
            let node = routing.holder(store)?.id;
            Some(async move {
                let free = Free { segments };
                // A store that has died meanwhile checks what it holds when it returns.
                if self.cluster.call(node, &free).await.is_err() && self.cluster.routing().view.is_live(node) {
                    let queue = &self.namespace.owner.queues.garbage;
                    free.segments.into_iter().for_each(|(inode, segment)| queue.push((me, store, inode, segment)));
                }
            })
        });
        join_all(frees).await;
        self.losing_copies.lock().clear();
    }

    /// Waits until no copy of the file that was one too many is being freed.
    pub(super) async fn wait_for_frees(&self, inode: InodeId) {
        if self.losing_copies.lock().contains(&inode) {
            drop(self.freeing.lock().await);
        }
    }

    /// Tells whether the record lists the store for the segment, or gives `None` if the segment is gone.
    fn is_holder(&self, store: StoreId, inode: InodeId, segment: SegmentId) -> Option<bool> {
        let state = self.namespace.slots.lock();
        let segment = state.table.inodes.get(&inode).and_then(|inode| inode.layout().ok()?.segment(segment));
        segment.map(|segment| segment.holders.contains(&store))
    }

    pub(super) async fn free(self: Arc<Self>, segments: Vec<(InodeId, Option<SegmentId>)>) -> Result<()> {
        self.recent.lock().clear();
        let store = self.store.clone();
        self.cluster.runtime.jobs.blocking("store.free", move || store.free(&segments)).await
    }

    /// Frees what this store holds for nothing, as a death leaves behind. Returns the inodes that count on the store.
    pub async fn scrub(&self) -> Result<Vec<InodeId>> {
        let (mut from, mut relying) = (InodeId(0), Vec::new());
        loop {
            let ids = self.store.inodes(from, SCRUB_BATCH);
            let Some(&last) = ids.last() else { return Ok(relying) };
            from = InodeId(last.0 + 1);
            relying.extend(self.scrub_inodes(&ids).await?);
        }
    }

    /// A drained node leaves without a new phase, and may take with it what it knew of bytes in other stores.
    pub(super) async fn scrub_after_leavers(self: Arc<Self>) {
        loop {
            let seen = self.cluster.routing();
            let count = seen.view.members.len();
            let now = self
                .cluster
                .wait_for_view(|now| now.view.since != seen.view.since || now.view.members.len() < count)
                .await;
            if now.view.since == seen.view.since {
                self.store.inodes(InodeId(0), usize::MAX).into_iter().for_each(|id| self.unaccounted.push(id));
            }
        }
    }

    /// Checks unaccounted chunks again after a while. No owner knows that this store has them, so none would ever say
    /// that they can go.
    pub(super) async fn recheck_loop(self: Arc<Self>) {
        loop {
            self.unaccounted.filled().await;
            sleep(RECHECK_AFTER).await;
            for ids in Vec::from_iter(self.unaccounted.take()).chunks(SCRUB_BATCH) {
                let steady = self.cluster.wait_for_view(|now| now.view.phase == Phase::Steady).await;
                let settled = tokio::select! {
                    outcome = self.scrub_inodes(ids) => outcome.is_ok(),
                    _ = self.cluster.wait_for_view(|now| now.view.since != steady.view.since) => false,
                };
                ids.iter().filter(|_| !settled).for_each(|&id| self.unaccounted.push(id));
            }
        }
    }

    async fn scrub_inodes(&self, ids: &[InodeId]) -> Result<Vec<InodeId>> {
        let (routing, mut relying, mut unwanted) = (self.cluster.routing(), Vec::new(), Vec::new());
        let Some(me) = routing.store_of(routing.me) else { return Ok(relying) };
        let (finished, mut unnamed) = (self.finished_segments(ids).await, Vec::new());
        for (&id, copies) in ids.iter().zip(self.namespace.locate_copies(ids).await?) {
            let Some((inode, _)) = copies else {
                unwanted.push((id, None));
                continue;
            };
            for (chunk, _, keep, _) in self.store.chunks_of(id) {
                match inode.layout()?.segment(chunk.segment) {
                    Some(segment) if segment.holders.contains(&me) => {
                        relying.extend((relying.last() != Some(&id)).then_some(id))
                    }
                    Some(_) if keep <= Retention::Pinned => {}
                    // Nobody is about to make this store a holder of a segment that has enough.
                    Some(segment) if !needs_repair(segment, wanted_copies(&inode, &routing), &routing) => {
                        if !self.store.set_retention(chunk, Retention::Cached) && self.store.contains(chunk) {
                            self.unaccounted.push(id);
                        }
                        self.unannounced.push(id);
                    }
                    None if !routing.view.is_live(chunk.segment.writer())
                        || finished.contains(&(id, chunk.segment)) =>
                    {
                        unwanted.push((id, Some(chunk.segment)))
                    }
                    None => unnamed.push((id, chunk.segment)),
                    // A repair may be about to name it.
                    _ => self.unaccounted.push(id),
                }
            }
        }
        self.note_unnamed(unnamed);
        // This node's own answers may rest on removals that would be lost with it.
        self.namespace.slots.wait_for_backup().await?;
        if self.frees_paused.is_on() {
            unwanted.iter().for_each(|&(id, _)| self.unaccounted.push(id));
        } else {
            self.store.free(&unwanted);
        }
        Ok(relying)
    }

    /// Has the owners move every segment off this store, which is draining. Returns whether none was left.
    pub async fn move_segments_off(&self) -> Result<bool> {
        let relying = self.scrub().await?;
        let repair = async |inode: InodeId| self.namespace.slots.call(inode.slot(), &Repair { inode }).await;
        let repairs: Vec<_> = relying.iter().copied().map(repair).collect();
        let outcomes: Vec<_> = stream::iter(repairs).buffer_unordered(32).collect().await;
        // A file may have lost other segments already, or have fewer copies than it should; neither keeps this node.
        let full = outcomes.contains(&Err(Error::NoSpace)) && !self.scrub().await?.is_empty();
        if full { Err(Error::NoSpace) } else { Ok(relying.is_empty()) }
    }
}
