//! Runs a planned reduction: each step is one combiner, which `ifs exec` starts on its node.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::{Context, Result, bail};
use ifs_client::Mount;
use ifs_launch::{machine, signals, task, terminal};
use rustix::process::{Pid, Signal};

use super::tree::{Step, Value};

/// Each running combiner costs this process a child, two threads and a descriptor.
const MAX_RUNNING: usize = 256;
/// A failure shows the last so much of the combiner's standard error.
const MAX_ERROR_BYTES: usize = 16 << 10;

/// Its paths are those of this machine.
pub struct Program {
    pub argv: Vec<OsString>,
    /// Without one, standard output is discarded.
    pub stdout: Option<File>,
}

/// Says what to run for each step of a tree.
pub trait Combiner: Sync {
    fn program(&self, step: usize) -> Result<Program>;
    /// This is called once the step's program has succeeded.
    fn finished(&self, step: usize) -> Result<()>;
}

enum Event {
    Done { step: usize, outcome: Result<()> },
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
        let mut running = HashMap::new();
        thread::scope(|scope| {
            let mut drive = || loop {
                while let Some(step) = (running.len() < MAX_RUNNING).then(|| queue.take()).flatten() {
                    let (node, sender) = (&nodes[steps[step].node], self.sender.clone());
                    let (child, stderr) = start(mount, node, work.program(step)?)?;
                    running.insert(step, Pid::from_child(&child));
                    scope.spawn(move || {
                        let outcome = await_end(child, &stderr, node).and_then(|()| work.finished(step));
                        let _ = sender.send(Event::Done { step, outcome });
                    });
                }
                if running.is_empty() {
                    return Ok(());
                }
                let Event::Done { step, outcome } = self.events.recv()? else { bail!("interrupted") };
                running.remove(&step);
                outcome?;
                queue.finish(step);
                bar.inc(1);
            };
            let outcome = drive();
            running.values().for_each(|&caller| _ = rustix::process::kill_process(caller, Signal::KILL));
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

/// Gives the reading end of its standard error too.
fn start(mount: &Mount, node: &str, program: Program) -> Result<(Child, UnixStream)> {
    let (stderr, theirs) = UnixStream::pair()?;
    let mut exec = Command::new(machine::own_program()?);
    exec.args(["exec", "--launcher=daemon", &format!("--node={node}"), "--mount"]).arg(mount.path());
    exec.arg("--").args(program.argv).process_group(0).env_remove("IFS_ONCE");
    exec.stdin(Stdio::null())
        .stdout(program.stdout.map_or_else(Stdio::null, Stdio::from))
        .stderr(OwnedFd::from(theirs));
    Ok((task::end_with_parent(&mut exec, Signal::KILL).spawn().context("cannot start a combiner")?, stderr))
}

fn await_end(mut child: Child, stderr: &UnixStream, node: &str) -> Result<()> {
    let mut last = VecDeque::new();
    let status = thread::scope(|scope| {
        scope.spawn(|| {
            for byte in BufReader::new(stderr).bytes().map_while(Result::ok) {
                last.push_back(byte);
                last.drain(..last.len().saturating_sub(MAX_ERROR_BYTES));
            }
        });
        let status = child.wait();
        // A daemon that the combiner has started may keep the other end open.
        stderr.shutdown(Shutdown::Read).and(status)
    })?;
    let stderr = String::from_utf8_lossy(last.make_contiguous()).into();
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
