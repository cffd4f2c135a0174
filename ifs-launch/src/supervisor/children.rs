//! Runs the launcher's commands as children of the supervisor, and turns their output and exits into messages.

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
    /// Nobody listens to the supervisor any more.
    Released,
    /// The supervisor got a signal that asks it to end.
    Signalled,
    /// Whoever started the pool has hung up, so the pool is to end.
    Leave,
}

pub struct Child {
    pub nodes: Vec<String>,
    pub last_error_line: Option<String>,
    pub running: bool,
    pid: Pid,
    input: Option<ChildStdin>,
}

impl Child {
    pub fn start(
        child: usize,
        NodeCommand { mut command, nodes }: NodeCommand,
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
        Ok(Self { nodes, last_error_line: None, running: true, pid, input })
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
        if self.running {
            let _ = rustix::process::kill_process(self.pid, signal);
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
