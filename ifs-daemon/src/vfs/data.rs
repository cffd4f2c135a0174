//! Reads and writes open files. This node sees its unpublished writes laid over the published bytes.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::limits::MAX_FILE_BYTES;
use ifs_proto::{Attributes, Error, InodeId, Result, Update};

use super::Vfs;
use super::open_file::{Handle, OpenFile, Pages, Unfinished, Unpublished};
use crate::runtime::clock::{Instant, sleep};
use crate::transfer::{Ahead, WriteBuffer};

/// A write buffer in this many pieces is published, so that it can be compacted.
const MAX_BUFFER_EXTENTS: usize = 1 << 16;
/// How much is dropped at a time behind a streaming reader, and how far behind.
const DROP_BYTES: u64 = 2 << 20;
/// Every size of page is a multiple of this.
const PAGE_BYTES: u64 = 4096;
const AWAIT_CHECKPOINT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Position {
    At(u64),
    End,
    /// This is the end too, but the write went through the page cache. The kernel takes the end to be at this offset,
    /// and has put the bytes there in its pages.
    CachedEnd(u64),
    /// The kernel is writing back whole pages, which begin at this offset.
    Pages(u64),
}

impl Position {
    /// `None` stands for the end.
    pub(super) fn offset(self) -> Option<u64> {
        match self {
            Self::At(offset) | Self::Pages(offset) => Some(offset),
            Self::End | Self::CachedEnd(_) => None,
        }
    }
}

impl Handle {
    /// Tells where a write goes that the kernel sends with `offset`.
    pub fn write_position(&self, offset: u64, appends: bool) -> Position {
        match (appends, self.direct) {
            (true, true) => Position::End,
            (true, false) => Position::CachedEnd(offset),
            (false, _) => Position::At(offset),
        }
    }
}

impl Vfs {
    pub async fn read(&self, handle: &Handle, offset: u64, len: u64) -> Result<Vec<Bytes>> {
        let pieces = self.cluster.retry(|| self.read_once(handle, offset, len)).await?;
        self.drop_behind(handle, offset);
        Ok(pieces)
    }

    /// Keeps one pass over a large file from filling memory with a second copy. A second reader or pass is cached.
    fn drop_behind(&self, handle: &Handle, offset: u64) {
        let mut dropped_to = handle.dropped_to.lock();
        let (alone, in_order) = (handle.file().cachers.load(SeqCst) == 1, handle.cursor.lock().consumed());
        dropped_to.take_if(|from| !alone || offset < *from || in_order + DROP_BYTES < offset);
        if let Some(from) = dropped_to.as_mut().filter(|from| offset >= **from + 2 * DROP_BYTES) {
            // The read does not wait for it.
            drop(self.drop_pages(handle.file().id, *from, DROP_BYTES));
            *from += DROP_BYTES;
        }
    }

    async fn read_once(&self, handle: &Handle, offset: u64, len: u64) -> Result<Vec<Bytes>> {
        self.enter(handle).await?;
        let (file, mut out) = (handle.file(), Vec::new());
        let mut guard = file.unpublished.lock().await;
        if guard.as_ref().is_some_and(|unpublished| unpublished.append) {
            Box::pin(self.publish_records(file, &mut guard)).await?;
        }
        let guard = Some(guard).filter(|guard| guard.is_some());
        let (unpublished, inode) = (guard.as_deref().and_then(Option::as_ref), self.namespace.inode(file.id).await?);
        self.check_not_shrunk(file, &inode).await?;
        let end =
            unpublished.map_or(inode.size, |unpublished| unpublished.size(&inode)).min(offset.saturating_add(len));
        let (mut at, mut ahead) = (offset, handle.cursor.lock().advance(&(offset..end.max(offset)), &inode));
        while at < end {
            let own =
                unpublished.and_then(|unpublished| Some((&unpublished.buffer, unpublished.first_in(&inode, at..end)?)));
            let published = at..own.map_or(end, |own| own.1.offset);
            self.transfer.read(file.id, &inode, published, &std::mem::take::<Ahead>(&mut ahead), &mut out).await?;
            let Some((buffer, extent)) = own else { break };
            buffer.read(extent, &mut out).await?;
            self.transfer.stats.local_read_bytes.add(extent.len);
            at = extent.end();
        }
        Ok(out)
    }

