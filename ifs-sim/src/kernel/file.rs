//! The system calls that take a descriptor.

use std::future::{Pending, pending};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ifs_daemon::vfs::{Attr, Handle};
use ifs_proto::{Attributes, Lock, LockMode, NodeId, Result};

use super::{Inode, Kernel, PAGE_BYTES};
use crate::chance::dawdle;

const MAX_REQUEST_BYTES: u64 = 1 << 20;

/// Dropping it is its last `close` without the FLUSH: the daemon hears of that a moment later.
pub struct File {
    kernel: Arc<Kernel>,
    inode: Arc<Inode>,
    handle: Arc<Handle>,
    appends: bool,
    owner: u64,
}

impl Drop for File {
    fn drop(&mut self) {
        let (vfs, handle, inode) = (self.kernel.node.vfs.clone(), self.handle.clone(), self.inode.clone());
        self.kernel.node.runtime.jobs.spawn("fuse.request", async move {
            dawdle(2).await;
            (vfs.release(&handle).await, drop(inode))
        });
    }
}

impl File {
    pub(super) async fn new(kernel: Arc<Kernel>, inode: Arc<Inode>, handle: Handle, flags: i32) -> Self {
        if flags & libc::O_TRUNC != 0 {
            kernel.outdate(&inode);
            inode.cached.lock().size = 0;
        }
        if !handle.keeps_pages || flags & libc::O_TRUNC != 0 {
            inode.drop_pages(0, 0).await;
        }
        Self { owner: kernel.tick(), kernel, inode, handle: Arc::new(handle), appends: flags & libc::O_APPEND != 0 }
    }

    pub async fn stat(&self) -> Result<Attr> {
        self.kernel.attr(&self.inode).await
    }

    /// Reads to the end, as `cat` does.
    pub async fn read(&self) -> Result<Vec<u8>> {
        if self.handle.direct { self.read_directly().await } else { self.read_pages().await }
    }

