//! Records what the kernel has cached, and makes it drop what other nodes change.
//!
//! The kernel caches a name or attributes only under a lease, for at most [`KERNEL_TTL`] and never past the membership
//! lease. It caches that a name is missing only in a read-only attached folder, where nothing but a refresh makes names,
//! and that waits for the time to run out. A recall leaves a file's pages alone, since dropping them would wait behind
//! reads. They are dropped when the file is next opened or locked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::{Inode, InodeId, Leased, Name, Result};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Vfs;
use super::open_file::{OpenFile, Pages};
use crate::namespace::{Bucket, KERNEL_TTL, KernelView, Sequence};
use crate::runtime::Job;
use crate::runtime::clock::{Instant, sleep, timeout_at};

/// A directory in which taking back a name had to wait gets no cached names for this long.
const CONTENDED_FOR: Duration = Duration::from_secs(10);
const STALLED_AFTER: Duration = Duration::from_millis(30);
/// A call that changes a directory holds its lock while it waits for other nodes, whose own calls may be waiting for a
/// name to be dropped here. Only that name's timeout ends such a circle, so names are kept this briefly in a directory
/// that this node has been changing at another.
const SHARED_NAME_TTL: Duration = Duration::from_millis(100);
/// The kernel rounds timeouts up to its timer tick.
const SLACK: Duration = Duration::from_millis(30);
const MAX_OTHER_NAMES: usize = 64;

/// How long the kernel may keep that a read-only directory lacks a name, which was still so at `asked`.
pub fn missing_ttl(asked: Instant) -> Duration {
    KERNEL_TTL.saturating_sub(asked.elapsed() + 2 * SLACK)
}

/// Notifications to the kernel, which name a file by [`super::Attr::number`]. Dropping pages or names begins at once, and may take long.
pub trait Kernel: Send + Sync {
    fn is_mounted(&self) -> bool;
    /// Drops the inode's attributes, and returns whether the kernel had the inode.
    fn drop_attributes(&self, inode: InodeId) -> bool;
    /// Makes the size that the kernel has for the file at least this.
    fn raise_size(&self, inode: InodeId, size: u64);
    /// Drops pages from `offset` on, to the end if `len` is 0. Dirty pages are written back first.
    fn drop_pages(&self, inode: InodeId, offset: u64, len: u64) -> Job<()>;
    fn drop_names(&self, names: Vec<(InodeId, Name)>) -> Job<()>;
}

/// An inode that the kernel has looked up. This is kept small, because there may be millions.
struct KernelInode {
    pages: Pages,
    /// When all that is cached of it expires, and when its names do, in hundredths of a second since the start.
    cached_until: u32,
    named_until: u32,
    lookups: u32,
    /// The name that the kernel has last been given for it.
    name: KnownName,
}

type KnownName = (InodeId, SmallVec<[u8; 16]>);

#[derive(Default)]
pub struct KernelCache {
    known: FxHashMap<InodeId, KernelInode>,
    /// Known inodes that can be in use without being open here: directories, FIFOs and the like.
    special: rustc_hash::FxHashSet<InodeId>,
    /// The earlier names of known files that have several.
    other_names: FxHashMap<InodeId, Vec<KnownName>>,
    pub open: FxHashMap<InodeId, (Arc<OpenFile>, u32)>,
    contended: FxHashMap<InodeId, Instant>,
    /// The directories that this node has changed at other nodes lately, and when.
    pub shared: FxHashMap<InodeId, Instant>,
    cached_until: u32,
}

impl KernelCache {
    pub fn pages(&self, id: InodeId) -> Pages {
        self.known.get(&id).map_or(Pages::NONE, |known| known.pages)
    }

    pub fn set_pages(&mut self, id: InodeId, pages: Pages) {
        self.known.get_mut(&id).into_iter().for_each(|known| known.pages = pages);
    }

