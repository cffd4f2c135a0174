//! A daemon's life in this process: it serves, and when told to end it first saves what it can.
//!
//! That cannot be left to `ifs run`: Slurm signals only a step's own tasks, and kills the rest unwarned. Nodes agree
//! that the whole pool is ending by seeing that none of them is mounted any more.

use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, anyhow};
use ifs_client::{Client, Mount};
use ifs_daemon::Config;
use ifs_proto::control::{Command, Identity, NodeState, NodeStatus, PoolStatus};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use crate::{machine, pool, signals, unattended};

/// A global file system that hangs must not keep an abandoned daemon for ever.
const MAX_SAVE_TIME: Duration = Duration::from_secs(1800);
/// How long after this node the others may get the same signal: on one machine, and from a batch system.
const SIGNAL_SPREAD: Duration = Duration::from_millis(200);
const BATCH_SIGNAL_SPREAD: Duration = Duration::from_secs(10);
/// By then a node that does not answer has been declared dead, if the pool has a majority.
const FAILOVER_TIME: Duration = Duration::from_secs(10);
/// For a mount that is listed before its daemon answers.
const LOOK_AGAIN: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The start was called off, so there is nothing to save.
    Aborted,
    /// The launcher has gone, or only this node's connection to it.
    Abandoned,
    Signalled,
}

pub struct Life {
    config: Config,
    stop: ifs_fuse::Stop,
    mount: OnceLock<Mount>,
    failure: OnceLock<String>,
    /// Set if this node is the one that closes the pool.
    last_out: OnceLock<()>,
}

impl Life {
    /// `on_mounted` runs once the mount is up. Signals end the daemon, and so does the sender.
    pub fn begin(
        config: Config,
        on_mounted: impl FnOnce(&Mount) + Send + 'static,
    ) -> Result<(Arc<Self>, Sender<Ending>)> {
        let (stop, mount, failure, last_out) = Default::default();
        let (life, (sender, endings)) = (Arc::new(Self { config, stop, mount, failure, last_out }), mpsc::channel());
        let (on_signal, watcher, ender) = (sender.clone(), life.clone(), life.clone());
        signals::on(&signals::ENDING, move |_| _ = on_signal.send(Ending::Signalled))?;
        signals::on(&signals::FOR_TASKS, drop)?;
        thread::spawn(move || {
            on_mounted(watcher.mount.get_or_init(|| await_own_mount(&watcher.config.mount)));
        });
        thread::spawn(move || {
            let ending = endings.recv().unwrap_or(Ending::Abandoned);
            let mount = ender.mount.get().cloned().or_else(|| own_mount(&ender.config.mount));
            if let Some(mount) = mount.filter(|_| ending != Ending::Aborted)
                && let Err(error) = ender.wind_down(mount, ending, &endings)
            {
                ender.fail(&error);
            }
            ender.stop.now();
        });
        Ok((life, sender))
    }

    pub fn serve(&self) -> Result<()> {
        ifs_fuse::serve(self.config.clone(), &self.stop)?;
        self.failure.get().map_or(Ok(()), |cause| Err(anyhow!("{}: ended without saving: {cause}", self.config.name)))
    }

    pub fn closed_the_pool(&self) -> bool {
        self.last_out.get().is_some()
    }

    fn fail(&self, error: &anyhow::Error) {
        self.failure.get_or_init(|| format!("{error:#}"));
    }

    fn wind_down(self: &Arc<Self>, mount: Mount, ending: Ending, later: &Receiver<Ending>) -> Result<()> {
        // SIGKILL may follow at any moment, so the mount goes first. The descriptor keeps the daemon serving.
        let _root = rustix::fs::open(mount.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        if pool::mounted_at(mount.path()).as_ref() == Some(&mount) {
            let _ = machine::detach_mount(mount.path());
        }
        let mut client = Client::connect(mount)?;
        // Another node may have saved and stopped the pool meanwhile.
        let Ok((pool_ends, nodes)) = await_others(&mut client, ending, later) else { return Ok(()) };
        let life = self.clone();
        thread::spawn(move || {
            thread::sleep(MAX_SAVE_TIME);
            life.fail(&anyhow!("it took more than {}", humantime::format_duration(MAX_SAVE_TIME)));
            life.stop.now();
        });
        // A flush waits for dead nodes, which is not worth it unless something is known to be unsaved.
        let reports = || nodes.iter().filter(|node| node.state != NodeState::Down).map(|node| node.report.as_ref());
        let flush = reports().all(|report| report.is_some()) || reports().flatten().any(|it| it.unsaved_files > 0);
        match (pool_ends, flush) {
            (true, _) => self.close_pool(&mut client, flush),
            (false, true) => pool::flush(&mut client, Vec::new()),
            (false, false) => Ok(()),
        }
    }

    /// The first live node saves and stops the pool. The others stay for it, ready to take its place.
    fn close_pool(&self, client: &mut Client, flush: bool) -> Result<()> {
        loop {
            let Ok(status) = client.status() else { return Ok(()) };
            match unattended::rank(&status, &self.config.name) {
                0 => break,
                rank => thread::sleep(Duration::from_secs(2) * rank.min(30)),
            }
        }
        self.last_out.get_or_init(|| ());
        let saved = self.config.checkpoint.as_ref().map(|dir| unattended::save(client, dir)).transpose();
        let flushed = if flush { pool::flush(client, Vec::new()) } else { Ok(()) };
        if let Err(error) = saved.and(flushed) {
            self.fail(&error);
        }
        let _ = client.call::<()>(&Command::Stop);
        Ok(())
    }
}

/// The mount at `point`, if this process serves it.
fn own_mount(point: &Path) -> Option<Mount> {
    let mount = pool::mounted_at(point)?;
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

/// Whether the other nodes are ending too. One that was merely abandoned serves them for as long as they go on.
fn await_others(client: &mut Client, mut ending: Ending, later: &Receiver<Ending>) -> Result<(bool, Vec<NodeStatus>)> {
    let in_batch_job = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].iter().any(|name| env::var_os(name).is_some());
    let (begun, spread) = (Instant::now(), if in_batch_job { BATCH_SIGNAL_SPREAD } else { SIGNAL_SPREAD });
    loop {
        let PoolStatus { nodes, .. } = client.query(&Command::Status)?;
        let goes_on = |node: &NodeStatus| {
            node.state != NodeState::Down
                && node.report.as_ref().map_or(begun.elapsed() < FAILOVER_TIME, |report| report.mounted)
        };
        let pool_ends = !nodes.iter().any(goes_on);
        if pool_ends || ending == Ending::Signalled && begun.elapsed() > spread {
            return Ok((pool_ends, nodes));
        }
        // A status asks every node, so it is asked for less and less often.
        match later.recv_timeout(begun.elapsed().clamp(SIGNAL_SPREAD / 4, FAILOVER_TIME)) {
            Ok(next) => ending = next,
            Err(RecvTimeoutError::Timeout) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
