//! This node's view of the file system: one method per kernel request, usable without a mount.
//!
//! As a rule, a call that needs no other node finishes without yielding, so the thread that read the request answers
//! it.

mod access;
mod attached;
mod attributes;
mod buffered;
mod data;
mod direct;
mod files;
mod kernel_cache;
mod kernel_inodes;
mod listing;
mod locks;
mod names;
mod open_file;
mod publish;
mod shared_offset;
mod views;
mod xattrs;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ifs_proto::{Error, Inode, InodeId, Result};
use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::config::Config;
pub use crate::namespace::RenameMode;
use crate::namespace::{KernelView, Namespace};
use crate::runtime::Queue;
use crate::runtime::clock::Instant;
use crate::transfer::Transfer;
use access::{Access, READ, SEARCH, WRITE};
pub(crate) use attached::AttachedFolders;
pub use attributes::{Attr, NOW, Space};
pub use data::Position;
pub use kernel_cache::Kernel;
use kernel_inodes::KernelInodes;
pub use listing::{Listing, OpenDirectory};
pub use names::{Creator, Lookup};
pub(crate) use open_file::Found;
pub use open_file::Handle;

const SHRINK_EVERY: Duration = Duration::from_secs(2);

/// The layer above, which tells this node's changes to a file's bytes from those of others.
pub(crate) trait VersionFollower: Send + Sync {
    fn changed(&self, id: InodeId, from: u64, to: u64);
}

pub struct Vfs {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    access: Access,
    /// This is `Some` if the kernel buffers writes.
    views: Option<Mutex<views::Views>>,
    kernel: OnceLock<Arc<dyn Kernel>>,
    /// The kernel can map a file whose reads and writes bypass its page cache.
    maps_direct_files: AtomicBool,
    attached: OnceLock<Weak<dyn AttachedFolders>>,
    follower: OnceLock<Weak<dyn VersionFollower>>,
    kernel_inodes: KernelInodes,
    /// Closed files whose hint asks for a copy on every node.
    to_broadcast: Queue<InodeId>,
    started: Instant,
}

impl Vfs {
    pub(crate) fn start(transfer: Arc<Transfer>, config: &Config) -> Arc<Self> {
        let vfs = Arc::new(Self {
            cluster: transfer.cluster.clone(),
            namespace: transfer.namespace.clone(),
            transfer,
            access: Access::new(config.allow_other),
            views: config.buffer_writes.then(Mutex::default),
            kernel: OnceLock::new(),
            maps_direct_files: AtomicBool::new(false),
            attached: OnceLock::new(),
            follower: OnceLock::new(),
            kernel_inodes: KernelInodes::default(),
            to_broadcast: Queue::default(),
            started: Instant::now(),
        });
        vfs.namespace.set_kernel_view(Arc::downgrade(&(vfs.clone() as Arc<dyn KernelView>)));
        vfs.cluster.runtime.jobs.spawn("vfs.maintain", vfs.clone().maintain());
        vfs.cluster.runtime.jobs.spawn("vfs.watch_writes", vfs.clone().publish_loop());
        vfs.cluster.runtime.jobs.spawn("vfs.broadcast", vfs.clone().broadcast_loop());
        vfs
    }

    /// Call it before the kernel's first request is answered.
    pub fn set_kernel(&self, kernel: Arc<dyn Kernel>) {
        self.kernel.get_or_init(|| kernel);
    }

    /// Says that the kernel can map a file whose reads and writes bypass its page cache, as Linux 6.6 can.
    pub fn allow_direct_maps(&self) {
        self.maps_direct_files.store(true, Relaxed);
    }

    pub(crate) fn set_follower(&self, follower: Weak<dyn VersionFollower>) {
        self.follower.get_or_init(|| follower);
    }

    pub fn kernel_checks_access(&self) -> bool {
        self.access.kernel_checks
    }

    /// Counts a request from the kernel.
    pub fn count_request(&self) {
        self.transfer.stats.requests.add(1);
    }

    pub(crate) fn lock_waits(&self) -> Duration {
        self.kernel_inodes.waited()
    }

    pub(crate) fn is_mounted(&self) -> bool {
        self.kernel.get().is_some_and(|kernel| kernel.is_mounted())
    }

    async fn maintain(self: Arc<Self>) {
        loop {
            self.cluster.runtime.tick(SHRINK_EVERY).await;
            self.kernel_inodes.shards().for_each(|mut shard| shard.shrink());
        }
    }

    async fn broadcast_loop(self: Arc<Self>) {
        loop {
            self.to_broadcast.filled().await;
            let files: Vec<_> = self.to_broadcast.take().into_iter().collect();
            for batch in files.chunks(1024) {
                if let Err(error) = self.transfer.broadcast(batch.to_vec(), None).await {
                    tracing::info!(%error, "cannot follow a broadcast hint");
                }
            }
        }
    }
}

fn writable(inode: &Inode) -> Result<()> {
    if inode.attachment().is_some_and(|attachment| !attachment.writable) { Err(Error::ReadOnly) } else { Ok(()) }
}
