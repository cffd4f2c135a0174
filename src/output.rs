//! What the user sees: results on standard output, everything else on standard error, and names always as text.

use std::ffi::OsStr;
use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// An error that ends the command with status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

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

/// One line on standard error.
pub fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("ifs: {}\n", text(message.to_string())).as_bytes());
}

/// One line on standard output. Unlike `println!`, it survives a closed pipe.
pub fn line(result: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{result}")?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// A name with its control characters and stray bytes spelled out, so that it stays on its line.
pub fn text(name: impl AsRef<OsStr>) -> String {
    let mut shown = String::new();
    for chunk in name.as_ref().as_bytes().utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_control() { shown.extend(letter.escape_default()) } else { shown.push(letter) }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A bar on standard error, if that is a terminal. It counts bytes, or else steps.
pub fn progress_bar(total: u64, in_bytes: bool) -> ProgressBar {
    let template = match in_bytes {
        true => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        false => "{wide_bar} {pos}/{len} {eta}",
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Columns without borders.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(text(OsStr::from_bytes(b"a\n\x1b[2J\xff \xc3\xa9")), "a\\n\\u{1b}[2J\\xff é");
    }
}
