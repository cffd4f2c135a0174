//! The processes that a launcher has started for a pool's nodes, one on each host, and the conversation with them.

mod child;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ifs_proto::control::LauncherKind;
use rustix::process::Signal;

pub use self::child::Interrupt;
use self::child::{Child, Message};
use crate::launcher::{self, Launcher, ssh};
use crate::protocol::{Assignment, Instruction, NodeEvent, Report};
use crate::terminal::some_of;

/// How long nodes get to leave after a failed start, before each sterner signal.
const ABORT_TIME: Duration = Duration::from_secs(5);
const ERROR_LINE_TIME: Duration = Duration::from_secs(2);
/// A login that a busy server refuses is tried this often, and anew whenever another has got through meanwhile.
const MAX_TRIES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub enum Update {
    Report(String, NodeEvent),
    /// A line for the user.
    Log(String),
    /// These nodes have gone. Each is named in only one such update.
    Gone(Vec<String>, Option<String>),
    Interrupt(Interrupt),
}

pub struct NodeGroup {
    pub launcher: Box<dyn Launcher>,
    /// What the launcher has said about the way that it starts the nodes.
    pub warnings: Vec<String>,
    hosts: Vec<String>,
    assignment: Assignment,
    sender: Sender<Message>,
    inbox: Receiver<Message>,
    /// Messages that arrived while another was awaited.
    deferred: VecDeque<Message>,
    children: Vec<Child>,
    heard_from: HashSet<String>,
    gone: HashSet<String>,
    killed: Vec<String>,
    /// Until this is set, standard error is the launcher's, and is shown only as the cause of a failure.
    shows_logs: bool,
}

impl NodeGroup {
    /// `hosts` are node names or, for ssh, destinations. Each node will be given `assignment`.
    pub fn new(launcher: &LauncherKind, hosts: &[String], assignment: Assignment) -> Self {
        let (sender, inbox) = mpsc::channel();
        Self {
            launcher: launcher::of(launcher),
            warnings: Vec::new(),
            hosts: hosts.to_vec(),
            assignment,
            sender,
            inbox,
            deferred: VecDeque::new(),
            children: Vec::new(),
            heard_from: HashSet::new(),
            gone: HashSet::new(),
            killed: Vec::new(),
            shows_logs: false,
        }
    }

    /// Gives a function with which another thread can get this one's attention.
    pub fn interrupter(&self) -> impl Fn(Interrupt) + Send + use<> {
        let sender = self.sender.clone();
        move |interrupt| _ = sender.send(Message::Interrupt(interrupt))
    }

    pub fn start(&mut self) -> Result<()> {
        for mut command in self.launcher.start_nodes(&self.hosts)? {
            self.warnings.extend(command.warning.take());
            let mut child = Child::start(self.children.len(), command, &self.sender)?;
            child.tell(&self.assignment);
            self.children.push(child);
        }
        Ok(())
    }

    /// The nodes' names, in the order of the host list.
    pub fn names(&self) -> Vec<String> {
        self.hosts.iter().map(|host| ssh::host_of(host).to_owned()).collect()
    }

    /// What the launcher calls the machine of this node.
    pub fn host_of(&self, node: &str) -> Option<&String> {
        self.hosts.iter().find(|host| ssh::host_of(host) == node)
    }

    pub fn is_gone(&self, node: &str) -> bool {
        self.gone.contains(node)
    }

    /// The nodes that ended without a word while their machines went on, and so have not cleaned up.
    pub fn killed(&self) -> &[String] {
        &self.killed
    }

    pub fn show_logs(&mut self) {
        self.shows_logs = true;
    }

    pub fn tell(&mut self, instruction: &Instruction) {
        self.children.iter_mut().for_each(|child| child.tell(instruction));
    }

    pub fn hang_up(&mut self) {
        self.children.iter_mut().for_each(Child::hang_up);
    }

    /// Waits until `pick` has taken a report from each of `nodes`. The loss of any node is an error, and so is one that
    /// has not answered within `patience`.
    pub fn collect<T>(
        &mut self,
        nodes: &[String],
        patience: Option<Duration>,
        mut log: impl FnMut(String),
        pick: impl Fn(NodeEvent) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (deadline, mut answers) = (patience.map(|time| Instant::now() + time), HashMap::new());
        while answers.len() < nodes.len() {
            match self.next(deadline) {
                Some(Update::Log(line)) => log(line),
                Some(Update::Report(_, NodeEvent::Signalled) | Update::Interrupt(_)) => bail!("stopped while starting"),
                Some(Update::Report(node, event)) => answers.extend(pick(event).map(|answer| (node, answer))),
                Some(Update::Gone(nodes, error)) => {
                    bail!("{}: {}", some_of(&nodes), error.as_deref().unwrap_or("stopped"))
                }
                None => {
                    let late: Vec<_> = nodes.iter().filter(|node| !answers.contains_key(*node)).collect();
                    let patience = humantime::format_duration(patience.unwrap_or_default());
                    bail!("{}: did not start within {patience} (--join-timeout)", some_of(&late));
                }
            }
        }
        nodes.iter().map(|node| answers.remove(node).with_context(|| format!("{node} goes by another name"))).collect()
    }

