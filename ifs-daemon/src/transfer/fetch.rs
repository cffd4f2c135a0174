//! Gets one chunk: from this node, a relay, a holder, the global file system, or another node's cached copy, in that
//! order.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::messages::{Alive, Fetch, FetchMany, Fetched, Sum};
use ifs_proto::{Backing, ChunkId, Error, Inode, NodeId, Result, Routing, Segment, SharedInode, mix, multicast};

use super::Transfer;
use super::reader_groups::span_start;
use crate::runtime::Flight;
use crate::runtime::clock::{Instant, sleep};
use crate::store::{Chunk, Retention};

/// A relay that keeps a reader waiting is asked this often whether it is alive, and has this long to say so, on top of
/// what a busy network needs. So a slow relay is waited for, and of a chain only the one that stalls is given up.
const RELAY_CHECK_EVERY: Duration = Duration::from_millis(500);
const RELAY_ANSWER_TIME: Duration = Duration::from_secs(1);
/// The most that even a live relay may take. Each relay above it adds the second.
const RELAY_LIMIT: Duration = Duration::from_secs(15);
const RELAY_LIMIT_PER_HOP: Duration = Duration::from_secs(1);
const REDIRECTS: u32 = 2;
/// Chunks kept in memory after arrival, for the read that is about to want them.
const RECENT_CHUNKS: usize = 128;
/// The most chunks that wait to be cached. They must still be among the recent ones.
pub const CACHING_CHUNKS: u32 = 32;
/// After this long the store's copy will do. Memory that is used again is far cheaper than fresh pages.
const RECENT_FOR: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum FetchPath {
    /// It comes straight from a holder.
    Direct,
    /// It comes through the other readers, if there are many.
    Tree,
    /// It comes through these relays, as a reader further down the tree asked.
    Route(Vec<NodeId>),
}

/// Lists the nodes that have the segment or will read it from the global file system, the best first.
pub fn sources(chunk: ChunkId, segment: &Segment, routing: &Routing) -> Vec<NodeId> {
    let stretch = mix(mix(chunk.inode.0 ^ chunk.segment.0) ^ u64::from(span_start(chunk).index));
    let mut nodes: Vec<_> =
        segment.holders.iter().filter_map(|&store| routing.holder(store)).map(|member| member.id).collect();
    let first = stretch.checked_rem(nodes.len() as u64).unwrap_or(0);
    nodes.rotate_left(first as usize);
    let global_reader = match segment.backing.as_deref() {
        // The owner of a small file's record can read it without asking anyone.
        Some(Backing::Source) if segment.len <= CHUNK_BYTES => {
            routing.server(chunk.inode.slot()).and_then(|owner| routing.view.member(owner))
        }
        Some(Backing::Source) => routing.pick(stretch),
        Some(Backing::Pack(packed)) => routing.pick(packed.home.0.into()),
        _ => None,
    };
    nodes.extend(
        global_reader.map(|global_reader| global_reader.id).filter(|global_reader| !nodes.contains(global_reader)),
    );
    nodes
}

impl Transfer {
    pub(super) fn local(&self, chunk: ChunkId) -> Option<Chunk> {
        self.arrived(chunk).or_else(|| self.store.get(chunk))
    }

    pub(super) fn arrived(&self, chunk: ChunkId) -> Option<Chunk> {
        self.recent.lock().iter().rev().find(|recent| recent.0 == chunk).map(|recent| recent.1.clone())
    }

    pub async fn chunk(self: &Arc<Self>, inode: &SharedInode, chunk: ChunkId, path: FetchPath) -> Result<Chunk> {
        match self.local(chunk) {
            Some(found) => Ok(found),
            None => self.start_fetch(inode, chunk, path).await,
        }
    }

    pub(super) fn start_fetch(self: &Arc<Self>, inode: &SharedInode, chunk: ChunkId, path: FetchPath) -> Flight<Chunk> {
        self.fetches.join(chunk, || {
            let (transfer, inode) = (self.clone(), inode.clone());
            async move {
                if let Some(found) = transfer.local(chunk) {
                    return Ok(found);
                }
                let fetched = transfer.fetch_uncached(&inode, chunk, path).await?;
                transfer.keep_in_memory(chunk, &fetched);
                transfer.cache_soon(inode, chunk, fetched.clone());
                Ok(fetched)
            }
        })
    }

    pub(super) fn keep_copy(&self, inode: &Inode, id: ChunkId, chunk: &Chunk) {
        self.keep_in_memory(id, chunk);
        self.cache(inode, id, chunk);
    }

    fn keep_in_memory(&self, id: ChunkId, chunk: &Chunk) {
        let mut recent = self.recent.lock();
        while let Some((oldest, _, arrived)) = recent.front()
            && (recent.len() >= RECENT_CHUNKS || arrived.elapsed() > RECENT_FOR && self.store.contains(*oldest))
        {
            recent.pop_front();
        }
        recent.push_back((id, chunk.clone(), Instant::now()));
    }