    pub async fn write(&self, handle: &Handle, position: Position, data: &[u8], drop_privileges: bool) -> Result<()> {
        self.enter(handle).await?;
        let file = handle.file();
        if matches!(position.offset(), Some(offset) if offset.saturating_add(data.len() as u64) > MAX_FILE_BYTES) {
            return Err(Error::TooBig);
        }
        let (asked, mut position) = (position, position);
        let (is_direct, data) = match asked {
            Position::Pages(offset) => (false, file.with_direct_write(offset, data)),
            _ => (handle.direct, data.into()),
        };
        let data = &*data;
        if let Position::At(offset) = asked {
            position = handle.write_position(offset, self.is_shared_end(handle, offset).await?);
            if position.offset().is_none() {
                file.shares_offset.store(true, SeqCst);
            }
        }
        if position.offset().is_none() {
            self.before_append(file).await;
        }
        let mut written = self.write_once(handle, position, data, drop_privileges).await;
        if written == Err(Error::NoSpace) && !self.transfer.is_known_full() {
            written = Box::pin(self.write_when_there_is_room(handle, position, data)).await;
        }
        if let (Ok(()), Position::At(offset)) = (&written, asked) {
            handle.advance_shared_offset(offset + data.len() as u64);
        }
        if is_direct {
            self.after_direct_write(handle, position, data, written.is_ok()).await?;
        }
        written.inspect(|()| _ = self.transfer.stats.written_bytes.add(data.len() as u64))
    }

    /// Tries again for as long as write-back saves more, or a checkpoint holds on to bytes that are no longer needed.
    async fn write_when_there_is_room(&self, handle: &Handle, position: Position, data: &[u8]) -> Result<()> {
        let (attached, mut saves) = (self.attached().ok_or(Error::NoSpace)?, None);
        loop {
            while self.transfer.frees_paused.is_on() {
                saves = None;
                sleep(AWAIT_CHECKPOINT).await;
            }
            let now = attached.save_for_room().await?;
            let is_last_try = saves.replace(now) == Some(now) && !self.transfer.frees_paused.is_on();
            let search = self.transfer.begin_search();
            match self.write_once(handle, position, data, false).await {
                Err(Error::NoSpace) if !is_last_try => {}
                Err(Error::NoSpace) => return Err(self.transfer.note_full(search)),
                written => return written,
            }
        }
    }

    pub(super) async fn write_once(
        &self,
        handle: &Handle,
        position: Position,
        data: &[u8],
        drop_privileges: bool,
    ) -> Result<()> {
        let file = handle.file();
        let mut guard = file.unpublished.lock().await;
        match &*guard {
            Some(earlier) if earlier.append == position.offset().is_some() => {
                Box::pin(self.publish_locked(file, &mut guard)).await?
            }
            Some(earlier) if earlier.buffer.extent_count() >= MAX_BUFFER_EXTENTS => {
                Box::pin(self.publish_records(file, &mut guard)).await?
            }
            _ => {}
        }
        let mut written = self.buffer_write(file, &mut guard, position, data, drop_privileges).await;
        if written == Err(Error::NoSpace) {
            // Publishing frees what this buffer has overwritten.
            Box::pin(self.publish_records(file, &mut guard)).await?;
            written = Box::pin(self.buffer_write(file, &mut guard, position, data, false)).await;
        }
        if let (Ok(()), Some(unpublished)) = (&written, &mut *guard) {
            let len = data.len() as u64;
            let fills_page = |at: u64| !at.is_multiple_of(PAGE_BYTES) && (at + len).is_multiple_of(PAGE_BYTES);
            let may_go_on = matches!(position, Position::CachedEnd(offset) if fills_page(offset));
            unpublished.unfinished = may_go_on.then(|| Unfinished { len, handle: handle.token(), at: Instant::now() });
        }
        if let (Ok(()), Position::CachedEnd(offset), Some(unpublished)) = (&written, position, &*guard)
            && unpublished.size(&*self.namespace.inode(file.id).await?) != offset + data.len() as u64
        {
            // Another node has moved the end. The writer holds a page until it is answered, so it cannot wait.
            self.kernel_inodes.of(file.id).set_pages(file.id, Pages::STALE);
            drop(self.drop_pages(file.id, 0, 0));
        }
        written
    }

