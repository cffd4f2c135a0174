//! Calls on names and directories.

use std::sync::Arc;

use ifs_proto::{Body, Entry, Error, Inode, InodeId, Layout, Name, Result, SharedInode};

use super::kernel::Naming;
use super::{Attr, READ, SEARCH, Vfs, WRITE};
use crate::namespace::{RenameMode, check_name, retry};

/// Who makes an inode, and with what type and permissions.
#[derive(Clone, Copy)]
pub struct Maker {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

/// A directory as it was at one moment, so that changes during a listing neither skip nor repeat other names.
pub type Listing = Arc<Vec<(Name, Entry)>>;

impl Vfs {
    pub async fn lookup(&self, dir: InodeId, name: &[u8]) -> Result<Attr> {
        check_name(name)?;
        retry(|| async {
            let (begun, parent) = (self.namespace.tick(), self.namespace.directory(dir).await?);
            self.access.check(&parent, SEARCH)?;
            let (entry, watched) = self.namespace.entry(&parent, name).await?;
            let id = entry.ok_or(Error::NotFound)?.inode;
            if !self.namespace.is_near(id) {
                Box::pin(self.namespace.missed_inode(&parent, name)).await?;
            }
            let mut attr =
                self.attr(id).await.map_err(|error| if error == Error::Stale { Error::Conflict } else { error })?;
            self.vouch(begun, &mut attr, Some(Naming { dir, name, watched }));
            Ok(attr)
        })
        .await
    }

    pub(super) async fn may_change(&self, dir: InodeId) -> Result<()> {
        if self.access.is_enforced() {
            let dir = self.namespace.inode(dir).await?;
            super::writable(&dir)?;
            self.access.check(&dir, WRITE | SEARCH)?;
        }
        Ok(())
    }

    pub(super) fn template(&self, maker: Maker, body: Body) -> Inode {
        Inode::new(maker.mode, maker.uid, maker.gid, body, self.cluster.net.clock.now())
    }

    pub(super) async fn make<T>(
        &self,
        dir: InodeId,
        name: &[u8],
        template: &Inode,
        announce: impl Fn(InodeId) -> T,
    ) -> Result<(Attr, SharedInode, T)> {
        self.may_change(dir).await?;
        let begun = self.namespace.tick();
        let (id, inode, announced) = self.namespace.make(dir, name, template, announce).await?;
        let watched = self.namespace.is_near(id);
        let mut attr = Attr::of(id, &inode, watched);
        self.vouch(begun, &mut attr, Some(Naming { dir, name, watched }));
        Ok((attr, inode, announced))
    }

    /// Anything but a symbolic link, by the type in `maker.mode`.
    pub async fn mknod(&self, dir: InodeId, name: &[u8], maker: Maker, device: u32) -> Result<Attr> {
        let body = match maker.mode & libc::S_IFMT {
            libc::S_IFREG => Body::File(Layout::default()),
            libc::S_IFDIR => Body::Directory { parent: dir, home: None },
            _ => Body::Special { device },
        };
        Ok(self.make(dir, name, &self.template(maker, body), drop).await?.0)
    }

    pub async fn symlink(&self, dir: InodeId, name: &[u8], maker: Maker, target: &[u8]) -> Result<Attr> {
        Ok(self.make(dir, name, &self.template(maker, Body::Symlink(target.into())), drop).await?.0)
    }

    pub async fn readlink(&self, id: InodeId) -> Result<Box<[u8]>> {
        if let Body::Symlink(target) = &self.namespace.inode(id).await?.body {
            Ok(target.clone())
        } else {
            Err(Error::Invalid)
        }
    }

    pub async fn link(&self, id: InodeId, dir: InodeId, name: &[u8]) -> Result<Attr> {
        self.may_change(dir).await?;
        self.namespace.link(id, dir, name).await?;
        let mut attr = Attr { watched: false, ..self.attr(id).await? };
        self.vouch(self.namespace.tick(), &mut attr, Some(Naming { dir, name, watched: false }));
        Ok(attr)
    }

    pub async fn remove(&self, dir: InodeId, name: &[u8], is_dir: bool) -> Result<()> {
        self.may_change(dir).await?;
        self.namespace.remove(dir, name, is_dir).await
    }

    pub async fn rename(&self, from: (InodeId, &[u8]), to: (InodeId, &[u8]), mode: RenameMode) -> Result<()> {
        self.may_change(from.0).await?;
        self.may_change(to.0).await?;
        if self.access.is_enforced()
            && from.0 != to.0
            && let Some(moved) = self.namespace.lookup(from.0, from.1).await?.filter(Entry::is_dir)
        {
            self.access.check(&*self.namespace.inode(moved.inode).await?, WRITE)?;
        }
        self.namespace.rename(from, to, mode).await
    }

    pub async fn opendir(&self, id: InodeId) -> Result<()> {
        self.access.check(&*self.namespace.inode(id).await?, READ)
    }

    /// With `.` and `..` first.
    pub async fn list(&self, id: InodeId) -> Result<Listing> {
        let parent = self.namespace.inode(id).await?.parent()?;
        let dots = [(".", id), ("..", parent)]
            .map(|(name, inode)| (name.as_bytes().into(), Entry { inode, kind: libc::S_IFDIR }));
        let mut listing = self.namespace.list(id).await?;
        listing.splice(0..0, dots);
        Ok(Arc::new(listing))
    }
}
