//! Leads a save. It takes one cut through all nodes, has them write their shares, commits the generation, and prunes
//! what that replaces.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use ifs_proto::control::Saved;
use ifs_proto::messages::Rpc;
use ifs_proto::{Error, Phase, Result, Routing};

use super::share::FREES_HELD;
use super::stored::{Folder, Manifest, Tag};
use super::{
    Checkpoints, Cut, DropShare, Freeze, KeepShare, PacksInUse, RecordPacks, SaveCheckpoint, SealPack, Thaw, WriteShare,
};
use crate::cluster::{Cluster, FAILOVER_TIMEOUT};
use crate::runtime::clock::{Instant, sleep, timeout};

const ATTEMPTS: u32 = 5;
/// How long another pool may keep the folder locked.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);
/// Past this many packs for each node, the smaller ones are merged.
const PACKS_PER_NODE: usize = 6;
const LARGE_PACK_BYTES: u64 = 1 << 30;

/// One try at a save. However it ends, the nodes are told to drop their shares and go on.
struct Attempt {
    cluster: Arc<Cluster>,
    routing: Arc<Routing>,
    tag: Tag,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let (cluster, tag) = (self.cluster.clone(), self.tag);
        self.cluster
            .runtime
            .jobs
            .spawn("checkpoint.drop_shares", async move { cluster.call_all(&DropShare { tag }).await });
    }
}

impl Attempt {
    /// Asks all the nodes that it began with, and fails as soon as one does.
    async fn ask<R: Rpc>(&self, request: &R) -> Result<Vec<R::Reply>> {
        let nodes: Vec<_> = self.routing.view.live().map(|member| member.id).collect();
        let blame =
            |node, error| if error == Error::Conflict { error } else { self.cluster.with_node_name(node, error) };
        let ask = |node| async move { self.cluster.call(node, request).await.map_err(|error| blame(node, error)) };
        try_join_all(nodes.into_iter().map(ask)).await
    }

    async fn keep_shares<T>(&self) -> T {
        loop {
            sleep(FREES_HELD / 10).await;
            // One silent node must not cost the others their shares.
            let (cluster, tag) = (self.cluster.clone(), self.tag);
            self.cluster
                .runtime
                .jobs
                .spawn("checkpoint.keep_shares", async move { cluster.call_all(&KeepShare { tag }).await });
        }
    }
}

impl Checkpoints {
    /// Returns once the checkpoint is committed. Waits its turn if another is being saved.
    pub async fn save(&self, dir: OsString) -> Result<Saved> {
        let (request, mut attempts) = (SaveCheckpoint { dir }, 1);
        loop {
            let leader = *self.steady().await?.up.first().ok_or(Error::Unreachable)?;
            match self.cluster.call(leader, &request).await {
                Err(Error::Unreachable | Error::NotMine) if attempts < ATTEMPTS => attempts += 1,
                outcome => return outcome,
            }
        }
    }

    async fn steady(&self) -> Result<Arc<Routing>> {
        self.cluster.wait_for_lease().await?;
        let steady = self.cluster.wait_for_view(|now| now.view.phase == Phase::Steady);
        let steady = self.cluster.runtime.within(3 * FAILOVER_TIMEOUT, steady).await;
        steady.ok_or_else(|| Error::failed("the pool's members keep changing"))
    }

    pub(super) async fn lead(&self, dir: PathBuf) -> Result<Saved> {
        let _turn = self.turn.lock().await;
        let begun = Instant::now();
        let folder = self.lock(&dir).await?;
        self.sweep(&folder, None).await;
        for _ in 0..ATTEMPTS {
            let routing = self.steady().await?;
            if routing.up.first() != Some(&routing.me) {
                return Err(Error::NotMine);
            }
            let tag = Tag { generation: folder.next_generation(), attempt: self.cluster.runtime.random().u64(..) };
            let (epoch, attempt) = (routing.view.epoch, Attempt { cluster: self.cluster.clone(), routing, tag });
            let outcome = tokio::select! {
                outcome = self.try_save(&attempt, &folder) => outcome,
                never = attempt.keep_shares() => never,
            };
            drop(attempt);
            let error = match outcome {
                Ok(saved) => return Ok(Saved { seconds: begun.elapsed().as_secs_f64(), ..saved }),
                Err(error) => error,
            };
            self.sweep(&folder, Some(tag)).await;
            // The node that failed may have heard of a death before this one.
            let changed = timeout(Duration::from_secs(1), self.cluster.wait_for_view(|now| now.view.epoch != epoch));
            if error != Error::Conflict && changed.await.is_err() {
                return Err(error);
            }
            tracing::info!(%error, "the pool changed under a checkpoint; starting again");
        }
        Err(Error::Failed(format!("the pool changed under each of {ATTEMPTS} attempts at a checkpoint")))
    }

