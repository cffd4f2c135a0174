//! Opens, syncs and closes files.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ifs_proto::messages::Repair;
use ifs_proto::{
    Attributes, Body, Error, Inode, InodeId, Layout, OriginUpdate, Placement, Result, SharedInode, Update, acl,
};
use parking_lot::Mutex;

use super::buffered::only_appends;
use super::kernel_cache::EntryReply;
use super::open_file::{Found, Handle, OpenFile, Opened, Pages};
use super::{Attr, Creator, READ, SEARCH, Vfs, WRITE};
use crate::namespace::file_needs_repair;
use crate::runtime::clock::{Instant, sleep};

/// The flag by which the kernel marks an open for `execve`.
const FOR_EXEC: i32 = 0x20;
/// Copies of files this large are on record by the time `close` returns; the rest follow within moments.
const ANNOUNCE_AT_CLOSE_BYTES: u64 = 256 << 10;
/// A file this large is likely to be read just once.
const STREAM_BYTES: u64 = 16 << 20;
/// The kernel reports a last close a little after the program has ended.
const RELEASE_LAG: Duration = Duration::from_millis(200);

fn wanted(flags: i32) -> u32 {
    let truncates = if flags & libc::O_TRUNC != 0 { WRITE } else { 0 };
    truncates
        | match flags & libc::O_ACCMODE {
            _ if flags & FOR_EXEC != 0 => SEARCH,
            libc::O_RDONLY => READ,
            libc::O_WRONLY => WRITE,
            _ => READ | WRITE,
        }
}

/// The kernel keeps other writers from a running program before it asks, but refuses this kind of open only afterwards.
async fn refuse_while_running(file: &OpenFile) -> Result<()> {
    let begun = Instant::now();
    while file.runners.load(SeqCst) > 0 {
        if begun.elapsed() > RELEASE_LAG {
            return Err(Error::Running);
        }
        sleep(RELEASE_LAG / 20).await;
    }
    Ok(())
}

impl Vfs {
    pub(super) fn open_file(&self, id: InodeId) -> Option<Arc<OpenFile>> {
        let file = self.kernel_inodes.of(id).open.get(&id).map(|open| open.0.clone());
        file.filter(|file| file.check(self.cluster.me()).is_ok())
    }

    pub(crate) fn open_count(&self) -> usize {
        self.kernel_inodes.shards().map(|shard| shard.open.len()).sum()
    }

    /// Marks the inode as open. Call it before reading the inode, so that a recall either finds it open or comes before
    /// the read.
    pub(super) fn hold_open(self: &Arc<Self>, id: InodeId) -> Opened {
        let fresh = || Arc::new(OpenFile { id, ..OpenFile::default() });
        let (me, mut shard) = (self.cluster.me(), self.kernel_inodes.of(id));
        let (file, count) = shard.open.entry(id).or_insert_with(|| (fresh(), 0));
        *count += 1;
        let broken = file.check(me).is_err().then(|| std::mem::replace(file, fresh()));
        let opened = Opened { vfs: self.clone(), file: file.clone() };
        if let Some(broken) = &broken {
            if !broken.is_given_up.load(SeqCst) {
                self.withdraw_view(id);
            }
            shard.set_pages(id, Pages::STALE);
        }
        drop(shard);
        opened
    }

    pub async fn open(self: &Arc<Self>, number: InodeId, flags: i32, drop_privileges: bool) -> Result<Handle> {
        let id = self.inode_for(number.0);
        let opened = self.hold_open(id);
        // The view stays from here on, since the file is open.
        if !only_appends(flags) {
            self.check_view(number)?;
        }
        opened.file.has_earlier_view.fetch_or(self.number_of(id) != number, SeqCst);
        let mut inode = self.namespace.inode(id).await?;
        inode.layout()?;
        if wanted(flags) & WRITE != 0 {
            super::writable(&inode)?;
        }
        self.permit(&inode, wanted(flags)).await?;
        if flags & libc::O_ACCMODE != libc::O_WRONLY
            && flags & libc::O_TRUNC == 0
            && inode.origin().is_some()
            && inode.has_source_bytes()
            && let Some(attached) = self.attached()
        {
            inode = attached.before_reading(id, inode).await?;
        }
        if flags & (libc::O_ACCMODE | libc::O_TRUNC) == libc::O_RDONLY | libc::O_TRUNC {
            Box::pin(refuse_while_running(&opened.file)).await?;
        }
        let (file, mut _announcing) = (opened.file.clone(), None);
        if flags & libc::O_ACCMODE != libc::O_RDONLY && inode.origin().is_some() {
            _announcing = Some(file.announcing.lock().await);
            inode = self.announce_writer(id, true).await?;
        }
        if flags & libc::O_TRUNC != 0 {
            *opened.file.unpublished.lock().await = None;
            opened.file.resizes.fetch_add(1, SeqCst);
            let empty = Attributes { size: Some(0), drop_privileges, ..Attributes::default() };
            inode = self.change(id, Update::Attributes(empty)).await?;
        }
        // The kernel drops its pages at the end of the open, which is soon enough if nobody is reading them.
        match (flags & libc::O_ACCMODE, file.cachers.load(SeqCst)) {
            // Such a kernel holds back its pages during an open that empties the file, and then drops them.
            _ if self.buffers_writes() && (flags & libc::O_TRUNC != 0 || only_appends(flags)) => {}
            _ if self.buffers_writes() => {
                Box::pin(self.catch_up(id)).await.map_err(|error| self.after_catching_up(id, error))?
            }
            (libc::O_WRONLY, _) => {}
            (_, 0) => self.confirm_size(id, &inode).await,
            _ => Box::pin(self.refresh_pages(id, &inode)).await?,
        }
        Ok(self.handle(opened, &inode, flags))
    }

