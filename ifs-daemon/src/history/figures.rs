//! Collects what `ifs report` shows of the past: the job's tasks, its space over time, and the nodes that have left.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::figures::{NodeFigures, SpaceSample, Span, TaskFigures};
use ifs_proto::{Error, Nanos, Result, rpc};

use super::History;
use super::record::{self, Kind, Task};

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
const MAX_SAMPLES: usize = 512;

rpc! {
    /// Counts the tasks whose records the receiver serves, and lists the drained nodes whose figures it serves.
    CountTasks { began: Nanos, seconds: f64 } -> (TaskFigures, Vec<NodeFigures>), cancellable;
    /// Answered with the pool's age in seconds, as far as the receiver has seen it, and its space over that time.
    SampleSpace {} -> (f64, Vec<SpaceSample>), cancellable;
}

/// The pool's space over time. When there are too many samples, each two become one.
#[derive(Default)]
pub struct Samples {
    taken: Vec<SpaceSample>,
    halvings: u32,
    in_last: u64,
}

impl Samples {
    fn add(&mut self, now: SpaceSample) {
        let joined = |earlier: SpaceSample, later: SpaceSample| SpaceSample {
            used_bytes: earlier.used_bytes.max(later.used_bytes),
            ..later
        };
        if let Some(last) = self.taken.last_mut().filter(|_| self.in_last < 1 << self.halvings) {
            (*last, self.in_last) = (joined(*last, now), self.in_last + 1);
            return;
        }
        if self.taken.len() >= MAX_SAMPLES {
            self.taken = self.taken.as_chunks().0.iter().map(|&[earlier, later]| joined(earlier, later)).collect();
            self.halvings += 1;
        }
        self.taken.push(now);
        self.in_last = 1;
    }
}

impl History {
    pub(super) fn answer_figures(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, SampleSpace {}| async move {
            let samples = [this.samples.lock().taken.clone(), vec![this.sample()]].concat();
            Ok((this.started.elapsed().as_secs_f64(), samples))
        });
        self.cluster.on(self, |this, _, CountTasks { began, seconds }| async move {
            let counter = this.clone();
            this.table.with_database(move |_| counter.count_tasks(began, seconds)).await
        });
        let this = self.clone();
        self.cluster.runtime.jobs.spawn("history.sample_space", async move {
            loop {
                this.cluster.runtime.tick(SAMPLE_EVERY).await;
                let sample = this.sample();
                this.samples.lock().add(sample);
            }
        });
    }

    fn sample(&self) -> SpaceSample {
        let (space, others) = (self.vfs.space(), self.cluster.usage.lock().others);
        let used_bytes = others.used_bytes + self.transfer.store.used_bytes();
        SpaceSample { at: self.started.elapsed().as_secs_f64(), used_bytes, capacity_bytes: space.total_bytes }
    }

    fn count_tasks(&self, began: Nanos, job_seconds: f64) -> Result<(TaskFigures, Vec<NodeFigures>)> {
        let (routing, mut figures) = (self.cluster.routing(), TaskFigures::default());
        for entry in self.table.served(routing.clone(), Kind::Task.range(&[])) {
            let Task { id, pool, node, started, seconds, status, command, .. } = record::decode(&entry?.1)?;
            if pool == self.cluster.pool {
                let start = started.saturating_sub(began) as f64 / 1e9;
                figures.add(Span { id, node, start, seconds, status, command }, job_seconds);
            }
        }
        let left = self.table.served(routing, Kind::Node.range(&[self.cluster.pool]));
        Ok((
            figures,
            left.map(|entry| serde_json::from_slice(&entry?.1).map_err(Error::failed)).collect::<Result<_>>()?,
        ))
    }

    /// Gives the job's age and space, its tasks, and the nodes that were drained.
    pub async fn figures(&self) -> Result<((f64, Vec<SpaceSample>), TaskFigures, Vec<NodeFigures>)> {
        self.table.flush_all().await;
        let collect = async |routing: Arc<ifs_proto::Routing>| {
            let oldest = routing.view.live().next().ok_or(Error::Unreachable)?.id;
            let (seconds, space) = self.cluster.call(oldest, &SampleSpace {}).await?;
            let count = CountTasks { began: self.cluster.net.clock.now() - (seconds * 1e9) as Nanos, seconds };
            let (mut tasks, mut left) = (TaskFigures::default(), Vec::new());
            for (counted, nodes) in self.cluster.ask_all(&count).await? {
                tasks.merge(counted);
                left.extend(nodes);
            }
            Ok(((seconds, space), tasks, left))
        };
        self.cluster.with_stable_ring(collect).await
    }

    /// Keeps the figures of this node, which is about to leave, and sends all that it has not sent yet.
    pub async fn take_leave(&self, mut own: NodeFigures) {
        own.left = Some(self.started.elapsed().as_secs_f64());
        own.short_lived = own.short_lived.into_iter().filter(|it| it.0.len() < 64).take(16).collect();
        let key = Kind::Node.key(&[self.cluster.pool, self.cluster.me().0.into()]);
        self.table.put(Vec::from_iter(serde_json::to_vec(&own).map(|value| (key, value.into())))).await;
        self.table.flush().await;
    }
}
