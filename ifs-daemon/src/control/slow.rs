//! Drains this node once it is slow, where the rule asks for that.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::control::{NodeState, NodeStatus};

use super::Control;
use crate::runtime::clock::sleep;

/// Tries are this far apart, because each asks every node for its status.
const RETRY_AFTER: Duration = Duration::from_secs(5);

impl Control {
    pub(super) async fn drain_when_slow(self: Arc<Self>) {
        let name = &self.config.name;
        let mut has_warned = false;
        loop {
            self.monitor.slow_detector.wants_drain.notified().await;
            // Only a lone slow node leaves: where several are slow, the cause is likely to follow the data.
            let is_in_order = |node: &NodeStatus| match node.state {
                NodeState::Slow => node.name == *name,
                NodeState::Up => node.name != *name && node.report.is_some(),
                NodeState::Down => true,
                NodeState::Draining => false,
            };
            if self.status().await.nodes.iter().all(is_in_order)
                && let Err(error) = self.drain(std::slice::from_ref(name), Vec::new()).await
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(%error, "this slow node is not drained");
            }
            sleep(RETRY_AFTER).await;
        }
    }
}
