//! Runs a daemon that a user has started by hand with `ifs daemon`, and chooses the defaults that a supervisor would.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ifs_client::Mount;
use ifs_proto::control::LauncherKind;

use super::auto_checkpoint;
use super::shutdown::{Daemon, Job};
use crate::settings::{NodeSettings, Settings};
use crate::terminal::{self, Usage};
use crate::{allocation, machine, mounts, network, userns};

/// Serves until the daemon is told to end. A new pool mounts once `expect` nodes have joined.
pub fn run(mut settings: Settings, name: Option<String>, listen: Option<IpAddr>, expect: u32) -> Result<()> {
    ifs_fuse::fusermount::select();
    userns::ensure_unneeded()?;
    mounts::clear_dead_defaults();
    let name = name.unwrap_or_else(machine::hostname);
    let mut own_pool_dir = None;
    let pool_dir = match &settings.pool {
        Some(dir) => dir.to_path_buf(),
        None if expect > 1 => Err(Usage("--expect needs --pool, a folder that every node sees".into()))?,
        None => own_pool_dir.insert(tempfile::tempdir_in(machine::user_dir()?)?).path().join("pool"),
    };
    let listen = match listen {
        Some(ip) if ip.is_unspecified() => Err(Usage(format!("--listen {ip} is no address that a peer can reach")))?,
        Some(ip) => ip,
        None if settings.pool.is_none() && settings.interface.is_none() => network::LOOPBACK,
        None => network::candidates(settings.interface.as_deref())?[0].0,
    };
    let (mount, _claim) = match &settings.mount {
        Some(point) => (point.to_path_buf(), None),
        None => {
            let free = Mount::defaults().into_iter().find_map(|point| Some((mounts::claim(&point)?, point)));
            let (claim, point) = free.context("the default mount points are taken; give --mount")?;
            terminal::note(format_args!("mounting at {}", point.display()));
            (point, Some(claim))
        }
    };
    settings.settle()?;
    let node = NodeSettings {
        name,
        pool_dir,
        mount,
        listen,
        expect,
        nodes_on_machine: 1,
        launcher: LauncherKind::Ssh,
        unnamed_store: false,
        in_batch_job: allocation::is_in_batch_job(),
    };
    let config = settings.config(node, Vec::new())?;
    let checkpoints = auto_checkpoint::checkpoints(&settings, &config.name);
    settings.warn_of_shared_tiers();
    let job = Job { grace: settings.grace(), run_id: None, is_batch: allocation::is_in_batch_job() };
    Daemon::begin(config, job, checkpoints, || ())?.0.serve()
}
