//! Busy polling. It answers sooner than a thread that must be woken, but pays only on a core that nothing else wants.
//!
//! It measures how the kernel schedules this thread, so it reads the real clock.

use std::time::{Duration, Instant};

/// How long after its last request a thread goes on polling.
pub const POLL_FOR: Duration = Duration::from_micros(200);
/// A thread that is kept off its core for this long has lost it to a task that computes.
const CROWDED: Duration = Duration::from_micros(1500);
/// Polling then rests for this many times as long, which bounds the share of time lost that way.
const REST_FACTOR: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Poller {
    resting_until: Option<Instant>,
}

impl Poller {
    /// Lets other threads run. Returns whether to poll again, rather than sleep.
    pub fn give_way(&mut self) -> bool {
        let begun = Instant::now();
        if self.resting_until.is_some_and(|until| begun < until) {
            return false;
        }
        std::thread::yield_now();
        let away = begun.elapsed();
        self.resting_until = (away > CROWDED).then(|| begun + (REST_FACTOR * away).min(MAX_REST));
        self.resting_until.is_none()
    }
}
