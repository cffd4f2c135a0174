//! A model of Linux's FUSE client: its caches of names, attributes and pages, and the locks that it holds while it waits
//! for the daemon. It follows `fs/fuse` without `writeback_cache`, and has no mappings.

mod file;
mod paths;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ifs_daemon::Node;
use ifs_daemon::runtime::Job;
use ifs_daemon::vfs::{self, Attr, Vfs};
use ifs_proto::{InodeId, Name, Result};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::Instant;

use crate::chance::{dawdle, one_in};
pub use file::File;

const PAGE_BYTES: u64 = 4096;

pub struct Kernel {
    pub node: Arc<Node>,
    root: Arc<Inode>,
    inodes: Mutex<BTreeMap<InodeId, Weak<Inode>>>,
    /// Orders requests and changes of cached attributes, so that an old reply does not replace newer ones.
    version: AtomicU64,
    /// A rename between two directories holds this.
    renaming: tokio::sync::Mutex<()>,
}

/// The kernel forgets it when the last name, call and descriptor have let go of it.
pub struct Inode {
    id: InodeId,
    vfs: Arc<Vfs>,
    /// `i_rwsem`.
    lock: RwLock<()>,
    /// Stands for the locks of all its pages.
    paging: tokio::sync::Mutex<()>,
    cached: Mutex<Cached>,
}

#[derive(Default)]
struct Cached {
    lookups: u64,
    size: u64,
    attr: Option<(Attr, Instant)>,
    version: u64,
    pages: BTreeMap<u64, Vec<u8>>,
    names: BTreeMap<Name, (Arc<Inode>, Instant)>,
}

impl Drop for Inode {
    fn drop(&mut self) {
        self.vfs.forget(self.id, self.cached.get_mut().lookups);
    }
}

impl Inode {
    fn new(id: InodeId, vfs: &Arc<Vfs>) -> Arc<Self> {
        let (lock, paging, cached) = Default::default();
        Arc::new(Self { id, vfs: vfs.clone(), lock, paging, cached })
    }

    fn take_name(&self, name: &[u8]) -> Option<(Arc<Self>, Instant)> {
        self.cached.lock().names.remove(name)
    }

    fn set_name(&self, name: &[u8], to: (Arc<Self>, Instant)) {
        let _replaced = self.cached.lock().names.insert(name.into(), to);
    }

    async fn drop_pages(&self, offset: u64, len: u64) {
        let (_paging, end) = (self.paging.lock().await, if len == 0 { u64::MAX } else { offset + len });
        self.cached.lock().pages.retain(|&page, _| page + PAGE_BYTES <= offset || page >= end);
    }
}

impl Kernel {
    pub fn mount(node: Arc<Node>) -> Arc<Self> {
        let root = Inode::new(InodeId::ROOT, &node.vfs);
        let inodes = Mutex::new([(InodeId::ROOT, Arc::downgrade(&root))].into());
        let kernel = Arc::new(Self { node, root, inodes, version: AtomicU64::new(1), renaming: Default::default() });
        kernel.node.vfs.set_kernel(Arc::new(Notifier(Arc::downgrade(&kernel), kernel.node.runtime.jobs.clone())));
        if one_in(2) {
            kernel.node.vfs.allow_direct_maps();
        }
        kernel
    }

    /// Drops all names that are cached, as a lack of memory would.
    pub fn shrink(&self) {
        self.inodes.lock().retain(|_, inode| inode.strong_count() > 0);
        let inodes = Vec::from_iter(self.inodes.lock().values().filter_map(Weak::upgrade));
        let _names = Vec::from_iter(inodes.iter().map(|inode| std::mem::take(&mut inode.cached.lock().names)));
    }

