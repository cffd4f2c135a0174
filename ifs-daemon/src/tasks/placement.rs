//! Chooses the node on which a task would finish first, from what the caller's daemon knows. It does no I/O.

use std::collections::BTreeMap;

use ifs_proto::control::Location;
use ifs_proto::tasks::{Requirements, Resources, TaskLoad, TaskRequest};
use ifs_proto::{Error, Member, MemberState, NodeId, Result, Routing};
use rustc_hash::FxHashMap;

use super::messages::Objection;

/// Until the node has measured it: 1 Gbit/s.
const ASSUMED_BYTES_PER_SECOND: f64 = 125e6;
/// The round trips before a remote file's first byte.
const FETCH_LATENCY_SECONDS: f64 = 0.0005;
/// What a start on another node costs more than one on the caller's.
const REMOTE_START_SECONDS: f64 = 0.001;
/// A node of which nothing is known may well turn the task away, which costs a round trip.
const UNKNOWN_SECONDS: f64 = 0.0005;
/// A node that has lately been closed is asked last.
const CLOSED_SECONDS: f64 = 1e12;
/// The share by which a task slows down when all other cores are busy. It spreads tasks that are otherwise indifferent.
const CROWDING: f64 = 0.005;

/// How long each node would take to fetch a task's inputs.
#[derive(Default)]
pub struct Fetching {
    all_seconds: f64,
    spared_seconds: FxHashMap<String, f64>,
}

impl Fetching {
    pub fn new(inputs: impl Iterator<Item = Location>, bytes_per_second: Option<f64>) -> Self {
        let (mut fetching, rate) = (Self::default(), bytes_per_second.unwrap_or(ASSUMED_BYTES_PER_SECOND).max(1.0));
        for Location { size, nodes } in inputs {
            // Holes, and bytes that no node holds, cost every node the same.
            let size = size.min(nodes.values().sum());
            let seconds = |bytes: u64| match bytes < size {
                true => bytes as f64 / rate,
                false => size as f64 / rate + FETCH_LATENCY_SECONDS,
            };
            fetching.all_seconds += seconds(size);
            for (node, bytes) in nodes {
                *fetching.spared_seconds.entry(node).or_default() += seconds(bytes);
            }
        }
        fetching
    }

    fn seconds(&self, node: &str) -> f64 {
        self.all_seconds - self.spared_seconds.get(node).unwrap_or(&0.0)
    }
}

/// What the caller's daemon knows of one node.
#[derive(Clone, Copy, Default)]
pub struct Knowledge {
    /// What its own callers' tasks there use and ask for, which it knows exactly.
    pub own_busy_cores: u64,
    pub own_reserved: Resources,
    /// The rest of the node's load, if it has heard of that lately.
    pub others: Option<TaskLoad>,
}

pub struct Choice {
    pub node: NodeId,
    pub others_busy_cores: f32,
    /// The task's reservation seems to be free there.
    pub has_room: bool,
}

/// Says why the member cannot take the task, as far as the member list tells.
pub fn objection(member: &Member, requirements: &Requirements) -> Option<Objection> {
    let (has, reserved) = (member.profile.resources, requirements.reserved);
    Some(match member.state {
        MemberState::Down => Objection::Down,
        MemberState::Draining => Objection::Draining,
        _ if !requirements.labels.iter().all(|label| member.profile.labels.contains(label)) => Objection::Label,
        _ if has.cores < reserved.cores.max(requirements.min_cores.into()) => Objection::Cores,
        _ if has.gpus < reserved.gpus => Objection::Gpus,
        _ if has.memory_bytes < reserved.memory_bytes => Objection::Memory,
        _ => return None,
    })
}

/// `refusals` are what nodes have answered already. Among equals, the search starts at the place `first`.
pub fn choose(
    request: &TaskRequest,
    fetching: &Fetching,
    routing: &Routing,
    refusals: &BTreeMap<NodeId, Objection>,
    first: usize,
    knowledge: impl Fn(NodeId) -> Knowledge,
) -> Result<Choice> {
    let objection = |member: &Member| objection(member, &request.requirements).or(refusals.get(&member.id).copied());
    let members = &routing.view.members;
    let (before, after) = members.split_at(first % members.len().max(1));
    let is_wanted = |member: &&Member| request.node.as_ref().is_none_or(|name| *name == member.profile.name);
    let wanted = after.iter().chain(before).filter(is_wanted);
    let rate = |member: &Member| {
        let (lost_seconds, choice) = weigh(request, member, knowledge(member.id));
        let start_seconds = if member.id == routing.me { 0.0 } else { REMOTE_START_SECONDS };
        (lost_seconds + start_seconds + fetching.seconds(&member.profile.name), choice)
    };
    let best = wanted.clone().filter(|member| objection(member).is_none()).map(rate).min_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|best| best.1).ok_or_else(|| no_fit(request, members, wanted.filter_map(objection).collect()))
}

/// Estimates how much later the task would finish there than on an idle node.
fn weigh(request: &TaskRequest, member: &Member, known: Knowledge) -> (f64, Choice) {
    let (has, asked) = (member.profile.resources, request.requirements.reserved);
    let (others, cores) =
        (known.others.unwrap_or(TaskLoad { spare: has, ..TaskLoad::default() }), has.cores.max(1) as f64);
    let has_room = asked.fits_in(has.minus(known.own_reserved)) && asked.fits_in(others.spare);
    let busy = known.own_busy_cores as f64 + f64::from(others.busy_cores);
    let stretch = ((busy + request.requirements.busy_cores() as f64) / cores).max(1.0);
    let turns = if has_room { 0.0 } else { 1.0 + known.own_reserved.share_of(has) };
    let doubt_seconds = match known.others {
        None => UNKNOWN_SECONDS,
        Some(load) if load.is_closed => CLOSED_SECONDS,
        Some(_) => 0.0,
    };
    let lost_seconds = request.seconds * (turns + stretch - 1.0 + CROWDING * (busy / cores).min(1.0)) + doubt_seconds;
    (lost_seconds, Choice { node: member.id, others_busy_cores: others.busy_cores, has_room })
}

fn no_fit(request: &TaskRequest, members: &[Member], mut objections: Vec<Objection>) -> Error {
    objections.sort_unstable();
    Error::Failed(match (&request.node, objections.last()) {
        (Some(name), None) => {
            let names: Vec<_> = members.iter().take(20).map(|member| member.profile.name.as_str()).collect();
            format!("the pool has no node {name:?}; it has {}", names.join(", "))
        }
        (Some(name), Some(&objection)) if objection <= Objection::Slow => format!("{name} is {}", objection.text()),
        (Some(name), Some(objection)) => format!("{name} cannot take the task, as a node {}", objection.text()),
        (None, _) => {
            let counts = objections.chunk_by(|a, b| a == b).map(|same| format!("{} {}", same.len(), same[0].text()));
            format!("no node can take the task: {}", counts.collect::<Vec<_>>().join(", "))
        }
    })
}
