//! The work of a task's own node: it grants room, starts the task through the launcher, and frees the room at its end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use ifs_proto::tasks::{Requirements, Resources, TaskId, TaskLoad};
use ifs_proto::{Epoch, Error, NodeId, Result};
use rustc_hash::FxHashMap;
use tokio::net::UnixStream;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Tasks;
use super::messages::{Carry, Claim, FindForgotten, Objection, Offer, Terms, Verdict};
use super::placement;
use super::relay::{Inbox, Relay};
use super::reservations::Reservations;
use crate::monitor::memory;
use crate::runtime::clock::timeout;

/// How often a node asks whether its tasks' callers are still there.
const AUDIT_EVERY: Duration = Duration::from_secs(10);
/// A node's load may exceed what a caller assumed by this much, as noise.
const TOLERATED_CORES: f32 = 0.5;

struct Hosted {
    caller: NodeId,
    /// This is zero once the task has ended, while its last output is still on its way.
    busy_cores: u64,
    is_started: bool,
    inbox: Inbox,
}

pub struct Host {
    tasks: FxHashMap<TaskId, Hosted>,
    reservations: Reservations,
    /// The sums of the tasks' busy cores: in all, and by their callers' nodes.
    busy_cores: u64,
    by_caller: FxHashMap<NodeId, u64>,
    /// Whether no other daemon has this one's cores, as of that view.
    is_alone: (Epoch, bool),
}

impl Host {
    pub fn new(capacity: Resources) -> Self {
        let (tasks, busy_cores, by_caller, is_alone) = Default::default();
        Self { tasks, reservations: Reservations::new(capacity), busy_cores, by_caller, is_alone }
    }

    pub fn ids(&self) -> Vec<TaskId> {
        self.tasks.keys().copied().collect()
    }

    fn add(&mut self, task: TaskId, caller: NodeId, requirements: &Requirements) {
        let busy_cores = requirements.busy_cores();
        self.tasks.insert(task, Hosted { caller, busy_cores, is_started: false, inbox: Inbox::default() });
        self.busy_cores += busy_cores;
        *self.by_caller.entry(caller).or_default() += busy_cores;
        self.reservations.ask(task, requirements.reserved);
    }
}

impl Tasks {
    /// This node's load, apart from the tasks of the callers on `without`.
    pub(super) fn load(&self, without: Option<NodeId>) -> TaskLoad {
        let (routing, forecast, mut host) = (self.cluster.routing(), self.monitor.forecast(), self.host.lock());
        if host.is_alone.0 != routing.view.epoch {
            let sharers = routing.view.live().filter(|member| member.profile.machine == forecast.machine);
            host.is_alone = (routing.view.epoch, sharers.count() < 2);
        }
        // To move a task to another daemon on the same cores would escape none of the machine's load.
        let measured = if host.is_alone.1 { forecast.busy_cores as f32 } else { 0.0 };
        let left_out = without.and_then(|node| host.by_caller.get(&node)).copied().unwrap_or(0);
        let is_ending = self.is_ending.load(Relaxed) && without != Some(routing.me);
        TaskLoad {
            busy_cores: measured.max(host.busy_cores as f32) - left_out as f32,
            spare: host.reservations.spare(),
            is_closed: forecast.slow || is_ending,
        }
    }

    pub(super) async fn answer_claim(&self, from: NodeId, claim: Claim) -> Result<(Verdict, TaskLoad)> {
        self.launcher.pid().await?;
        Ok((self.judge(from, &claim), self.load(Some(from))))
    }

    fn judge(&self, from: NodeId, Claim { task, requirements, terms }: &Claim) -> Verdict {
        let (load, objection) = (self.load(Some(from)), self.objection(from, requirements, terms));
        let mut host = self.host.lock();
        if !host.tasks.contains_key(task) {
            let is_full = {
                let own = host.by_caller.get(&from).copied().unwrap_or(0) + requirements.busy_cores();
                load.busy_cores + own as f32 > self.capacity.cores as f32
            };
            let is_busier = terms.assumed_busy_cores.is_some_and(|assumed| load.busy_cores > assumed + TOLERATED_CORES);
            match objection {
                Some(objection) => return Verdict::Refused(objection),
                None if is_full && is_busier => return Verdict::Busy,
                None if !terms.waits && !requirements.reserved.fits_in(host.reservations.spare()) => {
                    return Verdict::Busy;
                }
                None => host.add(*task, from, requirements),
            }
        }
        self.granted_gpus(&host, *task).map_or(Verdict::Queued, |gpus| Verdict::Granted { gpus })
    }

    fn objection(&self, from: NodeId, requirements: &Requirements, terms: &Terms) -> Option<Objection> {
        let routing = self.cluster.routing();
        let lacks_memory = || {
            let (total, free) = memory();
            free < requirements.min_free_bytes || (free as f64) < requirements.min_free_share * total as f64
        };
        let Some(me) = routing.view.member(routing.me) else { return Some(Objection::Down) };
        placement::objection(me, requirements).or(match () {
            () if !terms.is_named && from != me.id && self.is_ending.load(Relaxed) => Some(Objection::Ending),
            () if !terms.is_named && self.monitor.forecast().slow => Some(Objection::Slow),
            () if requirements.min_free_bytes == 0 && requirements.min_free_share == 0.0 => None,
            () => lacks_memory().then_some(Objection::FreeMemory),
        })
    }

