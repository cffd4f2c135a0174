//! Lets descriptors on several nodes write to a file as if they shared one offset.
//!
//! A task on another node has its caller's `>log` opened anew, and other tasks may be writing to the same. So a write
//! that goes on where the descriptor's last one ended is appended. A write after a seek goes where it says, which
//! `O_APPEND` would not allow. With one writer at a time, the file gets the same bytes as without this.

use std::sync::atomic::Ordering::SeqCst;

use ifs_proto::{Error, Result};

use super::Vfs;
use super::open_file::{Handle, SharedOffset};

impl Handle {
    /// The offset at which the descriptor's writes count as appends. There is none after a change of the file's size.
    fn shared_end(&self) -> Option<u64> {
        let shared = (*self.shared_offset.lock())?;
        (shared.resizes == self.file().resizes.load(SeqCst)).then_some(shared.end)
    }

    pub(super) fn advance_shared_offset(&self, written_to: u64) {
        self.shared_offset.lock().iter_mut().for_each(|shared| shared.end = shared.end.max(written_to));
    }
}

impl Vfs {
    /// Takes `offset`, where the descriptor stands, for the file's end. Unless `trusts` is set, that is checked first.
    /// Returns whether it was so.
    pub async fn share_offset(&self, handle: &Handle, offset: u64, trusts: bool) -> Result<bool> {
        if !handle.writes {
            return Err(Error::BadHandle);
        }
        self.enter(handle).await?;
        if self.buffers_writes() && !handle.direct {
            // Whole pages do not show where a write began.
            return Ok(false);
        }
        self.publish(handle.file()).await?;
        if let Some(end) = handle.shared_end() {
            return Ok(offset >= end && offset <= self.size_here(handle).await?);
        }
        let is_at_end = trusts || offset == self.size_here(handle).await?;
        let resizes = handle.file().resizes.load(SeqCst);
        *handle.shared_offset.lock() = is_at_end.then_some(SharedOffset { end: offset, resizes });
        Ok(is_at_end)
    }

    /// Makes the descriptor an ordinary one again. Returns whether a write at `offset` would have been appended.
    pub async fn unshare_offset(&self, handle: &Handle, offset: u64) -> Result<bool> {
        let is_at_end = self.is_shared_end(handle, offset).await?;
        *handle.shared_offset.lock() = None;
        Ok(is_at_end)
    }

    /// A seek to the end may have found the file longer than the descriptor's own writes have made it.
    pub(super) async fn is_shared_end(&self, handle: &Handle, offset: u64) -> Result<bool> {
        Ok(match handle.shared_end() {
            Some(end) if offset > end => offset <= Box::pin(self.size_here(handle)).await?,
            end => end == Some(offset),
        })
    }

    async fn size_here(&self, handle: &Handle) -> Result<u64> {
        let unpublished = handle.file().unpublished.lock().await;
        let inode = self.namespace.inode(handle.file().id).await?;
        Ok(unpublished.as_ref().map_or(inode.size, |unpublished| unpublished.size(&inode)))
    }
}
