//! The types in the records of format version 1, in postcard's encoding. Every later release must read them, so nothing here may
//! change or move: a new field or variant needs a new version.

use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

pub const MAX_LIST: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct PartId {
    pub number: u64,
    pub dir: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Role {
    Whole,
    Head,
    Shard,
}

#[derive(Serialize, Deserialize)]
pub struct Inode {
    pub id: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
    pub mtime_set: i64,
    pub version: u64,
    pub body: Body,
    pub xattrs: List<(Vec<u8>, Vec<u8>)>,
    /// Keys and values as `ifs hint` takes them.
    pub hints: List<(String, String)>,
    pub origin: Option<Box<Origin>>,
}

#[derive(Serialize, Deserialize)]
pub enum Body {
    File { extents: List<Extent>, segments: List<Segment> },
    Directory { parent: u64, head: Option<PartId>, shards: List<(u64, PartId)> },
    Symlink(Vec<u8>),
    Special { device: u32 },
}

#[derive(Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    pub segment: u64,
    pub at: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Segment {
    pub id: u64,
    pub len: u64,
    pub bytes: Bytes,
}

#[derive(Serialize, Deserialize)]
pub enum Bytes {
    Lost,
    Inline(Vec<u8>),
    /// In the attached folder.
    Source,
    Packed {
        pack: u32,
        offset: u64,
        home: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub root: u64,
    pub writable: bool,
    pub root_path: Option<Vec<u8>>,
    pub names: List<Place>,
    pub unlisted: bool,
    pub unadopted: bool,
    pub saved_names: List<Place>,
    pub saved_stamp: Option<Stamp>,
    pub saved_version: u64,
    pub saved_ctime: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Place {
    pub dir: u64,
    pub name: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub mtime: i64,
    pub ctime: i64,
}

/// Items take many times more room in memory than in the file, so a list is refused as soon as it is too long.
#[derive(Serialize)]
pub struct List<T>(pub Vec<T>);

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
            type Value = List<T>;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(out, "at most {MAX_LIST} items")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<List<T>, A::Error> {
                let mut items = Vec::new();
                while let Some(item) = source.next_element()? {
                    if items.len() == MAX_LIST {
                        return Err(Error::invalid_length(MAX_LIST + 1, &self));
                    }
                    items.push(item);
                }
                Ok(List(items))
            }
        }

        deserializer.deserialize_seq(Items(PhantomData))
    }
}