    /// Caches the chunk in a job of its own, so that its reader is answered first. A store that falls behind holds up the
    /// readers after all.
    fn cache_soon(self: &Arc<Self>, inode: SharedInode, id: ChunkId, chunk: Chunk) {
        let Ok(turn) = self.caching.clone().try_acquire_owned() else { return self.cache(&inode, id, &chunk) };
        let transfer = self.clone();
        self.cluster.runtime.jobs.spawn("transfer.cache", async move {
            transfer.cache(&inode, id, &chunk);
            drop(turn);
        });
    }

    /// Puts a copy in this node's store. One that finds no room is simply not kept.
    pub(super) fn cache(&self, inode: &Inode, id: ChunkId, chunk: &Chunk) {
        let hints = inode.hints();
        let keep = if hints.pin == Some(true) { Retention::Pinned } else { Retention::Cached };
        if !self.store.contains(id) && self.store.put(id, &chunk.bytes, chunk.sum, keep, hints.tier).is_ok() {
            self.unannounced.push(id.inode);
        }
    }

    pub(super) async fn fetch_uncached(
        self: &Arc<Self>,
        inode: &SharedInode,
        chunk: ChunkId,
        path: FetchPath,
    ) -> Result<Chunk> {
        let (segment, routing) = (inode.layout()?.segment(chunk.segment).ok_or(Error::Stale)?, self.cluster.routing());
        let sources = sources(chunk, segment, &routing);
        let (mut path, mut failure) =
            (if sources.contains(&routing.me) { FetchPath::Direct } else { path }, Error::Lost);
        for &source in &sources {
            let outcome = if source == routing.me {
                self.backed_chunk(inode, chunk).await
            } else {
                self.fetch_via(source, chunk, std::mem::replace(&mut path, FetchPath::Direct)).await
            };
            match outcome {
                Ok(found) if found.bytes.len() == segment.chunk_len(chunk.index) => {
                    let has_come = segment.is_source() && source != routing.me;
                    self.stats.unused_source_bytes.add(if has_come { found.bytes.len() as u64 } else { 0 });
                    return Ok(found);
                }
                Ok(_) | Err(Error::Unreachable | Error::Lost) => {}
                Err(error) => failure = error,
            }
        }
        let copies = self.namespace.locate_copies(&[chunk.inode]).await?.pop().flatten();
        let cachers = copies.into_iter().flat_map(|copies| copies.1);
        for (store, _) in cachers.filter(|(_, cached)| cached.iter().any(|copy| copy.0 == chunk.segment)).take(16) {
            let cacher = routing
                .holder(store)
                .map(|member| member.id)
                .filter(|node| *node != routing.me && !sources.contains(node));
            if let Some(cacher) = cacher.filter(|_| segment.backing.is_none())
                && let Ok(found) = self.fetch_via(cacher, chunk, FetchPath::Direct).await
            {
                return Ok(found);
            }
        }
        // The node that reads for the others may have died just now.
        if failure == Error::Lost && segment.backing.is_some() {
            self.backed_chunk(inode, chunk).await
        } else {
            Err(failure)
        }
    }

    pub(super) async fn fetch_via(&self, source: NodeId, chunk: ChunkId, mut path: FetchPath) -> Result<Chunk> {
        let _timed = self.time_fetch();
        for redirects in 0..=REDIRECTS {
            let readers =
                if matches!(path, FetchPath::Direct) { Vec::new() } else { self.reader_groups.readers(chunk) };
            let route = match &mut path {
                FetchPath::Route(route) => std::mem::take(route),
                _ => {
                    let usable: Vec<_> = readers
                        .iter()
                        .copied()
                        .filter(|&node| node != source && !self.reader_groups.is_suspect(node))
                        .collect();
                    multicast::route(chunk, &usable, self.cluster.me())
                }
            };
            if let Some(found) = self.fetch_from_relays(chunk, &route).await {
                return Ok(found);
            }
            let insists = matches!(path, FetchPath::Direct) || redirects == REDIRECTS || !route.is_empty();
            let fetch =
                Fetch { chunk, route: None, known: (!insists).then_some(readers.len() as u32), is_doubted: false };
            match self.cluster.exchange(source, &fetch, Bytes::new()).await? {
                (Fetched::Chunk(sum), bytes) => match self.received(bytes, sum) {
                    Ok(found) => return Ok(found),
                    Err(_) => return Box::pin(self.fetch_doubted(source, chunk)).await,
                },
                (Fetched::Readers(readers), _) => self.reader_groups.learn(chunk, readers),
            }
            path = FetchPath::Tree;
        }
        Err(Error::Lost)
    }

