//! The ways to start programs on a pool's machines: directly, through a scheduler, or over ssh.
//!
//! All that differs between them is behind [`Launcher`]. Processes tell each other which one to use by its
//! [`LauncherKind`], and [`of`] is the only place that matches on that.

mod batch;
pub mod flux;
mod local;
pub mod slurm;
pub mod ssh;

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;
use ifs_proto::control::{LauncherKind, NodeStatus};
use serde::{Deserialize, Serialize};

use crate::processes::Variable;

/// The cause that [`Launcher::failed_node`] gives when the whole machine is lost.
pub const NODE_FAILED: &str = "the node has failed";

pub trait Launcher {
    /// Builds a command that runs this same program on `host`, with `args`.
    fn ifs_on(&self, host: &str, args: &[&str]) -> Result<Command>;

    /// Builds the commands that start a node on each of `hosts`. Their standard input reaches every node.
    fn start_nodes(&self, hosts: &[String]) -> Result<Vec<NodeCommand>> {
        let start = |host: &String| {
            let command = self.ifs_on(host, &["internal", "node", host])?;
            Ok(NodeCommand { command, nodes: vec![ssh::host_of(host).to_owned()], warning: None })
        };
        hosts.iter().map(start).collect()
    }

    /// Says how `ifs exec` gets from the node named `own_node` to `node`, which is one of `all`.
    fn route_to(&self, own_node: &str, node: &NodeStatus, all: &[NodeStatus]) -> Route;

    /// Whether every node that it starts runs on this machine.
    fn is_local(&self) -> bool {
        false
    }

    /// Whether a program that it starts inherits the caller's environment.
    fn passes_environment(&self) -> bool {
        true
    }

    /// A label for the node that was started on `host`, from which [`Self::route_to`] can later find the way.
    fn label(&self, _host: &str) -> Option<String> {
        None
    }

    /// If this line of a [`NodeCommand`]'s standard error reports the end of one node, gives its name and the cause.
    fn failed_node<'a>(&self, _line: &'a str) -> Option<(&'a str, &'a str)> {
        None
    }

    /// Whether this line of a [`NodeCommand`]'s standard error is only a remark, and so never the cause of a failure.
    fn is_remark(&self, _line: &str) -> bool {
        false
    }

    /// Whether a [`NodeCommand`] that ended with these lines on its standard error was turned away by a server that is
    /// busy, and so is worth starting again.
    fn is_busy_refusal(&self, _errors: &[String]) -> bool {
        false
    }

    /// What to tell the user when a [`NodeCommand`] ends before its nodes have started.
    fn advice(&self) -> Option<&'static str> {
        None
    }

    /// What a user who asks for replicas must know, if the pool may not outlive a node all the same.
    fn replica_warning(&self) -> Option<&'static str> {
        None
    }

    /// The variables to set or remove, so that a program that it starts sees the job as this process does.
    fn job_variables(&self) -> Vec<(OsString, Option<OsString>)> {
        Vec::new()
    }

    /// The variable that every process of the batch job has, if the pool runs in one. Such a job is ended as a whole,
    /// and nothing new can be started in it once that has begun.
    fn job_marker(&self) -> Option<Variable> {
        None
    }

    /// The nodes on which the batch system runs something of the job's other than the pool.
    fn occupied_nodes(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Fails if the batch system is known to refuse [`Self::give_back`].
    fn check_shrinkable(&self) -> Result<()> {
        Ok(())
    }

    /// Takes the nodes out of the job, where the batch system can do that.
    fn give_back(&self, _nodes: &[String]) -> Result<()> {
        Ok(())
    }

    /// Whether the batch job is known to be ending, so that SIGKILL will follow.
    fn is_job_ending(&self) -> bool {
        false
    }
}

pub fn of(kind: &LauncherKind) -> Box<dyn Launcher> {
    match kind {
        LauncherKind::Local => Box::new(local::Local),
        LauncherKind::Slurm { job } => Box::new(slurm::Slurm { job: job.clone() }),
        LauncherKind::Ssh => Box::new(ssh::Ssh),
        LauncherKind::Pbs { job } => Box::new(batch::Batch::Pbs { job: job.clone() }),
        LauncherKind::Lsf => Box::new(batch::Batch::Lsf),
        LauncherKind::GridEngine => Box::new(batch::Batch::GridEngine),
        LauncherKind::Flux => Box::new(flux::Flux::default()),
    }
}

/// A command that starts some of a pool's nodes, and lives as long as they do.
pub struct NodeCommand {
    pub command: Command,
    pub nodes: Vec<String>,
    /// What these nodes will lack, then a semicolon, and the cure.
    pub warning: Option<String>,
}

/// How to get from this machine to a node's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    Here,
    Through { launcher: LauncherKind, host: String },
}
