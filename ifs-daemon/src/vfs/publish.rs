//! Sends what has been written to open files to their owners, after which every node sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ifs_proto::{InodeId, Result, SharedInode, Update};

use super::Vfs;
use super::open_file::{Handle, OpenFile, Unpublished};
use crate::runtime::clock::Instant;
use crate::transfer::WriteBuffer;

/// Writes are published unasked once they are this old, at a look that comes this often.
const PUBLISH_AFTER: Duration = Duration::from_secs(1);
/// The rest of a record that has not come within this time is not coming.
const RECORD_PATIENCE: Duration = Duration::from_secs(3);

impl Vfs {
    /// Publishes all of the file's writes. The caller must know that no `write` is under way, or not care.
    pub(super) async fn publish(&self, file: &OpenFile) -> Result<()> {
        self.publish_locked(file, &mut *file.unpublished.lock().await).await
    }

    pub(super) async fn publish_locked(&self, file: &OpenFile, slot: &mut Option<Unpublished>) -> Result<()> {
        let Some(unpublished) = slot else { return Ok(()) };
        file.check(self.cluster.me())?;
        let has_pages = unpublished.has_pages;
        if has_pages {
            self.check_sole_writer(file).await?;
        }
        let (layout, append, written) = (unpublished.buffer.finish().await?, unpublished.append, unpublished.written);
        // While the buffer lives, no store takes its segments for abandoned.
        let _finished = slot.take();
        if !layout.extents.is_empty() {
            let segments = layout.segments.clone();
            let shares_offset = file.shares_offset.load(SeqCst);
            self.change(file.id, Update::Publish { layout, append, shares_offset, written }).await.inspect_err(
                |error| {
                    file.broken.store(true, SeqCst);
                    self.transfer.free_if_refused(file.id, &segments, error);
                },
            )?;
            if has_pages {
                // Another node's change may have come just before this one.
                self.check_sole_writer(file).await?;
            }
        }
        Ok(())
    }

    /// Publishes for a call on `handle`, whose own writes are complete. Another's may be half-way.
    pub(super) async fn publish_for(&self, handle: &Handle) -> Result<()> {
        let mut guard = handle.file().unpublished.lock().await;
        if let Some(unpublished) = &mut *guard {
            unpublished.unfinished.take_if(|unfinished| unfinished.handle == handle.token());
        }
        self.publish_records(handle.file(), &mut guard).await
    }

    /// Publishes all but what may be the start of a record, which another node's could otherwise get into.
    pub(super) async fn publish_records(&self, file: &OpenFile, slot: &mut Option<Unpublished>) -> Result<()> {
        match slot.as_ref().and_then(|it| it.unfinished).filter(|it| it.at.elapsed() < RECORD_PATIENCE) {
            Some(unfinished) => Box::pin(self.publish_before(file, slot, unfinished.len)).await,
            None => self.publish_locked(file, slot).await,
        }
    }

    async fn publish_before(&self, file: &OpenFile, slot: &mut Option<Unpublished>, kept_bytes: u64) -> Result<()> {
        let Some(earlier) = slot.as_mut().filter(|earlier| earlier.buffer.end() > kept_bytes) else { return Ok(()) };
        let (end, mut pieces) = (earlier.buffer.end(), Vec::new());
        let mut at = end - kept_bytes;
        while let Some(extent) = earlier.buffer.first_in(at..end) {
            earlier.buffer.read(extent, &mut pieces).await?;
            at = extent.end();
        }
        let mut buffer: WriteBuffer = earlier.buffer.successor();
        if buffer.write(0, &pieces.concat()).await.is_err() {
            return self.publish_locked(file, slot).await;
        }
        let rest = Unpublished { buffer, begun: Instant::now(), ..*earlier };
        earlier.buffer.truncate(end - kept_bytes);
        self.publish_locked(file, slot).await.inspect_err(|_| file.broken.store(true, SeqCst))?;
        *slot = Some(rest);
        Ok(())
    }

    /// Reads the inode once it has all that this node has written to it.
    pub(crate) async fn published(&self, id: InodeId) -> Result<SharedInode> {
        if let Some(file) = self.open_file(id) {
            self.publish_records(&file, &mut *file.unpublished.lock().await).await?;
        }
        self.namespace.inode(id).await
    }

    fn written_files(&self) -> Vec<Arc<OpenFile>> {
        let open =
            self.kernel_inodes.shards().flat_map(|shard| Vec::from_iter(shard.open.values().map(|it| it.0.clone())));
        open.filter(|file| file.writers.load(SeqCst) > 0).collect()
    }

    /// Publishes all that has been written to this node's open files, also through shared mappings.
    pub async fn publish_all(&self) {
        for file in self.written_files().into_iter().filter(|file| file.mappers.load(SeqCst) > 0) {
            self.drop_pages(file.id, 0, 0).await;
        }
        self.publish_buffers().await;
    }

    /// Publishes the writes that the kernel has sent. A failure shows at the descriptor's next call.
    pub async fn publish_buffers(&self) {
        for file in self.written_files() {
            let _ = self.publish(&file).await;
        }
    }

    /// Lets other nodes follow a file that stays open.
    pub(super) async fn publish_loop(self: Arc<Self>) {
        loop {
            self.cluster.runtime.tick(PUBLISH_AFTER).await;
            let is_due =
                |slot: &Option<Unpublished>| slot.as_ref().is_some_and(|it| it.begun.elapsed() >= PUBLISH_AFTER);
            for file in self.written_files().into_iter().filter(|_| !self.cluster.lease_left().is_zero()) {
                if file.unpublished.try_lock().is_ok_and(|slot| !is_due(&slot)) || file.is_queued.swap(true, SeqCst) {
                    continue;
                }
                let vfs = self.clone();
                self.cluster.runtime.jobs.spawn("vfs.publish", async move {
                    let mut slot = file.unpublished.lock().await;
                    file.is_queued.store(false, SeqCst);
                    if is_due(&slot) {
                        let _ = vfs.publish_records(&file, &mut slot).await;
                    }
                });
            }
        }
    }
}
