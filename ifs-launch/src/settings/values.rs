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

/// The number of copies of each file. Under `Auto` the files that cost more to lose than to copy have two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Replicas {
    Auto,
    Each(u8),
}

impl Replicas {
    pub fn most(self) -> u8 {
        if let Self::Each(count) = self { count } else { 2 }
    }
}

/// A path at which the job's view differs from what is around it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bind {
    pub path: AbsolutePath,
    /// What is shown there, relative to the mount. Without one it is the real file, which an overlay would cover.
    pub name: Option<OsString>,
}

/// What a resident launcher is told, as one of its arguments.
#[derive(Serialize, Deserialize)]
pub struct LauncherSetup {
    pub node: String,
    pub mount: AbsolutePath,
    pub binds: Vec<Bind>,
    /// How long a task's processes get to end after a signal.
    pub grace: Duration,
    pub is_batch: bool,
    /// Tasks may have to run again.
    pub keeps_environments: bool,
}

impl LauncherSetup {
    /// Its last two arguments are there for other processes to find it by.
    pub fn command(&self, pool_dir: &Path) -> anyhow::Result<Vec<OsString>> {
        let words = [
            "internal".into(),
            "launcher".into(),
            serde_json::to_string(self)?,
            Self::key_of(pool_dir),
            self.node.clone(),
        ];
        Ok([crate::machine::own_program()?.into()].into_iter().chain(words.map(Into::into)).collect())
    }

    /// The word that tells a pool's launchers from others.
    pub fn key_of(pool_dir: &Path) -> String {
        pool_dir.to_string_lossy().into_owned()
    }

    /// Reads it back from a launcher's arguments.
    pub fn among(arguments: &[OsString]) -> anyhow::Result<Self> {
        let text = arguments.iter().find(|word| word.as_encoded_bytes().starts_with(b"{"));
        Ok(serde_json::from_slice(text.map_or(&[], |text| text.as_encoded_bytes()))?)
    }
}

/// A folder that `--input`, `--output`, `--overlay` or `--cache` names.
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
