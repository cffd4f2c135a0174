//! A daemon in this process: it serves, and when it is told to end it shuts down in order.
//!
//! It first keeps its mount while the job cleans up. Then it leaves the mount table, so that a SIGKILL leaves no dead
//! mount, and looks at the other nodes. If they are all ending, the first of them saves the pool and stops it. This
//! cannot be left to `ifs run`, because Slurm signals only a step's own tasks and kills the rest without warning.

use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ifs_client::{Client, Mount};
use ifs_daemon::Config;
use ifs_proto::control::{Command, Identity, NodeState, NodeStatus, PoolStatus};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::auto_checkpoint;
use crate::grace::Grace;
use crate::processes::{POLL, Process, Variable};
use crate::saving::{self, Deadline, LastSave};
use crate::{launcher, machine, mounts, signals};

/// A global file system that hangs must not keep an abandoned daemon for ever.
const MAX_SAVE_TIME: Duration = Duration::from_secs(1800);
/// How long after this node the others may get the same signal: on one machine, and from a batch system.
const SIGNAL_SPREAD: Duration = Duration::from_millis(200);
const BATCH_SIGNAL_SPREAD: Duration = Duration::from_secs(10);
/// By then a node that does not answer has been declared dead, if the pool has a majority.
const FAILOVER_TIME: Duration = Duration::from_secs(10);
/// How long to wait before looking again at a mount that is listed before its daemon answers.
const LOOK_AGAIN: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Why a daemon ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The start was called off, so there is nothing to save.
    Aborted,
    /// The launcher has hung up, or only this node's connection to it has dropped.
    Abandoned,
    Signalled,
}

/// The job that a daemon serves.
pub struct Job {
    pub grace: Grace,
    /// Marks the processes of the command, if `ifs run` started the pool. Its launcher hangs up when that has ended.
    pub run_id: Option<String>,
    /// Whether a scheduler will end it, whose signals reach the nodes at different times.
    pub is_batch: bool,
}

pub struct Daemon {
    config: Config,
    job: Job,
    stop: ifs_daemon::Stop,
    mount: OnceLock<Mount>,
    signalled_at: OnceLock<Instant>,
    failure: OnceLock<String>,
    /// Set if this node is the one that closes the pool.
    is_closer: OnceLock<()>,
}

impl Daemon {
    /// `on_mounted` runs once the mount is up, and `on_signal` at each signal that ends the daemon. The sender that is
    /// returned ends it too.
    pub fn begin(
        config: Config,
        job: Job,
        on_mounted: impl FnOnce(&Mount) + Send + 'static,
        on_signal: impl Fn() + Send + 'static,
    ) -> Result<(Arc<Self>, Sender<Cause>)> {
        // Each task that waits or runs takes a descriptor.
        machine::raise_descriptor_limit();
        let (stop, mount, signalled_at, failure, is_closer) = Default::default();
        let daemon = Arc::new(Self { config, job, stop, mount, signalled_at, failure, is_closer });
        let (sender, causes) = mpsc::channel();
        let (signalled, forward, watcher, ender) = (daemon.clone(), sender.clone(), daemon.clone(), daemon.clone());
        signals::on(&signals::ENDING, move |_| {
            signalled.signalled_at.get_or_init(Instant::now);
            let _ = forward.send(Cause::Signalled);
            on_signal();
        })?;
        signals::on(&signals::FOR_TASKS, drop)?;
        thread::spawn(move || {
            on_mounted(watcher.mount.get_or_init(|| await_own_mount(&watcher.config.mount)));
        });
        thread::spawn(move || {
            let cause = causes.recv().unwrap_or(Cause::Abandoned);
            let mount = ender.mount.get().cloned().or_else(|| own_mount(&ender.config.mount));
            if let Some(mount) = mount.filter(|_| cause != Cause::Aborted)
                && let Err(error) = ender.shut_down(mount, cause, &causes)
            {
                ender.fail(&error);
            }
            ender.stop.now();
        });
        Ok((daemon, sender))
    }

    pub fn serve(&self) -> Result<()> {
        ifs_daemon::serve::<ifs_fuse::Mounted>(self.config.clone(), &self.stop)?;
        self.failure.get().map_or(Ok(()), |cause| Err(anyhow!("{}: ended without saving: {cause}", self.config.name)))
    }

    pub fn closed_the_pool(&self) -> bool {
        self.is_closer.get().is_some()
    }

    fn fail(&self, error: &anyhow::Error) {
        self.failure.get_or_init(|| format!("{error:#}"));
    }

