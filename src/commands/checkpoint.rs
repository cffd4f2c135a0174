//! `ifs checkpoint`.

use std::path::PathBuf;

use anyhow::Result;

use crate::pool::{self, PoolChoice};
use crate::{output, unattended};

#[derive(clap::Args)]
pub struct Args {
    /// A folder of the global file system; if it holds a checkpoint, only what changed is saved
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print nothing on success
    #[arg(long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.pool.connect(&[])?;
    let dir = pool::resolve_outside(&mut client, &args.dir)?;
    let saved = unattended::save(&mut client, &dir)?;
    match (args.quiet, args.json) {
        (true, _) => Ok(()),
        (_, true) => output::json(&saved),
        _ => output::line(format_args!(
            "generation {}: {}, {} written in {:.1} s",
            saved.generation,
            output::count(saved.files as usize, "file"),
            output::size(saved.written_bytes),
            saved.seconds
        )),
    }
}
