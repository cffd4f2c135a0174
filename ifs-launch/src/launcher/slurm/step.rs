//! Builds the `srun` of a step that has one task on each of its nodes, with all that the job holds there.

use std::env;
use std::ffi::OsString;
use std::process::{Command, Stdio};

use super::job::{self, NodeSet};

/// Variables that start like this are meant for the user's own steps. They would give one of ifs's a share of the
/// cores or GPUs, a time limit, or other streams.
const FOREIGN_SETTINGS: [&str; 29] = [
    "SLURM_BCAST",
    "SLURM_CONSTRAINT",
    "SLURM_CPUS_PER_",
    "SLURM_CPU_BIND",
    "SLURM_DEBUG",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU",
    "SLURM_GRES",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_MEM_BIND",
    "SLURM_NCORES_",
    "SLURM_NPROCS",
    "SLURM_NSOCKETS_",
    "SLURM_NTASKS",
    "SLURM_OOM_KILL_STEP",
    "SLURM_OVERCOMMIT",
    "SLURM_RESV_PORTS",
    "SLURM_SRUN_MULTI",
    "SLURM_STD",
    "SLURM_STEP_GRES",
    "SLURM_THREADS_PER_CORE",
    "SLURM_TIMELIMIT",
    "SLURM_TRES_",
    "SLURM_UNBUFFEREDIO",
    "SRUN_",
];
/// The variables that a step of ifs's sets or changes, and from which a later `srun` would take its shape.
const SET_BY_STEP: [&str; 19] = [
    "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
    "SLURM_CPU_BIND_VERBOSE",
    "SLURM_DISTRIBUTION",
    "SLURM_EXPORT_ENV",
    "SLURM_GPUS",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_NODE",
    "SLURM_MPI_TYPE",
    "SLURM_NNODES",
    "SLURM_NODELIST",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_TASKS_PER_NODE",
    "SLURM_TRES_PER_TASK",
];
const MEMORY_VARIABLES: [&str; 3] = ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"];

/// A way to ask for a step's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuRequest {
    /// The step repeats the job's request, as it does by default.
    Inherited,
    ByType,
    PerNode,
    Total,
    Nothing,
}

/// The step's tasks run on if some of them end or their nodes fail. Its program and arguments are yet to be added.
pub fn srun(job: &str, set: &NodeSet, nodes: &[String], gpus: GpuRequest) -> Command {
    let (mut srun, count) = (Command::new("srun"), nodes.len());
    srun.args([format!("--jobid={job}"), format!("--nodes={count}"), format!("--ntasks={count}")]);
    srun.arg(format!("--nodelist={}", nodes.join(",")));
    srun.args(["--quiet", "--overlap", "--ntasks-per-node=1", "--cpu-bind=none", "--mem=0", "--mpi=none"]);
    srun.args(["--export=ALL", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--chdir=/"]);
    srun.args(gpu_flags(set, count, gpus));
    for (name, _) in foreign_settings() {
        srun.env_remove(name);
    }
    if let Some(group) = set.het_group {
        srun.arg(format!("--het-group={group}"));
        // Slurm leaves these as the first component has them.
        for name in MEMORY_VARIABLES {
            match env::var_os(format!("{name}_HET_GROUP_{group}")) {
                Some(value) => srun.env(name, value),
                None => srun.env_remove(name),
            };
        }
    }
    srun
}

fn foreign_settings() -> impl Iterator<Item = (OsString, OsString)> {
    let is_foreign = |name: &str| FOREIGN_SETTINGS.iter().any(|start| name.starts_with(start));
    env::vars_os().filter(move |(name, _)| name.to_str().is_some_and(is_foreign))
}

/// Lists the changes that give a program in such a step this process's view of the job.
pub fn job_variables() -> Vec<(OsString, Option<OsString>)> {
    // This one describes the machine, and not the job.
    let removed = foreign_settings().filter(|(name, _)| name != "SLURM_GPUS_ON_NODE");
    let changed = SET_BY_STEP.into_iter().map(|name| (name.into(), env::var_os(name)));
    changed.chain(removed.map(|(name, value)| (name, Some(value)))).collect()
}

fn gpu_flags(set: &NodeSet, node_count: usize, request: GpuRequest) -> Vec<String> {
    let per_node = gpu_count(set);
    let (gres, total) = match request {
        GpuRequest::Inherited => return Vec::new(),
        GpuRequest::Nothing => return vec!["--gres=none".into()],
        GpuRequest::ByType => (set.gpus.iter().map(|(name, count)| format!("{name}:{count}")).collect(), None),
        GpuRequest::PerNode => (vec![format!("gpu:{per_node}")], None),
        GpuRequest::Total => (Vec::new(), Some(format!("--gpus={}", per_node as usize * node_count))),
    };
    // A step that names any generic resource inherits none.
    let others = set.asked_per_node.iter().filter(|gres| !job::is_gpu(gres)).cloned();
    let gres = Vec::from_iter(gres.into_iter().chain(others)).join(",");
    total.into_iter().chain((!gres.is_empty()).then(|| format!("--gres={gres}"))).collect()
}

fn gpu_count(set: &NodeSet) -> u32 {
    set.gpus.iter().map(|(_, count)| count).sum()
}

/// Whether a step that asks in this way has every GPU that the job holds on its nodes.
pub fn gets_all_gpus(set: &NodeSet, request: GpuRequest) -> bool {
    let count = |gres: &String| gres.rsplit(':').next().and_then(|count| count.parse().ok()).unwrap_or(1);
    let asked: u32 = set.asked_per_node.iter().filter(|gres| job::is_gpu(gres)).map(count).sum();
    match request {
        GpuRequest::Inherited => asked == gpu_count(set) && !set.asked_for_total,
        GpuRequest::Nothing => set.gpus.is_empty(),
        GpuRequest::ByType | GpuRequest::PerNode | GpuRequest::Total => true,
    }
}

/// Finds the best request that Slurm grants. Which those are depends on its version and on how the job asked, and only
/// trying tells. A job that asked for its GPUs by the node needs no trial.
pub fn choose_gpu_request(job: &str, set: &NodeSet) -> GpuRequest {
    if set.gpus.is_empty() || gets_all_gpus(set, GpuRequest::Inherited) {
        return GpuRequest::Inherited;
    }
    let is_granted = |&request: &GpuRequest| {
        let mut trial = srun(job, set, &set.nodes, request);
        trial.args(["--immediate=10", "--job-name=ifs-trial", "true"]).stdin(Stdio::null());
        trial.output().is_ok_and(|done| done.status.success())
    };
    let requests = [GpuRequest::ByType, GpuRequest::PerNode, GpuRequest::Total, GpuRequest::Inherited];
    requests.into_iter().find(is_granted).unwrap_or(GpuRequest::Nothing)
}
