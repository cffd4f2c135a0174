//! Takes leases back before a change is applied, so that no node can see the change while another still answers from its
//! cache. Reads go on meanwhile, and get the records as they are, without the right to cache them.

use futures_util::future::{OptionFuture, join_all};
use ifs_proto::messages::Recall;
use ifs_proto::{Leased, NodeId, Result};
use rustc_hash::FxHashMap;

use super::Owner;
use super::leases::RecallSet;
use crate::slots::State;

/// What one change outdates.
pub(super) struct Outdated<'a> {
    owner: &'a Owner,
    keys: Vec<Leased>,
    /// The node that has asked for the change, and sees to its own caches.
    changer: NodeId,
    /// This is set while the keys are on record as changing, to their count of renewals at the last recall.
    recalled_at: Option<u64>,
}

/// The leases that must come back before a change can be applied.
pub(super) type RecallSets = FxHashMap<NodeId, RecallSet>;

impl Drop for Outdated<'_> {
    fn drop(&mut self) {
        if self.recalled_at.is_some() {
            self.owner.leases.lock().end_change(&self.keys);
        }
    }
}

impl<'a> Outdated<'a> {
    pub fn new(owner: &'a Owner, keys: Vec<Leased>, changer: NodeId) -> Self {
        Self { owner, keys, changer, recalled_at: None }
    }

    /// Gives what must be recalled. After `None`, the change must be applied before the table's lock is given up.
    pub fn still_cached(&mut self, state: &State) -> Option<RecallSets> {
        let mut leases = self.owner.leases(state);
        let (sets, renewals) =
            (leases.recall_sets(&self.keys, self.changer, &state.routing), leases.renewals(&self.keys));
        let is_clear_here =
            self.changer == state.routing.me || self.keys.is_empty() || self.recalled_at == Some(renewals);
        if sets.is_empty() && is_clear_here {
            if self.recalled_at.take().is_some() {
                leases.end_change(&self.keys);
            }
            return None;
        }
        if self.recalled_at.replace(renewals).is_none() {
            leases.begin_change(&self.keys);
        }
        Some(sets)
    }

    /// Makes every node but the changer, this one included, drop what it caches.
    pub async fn recall(&self, sets: RecallSets) -> Result<()> {
        let local = self.owner.local.upgrade().filter(|_| self.changer != self.owner.cluster.me());
        let here = OptionFuture::from(local.as_ref().map(|local| local.drop_changed(&self.keys)));
        tokio::join!(self.owner.recall_all(sets), here).0
    }
}

impl Owner {
    pub(super) async fn recall_all(&self, sets: RecallSets) -> Result<()> {
        join_all(sets.iter().map(|(&node, set)| self.recall_from(node, set))).await.into_iter().collect()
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
