//! A task's environment: its caller's, with what describes a node made true for this one.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Result;

use crate::machine::{self, GPU_VARIABLES};
use crate::processes::Variable;
use crate::settings::LauncherSetup;
use crate::shims;
use crate::task::remote::travels;
use crate::task_link::Start;

const NODE_VARIABLES: [&str; 9] = [
    "SLURMD_NODENAME",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_JOB_GPUS",
    "SLURM_NODEID",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_TOPOLOGY_ADDR",
    "SLURM_TOPOLOGY_ADDR_PATTERN",
];

type Variables = BTreeMap<OsString, OsString>;

pub fn of_task(setup: &LauncherSetup, start: &Start) -> Result<Variables> {
    let (mut all, assignment) = (Variables::from_iter(start.env.iter().cloned()), &start.assignment);
    if start.caller_host != machine::hostname() {
        let has_hostname = all.contains_key(OsStr::new("HOSTNAME"));
        all.retain(|name, _| travels(name));
        all.extend(has_hostname.then(|| ("HOSTNAME".into(), machine::hostname().into())));
        provide_tmpdir(&mut all);
    }
    if !assignment.is_local && env::var_os("SLURMD_NODENAME").is_some() {
        NODE_VARIABLES.into_iter().for_each(|name| set(&mut all, name, env::var_os(name)));
    }
    for name in GPU_VARIABLES {
        // A caller that has chosen among its own node's GPUs is taken at its word.
        let is_chosen = all.get(OsStr::new(name)).is_some_and(|list| *list != *assignment.caller_gpus.join(","));
        if !assignment.gpus.is_empty() {
            set(&mut all, name, Some(assignment.gpus.join(",").into()));
        } else if !assignment.is_local && !is_chosen {
            set(&mut all, name, env::var_os(name));
        }
    }
    let mut chain = all.remove(OsStr::new(Variable::TASK_CHAIN)).unwrap_or_default();
    chain.push(format!("{}{}", if chain.is_empty() { "" } else { "," }, assignment.id.0));
    let path = all.get(OsStr::new("PATH")).map(|path| shims::for_this_machine(path)).transpose()?;
    set(&mut all, "PATH", path);
    set(&mut all, Variable::TASK_CHAIN, Some(chain));
    set(&mut all, "IFS_MOUNT", Some(setup.mount.as_os_str().into()));
    set(&mut all, "IFS_NODE", Some(setup.node.clone().into()));
    Ok(all)
}

/// A batch script makes its `TMPDIR` on its own node only. Like `srun`, this makes it here too, or else names another.
fn provide_tmpdir(all: &mut Variables) {
    let Some(dir) = all.get(OsStr::new("TMPDIR")).filter(|dir| Path::new(dir).is_absolute()).cloned() else { return };
    if !Path::new(&dir).is_dir() && DirBuilder::new().recursive(true).mode(0o700).create(&dir).is_err() {
        for name in ["TMPDIR", "TMP", "TEMP"] {
            all.entry(name.into())
                .and_modify(|value| *value = if *value == dir { "/tmp".into() } else { value.clone() });
        }
    }
}

fn set(all: &mut Variables, name: &str, value: Option<OsString>) {
    match value {
        Some(value) => all.insert(name.into(), value),
        None => all.remove(OsStr::new(name)),
    };
}
