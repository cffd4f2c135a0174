//! The messages of the daemon's Unix socket that placement uses, with only the keys that it reads.
//!
//! They are declared here, apart from the daemon's own types, so that this crate depends on nothing internal.

use serde::{Deserialize, Serialize};

#[derive(Serialize)]
pub enum Command {
    Status,
    Bookings,
    /// Adds the bookings, unless others have booked since the version `seen`.
    Book {
        seen: Option<u64>,
        bookings: Vec<Booking>,
    },
}

#[derive(Deserialize)]
pub struct PoolStatus {
    pub nodes: Vec<NodeStatus>,
}

#[derive(Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub state: NodeState,
    pub labels: Vec<String>,
    /// It is missing if the node did not answer.
    pub report: Option<NodeReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    Slow,
    Draining,
    Down,
}

#[derive(Deserialize)]
pub struct NodeReport {
    pub load: NodeLoad,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct NodeLoad {
    /// Daemons that share their cores have the same number here.
    pub machine: u64,
    pub cores: u32,
    pub busy_cores: f64,
    pub memory_bytes: u64,
    pub free_memory_bytes: u64,
    pub fetch_bytes_per_second: Option<f64>,
}

/// A task that a command has sent to a node, whose load may not show it yet.
#[derive(Serialize, Deserialize)]
pub struct Booking {
    pub node: String,
    pub cores: u32,
    pub seconds: f64,
    /// The booking lasts as long as this process. Without one, it lasts a few seconds.
    pub pid: Option<u32>,
}

/// The bookings made through one daemon, oldest first, each with its age in seconds.
#[derive(Default, Deserialize)]
pub struct BookingList {
    pub version: u64,
    pub bookings: Vec<(Booking, f64)>,
}
