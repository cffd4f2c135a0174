//! Notifications to the kernel.

use std::path::PathBuf;
use std::sync::Arc;

use ifs_daemon::runtime::{Job, JobSupervisor};
use ifs_daemon::vfs::Kernel;
use ifs_proto::{InodeId, Name};

use crate::device::{Device, notification};
use crate::relay::Relay;

/// The codes of `fuse_notify_code` in `linux/fuse.h`.
const INVALIDATE_INODE: i32 = 2;
const INVALIDATE_ENTRY: i32 = 3;
const STORE: i32 = 4;
/// Stands for a field of flags or padding.
const UNUSED: [u8; 4] = [0; 4];

pub struct Notifier {
    relay: Arc<Relay>,
    device: Arc<Device>,
    socket: PathBuf,
    jobs: JobSupervisor,
}

impl Notifier {
    pub fn new(relay: Relay, device: Arc<Device>, socket: PathBuf, jobs: JobSupervisor) -> Self {
        Self { relay: Arc::new(relay), device, socket, jobs }
    }

    fn relay(&self, job: &'static str, messages: Vec<u8>) -> Job<()> {
        let (relay, device) = (self.relay.clone(), self.device.clone());
        self.jobs.blocking(job, move || relay.notify(&device, &messages))
    }
}

fn invalidate_pages(inode: InodeId, offset: u64, len: u64) -> Vec<u8> {
    notification(INVALIDATE_INODE, &[[inode.0, offset, len].map(u64::to_ne_bytes).as_flattened()])
}

// A notification fails only if the kernel has nothing to drop, or the mount is gone.
impl Kernel for Notifier {
    fn is_mounted(&self) -> bool {
        ifs_client::Mount::all().is_ok_and(|mounts| mounts.iter().any(|mount| mount.socket() == self.socket))
    }

    /// This waits for no lock, so it needs no relay.
    fn drop_attributes(&self, inode: InodeId) -> bool {
        // A negative offset leaves the pages alone.
        self.device.write(&invalidate_pages(inode, (-1i64).cast_unsigned(), 0)) != Err(rustix::io::Errno::NOENT)
    }

    /// Storing a byte past the end moves the end there. Its page is dropped again, since the byte may be out of date by then.
    fn raise_size(&self, inode: InodeId, size: u64, last_byte: u8) -> Job<()> {
        let place = [inode.0, size - 1].map(u64::to_ne_bytes);
        let store = notification(STORE, &[place.as_flattened(), &1u32.to_ne_bytes(), &UNUSED, &[last_byte]]);
        self.relay("fuse.raise_size", [store, invalidate_pages(inode, size - 1, 1)].concat())
    }

    fn drop_pages(&self, inode: InodeId, offset: u64, len: u64) -> Job<()> {
        self.relay("fuse.drop_pages", invalidate_pages(inode, offset, len))
    }

    fn drop_names(&self, names: Vec<(InodeId, Name)>) -> Job<()> {
        let message = |(dir, name): (InodeId, Name)| {
            let length = (name.len() as u32).to_ne_bytes();
            notification(INVALIDATE_ENTRY, &[&dir.0.to_ne_bytes(), &length, &UNUSED, &name, &[0]])
        };
        self.relay("fuse.drop_names", names.into_iter().flat_map(message).collect())
    }
}