    /// Asks again for a chunk that came damaged. The holder then finds out whether its own copy is.
    async fn fetch_doubted(&self, source: NodeId, chunk: ChunkId) -> Result<Chunk> {
        let fetch = Fetch { chunk, route: None, known: None, is_doubted: true };
        match self.cluster.exchange(source, &fetch, Bytes::new()).await? {
            (Fetched::Chunk(sum), bytes) => self.received(bytes, sum),
            (Fetched::Readers(_), _) => Err(Error::Lost),
        }
    }

    async fn fetch_from_relays(&self, chunk: ChunkId, route: &[NodeId]) -> Option<Chunk> {
        for (at, &relay) in route.iter().enumerate().filter(|relay| !self.reader_groups.is_suspect(*relay.1)) {
            let rest = &route[at + 1..];
            let fetch = Fetch { chunk, route: Some(rest.to_vec()), known: None, is_doubted: true };
            let fetched = tokio::select! {
                fetched = self.cluster.call_once(relay, &fetch, Bytes::new()) => fetched,
                () = self.stalls(relay, rest.len() as u32) => Err(Error::Unreachable),
            };
            match fetched {
                Ok((Fetched::Chunk(sum), bytes)) => return self.received(bytes, sum).ok(),
                Err(Error::Unreachable) => self.reader_groups.suspect(relay),
                _ => return None,
            }
        }
        None
    }

    async fn stalls(&self, relay: NodeId, relays_above: u32) {
        let (runtime, ping) = (&self.cluster.runtime, Alive {});
        let begun = runtime.stopwatch();
        while begun.elapsed() < RELAY_LIMIT + RELAY_LIMIT_PER_HOP * relays_above {
            sleep(RELAY_CHECK_EVERY).await;
            let patience = RELAY_LIMIT.min(RELAY_ANSWER_TIME + 4 * *self.usual_fetch.lock());
            if runtime.within(patience, self.cluster.call_once(relay, &ping, Bytes::new())).await.is_none() {
                return;
            }
        }
    }

    pub(super) fn received(&self, bytes: Bytes, sum: Sum) -> Result<Chunk> {
        self.stats.remote_read_bytes.add(bytes.len() as u64);
        Chunk::checked(bytes, sum)
    }

    fn time_fetch(&self) -> impl Drop {
        struct Timed<'a>(&'a Transfer, Instant);
        impl Drop for Timed<'_> {
            fn drop(&mut self) {
                let (mut fetching, now) = (self.0.fetching.lock(), Instant::now());
                self.0.stats.fetching_nanos.add((now - fetching.1).as_nanos() as u64);
                *fetching = (fetching.0 - 1, now);
                let mut usual = self.0.usual_fetch.lock();
                *usual = (*usual * 7 + (now - self.1).min(RELAY_ANSWER_TIME)) / 8;
            }
        }
        let mut fetching = self.fetching.lock();
        *fetching = (fetching.0 + 1, if fetching.0 == 0 { Instant::now() } else { fetching.1 });
        Timed(self, Instant::now())
    }

    pub(super) async fn serve_fetch(self: &Arc<Self>, reader: NodeId, fetch: Fetch) -> Result<(Fetched, Bytes)> {
        let Fetch { chunk, route, known, is_doubted } = fetch;
        if let Some(readers) = known.and_then(|known| self.reader_groups.add_reader(chunk, reader, known)) {
            return Ok((Fetched::Readers(readers), Bytes::new()));
        }
        let (bytes, sum) = match (!is_doubted).then(|| self.store.get_unchecked(chunk)).flatten() {
            Some(stored) => stored,
            None => self.checked_chunk(chunk, route).await.map(|found| (found.bytes, found.sum))?,
        };
        self.stats.sent_bytes.add(bytes.len() as u64);
        if self.namespace.cached_after(chunk.inode, 1).iter().any(|it| it.0 == chunk.inode && it.1.has_source_bytes()) {
            self.stats.note_source_use(bytes.len() as u64);
        }
        Ok((Fetched::Chunk(sum), bytes))
    }

    async fn checked_chunk(self: &Arc<Self>, chunk: ChunkId, route: Option<Vec<NodeId>>) -> Result<Chunk> {
        match (self.local(chunk), route) {
            (Some(found), _) => Ok(found),
            (None, Some(route)) => {
                self.start_fetch(&self.namespace.inode(chunk.inode).await?, chunk, FetchPath::Route(route)).await
            }
            (None, None) => self.backed_chunk(&self.namespace.inode(chunk.inode).await?, chunk).await,
        }
    }

    pub(super) fn serve_many(&self, FetchMany { chunks }: FetchMany) -> (Vec<Option<(u32, Sum)>>, Bytes) {
        let mut bulk = Vec::new();
        let found = chunks.into_iter().map(|chunk| {
            let found = self.store.get(chunk).filter(|_| bulk.len() < 16 << 20)?;
            bulk.extend_from_slice(&found.bytes);
            Some((found.bytes.len() as u32, found.sum))
        });
        let found = found.collect();
        self.stats.sent_bytes.add(bulk.len() as u64);
        (found, bulk.into())
    }
}
