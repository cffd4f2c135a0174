//! `ifs checkpoint` saves a running pool, or verifies or extracts a checkpoint without one.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use ifs_daemon::checkpoint::{self, Generation, Report};
use ifs_launch::pool_paths;
use ifs_launch::saving;
use serde_json::json;

use crate::args::pool_choice::PoolChoice;
use crate::output;

/// This many files are named on standard error. `--json` lists them all.
const FILES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// A folder of the global file system; if it holds a checkpoint, only what changed is saved
    dir: PathBuf,
    /// With --extract: a new or empty folder
    #[arg(requires = "extract", conflicts_with = "verify")]
    target: Option<PathBuf>,
    /// Check every record and byte of the checkpoint in DIR; needs no pool
    #[arg(long, group = "offline")]
    verify: bool,
    /// Write the files of the checkpoint in DIR to TARGET; needs no pool
    #[arg(long, group = "offline", requires = "target")]
    extract: bool,
    /// With --verify or --extract: use this generation [default: the newest]
    #[arg(long, value_name = "N", requires = "offline")]
    generation: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print nothing on success
    #[arg(long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(args: Args) -> Result<()> {
    match &args.target {
        Some(target) => tell(&args, &checkpoint::extract(&args.dir, args.generation, target)?, "extracted"),
        None if args.verify => tell(&args, &checkpoint::verify(&args.dir, args.generation)?, "verified"),
        None => save(&args),
    }
}

fn save(args: &Args) -> Result<()> {
    let mut client = args.pool.connect(&[])?;
    let dir = pool_paths::resolve_outside(&mut client, &args.dir)?;
    let saved = saving::checkpoint(&mut client, &dir)?;
    match (args.quiet, args.json) {
        (true, _) => Ok(()),
        (_, true) => output::json(&saved),
        _ => output::line(format_args!(
            "generation {}: {}, {} written in {:.1} s",
            saved.generation,
            output::count(saved.files as usize, "file"),
            output::size(saved.written_bytes),
            saved.seconds
        )),
    }
}

fn saved_at(generation: &Generation) -> String {
    humantime::format_rfc3339_seconds(generation.saved_at).to_string()
}

fn tell(args: &Args, report: &Report, done: &str) -> Result<()> {
    let Report { generation, generations, files, bytes, failed, lost, attached } = report;
    if args.json {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let failed: Vec<_> = failed.iter().map(|(path, cause)| json!({"path": text(path), "cause": cause})).collect();
        let lost: Vec<_> = lost.iter().map(|path| json!({"path": text(path)})).collect();
        let attached: Vec<_> =
            attached.iter().map(|(path, to)| json!({"path": text(path), "source": text(to)})).collect();
        let describe = |held: &Generation| json!({"generation": held.number, "saved_at": saved_at(held), "lost_files": held.lost_files});
        output::json(&json!({
            "generation": generation, "files": files, "bytes": bytes, "failed": failed, "lost": lost,
            "attached": attached, "generations": generations.iter().map(describe).collect::<Vec<_>>(),
        }))?;
    } else {
        let lost = lost.iter().map(|path| (path, "the pool had lost it before it was saved"));
        for (path, cause) in failed.iter().map(|(path, cause)| (path, cause.as_str())).chain(lost).take(FILES_SHOWN) {
            output::note(format_args!("{path:?}: {cause}"));
        }
        if !args.quiet {
            let (files, bytes) = (output::count(*files as usize, "file"), output::size(*bytes));
            output::line(format_args!("generation {generation}: {files}, {bytes} {done}"))?;
            for held in generations.iter().filter(|_| args.verify) {
                let state = match held.lost_files {
                    0 => "whole".into(),
                    lost => format!("with {}", output::count(lost as usize, "lost file")),
                };
                output::line(format_args!("holds generation {}, saved at {}, {state}", held.number, saved_at(held)))?;
            }
            for (path, source) in attached {
                output::line(format_args!("{path:?} is attached: files that {source:?} holds are left there"))?;
            }
        }
    }
    // A checkpoint that lacks only what the pool had lost is sound, but its extract is not complete.
    match failed.len() + if args.extract { lost.len() } else { 0 } {
        0 => Ok(()),
        count => bail!("{} of {:?} could not be {done}", output::count(count, "file"), args.dir),
    }
}
