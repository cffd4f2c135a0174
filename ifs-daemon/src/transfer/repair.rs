//! Keeps each segment on as many live stores as it should be. One routine serves replication, repair after a death,
//! draining, and loading from a checkpoint, and the inode's owner runs it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::messages::Hold;
use ifs_proto::{
    Backing, Body, ChunkId, Error, Inode, InodeId, Layout, OriginUpdate, Result, Routing, Segment, SharedInode,
    StoreId, Update, mix,
};

use super::Transfer;
use super::fetch::FetchPath;
use crate::namespace::{file_needs_repair, needs_repair, wanted_copies};
use crate::runtime::clock::sleep;
use crate::store::Retention;

const FILES_AT_ONCE: usize = 16;
const SCAN_BATCH: usize = 4096;
/// A checkpoint's bytes are loaded only while the pool is less full than this, in percent.
const LOAD_UP_TO: u64 = 75;

/// Tells whether only a checkpoint holds the segment.
fn is_unloaded(segment: &Segment, routing: &Routing) -> bool {
    matches!(segment.backing.as_deref(), Some(Backing::Pack(_)))
        && segment.holders.iter().all(|&store| routing.holder(store).is_none())
}

impl Transfer {
    /// Lists the inodes that this node serves and that satisfy `wanted`. It lets other work run meanwhile.
    pub async fn scan(&self, wanted: impl Fn(&Inode, &Routing) -> bool) -> Vec<(InodeId, SharedInode)> {
        let (mut found, mut from) = (Vec::new(), Some(InodeId(0)));
        while let Some(first) = from.take() {
            {
                let state = self.namespace.slots.lock();
                for (&id, inode) in state.table.inodes.range(first..).take(SCAN_BATCH) {
                    from = Some(InodeId(id.0 + 1));
                    found.extend(
                        (wanted(inode, &state.routing) && state.routing.serves(id.slot())).then(|| (id, inode.clone())),
                    );
                }
            }
            tokio::task::yield_now().await;
        }
        found
    }

    /// Queues every file that the last change of members left with too few copies.
    pub(super) async fn queue_under_replicated(&self) {
        let short = |inode: &Inode, routing: &Routing| {
            let unloaded = |layout: &Layout| layout.segments.iter().any(|segment| is_unloaded(segment, routing));
            file_needs_repair(inode, routing) || inode.layout().is_ok_and(unloaded)
        };
        let since = self.cluster.routing().view.since;
        self.scan(short).await.into_iter().for_each(|(id, _)| self.namespace.owner.queues.repairs.push(id));
        *self.scanned_in.lock() = since;
    }

    /// Lists the files that may lack copies, or gives `None` while that is not known.
    pub fn maybe_under_replicated(&self) -> Option<Vec<InodeId>> {
        let scanned_in = *self.scanned_in.lock() == self.cluster.routing().view.since;
        let short = self.under_replicated.lock();
        scanned_in.then(|| short.union(&self.namespace.owner.queues.repairs.items()).copied().collect())
    }

    pub(super) async fn repair_loop(self: Arc<Self>) {
        let queue = &self.namespace.owner.queues.repairs;
        loop {
            queue.filled().await;
            // Most files that are synced have been repaired by then, and the shortest-lived are gone.
            sleep(Duration::from_millis(50)).await;
            let repair = |id| {
                let transfer = self.clone();
                async move {
                    match transfer.repair(id).await {
                        Ok(()) | Err(Error::Stale | Error::NotMine) => _ = transfer.under_replicated.lock().remove(&id),
                        // What is lost stays so until the members change or the file does.
                        Err(Error::Lost) => {}
                        Err(_) => transfer.repair_later.push(id),
                    }
                }
            };
            let batch = {
                let mut short = self.under_replicated.lock();
                let batch = queue.take();
                short.extend(&batch);
                batch
            };
            stream::iter(batch).map(repair).buffer_unordered(FILES_AT_ONCE).count().await;
        }
    }

