//! What one daemon runs on: a clock that can be wrong, a scheduler that can stop it, and disks that can fail.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ifs_daemon::runtime::{Access, Simulation};
use ifs_proto::Nanos;
use parking_lot::Mutex;

use crate::chance::{elapsed, one_in};

/// The year 2100. Attached folders are real and have the real clock, so whatever they hold counts as older.
const EPOCH: Nanos = 4_102_444_800_000_000_000;

thread_local! {
    /// The seat whose job ran last, for the daemons' log lines.
    pub static RUNNING: Cell<usize> = const { Cell::new(0) };
    /// While this is on, the real time from one job's step to the next is put down to the first one's machine.
    pub static MEASURES_TIME: Cell<bool> = const { Cell::new(false) };
    static LAST_STEP: Cell<Option<(Arc<AtomicU64>, Instant)>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Machine {
    pub seat: usize,
    pub host: usize,
    pub state: Mutex<State>,
    pub busy_nanos: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct State {
    pub is_dead: bool,
    /// While the daemon is stopped, the jobs that want to run.
    stopped: Option<Vec<Waker>>,
    pub skew: Nanos,
    /// Each kind of call that fails, with its errno and one in how many do.
    pub failing: Vec<(Access, i32, u32)>,
}

impl Machine {
    pub fn set_stopped(&self, is_stopped: bool) {
        let waiting = std::mem::replace(&mut self.state.lock().stopped, is_stopped.then(Vec::new));
        let mut waiting = waiting.unwrap_or_default();
        fastrand::shuffle(&mut waiting);
        waiting.into_iter().for_each(Waker::wake);
    }

    pub fn is_running(&self) -> bool {
        let state = self.state.lock();
        !state.is_dead && state.stopped.is_none()
    }
}

impl Simulation for Machine {
    fn seed(&self) -> u64 {
        fastrand::u64(..)
    }

    fn hostname(&self) -> String {
        format!("host{}", self.host)
    }

    fn wall_time(&self) -> Nanos {
        EPOCH + elapsed().as_nanos() as Nanos + self.state.lock().skew
    }

    fn poll_running(&self, context: &mut Context) -> Poll<()> {
        RUNNING.set(self.seat);
        if let Some((busy, begun)) =
            LAST_STEP.replace(MEASURES_TIME.get().then(|| (self.busy_nanos.clone(), Instant::now())))
        {
            busy.fetch_add(begun.elapsed().as_nanos() as u64, Relaxed);
        }
        match &mut self.state.lock().stopped {
            Some(waiting) => waiting.push(context.waker().clone()),
            None => return Poll::Ready(()),
        }
        Poll::Pending
    }

    fn blocking_time(&self) -> Duration {
        Duration::from_millis(if one_in(50) { fastrand::u64(..40) } else { fastrand::u64(..2) })
    }

    fn attempt(&self, access: Access) -> io::Result<()> {
        match self.state.lock().failing.iter().find(|failing| failing.0 == access && one_in(failing.2)) {
            Some(failing) => Err(io::Error::from_raw_os_error(failing.1)),
            None => Ok(()),
        }
    }
}
