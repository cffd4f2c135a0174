//! A user's command on this machine. A signal that asks it to end reaches each of its processes once, and it counts as
//! ended only when they have all finished their clean-up.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::processes::{Process, ProcessTree, Variable};
use crate::signals::{self, Caught};

/// How far apart two processes may get a signal that was sent to both.
const SIGNAL_SPREAD: Duration = Duration::from_millis(250);
/// The same signal within this time is a copy: `timeout`, for one, signals its child and then the whole group.
const COPY_TIME: Duration = Duration::from_secs(1);

pub struct UserCommand {
    child: Child,
    tree: ProcessTree,
    /// How long its processes get to end after a signal.
    grace: Duration,
    in_own_group: Witness,
    in_other_group: Witness,
    /// The latest signal that asked it to end, and when that came.
    asked_to_end: Option<(Caught, Instant)>,
    /// The signal that its `srun` processes have not been sent yet.
    owed_to_steps: Option<Signal>,
    /// Set once the command itself has exited and only its descendants are awaited.
    is_lingering: bool,
}

impl UserCommand {
    pub fn spawn(command: &mut Command, marker: Variable, grace: Duration) -> io::Result<Self> {
        let (in_own_group, in_other_group) = (Witness::new(false), Witness::new(true));
        let child = command.env(marker.name, &marker.value).spawn()?;
        let tree = ProcessTree::new(Some(child.id()), marker);
        let (asked_to_end, owed_to_steps) = (None, None);
        Ok(Self { child, tree, grace, in_own_group, in_other_group, asked_to_end, owed_to_steps, is_lingering: false })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Passes one of [`signals::ENDING`] on to the processes that have not had it from its sender.
    ///
    /// `srun` is left out until [`Self::signal_steps`], because it answers the signal by killing its step outright.
    pub fn ask_to_end(&mut self, caught: Caught) {
        let signal = caught.signal;
        if self.asked_to_end.is_some_and(|(last, at)| last.signal == signal && at.elapsed() < COPY_TIME) {
            return;
        }
        self.asked_to_end = Some((caught, Instant::now()));
        thread::sleep(SIGNAL_SPREAD);
        let (group_has_it, all_have_it) = (self.in_own_group.died_of(signal), self.in_other_group.died_of(signal));
        if !all_have_it && !is_keystroke(caught) {
            let lacks_it = |member: &Process| !group_has_it || member.group != Some(rustix::process::getpgrp());
            self.tree.signal(signal, |member| member.name != "srun" && lacks_it(member));
            self.owed_to_steps = (!group_has_it).then_some(signal);
        }
    }

    /// Completes [`Self::ask_to_end`], for when Slurm has not signalled the command's steps itself.
    pub fn signal_steps(&mut self) {
        if let Some(signal) = self.owed_to_steps.take() {
            self.tree.signal(signal, |member| member.name == "srun");
        }
    }

    /// The status as a shell would give it, once the command has ended.
    pub fn status(&mut self) -> io::Result<Option<u8>> {
        self.in_own_group.outlast_other_signals();
        self.in_other_group.outlast_other_signals();
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        match self.asked_to_end.filter(|(_, at)| at.elapsed() < self.grace) {
            Some((caught, _)) if !self.tree.has_ended() => {
                if !std::mem::replace(&mut self.is_lingering, true) && caught.signal != Signal::TERM {
                    // A shell's background jobs ignore SIGINT, and a keystroke reaches only one process group.
                    let is_elsewhere = |member: &Process| member.group != Some(rustix::process::getpgrp());
                    let missed_it =
                        |it: &Process| it.ignores(caught.signal) || is_keystroke(caught) && is_elsewhere(it);
                    self.tree.signal(Signal::TERM, missed_it);
                }
                return Ok(None);
            }
            None if self.is_lingering => self.kill(),
            _ => (),
        }
        Ok(Some(signals::shell_status(status)))
    }

    pub fn kill(&mut self) {
        self.tree.kill();
    }

    /// Sends SIGTERM, and kills what has not ended in time. If the command was asked to end before, it is killed now.
    pub fn terminate(&mut self) {
        if self.asked_to_end.is_some() { self.kill() } else { self.tree.terminate(self.grace) }
    }
}

/// Ctrl-C is for the terminal's foreground group alone, which may well go on afterwards.
fn is_keystroke(caught: Caught) -> bool {
    caught.from_terminal && caught.signal == Signal::INT
}

/// An idle child that any signal ends. If a signal has ended it, that signal was not sent to this process alone.
struct Witness {
    child: Option<Child>,
    in_other_group: bool,
}

impl Witness {
    fn new(in_other_group: bool) -> Self {
        // It is another program than ifs, so that a signal sent to every ifs process does not reach it.
        let mut idle = Command::new("cat");
        idle.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        idle.env_remove(Variable::RUN).env_remove(Variable::TASK);
        if in_other_group {
            idle.process_group(0);
        }
        Self { child: idle.spawn().ok(), in_other_group }
    }

    fn cause_of_death(&mut self) -> Option<Signal> {
        Signal::from_named_raw(self.child.as_mut()?.try_wait().ok()??.signal()?)
    }

    /// A witness that has died is replaced, ready for the next signal.
    fn died_of(&mut self, signal: Signal) -> bool {
        let cause = self.cause_of_death();
        if cause.is_some() {
            *self = Self::new(self.in_other_group);
        }
        cause == Some(signal)
    }

    /// Replaces a witness that died of a signal that will not be asked about, such as a warning of the time limit.
    fn outlast_other_signals(&mut self) {
        if self.cause_of_death().is_some_and(|signal| !signals::ENDING.contains(&signal)) {
            *self = Self::new(self.in_other_group);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
