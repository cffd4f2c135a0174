//! The ranking itself: nodes, their queues, and what a task would lose on each. No I/O, and no clock but `now`, which
//! is in seconds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use crate::queue::{Booked, Queue};
use crate::wire::{Booking, NodeLoad, NodeState, NodeStatus};
use crate::{Error, Result, Task};

/// Until some node has measured it: 1 Gbit/s.
const ASSUMED_BYTES_PER_SECOND: f64 = 125e6;
/// The round trips before a remote file's first byte.
const FETCH_LATENCY_SECONDS: f64 = 0.0005;
/// The share by which a task slows down when all other cores are busy. It spreads tasks that are otherwise indifferent.
const CROWDING: f64 = 0.005;
/// Lower tickets are for the bookings of other commands, which go first.
const FIRST_TICKET: u64 = 1 << 32;

/// One node's prospects for a task.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The node's name.
    pub name: String,
    /// The bytes of the inputs that it holds.
    pub local_bytes: u64,
    /// How much later the task would finish there than on an idle node with all its inputs.
    pub seconds: f64,
}

/// Where a task was sent.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The node's name.
    pub node: String,
    ticket: u64,
}

/// Bytes by node name, for each input that is in the pool.
pub(crate) type Holdings<'a> = FxHashMap<&'a PathBuf, Holding>;

pub(crate) struct Holding {
    pub size: u64,
    pub nodes: BTreeMap<String, u64>,
}

#[derive(Debug)]
struct Node {
    name: String,
    state: NodeState,
    labels: Vec<String>,
    load: NodeLoad,
    bytes_per_second: f64,
    /// Busy cores that no booking explains.
    background: f64,
    /// Whether no other daemon runs on its cores.
    alone: bool,
    queue: Queue,
}

#[derive(Debug, Default)]
pub(crate) struct Board {
    /// Never shrinks, so that indexes last.
    nodes: Vec<Node>,
    index: FxHashMap<String, usize>,
    /// The nodes that will hold each input because of a task placed here, with that task's ticket.
    fetching: FxHashMap<PathBuf, FxHashMap<usize, u64>>,
    foreign: Vec<(usize, u64)>,
    tickets: u64,
}

impl Board {
    /// Takes in what the nodes say of themselves. Call `set_bookings` next.
    pub fn set_nodes(&mut self, members: &[NodeStatus]) {
        let rate = |member: &NodeStatus| member.report.as_ref()?.load.fetch_bytes_per_second.filter(|rate| *rate > 0.0);
        let mut rates: Vec<f64> = members.iter().filter_map(rate).collect();
        rates.sort_by(f64::total_cmp);
        let usual_rate = rates.get(rates.len() / 2).copied().unwrap_or(ASSUMED_BYTES_PER_SECOND);
        self.nodes.iter_mut().for_each(|node| node.state = NodeState::Down);
        for member in members {
            let mut node = Node {
                name: member.name.clone(),
                state: if member.report.is_some() { member.state } else { NodeState::Down },
                labels: member.labels.clone(),
                load: member.report.as_ref().map(|report| report.load.clone()).unwrap_or_default(),
                bytes_per_second: rate(member).unwrap_or(usual_rate),
                background: 0.0,
                alone: true,
                queue: Queue::default(),
            };
            if let Some(&at) = self.index.get(&member.name) {
                node.queue = std::mem::take(&mut self.nodes[at].queue);
                self.nodes[at] = node;
            } else {
                self.index.insert(member.name.clone(), self.nodes.len());
                self.nodes.push(node);
            }
        }
    }

