//! A launched daemon. It answers the keeper's survey, serves, and reports how it ended.

use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use ifs_proto::control::Launcher;

use super::protocol::{Abort, Hello, News, Plan, Report, Survey};
use crate::life::{Ending, Job, Life};
use crate::settings::{Seat, folders, network};
use crate::{machine, namespace, ssh, unattended, wire};

const MAX_ERROR_CHARS: usize = 600;

/// `host` is absent under Slurm, where one command starts every node.
pub fn run(host: Option<String>) -> Result<()> {
    let host = host.or_else(|| env::var("SLURMD_NODENAME").ok()).context("this node has no name")?;
    report_end(ssh::host_of(&host), serve(&host).err());
    Ok(())
}

fn report(node: &str, news: News) {
    let _ = wire::send(io::stdout(), &Report { node: node.into(), news });
}

fn report_end(node: &str, error: Option<anyhow::Error>) {
    // Whoever shows the error puts the node's name before it.
    let brief = |line: String| line.trim_start_matches(&format!("{node}: ")).chars().take(MAX_ERROR_CHARS).collect();
    report(node, News::Gone { error: error.map(|error| brief(format!("{error:#}"))) });
}

fn serve(host: &str) -> Result<()> {
    let name = ssh::host_of(host);
    let survey: Survey = wire::receive(&mut io::stdin().lock())?.context("the launcher has gone")?;
    let secluded = survey.may_use_namespace && namespace::is_needed();
    if secluded {
        namespace::create()?;
    }
    // Programs that the daemon runs must not inherit what the keeper handed down.
    let _ = namespace::hand_down_right_to_mount(false);
    let claims: Vec<_> = survey.mounts.iter().map(|point| folders::claim(point)).collect();
    let hello = Hello {
        pid: std::process::id(),
        mount_namespace: machine::namespace_id("mnt"),
        net_namespace: machine::namespace_id("net"),
        secluded,
        addresses: network::candidates(survey.flags.interface.as_deref())?,
        mounts: claims.iter().map(Option::is_some).collect(),
        pool_dirs: survey.pool_dirs.iter().map(|dir| machine::is_writable(dir)).collect(),
    };
    report(name, News::Hello(hello));
    let plan: Plan = wire::receive(&mut io::stdin().lock())?.context("the start was called off")?;
    let _claim = claims.into_iter().zip(&survey.mounts).find(|(_, point)| **point == plan.mount);
    let place = plan.places.get(name).context("the launcher does not know this node")?;
    if let Some(user_dir) = plan.side_mounts.parent().filter(|dir| plan.mount_of(name).starts_with(dir)) {
        machine::make_own_dir(user_dir)?;
    }
    let mut flags = survey.flags;
    if survey.launcher == Launcher::Ssh {
        flags.labels.push(format!("{}{host}", ssh::LABEL));
    }
    let seat = Seat {
        name: name.into(),
        pool_dir: plan.pool_dir.to_path_buf(),
        mount: plan.mount_of(name),
        listen: place.listen,
        expect: plan.places.len() as u32,
        sharers: place.sharers,
        launcher: survey.launcher,
    };
    let config = flags.config(seat, survey.attachments.into_iter().map(Into::into).collect())?;
    let (node, checkpoints) = (name.to_owned(), unattended::checkpoints(&flags, name));
    let job = Job { grace: flags.grace(), run_id: survey.run_id };
    let on_signal = {
        let node = node.clone();
        move || report(&node, News::Signalled)
    };
    let on_mounted = move |mount: &_| {
        report(&node, News::Mounted);
        checkpoints(mount);
    };
    let (life, end) = Life::begin(config, job, on_mounted, on_signal)?;
    thread::spawn(move || match wire::receive(&mut io::stdin().lock()) {
        Ok(Some(Abort)) => end.send(Ending::Aborted),
        _ => end.send(Ending::Abandoned),
    });
    let served = life.serve();
    // The keeper would do this, but it may have been killed with the job.
    if life.closed_the_pool() && flags.pool.is_none() {
        let _ = fs::remove_dir_all(&plan.pool_dir);
    }
    served
}
