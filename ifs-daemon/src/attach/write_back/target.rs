//! Write-back's calls on names in the target. All of them block, and none follows a final symbolic link.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use ifs_proto::scratch::Patterns;
use ifs_proto::{Error, InodeId, Name, Nanos, Result, Stamp};
use rustix::fs::OFlags;

use crate::attach::global::{GlobalPath, Info, TEMPORARY_PREFIX, call, is_missing, read_names};

const SECOND: Nanos = 1_000_000_000;

/// `role` keeps a file's new bytes apart from its old ones, which may be waiting in the same directory.
pub fn temporary_name(id: InodeId, role: &str) -> Name {
    format!("{TEMPORARY_PREFIX}{role}-{:x}", { id.0 }).into_bytes().into()
}

/// For a directory that must make way, and that holds files which are not the job's to remove.
pub fn displaced_name(id: InodeId) -> String {
    format!("ifs-displaced-{:x}", { id.0 })
}

/// Whether a file that was given the time `set` may show `found`. Lustre keeps whole seconds.
pub fn is_same_time(found: Nanos, set: Nanos) -> bool {
    [set, set - set.rem_euclid(SECOND)].contains(&found)
}

/// How much what has a name on the target resembles what was saved there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Other,
    /// Any directory, or a file of that size and time. That is enough, since some file systems make inode numbers up.
    Alike,
    /// It has the inode number too.
    Same,
}

/// What the target should have of an inode.
#[derive(Clone, Copy)]
pub struct Expected {
    pub stamp: Option<Stamp>,
    pub is_dir: bool,
    /// A time that may have been set there without its record being kept.
    pub next_mtime: Option<Nanos>,
}

impl Expected {
    pub fn compare(&self, found: Option<&Info>) -> Likeness {
        let Some(&Info { stamp: now, .. }) = found.filter(|found| found.is_dir() == self.is_dir) else {
            return Likeness::Other;
        };
        let has_next_time = self.next_mtime.is_some_and(|next| is_same_time(now.mtime, next));
        let unchanged = |saved: Stamp| now.size == saved.size && (now.mtime == saved.mtime || has_next_time);
        match self.is_dir || self.stamp.is_some_and(unchanged) {
            false => Likeness::Other,
            true if self.stamp.is_some_and(|saved| saved.inode == now.inode) => Likeness::Same,
            true => Likeness::Alike,
        }
    }

    pub fn look(&self, path: &GlobalPath) -> Result<(Likeness, Option<Info>)> {
        let found = path.look_for(|found| self.compare(found) == Likeness::Same)?;
        Ok((self.compare(found.as_ref()), found))
    }
}

/// A file's right to a name on the target.
#[derive(Clone, Copy)]
pub struct Claim {
    /// What the pool itself has put or seen there, and means to replace.
    pub replaces: Option<Expected>,
    /// When the job wrote the file or gave it the name, and the size and time that it has.
    pub made: Nanos,
    pub size: u64,
    pub mtime: Nanos,
    /// Whether the round knows of all the changes that came before, so that what it does not expect is from outside.
    pub knows_all: bool,
}

/// What a claim finds under its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rival {
    None,
    /// Changed from outside before the job's own change, which would have replaced it without ifs too.
    Older,
    Newer,
}

impl Claim {
    pub fn weigh(&self, found: &Info) -> Rival {
        let Stamp { size, mtime, ctime, .. } = found.stamp;
        let is_ours = self.replaces.is_some_and(|ours| ours.compare(Some(found)) > Likeness::Other);
        // A pool that went on after a checkpoint may have saved this very version.
        match is_ours || (size, mtime) == (self.size, self.mtime) {
            true => Rival::None,
            false if ctime > self.made => Rival::Newer,
            false => Rival::Older,
        }
    }

    /// `Conflict` says that something is there that the round cannot judge yet.
    pub fn rival_at(&self, path: &GlobalPath) -> Result<Rival> {
        let is_expected = |found: Option<&Info>| match self.replaces {
            Some(ours) => ours.compare(found) == Likeness::Same,
            None => found.is_none(),
        };
        match path.look_for(is_expected)? {
            None => Ok(Rival::None),
            Some(_) if self.replaces.is_none() && !self.knows_all => Err(Error::Conflict),
            Some(found) if found.is_dir() => Err(Error::Os(libc::EISDIR)),
            Some(found) => Ok(self.weigh(&found)),
        }
    }
}

pub fn rename(from: &GlobalPath, to: &GlobalPath) -> Result<()> {
    let (from, to) = (from.anchor()?, to.anchor()?);
    call(|| fs::rename(&*from, &*to))
}

/// Fails if the name exists. Unlike a look followed by a rename, that is atomic on NFS too.
pub fn link(from: &GlobalPath, to: &GlobalPath) -> Result<()> {
    let (from, to) = (from.anchor()?, to.anchor()?);
    call(|| fs::hard_link(&*from, &*to))
}

