//! The pool's clock: wall time, pushed forward to the latest time heard from any peer.
//!
//! Every message carries it, so whatever a node does after learning of an event is stamped later than that event.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::SystemTime;

use ifs_proto::Nanos;

#[derive(Debug, Default)]
pub struct Clock {
    ahead: AtomicI64,
    last: AtomicI64,
}

impl Clock {
    /// Strictly later than every earlier answer.
    pub fn now(&self) -> Nanos {
        let wall = wall_time().saturating_add(self.ahead.load(Relaxed));
        let next = |last: Nanos| wall.max(last.saturating_add(1));
        let (Ok(last) | Err(last)) = self.last.fetch_update(Relaxed, Relaxed, |last| Some(next(last)));
        next(last)
    }

    pub fn observe(&self, time: Nanos) {
        self.ahead.fetch_max(time.saturating_sub(wall_time()), Relaxed);
        self.last.fetch_max(time, Relaxed);
    }
}

fn wall_time() -> Nanos {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as Nanos)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_slow_clock_follows_a_fast_one() {
        let clock = super::Clock::default();
        let ahead = clock.now() + 60_000_000_000;
        clock.observe(ahead);
        let first = clock.now();
        assert!(ahead < first && first < clock.now());
    }
}
