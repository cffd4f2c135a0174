//! Saving the changes in writable attached folders to the global file system.
//!
//! There is no journal. Each inode in such a folder records its names in the mount and what the global file system has
//! of it, so it is unsaved exactly when the two differ, through failovers and checkpoints too. The node that serves the
//! folder's root works in rounds to make them agree.

mod append;
mod attributes;
mod collect;
mod copy;
mod join;
mod records;
mod restless;
mod round;
mod save;
mod target;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::control::Unsaved;
use ifs_proto::{Error, Inode, InodeId, Nanos, OriginUpdate, Result, Rules, SavedState, Update, rpc};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::OwnedMutexGuard;

use super::global::Global;
use super::links::{Links, SavedForm};
use super::source::Source;
use crate::cluster::Cluster;
use crate::namespace::Namespace;
use crate::runtime::Queue;
use crate::runtime::clock::{Instant, sleep, timeout};
use crate::transfer::Transfer;
use crate::vfs::Vfs;
use collect::Collector;
pub use records::update_all;
use restless::Restless;
pub use round::Scope;
use round::{Report, Round, Tools};
use writer::{InterruptWrites, Writer};

/// How long changes gather before a round. A delay that is shorter shortens this too.
const LINGER: Duration = Duration::from_millis(1500);
const MIN_LINGER: Duration = Duration::from_millis(100);
/// The longest that the background leaves a full target alone.
const MAX_BACK_OFF: Duration = Duration::from_secs(60);
/// Rounds without progress after which a flush gives up.
const FLUSH_TRIES: u32 = 3;
/// The same for rounds that each mend something of the same files, such as one of their names that has vanished.
const MENDING_TRIES: u32 = 64;
/// The part of a time limit that is kept for removing unfinished files and finding out what is left.
const MAX_WIND_DOWN: Duration = Duration::from_secs(2);
const MAX_NOTES: usize = 10_000;
const KEEPS_CHANGING: &str = "it keeps changing, or waits for another change that is not saved";
const OUT_OF_TIME: &str = "the time ran out";

rpc! {
    /// The sender serves unsaved inodes of this attachment.
    Wake { root: InodeId } -> ();
    /// The attachments for which the receiver has work, and how many files it has saved so far.
    UnsavedRoots {} -> (BTreeSet<InodeId>, u64);
    /// Has the receiver publish what its kernel has sent of open files.
    PublishBuffers {} -> ();
    /// For the node that serves the root. Only [`Scope::All`] is answered with notes.
    SaveFolder { root: InodeId, scope: Scope, within: Option<Duration> } -> Vec<Unsaved>;
}

/// What the node that serves an attachment's root keeps for it.
#[derive(Default)]
struct Folder {
    /// Held by the one job that is running. Has the time before which no round starts unasked.
    turn: Arc<tokio::sync::Mutex<Option<Instant>>>,
    /// How many flushes with a time limit are waiting.
    hurries: AtomicU32,
    restless: Mutex<Restless>,
    /// For the next flush to pass on.
    notes: Mutex<Vec<Unsaved>>,
    /// The links into the pool that have been saved, each with a sum of what stands for it on the target.
    links: Mutex<BTreeMap<InodeId, u64>>,
}

/// While it is held, nothing else works on the attachment's target.
pub struct Turn {
    pub root: InodeId,
    folder: Arc<Folder>,
    not_before: OwnedMutexGuard<Option<Instant>>,
}

pub struct WriteBack {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    vfs: Arc<Vfs>,
    tools: Arc<Tools>,
    woken: Queue<InodeId>,
    folders: Mutex<FxHashMap<InodeId, Arc<Folder>>>,
    /// Held while this node's writers wait for room, so that they ask once for all.
    making_room: tokio::sync::Mutex<(Option<Instant>, u64)>,
}

