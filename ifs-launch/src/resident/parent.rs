//! One task's parent. It starts the task as its caller would have, passes on signals, and reports how it ended.
//!
//! It leads the task's session and adopts its orphans, so it can find every process of the task. Those that outlive the
//! task run on, as a child's would, until the pool ends.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ifs_proto::history::{Beginning, Doubt, Ending};
use nix::sys::signal::{SigHandler, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::daemon::Daemon;
use super::descriptors::Descriptors;
use super::{environment, refuse, set_child_action};
use crate::processes::{self, Process, ProcessTree};
use crate::settings::LauncherSetup;
use crate::signals::{self, ENDING};
use crate::task::NotStarted;
use crate::task_link::{End, Exit, Frame, Link, Purpose, Start, Streams};

/// How long a task gets between SIGTERM and SIGKILL, once its caller or its node has gone.
const ABANDONED_TIME: Duration = Duration::from_secs(5);
/// A batch system's signal may reach this node this much later than the caller's copy of it, or this much earlier.
const BATCH_SIGNAL_LAG: Duration = Duration::from_millis(250);
const COPY_TIME: Duration = Duration::from_secs(2);

struct Parent<'a> {
    setup: &'a LauncherSetup,
    link: Link,
    streams: Streams,
    descriptors: Descriptors,
    signals: SignalFd,
    task: Pid,
    tree: ProcessTree,
    end: Option<End>,
    has_children: bool,
    has_caller: bool,
    has_pool: bool,
    /// The last signal that was sent to this process itself, and so to every process of the job.
    sent_to_all: Option<(Signal, Instant)>,
    /// The last signal that asked the task to end.
    asked_to_end: Option<(Signal, Instant)>,
    asked_to_stop: bool,
    continues: u64,
    kill_at: Option<Instant>,
}

pub fn run(setup: &LauncherSetup, link: Link, daemon: OwnedFd) -> Result<()> {
    let (Frame::Start(start), passed) = link.receive()? else { bail!("no task has arrived") };
    let beginning = Beginning {
        pid: std::process::id(),
        invocation: start.invocation.clone(),
        environment: start.inherited.environment(if setup.keeps_environments { start.env.clone() } else { Vec::new() }),
        doubt: start.doubt,
        is_once: start.purpose == Purpose::Once,
    };
    supervise(setup, link, Daemon::begin(daemon, &beginning), &start, passed)
}

pub fn supervise(
    setup: &LauncherSetup,
    link: Link,
    mut daemon: Daemon,
    start: &Start,
    passed: Vec<OwnedFd>,
) -> Result<()> {
    let mut parent = match Parent::start(setup, &link, start, passed) {
        Ok(parent) => parent,
        Err(error) => {
            let status = error.downcast_ref::<io::Error>().map_or(1, |error| NotStarted::by(error).0);
            daemon.finish(&Ending { status, doubt: None, refusal: Some(format!("{error:#}")) });
            refuse(&link, &setup.node, &error, status);
            return Ok(());
        }
    };
    while parent.end.is_none() {
        parent.await_event(false)?;
    }
    if start.purpose == Purpose::Rerun && parent.has_children {
        parent.abandon();
    }
    parent.await_clean_up()?;
    daemon.note_end();
    parent.descriptors.has_task_ended.store(true, SeqCst);
    parent.descriptors.terminal.iter().for_each(|terminal| terminal.take_foreground());
    while parent.has_caller && !parent.await_event(true)? {}
    let (positions, copy) = (parent.descriptors.finish(), std::mem::take(&mut *parent.descriptors.copy.lock()));
    let mut end = parent.end.filter(|_| parent.has_pool).unwrap_or(End::Lost);
    if let Some(error) = copy.failure {
        link.send(&Frame::Note(format!("cannot write the task's output: {error}")));
        end = End::Exited(1);
    }
    let doubt = parent.has_children.then_some(Doubt::LeftProcesses);
    daemon.finish(&Ending { status: end.status(), doubt, refusal: None });
    link.send(&Frame::Exit(Exit { end, positions, printed: copy.printed }));
    link.close();
    parent.has_caller = false;
    Process::rename_own(processes::ORPHANS_PARENT);
    while parent.has_children {
        parent.await_event(false)?;
    }
    Ok(())
}

impl<'a> Parent<'a> {
    fn start(setup: &'a LauncherSetup, link: &Link, start: &Start, passed: Vec<OwnedFd>) -> Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        set_child_action(SigHandler::SigDfl)?;
        let watched = signals::set_of(ENDING.into_iter().chain([Signal::CHILD]));
        let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        // Without this check, the task could write into the empty folder under the mount point.
        ensure!(is_mount_point(&setup.mount), "{:?} is not mounted", &*setup.mount);
        grow_descriptor_table(link, start);
        let mut streams = Streams::new(link.clone());
        let mut descriptors = Descriptors::make(start, passed, link, &mut streams)
            .map_err(|error| anyhow!("cannot give the task its descriptors: {error}"))?;
        let task = spawn(setup, start, &mut descriptors)?;
        let (end, sent_to_all, asked_to_end, asked_to_stop, continues, kill_at) = Default::default();
        Ok(Self {
            setup,
            link: link.clone(),
            streams,
            descriptors,
            signals,
            task,
            tree: ProcessTree::below_this_process(),
            end,
            has_children: true,
            has_caller: true,
            has_pool: true,
            sent_to_all,
            asked_to_end,
            asked_to_stop,
            continues,
            kill_at,
        })
    }

