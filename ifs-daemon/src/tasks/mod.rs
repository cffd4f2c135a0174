//! Places tasks and has them started. It never orders or retries one.
//!
//! A task has two daemons, which may be the same. Its caller's chooses a node ([`caller`]). That node counts what its
//! tasks hold, so that all callers agree, and hands the caller's connection to its resident launcher ([`host`]). No
//! daemon holds a task's descriptors: closing one on the daemon's own mount could wait for the daemon itself.

mod attend;
mod caller;
mod host;
mod launcher;
mod ledger;
mod messages;
mod placement;
mod relay;
mod reservations;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use ifs_proto::load::Booking;
use ifs_proto::tasks::{Resources, TaskId, TaskStatus};
use ifs_proto::{Error, NodeId, Result};
use parking_lot::Mutex;

use crate::Config;
use crate::cluster::Cluster;
use crate::history::History;
use crate::monitor::Monitor;
use crate::runtime::clock::{sleep, timeout};
use crate::transfer::Transfer;
use host::Host;
use launcher::Launcher;
use ledger::Ledger;
use messages::{Carry, Claim, Excuse, FindForgotten, ListTasks, Offer, ReleaseClaim, StartLauncher};

/// As often as heartbeats are sent.
const SHARE_LOAD_EVERY: Duration = Duration::from_millis(500);
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Tasks {
    cluster: Arc<Cluster>,
    transfer: Arc<Transfer>,
    pub monitor: Arc<Monitor>,
    pub history: Arc<History>,
    launcher: Launcher,
    pub capacity: Resources,
    gpus: Vec<String>,
    /// The tasks that run or wait here, and those whose callers are here.
    host: Mutex<Host>,
    ledger: Mutex<Ledger>,
    /// The daemon has been told to end.
    is_ending: AtomicBool,
    /// A drain does not wait for these.
    excused: Mutex<BTreeSet<TaskId>>,
}

impl Tasks {
    pub fn start(config: &Config, transfer: Arc<Transfer>, monitor: Arc<Monitor>, history: Arc<History>) -> Arc<Self> {
        let (cluster, config) = (transfer.cluster.clone(), config.tasks.clone());
        let capacity =
            Resources { cores: config.cores.into(), gpus: config.gpus.len() as u64, memory_bytes: config.memory_bytes };
        let (launcher, host) = (Launcher::new(&cluster.runtime, config.launcher), Mutex::new(Host::new(capacity)));
        let (ledger, is_ending, excused) = Default::default();
        let gpus = config.gpus;
        let this = Arc::new(Self {
            cluster,
            transfer,
            monitor,
            history,
            launcher,
            capacity,
            gpus,
            host,
            ledger,
            is_ending,
            excused,
        });
        let cluster = &this.cluster;
        cluster.on(&this, |this, from, claim: Claim| async move { this.answer_claim(from, claim).await });
        cluster.on(&this, |this, _, ReleaseClaim { task }| async move {
            this.release(task);
            Ok(())
        });
        cluster.on(&this, |this, from, Offer { task, gpus }| async move {
            Ok(this.ledger.lock().take_offer(task, from, gpus))
        });
        cluster.on_bulk(&this, |this, _, carry: Carry, bytes| async move {
            let is_known = match carry.to_host {
                true => this.receive_for_task(&carry, bytes),
                false => this.ledger.lock().receive(&carry, bytes),
            };
            Ok((is_known, Bytes::new()))
        });
        cluster.on(&this, |this, _, FindForgotten { mut tasks }| async move {
            let ledger = this.ledger.lock();
            tasks.retain(|&task| !ledger.has(task));
            Ok(tasks)
        });
        cluster.on(&this, |this, _, ListTasks {}| async move { Ok(this.ledger.lock().list(&this.cluster.routing())) });
        cluster.on(&this, |this, _, Excuse { tasks }| async move {
            this.excused.lock().extend(tasks);
            Ok(())
        });
        cluster.on(&this, |this, _, StartLauncher {}| async move { this.launcher.pid().await.map(drop) });
        cluster.runtime.jobs.spawn("tasks.share_load", this.clone().share_load());
        cluster.runtime.jobs.spawn("tasks.audit", this.clone().audit());
        this
    }

    /// Gives the process id of this node's. A node that has died meanwhile needs none.
    pub async fn start_launchers(&self) -> Result<u32> {
        for (node, started) in self.cluster.call_all(&StartLauncher {}).await {
            if let Err(error @ Error::Failed(_)) = started {
                return Err(self.cluster.with_node_name(node, error));
            }
        }
        self.launcher.pid().await
    }

    /// From now on the node takes only its own callers' tasks, and those that name it.
    pub fn close(&self) {
        self.is_ending.store(true, Relaxed);
    }

    /// The tasks of this node's callers, for `ifs place` to count.
    pub fn bookings(&self) -> Vec<(Booking, f64)> {
        self.ledger.lock().bookings(&self.cluster.routing())
    }

    /// Lists the tasks of every node that answers.
    pub async fn list_all(&self) -> Vec<TaskStatus> {
        let nodes: Vec<_> = self.cluster.routing().view.live().map(|member| member.id).collect();
        let ask = |node| async move { timeout(LIST_TIMEOUT, self.cluster.call(node, &ListTasks {})).await.ok()?.ok() };
        let lists: Vec<_> = stream::iter(nodes).map(ask).buffered(256).collect().await;
        lists.into_iter().flatten().flatten().collect()
    }

    /// Tells nodes that are about to be drained not to wait for these tasks.
    pub async fn excuse(&self, nodes: &[NodeId], tasks: Vec<TaskId>) -> Result<()> {
        let request = Excuse { tasks };
        for &node in nodes.iter().filter(|_| !request.tasks.is_empty()) {
            self.cluster.call(node, &request).await?;
        }
        Ok(())
    }

    /// Counts the tasks that run or wait here, and those that have their callers here.
    pub fn count(&self) -> usize {
        let hosted = self.host.lock().ids().len();
        hosted + self.ledger.lock().ids().len()
    }

    /// Waits until no task runs here, and none has its caller here.
    pub async fn wait_until_idle(&self) {
        let is_busy = || {
            let hosted = self.host.lock().ids();
            hosted.into_iter().chain(self.ledger.lock().ids()).any(|task| !self.excused.lock().contains(&task))
        };
        while is_busy() {
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Gives the heartbeats this node's load, and takes in what they have brought of others'.
    async fn share_load(self: Arc<Self>) {
        loop {
            self.cluster.runtime.tick(SHARE_LOAD_EVERY).await;
            let (routing, load) = (self.cluster.routing(), self.load(None));
            let has_room = load.busy_cores < self.capacity.cores as f32 || load.spare.cores + load.spare.gpus > 0;
            let own = (has_room && !load.is_closed).then_some(load);
            let others = {
                let mut idle = self.cluster.idle.lock();
                idle.own = own;
                std::mem::take(&mut idle.others)
            };
            let mut ledger = self.ledger.lock();
            for (node, load) in others.into_iter().chain(own.map(|load| (routing.me, load))) {
                ledger.hear_of_idle(&routing, node, load);
            }
        }
    }
}
