//! One round of making a target match the mount: directories first, then files in the order that they were changed,
//! then removals, then directories' modes and times.
//!
//! Every step on the target is recorded in the inode before the next, and can be repeated if that record is lost. A
//! file that is wanted elsewhere is never overwritten or removed; if its name is needed, it is parked under a hidden one.
//! A removal waits for the files that were closed before it, since they may be what has become of its bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ifs_proto::control::Unsaved;
use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::{Attachment, Error, InodeId, Nanos, OriginUpdate, Place, Result, SavedState, SharedInode, Update};

use super::target::{self, Expected, Likeness};
use super::{Collected, WriteBack};
use crate::transfer::Anchored;

/// The background leaves an inode alone until it has been at rest this long.
const REST_NANOS: Nanos = 1_000_000_000;

#[derive(Default)]
pub struct Report {
    pub failed: BTreeMap<InodeId, Unsaved>,
    /// Inodes that this round found to be unsaved, for the next.
    pub adopted: Vec<InodeId>,
    pub target_full: bool,
}

pub struct Item {
    pub inode: SharedInode,
    pub names: Vec<Place>,
    pub saved: SavedState,
    in_use: bool,
    /// Seen by the first pass, and so before everything that it displaces was collected.
    early: bool,
}

impl Item {
    pub fn stale(&self) -> Vec<Place> {
        self.saved.names.iter().filter(|name| !self.names.contains(name)).cloned().collect()
    }

    pub fn missing(&self) -> Vec<Place> {
        self.names.iter().filter(|name| !self.saved.names.contains(name)).cloned().collect()
    }

    pub fn expected(&self) -> Expected {
        let next_mtime = (self.saved.version == self.inode.version).then_some(self.inode.mtime);
        Expected { stamp: self.saved.stamp, is_dir: self.inode.is_dir(), next_mtime }
    }
}

#[derive(Clone, Copy)]
enum Task {
    PlaceDirectory,
    Remove,
    FinishDirectory,
}

pub struct Round<'a> {
    pub(super) write_back: &'a WriteBack,
    pub(super) attachment: Attachment,
    /// In a flush, the inodes that its last round left unsaved.
    pub(super) flush: Option<&'a BTreeSet<InodeId>>,
    /// All that was changed before this has been collected, and has been at rest for long enough.
    pub(super) horizon: Nanos,
    /// When the oldest bytes were written that this round has left unsaved.
    pub(super) unsaved_since: Nanos,
    pub(super) items: BTreeMap<InodeId, Item>,
    /// Directories whose entries were changed on the target, and those in which something is left to do.
    pub(super) touched: BTreeSet<InodeId>,
    pub(super) unfinished: BTreeSet<InodeId>,
    pub(super) report: Report,
    /// Which item the target has under each name.
    pub(super) occupants: BTreeMap<Place, InodeId>,
    root_path: PathBuf,
}

impl<'a> Round<'a> {
    pub async fn run(write_back: &'a WriteBack, root: InodeId, flush: Option<&'a BTreeSet<InodeId>>) -> Result<Report> {
        let mut round = Self {
            write_back,
            attachment: Attachment { root, writable: true },
            root_path: write_back.transfer.source_path(&write_back.namespace.inode(root).await?).await?,
            flush,
            horizon: write_back.cluster.net.clock.now() - if flush.is_some() { 0 } else { REST_NANOS },
            unsaved_since: Nanos::MAX,
            items: BTreeMap::new(),
            occupants: BTreeMap::new(),
            touched: BTreeSet::new(),
            unfinished: BTreeSet::new(),
            report: Report::default(),
        };
        for displaced in [false, true] {
            write_back
                .collect(root, displaced)
                .await?
                .into_iter()
                .for_each(|collected| round.add(collected, !displaced));
        }
        let path = round.root_path.clone();
        match round.on_target(move || Ok(fs::read_dir(path).map(drop)?)).await {
            Ok(()) => round.reconcile().await?,
            Err(error) => {
                for id in round.chosen(|_| true) {
                    round.fail(id, &error).await;
                }
            }
        }
        Ok(round.report)
    }

    pub(super) fn add(&mut self, Collected { id, inode, in_use }: Collected, early: bool) {
        let Some(origin) = inode.origin().cloned() else { return };
        let early = early || self.items.get(&id).is_some_and(|first| first.names == origin.names);
        self.occupants.extend(origin.saved.names.iter().map(|name| (name.clone(), id)));
        self.items.insert(id, Item { inode, names: origin.names, saved: origin.saved, in_use, early });
    }

    /// Whether the round knows of every change that came before the inode's.
    pub(super) fn is_settled(&self, id: InodeId) -> bool {
        self.items[&id].inode.ctime <= self.horizon || self.flush.is_some_and(|left| left.contains(&id))
    }

    pub(super) fn may_remove(&self, id: InodeId) -> bool {
        self.is_settled(id) && self.items[&id].inode.ctime < self.unsaved_since
    }

