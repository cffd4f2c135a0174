//! The supervisor of all that a node does in the background.
//!
//! Every task and every blocking call is a job with a name, by which `ifs status --jobs` counts it. All jobs are
//! cancelled together at shutdown. A panic in one cancels them too, heartbeats included, because a node with a broken
//! invariant must fall silent so that its backup takes over.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::FutureExt;
use ifs_proto::control::JobCount;
use ifs_proto::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::simulation::{Access, Simulation};

struct Current(&'static str, JobSupervisor);

tokio::task_local!(static CURRENT_JOB: Current);

#[derive(Clone)]
pub struct JobSupervisor(Arc<Shared>);

struct Shared {
    tokio: Handle,
    tracker: TaskTracker,
    stopping: CancellationToken,
    counts: Mutex<BTreeMap<&'static str, JobCount>>,
    /// The first job that panicked.
    panicked: OnceLock<&'static str>,
    /// In a debug build, tests can name a job that panics when it starts.
    doomed: Option<String>,
    simulation: Option<Arc<dyn Simulation>>,
}

/// A job's result, which is `Unreachable` if the node stopped first. Dropping this leaves the job running.
pub struct Job<T>(JoinHandle<Option<T>>);

impl<T> Job<T> {
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for Job<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<T>> {
        self.0.poll_unpin(context).map(|joined| joined.ok().flatten().ok_or(Error::Unreachable))
    }
}

/// Counts a job as running for as long as it lives.
struct Running {
    shared: Arc<Shared>,
    name: &'static str,
}

impl Running {
    fn job(&self) -> Current {
        Current(self.name, JobSupervisor(self.shared.clone()))
    }

    fn begin(&self) {
        assert!(self.shared.doomed.as_deref() != Some(self.name), "a test asked for this panic");
    }

    fn end<T>(&self, outcome: std::thread::Result<T>) -> Option<T> {
        if outcome.is_err() {
            tracing::error!(job = self.name, "a job panicked; stopping this node");
            self.shared.panicked.get_or_init(|| self.name);
            self.shared.stopping.cancel();
        }
        outcome.ok()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.counts.lock().entry(self.name).or_default().running -= 1;
    }
}

impl JobSupervisor {
    pub(super) fn new(simulation: Option<Arc<dyn Simulation>>) -> Self {
        let doomed = std::env::var("IFS_TEST_PANIC_IN_JOB").ok().filter(|_| cfg!(debug_assertions));
        let (tracker, stopping, counts, panicked) = Default::default();
        Self(Arc::new(Shared { tokio: Handle::current(), tracker, stopping, counts, panicked, doomed, simulation }))
    }

    /// Gives `look` the supervisor of the calling job, for code that cannot be handed one. `None` outside a job.
    pub(crate) fn with_current<T>(look: impl FnOnce(&Self) -> T) -> Option<T> {
        CURRENT_JOB.try_with(|Current(_, jobs)| look(jobs)).ok()
    }

    pub(super) fn simulation(&self) -> Option<&dyn Simulation> {
        self.0.simulation.as_deref()
    }

    /// Starts `work`, from any thread. At shutdown it is dropped wherever it is waiting.
    ///
    /// The name is the layer and what the job does there, as in `slots.replicate`.
    pub fn spawn<T: Send + 'static>(
        &self,
        name: &'static str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Job<T> {
        // Boxed, or each wrapper below would hold another copy of it.
        let (running, mut work) = (self.register(name), Box::pin(work));
        let supervised = async move {
            let step = |context: &mut Context| {
                if let Some(simulation) = &running.shared.simulation {
                    ready!(simulation.poll_running(context));
                }
                work.as_mut().poll(context)
            };
            let work = CURRENT_JOB.scope(running.job(), async {
                running.begin();
                poll_fn(step).await
            });
            running.end(running.shared.stopping.run_until_cancelled(AssertUnwindSafe(work).catch_unwind()).await?)
        };
        Job(self.0.tracker.spawn_on(supervised, &self.0.tokio))
    }

    /// Polls `work` once on the calling thread, and makes it a job only if it has to wait. That saves waking a worker.
    pub fn run_or_spawn(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        // Tokio's timers end soon after the jobs have stopped, and to poll one then is a panic. Stopping waits for the token.
        let _token = self.0.tracker.token();
        if self.0.stopping.is_cancelled() {
            return;
        }
        let (mut work, _timers) = (Box::pin(work), self.0.tokio.enter());
        if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.spawn(name, work);
        }
    }

    /// Starts `work`, which may block, on a thread that does nothing else meanwhile. It cannot be cancelled once it runs.
    pub fn blocking<T: Send + 'static>(&self, name: &'static str, work: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        if let Some(time) = self.simulation().map(Simulation::blocking_time) {
            return self.spawn(name, async move {
                if !time.is_zero() {
                    tokio::time::sleep(time).await;
                }
                work()
            });
        }
        let running = self.register(name);
        let supervised = move || {
            if running.shared.stopping.is_cancelled() {
                return None;
            }
            let work = || {
                running.begin();
                work()
            };
            running.end(catch_unwind(AssertUnwindSafe(|| CURRENT_JOB.sync_scope(running.job(), work))))
        };
        Job(self.0.tracker.spawn_blocking_on(supervised, &self.0.tokio))
    }

    /// Counts work that would have been a job of this name, had it needed to wait.
    pub fn count_finished(&self, name: &'static str) {
        self.0.counts.lock().entry(name).or_default().started += 1;
    }

    fn register(&self, name: &'static str) -> Running {
        let mut counts = self.0.counts.lock();
        let count = counts.entry(name).or_default();
        count.running += 1;
        count.started += 1;
        Running { shared: self.0.clone(), name }
    }

    /// Lists every kind of job that this node has started.
    pub fn counts(&self) -> BTreeMap<String, JobCount> {
        self.0.counts.lock().iter().map(|(&name, &count)| (name.to_owned(), count)).collect()
    }

    /// Returns the name of the job that panicked, if one did.
    pub fn panicked(&self) -> Option<&'static str> {
        self.0.panicked.get().copied()
    }

    /// Cancels all jobs, and waits for them up to `deadline`. Returns the names of those that are still running, which
    /// are stuck in a system call.
    pub async fn stop(&self, deadline: Duration) -> Vec<&'static str> {
        self.0.stopping.cancel();
        self.0.tracker.close();
        let _ = tokio::time::timeout(deadline, self.0.tracker.wait()).await;
        self.0.counts.lock().iter().filter(|(_, count)| count.running > 0).map(|(&name, _)| name).collect()
    }
}

