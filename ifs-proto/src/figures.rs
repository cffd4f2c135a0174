//! The figures of a job so far, from which `ifs report` is made. Times count in seconds from the pool's start.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::control::{FileCount, NodeReport};
use crate::tasks::TaskId;

/// The job's time is cut into this many periods.
pub const PERIODS: usize = 200;
/// Up to this many tasks are each given with their times.
pub const MAX_SPANS: usize = 2000;
/// This many of the slowest tasks are given, and as many of the first that failed.
pub const MAX_LISTED: usize = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub seconds: f64,
    /// Every node that has been in the pool.
    pub nodes: Vec<NodeFigures>,
    pub tasks: TaskFigures,
    pub space: Vec<SpaceSample>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeFigures {
    pub name: String,
    pub cores: u64,
    /// When it was drained, if it was.
    pub left: Option<f64>,
    /// Its counters have died with it if this is `None`.
    pub report: Option<NodeReport>,
    /// What was written back and then removed again, by a scratch pattern that would have matched it.
    pub short_lived: BTreeMap<String, FileCount>,
}

/// The most that the pool held in the period that ends at this time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SpaceSample {
    pub at: f64,
    pub used_bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskFigures {
    pub count: u64,
    pub failed_count: u64,
    /// For each node, the mean number of its tasks that ran in each of the [`PERIODS`].
    pub running: BTreeMap<String, Vec<f32>>,
    /// These are all of the tasks, unless there are more than [`MAX_SPANS`].
    pub spans: Vec<Span>,
    pub slowest: Vec<Span>,
    pub failed: Vec<Span>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub id: TaskId,
    pub node: String,
    pub start: f64,
    pub seconds: f64,
    pub status: u8,
    /// Its beginning.
    pub command: String,
}

impl TaskFigures {
    /// Counts a task of a job that has run for `job_seconds`.
    pub fn add(&mut self, span: Span, job_seconds: f64) {
        let period = job_seconds.max(1e-3) / PERIODS as f64;
        let (from, to) = (span.start.max(0.0) / period, (span.start + span.seconds) / period);
        let running = self.running.entry(span.node.clone()).or_insert_with(|| vec![0.0; PERIODS]);
        for (at, mean) in running.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
            *mean += (to.min(at as f64 + 1.0) - from.max(at as f64)).max(0.0) as f32;
        }
        self.count += 1;
        self.failed_count += u64::from(span.status != 0);
        self.failed.extend((span.status != 0).then(|| span.clone()));
        self.spans.extend((self.spans.len() < MAX_SPANS).then(|| span.clone()));
        self.slowest.push(span);
        if self.slowest.len() > 8 * MAX_LISTED {
            self.shorten();
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.failed_count += other.failed_count;
        for (node, theirs) in other.running {
            let ours = self.running.entry(node).or_insert_with(|| vec![0.0; PERIODS]);
            ours.iter_mut().zip(theirs).for_each(|(sum, mean)| *sum += mean);
        }
        self.spans.extend(other.spans);
        self.slowest.extend(other.slowest);
        self.failed.extend(other.failed);
        self.shorten();
    }

    fn shorten(&mut self) {
        self.slowest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        self.failed.sort_by(|a, b| a.start.total_cmp(&b.start));
        self.slowest.truncate(MAX_LISTED);
        self.failed.truncate(MAX_LISTED);
        self.spans.truncate(MAX_SPANS);
    }
}
