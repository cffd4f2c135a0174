//! `ifs manual`, which is made from the definitions of the arguments.

use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write ifs.1 and a page for each command
    dir: PathBuf,
}

pub fn run(Args { dir }: Args, commands: clap::Command) -> Result<()> {
    let written = std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(commands, &dir));
    written.with_context(|| format!("cannot write to {dir:?}"))
}
