//! Reading a source file's bytes, and never handing out a mix of two states of it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::{Error, Inode, InodeId, Origin, OriginUpdate, Result, SharedInode, Update};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::{RENAME_SETTLES, Source};
use crate::attach::global::{GlobalPath, Info, call, is_missing};
use crate::runtime::clock::{Instant, sleep};
use crate::store::{Chunk, sum_of};
use crate::transfer::SourceFiles;

const MAX_OPEN_FILES: usize = 128;

/// A source file that stays open between the reads of its blocks.
#[derive(Default)]
pub struct OpenSource {
    file: Mutex<Option<Arc<File>>>,
    was_used: AtomicBool,
}

/// Whether the file that is there now has the bytes that the pool reads from it.
fn is_unchanged(origin: &Origin, now: &Info) -> bool {
    let Some(then) = origin.saved.stamp.filter(|then| then.inode == now.stamp.inode) else { return false };
    // Write-back's own renames and links move a file's ctime, and so does the removal of its last name.
    let same_ctime = then.ctime == now.stamp.ctime || origin.attachment.writable || now.links == 0;
    let others_append = then.size > origin.saved.size && now.stamp.size >= then.size;
    // A save that is under way changes only bytes that the pool has itself.
    let is_being_saved = origin.saving.is_some() && !origin.saved.names.is_empty();
    then.has_bytes_of(&now.stamp) && same_ctime || others_append || is_being_saved
}

fn open(path: &GlobalPath) -> Result<File> {
    match path.open(OFlags::RDONLY, 0) {
        Err(error) if is_missing(&error) || error == Error::Os(libc::ELOOP) => Err(Error::SourceChanged),
        opened => opened.map(File::from),
    }
}

/// What lies past the file's end is left as zeros.
fn read_at(file: &File, offset: u64, len: usize) -> Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        match call(|| file.read_at(&mut bytes[filled..], offset + filled as u64))? {
            0 => break,
            read => filled += read,
        }
    }
    Ok(bytes)
}

impl OpenSource {
    fn read(&self, path: &GlobalPath, origin: &Origin, offset: u64, len: usize) -> Result<Vec<u8>> {
        let attempt = || {
            let file = match &mut *self.file.lock() {
                Some(file) => file.clone(),
                closed => closed.insert(Arc::new(open(path)?)).clone(),
            };
            let bytes = read_at(&file, offset, len);
            // This is checked after the read, so that a change during it shows too.
            if is_unchanged(origin, &Info::of(&*file)?) { bytes } else { Err(Error::SourceChanged) }
        };
        match attempt() {
            Err(Error::SourceChanged | Error::Os(libc::ESTALE)) => {
                self.file.lock().take();
                path.forget_cached_names();
                attempt().map_err(|error| if error == Error::Os(libc::ESTALE) { Error::SourceChanged } else { error })
            }
            read => read,
        }
    }
}

ifs_proto::rpc! {
    /// Has the receiver close those of the source files that it keeps open.
    CloseSources { files: Vec<InodeId> } -> ();
}

impl Source {
    /// Closes the source files that are kept open: all, or those that have not been read since the last call.
    pub fn close_files(&self, all: bool) -> impl Future<Output = ()> + use<> {
        let closed = self.open_files.lock().extract_if(|_, open| all || !open.was_used.swap(false, Relaxed)).collect();
        self.close(closed)
    }

    /// Has every node close these files, since a removed file takes up room for as long as any has it open.
    pub async fn close_everywhere(&self, files: Vec<InodeId>) {
        self.cluster.call_all(&CloseSources { files }).await;
    }

