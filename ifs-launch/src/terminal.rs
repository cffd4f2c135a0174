//! Messages and progress bars on standard error, in which names always stay text.

use std::ffi::OsStr;
use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// An error that ends the command with status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Prints one line on standard error.
pub fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("ifs: {}\n", text(message.to_string())).as_bytes());
}

/// Spells out the control characters and stray bytes of a name, so that it stays on its line.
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

/// Lists the first few of `names`, and counts the rest.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    let shown = names.iter().take(8).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > 8 { format!("{shown} and {} more", names.len() - 8) } else { shown }
}

/// Draws a bar on standard error, if that is a terminal. It counts bytes, or else steps.
pub fn progress_bar(total: u64, in_bytes: bool) -> ProgressBar {
    let template = match in_bytes {
        true => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        false => "{wide_bar} {pos}/{len} {eta}",
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(text(OsStr::from_bytes(b"a\n\x1b[2J\xff \xc3\xa9")), "a\\n\\u{1b}[2J\\xff é");
    }
}
