//! Counts the files that would vanish if the pool stopped now: those that no attached folder or checkpoint holds.
//!
//! Every node goes through the records that it serves, so the cost is spread and no file is opened.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::control::{Dropped, FileCount};
use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::{Entry, Error, Inode, InodeId, Name, NodeId, PartId, Result, rpc};

use super::Control;
use crate::runtime::clock::timeout;

/// Finding the folders takes calls between nodes. Past this time, the answer has only the totals.
const FOLDERS_TIMEOUT: Duration = Duration::from_secs(3);
const FOLDERS_NAMED: usize = 3;
/// The most entries that are read under one lock, and the most inodes in one call.
const BATCH: usize = 1024;
const CALLS_AT_ONCE: usize = 64;

rpc! {
    /// Counts the dropped files whose inodes the receiver serves: those outside every output, and the scratch.
    CountDropped {} -> [FileCount; 2], cancellable;
    /// Counts the dropped files whose names the receiver serves, by the top-level folder that they lie below.
    CountDroppedByFolder {} -> BTreeMap<InodeId, FileCount>, cancellable;
    /// Answered with each file's size, or `None` if it is not dropped.
    DroppedSizes { inodes: Vec<InodeId> } -> Vec<Option<u64>>;
    /// Answered with the names of those top-level folders whose entries the receiver serves.
    NameFolders { folders: Vec<InodeId> } -> Vec<(InodeId, Name)>;
}

fn is_scratch(inode: &Inode) -> bool {
    inode.origin().is_some_and(|origin| origin.is_scratch())
}

impl Control {
    pub(super) fn answer_dropped(self: &Arc<Self>) {
        self.cluster.on(self, |control, _, CountDropped {}| async move {
            let files =
                control.transfer.scan(|inode, _| control.is_dropped(inode) || control.is_dropped_scratch(inode));
            let mut counts = [FileCount::default(); 2];
            for (_, inode) in files.await {
                counts[usize::from(is_scratch(&inode))] += FileCount { files: 1, bytes: inode.size };
            }
            Ok(counts)
        });
        self.cluster.on(self, |control, _, CountDroppedByFolder {}| async move { control.count_by_folder().await });
        self.cluster.on(self, |control, _, DroppedSizes { inodes }| async move { Ok(control.dropped_sizes(&inodes)) });
        self.cluster.on(self, |control, _, NameFolders { folders }| async move { Ok(control.name_folders(&folders)) });
    }

    pub(super) async fn dropped(&self) -> Result<Dropped> {
        let counts = self.cluster.with_stable_ring(|_| self.cluster.ask_all(&CountDropped {})).await?;
        let [total, scratch] = [0, 1].map(|kind| counts.iter().map(|counts| counts[kind]).sum());
        let mut dropped = Dropped { total, folders: Vec::new(), scratch };
        if dropped.total.files > 0
            && let Ok(Ok(folders)) = timeout(FOLDERS_TIMEOUT, self.largest_folders()).await
        {
            dropped.folders = folders;
        }
        Ok(dropped)
    }

    fn is_dropped(&self, inode: &Inode) -> bool {
        let is_attached = inode.origin().is_some_and(|origin| origin.mount_names().next().is_some());
        inode.layout().is_ok() && inode.links > 0 && !is_attached && !self.checkpoints.holds(inode)
    }

    fn is_dropped_scratch(&self, inode: &Inode) -> bool {
        let is_in_folder =
            inode.origin().is_some_and(|it| it.scratch_copy.is_some() && it.saved.version == inode.version);
        inode.layout().is_ok() && is_scratch(inode) && !is_in_folder && !self.checkpoints.holds(inode)
    }

    async fn largest_folders(&self) -> Result<Vec<(OsString, FileCount)>> {
        let mut counts = BTreeMap::<InodeId, FileCount>::new();
        for (folder, count) in self.cluster.ask_all(&CountDroppedByFolder {}).await?.into_iter().flatten() {
            *counts.entry(folder).or_default() += count;
        }
        let mut largest = Vec::from_iter(counts);
        largest.sort_by_key(|(_, count)| std::cmp::Reverse((count.bytes, count.files)));
        largest.truncate(FOLDERS_NAMED);
        let folders = largest.iter().map(|(folder, _)| *folder).collect();
        let mut names = BTreeMap::from_iter(self.cluster.ask_all(&NameFolders { folders }).await?.concat());
        names.insert(InodeId::ROOT, Name::default());
        let named = |(folder, count)| Some((OsString::from_vec(names.remove(&folder)?.into()), count));
        Ok(largest.into_iter().filter_map(named).collect())
    }

