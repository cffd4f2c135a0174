//! Takes leases back from other nodes, after a change has been applied and before it is acknowledged.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::messages::{Action, Recall};
use ifs_proto::{Entry, Leased, NodeId, Result, Step};

use super::Owner;
use super::leases::RecallSet;
use crate::runtime::clock::sleep;

const RETRY: Duration = Duration::from_millis(100);

/// What one change must recall. Its names are on record for as long as this lives.
pub(super) struct Outdated<'a> {
    owner: &'a Owner,
    pub keys: Vec<Leased>,
}

fn is_entry(key: &&Leased) -> bool {
    matches!(key, Leased::Entry(..))
}

impl Drop for Outdated<'_> {
    fn drop(&mut self) {
        let mut recalling = self.owner.recalling.lock();
        for key in self.keys.iter().filter(is_entry) {
            if let Some(at) = recalling.iter().position(|other| other == key) {
                recalling.swap_remove(at);
            }
        }
    }
}

/// Lists what must be recalled before an existing inode gets a name that was missing. Otherwise a node could find the
/// old name gone and still believe that the new one is missing.
pub(super) fn gaining_names(steps: &[Step]) -> Vec<Leased> {
    let is_new = |inode| steps.iter().any(|step| matches!(step, Step::NewInode(id, _) if *id == inode));
    let parts = steps.iter().filter_map(|step| match step {
        Step::SetEntry { part, from: None, to: Some(entry), .. } if !is_new(entry.inode) => Some(Leased::Part(*part)),
        Step::SetEntry { part, name, from: Some(from), to: Some(entry) }
            if *from == Entry::WHITEOUT.inode && !is_new(entry.inode) =>
        {
            Some(Leased::Entry(*part, name.clone(), *from))
        }
        _ => None,
    });
    parts.collect()
}

impl Owner {
    /// Adds what earlier changes to the same names are still recalling, so that this one does not overtake them.
    /// Call it under the table's lock.
    pub(super) fn outdated(&self, action: &Action, mut keys: Vec<Leased>) -> Outdated<'_> {
        let mut recalling = self.recalling.lock();
        if let Action::Apply { steps, .. } | Action::Prepare { steps, .. } = action {
            for key in recalling.iter() {
                let Leased::Entry(at, named, _) = key else { continue };
                let sets =
                    |step: &Step| matches!(step, Step::SetEntry { part, name, .. } if (part, name) == (at, named));
                if steps.iter().any(sets) && !keys.contains(key) {
                    keys.push(key.clone());
                }
            }
        }
        recalling.extend(keys.iter().filter(is_entry).cloned());
        Outdated { owner: self, keys }
    }

    /// Makes every node but `changer`, this one included, drop what it caches of `outdated`.
    pub(super) async fn recall(&self, outdated: &[Leased], changer: NodeId) -> Result<()> {
        let is_news_here = changer != self.cluster.me() && !outdated.is_empty();
        let Some(local) = is_news_here.then(|| self.local.upgrade()).flatten() else {
            return self.recall_from_peers(outdated, changer).await;
        };
        Box::pin(async { tokio::join!(self.recall_from_peers(outdated, changer), local.drop_changed(outdated)) })
            .await
            .0
    }

    pub(super) async fn recall_from_peers(&self, outdated: &[Leased], changer: NodeId) -> Result<()> {
        if outdated.is_empty() {
            return Ok(());
        }
        let recall_sets = self.leases.lock().recall_sets(outdated, changer, &self.cluster.routing());
        if recall_sets.is_empty() {
            return Ok(());
        }
        let me = self.cluster.me();
        let recalls = recall_sets.into_iter().map(|(node, set)| async move {
            let outcome = self.recall_from(node, &set).await;
            if let (Err(_), Some(owner)) = (&outcome, self.this.upgrade()) {
                self.cluster.runtime.jobs.spawn("namespace.repeat_recall", owner.repeat_recall(me, node, set));
            }
            outcome
        });
        Box::pin(join_all(recalls)).await.into_iter().collect()
    }

    /// Repeats a recall that failed. The change stands although its caller got an error, and both nodes may outlast the
    /// outage.
    async fn repeat_recall(self: Arc<Self>, me: NodeId, node: NodeId, set: RecallSet) {
        while self.cluster.me() == me && self.recall_from(node, &set).await.is_err() {
            sleep(RETRY).await;
        }
    }

    async fn recall_from(&self, node: NodeId, set: &RecallSet) -> Result<()> {
        let keys = |leases: &[(Leased, u64)]| leases.iter().map(|lease| lease.0.clone()).collect();
        let recall = Recall { changed: keys(&set.changed), unchanged: keys(&set.unchanged) };
        let mut in_use = match self.cluster.call(node, &recall).await {
            // A node is declared dead only after it has stopped using its cache.
            Err(_) if !self.cluster.routing().view.is_live(node) => Vec::new(),
            answer => answer?,
        };
        in_use.sort_unstable();
        self.leases.lock().finish_recall(node, set, &in_use);
        Ok(())
    }
}
