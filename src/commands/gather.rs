//! `ifs gather` packs files into one tar.

use std::path::PathBuf;

use anyhow::Result;

use crate::args::lists::PathList;
use crate::args::pool_choice::PoolChoice;

#[derive(clap::Args)]
pub struct Args {
    /// The tar to write, in or outside the pool; - is standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Files fetched at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    #[command(flatten)]
    paths: PathList,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let paths = args.paths.required()?;
    args.pool.connect(&paths)?;
    ifs_collective::gather(&paths, &args.output, args.jobs.into())
}
