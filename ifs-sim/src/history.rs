//! Runs tasks that have no processes, and measures what their records and the copies of their results cost.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use ifs_proto::history::{Beginning, Invocation, Redirection};
use ifs_proto::protect::{Link, Risk};
use ifs_proto::tasks::TaskId;
use ifs_proto::{Result, mix};
use tokio::time::{Instant, sleep, timeout};

use crate::chance::content;
use crate::pool::{Daemon, Pool, Setup};

/// The chain: its tasks, the time that each computes, and the size of a result and the time to copy that.
const TASKS: usize = 20;
const WORK: Duration = Duration::from_secs(10);
const RESULT_BYTES: usize = 1 << 20;
const COPY: Duration = Duration::from_secs(2);
const MTBF_SECONDS: [u64; 3] = [200, 1200, 28_800];
const NODES: usize = 4;
/// The tasks whose memory is measured take turns at writing this many files.
const FILES: u32 = 10_000;

/// Does what `ifs exec -- compute <input >output` would, and waits until the output has all its copies.
pub async fn run_task(daemon: &Daemon, input: &str, output: &str, work: Duration, bytes: &[u8]) -> Result<()> {
    run(daemon, input, output, work, bytes, true).await
}

async fn run(daemon: &Daemon, input: &str, output: &str, work: Duration, bytes: &[u8], is_task: bool) -> Result<()> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let reading = daemon.kernel.open(input, libc::O_RDONLY).await?;
    let writing = daemon.kernel.open(output, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC).await?;
    let (serial, mut redirections) = (SERIAL.fetch_add(1, Relaxed), Vec::new());
    for (number, name, file) in [(0, input, &reading), (1, output, &writing)] {
        let (path, inode) = (daemon.mount.join(name).into(), Some(file.stat().await?.id.0));
        let (numbers, reads, writes, offset) = (vec![number], number == 0, number == 1, Some(0));
        redirections.push(Redirection { numbers, path, inode, reads, writes, offset });
    }
    let argv = ["compute", "--point", &serial.to_string(), input, output].map(Into::into).into();
    let (cwd, mounts) = (daemon.mount.clone().into(), vec![daemon.mount.clone().into()]);
    let beginning =
        Beginning { pid: serial, invocation: Invocation { argv, cwd, mounts, redirections }, ..Beginning::default() };
    let compute = async {
        let read = reading.read().await;
        if !work.is_zero() {
            sleep(work).await;
        }
        u8::from(read.and(writing.write(0, bytes).await).is_err())
    };
    match is_task {
        true => daemon.node.record_task(TaskId::new(daemon.member(), serial), beginning, compute).await,
        false => drop(compute.await),
    }
    writing.sync().await?;
    reading.close().await.and(writing.close().await)
}

pub async fn write(daemon: &Daemon, path: &str, bytes: &[u8]) {
    let file = daemon.kernel.open(path, libc::O_WRONLY | libc::O_CREAT).await.unwrap();
    file.write(0, bytes).await.and(file.sync().await).and(file.close().await).unwrap();
}

/// Prints how much the one daemon of a pool grows by the records of this many tasks.
pub async fn print_memory(dir: &Path, tasks: u32) {
    let daemon = Pool::start(dir, Setup::of(1)).await.daemon(0);
    let resident = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse::<u64>();
        pages.unwrap() * rustix::param::page_size() as u64
    };
    let name = |number: u32| format!("result-{:06}.dat", mix(number.into()) % u64::from(FILES));
    for number in 0..FILES {
        write(&daemon, &format!("result-{number:06}.dat"), b"old").await;
    }
    let run_all = async |count: u32, are_tasks| {
        for at in 0..count {
            run(&daemon, &name(at), &name(at + 1), Duration::ZERO, b"new", are_tasks).await.unwrap();
            // The simulated clock moves only while all wait.
            if at % 100 == 0 {
                sleep(Duration::from_millis(100)).await;
            }
        }
    };
    // The same calls with no records bring the daemon and the simulator to their steady size.
    run_all(tasks.min(5 * FILES), false).await;
    let before = resident();
    run_all(tasks, true).await;
    let figures: ifs_proto::figures::Figures = daemon.command(ifs_proto::control::Command::Figures).await.unwrap();
    println!("{} tasks take {} MiB", figures.tasks.count, resident().saturating_sub(before) >> 20);
}

