//! The rules for a kernel that buffers writes, under `--buffer-writes`.
//!
//! It writes back whole pages, which would undo what another node has written to them. So buffered writes are refused if
//! another node has changed the file meanwhile. The kernel keeps no names of files, so that each call by path gets a
//! current [`View`]. The view of an open file cannot be replaced: it is made to grow, and its descriptors fail if the file
//! shrinks.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ifs_proto::{Attributes, Error, Inode, InodeId, Nanos, Result, SharedInode};

use super::kernel_inodes::Shard;
use super::open_file::{OpenFile, Pages};
use super::views::{Resize, View};
use super::{Attr, NOW, Vfs};
use crate::runtime::clock::Instant;

/// After an open has come too late for its view, the next view stays for this long, because Linux tries only once more.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// Such a descriptor depends on no view.
pub fn only_appends(flags: i32) -> bool {
    flags & (libc::O_ACCMODE | libc::O_APPEND | libc::O_TRUNC) == libc::O_WRONLY | libc::O_APPEND
}

impl Vfs {
    pub fn buffers_writes(&self) -> bool {
        self.views.is_some()
    }

    /// Gives the inode that the kernel means by `number`.
    pub fn inode_for(&self, number: u64) -> InodeId {
        self.views.as_ref().map_or(InodeId(number), |views| views.lock().inode(InodeId(number)))
    }

    pub(super) fn number_of(&self, id: InodeId) -> InodeId {
        self.view(id).map_or(id, |view| view.number)
    }

    fn view(&self, id: InodeId) -> Option<View> {
        self.views.as_ref()?.lock().newest.get(&id).copied()
    }

    fn edit_view(&self, id: InodeId, edit: impl FnOnce(&mut View)) {
        self.views.as_ref().map(|views| views.lock().newest.get_mut(&id).map(edit));
    }

    /// Counts the writable opens whose writes the kernel may put down to no process.
    pub(crate) fn buffering_opens(&self, id: InodeId) -> u32 {
        self.views.as_ref().and_then(|_| self.open_file(id)).map_or(0, |file| file.writers.load(SeqCst))
    }

    /// Chooses the number under which a reply gives the kernel a file.
    pub(super) fn choose_view(&self, shard: &mut Shard, attr: &mut Attr) {
        let Some(views) = self.views.as_ref().filter(|_| attr.mode & libc::S_IFMT == libc::S_IFREG) else { return };
        let (mut views, Attr { id, version, size, mtime, ctime, .. }) = (views.lock(), *attr);
        let is_open = shard.open.get(&id).is_some_and(|open| !open.0.broken.load(SeqCst));
        let earlier = views.newest.get(&id).copied();
        let stays = |view: &View| {
            let is_kept = is_open || view.missed.is_some_and(|at| at.elapsed() < KEPT_FOR);
            view.made_from.is_some_and(|made_from| is_kept || made_from == ctime)
        };
        attr.number = match earlier.filter(stays) {
            Some(view) => view.number,
            None => {
                let (number, missed) = (views.new_number(id), earlier.and_then(|view| view.missed));
                views.newest.insert(id, View { number, version, size, made_from: Some(ctime), missed });
                shard.set_pages(id, Pages::NONE);
                shard.open.get(&id).inspect(|open| _ = open.0.has_earlier_view.fetch_or(earlier.is_some(), SeqCst));
                number
            }
        };
        views.count_lookup(attr.number, id, mtime);
    }

    pub(super) fn is_view_behind(&self, attr: &Attr) -> bool {
        self.view(attr.id).is_some_and(|view| view.version != attr.version)
    }

    /// Refuses a call through a view that has been replaced, upon which Linux looks the name up again if it has one.
    pub fn check_view(&self, number: InodeId) -> Result<()> {
        let id = self.inode_for(number.0);
        let is_current = self.view(id).is_some_and(|view| view.number == number && view.made_from.is_some());
        if !self.buffers_writes() || is_current {
            return Ok(());
        }
        Err(self.miss_view(id))
    }

    /// Has Linux look the name up again, if the view has been given up.
    pub(super) fn after_catching_up(&self, id: InodeId, error: Error) -> Error {
        if self.view(id).is_some_and(|view| view.made_from.is_none()) { self.miss_view(id) } else { error }
    }

    fn miss_view(&self, id: InodeId) -> Error {
        self.edit_view(id, |view| view.missed = Some(Instant::now()));
        Error::Stale
    }

