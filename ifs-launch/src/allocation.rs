//! Finds the batch job that this process runs in, and the hosts that the job was given.

use std::env;
use std::path::PathBuf;

use anyhow::Result;
use ifs_proto::control::LauncherKind;

use crate::launcher::{flux, slurm};

/// One of these is set in every job of a scheduler that ifs knows.
const JOB_VARIABLES: [&str; 6] =
    ["SLURM_JOB_ID", "FLUX_URI", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "SGE_JOB_SPOOL_DIR"];

pub struct Allocation {
    pub launcher: LauncherKind,
    pub hosts: Hosts,
}

/// A host may be named more than once.
pub enum Hosts {
    Listed(Vec<String>),
    /// The file that this variable names has one at the start of each line.
    InFile(&'static str, PathBuf),
}

pub fn is_in_batch_job() -> bool {
    JOB_VARIABLES.into_iter().any(|name| variable(name).is_some())
}

/// In a task of a job array, gives the variable that numbers it, and its value.
pub fn array_index() -> Option<(&'static str, String)> {
    let names = ["SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX", "SGE_TASK_ID"];
    // Outside an array, LSF gives 0 and Grid Engine gives `undefined`.
    let is_index = |(name, value): &(_, String)| value != "undefined" && (*name, &**value) != ("LSB_JOBINDEX", "0");
    names.into_iter().filter_map(|name| Some((name, variable(name)?))).find(is_index)
}

/// Names the program that has started this same command as several tasks of the job, if one has.
pub fn started_several_times_by() -> Option<&'static str> {
    slurm::is_one_of_several_tasks().then_some("srun").or(flux::is_one_of_several_tasks().then_some("flux run"))
}

/// Gives `None` outside a job, and in one for which the scheduler lists no hosts.
pub fn find() -> Result<Option<Allocation>> {
    let in_file = |name| variable(name).map(|file| Hosts::InFile(name, file.into()));
    // A Flux instance may run within another scheduler's job. It hides Slurm's variables, but not those of the others.
    let (launcher, hosts) = if let Some(job) = slurm::job() {
        (LauncherKind::Slurm { job: job.clone() }, Some(Hosts::Listed(slurm::nodes(&job)?)))
    } else if flux::is_in_own_instance() {
        (LauncherKind::Flux, Some(Hosts::Listed(flux::hosts_by_rank()?)))
    } else if variable("FLUX_JOB_ID").is_some() {
        return Ok(None);
    } else if let Some(job) = variable("PBS_JOBID") {
        (LauncherKind::Pbs { job }, in_file("PBS_NODEFILE"))
    } else if variable("LSB_JOBID").is_some() {
        // The list reads `host slots host slots`.
        let listed = |list: String| Hosts::Listed(list.split_whitespace().step_by(2).map(String::from).collect());
        (LauncherKind::Lsf, variable("LSB_MCPU_HOSTS").map(listed).or(in_file("LSB_DJOB_HOSTFILE")))
    } else {
        (LauncherKind::GridEngine, in_file("PE_HOSTFILE"))
    };
    Ok(hosts.map(|hosts| Allocation { launcher, hosts }))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}
