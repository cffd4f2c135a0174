//! A task on another machine. srun or ssh starts `ifs internal task`, which reads the task from its standard input, so
//! no argument meets a shell. Neither launcher passes signals on faithfully, so each travels by a call of its own.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};

use super::{Route, Target, Task, end_with_parent};
use crate::{machine, signals, slurm, ssh, wire};

/// How long a signal waits for a task that is still on its way.
const ARRIVAL_TIME: Duration = Duration::from_secs(5);

pub struct Handle {
    target: Target,
    /// Marks the task's stand-in among the processes of its machine.
    token: String,
}

pub fn start(mut task: Task, input: bool) -> Result<(Child, Handle)> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let handle =
        Handle { target: task.target.clone(), token: format!("{:x}-{:x}", std::process::id(), now.as_nanos()) };
    if matches!(task.target.route, Route::Ssh { .. }) {
        task.env.splice(..0, env::vars_os().filter(|(name, _)| travels(name)));
    }
    let mut launcher = handle.launcher(&["internal", "task", &handle.token])?;
    let child = end_with_parent(launcher.stdin(Stdio::piped()), Signal::TERM).spawn();
    let mut child = child.with_context(|| format!("cannot run {:?}", launcher.get_program()))?;
    let mut sink = child.stdin.take().context("no pipe to the launcher")?;
    thread::spawn(move || -> io::Result<()> {
        wire::send(&mut sink, &task)?;
        // Plain reads and writes, as splicing would hold the pipe's lock while it waits for input.
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = if input { io::stdin().read(&mut buffer)? } else { 0 } {
            sink.write_all(&buffer[..count])?;
        }
        Ok(())
    });
    Ok((child, handle))
}

/// Whether a variable means anything on another machine.
fn travels(name: &OsString) -> bool {
    name.to_str().is_none_or(|name| !name.starts_with("SSH_") && !["HOSTNAME", "DISPLAY"].contains(&name))
}

impl Handle {
    pub fn signal(&self, signal: Signal) {
        if let Ok(mut launcher) = self.launcher(&["internal", "signal", &self.token, &signal.as_raw().to_string()]) {
            thread::spawn(move || launcher.stdin(Stdio::null()).output());
        }
    }

    fn launcher(&self, args: &[&str]) -> Result<Command> {
        let mut launcher = match &self.target.route {
            Route::Ssh { destination } => ssh::ifs_on(destination, args)?,
            Route::Slurm { job } => {
                let mut srun = slurm::srun(job, 1);
                srun.arg("--quiet").arg(format!("--nodelist={}", self.target.node));
                srun.arg(machine::own_program()?).args(args);
                srun
            }
            Route::Here => bail!("{} needs no launcher", self.target.node),
        };
        // Out of reach of the terminal, whose Ctrl-C is for the task.
        launcher.process_group(0);
        Ok(launcher)
    }
}

/// The far end: runs the task in a process group of its own, and stands in for it.
pub fn serve() -> Result<u8> {
    let caught = signals::for_child()?;
    // Byte by byte, as what follows the line belongs to the task.
    let mut input = BufReader::with_capacity(1, File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let task: Task = wire::receive(&mut input)?.context("no task arrived")?;
    let mut child = match end_with_parent(task.command()?.process_group(0), Signal::KILL).spawn() {
        Ok(child) => child,
        Err(error) => return Ok(task.not_started(&error).0),
    };
    let group = Pid::from_child(&child);
    thread::spawn(move || {
        // sshd tells nobody when its client has gone, but it closes the streams.
        let stream = io::stderr();
        while rustix::event::poll(&mut [PollFd::new(&stream, PollFlags::empty())], None).is_err() {}
        rustix::process::kill_process_group(group, Signal::KILL)
    });
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(signals::shell_status(status));
        }
        let signal = caught.recv()?.signal;
        if signal != Signal::CHILD {
            let _ = rustix::process::kill_process_group(group, signal);
        }
    }
}

/// Signals the stand-in that carries `token`.
pub fn deliver(token: &str, signal: i32) -> Result<()> {
    let signal = Signal::from_named_raw(signal).context("no such signal")?;
    let (own, wanted) = (machine::own_program()?, format!("\0internal\0task\0{token}\0"));
    let deadline = Instant::now() + ARRIVAL_TIME;
    while Instant::now() < deadline {
        for process in fs::read_dir("/proc")?.flatten() {
            let Some(pid) = process.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?)) else {
                continue;
            };
            if fs::read_link(process.path().join("exe")).is_ok_and(|program| program == own)
                && fs::read(process.path().join("cmdline")).is_ok_and(|words| words.ends_with(wanted.as_bytes()))
            {
                return Ok(rustix::process::kill_process(pid, signal)?);
            }
        }
        thread::sleep(Duration::from_millis(50));
    }
    bail!("the task has ended")
}
