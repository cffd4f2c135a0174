//! Rewrites extents into new segments: to shorten a long list, to free overwritten bytes, to stop depending on a source
//! file, or to restore lost bytes. The copy is made and replicated first and swapped in afterwards, so readers and writers never wait.

use std::sync::Arc;

use futures_util::future::try_join_all;
use ifs_proto::messages::FileCopies;
use ifs_proto::{
    Error, Extent, InodeId, Layout, Result, SMALL_EXTENT_BYTES as SMALL_BYTES, Segment, SharedInode, Step, Update,
};

use super::Transfer;
use super::copies::lost_extents;
use super::cursor::Cursor;
use super::write_buffer::WriteBuffer;
use crate::namespace::wanted_copies;

const SMALL_SEGMENTS: usize = 128;
const SMALL_EXTENTS: usize = 1024;
/// Extents of this size read well enough as they are, and a rewrite would take them from the nodes that wrote them. So they
/// stay until there are this many.
const RECORD_BYTES: u64 = 16 << 10;
const RECORDS: usize = 1 << 16;
const WASTED_BYTES: u64 = 4 << 20;

/// Another file with the same bytes.
type Twin<'a> = (InodeId, &'a SharedInode);

/// What is wrong with a layout. Finding that out does not look at each extent.
#[derive(Default, PartialEq)]
struct Waste {
    /// It has many small segments.
    scattered: bool,
    /// It has many small extents that touch.
    fragmented: bool,
    /// Most of its segments' bytes have been overwritten.
    hollow: bool,
}

impl Waste {
    fn of(layout: &Layout) -> Option<Self> {
        let held = || layout.segments.iter().filter(|segment| !segment.is_source());
        let has_records = layout.data_bytes() >= layout.extents.len() as u64 * RECORD_BYTES;
        let enough = if has_records { RECORDS } else { SMALL_EXTENTS };
        let waste = Self {
            scattered: held().filter(|segment| segment.len < SMALL_BYTES).count() >= SMALL_SEGMENTS,
            fragmented: layout.extents.seams() >= enough.max(layout.extents.len() * 3 / 4),
            hollow: held().map(|segment| segment.len).sum::<u64>() > 2 * layout.data_bytes() + WASTED_BYTES,
        };
        (waste != Self::default()).then_some(waste)
    }
}

/// Picks the extents that are worth rewriting.
fn wasteful(layout: &Layout) -> Vec<Extent> {
    let Some(Waste { scattered, fragmented, .. }) = Waste::of(layout) else { return Vec::new() };
    let live = layout.extents.live_bytes();
    let chosen = |extent: &Extent| {
        layout.segment(extent.segment).is_some_and(|segment| {
            let mostly_dead = is_mostly_dead(segment, live[&segment.id]);
            scattered && segment.len < SMALL_BYTES || fragmented && extent.len < SMALL_BYTES || mostly_dead
        })
    };
    layout.extents.iter().filter(chosen).collect()
}

/// Picks the extents in new segments that are mostly overwritten, as a copy is when another node's rewrite came first.
fn remnants(before: &Layout, after: &Layout) -> Vec<Extent> {
    let live = after.extents.live_bytes();
    let is_remnant =
        |segment: &Segment| before.segment(segment.id).is_none() && is_mostly_dead(segment, live[&segment.id]);
    after.extents.iter().filter(|extent| after.segment(extent.segment).is_some_and(is_remnant)).collect()
}

fn is_mostly_dead(segment: &Segment, live_bytes: u64) -> bool {
    !segment.is_source() && 2 * live_bytes <= segment.len
}

impl Transfer {
    /// Starts a rewrite in the background if the file needs one.
    pub fn compact(self: &Arc<Self>, id: InodeId, inode: &SharedInode) {
        if inode.layout().is_ok_and(|layout| Waste::of(layout).is_some()) {
            drop(self.compactions.join(id, || self.clone().compact_file(id, inode.clone())));
        }
    }

