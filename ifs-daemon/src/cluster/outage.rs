//! Tells when the pool cannot go on, and says why.
//!
//! Nothing is given up for good: if the silent nodes were only stopped or cut off, the pool resumes with them.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::{Error, NodeId};

use super::Cluster;
use super::leader::HEARTBEAT;

/// How long nodes stay silent after their leases have run out, before commands stop waiting for them.
const PATIENCE: Duration = Duration::from_secs(8);

const WAY_BACK: &str = "the pool cannot go on without them; start again, from the last checkpoint if there is one";

impl Cluster {
    /// Tells whether a member that does not answer has most likely died, though the pool cannot declare that.
    pub fn is_presumed_dead(&self, node: NodeId) -> bool {
        self.lease_left().is_zero() || self.stranded.lock().contains(&node)
    }

    fn describe_outage(&self) -> Option<String> {
        if self.is_cut_off() {
            return Some(format!("most of the pool's voting nodes have died or cannot be reached, and {WAY_BACK}"));
        }
        let (view, stranded) = (&self.routing().view, self.stranded.lock().clone());
        let gone = view.ring.iter().filter(|&&node| !view.is_live(node) || stranded.contains(&node));
        let names = Vec::from_iter(gone.filter_map(|&node| Some(view.member(node)?.profile.name.as_str())));
        let cause = "have died or fallen silent together, some records were on no other node, and";
        (!stranded.is_empty()).then(|| format!("{} {cause} {WAY_BACK}", names.join(" and ")))
    }

    /// Gives the outage in place of an error that it has most likely caused.
    pub fn explain(&self, error: Error) -> Error {
        self.describe_outage().map_or(error, Error::Failed)
    }

    /// Returns once the pool has been unable to go on for longer than a failover takes.
    pub async fn outage(&self) -> Error {
        let mut outage = self.is_in_outage.subscribe();
        loop {
            // The pool may have come back since the last look.
            let was_in_outage = *outage.borrow_and_update();
            if let Some(cause) = was_in_outage.then(|| self.describe_outage()).flatten() {
                return Error::Failed(cause);
            }
            let _ = outage.changed().await;
        }
    }

    pub(super) async fn watch_for_outage(self: Arc<Self>) {
        let mut since = None;
        loop {
            self.runtime.tick(HEARTBEAT).await;
            let cause = self.describe_outage();
            since = cause.as_ref().and(since.or(Some(self.runtime.stopwatch())));
            let cause = cause.filter(|_| self.is_cut_off() || since.is_some_and(|since| since.elapsed() > PATIENCE));
            if let (false, Some(cause)) = (self.is_in_outage.send_replace(cause.is_some()), cause) {
                tracing::warn!("{cause}");
            }
        }
    }
}
