//! The pool's clock: wall time, pushed forward to the latest time heard from any peer.
//!
//! Every message carries it, so whatever a node does after learning of an event is stamped later than that event.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use ifs_proto::Nanos;

use crate::runtime::Runtime;

pub struct Clock {
    runtime: Arc<Runtime>,
    /// How far the fastest clock heard from is ahead of this machine's.
    ahead: AtomicI64,
    last: AtomicI64,
}

impl Clock {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { runtime, ahead: AtomicI64::new(0), last: AtomicI64::new(0) }
    }

    /// Returns a time that is later than every one returned or observed before.
    pub fn now(&self) -> Nanos {
        let wall = self.runtime.wall_time().saturating_add(self.ahead.load(Relaxed));
        let next = |last: Nanos| wall.max(last.saturating_add(1));
        let (Ok(last) | Err(last)) = self.last.fetch_update(Relaxed, Relaxed, |last| Some(next(last)));
        next(last)
    }

    pub fn observe(&self, time: Nanos) {
        self.ahead.fetch_max(time.saturating_sub(self.runtime.wall_time()), Relaxed);
        self.last.fetch_max(time, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_slow_clock_follows_a_fast_one() {
        let clock = super::Clock::new(super::Runtime::new(None));
        let ahead = clock.now() + 60_000_000_000;
        clock.observe(ahead);
        let first = clock.now();
        assert!(ahead < first && first < clock.now());
    }
}
