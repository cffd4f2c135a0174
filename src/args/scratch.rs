//! Reads `--scratch PATTERN` and `--scratch-from FILE`, and checks the patterns.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ifs_proto::scratch::{self, Patterns};

use super::entries::{self, Entry};
use super::lists;
use crate::output::Usage;

#[derive(clap::Args)]
pub struct ScratchFlags {
    /// Keep what matches in the pool, and never write it back; gitignore syntax; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    scratch: Vec<String>,
    /// Read such patterns from FILE, one a line; they count before those of --scratch; may be repeated
    #[arg(long, value_name = "FILE")]
    scratch_from: Vec<PathBuf>,
}

/// Spaces around a pattern are stray, unless a backslash says otherwise.
fn pattern(text: &str) -> Result<String, String> {
    let (text, trimmed) = (text.trim_start(), text.trim());
    let is_escaped = trimmed.ends_with('\\') && text[trimmed.len()..].starts_with(' ');
    let pattern = &text[..trimmed.len() + usize::from(is_escaped)];
    scratch::check(pattern).map(|()| pattern.into())
}

/// Gives `None` for a comment or an empty cell.
fn listed_pattern(entry: &Entry) -> Result<Option<String>, String> {
    let is_plain = entry.line.trim_ascii() == &*entry.text;
    let text = str::from_utf8(if is_plain { entry.line } else { &entry.text }).map_err(|_| "it is not UTF-8 text")?;
    if text.is_empty() || text.trim_start().starts_with('#') {
        return Ok(None);
    }
    if entry.is_ragged {
        return Err("it has more cells than other lines; if it is one pattern, put it in double quotes".into());
    }
    // Taking the pattern `*,v` for a row of a table would drop every result.
    if !is_plain && text == "*" && !entry.line.windows(3).any(|it| it == b"\"*\"") {
        return Err("it may be one pattern or a row with the cell *; put the pattern in double quotes".into());
    }
    pattern(text).map(Some).map_err(|cause| format!("{:?}: {cause}", text.trim()))
}

impl ScratchFlags {
    /// The patterns for the folders that are written back to, of which there must be one if a pattern is given.
    pub fn read(&self, folders: &[&Path]) -> Result<Vec<String>> {
        let is_given = !self.scratch.is_empty() || !self.scratch_from.is_empty();
        ensure!(
            !is_given || !folders.is_empty(),
            Usage("scratch patterns need a folder that is written back, as by --overlay or --output".into())
        );
        let mut patterns = Vec::new();
        for file in &self.scratch_from {
            let list = lists::read_list(file)?;
            for entry in entries::split(file, &list).map_err(|fault| Usage(format!("{file:?}: {fault}")))? {
                let fault = |fault: String| Usage(format!("{file:?}, line {}: {fault}", entry.number));
                patterns.extend(listed_pattern(&entry).map_err(fault)?);
            }
        }
        patterns.extend(self.scratch.iter().cloned());
        for pattern in &patterns {
            // `/work` may well be meant for the top of a folder that is itself called `/work`.
            let below = |folder: &&Path| Path::new(pattern).strip_prefix(folder).ok().filter(|it| *it != Path::new(""));
            if let Some(rest) = folders.iter().find_map(below) {
                let cure = Path::new("/").join(rest);
                return Err(Usage(format!(
                    "the scratch pattern {pattern:?} counts from the folder's top; write {cure:?}"
                ))
                .into());
            }
        }
        Patterns::new(&patterns).map_err(Usage)?;
        Ok(patterns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(list: &str) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::with_suffix(".csv")?;
        std::fs::write(&file, list)?;
        ScratchFlags { scratch: Vec::new(), scratch_from: vec![file.path().into()] }.read(&[Path::new("/project")])
    }

    #[test]
    fn patterns_may_come_from_a_spreadsheet() {
        assert_eq!(patterns("# scratch,\r\nwork/,large\r\n,\r\n\"*.{a,b}\",\r\n").unwrap(), ["work/", "*.{a,b}"]);
        assert_eq!(patterns(" a\\  \n\"*,v\"\n").unwrap(), ["a\\ ", "*,v"]);
        assert_eq!(patterns("# scratch\n*.tmp,small\nwork/,large\n").unwrap(), ["*.tmp", "work/"]);
        assert!(patterns("work/\n*.tmp,small\n").unwrap_err().to_string().contains("line 2: it has more cells"));
    }

    #[test]
    fn no_guess_makes_everything_scratch() {
        assert!(patterns("*,v\n*,w\n").unwrap_err().to_string().contains("line 1: it may be one pattern"));
        assert_eq!(patterns("\"*\",\n!out/,\n").unwrap(), ["*", "!out/"]);
    }
}
