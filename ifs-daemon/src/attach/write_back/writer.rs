//! Putting a file's bytes on the target: whole under a temporary name, or only its edits into the file that is there.
//!
//! A large file is written by the node that holds most of it. That node makes no other change to a directory, and hands
//! the work back if what it sees of the target is not what the round's node has seen.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::{Attachment, Body, Changed, Error, Inode, InodeId, Layout, NodeId, Result, SharedInode, Stamp, rpc};
use rustix::fs::{CWD, FallocateFlags, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::attributes::{Setter, set_times};
use super::target;
use crate::attach::global::{Anchored, Global, GlobalPath, Info, call, call_writing, is_missing};
use crate::cluster::Cluster;
use crate::stats::Counter;
use crate::transfer::Transfer;

/// Parallel file systems want large writes.
pub const WRITE_BYTES: u64 = 4 << 20;
/// Less than this is not worth sending to the node that holds it.
pub const LARGE_BYTES: u64 = 512 << 10;

rpc! {
    /// `NotMine` hands the work back.
    WriteFile { job: Job } -> Written;
    /// Has the files that are being written under temporary names given up.
    InterruptWrites {} -> ();
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub attachment: Attachment,
    pub id: InodeId,
    pub inode: SharedInode,
    pub path: OsString,
    pub changed: Changed,
    pub method: Method,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Method {
    /// Makes the file. `directory` is the inode number of its directory, and `inherits` says that the directory hands
    /// down a group or an access control list.
    Create { directory: Option<u64>, inherits: bool, sync: bool },
    /// Makes the edits of the save that is on record, in the file that has this stamp.
    Edit(Stamp),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub stamp: Stamp,
    /// The attributes that could not be kept.
    pub notes: Vec<String>,
}

pub struct Writer {
    cluster: Arc<Cluster>,
    pub(super) transfer: Arc<Transfer>,
    pub(super) global: Arc<Global>,
    pub interruptions: Counter,
}

impl Job {
    /// The stretches to write, joined where they touch.
    fn stretches(&self) -> Vec<Range<u64>> {
        let Ok(layout) = self.inode.layout() else { return Vec::new() };
        let mut stretches: Vec<_> = match self.method {
            Method::Create { .. } => layout.data_ranges().collect(),
            Method::Edit(_) => {
                let extents = edited_ranges(&self.inode).iter().flat_map(|range| layout.slice(range.clone()));
                extents.filter(|extent| !is_at_source(layout, extent)).map(|extent| extent.range()).collect()
            }
        };
        stretches.dedup_by(|next, kept| (kept.end == next.start).then(|| kept.end = next.end).is_some());
        stretches
    }

    pub fn bytes(&self) -> u64 {
        self.stretches().iter().map(|range| range.end - range.start).sum()
    }

    /// The stretches in groups of up to [`WRITE_BYTES`]. There is always one group.
    fn batches(&self) -> Vec<Vec<Range<u64>>> {
        let (mut batches, mut filled) = (vec![Vec::new()], 0);
        for range in self.stretches() {
            for start in range.clone().step_by(WRITE_BYTES as usize) {
                let piece = start..range.end.min(start + WRITE_BYTES);
                filled += piece.end - start;
                if filled > WRITE_BYTES {
                    filled = piece.end - start;
                    batches.push(Vec::new());
                }
                batches.last_mut().into_iter().for_each(|batch| batch.push(piece.clone()));
            }
        }
        batches
    }
}

fn edited_ranges(inode: &Inode) -> &[Range<u64>] {
    inode.origin().and_then(|origin| origin.saving.as_ref()).map_or(&[], |saving| &saving.edits.ranges)
}

fn is_at_source(layout: &Layout, extent: &ifs_proto::Extent) -> bool {
    layout.segment(extent.segment).is_some_and(|segment| segment.is_source())
}

impl Writer {
    pub fn start(transfer: Arc<Transfer>, global: Arc<Global>) -> Arc<Self> {
        let writer =
            Arc::new(Self { cluster: transfer.cluster.clone(), transfer, global, interruptions: Counter::default() });
        writer.cluster.on(&writer, |this, from, WriteFile { job }| async move {
            this.cluster.wait_for_lease().await?;
            // A node that has taken the attachment over uses the same temporary name.
            if this.cluster.routing().server(job.attachment.root.slot()) != Some(from) {
                return Err(Error::Conflict);
            }
            this.write_here(Arc::new(job), true, this.interruptions.get()).await
        });
        writer.cluster.on(&writer, |this, _, InterruptWrites {}| async move {
            this.interruptions.add(1);
            Ok(())
        });
        writer
    }

    /// Gives `Interrupted` if the count of interruptions moves on from the one given, and has then left no trace.
    pub async fn write(&self, job: Job, interruptions: u64) -> Result<Written> {
        if let Some(holder) =
            self.holder(&job.inode).filter(|&node| job.bytes() >= LARGE_BYTES && node != self.cluster.me())
        {
            match self.cluster.call_once(holder, &WriteFile { job: job.clone() }, Bytes::new()).await {
                Err(Error::NotMine) => {}
                written => return written.map(|written| written.0),
            }
        }
        self.write_here(Arc::new(job), false, interruptions).await
    }

    /// Returns once the inode no longer needs the target's copy, even if this node dies.
    pub async fn copy_up(&self, id: InodeId) -> Result<()> {
        let namespace = &self.transfer.namespace;
        self.transfer.copy_up(id, namespace.fresh_inode(id).await?).await?;
        namespace.slots.wait_for_backup().await
    }

    /// The node with most of the file's bytes.
    fn holder(&self, inode: &Inode) -> Option<NodeId> {
        let (routing, mut bytes) = (self.cluster.routing(), BTreeMap::<NodeId, u64>::new());
        for segment in &inode.layout().ok()?.segments {
            for member in segment.holders.iter().filter_map(|&store| routing.holder(store)) {
                *bytes.entry(member.id).or_default() += segment.len;
            }
        }
        bytes.into_iter().max_by_key(|held| held.1).map(|held| held.0)
    }

    async fn write_here(&self, job: Arc<Job>, is_guest: bool, interruptions: u64) -> Result<Written> {
        let (path, creates) = (self.global.path(&job.path), matches!(job.method, Method::Create { .. }));
        let (batches, mut file, mut has_begun) = (job.batches(), None::<Arc<File>>, false);
        let write_all = async {
            let (mut left, reads) = (batches.len(), stream::iter(batches).map(|batch| self.read(&job, batch)));
            let mut reads = reads.buffered(2);
            while let Some(pieces) = reads.try_next().await? {
                if creates && self.interruptions.get() != interruptions {
                    return Err(Error::Interrupted);
                }
                let (job, path, opened, stats) = (job.clone(), path.clone(), file.take(), self.transfer.stats.clone());
                (left, has_begun) = (left - 1, true);
                let (attachment, is_last) = (job.attachment, left == 0);
                let step = move || {
                    let file = if let Some(file) = opened { file } else { Arc::new(open(&job, &path, is_guest)?) };
                    for (offset, bytes) in &pieces {
                        call_writing(|| file.write_all_at(bytes, *offset))?;
                        stats.global_written_bytes.add(bytes.len() as u64);
                    }
                    Ok(if is_last { Ok(finish(&job, &path, file, is_guest)?) } else { Err(file) })
                };
                match self.global.run(attachment, step).await? {
                    Ok(written) => return Ok(written),
                    Err(open) => file = Some(open),
                }
            }
            Err(Error::Invalid)
        };
        let written = write_all.await;
        if has_begun && written.as_ref().is_err_and(|error| *error != Error::NotMine) {
            let clean_up = move || if (drop(file), creates).1 { target::remove_file(&path) } else { Ok(()) };
            let _ = self.global.run(job.attachment, clean_up).await;
        }
        written
    }

    async fn read(&self, job: &Job, batch: Vec<Range<u64>>) -> Result<Vec<(u64, Vec<u8>)>> {
        let mut pieces = Vec::new();
        for range in batch {
            pieces.push((range.start, self.transfer.read_version(job.id, &job.inode, range).await?));
        }
        Ok(pieces)
    }
}

/// For anything but a regular file, the descriptor can only be used to set attributes.
fn open(job: &Job, path: &GlobalPath, is_guest: bool) -> Result<File> {
    match job.method {
        Method::Create { directory, .. } => {
            let is_it = |found: Option<&Info>| found.is_some_and(|found| Some(found.stamp.inode) == directory);
            if is_guest && !is_it(path.parent().look_for(is_it).unwrap_or_default().as_ref()) {
                return Err(Error::NotMine);
            }
            match create(path, &job.inode) {
                Err(Error::Os(libc::EEXIST)) => target::remove_copy(path)?,
                Err(error) if is_missing(&error) && !is_guest => target::make_again(&path.parent())?,
                created => return created,
            }
            create(path, &job.inode)
        }
        Method::Edit(stamp) => {
            let is_it = |found: &Info| found.stamp.inode == stamp.inode && found.stamp.has_bytes_of(&stamp);
            let refusal = if is_guest { Error::NotMine } else { Error::Conflict };
            path.look_for(|found| found.is_some_and(is_it))?.filter(is_it).ok_or(refusal)?;
            let file = open_to_write(path, OFlags::empty())?;
            clear_for_edits(&file, &job.inode, stamp.size).map(|()| file)
        }
    }
}

/// The job may have made the file writable only while it was writing it.
pub fn open_to_write(path: &GlobalPath, flags: OFlags) -> Result<File> {
    match path.open(OFlags::WRONLY | flags, 0o600) {
        Err(Error::Os(libc::EACCES)) => {
            let before = target::open_up(path, 0o200)?;
            let file = path.open(OFlags::WRONLY | flags, 0o600)?;
            call(|| rustix::fs::fchmod(&file, Mode::from_raw_mode(before.mode))).map(|()| file.into())
        }
        opened => opened.map(File::from),
    }
}

fn create(path: &GlobalPath, inode: &Inode) -> Result<File> {
    let anchored = path.anchor()?;
    match &inode.body {
        Body::File(_) => {
            return Ok(path.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, inode.mode & 0o777)?.into());
        }
        Body::Symlink(text) => call(|| std::os::unix::fs::symlink(OsStr::from_bytes(text), &*anchored))?,
        Body::Special { device } => {
            let (kind, mode) = (FileType::from_raw_mode(inode.mode), Mode::from_raw_mode(inode.mode & 0o777));
            call(|| rustix::fs::mknodat(CWD, &*anchored, kind, mode, (*device).into()))?;
        }
        Body::Directory { .. } => return Err(Error::IsDirectory),
    }
    Ok(path.open(OFlags::PATH, 0)?.into())
}

/// Truncates the file as the job did, and punches the holes that lie in its edits.
fn clear_for_edits(file: &File, inode: &Inode, mut size: u64) -> Result<()> {
    let (layout, saving) = (inode.layout()?, inode.origin().and_then(|origin| origin.saving.as_ref()));
    // Whatever the record says, bytes that only this file holds must stay.
    let needed = layout.extents.iter().rfind(|extent| is_at_source(layout, extent)).map_or(0, |extent| extent.end());
    if let Some(cut) = saving.and_then(|saving| saving.edits.cut).map(|cut| cut.max(needed)).filter(|&cut| cut < size) {
        call(|| file.set_len(cut))?;
        size = cut;
    }
    for range in edited_ranges(inode).iter().filter(|range| range.start < size) {
        let mut from = range.start;
        for data in layout.slice(range.clone()).map(|extent| extent.range()).chain([range.end..range.end; 1]) {
            if from < data.start.min(size) {
                punch(file, from..data.start, size)?;
            }
            from = data.end;
        }
    }
    Ok(())
}

/// The hole goes past `size` if the job's did, since only that frees the last block.
fn punch(file: &File, hole: Range<u64>, size: u64) -> Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match call(|| rustix::fs::fallocate(file, flags, hole.start, hole.end - hole.start)) {
        // NFS before version 4.2 has no holes to give.
        Err(Error::Os(libc::EOPNOTSUPP | libc::ENOSYS)) => {
            let hole = hole.start..hole.end.min(size);
            let zeros = vec![0; WRITE_BYTES.min(hole.end - hole.start) as usize];
            let write =
                |at: u64| call_writing(|| file.write_all_at(&zeros[..zeros.len().min((hole.end - at) as usize)], at));
            hole.clone().step_by(zeros.len()).try_for_each(write)
        }
        punched => punched,
    }
}

