//! Reading from the global file system: attached folders' listings and files, and checkpoints' packs.
//!
//! One node reads each piece for the whole pool. All calls run on blocking threads, a bounded number at a time, so a
//! file system that hangs holds up only those who need it.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ifs_proto::limits::{CHUNK_BYTES, MAX_DEPTH};
use ifs_proto::{
    Attachment, Backing, Body, ChunkId, Entry, Error, Home, Inode, InodeId, Layout, Name, Nanos, Origin, OriginUpdate,
    Packed, Part, PartId, Place, Result, SavedState, Segment, SharedInode, Stamp, Step, Update,
};

use super::{Anchored, Transfer};
use crate::lane::Lane;
use crate::store::Chunk;

/// Write-back's own files in a target, which the mount never shows.
pub const TEMPORARY_PREFIX: &str = ".ifs-tmp-";
/// Parallel file systems want large reads.
const BLOCK_CHUNKS: u32 = 8;
const SUM_BYTES: usize = 32;
const IMPORT_BATCH: usize = 1024;
/// How long write-back may take to record that it has renamed something in the target.
pub(super) const RENAME_SETTLES: Duration = Duration::from_secs(3);

fn nanos(seconds: i64, nanos: i64) -> Nanos {
    seconds.saturating_mul(1_000_000_000).saturating_add(nanos)
}

pub fn stamp(info: &Metadata) -> Stamp {
    Stamp {
        inode: info.ino(),
        size: info.size(),
        mtime: nanos(info.mtime(), info.mtime_nsec()),
        ctime: nanos(info.ctime(), info.ctime_nsec()),
    }
}

/// Write-back's own renames and links move a file's ctime, so in a writable folder that is not compared.
pub fn is_unchanged(origin: &Origin, now: Stamp) -> bool {
    origin
        .saved
        .stamp
        .is_some_and(|then| then == if origin.attachment.writable { Stamp { ctime: then.ctime, ..now } } else { now })
}

/// One entry of a folder on the global file system.
pub struct Listed {
    pub name: Name,
    pub info: Metadata,
    target: Option<PathBuf>,
    xattrs: Vec<(Name, Box<[u8]>)>,
}

impl Transfer {
    /// For calls on the folder that is attached at `root`.
    pub fn lane(&self, root: InodeId) -> Lane {
        self.lanes.lock().entry(root).or_default().clone()
    }

    /// Where the global file system has the inode now.
    pub async fn source_path(&self, inode: &SharedInode) -> Result<PathBuf> {
        let (mut inode, mut names) = (inode.clone(), Vec::new());
        while names.len() <= MAX_DEPTH {
            let origin = inode.origin().ok_or(Error::SourceChanged)?;
            if let Some(root) = &origin.root_path {
                return Ok(names
                    .iter()
                    .rev()
                    .fold(PathBuf::from(root), |path, name: &Name| path.join(OsStr::from_bytes(name))));
            }
            let place = origin.saved.names.first().ok_or(Error::SourceChanged)?.clone();
            names.push(place.name);
            inode = self.namespace.inode(place.dir).await?;
        }
        Err(Error::NameTooLong)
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
                let chunks = transfer.read_block(&inode, segment, first.index..first.index + ids.len() as u32).await?;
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
        inode: &SharedInode,
        segment: Segment,
        indexes: std::ops::Range<u32>,
    ) -> Result<Vec<Chunk>> {
        let lens: Vec<_> = indexes.clone().map(|index| segment.chunk_len(index)).collect();
        match segment.backing.map(|backing| *backing) {
            Some(Backing::Source) => {
                let origin = inode.origin().cloned().ok_or(Error::SourceChanged)?;
                let (root, offset) = (origin.attachment.root, u64::from(indexes.start) * CHUNK_BYTES);
                let path = self.anchor(root, self.source_path(inode).await?).await?;
                self.lane(root).run(move || read_source(&path, &origin, offset, &lens)).await
            }
            Some(Backing::Pack(packed)) => {
                self.pack_lane.clone().run(move || read_pack(&packed, indexes.start, &lens)).await
            }
            _ => Err(Error::Lost),
        }
    }

