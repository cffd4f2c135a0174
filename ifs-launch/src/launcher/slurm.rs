//! Starts programs as Slurm steps that overlap the user's own, and asks Slurm about the job that this process is in.

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ifs_proto::control::{LauncherKind, NodeStatus};

use super::{Launcher, NodeCommand, Route};
use crate::processes::Variable;
use crate::{machine, terminal};

const HURRIED_ANSWER_TIME: Duration = Duration::from_secs(1);
/// These variables are meant for the user's own steps. They would redirect the streams of ifs's, or bind them to cores.
const FOREIGN_SETTINGS: [&str; 12] = [
    "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
    "SLURM_LABELIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SLURM_UNBUFFEREDIO",
    "SLURM_DISTRIBUTION",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];

pub(super) struct Slurm {
    pub job: String,
}

impl Launcher for Slurm {
    fn ifs_on(&self, node: &str, args: &[&str]) -> Result<Command> {
        let mut srun = self.srun(1);
        srun.arg("--quiet").arg(format!("--nodelist={node}")).arg(machine::own_program()?).args(args);
        Ok(srun)
    }

    /// One step starts them all, and each node takes its name from Slurm.
    fn start_nodes(&self, nodes: &[String]) -> Result<Vec<NodeCommand>> {
        let mut command = self.srun(nodes.len());
        command.args(["--job-name=ifs", "--input=all"]).arg(format!("--nodelist={}", nodes.join(",")));
        command.arg(machine::own_program()?).args(["internal", "node"]);
        Ok(vec![NodeCommand { command, nodes: nodes.to_vec() }])
    }

    /// Even a task for the caller's own node is a step, so that Slurm accounts for it like the others.
    fn route_to(&self, _own_node: &str, node: &NodeStatus, _all: &[NodeStatus]) -> Route {
        Route::Through { launcher: LauncherKind::Slurm { job: self.job.clone() }, host: node.name.clone() }
    }

    /// Reads a line such as `srun: error: n2: task 1: Killed`.
    fn failed_node<'a>(&self, line: &'a str) -> Option<(&'a str, &'a str)> {
        let (node, rest) = line.strip_prefix("srun: error: ")?.split_once(": task")?;
        Some((node, rest.split_once(": ")?.1))
    }

    fn job_marker(&self) -> Option<Variable> {
        Some(Variable { name: "SLURM_JOB_ID", value: self.job.clone() })
    }

    /// The answer is no if Slurm is slow to give one, since little time is left when this is asked.
    fn is_job_ending(&self) -> bool {
        let (job, (sender, answer)) = (self.job.clone(), mpsc::channel());
        thread::spawn(move || _ = sender.send(ask("squeue", &["--noheader", "--format=%T", "--jobs", &job])));
        matches!(answer.recv_timeout(HURRIED_ANSWER_TIME), Ok(Ok(state)) if state.trim() == "COMPLETING")
    }
}

impl Slurm {
    /// Builds a step with one task on each of `count` nodes. A task runs on if the others end.
    fn srun(&self, count: usize) -> Command {
        let mut srun = Command::new("srun");
        srun.args([format!("--jobid={}", self.job), format!("--nodes={count}"), format!("--ntasks={count}")]);
        srun.args(["--overlap", "--ntasks-per-node=1", "--mem=0", "--mpi=none", "--export=ALL"]);
        srun.args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--chdir=/"]);
        for name in FOREIGN_SETTINGS {
            srun.env_remove(name);
        }
        srun
    }
}

/// The id of the job that this process runs in, if any.
pub fn job() -> Option<String> {
    env::var("SLURM_JOB_ID").ok().filter(|id| !id.is_empty())
}

/// Lists the names of the job's nodes.
pub fn nodes() -> Result<Vec<String>> {
    let list = env::var("SLURM_JOB_NODELIST").context("SLURM_JOB_ID is set, but not SLURM_JOB_NODELIST")?;
    Ok(ask("scontrol", &["show", "hostnames", &list])?.split_whitespace().map(String::from).collect())
}

/// Gives the time until the job's limit. That is `None` outside a job, and in one without a limit.
pub fn time_left() -> Option<Duration> {
    let said = ask("squeue", &["--noheader", "--format=%L", "--jobs", &job()?]);
    let said =
        said.inspect_err(|error| terminal::note(format_args!("the job's end is unknown; give --deadline: {error:#}")));
    parse_time(said.ok()?.lines().next()?.trim())
}

/// Gives the time that this cluster leaves between SIGTERM and SIGKILL, or `None` outside a job.
pub fn kill_wait() -> Option<Duration> {
    job()?;
    parse_kill_wait(&ask("scontrol", &["show", "config"]).ok()?)
}

fn ask(program: &str, args: &[&str]) -> Result<String> {
    let done = Command::new(program).args(args).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(done.status.success(), "{program}: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

fn parse_kill_wait(config: &str) -> Option<Duration> {
    let value = config.lines().find_map(|line| line.strip_prefix("KillWait")?.trim_start().strip_prefix('='))?;
    Some(Duration::from_secs(value.split_whitespace().next()?.parse::<u16>().ok()?.into()))
}

/// Reads `[days-][hours:]minutes:seconds`.
fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit)).sum::<Option<u64>>();
    seconds.map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_time_left() {
        assert_eq!(parse_time("0:59"), Some(Duration::from_secs(59)));
        assert_eq!(parse_time("2-03:04:05"), Some(Duration::from_secs(183_845)));
        assert_eq!(parse_time("UNLIMITED"), None);
    }

    #[test]
    fn reads_the_kill_wait() {
        let config = "KillOnBadExit           = 0\nKillWait                = 45 sec\n";
        assert_eq!(parse_kill_wait(config), Some(Duration::from_secs(45)));
    }
}
