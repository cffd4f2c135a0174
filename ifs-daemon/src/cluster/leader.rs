//! The leader's work: admitting nodes, renewing their leases, declaring deaths, keeping five voters, advancing phases.
//!
//! A lease ends at most [`LEASE`] after the leader last confirmed its quorum. A node is declared dead only when this
//! leader has gone longer than that without hearing from it, counted from when it began to lead. So a node that is
//! declared dead has stopped serving, whichever leader gave it its last lease.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::messages::{Admission, FromLeader, Heartbeat, Join, Propose, Renewal, Rpc, Usage};
use ifs_proto::tasks::TaskLoad;
use ifs_proto::{Epoch, Error, MemberState, NodeId, Phase, Profile, Proposal, Result, View, ViewUpdate};
use openraft::{BasicNode, ChangeMembers};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Notify;

use super::raft::Voter;
use crate::net::Net;
use crate::pool_dir::{BEAT, Contacts, PoolDir};
use crate::runtime::clock::{Instant, sleep, timeout};
use crate::runtime::{Job, Runtime};

pub const LEASE: Duration = Duration::from_millis(4500);
pub const HEARTBEAT: Duration = Duration::from_millis(500);
const CONFIRM_EVERY: Duration = Duration::from_millis(400);
/// A leader that goes this long without a quorum may itself have been paused, and counts every member's silence anew.
const CONFIRMED_FOR: Duration = Duration::from_secs(2);
/// This is added to the lease before a death is declared, for clocks that run at different rates.
const DEATH_MARGIN: Duration = Duration::from_millis(100);
/// A node that goes on asking for a lease for this long does not hear the answers. It gets no more, and so is replaced.
const DEAF_AFTER: Duration = Duration::from_secs(4);
/// Long enough for the others to elect a leader.
const KEEP_QUIET: Duration = Duration::from_secs(3);
pub const VOTERS: usize = 5;
/// How many reports of idle nodes the leader keeps, and how many of them one renewal passes on.
const IDLE_KEPT: usize = 64;
const IDLE_TOLD: usize = 4;
const STRANDED_TOLD: usize = 16;

pub struct Leader {
    runtime: Arc<Runtime>,
    pub voter: Arc<Mutex<Option<Voter>>>,
    leadership: Mutex<Option<Leadership>>,
    progress: Notify,
    voter_set: Notify,
    confirmed: Notify,
    /// The latest heartbeats that said that their node has room for a task, oldest first.
    idle: Mutex<VecDeque<(NodeId, TaskLoad)>>,
}

/// What this node has learnt since it began to lead. None of it is replicated.
struct Leadership {
    term: u64,
    confirmed: Instant,
    members: FxHashMap<NodeId, LastHeartbeat>,
    /// The members whose deaths have been proposed. They get no more leases.
    proposed_dead: FxHashSet<NodeId>,
    total: Usage,
    /// The phase that was last looked at, and how many members have yet to finish it.
    awaited: (Epoch, usize),
    stranded: Vec<NodeId>,
}

struct LastHeartbeat {
    at: Instant,
    /// The last phase that it has finished, or `None` until its first heartbeat to this leader.
    done: Option<Epoch>,
    usage: Usage,
    /// Since when it has been asking without a lease.
    leaseless: Option<Instant>,
}

impl Leader {
    pub fn start(net: &Net, pool_dir: PoolDir, pool: u64) -> Arc<Self> {
        let (voter, leadership, progress, voter_set, confirmed, idle) = Default::default();
        let leader =
            Arc::new(Self { runtime: net.runtime.clone(), voter, leadership, progress, voter_set, confirmed, idle });
        let asked = leader.clone();
        super::raft::answer(net, leader.voter.clone(), move || asked.leading().is_some());
        leader.on(net, |leader, voter, _, join: Join| async move { leader.admit(&voter, join).await });
        leader.on(net, |leader, voter, from, beat: Heartbeat| async move { leader.renew(voter, from, beat).await });
        leader.on(net, |_, voter, from, Propose { proposal }| async move {
            if !voter.view().is_live(from) {
                return Err(Error::Fenced);
            }
            Ok(View::clone(&*voter.propose(proposal).await?))
        });
        net.runtime.jobs.spawn("cluster.confirm_quorum", leader.clone().confirm_quorum());
        net.runtime.jobs.spawn("cluster.manage_members", leader.clone().manage_members());
        net.runtime.jobs.spawn("cluster.advertise", leader.clone().advertise(pool_dir, pool));
        leader
    }

