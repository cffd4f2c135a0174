//! What a kernel that buffers writes believes of each file, and the numbers by which it knows them.
//!
//! Such a kernel takes a file's size and times from the first reply that names it, and afterwards trusts only its own. So
//! a file that has changed is given to it under a new number, as if it were another. Programs still see the one inode
//! number.

use ifs_proto::{Attributes, InodeId, Nanos, NodeId, SERIAL_BITS, SlotId, Update};
use rustc_hash::FxHashMap;

use crate::runtime::clock::Instant;

/// The kernel's newest copy of a file's inode.
#[derive(Clone, Copy)]
pub struct View {
    pub number: InodeId,
    /// The version that it has all changes of.
    pub version: u64,
    /// The size that it has, without unpublished writes.
    pub size: u64,
    /// The change time that it was made with. `None` says that it must be replaced, whatever else holds.
    pub made_from: Option<Nanos>,
    /// When an open of it last came too late.
    pub missed: Option<Instant>,
}

/// What an update does to the size that the kernel has.
#[derive(Clone, Copy)]
pub enum Resize {
    To(u64),
    AtLeast(u64),
    By(u64),
}

impl Resize {
    pub fn of(update: &Update) -> Self {
        match update {
            Update::Attributes(Attributes { size: Some(size), .. }) => Self::To(*size),
            Update::Publish { layout, append: true, .. } => Self::By(layout.end()),
            Update::Publish { layout, .. } => Self::AtLeast(layout.end()),
            Update::Grow(size) => Self::AtLeast(*size),
            _ => Self::AtLeast(0),
        }
    }
}

/// A number that the kernel has for a file.
struct Number {
    id: InodeId,
    lookups: u64,
    /// The modification time that the kernel has under it, as far as it has told.
    mtime: Nanos,
}

#[derive(Default)]
pub struct Views {
    pub newest: FxHashMap<InodeId, View>,
    numbers: FxHashMap<InodeId, Number>,
    made: u64,
}

impl Views {
    pub fn inode(&self, number: InodeId) -> InodeId {
        self.numbers.get(&number).map_or(number, |known| known.id)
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

    pub fn count_lookup(&mut self, number: InodeId, id: InodeId, mtime: Nanos) {
        self.numbers.entry(number).or_insert(Number { id, lookups: 0, mtime }).lookups += 1;
    }

    /// Returns the time that the kernel had before, or `None` if the number is no file's.
    pub fn replace_mtime(&mut self, number: InodeId, mtime: Nanos) -> Option<Nanos> {
        self.numbers.get_mut(&number).map(|known| std::mem::replace(&mut known.mtime, mtime))
    }

    pub fn forget(&mut self, number: InodeId, lookups: u64) {
        let Some(Number { id, lookups: count, .. }) = self.numbers.get_mut(&number) else { return };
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
