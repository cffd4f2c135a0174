//! `ifs exec` runs a command on the node that is named, or on the best one for its inputs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ifs_launch::exec::{self, Inputs, Request, step};
use ifs_proto::tasks::Resources;
use scheduler_hook::Placer;

use crate::args::lists::ListFile;
use crate::args::pool_choice::PoolChoice;
use crate::args::requirements::Requirements;
use crate::args::values;
use crate::output::Usage;

#[derive(clap::Args)]
pub struct Args {
    /// A file or directory that the command reads; may be repeated [default: the pool's files that its words name]
    #[arg(long = "input", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    more_inputs: ListFile,
    /// Run on this node [default: where the command would finish first]
    #[arg(long, value_name = "NAME", conflicts_with = "require")]
    node: Option<String>,
    /// For the adapters: like --node, but the task moves if the node is leaving, and holds nothing where that cannot be done
    #[arg(long, hide = true, conflicts_with = "node")]
    prefer: Option<String>,
    /// Do not take the command's words for its inputs
    #[arg(long)]
    no_guess: bool,
    /// Wait until a node has this many cores free, and hold them
    #[arg(long, value_name = "N")]
    cores: Option<u32>,
    /// Wait until a node has this many GPUs free, and hold them; CUDA_VISIBLE_DEVICES names them
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Wait until a node has this much memory that no task holds, and hold it
    #[arg(long, value_name = "SIZE", value_parser = values::bytes)]
    memory: Option<u64>,
    /// Do not read standard input
    #[arg(long, short)]
    no_stdin: bool,
    /// Skip the task if it has succeeded before and its files are unchanged, and print what it printed [default: $IFS_ONCE]
    #[arg(long)]
    once: bool,
    /// With --once, run the task again if this variable has changed; may be repeated
    #[arg(long = "env", value_name = "NAME", value_parser = variable_name)]
    variables: Vec<OsString>,
    /// What starts the task [default: $IFS_LAUNCHER, else daemon]
    #[arg(long, value_enum)]
    launcher: Option<Launcher>,
    #[command(flatten)]
    requirements: Requirements,
    #[command(flatten)]
    pool: PoolChoice,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Launcher {
    /// The node's resident launcher
    Daemon,
    /// A Slurm step of its own
    Srun,
    /// A login of its own
    Ssh,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let launcher = args.launcher.map_or_else(launcher_from_environment, Ok)?;
    let is_listed = args.more_inputs.is_given();
    let inputs = args.more_inputs.after(args.inputs)?;
    let mut client = args.pool.connect(&inputs)?;
    let [cores, gpus] = [args.cores, args.gpus].map(|count| count.unwrap_or(0).into());
    let reserved = Resources { cores, gpus, memory_bytes: args.memory.unwrap_or(0) };
    let (may_move, node) = (args.prefer.is_some(), args.node.or(args.prefer));
    if launcher == Launcher::Daemon && exec::is_own_pool(&client) {
        let is_named = args.no_guess || is_listed || !inputs.is_empty();
        let request = Request {
            argv: args.command,
            node,
            may_move,
            requirements: args.requirements.with_reserved(reserved),
            seconds: args.requirements.seconds(),
            inputs: if is_named { Inputs::Named(inputs) } else { Inputs::Guessed },
            reads_stdin: !args.no_stdin,
            once: (args.once || once_from_environment()?).then_some(args.variables),
        };
        return Ok(exec::run(client, request)?.into());
    }
    let refusal = "--once, --cores, --gpus and --memory need --launcher daemon, which only the pool's owner can use";
    ensure!((may_move || reserved == Resources::default()) && !args.once, Usage(refusal.into()));
    let node = match node {
        Some(node) => node,
        None => {
            let mut placer = Placer::new(client);
            let best = placer.book(&args.requirements.task(inputs).until_finished(), 1)?;
            client = placer.into_client();
            best[0].name.clone()
        }
    };
    Ok(step::run_on(client, &node, args.command, launcher == Launcher::Ssh, !args.no_stdin)?.into())
}

fn launcher_from_environment() -> Result<Launcher> {
    let named = std::env::var("IFS_LAUNCHER").ok().filter(|name| !name.trim().is_empty());
    let read = |name: String| {
        let wrong = Usage(format!("IFS_LAUNCHER is {name:?}, and not daemon, srun or ssh"));
        clap::ValueEnum::from_str(name.trim(), true).map_err(|_| wrong.into())
    };
    named.map_or(Ok(Launcher::Daemon), read)
}

fn once_from_environment() -> Result<bool> {
    match std::env::var("IFS_ONCE").unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "" | "0" | "no" | "false" | "off" => Ok(false),
        "1" | "yes" | "true" | "on" => Ok(true),
        other => Err(Usage(format!("IFS_ONCE is {other:?}, and not 1 or 0")).into()),
    }
}

fn variable_name(text: &str) -> Result<OsString, &'static str> {
    Some(text.into())
        .filter(|_| !text.is_empty() && !text.contains('='))
        .ok_or("expected a variable's name, with no value")
}
