//! The nodes of a pool. These types serialise to what `ifs status --json` prints.

use std::fmt;
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use crate::wire::{self, Command, NodeStatus, PoolStatus, TierSpace};
use crate::{Client, Result};

/// A pool at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// In the order of joining.
    pub nodes: Vec<Node>,
    /// Closed files, node logs and voters that lack a copy or stand-in.
    pub degraded: u64,
}

/// One node. Counters run from its daemon's start; all figures are 0 for a node that did not answer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Node {
    /// Its name in the pool.
    pub name: String,
    /// Whether it should get tasks.
    pub state: NodeState,
    /// The machine that it runs on.
    pub hostname: String,
    /// `IP:PORT` of its daemon.
    pub address: String,
    /// Its mount point on that machine.
    #[serde(serialize_with = "lossy")]
    pub mount: PathBuf,
    /// Whether it answered and has mounted the pool.
    pub mounted: bool,
    /// What its daemon got as `--label`.
    pub labels: Vec<String>,
    /// Its RAM tier.
    pub ram: Space,
    /// Its SSD tier.
    pub ssd: Space,
    /// Bytes read that it held already, page cache hits aside.
    pub local_read_bytes: u64,
    /// Bytes fetched from other nodes.
    pub remote_read_bytes: u64,
    /// Bytes read from the global file system.
    pub global_read_bytes: u64,
    /// Bytes written through its mount.
    pub written_bytes: u64,
    /// Bytes served to other nodes.
    pub sent_bytes: u64,
    /// File calls that it answered.
    pub requests: u64,
    /// Calls that it made to the file systems of attached folders.
    pub global_calls: u64,
    /// Bytes that it wrote back to the global file system.
    pub global_written_bytes: u64,
    /// Files that it wrote back to the global file system.
    pub saved_files: u64,
    /// Bytes of attached files that it read from the pool instead of the global file system.
    pub cache_hit_bytes: u64,
    /// Its share of the files that wait for write-back.
    pub unsaved_files: u64,
    /// The bytes of those files.
    pub unsaved_bytes: u64,
}

/// How a node is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NodeState {
    /// Working.
    Up,
    /// Working, but much slower than before and than its peers.
    Slow,
    /// Handing its data to other nodes.
    Draining,
    /// Dead or cut off.
    Down,
}

/// One storage tier of one node.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Space {
    /// What the node was given.
    pub size_bytes: u64,
    /// Bytes that cannot be evicted.
    pub used_bytes: u64,
    /// Copies that give way to new data.
    pub cached_bytes: u64,
}

impl Client {
    /// Asks every node how it is doing.
    pub fn status(&mut self) -> Result<Status> {
        let PoolStatus { nodes, degraded } = self.query(&Command::Status)?;
        Ok(Status { nodes: nodes.into_iter().map(node).collect(), degraded })
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

fn node(status: NodeStatus) -> Node {
    let report = status.report.unwrap_or_default();
    let space = |tier: TierSpace| Space {
        size_bytes: tier.size_bytes,
        used_bytes: tier.used_bytes,
        cached_bytes: tier.cached_bytes,
    };
    Node {
        name: status.name,
        state: match status.state {
            wire::NodeState::Up => NodeState::Up,
            wire::NodeState::Slow => NodeState::Slow,
            wire::NodeState::Draining => NodeState::Draining,
            wire::NodeState::Down => NodeState::Down,
        },
        hostname: status.hostname,
        address: status.address,
        mount: status.mount.into(),
        mounted: report.mounted,
        labels: status.labels,
        ram: space(report.ram),
        ssd: space(report.ssd),
        local_read_bytes: report.local_read_bytes,
        remote_read_bytes: report.remote_read_bytes,
        global_read_bytes: report.global_read_bytes,
        written_bytes: report.written_bytes,
        sent_bytes: report.sent_bytes,
        requests: report.requests,
        global_calls: report.global_calls,
        global_written_bytes: report.global_written_bytes,
        saved_files: report.saved_files,
        cache_hit_bytes: report.cache_hit_bytes,
        unsaved_files: report.unsaved_files,
        unsaved_bytes: report.unsaved_bytes,
    }
}

fn lossy<S: Serializer>(path: &std::path::Path, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
