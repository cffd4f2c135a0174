//! A round's work on directories.

use std::collections::BTreeSet;

use ifs_proto::{Error, InodeId, Nanos, OriginUpdate, Place, Result, Step, Update};

use super::round::Round;
use super::{Collected, target};
use crate::namespace::retry;

impl Round<'_> {
    /// A file in a read-only directory can be written in the mount, but not replaced on the target.
    pub(super) async fn open_directories(&mut self) -> Result<()> {
        let places = self.items.values().flat_map(|item| item.names.iter().chain(&item.saved.names));
        for id in places.map(|place| place.dir).collect::<BTreeSet<_>>() {
            let Ok(inode) = self.write_back.namespace.inode(id).await else { continue };
            if inode.links == 0 {
                // If this fails, so will the removals in it, and they are reported.
                if let Ok(path) = self.dir_path(id).await {
                    let _ = self.on_target(move || target::open_up(&path)).await;
                }
            } else if inode.mode & 0o300 != 0o300 && !inode.is_unsaved() && inode.origin().is_some() {
                // As an unsaved directory, it is opened first and given its mode last.
                self.add(Collected { id, inode, in_use: false }, true);
                self.record(id, |saved| saved.ctime = Nanos::MIN).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn place_directory(&mut self, id: InodeId) -> Result<()> {
        // Until it is known that it hides no files.
        let unadopted = self.items[&id].inode.origin().is_some_and(|origin| origin.unadopted);
        if unadopted {
            self.unsaved_since = self.unsaved_since.min(self.items[&id].inode.ctime);
        }
        if let Some(place) = self.items[&id].missing().pop() {
            let replaced = self.clear(&place, id).await?;
            let renamed = match self.items[&id].stale().pop() {
                Some(old) => self.rename(id, &old, &place).await?,
                None => false,
            };
            if !renamed {
                self.make_directory(id, place).await?;
            }
            if let Some(removed) = replaced {
                self.inherit(removed, id).await?;
            }
        }
        let path = self.dir_path(id).await?;
        self.on_target(move || target::make_directory(&path)).await?;
        if unadopted { self.adopt_children(id).await } else { Ok(()) }
    }

    async fn make_directory(&mut self, id: InodeId, place: Place) -> Result<()> {
        let path = self.path(&place).await?;
        let made = path.clone();
        let made = self.on_target(move || target::make_directory(&made)).await?;
        let recorded = self.record(id, |saved| (saved.names, saved.stamp) = (vec![place], Some(made))).await;
        if recorded == Err(Error::Stale) {
            // The inode is gone, so nothing would remove it later.
            self.on_target(move || target::remove_directory(id, &path)).await?;
        }
        recorded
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
        self.record(removed, |saved| saved.names.clear()).await
    }

    async fn adopt_children(&mut self, dir: InodeId) -> Result<()> {
        let (namespace, attachment) = (&self.write_back.namespace, self.attachment);
        let adopted = retry(|| async {
            let listing = namespace.list_loaded(dir).await?;
            let (inode, mut foreign) = (namespace.inode(dir).await?, None);
            for (name, entry) in &listing {
                let part = inode.home()?.ok_or(Error::Conflict)?.part_for(name);
                let adopt = OriginUpdate::Adopt { attachment, name: Place { dir, name: name.clone() } };
                let still_there = Step::ExpectEntry { part, name: name.clone(), inode: entry.inode };
                namespace.transact(vec![still_there, Step::Update(entry.inode, Update::Origin(adopt))]).await?;
                let child = namespace.inode(entry.inode).await;
                if child.is_ok_and(|child| child.attachment().is_some_and(|other| other != attachment)) {
                    foreign = Some(name.clone());
                }
            }
            Ok((listing, foreign))
        });
        let (listing, foreign) = adopted.await?;
        self.report.adopted.extend(listing.into_iter().map(|(_, entry)| entry.inode).chain([dir]));
        self.unfinished.insert(dir);
        if let Some(name) = foreign {
            return Err(Error::Failed(format!("its \"{}\" belongs to another attached folder", name.escape_ascii())));
        }
        namespace.update(dir, Update::Origin(OriginUpdate::Adopted)).await.map(drop)
    }

    pub(super) async fn remove_directory(&mut self, id: InodeId) -> Result<()> {
        let Some(place) = self.items[&id].stale().pop() else { return Ok(()) };
        if !self.items[&id].names.is_empty() {
            return Err(Error::Conflict);
        }
        if !self.is_settled(id) || self.saved_children(id).next().is_some() {
            self.unfinished.insert(place.dir);
            return Err(Error::Conflict);
        }
        let path = self.path(&place).await?;
        self.on_target(move || target::remove_directory(id, &path)).await?;
        self.forget_name(Some(id), &place).await
    }

    pub(super) async fn finish_directory(&mut self, id: InodeId) -> Result<()> {
        if self.unfinished.contains(&id) {
            return Ok(());
        }
        let (namespace, inode) = (&self.write_back.namespace, self.items[&id].inode.clone());
        let mtime = match namespace.inode(id).await?.home()? {
            Some(home) => namespace.head(home.head, !home.shards.is_empty()).await?.0.mtime,
            None => inode.mtime,
        };
        let (path, ctime) = (self.dir_path(id).await?, inode.ctime);
        self.on_target(move || target::set_attributes(&path, &inode, mtime)).await?;
        self.record(id, |saved| saved.ctime = ctime).await
    }
}
