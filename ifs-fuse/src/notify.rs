//! Notifications to the kernel.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use fuser::INodeNo;
use ifs_daemon::runtime::{Job, JobSupervisor};
use ifs_daemon::vfs::Kernel;
use ifs_proto::{InodeId, Name};

/// `FUSE_NOTIFY_INVAL_INODE` in `linux/fuse.h`.
const INVALIDATE_INODE: i32 = 2;

pub struct Notifier {
    fuser: fuser::Notifier,
    device: OwnedFd,
    socket: PathBuf,
    jobs: JobSupervisor,
}

impl Notifier {
    pub fn new(fuser: fuser::Notifier, device: OwnedFd, socket: PathBuf, jobs: JobSupervisor) -> Self {
        Self { fuser, device, socket, jobs }
    }
}

// A notification fails only if the kernel has nothing to drop, or the mount is gone.
impl Kernel for Notifier {
    fn is_mounted(&self) -> bool {
        ifs_client::Mount::all().is_ok_and(|mounts| mounts.iter().any(|mount| mount.socket() == self.socket))
    }

    /// The message is built here, since fuser does not pass on whether the kernel had the inode.
    fn drop_attributes(&self, inode: InodeId) -> bool {
        let mut message = [0; 40];
        message[..4].copy_from_slice(&40u32.to_ne_bytes());
        message[4..8].copy_from_slice(&INVALIDATE_INODE.to_ne_bytes());
        message[16..24].copy_from_slice(&inode.0.to_ne_bytes());
        // A negative offset leaves the pages alone.
        message[24..32].copy_from_slice(&(-1i64).to_ne_bytes());
        rustix::io::write(&self.device, &message) != Err(rustix::io::Errno::NOENT)
    }

    /// Storing no bytes past the end moves the end there.
    fn raise_size(&self, inode: InodeId, size: u64) {
        let _ = self.fuser.store(INodeNo(inode.0), size, &[]);
    }

    fn drop_pages(&self, inode: InodeId, offset: u64, len: u64) -> Job<()> {
        let fuser = self.fuser.clone();
        self.jobs
            .blocking("fuse.drop_pages", move || _ = fuser.inval_inode(INodeNo(inode.0), offset as i64, len as i64))
    }

    fn drop_names(&self, names: Vec<(InodeId, Name)>) -> Job<()> {
        let fuser = self.fuser.clone();
        let drop_name =
            move |(dir, name): (InodeId, Name)| _ = fuser.inval_entry(INodeNo(dir.0), OsStr::from_bytes(&name));
        self.jobs.blocking("fuse.drop_names", move || names.into_iter().for_each(drop_name))
    }
}
