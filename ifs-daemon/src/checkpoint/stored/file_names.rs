//! The names of the files in a checkpoint's folder.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pack,
    Records,
    /// A manifest before its rename.
    NewManifest,
}

/// One attempt at a generation, which the names of its files carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    pub generation: u64,
    pub attempt: u64,
}

impl Tag {
    pub fn name(self, number: u32, kind: Kind) -> String {
        let extension = match kind {
            Kind::Pack => "pack",
            Kind::Records => "records",
            Kind::NewManifest => "draft",
        };
        format!("ifs-{:06}-{:016x}-{number}.{extension}", self.generation, self.attempt)
    }

    /// `None` unless [`Self::name`] makes exactly this name.
    pub fn of(name: &str) -> Option<(Self, Kind)> {
        let mut words = name.split(['-', '.']).skip(1);
        let tag =
            Self { generation: words.next()?.parse().ok()?, attempt: u64::from_str_radix(words.next()?, 16).ok()? };
        let number = words.next()?.parse().ok()?;
        [Kind::Pack, Kind::Records, Kind::NewManifest]
            .into_iter()
            .find(|&kind| tag.name(number, kind) == name)
            .map(|kind| (tag, kind))
    }
}
