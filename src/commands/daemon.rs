//! `ifs daemon` runs one node in the foreground.

use std::net::IpAddr;

use anyhow::Result;
use ifs_launch::node::standalone;

use crate::args::pool_flags::PoolFlags;
use crate::args::values;

#[derive(clap::Args)]
pub struct Args {
    /// This node's name in the pool [default: the host name]
    #[arg(long, value_parser = values::node_name)]
    name: Option<String>,
    /// The address at which the other nodes reach this one [default: that of --interface]
    #[arg(long, value_name = "IP", conflicts_with = "interface")]
    listen: Option<IpAddr>,
    /// Mount once this many nodes have joined; ignored if the pool is running
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    expect: u32,
    #[command(flatten)]
    pool: PoolFlags,
}

pub fn run(Args { name, listen, expect, pool }: Args) -> Result<()> {
    standalone::run(pool.into(), name, listen, expect)
}
