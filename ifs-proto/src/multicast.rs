//! The trees along which a chunk spreads to many readers.
//!
//! Each chunk orders the readers by a hash of its own and reads that order as a binary heap, so over many chunks every
//! reader uploads about one copy, at logarithmic depth. A parent always ranks before its child, whichever other readers
//! the two know of, so fetches never wait on each other in a cycle.

use crate::{ChunkId, NodeId, mix};

/// The relays between `me` and the chunk's holder, nearest first.
pub fn route(chunk: ChunkId, readers: &[NodeId], me: NodeId) -> Vec<NodeId> {
    let seed = mix(mix(mix(chunk.inode.0) ^ chunk.segment.0) ^ u64::from(chunk.index));
    let rank = |node: NodeId| (mix(seed ^ u64::from(node.0)), node);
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
