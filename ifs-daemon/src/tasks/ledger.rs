//! The tasks whose callers are on this node, and what has lately been heard of the other nodes' load.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::load::Booking;
use ifs_proto::tasks::{MAX_TASKS, Resources, TaskId, TaskLoad, TaskRequest, TaskState, TaskStatus};
use ifs_proto::{Error, NodeId, Result, Routing};
use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::messages::Carry;
use super::placement::{self, Knowledge};
use super::relay::Inbox;
use crate::runtime::clock::Instant;

/// What a node has said of its load is believed for this long. Heartbeats bring older news than its own answers do.
const LOAD_LIFE: Duration = Duration::from_secs(2);
const HEARSAY_AGE: Duration = Duration::from_secs(1);
/// Each task takes a descriptor, and this many are left for the daemon's other work.
const OTHER_DESCRIPTORS: u64 = 512;

/// What wakes a task that waits.
pub enum Event {
    Offered {
        node: NodeId,
        gpus: Vec<String>,
    },
    /// This other node may have room.
    Hint(NodeId),
}

struct Entry {
    request: Arc<TaskRequest>,
    /// Where it runs, is in line, or is being offered.
    node: Option<NodeId>,
    state: TaskState,
    since: Instant,
    events: UnboundedSender<Event>,
    inbox: Inbox,
}

#[derive(Default)]
pub struct Ledger {
    serial: u32,
    tasks: BTreeMap<TaskId, Entry>,
    /// The tasks that are in line and could move to another node, oldest first.
    movable: BTreeSet<TaskId>,
    /// The sums over `tasks`, by node.
    own: FxHashMap<NodeId, (u64, Resources)>,
    others: FxHashMap<NodeId, (TaskLoad, Instant)>,
}