    fn granted_gpus(&self, host: &Host, task: TaskId) -> Option<Vec<String>> {
        Some(host.reservations.gpus_of(task)?.iter().map(|&at| self.gpus[at].clone()).collect())
    }

    /// The caller has gone. A task that has started keeps its room until its parent has ended it.
    pub(super) fn release(self: &Arc<Self>, task: TaskId) {
        let mut host = self.host.lock();
        match host.tasks.get_mut(&task) {
            Some(hosted) if hosted.is_started => hosted.inbox.close(),
            _ => self.forget(&mut host, task),
        }
    }

    fn forget(self: &Arc<Self>, host: &mut Host, task: TaskId) {
        self.free_room(host, task);
        host.tasks.remove(&task);
    }

    fn free_room(self: &Arc<Self>, host: &mut Host, task: TaskId) {
        let Some(hosted) = host.tasks.get_mut(&task).filter(|hosted| hosted.busy_cores > 0) else { return };
        let (caller, busy_cores) = (hosted.caller, std::mem::take(&mut hosted.busy_cores));
        host.busy_cores -= busy_cores;
        *host.by_caller.entry(caller).or_default() -= busy_cores;
        for task in host.reservations.release(task) {
            let (this, caller) = (self.clone(), host.tasks[&task].caller);
            let offer = Offer { task, gpus: self.granted_gpus(host, task).unwrap_or_default() };
            self.cluster.runtime.jobs.spawn("tasks.offer", async move {
                if this.cluster.call(caller, &offer).await != Ok(true) {
                    this.release(task);
                }
            });
        }
    }

    /// The caller's connection goes to the task's parent as it is.
    pub(super) async fn run_for_local_caller(self: &Arc<Self>, task: TaskId, caller: UnixStream) -> Result<()> {
        self.host.lock().tasks.get_mut(&task).ok_or(Error::Stale)?.is_started = true;
        let ran = self.attend(task, caller, || self.free_room(&mut self.host.lock(), task)).await;
        self.forget(&mut self.host.lock(), task);
        ran
    }

    /// The first bytes start the task. Returns whether it is known.
    pub(super) fn receive_for_task(self: &Arc<Self>, carry: &Carry, bytes: Bytes) -> bool {
        let (mut host, task) = (self.host.lock(), carry.task);
        let is_granted = host.reservations.gpus_of(task).is_some();
        let Some(hosted) = host.tasks.get_mut(&task).filter(|it| it.is_started || is_granted) else { return false };
        if !std::mem::replace(&mut hosted.is_started, true) {
            let (inbox, arriving) = Inbox::open();
            hosted.inbox = inbox;
            let run = self.clone().run_for_remote_caller(task, hosted.caller, arriving);
            self.cluster.runtime.jobs.spawn("tasks.host", run);
        }
        hosted.inbox.receive(carry, bytes);
        true
    }

    async fn run_for_remote_caller(self: Arc<Self>, task: TaskId, caller: NodeId, arriving: UnboundedReceiver<Bytes>) {
        let relay = Relay { cluster: &self.cluster, peer: caller, task, to_host: false };
        let ran = async {
            let (ours, theirs) = UnixStream::pair()?;
            let run = self.attend(task, theirs, || self.free_room(&mut self.host.lock(), task));
            let close = || _ = self.host.lock().tasks.get_mut(&task).map(|hosted| hosted.inbox.close());
            tokio::join!(run, relay.run(ours, arriving, close)).0
        };
        if let Err(error) = ran.await {
            tracing::warn!(%error, "cannot start a task");
            relay.send(0, Bytes::new(), true).await;
        }
        self.forget(&mut self.host.lock(), task);
    }

    /// Releases the claims of callers that have gone unnoticed, or whose nodes have.
    pub(super) async fn audit(self: Arc<Self>) {
        loop {
            let seen = self.cluster.routing().view.epoch;
            let _ = timeout(AUDIT_EVERY, self.cluster.wait_for_view(|now| now.view.epoch != seen)).await;
            let mut by_caller = BTreeMap::<_, Vec<_>>::new();
            self.host.lock().tasks.iter().for_each(|(&task, it)| by_caller.entry(it.caller).or_default().push(task));
            let ask = async |(caller, tasks): (NodeId, Vec<TaskId>)| {
                let answer = self.cluster.call(caller, &FindForgotten { tasks: tasks.clone() }).await;
                let is_gone = !self.cluster.routing().view.is_live(caller);
                if is_gone { tasks } else { answer.unwrap_or_default() }
                    .into_iter()
                    .for_each(|task| self.release(task));
            };
            join_all(Vec::from_iter(by_caller.into_iter().map(ask))).await;
        }
    }
}