    /// Leaves the inode to a later round.
    pub(super) fn postpone(&self) -> Result<()> {
        if self.flush.is_some() { Err(Error::Conflict) } else { Ok(()) }
    }

    /// In the order that they were changed.
    pub(super) fn chosen(&self, wanted: impl Fn(&Item) -> bool) -> Vec<InodeId> {
        let mut chosen: Vec<_> =
            self.items.iter().filter(|item| wanted(item.1)).map(|(&id, item)| (item.inode.ctime, id)).collect();
        chosen.sort_unstable();
        chosen.into_iter().map(|chosen| chosen.1).collect()
    }

    async fn reconcile(&mut self) -> Result<()> {
        self.catch_up().await?;
        self.open_directories().await?;
        let dirs = self.chosen(|item| item.inode.is_dir() && item.inode.links > 0);
        self.until_stuck(dirs.clone(), Task::PlaceDirectory).await;
        self.place_files().await;
        self.until_stuck(self.chosen(|item| !item.stale().is_empty()), Task::Remove).await;
        let finished = dirs.into_iter().filter(|id| !self.report.failed.contains_key(id)).collect();
        self.until_stuck(finished, Task::FinishDirectory).await;
        for dir in std::mem::take(&mut self.touched) {
            if let Ok(path) = self.dir_path(dir).await {
                self.on_target(move || target::sync_directory(&path)).await?;
            }
        }
        Ok(())
    }

    /// `Conflict` means that another inode must go first, so the task is tried again while others get done.
    async fn until_stuck(&mut self, mut ids: Vec<InodeId>, task: Task) {
        loop {
            let mut waiting = Vec::new();
            for &id in &ids {
                let outcome = match task {
                    Task::PlaceDirectory => self.place_directory(id).await,
                    Task::Remove if self.items[&id].inode.is_dir() => self.remove_directory(id).await,
                    Task::Remove => self.remove_file(id).await,
                    Task::FinishDirectory => self.finish_directory(id).await,
                };
                match outcome {
                    Ok(()) => {}
                    Err(Error::Conflict) => waiting.push(id),
                    Err(error) => self.fail(id, &error).await,
                }
            }
            if waiting.len() == ids.len() {
                for id in waiting {
                    self.fail(id, &Error::Conflict).await;
                }
                return;
            }
            ids = waiting;
        }
    }

    pub(super) async fn fail(&mut self, id: InodeId, error: &Error) {
        let cause = match error {
            // The file has been removed since it was collected.
            Error::Stale => return,
            Error::Conflict => "it keeps changing, or waits for another change that is not saved".into(),
            error => error.to_string(),
        };
        let item = &self.items[&id];
        let places: Vec<_> = item.names.iter().chain(&item.saved.names).cloned().collect();
        self.unfinished.extend(places.iter().map(|place| place.dir));
        let path = self.wanted_path(places.into_iter().next()).await;
        self.report.failed.entry(id).or_insert(Unsaved { path: path.into(), cause, is_note: false });
    }

    /// Where the name will be once all directories are in their places.
    pub(super) async fn wanted_path(&self, mut next: Option<Place>) -> PathBuf {
        let mut names = Vec::new();
        while let Some(place) = next.take().filter(|_| names.len() < MAX_DEPTH) {
            let dir = self.write_back.namespace.inode(place.dir).await.ok();
            next = dir.and_then(|dir| {
                dir.origin().and_then(|origin| origin.names.iter().chain(&origin.saved.names).next().cloned())
            });
            names.push(place.name);
        }
        names.iter().rev().fold(self.root_path.clone(), |path, name| path.join(OsStr::from_bytes(name)))
    }

