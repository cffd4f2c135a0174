//! A round's work on directories.

use ifs_proto::{Error, InodeId, OriginUpdate, Place, Result, Step, Update};

use super::round::Round;
use super::target;
use crate::namespace::retry;

impl Round<'_> {
    pub(super) async fn place_directory(&mut self, id: InodeId) -> Result<()> {
        if let Some(place) = self.items[&id].missing().pop() {
            let replaced = self.clear(&place, id).await?;
            self.forget_name(replaced, &place).await?;
            if let Some(old) = self.items[&id].stale().pop() {
                self.rename(id, &old, &place).await?;
            } else {
                let path = self.path(&place).await?;
                let made = self.on_target(move || target::make_directory(&path)).await?;
                self.record(id, |saved| (saved.names, saved.stamp) = (vec![place], Some(made))).await?;
            }
        }
        let path = self.dir_path(id).await?;
        self.on_target(move || target::make_directory(&path)).await?;
        if self.items[&id].inode.origin().is_some_and(|origin| origin.unadopted) {
            self.adopt_children(id).await?;
        }
        Ok(())
    }

    async fn adopt_children(&mut self, dir: InodeId) -> Result<()> {
        let (namespace, attachment) = (&self.write_back.namespace, self.attachment);
        let adopted = retry(|| async {
            let listing = namespace.list_loaded(dir).await?;
            let inode = namespace.inode(dir).await?;
            for (name, entry) in &listing {
                let part = inode.home()?.ok_or(Error::Conflict)?.part_for(name);
                let adopt = OriginUpdate::Adopt { attachment, name: Place { dir, name: name.clone() } };
                let still_there = Step::ExpectEntry { part, name: name.clone(), inode: entry.inode };
                namespace.transact(vec![still_there, Step::Update(entry.inode, Update::Origin(adopt))]).await?;
            }
            Ok(listing)
        });
        self.report.adopted.extend(adopted.await?.into_iter().map(|(_, entry)| entry.inode).chain([dir]));
        self.unfinished.insert(dir);
        namespace.update(dir, Update::Origin(OriginUpdate::Adopted)).await.map(drop)
    }

    /// One that holds files that the mount never saw stays.
    pub(super) async fn remove_directory(&mut self, id: InodeId) -> Result<()> {
        let Some(place) = self.items[&id].stale().pop() else { return Ok(()) };
        if !self.items[&id].names.is_empty() || self.has_saved_children(id) {
            return Err(Error::Conflict);
        }
        let path = self.path(&place).await?;
        match self.on_target(move || Ok(std::fs::remove_dir(path)?)).await {
            Ok(()) | Err(Error::Os(libc::ENOTEMPTY | libc::EEXIST | libc::ENOENT | libc::ENOTDIR)) => {
                self.forget_name(Some(id), &place).await
            }
            failed => failed,
        }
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
