//! Does one node's share of a save as a holder of bytes: it writes the segments that owners ask for into its pack.

use std::sync::Arc;

use ifs_proto::{Backing, Body, ChunkId, Error, Inode, Layout, Packed, Result, SharedInode, StoreId};
use parking_lot::Mutex;

use super::share::Share;
use super::stored::{Kind, PackReader, Tag, is_damage, packed_len};
use super::{Checkpoints, ToPack};
use crate::store::Chunk;
use crate::transfer::FetchPath;

/// Parallel file systems want large writes.
const WRITE_BYTES: u64 = 4 << 20;

/// Chunks that follow each other in the pack, and have not been written yet.
struct Run {
    start: u64,
    end: u64,
    chunks: Vec<Chunk>,
}

impl Checkpoints {
    pub(super) async fn pack(&self, tag: Tag, segments: Vec<ToPack>) -> Result<Vec<Option<Packed>>> {
        let share = self.share(tag)?;
        let _turn = share.writing.acquire().await.map_err(Error::failed)?;
        let mut offset = share.pack.reserve(segments.iter().map(|item| packed_len(item.segment.len)).sum());
        let mut run = Run { start: offset, end: offset, chunks: Vec::new() };
        let (reader, mut places) = (Arc::default(), Vec::new());
        for item in &segments {
            let mut place = Some(Packed { file: share.pack.path.clone(), offset, home: StoreId::default() });
            offset += packed_len(item.segment.len);
            for index in 0..item.segment.chunk_count() {
                let Some(chunk) = self.find(item, index, &reader).await? else {
                    self.flush(&share, &mut run).await?;
                    (run.start, run.end, place) = (offset, offset, None);
                    break;
                };
                run.end += packed_len(chunk.bytes.len() as u64);
                run.chunks.push(chunk);
                if run.end - run.start >= WRITE_BYTES {
                    self.flush(&share, &mut run).await?;
                }
            }
            places.push(place);
        }
        self.flush(&share, &mut run).await?;
        // If frees have resumed meanwhile, what seemed gone says nothing.
        self.share(tag).map(|_| places)
    }

    async fn flush(&self, share: &Arc<Share>, run: &mut Run) -> Result<()> {
        let (share, start, chunks) = (share.clone(), run.start, std::mem::take(&mut run.chunks));
        run.start = run.end;
        if chunks.is_empty() {
            return Ok(());
        }
        self.on_global(move || Ok(share.pack.write(start, &chunks)?)).await
    }

    /// Fetches a chunk from wherever it is, or gives `None` if it is nowhere to be had.
    async fn find(&self, item: &ToPack, index: u32, reader: &Arc<Mutex<PackReader>>) -> Result<Option<Chunk>> {
        let (id, segment) = (ChunkId { inode: item.inode, segment: item.segment.id, index }, &item.segment);
        if let Some(chunk) = self.transfer.store.get(id).filter(|chunk| chunk.bytes.len() == segment.chunk_len(index)) {
            return Ok(Some(chunk));
        }
        let mut segment = segment.clone();
        // Read past the cache, which a checkpoint larger than the pool would only churn.
        if let Some(Backing::Pack(packed)) = segment.backing.take().map(|backing| *backing) {
            let (reader, segment) = (reader.clone(), segment.clone());
            match self.on_global(move || Ok(reader.lock().chunk(&segment, &packed, index))).await? {
                Ok(chunk) => return Ok(Some(chunk)),
                Err(error) if is_damage(&error) => tracing::warn!(%error, "cannot copy from an earlier checkpoint"),
                Err(error) => return Err(error.into()),
            }
        }
        let body = Body::File(Layout { segments: [segment].into(), ..Layout::default() });
        let file = item.attached.clone().unwrap_or_else(|| SharedInode::new(Inode::new(libc::S_IFREG, 0, 0, body, 0)));
        match self.transfer.chunk(&file, id, FetchPath::Direct).await {
            Ok(chunk) => Ok(Some(chunk)),
            // Write-back may have got to the source first. Then the next attempt finds the file saved.
            Err(Error::SourceChanged) if self.namespace.fresh_inode(item.inode).await.as_ref() != Ok(&file) => {
                Err(Error::Conflict)
            }
            Err(Error::Lost | Error::Stale | Error::SourceChanged) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn seal(&self, tag: Tag) -> Result<(String, u64)> {
        let (share, name) = (self.share(tag)?, tag.name(self.cluster.me().0, Kind::Pack));
        self.on_global(move || Ok((name, share.pack.seal()?))).await
    }
}
