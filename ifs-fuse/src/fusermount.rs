//! Finds the setuid program through which an ordinary user mounts and unmounts.
//!
//! FUSE 3 calls it `fusermount3` and FUSE 2 `fusermount`, and either will do. Conda and Spack put copies without the
//! setuid bit at the front of `PATH`, so the first one found need not work.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, StatVfsMountFlags};
use rustix::mount::UnmountFlags;

/// Names the program. fuser reads it too.
const VARIABLE: &str = "FUSERMOUNT_PATH";
const NAMES: [&str; 2] = ["fusermount3", "fusermount"];
const SYSTEM_DIRS: [&str; 5] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/local/bin"];

/// Gives the program that the user has named, or else the first that can mount for this process.
pub fn find() -> Option<PathBuf> {
    if let Some(named) = env::var(VARIABLE).ok().filter(|named| !named.is_empty()) {
        return Some(named.into());
    }
    if rustix::thread::no_new_privs().unwrap_or(false) {
        return None;
    }
    let on_path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&on_path).chain(SYSTEM_DIRS.map(PathBuf::from));
    // fuser panics on a path that is not UTF-8.
    let dirs = dirs.filter(|dir| dir.is_absolute() && dir.to_str().is_some());
    dirs.flat_map(|dir| NAMES.map(|name| dir.join(name))).find(|program| gains_privileges(program))
}

fn gains_privileges(program: &Path) -> bool {
    let Ok(info) = program.metadata() else { return false };
    let is_setuid_root = info.uid() == 0 && info.mode() & libc::S_ISUID != 0;
    let has_capabilities = || rustix::fs::getxattr(program, "security.capability", &mut [0; 64][..]).is_ok();
    (is_setuid_root || has_capabilities())
        && rustix::fs::access(program, Access::EXEC_OK).is_ok()
        && rustix::fs::statvfs(program).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOSUID))
}

/// Has this process's mounts use the program that [`find`] gives. The process must have no other thread.
pub fn select() {
    if let Some(program) = find() {
        // SAFETY: no other thread can be reading the environment.
        #[allow(unsafe_code)]
        unsafe {
            env::set_var(VARIABLE, program);
        }
    }
}

/// Takes a mount out of the tree at once. Files that are open in it go on working for as long as the daemon does.
pub fn detach(point: &Path) -> Result<()> {
    let Err(refusal) = rustix::mount::unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) else {
        return Ok(());
    };
    let program = find().with_context(|| format!("cannot unmount {point:?}: {refusal}; run `ifs doctor`"))?;
    let done = Command::new(&program).args(["-u", "-z", "--"]).arg(point).output();
    let done = done.with_context(|| format!("cannot run {program:?}"))?;
    ensure!(done.status.success(), "cannot unmount {point:?}: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(())
}
