//! One tier's files. Each chunk has a cell of full size in a sparse file, so only the pages in use take space, and a
//! 64-byte tag in the index, which is all that a restarted daemon needs.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};

use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::messages::Sum;
use ifs_proto::{ChunkId, InodeId, SegmentId};
use parking_lot::RwLock;
use rustix::fs::FallocateFlags;

use super::folder::{DATA_FILES, Folder, INDEX};
use crate::runtime::{Access, Disk, attempt};

const TAG_BYTES: usize = 64;
const MIN_BLOCK_BYTES: u64 = 4096;
/// Neighbouring cells share a file, so that a run of them is freed in one call.
const RUN: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag {
    pub chunk: ChunkId,
    pub len: u32,
    pub held: bool,
    pub sum: Sum,
}

impl Tag {
    fn to_bytes(self) -> [u8; TAG_BYTES] {
        let mut bytes = [0; TAG_BYTES];
        let place = u64::from(self.chunk.index) << 32 | u64::from(self.len);
        for (at, word) in [self.chunk.inode.0, self.chunk.segment.0, place, self.held.into()].into_iter().enumerate() {
            bytes[8 * at..][..8].copy_from_slice(&word.to_le_bytes());
        }
        bytes[32..48].copy_from_slice(&self.sum);
        bytes
    }

    fn from_bytes(bytes: &[u8; TAG_BYTES]) -> Self {
        let word = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
        let chunk = ChunkId { inode: InodeId(word(0)), segment: SegmentId(word(1)), index: (word(2) >> 32) as u32 };
        Self { chunk, len: word(2) as u32, held: word(3) == 1, sum: bytes.as_chunks().0[2] }
    }
}

pub struct Cells {
    pub folder: Folder,
    pub disk: Disk,
    /// Shared by whoever writes or erases a cell. It is taken only inside [`Disk::run`], as its holder may be waiting for
    /// the disk.
    changing: RwLock<()>,
    data_files: Vec<File>,
    index: File,
}

impl Cells {
    pub fn open(folder: Folder) -> anyhow::Result<Self> {
        let data_files = DATA_FILES.iter().map(|name| folder.file(name)).collect::<Result<_, _>>()?;
        let index = folder.file(INDEX)?;
        Ok(Self { disk: Disk::holding(&index), changing: RwLock::default(), index, data_files, folder })
    }

    /// The space that a chunk of one byte takes. In memory that is a page, which is 64 KiB on many Arm and POWER
    /// machines, or a huge page.
    pub fn block_bytes(&self) -> u64 {
        let bytes = match self.disk.is_memory() {
            true => self.index.metadata().map_or(0, |info| info.blksize()),
            false => rustix::fs::fstatvfs(&self.index).map_or(0, |info| info.f_frsize),
        };
        bytes.clamp(MIN_BLOCK_BYTES, CHUNK_BYTES).next_power_of_two()
    }

    /// Runs `work` while no cell is being written or erased.
    pub fn exclusively<T>(&self, work: impl FnOnce() -> T) -> T {
        self.disk.run(|| {
            let _alone = self.changing.write();
            work()
        })
    }

    fn locate(&self, cell: u32) -> (&File, u64) {
        let (run, files) = (u64::from(cell) / RUN, DATA_FILES.len() as u64);
        (&self.data_files[(run % files) as usize], (run / files * RUN + u64::from(cell) % RUN) * CHUNK_BYTES)
    }

    pub fn write(&self, cell: u32, tag: Tag, bytes: &[u8]) -> io::Result<()> {
        let (file, offset) = self.locate(cell);
        self.disk.run(|| {
            let _changing = self.changing.read();
            attempt(Access::WriteStore)?;
            file.write_all_at(bytes, offset)?;
            self.write_tag(cell, tag)
        })
    }

    /// Records whether a restarted daemon must keep the cell. Call it inside [`Self::exclusively`].
    pub fn set_held(&self, cell: u32, held: bool) -> io::Result<()> {
        self.write_tag(cell, Tag { held, ..self.read_tag(cell)? })
    }

    fn write_tag(&self, cell: u32, tag: Tag) -> io::Result<()> {
        self.index.write_all_at(&tag.to_bytes(), u64::from(cell) * TAG_BYTES as u64)
    }

    fn read_tag(&self, cell: u32) -> io::Result<Tag> {
        let mut bytes = [0; TAG_BYTES];
        self.index.read_exact_at(&mut bytes, u64::from(cell) * TAG_BYTES as u64)?;
        Ok(Tag::from_bytes(&bytes))
    }

    /// Returns the cell's bytes and the sum that they should have, if it holds `chunk`.
    pub fn read(&self, cell: u32, chunk: ChunkId, len: u32) -> Option<(Vec<u8>, Sum)> {
        self.disk.run(|| {
            attempt(Access::ReadStore).ok()?;
            let tag = self.read_tag(cell).ok().filter(|tag| (tag.chunk, tag.len) == (chunk, len))?;
            let (file, offset) = self.locate(cell);
            let mut bytes = Vec::with_capacity(len as usize);
            rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), offset).ok()?;
            bytes.truncate(len as usize);
            Some((bytes, tag.sum))
        })
    }

    /// Gives the cells' space back to the system. `cells` is ascending.
    pub fn erase(&self, cells: &[u32]) {
        if cells.is_empty() {
            return;
        }
        self.disk.run(|| {
            let _changing = self.changing.read();
            for run in cells.chunk_by(|&a, &b| a + 1 == b && u64::from(b) % RUN != 0) {
                let (file, offset) = self.locate(run[0]);
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                // Without holes the space stays taken until the cell is used again, which loses nothing.
                let _ = rustix::fs::fallocate(file, punch, offset, run.len() as u64 * CHUNK_BYTES);
                let _ = self.index.write_all_at(&vec![0; run.len() * TAG_BYTES], u64::from(run[0]) * TAG_BYTES as u64);
            }
        });
    }

    /// Drops all that the files hold. Call it inside [`Self::exclusively`].
    pub fn clear(&self) -> io::Result<()> {
        self.data_files.iter().chain([&self.index]).try_for_each(|file| file.set_len(0))
    }

    /// Reads every cell's tag, in order. Call it once, at the start.
    pub fn tags(&self) -> impl Iterator<Item = Tag> {
        let mut index = BufReader::new(&self.index);
        std::iter::from_fn(move || {
            let mut bytes = [0; TAG_BYTES];
            index.read_exact(&mut bytes).ok().map(|()| Tag::from_bytes(&bytes))
        })
    }
}
