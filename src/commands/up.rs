//! `ifs up`.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::launch::{LaunchFlags, Pool, remote_pool};
use crate::task::Route;
use crate::{output, signals, userns};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // A namespace would be of no use: the caller's shell cannot be moved into it.
    let pool = Pool::start(args.launch, None).map_err(|error| match userns::is_needed() {
        true if !error.is::<output::Usage>() => {
            error.context("fusermount3 is missing, so only `ifs run` can mount here")
        }
        _ => error,
    })?;
    if !pool.attach(&signals::for_child()?)? {
        pool.end();
        return Ok(ExitCode::FAILURE);
    }
    let entry_node = pool.entry_node().context("every node has left")?.clone();
    if entry_node.route != Route::Here {
        remote_pool::remember(&entry_node)?;
        output::note("this machine is not one of the nodes, so only `ifs status` and `ifs down` work from here");
    }
    pool.release()?;
    output::line(output::text(&entry_node.mount))?;
    Ok(ExitCode::SUCCESS)
}
