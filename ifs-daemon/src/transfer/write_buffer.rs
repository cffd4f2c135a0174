//! The bytes that have been written to a file on this node, but not published yet.
//!
//! New bytes go to the end of the newest segment. A segment is started where the file's hints say, else on this node
//! while it has room, else on a peer. The last chunk gathers in memory, with room reserved for it, so that a full pool
//! fails the write and not the close. Unpublished bytes that are written again are changed in place.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ifs_proto::limits::{CHUNK_BYTES, INLINE_BYTES, SEGMENT_BYTES};
use ifs_proto::messages::Put;
use ifs_proto::{
    Backing, ChunkId, Error, Extent, Hints, InodeId, Layout, NodeId, Placement, Result, Segment, SegmentId, StoreId,
    Tier, hash_bytes, mix,
};

use super::Transfer;
use super::fetch::FetchPath;
use super::unpublished::Claim;
use crate::store::{Retention, sum_of};

const CHUNK: usize = CHUNK_BYTES as usize;
const STRIPE_BYTES: u64 = 1 << 20;

pub struct WriteBuffer {
    transfer: Arc<Transfer>,
    inode: InodeId,
    hints: Hints,
    /// The extents, by their offset in the file.
    extents: BTreeMap<u64, Extent>,
    /// The new segments, oldest first, each with its one holder.
    segments: Vec<Segment>,
    /// The last chunk of the last segment, if it is not stored yet, and its bytes.
    open: Option<ChunkId>,
    tail: Vec<u8>,
    /// A stored chunk that is being overwritten.
    patch: Option<(ChunkId, Vec<u8>)>,
    _claim: Claim,
}

impl WriteBuffer {
    pub fn new(transfer: Arc<Transfer>, inode: InodeId, hints: Hints) -> Self {
        Self {
            _claim: transfer.claim(inode, transfer.new_segment()),
            transfer,
            inode,
            hints,
            extents: BTreeMap::new(),
            segments: Vec::new(),
            open: None,
            tail: Vec::new(),
            patch: None,
        }
    }

    /// Makes an empty buffer for the same file.
    pub fn successor(&self) -> Self {
        Self::new(self.transfer.clone(), self.inode, self.hints.clone())
    }