    async fn buffer_write(
        &self,
        file: &OpenFile,
        slot: &mut Option<Unpublished>,
        position: Position,
        data: &[u8],
        drop_privileges: bool,
    ) -> Result<()> {
        let unpublished = match slot {
            Some(unpublished) => unpublished,
            None => {
                let inode = self.namespace.inode(file.id).await?;
                if drop_privileges {
                    self.drop_privileges(file.id, inode.mode).await?;
                }
                file.member.store(self.cluster.me().0, SeqCst);
                let buffer = WriteBuffer::new(self.transfer.clone(), file.id, inode.hints().clone());
                let append = position.offset().is_none();
                slot.insert(Unpublished {
                    buffer,
                    append,
                    has_pages: false,
                    written: 0,
                    begun: Instant::now(),
                    unfinished: None,
                })
            }
        };
        unpublished.has_pages |= matches!(position, Position::Pages(_));
        unpublished.written = self.cluster.net.clock.now();
        match position {
            Position::At(offset) | Position::Pages(offset) => unpublished.buffer.write(offset, data).await,
            Position::End | Position::CachedEnd(_) => {
                let end = unpublished.buffer.end();
                unpublished.buffer.write(end, data).await.inspect_err(|_| unpublished.buffer.truncate(end))
            }
        }
    }

    /// Takes the setuid and setgid bits from a file whose bytes an ordinary user is about to change.
    async fn drop_privileges(&self, id: InodeId, mode: u32) -> Result<()> {
        if mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
            let dropped = Update::Attributes(Attributes { drop_privileges: true, ..Attributes::default() });
            Box::pin(self.namespace.transact_and_invalidate(vec![ifs_proto::Step::Update(id, dropped)])).await?;
        }
        Ok(())
    }

    /// Checks that the pool has the room, but does not set it aside.
    pub async fn fallocate(
        &self,
        handle: &Handle,
        offset: u64,
        len: u64,
        mode: i32,
        drop_privileges: bool,
    ) -> Result<()> {
        self.enter(handle).await?;
        let (id, end) =
            (handle.file().id, offset.checked_add(len).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Error::TooBig)?);
        let clears = match mode & !libc::FALLOC_FL_KEEP_SIZE {
            0 => false,
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => true,
            _ => return Err(Error::Unsupported),
        };
        self.publish(handle.file()).await?;
        if drop_privileges {
            self.drop_privileges(id, self.namespace.inode(id).await?.mode).await?;
        }
        let inode =
            if clears { self.change(id, Update::Punch(offset..end)).await? } else { self.namespace.inode(id).await? };
        let filled: u64 = inode.layout()?.slice(offset..end).map(|extent| extent.len).sum();
        // A file that is written back may be larger than the pool.
        if !clears && inode.origin().is_none() && len - filled > self.space().free_bytes {
            return Err(Error::NoSpace);
        }
        if mode & libc::FALLOC_FL_KEEP_SIZE == 0 && end > inode.size {
            handle.file().resizes.fetch_add(1, SeqCst);
            self.change(id, Update::Grow(end)).await?;
        }
        Ok(())
    }

    /// Answers `SEEK_DATA`, or else `SEEK_HOLE`.
    pub async fn seek(&self, handle: &Handle, offset: u64, to_data: bool) -> Result<u64> {
        self.enter(handle).await?;
        if handle.file().mappers.load(SeqCst) > 0 {
            self.drop_pages(handle.file().id, 0, 0).await;
        }
        self.publish(handle.file()).await?;
        self.namespace.inode(handle.file().id).await?.seek(offset, to_data)
    }
}