    pub async fn create(
        self: &Arc<Self>,
        dir: InodeId,
        name: &[u8],
        creator: Creator,
        flags: i32,
    ) -> Result<(Attr, Handle)> {
        let mut template = self.template(creator, Body::File(Layout::default()));
        if flags & libc::O_ACCMODE != libc::O_RDONLY {
            template.writer = Some(self.cluster.me());
        }
        template.keeps_bytes = flags & (libc::O_TRUNC | libc::O_EXCL) == 0;
        self.cluster
            .retry(|| async {
                match self.make(dir, name, &template, |id| self.hold_open(id)).await {
                    Ok((attr, inode, opened)) => Ok((attr, self.handle(opened, &inode, flags))),
                    Err(Error::Exists) if flags & libc::O_EXCL == 0 => {
                        Box::pin(self.open_winner(dir, name, creator, flags)).await
                    }
                    Err(error) => Err(error),
                }
            })
            .await
    }

    /// Opens the file that another node made after the kernel had found its name missing.
    async fn open_winner(
        self: &Arc<Self>,
        dir: InodeId,
        name: &[u8],
        creator: Creator,
        flags: i32,
    ) -> Result<(Attr, Handle)> {
        let gone = |error| if error == Error::Stale { Error::Conflict } else { error };
        let id = self.namespace.lookup(dir, name).await?.ok_or(Error::Conflict)?.inode;
        let inode = self.namespace.inode(id).await.map_err(gone)?;
        let permitted = !self.access.kernel_checks
            || creator.uid == 0
            || inode.uid == creator.uid && acl::allows(&inode, creator.uid, &[], wanted(flags));
        if inode.layout().is_err() || !permitted || self.buffers_writes() {
            // The kernel walks the path again, following a link or checking permissions as for any open.
            return Err(Error::Stale);
        }
        let handle = self.open(id, flags, creator.uid != 0).await.map_err(gone)?;
        let mut attr = Attr { leased: false, ..self.attr(id).await? };
        self.record_reply(self.namespace.begin_call(), &mut attr, Some(EntryReply { dir, name, leased: false }));
        if handle.caches {
            // The kernel may not have known the inode when it was opened, and then its pages got no version.
            self.kernel_inodes.of(id).set_pages(id, Pages::STALE);
        }
        Ok((attr, handle))
    }

    pub async fn create_unnamed(
        self: &Arc<Self>,
        dir: InodeId,
        creator: Creator,
        flags: i32,
    ) -> Result<(Attr, Handle)> {
        self.may_change(dir).await?;
        let slots = &self.namespace.slots;
        let id = slots.new_number(slots.slot_of(self.cluster.me()));
        let (opened, template) = (self.hold_open(id), self.template(creator, Body::File(Layout::default())));
        self.namespace.make_unnamed(dir, id, &template).await?;
        // The kernel takes one link away from what it is told.
        let mut attr = Attr { links: 1, leased: false, ..self.attr(id).await? };
        self.record_reply(self.namespace.begin_call(), &mut attr, Some(EntryReply { dir, name: b"", leased: false }));
        Ok((attr, self.handle(opened, &template.inode, flags)))
    }

    fn handle(&self, opened: Opened, inode: &Inode, flags: i32) -> Handle {
        let (id, current) = (opened.file.id, Pages::of(inode.version));
        let is_empty = inode.size == 0 && opened.file.unpublished.try_lock().is_ok_and(|slot| slot.is_none());
        let mut shard = self.kernel_inodes.of(id);
        let alone = opened.file.cachers.load(SeqCst) == 0;
        let direct = self.is_direct(flags, alone, is_empty);
        let caches = !direct || flags & libc::O_ACCMODE != libc::O_WRONLY;
        opened.file.has_pages.fetch_or(!direct, SeqCst);
        let keeps_pages = !caches || self.buffers_writes() || [Pages::NONE, current].contains(&shard.pages(id));
        let first_pass = alone && shard.pages(id) != current && flags & (libc::O_ACCMODE | FOR_EXEC) == libc::O_RDONLY;
        let dropped_to = Mutex::new((first_pass && inode.size >= STREAM_BYTES).then_some(0));
        if keeps_pages && caches {
            shard.set_pages(id, current);
        }
        let (writes, pages_after) =
            (flags & libc::O_ACCMODE != libc::O_RDONLY, Mutex::new((!keeps_pages).then_some(current)));
        let (cursor, shared_offset) = Default::default();
        let (runs, found) = (flags & FOR_EXEC != 0, Found { inode: id, version: inode.version, is_empty });
        let handle = Handle {
            opened,
            writes,
            runs,
            found,
            direct,
            caches,
            keeps_pages,
            pages_after,
            cursor,
            dropped_to,
            shared_offset,
        };
        handle.counters().for_each(|count| _ = count.fetch_add(1, SeqCst));
        drop(shard);
        handle
    }

