//! Descriptors whose reads and writes bypass the page cache, which saves a copy and makes each write arrive whole.

use std::borrow::Cow;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ifs_proto::Result;

use super::open_file::{Handle, OpenFile, Pages};
use super::{Position, Vfs};

impl Handle {
    /// Call it before a read by which the kernel fills its pages.
    pub fn note_paging(&self) {
        self.file().has_pages.store(true, SeqCst);
    }
}

impl OpenFile {
    /// Lays the direct write that is under way over pages that the kernel writes back, since it may have read them before.
    pub(super) fn with_direct_write<'a>(&self, offset: u64, pages: &'a [u8]) -> Cow<'a, [u8]> {
        let mut pages = Cow::from(pages);
        if let Some((at, bytes)) = &*self.direct_write.lock() {
            let (start, end) = (offset.max(*at), (offset + pages.len() as u64).min(at + bytes.len() as u64));
            let common = |origin: u64| (start - origin) as usize..(end - origin) as usize;
            if start < end {
                pages.to_mut()[common(offset)].copy_from_slice(&bytes[common(*at)]);
            }
        }
        pages
    }
}

impl Vfs {
    /// Decides for a new descriptor. `alone` says that no other one uses the page cache. A program that opens an empty file
    /// for reading and writing will mostly write.
    pub(super) fn is_direct(&self, flags: i32, alone: bool, is_empty: bool) -> bool {
        match flags & libc::O_ACCMODE {
            // A kernel that buffers writes would choose the offset of an append itself.
            mode if self.buffers_writes() => mode != libc::O_RDONLY && flags & libc::O_APPEND != 0,
            libc::O_WRONLY => alone || flags & libc::O_APPEND != 0,
            libc::O_RDWR => alone && is_empty && self.maps_direct_files.load(Relaxed),
            _ => false,
        }
    }

    /// Drops the pages that a direct write has made stale, or marks them to be dropped at the next open.
    pub(super) async fn after_direct_write(
        &self,
        handle: &Handle,
        position: Position,
        data: &[u8],
        is_written: bool,
    ) -> Result<()> {
        let (file, len) = (handle.file(), data.len() as u64);
        let must_drop = {
            let mut shard = self.kernel_inodes.of(file.id);
            let (has_pages, is_in_use) = (shard.pages(file.id) != Pages::NONE, file.cachers.load(SeqCst) > 0);
            if has_pages && !is_in_use {
                shard.set_pages(file.id, Pages::STALE);
            }
            // A kernel that buffers writes keeps its pages at every open.
            if self.buffers_writes() { has_pages } else { is_in_use && file.has_pages.load(SeqCst) }
        };
        match position.offset() {
            _ if !must_drop => {}
            Some(offset) if is_written && file.mappers.load(SeqCst) > 0 => {
                return Box::pin(self.write_past_mappings(handle, offset, data)).await;
            }
            Some(offset) => self.drop_pages(file.id, offset, len).await,
            None => self.drop_pages(file.id, self.namespace.inode(file.id).await?.size.saturating_sub(len), 0).await,
        }
        Ok(())
    }

    /// A mapping may have had a page read before the write, and changed since. That page may have been written back over
    /// the write already, or be when it is dropped. The kernel sends one direct write at a time.
    async fn write_past_mappings(&self, handle: &Handle, offset: u64, data: &[u8]) -> Result<()> {
        let file = handle.file();
        *file.direct_write.lock() = Some((offset, data.into()));
        let written = self.write_once(handle, Position::At(offset), data, false).await;
        self.drop_pages(file.id, offset, data.len() as u64).await;
        *file.direct_write.lock() = None;
        written
    }
}
