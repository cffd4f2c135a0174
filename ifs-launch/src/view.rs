//! The job's view of a node: a mount namespace in which the pool's copies of some folders stand at the folders' own paths.
//!
//! The node's resident launcher makes it, so tasks are born in it, and other programs of the job enter the launcher's
//! namespaces. The daemon stays outside, where it sees the real folders.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{self, MountPropagationFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use crate::processes::{self, Process};
use crate::settings::Bind;
use crate::userns::{self, Namespaces};

pub struct Binding {
    pub source: PathBuf,
    pub target: PathBuf,
    /// Otherwise it is left out if either side is missing.
    pub is_needed: bool,
}

/// Moves this process, which must have no other thread, into a new view. With nothing to bind, it stays where it is.
pub fn create(mount: &Path, binds: &[Bind]) -> Result<()> {
    if binds.is_empty() {
        return Ok(());
    }
    // A real file that this node lacks needs no protecting here.
    let binding = |bind: &Bind| Binding {
        source: bind.name.as_ref().map_or_else(|| bind.path.to_path_buf(), |name| mount.join(name)),
        target: bind.path.to_path_buf(),
        is_needed: bind.name.is_some(),
    };
    let need = "--overlay and --cache need a user namespace, or else use --input and --output";
    create_with(binds.iter().map(binding).collect(), need)
}

/// `need` begins the error if user namespaces are refused.
pub fn create_with(bindings: Vec<Binding>, need: &'static str) -> Result<()> {
    let is_privileged = userns::is_privileged();
    if is_privileged {
        // SAFETY: only unsharing the descriptor table is unsafe.
        #[allow(unsafe_code)]
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    } else {
        userns::create().context(need)?;
    }
    // All are opened first, because a real folder may be covered by the time that it is needed.
    let open = |binding: &Binding| File::options().read(true).custom_flags(libc::O_PATH).open(&binding.source);
    let mut sources = Vec::from_iter(bindings.iter().map(|binding| (binding, open(binding))));
    sources.sort_by_key(|(binding, _)| binding.target.components().count());
    for (Binding { target, is_needed, .. }, source) in sources {
        let bound = source.and_then(|source| {
            Ok(mount::mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), target)?)
        });
        if *is_needed {
            bound.with_context(|| format!("cannot show the pool at {target:?}, which must exist on every node"))?;
        }
    }
    if !is_privileged {
        let none = CapabilitySet::empty();
        thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    }
    Ok(())
}

/// Finds the pool's launcher for the node of this name, or else any of its launchers on this machine.
pub fn find_launcher(key: &str, node: &str) -> Option<Process> {
    let is_ours =
        |it: &Process| it.is_named(processes::LAUNCHER) && it.is_own() && it.arguments().iter().any(|word| word == key);
    Process::all().filter(is_ours).max_by_key(|launcher| launcher.has_last_arguments(&[key, node]))
}

/// Moves this process, which must have no other thread, into the launcher's view. That changes its directory.
pub fn enter(launcher_pid: u32) -> Result<()> {
    let namespaces = Namespaces::of(launcher_pid).context("cannot reach the namespaces of the pool's launcher")?;
    namespaces.enter().context("cannot enter the namespaces of the pool's launcher")
}
