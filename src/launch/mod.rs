//! Starting a pool on many nodes, for `run` and `up`.
//!
//! The command starts a [`supervisor`], which starts a [`node`] on each host through srun, ssh or directly.

mod attachments;
mod children;
pub mod node;
mod plan;
mod protocol;
pub mod remote_pool;
pub mod supervisor;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ifs_proto::control::Launcher;
use parking_lot::Mutex;
use protocol::{Event, Order, Request};
use rustix::process::Signal;

use crate::grace::Grace;
use crate::output::{self, Usage};
use crate::processes::Variable;
use crate::settings::{AbsolutePath, PoolFlags};
use crate::signals::Caught;
use crate::task::Target;
use crate::{json_lines, machine, slurm, ssh};

const MAX_LOCAL_NODES: i64 = 256;
/// Each costs the launching machine one ssh process.
const MAX_SSH_NODES: usize = 1024;

#[derive(clap::Args)]
pub struct LaunchFlags {
    /// Start N nodes on this machine, named n0, n1, ... [default: one on each node of the Slurm job, else one here]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_LOCAL_NODES))]
    local: Option<u32>,
    /// Start a node on each host in FILE, over ssh; a PBS node file will do
    #[arg(long, value_name = "FILE", conflicts_with = "local")]
    hostfile: Option<PathBuf>,
    /// Show this folder read-only in the pool, as NAME or by its own name
    #[arg(long, value_name = "SOURCE[:NAME]")]
    input: Vec<OsString>,
    /// Show this folder in the pool, and write changes back to it
    #[arg(long, value_name = "TARGET[:NAME]")]
    output: Vec<OsString>,
    #[command(flatten)]
    pub pool: PoolFlags,
}

/// A running pool, which ends with this process unless it is released.
pub struct Pool {
    orders: ChildStdin,
    targets: Vec<Target>,
    /// The nodes that have left, and whether by an error.
    gone: Arc<Mutex<HashMap<String, bool>>>,
    /// Whether the nodes were told to end from outside, as by `scancel`.
    is_ending: Arc<AtomicBool>,
    pub grace: Grace,
    /// Closes when the supervisor has cleaned up.
    ended: Receiver<()>,
    attachments: Vec<attachments::Attachment>,
    restored: bool,
}

impl Pool {
    /// Returns when every node is mounted. `run_id` will mark the processes of the command, if there is to be one.
    pub fn start(mut flags: LaunchFlags, run_id: Option<String>) -> Result<Self> {
        let (launcher, hosts) = hosts(&flags)?;
        let attachments = attachments::parse(&flags.input, &flags.output)?;
        flags.pool.settle()?;
        let (restored, generation, grace) = (flags.pool.restore.clone(), flags.pool.generation, flags.pool.grace());
        // Only a command that is started from here can be moved into a user namespace.
        let may_use_userns = run_id.is_some();
        // The supervisor's parent exits at once, so that nothing that signals this process's descendants finds it.
        let mut starter = Command::new(machine::own_program()?);
        starter.args(["internal", "detach"]).current_dir("/").env_remove(Variable::RUN).env_remove(Variable::TASK);
        let mut starter = starter.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (mut orders, events) =
            starter.stdin.take().zip(starter.stdout.take()).context("no pipes to the supervisor")?;
        starter.wait()?;
        let start_dir = AbsolutePath::new(".").ok();
        let request = Request { flags: flags.pool, attachments, launcher, hosts, start_dir, may_use_userns, run_id };
        json_lines::send(&mut orders, &request)?;
        let mut events = BufReader::new(events);
        let targets = loop {
            match json_lines::receive(&mut events)?.context("the launcher died")? {
                Event::Ready(targets) => break targets,
                Event::Failed(error) => bail!(error),
                event => show(&event),
            }
        };
        if let Some(dir) = &restored {
            let which = generation.map(|number| format!(", generation {number}")).unwrap_or_default();
            output::note(format_args!("resumed from the checkpoint in {}{which}", dir.display()));
        }
        let (alive, ended) = mpsc::channel();
        let gone = Arc::<Mutex<HashMap<_, _>>>::default();
        let is_ending = Arc::new(AtomicBool::new(false));
        let (record, ending) = (gone.clone(), is_ending.clone());
        thread::spawn(move || {
            while let Ok(Some(event)) = json_lines::receive(&mut events) {
                show(&event);
                match event {
                    Event::Gone { node, error } => _ = record.lock().insert(node, error.is_some()),
                    // To this process, the end of its nodes is the same as a SIGTERM of its own.
                    Event::Ending if !ending.swap(true, Relaxed) => {
                        _ = rustix::process::kill_process(rustix::process::getpid(), Signal::TERM);
                    }
                    _ => (),
                }
            }
            drop(alive);
        });
        Ok(Self {
            orders,
            targets,
            gone,
            is_ending,
            grace,
            ended,
            attachments: request.attachments,
            restored: restored.is_some(),
        })
    }

