//! Starts programs as Slurm steps that overlap the user's own, and tells about the job that this process is in.

mod job;
mod resize;
mod shield;
mod step;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use ifs_proto::control::{LauncherKind, NodeStatus};
use parking_lot::Mutex;

use self::job::NodeSet;
pub use self::job::{outlives_nodes, version};
use self::step::GpuRequest;
use super::{Launcher, NodeCommand, Route};
use crate::processes::Variable;
use crate::{machine, terminal};

const POOL_STEP: &str = "ifs-pool";
const HURRIED_ANSWER_TIME: Duration = Duration::from_secs(1);
/// From this release on, an overlapping step holds nothing that another step would have to wait for.
pub const FULL_OVERLAP: (u32, u32) = (22, 5);

pub(super) struct Slurm {
    pub job: String,
}

/// Nodes that one step can cover, and how that step asks for their GPUs.
struct Part {
    set: NodeSet,
    gpu_request: OnceLock<GpuRequest>,
}

impl Part {
    fn gpu_request(&self, job: &str) -> GpuRequest {
        *self.gpu_request.get_or_init(|| step::choose_gpu_request(job, &self.set))
    }
}

impl Launcher for Slurm {
    fn ifs_on(&self, node: &str, args: &[&str]) -> Result<Command> {
        let (parts, node) = (parts(&self.job)?, node.to_owned());
        let part = parts.iter().find(|part| part.set.nodes.contains(&node));
        let part = part.with_context(|| format!("{node} is not a node of Slurm job {}", self.job))?;
        let would_wait = !part.set.gpus.is_empty() && version().is_some_and(|version| version < FULL_OVERLAP);
        let gpus = if would_wait { GpuRequest::Nothing } else { part.gpu_request(&self.job) };
        let mut srun = step::srun(&self.job, &part.set, &[node], gpus);
        srun.arg(machine::own_program()?).args(args);
        Ok(srun)
    }

    /// One step starts all the nodes that are alike, and each takes its name from Slurm.
    fn start_nodes(&self, hosts: &[String]) -> Result<Vec<NodeCommand>> {
        let (hosts, mut commands) = (HashSet::<&String>::from_iter(hosts), Vec::new());
        for part in parts(&self.job)?.iter() {
            let nodes = Vec::from_iter(part.set.nodes.iter().filter(|node| hosts.contains(node)).cloned());
            let Some(first) = nodes.first() else { continue };
            let gpus = part.gpu_request(&self.job);
            let warning = (!step::gets_all_gpus(&part.set, gpus)).then(|| {
                format!("Slurm gives no step all of the job's GPUs on {first}; ask for them with --gres=gpu:N")
            });
            let mut command = step::srun(&self.job, &part.set, &nodes, gpus);
            shield::from_signals(command.args([&format!("--job-name={POOL_STEP}"), "--input=all"]));
            command.arg(machine::own_program()?).args(["internal", "node"]);
            commands.push(NodeCommand { command, nodes, warning });
        }
        Ok(commands)
    }

    /// Even a task for the caller's own node is a step, so that Slurm accounts for it like the others.
    fn route_to(&self, _own_node: &str, node: &NodeStatus, _all: &[NodeStatus]) -> Route {
        Route::Through { launcher: LauncherKind::Slurm { job: self.job.clone() }, host: node.name.clone() }
    }

    /// Reads a line such as `srun: error: n2: task 1: Killed` or `srun: error: Node failure on n2`.
    fn failed_node<'a>(&self, line: &'a str) -> Option<(&'a str, &'a str)> {
        let error = line.strip_prefix("srun: error: ")?;
        if let Some(node) = error.strip_prefix("Node failure on ") {
            return Some((node, super::NODE_FAILED));
        }
        let (node, rest) = error.split_once(": task")?;
        Some((node, rest.split_once(": ")?.1))
    }

    /// srun says this even with `--quiet`, where the site cannot bind tasks to cores and none were to be bound.
    fn is_remark(&self, line: &str) -> bool {
        line.strip_prefix("srun: ").is_some_and(|rest| rest.starts_with("cluster configuration lacks"))
    }

    fn job_variables(&self) -> Vec<(OsString, Option<OsString>)> {
        step::job_variables()
    }

    fn replica_warning(&self) -> Option<&'static str> {
        let warning = "when a node fails, Slurm ends the whole job unless it was submitted with --no-kill";
        (!outlives_nodes(&self.job)).then_some(warning)
    }

    fn job_marker(&self) -> Option<Variable> {
        Some(Variable { name: "SLURM_JOB_ID", value: self.job.clone() })
    }

    fn occupied_nodes(&self) -> Result<Vec<String>> {
        resize::nodes_of_steps(&self.job, &[POOL_STEP, "extern"])
    }

    fn check_shrinkable(&self) -> Result<()> {
        resize::check(&self.job)
    }

    fn give_back(&self, nodes: &[String]) -> Result<()> {
        resize::shrink(&self.job, nodes)
    }

    /// The answer is no if Slurm is slow to give one, since little time is left when this is asked.
    fn is_job_ending(&self) -> bool {
        let (job, (sender, answer)) = (self.job.clone(), mpsc::channel());
        thread::spawn(move || _ = sender.send(job::is_completing(&job)));
        answer.recv_timeout(HURRIED_ANSWER_TIME) == Ok(true)
    }
}

/// Asks the controller once in the life of this process.
fn parts(job: &str) -> Result<Arc<[Part]>> {
    static KNOWN: Mutex<BTreeMap<String, Arc<[Part]>>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock();
    if !known.contains_key(job) {
        let sets = job::node_sets(job).with_context(|| format!("cannot find the nodes of Slurm job {job}"))?;
        known.insert(job.into(), sets.into_iter().map(|set| Part { set, gpu_request: OnceLock::new() }).collect());
    }
    Ok(known[job].clone())
}

/// The id of the job that this process runs in, if any.
pub fn job() -> Option<String> {
    env::var("SLURM_JOB_ID").ok().filter(|id| !id.is_empty())
}

/// Lists the names of the job's nodes, in all its components.
pub fn nodes(job: &str) -> Result<Vec<String>> {
    Ok(parts(job)?.iter().flat_map(|part| part.set.nodes.clone()).collect())
}

/// Whether srun has started this same command several times over.
pub fn is_one_of_several_tasks() -> bool {
    let number = |name| env::var(name).ok().and_then(|text| text.parse::<u32>().ok());
    // A script in the first task may well be the only one to call ifs, as the shell of `srun --pty` is. A task of a pool
    // has the number of its daemon's.
    let is_task_itself = number("SLURM_TASK_PID") == Some(std::process::id());
    let in_later_task = number("SLURM_PROCID").is_some_and(|rank| rank > 0) && env::var_os("IFS_NODE").is_none();
    number("SLURM_STEP_NUM_TASKS").is_some_and(|count| count > 1) && (is_task_itself || in_later_task)
}

/// Gives the time until the job's limit. That is `None` outside a job, and in one without a limit.
pub fn time_left() -> Option<Duration> {
    let complain = |error: &_| terminal::note(format_args!("the job's end is unknown; give --deadline: {error:#}"));
    job::time_left(&job()?).inspect_err(complain).ok()?
}

/// Gives the time that this cluster leaves between SIGTERM and SIGKILL, or `None` outside a job.
pub fn kill_wait() -> Option<Duration> {
    job().and_then(|_| job::kill_wait())
}
