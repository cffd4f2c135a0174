//! The supervisor starts a pool's nodes, and lives as long as they do.
//!
//! It is a process apart from `ifs run` and `ifs up`. That lets it clean up after a run that was killed, and keep a
//! pool whose outputs are not saved yet.

mod plan;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::launcher::{self, Route};
use crate::node_group::{Interrupt, NodeGroup, Update};
use crate::processes::{ProcessTree, Variable};
use crate::protocol::{Assignment, Event, Instruction, NodeEvent, NodeFacts, Order, Questions, Request, Survey};
use crate::settings::AbsolutePath;
use crate::survey::{self, Candidates};
use crate::task::Target;
use crate::{allocation, json_lines, machine, mounts, signals, userns};

/// How long the mounts of killed daemons may take to clear. Their machines may be out of reach.
const CLEAR_TIME: Duration = Duration::from_secs(10);

pub fn run() -> Result<()> {
    let _ = rustix::process::setsid();
    let request: Request = json_lines::receive(&mut io::stdin().lock())?.context("no request arrived")?;
    if let Err(error) = supervise(&request) {
        json_lines::send(io::stdout(), &Event::Failed(format!("{error:#}")))?;
    }
    Ok(())
}

fn supervise(request: &Request) -> Result<()> {
    if launcher::of(&request.launcher).is_local() && request.may_use_userns && userns::is_needed() {
        // All nodes share one namespace, so that a task sees the mount of every node.
        userns::create().context(userns::NO_FUSERMOUNT)?;
        userns::let_children_mount(true)?;
    }
    machine::raise_descriptor_limit();
    let mut candidates = Candidates::new()?;
    let assignment = Assignment::Serve(survey(request, &mut candidates)?.into());
    let group = NodeGroup::new(&request.launcher, &request.hosts, assignment);
    watch_parent_and_signals(request, &group)?;
    let (log_file, is_for_run) = (candidates.log_file(), request.run_id.is_some());
    let mut supervisor = Supervisor { group, targets: Vec::new(), log_file, is_for_run, released: false };
    let started = supervisor.start(request, &mut candidates);
    match &started {
        Ok(()) => supervisor.watch(),
        Err(_) => supervisor.group.abort(),
    }
    supervisor.clear_dead_mounts(request);
    started
}

fn survey(request: &Request, candidates: &mut Candidates) -> Result<Survey> {
    let (settings, launcher) = (&request.settings, launcher::of(&request.launcher));
    if settings.mount.is_none() {
        candidates.offer_mounts(&*launcher)?;
    }
    if settings.pool.is_none() {
        candidates.offer_pool_dirs(&*launcher, request.hosts.len(), request.start_dir.as_deref())?;
        candidates.prefer_pool_dirs_outside(&request.settings.binds);
    }
    let questions = Questions {
        interface: settings.interface.clone(),
        ports: settings.ports.clone(),
        probe_token: (!launcher.is_local() && request.hosts.len() > 1).then(Variable::unique_value),
        mounts: candidates.mounts.clone(),
        pool_dirs: candidates.pool_dirs.clone(),
    };
    Ok(Survey {
        settings: settings.clone(),
        attachments: request.attachments.clone(),
        launcher: request.launcher.clone(),
        may_use_userns: request.may_use_userns,
        in_batch_job: allocation::is_in_batch_job(),
        run_id: request.run_id.clone(),
        questions,
    })
}

fn watch_parent_and_signals(request: &Request, group: &NodeGroup) -> Result<()> {
    let (on_signal, on_input) = (group.interrupter(), group.interrupter());
    let (run_id, grace) = (request.run_id.clone(), request.settings.grace());
    thread::spawn(move || {
        let mut command = None;
        while let Ok(Some(order)) = json_lines::receive(&mut io::stdin().lock()) {
            match (order, run_id.clone()) {
                (Order::Release, _) => return on_input(Interrupt::Released),
                (Order::CommandStarted(pid), Some(value)) => {
                    command = Some(ProcessTree::new(pid, Variable { name: Variable::RUN, value }));
                }
                _ => command = None,
            }
        }
        // If `ifs run` was killed, its command still gets the chance to clean up before the pool ends.
        if let Some(mut command) = command {
            command.terminate(grace.for_job);
        }
        on_input(Interrupt::Leave);
    });
    signals::on(&signals::FOR_TASKS, drop)?;
    signals::on(&signals::ENDING, move |_| on_signal(Interrupt::Signalled))
}

struct Supervisor {
    group: NodeGroup,
    targets: Vec<Target>,
    log_file: PathBuf,
    is_for_run: bool,
    released: bool,
}