impl WriteBack {
    /// Nothing is saved unasked before [`Self::begin`].
    pub fn start(
        transfer: Arc<Transfer>,
        vfs: Arc<Vfs>,
        global: Arc<Global>,
        source: Arc<Source>,
        links: Arc<Links>,
        delay: Duration,
    ) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let (collector, writer) =
            (Collector::start(transfer.clone(), vfs.clone()), Writer::start(transfer.clone(), global.clone()));
        let tools = Arc::new(Tools { namespace: namespace.clone(), global, source, links, collector, writer, delay });
        let (woken, folders, making_room) = Default::default();
        let this = Arc::new(Self { cluster, namespace, transfer, vfs, tools, woken, folders, making_room });
        this.cluster.on(&this, |this, _, Wake { root }| async move {
            this.woken.push(root);
            Ok(())
        });
        this.cluster.on(&this, |this, _, UnsavedRoots {}| async move {
            this.namespace.owner.wait_for_intents().await?;
            let mut roots = this.unsaved_roots();
            // A round that is under way marks files as saved before it syncs their directories.
            let has_work =
                |it: &Folder| it.turn.try_lock().is_err() || !it.notes.lock().is_empty() || !it.links.lock().is_empty();
            let routing = this.cluster.routing();
            roots.extend(
                this.folders.lock().iter().filter(|it| routing.serves(it.0.slot()) && has_work(it.1)).map(|it| *it.0),
            );
            Ok((roots, this.transfer.stats.saved_files.get()))
        });
        this.cluster.on(&this, |this, _, PublishBuffers {}| async move {
            this.vfs.publish_buffers().await;
            Ok(())
        });
        this.cluster.on(&this, |this, _, SaveFolder { root, scope, within }| async move {
            let mut lines = match within {
                Some(limit) => this.save_within(root, limit).await?,
                None => this.save(&this.turn(root).await?, scope).await?,
            };
            if scope == Scope::All {
                lines.append(&mut this.folder(root).notes.lock());
            }
            Ok(lines)
        });
        this
    }

    pub fn begin(self: &Arc<Self>) {
        self.cluster.runtime.jobs.spawn("attach.report_unsaved", self.clone().keep_waking());
        self.cluster.runtime.jobs.spawn("attach.start_rounds", self.clone().keep_saving());
    }

    pub fn collector(&self) -> &Collector {
        &self.tools.collector
    }

    pub async fn copy_up(&self, id: InodeId) -> Result<()> {
        self.tools.writer.copy_up(id).await
    }

    fn folder(&self, root: InodeId) -> Arc<Folder> {
        self.folders.lock().entry(root).or_default().clone()
    }

    /// Drops what is kept for a folder that is no longer attached, and returns the notes that nobody has been given.
    pub fn forget(&self, turn: &Turn) -> Vec<Unsaved> {
        turn.folder.links.lock().clear();
        std::mem::take(&mut turn.folder.notes.lock())
    }

    pub async fn turn(&self, root: InodeId) -> Result<Turn> {
        let folder = self.folder(root);
        let mut not_before = folder.turn.clone().lock_owned().await;
        *not_before = None;
        if self.cluster.routing().serves(root.slot()) {
            Ok(Turn { root, folder, not_before })
        } else {
            Err(Error::NotMine)
        }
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
            self.namespace.owner.queues.unsaved.take();
            let (begun, roots) = (Instant::now(), self.unsaved_roots());
            // Going through a large backlog must stay a small part of this node's work.
            let pause = (self.linger() / 3).max(20 * begun.elapsed()).min(MAX_BACK_OFF);
            for &root in &roots {
                let _ = self.namespace.slots.call(root.slot(), &Wake { root }).await;
            }
            if roots.is_empty() {
                tokio::select! {
                    () = self.namespace.owner.queues.unsaved.filled() => {}
                    _ = self.cluster.wait_for_view(|now| now.view.since != since) => {}
                }
            } else {
                sleep(pause).await;
            }
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            self.woken.filled().await;
            sleep(self.linger()).await;
            for root in self.woken.take() {
                // A round that hangs with its target must not hold up other attachments.
                let (this, folder, begun) = (self.clone(), self.folder(root), Instant::now());
                let Ok(not_before) = folder.turn.clone().try_lock_owned() else { continue };
                if not_before.is_some_and(|not_before| begun < not_before) {
                    continue;
                }
                let mut turn = Turn { root, folder, not_before };
                self.cluster.runtime.jobs.spawn("attach.round", async move {
                    let report = this.round_unasked(&turn).await;
                    let pause = report.as_ref().ok().and_then(|report| this.pause_after(report, begun.elapsed()));
                    *turn.not_before = pause.map(|pause| Instant::now() + pause);
                    let failure = report.map(|report| report.failed.into_values().next());
                    if !matches!(failure, Ok(None)) {
                        tracing::info!(?failure, "cannot write back yet");
                    }
                });
            }
        }
    }

    async fn round_unasked(&self, turn: &Turn) -> Result<Report> {
        let report = self.round(turn, Scope::Rested, &BTreeSet::new()).await?;
        let is_overdue = turn.folder.restless.lock().is_overdue(&report.resting, self.tools.delay.max(MIN_LINGER));
        if is_overdue { self.round(turn, Scope::Still, &BTreeSet::new()).await } else { Ok(report) }
    }

    fn linger(&self) -> Duration {
        self.tools.delay.clamp(MIN_LINGER, LINGER)
    }

    /// How long a further round would be of no use, after one that took this long.
    fn pause_after(&self, report: &Report, took: Duration) -> Option<Duration> {
        if report.target_full {
            // A large file would otherwise be written up to the quota again and again.
            return Some((10 * took).min(MAX_BACK_OFF));
        }
        let since = report.resting_since.filter(|_| report.failed.is_empty() && report.again.is_empty())?;
        let rested = Duration::from_nanos(self.cluster.net.clock.now().saturating_sub(since).max(0) as u64);
        Some(self.tools.delay.saturating_sub(rested))
    }

    /// Gives the folder other rules, and sets its records right by them before anything more is saved.
    pub async fn set_rules(&self, turn: &Turn, rules: Rules) -> Result<()> {
        let root = self.namespace.update(turn.root, Update::Origin(OriginUpdate::SetRules(rules))).await?;
        let Some(attachment) = root.attachment().filter(|attachment| attachment.writable) else { return Ok(()) };
        // What fails here is left to the rounds, which report it.
        self.tools.adopt_below([turn.root].into()).await;
        self.tools.spare_scratch(attachment).await
    }

    async fn round(&self, Turn { root, folder, .. }: &Turn, scope: Scope, owed: &BTreeSet<InodeId>) -> Result<Report> {
        let mut report = Round::run(&self.tools, *root, scope, folder.hurries.load(SeqCst) > 0, owed).await?;
        self.transfer.stats.saved_files.add(report.saved_files);
        folder.links.lock().extend(report.links.drain(..));
        let mut notes = folder.notes.lock();
        for note in report.notes.drain(..) {
            tracing::info!(?note.path, note.cause);
            match notes.len() {
                ..MAX_NOTES => notes.push(note),
                MAX_NOTES => notes.push(Unsaved {
                    cause: format!("{}; there are more such notes than can be listed", note.cause),
                    ..note
                }),
                _ => {}
            }
        }
        Ok(report)
    }

    /// Saves what is unsaved now, and returns what could not be. What is changed meanwhile cannot keep it from ending.
    pub async fn save(&self, turn: &Turn, scope: Scope) -> Result<Vec<Unsaved>> {
        self.save_until(turn, scope, None).await
    }

    async fn save_until(&self, turn: &Turn, scope: Scope, deadline: Option<Instant>) -> Result<Vec<Unsaved>> {
        if scope == Scope::All {
            self.check_links(&turn.folder).await;
        }
        let (mut owed, mut tries) = (BTreeSet::new(), 0);
        loop {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return self.left_over(turn.root).await;
            }
            let Report { mut failed, again, .. } = self.round(turn, scope, &owed).await?;
            failed.retain(|id, _| tries == 0 || owed.contains(id));
            let left: BTreeSet<_> = failed.keys().chain(&again).copied().collect();
            let was_interrupted = failed.values().any(|failure| failure.cause == OUT_OF_TIME);
            // A flush with a time limit is waiting for the turn, and does this one's work too.
            if was_interrupted && deadline.is_none() && turn.folder.hurries.load(SeqCst) > 0 {
                return Ok(failed.into_values().collect());
            }
            tries = if owed == left && !was_interrupted { tries + 1 } else { 1 };
            if left.is_empty() || tries >= if again.is_empty() { FLUSH_TRIES } else { MENDING_TRIES } {
                for id in again {
                    let inode = match self.namespace.inode(id).await {
                        Err(Error::Stale) => continue,
                        inode => inode?,
                    };
                    failed.entry(id).or_insert(self.line_for(turn.root, &inode, KEEPS_CHANGING).await);
                }
                return Ok(failed.into_values().collect());
            }
            owed = left;
        }
    }

    /// Marks as unsaved the links into the pool whose goals have changed or moved since they were saved.
    async fn check_links(&self, folder: &Folder) {
        let links = folder.links.lock().clone();
        for (id, sum) in links {
            let inode = self.namespace.inode(id).await.ok();
            let Some((inode, origin)) = inode.as_ref().and_then(|inode| Some((inode, inode.origin()?))) else {
                folder.links.lock().remove(&id);
                continue;
            };
            // A copy outlives its goal.
            let Ok(Some(form @ (SavedForm::Link(_) | SavedForm::Copy(_)))) = self.tools.links.saved_form(inode).await
            else {
                continue;
            };
            if self.tools.links.sum(&form).await != sum {
                let state = SavedState {
                    names: Vec::new(),
                    version: SavedState::NO_VERSION,
                    ctime: Nanos::MIN,
                    ..origin.saved
                };
                let outdated = OriginUpdate::Saved { attachment: origin.attachment, gone: Vec::new(), state };
                let _ = self.namespace.update(id, Update::Origin(outdated)).await;
            }
        }
    }

    /// Small files first. Writes that are under way give way to them, and are given up when the time is nearly over.
    async fn save_within(self: &Arc<Self>, root: InodeId, limit: Duration) -> Result<Vec<Unsaved>> {
        let (this, folder, wind_down) = (self.clone(), self.folder(root), MAX_WIND_DOWN.min(limit / 4));
        let deadline = Instant::now() + limit - wind_down;
        folder.hurries.fetch_add(1, SeqCst);
        if folder.turn.try_lock().is_err() {
            self.interrupt_writes();
        }
        let mut saving = self.cluster.runtime.jobs.spawn("attach.flush_in_time", async move {
            let unsaved = async { this.save_until(&this.turn(root).await?, Scope::All, Some(deadline)).await }.await;
            folder.hurries.fetch_sub(1, SeqCst);
            unsaved
        });
        let ended = match timeout(limit - wind_down, &mut saving).await {
            Err(_) => (self.interrupt_writes(), timeout(wind_down * 3 / 4, saving).await).1,
            ended => ended,
        };
        match ended {
            Ok(unsaved) => unsaved?,
            Err(_) => self.left_over(root).await,
        }
    }

    fn interrupt_writes(&self) {
        self.tools.writer.interruptions.add(1);
        let cluster = self.cluster.clone();
        self.cluster.runtime.jobs.spawn("attach.interrupt_writes", async move {
            let routing = cluster.routing();
            let others = routing.view.live().filter(|member| member.id != routing.me);
            join_all(others.map(|member| cluster.call(member.id, &InterruptWrites {}))).await
        });
    }

    async fn left_over(&self, root: InodeId) -> Result<Vec<Unsaved>> {
        let mut lines = Vec::new();
        for item in self.tools.collector.collect(root, false).await? {
            lines.push(self.line_for(root, &item.inode, OUT_OF_TIME).await);
        }
        Ok(lines)
    }

    async fn line_for(&self, root: InodeId, inode: &Inode, cause: &str) -> Unsaved {
        let place = inode
            .origin()
            .and_then(|origin| origin.names.iter().chain(&origin.saved.names).chain(&origin.scratch_names).next());
        self.tools.line(root, place, cause.into()).await
    }

    async fn survey(&self) -> Result<(BTreeSet<InodeId>, u64)> {
        let (roots, saves): (Vec<_>, Vec<_>) =
            self.cluster.with_stable_ring(|_| self.cluster.ask_all(&UnsavedRoots {})).await?.into_iter().unzip();
        Ok((roots.into_iter().flatten().collect(), saves.into_iter().sum()))
    }

    /// Flushes the attachments that hold or lie below `inodes`; all, if none is given.
    pub async fn flush(&self, inodes: &[InodeId], within: Option<Duration>) -> Result<Vec<Unsaved>> {
        let (begun, (roots, _), mut holding) = (Instant::now(), self.survey().await?, BTreeSet::new());
        for &id in inodes {
            let inode = self.namespace.inode(id).await?;
            if !inode.is_dir() && inode.attachment().is_none() {
                return Err(Error::failed(
                    "a file that was named is not in a write-back folder, so it cannot be saved",
                ));
            }
            holding.extend(inode.attachment().map(|attachment| attachment.root));
        }
        let flush = async |root: InodeId| {
            let above = self.cluster.retry(|| self.namespace.ancestry(root)).await?;
            match inodes.is_empty() || holding.contains(&root) || above.iter().any(|dir| inodes.contains(dir)) {
                true => self.order(root, Scope::All, within.map(|limit| limit.saturating_sub(begun.elapsed()))).await,
                false => Ok(Vec::new()),
            }
        };
        let mut lines = join_all(roots.into_iter().map(flush)).await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        lines.sort_by(|a, b| a.path.cmp(&b.path));
        lines.dedup_by(|a, b| (&a.path, &a.cause) == (&b.path, &b.cause));
        Ok(lines)
    }

    pub async fn order(&self, root: InodeId, scope: Scope, within: Option<Duration>) -> Result<Vec<Unsaved>> {
        let request = SaveFolder { root, scope, within };
        self.cluster.with_stable_ring(|_| self.namespace.slots.call(root.slot(), &request)).await
    }

    /// Saves open files too, so that the pool may drop its copies. Returns how many saves the pool has made so far.
    pub async fn save_for_room(&self) -> Result<u64> {
        let asked = Instant::now();
        let mut last = self.making_room.lock().await;
        if last.0.is_none_or(|begun| begun < asked) {
            let begun = Instant::now();
            self.cluster.call_all(&PublishBuffers {}).await;
            let (roots, mut saves) = self.survey().await?;
            if !roots.is_empty() {
                join_all(roots.into_iter().map(|root| self.order(root, Scope::ForRoom, None))).await;
                saves = self.survey().await?.1;
            }
            *last = (Some(begun), saves);
        }
        Ok(last.1)
    }
}