/// Fails only if the calling job is simulated, and the simulator wants this call to fail.
pub fn attempt(access: Access) -> std::io::Result<()> {
    JobSupervisor::with_current(|jobs| jobs.simulation().map(|simulation| simulation.attempt(access)))
        .flatten()
        .unwrap_or(Ok(()))
}

/// Makes a panic on any thread name its job and abort the process, which leaves the store for a restart.
///
/// This is for a process that runs one node. It also covers what no [`JobSupervisor`] sees: the FUSE threads, and the tasks
/// that QUIC starts for itself.
pub fn abort_on_panic(node: String) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        let place =
            CURRENT_JOB.try_with(|Current(name, _)| format!("the job {name}")).unwrap_or_else(|_| "a thread".into());
        eprintln!("ifs: {node}: {place} panicked, which is a bug; this daemon ends so that the pool fails over");
        std::process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::mpsc;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn jobs_are_counted_by_name_and_cancelled_at_shutdown() {
        let jobs = JobSupervisor::new(None);
        assert_eq!(jobs.spawn("short", async { 7 }).await, Ok(7));
        let endless = [jobs.spawn("endless", pending::<()>()), jobs.spawn("endless", pending())];
        let counts =
            Vec::from_iter(jobs.counts().into_iter().map(|(name, count)| (name, count.running, count.started)));
        assert_eq!(counts, [("endless".into(), 2, 2), ("short".into(), 0, 1)]);

        assert_eq!(jobs.stop(LONG).await, [""; 0]);
        for job in endless {
            assert_eq!(job.await, Err(Error::Unreachable));
        }
        assert_eq!(jobs.spawn("late", async {}).await, Err(Error::Unreachable));
        assert_eq!(jobs.blocking("late", || ()).await, Err(Error::Unreachable));
        assert_eq!(jobs.panicked(), None);
    }

    #[test]
    fn a_request_that_comes_after_shutdown_touches_no_timer() {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let jobs = tokio.block_on(async { JobSupervisor::new(None) });
        assert_eq!(tokio.block_on(jobs.stop(LONG)), [""; 0]);
        drop(tokio);
        let (reply, answered) = mpsc::channel();
        jobs.run_or_spawn("late", async move {
            tokio::time::sleep(LONG).await;
            reply.send(()).unwrap();
        });
        assert_eq!(answered.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }

    #[tokio::test]
    async fn shutdown_names_a_job_that_is_stuck_and_does_not_wait_for_it() {
        let (jobs, (_release, released)) = (JobSupervisor::new(None), mpsc::channel::<()>());
        let (began, has_begun) = tokio::sync::oneshot::channel();
        jobs.blocking("stuck", move || (began.send(()), released.recv_timeout(LONG)));
        has_begun.await.unwrap();
        assert_eq!(jobs.stop(Duration::from_millis(10)).await, ["stuck"]);
    }

    #[tokio::test]
    async fn a_panic_stops_the_jobs_of_its_own_node_only() {
        for blocks in [false, true] {
            let (jobs, other_node) = (JobSupervisor::new(None), JobSupervisor::new(None));
            let heartbeat = jobs.spawn("heartbeat", pending::<()>());
            let bug = || -> () { panic!("on purpose") };
            let buggy = if blocks { jobs.blocking("buggy", bug) } else { jobs.spawn("buggy", async move { bug() }) };
            assert_eq!(buggy.await, Err(Error::Unreachable));
            assert_eq!(tokio::time::timeout(LONG, heartbeat).await, Ok(Err(Error::Unreachable)));
            assert_eq!(jobs.panicked(), Some("buggy"));
            assert_eq!(other_node.spawn("fine", async {}).await, Ok(()));
        }
    }
}
