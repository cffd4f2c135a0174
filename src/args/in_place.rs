//! Reads `--overlay DIR` and `--cache DIR`, and checks the folders that they name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ifs_launch::settings::Attachment;
use ifs_launch::{in_place, machine};

#[derive(Default, clap::Args)]
pub struct InPlaceFlags {
    /// Show the job the pool at this folder's own path, and write changes back to it; may be repeated
    #[arg(long, value_name = "DIR")]
    overlay: Vec<PathBuf>,
    /// The same, read-only: for software, environments and reference data; may be repeated
    #[arg(long, value_name = "DIR")]
    cache: Vec<PathBuf>,
}

impl InPlaceFlags {
    pub fn attachments(&self) -> Result<Vec<Attachment>> {
        let read = |dir: &Path, write_back| {
            machine::check_searchable(dir)?;
            in_place::attachment(dir.canonicalize()?, write_back)
        };
        let overlays = self.overlay.iter().map(|dir| read(dir, true).with_context(|| format!("--overlay {dir:?}")));
        let caches = self.cache.iter().map(|dir| read(dir, false).with_context(|| format!("--cache {dir:?}")));
        overlays.chain(caches).collect()
    }
}
