//! Reads a range of a published file, and fetches ahead of readers that move in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::messages::{FetchMany, JoinReaders, Repair};
use ifs_proto::{Backing, Body, ChunkId, Error, Extent, Inode, InodeId, NodeId, Result, Segment, SharedInode};

use super::Transfer;
use super::cursor::Ahead;
use super::fetch::{FetchPath, sources};
use super::reader_groups::span_start;
use crate::runtime::Stopwatch;

const MAX_FETCHES: usize = 256;
/// How far ahead a strided reader's segment is fetched.
const FOLLOWED_CHUNKS: u32 = 8;
const SMALL_FILE_BYTES: u64 = 32 << 10;
const MAX_SMALL_BATCH: usize = 256;

static ZEROS: [u8; 1 << 20] = [0; 1 << 20];

pub fn push_zeros(out: &mut Vec<Bytes>, mut len: u64) {
    while len > 0 {
        let piece = len.min(ZEROS.len() as u64);
        out.push(Bytes::from_static(&ZEROS[..piece as usize]));
        len -= piece;
    }
}

impl Transfer {
    /// Appends the bytes of `range` to `out`. Holes, and what lies past the end, are zeros. `Conflict` says that
    /// the file has been cut short meanwhile.
    pub async fn read(
        self: &Arc<Self>,
        id: InodeId,
        inode: &SharedInode,
        range: Range<u64>,
        ahead: &Ahead,
        out: &mut Vec<Bytes>,
    ) -> Result<()> {
        let (kept, mut inode, mut failed_at) = (out.len(), inode.clone(), None);
        loop {
            let Err(error) = self.read_once(id, &inode, range.clone(), ahead, out).await else { return Ok(()) };
            out.truncate(kept);
            let since = *failed_at.get_or_insert_with(|| self.cluster.runtime.stopwatch());
            let fresh = Box::pin(self.after_failure(id, &inode, error, since)).await?;
            if fresh.size < inode.size.min(range.end) {
                return Err(Error::Conflict);
            }
            inode = fresh;
        }
    }

    /// Returns the inode to try again with, if the bytes may have moved since its extents were read.
    async fn after_failure(
        &self,
        id: InodeId,
        tried: &Inode,
        error: Error,
        since: Stopwatch<'_>,
    ) -> Result<SharedInode> {
        if error == Error::Fenced || since.elapsed() > crate::cluster::FAILOVER_TIMEOUT {
            return Err(error);
        }
        if tried.is_data_saved() && !tried.has_source_bytes() {
            let _ = self.namespace.slots.call(id.slot(), &Repair { inode: id }).await;
        }
        let fresh = self.namespace.fresh_inode(id).await?;
        if fresh.body != tried.body || fresh.origin() != tried.origin() {
            return Ok(fresh);
        }
        if error == Error::SourceChanged && self.source_files()?.may_read_again(id, &fresh, since.elapsed()).await {
            return self.namespace.fresh_inode(id).await;
        }
        tracing::warn!(inode = %id, %error, "cannot read");
        Err(if error == Error::Stale { Error::Lost } else { error })
    }

    /// The bytes of `range` as this very version has them, fetched without being cached. `Conflict` says that they have
    /// been overwritten and freed.
    pub async fn read_version(
        self: &Arc<Self>,
        id: InodeId,
        inode: &SharedInode,
        range: Range<u64>,
    ) -> Result<Vec<u8>> {
        let error = match self.read_uncached(id, inode, range.clone()).await {
            Ok(bytes) => return Ok(bytes),
            Err(error) => error,
        };
        match self.namespace.fresh_inode(id).await? {
            // Compaction moves bytes to other segments and keeps the version.
            fresh if fresh.version == inode.version && fresh != *inode => self.read_uncached(id, &fresh, range).await,
            fresh if fresh.version == inode.version => Err(error),
            _ => Err(Error::Conflict),
        }
    }

    async fn read_uncached(self: &Arc<Self>, id: InodeId, inode: &SharedInode, range: Range<u64>) -> Result<Vec<u8>> {
        let (layout, mut bytes) = (inode.layout()?, vec![0; (range.end - range.start) as usize]);
        let mut wanted: BTreeMap<ChunkId, Vec<(usize, Range<usize>)>> = BTreeMap::new();
        for extent in layout.slice(range.clone()) {
            let mut at = (extent.offset - range.start) as usize;
            for (chunk, within) in extent.chunks(id) {
                wanted.entry(chunk).or_default().push((at, within.clone()));
                at += within.len();
            }
        }
        let fetch = async |(chunk, uses): (ChunkId, Vec<_>)| {
            let found =
                match (layout.segment(chunk.segment).and_then(|segment| segment.backing.as_deref()), self.local(chunk))
                {
                    (Some(Backing::Inline(bytes)), _) => Bytes::copy_from_slice(bytes),
                    (_, Some(found)) => found.bytes,
                    (_, None) => self.fetch_uncached(inode, chunk, FetchPath::Direct).await?.bytes,
                };
            Ok::<_, Error>((found, uses))
        };
        let mut fetches = stream::iter(wanted.into_iter().map(fetch).collect::<Vec<_>>()).buffer_unordered(16);
        while let Some((found, uses)) = fetches.try_next().await? {
            for (at, within) in uses {
                bytes[at..at + within.len()].copy_from_slice(found.get(within).ok_or(Error::Lost)?);
            }
        }
        Ok(bytes)
    }

