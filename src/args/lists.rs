//! Reads lists from the command line and from files.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::entries;

const MAX_LIST_BYTES: u64 = 256 << 20;

/// Paths from the command line, from a file, or both.
#[derive(clap::Args)]
pub struct PathList {
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    list: ListFile,
}

/// The rest of a list that is too long for the command line.
#[derive(clap::Args)]
pub struct ListFile {
    /// Read more of the list from FILE, one a line; - is standard input
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Entries in FILE end with NUL, and are taken exactly as written
    #[arg(short = '0', long, requires = "from")]
    null: bool,
}

impl PathList {
    /// Works like `read`, but giving neither a path nor a list is wrong usage.
    pub fn required(self) -> Result<Vec<PathBuf>> {
        ensure!(self.is_given(), crate::output::Usage("give at least one PATH, or --from FILE".into()));
        self.read()
    }

    pub fn is_given(&self) -> bool {
        !self.paths.is_empty() || self.list.is_given()
    }

    pub fn read(self) -> Result<Vec<PathBuf>> {
        self.list.after(self.paths)
    }
}

impl ListFile {
    pub fn is_given(&self) -> bool {
        self.from.is_some()
    }

    /// Gives `paths`, followed by the file's entries.
    pub fn after(&self, mut paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        let Some(file) = &self.from else { return Ok(paths) };
        let bytes = read_list(file)?;
        let path = |name: &[u8]| PathBuf::from(OsStr::from_bytes(name));
        if self.null {
            paths.extend(bytes.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(path));
            return Ok(paths);
        }
        ensure!(!bytes.contains(&0), "{file:?} holds NUL bytes: add -0, or save it as UTF-8");
        for entry in entries::split(file, &bytes).with_context(|| format!("{file:?}"))? {
            // What stands around a name is stray unless a file really has it.
            let is_as_written = *entry.text != *entry.line && path(entry.line).symlink_metadata().is_ok();
            let name = if is_as_written { entry.line } else { &entry.text };
            paths.extend((!name.is_empty()).then(|| path(name)));
        }
        Ok(paths)
    }
}

/// Reads all of a file, or of standard input for `-`.
pub fn read_list(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MAX_LIST_BYTES + 1).read_to_end(&mut bytes);
    if file == Path::new("-") {
        read(&mut io::stdin())
    } else {
        std::fs::File::open(file).and_then(|mut f| read(&mut f))
    }
    .with_context(|| format!("cannot read {file:?}"))?;
    ensure!(bytes.len() as u64 <= MAX_LIST_BYTES, "{file:?} is longer than the limit of 256 MiB");
    Ok(bytes)
}
