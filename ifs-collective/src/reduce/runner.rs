//! Runs a planned reduction: each step is one combiner, which the daemon of its node starts.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::{Result, bail, ensure};
use ifs_client::{Client, Mount};
use ifs_launch::{signals, terminal};
use ifs_proto::control::{Command, Exit, Program};

use super::tree::{Step, Value};

/// Each running combiner costs this process a thread and two descriptors.
const MAX_RUNNING: usize = 256;

/// Says what to run for each step of a tree.
pub trait Combiner: Sync {
    fn program(&self, step: usize) -> Program;
    /// This is called once the step's program has succeeded.
    fn finished(&self, step: usize) -> Result<()>;
}

enum Event {
    Done { step: usize, client: Box<Client>, outcome: Result<()> },
    Interrupted,
}

pub struct Runner {
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl Runner {
    /// From here on a signal ends the reduction in good order.
    pub fn new() -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let on_signal = sender.clone();
        signals::on(&signals::ENDING, move |_| _ = on_signal.send(Event::Interrupted))?;
        Ok(Self { sender, events })
    }

    /// Runs up to `jobs` steps at once on each node. The first failure cancels the rest.
    pub fn run(
        &self,
        mount: &Mount,
        nodes: &[String],
        steps: &[Step],
        jobs: usize,
        work: &impl Combiner,
    ) -> Result<()> {
        let mut queue = Queue::new(steps, nodes.len(), jobs);
        let bar = terminal::progress_bar(steps.len() as u64, false);
        let mut running: HashMap<usize, UnixStream> = HashMap::new();
        let mut idle = Vec::new();
        thread::scope(|scope| {
            let mut drive = || loop {
                while let Some(step) = (running.len() < MAX_RUNNING).then(|| queue.take()).flatten() {
                    let mut client = idle.pop().map_or_else(|| Client::connect(mount.clone()).map(Box::new), Ok)?;
                    running.insert(step, client.socket().try_clone()?);
                    let (node, sender) = (&nodes[steps[step].node], self.sender.clone());
                    scope.spawn(move || {
                        let outcome = spawn(&mut client, node, work.program(step)).and_then(|()| work.finished(step));
                        let _ = sender.send(Event::Done { step, client, outcome });
                    });
                }
                if running.is_empty() {
                    return Ok(());
                }
                let Event::Done { step, client, outcome } = self.events.recv()? else { bail!("interrupted") };
                running.remove(&step);
                outcome?;
                idle.push(client);
                queue.finish(step);
                bar.inc(1);
            };
            let outcome = drive();
            running.values().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
            outcome
        })
    }
}

/// The failure of a combiner, with what it wrote to standard error.
#[derive(Debug)]
pub struct Failure {
    node: String,
    status: ExitStatus,
    pub stderr: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}: the combiner failed with {}", self.node, self.status)
    }
}

impl std::error::Error for Failure {}

fn spawn(client: &mut Client, node: &str, program: Program) -> Result<()> {
    // The program carries this user's environment, secrets included.
    let listener = rustix::net::sockopt::socket_peercred(client.socket())?.uid;
    ensure!(listener == rustix::process::geteuid(), "the daemon of {:?} is another user's", client.mount().path());
    let Exit { wait_status, stderr } = client.call(&Command::Spawn { node: node.into(), program })?;
    let status = ExitStatus::from_raw(wait_status);
    if status.success() { Ok(()) } else { Err(Failure { node: node.into(), status, stderr }.into()) }
}

/// The steps that can run. The newest go first, so that intermediates are consumed as soon as possible.
struct Queue<'a> {
    steps: &'a [Step],
    parents: Vec<Option<usize>>,
    unfinished_inputs: Vec<usize>,
    ready: Vec<Vec<usize>>,
    free_slots: Vec<usize>,
    next_node: usize,
}

impl<'a> Queue<'a> {
    fn new(steps: &'a [Step], nodes: usize, jobs: usize) -> Self {
        let (mut parents, mut unfinished_inputs) = (vec![None; steps.len()], vec![0; steps.len()]);
        let mut ready = vec![Vec::new(); nodes];
        for (index, step) in steps.iter().enumerate().rev() {
            for input in &step.inputs {
                if let Value::Step(child) = *input {
                    parents[child] = Some(index);
                    unfinished_inputs[index] += 1;
                }
            }
            if unfinished_inputs[index] == 0 {
                ready[step.node].push(index);
            }
        }
        Self { steps, parents, unfinished_inputs, ready, free_slots: vec![jobs; nodes], next_node: 0 }
    }

    fn take(&mut self) -> Option<usize> {
        let mut in_turn = (self.next_node..self.ready.len()).chain(0..self.next_node);
        let node = in_turn.find(|&node| self.free_slots[node] > 0 && !self.ready[node].is_empty())?;
        self.next_node = node + 1;
        self.free_slots[node] -= 1;
        self.ready[node].pop()
    }

    fn finish(&mut self, step: usize) {
        self.free_slots[self.steps[step].node] += 1;
        if let Some(parent) = self.parents[step] {
            self.unfinished_inputs[parent] -= 1;
            if self.unfinished_inputs[parent] == 0 {
                self.ready[self.steps[parent].node].push(parent);
            }
        }
    }
}
