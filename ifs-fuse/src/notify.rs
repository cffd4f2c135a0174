//! Notifications to the kernel.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::INodeNo;
use ifs_daemon::runtime::{Job, JobSupervisor};
use ifs_daemon::vfs::Kernel;
use ifs_proto::{InodeId, Name};

use crate::device::Device;

/// `FUSE_NOTIFY_INVAL_INODE` in `linux/fuse.h`.
const INVALIDATE_INODE: i32 = 2;

pub struct Notifier {
    fuser: fuser::Notifier,
    device: Arc<Device>,
    socket: PathBuf,
    jobs: JobSupervisor,
}

impl Notifier {
    pub fn new(fuser: fuser::Notifier, device: Arc<Device>, socket: PathBuf, jobs: JobSupervisor) -> Self {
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
        // A negative offset leaves the pages alone.
        let message = [inode.0, -1i64 as u64, 0].map(u64::to_ne_bytes);
        self.device.notify(INVALIDATE_INODE, message.as_flattened()) != Err(rustix::io::Errno::NOENT)
    }

    /// Storing a byte past the end moves the end there. Its page is dropped again, since the byte may be out of date by then.
    fn raise_size(&self, inode: InodeId, size: u64, last_byte: u8) -> Job<()> {
        let (fuser, inode) = (self.fuser.clone(), INodeNo(inode.0));
        self.jobs.blocking("fuse.raise_size", move || {
            let _ = fuser.store(inode, size - 1, &[last_byte]);
            let _ = fuser.inval_inode(inode, size as i64 - 1, 1);
        })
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
