//! Gives leases back to their owners, so that unlinked files can be freed and the cache stays bounded.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::Leased;
use ifs_proto::messages::Release;

use super::cache::{Bucket, MAX_RECORDS};
use super::{KERNEL_TTL, Namespace};
use crate::namespace::owner::LocalCache;
use crate::runtime::Job;
use crate::runtime::clock::sleep;

const RELEASE_EVERY: Duration = Duration::from_millis(500);

impl Namespace {
    pub(super) async fn release_loop(self: Arc<Self>) {
        loop {
            self.cluster.runtime.tick(RELEASE_EVERY).await;
            self.release_unused();
        }
    }

    /// Releases the inodes that are no longer in use, and some of what is cached if that has outgrown its bound.
    pub fn release_unused(self: &Arc<Self>) -> Job<()> {
        let mut cache = self.cache.lock();
        cache.expire();
        let (unused, now) = (cache.pins.extract_if(|&id| !self.in_use(id)).collect::<Vec<_>>(), self.next_sequence());
        for &id in &unused {
            if cache.inodes.get(&id).is_some_and(|inode| inode.links == 0) {
                cache.outdate(&Leased::Inode(id), now);
            }
        }
        while cache.records > MAX_RECORDS {
            let (namespace, dropped) = (self.clone(), cache.evict(now));
            dropped.iter().for_each(|key| self.recalled.set(Bucket::of(key), now));
            self.cluster.runtime.jobs.spawn("namespace.release_leases", async move {
                sleep(KERNEL_TTL).await;
                namespace.release(dropped).await;
            });
        }
        let namespace = self.clone();
        self.cluster.runtime.jobs.spawn("namespace.release_leases", async move {
            namespace.release(unused.into_iter().map(Leased::Inode).collect()).await
        })
    }

    async fn release(&self, mut keys: Vec<Leased>) {
        let serial = {
            let (mut cache, now) = (self.cache.lock(), self.next_sequence());
            keys.retain(|key| match *key {
                _ if cache.holds(key) => false,
                Leased::Inode(id) if self.in_use(id) => {
                    cache.pins.insert(id);
                    false
                }
                _ => true,
            });
            keys.iter().for_each(|key| cache.outdate(key, now));
            now.0
        };
        // A release that goes astray is harmless: when slots move, all leases are void.
        let groups = self.slots.by_server(keys, Leased::slot).into_iter();
        join_all(
            groups.map(|(node, leases)| async move { self.cluster.call(node, &Release { serial, leases }).await }),
        )
        .await;
    }
}
