//! Converts between fuser's types and those of `vfs`.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use fuser::{Errno, FileAttr, FileType, FopenFlags, INodeNo, TimeOrNow};
use ifs_daemon::vfs::{Attr, Handle, NOW};
use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::{Entry, Error, InodeId, Lock, LockMode, Name, Nanos, NodeId, Result};

const ENTRY_OUT_BYTES: usize = 128;
const SECOND: Nanos = 1_000_000_000;

/// The user and group of a user namespace that has no others. Linux refuses to change a file whose ids the mount's
/// namespace lacks, so there every file is shown with these. Access is still checked by the true ones.
pub static ONLY_IDS: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
    let only = |map| match Vec::from_iter(std::fs::read_to_string(map).ok()?.split_whitespace())[..] {
        [id, _, "1"] => id.parse().ok(),
        _ => None,
    };
    only("/proc/self/uid_map").zip(only("/proc/self/gid_map"))
});

pub fn id(inode: INodeNo) -> InodeId {
    InodeId(inode.0)
}

pub fn errno(error: &Error) -> Errno {
    if error.errno() == libc::EIO {
        tracing::info!(%error, "answering EIO");
    }
    Errno::from_i32(error.errno())
}

pub fn file_type(mode: u32) -> FileType {
    match mode & libc::S_IFMT {
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFIFO => FileType::NamedPipe,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFCHR => FileType::CharDevice,
        libc::S_IFBLK => FileType::BlockDevice,
        _ => FileType::RegularFile,
    }
}

fn system_time(nanos: Nanos) -> SystemTime {
    let apart = Duration::from_nanos(nanos.unsigned_abs());
    if nanos < 0 { SystemTime::UNIX_EPOCH - apart } else { SystemTime::UNIX_EPOCH + apart }
}

/// Times beyond the years 1678 to 2262 are clamped, as other file systems clamp theirs.
pub fn nanos(time: TimeOrNow) -> Nanos {
    let TimeOrNow::SpecificTime(time) = time else { return NOW };
    let clamped = |apart: Duration| Nanos::try_from(apart.as_nanos()).unwrap_or(Nanos::MAX);
    time.duration_since(SystemTime::UNIX_EPOCH).map_or_else(|before| -clamped(before.duration()), clamped)
}

/// An entry with inode 0 tells the kernel that the name is missing.
pub const NO_FILE: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: SystemTime::UNIX_EPOCH,
    mtime: SystemTime::UNIX_EPOCH,
    ctime: SystemTime::UNIX_EPOCH,
    crtime: SystemTime::UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: 0,
    flags: 0,
};

/// Encodes `struct fuse_entry_out` of `linux/fuse.h`.
pub fn entry_out(attr: &Attr, out: &mut Vec<u8>) {
    let FileAttr { ino, size, blocks, nlink, uid, gid, rdev, blksize, .. } = file_attr(attr);
    let (ttls, times) = ([attr.name_ttl, attr.ttl], [attr.atime, attr.mtime, attr.ctime]);
    out.extend([attr.number.0, 0].into_iter().chain(ttls.map(|ttl| ttl.as_secs())).flat_map(u64::to_ne_bytes));
    out.extend(ttls.iter().flat_map(|ttl| ttl.subsec_nanos().to_ne_bytes()));
    out.extend([ino.0, size, blocks].into_iter().flat_map(u64::to_ne_bytes));
    out.extend(times.iter().flat_map(|time| time.div_euclid(SECOND).to_ne_bytes()));
    out.extend(times.iter().flat_map(|time| (time.rem_euclid(SECOND) as u32).to_ne_bytes()));
    out.extend([attr.mode, nlink, uid, gid, rdev, blksize, 0].into_iter().flat_map(u32::to_ne_bytes));
}

/// The size of `struct fuse_direntplus` with this name.
pub fn listed_bytes(name: &[u8]) -> usize {
    (ENTRY_OUT_BYTES + 24 + name.len()).next_multiple_of(8)
}

/// Encodes `struct fuse_direntplus`. Without attributes, the kernel only lists the name.
pub fn listed((name, entry): &(Name, Entry), attr: Option<&Attr>, next: u64, out: &mut Vec<u8>) {
    let start = out.len();
    attr.inspect(|attr| entry_out(attr, out));
    out.resize(start + ENTRY_OUT_BYTES, 0);
    out.extend([entry.inode.0, next].into_iter().flat_map(u64::to_ne_bytes));
    out.extend([name.len() as u32, entry.kind >> 12].into_iter().flat_map(u32::to_ne_bytes));
    out.extend_from_slice(name);
    out.resize(start + listed_bytes(name), 0);
}

pub fn file_attr(attr: &Attr) -> FileAttr {
    FileAttr {
        ino: INodeNo(attr.id.0),
        size: attr.size,
        blocks: attr.data_bytes.div_ceil(512),
        atime: system_time(attr.atime),
        mtime: system_time(attr.mtime),
        ctime: system_time(attr.ctime),
        crtime: SystemTime::UNIX_EPOCH,
        kind: file_type(attr.mode),
        perm: (attr.mode & 0o7777) as u16,
        nlink: attr.links,
        uid: ONLY_IDS.map_or(attr.uid, |ids| ids.0),
        gid: ONLY_IDS.map_or(attr.gid, |ids| ids.1),
        rdev: attr.device,
        // Programs size their buffers by this.
        blksize: CHUNK_BYTES as u32,
        flags: 0,
    }
}

pub fn open_flags(handle: &Handle) -> FopenFlags {
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_DIRECT_IO, handle.direct);
    flags.set(FopenFlags::FOPEN_KEEP_CACHE, handle.keeps_pages);
    flags
}

pub fn lock(owner: fuser::LockOwner, flock: bool, (first, last): (u64, u64), kind: i32, pid: u32) -> Result<Lock> {
    let mode = match kind {
        libc::F_RDLCK => LockMode::Shared,
        libc::F_WRLCK => LockMode::Exclusive,
        libc::F_UNLCK => LockMode::Unlock,
        _ => return Err(Error::Invalid),
    };
    Ok(Lock { node: NodeId::default(), owner: owner.0, flock, mode, first, last, pid })
}

pub fn lock_kind(mode: LockMode) -> i32 {
    match mode {
        LockMode::Shared => libc::F_RDLCK,
        LockMode::Exclusive => libc::F_WRLCK,
        LockMode::Unlock => libc::F_UNLCK,
    }
}
