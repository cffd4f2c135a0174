//! The calls that write-back makes on the global file system. All of them block, and none follows a final symlink.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use ifs_proto::{Body, Error, Inode, InodeId, Name, Nanos, Result, Stamp};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use crate::transfer::Anchored;
use crate::transfer::global::{TEMPORARY_PREFIX, stamp, user_xattrs};

/// `role` keeps a file's new bytes apart from its old ones, which may be waiting in the same directory.
pub fn temporary_name(id: InodeId, role: &str) -> Name {
    format!("{TEMPORARY_PREFIX}{role}-{:x}", { id.0 }).into_bytes().into()
}

/// What is there, if anything, and whether it is a directory.
pub fn look(path: &Path) -> Result<Option<(Stamp, bool)>> {
    match fs::symlink_metadata(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        info => Ok(Some(info.map(|info| (stamp(&info), info.is_dir()))?)),
    }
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
    pub fn likeness(&self, path: &Path) -> Result<Likeness> {
        let Some((now, is_dir)) = look(path)? else { return Ok(Likeness::Other) };
        // Lustre keeps whole seconds.
        let is_next = |next: Nanos| [next, next - next.rem_euclid(1_000_000_000)].contains(&now.mtime);
        let unchanged =
            |saved: Stamp| now.size == saved.size && (now.mtime == saved.mtime || self.next_mtime.is_some_and(is_next));
        Ok(match is_dir == self.is_dir && (is_dir || self.stamp.is_some_and(unchanged)) {
            false => Likeness::Other,
            true if self.stamp.is_some_and(|saved| saved.inode == now.inode) => Likeness::Same,
            true => Likeness::Alike,
        })
    }

    pub fn is_at(&self, path: &Path) -> Result<bool> {
        Ok(self.likeness(path)? > Likeness::Other)
    }
}

/// Leaves the directory open to this user, until its own mode is set.
pub fn make_directory(path: &Path) -> Result<Stamp> {
    if look(path)?.is_some_and(|(_, is_dir)| !is_dir) {
        return Err(Error::failed("a file that was put there from outside is in the way"));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    open_up(path)
}

pub fn open_up(dir: &Path) -> Result<Stamp> {
    let info = fs::symlink_metadata(dir)?;
    if info.is_dir() && info.mode() & 0o700 != 0o700 && info.uid() == rustix::process::geteuid().as_raw() {
        fs::set_permissions(Anchored::exactly(dir)?, Permissions::from_mode(info.mode() | 0o700))?;
    }
    Ok(stamp(&info))
}

/// One that holds files that the mount never saw stays, but not under a name that passes for rubbish.
pub fn remove_directory(id: InodeId, path: &Path) -> Result<()> {
    let is_parked = path.file_name().is_some_and(|name| name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()));
    match fs::remove_dir(path).map_err(Error::from) {
        Err(Error::Os(libc::ENOTEMPTY | libc::EEXIST)) if is_parked => {
            Ok(fs::rename(path, path.with_file_name(format!("ifs-displaced-{:x}", { id.0 })))?)
        }
        Err(Error::Os(libc::ENOTEMPTY | libc::EEXIST | libc::ENOENT | libc::ENOTDIR)) => Ok(()),
        outcome => outcome,
    }
}

pub fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Makes a temporary of the inode's type. Returns the file if it is a regular one.
pub fn create(path: &Path, inode: &Inode) -> Result<Option<File>> {
    remove_file(path)?;
    // The directory is missing only if someone has removed it from the target.
    path.parent().filter(|parent| !parent.exists()).map(fs::create_dir_all).transpose()?;
    match &inode.body {
        Body::File(_) => return Ok(Some(File::options().write(true).create_new(true).mode(0o600).open(path)?)),
        Body::Symlink(target) => std::os::unix::fs::symlink(OsStr::from_bytes(target), path)?,
        Body::Special { device } => {
            let made =
                rustix::fs::mknodat(CWD, path, FileType::from_raw_mode(inode.mode), Mode::RUSR, (*device).into());
            made.map_err(std::io::Error::from)?;
        }
        Body::Directory { .. } => return Err(Error::IsDirectory),
    }
    Ok(None)
}

/// Gives the path the inode's owner, xattrs, mode and times, as far as this user and the file system allow.
pub fn set_attributes(path: &Path, inode: &Inode, mtime: Nanos) -> Result<Stamp> {
    let mut info = fs::symlink_metadata(path)?;
    if info.mode() & libc::S_IFMT != inode.mode & libc::S_IFMT {
        return Err(Error::SourceChanged);
    }
    let me = rustix::process::geteuid().as_raw();
    // New files keep the group that the target gives them, as sites set it for quotas.
    let group = (inode.gid != rustix::process::getegid().as_raw() && inode.gid != info.gid()).then_some(inode.gid);
    if (inode.uid != info.uid() || group.is_some())
        && std::os::unix::fs::lchown(path, (me == 0).then_some(inode.uid), group).is_ok()
    {
        info = fs::symlink_metadata(path)?;
    }
    if me != 0 && info.uid() != me {
        return Ok(stamp(&info));
    }
    if !info.is_symlink() {
        let wanted = inode.extra.as_ref().map(|extra| extra.xattrs.clone()).unwrap_or_default();
        for (name, _) in user_xattrs(path).into_iter().filter(|present| !wanted.contains_key(&present.0)) {
            let _ = rustix::fs::lremovexattr(path, &*name);
        }
        wanted.iter().for_each(|(name, value)| _ = rustix::fs::lsetxattr(path, &**name, value, XattrFlags::empty()));
        // A program that another user made must not run with this user's rights.
        let foreign = inode.uid != info.uid() || inode.uid != me && inode.gid != info.gid();
        let mode = inode.mode & if foreign && !info.is_dir() { 0o1777 } else { 0o7777 };
        fs::set_permissions(Anchored::exactly(path)?, Permissions::from_mode(mode))?;
    }
    let time =
        |nanos: Nanos| Timespec { tv_sec: nanos.div_euclid(1_000_000_000), tv_nsec: nanos.rem_euclid(1_000_000_000) };
    let times = Timestamps { last_access: time(inode.atime), last_modification: time(mtime) };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).map_err(std::io::Error::from)?;
    Ok(stamp(&fs::symlink_metadata(path)?))
}

/// Gives the inode's file `from` the further name `to`, in place of what is there.
pub fn link(id: InodeId, from: &Path, to: &Path) -> Result<()> {
    let temporary = to.with_file_name(OsStr::from_bytes(&temporary_name(id, "link")));
    remove_file(&temporary)?;
    fs::hard_link(from, &temporary)?;
    let renamed = fs::rename(&temporary, to);
    // Renaming onto another name of the same file does nothing.
    remove_file(&temporary)?;
    Ok(renamed?)
}

pub fn sync_directory(path: &Path) -> Result<()> {
    match File::options()
        .read(true)
        .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
        .open(path)
        .and_then(|dir| dir.sync_all())
    {
        Err(error)
            if !matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EACCES | libc::ENOENT | libc::ENOSYS)) =>
        {
            Err(error.into())
        }
        _ => Ok(()),
    }
}
