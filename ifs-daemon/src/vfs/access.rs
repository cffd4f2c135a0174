//! Permission checks for a mount that only its owner can reach.
//!
//! With `--allow-other` the kernel checks, at the cost of asking for a directory's attributes again after each change
//! in it. Without, every caller is the daemon's own user, and checking here saves those requests.

use ifs_proto::{Attributes, Error, Inode, Result, acl};
use rustix::process;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const SEARCH: u32 = 1;

pub struct Access {
    pub kernel_checks: bool,
    pub uid: u32,
    groups: Vec<u32>,
}

impl Access {
    pub fn new(kernel_checks: bool) -> Self {
        let groups = process::getgroups().unwrap_or_default().into_iter().chain([process::getegid()]);
        Self { kernel_checks, uid: process::geteuid().as_raw(), groups: groups.map(|group| group.as_raw()).collect() }
    }

    pub fn is_enforced(&self) -> bool {
        !self.kernel_checks && self.uid != 0
    }

    pub fn allows(&self, inode: &Inode, wanted: u32) -> bool {
        let executable = wanted & SEARCH == 0 || inode.is_dir() || inode.mode & 0o111 != 0;
        executable && (!self.is_enforced() || acl::allows(inode, self.uid, &self.groups, wanted))
    }

    pub fn is_member(&self, group: u32) -> bool {
        self.groups.contains(&group)
    }

    /// Checks what only the owner may do. `touch` says that the times are only being set to the present.
    pub fn check_change(&self, inode: &Inode, set: &mut Attributes, touch: bool) -> Result<()> {
        if !self.is_enforced() {
            return Ok(());
        }
        let (owns, times) = (inode.uid == self.uid, set.atime.or(set.mtime).is_some());
        let needs_ownership = set.mode.or(set.uid).or(set.gid).is_some() || times && !touch;
        let gives_away = set.uid.is_some_and(|uid| uid != inode.uid)
            || set.gid.is_some_and(|gid| gid != inode.gid && !self.groups.contains(&gid));
        if needs_ownership && !owns || gives_away {
            return Err(Error::NotPermitted);
        }
        if !self.groups.contains(&set.gid.unwrap_or(inode.gid)) {
            set.mode = set.mode.map(|mode| mode & !libc::S_ISGID);
        }
        Ok(())
    }
}