    /// Begins every call on a descriptor, by checking the lease. The first call also shows that the kernel has finished
    /// the open, and so has dropped its stale pages.
    pub(super) async fn enter(&self, handle: &Handle) -> Result<()> {
        if let Some(pages) = handle.pages_after.lock().take() {
            self.kernel_inodes.of(handle.file().id).set_pages(handle.file().id, pages);
        }
        self.cluster.wait_for_lease().await?;
        handle.file().check(self.cluster.me())
    }

    /// Publishes, and frees the process's fcntl locks. The kernel calls it at every `close`, of a duplicate too.
    pub async fn flush(&self, handle: &Handle, lock_owner: u64) -> Result<()> {
        self.enter(handle).await?;
        let published = if handle.writes { self.publish_for(handle).await } else { Ok(()) };
        self.unlock_all(handle, |holder| !holder.flock && holder.owner == lock_owner).await?;
        if handle.cursor.lock().consumed() >= ANNOUNCE_AT_CLOSE_BYTES && self.transfer.is_unannounced(handle.file().id)
        {
            Box::pin(self.transfer.announce()).await;
        }
        published
    }

    /// Afterwards the descriptor also reads what other nodes have published, as MPI-IO needs.
    pub async fn fsync(&self, handle: &Handle) -> Result<()> {
        self.enter(handle).await?;
        self.publish(handle.file()).await?;
        let id = handle.file().id;
        if file_needs_repair(&*self.namespace.inode(id).await?, &self.cluster.routing()) {
            self.namespace.slots.call(id.slot(), &Repair { inode: id }).await?;
        }
        self.sync_names().await?;
        handle.opened.vfs.refresh_pages(id, &self.namespace.inode(id).await?).await?;
        handle.file().check(self.cluster.me())
    }

    /// Waits until the backup has this node's changes. Changes to other nodes' slots were backed up before they were
    /// acknowledged.
    pub async fn sync_names(&self) -> Result<()> {
        self.cluster.wait_for_lease().await?;
        self.namespace.slots.wait_for_backup().await
    }

    /// Ends an open, after its last close and unmapping. It publishes too, since stores through a mapping may have
    /// arrived after the last flush.
    pub async fn release(&self, handle: &Handle) -> Result<()> {
        let (file, token) = (handle.file(), handle.token());
        let entered = self.enter(handle).await;
        let published = if handle.writes && entered.is_ok() { self.publish_for(handle).await } else { entered };
        if handle.writes && published.is_err() {
            self.kernel_inodes.of(file.id).set_pages(file.id, Pages::STALE);
        }
        if handle.writes {
            self.outdate_view(file.id);
        }
        let unlocked = self.unlock_all(handle, |holder| holder.handle == token).await;
        handle.counters().for_each(|count| _ = count.fetch_sub(1, SeqCst));
        if handle.writes && file.writers.load(SeqCst) == 0 {
            if file.unpublished.try_lock().is_ok_and(|buffer| buffer.is_none() && file.holders.lock().is_empty()) {
                file.member.store(0, SeqCst);
            }
            self.after_writing(file).await?;
        }
        if self.transfer.is_known_full() && self.namespace.inode(file.id).await.is_ok_and(|inode| inode.links == 0) {
            self.namespace.owner.queues.note_freeing();
        }
        published.and(unlocked)
    }

    async fn announce_writer(&self, id: InodeId, is_open: bool) -> Result<SharedInode> {
        let update = Update::Origin(OriginUpdate::Writer { node: self.cluster.me(), is_open });
        Box::pin(self.namespace.update(id, update)).await
    }

    async fn after_writing(&self, file: &OpenFile) -> Result<()> {
        let (id, _announcing) = (file.id, file.announcing.lock().await);
        let inode = self.namespace.inode(id).await?;
        let is_on_record = inode.origin().is_some_and(|origin| origin.writers.contains(&self.cluster.me()));
        if is_on_record && file.writers.load(SeqCst) == 0 {
            self.announce_writer(id, false).await?;
        }
        if inode.hints().placement == Some(Placement::Broadcast) && inode.links > 0 {
            self.to_broadcast.push(id);
        }
        Ok(())
    }
}
