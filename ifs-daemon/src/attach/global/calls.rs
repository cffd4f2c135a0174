//! The blocking calls that reading and write-back share. Every call on the global file system goes through [`call`].

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use ifs_proto::{Error, Name, Nanos, Result, Stamp, XATTR_PREFIX};
use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, StatxFlags, StatxTimestamp};

use super::TEMPORARY_PREFIX;
use crate::runtime::{Access, attempt};

/// NFS refuses a call whose cached handle has gone, and looks the path up again for the next.
const STALE_TRIES: u32 = 3;
/// The most that Linux allows, for a value and for a list of names.
const XATTR_BYTES: usize = 1 << 16;

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// The calls that this thread has made since it was last asked.
pub(super) fn take_count() -> u64 {
    CALLS.take()
}

pub fn call<T, E: Into<io::Error>>(mut make: impl FnMut() -> Result<T, E>) -> Result<T> {
    let mut tries = 0;
    loop {
        CALLS.set(CALLS.get() + 1);
        tries += 1;
        match attempt(Access::CallGlobal).and_then(|()| make().map_err(Into::into)).map_err(Error::from) {
            Err(Error::Os(libc::ESTALE)) if tries < STALE_TRIES => {}
            outcome => return outcome,
        }
    }
}

/// Makes a call that writes bytes, and so may find the file system full.
pub fn call_writing(mut write: impl FnMut() -> io::Result<()>) -> Result<()> {
    call(|| attempt(Access::WriteGlobal).and_then(|()| write()))
}

pub fn is_missing(error: &Error) -> bool {
    matches!(error, Error::Os(libc::ENOENT | libc::ENOTDIR))
}

/// What `stat` says.
#[derive(Clone, Copy, Debug)]
pub struct Info {
    pub stamp: Stamp,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub stored_bytes: u64,
    pub atime: Nanos,
    /// The file system that it is on, and the device that a special file stands for.
    pub device: u32,
    pub special: u32,
}

impl Info {
    pub fn at(dir: impl AsFd, path: &Path, flags: AtFlags) -> Result<Self> {
        Self::read(dir, path, flags, StatxFlags::BASIC_STATS)
    }

    /// Leaves out what reading and writing have just outdated, for which the kernel would ask the server again.
    pub fn of(file: impl AsFd) -> Result<Self> {
        let wanted = StatxFlags::BASIC_STATS - StatxFlags::ATIME - StatxFlags::BLOCKS;
        Self::read(file, Path::new(""), AtFlags::EMPTY_PATH, wanted)
    }

    fn read(dir: impl AsFd, path: &Path, flags: AtFlags, wanted: StatxFlags) -> Result<Self> {
        let flags = flags | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        let info = call(|| rustix::fs::statx(&dir, path, flags, wanted))?;
        let nanos =
            |time: StatxTimestamp| time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into());
        let (mtime, ctime) = (nanos(info.stx_mtime), nanos(info.stx_ctime));
        Ok(Self {
            stamp: Stamp { inode: info.stx_ino, size: info.stx_size, mtime, ctime },
            mode: info.stx_mode.into(),
            uid: info.stx_uid,
            gid: info.stx_gid,
            links: info.stx_nlink,
            stored_bytes: info.stx_blocks.saturating_mul(512),
            atime: nanos(info.stx_atime),
            device: rustix::fs::makedev(info.stx_dev_major, info.stx_dev_minor) as u32,
            special: rustix::fs::makedev(info.stx_rdev_major, info.stx_rdev_minor) as u32,
        })
    }

    pub fn kind(&self) -> u32 {
        self.mode & libc::S_IFMT
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == libc::S_IFDIR
    }
}

/// A directory's names, sorted, each with the type bits of its mode. `None` if there are more than `most`.
pub fn read_names(dir: &Path, most: usize) -> Result<Option<Vec<(Name, u32)>>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let (opened, mut names) = (call(|| rustix::fs::openat(CWD, dir, flags, Mode::empty()))?, Vec::new());
    for entry in Dir::new(opened).map_err(io::Error::from)? {
        let entry = entry.map_err(io::Error::from)?;
        let name = entry.file_name().to_bytes();
        if names.len() > most {
            return Ok(None);
        }
        if name != b"." && name != b".." && !name.starts_with(TEMPORARY_PREFIX.as_bytes()) {
            names.push((Name::from(name), entry.file_type().as_raw_mode() & libc::S_IFMT));
        }
    }
    names.sort_unstable();
    names.dedup_by(|a, b| a.0 == b.0);
    Ok(Some(names))
}

pub type Xattrs = BTreeMap<Name, Box<[u8]>>;

/// The user's attributes and the access control lists, as far as they can be read. `follows` is for a path in `/proc`
/// that stands for a descriptor.
pub fn read_xattrs(path: &Path, follows: bool) -> Xattrs {
    let (mut names, mut value) = (Vec::with_capacity(XATTR_BYTES), Vec::new());
    let _ = call(|| match follows {
        true => rustix::fs::listxattr(path, spare_capacity(&mut names)),
        false => rustix::fs::llistxattr(path, spare_capacity(&mut names)),
    });
    let value_of = |name: &[u8]| {
        value.clear();
        value.reserve(XATTR_BYTES);
        let read = call(|| match follows {
            true => rustix::fs::getxattr(path, name, spare_capacity(&mut value)),
            false => rustix::fs::lgetxattr(path, name, spare_capacity(&mut value)),
        });
        read.ok().map(|_| (name.into(), value[..].into()))
    };
    let wanted = |name: &&[u8]| {
        name.starts_with(b"system.") || name.starts_with(b"user.") && !name.starts_with(XATTR_PREFIX.as_bytes())
    };
    names.split(|&byte| byte == 0).filter(wanted).filter_map(value_of).collect()
}
