//! `ifs refresh` looks at the source of attached files again.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use ifs_launch::pool_paths;
use ifs_proto::control::Command;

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
    let paths = args.paths.required()?;
    let mut client = args.pool.connect(&paths)?;
    for path in &paths {
        // A name that is new at the source is not in the pool yet, so it is its directory that must look again.
        let absolute = std::path::absolute(path)?;
        let known = absolute.ancestors().find(|known| known.exists()).unwrap_or(path);
        let inode = pool_paths::stat_inside(&mut client, known)?.ino();
        client.call::<()>(&Command::Refresh { inode }).with_context(|| format!("cannot refresh {path:?}"))?;
    }
    Ok(())
}
