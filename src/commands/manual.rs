//! `ifs completions` and `ifs manual`, both made from the definitions of the arguments.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::Cli;

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManualArgs {
    /// Where to write ifs.1 and a page for each command
    dir: PathBuf,
}

pub fn completions(args: CompletionArgs) -> Result<()> {
    // Through a buffer, as the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut public_commands(), "ifs", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn pages(ManualArgs { dir }: ManualArgs) -> Result<()> {
    let written = std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(public_commands(), &dir));
    written.with_context(|| format!("cannot write to {dir:?}"))
}

/// The completion generator would offer hidden commands too.
fn public_commands() -> clap::Command {
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let about = all.get_about().cloned().unwrap_or_default();
    clap::Command::new("ifs").version(env!("CARGO_PKG_VERSION")).about(about).subcommands(shown)
}
