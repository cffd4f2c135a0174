//! Runs a daemon that a supervisor has started. It answers the survey, serves, and reports how it ended.

use std::{env, fs, io, thread};

use anyhow::{Context, Result};

use super::auto_checkpoint;
use super::shutdown::{Cause, Daemon, Job};
use crate::launcher::{self, ssh};
use crate::protocol::{Abort, NodeEvent, NodeFacts, Plan, Report, Survey};
use crate::settings::NodeSettings;
use crate::{json_lines, machine, mounts, network, userns};

const MAX_ERROR_CHARS: usize = 600;

/// `host` is absent under Slurm, where one command starts every node.
pub fn run(host: Option<String>) -> Result<()> {
    let host = host.or_else(|| env::var("SLURMD_NODENAME").ok()).context("this node has no name")?;
    report_end(ssh::host_of(&host), serve(&host).err());
    Ok(())
}

fn report(node: &str, event: NodeEvent) {
    let _ = json_lines::send(io::stdout(), &Report { node: node.into(), event });
}

fn report_end(node: &str, error: Option<anyhow::Error>) {
    // Whoever shows the error puts the node's name before it.
    let brief = |line: String| line.trim_start_matches(&format!("{node}: ")).chars().take(MAX_ERROR_CHARS).collect();
    report(node, NodeEvent::Gone { error: error.map(|error| brief(format!("{error:#}"))) });
}

fn serve(host: &str) -> Result<()> {
    let name = ssh::host_of(host);
    let survey: Survey = json_lines::receive(&mut io::stdin().lock())?.context("the launcher has gone")?;
    let in_userns = survey.may_use_userns && userns::is_needed();
    if in_userns {
        userns::create()?;
    }
    // Programs that the daemon runs must not inherit the right to mount, which the supervisor may have passed on.
    let _ = userns::let_children_mount(false);
    let claims: Vec<_> = survey.mounts.iter().map(|point| mounts::claim(point)).collect();
    let facts = NodeFacts {
        pid: std::process::id(),
        mount_namespace: machine::namespace_id("mnt"),
        net_namespace: machine::namespace_id("net"),
        in_userns,
        addresses: network::candidates(survey.settings.interface.as_deref())?,
        mounts: claims.iter().map(Option::is_some).collect(),
        pool_dirs: survey.pool_dirs.iter().map(|dir| machine::is_writable(dir)).collect(),
    };
    report(name, NodeEvent::Facts(facts));
    let plan: Plan = json_lines::receive(&mut io::stdin().lock())?.context("the start was called off")?;
    let _claim = claims.into_iter().zip(&survey.mounts).find(|(_, point)| **point == plan.mount);
    let place = plan.nodes.get(name).context("the launcher does not know this node")?;
    if let Some(user_dir) = plan.extra_mounts.parent().filter(|dir| plan.mount_of(name).starts_with(dir)) {
        machine::make_own_dir(user_dir)?;
    }
    let mut settings = survey.settings;
    settings.labels.extend(launcher::of(&survey.launcher).label(host));
    let node = NodeSettings {
        name: name.into(),
        pool_dir: plan.pool_dir.to_path_buf(),
        mount: plan.mount_of(name),
        listen: place.listen,
        expect: plan.nodes.len() as u32,
        nodes_on_machine: place.nodes_on_machine,
        launcher: survey.launcher,
    };
    let config = settings.config(node, survey.attachments.into_iter().map(Into::into).collect())?;
    let (node, checkpoints) = (name.to_owned(), auto_checkpoint::checkpoints(&settings, name));
    let job = Job { grace: settings.grace(), run_id: survey.run_id };
    let on_signal = {
        let node = node.clone();
        move || report(&node, NodeEvent::Signalled)
    };
    let on_mounted = move |mount: &_| {
        report(&node, NodeEvent::Mounted);
        checkpoints(mount);
    };
    let (daemon, end) = Daemon::begin(config, job, on_mounted, on_signal)?;
    thread::spawn(move || match json_lines::receive(&mut io::stdin().lock()) {
        Ok(Some(Abort)) => end.send(Cause::Aborted),
        _ => end.send(Cause::Abandoned),
    });
    let served = daemon.serve();
    // The supervisor would do this, but it may have been killed with the job.
    if daemon.closed_the_pool() && settings.pool.is_none() {
        let _ = fs::remove_dir_all(&plan.pool_dir);
    }
    served
}