    /// Rewrites until nothing is worth it. Writes that arrive during a rewrite start no other, so they are looked at
    /// afterwards.
    async fn compact_file(self: Arc<Self>, id: InodeId, mut inode: SharedInode) -> Result<()> {
        loop {
            let extents = wasteful(inode.layout()?);
            if extents.is_empty() {
                return Ok(());
            }
            let mut outcome = self.rewrite(id, &inode, extents).await;
            if let Ok(after) = outcome.clone() {
                let rest = remnants(inode.layout()?, after.layout()?);
                if !rest.is_empty() {
                    outcome = self.rewrite(id, &after, rest).await;
                }
            }
            let earlier = std::mem::replace(&mut inode, self.namespace.inode(id).await?);
            if inode.version == earlier.version {
                return outcome.map(drop);
            }
        }
    }

    /// Brings into the pool what the file still reads from an attached folder.
    pub async fn copy_up(self: &Arc<Self>, id: InodeId, inode: SharedInode) -> Result<SharedInode> {
        if !inode.has_source_bytes() {
            return Ok(inode);
        }
        let layout = inode.layout()?;
        let from_source = |extent: &Extent| layout.segment(extent.segment).is_some_and(|segment| segment.is_source());
        self.rewrite(id, &inode, layout.extents.iter().filter(from_source).collect()).await
    }

    /// Replaces the file's lost bytes by those of `twin`, which has the same.
    pub async fn restore_from(self: &Arc<Self>, id: InodeId, copies: &FileCopies, twin: Twin<'_>) -> Result<()> {
        let lost = lost_extents(&copies.0, &copies.1, &self.cluster.routing());
        self.rewrite_from(id, &copies.0, lost, Some(twin)).await.map(drop)
    }

    async fn rewrite(self: &Arc<Self>, id: InodeId, inode: &SharedInode, extents: Vec<Extent>) -> Result<SharedInode> {
        self.rewrite_from(id, inode, extents, None).await
    }

    async fn rewrite_from(
        self: &Arc<Self>,
        id: InodeId,
        inode: &SharedInode,
        originals: Vec<Extent>,
        twin: Option<Twin<'_>>,
    ) -> Result<SharedInode> {
        let (mut buffer, mut cursor) = (WriteBuffer::new(self.clone(), id, inode.hints().clone()), Cursor::default());
        for run in originals.chunk_by(|a, b| a.end() == b.offset) {
            let (start, end) = (run[0].offset, run[run.len() - 1].end());
            for mut offset in (start..end).step_by(SMALL_BYTES as usize) {
                let (range, mut pieces) = (offset..end.min(offset + SMALL_BYTES), Vec::new());
                match twin {
                    Some((id, inode)) => pieces.push(self.read_version(id, inode, range).await?.into()),
                    None => self.read(id, inode, range.clone(), &cursor.advance(&range, inode), &mut pieces).await?,
                }
                for piece in pieces {
                    buffer.write(offset, &piece).await?;
                    offset += piece.len() as u64;
                }
                tokio::task::yield_now().await;
            }
        }
        let mut copy = buffer.finish().await?;
        // The originals may have been synced, and must not give way to bytes with fewer copies.
        let wanted = wanted_copies(inode, &self.cluster.routing());
        let replicas = copy.segments.iter_mut().filter(|segment| segment.needs_holders() && wanted > 1);
        let replicated = try_join_all(replicas.map(|segment| async {
            let holders = self.add_holders(id, segment, inode, wanted, &[]).await;
            segment.holders = holders.into();
            if segment.holders.len() < wanted { Err(Error::NoSpace) } else { Ok(()) }
        }));
        let written = replicated.await;
        let segments = copy.segments.to_vec();
        written.inspect_err(|_| self.free_unpublished(id, &segments))?;
        let swapped = self.namespace.transact(vec![Step::Update(id, Update::Swap { originals, copy })]).await;
        let found = swapped.inspect_err(|error| self.free_if_refused(id, &segments, error))?;
        match found.inode(id) {
            Some(after) => self.free_unused(id, &segments, after.layout()?),
            None => return self.namespace.inode(id).await,
        }
        found.inode(id).cloned().ok_or(Error::Stale)
    }
}
