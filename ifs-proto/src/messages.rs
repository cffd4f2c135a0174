//! Requests between daemons, each with the type of its reply.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::tasks::TaskLoad;
use crate::*;

pub trait Rpc: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Reply: Serialize + DeserializeOwned + Send + 'static;
    /// A hash of the request's name, by which the receiver finds its handler.
    const KIND: u32;
    /// Whether the receiver stops work when the sender gives up. Changes must run to their end.
    const CANCELLABLE: bool;
    const LANE: Lane;
}

/// A request is not held up by those of other lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// The member list, commands and background work.
    General,
    /// The few kinds by which file calls read and change records.
    Records,
    /// File data.
    Bulk,
}

/// Declares requests: `Name { field: Type } -> Reply;`, with `, cancellable` before the `;` where that is safe. A
/// [`Lane`] other than the general one follows the fields, as `in Bulk`.
#[macro_export]
macro_rules! rpc {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? } $(in $lane:ident)? -> $reply:ty $(, $flag:ident)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        pub struct $name { $(pub $field: $type),* }

        impl $crate::messages::Rpc for $name {
            type Reply = $reply;
            const KIND: u32 = $crate::hash_bytes(stringify!($name).as_bytes()) as u32;
            const CANCELLABLE: bool = !stringify!($($flag)?).is_empty();
            const LANE: $crate::messages::Lane = [$($crate::messages::Lane::$lane,)? $crate::messages::Lane::General][0];
        }
    )*};
}

/// This comes first in every request and reply.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub kind: u32,
    pub from: NodeId,
    pub epoch: Epoch,
    pub clock: Nanos,
}