    /// Replaces the bookings of other commands, and brings every queue up to `now`.
    pub fn set_bookings(&mut self, bookings: &[(Booking, f64)], now: f64) {
        self.foreign.drain(..).for_each(|(at, ticket)| self.nodes[at].queue.remove(ticket));
        for (ticket, (booking, age)) in (0..).zip(bookings) {
            let Some(&at) = self.index.get(&booking.node) else { continue };
            // Only a booking with a process is known to have started.
            let start = if booking.pid.is_some() { now - age } else { now };
            let task = Booked { cores: booking.cores, seconds: booking.seconds, start, held: true };
            self.nodes[at].queue.insert(ticket, task);
            self.foreign.push((at, ticket));
        }
        self.share_out_background(now);
        self.nodes.iter_mut().for_each(|node| node.replan(now));
        self.fetching.retain(|_, nodes| {
            nodes.retain(|&at, &mut ticket| self.nodes[at].queue.holds(ticket));
            !nodes.is_empty()
        });
    }

    /// Daemons on one machine each measure all of its load, with noise of their own: they get equal parts of it.
    fn share_out_background(&mut self, now: f64) {
        let mut machines: FxHashMap<u64, (f64, f64, f64)> = FxHashMap::default();
        for node in self.nodes.iter().filter(|node| node.state != NodeState::Down) {
            let (daemons, busy, booked) = machines.entry(node.load.machine).or_default();
            *daemons += 1.0;
            *busy += node.load.busy_cores;
            *booked += node.queue.running_cores(now);
        }
        for node in &mut self.nodes {
            let unexplained = |(daemons, busy, booked): &(f64, f64, f64)| (busy / daemons - booked).max(0.0) / daemons;
            node.background = machines.get(&node.load.machine).map_or(0.0, unexplained);
            node.alone = machines.get(&node.load.machine).is_none_or(|&(daemons, ..)| daemons < 2.0);
        }
    }

    /// At least `count` nodes, best first; the earlier member wins a tie.
    pub fn rank(&self, task: &Task, holdings: &Holdings, count: usize, now: f64) -> Result<Vec<Candidate>> {
        let needs = self.needs(task, holdings);
        let fitting = self.nodes.iter().zip(&needs).filter(|(node, _)| node.objection(task).is_none());
        let mut ranked: Vec<_> = fitting
            .map(|(node, need)| Candidate {
                name: node.name.clone(),
                local_bytes: need.local_bytes,
                seconds: node.lost_seconds(task, need, now),
            })
            .collect();
        ranked.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        if ranked.len() < count { Err(self.no_fit(task, count)) } else { Ok(ranked) }
    }

    /// Books the task on the best node.
    pub fn place(&mut self, task: &Task, holdings: &Holdings, now: f64) -> Result<Placement> {
        let needs = self.needs(task, holdings);
        let fitting = self.nodes.iter().enumerate().filter(|(_, node)| node.objection(task).is_none());
        let costs = fitting.map(|(at, node)| (at, node.lost_seconds(task, &needs[at], now)));
        let (at, _) = costs.min_by(|a, b| a.1.total_cmp(&b.1)).ok_or_else(|| self.no_fit(task, 1))?;
        self.tickets += 1;
        let (ticket, node) = (FIRST_TICKET + self.tickets, &mut self.nodes[at]);
        let seconds = node.fetch_seconds(&needs[at]) + task.seconds() * node.stretch(task);
        node.queue.push(ticket, task.busy_cores(), seconds, task.until_finished, now);
        for path in &task.inputs {
            if holdings.get(path).is_some_and(|file| file.nodes.get(&node.name).is_none_or(|&held| held < file.size)) {
                self.fetching.entry(path.clone()).or_default().insert(at, ticket);
            }
        }
        Ok(Placement { node: node.name.clone(), ticket })
    }

    pub fn finish(&mut self, placement: &Placement, now: f64) {
        if let Some(&at) = self.index.get(&placement.node) {
            self.nodes[at].queue.remove(placement.ticket);
            self.nodes[at].replan(now);
        }
    }