    pub(super) async fn repair(self: &Arc<Self>, id: InodeId) -> Result<()> {
        // A pass that is under way may have begun before the caller's bytes were published.
        let _ = self.repair_once(id).await;
        self.repair_once(id).await
    }

    async fn repair_once(self: &Arc<Self>, id: InodeId) -> Result<()> {
        let transfer = self.clone();
        let pass = async move {
            transfer.wait_for_frees(id).await;
            let routing = transfer.cluster.routing();
            if !routing.serves(id.slot()) {
                return Err(Error::NotMine);
            }
            let inode = transfer.namespace.inode(id).await?;
            let wanted = wanted_copies(&inode, &routing);
            let short = |segment: &&Segment| needs_repair(segment, wanted, &routing) || is_unloaded(segment, &routing);
            let segments = inode.layout()?.segments.iter().filter(short);
            let repairs: Vec<_> =
                segments.map(|segment| transfer.repair_segment(id, &inode, segment, wanted)).collect();
            let outcome: Result<()> =
                stream::iter(repairs).buffer_unordered(2).collect::<Vec<_>>().await.into_iter().collect();
            if outcome == Err(Error::Lost) && inode.is_data_saved() {
                return transfer
                    .namespace
                    .update(id, Update::Origin(OriginUpdate::Demote(transfer.new_segment())))
                    .await
                    .map(drop);
            }
            outcome
        };
        self.repairs.join(id, || pass).await
    }

    async fn repair_segment(&self, id: InodeId, inode: &Inode, segment: &Segment, wanted: usize) -> Result<()> {
        let routing = self.cluster.routing();
        let whole = |cached: &[_]| cached.contains(&(segment.id, segment.len));
        let (mut preferred, any_cached): (Vec<_>, bool) = {
            let table = &self.namespace.slots.lock().table;
            let live = || table.cached_of(id).filter(|copy| routing.holder(copy.0).is_some());
            (live().filter(|copy| whole(copy.1)).map(|copy| copy.0).collect(), live().next().is_some())
        };
        if let (true, Some(Backing::Pack(packed))) = (is_unloaded(segment, &routing), segment.backing.as_deref()) {
            let (usage, capacity) = (
                *self.cluster.usage.lock(),
                routing.view.up().map(|member| member.profile.capacity_bytes).sum::<u64>(),
            );
            if (usage.own + usage.others).used_bytes + *self.loaded_lately.lock() + segment.len
                > capacity / 100 * LOAD_UP_TO
            {
                return Ok(());
            }
            *self.loaded_lately.lock() += segment.len * wanted as u64;
            preferred.splice(0..0, routing.pick(packed.home.0.into()).map(|member| member.store));
        } else if !any_cached && segment.holders.iter().all(|&store| routing.holder(store).is_none()) {
            return Err(Error::Lost);
        }
        let mut to = self.add_holders(id, segment, inode, wanted, &preferred).await;
        let (copies, added): (_, Vec<_>) =
            (to.len(), to.iter().copied().filter(|store| !segment.holders.contains(store)).collect());
        if copies < wanted {
            // A dead store may come back, and a leaving one must stay while it has the only copy.
            to.extend(
                segment
                    .holders
                    .iter()
                    .filter(|&&store| !routing.is_up(store) && (copies == 0 || routing.holder(store).is_none())),
            );
        }
        if to != segment.holders.as_slice() {
            let update = Update::Holders { segment: segment.id, from: segment.holders.to_vec(), to };
            match self.namespace.update(id, update).await {
                Err(Error::Stale) => {
                    self.free_unpublished(id, &[Segment { holders: added.into(), ..segment.clone() }]);
                    return Ok(());
                }
                outcome => drop(outcome.inspect_err(|_| added.iter().for_each(|&store| self.have_checked(store, id)))?),
            }
        }
        let reachable =
            copies > 0 || segment.holders.iter().any(|&store| self.cluster.routing().holder(store).is_some());
        match copies >= wanted || segment.backing.is_some() && !reachable {
            true => Ok(()),
            false if reachable => Err(Error::NoSpace),
            false => Err(Error::Lost),
        }
    }

