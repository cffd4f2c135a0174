//! Reading records: from this node's own table, else from its cache, else from the owner under a lease.

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::messages::{FileCopies, Found, Locate, Query, Read};
use ifs_proto::{Entry, Error, Guard, Inode, InodeId, Leased, Name, Part, PartId, Result, Role, SharedInode};

use super::Namespace;
use super::cache::{Cache, Prefetch, Sequence};
use crate::slots::Table;

const BATCH: usize = 512;

/// A value, and whether this node will be told when it changes.
pub type WithLease<T> = (T, bool);

impl Namespace {
    /// Answers without the network, if that is possible now. `key` names the lease that the answer rests on.
    pub(super) async fn read_locally<T>(
        &self,
        guard: Guard,
        own: impl FnOnce(&Table) -> Result<T>,
        cached: impl FnOnce(&Cache) -> Option<T>,
        key: impl FnOnce(&T) -> Leased,
    ) -> Result<Option<WithLease<T>>> {
        self.cluster.wait_for_lease().await?;
        let state = self.slots.read();
        if state.serves(guard.slot()) {
            if state.table.is_guarded(guard) {
                return Ok(None);
            }
            let value = own(&state.table)?;
            let is_changing = self.owner.is_changing(|| key(&value));
            return Ok(Some((value, !is_changing)));
        }
        let usable = state.routing.may_cache();
        drop(state);
        Ok(usable.then(|| cached(&self.cache.read())).flatten().map(|value| (value, true)))
    }

    async fn read_from_owner(&self, query: Query) -> Result<(Found, Sequence)> {
        let (begun, slot) = (self.next_sequence(), query.guard().slot());
        let (earlier, read) = (self.cluster.routing(), Read { serial: begun.0, query });
        let found = self.slots.call(slot, &read).await?;
        let mut cache = self.cache.lock();
        if self.may_keep(&earlier, slot) {
            cache.keep(&found, begun, read.query.leases_entries(&found));
        }
        self.pin_orphans(&mut cache, &found);
        Ok((found, begun))
    }

    pub async fn inode(&self, id: InodeId) -> Result<SharedInode> {
        Ok(self.inode_and_lease(id).await?.0)
    }

    pub async fn inode_and_lease(&self, id: InodeId) -> Result<WithLease<SharedInode>> {
        match self.local_inode(id).await? {
            Some(found) => Ok(found),
            None => {
                let inode = Box::pin(self.fresh_inode(id)).await?;
                // A later reply may have brought a newer one, and the lease is for that.
                let leased = self.cache.read().inodes.get(&id).is_some_and(|kept| SharedInode::ptr_eq(kept, &inode));
                Ok((inode, leased))
            }
        }
    }

    /// Gives `None` if another node would have to be asked.
    pub(super) async fn local_inode(&self, id: InodeId) -> Result<Option<WithLease<SharedInode>>> {
        let own = |table: &Table| table.inodes.get(&id).cloned().ok_or(Error::Stale);
        self.read_locally(Guard::Inode(id), own, |cache| cache.inodes.get(&id).cloned(), |_| Leased::Inode(id)).await
    }

    /// Reads the inode from its owner even if it is cached, as a reader must whose cached extents led nowhere.
    pub async fn fresh_inode(&self, id: InodeId) -> Result<SharedInode> {
        self.read_from_owner(Query::Inode(id)).await?.0.inode(id).cloned().ok_or(Error::Stale)
    }

    /// Lists the cached inodes from this one on in the same slot, which are most likely its directory's next files.
    pub fn cached_after(&self, id: InodeId, limit: usize) -> Vec<(InodeId, SharedInode)> {
        let near = |inodes: &std::collections::BTreeMap<InodeId, SharedInode>| {
            let later = inodes.range(id..).take_while(|(other, _)| other.slot() == id.slot());
            later.take(limit).map(|(id, inode)| (*id, inode.clone())).collect()
        };
        let state = self.slots.read();
        if state.serves(id.slot()) { near(&state.table.inodes) } else { near(&self.cache.read().inodes) }
    }

