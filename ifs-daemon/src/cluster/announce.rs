//! Spreads each change of the view from the leader to all members, through a tree.
//!
//! Whoever has the news divides the members after it into a few runs of ids, and tells the first of each. A node that
//! is missed finds out from the answer to its next heartbeat.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::messages::Announce;
use ifs_proto::{Epoch, NodeId, Phase, Routing, View, ViewUpdate};

use super::Cluster;
use super::leader::HEARTBEAT;
use crate::runtime::clock::{sleep, timeout};

const BRANCHES: usize = 8;
/// How long a node waits for an earlier announcement, or its admission, that this one has overtaken.
const REORDERING: Duration = Duration::from_millis(250);
/// After this many members of a run have failed to take the news, the rest are left to their heartbeats.
const TRIES: usize = 3;

impl Cluster {
    pub(super) fn answer_announcements(self: &Arc<Self>) {
        let cluster = self.clone();
        self.net.on(move |_, announce: Announce, _| {
            let cluster = cluster.clone();
            async move { Ok((cluster.take_announcement(announce).await, Bytes::new())) }
        });
    }

    async fn take_announcement(self: Arc<Self>, Announce { to, end, update }: Announce) -> bool {
        let is_ready = |now: &Routing| now.me == to && update.follows(&now.view);
        if timeout(REORDERING, self.wait_for_view(is_ready)).await.is_err() {
            return false;
        }
        self.update_view(&update, to);
        self.spread(&self.routing().view, NodeId(to.0 + 1)..end, &update);
        true
    }

    /// Announces each view that is agreed while this node leads.
    pub(super) async fn announce_views(self: Arc<Self>) {
        let mut announced = Epoch::default();
        loop {
            if !self.is_leader() {
                announced = Epoch::default();
            }
            let mut voter = self.leader.wait_until_leading().await;
            let news = voter.agreed.wait_for(|view| view.epoch > announced && view.phase != Phase::Forming);
            let view = match timeout(HEARTBEAT, news).await.map(|news| news.map(|view| view.clone()).ok()) {
                Ok(Some(view)) => view,
                Ok(None) => {
                    sleep(HEARTBEAT).await;
                    continue;
                }
                Err(_) => continue,
            };
            // A new leader takes its own view for the one that all have.
            let known = if announced == Epoch::default() { self.routing().view.epoch } else { announced };
            let update = voter.changes_since(known);
            self.spread(
                &view,
                NodeId(0)..view.next_id,
                &Arc::new(update.unwrap_or_else(|| ViewUpdate::Whole(View::clone(&view)))),
            );
            announced = view.epoch;
        }
    }

    fn spread(&self, view: &View, ids: Range<NodeId>, update: &Arc<ViewUpdate>) {
        let [first, end] = [ids.start, ids.end].map(|id| view.members.partition_point(|member| member.id < id));
        let members = Vec::from_iter(view.members[first..end.max(first)].iter().filter(|member| member.is_live()));
        for run in members.chunks(members.len().div_ceil(BRANCHES).max(1)) {
            let heads = Vec::from_iter(run.iter().take(TRIES).map(|member| (member.id, member.profile.address)));
            let (net, update, end) = (self.net.clone(), update.clone(), NodeId(run[run.len() - 1].id.0 + 1));
            self.runtime.jobs.spawn("cluster.announce", async move {
                for (to, address) in heads {
                    let announce = Announce { to, end, update: update.clone() };
                    if let Ok(Ok((true, _))) = timeout(HEARTBEAT, net.exchange(address, &announce, Bytes::new())).await
                    {
                        break;
                    }
                }
            });
        }
    }
}
