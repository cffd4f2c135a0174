//! The trees along which a chunk spreads to many readers.
//!
//! Each pair of chunks orders the readers by a hash of its own. One chunk reads that order as a binary heap and the other
//! reads it backwards, so a relay of one is a leaf of the other: no reader uploads more than one copy, and the depth is
//! logarithmic. A parent always ranks before its child, whichever other readers the two know of, so fetches never wait
//! on each other in a cycle.

use crate::{ChunkId, NodeId, mix};

/// Lists the relays between `me` and the chunk's holder, nearest first.
pub fn route(chunk: ChunkId, readers: &[NodeId], me: NodeId) -> Vec<NodeId> {
    let seed = mix(mix(mix(chunk.inode.0) ^ chunk.segment.0) ^ u64::from(chunk.index / 2));
    let reversal = if chunk.index.is_multiple_of(2) { 0 } else { u64::MAX };
    let rank = |node: NodeId| (mix(seed ^ u64::from(node.0)) ^ reversal, node);
    let mine = rank(me);
    let mut earlier: Vec<_> = readers.iter().map(|&node| rank(node)).filter(|&other| other < mine).collect();
    let mut relays = Vec::new();
    while !earlier.is_empty() {
        let parent = (earlier.len() - 1) / 2;
        relays.push(earlier.select_nth_unstable(parent).1.1);
        earlier.truncate(parent);
    }
    relays
}
