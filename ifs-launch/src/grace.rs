//! How the time between SIGTERM and SIGKILL is divided between the job's own clean-up and saving.

use std::time::Duration;

/// Slurm's default `KillWait`.
const USUAL_KILL_WAIT: Duration = Duration::from_secs(30);
/// Saving gets at least this long, so that a short wait still leaves time for small files.
const MIN_SAVE_TIME: Duration = Duration::from_secs(2);

/// Both times count from the signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grace {
    /// The job's processes have this long to end.
    pub for_job: Duration,
    /// By now saving must be over, which leaves time to name what did not fit and to remove the stores.
    pub for_saving: Duration,
}

impl Grace {
    pub fn new(kill_wait: Option<Duration>) -> Self {
        let whole = kill_wait.unwrap_or(USUAL_KILL_WAIT);
        let for_job = whole.saturating_sub(MIN_SAVE_TIME).min(USUAL_KILL_WAIT / 2).max(whole / 2);
        Self { for_job, for_saving: whole - whole / 8 }
    }
}

#[test]
fn the_job_gets_half_or_most_of_a_short_wait() {
    let millis = |seconds| {
        let Grace { for_job, for_saving } = Grace::new(Some(Duration::from_secs(seconds)));
        (for_job.as_millis(), for_saving.as_millis())
    };
    assert_eq!([1, 5, 30, 300].map(millis), [(500, 875), (3000, 4375), (15_000, 26_250), (150_000, 262_500)]);
}