    fn shut_down(self: &Arc<Self>, mount: Mount, cause: Cause, later: &Receiver<Cause>) -> Result<()> {
        let begun = Instant::now();
        let mut client = Client::connect(mount.clone())?;
        // From here on, a call fails if `ifs down` or another node has saved and stopped the pool meanwhile.
        let Ok(()) = client.query(&Command::AnnounceEnding) else { return Ok(()) };
        self.await_job(&mount, cause, later, begun + self.job.grace.for_job);
        // The descriptor keeps the daemon serving the files that are still open.
        let _root = rustix::fs::open(mount.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        if mounts::mounted_at(mount.path()).as_ref() == Some(&mount) {
            let _ = machine::detach_mount(mount.path());
        }
        let Ok((pool_ends, nodes)) = self.await_others(&mut client, begun) else { return Ok(()) };
        let daemon = self.clone();
        thread::spawn(move || {
            thread::sleep(MAX_SAVE_TIME);
            daemon.fail(&anyhow!("it took more than {}", humantime::format_duration(MAX_SAVE_TIME)));
            daemon.stop.now();
        });
        if pool_ends && !self.await_turn(&mut client) {
            return Ok(());
        }
        // A flush waits for dead nodes, which is not worth it unless something is known to be unsaved.
        let reports = || nodes.iter().filter(|node| node.state != NodeState::Down).map(|node| node.report.as_ref());
        let outputs = reports().all(|report| report.is_some()) || reports().flatten().any(|it| it.unsaved_files > 0);
        let deadline = self.signalled_at.get().map(|&at| Deadline {
            at: at + self.job.grace.for_saving,
            is_firm: launcher::of(&self.config.launcher).is_job_ending(),
        });
        let checkpoint = self.config.checkpoint.as_deref().filter(|_| pool_ends);
        let save = LastSave { outputs, checkpoint, deadline, stops_anyway: true };
        if pool_ends {
            self.close_pool(&mut client, &save);
            return Ok(());
        }
        save.run(&mount).map(drop)
    }

    /// Waits until the job's processes on this machine have ended, so that they can clean up on a live mount.
    fn await_job(&self, mount: &Mount, cause: Cause, later: &Receiver<Cause>, end: Instant) {
        // The command of `ifs run` may yet start tasks here, so an idle node waits for the launcher to hang up. In a
        // batch job that is ending no task can start, and srun may be killed without its tasks being told.
        let job_marker = launcher::of(&self.config.launcher).job_marker();
        let mut command_runs = self.job.run_id.is_some() && cause != Cause::Abandoned && job_marker.is_none();
        let marker = self.job.run_id.clone().map(|value| Variable { name: Variable::RUN, value }).or(job_marker);
        let is_user = |process: Process| {
            let is_marked = marker.as_ref().is_some_and(|marker| process.has_variable(marker));
            (is_marked || process.uses(mount.path())) && !process.is_ifs() && process.name != "srun"
        };
        while Instant::now() < end && (command_runs || Process::all().any(is_user)) {
            match later.recv_timeout(POLL) {
                Ok(Cause::Abandoned) => command_runs = false,
                Ok(_) | Err(RecvTimeoutError::Timeout) => (),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Says whether the whole pool is ending. A node that was not signalled serves the others for as long as they go on.
    fn await_others(&self, client: &mut Client, begun: Instant) -> Result<(bool, Vec<NodeStatus>)> {
        let (unmounted, spread) = (Instant::now(), if self.job.is_batch { BATCH_SIGNAL_SPREAD } else { SIGNAL_SPREAD });
        loop {
            let PoolStatus { nodes, .. } = client.query(&Command::Status)?;
            let live = || nodes.iter().filter(|node| node.state != NodeState::Down).map(|node| node.report.as_ref());
            let is_silent = live().any(|report| report.is_none()) && begun.elapsed() < FAILOVER_TIME;
            let goes_on = is_silent || live().flatten().any(|report| report.mounted && !report.ending);
            let has_time = begun.elapsed() < self.job.grace.for_job + SIGNAL_SPREAD;
            let cleans_up = has_time && live().flatten().any(|report| report.mounted && report.ending);
            if !goes_on && !cleans_up {
                return Ok((true, nodes));
            }
            let signalled_at = self.signalled_at.get();
            if goes_on && signalled_at.is_some() && unmounted.elapsed() > spread {
                return Ok((false, nodes));
            }
            // A status asks every node, so it is asked for less and less often, unless SIGKILL may be near.
            let pause = (unmounted.elapsed() / 2).clamp(SIGNAL_SPREAD / 4, FAILOVER_TIME);
            let next = Instant::now() + if signalled_at.is_some() { pause.min(2 * SIGNAL_SPREAD) } else { pause };
            while Instant::now() < next && self.signalled_at.get() == signalled_at {
                thread::sleep(SIGNAL_SPREAD / 4);
            }
        }
    }

    /// The first live node closes the pool, and the others stay ready to take its place. False once it has stopped.
    fn await_turn(&self, client: &mut Client) -> bool {
        while let Ok(status) = client.status() {
            match auto_checkpoint::rank(&status, &self.config.name) {
                0 => return true,
                rank => thread::sleep(Duration::from_secs(2) * rank.min(30)),
            }
        }
        false
    }

    fn close_pool(&self, client: &mut Client, save: &LastSave) {
        self.is_closer.get_or_init(|| ());
        let saved = save.run(client.mount());
        if save.outputs && !matches!(saved, Ok(Some(_))) {
            saving::warn_of_dropped_files(client.mount(), save.deadline);
        }
        match saved {
            Err(error) => self.fail(&error),
            Ok(checkpoint) if self.job.run_id.is_some() => {
                if let Ok(PoolStatus { nodes, .. }) = client.query(&Command::Status) {
                    saving::summarise(&nodes, checkpoint.as_ref());
                }
            }
            Ok(_) => (),
        }
        let _ = client.call::<()>(&Command::Stop);
    }
}

/// The mount at `point`, if this process serves it.
fn own_mount(point: &Path) -> Option<Mount> {
    let mount = mounts::mounted_at(point)?;
    let identity: Identity = Client::connect(mount.clone()).ok()?.query(&Command::Identify).ok()?;
    (identity.pid == std::process::id()).then_some(mount)
}

fn await_own_mount(point: &Path) -> Mount {
    // The kernel flags the table when it changes. Reading it over and over would starve the daemons that are joining.
    let table = File::open(Mount::TABLE).ok();
    loop {
        if let Some(mount) = own_mount(point) {
            return mount;
        }
        let mut change = Vec::from_iter(table.iter().map(|table| PollFd::new(table, PollFlags::PRI)));
        let _ = poll(&mut change, Some(&LOOK_AGAIN));
    }
}
