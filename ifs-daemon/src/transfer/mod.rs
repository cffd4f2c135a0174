//! File bytes: writing them to stores, fetching and caching them, and keeping the right number of copies.
//!
//! Published bytes never change, so a copy is never out of date; it can only be unwanted.

mod backing;
mod compact;
mod copies;
mod cursor;
mod damage;
mod fetch;
mod parts;
mod read;
mod reader_groups;
mod repair;
mod room;
mod space;
mod unpublished;
mod write_buffer;

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::messages::{
    Alive, Fetch, FetchMany, FetchPart, Free, Hold, JoinReaders, Prefetch, Put, Rehint, Repair, Usage,
};
use ifs_proto::{ChunkId, Epoch, InodeId, NodeId, Phase, Routing};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::cluster::Cluster;
use crate::namespace::Namespace;
use crate::runtime::clock::{Instant, Pause};
use crate::runtime::{BlockingCalls, Queue, SingleFlight};
use crate::stats::{Counter, Stats};
use crate::store::{Chunk, Retention, Store};
pub use backing::SourceFiles;
pub use copies::lost_bytes;
pub use cursor::{Ahead, Cursor};
pub use fetch::FetchPath;
use reader_groups::ReaderGroups;
pub use write_buffer::WriteBuffer;

const TICK: Duration = Duration::from_millis(500);

pub struct Transfer {
    pub cluster: Arc<Cluster>,
    pub namespace: Arc<Namespace>,
    pub store: Arc<Store>,
    pub stats: Arc<Stats>,
    /// While this is on, segments that no file names stay in their stores, for a checkpoint that still reads them.
    pub frees_paused: Pause,

    fetches: SingleFlight<ChunkId, Chunk>,
    blocks: SingleFlight<ChunkId, Vec<Chunk>>,
    /// Chunks that have just arrived, oldest first, for the read that is about to want them.
    recent: Mutex<VecDeque<(ChunkId, Chunk, Instant)>>,
    /// Has a permit taken for each chunk that is about to be cached.
    caching: Arc<Semaphore>,
    /// The last few chunks of which only a part was wanted.
    parted: Mutex<VecDeque<(ChunkId, Bytes)>>,
    reader_groups: ReaderGroups,
    /// Fetches under way, and when their time was last counted.
    fetching: Mutex<(u32, Instant)>,
    /// The last small file fetched, and how many came with it.
    small_scan: Mutex<(InodeId, usize)>,
    source_files: OnceLock<Weak<dyn SourceFiles>>,
    pack_reads: BlockingCalls,