    /// What the global file system has in an attached directory. Write-back may be renaming it, or one above it.
    pub async fn list_source(&self, id: InodeId, attachment: Attachment) -> Result<Vec<Listed>> {
        let (mut path, begun) = (self.source_path(&self.namespace.inode(id).await?).await?, Instant::now());
        loop {
            let dir = self.anchor_dir(attachment.root, path.clone()).await?;
            let listing = self.lane(attachment.root).run(move || list(&dir, attachment.writable)).await;
            let now = self.source_path(&self.namespace.inode(id).await?).await?;
            let may_have_moved = attachment.writable && listing.is_err() && begun.elapsed() < RENAME_SETTLES;
            if now == path && !may_have_moved {
                return listing;
            }
            path = now;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// The inode that stands for an entry of the attached directory `dir`.
    pub fn mirror(&self, dir: InodeId, parent: &Inode, listed: &Listed) -> Inode {
        let (info, stamp) = (&listed.info, stamp(&listed.info));
        let body = match &listed.target {
            Some(target) => Body::Symlink(target.as_os_str().as_bytes().into()),
            None if info.is_dir() => Body::Directory { parent: dir, home: None },
            None if info.is_file() => Body::File(Layout::backed(self.new_segment(), info.size(), Backing::Source)),
            None => Body::Special { device: info.rdev() as u32 },
        };
        let mut inode =
            Inode::new(info.mode(), info.uid(), info.gid(), body, stamp.ctime.min(self.cluster.net.clock.now()));
        (inode.atime, inode.mtime) = (nanos(info.atime(), info.atime_nsec()), stamp.mtime);
        inode.size = if info.is_file() { info.size() } else { inode.size };
        let names = vec![Place { dir, name: listed.name.clone() }];
        let saved = SavedState { names: names.clone(), stamp: Some(stamp), version: inode.version, ctime: inode.ctime };
        let attachment = parent.attachment().unwrap_or_default();
        let extra = inode.extra_mut();
        extra.origin = Some(Origin { attachment, names, saved, unlisted: info.is_dir(), ..Origin::default() });
        (extra.hints, extra.xattrs) = (parent.hints().clone(), listed.xattrs.iter().cloned().collect());
        inode
    }

    /// Fills a part that nothing leads to yet, then makes it the directory's home.
    pub(super) async fn import(&self, id: InodeId) -> Result<()> {
        let dir = self.namespace.inode(id).await?;
        let Some(origin) = dir.origin().filter(|origin| origin.unlisted) else { return Ok(()) };
        let listing = self.list_source(id, origin.attachment).await?;
        let slots = &self.namespace.slots;
        let part = PartId { number: slots.new_number(self.namespace.slots.any_slot()), dir: id };
        let record = Part { mtime: dir.mtime, ctime: dir.ctime, ..Part::default() };
        for batch in listing.chunks(IMPORT_BATCH) {
            let (mut steps, mut entries) = (Vec::new(), Vec::new());
            for listed in batch {
                let (child, inode) = (slots.new_number(part.slot()), self.mirror(id, &dir, listed));
                entries.push((listed.name.clone(), Entry { inode: child, kind: inode.mode & libc::S_IFMT }));
                steps.push(Step::NewInode(child, Box::new(inode)));
            }
            steps.push(Step::NewPart { part, record, entries });
            self.namespace.transact(steps).await?;
        }
        let to = (!listing.is_empty()).then(|| Box::new(Home { head: part, shards: Vec::new() }));
        let updates = [Update::SetHome { from: None, to }, Update::Origin(OriginUpdate::Listed)];
        self.namespace.transact_aside(updates.map(|update| Step::Update(id, update)).into()).await.map(drop)
    }
}

/// `with_xattrs` costs a further call per entry.
fn list(path: &Path, with_xattrs: bool) -> Result<Vec<Listed>> {
    // Through a descriptor, or the entries would seem to vanish if the directory were renamed meanwhile.
    let (dir, mut listing) = (Anchored::exactly(&path.join("."))?, Vec::new());
    for entry in fs::read_dir(&dir)? {
        let (entry, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let info = match fs::symlink_metadata(&entry) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            info => info?,
        };
        let target = info.is_symlink().then(|| fs::read_link(&entry)).transpose()?;
        let xattrs = if with_xattrs && target.is_none() { user_xattrs(&entry) } else { Vec::new() };
        if !name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()) {
            listing.push(Listed { name: name.as_bytes().into(), info, target, xattrs });
        }
    }
    Ok(listing)
}

pub fn user_xattrs(path: &Path) -> Vec<(Name, Box<[u8]>)> {
    let mut names = Vec::with_capacity(1 << 16);
    let _ = rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut names));
    let value_of = |name: &[u8]| {
        let mut value = Vec::with_capacity(1 << 16);
        rustix::fs::lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value)).ok()?;
        Some((name.into(), value.into()))
    };
    let own = |name: &&[u8]| name.starts_with(b"user.") && !name.starts_with(ifs_proto::XATTR_PREFIX.as_bytes());
    names.split(|&byte| byte == 0).filter(own).filter_map(value_of).collect()
}

fn read_source(path: &Path, origin: &Origin, offset: u64, lens: &[usize]) -> Result<Vec<Chunk>> {
    let file = match File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) => {
            return Err(Error::SourceChanged);
        }
        opened => opened?,
    };
    let mut bytes = vec![0; lens.iter().sum()];
    let read = file.read_exact_at(&mut bytes, offset);
    // Checked after the read, so that a change during it shows too.
    if !is_unchanged(origin, stamp(&file.metadata()?)) {
        return Err(Error::SourceChanged);
    }
    read?;
    let mut bytes = Bytes::from(bytes);
    Ok(lens.iter().map(|&len| Chunk::new(bytes.split_to(len))).collect())
}

/// Reads and checks consecutive chunks of a packed segment, from `first` on.
pub fn read_pack(packed: &Packed, first: u32, lens: &[usize]) -> Result<Vec<Chunk>> {
    let read = || -> Result<_> {
        let mut bytes = vec![0; lens.iter().map(|len| SUM_BYTES + len).sum()];
        let offset =
            packed.offset.checked_add(u64::from(first) * (SUM_BYTES as u64 + CHUNK_BYTES)).ok_or(Error::Invalid)?;
        File::open(&*packed.file)?.read_exact_at(&mut bytes, offset)?;
        let mut bytes = Bytes::from(bytes);
        let mut next = |&len| {
            let sum = bytes.split_to(SUM_BYTES)[..].try_into().map_err(Error::failed)?;
            Chunk::checked(bytes.split_to(len), sum)
        };
        lens.iter().map(&mut next).collect()
    };
    read().map_err(|error| Error::Failed(format!("{:?}: {error}", packed.file)))
}