/// Gives the inode's file `from` the further name `to`, in place of what is there.
pub fn link_over(id: InodeId, from: &GlobalPath, to: &GlobalPath) -> Result<()> {
    let temporary = to.sibling(&temporary_name(id, "link"));
    remove_file(&temporary)?;
    link(from, &temporary)?;
    let renamed = rename(&temporary, to);
    // Renaming onto another name of the same file does nothing.
    remove_file(&temporary).and(renamed)
}

pub fn remove_file(path: &GlobalPath) -> Result<()> {
    match path.anchor().and_then(|path| call(|| fs::remove_file(&*path))) {
        Err(error) if !is_missing(&error) && error != Error::Os(libc::EISDIR) => Err(error),
        _ => Ok(()),
    }
}

/// For what write-back has made itself: a file, or the copy of a tree.
pub fn remove_copy(path: &GlobalPath) -> Result<()> {
    let anchored = path.anchor()?;
    match call(|| fs::remove_file(&*anchored)) {
        Err(Error::Os(libc::EISDIR)) => call(|| fs::remove_dir_all(&*anchored)),
        Err(error) if is_missing(&error) => Ok(()),
        removed => removed,
    }
}

/// Returns whether it made one. The directory is open to this user until it is given its own mode.
pub fn make_directory(path: &GlobalPath, mode: u32) -> Result<bool> {
    let anchored = path.anchor()?;
    match call(|| DirBuilder::new().mode(mode & 0o1777 | 0o700).create(&*anchored)) {
        Err(Error::Os(libc::EEXIST)) => Ok(false),
        made => made.map(|()| true),
    }
}

/// For a directory that someone has removed from the target while the job was using it.
pub fn make_again(dir: &GlobalPath) -> Result<()> {
    dir.forget_cached_names();
    let dir = dir.anchor()?;
    call(|| fs::create_dir_all(&*dir))
}

/// Adds these of the owner's rights, if the user is the owner. Returns what was there before.
pub fn open_up(path: &GlobalPath, rights: u32) -> Result<Info> {
    let (pinned, info) = path.pin()?;
    if info.mode & rights != rights && info.kind() != libc::S_IFLNK && info.uid == rustix::process::geteuid().as_raw() {
        call(|| fs::set_permissions(&*pinned, Permissions::from_mode(info.mode | rights)))?;
    }
    Ok(info)
}

/// One that holds files that the mount never saw stays, but not under a name that passes for rubbish. Returns whether
/// it is gone.
pub fn remove_directory(id: InodeId, path: &GlobalPath) -> Result<bool> {
    let is_parked =
        path.plain().file_name().is_some_and(|name| name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()));
    match path.anchor().and_then(|path| call(|| fs::remove_dir(&*path))) {
        Err(Error::Os(libc::ENOTEMPTY | libc::EEXIST)) if is_parked => {
            rename(path, &path.sibling(displaced_name(id).as_bytes())).map(|()| false)
        }
        Err(Error::Os(libc::ENOTEMPTY | libc::EEXIST)) => Ok(false),
        Err(error) if !is_missing(&error) => Err(error),
        _ => Ok(true),
    }
}

/// Whether this is a directory that holds scratch, and besides that only directories. `inside` is its path from the
/// folder's top.
pub fn holds_only_scratch(path: &GlobalPath, inside: &Path, patterns: &Patterns) -> Result<bool> {
    let (mut dirs, mut any) = (vec![(path.clone(), inside.to_owned())], false);
    while let Some((path, inside)) = dirs.pop() {
        let (pinned, found) = path.pin()?;
        if patterns.match_name(&inside, found.is_dir()) {
            any = true;
        } else if found.is_dir() {
            let names = read_names(&pinned, usize::MAX)?.unwrap_or_default();
            dirs.extend(names.iter().map(|(name, _)| (path.join(name), inside.join(OsStr::from_bytes(name)))));
        } else {
            return Ok(false);
        }
    }
    Ok(any)
}

pub fn sync_directory(path: &GlobalPath) -> Result<()> {
    match path.open(OFlags::RDONLY | OFlags::DIRECTORY, 0).and_then(|dir| call(|| rustix::fs::fsync(&dir))) {
        Err(Error::Os(libc::EINVAL | libc::EACCES | libc::ENOENT | libc::ENOSYS)) => Ok(()),
        synced => synced,
    }
}

/// Syncs all that this node has written to the file system that holds `file`.
pub fn sync_file_system(file: &GlobalPath) -> Result<()> {
    let opened = file.parent().open(OFlags::RDONLY, 0).or_else(|_| file.open(OFlags::RDONLY, 0))?;
    call(|| rustix::fs::syncfs(&opened))
}
