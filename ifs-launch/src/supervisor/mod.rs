//! The supervisor starts a pool's nodes, and lives as long as they do.
//!
//! It is a process apart from `ifs run` and `ifs up`. That lets it clean up after a run that was killed, and keep a
//! pool whose outputs are not saved yet.

mod children;
mod plan;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, Signal};

use self::children::{Child, Message};
use self::plan::Candidates;
use crate::launcher::{self, Launcher, Route, ssh};
use crate::processes::{ProcessTree, Variable};
use crate::protocol::{Abort, Event, NodeEvent, NodeFacts, Order, Report, Request};
use crate::task::Target;
use crate::{json_lines, machine, mounts, signals, userns};

/// How long nodes get to leave after a failed start, before each sterner signal.
const ABORT_TIME: Duration = Duration::from_secs(5);
const ERROR_LINE_TIME: Duration = Duration::from_secs(2);

pub fn run() -> Result<()> {
    let _ = rustix::process::setsid();
    let request: Request = json_lines::receive(&mut io::stdin().lock())?.context("no request arrived")?;
    if let Err(error) = supervise(&request) {
        json_lines::send(io::stdout(), &Event::Failed(format!("{error:#}")))?;
    }
    Ok(())
}

fn supervise(request: &Request) -> Result<()> {
    let launcher = launcher::of(&request.launcher);
    let in_userns = launcher.is_local() && request.may_use_userns && userns::is_needed();
    if in_userns {
        // All nodes share one namespace, so that a task sees the mount of every node.
        userns::create()?;
        userns::let_children_mount(true)?;
    }
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let (sender, inbox) = mpsc::channel();
    watch_parent_and_signals(request, &sender)?;
    let mut candidates = Candidates::new(request)?;
    let mut supervisor = Supervisor {
        launcher,
        inbox,
        children: Vec::new(),
        all_facts: HashMap::new(),
        mounted: HashSet::new(),
        gone: HashSet::new(),
        targets: Vec::new(),
        log_file: candidates.log_file(),
        is_for_run: request.run_id.is_some(),
        released: false,
    };
    let started = supervisor.start(request, &mut candidates, &sender);
    match &started {
        Ok(()) => supervisor.watch(),
        Err(_) => supervisor.abort(),
    }
    supervisor.targets.iter().for_each(clear_stale_mount);
    started
}

