//! Calls on names.

use std::time::Duration;

use ifs_proto::{Body, Entry, Error, Inode, InodeId, Layout, Result, SharedInode};

use super::kernel_cache::{EntryReply, missing_ttl};
use super::{Attr, READ, SEARCH, Vfs, WRITE};
use crate::namespace::{RenameMode, Template, check_name};
use crate::runtime::clock::Instant;

/// Who makes an inode, and with what type and permissions.
#[derive(Clone, Copy)]
pub struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub umask: u32,
}

pub enum Lookup {
    Found(Attr),
    /// The kernel may remember that for this long.
    Missing {
        ttl: Duration,
    },
}

impl Vfs {
    pub async fn lookup(&self, dir: InodeId, name: &[u8]) -> Result<Attr> {
        match self.find(dir, name).await? {
            Lookup::Found(attr) => Ok(attr),
            Lookup::Missing { .. } => Err(Error::NotFound),
        }
    }

    pub async fn find(&self, dir: InodeId, name: &[u8]) -> Result<Lookup> {
        check_name(name)?;
        self.cluster
            .retry(|| async {
                let asked = Instant::now();
                let (begun, mut parent) = (self.namespace.begin_call(), self.namespace.inode(dir).await?);
                self.permit(&parent, SEARCH).await?;
                if parent.is_unlisted() {
                    parent = Box::pin(self.namespace.directory(dir, name)).await?;
                }
                let (entry, leased) = self.namespace.entry(&parent, name).await?;
                let Some(Entry { inode: id, .. }) = entry else {
                    let is_fixed = super::writable(&parent).is_err();
                    let ttl = if is_fixed { missing_ttl(asked) } else { Duration::ZERO };
                    return Ok(Lookup::Missing { ttl });
                };
                if !self.namespace.is_local(id) {
                    Box::pin(self.namespace.missed_inode(&parent, name)).await?;
                }
                let mut attr =
                    self.attr(id).await.map_err(|error| if error == Error::Stale { Error::Conflict } else { error })?;
                self.record_reply(begun, &mut attr, Some(EntryReply { dir, name, leased }));
                // A view that was kept may be behind, and catches up when the kernel asks for its attributes.
                if self.is_view_behind(&attr) {
                    attr.ttl = Duration::ZERO;
                }
                Ok(Lookup::Found(attr))
            })
            .await
    }

    /// Answers a lookup with an inode that the directory does not list.
    pub(crate) async fn find_hidden(&self, dir: InodeId, name: &[u8], id: InodeId) -> Result<Lookup> {
        let mut attr = Attr { leased: false, ..self.attr(id).await? };
        self.record_reply(self.namespace.begin_call(), &mut attr, Some(EntryReply { dir, name, leased: false }));
        Ok(Lookup::Found(attr))
    }

    pub(super) async fn may_change(&self, id: InodeId) -> Result<()> {
        let (dir, routing) = (self.namespace.inode(id).await?, self.cluster.routing());
        if dir.home()?.is_some_and(|home| !home.shards.is_empty() || !routing.serves(home.head.slot())) {
            self.kernel_inodes.of(id).shared.insert(id, Instant::now());
        }
        if self.access.is_enforced() {
            super::writable(&dir)?;
            self.permit(&dir, WRITE | SEARCH).await?;
        }
        Ok(())
    }

    /// In someone else's sticky directory, as an attached one may be, a user can take away only their own names.
    async fn may_take_away(&self, id: InodeId, name: &[u8]) -> Result<()> {
        self.may_change(id).await?;
        if !self.access.is_enforced() {
            return Ok(());
        }
        let dir = self.namespace.inode(id).await?;
        if dir.mode & libc::S_ISVTX != 0
            && dir.uid != self.access.uid
            && let Some(entry) = Box::pin(self.namespace.lookup(id, name)).await?
            && self.namespace.inode(entry.inode).await?.uid != self.access.uid
        {
            return Err(Error::NotPermitted);
        }
        Ok(())
    }

    pub(super) fn template(&self, creator: Creator, body: Body) -> Template {
        let inode = Inode::new(creator.mode, creator.uid, creator.gid, body, self.cluster.net.clock.now());
        Template { inode, umask: creator.umask, writer: None, keeps_bytes: false }
    }

