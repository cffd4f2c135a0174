//! `ifs completions`, which is made from the definitions of the arguments.

use std::io::{self, Write};

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args, mut commands: clap::Command) -> Result<()> {
    // The script goes through a buffer, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut commands, "ifs", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
