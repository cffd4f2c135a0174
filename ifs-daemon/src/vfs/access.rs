//! Permission checks for a mount that only its owner can reach.
//!
//! With `--allow-other` the kernel checks, at the cost of asking for a directory's attributes again after each change
//! in it. Without, every caller is the daemon's own user, and checking here saves those requests.

use ifs_proto::{Attributes, Error, Inode, Result};
use rustix::process;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const SEARCH: u32 = 1;

pub struct Access {
    pub kernel_checks: bool,
    pub uid: u32,
    groups: Vec<u32>,
}

/// Whether the mode bits give `wanted` to a user who is not root.
pub fn mode_allows(inode: &Inode, uid: u32, groups: &[u32], wanted: u32) -> bool {
    let shift = match () {
        () if inode.uid == uid => 6,
        () if groups.contains(&inode.gid) => 3,
        () => 0,
    };
    inode.mode >> shift & wanted == wanted
}

impl Access {
    pub fn new(kernel_checks: bool) -> Self {
        let groups = process::getgroups().unwrap_or_default().into_iter().chain([process::getegid()]);
        Self { kernel_checks, uid: process::geteuid().as_raw(), groups: groups.map(|group| group.as_raw()).collect() }
    }

    pub fn is_enforced(&self) -> bool {
        !self.kernel_checks && self.uid != 0
    }

    pub fn check(&self, inode: &Inode, wanted: u32) -> Result<()> {
        let executable = wanted & SEARCH == 0 || inode.is_dir() || inode.mode & 0o111 != 0;
        // An access list may open someone else's attached file to this user; reading the source will tell.
        let source_decides = wanted & WRITE == 0 && inode.uid != self.uid && inode.origin().is_some();
        let allowed = !self.is_enforced() || source_decides || mode_allows(inode, self.uid, &self.groups, wanted);
        if executable && allowed { Ok(()) } else { Err(Error::Denied) }
    }

    /// `touch` says that the times are only being set to the present; `by_handle`, that a writable descriptor is used.
    pub fn check_change(&self, inode: &Inode, set: &mut Attributes, touch: bool, by_handle: bool) -> Result<()> {
        if !self.is_enforced() {
            return Ok(());
        }
        let (owns, times) = (inode.uid == self.uid, set.atime.or(set.mtime).is_some());
        if set.size.is_some() && !by_handle || times && touch && !owns && set.size.is_none() {
            self.check(inode, WRITE)?;
        }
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