fn watch_parent_and_signals(request: &Request, sender: &Sender<Message>) -> Result<()> {
    let (on_signal, on_input) = (sender.clone(), sender.clone());
    let (run_id, grace) = (request.run_id.clone(), request.settings.grace());
    thread::spawn(move || {
        let mut command = None;
        while let Ok(Some(order)) = json_lines::receive(&mut io::stdin().lock()) {
            match (order, run_id.clone()) {
                (Order::Release, _) => {
                    let _ = on_input.send(Message::Released);
                    return;
                }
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
        let _ = on_input.send(Message::Leave);
    });
    signals::on(&signals::FOR_TASKS, drop)?;
    signals::on(&signals::ENDING, move |_| _ = on_signal.send(Message::Signalled))
}

fn clear_stale_mount(target: &Target) {
    if let Some(mount) = mounts::mounted_at(Path::new(&target.mount)).filter(mounts::is_stale) {
        let _ = machine::detach_mount(mount.path());
    }
}

struct Supervisor {
    launcher: Box<dyn Launcher>,
    inbox: Receiver<Message>,
    children: Vec<Child>,
    all_facts: HashMap<String, NodeFacts>,
    mounted: HashSet<String>,
    gone: HashSet<String>,
    targets: Vec<Target>,
    log_file: PathBuf,
    is_for_run: bool,
    released: bool,
}

/// What a message means for the pool as a whole.
enum Effect {
    Nothing,
    /// The supervisor has been told to end, or else this node has.
    Signalled(Option<String>),
    Leave,
    Gone(Vec<String>, Option<String>),
}

impl Supervisor {
    fn start(&mut self, request: &Request, candidates: &mut Candidates, sender: &Sender<Message>) -> Result<()> {
        for command in self.launcher.start_nodes(&request.hosts)? {
            let mut child = Child::start(self.children.len(), command, sender)?;
            child.tell(&candidates.survey);
            self.children.push(child);
        }
        let names: Vec<_> = request.hosts.iter().map(|host| ssh::host_of(host)).collect();
        let patience = request.settings.join_timeout;
        if !self.await_start(Some(Instant::now() + patience), |supervisor| supervisor.all_facts.len() >= names.len())? {
            let late: Vec<_> = names.iter().copied().filter(|name| !self.all_facts.contains_key(*name)).collect();
            bail!("{}: did not start within {} (--join-timeout)", some_of(&late), humantime::format_duration(patience));
        }
        let answer =
            |&name| Ok((name, self.all_facts.get(name).with_context(|| format!("{name} goes by another name"))?));
        let nodes = names.iter().map(answer).collect::<Result<Vec<_>>>()?;
        let plan = candidates.plan(&nodes)?;
        let (own_mounts, own_net) = (machine::namespace_id("mnt"), machine::namespace_id("net"));
        for (host, (name, facts)) in request.hosts.iter().zip(nodes) {
            let here = facts.net_namespace == own_net && (facts.in_userns || facts.mount_namespace == own_mounts);
            let through = Route::Through { launcher: request.launcher.clone(), host: host.clone() };
            let route = if here || self.launcher.is_local() { Route::Here } else { through };
            self.targets.push(Target { node: name.into(), route, mount: plan.mount_of(name).into(), pid: facts.pid });
        }
        self.targets.sort_by_key(|target| target.route != Route::Here);
        self.children.iter_mut().for_each(|child| child.tell(&plan));
        // The daemons time their own joining, and loading a checkpoint takes as long as it takes.
        self.await_start(None, |supervisor| supervisor.mounted.len() >= names.len())?;
        self.emit(&Event::Ready(self.targets.clone()));
        Ok(())
    }

    /// Returns false if the deadline comes first. The loss of any node is an error.
    fn await_start(&mut self, deadline: Option<Instant>, done: impl Fn(&Self) -> bool) -> Result<bool> {
        while !done(self) {
            let Some(message) = self.next(deadline) else { return Ok(false) };
            match self.handle(message) {
                Effect::Nothing => (),
                Effect::Leave | Effect::Signalled(_) => bail!("stopped while starting"),
                Effect::Gone(nodes, error) => bail!("{}: {}", some_of(&nodes), error.as_deref().unwrap_or("stopped")),
            }
        }
        Ok(true)
    }

    fn watch(&mut self) {
        while let Some(message) = self.next(None) {
            match self.handle(message) {
                Effect::Nothing => (),
                // Any other node may leave by itself, as if it had died.
                Effect::Signalled(Some(node)) if !self.is_for_run || !self.hosts_command(&node) => (),
                Effect::Signalled(_) if self.is_for_run && !self.released => self.emit(&Event::Ending),
                Effect::Signalled(_) | Effect::Leave => self.children.iter_mut().for_each(Child::hang_up),
                Effect::Gone(nodes, error) => {
                    nodes.into_iter().for_each(|node| self.emit(&Event::Gone { node, error: error.clone() }));
                }
            }
        }
    }

    fn hosts_command(&self, node: &str) -> bool {
        self.targets.iter().find(|target| !self.gone.contains(&target.node)).is_some_and(|first| first.node == node)
    }

    fn abort(&mut self) {
        for child in &mut self.children {
            child.tell(&Abort);
            child.hang_up();
            if !child.nodes.iter().any(|node| self.all_facts.contains_key(node)) {
                child.signal(Signal::TERM);
            }
        }
        for signal in [Signal::TERM, Signal::KILL] {
            let deadline = Instant::now() + ABORT_TIME;
            // What the others say as they are stopped would only bury the cause.
            while let Some(message) = self.next(Some(deadline)) {
                if matches!(message, Message::Exited { .. }) {
                    self.handle(message);
                }
            }
            self.children.iter().for_each(|child| child.signal(signal));
        }
    }

    /// Gives `None` at the deadline, and once every child has exited.
    fn next(&self, deadline: Option<Instant>) -> Option<Message> {
        let wait = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        self.children.iter().any(|child| child.running).then(|| self.inbox.recv_timeout(wait).ok())?
    }

    fn handle(&mut self, message: Message) -> Effect {
        match message {
            Message::Leave => return Effect::Leave,
            Message::Signalled => return Effect::Signalled(None),
            Message::Released => self.released = true,
            Message::Report(Report { node, event }) => match event {
                NodeEvent::Facts(facts) => _ = self.all_facts.insert(node, facts),
                NodeEvent::Mounted => _ = self.mounted.insert(node),
                NodeEvent::Signalled => return Effect::Signalled(Some(node)),
                NodeEvent::Gone { error } => return self.lose(vec![node], error),
            },
            Message::Stderr { child, line } => {
                if let Some((node, how)) = self.launcher.failed_node(&line) {
                    let reason = if self.all_facts.contains_key(node) { None } else { self.await_error_line(child) };
                    let error = reason.map_or(how.into(), |reason| format!("{how}: {reason}"));
                    return self.lose(vec![node.into()], Some(error));
                }
                // Before the nodes have answered, such a line is the launcher's, and is shown only if the start fails.
                if !self.targets.is_empty() {
                    self.emit(&Event::Log(line.clone()));
                }
                self.children[child].last_error_line = Some(line).filter(|line| !line.is_empty());
            }
            Message::Exited { child, how } => {
                let child = &mut self.children[child];
                child.running = false;
                let reason = child.last_error_line.take().filter(|_| self.targets.is_empty());
                let nodes = child.nodes.clone();
                return self.lose(nodes, Some(reason.unwrap_or(format!("the daemon ended with {how}"))));
            }
        }
        Effect::Nothing
    }

    /// Waits for the line that says why a node never started, since srun may report its exit first. The start has
    /// failed by now, so of the other messages only exits still matter.
    fn await_error_line(&mut self, child: usize) -> Option<String> {
        let deadline = Instant::now() + ERROR_LINE_TIME;
        while self.children[child].last_error_line.is_none() {
            match self.next(Some(deadline))? {
                Message::Exited { child, .. } => self.children[child].running = false,
                Message::Stderr { line, .. } if self.launcher.failed_node(&line).is_none() && !line.is_empty() => {
                    return Some(line);
                }
                _ => {}
            }
        }
        self.children[child].last_error_line.clone()
    }

    /// Records that nodes have gone. Only the first report of each node's end counts.
    fn lose(&mut self, mut nodes: Vec<String>, error: Option<String>) -> Effect {
        nodes.retain(|node| self.gone.insert(node.clone()));
        if nodes.is_empty() { Effect::Nothing } else { Effect::Gone(nodes, error) }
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

fn some_of(names: &[impl AsRef<str>]) -> String {
    let shown = names.iter().take(8).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > 8 { format!("{shown} and {} more", names.len() - 8) } else { shown }
}