impl Ledger {
    pub fn add(&mut self, me: NodeId, request: Arc<TaskRequest>) -> Result<(TaskId, UnboundedReceiver<Event>)> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = descriptors.saturating_sub(OTHER_DESCRIPTORS).min(MAX_TASKS as u64);
        if self.tasks.len() as u64 >= most {
            let cure = if most < MAX_TASKS as u64 { ", or raise the job's `ulimit -Hn`" } else { "" };
            return Err(Error::Failed(format!(
                "{most} tasks from this node wait or run already; start fewer at once{cure}"
            )));
        }
        self.serial = self.serial.wrapping_add(1);
        let (task, (events, receiver)) = (TaskId::new(me, self.serial), mpsc::unbounded_channel());
        let (state, since, inbox) = (TaskState::Waiting, Instant::now(), Inbox::default());
        self.tasks.insert(task, Entry { request, node: None, state, since, events, inbox });
        Ok((task, receiver))
    }

    pub fn has(&self, task: TaskId) -> bool {
        self.tasks.contains_key(&task)
    }

    pub fn ids(&self) -> Vec<TaskId> {
        self.tasks.keys().copied().collect()
    }

    /// Counts the task toward this node's load from now on, and no longer toward that of its earlier one.
    pub fn assign(&mut self, task: TaskId, node: Option<NodeId>) {
        self.movable.remove(&task);
        let Some(entry) = self.tasks.get_mut(&task) else { return };
        let (cores, reserved) = (entry.request.requirements.busy_cores(), entry.request.requirements.reserved);
        if let Some(earlier) = std::mem::replace(&mut entry.node, node).and_then(|earlier| self.own.get_mut(&earlier)) {
            *earlier = (earlier.0 - cores, earlier.1.minus(reserved));
        }
        if let Some(node) = node {
            let sum = self.own.entry(node).or_default();
            *sum = (sum.0 + cores, sum.1.plus(reserved));
        }
    }

    /// Lets the task be told of other nodes that may have room. Each hint takes that back.
    pub fn welcome_hints(&mut self, task: TaskId) {
        self.movable.insert(task);
    }

    /// Gives what will arrive for the task's caller.
    pub fn start(&mut self, task: TaskId) -> UnboundedReceiver<Bytes> {
        let (inbox, arriving) = Inbox::open();
        self.tasks
            .entry(task)
            .and_modify(|it| (it.state, it.since, it.inbox) = (TaskState::Running, Instant::now(), inbox));
        arriving
    }

    pub fn receive(&mut self, carry: &Carry, bytes: Bytes) -> bool {
        self.tasks.get_mut(&carry.task).map(|entry| entry.inbox.receive(carry, bytes)).is_some()
    }

    pub fn close_inbox(&mut self, task: TaskId) {
        self.tasks.entry(task).and_modify(|entry| entry.inbox.close());
    }

    pub fn remove(&mut self, routing: &Routing, task: TaskId) {
        let node = self.tasks.get(&task).and_then(|entry| entry.node);
        self.assign(task, None);
        let Some((entry, node)) = self.tasks.remove(&task).zip(node) else { return };
        let freed = entry.request.requirements.reserved;
        if freed != Resources::default() && entry.state == TaskState::Running {
            self.others.entry(node).and_modify(|(load, _)| load.spare = load.spare.plus(freed));
            self.hint(routing, node, None);
        }
    }

    pub fn take_offer(&self, task: TaskId, node: NodeId, gpus: Vec<String>) -> bool {
        let entry = self.tasks.get(&task).filter(|entry| entry.node == Some(node));
        entry.map(|entry| entry.events.send(Event::Offered { node, gpus })).is_some()
    }

    pub fn knowledge(&self, node: NodeId) -> Knowledge {
        let (own_busy_cores, own_reserved) = self.own.get(&node).copied().unwrap_or_default();
        let others = self.others.get(&node).filter(|heard| heard.1.elapsed() < LOAD_LIFE).map(|heard| heard.0);
        Knowledge { own_busy_cores, own_reserved, others }
    }

    /// Takes in a node's own answer, which leaves out this node's tasks.
    pub fn hear(&mut self, node: NodeId, load: TaskLoad) {
        self.others.insert(node, (load, Instant::now()));
    }

    /// Takes in a heartbeat's report, which counts all tasks.
    pub fn hear_of_idle(&mut self, routing: &Routing, node: NodeId, load: TaskLoad) {
        if self.others.get(&node).is_none_or(|heard| heard.1.elapsed() > HEARSAY_AGE) {
            let busy_cores = (load.busy_cores - self.knowledge(node).own_busy_cores as f32).max(0.0);
            self.hear(node, TaskLoad { busy_cores, ..load });
        }
        self.hint(routing, node, Some(load.spare));
    }

    /// Has the oldest task that is in line elsewhere, and might fit there, try the node.
    pub fn hint(&mut self, routing: &Routing, node: NodeId, spare: Option<Resources>) {
        let Some(member) = routing.view.member(node) else { return };
        let may_fit = |task: &TaskId| {
            let entry = &self.tasks[task];
            let needs = &entry.request.requirements;
            entry.node != Some(node)
                && spare.is_none_or(|spare| needs.reserved.fits_in(spare))
                && placement::objection(member, needs).is_none()
        };
        if let Some(task) = self.movable.iter().copied().find(may_fit) {
            self.movable.remove(&task);
            let _ = self.tasks[&task].events.send(Event::Hint(node));
        }
    }

    pub fn list(&self, routing: &Routing) -> Vec<TaskStatus> {
        let status = |(&id, entry): (&TaskId, &Entry)| TaskStatus {
            id,
            node: entry.node_name(routing),
            argv: entry.request.argv.clone(),
            state: entry.state,
            seconds: entry.since.elapsed().as_secs_f64(),
        };
        self.tasks.iter().map(status).collect()
    }

    /// Each comes with its age in seconds. A task that names its node is left out, since whoever chose that counts it.
    pub fn bookings(&self, routing: &Routing) -> Vec<(Booking, f64)> {
        let booking = |entry: &Entry| {
            let (cores, seconds) = (entry.request.requirements.busy_cores() as u32, entry.request.seconds);
            // A booking with a process counts as started.
            let pid = (entry.state == TaskState::Running).then(std::process::id);
            (Booking { node: entry.node_name(routing), cores, seconds, pid }, entry.since.elapsed().as_secs_f64())
        };
        self.tasks.values().filter(|entry| entry.request.node.is_none()).map(booking).collect()
    }
}

impl Entry {
    fn node_name(&self, routing: &Routing) -> String {
        self.node.and_then(|node| routing.view.member(node)).map(|it| it.profile.name.clone()).unwrap_or_default()
    }
}
