//! Giving entries to what was found at a source, so that a file's hard links all lead to one inode.
//!
//! Files with several links are entered by the node that serves the attachment's root, one batch at a time. It keeps an
//! index of those whose other names may yet turn up, and rebuilds that from the records when it has been lost.

use std::collections::{BTreeMap, btree_map};
use std::sync::Arc;

use ifs_proto::{
    Entry, Epoch, Error, Home, Inode, InodeId, Name, OriginUpdate, Part, PartId, Place, Result, SharedInode, Step,
    Update, rpc,
};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Source;

const BATCH: usize = 1024;

/// A file's device, and its inode number there.
type FileKey = (u32, u64);

rpc! {
    EnterLinked { root: InodeId, dir: InodeId, arrivals: Vec<Arrival> } -> ();
    /// Among the inodes that the receiver serves.
    FindLinked { root: InodeId } -> Vec<(FileKey, InodeId)>, cancellable;
}

/// What a source has under a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Arrival {
    pub name: Name,
    /// `None` if it has nothing.
    pub inode: Option<Inode>,
    /// The entry that it takes the place of, and the steps that let that go. Otherwise a name keeps any entry it has.
    pub replaces: Option<(Entry, Vec<Step>)>,
}

#[derive(Default)]
pub struct LinkedFiles {
    /// The phase in which it was built.
    since: Option<Epoch>,
    inodes: FxHashMap<FileKey, InodeId>,
}

/// For a file that has links which the pool has not come across.
fn file_key(inode: &Inode) -> Option<FileKey> {
    let origin = inode.origin().filter(|origin| !origin.saved.names.is_empty() || origin.scratch_copy.is_some());
    let origin = origin.filter(|origin| origin.saved.other_links > 0)?;
    Some((origin.attachment.device, origin.saved.stamp?.inode))
}

fn is_same_file(known: &Inode, found: &Inode) -> bool {
    let stamp = |inode: &Inode| inode.origin().and_then(|origin| origin.saved.stamp);
    let same_bytes = stamp(known).zip(stamp(found)).is_some_and(|(known, found)| known.has_bytes_of(&found));
    file_key(known) == file_key(found) && known.attachment() == found.attachment() && (same_bytes || known.is_unsaved())
}

fn entry_for(id: InodeId, inode: &Inode) -> Entry {
    Entry { inode: id, kind: inode.mode & libc::S_IFMT }
}

