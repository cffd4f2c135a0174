//! `ifs daemon`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ifs_client::Mount;
use ifs_proto::control::Launcher;

use crate::output::{self, Usage};
use crate::settings::{self, NodeSettings, PoolFlags, mount_claim, network};
use crate::shutdown::{Daemon, Job};
use crate::{auto_checkpoint, machine};

#[derive(clap::Args)]
pub struct Args {
    /// This node's name in the pool [default: the host name]
    #[arg(long, value_parser = settings::node_name)]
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

pub fn run(Args { name, listen, expect, pool: mut flags }: Args) -> Result<()> {
    let name = name.unwrap_or_else(machine::hostname);
    let mut own_pool_dir = None;
    let pool_dir = match &flags.pool {
        Some(dir) => dir.to_path_buf(),
        None if expect > 1 => Err(Usage("--expect needs --pool, a folder that every node sees".into()))?,
        None => own_pool_dir.insert(tempfile::tempdir_in(machine::user_dir()?)?).path().join("pool"),
    };
    let listen = match listen {
        Some(ip) if ip.is_unspecified() => Err(Usage(format!("--listen {ip} is no address that a peer can reach")))?,
        Some(ip) => ip,
        None if flags.pool.is_none() && flags.interface.is_none() => network::LOOPBACK,
        None => network::choose(&[&network::candidates(flags.interface.as_deref())?])[0],
    };
    let (mount, _claim) = match &flags.mount {
        Some(point) => (point.to_path_buf(), None),
        None => {
            let free = Mount::defaults().into_iter().find_map(|point| Some((mount_claim::claim(&point)?, point)));
            let (claim, point) = free.context("the default mount points are taken; give --mount")?;
            output::note(format_args!("mounting at {}", point.display()));
            (point, Some(claim))
        }
    };
    flags.settle()?;
    let node = NodeSettings { name, pool_dir, mount, listen, expect, nodes_on_machine: 1, launcher: Launcher::Ssh };
    let config = flags.config(node, Vec::new())?;
    let checkpoints = auto_checkpoint::checkpoints(&flags, &config.name);
    Daemon::begin(config, Job { grace: flags.grace(), run_id: None }, checkpoints, || ())?.0.serve()
}