    /// Reads the part that has a directory's times.
    pub async fn head(&self, id: PartId, split: bool) -> Result<WithLease<Part>> {
        let own = |table: &Table| table.parts.get(&id).copied().ok_or(Error::Conflict);
        let cached = |cache: &Cache| if split { cache.head(id) } else { cache.part(id) };
        if let Some((part, leased)) = self.read_locally(Guard::Part(id), own, cached, |_| Leased::Part(id)).await? {
            return Ok((part, leased && !split));
        }
        let (found, _) = Box::pin(self.read_from_owner(Query::Part { part: id, lease: !split })).await?;
        let (_, part, _) = *found.parts.first().ok_or(Error::Conflict)?;
        let mut cache = self.cache.lock();
        if part.role == Role::Head {
            cache.keep_head(id, part);
        }
        Ok((part, cache.part(id) == Some(part)))
    }

    /// `Conflict` says that the directory has been split or removed since it was read. The directory must come from
    /// [`Self::directory`], for the same name.
    pub async fn entry(&self, dir: &Inode, name: &[u8]) -> Result<WithLease<Option<Entry>>> {
        let (entry, leased) = self.entry_or_whiteout(dir, name).await?;
        Ok((entry.filter(|entry| !entry.is_whiteout()), leased))
    }

    pub async fn entry_or_whiteout(&self, dir: &Inode, name: &[u8]) -> Result<WithLease<Option<Entry>>> {
        let Some(part) = dir.home()?.map(|home| home.part_for(name)) else { return Ok((None, false)) };
        let own = |table: &Table| holds_entries(table, part).map(|()| table.entry(part, name));
        let key =
            |entry: &Option<Entry>| entry.map_or(Leased::Part(part), |it| Leased::Entry(part, name.into(), it.inode));
        match self.read_locally(Guard::Part(part), own, |cache| cache.entry(part, name), key).await? {
            Some(found) => Ok(found),
            None => Box::pin(self.ask_entry(part, name)).await,
        }
    }

    async fn ask_entry(&self, part: PartId, name: &[u8]) -> Result<WithLease<Option<Entry>>> {
        let (found, begun) = self.read_from_owner(Query::Entry(part, name.into())).await?;
        let entry = found.entries.first().map(|found| found.2);
        let (_, record, leased) = *found.parts.first().ok_or(Error::Conflict)?;
        if leased {
            self.cache.lock().keep_missing(part, name, begun);
        }
        if entry.is_some() || leased && record.role == Role::Whole {
            self.read_ahead(part, name, record.entries, entry.is_some()).await?;
        }
        Ok((entry, self.cache.read().entry(part, name) == Some(entry)))
    }

    /// Notes that a name's inode had to be fetched alone, as happens when a listing is followed by a `stat` of each.
    pub async fn missed_inode(&self, dir: &Inode, name: &[u8]) -> Result<()> {
        let Some(part) = dir.home()?.map(|home| home.part_for(name)) else { return Ok(()) };
        let Some(record) = self.cache.read().part(part) else { return Ok(()) };
        self.read_ahead(part, name, record.entries, true).await
    }

    pub fn is_local(&self, id: InodeId) -> bool {
        self.cluster.routing().serves(id.slot()) || self.cache.read().inodes.contains_key(&id)
    }

