//! Records what the kernel has cached, and makes it drop what other nodes change.
//!
//! The kernel caches a name or attributes only under a lease, for at most [`KERNEL_TTL`] and never past the membership
//! lease. It caches that a name is missing only in a read-only attached folder, where nothing but a refresh makes names,
//! and that waits for the time to run out. A recall leaves a file's pages alone, since dropping them would wait behind
//! reads. They are dropped when the file is next opened or locked.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use ifs_proto::{Error, InodeId, Leased, Name, Result, SharedInode};
use smallvec::SmallVec;

use super::Vfs;
use super::kernel_inodes::{KernelInode, KnownName};
use super::open_file::Pages;
use crate::namespace::{Bucket, KERNEL_TTL, KernelView, Sequence};
use crate::runtime::Job;
use crate::runtime::clock::{Instant, sleep, timeout_at};
use crate::transfer::Ahead;

const STALLED_AFTER: Duration = Duration::from_millis(30);
/// A call that changes a directory holds its lock while it waits for other nodes, whose own calls may be waiting for a
/// name to be dropped here. Only that name's timeout ends such a circle, so names are kept this briefly in a directory
/// that this node has been changing at another.
const SHARED_NAME_TTL: Duration = Duration::from_millis(100);
/// The kernel rounds timeouts up to its timer tick.
const SLACK: Duration = Duration::from_millis(30);

/// How long the kernel may keep that a read-only directory lacks a name, which was still so at `asked`.
pub fn missing_ttl(asked: Instant) -> Duration {
    KERNEL_TTL.saturating_sub(asked.elapsed() + 2 * SLACK)
}

/// Notifications to the kernel, which name a file by [`super::Attr::number`]. Dropping pages or names begins at
/// once, and may take long.
pub trait Kernel: Send + Sync {
    fn is_mounted(&self) -> bool;
    /// Drops the inode's attributes, and returns whether the kernel had the inode.
    fn drop_attributes(&self, inode: InodeId) -> bool;
    /// Makes the size that the kernel has for the file at least this.
    fn raise_size(&self, inode: InodeId, size: u64, last_byte: u8) -> Job<()>;
    /// Drops pages from `offset` on, to the end if `len` is 0. Dirty pages are written back first.
    fn drop_pages(&self, inode: InodeId, offset: u64, len: u64) -> Job<()>;
    fn drop_names(&self, names: Vec<(InodeId, Name)>) -> Job<()>;
}

/// A name that a reply gives the kernel.
pub struct EntryReply<'a> {
    pub dir: InodeId,
    pub name: &'a [u8],
    /// Whether this node will be told when it changes.
    pub leased: bool,
}

impl Vfs {
    /// The path from the top of the pool by which the kernel knows this name. Another node may have moved it since.
    pub(crate) fn path_in(&self, dir: InodeId, name: &[u8]) -> Option<PathBuf> {
        self.kernel_inodes.path_in(dir, name)
    }

    /// The paths by which a program may have come to the inode, the likeliest first. `None` if they are not all known.
    pub(crate) fn paths_of(&self, id: InodeId) -> Option<SmallVec<[PathBuf; 1]>> {
        if id == InodeId::ROOT {
            return Some(SmallVec::from_buf([PathBuf::new()]));
        }
        self.kernel_inodes.paths_of(id)
    }

    fn instant(&self, centiseconds: u32) -> Instant {
        self.started + Duration::from_millis(10 * u64::from(centiseconds))
    }

