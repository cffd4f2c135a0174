//! Names, inodes and locks: both the owner's side, for this node's slots, and the client's, for everyone's.
//!
//! Locks are taken in this order: the table, the leases, the cache, then whatever the [`Watcher`] takes.

mod cache;
mod chores;
mod leases;
mod machine;
mod names;
mod origin;
mod reads;
mod recall;
mod server;
mod split;
mod transact;
mod unlisted;
mod update;
mod upkeep;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use ifs_proto::messages::{Blocker, Found, Read, Recall, Release, Resolve, Transact, Whereabouts};
use ifs_proto::{Error, InodeId, Leased, NodeId, Phase, RequestId, Result, Routing, SlotId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::cluster::Cluster;
use crate::runtime::clock::{Instant, Pause, sleep_until};
use crate::slots::Slots;
use cache::{Cache, Marks};
pub use cache::{Stripe, Tick};
pub use chores::{Chores, file_needs_repair, needs_repair, wanted_copies};
use leases::Leases;
pub use names::{RenameMode, Template, check_name, dissolve};

/// The longest that the kernel caches a name or attributes.
pub const KERNEL_TTL: Duration = Duration::from_secs(1);

/// The layer above, which has files open and a kernel that caches.
pub trait Watcher: Send + Sync {
    /// Whether the inode is open, or may be about to be.
    fn in_use(&self, inode: InodeId) -> bool;
    /// Whether dropping the inode's name from the kernel would show: it is open, or a directory.
    fn is_anchored(&self, inode: InodeId) -> bool;
    fn open_inodes(&self) -> Vec<InodeId>;
    /// Ends when the kernel no longer trusts what it has of these.
    fn invalidate<'a>(&'a self, keys: &'a [Leased]) -> BoxFuture<'a, ()>;
    /// When all that the kernel has been told runs out.
    fn trusted_until(&self) -> Instant;
}

pub struct Namespace {
    pub cluster: Arc<Cluster>,
    pub slots: Arc<Slots>,
    pub chores: Chores,
    /// Holds back new changes. Those that are prepared already run to their end.
    pub changes_paused: Pause,
    this: Weak<Self>,
    watcher: OnceLock<Weak<dyn Watcher>>,

    leases: Mutex<Leases>,
    /// Entries whose recall is under way, once for each change that waits for it.
    recalling: Mutex<Vec<Leased>>,
    /// For each sender, the serial below which its requests are refused.
    floors: Mutex<FxHashMap<NodeId, u64>>,
    /// An intent or a lock has gone.
    unblocked: Notify,

    ticks: AtomicU64,
    cache: Mutex<Cache>,
    /// Changes by other nodes only. The kernel orders this node's own changes itself.
    recalled: Marks,
    pending: Mutex<BTreeSet<RequestId>>,
}

impl Namespace {
    pub fn start(slots: Arc<Slots>) -> Arc<Self> {
        let namespace = Arc::new_cyclic(|this| Self {
            cluster: slots.cluster.clone(),
            slots,
            chores: Chores::default(),
            changes_paused: Pause::default(),
            this: this.clone(),
            watcher: OnceLock::new(),
            leases: Mutex::default(),
            recalling: Mutex::default(),
            floors: Mutex::default(),
            unblocked: Notify::new(),
            ticks: AtomicU64::new(1),
            cache: Mutex::default(),
            recalled: Marks::default(),
            pending: Mutex::default(),
        });
        let (cluster, ns) = (&namespace.cluster, &namespace);
        cluster.on(ns, |ns, node, Read { serial, query }| async move {
            ns.answer(RequestId { node, serial }, &query).await
        });
        cluster
            .on(ns, |ns, _, Transact { id, floor, action }| async move { ns.execute(id, Some(floor), &action).await });
        cluster.on(ns, |ns, _, Resolve { id, decider }| async move { ns.resolve(id, decider).await });
        cluster.on(
            ns,
            |ns, _, Recall { changed, unchanged }| async move { Ok(ns.invalidate(&changed, &unchanged).await) },
        );
        cluster.on(ns, |ns, node, Release { serial, leases }| async move {
            let mut held = ns.leases.lock();
            leases.iter().for_each(|key| held.release(key, node, serial));
            ns.chores.orphaned.push(());
            Ok(())
        });
        cluster.on(ns, |ns, _, Blocker { inode, wanted, wait_ms }| async move {
            ns.blocker(inode, wanted, Duration::from_millis(wait_ms)).await
        });
        cluster.on(ns, |ns, _, Whereabouts { inodes }| async move {
            let holdings = ns.holdings(&inodes).await?;
            ns.slots.backed_up().await.map(|()| holdings)
        });
        cluster.runtime.jobs.spawn("namespace.reap_orphans", ns.clone().reap_orphans());
        cluster.runtime.jobs.spawn("namespace.maintain", ns.clone().tidy());
        cluster.runtime.jobs.spawn("namespace.split_directories", ns.clone().split_crowded());
        cluster.runtime.jobs.spawn("namespace.forward_times", ns.clone().forward_times());
        namespace
    }

    pub fn set_watcher(&self, watcher: Weak<dyn Watcher>) {
        self.watcher.get_or_init(|| watcher);
    }

    fn watcher(&self) -> Option<Arc<dyn Watcher>> {
        self.watcher.get()?.upgrade()
    }

    pub fn in_use(&self, inode: InodeId) -> bool {
        self.watcher().is_some_and(|watcher| watcher.in_use(inode))
    }

    /// Whether any node may have the inode open. Only its owner can tell.
    pub fn in_use_anywhere(&self, inode: InodeId) -> bool {
        self.leases.lock().holders(&Leased::Inode(inode)).next().is_some() || self.in_use(inode)
    }

    /// Waits until the changes across nodes that are prepared here now have been decided.
    pub async fn settled(&self) -> Result<()> {
        let served = || {
            let state = self.slots.lock();
            state.table.intents.keys().copied().filter(|key| state.routing.serves(key.1)).collect::<Vec<_>>()
        };
        let prepared = served();
        self.cluster
            .retry(|| async {
                if served().iter().any(|key| prepared.contains(key)) { Err(Error::Conflict) } else { Ok(()) }
            })
            .await
    }

    pub fn tick(&self) -> Tick {
        Tick(self.ticks.fetch_add(1, SeqCst))
    }

    /// Whether no other node has changed the thing since `begun`, as far as this one has been told.
    pub fn unchanged_since(&self, stripe: Stripe, begun: Tick) -> bool {
        self.recalled.clear_since(stripe, begun)
    }

    /// Whether a reply about `slot`, asked for under `earlier`, came with leases that still hold.
    fn may_keep(&self, earlier: &Routing, slot: SlotId) -> bool {
        earlier.may_cache() && !earlier.serves(slot) && self.cluster.routing().may_cache()
    }

    /// The owner frees an orphan only when every lease on it has been given back.
    fn pin_orphans(&self, cache: &mut Cache, found: &Found) {
        let routing = self.cluster.routing();
        cache.pins.extend(
            found
                .inodes
                .iter()
                .filter(|(id, inode)| inode.links == 0 && !routing.serves(id.slot()))
                .map(|found| found.0),
        );
    }

    /// Drops things from this node's cache and kernel. Returns the inodes whose leases it keeps.
    async fn invalidate(&self, changed: &[Leased], unchanged: &[Leased]) -> Vec<InodeId> {
        let (watcher, routing) = (self.watcher(), self.cluster.routing());
        let (mut kept, mut dropped) = (Vec::new(), changed.to_vec());
        {
            let (mut cache, now) = (self.cache.lock(), self.tick());
            for key in unchanged {
                match key.inode().filter(|&inode| watcher.as_ref().is_some_and(|watcher| watcher.is_anchored(inode))) {
                    Some(anchored) => kept.push(anchored),
                    None => dropped.push(key.clone()),
                }
            }
            for key in &dropped {
                cache.outdate(key, now);
                self.recalled.set(Stripe::of(key), now);
            }
            // Checked after the cache has dropped them, so an open that this misses asks the owner.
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
        if let Some(watcher) = watcher {
            watcher.invalidate(&dropped).await;
        }
        kept
    }

    /// This layer's work in the phase.
    pub async fn work(&self, routing: &Routing) -> Result<()> {
        drop(self.leases(&self.slots.lock()));
        match (routing.view.phase, self.watcher()) {
            (Phase::Quiet, watcher) => {
                {
                    let (mut cache, now) = (self.cache.lock(), self.tick());
                    cache.clear(now);
                    self.recalled.set_all(now);
                }
                sleep_until(watcher.map_or_else(Instant::now, |watcher| watcher.trusted_until())).await;
            }
            (Phase::Reassert, Some(watcher)) => {
                let open = watcher.open_inodes().into_iter().filter(|inode| !routing.serves(inode.slot()));
                let pins: Vec<_> = open.map(|inode| self.fresh_inode(inode)).collect();
                let pinned: Vec<_> = stream::iter(pins).buffer_unordered(64).collect().await;
                pinned.into_iter().filter_map(Result::err).find(|error| *error != Error::Stale).map_or(Ok(()), Err)?;
            }
            _ => {}
        }
        Ok(())
    }
}
