//! A launched daemon. It answers the keeper's survey, serves, and saves what it can when the job ends under it.
//!
//! That last part cannot be left to `ifs run`: Slurm signals only a step's own tasks, and kills the rest unwarned.

use std::io;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, Launcher};
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;

use super::protocol::{Abort, Hello, News, Plan, Report, Survey};
use crate::settings::{PoolFlags, Seat, folders, network};
use crate::{machine, namespace, pool, signals, ssh, unattended, wire};

/// A global file system that hangs must not keep an abandoned daemon for ever.
const MAX_SAVE_TIME: Duration = Duration::from_secs(1800);
const MAX_ERROR_CHARS: usize = 600;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Aborted,
    KeeperGone,
    Terminated,
}

/// `host` is absent under Slurm, where one command starts every node.
pub fn run(host: Option<String>) -> Result<()> {
    let host = host.or_else(|| env::var("SLURMD_NODENAME").ok()).context("this node has no name")?;
    report_end(ssh::host_of(&host), serve(&host).err());
    Ok(())
}

fn report(node: &str, news: News) {
    let _ = wire::send(io::stdout(), &Report { node: node.into(), news });
}

fn report_end(node: &str, error: Option<anyhow::Error>) {
    // Whoever shows the error puts the node's name before it.
    let brief = |line: String| line.trim_start_matches(&format!("{node}: ")).chars().take(MAX_ERROR_CHARS).collect();
    report(node, News::Gone { error: error.map(|error| brief(format!("{error:#}"))) });
}

fn serve(host: &str) -> Result<()> {
    let name = ssh::host_of(host);
    let survey: Survey = wire::receive(&mut io::stdin().lock())?.context("the launcher has gone")?;
    let secluded = survey.may_use_namespace && namespace::is_needed();
    if secluded {
        namespace::create()?;
    }
    // Programs that the daemon runs must not inherit what the keeper handed down.
    let _ = namespace::hand_down_right_to_mount(false);
    let claims: Vec<_> = survey.mounts.iter().map(|point| folders::claim(point)).collect();
    let hello = Hello {
        pid: std::process::id(),
        mount_namespace: machine::namespace_id("mnt"),
        net_namespace: machine::namespace_id("net"),
        secluded,
        addresses: network::candidates(survey.flags.interface.as_deref())?,
        mounts: claims.iter().map(Option::is_some).collect(),
        pool_dirs: survey.pool_dirs.iter().map(|dir| machine::is_writable(dir)).collect(),
    };
    report(name, News::Hello(hello));
    let plan: Plan = wire::receive(&mut io::stdin().lock())?.context("the start was called off")?;
    let _claim = claims.into_iter().zip(&survey.mounts).find(|(_, point)| **point == plan.mount);
    let place = plan.places.get(name).context("the launcher does not know this node")?;
    if let Some(user_dir) = plan.side_mounts.parent().filter(|dir| plan.mount_of(name).starts_with(dir)) {
        machine::make_own_dir(user_dir)?;
    }
    let mut flags = survey.flags;
    if survey.launcher == Launcher::Ssh {
        flags.labels.push(format!("{}{host}", ssh::LABEL));
    }
    let config = flags.config(Seat {
        name: name.into(),
        pool_dir: plan.pool_dir.to_path_buf(),
        mount: plan.mount_of(name),
        listen: place.listen,
        expect: plan.places.len() as u32,
        sharers: place.sharers,
        launcher: survey.launcher,
    })?;
    unattended::start(&flags, name, &config.mount);
    let life = Arc::new(Life { name: name.into(), flags, mount: OnceLock::new(), last_out: OnceLock::new() });
    life.watch(&config.mount)?;
    let served = ifs_fuse::serve(ifs_daemon::Config { stop_on_sigterm: false, ..config });
    // The keeper would do this, but it may have been killed with the job.
    if life.last_out.get().is_some() && life.flags.pool.is_none() {
        let _ = fs::remove_dir_all(&plan.pool_dir);
    }
    served
}

struct Life {
    name: String,
    flags: PoolFlags,
    mount: OnceLock<Mount>,
    /// Set if this node is the one that closes the pool.
    last_out: OnceLock<()>,
}

impl Life {
    fn watch(self: &Arc<Self>, point: &Path) -> Result<()> {
        let (on_input, endings) = mpsc::channel();
        let on_signal = on_input.clone();
        signals::on(&[Signal::TERM], move |_| _ = on_signal.send(Ending::Terminated))?;
        thread::spawn(move || match wire::receive(&mut io::stdin().lock()) {
            Ok(Some(Abort)) => on_input.send(Ending::Aborted),
            _ => on_input.send(Ending::KeeperGone),
        });
        let (life, point) = (self.clone(), point.to_owned());
        thread::spawn(move || {
            life.mount.get_or_init(|| unattended::await_own_mount(&point));
            report(&life.name, News::Mounted);
        });
        let life = self.clone();
        thread::spawn(move || {
            let ending = endings.recv().unwrap_or(Ending::KeeperGone);
            if let Some(mount) = life.mount.get().filter(|_| ending != Ending::Aborted) {
                thread::spawn(|| stop_after(MAX_SAVE_TIME));
                if let Err(error) = life.wind_down(mount, ending, &endings) {
                    report_end(&life.name, Some(error.context("ended without saving")));
                }
            }
            stop_after(Duration::ZERO);
        });
        Ok(())
    }

    fn wind_down(&self, mount: &Mount, ending: Ending, later: &Receiver<Ending>) -> Result<()> {
        // SIGKILL may follow at any moment, so the mount goes first. The descriptor keeps the daemon serving.
        let _root = rustix::fs::open(mount.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let _ = machine::detach_mount(mount.path());
        let in_batch_job = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].iter().any(|name| env::var_os(name).is_some());
        let pool_ends = ending == Ending::KeeperGone
            || in_batch_job
            || later.recv_timeout(Duration::from_millis(200)) == Ok(Ending::KeeperGone);
        let mut client = Client::connect(mount.clone())?;
        if !pool_ends {
            return pool::flush(&mut client, Vec::new());
        }
        // The first live node saves and stops the pool. The others stay for it, ready to take its place.
        let mut rank = unattended::rank(&client.status()?, &self.name);
        while rank > 0 {
            thread::sleep(Duration::from_secs(2) * rank.min(30));
            let Ok(status) = client.status() else { return Ok(()) };
            rank = unattended::rank(&status, &self.name);
        }
        self.last_out.get_or_init(|| ());
        let saved = self.flags.checkpoint.as_ref().map(|dir| unattended::save(&mut client, dir)).transpose();
        let flushed = pool::flush(&mut client, Vec::new());
        if let Err(error) = saved.and(flushed) {
            report_end(&self.name, Some(error.context("the pool ended without saving")));
        }
        let _ = client.call::<()>(&Command::Stop);
        Ok(())
    }
}

/// Ends the daemon in this process, again and again in case it is not listening yet.
fn stop_after(delay: Duration) -> ! {
    thread::sleep(delay);
    loop {
        let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::INT);
        thread::sleep(Duration::from_secs(1));
    }
}
