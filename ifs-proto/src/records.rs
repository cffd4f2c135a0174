//! The records that slots hold. A [`Change`] replaces one record whole, so the same changes serve the log, hand-over
//! and restore.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{InodeId, Lock, Name, Nanos, PartId, Patch, RequestId, SegmentId, SharedInode, SlotId, StoreId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub inode: InodeId,
    /// The type bits of its mode.
    pub kind: u32,
}

impl Entry {
    /// Says that a name in an attached directory is known to be missing, whatever the source has under it.
    pub const WHITEOUT: Self = Self { inode: InodeId(0), kind: 0 };

    pub fn is_whiteout(&self) -> bool {
        *self == Self::WHITEOUT
    }

    pub fn is_dir(&self) -> bool {
        self.kind == libc::S_IFDIR
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub mtime: Nanos,
    pub ctime: Nanos,
    pub entries: u64,
    pub subdirs: u64,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Whole,
    /// Keeps the times of a split directory, and takes no entries.
    Head,
    Shard,
}

/// The bytes of each segment that one store has cached.
pub type Cached = Vec<(SegmentId, u64)>;

/// One slot's share of a change across nodes, checked and waiting for the decision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    #[serde(deserialize_with = "crate::codec::unnested")]
    pub changes: Vec<Change>,
    /// No one else reads or changes these meanwhile.
    pub guards: Vec<Guard>,
    /// The slot whose outcome record decides.
    pub decider: SlotId,
    /// It is part of a directory's split, which takes longer than other changes.
    pub is_split: bool,
}

/// What an intent can keep others from: an inode with its locks and copies, or a part with its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Guard {
    Inode(InodeId),
    Part(PartId),
}

impl Guard {
    pub fn slot(self) -> SlotId {
        match self {
            Self::Inode(inode) => inode.slot(),
            Self::Part(part) => part.slot(),
        }
    }
}

/// A new value for one record. `None` deletes the record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Inode(InodeId, Option<SharedInode>),
    /// Only the log has these. A follower that lacks the inode is about to get all of it.
    Patch(InodeId, Box<Patch>),
    /// A part that goes, or becomes a head, takes its entries with it.
    Part(PartId, Option<Part>),
    Entry(PartId, Name, Option<Entry>),
    Cached(InodeId, StoreId, Option<Cached>),
    Locks(InodeId, Option<Vec<Lock>>),
    Intent(RequestId, SlotId, Option<Arc<Intent>>),
    /// Whether the request took effect. Kept until its sender has stopped retrying.
    Outcome(RequestId, SlotId, Option<bool>),
}

impl Change {
    pub fn slot(&self) -> SlotId {
        match self {
            Self::Inode(inode, _) | Self::Patch(inode, _) | Self::Cached(inode, ..) | Self::Locks(inode, _) => {
                inode.slot()
            }
            Self::Part(part, _) | Self::Entry(part, ..) => part.slot(),
            Self::Intent(_, slot, _) | Self::Outcome(_, slot, _) => *slot,
        }
    }

    /// Estimates its size on the wire, to bound batches.
    pub fn weight(&self) -> usize {
        64 + match self {
            Self::Inode(_, Some(inode)) => inode.weight(),
            Self::Patch(_, patch) => patch.weight(),
            Self::Entry(_, name, _) => name.len(),
            Self::Cached(_, _, Some(cached)) => 16 * cached.len(),
            Self::Locks(_, Some(locks)) => 32 * locks.len(),
            Self::Intent(_, _, Some(intent)) => intent.changes.iter().map(Self::weight).sum(),
            _ => 0,
        }
    }
}

/// What a node can cache under a lease.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Leased {
    Inode(InodeId),
    /// The part's times, and the knowledge that names are missing from it.
    Part(PartId),
    /// A name, and the inode that it leads to.
    Entry(PartId, Name, InodeId),
}

impl Leased {
    pub fn inode(&self) -> Option<InodeId> {
        match self {
            Self::Inode(inode) | Self::Entry(_, _, inode) => Some(*inode),
            Self::Part(_) => None,
        }
    }

    pub fn slot(&self) -> SlotId {
        match self {
            Self::Inode(inode) => inode.slot(),
            Self::Part(part) | Self::Entry(part, ..) => part.slot(),
        }
    }
}
