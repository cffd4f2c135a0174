//! A round's work on directories.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use ifs_proto::{Changed, Error, Inode, InodeId, Name, Nanos, OriginUpdate, Place, Result, SharedInode, Stamp};
use rustix::fs::OFlags;

use super::leftovers::Shift;
use super::moves::Renamed;
use super::{AT_ONCE, Round, Visited};
use crate::attach::global::{GlobalPath, Info};
use crate::attach::write_back::attributes::Setter;
use crate::attach::write_back::collect::Collected;
use crate::attach::write_back::target;

/// The rights that the user has to a directory of their own while write-back works in it.
const OPEN: u32 = 0o700;

/// What came of making a directory on the target.
struct Made {
    stamp: Stamp,
    /// There was none under the name.
    is_new: bool,
    notes: Vec<String>,
}

fn changed(inode: &Inode) -> Changed {
    inode.origin().map(|origin| origin.changed).unwrap_or_default()
}

impl Round<'_> {
    /// Looks at each directory in which there is work. A file in a read-only one can be written in the mount, but not
    /// replaced on the target, so the user's own are opened up.
    pub(super) async fn open_directories(&mut self) -> Result<()> {
        let working = self.items.iter().filter(|item| !item.1.waits);
        let own = |(&id, item): (&InodeId, &super::Item)| (item.inode.is_dir() && item.is_shown()).then_some(id);
        let parents =
            working.clone().flat_map(|(_, item)| item.names.iter().chain(&item.saved.names)).map(|place| place.dir);
        let mut closed = Vec::new();
        let ids: BTreeSet<_> = parents.chain(working.filter_map(own)).collect();
        let namespace = &self.tools.namespace;
        let inodes: Vec<_> = ids.iter().map(|&id| async move { Some((id, namespace.inode(id).await.ok()?)) }).collect();
        let mut inodes: Vec<_> = stream::iter(inodes).buffered(AT_ONCE).filter_map(std::future::ready).collect().await;
        // One that has changed since the round began is left as it is until the next.
        inodes.retain(|(id, inode)| inode.origin().is_some() && (self.items.contains_key(id) || !inode.is_unsaved()));
        for (id, inode) in
            inodes.iter().filter(|(_, inode)| inode.links > 0 && inode.mode & OPEN != OPEN && !inode.is_unsaved())
        {
            // As an unsaved directory, it gets its mode back at the end, whichever node finishes the round.
            self.add(Collected { id: *id, inode: inode.clone(), in_use: false }, true);
            closed.push(self.progress(*id, |saved| saved.ctime = Nanos::MIN));
        }
        self.record_all(closed).await.pop().map_or(Ok(()), |failure| Err(failure.1))?;
        let opens: Vec<_> = inodes.iter().map(|(id, inode)| self.open_directory(*id, inode)).collect();
        let stamps: Vec<_> = stream::iter(opens).buffered(AT_ONCE).collect().await;
        // If that has failed, so will the work in the directory, and that is reported.
        for ((id, _), stamp) in inodes.iter().zip(stamps) {
            self.visited.entry(*id).or_default().before = stamp.ok();
        }
        Ok(())
    }

    async fn open_directory(&self, id: InodeId, inode: &Inode) -> Result<Stamp> {
        let (path, origin) = (self.dir_path(id).await?, inode.origin().ok_or(Error::Stale)?);
        let (number, is_item) = (origin.saved.stamp.map(|stamp| stamp.inode), self.items.contains_key(&id));
        let open = move || {
            // Opening a directory makes an NFS client check what it has cached of it.
            let _ = path.open(OFlags::RDONLY | OFlags::DIRECTORY, 0);
            let found = path
                .look_for(|found| found.map(|found| found.stamp.inode) == number)?
                .filter(Info::is_dir)
                .ok_or(Error::Conflict)?;
            if is_item && found.mode & OPEN != OPEN {
                target::open_up(&path, OPEN)?;
            }
            Ok(found.stamp)
        };
        self.on_target(origin.attachment, open).await
    }

    pub(super) async fn place_directories(&mut self) {
        let mut waiting = self.chosen(|item| item.inode.is_dir() && item.is_shown() && !item.waits);
        loop {
            let before = waiting.len();
            while self.make_plain_directories(&mut waiting).await {}
            // `Conflict` means that another directory must go first.
            for id in std::mem::take(&mut waiting) {
                match self.place_directory(id).await {
                    Ok(()) => {}
                    Err(Error::Conflict) => waiting.push(id),
                    Err(error) => self.fail(id, &error).await,
                }
            }
            if waiting.len() == before {
                self.follow_scratch(self.reused_directories()).await;
                return self.fail_all(waiting.into_iter().map(|id| (id, Error::Conflict))).await;
            }
        }
    }

    /// The new directories that the target had already. One may have been left there for its scratch.
    fn reused_directories(&self) -> Vec<Shift> {
        let reused = self.visited.iter().filter(|it| it.1.is_reused);
        let places = reused.filter_map(|(&id, _)| Some((id, self.items.get(&id)?.saved.names.first()?.clone())));
        places.map(|(id, place)| Shift { from: (place.dir, place.name), to: (id, Name::default()) }).collect()
    }

    /// Makes, all at once, the new directories that are in nobody's way and whose parents are there and unchanged.
    /// Returns whether there were any.
    async fn make_plain_directories(&mut self, waiting: &mut Vec<InodeId>) -> bool {
        let is_plain = |id: &mut InodeId| {
            let item = &self.items[id];
            let has_parent = |place: &Place| self.items.get(&place.dir).is_none_or(|dir| dir.names == dir.saved.names);
            let is_free = |place: &Place| !self.occupants.contains_key(place) && has_parent(place);
            item.saved.names.is_empty() && item.names.first().is_some_and(is_free)
        };
        let ids: Vec<_> = waiting.extract_if(.., is_plain).collect();
        let makes: Vec<_> = ids.iter().map(|&id| self.make_directory(id, false)).collect();
        let (made, mut updates): (Vec<_>, _) = (stream::iter(makes).buffered(AT_ONCE).collect().await, Vec::new());
        for (&id, made) in ids.iter().zip(made) {
            match made {
                Ok(made) => updates.push(self.take_in(id, made).await),
                Err(error) => self.fail(id, &error).await,
            }
        }
        for (id, error) in self.record_all(updates).await {
            self.undo_directory(id, &error).await;
            self.fail(id, &error).await;
        }
        !ids.is_empty()
    }

    async fn place_directory(&mut self, id: InodeId) -> Result<()> {
        let mut is_there = self.visited.get(&id).is_some_and(|visited| visited.before.is_some());
        let mut replaced = None;
        if let Some(place) = self.items[&id].missing().pop() {
            replaced = self.clear(&place, id).await?;
            is_there = match self.items[&id].stale().pop() {
                Some(old) => {
                    self.check_free(id, &place).await?;
                    self.rename(id, &old, &place, None).await? != Renamed::Vanished
                }
                None => false,
            };
        }
        if !is_there && id != self.root {
            let made = self.make_directory(id, replaced.is_some()).await?;
            let update = self.take_in(id, made).await;
            if let Some((_, error)) = self.record_all(vec![update]).await.pop() {
                self.undo_directory(id, &error).await;
                return Err(error);
            }
        }
        if let Some(removed) = replaced { self.inherit(removed, id).await } else { Ok(()) }
    }

    /// `Conflict` if something has the name, and the round cannot tell that it is from outside.
    async fn check_free(&self, id: InodeId, place: &Place) -> Result<()> {
        let (path, attachment) = (self.path(place).await?, self.items[&id].attachment);
        let is_safe = self.knows_all(id).await? || self.on_target(attachment, move || path.look()).await?.is_none();
        if is_safe { Ok(()) } else { Err(Error::Conflict) }
    }

    /// With `reuses`, a directory that is there is one that the job has removed, and gets all attributes anew.
    async fn make_directory(&self, id: InodeId, reuses: bool) -> Result<Made> {
        let item = &self.items[&id];
        let (inode, place) = (item.inode.clone(), item.names.first().ok_or(Error::Stale)?);
        let parent = self.describe(place.dir).await?;
        let (path, may_exist) =
            (parent.path.join(&place.name), reuses || !item.saved.names.is_empty() || self.knows_all(id).await?);
        let make = move || {
            let is_new = match target::make_directory(&path, inode.mode) {
                Err(Error::Os(libc::ENOENT)) => {
                    target::make_again(&path.parent()).and_then(|()| target::make_directory(&path, inode.mode))?
                }
                made => made?,
            };
            if !is_new {
                may_exist.then(|| path.forget_cached_name()).ok_or(Error::Conflict)?;
            }
            let (pinned, found) = path.pin()?;
            if !found.is_dir() {
                return Err(Error::failed("a file that was put there from outside is in the way"));
            }
            let mut setter = Setter::new(&pinned, found, &inode);
            match is_new {
                true => setter.set_on_new(changed(&inode), parent.inherits, OPEN)?,
                false => setter.set_changed(if reuses { Changed::ALL } else { changed(&inode) }, OPEN)?,
            }
            Ok(Made { stamp: found.stamp, is_new, notes: setter.notes })
        };
        self.on_target(item.attachment, make).await
    }

    async fn take_in(&mut self, id: InodeId, Made { stamp, is_new, notes }: Made) -> (InodeId, OriginUpdate) {
        self.note(id, notes).await;
        self.visited.insert(id, Visited { before: Some(stamp), is_new, is_reused: !is_new, is_touched: true });
        let names = self.items[&id].names.clone();
        self.progress(id, |saved| (saved.names, saved.stamp) = (names, Some(stamp)))
    }

    /// If the inode has gone before the directory was on record, nothing would remove it later.
    async fn undo_directory(&self, id: InodeId, error: &Error) {
        let item = &self.items[&id];
        if let (Error::Stale, Some(place)) = (error, item.names.first())
            && let Ok(path) = self.path(place).await
        {
            let _ = self.on_target(item.attachment, move || target::remove_directory(id, &path)).await;
        }
    }

    /// Hands what the target has of a removed directory to the one that has been made in its place.
    pub(super) async fn inherit(&mut self, removed: InodeId, heir: InodeId) -> Result<()> {
        let children: Vec<_> = self.saved_children(removed).map(|(place, &id)| (place.clone(), id)).collect();
        for (old, id) in children {
            let new = Place { dir: heir, name: old.name.clone() };
            self.record(id, |saved| {
                saved.names.retain(|name| *name != old && *name != new);
                saved.names.push(new);
            })
            .await?;
        }
        self.follow_scratch(vec![Shift { from: (removed, Name::default()), to: (heir, Name::default()) }]).await;
        self.record(removed, |saved| saved.names.clear()).await
    }

    /// Gives the directories that the round has worked in their times back, and those that were changed their modes.
    pub(super) async fn finish_directories(&mut self) -> Result<()> {
        let is_due = |id: &InodeId| match self.items.get(id) {
            Some(item) => item.is_shown() && !self.report.failed.contains_key(id),
            None => self.visited[id].is_touched,
        };
        let ids = self.visited.keys().copied().filter(is_due);
        // Once a directory cannot be searched, nothing below it can be reached, so such ones go last, the deepest first.
        let (open, closed): (Vec<_>, Vec<_>) =
            ids.partition(|id| self.items.get(id).is_none_or(|item| item.inode.mode & 0o100 != 0));
        let mut by_depth = Vec::new();
        for id in closed {
            by_depth.push((self.dir_path(id).await.map_or(0, |path| path.plain().iter().count()), id));
        }
        by_depth.sort_unstable();
        for ids in [open].into_iter().chain(by_depth.into_iter().rev().map(|closed| vec![closed.1])) {
            let finishes: Vec<_> = ids.iter().map(|&id| self.finish_directory(id)).collect();
            let (finished, mut updates): (Vec<_>, _) =
                (stream::iter(finishes).buffered(AT_ONCE).collect().await, Vec::new());
            for (id, finished) in ids.into_iter().zip(finished) {
                match (finished, self.items.get(&id).map(|item| item.inode.ctime)) {
                    (Ok((stamp, notes)), Some(ctime)) => {
                        self.note(id, notes).await;
                        updates.push(self.progress(id, |saved| (saved.stamp, saved.ctime) = (Some(stamp), ctime)));
                    }
                    (Ok((stamp, _)), None) => updates.push((id, OriginUpdate::Restamp(stamp))),
                    (Err(error), Some(_)) => self.fail(id, &error).await,
                    (Err(Error::Stale | Error::Conflict | Error::Os(libc::ENOENT | libc::EACCES)), None) => {}
                    (Err(error), None) => return Err(error),
                }
            }
            let failures = self.record_all(updates).await;
            self.fail_all(
                failures.into_iter().filter(|failure| self.items.contains_key(&failure.0)).collect::<Vec<_>>(),
            )
            .await;
        }
        Ok(())
    }

    async fn finish_directory(&self, id: InodeId) -> Result<(Stamp, Vec<String>)> {
        let (namespace, visited, item) = (&self.tools.namespace, self.visited[&id], self.items.get(&id));
        let now = namespace.inode(id).await?;
        let mut mtime = match now.home()? {
            Some(home) => namespace.head(home.head, !home.shards.is_empty()).await?.0.mtime,
            None => now.mtime,
        };
        let (inode, origin) = (item.map_or(&now, |item| &item.inode).clone(), now.origin().ok_or(Error::Stale)?);
        let changed = if item.is_some() { changed(&inode) } else { Changed::default() };
        // A change that was made in it from outside must still show.
        if let Some(before) = visited
            .before
            .filter(|before| !changed.times && origin.saved.stamp.is_some_and(|it| it.mtime != before.mtime))
        {
            mtime = mtime.max(before.mtime);
        }
        let (path, was_opened) = (self.dir_path(id).await?, item.is_some() && inode.mode & OPEN != OPEN);
        let changed = Changed { mode: changed.mode || was_opened, ..changed };
        self.on_target(origin.attachment, move || finish(&path, &inode, changed, mtime, visited.is_touched)).await
    }
}

fn finish(
    path: &GlobalPath,
    inode: &SharedInode,
    changed: Changed,
    mtime: Nanos,
    syncs: bool,
) -> Result<(Stamp, Vec<String>)> {
    if syncs {
        target::sync_directory(path)?;
    }
    let (pinned, found) = path.pin()?;
    if !found.is_dir() {
        return Err(Error::Conflict);
    }
    let mut setter = Setter::new(&pinned, found, inode);
    setter.set_changed(changed, 0)?;
    setter.set_times(changed.times.then_some(inode.atime), mtime)?;
    Ok((path.pin()?.1.stamp, setter.notes))
}
