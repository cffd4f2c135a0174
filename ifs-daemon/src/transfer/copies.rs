//! Makes cached copies on request, reports them to their owners, and tells where a file's bytes are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::control::Location;
use ifs_proto::messages::{FileCopies, Prefetch, Rehint};
use ifs_proto::{Backing, Cached, Error, Inode, InodeId, NodeId, Result, Routing, Step};

use super::Transfer;
use super::fetch::{CACHING_CHUNKS, FetchPath, sources};
use crate::runtime::clock::{Instant, sleep};
use crate::store::Retention;

const ANNOUNCE_EVERY: Duration = Duration::from_millis(20);
/// More fetches at once than this only fill the switches' queues, until packets are dropped.
const PREFETCH_CHUNKS: usize = 12;

fn location(id: InodeId, (inode, cached): &FileCopies, routing: &Routing) -> Location {
    let mut nodes: BTreeMap<String, u64> = BTreeMap::new();
    let mut count = |member: Option<&ifs_proto::Member>, bytes: u64| {
        member.into_iter().for_each(|member| *nodes.entry(member.profile.name.clone()).or_default() += bytes);
    };
    let Ok(layout) = inode.layout() else { return Location { size: inode.size, nodes } };
    let live = layout.extents.live_bytes();
    for segment in &layout.segments {
        segment.holders.iter().for_each(|&store| count(routing.holder(store), live[&segment.id]));
        if matches!(segment.backing.as_deref(), Some(Backing::Inline(_))) {
            count(routing.server(id.slot()).and_then(|node| routing.view.member(node)), live[&segment.id]);
        }
    }
    for (store, (segment, bytes)) in
        cached.iter().flat_map(|(store, cached)| cached.iter().map(move |copy| (store, copy)))
    {
        if layout.segment(*segment).is_some_and(|segment| !segment.holders.contains(store)) {
            count(routing.holder(*store), live[segment].min(*bytes));
        }
    }
    Location { size: inode.size, nodes }
}

/// Counts the file's bytes that no live node, checkpoint or attached folder has.
pub fn lost_bytes(inode: &Inode, cached: &[(ifs_proto::StoreId, Cached)], routing: &Routing) -> u64 {
    lost_extents(inode, cached, routing).iter().map(|extent| extent.len).sum()
}

pub fn lost_extents(
    inode: &Inode,
    cached: &[(ifs_proto::StoreId, Cached)],
    routing: &Routing,
) -> Vec<ifs_proto::Extent> {
    let Some(layout) = inode.layout().ok().filter(|_| !inode.is_data_saved()) else { return Vec::new() };
    let lost = layout.segments.iter().filter(|segment| {
        let cachers = cached.iter().filter(|copy| copy.1.contains(&(segment.id, segment.len))).map(|copy| &copy.0);
        segment.backing.is_none() && segment.holders.iter().chain(cachers).all(|&store| routing.holder(store).is_none())
    });
    let lost: BTreeSet<_> = lost.map(|segment| segment.id).collect();
    layout.extents.iter().filter(|extent| lost.contains(&extent.segment)).collect()
}

impl Transfer {
    pub async fn locate(&self, inodes: &[InodeId]) -> Result<Vec<Option<Location>>> {
        self.announce().await;
        let (copies, routing) = (self.namespace.locate_copies(inodes).await?, self.cluster.routing());
        Ok(inodes.iter().zip(copies).map(|(&id, copies)| Some(location(id, &copies?, &routing))).collect())
    }

    pub(super) async fn announce_loop(self: Arc<Self>) {
        loop {
            self.unannounced.filled().await;
            let begun = Instant::now();
            self.announce().await;
            sleep((10 * begun.elapsed()).clamp(ANNOUNCE_EVERY, 25 * ANNOUNCE_EVERY)).await;
        }
    }

    pub fn is_unannounced(&self, id: InodeId) -> bool {
        self.caching.available_permits() < CACHING_CHUNKS as usize
            || self.unannounced.contains(&id)
            || self.announcing.try_lock().is_err()
    }

