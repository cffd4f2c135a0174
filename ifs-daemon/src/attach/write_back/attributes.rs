//! Giving a file on the target its owner, access control lists, xattrs, mode and times. Every call here blocks.
//!
//! What the user or the file system does not allow is no failure, but a line for the user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::LazyLock;

use ifs_proto::{Changed, Error, Inode, Nanos, Result, acl};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, XattrFlags};
use rustix::process::{getegid, geteuid};

use crate::attach::global::{Info, Xattrs, call, read_xattrs};

/// The only call that tells a process its umask also changes it, for all its threads.
static UMASK: LazyLock<Option<u32>> = LazyLock::new(|| {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    u32::from_str_radix(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8).ok()
});

/// Sets the attributes of one file.
pub struct Setter<'a> {
    /// Leads to the file through a descriptor.
    pub path: &'a Path,
    pub found: Info,
    pub inode: &'a Inode,
    /// What could not be kept, and why.
    pub notes: Vec<String>,
}

impl<'a> Setter<'a> {
    pub fn new(path: &'a Path, found: Info, inode: &'a Inode) -> Self {
        Self { path, found, inode, notes: Vec::new() }
    }

    /// For a file that has just been made with the inode's permissions and `extra_rights`. Where the directory hands
    /// down nothing that the pool knows of, what the target has chosen by rules of its own stays, unless it was `changed`.
    pub fn set_on_new(&mut self, changed: Changed, inherits: bool, extra_rights: u32) -> Result<()> {
        let (inode, is_mine) =
            (self.inode, (self.inode.uid, self.inode.gid) == (geteuid().as_raw(), getegid().as_raw()));
        let asked = inode.mode & 0o777 | extra_rights;
        let is_plain = UMASK.is_none_or(|umask| self.found.mode & 0o777 == asked & !umask);
        if changed.owner || inherits || !is_mine {
            self.set_owner()?;
        }
        let handed_down =
            [acl::ACCESS, acl::DEFAULT].into_iter().take(if inherits { 1 + usize::from(inode.is_dir()) } else { 0 });
        self.set_xattrs(&handed_down.map(|name| (name.into(), Box::default())).collect())?;
        if changed.mode || inherits || is_plain || inode.xattr(acl::ACCESS).is_some() {
            self.set_mode(if inode.is_dir() { extra_rights } else { 0 })?;
        }
        Ok(())
    }

    /// Sets all that was `changed` but the times, and leaves the owner `extra_rights`.
    pub fn set_changed(&mut self, changed: Changed, extra_rights: u32) -> Result<()> {
        if changed.owner {
            self.set_owner()?;
        }
        if changed.xattrs && self.found.kind() != libc::S_IFLNK {
            let mut present = read_xattrs(self.path, true);
            present.retain(|name, _| name.starts_with(b"user.") || acl::is_acl(name));
            self.set_xattrs(&present)?;
        }
        if changed.mode || changed.owner || changed.xattrs { self.set_mode(extra_rights) } else { Ok(()) }
    }

