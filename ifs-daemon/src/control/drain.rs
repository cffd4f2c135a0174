//! Carries out `ifs drain`. First the new member list moves a node's slots away. Then the node waits for its tasks,
//! has its bytes moved to others, and leaves.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::tasks::TaskId;
use ifs_proto::{Error, MemberState, NodeId, Proposal, Result, Routing, rpc};

use super::Control;
use crate::runtime::clock::{Instant, sleep, timeout};

/// Space may come free while the drain runs, so a lack of it must last this long to fail the command.
const TROUBLE_FOR: Duration = Duration::from_secs(10);
/// A drained node waits this long for its own drain commands to finish. The wait needs a bound, because two nodes may
/// each be waiting for the other.
const LINGER_SECONDS: u32 = 600;
const NONE_LEFT: &str = "no node would be left; use `ifs down`";

rpc! {
    PublishAll {} -> ();
    DrainTrouble {} -> Option<Error>;
}

impl Control {
    pub(super) fn answer_drain(self: &Arc<Self>) {
        self.cluster.on(self, |control, _, PublishAll {}| async move {
            control.vfs.publish_all().await;
            Ok(())
        });
        self.cluster.on(self, |control, _, DrainTrouble {}| async move { Ok(control.drain_trouble.lock().clone()) });
    }

    pub(crate) async fn drain(&self, names: &[String], within: Vec<TaskId>) -> Result<()> {
        let nodes = names.iter().map(|name| self.node(name)).collect::<Result<Vec<_>>>()?;
        self.check_room(names).await?;
        self.tasks.excuse(&nodes, within).await?;
        let _draining = self.drains.read().await;
        let view = self.cluster.propose(Proposal::Drain(nodes.clone())).await?;
        if view.up().any(|member| nodes.contains(&member.id)) {
            return Err(Error::failed(NONE_LEFT));
        }
        let gone = |routing: &Routing| nodes.iter().all(|&node| !routing.view.is_live(node));
        let mut troubled_since = None;
        while timeout(Duration::from_secs(1), self.cluster.wait_for_view(gone)).await.is_err() {
            self.cluster.wait_for_lease().await?;
            match self.trouble(&nodes).await {
                Some(error) if troubled_since.get_or_insert_with(Instant::now).elapsed() > TROUBLE_FOR => {
                    return Err(Error::Failed(format!("{error}; it goes on draining as space comes free")));
                }
                Some(_) => {}
                None => troubled_since = None,
            }
        }
        // A node that was drained has left the list. One that is still on it has died, or has rejoined under a new id.
        match self.cluster.routing().view.members.iter().find(|member| names.contains(&member.profile.name)) {
            Some(dead) => {
                Err(self.cluster.with_node_name(dead.id, Error::failed("died before it was drained; see `ifs lost`")))
            }
            None => Ok(()),
        }
    }

    async fn trouble(&self, nodes: &[NodeId]) -> Option<Error> {
        for &node in nodes {
            if let Ok(Ok(Some(error))) =
                timeout(Duration::from_secs(1), self.cluster.call(node, &DrainTrouble {})).await
            {
                return Some(self.cluster.with_node_name(node, error));
            }
        }
        None
    }

    async fn check_room(&self, leaving: &[String]) -> Result<()> {
        let (status, routing) = (self.status().await, self.cluster.routing());
        let staying: Vec<_> = routing.view.up().filter(|member| !leaving.contains(&member.profile.name)).collect();
        if staying.is_empty() {
            return Err(Error::failed(NONE_LEFT));
        }
        let used: u64 = status
            .nodes
            .iter()
            .filter_map(|node| node.report.as_ref())
            .map(|report| report.ram.used_bytes + report.ssd.used_bytes)
            .sum();
        // Fewer nodes than replicas keep fewer copies.
        let copies = |nodes: usize| usize::from(routing.view.replicas).clamp(1, nodes.max(1)) as u64;
        let needed = used / copies(routing.up.len()) * copies(staying.len());
        let room: u64 = staying.iter().map(|member| member.profile.capacity_bytes).sum();
        if needed > room {
            let (needed, room) = (needed.div_ceil(1 << 20), room >> 20);
            return Err(Error::Failed(format!(
                "not enough space: the pool holds {needed} MiB, and the remaining nodes have {room} MiB"
            )));
        }
        Ok(())
    }

    /// Empties this node and leaves the pool. A draining node runs this once it owns no slots.
    pub(crate) async fn retire(&self) -> Result<()> {
        self.tasks.wait_until_idle().await;
        // Unpublished bytes are on no record, and the store has been closed to new ones.
        self.cluster.ask_all(&PublishAll {}).await?;
        loop {
            let emptied = self.transfer.move_segments_off().await;
            *self.drain_trouble.lock() = emptied.clone().err();
            match emptied {
                Ok(true) => break,
                Ok(false) => sleep(Duration::from_millis(20)).await,
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
        let me = self.cluster.me();
        self.cluster.wait_for_view(|now| !now.view.voters.contains(&me)).await;
        // A command that runs on this node must see the others go first.
        let is_last = |now: &Routing| now.view.live().all(|member| member.state == MemberState::Up || member.id == me);
        for _ in 0..LINGER_SECONDS {
            if self.drains.try_write().is_ok()
                || timeout(Duration::from_secs(1), self.cluster.wait_for_view(is_last)).await.is_ok()
            {
                break;
            }
        }
        self.vfs.publish_all().await;
        self.tasks.history.take_leave(self.own_figures()).await;
        self.cluster.leave().await
    }
}
