//! Facts about this machine and the user, the user's own folder on it, and unmounting.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result, ensure};
use ifs_client::Mount;
use rustix::fs::Access;
use rustix::mount::UnmountFlags;

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Gives an id that is equal for two processes exactly if they share a kernel and its namespace of this kind, such as
/// `mnt` or `net`.
pub fn namespace_id(kind: &str) -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| hostname());
    let namespace = fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |info| info.ino());
    format!("{}/{namespace}", boot.trim())
}

pub fn own_program() -> Result<PathBuf> {
    env::current_exe().context("cannot find the ifs program itself")
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let mut places = env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).collect::<Vec<_>>().into_iter();
    places.find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
}

pub fn is_writable(dir: &Path) -> bool {
    dir.is_dir() && rustix::fs::access(dir, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}

/// Fails unless `dir` is a folder whose entries can be reached by name. It need not be possible to list them.
pub fn check_searchable(dir: &Path) -> std::io::Result<()> {
    dir.join(".").metadata().map(drop)
}

/// Makes a folder in a place that all users share, and refuses one that somebody else made first.
pub fn make_own_dir(dir: &Path) -> Result<()> {
    // Others may pass through, to reach a mount started with --allow-other.
    match DirBuilder::new().recursive(true).mode(0o711).create(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(error).context(format!("cannot create {dir:?}"))?
        }
        _ => (),
    }
    let info = dir.symlink_metadata()?;
    let private = info.is_dir() && info.uid() == rustix::process::geteuid().as_raw() && info.mode() & 0o022 == 0;
    ensure!(private, "{dir:?} is not a folder that only you can change; remove it, or set TMPDIR");
    Ok(())
}

/// Gives this user's folder for default mount points and logs, and makes it if need be.
pub fn user_dir() -> Result<PathBuf> {
    let dir = Mount::user_dir();
    make_own_dir(&dir)?;
    Ok(dir)
}

/// Gives the memory that this job may use here: the machine's, or less under a control group or Slurm.
pub fn memory_bytes() -> u64 {
    let slurm_mib = env::var("SLURM_MEM_PER_NODE").ok().and_then(|text| text.parse::<u64>().ok());
    let slurm = slurm_mib.filter(|&mib| mib > 0).map(|mib| mib.saturating_mul(1 << 20));
    slurm.into_iter().fold(ifs_daemon::memory().0, u64::min)
}

pub struct DiskSpace {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// Measures the file system that holds `dir`, or that will hold it once it is made.
pub fn disk_space(dir: &Path) -> Result<DiskSpace> {
    let info = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
    let info = info.with_context(|| format!("cannot measure the space in {dir:?}"))?;
    Ok(DiskSpace { total_bytes: info.f_blocks * info.f_frsize, free_bytes: info.f_bavail * info.f_frsize })
}

/// Takes a mount out of the tree at once. Files that are open in it go on working.
pub fn detach_mount(point: &Path) -> Result<()> {
    if rustix::mount::unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {
        return Ok(());
    }
    let done = process::Command::new("fusermount3").arg("-uz").arg(point).output().context("cannot run fusermount3")?;
    ensure!(done.status.success(), "cannot unmount {point:?}: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(())
}
