//! Finds the mounts of pools on this machine, clears dead ones, and claims a free mount point against pools that start
//! at the same moment.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use ifs_client::{Client, Mount};
use rustix::io::Errno;

use crate::machine;

/// Whether the daemon behind `mount` has died and left it there.
pub fn is_stale(mount: &Mount) -> bool {
    matches!(Client::connect(mount.clone()), Err(ifs_client::Error::Unreachable { cause, .. })
        if matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound))
}

/// Whether the mount is dead, and this user may unmount it.
fn can_clear(mount: &Mount) -> bool {
    // A live daemon's socket may be out of sight, in another job's /tmp, so the kernel has the last word.
    let is_dead = || matches!(rustix::fs::statfs(mount.path()), Err(Errno::NOTCONN | Errno::CONNABORTED));
    mount.is_own() && is_stale(mount) && is_dead()
}

/// Finds the pool's mount at exactly this point, if there is one.
pub fn mounted_at(point: &Path) -> Option<Mount> {
    Mount::all().ok()?.into_iter().rfind(|mount| mount.path() == point)
}

/// Clears the mount at `point` if its daemon has died. A default mount point is removed too, so that what is still
/// written there fails rather than fill the disk.
pub fn clear_if_dead(point: &Path) {
    let is_cleared = mounted_at(point).is_some_and(|mount| can_clear(&mount)) && machine::detach_mount(point).is_ok();
    if is_cleared && point.parent().is_some_and(is_user_dir) {
        let _ = std::fs::remove_dir(point);
    }
}

/// Clears the dead mounts that this user's killed pools have left at default mount points. Each batch job has its own,
/// perhaps in a `TMPDIR` of its own, so no later pool would come to mount there.
pub fn clear_dead_defaults() {
    let user_dir = Mount::user_dir();
    let is_of_a_job = |point: &Path| {
        point.parent().is_some_and(is_user_dir)
            && point.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"job-"))
    };
    for mount in Mount::all().unwrap_or_default() {
        // The claim keeps a pool that starts now from mounting between the check and the clearing.
        if (mount.path().starts_with(&user_dir) || is_of_a_job(mount.path()))
            && let Some(_claim) = lock(mount.path())
        {
            clear_if_dead(mount.path());
        }
    }
}

/// Holds a mount point until it is dropped.
pub struct Claim(#[expect(dead_code, reason = "held for its name")] UnixDatagram);

/// Gives `None` if `point` is taken or cannot be mounted on.
pub fn claim(point: &Path) -> Option<Claim> {
    let claim = lock(point)?;
    let usable = match (mounted_at(point), point.parent()) {
        (_, Some(parent)) if is_user_dir(parent) && is_needlessly_shared(parent) => false,
        (_, Some(parent)) if is_user_dir(parent) && machine::make_own_dir(parent).is_err() => false,
        (Some(mount), _) => can_clear(&mount),
        _ if point.exists() => machine::is_writable(point) && point.read_dir().ok()?.next().is_none(),
        (_, parent) => machine::is_writable(parent?),
    };
    usable.then_some(claim)
}

/// An abstract socket is a lock that spans users and leaves no file.
fn lock(point: &Path) -> Option<Claim> {
    let name = format!("ifs {} {}", machine::namespace_id("mnt"), hash(point));
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok().map(Claim)
}

/// Where `/tmp` itself is on a file server, as on diskless nodes, there is no better place to fall back on.
fn is_needlessly_shared(user_dir: &Path) -> bool {
    user_dir.parent() != Some(Path::new("/tmp")) && Mount::is_on_file_server(user_dir)
}

/// Compares only the last name, because the launching machine may have another `TMPDIR`.
fn is_user_dir(dir: &Path) -> bool {
    dir.file_name() == Mount::user_dir().file_name()
}

fn hash(point: &Path) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(point)
}
