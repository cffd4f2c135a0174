//! The file calls of one process. Each is the `vfs` call of that name, and the history hears of it if a task has made it.
//!
//! Under `--remake`, a read of lost bytes waits here until they have been made again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::{Attributes, Entry, Error, InodeId, Name, Result};

use crate::history::{History, Role, Running};
use crate::remake::{Remake, StandIn};
use crate::vfs::{Attr, Creator, Found, Handle, Listing, Lookup, OpenDirectory, Position, RenameMode, Vfs};

pub struct Calls {
    pub(crate) vfs: Arc<Vfs>,
    pub(crate) history: Arc<History>,
    pub(crate) remake: Arc<Remake>,
}

pub struct Process<'a> {
    calls: &'a Calls,
    pid: u32,
}

impl Calls {
    /// `pid` is the id of a process or thread, or 0 for the kernel itself.
    pub fn by(&self, pid: u32) -> Process<'_> {
        Process { calls: self, pid }
    }

    pub async fn read(&self, handle: &Handle, offset: u64, len: u64) -> Result<Vec<Bytes>> {
        if let Some(original) = self.remake.original(handle.found.inode) {
            return Box::pin(self.remake.read_original(original, offset, len)).await;
        }
        match self.vfs.read(handle, offset, len).await {
            Err(Error::Lost) if self.remake.is_on() => {
                Box::pin(self.remake.restore(handle.found.inode)).await.map_err(|_| Error::Lost)?;
                Box::pin(self.vfs.read(handle, offset, len)).await
            }
            read => read,
        }
    }

    pub async fn seek(&self, handle: &Handle, offset: u64, to_data: bool) -> Result<u64> {
        match self.remake.original(handle.found.inode) {
            Some((_, original)) => original.seek(offset, to_data),
            None => self.vfs.seek(handle, offset, to_data).await,
        }
    }
}