    /// Attaches `--input` and `--output`. Failure has been reported by the time this returns false.
    pub fn attach(&self, signals: &Receiver<Caught>) -> Result<bool> {
        let entry_node = self.entry_node().context("every node has left")?;
        for attachment in &self.attachments {
            let path = Path::new(&entry_node.mount).join(&attachment.name);
            let flags = [("attach", true), ("--write-back", attachment.write_back), ("--if-missing", self.restored)];
            let flags = flags.into_iter().filter(|(_, wanted)| *wanted).map(|(flag, _)| OsStr::new(flag));
            if entry_node.ifs(flags.chain([attachment.folder.as_os_str(), path.as_os_str()]))?.finish(false, signals)?
                != 0
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The nearest node that is still there.
    pub fn entry_node(&self) -> Option<&Target> {
        let gone = self.gone.lock();
        self.targets.iter().find(|target| !gone.contains_key(&target.node))
    }

    /// Whether the nodes were told to end. They then save by themselves once the command has ended.
    pub fn is_ending(&self) -> bool {
        self.is_ending.load(Relaxed)
    }

    /// Has the supervisor end the command if this process dies. A supervisor that cannot be told has died, as its events show.
    pub fn guard_command(&mut self, local_pid: Option<u32>) {
        let _ = json_lines::send(&mut self.orders, &Order::CommandStarted(local_pid));
    }

    pub fn stop_guarding(&mut self) {
        let _ = json_lines::send(&mut self.orders, &Order::CommandEnded);
    }

    pub fn node_count(&self) -> usize {
        self.targets.len()
    }

    /// Whether the pool has ended and been cleaned up within this time.
    pub fn ends_within(&self, time: Duration) -> bool {
        self.ended.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    /// Lets the pool outlive this process.
    pub fn release(mut self) -> Result<()> {
        Ok(json_lines::send(&mut self.orders, &Order::Release)?)
    }

    /// Has the nodes save and leave, however long that takes. True if they all did so.
    pub fn end_by_itself(self) -> bool {
        drop(self.orders);
        let _ = self.ended.recv();
        !self.gone.lock().values().any(|&failed| failed)
    }

    /// Has the nodes save what they can and leave, and waits a while for that.
    pub fn end(self) {
        drop(self.orders);
        let _ = self.ended.recv_timeout(Duration::from_secs(30));
    }
}

fn show(event: &Event) {
    match event {
        Event::Log(line) => _ = writeln!(io::stderr(), "{}", output::text(line)),
        Event::Gone { node, error: Some(error) } => output::note(format_args!("{node}: {error}")),
        _ => (),
    }
}

fn hosts(flags: &LaunchFlags) -> Result<(Launcher, Vec<String>)> {
    if let Some(file) = &flags.hostfile {
        let hosts = ssh::read_hostfile(file)?;
        ensure!(hosts.len() <= MAX_SSH_NODES, Usage(format!("{file:?} names more than {MAX_SSH_NODES} hosts")));
        return Ok((Launcher::Ssh, hosts));
    }
    match slurm::job().filter(|_| flags.local.is_none()) {
        Some(job) => Ok((Launcher::Slurm { job }, slurm::nodes()?)),
        None => Ok((Launcher::Local, (0..flags.local.unwrap_or(1)).map(|index| format!("n{index}")).collect())),
    }
}