impl Supervisor {
    fn start(&mut self, request: &Request, candidates: &mut Candidates) -> Result<()> {
        let log = |line| _ = json_lines::send(io::stdout(), &Event::Log(line));
        let warn = |warning: &str| log(format!("ifs: {warning}"));
        let names = self.group.names();
        self.group.start()?;
        self.group.warnings.iter().for_each(|warning| warn(warning));
        if (request.settings.replicas.most() > 1 || request.settings.remake) && names.len() > 1 {
            self.group.launcher.replica_warning().into_iter().for_each(warn);
        }
        let facts = |event| if let NodeEvent::Facts(facts) = event { Some(facts) } else { None };
        let all_facts = self.group.collect(&names, Some(request.settings.join_timeout), log, facts)?;
        let answers = Vec::from_iter(names.iter().cloned().zip(all_facts));
        let plan = plan::make(request, &mut self.group, candidates, &answers, warn)?;
        for (host, (node, facts)) in request.hosts.iter().zip(answers) {
            let facts = NodeFacts { in_userns: facts.in_userns || plan.needs_userns, ..facts };
            let route = match self.group.launcher.is_local() || survey::is_within_sight(&facts) {
                true => Route::Here,
                false => Route::Through { launcher: request.launcher.clone(), host: host.clone() },
            };
            self.targets.push(Target { mount: plan.mount_of(&node).into(), node, route, pid: facts.pid });
        }
        self.targets.sort_by_key(|target| target.route != Route::Here);
        self.group.show_logs();
        self.group.tell(&Instruction::Plan(plan));
        // The daemons time their own joining, and loading a checkpoint takes as long as it takes.
        self.group.collect(&names, None, log, |event| matches!(event, NodeEvent::Mounted).then_some(()))?;
        self.emit(&Event::Ready(self.targets.clone()));
        Ok(())
    }

    fn watch(&mut self) {
        while let Some(update) = self.group.next(None) {
            match update {
                Update::Log(line) => self.emit(&Event::Log(line)),
                // Any other node may leave by itself, as if it had died.
                Update::Report(node, NodeEvent::Signalled) if self.is_for_run && self.hosts_command(&node) => {
                    self.end()
                }
                Update::Report(..) => (),
                Update::Interrupt(Interrupt::Signalled) => self.end(),
                Update::Interrupt(Interrupt::Released) => self.released = true,
                Update::Interrupt(Interrupt::Leave) => self.group.hang_up(),
                Update::Gone(nodes, error) => {
                    nodes.into_iter().for_each(|node| self.emit(&Event::Gone { node, error: error.clone() }));
                }
            }
        }
    }

    /// The nodes of an `ifs run` stay until that has seen its command end.
    fn end(&mut self) {
        if self.is_for_run && !self.released { self.emit(&Event::Ending) } else { self.group.hang_up() }
    }

    fn hosts_command(&self, node: &str) -> bool {
        self.targets.iter().find(|target| !self.group.is_gone(&target.node)).is_some_and(|first| first.node == node)
    }

    /// A dead mount outlasts the job, and makes a site's own clean-up fail.
    fn clear_dead_mounts(&self, request: &Request) {
        let (here, elsewhere): (Vec<_>, Vec<_>) = self.targets.iter().partition(|target| target.route == Route::Here);
        here.iter().for_each(|target| mounts::clear_if_dead(Path::new(&target.mount)));
        let killed = elsewhere.into_iter().filter(|target| self.group.killed().contains(&target.node));
        let points: HashMap<_, _> =
            killed.filter_map(|target| Some((target.node.clone(), AbsolutePath::new(&target.mount).ok()?))).collect();
        let hosts = Vec::from_iter(points.keys().filter_map(|node| self.group.host_of(node)).cloned());
        let (mut clearers, deadline) =
            (NodeGroup::new(&request.launcher, &hosts, Assignment::Clear(points)), Instant::now() + CLEAR_TIME);
        if !hosts.is_empty() && clearers.start().is_ok() {
            while clearers.next(Some(deadline)).is_some() {}
        }
        clearers.abort();
    }

    fn emit(&self, event: &Event) {
        if !self.released && json_lines::send(io::stdout(), event).is_ok() {
            return;
        }
        let line = match event {
            Event::Log(line) => line.clone(),
            Event::Gone { node, error: Some(error) } => format!("{node}: {error}"),
            _ => return,
        };
        let log = File::options().create(true).append(true).mode(0o600).open(&self.log_file);
        let _ = log.and_then(|mut log| writeln!(log, "{line}"));
    }
}