    /// Has the nodes leave without saving, and ends the launcher's commands if they take too long.
    pub fn abort(&mut self) {
        self.tell(&Instruction::Abort);
        self.hang_up();
        for child in self.children.iter().filter(|child| !child.nodes.iter().any(|node| self.heard_from.contains(node)))
        {
            child.signal(Signal::TERM);
        }
        for signal in [Signal::TERM, Signal::KILL] {
            let deadline = Instant::now() + ABORT_TIME;
            // What the others say as they are stopped would only bury the cause.
            while let Some(message) = self.receive(Some(deadline)) {
                if let Message::Exited { child, .. } | Message::Retry { child } = message {
                    self.children[child].end();
                }
            }
            self.children.iter().for_each(|child| child.signal(signal));
        }
    }

    /// Gives `None` at the deadline, and once every command has exited.
    pub fn next(&mut self, deadline: Option<Instant>) -> Option<Update> {
        loop {
            let message = self.receive(deadline)?;
            if let Some(update) = self.handle(message) {
                return Some(update);
            }
        }
    }

    fn receive(&mut self, deadline: Option<Instant>) -> Option<Message> {
        let wait = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let is_any_left = self.children.iter().any(|child| !child.has_ended());
        self.deferred.pop_front().or_else(|| is_any_left.then(|| self.inbox.recv_timeout(wait).ok())?)
    }

    fn handle(&mut self, message: Message) -> Option<Update> {
        match message {
            Message::Interrupt(interrupt) => Some(Update::Interrupt(interrupt)),
            Message::Report(Report { node, event }) => {
                self.heard_from.insert(node.clone());
                match event {
                    NodeEvent::Gone { error } => self.lose(vec![node], error),
                    event => Some(Update::Report(node, event)),
                }
            }
            Message::Stderr { line, .. } if self.launcher.is_remark(&line) => None,
            Message::Stderr { child, line } => match self.launcher.failed_node(&line) {
                Some((node, how)) if how == launcher::NODE_FAILED => self.lose(vec![node.into()], Some(how.into())),
                Some((node, how)) => {
                    let reason = if self.heard_from.contains(node) { None } else { self.await_error_line(child) };
                    self.lose_unannounced(vec![node.into()], reason.map_or(how.into(), |it| format!("{how}: {it}")))
                }
                None => {
                    self.children[child].note_error(&line);
                    self.shows_logs.then_some(Update::Log(line))
                }
            },
            Message::Exited { child, how } => self.on_exit(child, &how),
            Message::Retry { child } => match self.retry(child) {
                Ok(()) => None,
                Err(error) => {
                    self.children[child].end();
                    self.lose(self.children[child].nodes.clone(), Some(format!("{error:#}")))
                }
            },
        }
    }

    fn on_exit(&mut self, index: usize, how: &str) -> Option<Update> {
        let child = &mut self.children[index];
        let never_started = !child.nodes.iter().any(|node| self.heard_from.contains(node));
        if never_started && self.launcher.is_busy_refusal(&child.errors) {
            let has_queue_moved =
                std::mem::replace(&mut child.others_started, self.heard_from.len()) < self.heard_from.len();
            child.tries = if has_queue_moved { 1 } else { child.tries + 1 };
            if child.tries < MAX_TRIES {
                child.await_retry();
                let pause = (FIRST_PAUSE * 2u32.pow(child.tries)).min(LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64());
                let sender = self.sender.clone();
                thread::spawn(move || {
                    thread::sleep(pause);
                    let _ = sender.send(Message::Retry { child: index });
                });
                return None;
            }
        }
        child.end();
        let cause = child.errors.pop().filter(|_| !self.shows_logs).unwrap_or(format!("the daemon ended with {how}"));
        let (nodes, advice) = (child.nodes.clone(), self.launcher.advice().filter(|_| never_started));
        self.lose_unannounced(nodes, advice.map_or(cause.clone(), |advice| format!("{cause}; {advice}")))
    }

    fn retry(&mut self, index: usize) -> Result<()> {
        let hosts = Vec::from_iter(self.children[index].nodes.iter().filter_map(|node| self.host_of(node)).cloned());
        let command = self.launcher.start_nodes(&hosts)?.pop().context("the launcher has no command for it")?;
        let (earlier, mut child) = (&self.children[index], Child::start(index, command, &self.sender)?);
        (child.tries, child.others_started) = (earlier.tries, earlier.others_started);
        child.tell(&self.assignment);
        self.children[index] = child;
        Ok(())
    }

    /// Waits for the line that says why a node never started, since srun may report its exit first.
    fn await_error_line(&mut self, child: usize) -> Option<String> {
        let is_cause = |message: &Message| match message {
            Message::Stderr { child: from, line }
                if *from == child && !line.is_empty() && !self.launcher.is_remark(line) =>
            {
                self.launcher.failed_node(line).is_none().then(|| line.clone())
            }
            _ => None,
        };
        let deadline = Instant::now() + ERROR_LINE_TIME;
        let mut cause = self.children[child].errors.last().cloned().or(self.deferred.iter().find_map(is_cause));
        while cause.is_none() {
            let message = self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?;
            cause = is_cause(&message);
            self.deferred.push_back(message);
        }
        cause
    }

    fn lose_unannounced(&mut self, nodes: Vec<String>, error: String) -> Option<Update> {
        let was_running = |node: &&String| self.heard_from.contains(*node) && !self.gone.contains(*node);
        self.killed.extend(nodes.iter().filter(was_running).cloned());
        self.lose(nodes, Some(error))
    }

    /// Records that nodes have gone. Only the first report of each node's end counts.
    fn lose(&mut self, mut nodes: Vec<String>, error: Option<String>) -> Option<Update> {
        nodes.retain(|node| self.gone.insert(node.clone()));
        (!nodes.is_empty()).then_some(Update::Gone(nodes, error))
    }
}
