//! Mending records that are behind the target, before a round acts on them.
//!
//! A pool that is restored from a checkpoint has as pending what the old pool went on to do. Repeating a directory's
//! rename would then move whatever has taken its old name.

use std::collections::{BTreeMap, BTreeSet};

use ifs_proto::{Error, InodeId, Result};

use super::round::Round;
use super::target::Likeness;
use crate::transfer::Anchored;

impl Round<'_> {
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        self.finish_inheriting().await?;
        while self.notice_renames().await? {}
        while self.forget_vanished().await? {}
        Ok(())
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
            let new = self
                .write_back
                .transfer
                .anchor(self.attachment.root, self.wanted_path(Some(place.clone())).await)
                .await;
            let is_at =
                move |path: Result<_>| path.and_then(|path: Anchored| expected.likeness(&path)) == Ok(Likeness::Same);
            if self.on_target(move || Ok(is_at(new) && !is_at(old))).await? {
                self.forget_name(self.occupants.get(&place).copied(), &place).await?;
                self.record(id, |saved| saved.names = vec![place]).await?;
                any = true;
            }
        }
        Ok(any)
    }

    /// Returns whether it found names in directories that the target no longer has.
    async fn forget_vanished(&mut self) -> Result<bool> {
        let (dirs, mut any) = (self.occupants.keys().map(|place| place.dir).collect::<BTreeSet<InodeId>>(), false);
        for dir in dirs {
            match self.write_back.namespace.inode(dir).await {
                Ok(dir) if dir.origin().is_some() => continue,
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
