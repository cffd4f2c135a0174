//! Examining names at a source, and the inodes that stand for what was found.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::limits::MAX_XATTR_BYTES;
use ifs_proto::{
    Attachment, Body, Error, Inode, InodeId, Layout, Name, Origin, Place, Result, SavedState, ScratchCopy, SharedInode,
    acl,
};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, SeekFrom};

use super::{RENAME_SETTLES, Source};
use crate::attach::global::{
    Anchored, Info, Located, TEMPORARY_PREFIX, Xattrs, call, is_missing, read_names, read_xattrs,
};
use crate::runtime::clock::{Instant, sleep};

/// A file is searched for holes if it lacks at least this much of the room that its size would take.
const HOLE_BYTES: u64 = 4096;
/// Past this many stretches of data, the rest of a file counts as data.
const MAX_STRETCHES: usize = 1 << 16;
/// Directories that stay open for a moment, so that a further lookup in one is a single call.
const MAX_PINNED: usize = 128;
const NAMES_PER_CALL: usize = 4;
const CALLS_PER_DIRECTORY: usize = 16;

/// What a source has under one name.
pub struct Found {
    pub info: Info,
    link: Option<Name>,
    xattrs: Xattrs,
    /// The stretches of a file that are not holes.
    data: Vec<Range<u64>>,
}

impl Found {
    /// The last name of `path` is not followed.
    pub fn at(path: &Path, flags: AtFlags) -> Result<Option<Self>> {
        let examine = || {
            let info = Info::at(CWD, path, flags)?;
            let is_link = info.kind() == libc::S_IFLNK;
            let link = is_link.then(|| call(|| std::fs::read_link(path))).transpose()?;
            let mut xattrs = if is_link { Xattrs::new() } else { read_xattrs(path, false) };
            let mut room = MAX_XATTR_BYTES;
            xattrs.retain(|name, value| {
                let left = room
                    .checked_sub(name.len() + value.len())
                    .filter(|_| name.starts_with(b"user.") || acl::is_acl(name));
                left.map(|left| room = left).is_some()
            });
            let is_sparse = info.kind() == libc::S_IFREG && info.stored_bytes + HOLE_BYTES <= info.stamp.size;
            let data = is_sparse.then(|| find_data(path, info.stamp.size)).and_then(Result::ok);
            let data = data.unwrap_or_else(|| vec![0..info.stamp.size; 1]);
            Ok(Self { info, link: link.map(|link| link.as_os_str().as_bytes().into()), xattrs, data })
        };
        match examine() {
            Err(error) if is_missing(&error) => Ok(None),
            found => found.map(Some),
        }
    }
}

fn find_data(path: &Path, size: u64) -> Result<Vec<Range<u64>>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let (file, mut data, mut at) = (call(|| rustix::fs::open(path, flags, Mode::empty()))?, Vec::new(), 0);
    while at < size {
        let start = match call(|| rustix::fs::seek(&file, SeekFrom::Data(at))) {
            Err(Error::Os(libc::ENXIO)) => break,
            start => start?,
        };
        at = if data.len() < MAX_STRETCHES { call(|| rustix::fs::seek(&file, SeekFrom::Hole(start)))? } else { size };
        if at <= start {
            return Err(Error::Invalid);
        }
        data.push(start..at);
    }
    Ok(data)
}

/// For an inode that has just been found under one name. The mount may have that as scratch, and so may the folder.
fn set_scratch(inode: &mut Inode, in_mount: bool, copy: Option<ScratchCopy>) {
    let is_dir = inode.is_dir();
    let Some(origin) = inode.origin_mut() else { return };
    origin.unadopted = is_dir && in_mount != copy.is_some();
    if in_mount {
        origin.scratch_names = std::mem::take(&mut origin.names);
    }
    if let Some(copy) = copy {
        (origin.saved.names, origin.scratch_copy) = (Vec::new(), Some(Box::new(copy)));
    }
}

