//! `ifs report` shows the job so far, as text, JSON or a page.

use std::path::PathBuf;

use anyhow::Result;

use crate::args::pool_choice::PoolChoice;
use crate::output;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write a page with plots, which needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    pool: PoolChoice,
}

pub fn run(Args { json, html, pool }: Args) -> Result<()> {
    let report = Report::fetch(&mut pool.connect(&[])?)?;
    html.iter().try_for_each(|file| report.write_page(file))?;
    match html {
        _ if json => output::json(&report.totals),
        None => output::line(report.text()),
        Some(_) => Ok(()),
    }
}
