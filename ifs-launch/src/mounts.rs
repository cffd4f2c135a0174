//! Finds the mounts of pools on this machine, and claims a free mount point against pools that start at the same
//! moment.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use ifs_client::{Client, Mount};

use crate::machine;

/// Whether the daemon behind `mount` has died and left it there.
pub fn is_stale(mount: &Mount) -> bool {
    matches!(Client::connect(mount.clone()), Err(ifs_client::Error::Unreachable { cause, .. })
        if matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound))
}

/// Finds the pool's mount at exactly this point, if there is one.
pub fn mounted_at(point: &Path) -> Option<Mount> {
    Mount::all().ok()?.into_iter().rfind(|mount| mount.path() == point)
}

/// Holds a mount point until it is dropped.
pub struct Claim(#[expect(dead_code, reason = "held for its name")] UnixDatagram);

/// Gives `None` if `point` is taken or cannot be mounted on.
pub fn claim(point: &Path) -> Option<Claim> {
    // An abstract socket is a lock that spans users and leaves no file.
    let name = format!("ifs {} {}", machine::namespace_id("mnt"), hash(point));
    let lock = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    let usable = match (mounted_at(point), point.parent()) {
        (_, Some(parent)) if is_user_dir(parent) && machine::make_own_dir(parent).is_err() => false,
        (Some(mount), _) => is_stale(&mount),
        _ if point.exists() => machine::is_writable(point) && point.read_dir().ok()?.next().is_none(),
        (_, parent) => machine::is_writable(parent?),
    };
    usable.then_some(Claim(lock))
}

/// Compares only the last name, because the launching machine may have another `TMPDIR`.
fn is_user_dir(dir: &Path) -> bool {
    dir.file_name() == Mount::user_dir().file_name()
}

fn hash(point: &Path) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(point)
}
