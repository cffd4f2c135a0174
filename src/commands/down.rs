//! `ifs down`.

use std::path::Path;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, Identity, NodeReport, PoolStatus};

use crate::launch::away;
use crate::output::{self, size};
use crate::pool::{self, PoolChoice};
use crate::{machine, unattended};

/// Tells `ifs run` to try through another node.
pub const NOT_REACHED: u8 = 75;
const EXIT_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Stop even if outputs cannot be saved, and clear the mount of a daemon that has died
    #[arg(long)]
    force: bool,
    /// Stop without trying to save
    #[arg(long, hide = true)]
    discard: bool,
    /// Leave the advice to `ifs run`
    #[arg(long, hide = true)]
    from_run: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if !args.from_run
        && let Some(status) = away::forward(args.pool.named())?
    {
        if status == ExitCode::SUCCESS || args.force {
            away::forget();
        }
        return Ok(status);
    }
    let mount = match Mount::find([""; 0], args.pool.named()) {
        Ok(mount) if !pool::is_stale(&mount) => mount,
        _ if args.from_run => return Ok(NOT_REACHED.into()),
        Ok(mount) if args.force => return machine::detach_mount(mount.path()).map(|()| ExitCode::SUCCESS),
        Ok(mount) => {
            bail!("the daemon of {:?} has died; use another node's mount, or --force to clear this one", mount.path())
        }
        Err(error) => return Err(error.into()),
    };
    // This process must not be what keeps the mount busy.
    std::env::set_current_dir("/")?;
    let mut client = Client::connect(mount)?;
    let identity: Identity = client.query(&Command::Identify)?;
    match if args.discard { Ok(()) } else { save(&mut client, &identity) } {
        Ok(()) => (),
        Err(error) if args.from_run && matches!(error.downcast_ref(), Some(ifs_client::Error::Unreachable { .. })) => {
            return Ok(NOT_REACHED.into());
        }
        Err(error) if args.from_run => return Err(error),
        Err(error) if args.force => output::note(format_args!("{error:#}; stopping all the same")),
        Err(error) => bail!("{error:#}. Mend the cause and run `ifs down` again, or add --force to discard it"),
    }
    let nodes = client.query::<PoolStatus>(&Command::Status).map(|status| status.nodes).unwrap_or_default();
    match client.call::<()>(&Command::Stop) {
        Ok(()) | Err(ifs_client::Error::Unreachable { .. }) => (),
        Err(error) => return Err(error.into()),
    }
    let beside = nodes.iter().filter(|node| node.hostname == machine::hostname());
    let pids: Vec<_> = beside.filter_map(|node| Some(node.report.as_ref()?.pid)).chain([identity.pid]).collect();
    await_exit(client.mount(), &pids)?;
    if args.from_run {
        summarise(&nodes.into_iter().filter_map(|node| node.report).collect::<Vec<_>>());
    }
    Ok(ExitCode::SUCCESS)
}

/// The checkpoint comes first, as it holds unsaved outputs too.
fn save(client: &mut Client, identity: &Identity) -> Result<()> {
    let saved = identity.checkpoint.as_ref().map(|dir| unattended::save(client, Path::new(dir))).transpose();
    let flushed = pool::flush(client, Vec::new());
    saved.map_err(|error| error.context("no checkpoint was saved")).and(flushed)
}

/// Waits for the daemons on this machine, so that their mount points and space are free on return.
fn await_exit(mount: &Mount, pids: &[u32]) -> Result<()> {
    let is_mounted = || pool::mounted_at(mount.path()).as_ref() == Some(mount);
    let deadline = Instant::now() + EXIT_TIME;
    while (is_mounted() || !pids.iter().copied().all(machine::has_ended)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    ensure!(!is_mounted(), "the pool was told to stop, but {:?} is still mounted", mount.path());
    Ok(())
}

fn summarise(reports: &[NodeReport]) {
    let total = |field: fn(&NodeReport) -> u64| size(reports.iter().map(field).sum());
    output::note(format_args!(
        "wrote {}; read {} local, {} remote, {} from the global file system",
        total(|report| report.written_bytes),
        total(|report| report.local_read_bytes),
        total(|report| report.remote_read_bytes),
        total(|report| report.global_read_bytes),
    ));
}