    pub fn set_voter(&self, voter: Voter) {
        *self.voter.lock() = Some(voter);
        self.voter_set.notify_one();
    }

    /// Returns a member that this node, as the leader, has not heard from for so long.
    pub fn silent_for(&self, long: Duration) -> Option<NodeId> {
        let leadership = self.leadership.lock();
        leadership.as_ref()?.members.iter().find(|member| member.1.at.elapsed() > long).map(|member| *member.0)
    }

    /// Returns this node's voter if it leads, and has confirmed its quorum lately.
    pub fn leading(&self) -> Option<Voter> {
        let confirmed = self.leadership.lock().as_ref()?.confirmed;
        self.voter.lock().clone().filter(|_| confirmed.elapsed() < CONFIRMED_FOR)
    }

    pub async fn wait_until_leading(&self) -> Voter {
        loop {
            match self.leading() {
                Some(voter) => return voter,
                None => self.confirmed.notified().await,
            }
        }
    }

    fn on<R, T, F>(self: &Arc<Self>, net: &Net, handle: fn(Arc<Self>, Voter, NodeId, R) -> F)
    where
        R: Rpc<Reply = FromLeader<T>>,
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let leader = self.clone();
        net.on(move |header, request: R, _| {
            let leader = leader.clone();
            async move {
                let reply = match leader.leading() {
                    Some(voter) => FromLeader::Answer(handle(leader, voter, header.from, request).await?),
                    None => FromLeader::Elsewhere(leader.leader_hint()),
                };
                Ok((reply, Bytes::new()))
            }
        });
    }

    fn leader_hint(&self) -> Option<std::net::SocketAddr> {
        let voter = self.voter.lock().clone()?;
        let leader = voter.raft.metrics().borrow().current_leader.filter(|&leader| leader != voter.id.0)?;
        voter.view().member(NodeId(leader)).map(|member| member.profile.address)
    }

    async fn admit(&self, voter: &Voter, Join { profile, store }: Join) -> Result<Admission> {
        // A retry finds itself a member already.
        let admitted = |view: &View| view.live().find(|member| *member.profile == profile).map(|member| member.id);
        let mut view = voter.view();
        if admitted(&view).is_none() {
            // A daemon that has taken a dead member's port would get the requests that are meant for that member.
            let clashes = |other: &Profile| other.name == profile.name || other.address == profile.address;
            let namesake = view.live().find(|member| clashes(&member.profile) || Some(member.store) == store);
            if let Some(namesake) = namesake {
                let heard = self.leadership.lock().as_ref().and_then(|leadership| {
                    leadership.members.get(&namesake.id).filter(|heard| heard.done.is_some()).map(|heard| heard.at)
                });
                return Ok(Admission::NameTaken { silent: heard.is_none_or(|at| at.elapsed() > 2 * HEARTBEAT) });
            }
            if !view.has_room() {
                return Ok(Admission::Full);
            }
            view = voter.propose(Proposal::Join { profile: profile.clone(), store }).await?;
        }
        let id = admitted(&view).ok_or(Error::Unreachable)?;
        // While the pool forms, telling everyone of each join would cost the square of its size.
        Ok(Admission::Admitted(id, if view.phase == Phase::Forming { view.outline(id) } else { View::clone(&view) }))
    }

    /// Answers a heartbeat with a new lease. `None` tells the node that it is no longer a member.
    async fn renew(&self, voter: Voter, from: NodeId, beat: Heartbeat) -> Result<Option<Renewal>> {
        let view = voter.view();
        if view.epoch < beat.known {
            return Err(Error::Unreachable);
        }
        if !view.is_live(from) {
            return Ok(None);
        }
        let (lease, others, stranded) = {
            let mut leadership = self.leadership.lock();
            let leadership = leadership
                .as_mut()
                .filter(|leadership| !leadership.proposed_dead.contains(&from))
                .ok_or(Error::Unreachable)?;
            let earlier = leadership.members.get(&from).and_then(|heard| heard.leaseless);
            let leaseless = (!beat.has_lease).then(|| earlier.unwrap_or_else(Instant::now));
            if leaseless.is_some_and(|since| since.elapsed() > DEAF_AFTER)
                && view.phase != Phase::Forming
                && view.survives(from)
            {
                return Err(Error::Unreachable);
            }
            // A heartbeat may be overtaken by the next, which says that a phase's work is done.
            let done = leadership.members.get(&from).and_then(|heard| heard.done).max(Some(beat.done));
            let before = leadership
                .members
                .insert(from, LastHeartbeat { at: Instant::now(), done, usage: beat.usage, leaseless });
            // Looking at all members for each one's news would cost the square of their number.
            let ((since, awaited), done_before) =
                (&mut leadership.awaited, before.as_ref().and_then(|before| before.done));
            *awaited = awaited.saturating_sub(usize::from(done != done_before && done == Some(*since)));
            let may_vote = done_before.is_none() && view.voters.len() < VOTERS && view.phase != Phase::Forming;
            if may_vote || done != done_before && (*awaited == 0 || done > Some(*since)) {
                self.progress.notify_one();
            }
            let counted = before.map(|before| before.usage).unwrap_or_default();
            let others = Usage {
                used_bytes: leadership.total.used_bytes.saturating_sub(counted.used_bytes),
                inodes: leadership.total.inodes.saturating_sub(counted.inodes),
            };
            leadership.total = others + beat.usage;
            (LEASE.saturating_sub(leadership.confirmed.elapsed()), others, leadership.stranded.clone())
        };
        self.note_idle(from, beat.idle);
        let missed = Self::missed_by(&voter, beat.known);
        if beat.hold && missed.is_none() {
            self.runtime.tick(HEARTBEAT).await;
        }
        let (update, members) =
            (missed.or_else(|| Self::missed_by(&voter, beat.known)), voter.view().members.len() as u32);
        let idle = self.runtime.random().choose_multiple(self.idle.lock().iter().copied(), IDLE_TOLD);
        Ok(Some(Renewal { lease_ms: lease.as_millis() as u64, update, members, stranded, others, idle }))
    }

    fn missed_by(voter: &Voter, known: Epoch) -> Option<ViewUpdate> {
        let view = Some(voter.view()).filter(|view| view.epoch > known && view.phase != Phase::Forming)?;
        // The first whole view is large, and is given time to come through the tree.
        let whole = || (!voter.has_formed_within(2 * HEARTBEAT)).then(|| ViewUpdate::Whole(View::clone(&view)));
        voter.changes_since(known).or_else(whole)
    }

    fn note_idle(&self, node: NodeId, load: Option<TaskLoad>) {
        let mut idle = self.idle.lock();
        idle.retain(|report| report.0 != node);
        idle.extend(load.map(|load| (node, load)));
        if idle.len() > IDLE_KEPT {
            idle.pop_front();
        }
    }

    /// Checks again and again that a majority still follows this node, if it leads.
    async fn confirm_quorum(self: Arc<Self>) {
        let mut failing = None;
        loop {
            let voter = self.voter.lock().clone();
            let Some(voter) = voter else {
                self.voter_set.notified().await;
                continue;
            };
            let mut server = voter.raft.server_metrics();
            let (leads, term) = {
                let server = server.borrow_and_update();
                (server.state.is_leader(), server.vote.leader_id.term)
            };
            if !leads {
                (*self.leadership.lock(), failing) = (None, None);
                if server.changed().await.is_err() {
                    sleep(HEARTBEAT).await;
                }
                continue;
            }
            let asked = Instant::now();
            let confirmed = matches!(timeout(CONFIRMED_FOR, voter.raft.ensure_linearizable()).await, Ok(Ok(_)));
            if confirmed {
                self.extend_leadership(term, asked);
            }
            failing = (!confirmed).then(|| failing.unwrap_or_else(|| self.runtime.stopwatch()));
            // Followers that hear a leader elect no other, even if it cannot hear them.
            if failing.take_if(|since| since.elapsed() > CONFIRMED_FOR).is_some() {
                sleep(KEEP_QUIET).await;
            }
            sleep(if confirmed { CONFIRM_EVERY } else { CONFIRM_EVERY / 8 }).await;
        }
    }

    fn extend_leadership(&self, term: u64, confirmed: Instant) {
        let mut leadership = self.leadership.lock();
        match leadership
            .as_mut()
            .filter(|leadership| leadership.term == term && leadership.confirmed.elapsed() < CONFIRMED_FOR)
        {
            Some(leadership) => leadership.confirmed = confirmed,
            None => {
                // A death that was proposed before the quorum was lost may still be agreed.
                let earlier = leadership.take().filter(|leadership| leadership.term == term);
                let (proposed_dead, (members, total, awaited, stranded)) =
                    (earlier.map(|leadership| leadership.proposed_dead).unwrap_or_default(), Default::default());
                *leadership = Some(Leadership { term, confirmed, members, proposed_dead, total, awaited, stranded });
            }
        }
        self.confirmed.notify_one();
        self.progress.notify_one();
    }

    /// Proposes deaths, voters and the next phase, whenever a heartbeat or a confirmed quorum may call for one.
    async fn manage_members(self: Arc<Self>) {
        let mut election: Option<Job<()>> = None;
        loop {
            self.progress.notified().await;
            let Some(voter) = self.leading() else { continue };
            let view = voter.view();
            let voters = self.wanted_voters(&view);
            // Changing voters can stall on a node that has just died, and must not hold up saying so.
            if voters != view.voters && election.as_ref().is_none_or(|task| task.is_finished()) {
                let (leader, voter, voters) = (self.clone(), voter.clone(), voters.clone());
                election = Some(self.runtime.jobs.spawn("cluster.change_voters", async move {
                    if !matches!(timeout(Duration::from_secs(3), change_voters(&voter, voters)).await, Ok(Some(()))) {
                        sleep(CONFIRM_EVERY).await;
                    }
                    leader.progress.notify_one();
                }));
            }
            if let Some(proposal) = self.next_proposal(&view, voters == view.voters) {
                tracing::info!(?proposal, phase = ?view.phase, "proposing");
                if voter.propose(proposal).await.is_ok_and(|after| after.epoch > view.epoch) {
                    self.progress.notify_one();
                }
            }
        }
    }

    fn next_proposal(&self, view: &View, voters_settled: bool) -> Option<Proposal> {
        let mut leadership = self.leadership.lock();
        let leadership = leadership.as_mut()?;
        leadership.members.retain(|&id, _| view.is_live(id) || id >= view.next_id);
        leadership.total = leadership.members.values().fold(Usage::default(), |sum, heard| sum + heard.usage);
        leadership.proposed_dead.retain(|&id| view.is_live(id) && view.survives(id));
        leadership.stranded.clear();
        let mut awaited = 0;
        for member in view.live() {
            let unheard = || LastHeartbeat { at: Instant::now(), done: None, usage: Usage::default(), leaseless: None };
            let heard = leadership.members.entry(member.id).or_insert_with(unheard);
            let expired = leadership.confirmed.saturating_duration_since(heard.at) > LEASE + DEATH_MARGIN;
            if leadership.proposed_dead.contains(&member.id)
                || expired && (view.phase == Phase::Forming || view.survives(member.id))
            {
                leadership.proposed_dead.insert(member.id);
                return Some(Proposal::Died(member.id));
            }
            awaited += usize::from(heard.done != Some(view.since));
            if expired && leadership.stranded.len() < STRANDED_TOLD {
                leadership.stranded.push(member.id);
            }
        }
        leadership.awaited = (view.since, awaited);
        let all_done = awaited == 0;
        let ready = match view.phase {
            Phase::Forming | Phase::Steady => false,
            // Nodes mount after this phase, and may die at once.
            Phase::Loading => all_done && voters_settled,
            _ => all_done,
        };
        ready.then_some(Proposal::Advance { since: view.since })
    }

    fn wanted_voters(&self, view: &View) -> Vec<NodeId> {
        // A leader that is drained steps down, and the election must not fall within a phase that pauses calls.
        let stays = |id: &NodeId| {
            view.member(*id).is_some_and(|member| {
                member.state == MemberState::Up || member.is_live() && view.phase != Phase::Steady
            })
        };
        let mut voters: Vec<_> = view.voters.iter().copied().filter(stays).collect();
        if view.phase != Phase::Forming {
            let leadership = self.leadership.lock();
            let answers = |id: &NodeId| {
                let heard = leadership.as_ref().and_then(|leadership| leadership.members.get(id));
                heard.is_some_and(|heard| heard.done.is_some() && heard.at.elapsed() < LEASE / 2)
            };
            let host = |id: &NodeId| view.member(*id).map(|member| &member.profile.hostname);
            while voters.len() < VOTERS {
                let others = view.up().map(|member| member.id).filter(|id| !voters.contains(id)).filter(answers);
                // The death of one host should leave a majority.
                let neighbours = |id: &NodeId| voters.iter().filter(|voter| host(voter) == host(id)).count();
                let Some(next) = others.min_by_key(neighbours) else { break };
                voters.push(next);
            }
        }
        voters.sort_unstable();
        if voters.is_empty() { view.voters.clone() } else { voters }
    }

    /// Keeps the contacts in the pool folder fresh, for nodes that want to join.
    async fn advertise(self: Arc<Self>, pool_dir: PoolDir, pool: u64) {
        let mut written: (Option<Instant>, Vec<_>) = (None, Vec::new());
        loop {
            // New members are listed at once, or a pool whose founder dies early would seem to have ended.
            let tick = self.runtime.tick(HEARTBEAT);
            match self.leading() {
                Some(mut voter) => {
                    let is_news = |view: &Arc<View>| contacts(view) != written.1;
                    let news = async { voter.agreed.wait_for(is_news).await.is_ok() };
                    tokio::select! {
                        true = news => {}
                        () = tick => {}
                    }
                }
                None => tick.await,
            }
            let Some(voter) = self.leading() else { continue };
            let addresses = contacts(&voter.view());
            if written.0.is_some_and(|at| at.elapsed() < BEAT) && written.1 == addresses {
                continue;
            }
            written = (Some(Instant::now()), addresses.clone());
            let (pool_dir, contacts) = (pool_dir.clone(), Contacts::new(&self.runtime, pool, addresses));
            if let Ok(Err(error)) =
                self.runtime.jobs.blocking("pool_dir.refresh", move || pool_dir.refresh(&contacts)).await
            {
                tracing::info!("cannot refresh the pool folder: {error:#}");
            }
        }
    }
}

