//! `ifs up` starts a pool and leaves it running.

use std::process::ExitCode;

use anyhow::Result;
use ifs_launch::pool::Pool;

use crate::args::launch_flags::LaunchFlags;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let pool = Pool::start(args.launch.read(&Default::default())?, None)?;
    let Some(mount) = pool.leave_running()? else { return Ok(ExitCode::FAILURE) };
    output::line(output::text(mount))?;
    Ok(ExitCode::SUCCESS)
}
