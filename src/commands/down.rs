//! `ifs down` saves a pool and stops it.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use ifs_launch::stop::{self, Options};

use crate::args::pool_choice::PoolChoice;
use crate::output;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// Stop even if outputs cannot be saved, and clear the mount of a daemon that has died
    #[arg(long)]
    force: bool,
    /// Stop without trying to save
    #[arg(long, hide = true)]
    discard: bool,
    /// Leave the advice to `ifs run`
    #[arg(long, hide = true)]
    from_run: bool,
    /// Save small files first, and name what is left after this time
    #[arg(long, hide = true, value_parser = clap::value_parser!(u64).range(..1 << 48))]
    within_ms: Option<u64>,
    /// Write the report's page once saving is over
    #[arg(long, hide = true)]
    report: Option<PathBuf>,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(Args { force, discard, from_run, within_ms, report, pool }: Args) -> Result<ExitCode> {
    let options = Options { force, discard, from_run, within: within_ms.map(Duration::from_millis) };
    stop::stop(pool.named(), options, |client| {
        if let Some(Err(error)) = report.map(|file| Report::fetch(client)?.write_page(&file)) {
            output::note(format_args!("there is no report: {error:#}"));
        }
    })
}
