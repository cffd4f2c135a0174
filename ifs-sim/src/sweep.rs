//! Runs many seeds, each in a process of its own, since only a fresh process repeats exactly.

use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::run::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// The most seeds to run
    #[arg(long, default_value_t = u32::MAX.into())]
    seeds: u64,
    /// Start no seed after this many seconds
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Start no seed after this many have failed
    #[arg(long, default_value_t = 10)]
    failures: usize,
    /// How many seeds run at once
    #[arg(long, default_value_t = 1)]
    jobs: usize,
}

fn run_seed(seed: u64) -> Result<Outcome, String> {
    let program = std::env::current_exe().map_err(|error| error.to_string())?;
    let output = Command::new(program).args(["run", &seed.to_string()]).output().map_err(|error| error.to_string())?;
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).trim().into())
}

pub fn sweep(args: &Args) -> ExitCode {
    let (next, begun, outcomes) = (AtomicU64::new(args.from), Instant::now(), Mutex::new(Vec::new()));
    let failures = || outcomes.lock().iter().filter(|outcome: &&Result<_, _>| outcome.is_err()).count();
    let work = || {
        while begun.elapsed() < Duration::from_secs(args.seconds) && failures() < args.failures {
            let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| seed - args.from < args.seeds) else {
                break;
            };
            let outcome = run_seed(seed).inspect_err(|cause| println!("seed {seed}: {cause}"));
            outcomes.lock().push(outcome);
        }
    };
    std::thread::scope(|scope| (0..args.jobs).for_each(|_| drop(scope.spawn(work))));
    let (failed, outcomes) = (failures(), outcomes.lock());
    let total = |of: fn(&Outcome) -> u64| outcomes.iter().flatten().map(of).sum::<u64>();
    let (calls, faults, seconds) = (total(|it| it.calls), total(|it| it.faults), total(|it| it.seconds));
    println!("{} seeds, {calls} calls, {faults} faults, {seconds} simulated seconds; {failed} failed", outcomes.len());
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