fn finish(job: &Job, path: &GlobalPath, file: Arc<File>, is_guest: bool) -> Result<Written> {
    let (inode, through_file, file) = (&job.inode, Anchored::of(&*file), Arc::into_inner(file).ok_or(Error::Invalid)?);
    let Method::Create { inherits, sync, .. } = job.method else {
        if Info::of(&file)?.stamp.size < inode.size {
            call(|| file.set_len(inode.size))?;
        }
        return finish_in_place(file, inode, job.changed, true);
    };
    if inode.layout().is_ok_and(|layout| layout.end() < inode.size) {
        call(|| file.set_len(inode.size))?;
    }
    // Some file systems move the time when they write the bytes out, so those go first.
    if sync && inode.layout().is_ok() {
        call(|| file.sync_all())?;
    }
    let timed = set_times(&through_file, Some(inode.atime), inode.mtime);
    let mut setter = Setter::new(&through_file, Info::of(&file)?, inode);
    if timed.is_err() {
        setter.set_times(Some(inode.atime), inode.mtime)?;
    }
    setter.set_on_new(job.changed, inherits, 0)?;
    let Setter { found: Info { stamp, .. }, notes, .. } = setter;
    // An attempt that was given up may have gone on here, while another began the file again.
    if is_guest && path.look()?.is_none_or(|named| named.stamp.inode != stamp.inode) {
        return Err(Error::Conflict);
    }
    close(file).map(|()| Written { stamp, notes })
}

/// With `sets_time`, the file gets the time of the job's last write to it.
pub fn finish_in_place(file: File, inode: &Inode, changed: Changed, sets_time: bool) -> Result<Written> {
    call(|| file.sync_all())?;
    let through_file = Anchored::of(&file);
    let mut setter = Setter::new(&through_file, Info::of(&file)?, inode);
    // A write may have cleared set-id bits that the job set after its own.
    setter.set_changed(Changed { mode: changed.mode || inode.mode & 0o6000 != 0, ..changed }, 0)?;
    if sets_time || changed.times {
        setter.set_times(changed.times.then_some(inode.atime), inode.mtime)?;
    }
    let written = Written { stamp: Info::of(&file)?.stamp, notes: setter.notes };
    close(file).map(|()| written)
}

/// A network file system may report a failed write only here.
fn close(file: File) -> Result<()> {
    Ok(nix::unistd::close(file).map_err(std::io::Error::from)?)
}