    /// For each node. The work goes with the holders, not with inputs times nodes.
    fn needs(&self, task: &Task, holdings: &Holdings) -> Vec<Need> {
        let files = || task.inputs.iter().filter_map(|path| Some((path, holdings.get(path)?)));
        let missing_bytes = files().map(|(_, file)| file.size as f64).sum();
        let mut needs = vec![Need { local_bytes: 0, missing_bytes, missing_files: files().count() }; self.nodes.len()];
        for (path, file) in files() {
            let mut spare = |at: usize, bytes: u64, whole: bool| {
                needs[at].missing_bytes -= bytes as f64;
                needs[at].missing_files -= usize::from(whole);
            };
            let planned = self.fetching.get(path).into_iter().flatten();
            let mut planned: Vec<usize> =
                planned.filter(|&(&at, &ticket)| self.nodes[at].queue.holds(ticket)).map(|(&at, _)| at).collect();
            planned.sort_unstable();
            planned.iter().for_each(|&at| spare(at, file.size, true));
            let held = || file.nodes.iter().filter_map(|(name, &bytes)| Some((*self.index.get(name)?, bytes)));
            for (at, bytes) in held().filter(|(at, _)| planned.binary_search(at).is_err()) {
                spare(at, bytes.min(file.size), bytes >= file.size);
            }
            held().for_each(|(at, bytes)| needs[at].local_bytes = needs[at].local_bytes.saturating_add(bytes));
        }
        needs
    }

    fn no_fit(&self, task: &Task, count: usize) -> Error {
        let mut objections: BTreeMap<&str, usize> = BTreeMap::new();
        for objection in self.nodes.iter().filter_map(|node| node.objection(task)) {
            *objections.entry(objection).or_default() += 1;
        }
        let fitting = self.nodes.len() - objections.values().sum::<usize>();
        let reasons: Vec<_> = objections.iter().map(|(reason, nodes)| format!("{nodes} {reason}")).collect();
        let reasons = if reasons.is_empty() { "the pool has no more".into() } else { reasons.join(", ") };
        let reason = match count {
            1 => format!("no node can take the task: {reasons}"),
            _ => format!("{count} nodes are wanted and {fitting} can take the task: {reasons}"),
        };
        Error::NoFit { reason }
    }
}

/// What one node has and lacks of a task's inputs.
#[derive(Clone)]
struct Need {
    local_bytes: u64,
    missing_bytes: f64,
    missing_files: usize,
}

impl Node {
    fn objection(&self, task: &Task) -> Option<&'static str> {
        let free_bytes = self.load.free_memory_bytes;
        Some(match self.state {
            NodeState::Down => "down",
            NodeState::Draining => "draining",
            NodeState::Slow => "slow",
            _ if task.among.as_ref().is_some_and(|names| names.binary_search(&self.name).is_err()) => "not offered",
            _ if !task.labels.iter().all(|label| self.labels.contains(label)) => "without a required label",
            _ if self.load.cores < task.min_cores => "with too few cores",
            _ if free_bytes < task.min_free_bytes
                || (free_bytes as f64) < task.min_free_share * self.load.memory_bytes as f64 =>
            {
                "with too little free memory"
            }
            _ => return None,
        })
    }

    fn cores(&self) -> f64 {
        f64::from(self.load.cores.max(1))
    }

    fn replan(&mut self, now: f64) {
        // Moving a task to another daemon on the same cores would escape none of their load.
        let taken = if self.alone { self.background } else { 0.0 };
        self.queue.replan((self.cores() - taken).round() as usize, now);
    }

    fn fetch_seconds(&self, need: &Need) -> f64 {
        need.missing_bytes.max(0.0) / self.bytes_per_second + need.missing_files as f64 * FETCH_LATENCY_SECONDS
    }

    /// Unbooked work has no known end, so the task is taken to share the cores with it throughout.
    fn stretch(&self, task: &Task) -> f64 {
        ((self.background + f64::from(task.busy_cores())) / self.cores()).max(1.0)
    }

    fn lost_seconds(&self, task: &Task, need: &Need, now: f64) -> f64 {
        let crowd = (self.background + self.queue.busy_cores(now) as f64) / self.cores();
        let slowdown = self.stretch(task) - 1.0 + CROWDING * crowd.min(1.0);
        self.fetch_seconds(need) + self.queue.wait_seconds(task.busy_cores(), now) + task.seconds() * slowdown
    }
}

#[cfg(test)]
mod tests;
