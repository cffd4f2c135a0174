//! Splits a crowded directory by name hash over more nodes, and forwards its shards' times to its head. The owner of a
//! part starts both, and sends them like any other change.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use ifs_proto::{Error, Part, PartId, Result, Role, Step, Update, hash_bytes};

use super::Namespace;
use crate::runtime::clock::sleep;

/// The most parts that one split makes.
const WAYS: usize = 64;
/// The most entries that a new part can be sent in one message, if all have the longest name.
const MAX_ENTRIES_A_WAY: u64 = 350_000;
const TIMES_EVERY: Duration = Duration::from_millis(600);

impl Namespace {
    pub(super) async fn split_crowded(self: Arc<Self>) {
        loop {
            self.owner.queues.crowded.filled().await;
            for part in self.owner.queues.crowded.take() {
                if let Err(error) = self.split(part).await {
                    tracing::debug!(%error, ?part, "cannot split");
                }
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn split(&self, old: PartId) -> Result<()> {
        let (dir, routing) = (self.inode(old.dir).await?, self.cluster.routing());
        let before = dir.home()?.ok_or(Error::Conflict)?;
        let mut shards = if before.shards.is_empty() { vec![(0, before.head)] } else { before.shards.clone() };
        let at = shards.iter().position(|shard| shard.1 == old).ok_or(Error::Conflict)?;
        let (first, last) = (shards[at].0, shards.get(at + 1).map_or(u64::MAX, |next| next.0 - 1));
        // A shard is split as far as makes it one node's share of the names.
        let share = ((u128::from(last - first) + 1) * routing.up.len() as u128) >> 64;
        let ways = (share as usize).min(WAYS);
        let entries = self.slots.lock().table.parts.get(&old).map_or(0, |part| part.entries);
        if ways < 2 || entries > MAX_ENTRIES_A_WAY * ways as u64 || !routing.may_cache() {
            return Ok(());
        }
        let mut pending = self.begin();
        pending.prepare(vec![Step::SplitPart(old)], old.dir.slot()).await?;
        // The intent keeps the entries as they are.
        let (mut entries, record) = {
            let table = &self.slots.lock().table;
            let entries: Vec<_> = table.entries_after(old, None).map(|(name, entry)| (name.clone(), *entry)).collect();
            (entries, table.parts.get(&old).copied())
        };
        let (mut slots, mut new) = (vec![old.slot(), old.dir.slot()], Vec::new());
        let start = self.cluster.runtime.random().usize(..routing.up.len());
        for way in (0..ways).rev() {
            let lowest = first + (last - first) / ways as u64 * way as u64;
            let node = routing.up[(start + way) % routing.up.len()];
            let slot = std::iter::repeat_with(|| self.slots.slot_of(node))
                .find(|slot| !slots.contains(slot))
                .unwrap_or_default();
            slots.push(slot);
            let part = PartId { number: self.slots.new_number(slot), dir: old.dir };
            let moved = entries.extract_if(.., |entry| hash_bytes(&entry.0) >= lowest).collect();
            // If the part has moved to another node meanwhile, this step fails and undoes the rest.
            let step = record.map_or(Step::RemovePart(part), |record| Step::NewPart {
                part,
                record: Part { role: Role::Shard, ..record },
                entries: moved,
            });
            pending.prepare(vec![step], old.dir.slot()).await?;
            new.insert(0, (lowest, part));
        }
        shards.splice(at..=at, new);
        let after = ifs_proto::Home { head: before.head, shards };
        let update = Update::SetHome { from: Some(Box::new(before.clone())), to: Some(Box::new(after)) };
        pending.decide(vec![Step::Update(old.dir, update)]).await?;
        self.invalidate(&[ifs_proto::Leased::Inode(old.dir)], &[]).await;
        Ok(())
    }

    pub(super) async fn forward_times(self: Arc<Self>) {
        loop {
            self.owner.queues.touched.filled().await;
            let forward = async |shard: PartId| {
                let mtime = self.slots.lock().table.parts.get(&shard)?.mtime;
                let head = self.inode(shard.dir).await.ok()?.home().ok()??.head;
                self.transact(vec![Step::TouchPart { part: head, mtime, by_hand: false }]).await.ok()
            };
            let forwards: Vec<_> = self.owner.queues.touched.take().into_iter().map(forward).collect();
            stream::iter(forwards).buffer_unordered(16).count().await;
            sleep(TIMES_EVERY).await;
        }
    }
}
