//! A node's resident launcher, which its daemon starts and then hands the connection of each task.
//!
//! It stays small and has one thread, so a fork of it is cheap and safe. Each fork becomes one task's [`parent`]. It
//! also holds the job's [`view`](crate::view) on its node. `ifs-daemon/src/tasks/launcher.rs` has the daemon's side.

mod daemon;
mod descriptors;
mod environment;
mod parent;
mod printed;
mod rerun;
mod terminal;

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow};
use ifs_daemon::runtime::receive_with_descriptors;
use ifs_proto::tasks::Order;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::unistd::ForkResult;

use crate::processes::{self, Process};
use crate::settings::LauncherSetup;
use crate::task_link::{End, Exit, Frame, Link};
use crate::view;

/// Serves until the daemon has ended.
pub fn run(setup: &LauncherSetup) -> Result<()> {
    let mut requests = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    if let Err(error) = prepare(setup) {
        return Ok(writeln!(requests, "{}", crate::terminal::text(format!("{error:#}")))?);
    }
    writeln!(requests)?;
    loop {
        let mut order = [0];
        let (count, descriptors) = receive_with_descriptors(&requests, &mut order)?;
        if count == 0 {
            return Ok(());
        }
        let Ok([connection, daemon]) = <[OwnedFd; 2]>::try_from(descriptors) else { continue };
        let link = Link::new(connection.into())?;
        // SAFETY: this process has no other thread.
        #[allow(unsafe_code)]
        match unsafe { nix::unistd::fork() } {
            Ok(ForkResult::Parent { .. }) => (),
            Ok(ForkResult::Child) => {
                drop(requests);
                Process::rename_own(processes::TASK_PARENT);
                rustix::process::setsid()?;
                return if order == [Order::Rerun as u8] { rerun::run } else { parent::run }(setup, link, daemon);
            }
            Err(error) => refuse(&link, &setup.node, &anyhow!("cannot start a process: {error}"), 126),
        }
    }
}

fn prepare(setup: &LauncherSetup) -> Result<()> {
    // A batch system may signal every process of the job, and this one must outlive the tasks' clean-up.
    SigSet::all().thread_block()?;
    set_child_action(SigHandler::SigIgn)?;
    rustix::process::setsid()?;
    view::create(&setup.mount, &setup.binds)?;
    Process::rename_own(processes::LAUNCHER);
    Ok(())
}

/// While SIGCHLD is ignored, the kernel collects the children that end.
fn set_child_action(action: SigHandler) -> nix::Result<()> {
    // SAFETY: the action is never a handler.
    #[allow(unsafe_code)]
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, action) }.map(drop)
}

/// Tells the caller why its task has not started.
fn refuse(link: &Link, node: &str, error: &anyhow::Error, status: u8) {
    link.send(&Frame::Note(format!("{node}: {error:#}")));
    link.send(&Frame::Exit(Exit::of(End::Exited(status))));
}
