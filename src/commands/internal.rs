//! The processes that ifs starts for itself. These commands are not for users, and are free to change.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;
use ifs_launch::node::launched;
use ifs_launch::settings::LauncherSetup;
use ifs_launch::survey::MOUNT_SCOPE_LABEL;
use ifs_launch::task::remote;
use ifs_launch::{entry, exec, machine, release_idle, resident, shims, supervisor, userns};

use crate::output;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Starts the supervisor and exits
    Detach,
    Supervisor,
    Node {
        host: Option<String>,
    },
    Task {
        token: String,
    },
    Signal {
        token: String,
        number: i32,
    },
    /// Succeeds if this user may make a user namespace
    Userns,
    /// Prints which other processes' mounts this one sees
    MountScope,
    /// Passes a daemon's notifications to the kernel
    Relay,
    /// A node's resident launcher
    Launcher {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Becomes the command of `ifs run`, in the job's view
    Start {
        cwd: OsString,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Becomes a task of a step, in the job's view
    Enter {
        entry: String,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Gives idle nodes back while the command of `ifs run` runs
    ReleaseIdle {
        idle_ms: u64,
        least_nodes: usize,
    },
    /// Becomes an mpirun whose helpers are tasks
    Mpi {
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args {
        Args::Detach => drop(Command::new(machine::own_program()?).args(["internal", "supervisor"]).spawn()?),
        Args::Supervisor => supervisor::run()?,
        Args::Node { host } => launched::run(host)?,
        Args::Task { token } => return Ok(remote::serve(token)?.into()),
        Args::Signal { token, number } => remote::deliver(&token, number)?,
        Args::Launcher { arguments } => resident::run(&LauncherSetup::among(&arguments)?)?,
        Args::Start { cwd, command } => return Ok(entry::start(&cwd, &command)?.into()),
        Args::Enter { entry, command } => return Ok(entry::enter(&entry, &command)?.into()),
        Args::Mpi { command } => return Ok(entry::start_mpi(&command)?.into()),
        Args::ReleaseIdle { idle_ms, least_nodes } => release_idle::run(Duration::from_millis(idle_ms), least_nodes)?,
        Args::Relay => ifs_launch::node::run_relay()?,
        Args::Userns => userns::create()?,
        Args::MountScope => output::line(format_args!("{MOUNT_SCOPE_LABEL}{}", machine::mount_scope()))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Acts as one of the shims on a job's PATH, if this program was called by such a name.
pub fn run_shim() -> Option<Result<ExitCode>> {
    let mut words = std::env::args_os();
    let shim = match Path::new(&words.next()?).file_name()?.to_str()? {
        shims::SRUN => entry::srun::run,
        shims::RSH => exec::rsh::run,
        _ => return None,
    };
    Some(shim(&Vec::from_iter(words)).map(ExitCode::from))
}
