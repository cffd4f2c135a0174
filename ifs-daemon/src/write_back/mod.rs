//! Attached folders, and saving changes in them to the global file system.
//!
//! There is no journal. Each inode in a writable folder records its names in the mount and what the global file system
//! has of it, so it is unsaved exactly when the two differ, through failovers and checkpoints too. The node that serves
//! the folder's root works in rounds to make them agree; the nodes that hold a file's bytes write them.

mod attach;
mod catch_up;
mod directories;
mod files;
mod round;
mod stage;
mod target;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use ifs_proto::control::Unsaved;
use ifs_proto::{Change, Error, Inode, InodeId, NodeId, Result, SharedInode, rpc};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::namespace::{Namespace, Queue, retry};
use crate::transfer::Transfer;
use round::{Report, Round};

/// How long changes gather before a round, so that short-lived files never leave.
const LINGER: Duration = Duration::from_millis(1500);
/// The longest that the background leaves a full target alone.
const MAX_BACK_OFF: Duration = Duration::from_secs(60);
const PAGE_BYTES: usize = 4 << 20;
/// Rounds without progress after which a flush gives up.
const FLUSH_TRIES: u32 = 3;

rpc! {
    /// The sender serves unsaved inodes of this attachment.
    Wake { root: InodeId } -> ();
    UnsavedRoots {} -> BTreeSet<InodeId>;
    /// A page of the unsaved inodes that the receiver serves; `displaced` asks only for those with a name to give up.
    Collect { root: InodeId, from: InodeId, displaced: bool } -> Vec<Collected>;
    /// For the node that serves the root, which runs one job at a time.
    Work { root: InodeId, job: Job } -> Vec<Unsaved>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    Flush,
    Refresh(InodeId),
    Detach,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collected {
    id: InodeId,
    inode: SharedInode,
    in_use: bool,
}

pub struct WriteBack {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    woken: Queue<InodeId>,
    turns: Mutex<FxHashMap<InodeId, Turn>>,
}

/// Held by the job that is running for an attachment. Has the time before which no round starts unasked.
type Turn = Arc<tokio::sync::Mutex<Option<Instant>>>;

impl WriteBack {
    pub fn start(transfer: Arc<Transfer>) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let this = Arc::new(Self { cluster, namespace, transfer, woken: Queue::default(), turns: Mutex::default() });
        this.cluster.on(&this, |this, _, Wake { root }| async move {
            this.woken.push(root);
            Ok(())
        });
        this.cluster.on(&this, |this, _, UnsavedRoots {}| async move {
            this.namespace.settled().await?;
            // A round that is under way marks files as saved before it syncs their directories.
            let mut roots = this.unsaved_roots();
            roots.extend(this.turns.lock().iter().filter(|busy| busy.1.try_lock().is_err()).map(|busy| *busy.0));
            Ok(roots)
        });
        this.cluster.on(&this, |this, _, collect| async move { this.page(collect).await });
        this.cluster.on(&this, |this, _, Work { root, job }| async move { this.work(root, job).await });
        this.cluster.on(&this, |this, from, stage| async move { this.stage(from, stage).await });
        tokio::spawn(this.clone().keep_waking());
        tokio::spawn(this.clone().keep_saving());
        this
    }

    fn unsaved_roots(&self) -> BTreeSet<InodeId> {
        let state = self.namespace.slots.lock();
        let served = state.table.unsaved.iter().filter(|id| state.routing.serves(id.slot()));
        served.filter_map(|id| Some(state.table.inodes.get(id)?.attachment()?.root)).collect()
    }

    /// Goes on for as long as anything here is unsaved, since whoever was told may have died or failed.
    async fn keep_waking(self: Arc<Self>) {
        loop {
            let since = self.cluster.routing().view.since;
            self.namespace.chores.unsaved.take();
            let roots = self.unsaved_roots();
            for &root in &roots {
                let _ = self.namespace.slots.call(root.slot(), &Wake { root }).await;
            }
            if roots.is_empty() {
                tokio::select! {
                    () = self.namespace.chores.unsaved.filled() => {}
                    _ = self.cluster.until(|now| now.view.since != since) => {}
                }
            } else {
                sleep(LINGER / 3).await;
            }
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            self.woken.filled().await;
            sleep(LINGER).await;
            for root in self.woken.take() {
                // A round that hangs with its target must not hold up other attachments.
                let (this, Ok(mut turn)) = (self.clone(), self.turn(root).try_lock_owned()) else {
                    continue;
                };
                let begun = Instant::now();
                if turn.is_some_and(|not_before| begun < not_before) {
                    continue;
                }
                tokio::spawn(async move {
                    let report = Round::run(&this, root, None).await;
                    // A large file would otherwise be written up to the quota again and again.
                    let is_full = report.as_ref().is_ok_and(|report| report.target_full);
                    *turn = is_full.then(|| Instant::now() + (10 * begun.elapsed()).min(MAX_BACK_OFF));
                    let failure = report.map(|report| report.failed.into_values().next());
                    if !matches!(failure, Ok(None)) {
                        tracing::info!(?failure, "cannot write back yet");
                    }
                });
            }
        }
    }

    fn turn(&self, root: InodeId) -> Turn {
        self.turns.lock().entry(root).or_default().clone()
    }

    fn is_being_written(&self, inode: &Inode) -> bool {
        inode.origin().and_then(|origin| origin.writer).is_some_and(|node| self.cluster.routing().view.is_live(node))
    }

    async fn page(&self, Collect { root, from, displaced }: Collect) -> Result<Vec<Collected>> {
        if !displaced && from == InodeId(0) {
            // So that the next pass can tell which removed files are really still open.
            let _ = self.namespace.give_back().await;
        }
        self.namespace.settled().await?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        {
            let state = self.namespace.slots.lock();
            let served = state.table.unsaved.range(from..).filter(|id| state.routing.serves(id.slot()));
            for (&id, inode) in served.filter_map(|id| state.table.inodes.get_key_value(id)) {
                let Some(origin) = inode.origin().filter(|origin| origin.attachment.root == root) else { continue };
                if !displaced || origin.saved.names.iter().any(|name| !origin.names.contains(name)) {
                    bytes += 256 + Change::Inode(id, Some(inode.clone())).weight();
                    page.push(Collected { id, inode: inode.clone(), in_use: self.namespace.in_use_anywhere(id) });
                }
                if bytes > PAGE_BYTES {
                    break;
                }
            }
        }
        self.namespace.slots.backed_up().await?;
        Ok(page)
    }

    async fn collect(&self, root: InodeId, displaced: bool) -> Result<Vec<Collected>> {
        let pages = self.cluster.under_one_ring(|routing| {
            try_join_all(
                routing.view.live().map(|member| self.collect_from(member.id, root, displaced)).collect::<Vec<_>>(),
            )
        });
        Ok(pages.await?.concat())
    }

    async fn collect_from(&self, node: NodeId, root: InodeId, displaced: bool) -> Result<Vec<Collected>> {
        let mut all: Vec<Collected> = Vec::new();
        loop {
            let from = all.last().map_or(InodeId(0), |last| InodeId(last.id.0 + 1));
            let page = self.cluster.call(node, &Collect { root, from, displaced }).await?;
            if page.is_empty() {
                return Ok(all);
            }
            all.extend(page);
        }
    }

    async fn work(&self, root: InodeId, job: Job) -> Result<Vec<Unsaved>> {
        let mut turn = self.turn(root).lock_owned().await;
        *turn = None;
        if !self.cluster.routing().serves(root.slot()) {
            return Err(Error::NotMine);
        }
        let attachment = self.namespace.inode(root).await?.attachment().filter(|attachment| attachment.root == root);
        let writable = attachment.ok_or_else(|| Error::failed("no folder is attached there"))?.writable;
        let unsaved = if writable { self.flush_rounds(root).await? } else { Vec::new() };
        match job {
            Job::Refresh(inode) => self.refresh_tree(root, inode).await.map(|()| Vec::new()),
            Job::Detach if unsaved.is_empty() => self.remove_tree(root).await.map(|()| unsaved),
            Job::Flush | Job::Detach => Ok(unsaved),
        }
    }

    /// Saves what is unsaved now. What is changed meanwhile cannot keep it from ending.
    async fn flush_rounds(&self, root: InodeId) -> Result<Vec<Unsaved>> {
        let (mut owed, mut tries) = (BTreeSet::new(), 0);
        loop {
            let Report { mut failed, adopted, .. } = Round::run(self, root, Some(&owed)).await?;
            failed.retain(|id, _| tries == 0 || owed.contains(id));
            let left: BTreeSet<_> = failed.keys().copied().chain(adopted).collect();
            tries = if owed == left { tries + 1 } else { 1 };
            if left.is_empty() || tries >= FLUSH_TRIES {
                return Ok(failed.into_values().collect());
            }
            owed = left;
        }
    }

    /// Flushes the attachments that hold or lie below `inodes`; all, if none is given.
    pub async fn flush(&self, inodes: &[InodeId], _within: Option<Duration>) -> Result<Vec<Unsaved>> {
        let roots = self.cluster.under_one_ring(|_| self.cluster.ask_all(&UnsavedRoots {})).await?;
        let (mut holding, mut unsaved) = (BTreeSet::new(), Vec::new());
        for &id in inodes {
            let inode = self.namespace.inode(id).await?;
            if !inode.is_dir() && inode.attachment().is_none() {
                return Err(Error::failed(
                    "a file that was named is not in a write-back folder, so it cannot be saved",
                ));
            }
            holding.extend(inode.attachment().map(|attachment| attachment.root));
        }
        for root in roots.into_iter().flatten().collect::<BTreeSet<_>>() {
            let above = retry(|| self.namespace.ancestry(root)).await?;
            if inodes.is_empty() || holding.contains(&root) || above.iter().any(|dir| inodes.contains(dir)) {
                unsaved.extend(self.order(root, Job::Flush).await?);
            }
        }
        unsaved.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(unsaved)
    }

    async fn order(&self, root: InodeId, job: Job) -> Result<Vec<Unsaved>> {
        let work = Work { root, job };
        self.cluster.under_one_ring(|_| self.namespace.slots.call(root.slot(), &work)).await
    }
}
