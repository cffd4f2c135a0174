//! Each command has a module, with its `Args` and a `run` that takes them.

mod attach;
mod broadcast;
mod checkpoint;
mod completions;
mod daemon;
mod detach;
mod doctor;
mod down;
mod drain;
mod exec;
mod flush;
mod gather;
mod hint;
mod internal;
mod locate;
mod lost;
mod manual;
mod place;
mod ps;
mod queries;
mod reduce;
mod refresh;
mod report;
mod run;
mod slow;
mod status;
mod top;
mod up;
mod why;

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
pub use internal::run_shim;

/// A POSIX file system over the RAM and SSD of a job's own nodes
#[derive(clap::Parser)]
#[command(name = "ifs", version, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a pool, run a command in it, save the outputs and stop
    Run(run::Args),
    /// Start a pool and print its mount point
    Up(up::Args),
    /// Save the outputs and stop the pool
    Down(down::Args),
    /// Run one node in the foreground
    Daemon(daemon::Args),
    /// Show each node's state, space and traffic
    Status(status::Args),
    /// Watch the pool live
    Top(top::Args),
    /// Check what this machine or the job's nodes lack, and name the cure
    Doctor(doctor::Args),
    /// Show a folder of the global file system in the pool
    Attach(attach::Args),
    /// Wait until changes are safe on the global file system
    Flush(flush::Args),
    /// Look at the source of attached files again
    Refresh(refresh::Args),
    /// Flush an attached folder and remove it from the pool
    Detach(detach::Args),
    /// Copy files or trees to the nodes ahead of need
    Broadcast(broadcast::Args),
    /// Pack files or trees into one tar
    Gather(gather::Args),
    /// Combine files up a tree, on the nodes that hold them
    Reduce(reduce::Args),
    /// Steer where a file or tree is stored
    Hint(hint::Args),
    /// Show which nodes hold the bytes of files
    Locate(locate::Args),
    /// Pick the node where a task would finish first
    Place(place::Args),
    /// Show the nodes' forecasts, and show or change what makes a node slow
    Slow(slow::Args),
    /// Run a command on the best node for its inputs, or on the one named
    Exec(exec::Args),
    /// List the tasks that wait or run
    Ps(ps::Args),
    /// Show the tasks behind a file
    Why(why::Args),
    /// Show the job so far: its tasks, space and traffic, and advice
    Report(report::Args),
    /// Save the whole pool to the global file system
    Checkpoint(checkpoint::Args),
    /// Move everything off nodes and end their daemons
    Drain(drain::Args),
    /// List the files with bytes that no live node holds
    Lost(lost::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Write the man pages
    Manual(manual::Args),
    #[command(subcommand, hide = true)]
    Internal(internal::Args),
    /// Answer the Python package
    #[command(hide = true)]
    Queries(queries::Args),
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Run(args) => return run::run(args),
            Command::Up(args) => return up::run(args),
            Command::Down(args) => return down::run(args),
            Command::Daemon(args) => daemon::run(args)?,
            Command::Status(args) => return status::run(args),
            Command::Top(args) => top::run(args)?,
            Command::Doctor(args) => doctor::run(args)?,
            Command::Attach(args) => attach::run(args)?,
            Command::Flush(args) => flush::run(args)?,
            Command::Refresh(args) => refresh::run(args)?,
            Command::Detach(args) => detach::run(args)?,
            Command::Broadcast(args) => broadcast::run(args)?,
            Command::Gather(args) => gather::run(args)?,
            Command::Reduce(args) => return reduce::run(args),
            Command::Hint(args) => hint::run(args)?,
            Command::Locate(args) => locate::run(args)?,
            Command::Exec(args) => return exec::run(args),
            Command::Ps(args) => ps::run(args)?,
            Command::Why(args) => why::run(args)?,
            Command::Report(args) => report::run(args)?,
            Command::Checkpoint(args) => checkpoint::run(args)?,
            Command::Drain(args) => drain::run(args)?,
            Command::Lost(args) => lost::run(args)?,
            Command::Completions(args) => completions::run(args, public_commands())?,
            Command::Manual(args) => manual::run(args, public_commands())?,
            Command::Internal(args) => return internal::run(args),
            Command::Place(args) => place::run(args)?,
            Command::Slow(args) => slow::run(args)?,
            Command::Queries(args) => queries::run(args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Lists the commands that are not hidden. The completion generator would otherwise offer them all.
fn public_commands() -> clap::Command {
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let about = all.get_about().cloned().unwrap_or_default();
    clap::Command::new("ifs").version(env!("CARGO_PKG_VERSION")).about(about).subcommands(shown)
}

#[test]
fn the_arguments_are_consistent() {
    Cli::command().debug_assert();
}
