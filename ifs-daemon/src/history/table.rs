//! Spreads the history's entries over the pool. Each is kept by the owner and the backup of its slot.
//!
//! Whoever writes an entry sends it to both, in batches, and again if the view has changed meanwhile. When slots move,
//! their servers copy the entries along. None is ever removed. The history never fails a task or holds up the pool: an
//! entry that cannot be kept is dropped, which is said once.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use ifs_proto::messages::Rpc;
use ifs_proto::{Epoch, Error, NodeId, Result, Routing, SlotId, rpc};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::database::{Database, Entry};
use super::record::slot_of;
use crate::cluster::{Cluster, FAILOVER_TIMEOUT};
use crate::runtime::clock::sleep;

/// How long entries wait for others to be sent with, and how many may wait.
const GATHER_FOR: Duration = Duration::from_millis(100);
const MAX_PENDING: usize = 8192;
const BATCH: usize = 1024;

rpc! {
    /// Conflicts unless the phase that began at `since` lasts until the entries are stored.
    PutHistory { since: Epoch, entries: Vec<Entry> } -> ();
    GetHistory { keys: Vec<Bytes> } -> Vec<Option<Bytes>>, cancellable;
    FlushHistory {} -> ();
}

pub struct Table {
    cluster: Arc<Cluster>,
    database: Arc<Database>,
    pending: Mutex<Vec<Entry>>,
    filled: Notify,
    sending: tokio::sync::Mutex<()>,
    has_complained: AtomicBool,
}

impl Table {
    pub fn start(cluster: Arc<Cluster>, dir: PathBuf) -> Arc<Self> {
        let (database, (pending, filled, sending, has_complained)) = (Arc::new(Database::new(dir)), Default::default());
        let this = Arc::new(Self { cluster, database, pending, filled, sending, has_complained });
        this.cluster.on(&this, |this, _, PutHistory { since, entries }| async move {
            if let Err(error) = this.with_database(move |database| database.insert(&entries)).await {
                this.complain(&error);
            }
            if this.cluster.routing().view.since == since { Ok(()) } else { Err(Error::Conflict) }
        });
        this.cluster.on(&this, |this, _, GetHistory { keys }| async move {
            this.check_served(keys.iter().map(|key| slot_of(key)))?;
            this.with_database(move |database| Ok(keys.iter().map(|key| database.get(key)).collect())).await
        });
        this.cluster.on(&this, |this, _, FlushHistory {}| async move {
            this.flush().await;
            Ok(())
        });
        this.cluster.runtime.jobs.spawn("history.send", this.clone().send_loop());
        this
    }

    fn complain(&self, error: &Error) {
        if !self.has_complained.swap(true, Relaxed) {
            tracing::warn!("cannot keep the records of some tasks: {error}");
        }
    }