    /// Has the daemon answer a request. The reply takes a moment to reach the caller, so a notification can overtake it.
    async fn ask<T, F>(&self, request: impl FnOnce(Arc<Vfs>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let reply = self.node.runtime.jobs.spawn("fuse.request", request(self.node.vfs.clone())).await;
        dawdle(if one_in(10) { 3 } else { 0 }).await;
        reply?
    }

    fn known(&self, id: InodeId) -> Option<Arc<Inode>> {
        self.inodes.lock().get(&id)?.upgrade()
    }

    fn tick(&self) -> u64 {
        self.version.fetch_add(1, Relaxed)
    }

    fn outdate(&self, inode: &Inode) {
        let mut cached = inode.cached.lock();
        (cached.attr, cached.version) = (None, self.tick());
    }

    /// Keeps the attributes from a request that began at `asked`. A change of the size drops all pages.
    async fn keep_attr(&self, inode: &Inode, attr: Attr, asked: u64) {
        let is_resized = {
            let mut cached = inode.cached.lock();
            if cached.version > asked {
                return;
            }
            (cached.attr, cached.version) = (Some((attr, Instant::now() + attr.ttl)), self.tick());
            std::mem::replace(&mut cached.size, attr.size) != attr.size
        };
        if is_resized {
            inode.drop_pages(0, 0).await;
        }
    }

    /// Takes in a reply that gives a name.
    async fn keep_entry(&self, dir: &Inode, name: &[u8], attr: Attr, asked: u64) -> Arc<Inode> {
        let inode = self.known(attr.id).unwrap_or_else(|| Inode::new(attr.id, &self.node.vfs));
        self.inodes.lock().insert(attr.id, Arc::downgrade(&inode));
        inode.cached.lock().lookups += 1;
        dir.set_name(name, (inode.clone(), Instant::now() + attr.name_ttl));
        self.keep_attr(&inode, attr, asked).await;
        inode
    }

    async fn attr(&self, inode: &Inode) -> Result<Attr> {
        if let Some((attr, _)) = inode.cached.lock().attr.filter(|attr| Instant::now() < attr.1) {
            return Ok(attr);
        }
        let (id, asked) = (inode.id, self.tick());
        let attr = self.ask(|vfs| async move { vfs.getattr(id).await }).await?;
        self.keep_attr(inode, attr, asked).await;
        Ok(attr)
    }
}

struct Notifier(Weak<Kernel>, ifs_daemon::runtime::JobSupervisor);

impl Notifier {
    fn known(&self, id: InodeId) -> Option<Arc<Inode>> {
        self.0.upgrade()?.known(id)
    }
}

impl vfs::Kernel for Notifier {
    fn is_mounted(&self) -> bool {
        true
    }

    fn drop_attributes(&self, id: InodeId) -> bool {
        self.0.upgrade().zip(self.known(id)).map(|(kernel, inode)| kernel.outdate(&inode)).is_some()
    }

    fn raise_size(&self, id: InodeId, size: u64, _: u8) -> Job<()> {
        if let Some(inode) = self.known(id) {
            let mut cached = inode.cached.lock();
            cached.size = cached.size.max(size);
        }
        self.drop_pages(id, size - 1, 1)
    }

    fn drop_pages(&self, id: InodeId, offset: u64, len: u64) -> Job<()> {
        let known = self.0.upgrade().zip(self.known(id));
        self.1.spawn("fuse.drop_pages", async move {
            dawdle(1).await;
            if let Some((kernel, inode)) = known {
                kernel.outdate(&inode);
                inode.drop_pages(offset, len).await;
            }
        })
    }

    fn drop_names(&self, names: Vec<(InodeId, Name)>) -> Job<()> {
        let kernel = self.0.clone();
        self.1.spawn("fuse.drop_names", async move {
            dawdle(1).await;
            for (dir, name) in names {
                if let Some(dir) = kernel.upgrade().and_then(|kernel| kernel.known(dir)) {
                    let _alone = dir.lock.write().await;
                    dir.take_name(&name);
                }
            }
        })
    }
}
