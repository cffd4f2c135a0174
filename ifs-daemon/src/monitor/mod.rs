//! What this node can tell a scheduler: forecasts of its load and bandwidth, whether it is slow, and the tasks that
//! commands here have just placed. It reads counters and probes a few peers, and no file call waits for it.

mod bookings;
mod forecast;
mod machine;
mod slow_detector;
mod slow_state;

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::load::{NodeLoad, SlowRule};
use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::runtime::Runtime;
use crate::stats::Stats;
use bookings::Bookings;
use forecast::Forecaster;
use machine::Machine;
pub use machine::memory;
use slow_detector::SlowDetector;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// A sample with fewer bytes than this would show latency rather than bandwidth.
const MIN_FETCH_SAMPLE_BYTES: u64 = 4 << 20;

pub struct Monitor {
    pub bookings: Bookings,
    pub slow_detector: Arc<SlowDetector>,
    load: Mutex<NodeLoad>,
}

impl Monitor {
    pub fn start(cluster: &Arc<Cluster>, stats: &Arc<Stats>, rule: SlowRule, job_cores: u32) -> Arc<Self> {
        let machine = Machine::new();
        let monitor = Arc::new(Self {
            bookings: Bookings::default(),
            slow_detector: SlowDetector::start(cluster, stats, rule),
            load: Mutex::new(NodeLoad { machine: machine.id, cores: job_cores, ..NodeLoad::default() }),
        });
        let runtime = &cluster.runtime;
        if !runtime.is_simulated() {
            runtime.jobs.spawn("monitor.sample_load", monitor.clone().sample(runtime.clone(), machine, stats.clone()));
        }
        monitor
    }

    pub fn load(&self) -> NodeLoad {
        let ((memory_bytes, free_memory_bytes), (service_seconds, slow)) = (memory(), self.slow_detector.state());
        NodeLoad { memory_bytes, free_memory_bytes, service_seconds, slow, ..self.forecast() }
    }

    /// Gives the figures that need no look at the machine, which leaves out memory and service time.
    pub fn forecast(&self) -> NodeLoad {
        NodeLoad { slow: self.slow_detector.state().1, ..self.load.lock().clone() }
    }

    async fn sample(self: Arc<Self>, runtime: Arc<Runtime>, mut machine: Machine, stats: Arc<Stats>) {
        let (mut busy_cores, mut bandwidth) = (Forecaster::default(), Forecaster::default());
        let (mut counted_bytes, mut counted_nanos) = (0, 0);
        loop {
            runtime.tick(SAMPLE_EVERY).await;
            busy_cores.observe(machine.busy_cores());
            let bytes = stats.remote_read_bytes.get() - counted_bytes;
            let nanos = stats.fetching_nanos.get() - counted_nanos;
            if bytes >= MIN_FETCH_SAMPLE_BYTES && nanos > 0 {
                bandwidth.observe(bytes as f64 * 1e9 / nanos as f64);
                (counted_bytes, counted_nanos) = (counted_bytes + bytes, counted_nanos + nanos);
            }
            let mut load = self.load.lock();
            load.busy_cores = busy_cores.forecast().unwrap_or(0.0);
            load.fetch_bytes_per_second = bandwidth.forecast();
        }
    }
}
