//! The few messages of the daemon's Unix socket that this crate uses, with only the keys that it reads.
//!
//! They are declared here, apart from the daemon's own types, so that this crate depends on nothing internal. A daemon
//! may add keys, which are ignored, and never drops one.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The type of a pool's mount in the kernel's mount table.
pub const FS_TYPE: &str = "fuse.ifs";
pub const MAX_LINE_BYTES: u64 = 64 << 20;
/// The most inodes that every daemon takes in one command.
pub const MAX_INODES: usize = 16_384;

#[derive(Serialize)]
pub enum Command<'a> {
    Identify,
    Status,
    Locate { inodes: &'a [u64] },
}

#[derive(Deserialize)]
pub enum Answer<T> {
    Progress { done_bytes: u64, total_bytes: u64 },
    Done(T),
    Failed(String),
}

#[derive(Deserialize)]
pub struct Identity {
    pub pool_dir: OsString,
}

#[derive(Deserialize)]
pub struct Location {
    pub nodes: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
pub struct PoolStatus {
    pub nodes: Vec<NodeStatus>,
    pub degraded: u64,
}

#[derive(Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub state: NodeState,
    pub address: String,
    pub hostname: String,
    pub mount: OsString,
    pub labels: Vec<String>,
    /// It is missing if the node did not answer.
    pub report: Option<NodeReport>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    Slow,
    Draining,
    Down,
}

#[derive(Default, Deserialize)]
pub struct NodeReport {
    pub mounted: bool,
    pub ram: TierSpace,
    pub ssd: TierSpace,
    pub local_read_bytes: u64,
    pub remote_read_bytes: u64,
    pub global_read_bytes: u64,
    pub written_bytes: u64,
    pub sent_bytes: u64,
    #[serde(default)]
    pub requests: u64,
    #[serde(default)]
    pub global_calls: u64,
    #[serde(default)]
    pub global_written_bytes: u64,
    #[serde(default)]
    pub saved_files: u64,
    #[serde(default)]
    pub cache_hit_bytes: u64,
    pub unsaved_files: u64,
    pub unsaved_bytes: u64,
}

#[derive(Default, Deserialize)]
pub struct TierSpace {
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub cached_bytes: u64,
}
