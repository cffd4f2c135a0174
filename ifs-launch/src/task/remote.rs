//! Runs a task on another machine.
//!
//! The launcher starts `ifs internal task` there, which stands in for the task and reads it from standard input, so
//! that no argument meets a shell. Neither srun nor ssh passes signals on faithfully, so each signal travels by a call
//! of its own.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

use super::user_command::UserCommand;
use super::{Task, end_with_parent};
use crate::grace::Grace;
use crate::launcher::Launcher;
use crate::processes::{POLL, Process, Variable};
use crate::{json_lines, signals};

/// How long a signal waits for a task that is still on its way.
const ARRIVAL_TIME: Duration = Duration::from_secs(5);

pub struct Handle {
    launcher: Box<dyn Launcher>,
    host: String,
    /// Marks the task's stand-in among the processes of its machine.
    token: String,
}

pub fn start(mut task: Task, launcher: Box<dyn Launcher>, host: String, input: bool) -> Result<(Child, Handle)> {
    let handle = Handle { launcher, host, token: Variable::unique_value() };
    if !handle.launcher.passes_environment() {
        task.env.splice(..0, env::vars_os().filter(|(name, _)| travels(name)));
    }
    let mut launcher = handle.command(&["internal", "task", &handle.token])?;
    let child = end_with_parent(launcher.stdin(Stdio::piped()), Signal::TERM).spawn();
    let mut child = child.with_context(|| format!("cannot run {:?}", launcher.get_program()))?;
    let mut sink = child.stdin.take().context("no pipe to the launcher")?;
    thread::spawn(move || -> io::Result<()> {
        json_lines::send(&mut sink, &task)?;
        // These are plain reads and writes, because splicing would hold the pipe's lock while it waits for input.
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = if input { io::stdin().read(&mut buffer)? } else { 0 } {
            sink.write_all(&buffer[..count])?;
        }
        Ok(())
    });
    Ok((child, handle))
}

/// Whether a variable means anything on another machine.
pub fn travels(name: &OsString) -> bool {
    name.to_str().is_none_or(|name| !name.starts_with("SSH_") && !["HOSTNAME", "DISPLAY"].contains(&name))
}

impl Handle {
    pub fn signal(&self, signal: Signal) {
        if let Ok(mut launcher) = self.command(&["internal", "signal", &self.token, &signal.as_raw().to_string()]) {
            thread::spawn(move || launcher.stdin(Stdio::null()).output());
        }
    }

    fn command(&self, args: &[&str]) -> Result<Command> {
        let mut launcher = self.launcher.ifs_on(&self.host, args)?;
        // This keeps the launcher out of reach of the terminal, whose Ctrl-C is meant for the task.
        launcher.process_group(0);
        Ok(launcher)
    }
}

/// Runs at the far end. It starts the task in a process group of its own, and stands in for it.
pub fn serve(token: String) -> Result<u8> {
    // `None` says that the caller has gone.
    let (sender, events) = mpsc::channel();
    let on_signal = sender.clone();
    signals::on(&signals::FOR_CHILD, move |caught| _ = on_signal.send(Some(caught)))?;
    // The task is read byte by byte, because what follows its line is its own input.
    let mut input = BufReader::with_capacity(1, File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let task: Task = json_lines::receive(&mut input)?.context("no task arrived")?;
    let (mut command, marker) = (task.command()?, Variable { name: Variable::TASK, value: token });
    end_with_parent(command.process_group(0), Signal::KILL);
    let mut running = match UserCommand::spawn(&mut command, marker, Grace::new(None).for_job) {
        Ok(running) => running,
        Err(error) => return Ok(task.not_started(&error).0),
    };
    thread::spawn(move || {
        // sshd tells nobody when its client has gone, but it closes the streams.
        let stream = io::stderr();
        while rustix::event::poll(&mut [PollFd::new(&stream, PollFlags::empty())], None).is_err() {}
        sender.send(None)
    });
    let mut tick = Duration::MAX;
    loop {
        if let Some(status) = running.status()? {
            return Ok(status);
        }
        match events.recv_timeout(tick) {
            Ok(None) => running.terminate(),
            Ok(Some(caught)) if signals::ENDING.contains(&caught.signal) => {
                running.ask_to_end(caught);
                running.signal_steps();
                tick = POLL;
            }
            Ok(Some(caught)) if caught.signal != Signal::CHILD => {
                let _ = rustix::process::kill_process_group(running.pid(), caught.signal);
            }
            _ => (),
        }
    }
}

/// Signals the stand-in that carries `token`.
pub fn deliver(token: &str, signal: i32) -> Result<()> {
    let signal = Signal::from_named_raw(signal).context("no such signal")?;
    let deadline = Instant::now() + ARRIVAL_TIME;
    while Instant::now() < deadline {
        if let Some(stand_in) = Process::all().find(|it| it.is_ifs() && it.has_last_arguments(&["task", token])) {
            stand_in.signal(signal);
            return Ok(());
        }
        thread::sleep(POLL / 2);
    }
    bail!("the task has ended")
}