// The member list.
rpc! {
    Join { profile: Profile, store: Option<StoreId> } -> FromLeader<Admission>;
    /// Renews the sender's lease. With `hold`, the leader answers only when the period ends. `done`
    /// is the last phase whose work the sender has finished, and `idle` is its load if it has room for a task.
    Heartbeat { known: Epoch, done: Epoch, usage: Usage, idle: Option<TaskLoad>, hold: bool, has_lease: bool }
        -> FromLeader<Option<Renewal>>, cancellable;
    Propose { proposal: Proposal } -> FromLeader<View>;
    /// Brings a new view to the member `to`, which passes it on to those with higher ids below `end`. The reply says
    /// whether it could.
    Announce { to: NodeId, end: NodeId, update: std::sync::Arc<ViewUpdate> } -> bool;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromLeader<T> {
    Answer(T),
    /// Ask this node, if one is known.
    Elsewhere(Option<std::net::SocketAddr>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Admission {
    Admitted(NodeId, View),
    /// `silent` says that the name's member may have died.
    NameTaken {
        silent: bool,
    },
    Full,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub used_bytes: u64,
    pub inodes: u64,
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { used_bytes: self.used_bytes + other.used_bytes, inodes: self.inodes + other.inodes }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Renewal {
    /// The lease's length, counted from when the heartbeat was sent.
    pub lease_ms: u64,
    /// For a node that the announcements have missed.
    pub update: Option<ViewUpdate>,
    /// How many members the pool has.
    pub members: u32,
    /// Some of the members whose leases have run out, and whose deaths the pool cannot make up for.
    pub stranded: Vec<NodeId>,
    /// The usage of all other members together.
    pub others: Usage,
    /// A few of the members that have lately had room for a task.
    pub idle: Vec<(NodeId, TaskLoad)>,
}

// Slots and the namespace. A `serial` orders a node's requests, so that a release cannot undo a later lease.
rpc! {
    /// A stretch of the sender's log, filtered for the phase that began at `since`.
    Append { since: Epoch, batch: u64, changes: Vec<Change> } in Records -> ();
    /// Records for a pool that is starting.
    Load { changes: Vec<Change> } -> ();

    Read { serial: u64, query: Query } in Records -> Found, cancellable;
    /// Asks for a change. The sender has stopped retrying all its requests below `floor`, so their outcomes can be
    /// forgotten.
    Transact { id: RequestId, floor: u64, action: Action } in Records -> Found;
    /// Asks whether the request took effect. If it has not yet, it never will.
    Resolve { id: RequestId, decider: SlotId } -> bool;
    /// Takes leases back, and is answered with those inodes that are still in use. The `unchanged` ones are taken back
    /// ahead of need.
    Recall { changed: Vec<Leased>, unchanged: Vec<Leased> } in Records -> Vec<InodeId>;
    Release { serial: u64, leases: Vec<Leased> } -> ();
    /// Asks for the lock that stands in the way, after waiting up to `wait_ms` for it to go.
    Blocker { inode: InodeId, wanted: Lock, wait_ms: u64 } -> Option<Lock>, cancellable;
    /// Asks for each inode with what every store has cached of it.
    Locate { inodes: Vec<InodeId> } -> Vec<Option<FileCopies>>;
}

pub type FileCopies = (SharedInode, Vec<(StoreId, Cached)>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    Inode(InodeId),
    Part {
        part: PartId,
        lease: bool,
    },
    /// Leases the part only if the name is missing. Also finds the inode, if the same node has it.
    Entry(PartId, Name),
    /// Without inodes, the entries are leased only if the part is.
    List {
        part: PartId,
        after: Option<Name>,
        with_inodes: bool,
    },
}

impl Query {
    /// Tells whether the entries in the answer are leased.
    pub fn leases_entries(&self, found: &Found) -> bool {
        !found.uncached
            && (!matches!(self, Self::List { with_inodes: false, .. }) || found.parts.iter().all(|part| part.2))
    }

    pub fn guard(&self) -> Guard {
        match *self {
            Self::Inode(inode) => Guard::Inode(inode),
            Self::Part { part, .. } | Self::Entry(part, _) | Self::List { part, .. } => Guard::Part(part),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Checks and applies the steps. As the last of a change across nodes, it `decides` for the prepared ones.
    Apply {
        steps: Vec<Step>,
        decides: bool,
    },
    /// Checks steps of one slot, and keeps their effect as an intent.
    Prepare {
        steps: Vec<Step>,
        decider: SlotId,
        first: bool,
    },
    Finish {
        slot: SlotId,
        commit: bool,
    },
}

impl Action {
    /// The slot that records the outcome.
    pub fn slot(&self) -> SlotId {
        match self {
            Self::Apply { steps, .. } | Self::Prepare { steps, .. } => {
                steps.first().map(|step| step.guard().slot()).unwrap_or_default()
            }
            Self::Finish { slot, .. } => *slot,
        }
    }

    /// Lists what caches must drop first. Nobody can cache it again while an intent waits to be finished.
    pub fn outdates(&self) -> Vec<Leased> {
        match self {
            Self::Apply { steps, .. } | Self::Prepare { steps, .. } => steps.iter().flat_map(Step::outdates).collect(),
            Self::Finish { .. } => Vec::new(),
        }
    }
}

/// Records as they are after a read or change. The inodes and entries are leased to the receiver.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Found {
    pub inodes: Vec<(InodeId, SharedInode)>,
    /// In place of long inodes that the receiver has cached.
    pub patches: Vec<(InodeId, Patch)>,
    pub entries: Vec<(PartId, Name, Entry)>,
    /// Some of the inodes or entries are about to change, so none may be cached. The inodes' leases only keep them alive.
    pub uncached: bool,
    /// The parts, each with whether it is leased too.
    pub parts: Vec<(PartId, Part, bool)>,
    /// A listing goes on after the last entry.
    pub more: bool,
    /// The version that a changed inode had before.
    pub earlier_version: Option<u64>,
}

impl Found {
    pub fn inode(&self, id: InodeId) -> Option<&SharedInode> {
        self.inodes.iter().find(|found| found.0 == id).map(|found| &found.1)
    }
}

// Bytes. Chunks travel after the message, outside the codec.
rpc! {
    /// With a `route`, the receiver is a relay and gets the chunk that way. `known` is how many readers of the chunk's
    /// span the sender knows of; `None` keeps it out of the trees. The sender checks the bytes, so a holder does that too
    /// only if `is_doubted`.
    Fetch { chunk: ChunkId, route: Option<Vec<NodeId>>, known: Option<u32>, is_doubted: bool } in Bulk -> Fetched;
    /// Fetches a part of a chunk that the receiver holds. The reply has that part's own sum.
    FetchPart { chunk: ChunkId, within: std::ops::Range<usize> } in Bulk -> Sum;
    /// Fetches small chunks in one go. The reply has the length and sum of each that the receiver holds.
    FetchMany { chunks: Vec<ChunkId> } in Bulk -> Vec<Option<(u32, Sum)>>;
    /// Asks a relay whether it is alive.
    Alive {} -> ();
    /// Announces a reader of the chunk's span, and is told the others.
    JoinReaders { chunk: ChunkId } -> Vec<NodeId>;
    /// Stores a chunk that is being written. Without a sum, only sets room aside for it.
    Put { chunk: ChunkId, sum: Option<Sum>, tier: Option<Tier> } in Bulk -> ();
    /// Frees segments in the receiver's store. `None` stands for all of the inode's segments.
    Free { segments: Vec<(InodeId, Option<SegmentId>)> } -> ();
    /// Fetches the segment and keeps it for good.
    Hold { inode: InodeId, segment: Segment, tier: Option<Tier> } -> ();
    /// Brings the file's holders up to its replica count.
    Repair { inode: InodeId } -> ();
    /// Applies the file's tier and pin hints to what the receiver has of it.
    Rehint { inode: InodeId } -> ();
    /// Caches whole files, in trees over `readers`, or over all nodes. Returns once the copies are on record.
    Prefetch { inodes: Vec<InodeId>, readers: Option<Vec<NodeId>> } -> (), cancellable;
}

// Attached directories, asked of the node that serves the directory's inode.
rpc! {
    /// Gives the name an entry, which is a whiteout if the source lacks it.
    ImportName { dir: InodeId, name: Name } -> ();
    /// Enters all of a small directory and answers with no names. Of a large one, gives the source's next names, each
    /// with the type bits of its mode.
    ListSource { dir: InodeId, after: Option<Name> } -> Vec<(Name, u32)>;
}

/// A chunk's checksum in stores and between nodes.
pub type Sum = [u8; 16];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fetched {
    Chunk(Sum),
    /// Others are reading too: fetch through them.
    Readers(Vec<NodeId>),
}
