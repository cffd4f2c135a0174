//! Conducts `ifs run`: starts a pool, runs the user's command in it, passes signals on, and then saves and stops.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::launcher::{self, Route};
use crate::pool::{Launch, Pool};
use crate::processes::{POLL, Variable};
use crate::settings::AbsolutePath;
use crate::signals::{self, Caught};
use crate::task::{NotStarted, Target, Task};
use crate::terminal::{self, text};
use crate::{exec, machine, mounts, remote_pool, stop};

/// After SIGTERM, a first checkpoint waits this long for the command to end.
const SAVE_AFTER: Duration = Duration::from_secs(2);
/// By this long after a signal, the nodes have said whether Slurm is ending the whole job.
const NODES_HEARD_AFTER: Duration = Duration::from_secs(2);
/// After this many tries of `ifs down` that find no mount, the nodes are left to save by themselves.
const MAX_UNREACHED: u32 = 6;
const CLEAN_UP_TIME: Duration = Duration::from_secs(30);

pub struct Options {
    /// The pool stops even if its outputs cannot be saved.
    pub force: bool,
    /// Where the report's page is written at the end.
    pub report: Option<AbsolutePath>,
    /// Nodes that have been idle for this long leave the job.
    pub release_idle: Option<Duration>,
}

/// Gives the status to exit with.
pub fn run(launch: Launch, command: Vec<OsString>, Options { force, report, release_idle }: Options) -> Result<u8> {
    if let Some(file) = &report {
        let is_usable = !file.is_dir() && file.parent().is_some_and(machine::is_writable);
        ensure!(is_usable, "cannot write --report {:?}; name a file in a folder that you can write to", &**file);
    }
    let least_nodes = launch.settings.replicas.most().to_string();
    let (checkpoint, run_id) = (launch.settings.checkpoint.clone(), Variable::unique_value());
    let has_binds = !launch.settings.binds.is_empty();
    let drops_scratch = checkpoint.is_none() && launch.attachments.iter().any(|it| !it.scratch.is_empty());
    let has_steps = launcher::of(&launch.launcher).job_marker().is_some();
    let pool = Pool::start(launch, Some(run_id.clone()))?;
    let mut run = Run { pool, signals: signals::for_child()?, terminated: None, report };
    if !run.pool.attach(&run.signals)? || run.pool.is_ending() {
        run.pool.end();
        return Ok(1);
    }
    let entry_node = run.pool.entry_node().context("every node has left")?;
    terminal::note(format_args!(
        "{} mounted at {}",
        terminal::count(run.pool.node_count(), "node"),
        text(&entry_node.mount)
    ));
    let mut task = task(entry_node, command);
    if has_binds || has_steps {
        start_in_view(&mut task, has_binds)?;
    }
    let release = |time: Duration| {
        let words = ["internal", "release-idle", &time.as_millis().to_string(), &least_nodes];
        anyhow::Ok(entry_node.ifs(words.map(OsStr::new))?.start(false)?.ok())
    };
    let releasing = release_idle.map(release).transpose()?.flatten();
    let status = run.work(task, run_id, checkpoint.as_deref()).unwrap_or_else(|error| {
        terminal::note(format_args!("{error:#}"));
        1
    });
    releasing.into_iter().for_each(|mut releasing| releasing.kill());
    if drops_scratch && (!matches!(status, 0 | 126 | 127) || run.terminated.is_some()) {
        terminal::note(
            "the command has not finished, and without --checkpoint the next job will lack its scratch; \
             remove any marks of steps whose files were scratch",
        );
    }
    Ok(if run.stop(force)? { status } else { 1 })
}

fn task(entry_node: &Target, mut argv: Vec<OsString>) -> Task {
    let start_dir = std::env::current_dir().unwrap_or_default();
    let is_here = |program: &&mut OsString| program.as_bytes().contains(&b'/') && Path::new(program).exists();
    if let Some(program) = argv.first_mut().filter(is_here) {
        *program = start_dir.join(&program).into();
    }
    let (mut env, mut unset) = (vec![("IFS_START_DIR".into(), start_dir.into())], Vec::new());
    // The step that carries the command has one task on one node, and the command's own `srun` must not copy that.
    if let Route::Through { launcher, .. } = &entry_node.route {
        for (name, value) in launcher::of(launcher).job_variables() {
            match value {
                Some(value) => env.push((name, value)),
                None => unset.push(name),
            }
        }
    }
    Task { target: entry_node.clone(), argv, cwd: entry_node.mount.clone(), env, unset }
}

/// Has the command start by way of [`entry::start`](crate::entry::start).
fn start_in_view(task: &mut Task, has_binds: bool) -> Result<()> {
    let here = || std::env::current_dir().context("cannot read the current directory");
    let cwd = if has_binds { exec::logical(&here()?).into() } else { task.cwd.clone() };
    task.argv.splice(..0, [machine::own_program()?.into(), "internal".into(), "start".into(), cwd, "--".into()]);
    Ok(())
}

struct Run {
    pool: Pool,
    signals: Receiver<Caught>,
    /// When the first SIGTERM came.
    terminated: Option<Instant>,
    report: Option<AbsolutePath>,
}