    /// Tells owners what this store has cached of their files, where that has changed.
    pub async fn announce(&self) {
        drop(self.caching.acquire_many(CACHING_CHUNKS).await);
        let _turn = self.announcing.lock().await;
        let Some(me) = self.cluster.routing().store_of(self.cluster.me()) else { return };
        let step = |id: InodeId| {
            let copies: Vec<_> =
                self.store.chunks_of(id).into_iter().filter(|chunk| chunk.2 <= Retention::Pinned).collect();
            let segments = copies.chunk_by(|a, b| a.0.segment == b.0.segment);
            Step::Cached(
                id,
                me,
                segments.map(|run| (run[0].0.segment, run.iter().map(|chunk| u64::from(chunk.1)).sum())).collect(),
            )
        };
        let groups = self.namespace.slots.by_server(self.unannounced.take(), |id| id.slot());
        let batches = groups.values().flat_map(|ids| ids.chunks(1024));
        join_all(batches.map(|ids| self.namespace.transact(ids.iter().copied().map(step).collect()))).await;
    }

    /// Copies whole files to the nodes `readers`, or to all nodes if that is `None`.
    pub async fn broadcast(&self, inodes: Vec<InodeId>, readers: Option<Vec<NodeId>>) -> Result<()> {
        let nodes = readers.clone().unwrap_or_else(|| self.cluster.routing().up.clone());
        let prefetch = &Prefetch { inodes, readers };
        let asks = nodes.into_iter().map(|node| async move {
            self.cluster.call(node, prefetch).await.map_err(|error| self.cluster.with_node_name(node, error))
        });
        join_all(asks).await.into_iter().collect()
    }

    pub(super) async fn prefetch(self: &Arc<Self>, Prefetch { inodes, readers }: Prefetch) -> Result<()> {
        let routing = self.cluster.routing();
        let readers = readers.unwrap_or_else(|| routing.up.clone());
        let copies = inodes.iter().zip(self.namespace.locate_copies(&inodes).await?);
        let files: Vec<_> = copies.filter_map(|(&id, copies)| Some((id, copies?.0))).collect();
        let mut wanted = Vec::new();
        for (id, inode) in &files {
            wanted.extend(self.missing(*id, inode, 0..u64::MAX).map(|(chunk, segment)| (inode, chunk, segment)));
        }
        let fetch = |at: usize| {
            let (inode, chunk, segment) = wanted[at];
            let sources = sources(chunk, segment, &routing);
            self.reader_groups.learn(chunk, readers.iter().copied().filter(|node| !sources.contains(node)).collect());
            let fetch = self.start_fetch(inode, chunk, FetchPath::Tree);
            async move { fetch.await.map(|found| self.cache(inode, chunk, &found)) }
        };
        let fetched =
            stream::iter(0..wanted.len()).map(fetch).buffer_unordered(PREFETCH_CHUNKS).try_collect::<()>().await;
        self.announce().await;
        fetched?;
        if wanted.iter().all(|wanted| self.store.contains(wanted.1)) {
            Ok(())
        } else {
            Err(Error::failed("no room for a copy"))
        }
    }

    /// Has every store with bytes of the file follow its tier and pin hints.
    pub async fn spread_hints(&self, id: InodeId) -> Result<()> {
        let Some((inode, cached)) = self.namespace.locate_copies(&[id]).await?.pop().flatten() else { return Ok(()) };
        let holders = inode.layout()?.segments.iter().flat_map(|segment| segment.holders.iter().copied());
        let (stores, routing): (BTreeSet<_>, _) =
            (holders.chain(cached.iter().map(|copy| copy.0)).collect(), self.cluster.routing());
        let rehint = &Rehint { inode: id };
        let asks = stores
            .into_iter()
            .filter_map(|store| routing.holder(store))
            .map(|member| self.cluster.call(member.id, rehint));
        join_all(asks).await.into_iter().collect()
    }

    pub(super) async fn rehint(&self, id: InodeId) -> Result<()> {
        let inode = self.namespace.inode(id).await?;
        let (hints, layout) = (inode.hints(), inode.layout()?);
        for (chunk, _, mut keep, tier) in
            self.store.chunks_of(id).into_iter().filter(|chunk| layout.segment(chunk.0.segment).is_some())
        {
            if keep <= Retention::Pinned {
                keep = if hints.pin == Some(true) { Retention::Pinned } else { Retention::Cached };
                self.store.set_copy_retention(chunk, keep);
            }
            // A hint is advice: a chunk that finds no room stays where it is.
            if let Some(found) = hints.tier.filter(|&wanted| wanted != tier).and_then(|_| self.store.get(chunk)) {
                let _ = self.store.put(chunk, &found.bytes, found.sum, keep, hints.tier);
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
