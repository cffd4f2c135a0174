//! Runs a reduction's combiners under this daemon, beside their inputs.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FusedFuture, FutureExt};
use ifs_proto::control::{Exit, Program, Word};
use ifs_proto::{Error, Result, rpc};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;

use crate::Config;
use crate::cluster::Cluster;
use crate::runtime::JobSupervisor;
use crate::runtime::clock::timeout;

const STDERR_BYTES: usize = 16 << 10;
const STDERR_LINGER: Duration = Duration::from_secs(1);

rpc! {
    Spawn { program: Program } -> Exit, cancellable;
}

/// Kills a combiner and all that it started, when it ends or its caller gives up.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.map(|leader| kill_process_group(leader, Signal::KILL));
    }
}

struct Combiners {
    jobs: JobSupervisor,
    mount: PathBuf,
}

pub fn start(cluster: &Arc<Cluster>, config: &Config) {
    let combiners = Arc::new(Combiners { jobs: cluster.runtime.jobs.clone(), mount: config.mount.clone() });
    cluster.on(&combiners, |combiners, _, Spawn { program }| run(combiners, program));
}

async fn run(combiners: Arc<Combiners>, program: Program) -> Result<Exit> {
    // Starting a program in the mount waits for this daemon's own answers, so it must not hold up the runtime.
    let mount = combiners.mount.clone();
    let (mut child, group) =
        combiners.jobs.blocking("collective.start_combiner", move || spawn(&mount, program)).await??;
    let (mut pipe, mut stderr) = (child.stderr.take().ok_or(Error::Invalid)?, Vec::new());
    let collect = async {
        while pipe.read_buf(&mut stderr).await.is_ok_and(|read| read > 0) {
            stderr.drain(..stderr.len().saturating_sub(STDERR_BYTES));
            stderr.reserve(4096);
        }
    };
    let status = {
        let mut collect = pin!(collect.fuse());
        let status = loop {
            tokio::select! {
                status = child.wait() => break status,
                () = &mut collect => {}
            }
        };
        drop(group);
        // A process that has left the group may keep the pipe open for good.
        if !collect.is_terminated() {
            let _ = timeout(STDERR_LINGER, collect).await;
        }
        status
    };
    Ok(Exit { wait_status: status?.into_raw(), stderr: String::from_utf8_lossy(&stderr).into_owned() })
}

fn spawn(mount: &std::path::Path, program: Program) -> Result<(tokio::process::Child, Group)> {
    let text = |word: Word| -> OsString {
        match word {
            Word::Plain(text) => text,
            Word::InPool(path) => mount.join(path).into(),
        }
    };
    let mut argv = program.argv.into_iter().map(text);
    let name = argv.next().ok_or(Error::Invalid)?;
    let stdout = program.stdout.map(|path| std::fs::File::create(text(path))).transpose()?;
    let mut command = tokio::process::Command::new(&name);
    command.args(argv).env_clear().envs(program.env).env("IFS_MOUNT", mount).current_dir(text(program.cwd));
    command
        .stdin(Stdio::null())
        .stdout(stdout.map_or_else(Stdio::null, Stdio::from))
        .stderr(Stdio::piped())
        .process_group(0);
    let child = command.spawn().map_err(|error| Error::Failed(format!("cannot run {name:?}: {error}")))?;
    let group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
    Ok((child, group))
}