    /// Notes what the kernel is about to be told, and sets how long it may keep that. A recall that came after `begun`
    /// may have missed this reply, which then must not be kept at all.
    pub(super) fn record_reply(&self, begun: Sequence, attr: &mut super::Attr, entry_reply: Option<EntryReply>) {
        let (routing, now) = (self.cluster.routing(), self.started.elapsed());
        let ttl = if routing.may_cache() {
            KERNEL_TTL.min(self.cluster.lease_left().saturating_sub(SLACK))
        } else {
            Duration::ZERO
        };
        let expiry = |ttl: Duration| ((now + ttl + SLACK).as_millis() / 10) as u32;
        let until = expiry(ttl);
        let unchanged = |bucket| self.namespace.unchanged_since(bucket, begun);
        let longest = entry_reply.as_ref().map_or(ttl, |entry| match self.kernel_inodes.of(entry.dir) {
            shard if shard.contended.contains_key(&entry.dir) => Duration::ZERO,
            shard if shard.shared.contains_key(&entry.dir) => ttl.min(SHARED_NAME_TTL),
            _ => ttl,
        });
        // This comes before the checks, so that a recall which they miss finds it.
        self.kernel_inodes.cached_until.fetch_max(until, SeqCst);
        let mut shard = self.kernel_inodes.of(attr.id);
        attr.ttl = if attr.leased && unchanged(Bucket::inode(attr.id)) { ttl } else { Duration::ZERO };
        if let Some(EntryReply { dir, name, leased }) = entry_reply {
            // Only lookups show that a task uses a FIFO or socket, and by which of several names it opens a file.
            let is_channel = [libc::S_IFIFO, libc::S_IFSOCK].contains(&(attr.mode & libc::S_IFMT));
            let has_view = self.buffers_writes() && attr.mode & libc::S_IFMT == libc::S_IFREG;
            let is_watched = is_channel || has_view || shard.other_names.contains_key(&attr.id);
            let keeps = leased && !is_watched && unchanged(Bucket::name(dir, name)) && !longest.is_zero();
            attr.name_ttl = if keeps { longest } else { Duration::ZERO };
            let known = shard.known.entry(attr.id).or_insert(KernelInode {
                pages: Pages::NONE,
                cached_until: 0,
                named_until: 0,
                lookups: 0,
                was_recalled: false,
                name: KnownName::default(),
            });
            known.lookups = known.lookups.wrapping_add(1);
            known.named_until = known.named_until.max(if keeps { expiry(attr.name_ttl) } else { 0 });
            shard.note_name(attr.id, dir, name, attr.links > 1 && attr.mode & libc::S_IFMT != libc::S_IFDIR);
            if attr.mode & libc::S_IFMT != libc::S_IFREG {
                shard.special.insert(attr.id);
            }
            self.choose_view(&mut shard, attr);
        }
        shard.known.get_mut(&attr.id).into_iter().for_each(|known| known.cached_until = known.cached_until.max(until));
    }

    pub fn forget(&self, number: InodeId, lookups: u64) {
        let id = self.inode_for(number.0);
        let mut shard = self.kernel_inodes.of(id);
        self.views.as_ref().inspect(|views| views.lock().forget(number, lookups));
        let Some(known) = shard.known.get_mut(&id) else { return };
        known.lookups = known.lookups.wrapping_sub(lookups as u32);
        if known.lookups == 0 {
            shard.known.remove(&id);
            shard.special.remove(&id);
            shard.other_names.remove(&id);
        }
    }

    /// Returns when what the kernel has cached of the inode expires, if it has anything.
    fn inode_cached_until(&self, id: InodeId) -> Option<Instant> {
        let until = if id == InodeId::ROOT {
            Some(self.kernel_inodes.cached_until.load(SeqCst))
        } else {
            self.kernel_inodes.of(id).known.get(&id).map(|known| known.cached_until)
        };
        until.map(|until| self.instant(until))
    }

