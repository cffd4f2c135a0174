//! Slots are shared out evenly, and a resize moves only the share of the node that comes or goes.

use ifs_proto::{NODE_BITS, NodeId, Ring, SLOT_BITS, SlotId, choose_backups};
use proptest::collection::btree_set;
use proptest::prelude::*;

const SAMPLES: usize = 2048;

fn slots() -> impl Iterator<Item = SlotId> {
    (0..1 << SLOT_BITS).step_by((1 << SLOT_BITS) / SAMPLES).map(SlotId)
}

fn nodes() -> impl Strategy<Value = Vec<NodeId>> {
    btree_set((1u32..1 << NODE_BITS).prop_map(NodeId), 2..16).prop_map(Vec::from_iter).prop_shuffle()
}

fn ring_on(mut nodes: Vec<NodeId>, host: impl Fn(NodeId) -> &'static str) -> Ring {
    nodes.sort();
    Ring::new(nodes.clone(), choose_backups(nodes.into_iter().map(|node| (node, host(node)))))
}

fn ring_of(nodes: Vec<NodeId>) -> Ring {
    ring_on(nodes, |_| "host")
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn only_the_share_of_a_node_that_leaves_moves(nodes in nodes()) {
        let (with, without) = (ring_of(nodes.clone()), ring_of(nodes[1..].to_vec()));
        let mut moved = 0;
        for slot in slots() {
            let moves = with.owner(slot) != without.owner(slot);
            prop_assert_eq!(moves, with.owner(slot) == Some(nodes[0]));
            moved += usize::from(moves);
        }
        let fair = SAMPLES / nodes.len();
        prop_assert!((fair / 3..=fair * 2).contains(&moved), "{moved} slots against a fair {fair}");
    }

    #[test]
    fn a_backup_is_on_another_host_if_there_is_one(nodes in nodes()) {
        let host = |node: NodeId| ["a", "b", "c"][node.0 as usize % 3];
        prop_assume!(nodes.iter().any(|&node| host(node) != host(nodes[0])));
        let ring = ring_on(nodes.clone(), host);
        prop_assert!(nodes.iter().all(|&node| host(ring.backup(node).unwrap()) != host(node)));
    }

    #[test]
    fn every_node_backs_up_exactly_one_other(mut nodes in nodes()) {
        let ring = ring_of(nodes.clone());
        let mut backups: Vec<_> = nodes.iter().map(|&node| ring.backup(node).unwrap()).collect();
        prop_assert!(nodes.iter().zip(&backups).all(|(node, backup)| node != backup));
        backups.sort();
        nodes.sort();
        prop_assert_eq!(backups, nodes);
    }
}

#[test]
fn a_lone_node_owns_everything_and_has_no_backup() {
    let ring = ring_of(vec![NodeId(7)]);
    assert!(slots().all(|slot| ring.replicas(slot).eq([NodeId(7)])));
    assert_eq!(ring_of(Vec::new()).owner(SlotId(0)), None);
}
