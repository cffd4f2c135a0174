//! What a daemon is told at its start.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ifs_proto::control::Launcher;
use ifs_proto::load::SlowRule;

/// All paths are absolute.
#[derive(Clone, Debug)]
pub struct Config {
    pub pool_dir: PathBuf,
    pub mount: PathBuf,
    pub name: String,
    pub listen: IpAddr,
    /// Nodes that a new pool waits for, and for how long.
    pub expect: u32,
    pub join_timeout: Duration,
    pub ram: TierConfig,
    pub ssd: Option<TierConfig>,
    /// Copies of each file, at most 4. The founding daemon's value counts.
    pub replicas: u8,
    pub allow_other: bool,
    pub labels: Vec<String>,
    pub launcher: Launcher,
    pub slow: SlowRule,
    /// A checkpoint to start from.
    pub restore: Option<PathBuf>,
    /// Only passed on in `Identity`, so that `ifs down` knows where to save.
    pub checkpoint: Option<PathBuf>,
}

/// The daemon makes `dir` if need be, and keeps its bytes in a folder of its own below it.
#[derive(Clone, Debug)]
pub struct TierConfig {
    pub dir: PathBuf,
    pub size_bytes: u64,
}
