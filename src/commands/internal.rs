//! The processes that ifs starts for itself. These commands are not for users, and are free to change.

use std::process::{Command, ExitCode};

use anyhow::Result;
use ifs_launch::node::launched;
use ifs_launch::survey::MOUNT_SCOPE_LABEL;
use ifs_launch::task::remote;
use ifs_launch::{machine, supervisor, userns};

use crate::output;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Starts the supervisor and exits
    Detach,
    Supervisor,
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
    Userns,
    /// Prints which other processes' mounts this one sees
    MountScope,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args {
        Args::Detach => drop(Command::new(machine::own_program()?).args(["internal", "supervisor"]).spawn()?),
        Args::Supervisor => supervisor::run()?,
        Args::Node { host } => launched::run(host)?,
        Args::Task { token } => return Ok(remote::serve(token)?.into()),
        Args::Signal { token, number } => remote::deliver(&token, number)?,
        Args::Userns => userns::create()?,
        Args::MountScope => output::line(format_args!("{MOUNT_SCOPE_LABEL}{}", machine::mount_scope()))?,
    }
    Ok(ExitCode::SUCCESS)
}
