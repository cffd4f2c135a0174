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
    format!("{TEMPORARY_PREFIX}{role}-{:x}", id.0).into_bytes().into()
}

/// What is there, if anything, and whether it is a directory.
pub fn look(path: &Path) -> Result<Option<(Stamp, bool)>> {
    match fs::symlink_metadata(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        info => Ok(Some(info.map(|info| (stamp(&info), info.is_dir()))?)),
    }
}

/// Whether the path still leads to the file that was saved there.
pub fn is_ours(path: &Path, saved: Option<Stamp>) -> Result<bool> {
    // Inode numbers are reused, and some file systems make them up anew, so the size and time decide for a file.
    let same =
        |((now, is_dir), saved): ((Stamp, bool), Stamp)| is_dir || (now.size, now.mtime) == (saved.size, saved.mtime);
    Ok(look(path)?.zip(saved).is_some_and(same))
}

/// Leaves the directory open to this user, until its own mode is set.
pub fn make_directory(path: &Path) -> Result<Stamp> {
    if look(path)?.is_some_and(|(_, is_dir)| !is_dir) {
        fs::remove_file(path)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let info = fs::symlink_metadata(path)?;
    if info.mode() & 0o700 != 0o700 && info.uid() == rustix::process::geteuid().as_raw() {
        fs::set_permissions(Anchored::exactly(path)?, Permissions::from_mode(info.mode() | 0o700))?;
    }
    Ok(stamp(&info))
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
