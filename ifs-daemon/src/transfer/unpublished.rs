//! Tells segments that are still being written from those that their writer has abandoned.
//!
//! No record names either kind, so a store that has one asks its writer. It reads the record again only afterwards, or
//! it could miss a segment that was published in between.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::{Error, InodeId, Layout, NodeId, Segment, SegmentId, StoreId, rpc};
use parking_lot::Mutex;

use super::Transfer;
use crate::runtime::clock::sleep;

/// A change that has given EIO may still be waiting at its owner, but not for this long.
const IN_DOUBT_FOR: Duration = Duration::from_secs(180);
const RETRY: Duration = Duration::from_secs(1);

rpc! {
    /// Answered with those of the receiver's segments that it will not publish any more.
    FindFinished { segments: Vec<(InodeId, SegmentId)> } -> Vec<(InodeId, SegmentId)>;
    /// Has the receiver look for chunks of the inode that it holds for nothing.
    Check { inode: InodeId } -> ();
}

#[derive(Default)]
pub struct Unpublished {
    /// Each stands for all of the inode's segments from this one on.
    claims: Mutex<BTreeSet<(InodeId, SegmentId)>>,
    /// Segments in this store that their files' records did not name at the last look.
    unnamed: Mutex<BTreeSet<(InodeId, SegmentId)>>,
}

/// While this lives, the segments that this node goes on to make for the inode may yet be published.
pub struct Claim(Arc<Transfer>, (InodeId, SegmentId));

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.unpublished.claims.lock().remove(&self.1);
    }
}

impl Transfer {
    pub(super) fn answer_stores(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, FindFinished { mut segments }| async move {
            let claims = this.unpublished.claims.lock();
            segments
                .retain(|&(inode, segment)| claims.range((inode, SegmentId(0))..=(inode, segment)).next().is_none());
            Ok(segments)
        });
        self.cluster.on(self, |this, _, Check { inode }| async move {
            this.unaccounted.push(inode);
            Ok(())
        });
    }

    pub(super) fn claim(self: &Arc<Self>, inode: InodeId, first: SegmentId) -> Claim {
        self.unpublished.claims.lock().insert((inode, first));
        Claim(self.clone(), (inode, first))
    }

    pub(super) fn note_unnamed(&self, segments: Vec<(InodeId, SegmentId)>) {
        self.unpublished.unnamed.lock().extend(&segments);
        segments.into_iter().for_each(|(inode, _)| self.unaccounted.push(inode));
    }

    /// Asks the writers of these inodes' unnamed segments which of them they have finished with.
    pub(super) async fn finished_segments(&self, inodes: &[InodeId]) -> BTreeSet<(InodeId, SegmentId)> {
        let (mut by_writer, mut finished) = (BTreeMap::<NodeId, Vec<_>>::new(), BTreeSet::new());
        for unnamed in self.unpublished.unnamed.lock().extract_if(.., |it| inodes.binary_search(&it.0).is_ok()) {
            by_writer.entry(unnamed.1.writer()).or_default().push(unnamed);
        }
        for (writer, segments) in by_writer {
            finished.extend(self.cluster.call(writer, &FindFinished { segments }).await.unwrap_or_default());
        }
        finished
    }

    /// Has a store compare what it holds of the inode with the record, after a request whose effect is not known.
    pub(super) fn have_checked(&self, store: StoreId, inode: InodeId) {
        let cluster = self.cluster.clone();
        self.cluster.runtime.jobs.spawn("transfer.have_checked", async move {
            // The request may still be on its way. A store that dies checks all that it holds when it returns.
            sleep(RETRY).await;
            while let Some(node) = cluster.routing().holder(store).map(|member| member.id)
                && cluster.call(node, &Check { inode }).await.is_err()
            {
                sleep(RETRY).await;
            }
        });
    }

    /// Frees new segments that the owner has refused. After EIO they may be published all the same, so their holders are
    /// left to find that out.
    pub fn free_if_refused(self: &Arc<Self>, id: InodeId, segments: &[Segment], error: &Error) {
        if error.errno() != libc::EIO {
            return self.free_unpublished(id, segments);
        }
        let Some(first) = segments.iter().map(|segment| segment.id).min() else { return };
        let stores = BTreeSet::from_iter(segments.iter().flat_map(|segment| segment.holders.clone()));
        let (transfer, claim) = (self.clone(), self.claim(id, first));
        self.cluster.runtime.jobs.spawn("transfer.settle_doubt", async move {
            stores.into_iter().for_each(|store| transfer.have_checked(store, id));
            sleep(IN_DOUBT_FOR).await;
            drop(claim);
        });
    }

    /// Frees those of `written` that `layout` does not name.
    pub fn free_unused(&self, inode: InodeId, written: &[Segment], layout: &Layout) {
        let unused: Vec<_> = written.iter().filter(|segment| layout.segment(segment.id).is_none()).cloned().collect();
        self.free_unpublished(inode, &unused);
    }

    pub fn free_unpublished(&self, inode: InodeId, segments: &[Segment]) {
        for (segment, &store) in
            segments.iter().flat_map(|segment| segment.holders.iter().map(move |store| (segment.id, store)))
        {
            let routing = self.cluster.routing();
            if routing.store_of(routing.me) == Some(store) {
                self.store.free(&[(inode, Some(segment))]);
            } else {
                self.namespace.owner.queues.garbage.push((routing.me, store, inode, Some(segment)));
            }
        }
    }
}
