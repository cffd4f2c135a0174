//! The work that changes leave for background jobs, and the rule for how many copies a segment needs.

use ifs_proto::{Inode, InodeId, NodeId, Part, PartId, Role, Routing, Segment, SegmentId, Step, StoreId};

use tokio::sync::watch;

use crate::runtime::Queue;
use crate::slots::State;

/// A part with the first number of entries splits when several nodes are busy in it, and with the second in any case. One
/// owner fills a smaller part in under a second, and a file from before a split takes two phases to remove.
const SHARED_SPLIT_ENTRIES: u64 = 8192;
const SPLIT_ENTRIES: u64 = 200_000;

#[derive(Default)]
pub struct WorkQueues {
    /// Segments that a store should free. Each has this node's id at the time, since a node that was fenced may have
    /// lost the change that dropped it. `None` stands for all of the inode's segments.
    pub garbage: Queue<(NodeId, StoreId, InodeId, Option<SegmentId>)>,
    /// Files that may lack copies.
    pub repairs: Queue<InodeId>,
    /// Roots of attachments that have something to save.
    pub unsaved: Queue<InodeId>,
    /// Filled when an unlinked inode may have become free to remove.
    pub orphaned: Queue<()>,
    /// Parts that should be split.
    pub crowded: Queue<PartId>,
    /// Shards whose head has not heard of their last change.
    pub touched: Queue<PartId>,
    /// Counts the changes that this node has heard of which may free room.
    pub freeing: watch::Sender<u64>,
}

/// Returns how many stores should hold each of the file's segments.
pub fn wanted_copies(inode: &Inode, routing: &Routing) -> usize {
    usize::from(inode.hints().replicas.unwrap_or(routing.view.replicas)).clamp(1, routing.up.len().max(1))
}

/// Tells whether the segment has too few or too many holders, or one that is leaving.
pub fn needs_repair(segment: &Segment, wanted: usize, routing: &Routing) -> bool {
    let live = segment.holders.iter().filter(|&&store| routing.holder(store).is_some()).count();
    let up = segment.holders.iter().filter(|&&store| routing.is_up(store)).count();
    // What only a checkpoint holds is safe there.
    segment.needs_holders() && (up != wanted || live != up) && (live > 0 || segment.backing.is_none())
}

pub fn file_needs_repair(inode: &Inode, routing: &Routing) -> bool {
    let wanted = wanted_copies(inode, routing);
    inode.layout().is_ok_and(|layout| layout.segments.iter().any(|segment| needs_repair(segment, wanted, routing)))
}

impl WorkQueues {
    pub fn note_freeing(&self) {
        self.freeing.send_modify(|count| *count += 1);
    }

    /// Queues the work that a change to an inode calls for. Call it before the table takes the change.
    pub(super) fn note_inode(&self, state: &State, id: InodeId, after: Option<&Inode>) {
        let before = state.table.inodes.get(&id).and_then(|inode| inode.layout().ok());
        let layout = after.and_then(|inode| inode.layout().ok());
        for segment in before.iter().flat_map(|layout| &layout.segments) {
            let kept = layout.and_then(|layout| layout.segment(segment.id));
            let dropped =
                segment.holders.iter().copied().filter(|store| kept.is_none_or(|kept| !kept.holders.contains(store)));
            let cachers = kept.is_none().then(|| state.table.cached_of(id)).into_iter().flatten();
            let cachers =
                cachers.filter(|(_, cached)| cached.iter().any(|copy| copy.0 == segment.id)).map(|cached| cached.0);
            // A store that is away checks what it holds when it returns.
            for store in dropped.chain(cachers).filter(|&store| state.routing.holder(store).is_some()) {
                self.garbage.push((state.routing.me, store, id, after.map(|_| segment.id)));
                self.note_freeing();
            }
        }
        let Some(inode) = after else { return };
        if inode.links == 0 {
            self.orphaned.push(());
            self.note_freeing();
        } else if file_needs_repair(inode, &state.routing) {
            self.repairs.push(id);
        }
        if let Some(attachment) = inode.attachment().filter(|_| inode.is_unsaved()) {
            self.unsaved.push(attachment.root);
        }
    }

    pub(super) fn note_part(&self, id: PartId, part: &Part, shared: bool) {
        if part.entries >= if shared { SHARED_SPLIT_ENTRIES } else { SPLIT_ENTRIES } {
            self.crowded.push(id);
        }
        if part.role == Role::Shard {
            self.touched.push(id);
        }
    }

    /// A store may report copies of what was freed while it was fetching them.
    pub(super) fn note_dead_copies(&self, state: &State, steps: &[Step]) {
        for step in steps {
            let Step::Cached(id, store, cached) = step else { continue };
            let layout = state.table.inodes.get(id).and_then(|inode| inode.layout().ok());
            for &(segment, _) in
                cached.iter().filter(|copy| layout.is_none_or(|layout| layout.segment(copy.0).is_none()))
            {
                self.garbage.push((state.routing.me, *store, *id, Some(segment)));
            }
        }
    }
}
