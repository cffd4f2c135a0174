//! Deals with chunks that this store should hold and does not: those that have failed their check, and those that were
//! gone when the daemon restarted, as when a reboot has emptied the RAM tier.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use ifs_proto::messages::Hold;
use ifs_proto::{ChunkId, Error, Inode, InodeId, Result, SegmentId, StoreId, Update, rpc};

use super::Transfer;
use crate::runtime::clock::sleep;

const AT_ONCE: usize = 16;
const RETRY: Duration = Duration::from_millis(500);

rpc! {
    /// Answered with the segments that the receiver's records say the store holds, each with its count of chunks.
    ListHeld { store: StoreId } -> Vec<(InodeId, SegmentId, u32)>, cancellable;
}

impl Transfer {
    pub(super) fn answer_restarted_stores(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, ListHeld { store }| async move {
            let held = |inode: &Inode| {
                let segments = inode.layout().into_iter().flat_map(|layout| &layout.segments);
                Vec::from_iter(segments.filter(|it| it.holders.contains(&store)).map(|it| (it.id, it.chunk_count())))
            };
            let files = this.scan(|inode, _| !held(inode).is_empty()).await.into_iter();
            Ok(files.flat_map(|(id, inode)| held(&inode).into_iter().map(move |it| (id, it.0, it.1))).collect())
        });
    }

    /// Tells whether the records may list this store for chunks that it lacks.
    pub fn may_lack_chunks(&self) -> bool {
        *self.unsettled_damage.borrow() > 0 || self.store.has_damage()
    }

    pub async fn wait_for_store_check(self: &Arc<Self>) {
        self.take_damage();
        let _ = self.unsettled_damage.subscribe().wait_for(|count| *count == 0).await;
    }

    /// Compares the store that an earlier daemon has left with the records.
    pub(super) async fn check_old_store(self: Arc<Self>, store: StoreId) {
        let (list, cluster) = (ListHeld { store }, &self.cluster);
        cluster.wait_for_view(|now| now.store_of(now.me).is_some()).await;
        let held = loop {
            match cluster.with_stable_ring(|_| cluster.ask_all(&list)).await {
                Ok(held) => break held,
                Err(_) => sleep(RETRY).await,
            }
        };
        let is_whole = |&(inode, segment, chunks): &_| {
            (0..chunks).all(|index| self.store.contains(ChunkId { inode, segment, index }))
        };
        let damaged = BTreeSet::from_iter(held.into_iter().flatten().filter(|it| !is_whole(it)).map(|it| (it.0, it.1)));
        if !damaged.is_empty() {
            tracing::warn!(segments = damaged.len(), "the store has lost bytes since its last daemon ended");
        }
        self.replace_damaged(damaged).await;
    }

    /// Starts mending what the store has found damaged.
    pub(super) fn take_damage(self: &Arc<Self>) {
        if self.store.has_damage() {
            self.unsettled_damage.send_modify(|count| *count += 1);
            self.cluster
                .runtime
                .jobs
                .spawn("transfer.replace_damaged", self.clone().replace_damaged(self.store.take_damaged()));
        }
    }

    async fn replace_damaged(self: Arc<Self>, damaged: BTreeSet<(InodeId, SegmentId)>) {
        let replace = async |(id, segment)| {
            while self.replace_or_disown(id, segment).await.is_err_and(|error| error != Error::Stale) {
                sleep(RETRY).await;
            }
        };
        stream::iter(Vec::from_iter(damaged.into_iter().map(replace))).buffer_unordered(AT_ONCE).count().await;
        self.unsettled_damage.send_modify(|count| *count -= 1);
    }

    /// Fetches the segment again, or else has this store taken off its holders.
    async fn replace_or_disown(self: &Arc<Self>, id: InodeId, segment: SegmentId) -> Result<()> {
        let (inode, routing) = (self.namespace.fresh_inode(id).await?, self.cluster.routing());
        let me = routing.store_of(routing.me).ok_or(Error::Stale)?;
        let segment =
            inode.layout()?.segment(segment).filter(|segment| segment.holders.contains(&me)).ok_or(Error::Stale)?;
        if self.hold(Hold { inode: id, segment: segment.clone(), tier: inode.hints().tier }).await.is_err() {
            let others = segment.holders.iter().copied().filter(|&store| store != me).collect();
            self.namespace
                .update(id, Update::Holders { segment: segment.id, from: segment.holders.to_vec(), to: others })
                .await?;
            self.namespace.slots.wait_for_backup().await?;
        }
        Ok(())
    }
}
