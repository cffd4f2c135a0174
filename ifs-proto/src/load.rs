//! What placement needs of a daemon: forecasts, the bookings of other commands, and the rule for slow nodes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A node's forecasts of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeLoad {
    /// Equal for daemons that share their cores, and so see the same load.
    pub machine: u64,
    pub cores: u32,
    /// Threads running or waiting to.
    pub busy_cores: f64,
    pub memory_bytes: u64,
    pub free_memory_bytes: u64,
    /// `None` until it has fetched enough to tell.
    pub fetch_bytes_per_second: Option<f64>,
    pub service_seconds: Option<f64>,
    pub slow: bool,
}

/// A task that a command has sent to a node, where the load may not show it yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Booking {
    pub node: String,
    pub cores: u32,
    pub seconds: f64,
    /// It lasts as long as this process; without one, for a few seconds.
    pub pid: Option<u32>,
}

/// The bookings made through one daemon, oldest first, each with its age in seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BookingList {
    /// Rises with each addition.
    pub version: u64,
    pub bookings: Vec<(Booking, f64)>,
}

/// A node is slow once its service time has been `share` worse than its history and its peers for `periods` periods.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowRule {
    pub period: Duration,
    pub share: f64,
    pub periods: u32,
    pub drain: bool,
}

impl Default for SlowRule {
    fn default() -> Self {
        Self { period: Duration::from_secs(2), share: 1.0, periods: 5, drain: false }
    }
}

impl SlowRule {
    pub fn check(&self) -> Result<(), &'static str> {
        if !(Duration::from_millis(50)..=Duration::from_secs(3600)).contains(&self.period) {
            Err("the period must be from 50ms to 1h")
        } else if !(0.01..=1000.0).contains(&self.share) {
            Err("the share must be from 1% to 100000%")
        } else if !(1..=1000).contains(&self.periods) {
            Err("the number of periods must be from 1 to 1000")
        } else {
            Ok(())
        }
    }
}

/// The settings to change in a [`SlowRule`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlowChange {
    pub period: Option<Duration>,
    pub share: Option<f64>,
    pub periods: Option<u32>,
    pub drain: Option<bool>,
}

impl SlowChange {
    pub fn applied_to(self, rule: SlowRule) -> SlowRule {
        SlowRule {
            period: self.period.unwrap_or(rule.period),
            share: self.share.unwrap_or(rule.share),
            periods: self.periods.unwrap_or(rule.periods),
            drain: self.drain.unwrap_or(rule.drain),
        }
    }
}
