//! The steady clock for deadlines and leases.
//!
//! It is tokio's, which is the machine's in a daemon and which a simulator can pause and advance. The standard library's
//! `Instant` would go on running beside it, so the layers above must not use that one.

use std::time::Duration;

use parking_lot::Mutex;
pub use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout, timeout_at};

/// A switch that turns itself off, in case whoever turned it on dies.
#[derive(Default)]
pub struct Pause(Mutex<Option<Instant>>);

impl Pause {
    /// Turns it on for `duration`, or off if that is zero.
    pub fn set(&self, duration: Duration) {
        *self.0.lock() = (!duration.is_zero()).then(|| Instant::now() + duration);
    }

    pub fn is_on(&self) -> bool {
        self.0.lock().is_some_and(|until| Instant::now() < until)
    }
}
