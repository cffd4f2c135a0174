//! Starts programs on the nodes of the Flux instance that `flux batch` or `flux alloc` has made for the user.
//!
//! `flux exec` goes past the instance's scheduler, so a pool takes no cores from the user's own `flux run`.

use std::cell::OnceCell;
use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ifs_proto::control::{LauncherKind, NodeStatus};

use super::{Launcher, Route};
use crate::machine;

#[derive(Default)]
pub(super) struct Flux {
    hosts_by_rank: OnceCell<Vec<String>>,
}

impl Launcher for Flux {
    fn ifs_on(&self, host: &str, args: &[&str]) -> Result<Command> {
        if self.hosts_by_rank.get().is_none() {
            let _ = self.hosts_by_rank.set(hosts_by_rank()?);
        }
        let rank = self.hosts_by_rank.get().and_then(|hosts| hosts.iter().position(|other| other == host));
        let rank = rank.with_context(|| format!("{host} is not a node of this Flux instance"))?;
        let mut flux = Command::new("flux");
        flux.args(["exec", "--dir=/", &format!("--rank={rank}")]).arg(machine::own_program()?).args(args);
        Ok(flux)
    }

    fn route_to(&self, own_node: &str, node: &NodeStatus, _all: &[NodeStatus]) -> Route {
        match node.name == own_node {
            true => Route::Here,
            false => Route::Through { launcher: LauncherKind::Flux, host: node.name.clone() },
        }
    }
}

/// Whether this process is the script or shell of an instance. A job within one owns only some of its nodes, and so
/// does a user of the system's instance.
pub fn is_in_own_instance() -> bool {
    let is_own = |owner: String| owner.trim() == rustix::process::geteuid().as_raw().to_string();
    env::var_os("FLUX_URI").is_some()
        && env::var_os("FLUX_JOB_ID").is_none()
        && ask(&["getattr", "security.owner"]).map_or(true, is_own)
}

/// Whether `flux run` has started this same command several times over.
pub fn is_one_of_several_tasks() -> bool {
    env::var("FLUX_JOB_SIZE").is_ok_and(|count| count.parse::<u32>().is_ok_and(|count| count > 1))
}

/// A host is listed once for each of its brokers.
pub fn hosts_by_rank() -> Result<Vec<String>> {
    let hosts = ask(&["hostlist", "--expand", "instance"]).context("cannot list the nodes of this Flux instance")?;
    Ok(hosts.split_whitespace().map(String::from).collect())
}

fn ask(args: &[&str]) -> Result<String> {
    let done = Command::new("flux").args(args).output().context("cannot run flux")?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
