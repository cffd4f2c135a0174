//! Drives the real ring, member list and multicast trees with simulated nodes, and prints a Markdown table.

use std::collections::BTreeMap;

use ifs_proto::{
    ChunkId, InodeId, NodeId, Phase, Profile, Proposal, Routing, SLOT_BITS, SegmentId, SlotId, View, multicast,
};

const SIZES: [u32; 4] = [8, 64, 1000, 10_000];
/// One segment's worth.
const CHUNKS: u32 = 64;

fn join(view: &mut View, number: u32) {
    let profile = Profile {
        resources: ifs_proto::tasks::Resources { cores: 128, gpus: 4, memory_bytes: 256 << 30 },
        machine: u64::MAX,
        name: format!("node{number:05}"),
        address: ([127, 0, 0, 1], number as u16).into(),
        hostname: format!("node{number:05}"),
        mount: "/ifs".into(),
        labels: Vec::new(),
        capacity_bytes: 64 << 30,
        incarnation: 0,
    };
    view.apply(Proposal::Join { profile, store: None });
}

fn settle(view: &mut View) {
    while view.phase != Phase::Steady {
        view.apply(Proposal::Advance { since: view.since });
    }
}

fn owners(view: &View) -> Vec<Option<NodeId>> {
    let routing = Routing::new(view.clone(), NodeId(0), &Routing::default());
    (0..1 << SLOT_BITS).map(|slot| routing.server(SlotId(slot))).collect()
}

/// The share of slots that changed owner, in units of one node's fair share.
fn moved(before: &[Option<NodeId>], after: &[Option<NodeId>], nodes: u32) -> f64 {
    before.iter().zip(after).filter(|(before, after)| before != after).count() as f64 / before.len() as f64
        * f64::from(nodes)
}

/// The deepest route, and the most copies that one reader uploads, when all read one segment.
fn trees(readers: &[NodeId]) -> (usize, f64) {
    let (mut depth, mut uploads) = (0, BTreeMap::<NodeId, u32>::new());
    for index in 0..CHUNKS {
        for &reader in readers {
            let route = multicast::route(ChunkId { inode: InodeId(2), segment: SegmentId(1), index }, readers, reader);
            depth = depth.max(route.len() + 1);
            route.first().into_iter().for_each(|&parent| *uploads.entry(parent).or_default() += 1);
        }
    }
    (depth, f64::from(uploads.into_values().max().unwrap_or(0)) / f64::from(CHUNKS))
}

fn main() {
    println!(
        "| Nodes | Busiest node's slots | Moved by a death | Moved by a join | Tree depth | Busiest relay's copies |"
    );
    println!("|---|---|---|---|---|---|");
    for nodes in SIZES {
        let mut view = View::default();
        view.apply(Proposal::Found { first_id: NodeId(1), expect: nodes, replicas: 1 });
        (0..nodes).for_each(|number| join(&mut view, number));
        settle(&mut view);
        let formed = owners(&view);
        let mut slots = BTreeMap::<_, u32>::new();
        formed.iter().for_each(|owner| *slots.entry(owner).or_default() += 1);
        let busiest = f64::from(slots.into_values().max().unwrap_or(0)) * f64::from(nodes) / formed.len() as f64;

        view.apply(Proposal::Died(NodeId(nodes / 2)));
        settle(&mut view);
        let shrunk = owners(&view);
        join(&mut view, nodes);
        settle(&mut view);
        let (death, joining) = (moved(&formed, &shrunk, nodes), moved(&shrunk, &owners(&view), nodes));

        let (depth, copies) = trees(&view.ring);
        println!("| {nodes} | {busiest:.2} | {death:.2} | {joining:.2} | {depth} | {copies:.2} |");
    }
}
