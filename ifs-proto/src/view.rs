//! The member list, as the state machine that Raft replicates.
//!
//! Every join, death or drain walks the pool through the same phases. The leader enters the next one when all live
//! members have done the work of the current one, and any further change starts over from [`Phase::Quiet`]. Until
//! [`Phase::Reassert`], the old ring's owners and backups keep all their records, so starting over loses nothing.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NODES;
use crate::tasks::Resources;
use crate::{Epoch, NODE_BITS, NodeId, StoreId, choose_backups};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Waiting for the expected nodes.
    #[default]
    Forming,
    /// Members load the root or a checkpoint.
    Loading,
    /// Members stop caching, and wait until what their kernels have cached has expired.
    Quiet,
    /// Backups serve dead owners' slots. Records are copied to the next ring's owners and backups.
    Moving,
    /// Nothing is served, so that every node's log runs empty.
    Sealed,
    /// The next ring serves. Members tell the new owners which files they have open.
    Reassert,
    /// Nothing is changing. This is the only phase in which unlinked files are freed.
    Steady,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberState {
    Up,
    Draining,
    Down,
}

/// What a daemon tells of itself when it joins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub address: SocketAddr,
    pub hostname: String,
    pub mount: OsString,
    pub labels: Vec<String>,
    pub capacity_bytes: u64,
    /// What its tasks can reserve.
    pub resources: Resources,
    /// Equal for daemons that share their cores.
    pub machine: u64,
    /// A random number, which tells a daemon from an earlier one that had its name and address.
    pub incarnation: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub store: StoreId,
    pub state: MemberState,
    /// Shared, since each change copies the list.
    pub profile: Arc<Profile>,
}

impl Member {
    pub fn is_live(&self) -> bool {
        self.state != MemberState::Down
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub epoch: Epoch,
    pub phase: Phase,
    /// The epoch in which the phase began.
    pub since: Epoch,
    /// The members, dead ones included, by ascending id.
    pub members: Vec<Member>,
    /// The nodes that own slots, ascending.
    pub ring: Vec<NodeId>,
    /// The backup of each of those.
    pub backups: Vec<NodeId>,
    /// Dead owners whose backups serve in their place.
    pub replaced: Vec<NodeId>,
    pub voters: Vec<NodeId>,
    pub next_id: NodeId,
    pub expect: u32,
    pub replicas: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Proposal {
    /// Founds the pool. Ids start at `first_id`, above every id in a restored checkpoint.
    Found {
        first_id: NodeId,
        expect: u32,
        replicas: u8,
    },
    Join {
        profile: Profile,
        store: Option<StoreId>,
    },
    Died(NodeId),
    Drain(Vec<NodeId>),
    /// Removes a drained node that holds nothing any more.
    Leave(NodeId),
    /// Ends the phase that began at `since`.
    Advance {
        since: Epoch,
    },
    Voters(Vec<NodeId>),
}

/// What takes a node from the view that it has to a newer one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ViewUpdate {
    Whole(View),
    /// The proposals that have changed the view since the epoch `after`, one for each epoch.
    Changes {
        after: Epoch,
        proposals: Vec<Proposal>,
    },
}

impl ViewUpdate {
    /// Tells whether a node that has `known` is brought up to date by this, or is so already.
    pub fn follows(&self, known: &View) -> bool {
        !matches!(self, Self::Changes { after, .. } if known.epoch < *after)
    }

    /// Gives the newer view, if this leads to one.
    pub fn applied_to(&self, known: &View) -> Option<View> {
        match self {
            Self::Whole(view) => (view.epoch > known.epoch).then(|| view.clone()),
            Self::Changes { after, proposals } => {
                let news =
                    proposals.get(known.epoch.0.checked_sub(after.0)? as usize..).filter(|news| !news.is_empty())?;
                let mut view = known.clone();
                news.iter().for_each(|proposal| view.apply(proposal.clone()));
                Some(view)
            }
        }
    }
}

impl View {
    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.binary_search_by_key(&id, |member| member.id).ok().map(|at| &self.members[at])
    }

    pub fn is_live(&self, id: NodeId) -> bool {
        self.member(id).is_some_and(Member::is_live)
    }