    async fn read_once(
        self: &Arc<Self>,
        id: InodeId,
        inode: &SharedInode,
        range: Range<u64>,
        ahead: &Ahead,
        out: &mut Vec<Bytes>,
    ) -> Result<()> {
        let (layout, mut at) = (inode.layout()?, range.start);
        let path = if ahead.sequential { FetchPath::Tree } else { FetchPath::Direct };
        let mut started = false;
        for extent in layout.slice(range.clone()) {
            push_zeros(out, extent.offset - at);
            at = extent.end();
            let segment = layout.segment(extent.segment).ok_or(Error::Stale)?;
            if let Some(Backing::Inline(bytes)) = segment.backing.as_deref() {
                let bytes = bytes.get(extent.at as usize..(extent.at + extent.len) as usize).ok_or(Error::Lost)?;
                self.stats.local_read_bytes.add(extent.len);
                out.push(Bytes::copy_from_slice(bytes));
                continue;
            }
            let is_followed = ahead.follows.is_some_and(|followed| followed.segment == segment.id);
            for (chunk, within) in extent.chunks(id) {
                if ahead.strided
                    && !is_followed
                    && segment.backing.is_none()
                    && let Some(part) = Box::pin(self.part(chunk, segment, within.clone())).await
                {
                    out.push(part);
                    continue;
                }
                let mut found = self.arrived(chunk);
                if found.is_none() {
                    found = self.store.get(chunk).inspect(|_| _ = self.stats.local_read_bytes.add(within.len() as u64));
                }
                let found = match found {
                    Some(found) => found,
                    None if inode.size <= SMALL_FILE_BYTES && !segment.is_source() => {
                        Box::pin(self.small_file(inode, chunk, path.clone())).await?
                    }
                    None => {
                        if !std::mem::replace(&mut started, true) {
                            if !ahead.strided {
                                self.fetch_range(id, inode, extent.offset..range.end, &path);
                            }
                            self.fetch_ahead(id, inode, ahead);
                        }
                        self.start_fetch(inode, chunk, path.clone()).await?
                    }
                };
                if segment.is_source() {
                    self.stats.note_source_use(within.len() as u64);
                }
                out.push(found.bytes.get(within).map(|wanted| found.bytes.slice_ref(wanted)).ok_or(Error::Lost)?);
            }
        }
        push_zeros(out, range.end - at);
        if !started {
            self.fetch_ahead(id, inode, ahead);
        }
        Ok(())
    }