    async fn lock(&self, dir: &Path) -> Result<Arc<Folder>> {
        let begun = Instant::now();
        while begun.elapsed() < LOCK_PATIENCE {
            let dir = dir.to_owned();
            if let Some(folder) = self.on_global(move || Folder::lock(&dir)).await? {
                return Ok(Arc::new(folder));
            }
            sleep(POLL).await;
        }
        Err(Error::Failed(format!("another pool is saving a checkpoint in {dir:?}")))
    }

    async fn sweep(&self, folder: &Arc<Folder>, attempt: Option<Tag>) {
        let folder = folder.clone();
        if let Err(error) = self.on_global(move || folder.sweep(attempt)).await {
            tracing::info!(%error, "cannot remove an unfinished checkpoint");
        }
    }

    async fn try_save(&self, attempt: &Attempt, folder: &Arc<Folder>) -> Result<Saved> {
        let (tag, view) = (attempt.tag, &attempt.routing.view);
        attempt.ask(&Freeze { tag, dir: folder.dir.clone().into() }).await?;
        attempt.ask(&Cut { tag, since: view.since }).await?;
        let mut needed: BTreeMap<String, u64> = BTreeMap::new();
        for (name, bytes) in attempt.ask(&Thaw { tag }).await?.into_iter().flatten() {
            *needed.entry(name).or_default() += bytes;
        }
        let (looked_in, nodes) = (folder.clone(), view.live().count());
        let mut packs = self.on_global(move || Ok(worth_keeping(&looked_in, needed, nodes))).await?;
        let shares = attempt.ask(&WriteShare { tag, reused: packs.keys().cloned().collect() }).await?;
        let sealed = attempt.ask(&SealPack { tag }).await?;

        let mut saved = Saved { generation: tag.generation, ..Saved::default() };
        let (mut home_bytes, mut records) = (vec![0; nodes], Vec::new());
        for share in shares {
            saved.files += share.files;
            saved.lost_files += share.lost_files;
            saved.written_bytes += share.records.bytes;
            share.home_bytes.into_iter().for_each(|(home, bytes)| home_bytes[home as usize] += bytes);
            records.push(share.records);
        }
        // Bytes that seem gone may only have moved with their node.
        if saved.lost_files > 0 && self.cluster.routing().view.epoch != view.epoch {
            return Err(Error::Conflict);
        }
        saved.written_bytes += sealed.iter().map(|pack| pack.1).sum::<u64>();
        packs.extend(sealed.into_iter().filter(|pack| pack.1 > 0));
        let (time, next_node) = (self.cluster.net.clock.now(), view.next_id.0);
        let (generation, lost_files) = (tag.generation, saved.lost_files);
        let last_whole = folder.last_whole().filter(|_| lost_files > 0).cloned().map(Box::new);
        saved.last_whole_generation = last_whole.as_ref().map(|kept| kept.generation);
        let manifest = Manifest { generation, time, next_node, home_bytes, records, packs, lost_files, last_whole };
        let committing = folder.clone();
        let manifest = self.on_global(move || committing.commit(tag, &manifest).map(|()| manifest)).await?;
        if let Err(error) = self.tidy(attempt, folder.clone(), manifest).await {
            tracing::warn!(%error, "the checkpoint is saved, but older ones were not pruned");
        }
        Ok(saved)
    }

    async fn tidy(&self, attempt: &Attempt, folder: Arc<Folder>, manifest: Manifest) -> Result<()> {
        attempt.ask(&RecordPacks { tag: attempt.tag }).await?;
        let survey = PacksInUse { dir: folder.dir.clone().into(), kept: manifest.packs.keys().cloned().collect() };
        let in_use = self.cluster.with_stable_ring(|_| self.cluster.ask_all(&survey)).await?;
        let in_use: BTreeSet<_> = in_use.into_iter().flatten().collect();
        // A later save, under another leader, may be reading packs that no live inode names.
        attempt.ask(&KeepShare { tag: attempt.tag }).await?;
        self.on_global(move || folder.prune(&manifest, &in_use)).await
    }
}

/// Chooses the earlier packs that the new generation shares, and gives their lengths. What it needs of the others is
/// written again.
fn worth_keeping(folder: &Folder, needed: BTreeMap<String, u64>, nodes: usize) -> BTreeMap<String, u64> {
    let mostly_live =
        |(name, bytes): (String, u64)| folder.whole_pack(&name).filter(|len| bytes >= len / 2).map(|len| (name, len));
    let mut packs: Vec<_> = needed.into_iter().filter_map(mostly_live).collect();
    if packs.len() > PACKS_PER_NODE * nodes {
        packs.sort_unstable_by_key(|pack| pack.1);
        packs.drain(..packs.partition_point(|pack| pack.1 < LARGE_PACK_BYTES).min(packs.len() / 2));
    }
    packs.into_iter().collect()
}