    /// Brings the view up to date with other nodes' changes, or else gives it up and fails the file's descriptors.
    pub(super) async fn catch_up(self: &Arc<Self>, id: InodeId) -> Result<()> {
        let Some(view) = self.view(id) else { return Ok(()) };
        if view.version == self.namespace.inode(id).await?.version {
            return Ok(());
        }
        let opened = self.hold_open(id);
        let (file, _alone) = (&*opened.file, opened.file.catching_up.lock().await);
        let resizes = file.resizes.load(SeqCst);
        let (Some(view), Some(inode)) = (self.view(id), self.missed_change(file).await?) else { return Ok(()) };
        self.drop_pages(id, 0, 0).await;
        if file.unpublished.lock().await.as_ref().is_some_and(|unpublished| unpublished.has_pages) {
            return Err(self.give_up(file, "written to"));
        }
        if self.raise_size(id, &inode).await.is_err() {
            return Err(self.give_up(file, "lost or replaced the end of"));
        }
        let _turn = file.changing.lock().await;
        if resizes != file.resizes.load(SeqCst) {
            // The size may have been raised after a program here had set it.
            return Err(self.give_up(file, "written to"));
        }
        self.edit_view(id, |now| {
            if now.version == view.version {
                (now.version, now.size) = (inode.version, now.size.max(inode.size));
            }
        });
        Ok(())
    }

    /// Gives the inode if another node has changed its bytes since the view was current. It fails if the file has shrunk,
    /// since the kernel would make up zeros for the rest.
    async fn missed_change(&self, file: &OpenFile) -> Result<Option<SharedInode>> {
        let _turn = file.changing.lock().await;
        let inode = self.namespace.inode(file.id).await?;
        match self.view(file.id).filter(|view| view.version != inode.version) {
            Some(view) if inode.size < view.size => Err(self.give_up(file, "cut short")),
            view => Ok(view.map(|_| inode)),
        }
    }

    pub(super) async fn check_not_shrunk(&self, file: &OpenFile, inode: &Inode) -> Result<()> {
        if self.view(file.id).is_some_and(|view| inode.size < view.size) {
            Box::pin(self.missed_change(file)).await?;
        }
        Ok(())
    }

    /// Call it before buffered pages are published.
    pub(super) async fn check_sole_writer(&self, file: &OpenFile) -> Result<()> {
        match self.buffers_writes() && Box::pin(self.missed_change(file)).await?.is_some() {
            true => Err(self.give_up(file, "written to")),
            false => Ok(()),
        }
    }

    /// Notes a change that the kernel has asked for. `earlier` is the version before it.
    pub(super) fn follow_own_change(&self, id: InodeId, resize: Resize, earlier: u64, now: &Inode) {
        let was_seen = !matches!(resize, Resize::By(_))
            || self.views.as_ref().and_then(|_| self.open_file(id)).is_none_or(|it| !it.has_earlier_view.load(SeqCst));
        self.edit_view(id, |view| {
            if was_seen && view.version == earlier || matches!(resize, Resize::To(0)) {
                (view.version, view.size) = (now.version, now.size);
                return;
            }
            view.size = match resize {
                Resize::To(size) => size,
                Resize::AtLeast(size) => view.size.max(size),
                Resize::By(bytes) => view.size + bytes,
            }
        });
    }

    /// Has the kernel send the pages that it holds back, which belong before an append.
    pub(super) async fn before_append(&self, file: &OpenFile) {
        if self.buffers_writes() && file.has_pages.load(SeqCst) && file.mappers.load(SeqCst) > 0 {
            self.drop_pages(file.id, 0, 0).await;
        }
    }

    /// Has the view replaced once the file is closed, since it may show writes that have failed.
    pub(super) fn outdate_view(&self, id: InodeId) {
        self.edit_view(id, |view| view.made_from = view.made_from.and(Some(Nanos::MIN)));
    }

    pub(super) fn withdraw_view(&self, id: InodeId) {
        self.edit_view(id, |view| view.made_from = None);
    }

    fn give_up(&self, file: &OpenFile, how: &str) -> Error {
        file.is_given_up.store(true, SeqCst);
        if file.cachers.load(SeqCst) > 0 && !file.broken.swap(true, SeqCst) {
            let path = self.paths_of(file.id).and_then(|paths| paths.into_iter().next()).unwrap_or_default();
            tracing::warn!(
                ?path,
                "another node has {how} a file that is open here, which --buffer-writes does not allow"
            );
        }
        drop(self.drop_pages(file.id, 0, 0));
        self.withdraw_view(file.id);
        Error::Fenced
    }

    /// Takes out of `set` the times that the kernel has only stamped on its view, where the pool's clock has done that
    /// already. Gives what is left to do.
    pub fn sift_attributes(
        &self,
        number: InodeId,
        mut set: Attributes,
        ctime: Option<Nanos>,
        by_handle: bool,
    ) -> Result<Option<Attributes>> {
        if set.size.is_some() {
            self.check_view(number)?;
        }
        let (Some(views), Some(mtime)) = (&self.views, set.mtime) else { return Ok(Some(set)) };
        let Some(earlier) = views.lock().replace_mtime(number, mtime) else { return Ok(Some(set)) };
        if by_handle || set.size.is_some() || set.atime.is_none() && mtime == earlier {
            set.mtime = None;
        } else if ctime == Some(mtime) {
            set.mtime = Some(NOW);
        }
        Ok(Some(set).filter(|set| *set != Attributes::default()))
    }
}
