//! Runs a daemon that a supervisor has started. It answers the survey, serves, and reports how it ended.

use std::{env, fs, io, thread};

use anyhow::{Context, Result};

use super::answers::{self, report};
use super::auto_checkpoint;
use super::shutdown::{Cause, Daemon, Job};
use crate::launcher::{self, ssh};
use crate::protocol::{Assignment, Instruction, NodeEvent, Survey};
use crate::settings::NodeSettings;
use crate::{checks, json_lines, machine, mounts, userns};

const MAX_ERROR_CHARS: usize = 600;

/// `host` is absent under Slurm, where one command starts every node.
pub fn run(host: Option<String>) -> Result<()> {
    let host = host.or_else(|| env::var("SLURMD_NODENAME").ok()).context("this node has no name")?;
    report_end(ssh::host_of(&host), follow_assignment(&host).err());
    Ok(())
}

fn report_end(node: &str, error: Option<anyhow::Error>) {
    // Whoever shows the error puts the node's name before it.
    let brief = |line: String| line.trim_start_matches(&format!("{node}: ")).chars().take(MAX_ERROR_CHARS).collect();
    report(node, NodeEvent::Gone { error: error.map(|error| brief(format!("{error:#}"))) });
}

fn follow_assignment(host: &str) -> Result<()> {
    let name = ssh::host_of(host);
    let assignment = json_lines::receive(&mut io::stdin().lock())?.context("the launcher has gone")?;
    match assignment {
        Assignment::Serve(survey) => return serve(host, *survey),
        Assignment::Examine(questions) => {
            checks::of_this_machine().into_iter().for_each(|check| report(name, NodeEvent::Checked(check)));
            answers::await_plan(name, &questions, false)?;
        }
        Assignment::Clear(points) => points.get(name).into_iter().for_each(|point| mounts::clear_if_dead(point)),
    }
    Ok(())
}

fn serve(host: &str, survey: Survey) -> Result<()> {
    let name = ssh::host_of(host);
    ifs_fuse::fusermount::select();
    mounts::clear_dead_defaults();
    let in_userns = survey.may_use_userns && userns::is_needed();
    if in_userns {
        userns::create().context(userns::NO_FUSERMOUNT)?;
    }
    userns::ensure_unneeded()?;
    // Programs that the daemon runs must not inherit the right to mount, which the supervisor may have passed on.
    let _ = userns::let_children_mount(false);
    let (plan, _claim) =
        answers::await_plan(name, &survey.questions, in_userns)?.context("the start was called off")?;
    if plan.needs_userns && !in_userns {
        userns::create()
            .context("no command could see the mount, because each step or login has its own mount table")?;
    }
    let place = plan.nodes.get(name).context("the launcher does not know this node")?;
    if let Some(user_dir) = plan.extra_mounts.parent().filter(|dir| plan.mount_of(name).starts_with(dir)) {
        machine::make_own_dir(user_dir)?;
    }
    let mut settings = survey.settings;
    let launcher = launcher::of(&survey.launcher);
    settings.labels.extend(launcher.label(host));
    let node = NodeSettings {
        name: name.into(),
        pool_dir: plan.pool_dir.to_path_buf(),
        mount: plan.mount_of(name),
        listen: place.listen,
        expect: plan.nodes.len() as u32,
        nodes_on_machine: place.nodes_on_machine,
        launcher: survey.launcher,
        // A daemon is restarted by hand, with its pool's folder. What a killed one leaves on another machine or after the
        // end of a job would only take memory from the next user.
        unnamed_store: settings.pool.is_none() && (survey.in_batch_job || !launcher.is_local()),
        in_batch_job: survey.in_batch_job,
    };
    let config = settings.config(node, survey.attachments.into_iter().map(Into::into).collect())?;
    if plan.nodes.keys().min().is_some_and(|first| first == name) {
        settings.warn_of_shared_tiers();
    }
    let (node, checkpoints) = (name.to_owned(), auto_checkpoint::checkpoints(&settings, name));
    let job = Job { grace: settings.grace(), run_id: survey.run_id, is_batch: survey.in_batch_job };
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
        Ok(Some(Instruction::Abort)) => end.send(Cause::Aborted),
        _ => end.send(Cause::Abandoned),
    });
    let served = daemon.serve();
    // The supervisor would do this, but it may have been killed with the job.
    if daemon.closed_the_pool() && settings.pool.is_none() {
        let _ = fs::remove_dir_all(&plan.pool_dir);
    }
    served
}
