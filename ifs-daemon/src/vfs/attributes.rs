//! Reads and changes attributes, as for `stat` and `chmod`, and reports the pool's space.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use ifs_proto::limits::MAX_FILE_BYTES;
use ifs_proto::{Attributes, Body, Error, Inode, InodeId, Nanos, Result, SharedInode, Step, Update};

use super::Vfs;
use super::open_file::{Pages, Unpublished};
use super::views::Resize;
use crate::namespace::KERNEL_TTL;
use crate::runtime::clock::sleep;

#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub id: InodeId,
    /// What the kernel is to call it. That is `id`, unless it buffers writes.
    pub number: InodeId,
    pub(super) version: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub device: u32,
    pub size: u64,
    pub data_bytes: u64,
    pub atime: Nanos,
    pub mtime: Nanos,
    pub ctime: Nanos,
    /// How long the kernel may keep these, and the name that led to them.
    pub ttl: Duration,
    pub name_ttl: Duration,
    pub(super) leased: bool,
}

/// Stands for the present in [`Attributes`], which only the pool's clock knows.
pub const NOW: Nanos = Nanos::MIN;

pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub inodes: u64,
}

impl Attr {
    pub(super) fn of(id: InodeId, inode: &Inode, leased: bool) -> Self {
        let &Inode { mode, uid, gid, links, size, atime, mtime, ctime, version, .. } = inode;
        let device = if let Body::Special { device } = inode.body { device } else { 0 };
        let other_links = inode.origin().map_or(0, |origin| origin.saved.other_links);
        let (links, size) = if inode.is_dir() { (2 * links, 4096) } else { (links + other_links, size) };
        let (data_bytes, ttl) = (inode.layout().map_or(0, |layout| layout.data_bytes()), Duration::ZERO);
        Self {
            id,
            number: id,
            version,
            mode,
            uid,
            gid,
            links,
            device,
            size,
            data_bytes,
            atime,
            mtime,
            ctime,
            ttl,
            name_ttl: ttl,
            leased,
        }
    }
}

impl Unpublished {
    pub fn show(&self, inode: &Inode, attr: &mut Attr) {
        attr.size = self.size(inode);
        attr.data_bytes = attr.size.min(attr.data_bytes + self.buffer.stored_bytes());
        attr.ctime = attr.ctime.max(self.written);
        if self.written > inode.mtime_set {
            attr.mtime = self.written;
        }
    }
}

impl Vfs {
    /// Returns the attributes as this node sees them: with its unpublished writes, and with a directory's times from
    /// its head part.
    pub async fn attr(&self, id: InodeId) -> Result<Attr> {
        let file = self.open_file(id);
        let unpublished = match &file {
            Some(file) => Some(file.unpublished.lock().await),
            None => None,
        };
        let unpublished = unpublished.as_deref().and_then(Option::as_ref);
        self.cluster
            .retry(|| async {
                let (inode, leased) = self.namespace.inode_and_lease(id).await?;
                let mut attr = Attr::of(id, &inode, leased);
                unpublished.into_iter().for_each(|unpublished| unpublished.show(&inode, &mut attr));
                if let Ok(Some(home)) = inode.home() {
                    let (head, leased) = self.namespace.head(home.head, !home.shards.is_empty()).await?;
                    (attr.mtime, attr.ctime, attr.leased) =
                        (head.mtime, head.ctime.max(inode.ctime), attr.leased && leased);
                    attr.links = u32::try_from(head.subdirs).unwrap_or(u32::MAX).saturating_add(2);
                }
                // As on other file systems, 1 says that the subdirectories have not been counted.
                if inode.home().is_ok_and(|home| home.is_some_and(|home| !home.shards.is_empty()))
                    || inode.is_unlisted()
                {
                    attr.links = 1;
                }
                Ok(attr)
            })
            .await
    }

    pub async fn getattr(self: &Arc<Self>, id: InodeId) -> Result<Attr> {
        let begun = self.namespace.begin_call();
        if self.buffers_writes() {
            Box::pin(self.catch_up(id)).await.map_err(|error| self.after_catching_up(id, error))?;
        }
        let mut attr = self.attr(id).await?;
        self.record_reply(begun, &mut attr, None);
        Ok(attr)
    }

