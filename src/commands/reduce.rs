//! `ifs reduce` combines files up a tree, on the nodes that hold them.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ifs_collective::reduce::{self, Failure, Options};

use crate::args::lists::PathList;
use crate::args::pool_choice::PoolChoice;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The result, in or outside the pool; it appears whole or not at all
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// The order of inputs does not matter, so each node may combine all of its own first
    #[arg(long)]
    commutative: bool,
    /// The most inputs of one combiner
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..=4096))]
    fan_in: u16,
    /// Combiners at once on each node
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    #[command(flatten)]
    paths: PathList,
    #[command(flatten)]
    pool: PoolChoice,
    /// The combiner. The words {inputs} and {output} become paths; without {output}, its standard output is taken
    #[arg(value_name = "CMD", last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    reduce::check_combiner(&args.command)?;
    let paths = args.paths.required()?;
    ensure!(!paths.is_empty(), "the list of inputs is empty");
    let mut client = args.pool.connect(&[&paths[..], std::slice::from_ref(&args.output)].concat())?;
    let options = Options {
        command: args.command,
        output: args.output,
        commutative: args.commutative,
        fan_in: args.fan_in.into(),
        jobs: args.jobs.into(),
    };
    if let Err(error) = reduce::reduce(&mut client, &paths, &options) {
        let failure = error.downcast::<Failure>()?;
        output::note(&failure);
        failure.stderr.lines().for_each(|line| _ = writeln!(io::stderr(), "  {}", output::text(line)));
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}
