//! Consistent hashing of slots onto nodes: a node that comes or goes moves only its own share.

use std::collections::BTreeMap;

use crate::{NodeId, SLOT_BITS, SlotId, mix};

const POINTS_PER_NODE: u64 = 64;

/// Chooses a backup for each of these nodes, which are ascending and come with their hosts.
///
/// A host's nodes are dealt to those of the next host, so that a host can die with all its daemons. If there is only one
/// host, each node's backup is the next node.
pub fn choose_backups<'a>(nodes: impl Iterator<Item = (NodeId, &'a str)>) -> Vec<NodeId> {
    let (mut numbers, mut hosts, mut places) = (BTreeMap::new(), Vec::<Vec<NodeId>>::new(), Vec::new());
    for (node, host) in nodes {
        let number = *numbers.entry(host).or_insert(hosts.len());
        hosts.resize(numbers.len(), Vec::new());
        places.push((number, hosts[number].len()));
        hosts[number].push(node);
    }
    let backup = |(host, rank): (usize, usize)| {
        let next = &hosts[(host + 1) % hosts.len()];
        next[(rank + usize::from(hosts.len() == 1)) % next.len()]
    };
    places.into_iter().map(backup).collect()
}

#[derive(Debug, Default)]
pub struct Ring {
    /// The nodes, in ascending order.
    nodes: Vec<NodeId>,
    /// The backup of each, which is the node itself if it is alone.
    backups: Vec<NodeId>,
    points: Vec<(u32, NodeId)>,
}

impl Ring {
    /// `nodes` is ascending, and `backups` has the backup of each.
    pub fn new(nodes: Vec<NodeId>, backups: Vec<NodeId>) -> Self {
        let points_of = |node: NodeId| {
            (0..POINTS_PER_NODE).map(move |point| (mix(u64::from(node.0) * POINTS_PER_NODE + point) as u32, node))
        };
        let mut points: Vec<_> = nodes.iter().copied().flat_map(points_of).collect();
        points.sort_unstable();
        Self { nodes, backups, points }
    }

    pub fn is_of(&self, nodes: &[NodeId], backups: &[NodeId]) -> bool {
        self.nodes == nodes && self.backups == backups
    }

    pub fn owner(&self, slot: SlotId) -> Option<NodeId> {
        let position = slot.0 << (32 - SLOT_BITS);
        let next = self.points.partition_point(|point| point.0 < position);
        self.points.get(next).or(self.points.first()).map(|point| point.1)
    }

    /// Returns the one node that backs up all of `owner`'s slots, so that its log stays in order.
    pub fn backup(&self, owner: NodeId) -> Option<NodeId> {
        self.backups.get(self.nodes.binary_search(&owner).ok()?).copied().filter(|&node| node != owner)
    }

    /// Lists the slot's owner and then its backup.
    pub fn replicas(&self, slot: SlotId) -> impl Iterator<Item = NodeId> + use<> {
        let owner = self.owner(slot);
        owner.into_iter().chain(owner.and_then(|owner| self.backup(owner)))
    }
}
