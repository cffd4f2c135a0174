//! Gives space back: frees what no extent names, and checks what a store holds against the records.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use ifs_proto::messages::{Free, Hold, Reclaim, Repair};
use ifs_proto::{Error, Inode, InodeId, OriginUpdate, Phase, Result, SegmentId, StoreId, Update};
use rustc_hash::FxHashMap;

use super::Transfer;
use crate::namespace::{needs_repair, wanted_copies};
use crate::runtime::clock::{sleep, timeout};
use crate::store::Retention;

const SCRUB_BATCH: usize = 1024;
const RECHECK_AFTER: Duration = Duration::from_secs(3);
/// How much saved output a node drops at a time when the pool is full.
const DEMOTE_BYTES: u64 = 256 << 20;

impl Transfer {
    pub(super) async fn free_loop(self: Arc<Self>) {
        loop {
            self.namespace.owner.queues.garbage.filled().await;
            self.free_garbage().await;
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn free_garbage(&self) {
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
        for (_, store, inode, segment) in garbage.into_iter().filter(|item| item.0 == routing.me) {
            if !segment.is_some_and(|segment| self.is_holder(store, inode, segment)) {
                by_store.entry(store).or_default().push((inode, segment));
            }
        }
        let frees = by_store.into_iter().filter_map(|(store, segments)| {
            let node = routing.holder(store)?.id;
            Some(async move { self.cluster.call(node, &Free { segments }).await })
        });
        join_all(frees).await;
    }

    /// Tells whether the segment's record lists the store. One that was a holder too many may have been made a holder
    /// again.
    fn is_holder(&self, store: StoreId, inode: InodeId, segment: SegmentId) -> bool {
        let state = self.namespace.slots.lock();
        let segment = state.table.inodes.get(&inode).and_then(|inode| inode.layout().ok()?.segment(segment));
        segment.is_some_and(|segment| segment.holders.contains(&store))
    }

    pub(super) async fn free(self: Arc<Self>, segments: Vec<(InodeId, Option<SegmentId>)>) -> Result<()> {
        self.recent.lock().clear();
        let store = self.store.clone();
        self.cluster.runtime.jobs.blocking("store.free", move || store.free(&segments)).await
    }

    /// Has every node free what it can. It is the last resort of a write that found every store full.
    pub(super) async fn make_room(&self) {
        // Nothing is freed while the members change.
        let steady = self.cluster.wait_for_view(|now| now.view.phase == Phase::Steady);
        let _ = timeout(crate::cluster::FAILOVER_TIMEOUT / 2, steady).await;
        // The first round gives leases back, which lets the second free what they kept.
        for _ in 0..2 {
            self.cluster.call_all(&Reclaim {}).await;
        }
    }

    pub(super) async fn reclaim(&self) {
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
                        self.store.set_retention(chunk, Retention::Cached);
                        self.unannounced.push(id);
                    }
                    None if !routing.view.is_live(chunk.segment.writer()) => unwanted.push((id, Some(chunk.segment))),
                    // A repair or its writer may be about to name it.
                    _ => self.unaccounted.push(id),
                }
            }
        }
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

    /// Fetches again the held chunks that failed their check, or else stops claiming to hold their segments.
    pub(super) async fn replace_damaged(self: Arc<Self>, damaged: BTreeSet<(InodeId, SegmentId)>) {
        let replace_damaged = async |id: InodeId, segment: SegmentId| -> Option<()> {
            let (inode, me) =
                (self.namespace.fresh_inode(id).await.ok()?, self.cluster.routing().store_of(self.cluster.me())?);
            let segment = inode.layout().ok()?.segment(segment).filter(|segment| segment.holders.contains(&me))?;
            if self.hold(Hold { inode: id, segment: segment.clone(), tier: inode.hints().tier }).await
                == Err(Error::Lost)
                && segment.holders.len() == 1
            {
                let update = Update::Holders { segment: segment.id, from: segment.holders.to_vec(), to: Vec::new() };
                self.namespace.update(id, update).await.ok()?;
            }
            Some(())
        };
        for (id, segment) in damaged {
            replace_damaged(id, segment).await;
        }
    }
}
