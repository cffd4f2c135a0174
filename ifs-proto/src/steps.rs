//! The vocabulary of changes. A file call is a list of steps that take effect together or not at all; each step names
//! what its sender read, and fails with `Conflict` if that no longer holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Attachment, Cached, CopyChange, Destination, Entry, Extent, Guard, Hints, Home, Inode, InodeId, Layout, Leased,
    Lock, Name, Nanos, NodeId, Packed, Part, PartId, Place, Role, Rules, SavedState, ScratchCopy, SegmentId, Stamp,
    StoreId,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    NewInode(InodeId, Box<Inode>),
    Update(InodeId, Update),
    /// Guards a directory move against a racing move of an ancestor.
    ExpectParent {
        dir: InodeId,
        parent: InodeId,
    },
    Lock(InodeId, Lock),
    /// Replaces the record of what a store has cached.
    Cached(InodeId, StoreId, Cached),

    SetEntry {
        part: PartId,
        name: Name,
        from: Option<InodeId>,
        to: Option<Entry>,
    },
    ExpectEntry {
        part: PartId,
        name: Name,
        inode: InodeId,
    },
    NewPart {
        part: PartId,
        record: Part,
        entries: Vec<(Name, Entry)>,
    },
    /// Enters what was found at an attached directory's source, and leaves the times alone. A name that has an entry
    /// already keeps it; that is an error only for a further link to an inode that exists.
    Import {
        part: PartId,
        entries: Vec<(Name, Entry, Option<Inode>)>,
    },
    /// Fails unless the part is empty, but for whiteouts.
    RemovePart(PartId),
    /// Drops the entries, which other steps put in new parts. A whole part stays, as the head.
    SplitPart(PartId),
    /// `by_hand` sets the time even if it is earlier.
    TouchPart {
        part: PartId,
        mtime: Nanos,
        by_hand: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Update {
    Attributes(Attributes),
    /// Adds a name, removes one, or both. `into` is for a new name in an attached folder.
    Relink {
        from: Option<Place>,
        to: Option<Place>,
        into: Option<Destination>,
    },
    SetHome {
        from: Option<Box<Home>>,
        to: Option<Box<Home>>,
    },
    /// With `append`, the offsets count from the end of the file.
    Publish {
        layout: Layout,
        append: bool,
        /// The writers may have shared an offset, and not asked for `O_APPEND`.
        shares_offset: bool,
        written: Nanos,
    },
    Grow(u64),
    Punch(Range<u64>),
    /// Moves the same bytes to other segments.
    Swap {
        originals: Vec<Extent>,
        copy: Layout,
    },
    Holders {
        segment: SegmentId,
        from: Vec<StoreId>,
        to: Vec<StoreId>,
    },
    /// Notes where a committed checkpoint holds segments.
    Packed(Vec<(SegmentId, Packed)>),
    /// Sets or removes an extended attribute. `flags` are those of `setxattr`.
    Xattr {
        name: Name,
        value: Option<Box<[u8]>>,
        flags: i32,
    },
    Hints {
        from: Hints,
        to: Hints,
    },
    Origin(OriginUpdate),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OriginUpdate {
    /// Makes a directory the root of an attachment, with the attributes and the origin of this inode.
    Attach(Box<Inode>),
    /// Forgets all that the global file system has of the inode, which now belongs to another folder.
    Rebind(Attachment),
    /// Gives a root other rules, and marks it as unadopted.
    SetRules(Rules),
    /// Gives an inode below a directory that was moved its origin, and the name.
    Adopt {
        into: Destination,
        name: Place,
    },
    /// Says whether a name is scratch, if the inode still has it.
    Classify {
        name: Place,
        is_scratch: bool,
        copy: Option<CopyChange>,
    },
    /// What the global file system has under this name is scratch, and so stays.
    Spare {
        name: Place,
        copy: ScratchCopy,
    },
    /// The folder's own copy of this scratch is found in this way from now on.
    Reanchor(ScratchCopy),
    Unadopt,
    /// Nothing happens if the directory has been marked again since it had this count.
    Adopted {
        marks: u32,
    },
    Listed,
    Writer {
        node: NodeId,
        is_open: bool,
    },
    /// The global file system has this name for the file too, and the mount is about to.
    Linked {
        name: Place,
        is_scratch: bool,
        /// It has the name as scratch.
        copy: Option<ScratchCopy>,
    },
    /// Puts a [`Saving`](crate::Saving) on record. With a `ctime`, nothing happens if the inode has changed since.
    BeginSave {
        place: Place,
        ctime: Option<Nanos>,
    },
    AbandonSave {
        in_doubt: bool,
    },
    /// The global file system has lost the names `gone`, has gained those in `state`, and otherwise is as `state` says.
    Saved {
        attachment: Attachment,
        gone: Vec<Place>,
        state: SavedState,
    },
    /// The file on the global file system has a new stamp, and still holds the bytes that the pool reads from it.
    Restamp(Stamp),
    /// Takes over the attributes of `source`, and with `bytes` its contents too, in place of any unsaved ones.
    /// Conflicts if the inode's `ctime` has moved on.
    Reload {
        ctime: Nanos,
        source: Box<Inode>,
        bytes: bool,
    },
    /// Drops the pool's copy of a saved file, which is then read from the global file system as this segment.
    Demote(SegmentId),
    /// Forgets that the global file system has this name, which is about to go. Conflicts if the inode is unsaved.
    Forget(Place),
    /// Gives the name up to a newer file on the global file system. Conflicts if the inode's `ctime` has moved on.
    GiveWay {
        place: Place,
        ctime: Nanos,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Nanos>,
    pub mtime: Option<Nanos>,
    /// Clears set-user-id and set-group-id, as a write by an ordinary user does.
    pub drop_privileges: bool,
}

impl Step {
    pub fn guard(&self) -> Guard {
        match *self {
            Self::NewInode(inode, _)
            | Self::Update(inode, _)
            | Self::ExpectParent { dir: inode, .. }
            | Self::Lock(inode, _)
            | Self::Cached(inode, ..) => Guard::Inode(inode),
            Self::SetEntry { part, .. }
            | Self::ExpectEntry { part, .. }
            | Self::NewPart { part, .. }
            | Self::Import { part, .. }
            | Self::RemovePart(part)
            | Self::SplitPart(part)
            | Self::TouchPart { part, .. } => Guard::Part(part),
        }
    }

    pub fn is_of_split(&self) -> bool {
        matches!(self, Self::SplitPart(_) | Self::NewPart { record: Part { role: Role::Shard, .. }, .. })
    }

    /// Whether it may leave bytes that nothing names.
    pub fn may_free(&self) -> bool {
        let Self::Update(_, update) = self else { return false };
        matches!(
            update,
            Update::Relink { to: None, .. } | Update::Attributes(Attributes { size: Some(_), .. }) | Update::Punch(_)
        )
    }

    /// Lists what caches must drop before the step takes effect.
    pub fn outdates(&self) -> impl Iterator<Item = Leased> + use<> {
        let (record, entry) = match self {
            Self::Update(inode, _) => (Some(Leased::Inode(*inode)), None),
            Self::SetEntry { part, name, from, .. } => {
                (Some(Leased::Part(*part)), from.map(|inode| Leased::Entry(*part, name.clone(), inode)))
            }
            Self::RemovePart(part)
            | Self::SplitPart(part)
            | Self::TouchPart { part, .. }
            | Self::Import { part, .. } => (Some(Leased::Part(*part)), None),
            _ => (None, None),
        };
        record.into_iter().chain(entry)
    }
}
