//! Renaming and linking what the target has already, and deciding who gets a name that two files want.

use ifs_proto::{Entry, Error, Inode, InodeId, OriginUpdate, Place, Result, SavedState, Step, Update};

use super::Round;
use crate::attach::source::Arrival;
use crate::attach::write_back::target::{self, Claim, Likeness, Rival};

pub const NEWER_STAYS: &str =
    "it was changed there after this job wrote it, so the newer file stays and this job's is dropped";
pub const OLDER_REPLACED: &str =
    "it had been changed there from outside, before this job wrote over it; that version is gone";

/// What came of renaming an item on the target.
#[derive(Clone, Copy, PartialEq)]
pub enum Renamed {
    Arrived(Rival),
    /// The target had it under neither name, so it must be saved anew.
    Vanished,
}

impl Round<'_> {
    /// Readies a name for `id`. Returns the item that taking the name will replace, to be recorded afterwards.
    pub(super) async fn clear(&mut self, place: &Place, id: InodeId) -> Result<Option<InodeId>> {
        let Some(other) = self.occupants.get(place).copied().filter(|&other| other != id) else { return Ok(None) };
        let (item, occupant) = (&self.items[&id], &self.items[&other]);
        if occupant.names.binary_search(place).is_ok() {
            return Err(Error::Conflict);
        }
        let dispensable = occupant.names.is_empty() || occupant.saved.names.len() > 1;
        let (waits, is_new) = (occupant.waits, item.saved.names.is_empty());
        match (occupant.inode.is_dir(), item.inode.is_dir()) {
            (false, false) if dispensable => self.rescue(other).await.map(|()| Some(other)),
            // A directory that was removed and made again may still hold files that the mount never saw.
            (true, true) if dispensable && is_new => Ok(Some(other)),
            (false, _) if waits && self.move_on(other, place).await => Ok(None),
            _ => {
                let name = target::temporary_name(other, &format!("old-{:x}", ifs_proto::hash_bytes(&place.name)));
                self.rename(other, place, &Place { dir: place.dir, name }, None).await.map(|_| None)
            }
        }
    }

    /// A file that is open may wait for hours, and must not spend them under a hidden name if its own is free. Returns
    /// whether it has left `from`.
    async fn move_on(&mut self, id: InodeId, from: &Place) -> bool {
        let free = self.items[&id].missing().into_iter().find(|place| !self.occupants.contains_key(place));
        let (Some(to), Ok(claim)) = (free, self.claim(id, None).await) else { return false };
        // Whatever is there already is left to the file's own turn.
        self.rename(id, from, &to, Some(Claim { knows_all: false, ..claim })).await.is_ok()
    }

    /// Whether something under one of the item's new names, of which the round knows nothing, must be from outside.
    pub(super) async fn knows_all(&self, id: InodeId) -> Result<bool> {
        let item = &self.items[&id];
        Ok(item.is_early && self.tools.namespace.inode(id).await?.ctime == item.inode.ctime)
    }

    async fn claim(&self, id: InodeId, occupant: Option<InodeId>) -> Result<Claim> {
        let (item, replaces) = (&self.items[&id], occupant.map(|other| self.items[&other].expected()));
        let (size, mtime) =
            item.saved.stamp.map_or((item.inode.size, item.inode.mtime), |stamp| (stamp.size, stamp.mtime));
        Ok(Claim { replaces, made: item.inode.ctime, size, mtime, knows_all: self.knows_all(id).await? })
    }

    /// Brings a file's bytes into the pool before its last name on the target goes, if anyone can still read them.
    pub(super) async fn rescue(&mut self, id: InodeId) -> Result<()> {
        if self.items[&id].needs_rescue() { self.bring_in(id).await } else { Ok(()) }
    }

    pub(super) async fn bring_in(&mut self, id: InodeId) -> Result<()> {
        self.tools.writer.copy_up(id).await?;
        // A full pool drops its copy of a saved file, and may have done so again just now.
        self.record(id, |saved| saved.version = SavedState::NO_VERSION).await?;
        self.tools.writer.copy_up(id).await
    }

    /// Without a `claim`, the name is taken whatever is there.
    pub(super) async fn rename(
        &mut self,
        id: InodeId,
        from: &Place,
        to: &Place,
        claim: Option<Claim>,
    ) -> Result<Renamed> {
        let (old, new, item) = (self.path(from).await?, self.path(to).await?, &self.items[&id]);
        let (expected, only_there) = (item.expected(), item.inode.has_source_bytes() && !item.names.is_empty());
        let rename = move || {
            let (here, found) = expected.look(&old)?;
            // The rename may have been done already, and the old name given to another file.
            if here < Likeness::Same && expected.look(&new)?.0 > here {
                return Ok(Renamed::Arrived(Rival::None));
            }
            if here == Likeness::Other && !(only_there && found.is_some_and(|found| !found.is_dir())) {
                return Ok(Renamed::Vanished);
            }
            let rival = claim.map(|claim| claim.rival_at(&new)).transpose()?.unwrap_or(Rival::None);
            if expected.is_dir {
                // Moving it changes its `..`.
                target::open_up(&old, 0o700)?;
            }
            match if rival == Rival::Newer { Ok(()) } else { target::rename(&old, &new) } {
                // Its new parent is still below it.
                Err(Error::Os(libc::EINVAL)) => return Err(Error::Conflict),
                renamed => renamed?,
            }
            // Renaming onto another name of the same file does nothing.
            if rival != Rival::Newer && found.is_some_and(|found| found.links > 1 && !found.is_dir()) {
                target::remove_file(&old)?;
            }
            Ok(Renamed::Arrived(rival))
        };
        let renamed = self.on_target(item.attachment, rename).await?;
        if renamed != Renamed::Arrived(Rival::Newer) {
            let moved = |saved: &mut SavedState| {
                saved.names.retain(|name| name != from);
                saved.names.extend((renamed != Renamed::Vanished).then(|| to.clone()));
            };
            self.record(id, moved).await?;
        }
        Ok(renamed)
    }

    /// Gives a file whose bytes are saved the names that it lacks.
    pub(super) async fn move_file(&mut self, id: InodeId) -> Result<()> {
        let mut missing = self.items[&id].missing().into_iter();
        for (old, place) in self.items[&id].stale().into_iter().zip(missing.by_ref()) {
            let occupant = self.clear(&place, id).await?;
            let Renamed::Arrived(rival) = self.rename(id, &old, &place, Some(self.claim(id, occupant).await?)).await?
            else {
                self.hold_removals(id);
                self.report.again.push(id);
                return Ok(());
            };
            if !self.settle(id, &place, occupant, rival).await? {
                return Ok(());
            }
        }
        // A link can be made a second time, so one record serves for all of them.
        let mut linked = Vec::new();
        let outcome = self.link_all(id, missing.collect(), &mut linked).await;
        if !linked.is_empty() {
            self.record(id, |saved| saved.names.append(&mut linked)).await?;
        }
        outcome
    }

    async fn link_all(&mut self, id: InodeId, places: Vec<Place>, linked: &mut Vec<Place>) -> Result<()> {
        for place in places {
            let (occupant, item) = (self.clear(&place, id).await?, &self.items[&id]);
            let first = item.saved.names.first().ok_or(Error::Conflict)?.clone();
            let (from, to, claim) =
                (self.path(&first).await?, self.path(&place).await?, self.claim(id, occupant).await?);
            let (expected, is_first) = (item.expected(), linked.is_empty());
            let is_only_there = item.inode.has_source_bytes();
            let link = move || {
                if is_first && !is_only_there && expected.look(&from)?.0 == Likeness::Other {
                    return Err(Error::SourceChanged);
                }
                match target::link(&from, &to) {
                    Err(Error::Os(libc::EEXIST)) => match claim.rival_at(&to)? {
                        Rival::Newer => Ok(Rival::Newer),
                        rival => target::link_over(id, &from, &to).map(|()| rival),
                    },
                    made => made.map(|()| Rival::None),
                }
            };
            let rival = match self.on_target(item.attachment, link).await {
                Err(Error::SourceChanged) => {
                    self.report.again.push(id);
                    return self.forget_name(Some(id), &first).await;
                }
                rival => rival?,
            };
            if !self.settle(id, &place, occupant, rival).await? {
                break;
            }
            linked.push(place);
        }
        Ok(())
    }

    /// Records what has become of a name's rival. Returns whether the item has got the name.
    async fn settle(&mut self, id: InodeId, place: &Place, occupant: Option<InodeId>, rival: Rival) -> Result<bool> {
        if rival == Rival::Newer {
            return self.give_way(id, place).await.map(|()| false);
        }
        self.note(id, (rival == Rival::Older).then(|| OLDER_REPLACED.into())).await;
        self.forget_name(occupant, place).await.map(|()| true)
    }

    /// What the job goes on to write would be lost with the file, and makes it the newer one anyway.
    pub(super) async fn refuse_while_open(&self, id: InodeId) -> Result<()> {
        match self.tools.collector.stays_open(id).await? {
            true => Err(Error::failed("it was changed there from outside, and this job still has it open for writing")),
            false => Ok(()),
        }
    }

    pub(super) async fn examine(&self, place: &Place) -> Result<Inode> {
        let dir = self.tools.source.open_directory(place.dir, false).await?;
        let mut found = self.tools.source.examine(&dir, std::slice::from_ref(&place.name), true).await?;
        found.pop().flatten().ok_or(Error::Conflict)
    }

    /// Has the name in the mount lead to the newer file that the target has under it.
    pub(super) async fn give_way(&mut self, id: InodeId, place: &Place) -> Result<()> {
        self.refuse_while_open(id).await?;
        let (inode, newer) = (&self.items[&id].inode, self.examine(place).await?);
        let updates = [
            Update::Origin(OriginUpdate::GiveWay { place: place.clone(), ctime: inode.ctime }),
            Update::Relink { from: Some(place.clone()), to: None, into: None },
        ];
        let replaces = Some((
            Entry { inode: id, kind: inode.mode & libc::S_IFMT },
            updates.map(|update| Step::Update(id, update)).into(),
        ));
        // Where times are kept in whole seconds, this may be the very version that an earlier pool went on to save.
        let is_same = newer.size == inode.size && target::is_same_time(newer.mtime, inode.mtime);
        self.tools
            .source
            .enter(self.root, place.dir, vec![Arrival { name: place.name.clone(), inode: Some(newer), replaces }])
            .await?;
        if !is_same {
            let note = self.tools.line(self.root, Some(place), NEWER_STAYS.into()).await;
            self.report.notes.push(ifs_proto::control::Unsaved { is_note: true, ..note });
        }
        if let Some(other) = self.occupants.remove(place).filter(|&other| other != id) {
            self.forget_name(Some(other), place).await?;
        }
        self.report.again.push(id);
        self.look_again(id).await
    }

    /// Brings the item in line with a change that the round has made to the inode itself.
    pub(super) async fn look_again(&mut self, id: InodeId) -> Result<()> {
        let inode = self.tools.namespace.inode(id).await;
        let Some(item) = self.items.get_mut(&id) else { return Ok(()) };
        let origin = inode.as_ref().ok().and_then(|inode| inode.origin()).cloned().unwrap_or_default();
        (item.names, item.saved) = (origin.names, origin.saved);
        inode.map(|inode| item.inode = inode)
    }
}
