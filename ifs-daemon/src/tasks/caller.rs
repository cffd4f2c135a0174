//! The work of a caller's daemon: it finds the task a node, and connects the caller to it.
//!
//! Only the best node is asked, and a few more if that turns out to be busy, so the traffic does not grow with the pool.
//! A task that must wait is in line at one node, and moves when another is heard to have room.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::control::MAX_INODES;
use ifs_proto::tasks::{Assignment, Requirements, TaskId, TaskRequest};
use ifs_proto::{Error, InodeId, MemberState, NodeId, Result, Routing};
use tokio::net::UnixStream;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Tasks;
use super::ledger::Event;
use super::messages::{Claim, Objection, ReleaseClaim, Terms, Verdict};
use super::placement::{self, Fetching};
use super::relay::Relay;
use crate::runtime::clock::{Instant, sleep};

/// After this many nodes have turned out to be busier than was thought, the next takes the task however busy it is.
const MAX_TRIES: u32 = 3;
/// A task in line asks again this often, in case its offer or its claim was lost.
const ASK_AGAIN: Duration = Duration::from_secs(30);

/// A task on this node's ledger. Dropping it gives up all its claims.
struct Ticket {
    tasks: Arc<Tasks>,
    id: TaskId,
    request: Arc<TaskRequest>,
    events: UnboundedReceiver<Event>,
    /// The nodes that may have a claim of it.
    claimed: Vec<NodeId>,
}

/// A task that has been granted its room.
pub struct Placed {
    pub assignment: Assignment,
    ticket: Ticket,
    node: NodeId,
}

impl Tasks {
    /// Waits until a node has room for the task.
    pub async fn place(self: &Arc<Self>, request: TaskRequest) -> Result<Placed> {
        if !request.may_move {
            return self.place_as_asked(request).await;
        }
        // Whoever has chosen the node has weighed the other requirements.
        let requirements = Requirements { reserved: request.requirements.reserved, ..Requirements::default() };
        match self.place_as_asked(TaskRequest { requirements, ..request.clone() }).await {
            Err(Error::Failed(_)) => self.place_as_asked(TaskRequest { node: None, ..request }).await,
            placed => placed,
        }
    }

    async fn place_as_asked(self: &Arc<Self>, request: TaskRequest) -> Result<Placed> {
        let request = Arc::new(request);
        let (id, events) = self.ledger.lock().add(self.cluster.me(), request.clone())?;
        let mut ticket = Ticket { tasks: self.clone(), id, request, events, claimed: Vec::new() };
        let (node, gpus) = ticket.find_room().await?;
        let routing = self.cluster.routing();
        let profile = &routing.view.member(node).ok_or(Error::Unreachable)?.profile;
        let (name, mount, is_local) = (profile.name.clone(), profile.mount.clone(), node == routing.me);
        let assignment = Assignment { id, node: name, mount, is_local, gpus, caller_gpus: self.gpus.clone() };
        Ok(Placed { assignment, ticket, node })
    }

    /// Inputs that cannot be found favour no node. The task is the one to complain of them.
    async fn find_inputs(&self, request: &TaskRequest) -> Fetching {
        if request.node.is_some() || request.inputs.is_empty() {
            return Fetching::default();
        }
        let inodes: Vec<_> = request.inputs.iter().take(MAX_INODES).copied().map(InodeId).collect();
        let found = Box::pin(self.transfer.locate(&inodes)).await.unwrap_or_default();
        Fetching::new(found.into_iter().flatten(), self.monitor.forecast().fetch_bytes_per_second)
    }
}

impl Ticket {
    async fn find_room(&mut self) -> Result<(NodeId, Vec<String>)> {
        let (tasks, is_named) = (self.tasks.clone(), self.request.node.is_some());
        let (fetching, first) = (tasks.find_inputs(&self.request).await, tasks.cluster.runtime.random().usize(..));
        let (mut refusals, mut tries) = (BTreeMap::new(), 0);
        loop {
            let (routing, own_load) = (tasks.cluster.routing(), tasks.load(Some(tasks.cluster.me())));
            let choice = {
                let mut ledger = tasks.ledger.lock();
                ledger.assign(self.id, None);
                ledger.hear(routing.me, own_load);
                let known = |node| ledger.knowledge(node);
                let choice = placement::choose(&self.request, &fetching, &routing, &refusals, first, known)?;
                ledger.assign(self.id, Some(choice.node));
                choice
            };
            let (node, is_last) = (choice.node, is_named || tries >= MAX_TRIES || !choice.has_room);
            let terms =
                Terms { is_named, waits: is_last, assumed_busy_cores: (!is_last).then_some(choice.others_busy_cores) };
            match self.claim(node, terms).await? {
                Verdict::Granted { gpus } => return Ok((node, gpus)),
                Verdict::Busy => tries += 1,
                Verdict::Refused(objection) => _ = refusals.insert(node, objection),
                Verdict::Queued => match Box::pin(self.wait_in_line(&routing, node, terms)).await? {
                    Some(room) => return Ok(room),
                    None => (refusals, tries) = (BTreeMap::new(), 0),
                },
            }
        }
    }

