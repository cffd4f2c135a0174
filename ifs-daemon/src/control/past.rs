//! Carries out the commands about the past: `--once`, the figures of `ifs report`, and making lost outputs again.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use ifs_proto::figures::{Figures, NodeFigures};
use ifs_proto::history::OnceKey;
use ifs_proto::{InodeId, Result, rpc};

use super::Control;
use super::socket::Output;
use crate::history::{Turn, Verdict};
use crate::transfer::lost_bytes;

const REMADE_AT_ONCE: usize = 64;

rpc! {
    GiveFigures {} -> NodeFigures, cancellable;
    /// Answered with the files that the receiver serves, that are to be written back, and that may have lost bytes.
    FindLostOutputs {} -> Vec<InodeId>, cancellable;
}

impl Control {
    pub(super) fn answer_about_past(self: &Arc<Self>) {
        self.cluster.on(self, |control, _, GiveFigures {}| async move { Ok(control.own_figures()) });
        self.cluster.on(self, |control, _, FindLostOutputs {}| async move {
            let is_output = |inode: &ifs_proto::Inode| inode.origin().is_some_and(|origin| !origin.names.is_empty());
            let lost = control.transfer.scan(|inode, routing| is_output(inode) && lost_bytes(inode, &[], routing) > 0);
            Ok(lost.await.into_iter().map(|file| file.0).collect())
        });
    }

    /// Gives the turn to run the task, unless that is done.
    pub(super) async fn once(&self, key: OnceKey, is_merged: bool, output: &mut Output<'_>) -> Result<Option<Turn>> {
        match self.tasks.history.once(key, is_merged).await? {
            Verdict::Done(replay) => output.done(Some(replay)).await.map(|()| None),
            Verdict::Run(turn) => output.done(()).await.map(|()| Some(turn)),
        }
    }

    pub(super) fn own_figures(&self) -> NodeFigures {
        let (name, short_lived) = (self.config.name.clone(), self.transfer.stats.short_lived.lock().clone());
        NodeFigures { name, cores: self.tasks.capacity.cores, left: None, report: Some(self.report()), short_lived }
    }

    pub(super) async fn figures(&self) -> Result<Figures> {
        let ((seconds, mut space), tasks, mut nodes) = self.tasks.history.figures().await?;
        let routing = self.cluster.routing();
        for (_, answer) in self.cluster.call_all(&GiveFigures {}).await {
            let is_known = |node: &NodeFigures| nodes.iter().any(|left| left.name == node.name && left.left.is_some());
            let is_up = |node: &NodeFigures| routing.view.up().any(|member| member.profile.name == node.name);
            nodes.extend(answer.ok().filter(|node| !is_known(node) || is_up(node)));
        }
        let dead = routing.view.members.iter().filter(|member| !member.is_live()).map(|member| &member.profile);
        nodes.extend(dead.map(|it| NodeFigures {
            name: it.name.clone(),
            cores: it.resources.cores,
            ..Default::default()
        }));
        // The last sample rests on heartbeats, which are a moment old.
        let present = nodes.iter().filter(|node| node.left.is_none()).flat_map(|node| &node.report);
        let used_bytes = present.map(|report| report.ram.used_bytes + report.ssd.used_bytes).sum();
        space.last_mut().into_iter().for_each(|now| now.used_bytes = used_bytes);
        Ok(Figures { seconds, nodes, tasks, space })
    }

    /// Those that cannot be made again are named by the flush that follows.
    pub(super) async fn remake_lost_outputs(&self) {
        if self.remake.is_on() {
            let lost = self.cluster.with_stable_ring(|_| self.cluster.ask_all(&FindLostOutputs {})).await;
            let restores = Vec::from_iter(lost.into_iter().flatten().flatten().map(|id| self.remake.restore(id)));
            stream::iter(restores).buffer_unordered(REMADE_AT_ONCE).count().await;
        }
    }
}
