//! Keeps a worker thread polling the socket during a burst of messages, since waking it costs more than answering one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::Notify;

use crate::runtime::Runtime;
use crate::runtime::busy_poll::{POLL_FOR, Poller};
use crate::runtime::clock::Instant;

/// A burst is this many messages, each this close to the one before. Heartbeats alone never make one.
const BURST_MESSAGES: u64 = 16;
const BURST_GAP_MICROS: u64 = 2000;
/// A larger message ends a burst, because file data needs the cores for itself.
const BULK_BYTES: usize = 64 << 10;

pub struct BusyPoll {
    started: Instant,
    last_micros: AtomicU64,
    burst_length: AtomicU64,
    burst_began: Notify,
}

impl BusyPoll {
    pub fn start(runtime: &Runtime) -> Arc<Self> {
        let (last_micros, burst_length, burst_began) = Default::default();
        let poll = Arc::new(Self { started: Instant::now(), last_micros, burst_length, burst_began });
        runtime.jobs.spawn("net.busy_poll", poll.clone().poll_during_bursts());
        poll
    }

    fn micros(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    /// Notes that a message of this size has come or gone.
    pub fn note(&self, bytes: usize) {
        let (now, is_bulk) = (self.micros(), bytes > BULK_BYTES);
        if now.saturating_sub(self.last_micros.swap(now, Relaxed)) > BURST_GAP_MICROS || is_bulk {
            self.burst_length.store(0, Relaxed);
        } else if self.burst_length.fetch_add(1, Relaxed) >= BURST_MESSAGES {
            self.burst_began.notify_one();
        }
    }

    async fn poll_during_bursts(self: Arc<Self>) {
        let mut poller = Poller::default();
        loop {
            self.burst_began.notified().await;
            while self.burst_length.load(Relaxed) > BURST_MESSAGES {
                let seen = self.last_micros.load(Relaxed);
                // The runtime looks at its sockets before it comes back to a task that yielded.
                tokio::task::yield_now().await;
                let quiet = self.last_micros.load(Relaxed) == seen;
                if quiet && (self.micros() > seen + POLL_FOR.as_micros() as u64 || !poller.give_way()) {
                    break;
                }
            }
        }
    }
}
