//! Keeps a FUSE thread polling for a moment after each request, because waking it costs more than most requests do.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::Instant;

use ifs_daemon::runtime::busy_poll::{POLL_FOR, Poller};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

thread_local!(static POLLER: RefCell<Poller> = RefCell::default());

#[derive(Default)]
pub struct BusyPoll {
    device: OnceLock<OwnedFd>,
}

impl BusyPoll {
    pub fn watch(&self, device: OwnedFd) {
        self.device.get_or_init(|| device);
    }

    fn has_request(&self) -> bool {
        let now = Timespec { tv_sec: 0, tv_nsec: 0 };
        self.device.get().is_none_or(|device| poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&now)) != Ok(0))
    }

    pub fn await_request(&self) {
        let begun = Instant::now();
        while !self.has_request() && begun.elapsed() < POLL_FOR && POLLER.with_borrow_mut(Poller::give_way) {}
    }
}