impl Source {
    pub(super) fn answer_linked_files(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, EnterLinked { root, dir, arrivals }| async move {
            this.enter_linked(root, dir, arrivals).await
        });
        self.cluster.on(self, |this, _, FindLinked { root }| async move {
            let is_linked = |inode: &Inode, _: &_| {
                file_key(inode).is_some() && inode.attachment().is_some_and(|it| it.root == root)
            };
            let linked = this.transfer.scan(is_linked).await;
            Ok(linked.into_iter().filter_map(|(id, inode)| Some((file_key(&inode)?, id))).collect())
        });
    }

    /// Has the index built again, because files have gained links or the folder is another.
    pub fn forget_linked_files(&self, root: InodeId) {
        self.linked_files.lock().remove(&root);
    }

    /// `Conflict` says that an entry that was to be replaced has changed.
    pub async fn enter(&self, root: InodeId, dir: InodeId, arrivals: Vec<Arrival>) -> Result<()> {
        let is_linked = |arrival: &Arrival| arrival.inode.as_ref().and_then(file_key).is_some();
        let (linked, plain): (Vec<_>, Vec<_>) = arrivals.into_iter().partition(is_linked);
        for batch in linked.chunks(BATCH) {
            self.namespace.slots.call(root.slot(), &EnterLinked { root, dir, arrivals: batch.to_vec() }).await?;
        }
        self.enter_new(dir, &plain).await.map(drop)
    }

    async fn enter_linked(&self, root: InodeId, dir: InodeId, mut arrivals: Vec<Arrival>) -> Result<()> {
        let index = self.linked_files.lock().entry(root).or_default().clone();
        let (mut index, routing) = (index.lock().await, self.cluster.routing());
        if !routing.serves(root.slot()) {
            return Err(Error::NotMine);
        }
        if index.since != Some(routing.view.since) {
            let request = FindLinked { root };
            let found = self.cluster.with_stable_ring(|_| self.cluster.ask_all(&request)).await?;
            *index = LinkedFiles { since: Some(routing.view.since), inodes: found.into_iter().flatten().collect() };
        }
        // Of two names of one file in a batch, the second waits for the first to have its inode.
        while !arrivals.is_empty() {
            let mut new = BTreeMap::new();
            for arrival in std::mem::take(&mut arrivals) {
                let Some(key) = arrival.inode.as_ref().and_then(file_key) else { continue };
                match new.entry(key) {
                    btree_map::Entry::Occupied(_) => arrivals.push(arrival),
                    btree_map::Entry::Vacant(_)
                        if self.link(dir, &arrival, index.inodes.get(&key).copied()).await? => {}
                    btree_map::Entry::Vacant(free) => _ = free.insert(arrival),
                }
            }
            let mut new: Vec<_> = new.into_iter().collect();
            new.sort_unstable_by(|a, b| a.1.name.cmp(&b.1.name));
            let (keys, new): (Vec<_>, Vec<_>) = new.into_iter().unzip();
            index.inodes.extend(keys.into_iter().zip(self.enter_new(dir, &new).await?));
        }
        Ok(())
    }

    /// Makes the arrival a further name of the inode `known`. Returns false if it is not the same file after all.
    async fn link(&self, dir: InodeId, arrival: &Arrival, known: Option<InodeId>) -> Result<bool> {
        let known = known.filter(|&id| arrival.replaces.as_ref().is_none_or(|old| old.0.inode != id));
        let Some((id, found)) = known.zip(arrival.inode.as_ref()) else { return Ok(false) };
        let link = async || {
            if !is_same_file(&*self.namespace.inode(id).await?, found) {
                return Err(Error::Stale);
            }
            let (part, name, entry) =
                (self.home(dir).await?.part_for(&arrival.name), arrival.name.clone(), entry_for(id, found));
            let mut steps = match &arrival.replaces {
                Some((old, steps)) => {
                    [&steps[..], &[Step::SetEntry { part, name, from: Some(old.inode), to: Some(entry) }]].concat()
                }
                None => vec![Step::Import { part, entries: vec![(name, entry, None)] }],
            };
            let (name, theirs) = (Place { dir, name: arrival.name.clone() }, found.origin().ok_or(Error::Invalid)?);
            let (is_scratch, copy) = (theirs.is_scratch(), theirs.scratch_copy.as_deref().cloned());
            steps.push(Step::Update(id, Update::Origin(OriginUpdate::Linked { name, is_scratch, copy })));
            self.namespace.transact_and_invalidate(steps).await.map(drop)
        };
        match if arrival.replaces.is_some() { link().await } else { self.cluster.retry(link).await } {
            Ok(()) | Err(Error::Exists) => Ok(true),
            Err(Error::Stale) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns the numbers of the new inodes, in order.
    async fn enter_new(&self, dir: InodeId, arrivals: &[Arrival]) -> Result<Vec<InodeId>> {
        let mut ids = Vec::new();
        for batch in
            arrivals.chunk_by(|a, b| a.replaces.is_none() && b.replaces.is_none()).flat_map(|run| run.chunks(BATCH))
        {
            match batch {
                [Arrival { name, inode, replaces: Some((old, steps)) }] => {
                    ids.push(
                        self.replace(Place { dir, name: name.clone() }, *old, inode.clone(), steps.clone()).await?,
                    );
                }
                _ => ids.extend(self.cluster.retry(|| self.import(dir, batch)).await?),
            }
        }
        Ok(ids)
    }

    async fn import(&self, dir: InodeId, arrivals: &[Arrival]) -> Result<Vec<InodeId>> {
        let (home, mut ids, mut parts) = (self.home(dir).await?, Vec::new(), BTreeMap::<PartId, Vec<_>>::new());
        for Arrival { name, inode, .. } in arrivals {
            let part = home.part_for(name);
            let entry = self.new_entry(part, inode.as_ref())?.unwrap_or(Entry::WHITEOUT);
            ids.push(entry.inode);
            parts.entry(part).or_default().push((name.clone(), entry, inode.clone()));
        }
        for (part, entries) in parts {
            self.namespace.transact(vec![Step::Import { part, entries }]).await?;
        }
        Ok(ids)
    }

    /// In one change, so that the name is never missing in between.
    async fn replace(&self, place: Place, old: Entry, inode: Option<Inode>, mut steps: Vec<Step>) -> Result<InodeId> {
        let part = self.home(place.dir).await?.part_for(&place.name);
        let to = self.new_entry(part, inode.as_ref())?;
        steps.push(Step::SetEntry { part, name: place.name, from: Some(old.inode), to });
        steps.extend(to.zip(inode).map(|(entry, inode)| Step::NewInode(entry.inode, Box::new(inode))));
        self.namespace.transact_and_invalidate(steps).await.map(|_| to.unwrap_or(Entry::WHITEOUT).inode)
    }

    fn new_entry(&self, part: PartId, inode: Option<&Inode>) -> Result<Option<Entry>> {
        let entry = inode.map(|inode| entry_for(self.namespace.slots.new_number(part.slot()), inode));
        if entry.is_some_and(|entry| entry.inode.slot() != part.slot()) { Err(Error::TooBig) } else { Ok(entry) }
    }

    /// Gives the directory a home if it has none, on any node, so that a large tree spreads over the pool.
    async fn home(&self, id: InodeId) -> Result<Home> {
        self.cluster
            .retry(|| async {
                let dir: SharedInode = self.namespace.inode(id).await?;
                if let Some(home) = dir.home()? {
                    return Ok(home.clone());
                }
                let part = PartId { number: self.namespace.slots.new_number(self.namespace.slots.any_slot()), dir: id };
                let (home, record) = (
                    Home { head: part, shards: Vec::new() },
                    Part { mtime: dir.mtime, ctime: dir.ctime, ..Part::default() },
                );
                let set = Step::Update(id, Update::SetHome { from: None, to: Some(Box::new(home.clone())) });
                self.namespace
                    .transact_and_invalidate(vec![Step::NewPart { part, record, entries: Vec::new() }, set])
                    .await
                    .map(|_| home)
            })
            .await
    }
}
