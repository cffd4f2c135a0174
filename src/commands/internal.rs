//! The processes that ifs starts for itself. Not for users, and free to change.

use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::launch::{keeper, node};
use crate::task::remote;
use crate::{machine, namespace};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Starts the keeper and exits
    Detach,
    Keeper,
    Node {
        host: Option<String>,
    },
    Task {
        token: String,
    },
    Signal {
        token: String,
        number: i32,
    },
    /// Succeeds if this user may make a user namespace
    Namespace,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args {
        Args::Detach => drop(Command::new(machine::own_program()?).args(["internal", "keeper"]).spawn()?),
        Args::Keeper => keeper::run()?,
        Args::Node { host } => node::run(host)?,
        Args::Task { token } => return Ok(remote::serve(token)?.into()),
        Args::Signal { token, number } => remote::deliver(&token, number)?,
        Args::Namespace => namespace::create()?,
    }
    Ok(ExitCode::SUCCESS)
}
