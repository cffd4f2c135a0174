//! A round's work on everything but directories.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use futures_util::{StreamExt, stream};
use ifs_proto::{Error, InodeId, Nanos, NodeId, Place, Result, SavedState, Stamp};

use super::round::{Item, Round};
use super::stage::{Stage, best_writer};
use super::target;
use crate::transfer::Anchored;

/// Files being written at once, over all nodes.
const WRITERS: usize = 32;
/// The background leaves a file alone until it has been at rest this long.
const REST_NANOS: Nanos = 1_000_000_000;

impl Round<'_> {
    fn is_due(&self, item: &Item) -> bool {
        let cluster = &self.write_back.cluster;
        let is_open = item
            .inode
            .origin()
            .and_then(|origin| origin.writer)
            .is_some_and(|node| cluster.routing().view.is_live(node));
        self.flushing || !is_open && cluster.net.clock.now() - item.inode.ctime > REST_NANOS
    }

    pub(super) async fn place_files(&mut self) {
        let mut jobs = Vec::new();
        for id in self.chosen(|item| !item.inode.is_dir() && !item.names.is_empty()) {
            let item = &self.items[&id];
            if !self.is_due(item) {
                self.unfinished.extend(item.names.iter().map(|place| place.dir));
                continue;
            }
            let rewrite = item.saved.names.is_empty() || item.saved.version != item.inode.version;
            let name = target::temporary_name(id, "new");
            let path = self.plain_path(item.names[0].dir).await.map(|dir| dir.join(OsStr::from_bytes(&name)));
            jobs.push((
                id,
                best_writer(&item.inode, &self.write_back.cluster.routing()),
                path.map(|path| rewrite.then_some(path)),
            ));
        }
        let cluster = self.write_back.cluster.clone();
        let write = move |(id, writer, path): (InodeId, NodeId, Result<Option<PathBuf>>)| {
            let cluster = cluster.clone();
            // A task of its own, so that it goes on while earlier files are being given their names.
            let staged = tokio::spawn(async move {
                let Some(path) = path? else { return Ok(None) };
                Ok(Some((cluster.call(writer, &Stage { inode: id, path: path.clone().into() }).await?, path)))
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
                self.fail(id, &error).await;
            }
        }
    }

    async fn publish(&mut self, id: InodeId, staged: PathBuf, state: SavedState) -> Result<()> {
        let (stamp, staged) = (state.stamp, self.write_back.transfer.anchor(staged).await?);
        let published = self.name_staged(id, &staged, state).await;
        if let Err(error) = &published {
            // If the inode is gone, the names that it was just given have nothing to remove them later.
            for place in self.items[&id].names.iter().filter(|_| *error == Error::Stale) {
                self.unlink(place, stamp).await?;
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
            self.unlink(&place, self.items[&id].saved.stamp).await?;
        }
        self.record(id, |saved| *saved = SavedState { names, ..state }).await
    }

    /// For a file whose bytes are saved already.
    async fn move_file(&mut self, id: InodeId) -> Result<()> {
        for place in self.items[&id].missing() {
            let replaced = self.clear(&place, id).await?;
            if let Some(old) = self.items[&id].stale().pop() {
                self.rename(id, &old, &place).await?;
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
        let (path, inode, stamp) = (self.path(&item.names[0]).await?, item.inode.clone(), item.saved.stamp);
        let ctime = inode.ctime;
        let set = move || {
            target::is_ours(&path, stamp)?.then(|| target::set_attributes(&path, &inode, inode.mtime)).transpose()
        };
        // A file that has been replaced or removed from outside is left as it is.
        let stamp = self.on_target(set).await?.or(stamp);
        self.record(id, |saved| (saved.stamp, saved.ctime) = (stamp, ctime)).await
    }

    async fn unlink(&self, place: &Place, stamp: Option<Stamp>) -> Result<()> {
        let path = self.path(place).await?;
        self.on_target(move || if target::is_ours(&path, stamp)? { target::remove_file(&path) } else { Ok(()) }).await
    }

    pub(super) async fn remove_file(&mut self, id: InodeId) -> Result<()> {
        for place in self.items[&id].stale() {
            let item = &self.items[&id];
            let still_needed = !item.names.is_empty() && item.missing().len() == item.names.len();
            // A name that the mount has given to another file is replaced in one step, when that file is saved.
            let taken =
                self.write_back.namespace.lookup(place.dir, &place.name).await?.is_some_and(|entry| !entry.is_dir());
            if still_needed || taken {
                self.unfinished.insert(place.dir);
                return if self.flushing { Err(Error::Conflict) } else { Ok(()) };
            }
            self.rescue(id).await?;
            self.unlink(&place, item.saved.stamp).await?;
            self.forget_name(Some(id), &place).await?;
        }
        Ok(())
    }
}
