//! `ifs drain`.

use anyhow::Result;
use ifs_proto::control::Command;

use crate::pool::PoolChoice;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to retire
    #[arg(value_name = "NAME", required = true, value_delimiter = ',')]
    nodes: Vec<String>,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    Ok(args.pool.connect(&[])?.call(&Command::Drain { nodes: args.nodes })?)
}
