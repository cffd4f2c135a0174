//! Consistent hashing of slots onto nodes: a node that comes or goes moves only its own share.

use crate::{NodeId, SLOT_BITS, SlotId, mix};

const POINTS_PER_NODE: u64 = 64;

#[derive(Debug, Default)]
pub struct Ring {
    /// The nodes, in ascending order.
    nodes: Vec<NodeId>,
    points: Vec<(u32, NodeId)>,
}

impl Ring {
    pub fn new(mut nodes: Vec<NodeId>) -> Self {
        nodes.sort_unstable();
        let points_of = |node: NodeId| {
            (0..POINTS_PER_NODE).map(move |point| (mix(u64::from(node.0) * POINTS_PER_NODE + point) as u32, node))
        };
        let mut points: Vec<_> = nodes.iter().copied().flat_map(points_of).collect();
        points.sort_unstable();
        Self { nodes, points }
    }

    pub fn nodes(&self) -> &[NodeId] {
        &self.nodes
    }

    pub fn owner(&self, slot: SlotId) -> Option<NodeId> {
        let position = slot.0 << (32 - SLOT_BITS);
        let next = self.points.partition_point(|point| point.0 < position);
        self.points.get(next).or(self.points.first()).map(|point| point.1)
    }

    /// Returns the one node that backs up all of `owner`'s slots, so that its log stays in order.
    pub fn backup(&self, owner: NodeId) -> Option<NodeId> {
        let next = self.nodes.partition_point(|&node| node <= owner);
        self.nodes.get(next).or(self.nodes.first()).copied().filter(|&node| node != owner)
    }

    /// Lists the slot's owner and then its backup.
    pub fn replicas(&self, slot: SlotId) -> impl Iterator<Item = NodeId> + use<> {
        let owner = self.owner(slot);
        owner.into_iter().chain(owner.and_then(|owner| self.backup(owner)))
    }
}
