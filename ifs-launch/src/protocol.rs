//! What the three kinds of process say to each other. `run` or `up` talks to the supervisor, and the supervisor to each node,
//! over standard input and output. The end of an input means that the sender has died, and ends the pool.

use std::collections::HashMap;
use std::net::IpAddr;

use ifs_proto::control::LauncherKind;
use serde::{Deserialize, Serialize};

use crate::network::Address;
use crate::settings::{AbsolutePath, Attachment, Settings};
use crate::task::Target;

/// To the supervisor, first.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub settings: Settings,
    pub attachments: Vec<Attachment>,
    pub launcher: LauncherKind,
    /// Node names; for ssh, destinations.
    pub hosts: Vec<String>,
    pub start_dir: Option<AbsolutePath>,
    pub may_use_userns: bool,
    /// Marks the processes of the command, if the pool is that of an `ifs run`.
    pub run_id: Option<String>,
}

/// To the supervisor, once the pool is ready.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The command of `ifs run` has started, with this process id if it is on the supervisor's machine.
    CommandStarted(Option<u32>),
    CommandEnded,
    /// Go on without the sender.
    Release,
}

/// From the supervisor. Its output ends when the pool has.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Log(String),
    /// Every node is mounted. Those on this machine come first.
    Ready(Vec<Target>),
    Failed(String),
    /// The supervisor, or the node that the command runs on, has been told to end. The nodes wait for the command.
    Ending,
    /// This node is on its way out; with an error, if it died or could not save.
    Gone {
        node: String,
        error: Option<String>,
    },
}

/// To every node, first.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub settings: Settings,
    pub attachments: Vec<Attachment>,
    pub launcher: LauncherKind,
    pub may_use_userns: bool,
    /// Marks the processes of the command, if the pool is that of an `ifs run`.
    pub run_id: Option<String>,
    /// Candidates for the flags that were not given, best first.
    pub mounts: Vec<AbsolutePath>,
    pub pool_dirs: Vec<AbsolutePath>,
}

/// A node's answer to the survey.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeFacts {
    pub pid: u32,
    pub mount_namespace: String,
    pub net_namespace: String,
    /// Whether it made a namespace in order to mount.
    pub in_userns: bool,
    pub addresses: Vec<Address>,
    /// Whether it can use each candidate.
    pub mounts: Vec<bool>,
    pub pool_dirs: Vec<bool>,
}

/// To every node, once all have answered.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub pool_dir: AbsolutePath,
    pub mount: AbsolutePath,
    /// Holds the mount points of nodes that share their mount table with an earlier one.
    pub extra_mounts: AbsolutePath,
    pub nodes: HashMap<String, NodePlan>,
}

#[derive(Serialize, Deserialize)]
pub struct NodePlan {
    pub listen: IpAddr,
    pub nodes_on_machine: u64,
    pub has_extra_mount: bool,
}

/// To every node, after the plan: the start has failed, so leave without saving.
#[derive(Serialize, Deserialize)]
pub struct Abort;

/// From a node. Under srun all nodes share one stream, in which only lines under 1 KiB stay whole.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub node: String,
    pub event: NodeEvent,
}

#[derive(Serialize, Deserialize)]
pub enum NodeEvent {
    NodeFacts(NodeFacts),
    Mounted,
    Signalled,
    Gone { error: Option<String> },
}

impl Plan {
    pub fn mount_of(&self, node: &str) -> std::path::PathBuf {
        match self.nodes.get(node) {
            Some(place) if place.has_extra_mount => self.extra_mounts.join(node),
            _ => self.mount.to_path_buf(),
        }
    }
}
