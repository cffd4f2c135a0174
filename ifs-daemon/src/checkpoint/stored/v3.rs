//! The records of format version 3. Each version has added one kind at the end. Nothing here may change or move.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::v1::{Inode, PartId, Role};
use super::v2::Origin;

#[derive(Serialize, Deserialize)]
pub enum Record {
    /// A pack's file name. Segments name packs by number, counted from 0 in each file of records.
    Pack(String),
    Inode(Inode),
    Part {
        id: PartId,
        mtime: i64,
        ctime: i64,
        entries: u64,
        subdirs: u64,
        role: Role,
    },
    Entry {
        part: PartId,
        name: Vec<u8>,
        inode: u64,
        kind: u32,
    },
    /// Version 1 lacks this one.
    Origin(Origin),
    /// An entry of the tasks' history, as `history/record.rs` describes it. Versions 1 and 2 lack this one.
    History {
        key: Bytes,
        value: Bytes,
    },
}
