//! The `ifs` command. This crate parses arguments and prints results; `ifs-launch` and `ifs-collective` do the work.

mod args;
mod commands;
mod output;
mod report;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Libraries that log routine events as warnings and errors. They stay silent unless `IFS_LOG` names them.
const CHATTY: [&str; 3] = ["openraft", "fuser", "quinn_udp"];

fn main() -> ExitCode {
    if let Some(outcome) = commands::run_shim() {
        return outcome.unwrap_or_else(report);
    }
    let cli = match commands::Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return output::usage_error(&error),
    };
    start_logging();
    cli.run().unwrap_or_else(report)
}

fn report(error: anyhow::Error) -> ExitCode {
    if error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::FAILURE;
    }
    output::note(format_args!("{error:#}"));
    ExitCode::from(if error.is::<output::Usage>() { 2 } else { 1 })
}

fn start_logging() {
    let asked = std::env::var("IFS_LOG").unwrap_or_default();
    let mut filter = Targets::new().with_targets(CHATTY.map(|name| (name, LevelFilter::OFF)));
    filter = filter.with_default(LevelFilter::WARN);
    match asked.parse::<Targets>() {
        _ if asked.is_empty() => (),
        Ok(asked) => {
            filter = filter.with_default(asked.default_level().unwrap_or(LevelFilter::WARN)).with_targets(asked)
        }
        Err(error) => output::note(format_args!("IFS_LOG is ignored: {error}")),
    }
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_ansi(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
