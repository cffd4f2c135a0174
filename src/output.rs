//! Prints results on standard output. Messages on standard error come from `ifs_launch::terminal`, and are re-exported
//! here.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
pub use ifs_launch::terminal::{Usage, count, note, progress_bar, size, text};
use serde::Serialize;

/// Prints help in full, and a complaint about the arguments as one line.
pub fn usage_error(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let full = error.to_string();
    let said = full.split("\n\n").filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let said: Vec<_> = said.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    note(format_args!("{} (see --help)", said.join("; ").trim_start_matches("error: ")));
    ExitCode::from(2)
}

/// Prints one line on standard output. Unlike `println!`, it survives a closed pipe.
pub fn line(result: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{result}")?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// Lays out columns without borders.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
