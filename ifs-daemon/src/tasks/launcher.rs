//! Keeps this node's resident launcher, and hands it the connections of tasks.
//!
//! The launcher is a small process, so that a task costs no fork of the daemon. Its standard input is a socket on which it
//! writes one line, empty unless it cannot work, and then receives an [`Order`] with two descriptors for each task: the
//! connection to the caller, and one to this daemon. Its standard output closes when the daemon has ended.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use ifs_proto::tasks::Order;
use ifs_proto::{Error, Result};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::runtime::{JobSupervisor, Runtime};

pub struct Launcher {
    jobs: JobSupervisor,
    argv: Vec<OsString>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Option<(Child, UnixStream)>,
    /// Every launcher gets the second of these. The first stays open for as long as the daemon lives.
    lifeline: Option<Arc<(StdStream, StdStream)>>,
}

impl Launcher {
    /// It is started when it is first needed.
    pub fn new(runtime: &Runtime, argv: Vec<OsString>) -> Self {
        Self { jobs: runtime.jobs.clone(), argv, state: Mutex::default() }
    }

    pub async fn pid(&self) -> Result<u32> {
        Ok(self.running(&mut *self.state.lock().await).await?.0.id())
    }

    /// Has a task's parent started for `connection`, and gives this daemon's connection to that parent.
    pub async fn start(&self, order: Order, connection: UnixStream) -> Result<UnixStream> {
        let ((ours, theirs), mut state) = (UnixStream::pair()?, self.state.lock().await);
        let (_, requests) = self.running(&mut state).await?;
        requests.async_io(Interest::WRITABLE, || send(requests, order, [connection.as_fd(), theirs.as_fd()])).await?;
        Ok(ours)
    }

    async fn running<'a>(&self, state: &'a mut State) -> Result<&'a (Child, UnixStream)> {
        state.running.take_if(|(child, _)| !matches!(child.try_wait(), Ok(None)));
        if state.running.is_none() {
            let lifeline = state.lifeline.take().map_or_else(|| StdStream::pair().map(Arc::new), Ok)?;
            let (lifeline, argv) = (state.lifeline.insert(lifeline).clone(), self.argv.clone());
            let (child, requests) =
                self.jobs.blocking("tasks.start_launcher", move || start(&argv, &lifeline.1)).await??;
            requests.set_nonblocking(true)?;
            state.running = Some((child, UnixStream::from_std(requests)?));
        }
        state.running.as_ref().ok_or(Error::Invalid)
    }
}

fn start(argv: &[OsString], lifeline: &StdStream) -> Result<(Child, StdStream)> {
    let (name, args) = argv.split_first().ok_or_else(|| Error::failed("this daemon has no launcher"))?;
    let (requests, theirs) = StdStream::pair()?;
    // This path leads to the daemon's own program even after a new version has been installed.
    let mut child = Command::new("/proc/self/exe")
        .arg0(name)
        .args(args)
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(OwnedFd::from(lifeline.try_clone()?))
        .stderr(Stdio::null())
        .spawn()
        .map_err(|error| Error::Failed(format!("cannot start the launcher: {error}")))?;
    let mut line = String::new();
    BufReader::new(&requests).read_line(&mut line)?;
    if line == "\n" {
        return Ok((child, requests));
    }
    let status = child.wait()?;
    Err(Error::Failed(if line.is_empty() { format!("the launcher ended with {status}") } else { line.trim().into() }))
}

fn send(socket: &UnixStream, order: Order, descriptors: [BorrowedFd; 2]) -> io::Result<()> {
    crate::runtime::send_with_descriptors(socket, &[order as u8], &descriptors).map(drop)
}
