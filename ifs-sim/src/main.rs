//! Runs a pool of real daemons on one thread and a simulated clock, so that one seed fixes the work, the schedule and
//! the faults. `docs/testing.md` says what it checks, and what it leaves out.

mod cases;
mod chance;
mod faults;
mod history;
mod kernel;
mod machine;
mod network;
mod pool;
mod run;
mod scale;
mod sweep;
mod work;
mod world;

use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

const LONGEST_RUN: std::time::Duration = std::time::Duration::from_secs(3600);

#[derive(Parser)]
struct Args {
    /// Print every call and fault, and the daemons' log lines from this level up
    #[arg(long, global = true, value_name = "LEVEL", num_args = 0..=1, default_missing_value = "info")]
    trace: Option<tracing_subscriber::filter::LevelFilter>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one seed
    Run { seed: u64 },
    /// Run one seed after another, and name those that fail
    Sweep(sweep::Args),
    /// Run one set piece
    Case {
        case: cases::Case,
        #[arg(long, default_value_t = 0)]
        seed: u64,
    },
    /// Measure what pools of these sizes cost their leader
    Scale {
        #[arg(required = true, value_parser = clap::value_parser!(u16).range(3..=10_000))]
        nodes: Vec<u16>,
    },
    /// Measure the memory that the records of this many tasks take
    Records { tasks: u32 },
    /// Measure a chain of tasks with no copies, all copies and `--replicas auto`, in this many runs of each
    Protect {
        #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
        runs: u32,
    },
}

fn main() -> ExitCode {
    let Args { trace, command } = Args::parse();
    if let Some(level) = trace {
        let when: fn(&mut Writer<'_>) -> std::fmt::Result =
            |out| write!(out, "{:9.3} n{}", chance::elapsed().as_secs_f64(), machine::RUNNING.get());
        let lines = tracing_subscriber::fmt::layer().with_timer(when).with_ansi(false);
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("ifs_daemon", level)).init();
    }
    match command {
        Command::Run { seed } => {
            let outcome = simulate(seed, trace.is_some(), async |dir| in_time(run::run(dir)).await);
            println!("{}", serde_json::to_string(&outcome).expect("numbers"));
        }
        Command::Sweep(args) => return sweep::sweep(&args),
        Command::Case { case, seed } => simulate(seed, trace.is_some(), async |dir| in_time(case.run(dir)).await),
        Command::Scale { nodes } => {
            let sizes = Vec::from_iter(nodes.into_iter().map(usize::from));
            simulate(0, trace.is_some(), async |dir| scale::print_table(dir, &sizes).await);
        }
        Command::Records { tasks } => simulate(0, trace.is_some(), async |dir| history::print_memory(dir, tasks).await),
        Command::Protect { runs } => simulate(0, trace.is_some(), async |dir| history::print_table(dir, runs).await),
    }
    ExitCode::SUCCESS
}

async fn in_time<T>(run: impl Future<Output = T>) -> T {
    tokio::time::timeout(LONGEST_RUN, run).await.expect("the run never ends")
}

/// A panic, in a check or in a daemon, ends the process.
fn simulate<T>(seed: u64, is_tracing: bool, run: impl AsyncFnOnce(&Path) -> T) -> T {
    let dir = tempfile::Builder::new().prefix("ifs-sim").tempdir_in("/dev/shm").expect("a directory in /dev/shm");
    let path = dir.path().to_owned();
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        eprintln!("at {:.3?}: {} ({place})", chance::elapsed(), panic.payload_as_str().unwrap_or_default());
        let _ = std::fs::remove_dir_all(&path);
        std::process::exit(1);
    }));
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let _ = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    );
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().expect("a runtime");
    let outcome = runtime.block_on(async {
        chance::begin(seed, is_tracing);
        Box::pin(run(dir.path())).await
    });
    // The daemons go with the process.
    std::mem::forget(runtime);
    outcome
}
