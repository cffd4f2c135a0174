//! Listens on the Unix socket, checks who may ask what, and reads and writes the lines of JSON.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ifs_proto::control::{Answer, Command, MAX_LINE_BYTES};
use ifs_proto::history::Doubt;
use ifs_proto::{Error, Nanos, Result};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::Control;
use crate::runtime::clock::sleep;

/// Sockets go here because their paths must be short, and local to the node.
const DIR: &str = "/tmp";
/// The longest line from a user other than the pool's own.
const GUEST_LINE_BYTES: u64 = 1 << 20;

/// The socket's file, which is removed when this is dropped.
pub struct Socket {
    pub path: PathBuf,
}

impl Socket {
    pub fn listen(control: Arc<Control>) -> anyhow::Result<Self> {
        let prefix = format!("ifs-{}-", rustix::process::geteuid().as_raw());
        sweep(&prefix, control.cluster.runtime.wall_time());
        let path = Path::new(DIR).join(format!("{prefix}{:016x}.sock", control.cluster.runtime.random().u64(..)));
        let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {path:?}"))?;
        let socket = Self { path };
        fs::set_permissions(
            &socket.path,
            Permissions::from_mode(if control.config.allow_other { 0o666 } else { 0o600 }),
        )?;
        let jobs = control.cluster.runtime.jobs.clone();
        jobs.clone().spawn("control.accept", async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(jobs.spawn("control.connection", converse(control.clone(), stream))),
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(socket)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Removes the sockets of this user's daemons that were killed.
fn sweep(prefix: &str, now: Nanos) {
    for entry in fs::read_dir(DIR).into_iter().flatten().flatten() {
        let named =
            entry.file_name().to_str().and_then(|name| name.strip_prefix(prefix)?.strip_suffix(".sock").map(str::len))
                == Some(16);
        let is_old = |info: fs::Metadata| {
            let old = now / 1_000_000_000 - info.mtime() > 10;
            old && info.file_type().is_socket() && info.uid() == rustix::process::geteuid().as_raw()
        };
        let refuses = || {
            std::os::unix::net::UnixStream::connect(entry.path())
                .is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
        };
        if named && entry.metadata().is_ok_and(is_old) && refuses() {
            let _ = fs::remove_file(entry.path());
        }
    }
}

pub struct Output<'a>(pub &'a mut (dyn AsyncWrite + Send + Unpin));

impl Output<'_> {
    pub async fn send<T: Serialize>(&mut self, answer: Answer<T>) -> Result<()> {
        let mut line = serde_json::to_vec(&answer).map_err(Error::failed)?;
        line.push(b'\n');
        Ok(self.0.write_all(&line).await?)
    }

    pub async fn done<T: Serialize>(&mut self, value: T) -> Result<()> {
        self.send(Answer::Done(value)).await
    }
}

async fn converse(control: Arc<Control>, stream: UnixStream) -> Result<()> {
    let (peer, mut turn) = (stream.peer_cred()?, None);
    let is_owner = peer.uid() == rustix::process::geteuid().as_raw();
    if let Some(task) = control.tasks.history.task_of(peer.pid().unwrap_or(0) as u32).await {
        task.doubt(Doubt::UsedPool);
    }
    let (input, mut writer) = stream.into_split();
    let mut input = BufReader::new(input);
    loop {
        let (mut line, mut output) = (Vec::new(), Output(&mut writer));
        (&mut input)
            .take(if is_owner { MAX_LINE_BYTES } else { GUEST_LINE_BYTES })
            .read_until(b'\n', &mut line)
            .await?;
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        let command = serde_json::from_slice::<Command>(&line).map_err(Error::failed).and_then(|command| {
            let allowed = is_owner || control.config.allow_other && command.is_query();
            if allowed { Ok(command) } else { Err(Error::failed("only the user who started the pool may do that")) }
        });
        let hung_up = async {
            if input.fill_buf().await.is_ok_and(|next| !next.is_empty()) {
                std::future::pending::<()>().await;
            }
        };
        let outcome = match command {
            Ok(Command::Exec(request)) => match until(hung_up, control.tasks.place(request)).await {
                Some(Ok(placed)) => {
                    output.done(&placed.assignment).await?;
                    return placed.run(input.into_inner().reunite(writer).map_err(Error::failed)?).await;
                }
                refused => refused.map(|placed| placed.map(drop)),
            },
            Ok(Command::Once { key, is_merged }) => {
                let verdict = until(hung_up, Box::pin(control.once(key, is_merged, &mut output))).await;
                verdict.map(|verdict| verdict.map(|taken| turn = taken))
            }
            Ok(Command::Remember(replay)) if let Some(turn) = turn.take() => {
                Box::pin(turn.remember(&replay)).await;
                Some(output.done(()).await)
            }
            command => {
                let _running = control.commands.read().await;
                until(hung_up, async { Box::pin(control.run(command?, &mut output)).await }).await
            }
        };
        let Some(outcome) = outcome else { return Ok(()) };
        if let Err(error) = outcome {
            output.send(Answer::<()>::Failed(error.to_string())).await?;
        }
    }
}

/// Gives up `work` when `end` comes first.
async fn until<T>(end: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = work => Some(done),
        () = end => None,
    }
}
