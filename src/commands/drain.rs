//! `ifs drain` moves everything off nodes, so that they can be released.

use anyhow::{Result, ensure};
use ifs_proto::control::Command;

use crate::args::lists::ListFile;
use crate::args::pool_choice::PoolChoice;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to retire
    #[arg(value_name = "NAME", required_unless_present = "from", value_delimiter = ',')]
    nodes: Vec<String>,
    #[command(flatten)]
    more_nodes: ListFile,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let mut nodes = args.nodes;
    nodes.extend(args.more_nodes.after(Vec::new())?.iter().map(|name| name.display().to_string()));
    nodes.sort();
    nodes.dedup();
    ensure!(!nodes.is_empty(), "the list of nodes is empty");
    Ok(args.pool.connect(&[])?.call(&Command::Drain { nodes, within: ifs_launch::exec::enclosing_tasks() })?)
}
