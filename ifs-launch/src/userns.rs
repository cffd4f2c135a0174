//! Mounts without `fusermount3`, inside a Linux user namespace in which the user keeps their own ids.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType, UnshareFlags};

use crate::machine;

/// Whether this process has no other way to mount.
pub fn is_needed() -> bool {
    let privileged = thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    let helper = machine::find_program("fusermount3").and_then(|path| path.metadata().ok());
    !privileged && helper.is_none_or(|info| info.mode() & libc::S_ISUID == 0)
}

/// Moves this process, which must have no other thread, into new user and mount namespaces.
pub fn create() -> Result<()> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let attempt = || -> io::Result<()> {
        // SAFETY: only unsharing the descriptor table is unsafe.
        #[allow(unsafe_code)]
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
    };
    attempt().context("cannot mount: fusermount3 is missing and user namespaces are refused; run `ifs doctor`")
}

/// Lets the programs that this thread starts mount too, or stops that.
pub fn let_children_mount(allowed: bool) -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable.set(CapabilitySet::SYS_ADMIN, allowed);
    thread::set_capabilities(None, sets)?;
    Ok(thread::configure_capability_in_ambient_set(CapabilitySet::SYS_ADMIN, allowed)?)
}

/// The namespaces of a daemon that mounted in this way.
pub struct Namespaces {
    user: File,
    mounts: File,
}

impl Namespaces {
    /// Gives `None` if that process is gone, or shares this one's user namespace.
    pub fn of(pid: u32) -> Option<Self> {
        let open = |kind| File::open(format!("/proc/{pid}/ns/{kind}")).ok();
        let theirs = Self { user: open("user")?, mounts: open("mnt")? };
        (theirs.user.metadata().ok()?.ino() != fs::metadata("/proc/self/ns/user").ok()?.ino()).then_some(theirs)
    }

    /// Moves this process into them. It makes only system calls, so it may run between fork and exec.
    pub fn enter(&self) -> io::Result<()> {
        thread::move_into_link_name_space(self.user.as_fd(), Some(LinkNameSpaceType::User))?;
        Ok(thread::move_into_link_name_space(self.mounts.as_fd(), Some(LinkNameSpaceType::Mount))?)
    }
}