/// Lists the addresses at which a node finds the leader, or learns where it is.
pub fn contacts(view: &View) -> Vec<std::net::SocketAddr> {
    let voters = view.voters.iter().filter_map(|&id| view.member(id)).filter(|member| member.is_live());
    // A leader that retires itself cannot record its successors, who are the first members that are up.
    let successors = view.up().filter(|member| !view.voters.contains(&member.id)).take(VOTERS);
    voters.chain(successors).map(|member| member.profile.address).collect()
}

async fn change_voters(voter: &Voter, voters: Vec<NodeId>) -> Option<()> {
    let view = voter.view();
    let known = voter.raft.metrics().borrow().membership_config.clone();
    for &id in voters.iter().filter(|id| known.voter_ids().all(|known| known != id.0)) {
        voter.raft.add_learner(id.0, BasicNode::new(view.member(id)?.profile.address), true).await.ok()?;
    }
    let ids: BTreeSet<_> = voters.iter().map(|id| id.0).collect();
    if known.membership().get_joint_config().as_slice() != std::slice::from_ref(&ids) {
        voter.raft.change_membership(ChangeMembers::ReplaceAllVoters(ids), false).await.ok()?;
    }
    voter.propose(Proposal::Voters(voters)).await.ok().map(drop)
}

#[cfg(test)]
mod tests {
    use ifs_proto::Profile;

