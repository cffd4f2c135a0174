//! Linux user namespaces in which the user keeps their own ids, and may mount without fusermount.

mod ssh_config;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, anyhow, ensure};
use rustix::mount::{self, MountPropagationFlags};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType, UnshareFlags};

use self::ssh_config::RootsFiles;
use crate::machine;

/// Why a user namespace was needed, for when it is refused.
pub const NO_FUSERMOUNT: &str = "cannot mount, because there is no setuid fusermount3 (the package fuse3)";

/// Whether this process may mount by itself.
pub fn is_privileged() -> bool {
    thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Whether this process has no other way to mount.
pub fn is_needed() -> bool {
    !is_privileged() && ifs_fuse::fusermount::find().is_none()
}

/// Fails if only a user namespace could mount, which is of no use to a caller whose shell cannot be moved into it.
pub fn ensure_unneeded() -> Result<()> {
    ensure!(!is_needed(), "there is no setuid fusermount3, so only `ifs run` can mount here; see `ifs doctor`");
    Ok(())
}

/// Moves this process, which must have no other thread, into new user and mount namespaces. The error gives the cure.
pub fn create() -> Result<()> {
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid().as_raw());
    // Inside, the settings that tell the cure are those of the new namespace.
    let (cure, ssh_files) = (cure(), if user.is_root() { RootsFiles::default() } else { RootsFiles::read() });
    let attempt = || -> io::Result<()> {
        // SAFETY: only unsharing the descriptor table is unsafe.
        #[allow(unsafe_code)]
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
        // This changes nothing, but shows whether mounting is allowed: AppArmor may grant the namespace and not that.
        Ok(mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
    };
    attempt().map_err(|error| anyhow!("user namespaces are refused: {error}; {cure}"))?;
    if let Err(error) = ssh_files.cover() {
        tracing::warn!("ssh may refuse the system's settings inside the pool's user namespace: {error}");
    }
    Ok(())
}

/// Says what to ask of an administrator where user namespaces are refused.
pub fn cure() -> String {
    let is = |setting: &str, value| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    if is("user/max_user_namespaces", "0") {
        "ask for `sysctl user.max_user_namespaces=1000`".into()
    } else if is("user/max_mnt_namespaces", "0") {
        "ask for `sysctl user.max_mnt_namespaces=1000`".into()
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "ask for `sysctl kernel.unprivileged_userns_clone=1`".into()
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        let ifs = machine::own_program().unwrap_or("ifs".into());
        format!(
            "ask for an AppArmor profile that gives {} `userns,`, or `sysctl kernel.apparmor_restrict_unprivileged_userns=0`",
            ifs.display()
        )
    } else {
        "ask whether a container's seccomp filter or a security policy forbids `unshare --user --mount`".into()
    }
}

/// Lets the programs that this thread starts mount too, or stops that.
pub fn let_children_mount(allowed: bool) -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable.set(CapabilitySet::SYS_ADMIN, allowed);
    thread::set_capabilities(None, sets)?;
    Ok(thread::configure_capability_in_ambient_set(CapabilitySet::SYS_ADMIN, allowed)?)
}

/// Whether this process is in a user namespace other than the machine's own.
pub fn is_inside() -> bool {
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Those of another process's user and mount namespaces that this process is not in.
pub struct Namespaces {
    user: Option<File>,
    mounts: Option<File>,
}

impl Namespaces {
    /// Gives `None` if that process is gone, or is out of this one's reach.
    pub fn of(pid: u32) -> Option<Self> {
        let open = |kind| {
            let theirs = File::open(format!("/proc/{pid}/ns/{kind}")).ok()?;
            let differs = theirs.metadata().ok()?.ino() != fs::metadata(format!("/proc/self/ns/{kind}")).ok()?.ino();
            Some(differs.then_some(theirs))
        };
        Some(Self { user: open("user")?, mounts: open("mnt")? })
    }

    pub fn has_other_user(&self) -> bool {
        self.user.is_some()
    }

    /// Moves this process into them. It makes only system calls, so it may run between fork and exec.
    pub fn enter(&self) -> io::Result<()> {
        for (namespace, kind) in [(&self.user, LinkNameSpaceType::User), (&self.mounts, LinkNameSpaceType::Mount)] {
            namespace
                .iter()
                .try_for_each(|namespace| thread::move_into_link_name_space(namespace.as_fd(), Some(kind)))?;
        }
        Ok(())
    }
}
