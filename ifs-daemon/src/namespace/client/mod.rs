//! The client's side of the namespace, which reads and changes any record in the pool.
//!
//! A read is answered from this node's own table, else from its cache, else by the record's owner under a lease. A
//! change is sent to the owner as a list of steps. This side also answers recalls, by dropping what it and the kernel
//! have cached.

mod at_hand;
mod cache;
mod names;
mod reads;
mod release;
mod scratch;
mod split;
mod transact;
mod unlisted;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use ifs_proto::messages::{Found, Recall};
use ifs_proto::{Error, InodeId, Leased, Phase, RequestId, Result, Routing, SlotId};
use parking_lot::Mutex;

use super::owner::{LocalCache, Owner};
use crate::cluster::Cluster;
use crate::runtime::SharedLock;
use crate::runtime::clock::{Instant, sleep_until};
use crate::slots::Slots;
pub use cache::{Bucket, Sequence};
use cache::{Cache, Invalidations};
pub use names::{RenameMode, Template, check_name, dissolve};
pub use scratch::ScratchRule;

/// The longest that the kernel caches a name or attributes.
pub const KERNEL_TTL: Duration = Duration::from_secs(1);

/// The layer above, which has files open and a kernel that caches.
pub trait KernelView: Send + Sync {
    /// Tells whether the inode is open, or may be about to be.
    fn in_use(&self, inode: InodeId) -> bool;
    /// Tells whether the inode is open, or is no regular file. Programs could then notice if the kernel dropped its
    /// name.
    fn is_open_or_special(&self, inode: InodeId) -> bool;
    fn open_inodes(&self) -> Vec<InodeId>;
    /// Returns when the kernel no longer uses what it has cached of these.
    fn invalidate<'a>(&'a self, keys: &'a [Leased]) -> BoxFuture<'a, ()>;
    /// Returns the time by which all that the kernel has cached will have expired.
    fn cached_until(&self) -> Instant;
}

/// What the layers above use for names, inodes and locks.
pub struct Namespace {
    pub cluster: Arc<Cluster>,
    pub slots: Arc<Slots>,
    pub owner: Arc<Owner>,
    this: Weak<Self>,
    kernel_view: OnceLock<Weak<dyn KernelView>>,
    sequence: AtomicU64,
    cache: SharedLock<Cache>,
    /// When other nodes' changes were last recalled from here. The kernel orders this node's own changes itself.
    recalled: Invalidations,
    /// The requests that may still be sent again. Owners must remember their outcomes.
    pending: Mutex<BTreeSet<RequestId>>,
    compiled: Mutex<scratch::Compiled>,
}

impl Namespace {
    pub fn start(slots: Arc<Slots>) -> Arc<Self> {
        let namespace = Arc::new_cyclic(|this: &Weak<Self>| Self {
            cluster: slots.cluster.clone(),
            owner: Owner::start(slots.clone(), this.clone()),
            slots,
            this: this.clone(),
            kernel_view: OnceLock::new(),
            sequence: AtomicU64::new(1),
            cache: SharedLock::default(),
            recalled: Invalidations::default(),
            pending: Mutex::default(),
            compiled: Mutex::default(),
        });
        let (cluster, ns) = (&namespace.cluster, &namespace);
        cluster.on(
            ns,
            |ns, _, Recall { changed, unchanged }| async move { Ok(ns.invalidate(&changed, &unchanged).await) },
        );
        cluster.runtime.jobs.spawn("namespace.watch_cache", ns.clone().release_loop());
        cluster.runtime.jobs.spawn("namespace.split_directories", ns.clone().split_crowded());
        cluster.runtime.jobs.spawn("namespace.forward_times", ns.clone().forward_times());
        namespace
    }

    pub fn set_kernel_view(&self, kernel_view: Weak<dyn KernelView>) {
        self.kernel_view.get_or_init(|| kernel_view);
    }

    pub fn lock_waits(&self) -> Duration {
        self.cache.waited()
    }

    fn kernel_view(&self) -> Option<Arc<dyn KernelView>> {
        self.kernel_view.get()?.upgrade()
    }

    /// Returns a number that orders this node's requests and the recalls that it receives.
    fn next_sequence(&self) -> Sequence {
        Sequence(self.sequence.fetch_add(1, SeqCst))
    }