    use super::*;

    /// Asks a leader that has heard no heartbeat for 20 s, and last had a quorum `gap` ago, what it would propose.
    fn proposal_after(gap: Duration) -> Option<Proposal> {
        let mut view = View::default();
        view.apply(Proposal::Found { first_id: NodeId(1), expect: 3, replicas: 1 });
        for name in ["a", "b", "c"] {
            let (hostname, mount, labels, capacity_bytes, resources, machine, incarnation) = Default::default();
            let address = ([127, 0, 0, 1], 1).into();
            let profile = Profile {
                name: name.into(),
                address,
                hostname,
                mount,
                labels,
                capacity_bytes,
                resources,
                machine,
                incarnation,
            };
            view.apply(Proposal::Join { profile, store: None });
        }
        view.apply(Proposal::Advance { since: view.since });
        let now = Instant::now();
        let silent = || LastHeartbeat {
            at: now - Duration::from_secs(20),
            done: Some(view.since),
            usage: Usage::default(),
            leaseless: None,
        };
        let members = view.live().map(|member| (member.id, silent())).collect();
        let (proposed_dead, total, awaited, stranded, voter, progress, voter_set, confirmed, idle) = Default::default();
        let leadership = Mutex::new(Some(Leadership {
            term: 1,
            confirmed: now - gap,
            members,
            proposed_dead,
            total,
            awaited,
            stranded,
        }));
        let leader = Leader { runtime: Runtime::new(None), voter, leadership, progress, voter_set, confirmed, idle };
        leader.extend_leadership(1, now);
        leader.next_proposal(&view, true)
    }

    #[tokio::test]
    async fn a_leader_that_was_suspended_does_not_count_that_time_against_others() {
        assert_eq!(proposal_after(Duration::ZERO), Some(Proposal::Died(NodeId(1))));
        assert_eq!(proposal_after(Duration::from_secs(20)), None);
    }
}