    pub(super) fn answer_closes(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, CloseSources { files }| async move {
            let closed = files.iter().filter_map(|id| this.open_files.lock().remove_entry(id)).collect();
            this.close(closed).await;
            Ok(())
        });
    }

    fn close(&self, closed: Vec<(InodeId, Arc<OpenSource>)>) -> impl Future<Output = ()> + use<> {
        let closing = (!closed.is_empty())
            .then(|| self.cluster.runtime.jobs.blocking("attach.close_sources", move || drop(closed)));
        futures_util::future::OptionFuture::from(closing).map(drop)
    }

    async fn read_chunks(&self, id: InodeId, inode: &SharedInode, offset: u64, lens: Vec<usize>) -> Result<Vec<Chunk>> {
        let (origin, len) = (inode.origin().cloned().ok_or(Error::SourceChanged)?, lens.iter().sum());
        let path = self.global.locate(inode).await?.path;
        let source = match &mut *self.open_files.lock() {
            open if inode.size > len as u64 && (open.len() < MAX_OPEN_FILES || open.contains_key(&id)) => {
                open.entry(id).or_default().clone()
            }
            _ => Arc::default(),
        };
        source.was_used.store(true, Relaxed);
        self.transfer.stats.unused_source_bytes.add(len as u64);
        let attachment = origin.attachment;
        let read = move || {
            let mut bytes = Bytes::from(source.read(&path, &origin, offset, len)?);
            Ok(lens.iter().map(|&len| Chunk::new(bytes.split_to(len))).collect())
        };
        self.global.run(attachment, read).await
    }

    /// A file that was only touched, given other attributes or added to still has what this node has read from it. Then
    /// its new stamp is put on record, and the read should be tried again. With `is_new`, the inode was made during the
    /// very open that asks, so a longer file is one that a reader without ifs would have seen grow too.
    pub async fn recheck(&self, id: InodeId, inode: &SharedInode, is_new: bool) -> Result<()> {
        let (located, origin) = (self.global.locate(inode).await?, inode.origin().cloned().ok_or(Error::Stale)?);
        if located.is_moving {
            return Ok(());
        }
        let (then, layout, attachment) = (origin.saved.stamp.ok_or(Error::Stale)?, inode.layout()?, origin.attachment);
        let mut cached = self.transfer.store.chunks_of(id);
        cached.retain(|chunk| layout.segment(chunk.0.segment).is_some_and(|segment| segment.is_source()));
        let store = self.transfer.store.clone();
        let compare = move || {
            located.path.forget_cached_names();
            let file = open(&located.path)?;
            let now = Info::of(&file)?;
            if is_unchanged(&origin, &now) {
                return Ok(None);
            }
            let can_tell = is_new || then.has_bytes_of(&now.stamp) || !cached.is_empty() && !origin.edits.overwrites;
            if now.stamp.inode != then.inode || now.stamp.size < then.size || !can_tell {
                return Err(Error::SourceChanged);
            }
            for (chunk, len, ..) in cached {
                let bytes = read_at(&file, u64::from(chunk.index) * CHUNK_BYTES, len as usize)?;
                if store.get(chunk).is_some_and(|kept| kept.sum != sum_of(&bytes)) {
                    return Err(Error::SourceChanged);
                }
            }
            Ok(Some(now.stamp))
        };
        if let Some(stamp) = self.global.run(attachment, compare).await? {
            self.namespace.update(id, Update::Origin(OriginUpdate::Restamp(stamp))).await?;
        }
        Ok(())
    }

    /// Notes that an open is about to be tried again, because the file's names have passed to a new inode.
    pub fn note_replaced(&self, inode: &Inode) {
        let names = inode.origin().into_iter().flat_map(Origin::mount_names);
        self.replaced.lock().extend(names.map(|name| (name.clone(), Instant::now())));
    }

    /// Whether this open is such a second try.
    pub fn take_replaced(&self, inode: &Inode) -> bool {
        let mut replaced = self.replaced.lock();
        inode.origin().into_iter().flat_map(Origin::mount_names).any(|name| replaced.remove(name).is_some())
    }
}

impl SourceFiles for Source {
    fn read<'a>(
        &'a self,
        id: InodeId,
        inode: &'a SharedInode,
        offset: u64,
        lens: Vec<usize>,
    ) -> BoxFuture<'a, Result<Vec<Chunk>>> {
        self.read_chunks(id, inode, offset, lens).boxed()
    }

    fn may_read_again<'a>(&'a self, id: InodeId, inode: &'a SharedInode, failing: Duration) -> BoxFuture<'a, bool> {
        async move {
            let again = failing < RENAME_SETTLES && self.recheck(id, inode, false).await.is_ok();
            sleep(Duration::from_millis(if again { 20 } else { 0 })).await;
            again
        }
        .boxed()
    }
}