/// Times the chain, while the node that runs it dies after each of `lives`. It goes on from the last result that is left.
async fn time_chain(dir: &Path, setup: Setup, mut lives: impl Iterator<Item = Duration>) -> Duration {
    let (dir, mut total) = (tempfile::tempdir_in(dir).unwrap(), Duration::ZERO);
    let (pool, mut done) = (Pool::start(dir.path(), setup).await, 0);
    pool.network.change(|conditions| conditions.bulk_delay = COPY);
    // Every node fetches the first input, and so learns the network's speed.
    write(&pool.daemon(0), "0", b"").await;
    write(&pool.daemon(0), "large", b"").await;
    pool.daemon(0).kernel.hint("large", "replicas", "4").await.unwrap();
    write(&pool.daemon(0), "large", &content(0, 4 * RESULT_BYTES)).await;
    for seat in 1.. {
        let (daemon, begun) = (pool.daemon(seat), Instant::now());
        let work = async {
            while done < TASKS {
                let (input, output) = (done.to_string(), (done + 1).to_string());
                run_task(&daemon, &input, &output, WORK, &content(done as u64, RESULT_BYTES)).await.unwrap();
                done += 1;
            }
        };
        if timeout(lives.next().unwrap(), work).await.is_ok() {
            total += begun.elapsed();
            break;
        }
        pool.kill(seat).await;
        let heir = pool.daemon(seat + 1);
        let is_whole = async |result: usize| match heir.kernel.open(&result.to_string(), libc::O_RDONLY).await {
            Ok(file) => file.read().await.and(file.close().await).is_ok(),
            Err(_) => false,
        };
        crate::pool::eventually("the death is declared", || async { pool.has_died(daemon.member()) }).await;
        while !is_whole(done).await {
            done -= 1;
        }
        total += begun.elapsed();
        // The clock stands still while a new node takes the dead one's place.
        pool.join(seat + NODES - 1).await;
        pool.settle().await;
    }
    for daemon in pool.daemons() {
        daemon.node.halt().await;
    }
    total
}

/// Prints the chain's mean time over this many runs, for each way to copy and each rate of failures.
pub async fn print_table(dir: &Path, runs: u32) {
    println!(
        "| Mean time between failures | No copies | All copies | `auto` | Best choice, by formula |\n|---|---|---|---|---|"
    );
    for mtbf in MTBF_SECONDS.map(Duration::from_secs) {
        let plain = Setup::of(NODES);
        let mut cells = Vec::new();
        for setup in [plain.clone(), Setup { replicas: 2, ..plain.clone() }, Setup { mtbf: Some(mtbf), ..plain }] {
            let mut total = Duration::ZERO;
            for run in 0..runs {
                // The runs' first lives cover their distribution evenly, and each way to copy meets the same deaths.
                let chance = |life: u64| match life {
                    0 => (f64::from(run) + 0.5) / f64::from(runs),
                    _ => ((mix(u64::from(run) << 32 | life) >> 11) + 1) as f64 / (1u64 << 53) as f64,
                };
                total += time_chain(dir, setup.clone(), (0..).map(|life| mtbf.mul_f64(-chance(life).ln()))).await;
            }
            cells.push(total.as_secs_f64() / f64::from(runs));
        }
        let risk = Risk { mtbf: mtbf.as_secs_f64(), failover: ifs_proto::protect::FAILOVER_SECONDS };
        let chain = [Link { work: WORK.as_secs_f64(), copy: COPY.as_secs_f64() }; TASKS];
        cells.push(risk.expected_time(&chain, &risk.best_copies(&chain)));
        let cells = Vec::from_iter(cells.iter().map(|seconds| format!("{seconds:.0} s")));
        println!("| {} s | {} |", mtbf.as_secs(), cells.join(" | "));
    }
}
