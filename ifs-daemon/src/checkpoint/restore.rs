//! Starts a pool from a checkpoint. The founder chooses it, and the first members share out its files of records.
//!
//! No bytes are read here. Restored segments have no holder, and the transfer layer loads them from their packs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::{Backing, Body, Change, Error, NodeId, Result, Routing, SharedInode, StoreId};
use tokio::sync::mpsc;

use super::stored::{Checkpoint, Record, RecordFile, read_records};
use super::{Checkpoints, RestoreFailed, WhatToRestore};
use crate::Config;
use crate::runtime::clock::{sleep, timeout};

const FILES_AT_ONCE: usize = 4;
const BATCH_BYTES: usize = 1 << 20;
const WATCH_EVERY: Duration = Duration::from_millis(500);

fn cannot_restore(cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("cannot restore: {cause}")
}

impl Checkpoints {
    /// Opens the checkpoint that the founder was told to restore, if any. Returns the first node id that the pool may
    /// use.
    pub async fn choose(&self, config: &Config) -> anyhow::Result<NodeId> {
        let Some(dir) = &config.restore else { return Ok(NodeId(1)) };
        let checkpoint = self.open(dir.into(), config.generation).await?;
        self.cluster.net.clock.observe(checkpoint.manifest.time);
        Ok(NodeId(self.founded_on.lock().insert(checkpoint).manifest.next_node))
    }

    async fn open(&self, dir: PathBuf, generation: Option<u64>) -> anyhow::Result<Checkpoint> {
        self.on_global(move || Checkpoint::open_generation(&dir, generation)).await.map_err(cannot_restore)
    }

    /// Loads this node's share of the founder's checkpoint. Returns whether there is one.
    pub async fn restore(&self, routing: &Routing) -> anyhow::Result<bool> {
        let ring = &routing.view.ring;
        let Some(checkpoint) = self.cluster.call(ring[0], &WhatToRestore {}).await? else { return Ok(false) };
        self.saved_until.store(checkpoint.manifest.time, Relaxed);
        let plan = Arc::new((heirs(&checkpoint.manifest.home_bytes, ring.len()), checkpoint));
        let mine = plan.1.manifest.records.iter().zip(ring.iter().cycle()).filter(|share| *share.1 == routing.me);
        let loads: Vec<_> = mine.map(|(file, _)| self.load(plan.clone(), file.clone())).collect();
        if let Err(error) = stream::iter(loads).buffer_unordered(FILES_AT_ONCE).try_collect::<()>().await {
            // A node that was told of a failure first has already gone, and is not the cause.
            let cause = self.restore_failure.borrow().clone().unwrap_or_else(|| error.to_string());
            let (cluster, failed) = (self.cluster.clone(), RestoreFailed { cause: cause.clone() });
            let others = routing.view.live().filter(|member| member.id != routing.me);
            let tell = futures_util::future::join_all(others.map(|member| cluster.call(member.id, &failed)));
            let _ = timeout(2 * WATCH_EVERY, tell).await;
            return Err(cannot_restore(cause));
        }
        Ok(true)
    }

    async fn load(&self, plan: Arc<(Vec<StoreId>, Checkpoint)>, file: RecordFile) -> Result<()> {
        let (sender, mut batches) = mpsc::channel(2);
        let read = self.on_global(move || {
            let ((heirs, checkpoint), mut batch, mut bytes) = (&*plan, Vec::new(), 0);
            read_records(checkpoint, &file, |mut record| {
                bytes += match &mut record {
                    Record::Change(change) => adopt(change, heirs, checkpoint).map(|()| change.weight())?,
                    // Another user's records could have this one run commands, or skip them.
                    Record::History(_) if !is_trusted(checkpoint) => return Ok(()),
                    Record::History((key, value)) => key.len() + value.len(),
                };
                batch.push(record);
                if bytes >= BATCH_BYTES {
                    bytes = 0;
                    hand_over(&sender, std::mem::take(&mut batch))?;
                }
                Ok(())
            })?;
            hand_over(&sender, batch)
        });
        let send = async {
            while let Some(batch) = batches.recv().await {
                let (mut changes, mut entries) = (Vec::new(), Vec::new());
                batch.into_iter().for_each(|record| match record {
                    Record::Change(change) => changes.push(change),
                    Record::History(entry) => entries.push(entry),
                });
                tokio::try_join!(self.namespace.slots.load(changes), self.history.load(entries))?;
            }
            Ok::<_, Error>(())
        };
        tokio::try_join!(send, read).map(drop)
    }

    /// Returns only if another node finds, while the pool is starting, that the checkpoint cannot be restored.
    pub async fn restore_failed(&self, config: &Config) -> anyhow::Error {
        loop {
            sleep(WATCH_EVERY).await;
            if let Some(cause) = self.restore_failure.borrow().as_ref() {
                return cannot_restore(cause);
            }
            // A founder that refuses its checkpoint goes before it has admitted anyone.
            let Some(dir) = config.restore.as_ref().filter(|_| self.cluster.me() == NodeId::default()) else {
                continue;
            };
            let (pool_dir, pool) = (self.cluster.pool_dir.clone(), self.cluster.pool);
            let contacts = self.on_global(move || pool_dir.contacts()).await;
            let ended = contacts.is_ok_and(|found| found.is_none_or(|found| found.pool != pool || found.are_vacant()));
            if ended && let Err(error) = self.open(dir.into(), config.generation).await {
                return error;
            }
        }
    }
}

/// Blocks only if the channel is full, since a simulator's one thread cannot.
fn hand_over(sender: &mpsc::Sender<Vec<Record>>, batch: Vec<Record>) -> anyhow::Result<()> {
    Ok(sender.try_send(batch).or_else(|refused| sender.blocking_send(refused.into_inner()))?)
}

fn is_trusted(checkpoint: &Checkpoint) -> bool {
    checkpoint.owner == rustix::process::geteuid().as_raw()
}

/// Assigns a record's packed bytes to a node of this pool, and refuses a record that is not safe to restore.
fn adopt(record: &mut Change, heirs: &[StoreId], checkpoint: &Checkpoint) -> anyhow::Result<()> {
    let Change::Inode(_, Some(inode)) = record else { return Ok(()) };
    // Write-back would change, with this user's rights, whatever the checkpoint's author chose.
    let writes_back = inode.attachment().is_some_and(|attachment| attachment.writable);
    ensure!(
        is_trusted(checkpoint) || !writes_back,
        "{:?} is another user's, and has a write-back folder attached",
        checkpoint.dir
    );
    if let Body::File(layout) = &mut SharedInode::make_mut(inode).body {
        for segment in &mut layout.segments {
            if let Some(Backing::Pack(packed)) = segment.backing.as_deref_mut() {
                packed.home = heirs[packed.home.0 as usize];
            }
        }
    }
    Ok(())
}

/// Gives for each old node the number of the new one that takes its bytes. The largest goes first, and each goes to the
/// new node that has least so far.
pub(super) fn heirs(home_bytes: &[u64], nodes: usize) -> Vec<StoreId> {
    let mut homes: Vec<_> = home_bytes.iter().copied().enumerate().collect();
    homes.sort_by_key(|home| Reverse(home.1));
    let mut loads: BinaryHeap<_> = (0..nodes as u32).map(|node| Reverse((0u64, node))).collect();
    let mut heirs = vec![StoreId::default(); homes.len()];
    for (home, bytes) in homes {
        if let Some(mut emptiest) = loads.peek_mut() {
            let Reverse((load, node)) = &mut *emptiest;
            (heirs[home], *load) = (StoreId(*node), load.saturating_add(bytes));
        }
    }
    heirs
}