    async fn count_by_folder(&self) -> Result<BTreeMap<InodeId, FileCount>> {
        let (mut by_directory, mut last) = (BTreeMap::<InodeId, FileCount>::new(), None);
        while let entries @ [_, ..] = &self.next_entries(&mut last)[..] {
            let (routing, mut by_owner) = (self.cluster.routing(), BTreeMap::<NodeId, (Vec<_>, Vec<_>)>::new());
            for (dir, entry) in entries.iter().filter(|(_, entry)| entry.kind == libc::S_IFREG) {
                let owner = routing.server(entry.inode.slot()).ok_or(Error::Unreachable)?;
                let (dirs, inodes) = by_owner.entry(owner).or_default();
                dirs.push(*dir);
                inodes.push(entry.inode);
            }
            for (owner, (dirs, inodes)) in by_owner {
                let sizes = self.cluster.call(owner, &DroppedSizes { inodes }).await?;
                for (dir, bytes) in dirs.into_iter().zip(sizes).filter_map(|(dir, size)| Some((dir, size?))) {
                    *by_directory.entry(dir).or_default() += FileCount { files: 1, bytes };
                }
            }
            tokio::task::yield_now().await;
        }
        let climb = |(dir, count)| async move { self.top_level_folder(dir).await.map(|top| (top, count)) };
        let mut climbs = stream::iter(by_directory).map(climb).buffer_unordered(CALLS_AT_ONCE);
        let mut by_folder = BTreeMap::<InodeId, FileCount>::new();
        while let Some((folder, count)) = climbs.try_next().await? {
            *by_folder.entry(folder).or_default() += count;
        }
        Ok(by_folder)
    }

    /// The next batch of the entries that this node serves, each with its directory. `last` keeps the position.
    fn next_entries(&self, last: &mut Option<(PartId, Name)>) -> Vec<(InodeId, Entry)> {
        let (state, from) = (self.transfer.namespace.slots.lock(), last.take());
        let parts = match &from {
            Some((part, _)) => state.table.entries.range(*part..),
            None => state.table.entries.range(..),
        };
        let served = parts.map(|(part, _)| *part).filter(|part| state.routing.serves(part.slot()));
        let entries = served.flat_map(|part| {
            let after = from.as_ref().filter(|from| from.0 == part).map(|from| &*from.1);
            state.table.entries_after(part, after).map(move |(name, entry)| (part, name, *entry))
        });
        let batch: Vec<_> = entries.take(BATCH).collect();
        *last = batch.last().map(|(part, name, _)| (*part, (*name).clone()));
        batch.into_iter().map(|(part, _, entry)| (part.dir, entry)).collect()
    }

    fn dropped_sizes(&self, inodes: &[InodeId]) -> Vec<Option<u64>> {
        let state = self.transfer.namespace.slots.lock();
        let size = |id| state.table.inodes.get(id).filter(|inode| self.is_dropped(inode)).map(|inode| inode.size);
        inodes.iter().map(size).collect()
    }

    /// The child of the root that `dir` is or lies below. For the root, the root itself.
    async fn top_level_folder(&self, mut dir: InodeId) -> Result<InodeId> {
        for _ in 0..MAX_DEPTH {
            match self.transfer.namespace.inode(dir).await?.parent()? {
                InodeId::ROOT => break,
                parent => dir = parent,
            }
        }
        Ok(dir)
    }

    fn name_folders(&self, folders: &[InodeId]) -> Vec<(InodeId, Name)> {
        let state = self.transfer.namespace.slots.lock();
        let parts = state.table.entries.iter().filter(|(part, _)| part.dir == InodeId::ROOT);
        let entries = parts.filter(|(part, _)| state.routing.serves(part.slot())).flat_map(|(_, entries)| entries);
        let wanted = entries.filter(|(_, entry)| folders.contains(&entry.inode));
        wanted.map(|(name, entry)| (entry.inode, name.clone())).collect()
    }
}