    pub(super) async fn on_target<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // Another node may have taken the attachment over.
        self.write_back.cluster.leased().await?;
        if !self.write_back.cluster.routing().serves(self.attachment.root.slot()) {
            return Err(Error::NotMine);
        }
        self.write_back.transfer.lane(self.attachment.root).run(work).await
    }

    /// Where the target has the directory now. `Conflict` if it has not got it yet.
    pub(super) async fn plain_path(&self, dir: InodeId) -> Result<PathBuf> {
        let path = async { self.write_back.transfer.source_path(&self.write_back.namespace.inode(dir).await?).await };
        path.await
            .map_err(|error| if matches!(error, Error::SourceChanged | Error::Stale) { Error::Conflict } else { error })
    }

    pub(super) async fn dir_path(&self, dir: InodeId) -> Result<Anchored> {
        self.write_back.transfer.anchor(self.attachment.root, self.plain_path(dir).await?).await
    }

    pub(super) async fn path(&self, place: &Place) -> Result<Anchored> {
        self.write_back
            .transfer
            .anchor(self.attachment.root, self.plain_path(place.dir).await?.join(OsStr::from_bytes(&place.name)))
            .await
    }

    /// Records what the target now has of the inode.
    pub(super) async fn record(&mut self, id: InodeId, change: impl FnOnce(&mut SavedState)) -> Result<()> {
        let item = self.items.get_mut(&id).ok_or(Error::Stale)?;
        let before = item.saved.names.clone();
        change(&mut item.saved);
        let after = item.saved.clone();
        for name in before.iter().filter(|name| !after.names.contains(name)) {
            self.touched.insert(name.dir);
            if self.occupants.get(name) == Some(&id) {
                self.occupants.remove(name);
            }
        }
        self.touched.extend(after.names.iter().filter(|name| !before.contains(name)).map(|name| name.dir));
        self.occupants.extend(after.names.iter().map(|name| (name.clone(), id)));
        let namespace = &self.write_back.namespace;
        namespace.update(id, Update::Origin(OriginUpdate::Saved(self.attachment, after))).await?;
        // Only the last step is safe to repeat, so no earlier record may be lost with this node.
        namespace.slots.backed_up().await
    }

    pub(super) async fn forget_name(&mut self, id: Option<InodeId>, place: &Place) -> Result<()> {
        let Some(id) = id else { return Ok(()) };
        self.record(id, |saved| saved.names.retain(|name| name != place)).await
    }

    /// Readies a name for `id`. Returns the item that taking the name will replace, to be recorded afterwards.
    pub(super) async fn clear(&mut self, place: &Place, id: InodeId) -> Result<Option<InodeId>> {
        let (path, item) = (self.path(place).await?, &self.items[&id]);
        let Some(other) = self.occupants.get(place).copied() else {
            // What is there was put there from outside, unless the mount has moved on since it was looked at.
            let occupied = self.on_target(move || target::look(&path)).await?.is_some();
            let moved_on =
                occupied && (!item.early || self.write_back.namespace.inode(id).await?.ctime != item.inode.ctime);
            return if moved_on { Err(Error::Conflict) } else { Ok(None) };
        };
        let occupant = &self.items[&other];
        if other == id {
            return Ok(None);
        }
        if occupant.names.contains(place) {
            return Err(Error::Conflict);
        }
        let dispensable = occupant.names.is_empty() || occupant.saved.names.len() > 1;
        match (occupant.inode.is_dir(), item.inode.is_dir()) {
            (false, false) if dispensable => self.rescue(other).await.map(|()| Some(other)),
            // A directory that was removed and made again may still hold files that the mount never saw.
            (true, true) if dispensable && item.saved.names.is_empty() => Ok(Some(other)),
            _ => {
                let name = target::temporary_name(other, &format!("old-{:x}", ifs_proto::hash_bytes(&place.name)));
                self.rename(other, place, &Place { dir: place.dir, name }).await.map(|_| None)
            }
        }
    }

    /// What the target has in the directory, of the round's items.
    pub(super) fn saved_children(&self, dir: InodeId) -> impl Iterator<Item = (&Place, &InodeId)> {
        self.occupants.range(Place { dir, name: Box::default() }..).take_while(move |(place, _)| place.dir == dir)
    }

    /// Brings a file's bytes into the pool before its last name on the target goes, if anyone can still read them.
    pub(super) async fn rescue(&mut self, id: InodeId) -> Result<()> {
        let item = &self.items[&id];
        if item.saved.names.len() == 1 && (item.inode.links > 0 || item.in_use) {
            self.write_back.copy_up(id).await?;
            // A full pool drops its copy of a saved file, and may have done so again just now. No inode has this version.
            self.record(id, |saved| saved.version = u64::MAX).await?;
            self.write_back.copy_up(id).await?;
        }
        Ok(())
    }

    /// Returns whether the target has the inode under the new name. If it had it under neither, it must be saved anew.
    pub(super) async fn rename(&mut self, id: InodeId, from: &Place, to: &Place) -> Result<bool> {
        let (old, new, item) = (self.path(from).await?, self.path(to).await?, &self.items[&id]);
        let (expected, only_there) = (item.expected(), item.inode.has_source_bytes() && !item.names.is_empty());
        let rename = move || {
            // The rename may have been done already, and the old name given to another file.
            let (here, there) = (expected.likeness(&old)?, expected.likeness(&new)?);
            let edited = || Ok::<_, Error>(only_there && target::look(&old)?.is_some_and(|(_, is_dir)| !is_dir));
            if there > here || here == Likeness::Other && !edited()? {
                return Ok(there > here);
            }
            if expected.is_dir {
                // Moving it changes its `..`.
                target::open_up(&old)?;
            }
            match fs::rename(&old, &new) {
                // Its new parent is still below it.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Err(Error::Conflict),
                renamed => Ok(renamed.map(|()| true)?),
            }
        };
        let arrived = self.on_target(rename).await?;
        let moved = |saved: &mut SavedState| {
            saved.names.retain(|name| name != from);
            saved.names.extend(arrived.then(|| to.clone()));
        };
        self.record(id, moved).await.map(|()| arrived)
    }
}
