//! Makes lost files again, for `--remake`, by running the tasks that made them.
//!
//! The server of the root's slot finds the least set of tasks (`plan`) and has each run once, however many readers wait.
//! A task runs where a hidden folder stands in for the pool (`stand_in`), and its node adopts the bytes only if their sum
//! is that of the lost ones (`rerun`).

mod plan;
mod rerun;
mod stand_in;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared, try_join_all};
use ifs_proto::tasks::{Requirements, TaskId, TaskRequest};
use ifs_proto::{Epoch, Error, InodeId, Phase, Result, Routing, SharedInode, rpc};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Config;
use crate::cluster::Cluster;
use crate::history::{History, Version};
use crate::namespace::Namespace;
use crate::runtime::SingleFlight;
use crate::runtime::clock::Instant;
use crate::stats::Counter;
use crate::tasks::Tasks;
use crate::transfer::{Transfer, lost_bytes};
use crate::vfs::Vfs;
use plan::Step;
pub use stand_in::StandIn;

/// A file is tried this often if the pool's members change meanwhile.
const ATTEMPTS: u32 = 3;

rpc! {
    RemakeFile { inode: InodeId } -> ();
    /// `twins` stand for the inputs that are gone. Answered with those for the outputs that came out the same,
    /// and with whether the task ended as it did at first.
    RunAgain { task: TaskId, folder: InodeId, twins: Twins } -> (Twins, bool);
}

/// Files in hidden folders that have the bytes of these versions.
type Twins = BTreeMap<Version, InodeId>;
type Running = BoxFuture<'static, Result<Arc<Outcome>>>;

/// What a task has made again. Its folder is removed once no later task needs it.
struct Outcome {
    command: String,
    began_in: Epoch,
    has_ended_alike: bool,
    twins: Twins,
    _folder: stand_in::Folder,
}

pub struct Remake {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    vfs: Arc<Vfs>,
    history: Arc<History>,
    tasks: Arc<Tasks>,
    is_on: bool,
    mount: PathBuf,
    /// The read-only attached folders, from the top of the pool.
    sources: Vec<OsString>,
    /// The files for which this node's readers wait.
    awaited: SingleFlight<InodeId, ()>,
    /// The tasks that this node has run again, for as long as something needs their outcomes.
    runs: Mutex<FxHashMap<TaskId, WeakShared<Running>>>,
    /// The files that have come out different. Every reader would otherwise have their tasks run once more.
    /// If the task has failed, which it may not do next time, they have the view and the time of that.
    differing: Mutex<BTreeMap<Version, Option<(Epoch, Instant)>>>,
    /// The files whose failures have been logged.
    reported: Mutex<BTreeSet<Version>>,
    folders_made: Counter,
    /// For the tasks that run again here, by their parents' process ids.
    stand_ins: Mutex<FxHashMap<u32, Arc<StandIn>>>,
}

impl Remake {
    pub fn start(config: &Config, transfer: Arc<Transfer>, vfs: Arc<Vfs>, tasks: Arc<Tasks>) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let sources = config.attachments.iter().filter(|it| !it.writable).map(|it| it.name.clone().into()).collect();
        let (runs, differing, reported, folders_made, stand_ins) = Default::default();
        let this = Arc::new(Self {
            awaited: SingleFlight::new(&cluster.runtime.jobs, "remake.await_file"),
            cluster,
            namespace,
            transfer,
            vfs,
            history: tasks.history.clone(),
            tasks,
            is_on: config.history.remake,
            mount: config.mount.clone(),
            sources,
            runs,
            differing,
            reported,
            folders_made,
            stand_ins,
        });
        this.cluster.on(&this, |this, _, RemakeFile { inode }| async move { this.lead(inode).await });
        this.cluster.on(&this, |this, from, request: RunAgain| async move {
            tokio::select! {
                outcome = this.run_here(request) => outcome,
                error = this.cluster.parted(this.cluster.me(), from) => Err(error),
            }
        });
        this
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn stand_in(&self, pid: u32) -> Option<Arc<StandIn>> {
        self.stand_ins.lock().get(&pid).cloned()
    }

    /// The file whose bytes this one shows, if it is in a hidden folder and has none of its own.
    pub fn original(&self, id: InodeId) -> Option<(InodeId, SharedInode)> {
        self.is_on.then(|| self.stand_ins.lock().values().find_map(|stand_in| stand_in.original(id)))?
    }

    pub async fn read_original(
        &self,
        (id, inode): (InodeId, SharedInode),
        offset: u64,
        len: u64,
    ) -> Result<Vec<Bytes>> {
        let range = offset.min(inode.size)..offset.saturating_add(len).min(inode.size);
        Ok(vec![self.transfer.read_version(id, &inode, range).await?.into()])
    }

