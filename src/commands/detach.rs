//! `ifs detach` saves an attached folder and removes it from the pool.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ifs_launch::{pool_paths, saving};
use ifs_proto::control::Command;

use crate::args::pool_choice::PoolChoice;

#[derive(clap::Args)]
pub struct Args {
    /// The attached directory in the pool
    path: PathBuf,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.pool.connect(std::slice::from_ref(&args.path))?;
    let inode = pool_paths::stat_inside(&mut client, &args.path)?.ino();
    saving::require_saved(
        client.call(&Command::Detach { inode }).with_context(|| format!("cannot detach {:?}", args.path))?,
    )
}
