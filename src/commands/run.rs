//! `ifs run`: `up`, the user's command, then `down`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use crate::launch::{LaunchFlags, Pool, away};
use crate::output::{self, text};
use crate::signals::{self, Caught};
use crate::task::{NotStarted, Route, Target, Task};
use crate::{namespace, pool};

/// After SIGTERM, a checkpoint waits this long for the command to end.
const SAVE_AFTER: Duration = Duration::from_secs(2);
/// After SIGTERM, the command is killed this late, which leaves time to flush within Slurm's usual 30 s.
const KILL_AFTER: Duration = Duration::from_secs(15);
/// Tries of `ifs down` that find no mount, after which the nodes are left to save by themselves.
const MAX_UNREACHED: u32 = 6;
const CLEAN_UP_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Stop the pool at the end even if outputs could not be saved
    #[arg(long)]
    force: bool,
    /// Runs in the mount. A path to the program itself may be relative to the current directory
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    launch: LaunchFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let checkpoint = args.launch.pool.checkpoint.clone();
    let pool = Pool::start(args.launch, true)?;
    let signals = signals::for_child()?;
    if !pool.attach(&signals)? {
        pool.end();
        return Ok(ExitCode::FAILURE);
    }
    let door = pool.door().context("every node has left")?;
    output::note(format_args!("{} mounted at {}", output::count(pool.node_count(), "node"), text(&door.mount)));
    let status = work(task(door, args.command), checkpoint.as_deref(), &signals).unwrap_or_else(|error| {
        output::note(format_args!("{error:#}"));
        1
    });
    Ok(if stop(pool, args.force, &signals)? { status.into() } else { ExitCode::FAILURE })
}

fn task(door: &Target, mut argv: Vec<OsString>) -> Task {
    let start_dir = std::env::current_dir().unwrap_or_default();
    let is_here = |program: &&mut OsString| program.as_bytes().contains(&b'/') && Path::new(program).exists();
    if let Some(program) = argv.first_mut().filter(is_here) {
        *program = start_dir.join(&program).into();
    }
    Task { target: door.clone(), argv, cwd: door.mount.clone(), env: vec![("IFS_START_DIR".into(), start_dir.into())] }
}

/// Runs the user's command and gives its status.
fn work(task: Task, mut checkpoint: Option<&Path>, signals: &Receiver<Caught>) -> Result<u8> {
    let door = task.target.clone();
    let mut running = match task.start(true)? {
        Ok(running) => running,
        Err(NotStarted(status)) => return Ok(status),
    };
    let mut terminated: Option<Instant> = None;
    loop {
        if let Some(status) = running.status()? {
            return Ok(status);
        }
        let tick = if terminated.is_some() { Duration::from_millis(100) } else { Duration::MAX };
        if let Ok(caught) = signals.recv_timeout(tick) {
            running.pass_on(caught);
            terminated = terminated.or((caught.signal == Signal::TERM).then(Instant::now));
            continue;
        }
        let waited = terminated.map_or(Duration::ZERO, |since| since.elapsed());
        if let Some(dir) = checkpoint.take_if(|_| waited >= SAVE_AFTER) {
            let save = door.ifs(["checkpoint".as_ref(), "--quiet".as_ref(), dir.as_os_str()])?;
            // This fails if the nodes were signalled too, and then they are saving by themselves.
            let _ = save.finish(false, signals);
        } else if waited >= KILL_AFTER {
            running.kill();
        }
    }
}

/// Saves and stops the pool, or leaves it running with what is not saved. True if all was saved.
fn stop(pool: Pool, force: bool, signals: &Receiver<Caught>) -> Result<bool> {
    while signals.try_recv().is_ok() {}
    let mut unreached = 0;
    while let Some(door) = pool.door() {
        let down = |flags: &[&str]| door.ifs(["down"].iter().chain(flags).map(OsStr::new))?.finish(false, signals);
        let status = down(&["--from-run"])?;
        if status == 0 {
            pool.ends_within(CLEAN_UP_TIME);
            return Ok(true);
        }
        // The node may be leaving: drained, dead, or saving by itself because the job ends.
        pool.ends_within(Duration::from_millis(500));
        let interrupted = signals.try_iter().any(|caught| caught.signal == Signal::INT);
        unreached += u32::from(status == super::down::NOT_REACHED);
        if unreached > MAX_UNREACHED {
            break;
        }
        // A signal that was meant for the command, or that warns of the job's end, must not call off the saving.
        let signalled = signals::is_end_by_request(status);
        let has_left = pool.door().is_none_or(|next| next.node != door.node);
        if !interrupted && (status == super::down::NOT_REACHED || signalled || has_left) {
            continue;
        }
        if force {
            down(&["--discard"])?;
            pool.end();
        } else {
            explain_how_to_save(door)?;
            pool.release()?;
        }
        return Ok(false);
    }
    Ok(pool.end_by_itself())
}

fn explain_how_to_save(door: &Target) -> Result<()> {
    let mount = String::from_utf8_lossy(&shlex::bytes::try_quote(door.mount.as_bytes())?).into_owned();
    output::note(format_args!(
        "the pool is still running; mend the cause, then save with `ifs down --mount {mount}`, or add --force to discard"
    ));
    if door.route != Route::Here {
        away::remember(door)?;
    } else if namespace::is_needed() && pool::mounted_at(Path::new(&door.mount)).is_none() {
        output::note(format_args!(
            "to see the mount, first run `nsenter --preserve-credentials -U -m -t {}`",
            door.pid
        ));
    }
    Ok(())
}