    /// Lists the chunks of `range` that this node lacks.
    pub fn missing<'a>(
        &'a self,
        id: InodeId,
        inode: &'a Inode,
        range: Range<u64>,
    ) -> impl Iterator<Item = (ChunkId, &'a Segment)> {
        let layout = inode.layout().ok();
        let extents = layout
            .map(|layout| layout.slice(range).filter_map(|extent| Some((extent, layout.segment(extent.segment)?))));
        let stored =
            |(_, segment): &(Extent, &Segment)| !matches!(segment.backing.as_deref(), Some(Backing::Inline(_)));
        let chunks = extents.into_iter().flatten().filter(stored);
        let chunks =
            chunks.flat_map(move |(extent, segment)| extent.chunks(id).map(move |(chunk, _)| (chunk, segment)));
        chunks.filter(|(chunk, _)| !self.store.contains(*chunk))
    }

    fn fetch_range(self: &Arc<Self>, id: InodeId, inode: &SharedInode, range: Range<u64>, path: &FetchPath) {
        for (chunk, _) in self.missing(id, inode, range).take_while(|_| self.fetches.count() < MAX_FETCHES) {
            drop(self.start_fetch(inode, chunk, path.clone()));
        }
    }

    /// Starts fetching the extent's chunks and the next ones of its segment.
    fn fetch_after(self: &Arc<Self>, id: InodeId, inode: &SharedInode, extent: Extent) {
        let Some(segment) = inode.layout().ok().and_then(|layout| layout.segment(extent.segment)) else { return };
        let first = (extent.at / CHUNK_BYTES) as u32;
        for index in first..segment.chunk_count().min(first.saturating_add(FOLLOWED_CHUNKS)) {
            let chunk = ChunkId { inode: id, segment: segment.id, index };
            if !self.store.contains(chunk) && self.fetches.count() < MAX_FETCHES {
                drop(self.start_fetch(inode, chunk, FetchPath::Direct));
            }
        }
    }

    fn fetch_ahead(self: &Arc<Self>, id: InodeId, inode: &SharedInode, ahead: &Ahead) {
        self.fetch_range(id, inode, ahead.fetch.clone(), &FetchPath::Tree);
        if let Some(followed) = ahead.follows {
            self.fetch_after(id, inode, followed);
        }
        // Readers that announce themselves early find the multicast trees complete when they get there.
        for (chunk, segment) in
            self.missing(id, inode, ahead.announce.clone()).filter(|missing| span_start(missing.0) == missing.0).take(8)
        {
            let Some(&source) = sources(chunk, segment, &self.cluster.routing()).first() else { continue };
            let transfer = self.clone();
            self.cluster.runtime.jobs.spawn("transfer.join_readers", async move {
                let enrolled = transfer.cluster.call_once(source, &JoinReaders { chunk }, Bytes::new()).await;
                enrolled.map(|(readers, _)| transfer.reader_groups.learn(chunk, readers))
            });
        }
    }

    /// Fetches a small file. When small files are read in the order that they were made, it fetches the next ones too.
    async fn small_file(
        self: &Arc<Self>,
        inode: &SharedInode,
        chunk: ChunkId,
        path: FetchPath,
    ) -> Result<crate::store::Chunk> {
        let batch = {
            let mut scan = self.small_scan.lock();
            let follows = chunk.inode.0.checked_sub(scan.0.0).is_some_and(|gap| (1..=2).contains(&gap));
            *scan = (chunk.inode, if follows { (4 * scan.1).clamp(2, MAX_SMALL_BATCH) } else { 0 });
            scan.1
        };
        if batch > 2 {
            let _ = self.fetch_small_files(inode, chunk, batch).await;
        }
        self.chunk(inode, chunk, path).await
    }

    async fn fetch_small_files(&self, first: &Inode, chunk: ChunkId, count: usize) -> Option<()> {
        let holder = *first.layout().ok()?.segment(chunk.segment)?.holders.first()?;
        let (mut chunks, mut inodes) = (Vec::new(), Vec::new());
        for (id, inode) in self.namespace.cached_after(chunk.inode, count) {
            let Ok([segment]) = inode.layout().map(|layout| &*layout.segments) else { continue };
            let chunk = ChunkId { inode: id, segment: segment.id, index: 0 };
            if segment.len <= SMALL_FILE_BYTES && segment.holders.contains(&holder) && !self.store.contains(chunk) {
                chunks.push(chunk);
                inodes.push(inode);
            }
        }
        self.small_scan.lock().0 = chunks.last()?.inode;
        let found = self.fetch_many(self.cluster.routing().holder(holder)?.id, chunks.clone()).await;
        for ((chunk, inode), found) in chunks.into_iter().zip(inodes).zip(found) {
            found.into_iter().for_each(|found| self.cache(&inode, chunk, &found));
        }
        Some(())
    }

    /// Gives each small file of another node its bytes inline, with one request to each holder. A file for which that
    /// fails stays as it is, and is fetched when it is read.
    pub async fn inline_small_files(&self, files: impl Iterator<Item = (InodeId, &mut SharedInode)>) {
        let (routing, mut by_holder) = (self.cluster.routing(), BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
        for (id, inode) in files {
            let Ok([segment]) = inode.layout().map(|layout| &*layout.segments) else { continue };
            let holder = segment.holders.iter().find_map(|&store| routing.holder(store)).map(|member| member.id);
            if let Some(holder) = holder.filter(|&node| node != routing.me && segment.len <= SMALL_FILE_BYTES) {
                let (chunks, inodes) = by_holder.entry(holder).or_default();
                chunks.push(ChunkId { inode: id, segment: segment.id, index: 0 });
                inodes.push(inode);
            }
        }
        let fetches = by_holder.into_iter().map(|(holder, (chunks, inodes))| async move {
            for (inode, found) in inodes.into_iter().zip(self.fetch_many(holder, chunks).await) {
                if let (Body::File(layout), Some(found)) = (&mut SharedInode::make_mut(inode).body, found) {
                    layout.segments[0].backing = Some(Box::new(Backing::Inline(found.bytes[..].into())));
                }
            }
        });
        join_all(fetches.collect::<Vec<_>>()).await;
    }

    /// Those of the chunks that `node` has, in order. Nothing if it does not answer.
    async fn fetch_many(&self, node: NodeId, chunks: Vec<ChunkId>) -> Vec<Option<crate::store::Chunk>> {
        let (found, mut bulk) =
            self.cluster.call_once(node, &FetchMany { chunks }, Bytes::new()).await.unwrap_or_default();
        let take = |found: Option<(u32, _)>| {
            let (len, sum) = found.filter(|found| found.0 as usize <= bulk.len())?;
            self.received(bulk.split_to(len as usize), sum).ok()
        };
        found.into_iter().map(take).collect()
    }
}
