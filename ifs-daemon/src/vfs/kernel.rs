//! What the kernel has been told, and taking it back.
//!
//! The kernel caches a name or attributes only under a lease, for at most [`KERNEL_TTL`] and never past the membership
//! lease. It never caches that a name is missing. Pages are dropped when a file is opened or locked, not on a recall,
//! since that would wait behind reads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_proto::{InodeId, Leased, Name};
use rustc_hash::FxHashMap;

use super::Vfs;
use super::open_file::{OpenFile, Pages};
use crate::namespace::{KERNEL_TTL, Stripe, Tick, Watcher};
use crate::runtime::clock::{Instant, sleep, timeout_at};

/// A directory in which taking back a name had to wait gets no cached names for this long.
const CONTENDED_FOR: Duration = Duration::from_secs(10);
const STALLED_AFTER: Duration = Duration::from_millis(100);
/// The kernel rounds timeouts up to its timer tick.
const SLACK: Duration = Duration::from_millis(30);

/// Notifications to the kernel. Dropping pages or a name may block.
pub trait Kernel: Send + Sync {
    fn is_mounted(&self) -> bool;
    /// Returns whether the kernel had the inode.
    fn drop_attributes(&self, inode: InodeId) -> bool;
    /// From `offset` on; a `len` of 0 is to the end. Writes dirty pages back first.
    fn drop_pages(&self, inode: InodeId, offset: u64, len: u64);
    fn drop_name(&self, dir: InodeId, name: &[u8]);
}

/// Kept small: the kernel may know millions of inodes.
struct Known {
    pages: Pages,
    /// Hundredths of a second since the start.
    trusted_until: u32,
    lookups: u32,
}

#[derive(Default)]
pub struct Told {
    known: FxHashMap<InodeId, Known>,
    /// Known inodes that can be in use without being open here: directories, FIFOs and the like.
    special: rustc_hash::FxHashSet<InodeId>,
    pub open: FxHashMap<InodeId, (Arc<OpenFile>, u32)>,
    contended: FxHashMap<InodeId, Instant>,
    trusted_until: u32,
}

impl Told {
    pub fn pages(&self, id: InodeId) -> Pages {
        self.known.get(&id).map_or(Pages::NONE, |known| known.pages)
    }

    pub fn set_pages(&mut self, id: InodeId, pages: Pages) {
        self.known.get_mut(&id).into_iter().for_each(|known| known.pages = pages);
    }

    pub fn shrink(&mut self) {
        self.contended.retain(|_, since| since.elapsed() < CONTENDED_FOR);
        if self.known.capacity() > 4 * self.known.len() + 4096 {
            self.known.shrink_to_fit();
            self.special.shrink_to_fit();
        }
    }
}

/// A name that a reply gives the kernel.
pub struct Naming<'a> {
    pub dir: InodeId,
    pub name: &'a [u8],
    /// Whether this node will hear when it changes.
    pub watched: bool,
}

impl Vfs {
    fn instant(&self, centiseconds: u32) -> Instant {
        self.started + Duration::from_millis(10 * u64::from(centiseconds))
    }

    /// Notes what the kernel is about to be told, and sets how long it may keep that. A recall that came after `begun`
    /// may have missed this reply, which then must not be kept at all.
    pub(super) fn vouch(&self, begun: Tick, attr: &mut super::Attr, naming: Option<Naming>) {
        let (routing, now) = (self.cluster.routing(), self.started.elapsed());
        let ttl = if routing.may_cache() {
            KERNEL_TTL.min(self.cluster.lease_left().saturating_sub(SLACK))
        } else {
            Duration::ZERO
        };
        let until = ((now + ttl + SLACK).as_millis() / 10) as u32;
        let unchanged = |stripe| self.namespace.unchanged_since(stripe, begun);
        let mut told = self.told.lock();
        attr.ttl = if attr.watched && unchanged(Stripe::inode(attr.id)) { ttl } else { Duration::ZERO };
        if let Some(Naming { dir, name, watched }) = naming {
            let keeps = watched && unchanged(Stripe::name(dir, name)) && !told.contended.contains_key(&dir);
            attr.name_ttl = if keeps { ttl } else { Duration::ZERO };
            let known = told.known.entry(attr.id).or_insert(Known { pages: Pages::NONE, trusted_until: 0, lookups: 0 });
            known.lookups = known.lookups.wrapping_add(1);
            if attr.mode & libc::S_IFMT != libc::S_IFREG {
                told.special.insert(attr.id);
            }
        }
        told.known.get_mut(&attr.id).into_iter().for_each(|known| known.trusted_until = known.trusted_until.max(until));
        told.trusted_until = told.trusted_until.max(until);
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        let mut told = self.told.lock();
        let Some(known) = told.known.get_mut(&id) else { return };
        known.lookups = known.lookups.wrapping_sub(lookups as u32);
        if known.lookups == 0 {
            told.known.remove(&id);
            told.special.remove(&id);
        }
    }

