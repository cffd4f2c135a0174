//! The node's one log of changes, and the job that sends it to the node's followers: its backup and, during a move, the
//! next ring's owners and backups.
//!
//! One batch is in flight at a time and holds whole transactions, so a follower always has a prefix of the log. A move
//! copies the table a page per batch, between the changes, so calls keep running meanwhile.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use ifs_proto::messages::Append;
use ifs_proto::{Change, Epoch, Error, NodeId, Phase, Result, Routing};
use rustc_hash::FxHashMap;

use super::{Slots, State};
use crate::runtime::clock::timeout;

/// How long changes that nobody waits for gather into a batch.
const LINGER: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 1 << 20;
const PAGE_RECORDS: usize = 8192;
/// Past this much unsent log, new changes wait for the backup.
const MAX_BACKLOG_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Log {
    /// The number of the last transaction.
    pub end: u64,
    pending: VecDeque<(Vec<Change>, usize)>,
    pending_bytes: usize,
    /// This is `Some` while a move is copying the table, and then holds the last record looked at, if any.
    copy: Option<Option<Change>>,
    /// The last batch taken from each sender.
    received: FxHashMap<NodeId, u64>,
}

impl Log {
    /// Adds a transaction, and returns whether the log was empty before.
    pub fn push(&mut self, changes: Vec<Change>) -> bool {
        let weight = changes.iter().map(Change::weight).sum();
        self.end += 1;
        self.pending_bytes += weight;
        self.pending.push_back((changes, weight));
        self.pending.len() == 1
    }

    pub fn is_full(&self) -> bool {
        self.pending_bytes > MAX_BACKLOG_BYTES
    }

    pub fn enter(&mut self, routing: &Routing) {
        self.copy = (routing.view.phase == Phase::Moving).then_some(None);
        self.received.retain(|&node, _| routing.view.is_live(node));
    }

    pub fn discard(&mut self) {
        *self = Self { end: self.end, ..Self::default() };
    }
}

/// How far the followers have got.
#[derive(Clone, Copy, Default)]
pub struct Acknowledged {
    pub through: u64,
    /// The epoch at which the last move began whose copy is complete.
    pub copied: Epoch,
}

struct Batch {
    taken_in: Arc<Routing>,
    changes: Vec<Change>,
    through: u64,
    page: Vec<Change>,
    ends_copy: bool,
}

impl State {
    fn next_batch(&mut self) -> Option<Batch> {
        let log = &mut self.log;
        if log.pending.is_empty() && log.copy.is_none() {
            return None;
        }
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some((transaction, weight)) = log.pending.pop_front()
        {
            changes.extend(transaction);
            bytes += weight;
        }
        log.pending_bytes -= bytes;
        let (mut page, mut ends_copy) = (Vec::new(), false);
        // A page shows the table as of the log's end, so it may follow only that.
        if log.pending.is_empty()
            && let Some(last) = log.copy.take()
        {
            let (mut reached, mut bytes) = (None, 0);
            for record in self.table.records_after(last.as_ref()).take(PAGE_RECORDS) {
                if self.routing.serves(record.slot()) && self.routing.new_replicas(record.slot()).next().is_some() {
                    bytes += record.weight();
                    page.push(record.clone());
                }
                reached = Some(record);
                if bytes > BATCH_BYTES {
                    break;
                }
            }
            ends_copy = reached.is_none();
            log.copy = reached.map(Some);
        }
        let through = log.end - log.pending.len() as u64;
        Some(Batch { taken_in: self.routing.clone(), changes, through, page, ends_copy })
    }
}

impl Slots {
    pub(super) async fn replicate(self: Arc<Self>) {
        for number in 1.. {
            let batch = self.lock().next_batch();
            let Some(batch) = batch else {
                self.wait_for_changes().await;
                continue;
            };
            self.deliver(number, &batch).await;
            self.acknowledged.send_modify(|acknowledged| {
                acknowledged.through = batch.through;
                if batch.ends_copy {
                    acknowledged.copied = batch.taken_in.view.since;
                }
            });
            let hurried = {
                let state = self.lock();
                state.log.copy.is_some() || state.log.pending_bytes > BATCH_BYTES
            };
            if !hurried && self.acknowledged.receiver_count() == 0 {
                let _ = timeout(LINGER, self.awaited.notified()).await;
            }
        }
    }

    async fn wait_for_changes(&self) {
        tokio::select! {
            biased;
            () = self.awaited.notified() => {}
            () = self.logged.notified() => drop(timeout(LINGER, self.awaited.notified()).await),
        }
    }

    /// Returns when all who need the batch have it, or when this node has been fenced.
    async fn deliver(&self, number: u64, batch: &Batch) {
        loop {
            let routing = self.cluster.routing();
            if routing.me != batch.taken_in.me {
                return;
            }
            let mut shares: FxHashMap<NodeId, Vec<Change>> = FxHashMap::default();
            for change in &batch.changes {
                routing
                    .followers(change.slot())
                    .into_iter()
                    .for_each(|node| shares.entry(node).or_default().push(change.clone()));
            }
            for record in batch.page.iter().filter(|_| routing.view.since == batch.taken_in.view.since) {
                routing
                    .new_replicas(record.slot())
                    .for_each(|node| shares.entry(node).or_default().push(record.clone()));
            }
            let since = routing.view.since;
            let sends = shares.into_iter().map(|(node, changes)| async move {
                self.cluster.call_once(node, &Append { since, batch: number, changes }, Bytes::new()).await
            });
            if join_all(sends).await.iter().all(Result::is_ok) {
                return;
            }
            self.cluster.back_off(&routing).await;
        }
    }

    pub(super) fn apply_batch(&self, from: NodeId, append: Append) -> Result<()> {
        let mut state = self.lock();
        if append.since != state.routing.view.since || !state.routing.view.is_live(from) {
            return Err(Error::NotMine);
        }
        let last = state.log.received.entry(from).or_default();
        if append.batch > *last {
            *last = append.batch;
            append.changes.iter().for_each(|change| state.table.apply(change));
        }
        Ok(())
    }
}
