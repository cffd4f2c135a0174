//! Reading segments that the global file system holds: in attached folders, and in checkpoints' packs.
//!
//! One node reads each block for the whole pool.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::{Backing, ChunkId, Error, InodeId, Packed, Result, Segment, SharedInode};

use super::Transfer;
use crate::store::{Chunk, PACKED_SUM_BYTES};

/// Parallel file systems want large reads.
const BLOCK_CHUNKS: u32 = 8;

/// The layer above, which knows where the files of attached folders are.
pub trait SourceFiles: Send + Sync {
    /// Reads consecutive chunks of these lengths. `SourceChanged` says that the file is not as the inode has it.
    fn read<'a>(
        &'a self,
        id: InodeId,
        inode: &'a SharedInode,
        offset: u64,
        lens: Vec<usize>,
    ) -> BoxFuture<'a, Result<Vec<Chunk>>>;
    /// Whether a read that has been failing with `SourceChanged` for this long is worth another try.
    fn may_read_again<'a>(&'a self, id: InodeId, inode: &'a SharedInode, failing: Duration) -> BoxFuture<'a, bool>;
}

impl Transfer {
    pub fn set_source_files(&self, source_files: Weak<dyn SourceFiles>) {
        self.source_files.get_or_init(|| source_files);
    }

    pub(super) fn source_files(&self) -> Result<Arc<dyn SourceFiles>> {
        self.source_files.get().and_then(Weak::upgrade).ok_or(Error::Unreachable)
    }

    pub(super) async fn backed_chunk(self: &Arc<Self>, inode: &SharedInode, chunk: ChunkId) -> Result<Chunk> {
        let segment =
            inode.layout()?.segment(chunk.segment).filter(|segment| segment.backing.is_some()).ok_or(Error::Lost)?;
        let first = ChunkId { index: chunk.index - chunk.index % BLOCK_CHUNKS, ..chunk };
        let block = self.blocks.join(first, || {
            let (transfer, inode, segment) = (self.clone(), inode.clone(), segment.clone());
            async move {
                let ids: Vec<_> = (first.index..segment.chunk_count())
                    .take(BLOCK_CHUNKS as usize)
                    .map(|index| ChunkId { index, ..first })
                    .collect();
                // The block may have been read just before this flight began.
                if let Some(chunks) = ids.iter().map(|&id| transfer.local(id)).collect() {
                    return Ok(chunks);
                }
                let chunks = transfer
                    .read_block(first.inode, &inode, segment, first.index..first.index + ids.len() as u32)
                    .await?;
                for (&id, chunk) in ids.iter().zip(&chunks) {
                    transfer.stats.global_read_bytes.add(chunk.bytes.len() as u64);
                    transfer.keep_copy(&inode, id, chunk);
                }
                Ok(chunks)
            }
        });
        block.await?.get((chunk.index - first.index) as usize).cloned().ok_or(Error::Lost)
    }

    async fn read_block(
        &self,
        id: InodeId,
        inode: &SharedInode,
        segment: Segment,
        indexes: std::ops::Range<u32>,
    ) -> Result<Vec<Chunk>> {
        let lens: Vec<_> = indexes.clone().map(|index| segment.chunk_len(index)).collect();
        match segment.backing.map(|backing| *backing) {
            Some(Backing::Source) => {
                self.source_files()?.read(id, inode, u64::from(indexes.start) * CHUNK_BYTES, lens).await
            }
            Some(Backing::Pack(packed)) => {
                self.pack_reads.clone().run(move || read_pack(&packed, indexes.start, &lens)).await
            }
            _ => Err(Error::Lost),
        }
    }
}

/// Reads and checks consecutive chunks of a packed segment, from `first` on.
fn read_pack(packed: &Packed, first: u32, lens: &[usize]) -> Result<Vec<Chunk>> {
    let read = || -> Result<_> {
        let mut bytes = vec![0; lens.iter().map(|len| PACKED_SUM_BYTES + len).sum()];
        let offset = packed
            .offset
            .checked_add(u64::from(first) * (PACKED_SUM_BYTES as u64 + CHUNK_BYTES))
            .ok_or(Error::Invalid)?;
        File::open(&*packed.file)?.read_exact_at(&mut bytes, offset)?;
        let mut bytes = Bytes::from(bytes);
        let mut next = |&len| {
            Chunk::unpacked(bytes.split_to(PACKED_SUM_BYTES + len)).ok_or_else(|| Error::failed("a chunk is damaged"))
        };
        lens.iter().map(&mut next).collect()
    };
    read().map_err(|error| Error::Failed(format!("{:?}: {error}", packed.file)))
}
