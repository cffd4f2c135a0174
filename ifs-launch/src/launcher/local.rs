//! Nodes as child processes on this machine.

use std::process::Command;

use anyhow::Result;
use ifs_proto::control::NodeStatus;

use super::{Launcher, Route, ssh};
use crate::machine;

pub(super) struct Local;

impl Launcher for Local {
    fn ifs_on(&self, _host: &str, args: &[&str]) -> Result<Command> {
        let mut ifs = Command::new(machine::own_program()?);
        ifs.args(args);
        Ok(ifs)
    }

    /// A daemon on another machine may have joined the pool by hand, and is reached over ssh.
    fn route_to(&self, own_node: &str, node: &NodeStatus, all: &[NodeStatus]) -> Route {
        ssh::route(own_node, node, all, true)
    }

    fn is_local(&self) -> bool {
        true
    }
}
