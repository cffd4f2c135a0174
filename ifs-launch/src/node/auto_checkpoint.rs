//! Saves checkpoints without being asked: at intervals, and ahead of a deadline.
//!
//! Every daemon runs this loop, but only the first live one saves, so the duty outlives any node.

use std::io::Write;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use ifs_client::{Client, Mount, NodeState, Status};

use crate::settings::{Interval, Settings};
use crate::{saving, terminal};

const MIN_AUTO_INTERVAL: Duration = Duration::from_secs(10);
const MAX_DEADLINE_MARGIN: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// Writing less than this says more about latency than about the rate.
const PROBE_BYTES: usize = 8 << 20;

/// Counts the live nodes that joined before the one of this name. The node of rank 0 is the one that saves.
pub fn rank(status: &Status, name: &str) -> u32 {
    let before = status.nodes.iter().take_while(|node| node.name != name || node.state == NodeState::Down);
    before.filter(|node| matches!(node.state, NodeState::Up | NodeState::Slow)).count() as u32
}

/// Builds the loop that a daemon runs once it is mounted. The loop returns at once if the settings call for no saves.
pub fn checkpoints(settings: &Settings, name: &str) -> impl FnOnce(&Mount) + use<> {
    let now = Instant::now();
    let timer = settings.checkpoint.as_ref().map(|dir| Timer {
        dir: dir.to_path_buf(),
        name: name.into(),
        every: settings.checkpoint_every,
        mtbf: settings.mtbf,
        deadline: settings.deadline.map(|left| now + left),
        margin: settings.deadline.map_or(Duration::ZERO, |left| MAX_DEADLINE_MARGIN.min(left / 4)),
        last_save: now,
        last_cost: Duration::ZERO,
        written_at_last_save: None,
        bytes_per_second: None,
    });
    move |mount| {
        let Some(mut timer) = timer else { return };
        while timer.every.is_some() || timer.deadline.is_some() {
            thread::sleep(timer.step(mount).unwrap_or_else(|error| {
                tracing::warn!(
                    "{}: no checkpoint was saved to {:?}: {}",
                    timer.name,
                    timer.dir,
                    terminal::text(format!("{error:#}"))
                );
                timer.last_save = Instant::now();
                RETRY_PAUSE
            }));
        }
    }
}

struct Timer {
    dir: PathBuf,
    name: String,
    every: Option<Interval>,
    mtbf: Duration,
    /// This is cleared once the save ahead of the deadline is done.
    deadline: Option<Instant>,
    margin: Duration,
    last_save: Instant,
    last_cost: Duration,
    written_at_last_save: Option<u64>,
    bytes_per_second: Option<f64>,
}

impl Timer {
    /// Saves if that is due, and says how long to sleep.
    fn step(&mut self, mount: &Mount) -> Result<Duration> {
        let mut client = Client::connect(mount.clone())?;
        let status = client.status()?;
        if let rank @ 1.. = rank(&status, &self.name) {
            // A status asks every node, so the further a node is from taking over, the less often it looks.
            return Ok(RETRY_PAUSE * rank.saturating_mul(rank).min(1800));
        }
        let written = status.nodes.iter().map(|node| node.written_bytes).sum::<u64>();
        let held = status.nodes.iter().map(|node| node.ram.used_bytes + node.ssd.used_bytes).sum::<u64>();
        let unsaved = self.written_at_last_save.and_then(|then| written.checked_sub(then)).unwrap_or(held).min(held);
        let cost = self.last_cost.max(Duration::from_secs_f64(unsaved as f64 / self.rate()?));
        let interval = self.every.map(|every| match every {
            Interval::Every(interval) => interval,
            Interval::Auto => daly_interval(cost, self.mtbf / status.nodes.len().max(1) as u32).max(MIN_AUTO_INTERVAL),
        });
        let by_interval = interval.map(|interval| interval.saturating_sub(self.last_save.elapsed()));
        let lead = 2 * cost + self.margin;
        let by_deadline = self.deadline.map(|end| end.saturating_duration_since(Instant::now() + lead));
        let wait = by_interval.into_iter().chain(by_deadline).min().unwrap_or_default();
        if !wait.is_zero() {
            // The cost grows as tasks write, so look again well before the time is up.
            return Ok((wait / 4).clamp(wait.min(Duration::from_secs(1)), Duration::from_secs(30)));
        }
        let begun = Instant::now();
        let saved = saving::checkpoint(&mut client, &self.dir)?;
        tracing::info!(saved.generation, saved.written_bytes, saved.seconds, "saved a checkpoint");
        (self.last_save, self.last_cost, self.written_at_last_save) = (Instant::now(), begun.elapsed(), Some(written));
        if saved.written_bytes >= PROBE_BYTES as u64 {
            self.bytes_per_second = Some(saved.written_bytes as f64 / self.last_cost.as_secs_f64());
        }
        self.deadline = self.deadline.filter(|_| by_deadline != Some(Duration::ZERO));
        Ok(Duration::ZERO)
    }

    /// Gives the write rate of the last large save, or, before there was one, that of a synced write from this node.
    fn rate(&mut self) -> Result<f64> {
        if let Some(rate) = self.bytes_per_second {
            return Ok(rate);
        }
        let (mut probe, begun) = (tempfile::tempfile_in(&self.dir)?, Instant::now());
        probe.write_all(&vec![0xa5; PROBE_BYTES])?;
        probe.sync_all()?;
        Ok(*self.bytes_per_second.insert(PROBE_BYTES as f64 / begun.elapsed().as_secs_f64()))
    }
}

/// Computes Daly's higher-order form of Young's best interval, for a save that takes `cost` in a pool that fails every
/// `mtbf`.
fn daly_interval(cost: Duration, mtbf: Duration) -> Duration {
    if cost >= 2 * mtbf {
        return mtbf;
    }
    let (cost, mtbf) = (cost.as_secs_f64(), mtbf.as_secs_f64());
    let ratio = cost / (2.0 * mtbf);
    Duration::from_secs_f64((2.0 * cost * mtbf).sqrt() * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0) - cost)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_follows_young_and_daly() {
        let interval = |cost, mtbf| daly_interval(Duration::from_secs(cost), Duration::from_secs(mtbf)).as_secs();
        // Young's first-order figure is 7,200 s; the correction takes off about two thirds of the cost.
        assert_eq!(interval(300, 86_400), 7001);
        assert_eq!(interval(500, 100), 100);
        assert_eq!(interval(0, 100), 0);
    }
}
