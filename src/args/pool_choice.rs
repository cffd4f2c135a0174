//! `--mount`, by which a command finds its pool if no path tells.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ifs_client::{Client, Mount};

#[derive(clap::Args)]
pub struct PoolChoice {
    /// The pool's mount point, if no path tells [default: $IFS_MOUNT, the current directory, /ifs]
    #[arg(long, value_name = "DIR")]
    mount: Option<PathBuf>,
}

impl PoolChoice {
    pub fn connect(&self, paths: &[PathBuf]) -> Result<Client> {
        Ok(Client::connect(Mount::find(paths, self.named())?)?)
    }

    pub fn named(&self) -> Option<&Path> {
        self.mount.as_deref()
    }
}
