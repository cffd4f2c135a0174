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

macro_rules! example {
    ($line:literal) => {
        concat!("Example:\n  ", $line)
    };
}

/// A POSIX file system over the RAM and SSD of a job's own nodes
#[derive(clap::Parser)]
#[command(name = "ifs", version, max_term_width = 120, after_help = example!("ifs run --overlay . -- ./workflow.sh"))]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a pool, run a command in it, save the outputs and stop
    #[command(after_help = example!("ifs run --overlay . --scratch work/ -- snakemake -j 64"))]
    Run(run::Args),
    /// Start a pool and print its mount point
    #[command(after_help = example!("ifs up --local 4 --output results"))]
    Up(up::Args),
    /// Save the outputs and stop the pool
    #[command(after_help = example!("ifs down --mount /ifs"))]
    Down(down::Args),
    /// Run one node in the foreground
    #[command(after_help = example!("ifs daemon --pool pool --mount mnt --expect 2"))]
    Daemon(daemon::Args),
    /// Show each node's state, space and traffic
    #[command(after_help = example!("ifs status --json"))]
    Status(status::Args),
    /// Watch the pool live
    #[command(after_help = example!("ifs top --interval 2s"))]
    Top(top::Args),
    /// Check what this machine or the job's nodes lack, and name the cure
    #[command(after_help = example!("ifs doctor --ports 50000-50100"))]
    Doctor(doctor::Args),
    /// Show a folder of the global file system in the pool
    #[command(after_help = example!("ifs attach --write-back /project/results results"))]
    Attach(attach::Args),
    /// Wait until changes are safe on the global file system
    #[command(after_help = example!("ifs flush results"))]
    Flush(flush::Args),
    /// Look at the source of attached files again
    #[command(after_help = example!("ifs refresh data"))]
    Refresh(refresh::Args),
    /// Flush an attached folder and remove it from the pool
    #[command(after_help = example!("ifs detach results"))]
    Detach(detach::Args),
    /// Copy files or trees to the nodes ahead of need
    #[command(after_help = example!("ifs broadcast reference/"))]
    Broadcast(broadcast::Args),
    /// Pack files or trees into one tar
    #[command(after_help = example!("ifs gather --output /project/parts.tar parts"))]
    Gather(gather::Args),
    /// Combine files up a tree, on the nodes that hold them
    #[command(after_help = example!("ifs reduce --output all part.1 part.2 -- sort -m -o '{output}' '{inputs}'"))]
    Reduce(reduce::Args),
    /// Steer where a file or tree is stored
    #[command(after_help = example!("ifs hint index replicas=2"))]
    Hint(hint::Args),
    /// Show which nodes hold the bytes of files
    #[command(after_help = example!("ifs locate reads.fastq"))]
    Locate(locate::Args),
    /// Pick the node where a task would finish first
    #[command(after_help = example!("ifs place reads.fastq index/"))]
    Place(place::Args),
    /// Show the nodes' forecasts, and show or change what makes a node slow
    #[command(after_help = example!("ifs slow --json"))]
    Slow(slow::Args),
    /// Run a command on the best node for its inputs, or on the one named
    #[command(after_help = example!("ifs exec --cores 4 -- sort -o sorted numbers"))]
    Exec(exec::Args),
    /// List the tasks that wait or run
    #[command(after_help = example!("ifs ps --json"))]
    Ps(ps::Args),
    /// Show the tasks behind a file
    #[command(after_help = example!("ifs why results/table.csv"))]
    Why(why::Args),
    /// Show the job so far: its tasks, space and traffic, and advice
    #[command(after_help = example!("ifs report --html report.html"))]
    Report(report::Args),
    /// Save the whole pool to the global file system
    #[command(after_help = example!("ifs checkpoint /project/saved"))]
    Checkpoint(checkpoint::Args),
    /// Move everything off nodes and end their daemons
    #[command(after_help = example!("ifs drain n2 n3"))]
    Drain(drain::Args),
    /// List the files with bytes that no live node holds
    #[command(after_help = example!("ifs lost --json"))]
    Lost(lost::Args),
    /// Print a completion script for a shell
    #[command(after_help = example!("ifs completions bash"))]
    Completions(completions::Args),
    /// Write the man pages
    #[command(after_help = example!("ifs manual share/man/man1"))]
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

#[test]
fn every_commands_help_has_an_example_that_parses() {
    for command in public_commands().get_subcommands() {
        let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
        let words = shlex::split(help.lines().last().unwrap()).unwrap();
        assert_eq!(words[..2], ["ifs", command.get_name()]);
        Cli::command().try_get_matches_from(words).unwrap();
    }
}