impl Process<'_> {
    async fn task(&self) -> Option<Arc<Running>> {
        self.calls.history.task_of(self.pid).await
    }

    fn stand_in(&self, task: &Option<Arc<Running>>) -> Option<Arc<StandIn>> {
        self.calls.remake.stand_in(task.as_ref().filter(|task| task.role == Role::Rerun)?.pid)
    }

    pub async fn find(&self, dir: InodeId, name: &[u8]) -> Result<Lookup> {
        let Calls { vfs, history, .. } = self.calls;
        let mut found = vfs.find(dir, name).await?;
        let Lookup::Found(attr) = &mut found else {
            let task = self.task().await;
            history.observer(&task).inspect(|observer| observer.missed(dir, name));
            let Some(stand_in) = self.stand_in(&task) else { return Ok(found) };
            return Box::pin(self.find_in(&stand_in, dir, name)).await;
        };
        if [libc::S_IFIFO, libc::S_IFSOCK].contains(&(attr.mode & libc::S_IFMT)) {
            history.observer(&self.task().await).inspect(|observer| observer.found_channel(dir, name));
        }
        if self.watch_name(dir, name, attr) {
            history.observer(&self.task().await).inspect(|observer| observer.found(dir, name));
        }
        Ok(found)
    }

    /// Returns whether a task has missed the name.
    fn watch_name(&self, dir: InodeId, name: &[u8], attr: &mut Attr) -> bool {
        let was_missed = self.calls.history.was_missed(dir, name);
        attr.name_ttl = if was_missed { Duration::ZERO } else { attr.name_ttl };
        was_missed
    }

    async fn find_in(&self, stand_in: &StandIn, dir: InodeId, name: &[u8]) -> Result<Lookup> {
        if let Some(folder) = stand_in.hidden(dir, name) {
            return self.calls.vfs.find_hidden(dir, name, folder).await;
        }
        stand_in.missed(dir, name).await?;
        self.calls.vfs.find(dir, name).await
    }

    pub async fn open(&self, number: InodeId, flags: i32, drop_privileges: bool) -> Result<Handle> {
        let (Calls { vfs, history, .. }, task) = (self.calls, self.task().await);
        let id = vfs.inode_for(number.0);
        if let Some(stand_in) =
            self.stand_in(&task).filter(|_| flags & (libc::O_ACCMODE | libc::O_TRUNC) != libc::O_RDONLY)
        {
            Box::pin(stand_in.fill(id, flags & libc::O_TRUNC == 0)).await?;
        }
        let handle = vfs.open(number, flags, drop_privileges).await?;
        // A task's parent opens only what it has declared.
        if task.as_ref().is_none_or(|task| task.pid != self.pid) {
            self.note_open(&task, handle.found, flags).await;
        } else if flags & libc::O_ACCMODE != libc::O_RDONLY {
            history.note_writable_open(id, task.as_deref());
        }
        Ok(handle)
    }

    async fn note_open(&self, task: &Option<Arc<Running>>, found: Found, flags: i32) {
        let (history, mode) = (&self.calls.history, flags & libc::O_ACCMODE);
        let writes = mode != libc::O_RDONLY || flags & libc::O_TRUNC != 0;
        if writes {
            history.note_writable_open(found.inode, task.as_deref());
        }
        let Some(observer) = history.observer(task) else { return };
        if writes {
            observer.opened_for_writing(found).await;
        }
        if mode != libc::O_WRONLY {
            observer.read(found.inode, found.version, None).await;
        }
    }

    pub async fn create(&self, dir: InodeId, name: &[u8], creator: Creator, flags: i32) -> Result<(Attr, Handle)> {
        let (task, (mut attr, handle)) = (self.task().await, self.calls.vfs.create(dir, name, creator, flags).await?);
        if let Some(observer) = self.calls.history.observer(&task).filter(|_| handle.found.is_empty) {
            observer.made(dir, name, attr.id, false);
            observer.created(handle.found);
        }
        self.watch_name(dir, name, &mut attr);
        // Another node may have made the file first.
        self.note_open(&task, handle.found, flags).await;
        Ok((attr, handle))
    }

    pub async fn create_unnamed(&self, dir: InodeId, creator: Creator, flags: i32) -> Result<(Attr, Handle)> {
        let (task, made) = (self.task().await, self.calls.vfs.create_unnamed(dir, creator, flags).await?);
        self.calls.history.observer(&task).inspect(|observer| observer.created(made.1.found));
        Ok(made)
    }

    pub async fn write(&self, handle: &Handle, position: Position, data: &[u8], drop_privileges: bool) -> Result<()> {
        self.calls.history.note_write(handle.found.inode, self.pid).await;
        self.calls.vfs.write(handle, position, data, drop_privileges).await
    }

    pub async fn fallocate(&self, handle: &Handle, offset: u64, len: u64, mode: i32, is_ordinary: bool) -> Result<()> {
        self.calls.history.note_write(handle.found.inode, self.pid).await;
        self.calls.vfs.fallocate(handle, offset, len, mode, is_ordinary).await
    }

    pub async fn setattr(&self, id: InodeId, set: Attributes, by_handle: bool) -> Result<Attr> {
        let (Calls { vfs, history, .. }, task) = (self.calls, self.task().await);
        if let Some(size) = set.size {
            if let Some(stand_in) = self.stand_in(&task) {
                Box::pin(stand_in.fill(id, size > 0)).await?;
            }
            if let Some(observer) = history.observer(&task) {
                let inode = vfs.published(id).await?;
                let is_empty = inode.size == 0 || size == 0;
                observer.opened_for_writing(Found { inode: id, version: inode.version, is_empty }).await;
            }
            history.note_write(id, self.pid).await;
        }
        let attr = vfs.setattr(id, set, by_handle).await?;
        if let Some(observer) = history.observer(&task).filter(|_| set.size.is_none()) {
            observer.set_attributes(id).await;
        }
        Ok(attr)
    }

    pub async fn setxattr(&self, id: InodeId, uid: u32, name: &[u8], value: Option<&[u8]>, flags: i32) -> Result<()> {
        self.calls.vfs.setxattr(id, uid, name, value, flags).await?;
        if let Some(observer) = self.calls.history.observer(&self.task().await) {
            observer.set_attributes(id).await;
        }
        Ok(())
    }

    pub async fn readlink(&self, id: InodeId) -> Result<Box<[u8]>> {
        let text = self.calls.vfs.readlink(id).await?;
        if let Some(observer) = self.calls.history.observer(&self.task().await) {
            observer.read(id, 0, Some(&text)).await;
        }
        Ok(text)
    }

    async fn note_made(&self, dir: InodeId, name: &[u8], mut attr: Attr, is_link: bool) -> Attr {
        self.calls.history.observer(&self.task().await).inspect(|observer| observer.made(dir, name, attr.id, is_link));
        self.watch_name(dir, name, &mut attr);
        attr
    }

    pub async fn mknod(&self, dir: InodeId, name: &[u8], creator: Creator, device: u32) -> Result<Attr> {
        Ok(self.note_made(dir, name, self.calls.vfs.mknod(dir, name, creator, device).await?, false).await)
    }

    pub async fn symlink(&self, dir: InodeId, name: &[u8], creator: Creator, target: &[u8]) -> Result<Attr> {
        Ok(self.note_made(dir, name, self.calls.vfs.symlink(dir, name, creator, target).await?, false).await)
    }

    pub async fn link(&self, id: InodeId, dir: InodeId, name: &[u8]) -> Result<Attr> {
        if let Some(observer) = self.calls.history.observer(&self.task().await) {
            observer.takes(id).await?;
        }
        Ok(self.note_made(dir, name, self.calls.vfs.link(id, dir, name).await?, true).await)
    }

    pub async fn remove(&self, dir: InodeId, name: &[u8], is_dir: bool) -> Result<()> {
        self.calls.vfs.remove(dir, name, is_dir).await?;
        self.calls.history.observer(&self.task().await).inspect(|observer| observer.removed(dir, name));
        Ok(())
    }

    pub async fn rename(&self, from: (InodeId, &[u8]), to: (InodeId, &[u8]), mode: RenameMode) -> Result<()> {
        let (Calls { vfs, history, .. }, task) = (self.calls, self.task().await);
        let Some(observer) = history.observer(&task) else { return vfs.rename(from, to, mode).await };
        let note = Box::pin(observer.renaming(from, to)).await?;
        let (back, moved) = Box::pin(vfs.move_name(from, to, mode)).await?;
        note(moved, back);
        Ok(())
    }

    pub async fn readdir(&self, directory: &OpenDirectory, offset: u64) -> Result<Listing> {
        let listing = self.calls.vfs.readdir(directory, offset).await?;
        let task = if offset == 0 { self.task().await } else { None };
        if let Some(observer) = self.calls.history.observer(&task) {
            observer.listed(directory.id, &listing).await;
        }
        Ok(listing)
    }

    pub async fn describe(
        &self,
        directory: &OpenDirectory,
        listing: &Listing,
        names: &[(Name, Entry)],
    ) -> Vec<Option<Attr>> {
        let mut described = self.calls.vfs.describe(directory.id, listing, names).await;
        for ((name, _), attr) in names.iter().zip(&mut described) {
            attr.iter_mut().for_each(|attr| _ = self.watch_name(directory.id, name, attr));
        }
        described
    }
}