    pub fn end(&self) -> u64 {
        self.extents.values().next_back().map_or(0, Extent::end)
    }

    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.len).sum()
    }

    /// Returns the first of its extents within `range`, clipped to it.
    pub fn first_in(&self, range: Range<u64>) -> Option<Extent> {
        let before = self.extents.range(..=range.start).next_back().and_then(|(_, extent)| extent.clip(&range));
        before.or_else(|| self.extents.range(range.start..).next()?.1.clip(&range))
    }

    /// Takes back what lies from `end` on.
    pub fn truncate(&mut self, end: u64) {
        self.extents.split_off(&end);
        if let Some(mut last) = self.extents.last_entry() {
            last.get_mut().len = last.get().len.min(end - last.key());
        }
    }

    pub async fn write(&mut self, mut offset: u64, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            let taken = match self.first_in(offset..offset + data.len() as u64) {
                Some(known) if known.offset == offset => self.overwrite(known, data).await?,
                Some(known) => self.add(offset, &data[..(known.offset - offset) as usize]).await?,
                None => self.add(offset, data).await?,
            };
            (offset, data) = (offset + taken as u64, &data[taken..]);
        }
        Ok(())
    }

    pub async fn read(&self, extent: Extent, out: &mut Vec<Bytes>) -> Result<()> {
        for (chunk, within) in extent.chunks(self.inode) {
            out.push(match &self.patch {
                _ if self.open == Some(chunk) => Bytes::copy_from_slice(&self.tail[within]),
                Some((patched, bytes)) if *patched == chunk => Bytes::copy_from_slice(&bytes[within]),
                _ => self.load(chunk).await?.slice(within),
            });
        }
        Ok(())
    }

    /// Stores all that is still in memory. The layout's segments then belong to whoever publishes it.
    pub async fn finish(&mut self) -> Result<Layout> {
        self.store_patch().await?;
        if let ([segment], Some(_)) = (&mut self.segments[..], self.open)
            && segment.len <= INLINE_BYTES
        {
            self.transfer.free_unpublished(self.inode, std::slice::from_ref(segment));
            (segment.holders, segment.backing) =
                (Default::default(), Some(Box::new(Backing::Inline(self.tail[..].into()))));
            self.open = None;
        }
        self.store_tail().await?;
        // What went to a peer that has died since must fail the close, and not replace good bytes.
        self.segments.iter().flat_map(|segment| &segment.holders).try_for_each(|&store| self.peer(store).map(drop))?;
        let segments = std::mem::take(&mut self.segments);
        let layout = Layout::new(std::mem::take(&mut self.extents).into_values().collect(), segments.clone());
        self.transfer.free_unused(self.inode, &segments, &layout);
        Ok(layout)
    }

    /// Changes one chunk, and returns how much of `data` that took.
    async fn overwrite(&mut self, known: Extent, data: &[u8]) -> Result<usize> {
        let (chunk, within) = known.chunks(self.inode).next().ok_or(Error::Invalid)?;
        if self.open != Some(chunk) && self.patch.as_ref().is_none_or(|patch| patch.0 != chunk) {
            self.store_patch().await?;
            self.patch = Some((chunk, self.load(chunk).await?.into()));
        }
        let bytes = self.patch.as_mut().filter(|patch| patch.0 == chunk).map_or(&mut self.tail, |patch| &mut patch.1);
        bytes[within.clone()].copy_from_slice(&data[..within.len()]);
        Ok(within.len())
    }

    /// Adds to one chunk, and returns how much of `data` that took.
    async fn add(&mut self, offset: u64, data: &[u8]) -> Result<usize> {
        if self.tail.len() == CHUNK {
            self.store_tail().await?;
        }
        let chunk = match self.open {
            Some(chunk) => chunk,
            None => self.open_chunk().await?,
        };
        let data = &data[..data.len().min(CHUNK - self.tail.len())];
        // A whole chunk is stored at once, which saves copying it into the tail. If the store refuses it, it goes to
        // the tail after all, and storing that finds it another store.
        if data.len() == CHUNK && self.put(self.holder_of(chunk)?, chunk, Some(data), self.hints.tier).await.is_ok() {
            self.open = None;
        } else {
            self.tail.extend_from_slice(data);
        }
        let segment = self.segments.last_mut().ok_or(Error::Invalid)?;
        let extent = Extent { offset, len: data.len() as u64, segment: segment.id, at: segment.len };
        segment.len += extent.len;
        if !self.extents.range_mut(..offset).next_back().is_some_and(|(_, before)| before.absorb(&extent)) {
            self.extents.insert(offset, extent);
        }
        Ok(data.len())
    }

    async fn open_chunk(&mut self) -> Result<ChunkId> {
        let limit = if self.hints.placement == Some(Placement::Stripe) { STRIPE_BYTES } else { SEGMENT_BYTES };
        let growing = self.segments.last().filter(|segment| segment.len < limit && segment.len % CHUNK_BYTES == 0);
        let next =
            growing.map(|segment| ChunkId { inode: self.inode, segment: segment.id, index: segment.chunk_count() });
        let chunk = match next {
            Some(chunk) if self.put(self.holder_of(chunk)?, chunk, None, self.hints.tier).await.is_ok() => chunk,
            _ => {
                let (chunk, holder) = self.start_segment(None).await?;
                self.segments.push(new_segment(chunk, holder, 0));
                chunk
            }
        };
        Ok(*self.open.insert(chunk))
    }

    /// Finds a store that takes the first chunk of a new segment, or reserves room for it.
    async fn start_segment(&self, bytes: Option<&[u8]>) -> Result<(ChunkId, StoreId)> {
        let chunk = ChunkId { inode: self.inode, segment: self.transfer.new_segment(), index: 0 };
        let is_full = self.transfer.is_known_full();
        for last_try in [false, true].into_iter().skip(is_full.into()) {
            let routing = self.transfer.cluster.routing();
            let hinted = match &self.hints.placement {
                Some(Placement::Stripe) => routing.pick((mix(self.inode.0) >> 1) + self.segments.len() as u64),
                Some(Placement::With(group)) => routing.pick(hash_bytes(group.as_bytes())),
                _ => None,
            };
            let (spilled_to, after_me) =
                (*self.transfer.spilled_to.lock(), routing.up.partition_point(|&node| node <= routing.me));
            let peers = routing.up[after_me..].iter().chain(&routing.up[..after_me]).copied();
            let first = hinted.map(|member| member.id).into_iter().chain([routing.me, spilled_to]);
            let nodes = first.chain(peers.take_while(|_| !is_full).filter(move |&node| node != spilled_to));
            for node in nodes {
                let Some(store) = routing.store_of(node).filter(|&store| routing.is_up(store)) else { continue };
                match self.put(store, chunk, bytes, self.hints.tier).await {
                    Ok(()) if node == routing.me || hinted.is_some() => return Ok((chunk, store)),
                    Ok(()) => {
                        *self.transfer.spilled_to.lock() = node;
                        return Ok((chunk, store));
                    }
                    Err(Error::Fenced) => return Err(Error::Fenced),
                    Err(_) => {}
                }
            }
            if !last_try {
                Box::pin(self.transfer.make_room()).await;
            }
        }
        Err(Error::NoSpace)
    }

    async fn store_tail(&mut self) -> Result<()> {
        let Some(chunk) = self.open else { return Ok(()) };
        if self.put(self.holder_of(chunk)?, chunk, Some(&self.tail), self.hints.tier).await.is_err() {
            Box::pin(self.move_tail(chunk)).await?;
        }
        self.open = None;
        self.tail.clear();
        Ok(())
    }

    /// Moves the tail to a new segment, when its reserved room is gone because another program filled the disk or the
    /// peer died.
    async fn move_tail(&mut self, from: ChunkId) -> Result<()> {
        let (to, holder) = self.start_segment(Some(&self.tail)).await?;
        let cut = u64::from(from.index) * CHUNK_BYTES;
        let moved: Vec<_> = self
            .extents
            .extract_if(.., |_, extent| extent.segment == from.segment && extent.at + extent.len > cut)
            .collect();
        for (_, extent) in moved {
            let seam = extent.offset + cut.saturating_sub(extent.at);
            let after =
                extent.clip(&(seam..u64::MAX)).map(|after| Extent { segment: to.segment, at: after.at - cut, ..after });
            self.extents.extend(extent.clip(&(0..seam)).into_iter().chain(after).map(|extent| (extent.offset, extent)));
        }
        self.segments.last_mut().into_iter().for_each(|segment| segment.len = cut);
        self.segments.push(new_segment(to, holder, self.tail.len() as u64));
        Ok(())
    }

    async fn store_patch(&mut self) -> Result<()> {
        if let Some((chunk, bytes)) = &self.patch {
            self.put(self.holder_of(*chunk)?, *chunk, Some(bytes), None).await?;
        }
        self.patch = None;
        Ok(())
    }

    fn holder_of(&self, chunk: ChunkId) -> Result<StoreId> {
        let at = self.segments.binary_search_by_key(&chunk.segment, |segment| segment.id).map_err(|_| Error::Lost)?;
        self.segments[at].holders.first().copied().ok_or(Error::Lost)
    }

    /// Returns the node that has the store, or `None` if that is this node.
    fn peer(&self, store: StoreId) -> Result<Option<NodeId>> {
        let routing = self.transfer.cluster.routing();
        Ok(Some(routing.holder(store).ok_or(Error::Lost)?.id).filter(|&node| node != routing.me))
    }

    async fn load(&self, chunk: ChunkId) -> Result<Bytes> {
        let found = match self.peer(self.holder_of(chunk)?)? {
            None => self.transfer.store.get(chunk).ok_or(Error::Lost)?,
            Some(peer) => Box::pin(self.transfer.fetch_via(peer, chunk, FetchPath::Direct)).await?,
        };
        Ok(found.bytes)
    }

    /// Puts a chunk in a store here or on a peer. Without bytes, it only reserves room.
    async fn put(&self, store: StoreId, chunk: ChunkId, bytes: Option<&[u8]>, tier: Option<Tier>) -> Result<()> {
        match (self.peer(store)?, bytes) {
            (None, None) => self.transfer.store.reserve(chunk, tier),
            (None, Some(bytes)) => self.transfer.store.put(chunk, bytes, sum_of(bytes), Retention::Held, tier),
            (Some(peer), _) => {
                let (put, bulk) =
                    (Put { chunk, sum: bytes.map(sum_of), tier }, Bytes::copy_from_slice(bytes.unwrap_or_default()));
                self.transfer.stats.sent_bytes.add(bulk.len() as u64);
                let stored = Box::pin(self.transfer.cluster.exchange(peer, &put, bulk)).await.map(drop);
                if stored.as_ref().is_err_and(|error| *error != Error::NoSpace) {
                    self.transfer.have_checked(store, self.inode);
                }
                stored
            }
        }
    }
}

impl Drop for WriteBuffer {
    fn drop(&mut self) {
        self.transfer.free_unpublished(self.inode, &self.segments);
    }
}

fn new_segment(first: ChunkId, holder: StoreId, len: u64) -> Segment {
    Segment { id: first.segment, len, holders: [holder].into_iter().collect(), backing: None }
}

impl Transfer {
    pub fn new_segment(&self) -> SegmentId {
        SegmentId::new(self.cluster.me(), self.segments_made.add(1))
    }
}
