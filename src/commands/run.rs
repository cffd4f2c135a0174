//! `ifs run` starts a pool, runs a command in it, saves the outputs and stops.

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use ifs_launch::run::Options;
use ifs_launch::settings::AbsolutePath;

use crate::args::in_place::InPlaceFlags;
use crate::args::launch_flags::LaunchFlags;
use crate::args::values;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Stop the pool at the end even if outputs could not be saved
    #[arg(long)]
    force: bool,
    /// Write a page about the job at its end: its tasks, space and traffic, and advice
    #[arg(long, value_name = "FILE", value_parser = values::absolute_path())]
    report: Option<AbsolutePath>,
    /// Drain the nodes that have had no task and no open file for this long, and give them back to Slurm
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    release_idle: Option<Duration>,
    /// Runs in the mount, or here with --overlay or --cache. A path to the program itself may be relative to the current directory
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    in_place: InPlaceFlags,
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let options = Options { force: args.force, report: args.report, release_idle: args.release_idle };
    // If the first `--` lies within the command, a stray word before it has been taken for the program.
    let dashes = |words: &[OsString]| words.iter().filter(|word| *word == "--").count();
    let begins_early = dashes(&args.command) > 0 && dashes(&args.command) == dashes(&Vec::from_iter(env::args_os()));
    let status = ifs_launch::run::run(args.launch.read(&args.in_place)?, args.command, options)?;
    if begins_early && matches!(status, 126 | 127) {
        output::note("a flag takes one value: repeat the flag for more, and put a pattern with * in quotes");
    }
    Ok(status.into())
}
