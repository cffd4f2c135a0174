//! Collects each node's report for `ifs status`, and finds the files for `ifs lost`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use ifs_proto::control::{JobCount, LostFile, NodeJobs, NodeReport, NodeState, NodeStatus, PoolStatus};
use ifs_proto::{InodeId, Member, MemberState, Phase, Profile, Result, rpc};

use super::Control;
use crate::cluster::VOTERS;
use crate::namespace::file_needs_repair;
use crate::runtime::clock::timeout;
use crate::transfer::lost_bytes;

const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

rpc! {
    Report {} -> NodeReport, cancellable;
    ListJobs {} -> BTreeMap<String, JobCount>, cancellable;
    /// Answered once the records list the receiver only for bytes that it has, as far as it knows.
    SettleDamage {} -> (), cancellable;
    /// Answered with the size and lost bytes of each damaged file whose record the receiver serves.
    FindLost {} -> Vec<(InodeId, (u64, u64))>, cancellable;
}

impl Control {
    pub(super) fn answer_status(self: &Arc<Self>) {
        self.cluster.on(self, |control, _, Report {}| async move { Ok(control.report()) });
        self.cluster.on(self, |control, _, ListJobs {}| async move { Ok(control.cluster.runtime.jobs.counts()) });
        self.cluster.on(self, |control, _, FindLost {}| async move { Ok(control.find_lost().await) });
        self.cluster.on(self, |control, _, SettleDamage {}| async move {
            control.transfer.wait_for_store_check().await;
            Ok(())
        });
    }

    pub(super) fn report(&self) -> NodeReport {
        let (stats, [ram, ssd]) = (&self.transfer.stats, self.transfer.store.space());
        let mut report = NodeReport {
            pid: std::process::id(),
            mounted: self.vfs.is_mounted(),
            ending: self.ending.load(Relaxed),
            ram,
            ssd,
            local_read_bytes: stats.local_read_bytes.get(),
            remote_read_bytes: stats.remote_read_bytes.get(),
            global_read_bytes: stats.global_read_bytes.get(),
            written_bytes: stats.written_bytes.get(),
            sent_bytes: stats.sent_bytes.get(),
            requests: stats.requests.get(),
            global_calls: stats.global_calls.get(),
            global_written_bytes: stats.global_written_bytes.get(),
            saved_files: stats.saved_files.get(),
            cache_hit_bytes: stats.cache_hit_bytes.get(),
            inodes: self.cluster.usage.lock().own.inodes,
            in_use: (self.tasks.count() + self.vfs.open_count()) as u64,
            started_tasks: stats.started_tasks.get(),
            skipped_tasks: stats.skipped_tasks.get(),
            remade_files: stats.remade_files.get(),
            load: self.monitor.load(),
            ..NodeReport::default()
        };
        let suspects = self.transfer.maybe_under_replicated();
        let state = self.transfer.namespace.slots.lock();
        let served = |id: &InodeId| state.table.inodes.get(id).filter(|_| state.routing.serves(id.slot()));
        for inode in state.table.unsaved.iter().filter_map(served) {
            report.unsaved_files += 1;
            report.unsaved_bytes += if inode.is_data_saved() { 0 } else { inode.size };
        }
        // Until the node has looked through its files, it cannot say that none lacks a copy, so it reports one.
        let short = |ids: Vec<InodeId>| {
            ids.iter()
                .filter_map(served)
                .filter(|inode| inode.links > 0 && file_needs_repair(inode, &state.routing))
                .count()
        };
        report.degraded_files = suspects.map_or(1, short) as u64 + u64::from(self.transfer.may_lack_chunks());
        report
    }

    pub(super) async fn status(&self) -> PoolStatus {
        let routing = self.cluster.routing();
        let view = &routing.view;
        let asks: Vec<_> = view.members.iter().map(|member| self.node_status(member)).collect();
        let nodes: Vec<_> = stream::iter(asks).buffered(256).collect().await;
        let files = nodes
            .iter()
            .zip(&view.members)
            .filter(|(_, member)| member.is_live())
            .map(|(node, _)| node.report.as_ref().map_or(1, |report| report.degraded_files));
        // A dead node's log and its neighbour's lack a backup until the ring has been made anew.
        let logs = 2 * view.ring.iter().filter(|&&node| !view.is_live(node)).count()
            + usize::from(view.phase != Phase::Steady);
        let voters =
            VOTERS.min(routing.up.len()).saturating_sub(view.voters.iter().filter(|&&node| view.is_live(node)).count());
        PoolStatus { degraded: files.sum::<u64>() + (logs + voters) as u64, nodes }
    }

    async fn node_status(&self, member: &Member) -> NodeStatus {
        let report = timeout(REPORT_TIMEOUT, self.cluster.call_once(member.id, &Report {}, Bytes::new())).await;
        let report = report.ok().and_then(Result::ok).map(|(report, _)| report);
        let profile = Profile::clone(&member.profile);
        NodeStatus {
            name: profile.name,
            state: match member.state {
                _ if report.is_none() && self.cluster.is_presumed_dead(member.id) => NodeState::Down,
                MemberState::Up if report.as_ref().is_some_and(|report| report.load.slow) => NodeState::Slow,
                MemberState::Up => NodeState::Up,
                MemberState::Draining => NodeState::Draining,
                MemberState::Down => NodeState::Down,
            },
            address: profile.address.to_string(),
            hostname: profile.hostname,
            mount: profile.mount,
            labels: profile.labels,
            report,
        }
    }

    /// Lists the background jobs of every node that answers.
    pub(super) async fn jobs(&self) -> Vec<NodeJobs> {
        let routing = self.cluster.routing();
        let ask = async |member: &Member| {
            let answer = timeout(REPORT_TIMEOUT, self.cluster.call(member.id, &ListJobs {})).await;
            Some(NodeJobs { name: member.profile.name.clone(), jobs: answer.ok()?.ok()? })
        };
        let asks: Vec<_> = routing.view.live().map(ask).collect();
        stream::iter(asks).buffered(256).collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    async fn find_lost(&self) -> Vec<(InodeId, (u64, u64))> {
        let suspects =
            self.transfer.scan(|inode, routing| inode.links > 0 && lost_bytes(inode, &[], routing) > 0).await;
        let state = self.transfer.namespace.slots.lock();
        let lost = suspects.into_iter().map(|(id, inode)| {
            let cached: Vec<_> = state.table.cached_of(id).map(|(store, cached)| (store, cached.clone())).collect();
            (id, (inode.size, lost_bytes(&inode, &cached, &state.routing)))
        });
        lost.filter(|lost| lost.1.1 > 0).collect()
    }

    pub(super) async fn lost(&self) -> Result<Vec<LostFile>> {
        self.cluster.with_stable_ring(|_| self.cluster.ask_all(&SettleDamage {})).await?;
        let lost = self.cluster.with_stable_ring(|_| self.cluster.ask_all(&FindLost {})).await?;
        let lost: BTreeMap<_, _> = lost.into_iter().flatten().collect();
        let paths = self.tasks.history.find_paths(&lost.keys().copied().collect()).await?;
        let file =
            |(id, path): (InodeId, PathBuf)| LostFile { path: path.into(), size: lost[&id].0, lost_bytes: lost[&id].1 };
        let mut files = Vec::from_iter(paths.into_iter().map(file));
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }
}
