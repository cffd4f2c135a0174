//! Reaches a pool that was started from a machine that is not one of its nodes, such as a login node.
//!
//! A file there records one of the nodes, so that `ifs status` and `ifs down` can be sent on to it.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use ifs_client::Mount;

use crate::launcher::slurm;
use crate::task::Target;
use crate::{json_lines, machine, signals};

fn record_file() -> Result<PathBuf> {
    Ok(machine::user_dir()?.join(format!("remote-pool-{}", slurm::job().unwrap_or_default().replace('/', "_"))))
}

pub fn remember(entry_node: &Target) -> Result<()> {
    Ok(json_lines::send(File::create(record_file()?)?, entry_node)?)
}

pub fn forget() {
    let _ = record_file().map(fs::remove_file);
}

/// If no pool is mounted here but one was started from here, runs this same command on its node.
pub fn forward(named: Option<&Path>) -> Result<Option<ExitCode>> {
    // On a node, where a shared TMPDIR shows the same file, the command must not be sent on again.
    if std::env::var_os("IFS_NODE").is_some() {
        return Ok(None);
    }
    let wanted = match Mount::find([""; 0], named) {
        Err(ifs_client::Error::NoPool { .. }) => None,
        Err(ifs_client::Error::NotMounted { mount, .. }) => Some(mount),
        _ => return Ok(None),
    };
    let Some(record) = record_file().ok().and_then(|file| File::open(file).ok()) else { return Ok(None) };
    let entry_node = json_lines::receive::<Target>(&mut BufReader::new(record))?;
    let Some(entry_node) = entry_node.filter(|entry_node| wanted.is_none_or(|point| point == entry_node.mount)) else {
        return Ok(None);
    };
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    Ok(Some(entry_node.ifs(args.iter().map(|arg| &**arg))?.finish(false, &signals::for_child()?)?.into()))
}
