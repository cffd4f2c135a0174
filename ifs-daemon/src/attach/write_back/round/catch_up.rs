//! Mending records that are behind the target, before a round acts on them.
//!
//! A pool that is restored from a checkpoint has as pending what the old pool went on to do. Repeating a directory's
//! rename would then move whatever has taken its old name.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use ifs_proto::{Error, InodeId, OriginUpdate, Result, SavedState, Saving};

use super::{AT_ONCE, Round};
use crate::attach::global::{GlobalPath, Info};
use crate::attach::write_back::target::{self, Likeness};

impl Round<'_> {
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        self.finish_inheriting().await?;
        while self.notice_renames().await? {}
        while self.forget_vanished().await? {}
        self.resolve_saves().await;
        Ok(())
    }

    /// Finds out how far the saves have got whose end is not on record, because they failed or their node died.
    async fn resolve_saves(&mut self) {
        let saving = |(&id, item): (&InodeId, &super::Item)| Some((id, item.inode.origin()?.saving.clone()?));
        let saves: Vec<_> = self.items.iter().filter_map(saving).collect();
        let look = async |id: InodeId, saving: &Saving| {
            let path = match self.path(&saving.place).await {
                Err(Error::Conflict) => return Ok(None),
                path => path?,
            };
            let look = move || {
                let _ = target::remove_copy(&path.sibling(&target::temporary_name(id, "new")));
                path.look_for(|_| false)
            };
            self.on_target(self.items[&id].attachment, look).await
        };
        let looks: Vec<_> = saves.iter().map(|(id, saving)| look(*id, saving)).collect();
        let (found, mut updates): (Vec<_>, _) = (stream::iter(looks).buffered(AT_ONCE).collect().await, Vec::new());
        for ((id, saving), found) in saves.into_iter().zip(found) {
            match found {
                Ok(found) => {
                    updates.extend(found.map(|found| self.claim_traces(id, &saving, found)).unwrap_or_default());
                    updates.push((id, OriginUpdate::AbandonSave { in_doubt: found.is_some() }));
                }
                Err(error) => {
                    self.items.entry(id).and_modify(|item| item.waits = true);
                    self.fail_save(id, &error).await;
                }
            }
        }
        let failures = self.record_all(updates).await;
        self.fail_all(failures).await;
    }

    /// The updates that record `found` as the item's own file, if the save has made or changed it.
    fn claim_traces(&mut self, id: InodeId, saving: &Saving, found: Info) -> Vec<(InodeId, OriginUpdate)> {
        let (stamp, occupant) = (found.stamp, self.occupants.get(&saving.place).copied());
        let is_complete =
            !found.is_dir() && stamp.size == saving.size && target::is_same_time(stamp.mtime, saving.mtime);
        let is_occupants =
            occupant.and_then(|other| self.items[&other].saved.stamp).is_some_and(|it| it.inode == stamp.inode);
        if occupant == Some(id) {
            // An append is looked for in the file, from the old stamp's size on.
            let is_changed = saving.edits.overwrites && (is_complete || is_occupants);
            return Vec::from_iter(is_changed.then(|| self.progress(id, |saved| saved.stamp = Some(stamp))));
        }
        if !is_complete || is_occupants {
            return Vec::new();
        }
        // A time that was set by hand does not prove that the bytes are the same, so such a file is written again.
        let version = if saving.edits.overwrites { SavedState::NO_VERSION } else { saving.version };
        let mut updates = Vec::from_iter(occupant.map(|other| self.progress_without(other, &saving.place)));
        updates.push(self.progress(id, |saved| {
            saved.names.push(saving.place.clone());
            (saved.stamp, saved.version, saved.size) = (Some(stamp), version, saving.size);
        }));
        updates
    }

    /// A node may have died while it handed a removed directory's contents on.
    async fn finish_inheriting(&mut self) -> Result<()> {
        let placed = self.chosen(|item| item.inode.is_dir() && !item.names.is_empty() && !item.saved.names.is_empty());
        let placed: BTreeMap<_, _> =
            placed.into_iter().map(|id| (self.items[&id].saved.names[0].clone(), id)).collect();
        for removed in self.chosen(|item| item.inode.is_dir() && item.names.is_empty()) {
            if let Some((place, &heir)) = self.items[&removed].stale().pop().and_then(|old| placed.get_key_value(&old))
            {
                self.inherit(removed, heir).await?;
                self.occupants.insert(place.clone(), heir);
            }
        }
        Ok(())
    }

    /// Returns whether it found a directory in its new place already.
    async fn notice_renames(&mut self) -> Result<bool> {
        let mut any = false;
        for id in self.chosen(|item| item.inode.is_dir() && !item.saved.names.is_empty()) {
            let Some(place) = self.items[&id].missing().pop() else { continue };
            let (expected, old) = (self.items[&id].expected(), self.dir_path(id).await);
            let new = self.tools.global.wanted_path(&place).await.map(|path| self.tools.global.path(path));
            let is_at = move |path: Result<GlobalPath>| {
                path.and_then(|path| expected.look(&path)).is_ok_and(|it| it.0 == Likeness::Same)
            };
            if self.on_target(self.items[&id].attachment, move || Ok(!is_at(old) && is_at(new))).await? {
                self.forget_name(self.occupants.get(&place).copied(), &place).await?;
                self.record(id, |saved| saved.names = vec![place]).await?;
                any = true;
            }
        }
        Ok(any)
    }

    /// Returns whether it found names in directories that the target no longer has, or has as scratch.
    async fn forget_vanished(&mut self) -> Result<bool> {
        let (dirs, mut any) = (self.occupants.keys().map(|place| place.dir).collect::<BTreeSet<InodeId>>(), false);
        for dir in dirs {
            match self.tools.namespace.inode(dir).await {
                Ok(dir) if dir.origin().is_some_and(|it| it.scratch_copy.is_none()) => continue,
                Ok(_) | Err(Error::Stale) => any = true,
                Err(error) => return Err(error),
            }
            for (place, id) in self.saved_children(dir).map(|(place, &id)| (place.clone(), id)).collect::<Vec<_>>() {
                self.forget_name(Some(id), &place).await?;
                self.occupants.remove(&place);
            }
        }
        Ok(any)
    }
}