    async fn claim(&mut self, node: NodeId, terms: Terms) -> Result<Verdict> {
        self.claimed.extend((!self.claimed.contains(&node)).then_some(node));
        let (cluster, requirements) = (&self.tasks.cluster, self.request.requirements.clone());
        let (verdict, load) = match cluster.call(node, &Claim { task: self.id, requirements, terms }).await {
            Err(Error::Unreachable) => return Ok(Verdict::Refused(Objection::Down)),
            answer => answer.map_err(|error| cluster.with_node_name(node, error))?,
        };
        if matches!(verdict, Verdict::Busy | Verdict::Refused(_)) {
            self.claimed.retain(|&other| other != node);
        }
        let mut ledger = self.tasks.ledger.lock();
        ledger.hear(node, load);
        if !matches!(verdict, Verdict::Refused(_)) {
            ledger.hint(&cluster.routing(), node, Some(load.spare));
        }
        Ok(verdict)
    }

    /// Gives `None` if the task has lost its place, because the node is leaving.
    async fn wait_in_line(
        &mut self,
        seen: &Routing,
        node: NodeId,
        terms: Terms,
    ) -> Result<Option<(NodeId, Vec<String>)>> {
        let tasks = self.tasks.clone();
        let has_left = |now: &Routing| now.view.member(node).is_none_or(|it| it.state != MemberState::Up);
        loop {
            if !terms.is_named {
                tasks.ledger.lock().welcome_hints(self.id);
            }
            let (asked, terms) = tokio::select! {
                biased;
                event = self.events.recv() => match event.ok_or(Error::Unreachable)? {
                    Event::Offered { node: from, gpus } if from == node => return Ok(Some(self.settle(node, gpus))),
                    Event::Offered { .. } => continue,
                    Event::Hint(other) => (other, Terms { waits: false, ..terms }),
                },
                _ = tasks.cluster.wait_for_view(has_left) => break,
                _ = tasks.cluster.parted(seen.me, node) => break,
                () = sleep(ASK_AGAIN) => (node, terms),
            };
            match self.claim(asked, terms).await? {
                Verdict::Granted { gpus } => return Ok(Some(self.settle(asked, gpus))),
                Verdict::Refused(_) if asked == node => break,
                _ => {}
            }
        }
        // This is awaited, so that it cannot undo a new claim at the same node.
        let _ = tasks.cluster.call(node, &ReleaseClaim { task: self.id }).await;
        self.claimed.retain(|&other| other != node);
        while self.events.try_recv().is_ok() {}
        Ok(None)
    }

    /// Keeps the claim at `node`, and gives up the others.
    fn settle(&mut self, node: NodeId, gpus: Vec<String>) -> (NodeId, Vec<String>) {
        self.tasks.ledger.lock().assign(self.id, Some(node));
        self.claimed.retain(|&other| other != node);
        self.release_claims();
        self.claimed.push(node);
        (node, gpus)
    }

    /// A release that overtakes its claim, or never arrives, is made up for by that node's audit.
    fn release_claims(&mut self) {
        for node in self.claimed.drain(..) {
            let (cluster, release) = (self.tasks.cluster.clone(), ReleaseClaim { task: self.id });
            self.tasks.cluster.runtime.jobs.spawn("tasks.release", async move { cluster.call(node, &release).await });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.release_claims();
        self.tasks.ledger.lock().remove(&self.tasks.cluster.routing(), self.id);
    }
}

impl Placed {
    /// Connects the caller to the task's parent, and returns when the task has ended.
    pub async fn run(mut self, caller: UnixStream) -> Result<()> {
        let (tasks, task) = (self.ticket.tasks.clone(), self.ticket.id);
        let (arriving, begun) = (tasks.ledger.lock().start(task), Instant::now());
        let has_ended_there = if self.assignment.is_local {
            tasks.run_for_local_caller(task, caller).await?;
            true
        } else {
            let relay = Relay { cluster: &tasks.cluster, peer: self.node, task, to_host: true };
            relay.run(caller, arriving, || tasks.ledger.lock().close_inbox(task)).await
        };
        self.ticket.claimed.retain(|_| !has_ended_there);
        if !has_ended_there {
            let (argv, seconds) = (&self.ticket.request.argv, begun.elapsed().as_secs_f64());
            Box::pin(tasks.history.record_lost(task, self.assignment.node.clone(), argv, seconds)).await;
        }
        Ok(())
    }

    /// Counts the task as running for as long as this lives, and gives the node on which the caller is to start it.
    pub fn start_elsewhere(&self) -> NodeId {
        self.ticket.tasks.ledger.lock().start(self.ticket.id);
        self.node
    }
}
