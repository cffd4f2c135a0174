//! Decides on which other machines a command works: those of a host file, or else of the batch job.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use ifs_launch::allocation::{self, Allocation, Hosts};
use ifs_launch::machine;
use ifs_proto::control::LauncherKind;

use super::{hostfile, values};
use crate::output::Usage;

/// Each node costs the launching machine one process, such as ssh.
const MAX_SSH_NODES: usize = 1024;

/// Gives each host once, or `None` if there is only this machine.
pub fn find(file: Option<&Path>) -> Result<Option<(LauncherKind, Vec<String>)>> {
    if let Some(file) = file {
        let hosts = hostfile::read(file)?;
        ensure!(hosts.len() <= MAX_SSH_NODES, Usage(format!("{file:?} names more than {MAX_SSH_NODES} hosts")));
        return Ok(Some((LauncherKind::Ssh, hosts)));
    }
    if let Some(program) = allocation::started_several_times_by() {
        let cure = "ifs reaches the job's nodes by itself, so leave it out, or give --local 1 for a pool in each task";
        return Err(Usage(format!("`{program}` has started ifs several times; {cure}")).into());
    }
    of_batch_job().context("cannot use the job's nodes, so give --hostfile, or --local 1 for this machine alone")
}

fn of_batch_job() -> Result<Option<(LauncherKind, Vec<String>)>> {
    let Some(Allocation { launcher, hosts }) = allocation::find()? else { return Ok(None) };
    let mut hosts = match hosts {
        Hosts::Listed(hosts) => hosts,
        Hosts::InFile(variable, file) => hostfile::read(&file).context(variable)?,
    };
    if matches!(launcher, LauncherKind::Slurm { .. }) {
        return Ok(Some((launcher, hosts)));
    }
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.clone()));
    for host in &hosts {
        values::node_name(host).map_err(|rule| anyhow!("{host:?} is not a host name: {rule}"))?;
    }
    ensure!(hosts.len() <= MAX_SSH_NODES, "it has more than {MAX_SSH_NODES}");
    Ok((!hosts.iter().all(|host| machine::is_own_name(host))).then_some((launcher, hosts)))
}