/// An attached directory, held by a descriptor so that write-back cannot rename it away from under a lookup.
pub struct OpenDirectory {
    pub id: InodeId,
    pub inode: SharedInode,
    pub attachment: Attachment,
    /// `None` if the source has never had it.
    pub located: Option<Located>,
    /// `None` if the source no longer has it.
    pinned: Option<Pinned>,
}

pub type Pinned = Arc<(Anchored, Info)>;

impl Source {
    /// With `afresh`, this node's cached names for the path are not trusted.
    pub async fn open_directory(&self, id: InodeId, afresh: bool) -> Result<OpenDirectory> {
        let begun = Instant::now();
        loop {
            let inode = self.namespace.inode(id).await?;
            let origin = inode.origin().ok_or(Error::Stale)?;
            let (attachment, number) = (origin.attachment, origin.saved.stamp.map(|stamp| stamp.inode));
            let before = match self.global.locate(&inode).await {
                Err(Error::SourceChanged) => {
                    return Ok(OpenDirectory { id, inode, attachment, located: None, pinned: None });
                }
                located => located?,
            };
            let kept = self.pinned.lock().get(&id).cloned();
            if let Some(pinned) = kept.filter(|pinned| !afresh && Some(pinned.1.stamp.inode) == number) {
                return Ok(OpenDirectory { id, inode, attachment, located: Some(before), pinned: Some(pinned) });
            }
            let path = before.path.clone();
            let pin = move || {
                let is_it = |pinned: &(Anchored, Info)| Some(pinned.1.stamp.inode) == number;
                match path.pin() {
                    Ok(pinned) if is_it(&pinned) && !afresh => Ok((Some(pinned), true)),
                    _ => {
                        path.forget_cached_names();
                        match path.pin() {
                            Err(error) if is_missing(&error) => Ok((None, false)),
                            pinned => pinned
                                .map(|pinned| (is_it(&pinned), Some(pinned)))
                                .map(|(is_it, pinned)| (pinned, is_it)),
                        }
                    }
                }
            };
            let (pinned, is_it) = self.global.run(attachment, pin).await?;
            let is_at_rest = async || Ok::<_, Error>(!before.is_moving && self.global.locate_id(id).await? == before);
            if is_it || begun.elapsed() > RENAME_SETTLES || is_at_rest().await? {
                let pinned = pinned.filter(|pinned| pinned.1.is_dir()).map(Arc::new);
                let mut kept = self.pinned.lock();
                if is_it && kept.len() < MAX_PINNED {
                    kept.extend(pinned.clone().map(|pinned| (id, pinned)));
                }
                return Ok(OpenDirectory { id, inode, attachment, located: Some(before), pinned });
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// `None` if the directory has more than `most` names.
    pub async fn read_names(&self, dir: &OpenDirectory, most: usize) -> Result<Option<Vec<(Name, u32)>>> {
        let Some(pinned) = dir.pinned.clone() else { return Ok(Some(Vec::new())) };
        match self.global.run(dir.attachment, move || read_names(&pinned.0, most)).await {
            Err(error) if is_missing(&error) => Ok(Some(Vec::new())),
            names => names,
        }
    }

    /// The inodes for these names of the directory, in order. With `afresh`, the server is asked about each.
    pub async fn examine(&self, dir: &OpenDirectory, names: &[Name], afresh: bool) -> Result<Vec<Option<Inode>>> {
        let (Some(pinned), Some(located)) = (&dir.pinned, &dir.located) else { return Ok(vec![None; names.len()]) };
        let mounts = Arc::new(self.global.mounts_in(located.path.plain()));
        let examine = |names: &[Name]| {
            let (names, pinned, mounts, path) = (names.to_vec(), pinned.clone(), mounts.clone(), located.path.clone());
            let one = move |name: &Name| match () {
                () if name.starts_with(TEMPORARY_PREFIX.as_bytes()) => Ok(None),
                () if mounts.contains(name) => Ok(Some(None)),
                () => {
                    afresh.then(|| path.join(name).forget_cached_name());
                    Ok(Found::at(&pinned.0.join(OsStr::from_bytes(name)), AtFlags::empty())?.map(Some))
                }
            };
            self.global.run(dir.attachment, move || names.iter().map(one).collect::<Result<Vec<_>>>())
        };
        let batches: Vec<_> = names.chunks(NAMES_PER_CALL).map(examine).collect();
        let found = stream::iter(batches).buffered(CALLS_PER_DIRECTORY).try_concat().await?;
        let (rule, patterns) =
            (self.namespace.scratch_rule(&dir.inode).await?, self.namespace.patterns(dir.attachment).await?);
        let mirror = |(name, found): (&Name, Option<Option<Found>>)| {
            let place = Place { dir: dir.id, name: name.clone() };
            let mut inode = match found? {
                Some(found) => {
                    let is_mount_point = found.info.is_dir() && found.info.device != pinned.1.device;
                    let device = if is_mount_point { found.info.device } else { dir.attachment.device };
                    let (is_dir, is_scratch) = (found.info.is_dir(), rule.covers(name, found.info.is_dir()));
                    let is_kept = located.holds_as_scratch(patterns.as_deref(), name, is_dir, is_scratch);
                    let copy = is_kept.then(|| located.copy_of(&place));
                    let mut inode = self.mirror(Attachment { device, ..dir.attachment }, Some(place), found);
                    set_scratch(&mut inode, is_scratch, copy);
                    inode
                }
                None => self.stand_in_for_own_mount(dir.attachment, Some(place), pinned.1),
            };
            inode.extra_mut().hints = dir.inode.hints().clone();
            Some(inode)
        };
        Ok(names.iter().zip(found).map(mirror).collect())
    }

    /// The inode for the directory itself, as the source has it now.
    pub async fn examine_directory(&self, dir: &OpenDirectory) -> Result<Option<Inode>> {
        let Some(pinned) = dir.pinned.clone() else { return Ok(None) };
        let found =
            self.global.run(dir.attachment, move || Found::at(&pinned.0.join("."), AtFlags::STATX_FORCE_SYNC)).await;
        Ok(found?.map(|found| self.mirror(dir.attachment, None, found)))
    }

    /// The pool's own mount point shows as an empty, read-only directory, or the tree would have no bottom.
    fn stand_in_for_own_mount(&self, attachment: Attachment, place: Option<Place>, parent: Info) -> Inode {
        let found = Found { info: parent, link: None, xattrs: Xattrs::new(), data: Vec::new() };
        let mut inode = self.mirror(Attachment { writable: false, ..attachment }, place, found);
        inode.origin_mut().into_iter().for_each(|origin| (origin.unlisted, origin.saved.stamp) = (false, None));
        inode
    }

    /// The inode that stands for what was found at `place`; without one, at an attachment's root.
    pub fn mirror(&self, attachment: Attachment, place: Option<Place>, found: Found) -> Inode {
        let Found { info, link, xattrs, data } = found;
        let (stamp, is_file) = (info.stamp, info.kind() == libc::S_IFREG);
        let body = match link {
            Some(text) => Body::Symlink(text),
            None if info.is_dir() => {
                Body::Directory { parent: place.as_ref().map_or(attachment.root, |place| place.dir), home: None }
            }
            None if is_file => Body::File(Layout::at_source(self.transfer.new_segment(), stamp.size, data)),
            None => Body::Special { device: info.special },
        };
        let mut inode = Inode::new(info.mode, info.uid, info.gid, body, stamp.ctime.min(self.cluster.net.clock.now()));
        (inode.atime, inode.mtime, inode.size) =
            (info.atime, stamp.mtime, if is_file { stamp.size } else { inode.size });
        let (names, other_links) =
            (Vec::from_iter(place), if info.is_dir() { 0 } else { info.links.saturating_sub(1) });
        let Inode { version, size, ctime, .. } = inode;
        let saved = SavedState { names: names.clone(), stamp: Some(stamp), version, size, ctime, other_links };
        let extra = inode.extra_mut();
        extra.origin =
            Some(Origin { attachment, names, saved, imported: true, unlisted: info.is_dir(), ..Origin::default() });
        extra.xattrs = xattrs;
        inode
    }
}
