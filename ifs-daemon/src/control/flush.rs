//! `ifs flush`: has write-back save what is pending, and reports how far it has got.

use std::pin::pin;
use std::time::Duration;

use ifs_proto::control::{Answer, NodeReport};
use ifs_proto::{InodeId, Result};

use super::drain::PublishAll;
use super::socket::Output;
use super::{Control, PROGRESS_EVERY};
use crate::runtime::clock::{Instant, sleep, timeout};

/// The pool's totals at one moment.
#[derive(Clone, Copy)]
struct Sample {
    written_back_bytes: u64,
    pending_bytes: u64,
}

impl Control {
    pub(super) async fn flush(
        &self,
        inodes: &[InodeId],
        within: Option<Duration>,
        output: &mut Output<'_>,
    ) -> Result<()> {
        let begun = Instant::now();
        let mut flush = pin!(async {
            // What open files have been given is output too. A node that does not answer fails the flush itself.
            let publish = self.cluster.call_all(&PublishAll {});
            match within {
                Some(limit) => drop(timeout(limit / 2, publish).await),
                None => {
                    publish.await;
                    self.remake_lost_outputs().await;
                }
            }
            self.attachments.flush(inodes, within.map(|limit| limit.saturating_sub(begun.elapsed()))).await
        });
        let (mut first, mut pause) = (None, PROGRESS_EVERY);
        loop {
            let next_sample = async {
                sleep(pause).await;
                let asked = Instant::now();
                (self.sample().await, asked.elapsed())
            };
            // A line is sent outside the race, so that the answer can never follow half of one.
            let (now, cost) = tokio::select! {
                unsaved = &mut flush => return output.done(unsaved?).await,
                sampled = next_sample => sampled,
            };
            // A sample asks every node to go through its backlog, which must stay a small part of their work.
            pause = PROGRESS_EVERY.max(10 * cost);
            let first = *first.get_or_insert(now);
            let done_bytes = now.written_back_bytes.saturating_sub(first.written_back_bytes);
            let total_bytes = first.pending_bytes.max(now.pending_bytes).max(done_bytes);
            output.send(Answer::<()>::Progress { done_bytes, total_bytes }).await?;
        }
    }

    async fn sample(&self) -> Sample {
        let nodes = self.status().await.nodes;
        let total = |field: fn(&NodeReport) -> u64| nodes.iter().flat_map(|node| &node.report).map(field).sum();
        Sample {
            written_back_bytes: total(|report| report.global_written_bytes),
            pending_bytes: total(|report| report.unsaved_bytes),
        }
    }
}
