//! Runs a program on one node of a pool without its resident launcher: directly, or as a step or login of its own.

pub mod remote;
mod user_command;

use std::env;
use std::ffi::{CString, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use self::user_command::UserCommand;
use crate::launcher::{self, Route};
use crate::processes::Variable;
use crate::signals::{self, Caught};
use crate::userns::Namespaces;
use crate::{machine, mounts, terminal};

/// A node on which tasks can run, and the way to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub node: String,
    pub route: Route,
    pub mount: OsString,
    /// The process id of its daemon, whose namespaces may be the only ones that have the mount.
    pub pid: u32,
}

/// A program to run on a node. Its paths are those of that node's machine.
#[derive(Serialize, Deserialize)]
pub struct Task {
    pub target: Target,
    pub argv: Vec<OsString>,
    pub cwd: OsString,
    /// These variables are added to the environment that the launcher provides.
    pub env: Vec<(OsString, OsString)>,
    /// These are removed from it.
    pub unset: Vec<OsString>,
}

/// The program could not be started. This is the status that a shell would give for that.
#[derive(Debug)]
pub struct NotStarted(pub u8);

/// A started task.
pub enum Running {
    /// A program that is ended if this process dies.
    Local(Child),
    /// The command of `ifs run`, on this machine.
    Command(Box<UserCommand>),
    /// The srun or ssh that runs it elsewhere, which is ended if this process dies.
    Remote(Child, remote::Handle),
}

impl Target {
    /// Makes a task that runs an `ifs` command on this node.
    pub fn ifs<'a>(&self, args: impl IntoIterator<Item = &'a std::ffi::OsStr>) -> Result<Task> {
        let argv = [machine::own_program()?.into()].into_iter().chain(args.into_iter().map(Into::into)).collect();
        Ok(Task { target: self.clone(), argv, cwd: "/".into(), env: Vec::new(), unset: Vec::new() })
    }
}

impl Task {
    /// Starts the task, with this process's standard input if `input` is set. Call this from the main thread, because
    /// the task is ended when the thread that started it ends.
    pub fn start(self, input: bool) -> Result<Result<Running, NotStarted>> {
        if let Route::Through { launcher, host } = self.target.route.clone() {
            let (child, handle) = remote::start(self, launcher::of(&launcher), host, input)?;
            return Ok(Ok(Running::Remote(child, handle)));
        }
        let mut command = self.command()?;
        if !input {
            command.stdin(std::process::Stdio::null());
        }
        let started = end_with_parent(&mut command, Signal::KILL).spawn();
        Ok(started.map(Running::Local).map_err(|error| self.not_started(&error)))
    }

    /// Works like [`Self::start`], for the command of `ifs run`. All its processes get `grace` to end after a signal.
    pub fn start_command(mut self, run_id: String, grace: Duration) -> Result<Result<Running, NotStarted>> {
        if self.target.route != Route::Here {
            self.env.push((Variable::RUN.into(), run_id.into()));
            return self.start(true);
        }
        let started = UserCommand::spawn(&mut self.command()?, Variable { name: Variable::RUN, value: run_id }, grace);
        Ok(started.map(|command| Running::Command(command.into())).map_err(|error| self.not_started(&error)))
    }

    /// Runs to the end, with signals passed on, and gives the status as a shell would.
    pub fn finish(self, input: bool, signals: &std::sync::mpsc::Receiver<Caught>) -> Result<u8> {
        let mut running = match self.start(input)? {
            Ok(running) => running,
            Err(NotStarted(status)) => return Ok(status),
        };
        loop {
            if let Some(status) = running.status()? {
                return Ok(status);
            }
            running.pass_on(signals.recv()?);
        }
    }

    /// Replaces this process with the task if that is for this machine. Otherwise it stands in for the task until it
    /// ends.
    pub fn exec(self) -> Result<u8> {
        if self.target.route != Route::Here {
            return self.finish(true, &signals::for_child()?);
        }
        let error = self.command()?.exec();
        Ok(self.not_started(&error).0)
    }

