//! What a node needs from its machine, other than the network: time, randomness, threads for disk work, and tasks.
//!
//! The layers above get these only from here, which `clippy.toml` enforces. Each node has a [`Runtime`] of its own and
//! nothing is shared across the process, so that several nodes can run in one, and so that a simulator has one place in
//! which to fix the clock and the seed.
#![allow(clippy::disallowed_methods, clippy::disallowed_types)]

mod awake;
pub mod busy_poll;
pub mod clock;
mod descriptors;
mod disk;
mod heap;
mod jobs;
mod lock;
mod queue;
mod simulation;
mod single_flight;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ifs_proto::Nanos;
use parking_lot::Mutex;

use awake::AwakeClock;
pub use awake::Stopwatch;
use clock::{Instant, Sleep};
pub use descriptors::{MAX_DESCRIPTORS, receive_with_descriptors, send_with_descriptors};
pub use disk::{BlockingCalls, Disk};
pub use jobs::{Job, JobSupervisor, abort_on_panic, attempt};
pub use lock::{LockGuard, SharedLock};
pub use queue::Queue;
pub use simulation::{Access, Simulation};
pub use single_flight::{Flight, SingleFlight};

pub struct Runtime {
    pub jobs: JobSupervisor,
    started: Instant,
    awake: AwakeClock,
    random: Mutex<Rng>,
}

impl Runtime {
    /// The node's jobs will run on the tokio runtime from which this is called.
    pub(crate) fn new(simulation: Option<Arc<dyn Simulation>>) -> Arc<Self> {
        let random = simulation.as_ref().map_or_else(Rng::new, |simulation| Rng::with_seed(simulation.seed()));
        let (jobs, started, awake) = (JobSupervisor::new(simulation), Instant::now(), AwakeClock::default());
        let runtime = Arc::new(Self { jobs, started, awake, random: Mutex::new(random) });
        runtime.jobs.spawn("runtime.count_time_awake", runtime.clone().count_time_awake());
        runtime
    }

    /// A simulated node must not look at the real machine's load or memory.
    pub fn is_simulated(&self) -> bool {
        self.jobs.simulation().is_some()
    }

    pub fn hostname(&self) -> String {
        let real = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        self.jobs.simulation().map_or_else(real, Simulation::hostname)
    }

    /// Returns a generator that is seeded from the node's own. It is not for secrets.
    pub fn random(&self) -> Rng {
        self.random.lock().fork()
    }

    /// Reads this machine's calendar time, which may differ from other nodes' and may jump.
    pub fn wall_time(&self) -> Nanos {
        let real = || std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as Nanos);
        self.jobs.simulation().map_or_else(real, Simulation::wall_time)
    }

    /// Starts the job that returns free memory to the system. `progress` is a number that changes whenever there is work.
    pub(crate) fn manage_heap(self: &Arc<Self>, progress: impl Fn() -> u64 + Send + 'static) {
        if !self.is_simulated() {
            self.jobs.spawn("runtime.watch_heap", heap::trim_when_idle(self.clone(), progress));
        }
    }

    /// Sleeps until the next multiple of `period` since the node started. Waking up is most of what an idle daemon
    /// costs, so periodic jobs use this to wake together.
    pub fn tick(&self, period: Duration) -> Sleep {
        let past = self.started.elapsed().div_duration_f64(period) as u32;
        clock::sleep_until(self.started + period * (past + 1))
    }
}

/// The number of tokio workers, and of FUSE threads. Half of the cores are left to the job's own tasks, and a thread
/// without work sleeps. `IFS_TEST_THREADS` lets a small machine stand in for a large one.
pub fn thread_count() -> usize {
    let asked = std::env::var("IFS_TEST_THREADS").ok().and_then(|count| count.parse().ok());
    asked.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2)).max(1)
}

/// Starts the worker threads and runs `node` to its end on the calling thread.
pub(crate) fn block_on<T>(node: impl Future<Output = T>) -> std::io::Result<T> {
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(thread_count()).enable_all().build()?;
    let outcome = tokio.block_on(node);
    // Threads may be stuck in the global file system, and must not keep the process alive.
    tokio.shutdown_background();
    Ok(outcome)
}