    pub fn live(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_live())
    }

    pub fn up(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.state == MemberState::Up)
    }

    pub fn named(&self, name: &str) -> Option<&Member> {
        self.live().find(|member| member.profile.name == name)
    }

    /// Returns the ring that the pool is heading for.
    pub fn next_ring(&self) -> Vec<NodeId> {
        self.up().map(|member| member.id).collect()
    }

    pub fn next_backups(&self) -> Vec<NodeId> {
        choose_backups(self.up().map(|member| (member.id, member.profile.hostname.as_str())))
    }

    /// Leaves out all members but the voters and `me`. While the pool forms, a node is told no more than that.
    pub fn outline(&self, me: NodeId) -> Self {
        let members = self.members.iter().filter(|member| member.id == me || self.voters.contains(&member.id));
        Self {
            members: members.cloned().collect(),
            voters: self.voters.clone(),
            ring: Vec::new(),
            backups: Vec::new(),
            replaced: Vec::new(),
            ..*self
        }
    }

    pub fn has_room(&self) -> bool {
        self.live().count() < MAX_NODES && self.next_id.0 < 1 << NODE_BITS
    }

    /// Tells whether every record would still have a live copy without `id`. If not, waiting for the node is the only
    /// hope.
    pub fn survives(&self, id: NodeId) -> bool {
        let others_up = self.up().any(|member| member.id != id);
        if self.ring.binary_search(&id).is_err() {
            return others_up;
        }
        let pairs =
            self.ring.iter().zip(&self.backups).flat_map(|(&owner, &backup)| [(owner, backup), (backup, owner)]);
        let mut partners = pairs.filter(|pair| pair.0 == id).map(|pair| pair.1);
        others_up && self.phase != Phase::Loading && partners.all(|node| node != id && self.is_live(node))
    }

    /// Applies a proposal. One that no longer fits changes nothing.
    pub fn apply(&mut self, proposal: Proposal) {
        let mut next = self.clone();
        next.epoch.0 += 1;
        if next.try_apply(proposal).is_some() {
            *self = next;
        }
    }

    fn try_apply(&mut self, proposal: Proposal) -> Option<()> {
        match proposal {
            Proposal::Found { first_id, expect, replicas } => {
                self.members.is_empty().then_some(())?;
                (self.next_id, self.expect, self.replicas) = (first_id, expect, replicas);
            }
            Proposal::Join { profile, store } => {
                let clashes = |member: &Member| member.profile.name == profile.name || Some(member.store) == store;
                (self.has_room() && !self.live().any(clashes)).then_some(())?;
                self.members.retain(|member| !clashes(member));
                let id = self.next_id;
                self.next_id.0 += 1;
                self.members.push(Member {
                    id,
                    store: store.unwrap_or(StoreId(id.0)),
                    state: MemberState::Up,
                    profile: Arc::new(profile),
                });
                self.start_over();
            }
            Proposal::Died(id) if self.phase == Phase::Forming => self.members.retain(|member| member.id != id),
            Proposal::Died(id) => {
                (self.is_live(id) && self.survives(id)).then_some(())?;
                self.members.iter_mut().find(|member| member.id == id)?.state = MemberState::Down;
                self.start_over();
            }
            Proposal::Drain(ids) => {
                self.up().any(|member| !ids.contains(&member.id)).then_some(())?;
                for member in self.members.iter_mut().filter(|member| member.is_live() && ids.contains(&member.id)) {
                    member.state = MemberState::Draining;
                }
                self.start_over();
            }
            Proposal::Leave(id) => {
                let idle = !self.ring.contains(&id) && !self.voters.contains(&id);
                (idle && self.member(id)?.state == MemberState::Draining).then_some(())?;
                self.members.retain(|member| member.id != id);
            }
            Proposal::Advance { since } => (since == self.since).then(|| self.advance())?,
            Proposal::Voters(voters) => self.voters = voters,
        }
        Some(())
    }

    fn start_over(&mut self) {
        match self.phase {
            Phase::Forming if self.members.len() >= self.expect as usize => {
                (self.ring, self.backups) = (self.next_ring(), self.next_backups());
                self.enter(Phase::Loading);
            }
            Phase::Forming | Phase::Loading => {}
            _ => self.enter(Phase::Quiet),
        }
    }

    fn advance(&mut self) {
        match self.phase {
            Phase::Forming | Phase::Steady => {}
            Phase::Loading if self.ring != self.next_ring() => self.enter(Phase::Quiet),
            Phase::Loading | Phase::Reassert => self.enter(Phase::Steady),
            Phase::Quiet => {
                self.replaced = self.ring.iter().copied().filter(|&id| !self.is_live(id)).collect();
                self.enter(Phase::Moving);
            }
            Phase::Moving => self.enter(Phase::Sealed),
            Phase::Sealed => {
                (self.ring, self.backups) = (self.next_ring(), self.next_backups());
                self.replaced.clear();
                self.enter(Phase::Reassert);
            }
        }
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.since) = (phase, self.epoch);
    }
}
