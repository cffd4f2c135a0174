//! Saves a running pool and stops it, for `ifs down` and for the end of `ifs run`.

use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, Identity, PoolStatus};

use crate::processes::Process;
use crate::saving::{self, Deadline, LastSave};
use crate::{machine, mounts, remote_pool, terminal};

/// This exit status tells `ifs run` to try through another node.
pub const NOT_REACHED: u8 = 75;
const EXIT_TIME: Duration = Duration::from_secs(30);

pub struct Options {
    /// Stops even if saving fails, and clears the mount of a daemon that has died.
    pub force: bool,
    /// Stops without trying to save.
    pub discard: bool,
    /// Set when `ifs run` is the caller. It gives its own advice on failure, and wants the summary on success.
    pub from_run: bool,
    /// The time until saving should be over, because SIGKILL may follow.
    pub within: Option<Duration>,
}

/// Saves and stops the pool at the mount that is `named`, or else the one in the usual places. `last_look` is called
/// once saving is over.
pub fn stop(named: Option<&Path>, options: Options, last_look: impl FnOnce(&mut Client)) -> Result<ExitCode> {
    let begun = Instant::now();
    if !options.from_run
        && let Some(status) = remote_pool::forward(named)?
    {
        if status == ExitCode::SUCCESS || options.force {
            remote_pool::forget();
        }
        return Ok(status);
    }
    let mount = match Mount::find([""; 0], named) {
        Ok(mount) if !mounts::is_stale(&mount) => mount,
        _ if options.from_run => return Ok(NOT_REACHED.into()),
        Ok(mount) if options.force => return machine::detach_mount(mount.path()).map(|()| ExitCode::SUCCESS),
        Ok(mount) => {
            bail!("the daemon of {:?} has died; use another node's mount, or --force to clear this one", mount.path())
        }
        Err(error) => return Err(error.into()),
    };
    // This process must not be what keeps the mount busy.
    std::env::set_current_dir("/")?;
    let mut client = Client::connect(mount)?;
    let identity: Identity = client.query(&Command::Identify)?;
    let deadline = options.within.map(|time| Deadline { at: begun + time, is_firm: false });
    let checkpoint = identity.checkpoint.as_ref().map(Path::new);
    let save = LastSave { outputs: true, checkpoint, deadline, stops_anyway: options.force };
    let saved = if options.discard { Ok(None) } else { save.run(client.mount()) };
    Client::connect(client.mount().clone()).into_iter().next().as_mut().map(last_look);
    let saved = match saved {
        Ok(saved) => saved,
        Err(error)
            if options.from_run && matches!(error.downcast_ref(), Some(ifs_client::Error::Unreachable { .. })) =>
        {
            return Ok(NOT_REACHED.into());
        }
        Err(error) if options.from_run => return Err(error),
        Err(error) if options.force => {
            terminal::note(format_args!("{error:#}; stopping all the same"));
            None
        }
        Err(error) => bail!("{error:#}. Mend the cause and run `ifs down` again, or add --force to discard it"),
    };
    if saved.is_none() && !options.discard {
        saving::warn_of_dropped_files(client.mount(), deadline);
    }
    let nodes = client.query::<PoolStatus>(&Command::Status).map(|status| status.nodes).unwrap_or_default();
    match client.call::<()>(&Command::Stop) {
        Ok(()) | Err(ifs_client::Error::Unreachable { .. }) => (),
        Err(error) => return Err(error.into()),
    }
    let beside = nodes.iter().filter(|node| node.hostname == machine::hostname());
    let pids: Vec<_> = beside.filter_map(|node| Some(node.report.as_ref()?.pid)).chain([identity.pid]).collect();
    await_exit(client.mount(), &pids)?;
    if options.from_run {
        saving::summarise(&nodes, saved.as_ref());
    }
    Ok(ExitCode::SUCCESS)
}

/// Waits for the daemons on this machine, so that their mount points and space are free on return.
fn await_exit(mount: &Mount, pids: &[u32]) -> Result<()> {
    let is_mounted = || mounts::mounted_at(mount.path()).as_ref() == Some(mount);
    let deadline = Instant::now() + EXIT_TIME;
    while (is_mounted() || pids.iter().any(|&pid| Process::read(pid).is_some())) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    ensure!(!is_mounted(), "the pool was told to stop, but {:?} is still mounted", mount.path());
    Ok(())
}