    /// Returns whether it was done.
    fn attempt(&mut self, what: &str, outcome: Result<()>) -> Result<bool> {
        match outcome {
            Err(
                error @ Error::Os(
                    libc::EPERM
                    | libc::EACCES
                    | libc::EOPNOTSUPP
                    | libc::ENOSYS
                    | libc::EINVAL
                    | libc::E2BIG
                    | libc::ERANGE,
                ),
            ) => {
                self.notes.push(format!("its {what} could not be set: {error}"));
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn set_owner(&mut self) -> Result<()> {
        let user = Some(self.inode.uid).filter(|&uid| uid != self.found.uid && geteuid().is_root());
        let group = Some(self.inode.gid).filter(|&gid| gid != self.found.gid);
        if user.or(group).is_some()
            && self.attempt("owner or group", call(|| std::os::unix::fs::chown(self.path, user, group)))?
        {
            (self.found.uid, self.found.gid) = (user.unwrap_or(self.found.uid), group.unwrap_or(self.found.gid));
            // A change of owner may have cleared the set-id bits.
            self.found.mode &= if self.found.is_dir() { !0 } else { !0o6000 };
        }
        Ok(())
    }

    fn set_xattrs(&mut self, present: &Xattrs) -> Result<()> {
        if self.found.kind() == libc::S_IFLNK {
            return Ok(());
        }
        let (inode, path) = (self.inode, self.path);
        let unwanted = present.keys().filter(|name| inode.xattr(name).is_none()).map(|name| (name, None));
        let wanted = inode.xattrs().filter(|(name, value)| present.get(*name) != Some(value));
        let mut changes: Vec<_> = unwanted.chain(wanted.map(|(name, value)| (name, Some(value)))).collect();
        // The user's own attributes need the right to write, which a list may take away.
        changes.sort_by_key(|change| !change.0.starts_with(b"user."));
        if changes.first().is_some_and(|change| change.0.starts_with(b"user.")) && self.found.mode & 0o200 == 0 {
            self.chmod(self.found.mode | 0o200)?;
        }
        for (name, value) in changes {
            let outcome = match value {
                Some(value) => call(|| rustix::fs::setxattr(path, &**name, value, XattrFlags::empty())),
                None => match call(|| rustix::fs::removexattr(path, &**name)) {
                    Err(Error::Os(libc::ENODATA | libc::EOPNOTSUPP)) => Ok(()),
                    removed => removed,
                },
            };
            let what = if acl::is_acl(name) {
                "access control list".into()
            } else {
                format!("attribute {}", name.escape_ascii())
            };
            if self.attempt(&what, outcome)? && **name == *acl::ACCESS && value.is_some() {
                self.found.mode = self.found.mode & !0o777 | inode.mode & 0o777;
            }
        }
        Ok(())
    }

    pub fn set_mode(&mut self, extra_rights: u32) -> Result<()> {
        let (inode, found, me) = (self.inode, self.found, geteuid().as_raw());
        // A program that another user made must not run with this user's rights.
        let is_foreign = inode.uid != found.uid || inode.uid != me && inode.gid != found.gid;
        let mode = inode.mode & if is_foreign && !found.is_dir() { 0o1777 } else { 0o7777 } | extra_rights;
        let may = me == 0 || found.uid == me;
        if may && found.kind() != libc::S_IFLNK && found.mode & 0o7777 != mode { self.chmod(mode) } else { Ok(()) }
    }

    fn chmod(&mut self, mode: u32) -> Result<()> {
        if self.attempt("mode", call(|| fs::set_permissions(self.path, Permissions::from_mode(mode & 0o7777))))? {
            self.found.mode = self.found.kind() | mode & 0o7777;
        }
        Ok(())
    }

    /// Of another user's file, the times can only be set to the present, as they are by the job itself.
    pub fn set_times(&mut self, atime: Option<Nanos>, mtime: Nanos) -> Result<()> {
        if geteuid().is_root() || self.found.uid == geteuid().as_raw() {
            return self.attempt("times", set_times(self.path, atime, mtime)).map(drop);
        }
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        if atime.is_some() {
            self.attempt("times", call(|| rustix::fs::utimensat(CWD, self.path, &times, AtFlags::empty())))?;
        }
        Ok(())
    }
}

pub fn set_times(path: &Path, atime: Option<Nanos>, mtime: Nanos) -> Result<()> {
    let time =
        |nanos: Nanos| Timespec { tv_sec: nanos.div_euclid(1_000_000_000), tv_nsec: nanos.rem_euclid(1_000_000_000) };
    let last_access = atime.map_or(Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, time);
    call(|| {
        rustix::fs::utimensat(CWD, path, &Timestamps { last_access, last_modification: time(mtime) }, AtFlags::empty())
    })
}