    segments_made: Counter,
    /// The last peer that took what this node had no room for.
    spilled_to: Mutex<NodeId>,
    compactions: SingleFlight<InodeId, ()>,
    repairs: SingleFlight<InodeId, ()>,
    /// Files that are being repaired, or that could not be.
    under_replicated: Mutex<BTreeSet<InodeId>>,
    /// The epoch at which the phase began in which all files were last checked for missing copies.
    scanned_in: Mutex<Epoch>,
    repair_later: Queue<InodeId>,
    /// Bytes loaded from a checkpoint that the pool's usage may not show yet.
    loaded_lately: Mutex<u64>,
    /// Files whose owners have not been told yet what this store has cached of them.
    unannounced: Queue<InodeId>,
    /// Files of which this store has chunks that their records do not account for.
    unaccounted: Queue<InodeId>,
    announcing: tokio::sync::Mutex<()>,
    /// Held during a pass over the garbage.
    freeing: tokio::sync::Mutex<()>,
    /// The files of which that pass may be freeing a copy that was one too many.
    losing_copies: Mutex<BTreeSet<InodeId>>,
    room: room::Room,
    unpublished: unpublished::Unpublished,
    /// The jobs that are looking for chunks that this store lacks, or replacing them.
    unsettled_damage: tokio::sync::watch::Sender<u32>,
    /// How long a chunk has lately taken to come from another node.
    usual_fetch: Mutex<Duration>,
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
            fetches: SingleFlight::new(jobs, "transfer.fetch"),
            blocks: SingleFlight::new(jobs, "transfer.read_backing"),
            recent: Mutex::default(),
            caching: Arc::new(Semaphore::new(fetch::CACHING_CHUNKS as usize)),
            parted: Mutex::default(),
            reader_groups: ReaderGroups::default(),
            fetching: Mutex::new((0, Instant::now())),
            small_scan: Mutex::default(),
            source_files: OnceLock::new(),
            pack_reads: BlockingCalls::new(jobs, "transfer.read_pack"),
            segments_made: Counter::default(),
            spilled_to: Mutex::default(),
            compactions: SingleFlight::new(jobs, "transfer.compact"),
            repairs: SingleFlight::new(jobs, "transfer.repair_file"),
            under_replicated: Mutex::default(),
            scanned_in: Mutex::default(),
            repair_later: Queue::default(),
            loaded_lately: Mutex::default(),
            unannounced: Queue::default(),
            unaccounted: Queue::default(),
            announcing: Default::default(),
            freeing: Default::default(),
            losing_copies: Mutex::default(),
            room: Default::default(),
            unpublished: Default::default(),
            unsettled_damage: Default::default(),
            usual_fetch: Mutex::default(),
        });
        transfer.answer_peers();
        jobs.spawn("transfer.repair", transfer.clone().repair_loop());
        jobs.spawn("transfer.free_garbage", transfer.clone().free_loop());
        jobs.spawn("transfer.scrub", transfer.clone().recheck_loop());
        jobs.spawn("transfer.watch_leavers", transfer.clone().scrub_after_leavers());
        jobs.spawn("transfer.announce_copies", transfer.clone().announce_loop());
        jobs.spawn("transfer.maintain", transfer.clone().maintain());
        if let Some(store) = transfer.store.earlier_id() {
            transfer.unsettled_damage.send_replace(1);
            jobs.spawn("transfer.check_old_store", transfer.clone().check_old_store(store));
        }
        transfer
    }

    fn answer_peers(self: &Arc<Self>) {
        let cluster = &self.cluster;
        cluster.on_bulk(self, |this, from, fetch: Fetch, _| async move { this.serve_fetch(from, fetch).await });
        cluster.on_bulk(self, |this, _, part: FetchPart, _| async move { this.serve_part(part) });
        cluster.on(self, |_, _, Alive {}| async { Ok(()) });
        cluster.on_bulk(self, |this, _, many: FetchMany, _| async move { Ok(this.serve_many(many)) });
        cluster.on_bulk(self, |this, _, Put { chunk, sum, tier }, bytes| async move {
            match sum {
                Some(sum) => this.store.put(chunk, &Chunk::checked(bytes, sum)?.bytes, sum, Retention::Held, tier)?,
                None => this.store.reserve(chunk, tier)?,
            }
            Ok(((), Bytes::new()))
        });
        cluster.on(self, |this, from, JoinReaders { chunk }| async move {
            Ok(this.reader_groups.add_reader(chunk, from, 0).unwrap_or_default())
        });
        cluster.on(self, |this, _, Free { segments }| this.free(segments));
        cluster.on(self, |this, _, hold: Hold| async move { this.hold(hold).await });
        cluster.on(self, |this, _, Repair { inode }| async move {
            this.repair(inode).await?;
            this.namespace.slots.wait_for_backup().await
        });
        self.answer_searches();
        self.answer_stores();
        self.answer_restarted_stores();
        cluster.on(self, |this, _, Rehint { inode }| async move { this.rehint(inode).await });
        cluster.on(self, |this, _, prefetch: Prefetch| async move { this.prefetch(prefetch).await });
    }

    /// Does this layer's part in the phase: once the pool is steady, it looks for files that lack copies and chunks
    /// that nothing names. No other node waits for it.
    pub async fn run_phase(&self, routing: &Routing) {
        if routing.view.phase == Phase::Steady {
            self.queue_under_replicated().await;
            if let Err(error) = self.scrub().await {
                tracing::info!(%error, "cannot check the store against the records");
            }
        }
    }

    async fn maintain(self: Arc<Self>) {
        let mut fetched = 0;
        for round in 0u64.. {
            self.cluster.runtime.tick(TICK).await;
            self.reader_groups.expire();
            self.parted.lock().clear();
            let now = self.stats.remote_read_bytes.get() + self.stats.global_read_bytes.get();
            if std::mem::replace(&mut fetched, now) == now {
                self.recent.lock().clear();
            }
            self.store.take_evicted().into_iter().for_each(|id| self.unannounced.push(id));
            self.take_damage();
            if round % 4 == 0 {
                self.repair_later.take().into_iter().for_each(|id| self.namespace.owner.queues.repairs.push(id));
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
