//! What a daemon is told at its start.

use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ifs_proto::control::LauncherKind;
use ifs_proto::load::SlowRule;

/// All paths are absolute, unless a field says otherwise.
#[derive(Clone, Debug)]
pub struct Config {
    pub pool_dir: PathBuf,
    pub mount: PathBuf,
    pub name: String,
    pub listen: IpAddr,
    /// The UDP ports of which the daemon takes one. The default is any.
    pub ports: Option<RangeInclusive<u16>>,
    /// The number of nodes that a new pool waits for, and how long it waits.
    pub expect: u32,
    pub join_timeout: Duration,
    pub ram: TierConfig,
    pub ssd: Option<TierConfig>,
    /// Gives the store's files no names. The kernel then frees them however the daemon ends, and no restart finds them.
    pub unnamed_store: bool,
    /// The number of copies of each file, at most 4. Only the founding daemon's value counts.
    pub replicas: u8,
    /// The kernel gathers writes in its page cache.
    pub buffer_writes: bool,
    pub allow_other: bool,
    pub labels: Vec<String>,
    pub launcher: LauncherKind,
    pub slow: SlowRule,
    pub tasks: TaskConfig,
    pub history: HistoryConfig,
    /// The most calls that the whole pool has in flight on the file system of an attached folder.
    pub global_calls: u32,
    /// How long a closed file rests before it is written back unasked.
    pub write_back_delay: Duration,
    /// The command line's `--input` and `--output`. After a restore they win over what the checkpoint has attached.
    pub attachments: Vec<Attached>,
    /// A checkpoint to start from.
    pub restore: Option<PathBuf>,
    /// Which of that folder's generations to start from. The default is the newest.
    pub generation: Option<u64>,
    /// The daemon only passes this on in its `Identity`, so that whoever ends the pool knows where to save it.
    pub checkpoint: Option<PathBuf>,
}

/// What the node has for tasks, and how it starts them.
#[derive(Clone, Debug, Default)]
pub struct TaskConfig {
    pub cores: u32,
    /// The GPUs, by the names that `CUDA_VISIBLE_DEVICES` takes.
    pub gpus: Vec<String>,
    pub memory_bytes: u64,
    /// The name and the arguments with which this same program becomes the resident launcher.
    pub launcher: Vec<OsString>,
}

/// Where the records of tasks are kept, and what is done with them.
#[derive(Clone, Debug, Default)]
pub struct HistoryConfig {
    /// A folder on the node itself, in which the records' file has no name.
    pub dir: PathBuf,
    /// Lost files are made again by the tasks that made them.
    pub remake: bool,
    /// With one node's mean time between failures, files that cost more to lose than to copy get a second copy.
    pub mtbf: Option<Duration>,
}

/// A folder of the global file system, and where it appears in the pool.
#[derive(Clone, Debug)]
pub struct Attached {
    /// Where the folder appears, relative to the mount.
    pub name: PathBuf,
    /// The folder's path, which is absolute and free of symbolic links.
    pub source: PathBuf,
    pub writable: bool,
    /// The job sees the folder at the source's own path, so symbolic links keep their text.
    pub in_place: bool,
    /// Patterns for the names that are never written back.
    pub scratch: Vec<String>,
}

/// The daemon makes `dir` if need be, and keeps its bytes in a folder of its own below it.
#[derive(Clone, Debug)]
pub struct TierConfig {
    pub dir: PathBuf,
    pub size_bytes: u64,
}
