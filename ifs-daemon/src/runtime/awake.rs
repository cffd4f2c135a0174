//! A clock that stands still while the daemon is stopped, as it is when Slurm suspends the job.
//!
//! A call's patience is measured on it, since its peers were most likely stopped too. Leases must not be.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::Runtime;
use super::clock::timeout;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// The most that the clock moves on between two looks.
const MAX_STEP_MS: u64 = 1000;

pub struct AwakeClock {
    stopped_ms: AtomicU64,
    /// The clock stands at this until the next look, since calls may wake before that job does.
    limit_ms: AtomicU64,
}

impl Default for AwakeClock {
    fn default() -> Self {
        Self { stopped_ms: 0.into(), limit_ms: MAX_STEP_MS.into() }
    }
}

/// Measures the time for which the daemon has been running.
#[derive(Clone, Copy)]
pub struct Stopwatch<'a> {
    runtime: &'a Runtime,
    begun_ms: u64,
}

impl Stopwatch<'_> {
    pub fn elapsed(self) -> Duration {
        Duration::from_millis(self.runtime.awake_ms().saturating_sub(self.begun_ms))
    }
}

impl Runtime {
    fn awake_ms(&self) -> u64 {
        let limit = self.awake.limit_ms.load(SeqCst);
        limit.min((self.started.elapsed().as_millis() as u64).saturating_sub(self.awake.stopped_ms.load(SeqCst)))
    }

    pub(super) async fn count_time_awake(self: Arc<Self>) {
        loop {
            self.tick(LOOK_EVERY).await;
            let awake = self.awake_ms();
            self.awake.stopped_ms.store(self.started.elapsed().as_millis() as u64 - awake, SeqCst);
            self.awake.limit_ms.store(awake + MAX_STEP_MS, SeqCst);
        }
    }

    pub fn stopwatch(&self) -> Stopwatch<'_> {
        Stopwatch { runtime: self, begun_ms: self.awake_ms() }
    }

    /// Gives `None` if `work` has not ended when the daemon has been running for `patience`.
    pub async fn within<T>(&self, patience: Duration, work: impl Future<Output = T>) -> Option<T> {
        let (begun, mut work) = (self.stopwatch(), std::pin::pin!(work));
        while begun.elapsed() < patience {
            if let Ok(done) = timeout(patience.saturating_sub(begun.elapsed()), &mut work).await {
                return Some(done);
            }
        }
        None
    }
}
