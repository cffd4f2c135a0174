//! The ids of nodes, slots, inodes and segments. An inode's or segment's id holds that of the node that made it, so
//! making one needs no agreement and none is ever reused.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        // Every entry and chunk that a daemon keeps would otherwise carry four bytes of padding.
        #[repr(Rust, packed(4))]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                { self.0 }.fmt(out)
            }
        }
    };
}

id!(
    /// One membership of a daemon in the pool. A daemon that rejoins gets a new id, and 0 is a daemon that has not
    /// joined.
    NodeId(u32)
);
id!(
    /// Names a node's store, which outlives a membership. It is the first [`NodeId`] that used the store.
    StoreId(u32)
);
id!(SlotId(u32));
id!(
    /// Counts changes to the member list.
    Epoch(u64)
);
id!(
    /// Its bits are, from the top: a zero, the slot, the node that made it, and that node's count within the slot.
    InodeId(u64)
);
id!(
    /// The node that wrote the segment, then that node's count.
    SegmentId(u64)
);

/// One name in a directory, which need not be UTF-8.
pub type Name = Box<[u8]>;
/// Nanoseconds since 1970 on the pool's clock.
pub type Nanos = i64;

pub const SLOT_BITS: u32 = 20;
pub const NODE_BITS: u32 = 19;
pub const SERIAL_BITS: u32 = 24;
const SEGMENT_SERIAL_BITS: u32 = 64 - NODE_BITS;

impl SlotId {
    /// The slot that the low bits of `number` name.
    pub fn wrapping(number: u32) -> Self {
        Self(number % (1 << SLOT_BITS))
    }
}

impl InodeId {
    pub const ROOT: Self = Self(1);

    pub fn new(slot: SlotId, node: NodeId, serial: u32) -> Self {
        Self(u64::from(slot.0) << (NODE_BITS + SERIAL_BITS) | u64::from(node.0) << SERIAL_BITS | u64::from(serial))
    }

    pub fn slot(self) -> SlotId {
        SlotId::wrapping((self.0 >> (NODE_BITS + SERIAL_BITS)) as u32)
    }
}

impl SegmentId {
    pub fn new(writer: NodeId, serial: u64) -> Self {
        Self(u64::from(writer.0) << SEGMENT_SERIAL_BITS | serial)
    }

    pub fn writer(self) -> NodeId {
        NodeId((self.0 >> SEGMENT_SERIAL_BITS) as u32)
    }
}

/// A share of a directory's entries. Most directories have one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartId {
    /// Drawn from the inode numbers, to be unique and to name a slot.
    pub number: InodeId,
    pub dir: InodeId,
}

impl PartId {
    pub fn slot(self) -> SlotId {
        self.number.slot()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId {
    pub node: NodeId,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChunkId {
    pub inode: InodeId,
    pub segment: SegmentId,
    pub index: u32,
}

/// Spreads a number evenly over 64 bits (the SplitMix64 finaliser). Checkpoints depend on it never changing.
pub const fn mix(number: u64) -> u64 {
    let x = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The same on every node and in every release.
pub const fn hash_bytes(bytes: &[u8]) -> u64 {
    let (mut hash, mut at) = (0, 0);
    while at < bytes.len() {
        hash = mix(hash ^ bytes[at] as u64);
        at += 1;
    }
    hash
}
