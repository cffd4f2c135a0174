//! The member list under any order of proposals: no slot is ever left without a live copy, and the pool settles.

use std::collections::BTreeSet;

use ifs_proto::{MemberState, NodeId, Phase, Profile, Proposal, Routing, SlotId, StoreId, View, mix};
use proptest::collection::vec;
use proptest::prelude::*;

pub fn profile(name: u8) -> Profile {
    let (hostname, name, address) = (format!("host{}", name / 2), format!("n{name}"), ([127, 0, 0, 1], 1).into());
    let (labels, resources, machine, incarnation) = Default::default();
    Profile {
        name,
        address,
        hostname,
        mount: "/ifs".into(),
        labels,
        capacity_bytes: 1,
        resources,
        machine,
        incarnation,
    }
}

/// `None` advances the phase.
fn proposal() -> impl Strategy<Value = Option<Proposal>> {
    let node = || (1..10u32).prop_map(NodeId);
    let join = (0..7u8, prop::option::weighted(0.2, (1..4u32).prop_map(StoreId)));
    let others = prop_oneof![
        3 => join.prop_map(|(name, store)| Proposal::Join { profile: profile(name), store }),
        2 => node().prop_map(Proposal::Died),
        1 => vec(node(), 1..3).prop_map(Proposal::Drain),
        2 => node().prop_map(Proposal::Leave),
    ];
    prop::option::weighted(0.35, others)
}

/// A view, and the nodes that have each of some slots' current records, moved as the daemons move them.
struct Pool {
    view: View,
    routing: Routing,
    copies: Vec<(SlotId, BTreeSet<NodeId>)>,
}

impl Pool {
    fn started(nodes: u8) -> Self {
        let mut view = View::default();
        view.apply(Proposal::Found { first_id: NodeId(1), expect: nodes.into(), replicas: 1 });
        (0..nodes).for_each(|name| view.apply(Proposal::Join { profile: profile(name), store: None }));
        let routing = Routing::new(view.clone(), NodeId(0), &Routing::default());
        let slots = (0..16).map(|number| SlotId::wrapping(mix(number) as u32));
        let copies = slots.map(|slot| (slot, routing.followers(slot).into_iter().collect())).collect();
        Self { view, routing, copies }
    }

    fn apply(&mut self, proposal: Option<Proposal>) {
        // A store has the id of the first node that used it.
        if matches!(proposal, Some(Proposal::Join { store: Some(store), .. }) if store.0 >= self.view.next_id.0) {
            return;
        }
        let before = std::mem::take(&mut self.routing);
        self.view.apply(proposal.clone().unwrap_or(Proposal::Advance { since: self.view.since }));
        self.routing = Routing::new(self.view.clone(), NodeId(0), &before);
        let (view, after) = (&self.view, &self.routing);
        assert!(*view == before.view || view.epoch.0 == before.view.epoch.0 + 1);
        assert!(view.members.is_sorted_by(|a, b| a.id < b.id) && view.up().next().is_some());
        assert!(view.live().all(|member| before.view.is_live(member.id) || member.id == before.view.next_id));
        assert_eq!(BTreeSet::from_iter(view.live().map(|member| member.store)).len(), view.live().count());
        assert_eq!(BTreeSet::from_iter(view.live().map(|member| &member.profile.name)).len(), view.live().count());
        for (slot, copies) in &mut self.copies {
            if proposal.is_none() && before.view.phase == Phase::Moving {
                copies.extend(before.new_replicas(*slot));
            }
            // A copy stays current only while changes are sent to it.
            let followers = after.followers(*slot);
            copies.retain(|node| followers.contains(node));
            assert!(!copies.is_empty(), "slot {slot} is lost");
            let server = after.server(*slot).unwrap();
            assert!(copies.contains(&server) || !view.is_live(server) && view.phase == Phase::Quiet);
            assert!(view.phase != Phase::Steady || copies.len() == view.ring.len().min(2));
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_order_of_proposals_loses_a_slot(nodes in 1..6u8, proposals in vec(proposal(), 0..50)) {
        let mut pool = Pool::started(nodes);
        proposals.into_iter().chain(vec![None; 5]).for_each(|proposal| pool.apply(proposal));
        prop_assert_eq!(pool.view.phase, Phase::Steady);
        prop_assert_eq!(&pool.view.ring, &pool.view.next_ring());
        let draining = pool.view.live().filter(|member| member.state == MemberState::Draining);
        for id in draining.map(|member| member.id).collect::<Vec<_>>() {
            pool.apply(Some(Proposal::Leave(id)));
            prop_assert!(pool.view.member(id).is_none());
        }
    }

    #[test]
    fn any_one_of_a_steady_pool_may_die(nodes in 2..8u8, victim: prop::sample::Index) {
        let mut pool = Pool::started(nodes);
        pool.apply(None);
        let (victim, since) = (*victim.get(&pool.view.ring), pool.view.since);
        pool.apply(Some(Proposal::Died(victim)));
        prop_assert!(!pool.view.is_live(victim));
        pool.apply(Some(Proposal::Advance { since }));
        prop_assert_eq!(pool.view.phase, Phase::Quiet, "a late proposal advanced the next phase");
    }
}
