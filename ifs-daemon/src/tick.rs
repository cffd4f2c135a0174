//! One clock for periodic chores. Waking up is most of what a daemon costs at rest, so they wake together.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// Ends at the next multiple of `period`.
pub fn tick(period: Duration) -> Sleep {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let past = START.elapsed().div_duration_f64(period) as u32;
    sleep_until(*START + period * (past + 1))
}