    pub fn note_name(&mut self, id: InodeId, dir: InodeId, name: &[u8], has_others: bool) {
        let is_news = |known: &&mut KernelInode| !name.is_empty() && (known.name.0, &*known.name.1) != (dir, name);
        let Some(known) = self.known.get_mut(&id).filter(is_news) else { return };
        let earlier = std::mem::replace(&mut known.name, (dir, name.into()));
        if (has_others || self.other_names.contains_key(&id)) && !earlier.1.is_empty() {
            let others = self.other_names.entry(id).or_default();
            others.extend((others.len() < MAX_OTHER_NAMES && !others.contains(&earlier)).then_some(earlier));
        }
    }

    fn path_in<'a>(&'a self, mut dir: InodeId, name: &'a [u8]) -> Option<PathBuf> {
        let mut names = SmallVec::<[&[u8]; 16]>::from_elem(name, 1);
        while dir != InodeId::ROOT && names.len() <= MAX_DEPTH {
            let (above, name) = &self.known.get(&dir)?.name;
            names.push(name);
            dir = *above;
        }
        (dir == InodeId::ROOT && !name.is_empty()).then(|| names.into_iter().rev().map(OsStr::from_bytes).collect())
    }

    /// Tells whether other nodes are likely to want the directory's names back soon.
    pub fn is_fought_over(&self, dir: InodeId) -> bool {
        self.contended.contains_key(&dir) || self.shared.contains_key(&dir)
    }

    pub fn shrink(&mut self) {
        self.contended.retain(|_, since| since.elapsed() < CONTENDED_FOR);
        self.shared.retain(|_, since| since.elapsed() < CONTENDED_FOR);
        if self.known.capacity() > 4 * self.known.len() + 4096 {
            self.known.shrink_to_fit();
            self.special.shrink_to_fit();
        }
    }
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
        self.kernel_cache.lock().path_in(dir, name)
    }

    /// The paths by which a program may have come to the inode, the likeliest first. `None` if they are not all known.
    pub(crate) fn paths_of(&self, id: InodeId) -> Option<SmallVec<[PathBuf; 1]>> {
        if id == InodeId::ROOT {
            return Some(SmallVec::from_buf([PathBuf::new()]));
        }
        let kernel_cache = self.kernel_cache.lock();
        let others = kernel_cache.other_names.get(&id).map_or(&[][..], Vec::as_slice);
        let names = std::iter::once(&kernel_cache.known.get(&id)?.name).chain(others);
        let paths: SmallVec<_> = names.filter_map(|(dir, name)| kernel_cache.path_in(*dir, name)).collect();
        Some(paths).filter(|paths| !paths.is_empty() && others.len() < MAX_OTHER_NAMES)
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
        let mut kernel_cache = self.kernel_cache.lock();
        attr.ttl = if attr.leased && unchanged(Bucket::inode(attr.id)) { ttl } else { Duration::ZERO };
        if let Some(EntryReply { dir, name, leased }) = entry_reply {
            // Only lookups show that a task uses a FIFO or socket, and by which of several names it opens a file.
            let is_channel = [libc::S_IFIFO, libc::S_IFSOCK].contains(&(attr.mode & libc::S_IFMT));
            let has_view = self.buffers_writes() && attr.mode & libc::S_IFMT == libc::S_IFREG;
            let is_watched = is_channel || has_view || kernel_cache.other_names.contains_key(&attr.id);
            let keeps = leased
                && !is_watched
                && unchanged(Bucket::name(dir, name))
                && !kernel_cache.contended.contains_key(&dir);
            let longest = if kernel_cache.shared.contains_key(&dir) { SHARED_NAME_TTL } else { ttl };
            attr.name_ttl = if keeps { ttl.min(longest) } else { Duration::ZERO };
            let known = kernel_cache.known.entry(attr.id).or_insert(KernelInode {
                pages: Pages::NONE,
                cached_until: 0,
                named_until: 0,
                lookups: 0,
                name: KnownName::default(),
            });
            known.lookups = known.lookups.wrapping_add(1);
            known.named_until = known.named_until.max(if keeps { expiry(attr.name_ttl) } else { 0 });
            kernel_cache.note_name(attr.id, dir, name, attr.links > 1 && attr.mode & libc::S_IFMT != libc::S_IFDIR);
            if attr.mode & libc::S_IFMT != libc::S_IFREG {
                kernel_cache.special.insert(attr.id);
            }
            self.choose_view(&mut kernel_cache, attr);
        }
        kernel_cache
            .known
            .get_mut(&attr.id)
            .into_iter()
            .for_each(|known| known.cached_until = known.cached_until.max(until));
        kernel_cache.cached_until = kernel_cache.cached_until.max(until);
    }

    pub fn forget(&self, number: InodeId, lookups: u64) {
        let mut kernel_cache = self.kernel_cache.lock();
        let id = self.views.as_ref().map_or(number, |views| views.lock().forget(number, lookups));
        let Some(known) = kernel_cache.known.get_mut(&id) else { return };
        known.lookups = known.lookups.wrapping_sub(lookups as u32);
        if known.lookups == 0 {
            kernel_cache.known.remove(&id);
            kernel_cache.special.remove(&id);
            kernel_cache.other_names.remove(&id);
        }
    }

    /// Returns when what the kernel has cached of the inode expires, if it has anything.
    fn inode_cached_until(&self, id: InodeId) -> Option<Instant> {
        let kernel_cache = self.kernel_cache.lock();
        let until = if id == InodeId::ROOT {
            Some(kernel_cache.cached_until)
        } else {
            kernel_cache.known.get(&id).map(|known| known.cached_until)
        };
        until.map(|until| self.instant(until))
    }

    /// Repeats the notification while the kernel does not know the inode, because a reply that gives it may still be on
    /// its way.
    async fn drop_attributes(&self, kernel: &dyn Kernel, id: InodeId) {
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
            self.kernel_cache.lock().contended.extend(dirs.into_iter().map(|dir| (dir, Instant::now())));
            let _ = timeout_at(until, dropped).await;
        }
    }

    /// Brings the kernel's pages of an open file up to date, if another node has changed it since they were read.
    pub(super) async fn refresh_pages(self: &Arc<Self>, id: InodeId, inode: &Inode) -> Result<()> {
        if self.buffers_writes() {
            return Box::pin(self.catch_up(id)).await;
        }
        let (pages, current) = (self.kernel_cache.lock().pages(id), Pages::of(inode.version));
        if ![Pages::NONE, current].contains(&pages) {
            self.drop_pages(id, 0, 0).await;
        }
        self.raise_size(id, inode);
        if pages != Pages::NONE {
            self.kernel_cache.lock().set_pages(id, current);
        }
        Ok(())
    }

    /// A read ends at the size that the kernel has. It asks for that first, but throws the answer away if yet another
    /// change comes meanwhile, and would then miss bytes that were there at the open. No page of an earlier version
    /// may be in use, since the one that held the end has zeros after it.
    pub(super) fn raise_size(&self, id: InodeId, inode: &Inode) {
        let is_new = inode.size > 0 && self.kernel_cache.lock().pages(id) != Pages::of(inode.version);
        self.kernel.get().filter(|_| is_new).into_iter().for_each(|kernel| kernel.raise_size(id, inode.size));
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
        let kernel_cache = self.kernel_cache.lock();
        kernel_cache.open.contains_key(&inode) || kernel_cache.special.contains(&inode)
    }

    fn open_inodes(&self) -> Vec<InodeId> {
        self.kernel_cache.lock().open.keys().copied().collect()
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
                        let trusted = self.kernel_cache.lock().known.get(id).map(|known| known.named_until);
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
        self.instant(self.kernel_cache.lock().cached_until)
    }
}
