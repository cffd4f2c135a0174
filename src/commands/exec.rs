//! `ifs exec` runs a command on the node that is named, or on the best one for its inputs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use ifs_launch::exec;
use scheduler_hook::Placer;

use crate::args::lists::ListFile;
use crate::args::pool_choice::PoolChoice;
use crate::args::requirements::Requirements;

#[derive(clap::Args)]
pub struct Args {
    /// A file or directory that the command reads; may be repeated
    #[arg(long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    more_inputs: ListFile,
    /// Run on this node [default: where the command would finish first]
    #[arg(long, value_name = "NAME", conflicts_with = "require")]
    node: Option<String>,
    #[command(flatten)]
    requirements: Requirements,
    #[command(flatten)]
    pool: PoolChoice,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let inputs = args.more_inputs.after(args.inputs)?;
    let client = args.pool.connect(&inputs)?;
    if let Some(node) = &args.node {
        return exec::run_on(client, node, args.command);
    }
    let mut placer = Placer::new(client);
    let best = placer.book(&args.requirements.task(inputs).until_finished(), 1)?;
    exec::run_on(placer.into_client(), &best[0].name, args.command)
}
