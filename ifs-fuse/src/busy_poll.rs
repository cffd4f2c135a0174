//! Keeps a FUSE thread polling for a moment after each request, because waking it costs more than most requests do.

use std::sync::Arc;
use std::time::Instant;

use ifs_daemon::runtime::busy_poll::{POLL_FOR, Poller};
use parking_lot::Mutex;

use crate::device::Device;

pub struct BusyPoll {
    device: Arc<Device>,
    /// One thread polls at a time, however many there are.
    poller: Mutex<Poller>,
}

impl BusyPoll {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, poller: Mutex::default() }
    }

    pub fn await_request(&self) {
        let Some(mut poller) = self.poller.try_lock() else { return };
        let begun = Instant::now();
        while !self.device.has_request() && begun.elapsed() < POLL_FOR && poller.give_way() {}
    }
}