    /// Repeats the notification while the kernel does not know the inode, because a reply that gives it may still be on
    /// its way.
    async fn drop_attributes(&self, kernel: &dyn Kernel, id: InodeId) {
        self.kernel_inodes.of(id).known.entry(id).and_modify(|known| known.was_recalled = true);
        while self.inode_cached_until(id).is_some_and(|until| Instant::now() < until)
            && !kernel.drop_attributes(self.number_of(id))
        {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Dropping a name waits for its directory's lock, whose holder may be waiting for another node that is waiting for
    /// this one. So this ends at the notification or at the name's timeout, whichever is first.
    async fn drop_names(&self, kernel: &dyn Kernel, names: Vec<(InodeId, Name)>, until: Instant) {
        let dirs: Vec<_> = names.iter().map(|name| name.0).collect();
        let mut dropped = kernel.drop_names(names);
        let stalled = until.min(Instant::now() + STALLED_AFTER);
        if timeout_at(stalled, &mut dropped).await.is_err() && stalled < until {
            dirs.into_iter().for_each(|dir| _ = self.kernel_inodes.of(dir).contended.insert(dir, Instant::now()));
            let _ = timeout_at(until, dropped).await;
        }
    }

    /// Brings the kernel's pages of an open file up to date, if another node has changed it since they were read.
    pub(super) async fn refresh_pages(self: &Arc<Self>, id: InodeId, inode: &SharedInode) -> Result<()> {
        if self.buffers_writes() {
            return Box::pin(self.catch_up(id)).await;
        }
        let (pages, current) = (self.kernel_inodes.of(id).pages(id), Pages::of(inode.version));
        if ![Pages::NONE, current].contains(&pages) {
            self.drop_pages(id, 0, 0).await;
        }
        self.confirm_size(id, inode).await;
        if pages != Pages::NONE {
            self.kernel_inodes.of(id).set_pages(id, current);
        }
        Ok(())
    }

    /// A read ends at the size that the kernel has. It asks for that first, but throws the answer away if yet another
    /// change comes meanwhile, and would then miss bytes that were there at the open. No page of an earlier version
    /// may be in use, since the one that held the end has zeros after it.
    pub(super) async fn confirm_size(&self, id: InodeId, inode: &SharedInode) {
        let is_doubtful = |known: &KernelInode| known.was_recalled && known.pages != Pages::of(inode.version);
        if self.kernel_inodes.of(id).known.get(&id).is_some_and(is_doubtful) {
            // If the last byte cannot be read, the reader will find that out.
            let _ = Box::pin(self.raise_size(id, inode)).await;
        }
    }

    pub(super) async fn raise_size(&self, id: InodeId, inode: &SharedInode) -> Result<()> {
        let (Some(kernel), Some(last)) = (self.kernel.get(), inode.size.checked_sub(1)) else { return Ok(()) };
        let mut pieces = Vec::new();
        self.transfer.read(id, inode, last..inode.size, &Ahead::default(), &mut pieces).await?;
        let last_byte = pieces.concat().pop().ok_or(Error::Lost)?;
        kernel.raise_size(self.number_of(id), inode.size, last_byte).await
    }

    /// Starts dropping the pages at once, whether or not the caller waits for it.
    pub(super) fn drop_pages(&self, id: InodeId, offset: u64, len: u64) -> impl Future<Output = ()> + use<> {
        OptionFuture::from(self.kernel.get().map(|kernel| kernel.drop_pages(self.number_of(id), offset, len))).map(drop)
    }
}

impl KernelView for Vfs {
    /// A file that has just been looked up counts as in use, because it may be opened next, after it has been replaced.
    fn in_use(&self, inode: InodeId) -> bool {
        self.is_open_or_special(inode)
            || self.inode_cached_until(inode).is_some_and(|until| Instant::now() < until + KERNEL_TTL)
    }

    fn is_open_or_special(&self, inode: InodeId) -> bool {
        let shard = self.kernel_inodes.of(inode);
        shard.open.contains_key(&inode) || shard.special.contains(&inode)
    }

    fn open_inodes(&self) -> Vec<InodeId> {
        self.kernel_inodes.shards().flat_map(|shard| Vec::from_iter(shard.open.keys().copied())).collect()
    }

    fn invalidate<'a>(&'a self, keys: &'a [Leased]) -> BoxFuture<'a, ()> {
        async move {
            let Some(kernel) = self.kernel.get() else { return };
            let (mut names, mut until) = (Vec::new(), self.started);
            for key in keys {
                match key {
                    Leased::Inode(id) => self.drop_attributes(&**kernel, *id).await,
                    Leased::Part(part) => self.drop_attributes(&**kernel, part.dir).await,
                    Leased::Entry(part, name, id) => {
                        let trusted = self.kernel_inodes.of(*id).known.get(id).map(|known| known.named_until);
                        let Some(trusted) = trusted else { continue };
                        until = until.max(self.instant(trusted));
                        names.push((part.dir, name.clone()));
                    }
                }
            }
            if !names.is_empty() {
                self.drop_names(&**kernel, names, until).await;
            }
        }
        .boxed()
    }

    fn cached_until(&self) -> Instant {
        self.instant(self.kernel_inodes.cached_until.load(SeqCst))
    }
}
