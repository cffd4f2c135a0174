//! The flags that say where a pool starts and what it attaches, which `run` and `up` share.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use ifs_launch::pool::Launch;
use ifs_proto::control::LauncherKind;

use super::in_place::InPlaceFlags;
use super::pool_flags::PoolFlags;
use super::scratch::ScratchFlags;
use super::{attachments, hosts};

const MAX_LOCAL_NODES: i64 = 256;

#[derive(clap::Args)]
pub struct LaunchFlags {
    /// Start N nodes on this machine, named n0, n1, ... [default: one on each node of the batch job, else one here]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_LOCAL_NODES))]
    local: Option<u32>,
    /// Start a node on each host in FILE, over ssh; a PBS node file will do
    #[arg(long, value_name = "FILE", conflicts_with = "local")]
    hostfile: Option<PathBuf>,
    /// Show this folder read-only in the pool, as NAME or by its own name
    #[arg(long, value_name = "SOURCE[:NAME]")]
    input: Vec<OsString>,
    /// Show this folder in the pool, and write changes back to it
    #[arg(long, value_name = "TARGET[:NAME]")]
    output: Vec<OsString>,
    #[command(flatten)]
    scratch: ScratchFlags,
    #[command(flatten)]
    pool: PoolFlags,
}

impl LaunchFlags {
    /// Reads the host file and checks the folders, so that a mistake shows before any node starts.
    pub fn read(self, in_place: &InPlaceFlags) -> Result<Launch> {
        let (launcher, hosts) = hosts(&self)?;
        let mut attachments = attachments::parse(&self.input, &self.output)?;
        attachments.extend(in_place.attachments()?);
        attachments::set_scratch(&mut attachments, &self.scratch)?;
        let mut launch = Launch { launcher, hosts, attachments, settings: self.pool.into() };
        ifs_launch::in_place::arrange(&mut launch.attachments, &mut launch.settings)?;
        ifs_launch::pitfalls::warn(&launch.attachments, &launch.settings);
        Ok(launch)
    }
}

fn hosts(flags: &LaunchFlags) -> Result<(LauncherKind, Vec<String>)> {
    let found = if flags.local.is_some() { None } else { hosts::find(flags.hostfile.as_deref())? };
    let local_names = || (0..flags.local.unwrap_or(1)).map(|index| format!("n{index}")).collect();
    Ok(found.unwrap_or_else(|| (LauncherKind::Local, local_names())))
}
