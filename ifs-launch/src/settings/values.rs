//! The kinds of value that settings hold.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::Path;
use std::time::Duration;

use ifs_daemon::Attached;
use serde::{Deserialize, Serialize};

pub const MIN_TIER_BYTES: u64 = 1 << 20;

/// A path that means the same in any working directory. Unlike a `PathBuf`, it serialises when it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbsolutePath(OsString);

impl AbsolutePath {
    pub fn new(path: impl AsRef<Path>) -> std::io::Result<Self> {
        Ok(Self(std::path::absolute(path)?.into()))
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl AsRef<Path> for AbsolutePath {
    fn as_ref(&self) -> &Path {
        self
    }
}

/// The size of a storage tier, in bytes or as a share of what the machine has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Size {
    Bytes(u64),
    Percent(f64),
}

impl Size {
    pub fn bytes_of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole as f64 * percent / 100.0) as u64,
        }
    }
}

/// The time between checkpoints, which `Auto` works out from their cost and the failure rate.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Interval {
    Auto,
    Every(Duration),
}

/// A folder that `--input` or `--output` names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pub folder: AbsolutePath,
    /// Where the folder appears, relative to the mount.
    pub name: OsString,
    pub write_back: bool,
    /// The job sees the folder at its own path, so symbolic links keep their text.
    #[serde(default)]
    pub in_place: bool,
    /// Patterns for the names that are never written back.
    #[serde(default)]
    pub scratch: Vec<String>,
}

impl From<Attachment> for Attached {
    fn from(Attachment { folder, name, write_back, in_place, scratch }: Attachment) -> Self {
        Self { name: name.into(), source: folder.to_path_buf(), writable: write_back, in_place, scratch }
    }
}