    async fn read_ahead(&self, part: PartId, name: &[u8], entries: u64, with_inodes: bool) -> Result<()> {
        let prefetch = self.cache.lock().missed(part, name, entries);
        match prefetch.filter(|_| self.cluster.routing().may_cache()) {
            Some(Prefetch::WholePart) => self.ask_listing(part, with_inodes).await.map(drop),
            Some(Prefetch::NextPage) if with_inodes => {
                self.read_from_owner(Query::List { part, after: Some(name.into()), with_inodes }).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    pub async fn lookup(&self, dir: InodeId, name: &[u8]) -> Result<Option<Entry>> {
        self.cluster.retry(|| async { Ok(self.entry(&*self.directory(dir, name).await?, name).await?.0) }).await
    }

    /// Lists the entries that are in the pool, without reading an attached folder.
    pub async fn list_loaded(&self, dir: InodeId) -> Result<Vec<(Name, Entry)>> {
        let mut listing = self.list_with_whiteouts(dir).await?;
        listing.retain(|named| !named.1.is_whiteout());
        Ok(listing)
    }

    pub async fn list_with_whiteouts(&self, dir: InodeId) -> Result<Vec<(Name, Entry)>> {
        self.cluster.retry(|| async { self.list_parts(&*self.inode(dir).await?).await }).await
    }

    async fn list_parts(&self, dir: &Inode) -> Result<Vec<(Name, Entry)>> {
        let Some(home) = dir.home()? else { return Ok(Vec::new()) };
        let parts: Vec<_> = home.parts().skip(usize::from(!home.shards.is_empty())).collect();
        let listings = stream::iter(parts).map(|part| async move {
            let own = |table: &Table| {
                holds_entries(table, part)?;
                Ok(table.entries_after(part, None).map(|(name, entry)| (name.clone(), *entry)).collect())
            };
            match self.read_locally(Guard::Part(part), own, |cache| cache.listing(part), |_| Leased::Part(part)).await?
            {
                Some((listing, _)) => Ok(listing),
                None => self.ask_listing(part, false).await,
            }
        });
        listings.buffered(16).try_concat().await
    }

    pub(super) async fn ask_listing(&self, part: PartId, with_inodes: bool) -> Result<Vec<(Name, Entry)>> {
        let (mut listing, begun, mut leased) = (Vec::<(Name, Entry)>::new(), self.next_sequence(), true);
        loop {
            let after = listing.last().map(|last| last.0.clone());
            let (found, _) = self.read_from_owner(Query::List { part, after, with_inodes }).await?;
            leased &= found.parts.iter().all(|part| part.2);
            listing.extend(found.entries.into_iter().map(|(_, name, entry)| (name, entry)));
            if !found.more {
                if leased {
                    self.cache.lock().keep_listing(part, &listing, begun);
                }
                return Ok(listing);
            }
        }
    }

    /// Reads inodes and the lists of their cached copies from their owners, in the order asked. It takes no leases.
    pub async fn locate_copies(&self, inodes: &[InodeId]) -> Result<Vec<Option<FileCopies>>> {
        let answers = self.cluster.retry(|| async {
            let groups = self.slots.by_server(inodes.iter().copied().enumerate(), |asked| asked.1.slot());
            let batches = groups
                .into_iter()
                .flat_map(|(node, asked)| asked.chunks(BATCH).map(|batch| (node, batch.to_vec())).collect::<Vec<_>>());
            let asks = stream::iter(batches.collect::<Vec<_>>()).map(|(node, batch)| async move {
                let (places, inodes): (Vec<_>, _) = batch.into_iter().unzip();
                match self.cluster.call(node, &Locate { inodes }).await {
                    Err(Error::NotMine | Error::Unreachable) => Err(Error::Conflict),
                    answer => Ok(places.into_iter().zip(answer?).collect::<Vec<_>>()),
                }
            });
            asks.buffer_unordered(32).try_concat().await
        });
        let mut answers = answers.await?;
        answers.sort_unstable_by_key(|answer| answer.0);
        Ok(answers.into_iter().map(|answer| answer.1).collect())
    }
}

fn holds_entries(table: &Table, part: PartId) -> Result<()> {
    table.parts.get(&part).filter(|part| part.role != Role::Head).map(drop).ok_or(Error::Conflict)
}
