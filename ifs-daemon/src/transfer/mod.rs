//! File bytes: writing them to stores, fetching and caching them, and keeping the right number of copies.
//!
//! Published bytes never change, so a copy is never out of date; it can only be unwanted.

mod backing;
mod compact;
mod copies;
mod draft;
mod fetch;
mod read;
mod repair;
mod space;
mod swarms;

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::messages::{Free, Intend, Put, Reclaim, Rehint, Repair, Usage};
use ifs_proto::{ChunkId, Epoch, InodeId, NodeId, Phase, Routing};
use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::namespace::Namespace;
use crate::runtime::clock::{Instant, Pause};
use crate::runtime::{BlockingCalls, Flights, Queue};
use crate::stats::{Counter, Stats};
use crate::store::{Chunk, Keep, Store};
pub use backing::SourceFiles;
pub use copies::lost_bytes;
pub use draft::Draft;
pub use fetch::Way;
pub use read::{Ahead, Cursor};
use swarms::Swarms;

const TICK: Duration = Duration::from_millis(500);

pub struct Transfer {
    pub cluster: Arc<Cluster>,
    pub namespace: Arc<Namespace>,
    pub store: Arc<Store>,
    pub stats: Arc<Stats>,
    /// Keeps unreferenced segments in their stores, for a checkpoint that still reads them.
    pub frees_paused: Pause,

    fetches: Flights<ChunkId, Chunk>,
    blocks: Flights<ChunkId, Vec<Chunk>>,
    recent: Mutex<VecDeque<(ChunkId, Chunk, Instant)>>,
    swarms: Swarms,
    /// Fetches under way, and when their time was last counted.
    fetching: Mutex<(u32, Instant)>,
    /// The last small file fetched, and how many came with it.
    small_scan: Mutex<(InodeId, usize)>,
    source_files: OnceLock<Weak<dyn SourceFiles>>,
    pack_reads: BlockingCalls,

    segments_made: Counter,
    /// The last peer that took what this node had no room for.
    spilled_to: Mutex<NodeId>,
    compactions: Flights<InodeId, ()>,
    repairs: Flights<InodeId, ()>,
    /// Files being repaired, or that could not be; and the phase in which all were last looked at.
    short: Mutex<BTreeSet<InodeId>>,
    surveyed: Mutex<Epoch>,
    repair_later: Queue<InodeId>,
    /// Bytes loaded from a checkpoint that the pool's usage may not show yet.
    loaded_lately: Mutex<u64>,
    unannounced: Queue<InodeId>,
    /// Files of which this store has chunks that their records do not account for.
    doubtful: Queue<InodeId>,
    announcing: tokio::sync::Mutex<()>,
    freeing: tokio::sync::Mutex<()>,
}

impl Transfer {
    pub fn start(namespace: Arc<Namespace>, store: Arc<Store>, stats: Arc<Stats>) -> Arc<Self> {
        let jobs = &namespace.cluster.runtime.jobs.clone();
        let transfer = Arc::new(Self {
            cluster: namespace.cluster.clone(),
            namespace,
            store,
            stats,
            frees_paused: Pause::default(),
            fetches: Flights::new(jobs, "transfer.fetch"),
            blocks: Flights::new(jobs, "transfer.read_backing"),
            recent: Mutex::default(),
            swarms: Swarms::default(),
            fetching: Mutex::new((0, Instant::now())),
            small_scan: Mutex::default(),
            source_files: OnceLock::new(),
            pack_reads: BlockingCalls::new(jobs, "transfer.read_pack"),
            segments_made: Counter::default(),
            spilled_to: Mutex::default(),
            compactions: Flights::new(jobs, "transfer.compact"),
            repairs: Flights::new(jobs, "transfer.repair_file"),
            short: Mutex::default(),
            surveyed: Mutex::default(),
            repair_later: Queue::default(),
            loaded_lately: Mutex::default(),
            unannounced: Queue::default(),
            doubtful: Queue::default(),
            announcing: Default::default(),
            freeing: Default::default(),
        });
        transfer.answer_peers();
        jobs.spawn("transfer.repair", transfer.clone().keep_repairing());
        jobs.spawn("transfer.free_garbage", transfer.clone().keep_freeing());
        jobs.spawn("transfer.scrub", transfer.clone().keep_resolving_doubts());
        jobs.spawn("transfer.announce_copies", transfer.clone().keep_announcing());
        jobs.spawn("transfer.maintain", transfer.clone().tidy());
        transfer
    }

    fn answer_peers(self: &Arc<Self>) {
        let cluster = &self.cluster;
        cluster.on_bulk(self, |this, from, fetch, _| async move { this.serve_fetch(from, fetch).await });
        cluster.on_bulk::<_, ifs_proto::messages::FetchMany, _>(self, |this, _, many, _| async move {
            Ok(this.serve_many(many))
        });
        cluster.on_bulk(self, |this, _, Put { chunk, sum, tier }, bytes| async move {
            match sum {
                Some(sum) => this.store.put(chunk, &Chunk::checked(bytes, sum)?.bytes, sum, Keep::Held, tier)?,
                None => this.store.reserve(chunk, tier)?,
            }
            Ok(((), Bytes::new()))
        });
        cluster.on(self, |this, from, Intend { chunk }| async move {
            Ok(this.swarms.enrol(chunk, from, 0).unwrap_or_default())
        });
        cluster.on(self, |this, _, Free { segments }| this.free(segments));
        cluster.on(self, |this, _, hold| async move { this.hold(hold).await });
        cluster.on(self, |this, _, Repair { inode }| async move {
            this.repair(inode).await?;
            this.namespace.slots.backed_up().await
        });
        cluster.on(self, |this, _, Reclaim {}| async move {
            this.reclaim().await;
            Ok(())
        });
        cluster.on(self, |this, _, Rehint { inode }| async move { this.rehint(inode).await });
        cluster.on(self, |this, _, prefetch| async move { this.prefetch(prefetch).await });
    }

    /// This layer's work in the phase. No other node waits for it.
    pub async fn work(&self, routing: &Routing) {
        if routing.view.phase == Phase::Steady {
            self.survey().await;
            if let Err(error) = self.scrub().await {
                tracing::info!(%error, "cannot check the store against the records");
            }
        }
    }

    async fn tidy(self: Arc<Self>) {
        let mut fetched = 0;
        for round in 0u64.. {
            self.cluster.runtime.tick(TICK).await;
            self.swarms.expire();
            let now = self.stats.remote_read_bytes.get() + self.stats.global_read_bytes.get();
            if std::mem::replace(&mut fetched, now) == now {
                self.recent.lock().clear();
            }
            let losses = self.store.take_losses();
            losses.evicted.into_iter().for_each(|id| self.unannounced.push(id));
            if !losses.damaged.is_empty() {
                self.cluster.runtime.jobs.spawn("transfer.replace_damaged", self.clone().heal(losses.damaged));
            }
            if round % 4 == 0 {
                self.repair_later.take().into_iter().for_each(|id| self.namespace.owner.chores.repairs.push(id));
                *self.loaded_lately.lock() /= 4;
            }
            // About half of the table is the backup of another node's.
            let inodes = {
                let state = self.namespace.slots.lock();
                state.table.inodes.len() / state.routing.view.ring.len().clamp(1, 2)
            };
            self.cluster.usage.lock().own = Usage { used_bytes: self.store.used_bytes(), inodes: inodes as u64 };
        }
    }
}
