//! `ifs up`.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::launch::{LaunchFlags, Pool, away};
use crate::task::Route;
use crate::{namespace, output, signals};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // A namespace would be of no use: the caller's shell cannot be moved into it.
    let pool = Pool::start(args.launch, None).map_err(|error| match namespace::is_needed() {
        true if !error.is::<output::Usage>() => {
            error.context("fusermount3 is missing, so only `ifs run` can mount here")
        }
        _ => error,
    })?;
    if !pool.attach(&signals::for_child()?)? {
        pool.end();
        return Ok(ExitCode::FAILURE);
    }
    let door = pool.door().context("every node has left")?.clone();
    if door.route != Route::Here {
        away::remember(&door)?;
        output::note("this machine is not one of the nodes, so only `ifs status` and `ifs down` work from here");
    }
    pool.release()?;
    output::line(output::text(&door.mount))?;
    Ok(ExitCode::SUCCESS)
}