    pub async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.database.clone();
        self.cluster.runtime.jobs.blocking("history.database", move || work(&database)).await?
    }

    pub fn check_served(&self, mut slots: impl Iterator<Item = SlotId>) -> Result<()> {
        let routing = self.cluster.routing();
        if slots.all(|slot| routing.serves(slot)) { Ok(()) } else { Err(Error::NotMine) }
    }

    /// Has the entries sent soon. It waits only if too many are waiting.
    pub async fn put(&self, entries: Vec<Entry>) {
        let count = {
            let mut pending = self.pending.lock();
            if pending.is_empty() {
                self.filled.notify_one();
            }
            pending.extend(entries);
            pending.len()
        };
        if count > MAX_PENDING {
            self.flush().await;
        }
    }

    async fn send_loop(self: Arc<Self>) {
        loop {
            self.filled.notified().await;
            sleep(GATHER_FOR).await;
            self.flush().await;
        }
    }

    /// Returns once all that this node has put would survive it.
    pub async fn flush(&self) {
        let _turn = self.sending.lock().await;
        // They stay in line until they have arrived, since whoever waits here may give up.
        let entries = self.pending.lock().clone();
        for batch in entries.chunks(BATCH) {
            if let Err(error) = self.store(batch).await {
                self.complain(&error);
                break;
            }
        }
        let mut pending = self.pending.lock();
        pending.drain(..entries.len());
        if !pending.is_empty() {
            self.filled.notify_one();
        }
    }

    /// Has every node send what it has put. One that does not answer is about to be declared dead.
    pub async fn flush_all(&self) {
        self.cluster.call_all(&FlushHistory {}).await;
    }

    pub async fn store(&self, entries: &[Entry]) -> Result<()> {
        let begun = self.cluster.runtime.stopwatch();
        loop {
            let routing = self.cluster.routing();
            match self.send(&routing, entries, |slot| routing.keepers(slot)).await {
                Err(_) if begun.elapsed() < FAILOVER_TIMEOUT => self.cluster.back_off(&routing).await,
                outcome => return outcome,
            }
        }
    }

    async fn send<I: Iterator<Item = NodeId>>(
        &self,
        routing: &Routing,
        entries: &[Entry],
        receivers: impl Fn(SlotId) -> I,
    ) -> Result<()> {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for entry in entries {
            receivers(slot_of(&entry.0)).for_each(|node| by_node.entry(node).or_default().push(entry.clone()));
        }
        let since = routing.view.since;
        let put = async |(node, entries)| self.cluster.call(node, &PutHistory { since, entries }).await;
        join_all(Vec::from_iter(by_node.into_iter().map(put))).await.into_iter().collect()
    }

    pub async fn get(&self, keys: Vec<Bytes>) -> Result<Vec<Option<Bytes>>> {
        self.ask(keys, |key| slot_of(key), |keys| GetHistory { keys }).await
    }

    /// Asks the server of each item's slot about it, and gives the answers in the order of the items.
    pub async fn ask<T: Clone, A, R: Rpc<Reply = Vec<A>>>(
        &self,
        items: Vec<T>,
        slot: impl Fn(&T) -> SlotId,
        request: impl Fn(Vec<T>) -> R,
    ) -> Result<Vec<A>> {
        let attempt = || {
            let (routing, mut by_server, mut asks) = (self.cluster.routing(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
            for (at, item) in items.iter().enumerate() {
                by_server.entry(routing.server(slot(item)).unwrap_or_default()).or_default().push(at);
            }
            for (node, places) in by_server {
                for places in places.chunks(BATCH).map(<[_]>::to_vec) {
                    let request = request(places.iter().map(|&at| items[at].clone()).collect());
                    asks.push(async move {
                        match self.cluster.call(node, &request).await {
                            Err(Error::NotMine | Error::Unreachable) => Err(Error::Conflict),
                            answers => Ok(places.into_iter().zip(answers?)),
                        }
                    });
                }
            }
            try_join_all(asks)
        };
        let mut answers = Vec::from_iter(self.cluster.retry(attempt).await?.into_iter().flatten());
        answers.sort_unstable_by_key(|answer| answer.0);
        Ok(answers.into_iter().map(|answer| answer.1).collect())
    }

    /// The entries that this node served under that view. Going through them blocks.
    pub fn served(&self, routing: Arc<Routing>, keys: RangeInclusive<Bytes>) -> impl Iterator<Item = Result<Entry>> {
        self.database.range(keys).filter(move |entry| entry.as_ref().map_or(true, |it| routing.serves(slot_of(&it.0))))
    }

    /// Copies the entries that this node serves to the nodes that are about to keep them.
    pub async fn hand_over(&self, routing: &Routing) -> Result<()> {
        let mut from = Some(Bytes::new()).filter(|_| !self.database.is_empty());
        while let Some(first) = from.take() {
            let read =
                |database: &Database| database.range(first..=Bytes::from_static(&[u8::MAX])).take(BATCH).collect();
            let mut page: Vec<_> =
                self.with_database(read).await.inspect_err(|it| self.complain(it)).unwrap_or_default();
            from = page.last().map(|last| [&*last.0, &[0]].concat().into());
            page.retain(|entry| routing.serves(slot_of(&entry.0)));
            self.send(routing, &page, |slot| routing.new_replicas(slot)).await?;
        }
        Ok(())
    }
}
