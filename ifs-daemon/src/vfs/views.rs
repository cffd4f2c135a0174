//! What a kernel that buffers writes believes of each file, and the numbers by which it knows them.
//!
//! Such a kernel takes a file's size and times from the first reply that names it, and afterwards trusts only its own. So
//! a file that has changed is given to it under a new number, as if it were another. Programs still see the one inode
//! number.

use ifs_proto::{InodeId, Nanos, NodeId, SERIAL_BITS, SlotId};
use rustc_hash::FxHashMap;

use crate::runtime::clock::Instant;

/// The kernel's newest copy of a file's inode.
#[derive(Clone, Copy)]
pub struct View {
    pub number: InodeId,
    /// The version that it has all changes of, and that version's size.
    pub version: u64,
    pub size: u64,
    /// The modification time that the kernel has, as far as it has told.
    pub mtime: Nanos,
    /// The change time that it was made with. `None` says that it must be replaced, whatever else holds.
    pub made_from: Option<Nanos>,
    /// When an open of it last came too late.
    pub missed: Option<Instant>,
}

#[derive(Default)]
pub struct Views {
    pub newest: FxHashMap<InodeId, View>,
    /// For each number that the kernel has for a file: the file, and the count of lookups.
    numbers: FxHashMap<InodeId, (InodeId, u64)>,
    made: u64,
}

impl Views {
    pub fn inode(&self, number: InodeId) -> InodeId {
        self.numbers.get(&number).map_or(number, |known| known.0)
    }

    /// Gives a number that the kernel does not have. No inode has one of the made-up ones, since no node has the id 0.
    pub fn new_number(&mut self, id: InodeId) -> InodeId {
        if !self.numbers.contains_key(&id) {
            return id;
        }
        self.made += 1;
        let serial = self.made % (1 << SERIAL_BITS);
        InodeId::new(SlotId::wrapping(1 + (self.made >> SERIAL_BITS) as u32), NodeId(0), serial as u32)
    }

    pub fn count_lookup(&mut self, number: InodeId, id: InodeId) {
        self.numbers.entry(number).or_insert((id, 0)).1 += 1;
    }

    pub fn forget(&mut self, number: InodeId, lookups: u64) {
        let Some((id, count)) = self.numbers.get_mut(&number) else { return };
        *count = count.saturating_sub(lookups);
        let id = *id;
        if *count == 0 {
            self.numbers.remove(&number);
            if self.newest.get(&id).is_some_and(|view| view.number == number) {
                self.newest.remove(&id);
            }
        }
    }
}
