//! The requests between a task's two daemons. Each may arrive twice, and none stays open while a task waits or runs.

use ifs_proto::rpc;
use ifs_proto::tasks::{Requirements, TaskId, TaskLoad, TaskStatus};
use serde::{Deserialize, Serialize};

rpc! {
    /// Asks for room. The load in the answer leaves out the sender's own tasks, which the sender knows better.
    Claim { task: TaskId, requirements: Requirements, terms: Terms } -> (Verdict, TaskLoad);
    /// Gives up a claim, and ends its task if that has started.
    ReleaseClaim { task: TaskId } -> ();
    /// Says that a waiting task's turn has come. The answer is whether it is still wanted.
    Offer { task: TaskId, gpus: Vec<String> } -> bool;
    /// Carries the next bytes of a task's connection. The answer is whether the receiver still knows the task.
    Carry { task: TaskId, to_host: bool, number: u64, is_last: bool } -> bool;
    /// Answered with those of the tasks whose callers have gone.
    FindForgotten { tasks: Vec<TaskId> } -> Vec<TaskId>;
    ListTasks {} -> Vec<TaskStatus>, cancellable;
    StartLauncher {} -> ();
    /// A drain of the receiver is not to wait for these tasks.
    Excuse { tasks: Vec<TaskId> } -> ();
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    /// The user has chosen this node.
    pub is_named: bool,
    /// If the task's reservation is not free, it gets in line.
    pub waits: bool,
    /// The load on which the sender's choice rests. A node that is busier than that, and full, turns the task away.
    pub assumed_busy_cores: Option<f32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verdict {
    Granted { gpus: Vec<String> },
    Queued,
    Busy,
    Refused(Objection),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Objection {
    Down,
    Draining,
    Ending,
    Slow,
    Label,
    Cores,
    Gpus,
    Memory,
    FreeMemory,
}

impl Objection {
    /// The words that follow a count of nodes.
    pub fn text(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Draining => "draining",
            Self::Ending => "ending",
            Self::Slow => "slow",
            Self::Label => "without a required label",
            Self::Cores => "with too few cores",
            Self::Gpus => "with too few GPUs",
            Self::Memory => "with too little memory",
            Self::FreeMemory => "with too little free memory",
        }
    }
}
