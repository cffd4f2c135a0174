//! Runs openraft's tasks as jobs of the node that started it, so that they are listed, stopped and simulated with it.

use std::time::Duration;

use ifs_proto::Error;
use openraft::{AsyncRuntime, TokioRuntime as Tokio};

use crate::runtime::{Job, JobSupervisor};

pub const JOB: &str = "cluster.raft";

/// Everything but spawning is tokio's. Raft must be started from within a job.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RaftJobs;

impl AsyncRuntime for RaftJobs {
    type JoinError = Error;
    type JoinHandle<T: Send + 'static> = Job<T>;
    type Sleep = <Tokio as AsyncRuntime>::Sleep;
    type Instant = <Tokio as AsyncRuntime>::Instant;
    type TimeoutError = <Tokio as AsyncRuntime>::TimeoutError;
    type Timeout<R, T: Future<Output = R> + Send> = <Tokio as AsyncRuntime>::Timeout<R, T>;
    type ThreadLocalRng = <Tokio as AsyncRuntime>::ThreadLocalRng;
    type OneshotSender<T: Send> = <Tokio as AsyncRuntime>::OneshotSender<T>;
    type OneshotReceiverError = <Tokio as AsyncRuntime>::OneshotReceiverError;
    type OneshotReceiver<T: Send> = <Tokio as AsyncRuntime>::OneshotReceiver<T>;

    fn spawn<T: Future<Output: Send + 'static> + Send + 'static>(work: T) -> Job<T::Output> {
        JobSupervisor::with_current(|jobs| jobs.spawn(JOB, work)).expect("Raft runs in a job")
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        Tokio::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        Tokio::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + Send>(duration: Duration, work: F) -> Self::Timeout<R, F> {
        Tokio::timeout(duration, work)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(deadline: Self::Instant, work: F) -> Self::Timeout<R, F> {
        Tokio::timeout_at(deadline, work)
    }

    /// The supervisor has dealt with any panic.
    fn is_panic(_: &Error) -> bool {
        false
    }

    fn thread_rng() -> Self::ThreadLocalRng {
        Tokio::thread_rng()
    }

    fn oneshot<T: Send>() -> (Self::OneshotSender<T>, Self::OneshotReceiver<T>) {
        Tokio::oneshot()
    }
}