    /// Until when the kernel trusts what it has of the inode, if it has any.
    fn trusted(&self, id: InodeId) -> Option<Instant> {
        let told = self.told.lock();
        let until = if id == InodeId::ROOT {
            Some(told.trusted_until)
        } else {
            told.known.get(&id).map(|known| known.trusted_until)
        };
        until.map(|until| self.instant(until))
    }

    /// A reply may be on its way to becoming an inode; a notification that overtakes it would be lost.
    async fn drop_attributes(&self, kernel: &dyn Kernel, id: InodeId) {
        while self.trusted(id).is_some_and(|until| Instant::now() < until) && !kernel.drop_attributes(id) {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Dropping a name waits for its directory's lock, whose holder may be waiting for another node that is waiting for
    /// this one. So this ends at the notification or at the name's timeout, whichever is first.
    async fn drop_names(&self, kernel: Arc<dyn Kernel>, names: Vec<(InodeId, Name)>, until: Instant) {
        let dirs: Vec<_> = names.iter().map(|name| name.0).collect();
        let mut dropped = self
            .cluster
            .runtime
            .jobs
            .blocking("vfs.drop_names", move || names.iter().for_each(|(dir, name)| kernel.drop_name(*dir, name)));
        let stalled = until.min(Instant::now() + STALLED_AFTER);
        if timeout_at(stalled, &mut dropped).await.is_err() && stalled < until {
            self.told.lock().contended.extend(dirs.into_iter().map(|dir| (dir, Instant::now())));
            let _ = timeout_at(until, dropped).await;
        }
    }

    /// Starts at once.
    pub(super) fn drop_pages(&self, id: InodeId, offset: u64, len: u64) -> impl Future<Output = ()> + use<> {
        let kernel = self.kernel.get().cloned();
        self.cluster
            .runtime
            .jobs
            .blocking("vfs.drop_pages", move || kernel.map(|kernel| kernel.drop_pages(id, offset, len)))
            .map(drop)
    }
}

impl Watcher for Vfs {
    /// A path that has just been looked up may be opened next, after the file has been replaced.
    fn in_use(&self, inode: InodeId) -> bool {
        self.is_anchored(inode) || self.trusted(inode).is_some_and(|until| Instant::now() < until + KERNEL_TTL)
    }

    fn is_anchored(&self, inode: InodeId) -> bool {
        let told = self.told.lock();
        told.open.contains_key(&inode) || told.special.contains(&inode)
    }

    fn open_inodes(&self) -> Vec<InodeId> {
        self.told.lock().open.keys().copied().collect()
    }

    fn invalidate<'a>(&'a self, keys: &'a [Leased]) -> BoxFuture<'a, ()> {
        async move {
            let Some(kernel) = self.kernel.get() else { return };
            let (mut names, mut until) = (Vec::new(), self.started);
            for key in keys {
                match key {
                    Leased::Inode(id) => self.drop_attributes(&**kernel, *id).await,
                    Leased::Part(part) => self.drop_attributes(&**kernel, part.dir).await,
                    Leased::Entry(part, name, id) => {
                        let Some(trusted) = self.trusted(*id) else { continue };
                        until = until.max(trusted);
                        names.push((part.dir, name.clone()));
                    }
                }
            }
            if !names.is_empty() {
                self.drop_names(kernel.clone(), names, until).await;
            }
        }
        .boxed()
    }

    fn trusted_until(&self) -> Instant {
        self.instant(self.told.lock().trusted_until)
    }
}
