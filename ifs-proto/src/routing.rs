//! What one node works out from a view: who serves each slot, who copies it, and where each store is.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Member, MemberState, NodeId, Phase, Ring, SlotId, StoreId, View};

#[derive(Debug, Default)]
pub struct Routing {
    pub view: View,
    pub me: NodeId,
    /// Members that take new data, ascending.
    pub up: Vec<NodeId>,
    ring: Arc<Ring>,
    next_ring: Option<Arc<Ring>>,
    stores: HashMap<StoreId, NodeId>,
}

impl Routing {
    /// Works out the routing for a view. It shares the rings of `earlier` where they are the same.
    pub fn new(view: View, me: NodeId, earlier: &Self) -> Self {
        let ring_of = |nodes: &[NodeId], backups: &[NodeId]| {
            let known = [Some(&earlier.ring), earlier.next_ring.as_ref()];
            let same = known.into_iter().flatten().find(|ring| ring.is_of(nodes, backups));
            same.cloned().unwrap_or_else(|| Arc::new(Ring::new(nodes.to_vec(), backups.to_vec())))
        };
        let up = view.next_ring();
        Self {
            ring: ring_of(&view.ring, &view.backups),
            next_ring: matches!(view.phase, Phase::Moving | Phase::Sealed).then(|| ring_of(&up, &view.next_backups())),
            stores: view.live().map(|member| (member.store, member.id)).collect(),
            up,
            view,
            me,
        }
    }

    /// Returns the node that answers for the slot: its owner, or the backup of an owner that has died.
    pub fn server(&self, slot: SlotId) -> Option<NodeId> {
        let owner = self.ring.owner(slot)?;
        if self.view.replaced.contains(&owner) { self.ring.backup(owner) } else { Some(owner) }
    }

    pub fn serves(&self, slot: SlotId) -> bool {
        self.server(slot) == Some(self.me)
    }

    /// Tells whether this node is the slot's owner or backup in the present ring.
    pub fn is_replica_of(&self, slot: SlotId) -> bool {
        self.ring.replicas(slot).any(|node| node == self.me)
    }

    /// Lists the live nodes, other than this one, that need each change to the slot.
    pub fn followers(&self, slot: SlotId) -> SmallVec<[NodeId; 4]> {
        let backup = self.ring.replicas(slot).filter(|&node| node != self.me && self.view.is_live(node));
        backup.chain(self.new_replicas(slot)).collect()
    }

    /// Lists the live nodes, this one included, that keep the slot or are about to.
    pub fn keepers(&self, slot: SlotId) -> impl Iterator<Item = NodeId> {
        self.ring.replicas(slot).chain(self.new_replicas(slot)).filter(|&node| self.view.is_live(node))
    }

    /// Lists the slot's owner and backup in the next ring, if they lack its records.
    pub fn new_replicas(&self, slot: SlotId) -> impl Iterator<Item = NodeId> {
        let next = self.next_ring.iter().flat_map(move |ring| ring.replicas(slot));
        next.filter(move |&node| self.ring.replicas(slot).all(|replica| replica != node))
    }

    pub fn has_followers(&self) -> bool {
        self.view.ring.len() > 1 || self.next_ring.is_some()
    }

    pub fn may_cache(&self) -> bool {
        matches!(self.view.phase, Phase::Reassert | Phase::Steady)
    }

    /// Returns the live member that has this store.
    pub fn holder(&self, store: StoreId) -> Option<&Member> {
        self.view.member(*self.stores.get(&store)?)
    }

    pub fn is_up(&self, store: StoreId) -> bool {
        self.holder(store).is_some_and(|member| member.state == MemberState::Up)
    }

    pub fn store_of(&self, node: NodeId) -> Option<StoreId> {
        self.view.member(node).map(|member| member.store)
    }

    /// Picks a member by a number, in the same way on every node.
    pub fn pick(&self, number: u64) -> Option<&Member> {
        self.view.member(self.up[number.checked_rem(self.up.len() as u64)? as usize])
    }
}
