//! Warns, before a pool starts, of the ways in which an existing job may give other results under it.

use std::fs;
use std::path::{Path, PathBuf};

use ifs_proto::scratch::Patterns;

use crate::allocation;
use crate::settings::{Attachment, Settings};
use crate::terminal::{note, text};

/// A file server's directory may be huge, so only this many of its names are looked at.
const MAX_NAMES: usize = 500;

pub fn warn(attachments: &[Attachment], settings: &Settings) {
    let mut targets = attachments.iter().filter(|it| it.write_back).peekable();
    if let Some((variable, index)) = allocation::array_index() {
        if targets.peek().is_some() {
            note(
                "each task of this array has a pool of its own, so they cannot lock, claim or wait for each other's files",
            );
        }
        if settings.checkpoint.as_ref().is_some_and(|dir| !has_number(dir, &index)) {
            note(format_args!(
                "tasks of an array that run together replace each other's checkpoint; put ${variable} in its folder's name"
            ));
        }
    }
    targets.filter_map(old_scratch).for_each(|path| {
        note(format_args!(
            "{} is scratch but exists already, and every job will find it as it is now; if an earlier run left it, \
             remove it, or later results may come from its old files",
            text(&path)
        ));
    });
}

/// Zeros in front do not count, and neither does a part of a longer number.
fn has_number(path: &Path, number: &str) -> bool {
    let number = number.parse::<u64>();
    path.to_string_lossy().split(|it: char| !it.is_ascii_digit()).any(|digits| digits.parse() == number)
}

/// Finds a name at the top of the folder that is scratch, and is not just an empty directory.
fn old_scratch(target: &Attachment) -> Option<PathBuf> {
    let patterns = Patterns::new(&target.scratch).ok().filter(|_| !target.scratch.is_empty())?;
    let is_old_scratch = |entry: &fs::DirEntry| {
        let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
        patterns.match_name(Path::new(&entry.file_name()), is_dir)
            && (!is_dir || fs::read_dir(entry.path()).is_ok_and(|mut names| names.next().is_some()))
    };
    fs::read_dir(&*target.folder).ok()?.take(MAX_NAMES).flatten().find(is_old_scratch).map(|entry| entry.path())
}
