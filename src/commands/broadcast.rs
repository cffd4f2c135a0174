//! `ifs broadcast` copies files to the nodes before they are needed.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use ifs_launch::pool_paths;
use ifs_proto::control::{Command, MAX_INODES};
use walkdir::WalkDir;

use crate::args::lists::PathList;
use crate::args::pool_choice::PoolChoice;
use crate::output::{self, Usage};

#[derive(clap::Args)]
pub struct Args {
    /// Copy to these nodes only, separated by commas [default: all]
    #[arg(long, value_name = "LIST")]
    nodes: Option<String>,
    #[command(flatten)]
    paths: PathList,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    let listed = args.nodes.iter().flat_map(|list| list.split([',', ' ', '\n', '\r', '\t']));
    let nodes: Vec<_> = listed.filter(|name| !name.is_empty()).map(String::from).collect();
    ensure!(args.nodes.is_none() || !nodes.is_empty(), Usage("--nodes names no node".into()));
    let paths = args.paths.required()?;
    let mut client = args.pool.connect(&paths)?;
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for root in &paths {
        pool_paths::stat_inside(&mut client, root)?;
        for entry in WalkDir::new(root) {
            let entry = entry.map_err(pool_paths::walk_error)?;
            // A link in a tree counts if it leads to a file of the pool.
            let Some(info) = entry.path().metadata().ok().filter(|info| info.is_file()) else { continue };
            if client.holds_device(info.dev())? && seen.insert(info.ino()) {
                files.push((info.ino(), info.len()));
            }
        }
    }
    let bytes_of = |files: &[(u64, u64)]| files.iter().fold(0u64, |sum, (_, bytes)| sum.saturating_add(*bytes));
    let bar = output::progress_bar(bytes_of(&files), true);
    for batch in files.chunks(MAX_INODES) {
        let (before, bytes) = (bar.position(), bytes_of(batch));
        let command =
            Command::Broadcast { inodes: batch.iter().map(|(inode, _)| *inode).collect(), nodes: nodes.clone() };
        client.call_with_progress::<()>(&command, |done, total| {
            bar.set_position(before.saturating_add((bytes as f64 * done as f64 / total.max(1) as f64) as u64));
        })?;
        bar.set_position(before.saturating_add(bytes));
    }
    Ok(())
}