    /// Builds the process to start on the target's own machine.
    fn command(&self) -> Result<Command> {
        let (program, args) = self.argv.split_first().context("no command given")?;
        let Target { node, mount, pid, .. } = &self.target;
        let mut seen_cwd = OsString::new();
        let visible = mounts::mounted_at(Path::new(mount)).is_some();
        let namespaces = if visible { None } else { Namespaces::of(*pid).filter(Namespaces::has_other_user) };
        if namespaces.is_some() {
            seen_cwd.push(format!("/proc/{pid}/root"));
        }
        // Without this check, the task would write into the empty folder under the mount point.
        let in_bare_dir = !visible && namespaces.is_none() && Path::new(&self.cwd).starts_with(mount);
        ensure!(!in_bare_dir, "{node}: {mount:?} is not mounted");
        seen_cwd.push(&self.cwd);
        ensure!(Path::new(&seen_cwd).is_dir(), "{node}: cannot enter the directory {:?}", self.cwd);
        let cwd = CString::new(self.cwd.as_bytes())?;
        let mut command = Command::new(program);
        self.unset.iter().for_each(|name| _ = command.env_remove(name));
        command.args(args).envs(self.env.iter().cloned()).env("IFS_MOUNT", mount).env("IFS_NODE", node);
        let given = self.env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        command.env("PWD", &self.cwd).env("PATH", search_path(given.or_else(|| env::var_os("PATH")))?);
        // SAFETY: the closure makes system calls only.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(move || {
                namespaces.as_ref().map_or(Ok(()), Namespaces::enter)?;
                Ok(rustix::process::chdir(cwd.as_c_str())?)
            });
        }
        Ok(command)
    }

    fn not_started(&self, error: &io::Error) -> NotStarted {
        let program = self.argv.first().cloned().unwrap_or_default();
        terminal::note(format_args!("{}: cannot run {program:?}: {error}", self.target.node));
        NotStarted::by(error)
    }
}

impl NotStarted {
    pub fn by(error: &io::Error) -> Self {
        Self(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
    }
}

impl Running {
    /// The status as a shell would give it, once the task has ended.
    pub fn status(&mut self) -> Result<Option<u8>> {
        match self {
            Self::Command(command) => Ok(command.status()?),
            Self::Local(child) | Self::Remote(child, _) => Ok(child.try_wait()?.map(signals::shell_status)),
        }
    }

    /// Its process id, if it runs on this machine.
    pub fn local_pid(&self) -> Option<u32> {
        match self {
            Self::Local(child) => Some(child.id()),
            Self::Command(command) => Some(command.pid().as_raw_nonzero().get() as u32),
            Self::Remote(..) => None,
        }
    }

    pub fn pass_on(&mut self, caught: Caught) {
        match self {
            _ if caught.signal == Signal::CHILD => (),
            Self::Remote(_, handle) => handle.signal(caught.signal),
            Self::Command(command) if signals::ENDING.contains(&caught.signal) => command.ask_to_end(caught),
            _ if caught.from_terminal => (),
            Self::Command(command) => _ = rustix::process::kill_process(command.pid(), caught.signal),
            Self::Local(child) => _ = rustix::process::kill_process(Pid::from_child(child), caught.signal),
        }
    }

    /// Passes the last ending signal on to the Slurm steps that the command has started, which are left out at first.
    pub fn signal_steps(&mut self) {
        if let Self::Command(command) = self {
            command.signal_steps();
        }
    }

    pub fn kill(&mut self) {
        match self {
            Self::Local(child) => _ = child.kill(),
            Self::Command(command) => command.kill(),
            // srun takes its step along on SIGTERM, but not on SIGKILL.
            Self::Remote(launcher, _) => _ = rustix::process::kill_process(Pid::from_child(launcher), Signal::TERM),
        }
    }
}

/// Arranges for the child to get `signal` when the thread that starts it ends.
pub fn end_with_parent(command: &mut Command, signal: Signal) -> &mut Command {
    // SAFETY: the closure makes one system call.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(move || Ok(rustix::process::set_parent_process_death_signal(Some(signal))?))
    }
}

/// Builds a task's PATH, on which `ifs` is this very program.
pub fn search_path(given: Option<OsString>) -> Result<OsString> {
    let (path, own) = (given.unwrap_or_else(|| "/usr/bin:/bin".into()), machine::own_program()?);
    let first = env::split_paths(&path).map(|dir| dir.join("ifs")).find(|file| file.is_file());
    if first.is_some_and(|first| first == own || first.canonicalize().is_ok_and(|real| real == own)) {
        return Ok(path);
    }
    Ok(env::join_paths([folder_with_ifs(&own)?].into_iter().chain(env::split_paths(&path)))?)
}

/// Finds or makes a folder in which `program` goes by the name `ifs`.
fn folder_with_ifs(program: &Path) -> Result<PathBuf> {
    if let Some(folder) = program.parent().filter(|_| program.ends_with("ifs")) {
        return Ok(folder.to_owned());
    }
    let folder = machine::own_links_dir(program)?;
    machine::link_program(program, &folder.join("ifs"))?;
    Ok(folder)
}
