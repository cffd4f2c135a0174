//! `ifs flush` waits until changes are safe on the global file system.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use ifs_launch::{pool_paths, saving};
use ifs_proto::control::MAX_INODES;

use crate::args::lists::PathList;
use crate::args::pool_choice::PoolChoice;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    paths: PathList,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let all = !args.paths.is_given();
    let paths = args.paths.read()?;
    let mut client = args.pool.connect(&paths)?;
    if all {
        return saving::flush(&mut client, Vec::new());
    }
    let inodes =
        paths.iter().map(|path| Ok(pool_paths::stat_inside(&mut client, path)?.ino())).collect::<Result<Vec<_>>>()?;
    inodes.chunks(MAX_INODES).try_for_each(|batch| saving::flush(&mut client, batch.to_vec()))
}
