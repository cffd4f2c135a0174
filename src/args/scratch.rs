//! Reads `--scratch PATTERN` and `--scratch-from FILE`, and checks the patterns.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ifs_proto::scratch::{self, Patterns};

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

impl ScratchFlags {
    /// The patterns for the folders that are written back to, of which there must be one if a pattern is given.
    pub fn read(&self, folders: &[&Path]) -> Result<Vec<String>> {
        let is_given = !self.scratch.is_empty() || !self.scratch_from.is_empty();
        ensure!(!is_given || !folders.is_empty(), Usage("scratch patterns need a folder that is written back".into()));
        let mut patterns = Vec::new();
        for file in &self.scratch_from {
            for (number, line) in lists::lines(&lists::read_list(file)?) {
                let fault = |fault: String| Usage(format!("{file:?}, line {number}: {fault}"));
                let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
                let text = text.ok_or_else(|| fault("it is not UTF-8 text".into()))?;
                if !text.trim_start().starts_with('#') {
                    patterns.push(pattern(text).map_err(|cause| fault(format!("{:?}: {cause}", text.trim())))?);
                }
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
