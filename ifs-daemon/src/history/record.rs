//! The entries of the history. They are part of checkpoints, so nothing here may change or move.
//!
//! A key is a [`Kind`], eight bytes that choose the slot, and what else tells it from others. Paths count from the top
//! of the pool, since the next job has another mount point.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::RangeInclusive;

use bytes::Bytes;
use ifs_proto::history::{Doubt, Invocation, OnceKey};
use ifs_proto::tasks::TaskId;
use ifs_proto::{Error, InodeId, Nanos, Result, SlotId, mix};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub type Sum = [u8; 16];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A [`Task`], by its id.
    Task = 1,
    /// A [`Producer`], by the inode, its version and the task's id.
    Producer = 2,
    /// A [`Blob`] of a [`Replay`](ifs_proto::history::Replay), by its [`OnceKey`].
    Done = 3,
    /// A [`Blob`] of an [`Environment`](ifs_proto::history::Environment), by the task's id.
    Environment = 4,
    /// A piece of a blob, by its sum. The pieces of environments are apart, so that they can be dropped.
    Piece = 5,
    EnvironmentPiece = 6,
    /// The last figures of a node that was drained, in JSON, by the pool's number and the node's id. No checkpoint has
    /// these.
    Node = 7,
}

impl Kind {
    pub fn key(self, numbers: &[u64]) -> Bytes {
        [self as u8].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
    }

    pub fn key_of_sum(self, sum: &[u8]) -> Bytes {
        [&[self as u8], sum].concat().into()
    }

    /// All keys that begin with these numbers.
    pub fn range(self, numbers: &[u64]) -> RangeInclusive<Bytes> {
        self.key(numbers)..=self.key(&[numbers, &[u64::MAX; 5]].concat())
    }

    pub fn is_of(self, key: &[u8]) -> bool {
        key.first() == Some(&(self as u8))
    }
}

/// The number at this place in the key, counted from 0.
pub fn number_in(key: &[u8], place: usize) -> u64 {
    key.get(1 + 8 * place..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

pub fn slot_of(key: &[u8]) -> SlotId {
    SlotId::wrapping(mix(number_in(key, 0)) as u32)
}

pub fn done_key(key: &OnceKey) -> Bytes {
    Kind::Done.key_of_sum(key)
}

pub fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(value).unwrap_or_default().into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| Error::failed("a task's record cannot be decoded"))
}

pub fn finish_sum(hasher: &blake3::Hasher) -> Sum {
    std::array::from_fn({
        let whole = hasher.finalize();
        move |at| whole.as_bytes()[at]
    })
}

/// A value of any size.
#[derive(Clone, Serialize, Deserialize)]
pub struct Blob {
    /// At 0 the bytes are the value. Otherwise they are the sums of pieces, which make up a blob of one level less.
    pub level: u8,
    pub bytes: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    /// The number of the pool that it ran in.
    pub pool: u64,
    pub node: String,
    pub started: Nanos,
    pub seconds: f64,
    pub status: u8,
    /// Its beginning, for lists.
    pub command: String,
    pub details: Blob,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Details {
    pub invocation: Invocation,
    /// The task's directory, if that was in the pool.
    pub cwd: Option<OsString>,
    pub files: Files,
}

/// All that a task has done in the pool.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Files {
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    /// What it has left under other names.
    pub names: Vec<(OsString, Left)>,
    /// The directories that it listed, each with a sum of the names that are not its own.
    pub listings: Vec<(OsString, Sum)>,
    /// The directories that were there, and in which it made names.
    pub folders: Vec<OsString>,
    pub doubts: BTreeSet<Doubt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version {
    pub inode: InodeId,
    pub number: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    pub path: OsString,
    pub version: Version,
    /// The text of a symbolic link.
    pub link: Option<Vec<u8>>,
    /// The file has several names, and the task may have come by this one.
    pub is_alias: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    pub path: OsString,
    pub version: Version,
    pub mtime: Nanos,
    /// The version that the task found, if that was not empty.
    pub extends: Option<u64>,
    /// The version that the task found, if others wrote to the file too.
    pub shared_since: Option<u64>,
    /// It got only what the task printed.
    pub is_printed: bool,
    /// Of its bytes, under `--remake`, or if they are what a task printed that may be skipped.
    pub sum: Option<Sum>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Left {
    Nothing,
    Directory,
    /// Something that it moved, linked or made without writing bytes. If it set attributes, the ctime is given.
    File(Version, Option<Nanos>),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Producer {
    /// The oldest version of the file whose bytes this one may have.
    pub builds_on: Option<u64>,
    /// The seconds of work that its loss would repeat. Only `--replicas auto` works this out.
    pub exposed: f32,
    /// The task was skipped, and what was printed in its place has the bytes of this output of its own.
    pub repeats: Option<Version>,
}

impl Files {
    /// Every path at which the task has made, changed or removed something, or found nothing.
    pub fn own_paths(&self) -> BTreeSet<&std::path::Path> {
        let paths = self.outputs.iter().map(|output| &output.path).chain(self.names.iter().map(|name| &name.0));
        paths.map(AsRef::as_ref).collect()
    }
}
