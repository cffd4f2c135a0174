//! `ifs up` starts a pool and leaves it running.

use std::process::ExitCode;

use anyhow::Result;
use ifs_launch::pool::Pool;
use ifs_launch::userns;

use crate::args::launch_flags::LaunchFlags;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // A user namespace would be of no use, because the caller's shell cannot be moved into it.
    let pool =
        args.launch.read().and_then(|launch| Pool::start(launch, None)).map_err(|error| match userns::is_needed() {
            true if !error.is::<output::Usage>() => {
                error.context("fusermount3 is missing, so only `ifs run` can mount here")
            }
            _ => error,
        })?;
    let Some(mount) = pool.leave_running()? else { return Ok(ExitCode::FAILURE) };
    output::line(output::text(mount))?;
    Ok(ExitCode::SUCCESS)
}
