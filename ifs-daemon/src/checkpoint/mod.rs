//! Saves one consistent state of the pool on the global file system, and starts a pool from such a state.
//!
//! The oldest node leads each save through the steps below. Owners write their records, and holders their bytes, all at
//! once. Afterwards each live segment knows its place in a pack, so the next save skips it and a death does not lose it.

mod extract;
mod pack;
mod restore;
mod save;
mod share;
mod stored;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use ifs_proto::control::Saved;
use ifs_proto::{Epoch, Error, Inode, InodeId, Packed, Result, Segment, SharedInode, rpc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::cluster::Cluster;
use crate::history::History;
use crate::namespace::Namespace;
use crate::runtime::BlockingCalls;
use crate::transfer::Transfer;
pub use extract::extract;
use share::Share;
use stored::{Checkpoint, RecordFile, Tag};
pub use tree::{Generation, Report, generations, verify};

// These are the steps of a save, in order. A node's share is its part of one save, and the cut is the moment that is
// saved.
rpc! {
    SaveCheckpoint { dir: OsString } -> Saved, cancellable;
    /// Holds back new changes and all frees, and waits until the prepared changes are decided.
    Freeze { tag: Tag, dir: OsString } -> ();
    /// Takes the records that the receiver serves in the phase that began at `since`.
    Cut { tag: Tag, since: Epoch } -> ();
    /// Lets changes go on, and sends the records of tasks to their keepers. Answered
    /// with the bytes that the records need of each pack in the folder.
    Thaw { tag: Tag } -> BTreeMap<String, u64>;
    /// The leader sends this throughout the save, so that frees stay held back.
    KeepShare { tag: Tag } -> ();
    /// Has the segments packed that are in none of `reused`, then writes the records.
    WriteShare { tag: Tag, reused: BTreeSet<String> } -> Written, cancellable;
    /// An owner sends this to the holder of the bytes. It is answered with each segment's place in the holder's pack,
    /// or `None` if its bytes are gone.
    PackSegments { tag: Tag, segments: Vec<ToPack> } -> Vec<Option<Packed>>, cancellable;
    /// Answered with the pack's name and length, once it is synced.
    SealPack { tag: Tag } -> (String, u64);
    /// Puts the segments' new places on record, after the commit.
    RecordPacks { tag: Tag } -> ();
    /// Answered with the packs in the folder, other than `kept`, that the receiver's inodes still need.
    PacksInUse { dir: OsString, kept: BTreeSet<String> } -> BTreeSet<String>;
    DropShare { tag: Tag } -> ();
}

// These are the calls of a restore.
rpc! {
    /// Asks the founder which checkpoint it has chosen, if any.
    WhatToRestore {} -> Option<Checkpoint>;
    RestoreFailed { cause: String } -> ();
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToPack {
    inode: InodeId,
    segment: Segment,
    /// The whole inode, if the segment is to be read from its attached folder.
    attached: Option<SharedInode>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    records: RecordFile,
    files: u64,
    lost_files: u64,
    home_bytes: BTreeMap<u32, u64>,
}

pub struct Checkpoints {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    history: Arc<History>,
    calls: BlockingCalls,
    /// The save that this node leads holds this lock.
    turn: tokio::sync::Mutex<()>,
    share: Mutex<Option<Arc<Share>>>,
    /// The checkpoint that this node founded the pool with.
    founded_on: Mutex<Option<Checkpoint>>,
    restore_failure: watch::Sender<Option<String>>,
    /// The pool's time at this node's latest cut, and at the latest one that was committed or restored.
    cut_at: AtomicI64,
    saved_until: AtomicI64,
}

impl Checkpoints {
    pub fn start(transfer: Arc<Transfer>, history: Arc<History>) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let calls = BlockingCalls::new(&cluster.runtime.jobs, "checkpoint.global_call");
        let (turn, share, founded_on, restore_failure, cut_at, saved_until) = Default::default();
        let this = Arc::new(Self {
            cluster,
            namespace,
            transfer,
            history,
            calls,
            turn,
            share,
            founded_on,
            restore_failure,
            cut_at,
            saved_until,
        });
        let cluster = &this.cluster;
        cluster.on(&this, |this, _, SaveCheckpoint { dir }| async move { this.lead(dir.into()).await });
        cluster.on(&this, |this, _, Freeze { tag, dir }| this.freeze(tag, dir.into()));
        cluster.on(&this, |this, _, Cut { tag, since }| async move {
            this.cut_at.store(this.cluster.net.clock.now(), Relaxed);
            this.cut(tag, since).await
        });
        cluster.on(&this, |this, _, Thaw { tag }| async move {
            let needed = this.thaw(tag)?;
            this.history.flush().await;
            Ok(needed)
        });
        cluster.on(&this, |this, _, KeepShare { tag }| async move { this.keep_share(tag) });
        cluster.on(&this, |this, _, WriteShare { tag, reused }| async move { this.write_share(tag, reused).await });
        cluster.on(&this, |this, _, PackSegments { tag, segments }| async move { this.pack(tag, segments).await });
        cluster.on(&this, |this, _, SealPack { tag }| async move { this.seal(tag).await });
        cluster.on(&this, |this, _, RecordPacks { tag }| async move {
            this.saved_until.store(this.cut_at.load(Relaxed), Relaxed);
            this.record_packs(tag).await
        });
        cluster.on(&this, |this, _, PacksInUse { dir, kept }| async move { this.packs_in_use(dir.into(), kept).await });
        cluster.on(&this, |this, _, DropShare { tag }| async move {
            this.drop_share(tag);
            Ok(())
        });
        cluster.on(&this, |this, _, WhatToRestore {}| async move { Ok(this.founded_on.lock().clone()) });
        cluster.on(&this, |this, _, RestoreFailed { cause }| async move {
            this.restore_failure.send_replace(Some(cause));
            Ok(())
        });
        this
    }

    /// Whether the checkpoint that the pool last saved, or started from, has this file as it is now.
    pub fn holds(&self, file: &Inode) -> bool {
        let is_backed = file.layout().is_ok_and(|layout| layout.segments.iter().all(|part| part.backing.is_some()));
        is_backed && file.ctime <= self.saved_until.load(Relaxed)
    }

    async fn on_global<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.calls.clone().run(|| work().map_err(Error::failed)).await
    }
}