    /// Gets up to `wanted` stores that are up to hold the segment, and returns them.
    pub(super) async fn add_holders(
        &self,
        id: InodeId,
        segment: &Segment,
        inode: &Inode,
        wanted: usize,
        preferred: &[StoreId],
    ) -> Vec<StoreId> {
        let routing = self.cluster.routing();
        let mut holders: Vec<_> =
            segment.holders.iter().copied().filter(|&store| routing.is_up(store)).take(wanted).collect();
        // A file's segments go to the same nodes, so that a task can still be placed beside all of it.
        let others = (0..routing.up.len() as u64)
            .filter_map(|turn| routing.pick((mix(id.0) >> 1) + turn))
            .map(|member| member.store);
        let mut candidates: VecDeque<_> =
            preferred.iter().copied().chain(others).filter(|&store| routing.is_up(store)).collect();
        let hold = Hold { inode: id, segment: segment.clone(), tier: inode.hints().tier };
        let host = |store: &StoreId| routing.holder(*store).map(|member| &member.profile.hostname);
        while holders.len() < wanted {
            // A host may die with all its daemons, so one that has a copy comes last.
            let is_elsewhere = |store| holders.iter().all(|holder| host(holder) != host(store));
            let Some(store) = candidates.remove(candidates.iter().position(is_elsewhere).unwrap_or(0)) else { break };
            let Some(member) = routing.holder(store).filter(|_| !holders.contains(&store)) else { continue };
            match self.cluster.call(member.id, &hold).await {
                Ok(()) => holders.push(store),
                Err(Error::NoSpace) => {}
                Err(Error::Unreachable) => self.have_checked(store, id),
                Err(_) => {
                    self.have_checked(store, id);
                    break;
                }
            }
        }
        holders
    }

    /// Makes this store a holder of the segment, by fetching all of it.
    pub(super) async fn hold(self: &Arc<Self>, Hold { inode: id, segment, tier }: Hold) -> Result<()> {
        if self.store.closed.load(std::sync::atomic::Ordering::Relaxed) {
            return Err(Error::NoSpace);
        }
        // The segment may not be published yet, so it is fetched as a file of its own.
        let whole = ifs_proto::Extent { offset: 0, len: segment.len, segment: segment.id, at: 0 };
        let mut file = Inode::new(libc::S_IFREG, 0, 0, Body::File(Layout::new(vec![whole], vec![segment.clone()])), 0);
        file.extra_mut().hints.tier = tier;
        let file = SharedInode::new(file);
        let chunks: Vec<_> = whole.chunks(id).map(|(chunk, _)| chunk).collect();
        let take = async |chunk: ChunkId| {
            // The fetch bypasses the cache, because the owner would free a cached copy of a segment that it does not
            // know yet.
            let found = match self.local(chunk) {
                Some(found) => found,
                None => self.fetch_uncached(&file, chunk, FetchPath::Direct).await?,
            };
            if self.store.set_retention(chunk, Retention::Held) {
                Ok(())
            } else {
                self.store.put(chunk, &found.bytes, found.sum, Retention::Held, tier)
            }
        };
        let takes: Vec<_> = chunks.iter().copied().map(take).collect();
        let outcome = stream::iter(takes).buffer_unordered(8).try_collect::<()>().await;
        let listed =
            segment.holders.iter().any(|&store| self.cluster.routing().store_of(self.cluster.me()) == Some(store));
        if outcome.is_err() && !listed {
            chunks.into_iter().for_each(|chunk| _ = self.store.set_retention(chunk, Retention::Cached));
            // The disk may refuse that too, and a duplicate of the request may succeed after the owner has heard of this failure.
            self.unaccounted.push(id);
        }
        self.unannounced.push(id);
        outcome
    }
}
