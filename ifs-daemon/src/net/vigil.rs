//! Keeps the runtime awake during a quick run of messages, since waking it costs more than answering one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use tokio::sync::Notify;

use crate::polling::{POLL_FOR, Poller};

/// A run is this many messages, each this close to the one before. Heartbeats make none.
const RUN_MESSAGES: u64 = 16;
const RUN_GAP_MICROS: u64 = 2000;

pub struct Vigil {
    started: Instant,
    last_micros: AtomicU64,
    run: AtomicU64,
    running: Notify,
}

impl Vigil {
    pub fn start() -> Arc<Self> {
        let (last_micros, run, running) = Default::default();
        let vigil = Arc::new(Self { started: Instant::now(), last_micros, run, running });
        tokio::spawn(vigil.clone().keep());
        vigil
    }

    fn micros(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    /// A message has come or gone. Bulk ends a run, as the cores then have better things to do.
    pub fn note(&self, is_bulk: bool) {
        let now = self.micros();
        if now.saturating_sub(self.last_micros.swap(now, Relaxed)) > RUN_GAP_MICROS || is_bulk {
            self.run.store(0, Relaxed);
        } else if self.run.fetch_add(1, Relaxed) >= RUN_MESSAGES {
            self.running.notify_one();
        }
    }

    async fn keep(self: Arc<Self>) {
        let mut poller = Poller::default();
        loop {
            self.running.notified().await;
            while self.run.load(Relaxed) > RUN_MESSAGES {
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