    /// Waits until the file has its lost bytes again, or it is known that it will not.
    pub async fn restore(self: &Arc<Self>, inode: InodeId) -> Result<()> {
        let this = self.clone();
        let ask = async move {
            for attempt in 1.. {
                let seen = this.cluster.with_stable_ring(async |routing| Ok(routing.view.epoch)).await?;
                let outcome = this.namespace.slots.call(InodeId::ROOT.slot(), &RemakeFile { inode }).await;
                if outcome.is_ok() || attempt == ATTEMPTS || this.cluster.routing().view.epoch == seen {
                    return outcome;
                }
            }
            Err(Error::Lost)
        };
        self.awaited.join(inode, || ask).await
    }

    /// Removes the folders that a dead node, or the pool before a restore, has left.
    pub async fn run_phase(&self, routing: &Routing) {
        if routing.view.phase == Phase::Steady && routing.serves(InodeId::ROOT.slot()) {
            let _ = self.sweep().await;
        }
    }

    async fn lead(self: Arc<Self>, id: InodeId) -> Result<()> {
        let (inode, cached) = self.namespace.locate_copies(&[id]).await?.pop().flatten().ok_or(Error::Stale)?;
        let (wanted, routing) = (Version { inode: id, number: inode.version }, self.cluster.routing());
        if lost_bytes(&inode, &cached, &routing) == 0 {
            return Ok(());
        }
        let remade = async {
            let last = self.start_all(self.plan(wanted).await?).pop().ok_or(Error::Lost)?;
            self.twin_in(&*last.await?, wanted).map(drop)
        };
        let Err(error) = remade.await else { return Ok(()) };
        if self.reported.lock().insert(wanted) {
            let path = self.history.find_paths(&BTreeSet::from([id])).await.ok().and_then(|mut found| found.pop());
            tracing::warn!("cannot make {:?} again: {error}", path.unwrap_or_default().1);
        }
        Err(error)
    }

    fn twin_in(&self, outcome: &Outcome, file: Version) -> Result<InodeId> {
        outcome.twins.get(&file).copied().ok_or_else(|| {
            let failed = (!outcome.has_ended_alike).then(|| (outcome.began_in, Instant::now()));
            self.differing.lock().insert(file, failed);
            let what = if outcome.has_ended_alike { "has made other bytes" } else { "has failed" };
            Error::Failed(format!("`{}` {what} this time", outcome.command))
        })
    }

    /// Starts the steps that are not under way. Each waits for those that it needs, which come before it.
    fn start_all(self: &Arc<Self>, steps: Vec<Step>) -> Vec<Shared<Running>> {
        let (mut runs, mut started) = (self.runs.lock(), Vec::<Shared<Running>>::new());
        runs.retain(|_, run| run.upgrade().is_some());
        for step in steps {
            let id = step.task;
            let run = runs.get(&id).and_then(WeakShared::upgrade).unwrap_or_else(|| {
                let earlier = step.needs.iter().map(|(at, files)| (started[*at].clone(), files.clone())).collect();
                let job = self.cluster.runtime.jobs.spawn("remake.task", self.clone().run_after(step, earlier));
                job.map(|joined| joined?).boxed().shared()
            });
            runs.extend(run.downgrade().map(|weak| (id, weak)));
            started.push(run);
        }
        started
    }

    async fn run_after(
        self: Arc<Self>,
        step: Step,
        earlier: Vec<(Shared<Running>, Vec<Version>)>,
    ) -> Result<Arc<Outcome>> {
        let (outcomes, mut twins) = (try_join_all(earlier.iter().map(|it| it.0.clone())).await?, Twins::new());
        for (outcome, (_, files)) in outcomes.iter().zip(&earlier) {
            for file in files {
                twins.insert(*file, self.twin_in(outcome, *file)?);
            }
        }
        let inputs = step.inputs.iter().chain(twins.values()).map(|id| id.0).collect();
        // It reserves nothing, since the tasks that wait for it may hold all there is.
        let (requirements, argv) = (Requirements::default(), vec![step.command.clone()]);
        let placed = self
            .tasks
            .place(TaskRequest { node: None, may_move: false, requirements, inputs, seconds: step.seconds, argv })
            .await?;
        let (folder, began_in) = (self.make_folder().await?, self.cluster.routing().view.epoch);
        let request = RunAgain { task: step.task, folder: folder.id, twins };
        let ((twins, has_ended_alike), _) =
            self.cluster.call_once(placed.start_elsewhere(), &request, Default::default()).await?;
        Ok(Arc::new(Outcome { command: step.command, began_in, has_ended_alike, twins, _folder: folder }))
    }
}