    /// Marks the start of a call whose reply the kernel may cache. One that begins while slots move may get its leases
    /// from their old owners, so nothing counts as unchanged since then.
    pub fn begin_call(&self) -> Sequence {
        let now = self.next_sequence();
        if self.cluster.routing().may_cache() { now } else { Sequence(0) }
    }

    /// Tells whether no other node has changed anything in the bucket since `begun`, as far as this one has been told.
    pub fn unchanged_since(&self, bucket: Bucket, begun: Sequence) -> bool {
        self.recalled.clear_since(bucket, begun)
    }

    /// Tells whether a reply about `slot`, asked for under `earlier`, came with leases that still hold.
    fn may_keep(&self, earlier: &Routing, slot: SlotId) -> bool {
        earlier.may_cache() && !earlier.serves(slot) && self.cluster.routing().may_cache()
    }

    /// Notes the inodes in a reply that are unlinked or may be about to be, to give their leases back once they are
    /// closed. The owner frees them only then.
    fn pin_orphans(&self, cache: &mut Cache, found: &Found) {
        let routing = self.cluster.routing();
        cache.pins.extend(
            found
                .inodes
                .iter()
                .filter(|(id, inode)| (inode.links == 0 || found.uncached) && !routing.serves(id.slot()))
                .map(|found| found.0),
        );
    }

    /// Drops things from this node's cache and kernel. Returns the inodes whose leases it keeps.
    async fn invalidate(&self, changed: &[Leased], unchanged: &[Leased]) -> Vec<InodeId> {
        let (kernel_view, routing) = (self.kernel_view(), self.cluster.routing());
        let (mut kept, mut dropped) = (Vec::new(), changed.to_vec());
        {
            let (mut cache, now) = (self.cache.lock(), self.next_sequence());
            for key in unchanged {
                match key.inode().filter(|&inode| {
                    kernel_view.as_ref().is_some_and(|kernel_view| kernel_view.is_open_or_special(inode))
                }) {
                    Some(anchored) => kept.push(anchored),
                    None => dropped.push(key.clone()),
                }
            }
            for key in &dropped {
                cache.outdate(key, now);
                self.recalled.set(Bucket::of(key), now);
            }
            // Use is checked after the cache has dropped them, so an open that this check misses has to ask the owner.
            for key in changed {
                if let Leased::Inode(id) = *key
                    && !routing.serves(id.slot())
                    && self.in_use(id)
                {
                    cache.pins.insert(id);
                    kept.push(id);
                }
            }
        }
        if let Some(kernel_view) = kernel_view {
            kernel_view.invalidate(&dropped).await;
        }
        kept
    }

    /// Does this layer's part in the phase: it empties the caches before a move, and tells the new owners of open files
    /// after it.
    pub async fn run_phase(&self, routing: &Routing) -> Result<()> {
        self.owner.follow_view();
        match (routing.view.phase, self.kernel_view()) {
            (Phase::Quiet, kernel_view) => {
                {
                    let (mut cache, now) = (self.cache.lock(), self.next_sequence());
                    cache.clear(now);
                    self.recalled.set_all(now);
                }
                sleep_until(kernel_view.map_or_else(Instant::now, |kernel_view| kernel_view.cached_until())).await;
            }
            (Phase::Reassert, Some(kernel_view)) => {
                let open = kernel_view.open_inodes().into_iter().filter(|inode| !routing.serves(inode.slot()));
                let pins: Vec<_> = open.map(|inode| self.fresh_inode(inode)).collect();
                let pinned: Vec<_> = stream::iter(pins).buffer_unordered(64).collect().await;
                pinned.into_iter().filter_map(Result::err).find(|error| *error != Error::Stale).map_or(Ok(()), Err)?;
            }
            _ => {}
        }
        Ok(())
    }
}

impl LocalCache for Namespace {
    fn in_use(&self, inode: InodeId) -> bool {
        self.kernel_view().is_some_and(|kernel_view| kernel_view.in_use(inode))
    }

    fn drop_changed<'a>(&'a self, changed: &'a [Leased]) -> BoxFuture<'a, Vec<InodeId>> {
        Box::pin(self.invalidate(changed, &[]))
    }
}
