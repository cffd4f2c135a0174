//! Takes nodes out of a running Slurm job.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::job::{answer_of, ask, column, expand, node_sets};

/// After a resize Slurm refuses all updates until its database has the job anew. Without a database, that is for good.
const BUSY: &str = "DB index is being set";
const TRIES: u32 = 10;
const PAUSE: Duration = Duration::from_secs(2);

/// Lists the nodes of the job's steps, apart from the steps with these names. The batch script is a step too.
pub fn nodes_of_steps(job: &str, apart_from: &[&str]) -> Result<Vec<String>> {
    let table = ask("squeue", &["--noheader", "--steps", "--format=%N %j", "--jobs", job])?;
    let steps =
        table.lines().filter_map(|line| line.trim().split_once(' ')).filter(|step| !apart_from.contains(&step.1));
    let lists = Vec::from_iter(steps.map(|step| step.0));
    if lists.is_empty() { Ok(Vec::new()) } else { expand(&lists.join(",")) }
}

/// A resize to the same nodes cannot serve as a trial, since it may use up the only one that the job gets.
pub fn check(job: &str) -> Result<()> {
    ensure!(
        !ask("scontrol", &["show", "config"])?.contains("disable_job_shrink"),
        "the site has set disable_job_shrink"
    );
    ensure!(node_sets(job)?.iter().all(|set| set.het_group.is_none()), "it is a heterogeneous job");
    update(job, &format!("JobName={}", column(job, "%j")?))
}

pub fn shrink(job: &str, without: &[String]) -> Result<()> {
    let kept = node_sets(job)?.into_iter().flat_map(|set| set.nodes).filter(|node| !without.contains(node));
    update(job, &format!("NodeList={}", Vec::from_iter(kept).join(",")))
}

fn update(job: &str, setting: &str) -> Result<()> {
    // scontrol leaves two scripts in its directory.
    let (dir, id) = (tempfile::tempdir()?, format!("JobId={job}"));
    let attempt = || answer_of(Command::new("scontrol").args(["update", &id, setting]).current_dir(&dir)).map(drop);
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if error.to_string().contains(BUSY) => thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
    attempt()
}