    /// Changes attributes. The reply must not be cached, because the kernel applies it even if a newer invalidation has
    /// overtaken it.
    pub async fn setattr(&self, id: InodeId, mut set: Attributes, by_handle: bool) -> Result<Attr> {
        let inode = self.namespace.inode(id).await?;
        let touch = [set.atime, set.mtime].iter().flatten().all(|&time| time == NOW);
        let touches_others = touch && set.atime.or(set.mtime).is_some() && inode.uid != self.access.uid;
        if if set.size.is_some() { !by_handle } else { touches_others } {
            self.permit(&inode, super::WRITE).await?;
        }
        self.access.check_change(&inode, &mut set, touch)?;
        if set.size.is_some_and(|size| size > MAX_FILE_BYTES) {
            return Err(Error::TooBig);
        }
        if let Some(file) = self.open_file(id).filter(|_| set.size.is_some() || set.mtime.is_some()) {
            file.resizes.fetch_add(set.size.is_some().into(), std::sync::atomic::Ordering::SeqCst);
            self.publish(&file).await?;
        }
        let now = self.cluster.net.clock.now();
        [&mut set.atime, &mut set.mtime]
            .into_iter()
            .flatten()
            .filter(|time| **time == NOW)
            .for_each(|time| *time = now);
        match set.mtime.filter(|_| inode.is_dir()) {
            Some(mtime) => self.cluster.retry(|| self.set_directory_time(id, set, mtime)).await?,
            None => drop(self.change(id, Update::Attributes(set)).await?),
        }
        // Kernels walk cached names without asking, so closing a directory takes effect when those have run out.
        if self.access.is_enforced()
            && inode.is_dir()
            && set.mode.is_some_and(|mode| inode.mode & !mode & libc::S_IXUSR != 0)
        {
            sleep(KERNEL_TTL + KERNEL_TTL / 20).await;
        }
        self.attr(id).await
    }

    async fn set_directory_time(&self, id: InodeId, set: Attributes, mtime: Nanos) -> Result<()> {
        let home = self.namespace.inode(id).await?.home()?.cloned().map(Box::new);
        let mut steps = vec![Step::Update(id, Update::Attributes(set))];
        steps.extend(home.map(|home| Step::TouchPart { part: home.head, mtime, by_hand: true }));
        self.namespace.transact(steps).await.map(drop)
    }

    /// Sends the owner an update that the kernel's pages reflect already, and keeps them if they were current before it.
    pub(super) async fn change(&self, id: InodeId, update: Update) -> Result<SharedInode> {
        let file = self.views.as_ref().and_then(|_| self.open_file(id));
        let _turn = OptionFuture::from(file.as_ref().map(|file| file.changing.lock())).await;
        let resize = Resize::of(&update);
        let found = self.namespace.transact(vec![Step::Update(id, update)]).await?;
        let Some((inode, earlier)) = found.inode(id).zip(found.earlier_version) else {
            return self.namespace.inode(id).await;
        };
        if inode.version != earlier {
            self.follow_own_change(id, resize, earlier, inode);
            self.transfer.compact(id, inode);
            self.follower.get().and_then(Weak::upgrade).inspect(|it| it.changed(id, earlier, inode.version));
        }
        let mut shard = self.kernel_inodes.of(id);
        if shard.pages(id) == Pages::of(earlier) {
            shard.set_pages(id, Pages::of(inode.version));
        }
        Ok(inode.clone())
    }

    pub async fn check_access(&self, id: InodeId, wanted: u32) -> Result<()> {
        let inode = self.namespace.inode(id).await?;
        if wanted & super::WRITE != 0 {
            super::writable(&inode)?;
        }
        self.permit(&inode, wanted).await
    }

    pub fn space(&self) -> Space {
        let usage = *self.cluster.usage.lock();
        let total_bytes: u64 = self.cluster.routing().view.up().map(|member| member.profile.capacity_bytes).sum();
        let used_bytes = usage.others.used_bytes + self.transfer.store.used_bytes();
        Space {
            total_bytes,
            free_bytes: total_bytes.saturating_sub(used_bytes),
            inodes: (usage.own + usage.others).inodes,
        }
    }
}