impl Run {
    /// Runs the user's command and gives its status.
    fn work(&mut self, task: Task, run_id: String, mut checkpoint: Option<&Path>) -> Result<u8> {
        let (entry_node, grace) = (task.target.clone(), self.pool.grace);
        let mut running = match task.start_command(run_id, grace.for_job)? {
            Ok(running) => running,
            Err(NotStarted(status)) => return Ok(status),
        };
        self.pool.guard_command(running.local_pid());
        let needs_batch_job = matches!(&entry_node.route, Route::Through { launcher, .. }
            if launcher::of(launcher).job_marker().is_some());
        let mut signalled: Option<Instant> = None;
        loop {
            let status = running.status()?;
            let late = status.filter(|_| signalled.is_none()).and_then(|status| self.late_signal(status));
            if let Some(status) = status.filter(|_| late.is_none()) {
                self.pool.stop_guarding();
                return Ok(status);
            }
            let is_ending = self.terminated.is_some() || signalled.is_some_and(|at| at.elapsed() < grace.for_saving);
            let caught =
                late.map_or_else(|| self.signals.recv_timeout(if is_ending { POLL } else { Duration::MAX }), Ok);
            let nodes_end = self.pool.is_ending();
            match caught {
                // The nodes and this process were told of the same end.
                Ok(Caught { signal: Signal::TERM, .. }) if nodes_end && signalled.is_some_and(is_recent) => {
                    self.terminated.get_or_insert_with(Instant::now);
                }
                Ok(caught) => {
                    signalled = signals::ENDING.contains(&caught.signal).then(Instant::now).or(signalled);
                    self.terminated = self.terminated.or((caught.signal == Signal::TERM).then(Instant::now));
                    running.pass_on(caught);
                }
                Err(_) => (),
            }
            if !nodes_end && signalled.is_some_and(|at| !is_recent(at)) {
                running.signal_steps();
            }
            let Some(waited) = self.terminated.map(|since| since.elapsed()) else { continue };
            // Nothing new can be started in a batch job that is ending.
            let can_reach = !nodes_end || !needs_batch_job;
            if let Some(dir) = checkpoint.take_if(|_| waited >= SAVE_AFTER && can_reach) {
                let save = entry_node.ifs(["checkpoint".as_ref(), "--quiet".as_ref(), dir.as_os_str()])?;
                // The save goes on beside the command. What it has written, the last save need not write again.
                save.start(false)?.ok();
            }
            if waited >= grace.for_job {
                running.kill();
            }
        }
    }

    /// A signal to the whole group may end the command before this process hears of it, while the command's
    /// descendants are still cleaning up.
    fn late_signal(&self, status: u8) -> Option<Caught> {
        let end = Instant::now() + if signals::is_end_by_request(status) { 2 * POLL } else { Duration::ZERO };
        let next = || self.signals.recv_timeout(end.saturating_duration_since(Instant::now())).ok();
        std::iter::from_fn(next).find(|caught| signals::ENDING.contains(&caught.signal))
    }

    /// Saves and stops the pool, or leaves it running with what is not saved. Returns whether all was saved.
    fn stop(mut self, force: bool) -> Result<bool> {
        while self.signals.try_recv().is_ok() {}
        let mut unreached = 0;
        while let Some(entry_node) = self.pool.entry_node().filter(|_| !self.pool.is_ending()) {
            let left = self.terminated.map(|since| self.pool.grace.for_saving.saturating_sub(since.elapsed()));
            let hurry = left.map(|left| format!("--within-ms={}", left.as_millis()));
            let down = |flag: &str, more: Option<&str>| {
                let report = self.report.iter().flat_map(|file| ["--report".as_ref(), file.as_os_str()]);
                entry_node
                    .ifs(["down", flag].into_iter().chain(more).map(OsStr::new).chain(report))?
                    .finish(false, &self.signals)
            };
            let status = down("--from-run", hurry.as_deref())?;
            if status == 0 {
                self.pool.ends_within(CLEAN_UP_TIME);
                return Ok(true);
            }
            if i32::from(status) == 128 + Signal::TERM.as_raw() {
                self.terminated.get_or_insert_with(Instant::now);
            }
            // The node may be leaving: drained, dead, or saving by itself because the job ends.
            self.pool.ends_within(Duration::from_millis(500));
            let interrupted = self.signals.try_iter().any(|caught| caught.signal == Signal::INT);
            unreached += u32::from(status == stop::NOT_REACHED);
            if unreached > MAX_UNREACHED || self.pool.is_ending() {
                break;
            }
            // A signal that was meant for the command, or that warns of the job's end, must not call off the saving.
            let signalled = signals::is_end_by_request(status);
            let has_left = self.pool.entry_node().is_none_or(|next| next.node != entry_node.node);
            if !interrupted && (status == stop::NOT_REACHED || signalled || has_left) {
                continue;
            }
            if force {
                down("--discard", None)?;
                self.pool.end();
            } else {
                explain_how_to_save(entry_node)?;
                self.pool.release()?;
            }
            return Ok(false);
        }
        // Nothing new can be started on other machines of a batch job that is ending.
        if let Some((file, node)) =
            self.report.as_ref().zip(self.pool.entry_node().filter(|it| it.route == Route::Here))
        {
            node.ifs(["report".as_ref(), "--html".as_ref(), file.as_os_str()])?.start(false)?.ok();
            self.pool.ends_within(Duration::from_secs(1));
        }
        Ok(self.pool.end_by_itself())
    }
}

fn is_recent(signalled: Instant) -> bool {
    signalled.elapsed() < NODES_HEARD_AFTER
}

fn explain_how_to_save(entry_node: &Target) -> Result<()> {
    let mount = String::from_utf8_lossy(&shlex::bytes::try_quote(entry_node.mount.as_bytes())?).into_owned();
    terminal::note(format_args!(
        "the pool is still running; mend the cause, then save with `ifs down --mount {mount}`, or add --force to discard"
    ));
    if entry_node.route != Route::Here {
        remote_pool::remember(entry_node)?;
    } else if mounts::mounted_at(Path::new(&entry_node.mount)).is_none() {
        terminal::note(format_args!(
            "to see the mount, first run `nsenter --preserve-credentials -U -m -t {}`",
            entry_node.pid
        ));
    }
    Ok(())
}
