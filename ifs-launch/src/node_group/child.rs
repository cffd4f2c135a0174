//! Runs the launcher's commands as children of this process, and turns their output and exits into messages.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, Stdio};
use std::sync::mpsc::Sender;
use std::thread;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};
use serde::Serialize;

use crate::json_lines;
use crate::launcher::NodeCommand;
use crate::protocol::Report;

const MAX_ERROR_LINES: usize = 8;

pub enum Message {
    Report(Report),
    /// A line of a child's standard error.
    Stderr {
        child: usize,
        line: String,
    },
    /// A child has exited. This comes after all that it wrote.
    Exited {
        child: usize,
        how: String,
    },
    /// It is time to start a child again that a busy server turned away.
    Retry {
        child: usize,
    },
    Interrupt(Interrupt),
}

/// What the supervisor hears from others than its nodes.
pub enum Interrupt {
    /// Nobody listens to the supervisor any more.
    Released,
    /// The supervisor got a signal that asks it to end.
    Signalled,
    /// Whoever started the pool has hung up, so the pool is to end.
    Leave,
}

pub struct Child {
    pub nodes: Vec<String>,
    /// The last lines of its standard error that were not empty.
    pub errors: Vec<String>,
    /// How often in a row it has been turned away, and how many other nodes had started by the last time.
    pub tries: u32,
    pub others_started: usize,
    state: State,
    input: Option<ChildStdin>,
}

enum State {
    Running(Pid),
    AwaitsRetry,
    Ended,
}

impl Child {
    pub fn start(
        child: usize,
        NodeCommand { mut command, nodes, .. }: NodeCommand,
        inbox: &Sender<Message>,
    ) -> Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut process = started.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let (pid, input) = (Pid::from_child(&process), process.stdin.take());
        // Anything else on standard output is a login script's chatter.
        let reports = relay(process.stdout.take(), inbox, |line| {
            serde_json::from_str(&line[line.find("{\"node\"")?..]).ok().map(Message::Report)
        });
        let logs = relay(process.stderr.take(), inbox, move |line| Some(Message::Stderr { child, line }));
        let inbox = inbox.clone();
        thread::spawn(move || {
            let how = process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
            // A helper of ssh may keep the streams open for good, so their end gets only a moment.
            for _ in (0..100).take_while(|_| !(reports.is_finished() && logs.is_finished())) {
                thread::sleep(std::time::Duration::from_millis(10));
            }
            let _ = inbox.send(Message::Exited { child, how });
        });
        Ok(Self { nodes, errors: Vec::new(), tries: 0, others_started: 0, state: State::Running(pid), input })
    }

    pub fn note_error(&mut self, line: &str) {
        self.errors.extend((!line.is_empty()).then(|| line.to_owned()));
        self.errors.drain(..self.errors.len().saturating_sub(MAX_ERROR_LINES));
    }

    pub fn await_retry(&mut self) {
        self.state = State::AwaitsRetry;
    }

    pub fn end(&mut self) {
        self.state = State::Ended;
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended)
    }

    /// A child that cannot be told has died, which its exit reports.
    pub fn tell(&mut self, message: &impl Serialize) {
        if let Some(input) = &mut self.input {
            let _ = json_lines::send(input as &mut dyn Write, message);
        }
    }

    pub fn hang_up(&mut self) {
        self.input = None;
    }

    pub fn signal(&self, signal: Signal) {
        if let State::Running(pid) = self.state {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}

fn relay(
    stream: Option<impl Read + Send + 'static>,
    inbox: &Sender<Message>,
    read: impl Fn(String) -> Option<Message> + Send + 'static,
) -> thread::JoinHandle<()> {
    let inbox = inbox.clone();
    thread::spawn(move || {
        let lines = stream.into_iter().flat_map(|stream| BufReader::new(stream).split(b'\n').map_while(Result::ok));
        for message in lines.filter_map(|line| read(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())) {
            let _ = inbox.send(message);
        }
    })
}