    /// Waits for something to happen and acts on it. With `awaits_output`, returns whether all output has been sent.
    fn await_event(&mut self, awaits_output: bool) -> Result<bool> {
        let lifeline = io::stdout();
        let sources = [
            (true, self.signals.as_fd()),
            (self.has_caller, self.link.as_fd()),
            (self.has_pool, lifeline.as_fd()),
            (awaits_output, self.descriptors.outputs_done.as_fd()),
        ];
        // A source that is not wanted is replaced by the first, since a closed one would always be ready.
        let mut polled =
            sources.map(|(wanted, it)| PollFd::from_borrowed_fd(if wanted { it } else { sources[0].1 }, PollFlags::IN));
        let patience =
            self.kill_at.map(|at| Timespec::try_from(at.saturating_duration_since(Instant::now()))).transpose()?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, patience.as_ref()))?;
        let [_, caller, pool, output] = [0, 1, 2, 3].map(|at| sources[at].0 && !polled[at].revents().is_empty());
        self.take_signals()?;
        if pool {
            self.has_pool = false;
            self.abandon();
        }
        if caller {
            match self.link.receive().and_then(|(frame, _)| self.streams.take(frame)) {
                Ok(frame) => frame.map_or(Ok(()), |frame| self.obey(frame))?,
                Err(_) => {
                    self.has_caller = false;
                    self.abandon();
                    self.streams.stop_sources();
                }
            }
        }
        if self.kill_at.is_some_and(|at| at <= Instant::now()) {
            self.tree.kill();
            // A process may have forked meanwhile.
            self.kill_at = Some(Instant::now() + processes::POLL);
        }
        Ok(output)
    }

    fn take_signals(&mut self) -> Result<()> {
        while let Some(caught) = self.signals.read_signal()? {
            let signal = Signal::from_named_raw(caught.ssi_signo as i32).filter(|&signal| signal != Signal::CHILD);
            self.sent_to_all = signal.map(|signal| (signal, Instant::now())).or(self.sent_to_all);
        }
        loop {
            match process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(None) => return Ok(()),
                Ok(Some((pid, _))) if pid != self.task => (),
                Ok(Some((_, status))) if status.stopped() => {
                    // Whoever has sent SIGSTOP will send SIGCONT to the task alone, which would leave the caller stopped.
                    if self.asked_to_stop || status.stopping_signal() != Some(libc::SIGSTOP) {
                        self.link.send(&Frame::Stopped { continues: self.continues });
                    }
                }
                Ok(Some((_, status))) => {
                    let exited = || End::Exited(status.exit_status().unwrap_or(1) as u8);
                    self.end = Some(status.terminating_signal().map_or_else(exited, End::Killed));
                }
                Err(_) => {
                    self.has_children = false;
                    return Ok(());
                }
            }
        }
    }

    fn obey(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Window(window) => self.descriptors.terminal.iter().for_each(|terminal| terminal.resize(window)),
            Frame::Signal { number, from_terminal } => {
                self.pass_on(Signal::from_named_raw(number).context("no such signal")?, from_terminal)?;
            }
            _ => (),
        }
        Ok(())
    }

    fn pass_on(&mut self, signal: Signal, from_terminal: bool) -> Result<()> {
        if signal == Signal::TERM && self.setup.is_batch && self.sent_to_all.is_none() {
            std::thread::sleep(BATCH_SIGNAL_LAG);
            self.take_signals()?;
        }
        self.continues += u64::from(signal == Signal::CONT);
        self.asked_to_stop = signal == Signal::TSTP || self.asked_to_stop && signal != Signal::CONT;
        let is_ending = ENDING.contains(&signal);
        self.asked_to_end = is_ending.then(|| (signal, Instant::now())).or(self.asked_to_end);
        // A second copy would cut short the clean-up that the first one began.
        if self.sent_to_all.take_if(|(sent, at)| *sent == signal && at.elapsed() < COPY_TIME).is_some() {
            return Ok(());
        }
        if from_terminal || [Signal::TSTP, Signal::CONT].contains(&signal) {
            // A shell with job control has put another group in the foreground.
            let terminal = self.descriptors.terminal.as_ref().filter(|_| from_terminal);
            let foreground = terminal.and_then(|terminal| rustix::termios::tcgetpgrp(&terminal.master).ok());
            let _ = process::kill_process_group(foreground.unwrap_or(self.task), signal);
        } else if is_ending {
            self.tree.signal(signal, |_| true);
        } else if self.end.is_none() {
            let _ = process::kill_process(self.task, signal);
        }
        Ok(())
    }

    /// Ends every process of the task, since nobody waits for it any more.
    fn abandon(&mut self) {
        let asked = self.asked_to_end.or(self.sent_to_all);
        if self.kill_at.is_none()
            && asked.is_none_or(|(signal, at)| signal != Signal::TERM || at.elapsed() > ABANDONED_TIME)
        {
            self.tree.signal(Signal::TERM, |_| true);
            self.tree.signal(Signal::CONT, |_| true);
        }
        let at = Instant::now() + ABANDONED_TIME;
        self.kill_at = Some(self.kill_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// A task that was asked to end has ended only when all its processes have finished their clean-up.
    fn await_clean_up(&mut self) -> Result<()> {
        let recent = self.asked_to_end.or(self.sent_to_all).filter(|(_, at)| at.elapsed() < self.setup.grace);
        if let Some((signal, at)) = recent.filter(|_| self.has_children && self.kill_at.is_none()) {
            if signal != Signal::TERM {
                // A shell's background jobs ignore SIGINT, and a keystroke reaches only one process group.
                let task = self.task;
                self.tree
                    .signal(Signal::TERM, |it| it.ignores(signal) || signal == Signal::INT && it.group != Some(task));
            }
            self.kill_at = Some(at + self.setup.grace);
        }
        while self.has_children && self.kill_at.is_some() {
            self.await_event(false)?;
        }
        self.kill_at = None;
        Ok(())
    }
}

fn is_mount_point(dir: &Path) -> bool {
    let device = |path: &Path| {
        let info = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
        Some((info.stx_dev_major, info.stx_dev_minor))
    };
    device(dir).is_some_and(|own| dir.parent().and_then(device) != Some(own))
}

/// Makes room for the numbers that [`spawn`] will use. Once there are threads, growing waits for an RCU grace period, which
/// takes several times as long as the rest of a task's start.
fn grow_descriptor_table(any: impl AsFd, start: &Start) {
    let highest = start.descriptors.iter().flat_map(|it| &it.numbers).max().map_or(0, |&number| number);
    let _ = rustix::io::fcntl_dupfd_cloexec(any, highest.saturating_add(4 * start.descriptors.len() as i32 + 16));
}

/// An error that is an [`io::Error`] is that of the program itself.
fn spawn(setup: &LauncherSetup, start: &Start, descriptors: &mut Descriptors) -> Result<Pid> {
    let (program, args) = start.invocation.argv.split_first().context("no command is given")?;
    let mut command = Command::new(program);
    command
        .args(args)
        .env_clear()
        .envs(environment::of_task(setup, start)?)
        .current_dir(&start.invocation.cwd)
        .process_group(0);
    let given = std::mem::take(&mut descriptors.for_task);
    let wanted = || given.iter().flat_map(|(_, numbers)| numbers);
    // The sources move above the wanted numbers, and those are filled, so that `spawn` puts no pipe of its own there.
    let above = wanted().max().map_or(0, |highest| highest + 1);
    let copy =
        |file: &OwnedFd, lowest| rustix::io::fcntl_dupfd_cloexec(file, lowest).map_err(|error| anyhow!("{error}"));
    let moves =
        given.iter().map(|(file, numbers)| Ok((copy(file, above)?, numbers.clone()))).collect::<Result<Vec<_>>>()?;
    let _fillers = wanted().map(|&number| copy(&descriptors.outputs_done, number)).collect::<Result<Vec<_>>>()?;
    let terminal = start.descriptors.iter().position(|it| matches!(it.kind, crate::task_link::Kind::Terminal(..)));
    let (terminal, inherited) = (terminal.map(|at| moves[at].0.as_raw_fd()), start.inherited);
    // SAFETY: the closure makes system calls only, and the descriptors that it replaces are not used again before exec.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(move || {
            for (file, numbers) in &moves {
                if numbers.iter().any(|&number| libc::dup2(file.as_raw_fd(), number) < 0) {
                    return Err(io::Error::last_os_error());
                }
            }
            terminal.map(|terminal| libc::tcsetpgrp(terminal, libc::getpid()));
            inherited.adopt();
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
    match command.spawn() {
        Ok(child) => Ok(Pid::from_child(&child)),
        Err(error) if error.kind() != ErrorKind::WouldBlock && !Path::new(&start.invocation.cwd).join(".").is_dir() => {
            bail!("cannot enter the directory {:?}", start.invocation.cwd)
        }
        Err(error) if is_shell_function(program, start) => {
            Err(error).with_context(|| format!("{program:?} is a function of bash, so start it with `bash -c`"))
        }
        Err(error) => Err(error).with_context(|| format!("cannot run {program:?}")),
    }
}

/// Whether the caller's bash has passed on a function of this name, with `export -f`.
fn is_shell_function(name: &OsStr, start: &Start) -> bool {
    let variable = format!("BASH_FUNC_{}%%", name.display());
    start.env.iter().any(|(name, _)| *name == *variable)
}
