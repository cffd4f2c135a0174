//! A round's work on everything but directories.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use futures_util::{StreamExt, stream};
use ifs_proto::{Error, InodeId, NodeId, Place, Result, SavedState};

use super::round::{Item, Round};
use super::stage::{Stage, best_writer};
use super::target::{self, Expected};
use crate::transfer::Anchored;

/// Files being written at once, over all nodes.
const WRITERS: usize = 32;

fn needs_bytes(item: &Item) -> bool {
    item.saved.names.is_empty() || item.saved.version != item.inode.version
}

impl Round<'_> {
    /// Keeps later removals waiting for a file that stays unsaved.
    fn hold_removals(&mut self, id: InodeId) {
        let inode = &self.items[&id].inode;
        // A version is the time of the last write.
        let written = if inode.version == 0 { inode.ctime } else { inode.version.cast_signed() };
        self.unsaved_since = self.unsaved_since.min(written);
    }

    pub(super) async fn place_files(&mut self) {
        let mut jobs = Vec::new();
        for id in self.chosen(|item| !item.inode.is_dir() && !item.names.is_empty()) {
            let item = &self.items[&id];
            let (is_open, rewrite) = (self.write_back.is_being_written(&item.inode), needs_bytes(item));
            if self.flush.is_none() && (is_open || !self.is_settled(id)) {
                self.unfinished.extend(item.names.iter().map(|place| place.dir));
                if rewrite && !is_open {
                    self.hold_removals(id);
                }
                continue;
            }
            let name = target::temporary_name(id, "new");
            let path = self.plain_path(item.names[0].dir).await.map(|dir| dir.join(OsStr::from_bytes(&name)));
            jobs.push((
                id,
                best_writer(&item.inode, &self.write_back.cluster.routing()),
                path.map(|path| rewrite.then_some(path)),
            ));
        }
        let (cluster, root) = (self.write_back.cluster.clone(), self.attachment.root);
        let write = move |(id, writer, path): (InodeId, NodeId, Result<Option<PathBuf>>)| {
            let cluster = cluster.clone();
            // A task of its own, so that it goes on while earlier files are being given their names.
            let staged = tokio::spawn(async move {
                let Some(path) = path? else { return Ok(None) };
                Ok(Some((cluster.call(writer, &Stage { root, inode: id, path: path.clone().into() }).await?, path)))
            });
            async move { (id, staged.await.unwrap_or(Err(Error::Interrupted))) }
        };
        let mut staged = stream::iter(jobs).map(write).buffered(WRITERS);
        while let Some((id, staged)) = staged.next().await {
            let placed = match staged {
                Ok(Some((state, path))) => self.publish(id, path, state).await,
                Ok(None) => self.move_file(id).await,
                Err(error) => Err(error),
            };
            if let Err(error) = placed {
                // Removing files is how a full target gets room.
                let is_full = matches!(error, Error::Os(libc::ENOSPC | libc::EDQUOT));
                self.report.target_full |= is_full;
                if needs_bytes(&self.items[&id]) && !is_full && error != Error::Stale {
                    self.hold_removals(id);
                }
                self.fail(id, &error).await;
            }
        }
    }

    async fn publish(&mut self, id: InodeId, staged: PathBuf, state: SavedState) -> Result<()> {
        let expected = Expected { stamp: state.stamp, is_dir: false, next_mtime: None };
        let staged = self.write_back.transfer.anchor(self.attachment.root, staged).await?;
        let published = self.name_staged(id, &staged, state).await;
        if let Err(error) = &published {
            // If the inode is gone, the names that it was just given have nothing to remove them later.
            for place in self.items[&id].names.iter().filter(|_| *error == Error::Stale) {
                self.unlink(place, expected).await?;
            }
            self.on_target(move || target::remove_file(&staged)).await?;
        }
        published
    }

    /// Gives the staged file all the inode's names, and removes those that it has given up.
    async fn name_staged(&mut self, id: InodeId, staged: &Anchored, state: SavedState) -> Result<()> {
        let names = self.items[&id].names.clone();
        for (at, place) in names.iter().enumerate().rev() {
            let replaced = self.clear(place, id).await?;
            let (staged, to) = (staged.clone(), self.path(place).await?);
            self.on_target(
                move || if at == 0 { Ok(std::fs::rename(staged, to)?) } else { target::link(id, &staged, &to) },
            )
            .await?;
            self.touched.insert(place.dir);
            self.forget_name(replaced, place).await?;
        }
        for place in self.items[&id].stale() {
            self.unlink(&place, self.items[&id].expected()).await?;
        }
        self.record(id, |saved| *saved = SavedState { names, ..state }).await
    }

    /// For a file whose bytes are saved already.
    async fn move_file(&mut self, id: InodeId) -> Result<()> {
        for place in self.items[&id].missing() {
            let replaced = self.clear(&place, id).await?;
            if let Some(old) = self.items[&id].stale().pop() {
                if !self.rename(id, &old, &place).await? {
                    return Err(Error::Conflict);
                }
            } else {
                let (from, to) = (
                    self.path(self.items[&id].saved.names.first().ok_or(Error::Conflict)?).await?,
                    self.path(&place).await?,
                );
                self.on_target(move || target::link(id, &from, &to)).await?;
                self.record(id, |saved| saved.names.push(place.clone())).await?;
            }
            self.forget_name(replaced, &place).await?;
        }
        let item = &self.items[&id];
        let (path, inode, expected) = (self.path(&item.names[0]).await?, item.inode.clone(), item.expected());
        let ctime = inode.ctime;
        let set =
            move || expected.is_at(&path)?.then(|| target::set_attributes(&path, &inode, inode.mtime)).transpose();
        // A file that has been replaced or removed from outside is left as it is.
        let stamp = self.on_target(set).await?.or(expected.stamp);
        self.record(id, |saved| (saved.stamp, saved.ctime) = (stamp, ctime)).await
    }

    async fn unlink(&self, place: &Place, expected: Expected) -> Result<()> {
        let path = self.path(place).await?;
        self.on_target(move || if expected.is_at(&path)? { target::remove_file(&path) } else { Ok(()) }).await
    }

    pub(super) async fn remove_file(&mut self, id: InodeId) -> Result<()> {
        for place in self.items[&id].stale() {
            let item = &self.items[&id];
            let still_needed = !item.names.is_empty() && item.missing().len() == item.names.len();
            // A name that the mount has given to another file is replaced in one step, when that file is saved.
            let namespace = &self.write_back.namespace;
            let heir = namespace.lookup(place.dir, &place.name).await?.filter(|entry| !entry.is_dir());
            let replaced = match heir.filter(|heir| heir.inode != id) {
                Some(heir) => {
                    let heir = namespace.inode(heir.inode).await.ok();
                    heir.is_some_and(|heir| heir.origin().is_some_and(|origin| origin.saved.names.contains(&place)))
                }
                None => false,
            };
            if !replaced {
                if still_needed || heir.is_some() || !self.may_remove(id) {
                    self.unfinished.insert(place.dir);
                    return self.postpone();
                }
                self.rescue(id).await?;
                self.unlink(&place, self.items[&id].expected()).await?;
            }
            self.forget_name(Some(id), &place).await?;
        }
        Ok(())
    }
}
