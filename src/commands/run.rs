//! `ifs run` starts a pool, runs a command in it, saves the outputs and stops.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use crate::args::in_place::InPlaceFlags;
use crate::args::launch_flags::LaunchFlags;

#[derive(clap::Args)]
pub struct Args {
    /// Stop the pool at the end even if outputs could not be saved
    #[arg(long)]
    force: bool,
    /// Runs in the mount, or here with --overlay or --cache. A path to the program itself may be relative to the current directory
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    in_place: InPlaceFlags,
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    Ok(ifs_launch::run::run(args.launch.read(&args.in_place)?, args.command, args.force)?.into())
}
