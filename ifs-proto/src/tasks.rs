//! What daemons and `ifs exec` say about tasks. The command itself passes through the daemons as bytes that they do not
//! read.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::NodeId;

/// The most tasks that the callers on one node may have waiting or running.
pub const MAX_TASKS: usize = 10_000;
/// The status of a task whose node has died or left. `timeout` and `env` give it for their own failures too.
pub const LOST: u8 = 125;

/// What the connection that a daemon hands to its launcher begins with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The frames of `ifs exec`.
    Task,
    /// A [`Rerun`](crate::history::Rerun).
    Rerun,
}

/// No two tasks of a pool and its restores have the same, and it fits a JSON number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u64);

impl TaskId {
    pub fn new(caller: NodeId, serial: u32) -> Self {
        Self(u64::from(caller.0) << 32 | u64::from(serial))
    }
}

/// What a node has for its tasks, or what some of them hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cores: u64,
    pub gpus: u64,
    pub memory_bytes: u64,
}

impl Resources {
    pub fn fits_in(self, room: Self) -> bool {
        self.minus(room) == Self::default()
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    /// What would fall below zero is zero.
    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    /// The largest share that it is of any one resource of `whole`.
    pub fn share_of(self, whole: Self) -> f64 {
        let pairs = [(self.cores, whole.cores), (self.gpus, whole.gpus), (self.memory_bytes, whole.memory_bytes)];
        pairs.into_iter().map(|(part, whole)| part as f64 / whole.max(1) as f64).fold(0.0, f64::max)
    }

    fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            cores: each(self.cores, other.cores),
            gpus: each(self.gpus, other.gpus),
            memory_bytes: each(self.memory_bytes, other.memory_bytes),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Requirements {
    /// The task waits for these, and holds them until it ends.
    pub reserved: Resources,
    /// The others only rule nodes out.
    pub min_cores: u32,
    pub min_free_bytes: u64,
    pub min_free_share: f64,
    pub labels: Vec<String>,
}

impl Requirements {
    /// How many cores the task is taken to keep busy.
    pub fn busy_cores(&self) -> u64 {
        self.reserved.cores.max(self.min_cores.into()).max(1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRequest {
    /// Without one, the daemon chooses.
    pub node: Option<String>,
    /// The daemon also chooses if that node turns the task away, as when it is drained while the task waits.
    pub may_move: bool,
    pub requirements: Requirements,
    /// The inodes of the files that it is expected to read.
    pub inputs: Vec<u64>,
    /// How long it is expected to compute.
    pub seconds: f64,
    /// The command as `ifs ps` shows it.
    pub argv: Vec<String>,
}

/// Where a task may now start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub id: TaskId,
    pub node: String,
    pub mount: OsString,
    /// It is the caller's own node, so the connection can carry descriptors.
    pub is_local: bool,
    /// The GPUs that are reserved for it, and all those of the caller's node.
    pub gpus: Vec<String>,
    pub caller_gpus: Vec<String>,
}

/// How busy a node is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TaskLoad {
    /// The cores that its tasks and other programs would use if they could.
    pub busy_cores: f32,
    /// What a further task could reserve without waiting.
    pub spare: Resources,
    /// It takes only tasks that are sent to it by name.
    pub is_closed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskStatus {
    pub id: TaskId,
    /// Where it runs, or where it is in line. It is empty while a node is being chosen.
    pub node: String,
    pub argv: Vec<String>,
    pub state: TaskState,
    /// For how long it has been in that state.
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TaskState {
    Waiting,
    Running,
}