    pub(super) async fn make<T>(
        &self,
        dir: InodeId,
        name: &[u8],
        template: &Template,
        announce: impl Fn(InodeId) -> T,
    ) -> Result<(Attr, SharedInode, T)> {
        self.may_change(dir).await?;
        let begun = self.namespace.begin_call();
        let (id, inode, announced) = self.namespace.make(dir, name, template, announce).await?;
        let leased = self.namespace.is_local(id);
        let mut attr = Attr::of(id, &inode, leased);
        self.record_reply(begun, &mut attr, Some(EntryReply { dir, name, leased }));
        Ok((attr, inode, announced))
    }

    /// Makes anything but a symbolic link, by the type in `creator.mode`.
    pub async fn mknod(&self, dir: InodeId, name: &[u8], creator: Creator, device: u32) -> Result<Attr> {
        let body = match creator.mode & libc::S_IFMT {
            libc::S_IFREG => Body::File(Layout::default()),
            libc::S_IFDIR => Body::Directory { parent: dir, home: None },
            _ => Body::Special { device },
        };
        Ok(self.make(dir, name, &self.template(creator, body), drop).await?.0)
    }

    pub async fn symlink(&self, dir: InodeId, name: &[u8], creator: Creator, target: &[u8]) -> Result<Attr> {
        Ok(self.make(dir, name, &self.template(creator, Body::Symlink(target.into())), drop).await?.0)
    }

    pub async fn readlink(&self, id: InodeId) -> Result<Box<[u8]>> {
        let inode = self.namespace.inode(id).await?;
        let Body::Symlink(text) = &inode.body else { return Err(Error::Invalid) };
        match self.attached().filter(|_| inode.origin().is_some()) {
            Some(attached) => attached.link_text(&inode, text).await,
            None => Ok(text.clone()),
        }
    }

    pub async fn link(&self, id: InodeId, dir: InodeId, name: &[u8]) -> Result<Attr> {
        self.may_change(dir).await?;
        // Linux lets a user link another's file only if they can read and write it, so write-back could not do more.
        let inode = self.namespace.inode(id).await?;
        if self.access.is_enforced() && inode.uid != self.access.uid {
            inode.layout().and(self.permit(&inode, READ | WRITE).await).map_err(|_| Error::NotPermitted)?;
        }
        self.namespace.link(id, dir, name).await?;
        let mut attr = Attr { leased: false, ..self.attr(id).await? };
        // The kernel looks the new name up before it uses it.
        self.record_reply(self.namespace.begin_call(), &mut attr, Some(EntryReply { dir, name: b"", leased: false }));
        Ok(attr)
    }

    pub async fn remove(&self, dir: InodeId, name: &[u8], is_dir: bool) -> Result<()> {
        self.may_take_away(dir, name).await?;
        self.namespace.remove(dir, name, is_dir).await
    }

    pub async fn rename(&self, from: (InodeId, &[u8]), to: (InodeId, &[u8]), mode: RenameMode) -> Result<()> {
        self.move_name(from, to, mode).await.map(drop)
    }

    /// Renames, and gives what the two names lead to afterwards.
    pub(crate) async fn move_name(
        &self,
        from: (InodeId, &[u8]),
        to: (InodeId, &[u8]),
        mode: RenameMode,
    ) -> Result<(Option<Entry>, Entry)> {
        self.may_take_away(from.0, from.1).await?;
        self.may_take_away(to.0, to.1).await?;
        if self.access.is_enforced()
            && from.0 != to.0
            && let Some(moved) = self.namespace.lookup(from.0, from.1).await?.filter(Entry::is_dir)
        {
            self.permit(&*self.namespace.inode(moved.inode).await?, WRITE).await?;
        }
        let (back, moved) = self.namespace.rename(from, to, mode).await?;
        back.into_iter()
            .for_each(|back| self.kernel_inodes.of(back.inode).note_name(back.inode, from.0, from.1, false));
        self.kernel_inodes.of(moved.inode).note_name(moved.inode, to.0, to.1, false);
        Ok((back, moved))
    }
}
