//! One module a command. Each has its `Args` and a `run` that takes them.

mod locate;

use std::process::ExitCode;

use anyhow::Result;

/// A POSIX file system over the RAM and SSD of a job's own nodes
#[derive(clap::Parser)]
#[command(name = "ifs", version, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show which nodes hold the bytes of files
    Locate(locate::Args),
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Locate(args) => locate::run(args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
