//! Busy polling. It answers sooner than a thread that must be woken, but pays only on a core that nothing else wants.
//!
//! It measures how the kernel schedules this thread, so it reads the real clock.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// How long after its last request a thread goes on polling.
pub const POLL_FOR: Duration = Duration::from_micros(200);
/// A thread that is kept off its core for this long has lost it to a task that computes.
const CROWDED: Duration = Duration::from_micros(1500);
/// Polling then rests for this many times as long, which bounds the share of time lost that way.
const REST_FACTOR: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(1);

/// A thread that yields may get its core straight back, so the machine's run queues are looked at this often too.
const COUNT_EVERY: Duration = Duration::from_micros(250);

pub struct Poller {
    resting_until: Option<Instant>,
    counted: Instant,
    load: Option<File>,
    cores: usize,
}

impl Default for Poller {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { resting_until: None, counted: Instant::now(), load: File::open("/proc/loadavg").ok(), cores }
    }
}

impl Poller {
    /// Lets other threads run. Returns whether to poll again, rather than sleep.
    pub fn give_way(&mut self) -> bool {
        let begun = Instant::now();
        if self.resting_until.is_some_and(|until| begun < until) {
            return false;
        }
        if begun - self.counted > COUNT_EVERY {
            self.counted = begun;
            if self.runnable().is_some_and(|threads| threads > self.cores) {
                self.resting_until = Some(begun + COUNT_EVERY);
                return false;
            }
        }
        std::thread::yield_now();
        let away = begun.elapsed();
        self.resting_until = (away > CROWDED).then(|| begun + (REST_FACTOR * away).min(MAX_REST));
        self.resting_until.is_none()
    }

    /// Counts the machine's threads that run or wait for a core, this one included.
    fn runnable(&self) -> Option<usize> {
        let mut text = [0; 64];
        let len = self.load.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
    }
}
