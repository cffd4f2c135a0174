//! Starts programs on the hosts of a PBS, LSF or Grid Engine job, so that the scheduler counts and ends them.
//!
//! Each host takes one command, as with ssh. The scheduler's own remote shell is used where it has one that carries
//! standard input and output. PBS's does not, so there ssh starts the program and `pbs_attach` adds it to the job.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use ifs_proto::control::{LauncherKind, NodeStatus};

use super::{Launcher, Route, ssh};
use crate::machine;

pub(super) enum Batch {
    Pbs { job: String },
    Lsf,
    GridEngine,
}

impl Launcher for Batch {
    fn ifs_on(&self, host: &str, args: &[&str]) -> Result<Command> {
        let is_here = machine::is_own_name(host);
        let mut words = self.prefix(is_here);
        words.push(machine::own_program()?.into());
        words.extend(args.iter().map(OsString::from));
        // The job's script already has a slot of this host, and Grid Engine may not grant a second one.
        if is_here {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]);
            return Ok(command);
        }
        let Some(mut shell) = self.remote_shell() else { return ssh::command(host, &words) };
        shell.arg(host).args(words.iter().map(|word| ssh::quote(word)).collect::<Result<Vec<_>>>()?);
        Ok(shell)
    }

    fn route_to(&self, own_node: &str, node: &NodeStatus, _all: &[NodeStatus]) -> Route {
        let launcher = match self {
            _ if node.name == own_node => return Route::Here,
            Self::Pbs { job } => LauncherKind::Pbs { job: job.clone() },
            Self::Lsf => LauncherKind::Lsf,
            Self::GridEngine => LauncherKind::GridEngine,
        };
        Route::Through { launcher, host: node.name.clone() }
    }

    fn passes_environment(&self) -> bool {
        false
    }

    fn is_busy_refusal(&self, errors: &[String]) -> bool {
        ssh::is_busy_refusal(errors)
    }

    fn advice(&self) -> Option<&'static str> {
        Some(match (self, self.remote_shell()) {
            (Self::Lsf, Some(_)) => "if blaunch cannot be used here, give --hostfile \"$LSB_DJOB_HOSTFILE\" for ssh",
            (Self::GridEngine, Some(_)) => {
                "qrsh needs a parallel environment with control_slaves; give --hostfile \"$PE_HOSTFILE\" for ssh"
            }
            _ => {
                "the job's hosts must allow ssh with no password; --hostfile names others, and --local 1 this one alone"
            }
        })
    }
}

impl Batch {
    /// The words that go before the program.
    fn prefix(&self, is_here: bool) -> Vec<OsString> {
        let Self::Pbs { job } = self else { return Vec::new() };
        let mut words = vec!["env".into(), format!("PBS_JOBID={job}").into()];
        // Torque has no such program.
        if let Some(attach) = find_tool("pbs_attach", pbs_programs()) {
            words.extend([attach.into(), "-j".into(), job.into()]);
            // A whole session joins the job. Here that must not be the supervisor's, whose ssh clients have to outlive
            // the job's SIGTERM.
            words.extend(is_here.then(|| "-s".into()));
        }
        words
    }

    /// Gives the command that takes a host and then words for a shell, if the scheduler has one and it is installed.
    fn remote_shell(&self) -> Option<Command> {
        let dir = |name| env::var_os(name).map(PathBuf::from);
        match self {
            Self::Pbs { .. } => None,
            Self::Lsf => find_tool("blaunch", dir("LSF_BINDIR")).map(Command::new),
            Self::GridEngine => {
                let programs = dir("SGE_ROOT").zip(dir("ARC")).map(|(root, machine)| root.join("bin").join(machine));
                let mut qrsh = Command::new(find_tool("qrsh", dir("SGE_BINARY_PATH").or(programs))?);
                qrsh.args(["-inherit", "-V"]);
                Some(qrsh)
            }
        }
    }
}

/// A job's `PATH` often lacks the scheduler's own programs.
fn find_tool(name: &str, usual_dir: Option<PathBuf>) -> Option<PathBuf> {
    machine::find_program(name).or(usual_dir.map(|dir| dir.join(name)).filter(|program| program.is_file()))
}

fn pbs_programs() -> Option<PathBuf> {
    let from_file = || {
        let settings = std::fs::read_to_string(env::var_os("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into())).ok()?;
        settings.lines().find_map(|line| Some(line.trim().strip_prefix("PBS_EXEC=")?.into()))
    };
    env::var_os("PBS_EXEC").or_else(from_file).map(|top| PathBuf::from(top).join("bin"))
}
