//! The messages between `ifs run` or `ifs up`, the supervisor and the nodes.
//!
//! They travel over standard input and output. The end of an input means that its sender has gone, and ends the pool.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ifs_proto::control::LauncherKind;
use serde::{Deserialize, Serialize};

use crate::checks::Check;
use crate::network::Address;
use crate::settings::{AbsolutePath, Attachment, Settings};
use crate::task::Target;

/// The first message to the supervisor.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub settings: Settings,
    pub attachments: Vec<Attachment>,
    pub launcher: LauncherKind,
    /// These are node names or, for ssh, destinations.
    pub hosts: Vec<String>,
    pub start_dir: Option<AbsolutePath>,
    pub may_use_userns: bool,
    /// Marks the processes of the command, if the pool is that of an `ifs run`.
    pub run_id: Option<String>,
}

/// A message to the supervisor, once the pool is ready.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The command of `ifs run` has started, with this process id if it is on the supervisor's machine.
    CommandStarted(Option<u32>),
    CommandEnded,
    /// The pool is to go on after the sender has exited.
    Release,
}

/// A message from the supervisor, whose output ends when the pool has.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Log(String),
    /// Every node is mounted. Those on this machine come first.
    Ready(Vec<Target>),
    Failed(String),
    /// The supervisor, or the node that the command runs on, has been told to end. The nodes wait for the command.
    Ending,
    /// This node is on its way out. There is an error if it died or could not save.
    Gone {
        node: String,
        error: Option<String>,
    },
}

/// The first message to every node, which says what it was started for.
#[derive(Serialize, Deserialize)]
pub enum Assignment {
    Serve(Box<Survey>),
    /// The node reports its machine's checks before it answers, and gets no plan.
    Examine(Questions),
    /// The node clears the mount that is listed for it, which a killed daemon has left.
    Clear(HashMap<String, AbsolutePath>),
}

/// Tells a node of the pool that it is to serve, and asks what it is able to use.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub settings: Settings,
    pub attachments: Vec<Attachment>,
    pub launcher: LauncherKind,
    pub may_use_userns: bool,
    pub in_batch_job: bool,
    /// Marks the processes of the command, if the pool is that of an `ifs run`.
    pub run_id: Option<String>,
    pub questions: Questions,
}

#[derive(Serialize, Deserialize)]
pub struct Questions {
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
    /// If the network may be probed, the node answers the probes that carry this.
    pub probe_token: Option<String>,
    /// These are the candidates for `--mount` and `--pool` where those were not given, best first.
    pub mounts: Vec<AbsolutePath>,
    pub pool_dirs: Vec<AbsolutePath>,
}

/// A later message to every node.
#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// Each of these nodes tries for this long to reach the others. All nodes report, whether listed or not.
    Probe {
        members: Vec<(String, SocketAddr)>,
        time: Duration,
    },
    Plan(Plan),
    /// The start has failed, so the node leaves without saving.
    Abort,
}

/// A node's answer to the survey.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeFacts {
    pub pid: u32,
    pub mount_namespace: String,
    /// See [`crate::machine::mount_scope`].
    pub mount_scope: String,
    pub net_namespace: String,
    /// Whether it made a user namespace in order to mount.
    pub in_userns: bool,
    pub addresses: Vec<Address>,
    /// Where it answers probes, for each address.
    pub probe_ports: Vec<Option<u16>>,
    /// Whether it can use each candidate.
    pub mounts: Vec<bool>,
    pub pool_dirs: Vec<bool>,
}

/// The supervisor's choices, which go to every node once all have answered the survey.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub pool_dir: AbsolutePath,
    pub mount: AbsolutePath,
    /// Holds the mount points of nodes that share their mount table with an earlier one.
    pub extra_mounts: AbsolutePath,
    /// The nodes are to mount in user namespaces, since only those can be entered from another step or login.
    pub needs_userns: bool,
    pub nodes: HashMap<String, NodePlan>,
}

/// The part of the plan that differs from node to node.
#[derive(Serialize, Deserialize)]
pub struct NodePlan {
    pub listen: IpAddr,
    pub nodes_on_machine: u64,
    pub has_extra_mount: bool,
}

/// A message from a node. Under srun all nodes share one stream, in which only lines under 1 KiB stay whole.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub node: String,
    pub event: NodeEvent,
}

#[derive(Serialize, Deserialize)]
pub enum NodeEvent {
    Checked(Check),
    Facts(NodeFacts),
    /// The fault names a node that did not answer.
    Probed {
        fault: Option<String>,
    },
    Mounted,
    /// The node got a signal that asks it to end.
    Signalled,
    Gone {
        error: Option<String>,
    },
}

impl Plan {
    pub fn mount_of(&self, node: &str) -> std::path::PathBuf {
        match self.nodes.get(node) {
            Some(place) if place.has_extra_mount => self.extra_mounts.join(node),
            _ => self.mount.to_path_buf(),
        }
    }
}