    async fn read_directly(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let (handle, at) = (self.handle.clone(), bytes.len() as u64);
            let read = self.kernel.ask(|vfs| async move { vfs.read(&handle, at, MAX_REQUEST_BYTES).await }).await?;
            if read.is_empty() {
                return Ok(bytes);
            }
            bytes.extend(read.concat());
        }
    }

    async fn read_pages(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            // Only a read past the cached size asks for the real one.
            self.stat().await?;
            let (_paging, at) = (self.inode.paging.lock().await, bytes.len() as u64);
            self.fill_pages(at - at % PAGE_BYTES).await?;
            let cached = self.inode.cached.lock();
            for (&start, page) in cached.pages.range(at - at % PAGE_BYTES..) {
                let wanted = (bytes.len() as u64).checked_sub(start).zip(cached.size.checked_sub(start));
                let Some((from, to)) = wanted.filter(|wanted| wanted.0 < wanted.1.min(PAGE_BYTES)) else { break };
                bytes.extend(&page[from as usize..to.min(PAGE_BYTES) as usize]);
            }
            if bytes.len() as u64 == at {
                return Ok(bytes);
            }
        }
    }

    /// Reads the run of missing pages that begins at `start`.
    async fn fill_pages(&self, start: u64) -> Result<()> {
        let end = {
            let cached = self.inode.cached.lock();
            let next = cached.pages.range(start..).next().map_or(u64::MAX, |page| *page.0);
            next.min(cached.size.next_multiple_of(PAGE_BYTES)).min(start + MAX_REQUEST_BYTES)
        };
        if end <= start {
            return Ok(());
        }
        let (handle, asked) = (self.handle.clone(), self.kernel.tick());
        let mut bytes =
            self.kernel.ask(|vfs| async move { vfs.read(&handle, start, end - start).await }).await?.concat();
        let mut cached = self.inode.cached.lock();
        if cached.version < asked && start + (bytes.len() as u64) < end.min(cached.size) {
            (cached.size, cached.version) = (start + bytes.len() as u64, self.kernel.tick());
        }
        bytes.resize((end - start) as usize, 0);
        cached
            .pages
            .extend((start..).step_by(PAGE_BYTES as usize).zip(bytes.chunks(PAGE_BYTES as usize).map(Vec::from)));
        Ok(())
    }

    /// With `O_APPEND`, the offset counts for nothing.
    pub async fn write(&self, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        let _alone = self.inode.lock.write().await;
        if self.appends {
            if !self.handle.direct {
                self.stat().await?;
            }
            offset = self.inode.cached.lock().size;
        }
        while !bytes.is_empty() {
            let mut len = bytes.len().min(MAX_REQUEST_BYTES as usize);
            let paging = if self.handle.direct { None } else { Some(self.inode.paging.lock().await) };
            if paging.is_some() {
                len = self.copy_to_pages(offset, &bytes[..len]);
            }
            let (handle, piece) = (self.handle.clone(), bytes[..len].to_vec());
            let position = handle.write_position(offset, self.appends);
            let written = self.kernel.ask(|vfs| async move { vfs.write(&handle, position, &piece, false).await }).await;
            self.kernel.outdate(&self.inode);
            let mut cached = self.inode.cached.lock();
            written.inspect_err(|_| cached.pages.clear())?;
            (offset, bytes) = (offset + len as u64, &bytes[len..]);
            cached.size = cached.size.max(offset);
        }
        Ok(())
    }

    /// Returns how many of the bytes go into one request. That ends with a page which is neither cached nor filled.
    fn copy_to_pages(&self, offset: u64, bytes: &[u8]) -> usize {
        let (pages, mut done) = (&mut self.inode.cached.lock().pages, 0);
        while done < bytes.len() {
            let within = ((offset + done as u64) % PAGE_BYTES) as usize;
            let (start, piece) = (offset + done as u64 - within as u64, &bytes[done..]);
            let piece = &piece[..piece.len().min(PAGE_BYTES as usize - within)];
            done += piece.len();
            match pages.get_mut(&start) {
                Some(page) => page[within..within + piece.len()].copy_from_slice(piece),
                None if piece.len() == PAGE_BYTES as usize => _ = pages.insert(start, piece.to_vec()),
                None => break,
            }
        }
        done
    }

    pub async fn truncate(&self, size: u64) -> Result<()> {
        let (_alone, id) = (self.inode.lock.write().await, self.inode.id);
        let set = Attributes { size: Some(size), ..Attributes::default() };
        let attr = self.kernel.ask(|vfs| async move { vfs.setattr(id, set, true).await }).await?;
        self.kernel.keep_attr(&self.inode, attr, u64::MAX).await;
        Ok(())
    }

    pub async fn sync(&self) -> Result<()> {
        let (_alone, handle) = (self.inode.lock.write().await, self.handle.clone());
        self.kernel.ask(|vfs| async move { vfs.fsync(&handle).await }).await
    }

    /// Sets a lock on the whole file, and waits for it.
    pub async fn lock(&self, flock: bool, mode: LockMode) -> Result<()> {
        let lock = Lock { node: NodeId(0), owner: self.owner, flock, mode, first: 0, last: u64::MAX, pid: 0 };
        let handle = self.handle.clone();
        self.kernel.ask(|vfs| async move { vfs.lock(&handle, lock, Some(pending())).await }).await
    }

    /// Sets a lock as `F_OFD_SETLK` does, for an owner that the kernel has given this name.
    pub async fn lock_range(&self, owner: u64, range: RangeInclusive<u64>, mode: LockMode) -> Result<()> {
        let lock =
            Lock { node: NodeId(0), owner, flock: false, mode, first: *range.start(), last: *range.end(), pid: 0 };
        let handle = self.handle.clone();
        self.kernel.ask(|vfs| async move { vfs.lock(&handle, lock, None::<Pending<()>>).await }).await
    }

    pub async fn close(self) -> Result<()> {
        drop(self.inode.lock.write().await);
        let (handle, owner) = (self.handle.clone(), self.owner);
        self.kernel.ask(|vfs| async move { vfs.flush(&handle, owner).await }).await
    }
}
