//! Makes one call for each kernel request, and sends its answer. Those that a task's record needs go through [`Calls`].
//!
//! Each call is polled once on the thread that read the request, which finishes it unless it needs another node. Only
//! then does it become a background job.

use std::ffi::OsStr;
use std::io::IoSlice;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use fuser::*;
use ifs_daemon::runtime::JobSupervisor;
use ifs_daemon::vfs::{Attr, Creator, Handle, Lookup, OpenDirectory, Position, RenameMode, Vfs};
use ifs_daemon::{Calls, Node};
use ifs_proto::limits::MAX_NAME_BYTES;
use ifs_proto::{Attributes, Error, InodeId, Lock, Name, Result};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tracing::Instrument;

use crate::busy_poll::BusyPoll;
use crate::convert::{self, errno, file_attr, id};
use crate::device::Device;
use crate::replies::{attributes, empty, entry, xattr};
use crate::shared_offset;

const MAX_REQUEST_BYTES: u32 = 1 << 20;
const BLOCK_BYTES: u32 = 4096;
/// Makes the daemon act as on Linux 4.18, for tests.
const OLD_KERNEL: &str = "IFS_OLD_KERNEL";

pub struct Adapter {
    shared: Arc<Shared>,
    jobs: JobSupervisor,
    busy_poll: BusyPoll,
}

struct Shared {
    vfs: Arc<Vfs>,
    calls: Arc<Calls>,
    device: Arc<Device>,
    next_handle: AtomicU64,
    files: RwLock<FxHashMap<FileHandle, Arc<Handle>>>,
    directories: Mutex<FxHashMap<FileHandle, Arc<OpenDirectory>>>,
    lock_waits: Mutex<FxHashMap<RequestId, Arc<Notify>>>,
}

impl Shared {
    fn number(&self) -> FileHandle {
        FileHandle(self.next_handle.fetch_add(1, Relaxed))
    }

    fn keep(&self, handle: Handle) -> (FileHandle, FopenFlags) {
        let (number, flags) = (self.number(), convert::open_flags(&handle));
        self.files.write().insert(number, Arc::new(handle));
        (number, flags)
    }

    fn file(&self, number: FileHandle) -> Result<Arc<Handle>> {
        self.files.read().get(&number).cloned().ok_or(Error::BadHandle)
    }

    fn keep_directory(&self, directory: OpenDirectory) -> FileHandle {
        let number = self.number();
        self.directories.lock().insert(number, Arc::new(directory));
        number
    }

    fn directory(&self, number: FileHandle) -> Result<Arc<OpenDirectory>> {
        self.directories.lock().get(&number).cloned().ok_or(Error::BadHandle)
    }

    fn id(&self, inode: INodeNo) -> InodeId {
        self.vfs.inode_for(inode.0)
    }

    fn found(&self, request: RequestId, reply: ReplyEntry, lookup: Lookup) {
        match lookup {
            Lookup::Found(attr) if attr.number == attr.id => entry(reply, attr),
            // fuser cannot give the kernel another number than the inode's.
            Lookup::Found(attr) => {
                let mut body = Vec::new();
                convert::entry_out(&attr, &mut body);
                self.device.reply(request, &body);
                reply.error(Errno::EIO);
            }
            Lookup::Missing { ttl } if ttl.is_zero() => reply.error(Errno::ENOENT),
            Lookup::Missing { ttl } => reply.entry_with_ttls(&ttl, &ttl, &convert::NO_FILE, Generation(0)),
        }
    }

    fn created(&self, reply: ReplyCreate, (attr, handle): (Attr, Handle)) {
        let (number, flags) = self.keep(handle);
        reply.created_with_ttls(&attr.ttl, &attr.name_ttl, &file_attr(&attr), Generation(0), number, flags);
    }
}

/// Runs `$call`, with `$fs` as the shared state, and sends its error or passes its value to `$done`.
macro_rules! answer {
    ($adapter:ident, $name:literal, $reply:ident, |$fs:ident| $call:expr, $done:expr) => {{
        let $fs = $adapter.shared.clone();
        $adapter.run(tracing::debug_span!($name), async move {
            let outcome: Result<_> = async { $call }.await;
            tracing::debug!(error = ?outcome.as_ref().err());
            match outcome {
                Ok(value) => send($reply, value, $done),
                Err(error) => $reply.error(errno(&error)),
            }
        })
    }};
}

fn send<R, T>(reply: R, value: T, done: impl FnOnce(R, T)) {
    done(reply, value);
}

fn owned(name: &OsStr) -> Name {
    name.as_bytes().into()
}

fn creator(owner: Owner, mode: u32, umask: u32) -> Creator {
    Creator { uid: owner.uid, gid: owner.gid, mode, umask }
}

impl Adapter {
    pub fn new(node: &Node, device: Arc<Device>) -> Self {
        let (next_handle, files, directories, lock_waits) = Default::default();
        Self {
            shared: Arc::new(Shared {
                vfs: node.vfs.clone(),
                calls: node.calls.clone(),
                device: device.clone(),
                next_handle,
                files,
                directories,
                lock_waits,
            }),
            jobs: node.runtime.jobs.clone(),
            busy_poll: BusyPoll::new(device),
        }
    }

    fn run(&self, span: tracing::Span, call: impl Future<Output = ()> + Send + 'static) {
        self.shared.vfs.count_request();
        self.jobs.run_or_spawn("fuse.request", call.instrument(span));
        self.busy_poll.await_request();
    }

    fn set_lock(&self, request: &Request, fh: FileHandle, lock: Result<Lock>, wait: bool, reply: ReplyEmpty) {
        let (unique, interrupt) = (request.request_id(), Arc::new(Notify::new()));
        self.shared.lock_waits.lock().insert(unique, interrupt.clone());
        let call =
            async move |fs: &Shared| fs.vfs.lock(&*fs.file(fh)?, lock?, wait.then(|| interrupt.notified())).await;
        answer!(self, "lock", reply, |fs| (call(&fs).await, fs.lock_waits.lock().remove(&unique)).0, empty);
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let mut needed = InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DO_READDIRPLUS
            // A directory's default access control list takes the place of the umask.
            | InitFlags::FUSE_DONT_MASK;
        needed.set(InitFlags::FUSE_WRITEBACK_CACHE, self.shared.vfs.buffers_writes());
        config
            .add_capabilities(needed)
            .map_err(|missing| std::io::Error::other(format!("the kernel lacks {missing:?}")))?;
        let modern = std::env::var_os(OLD_KERNEL).is_none();
        // Links are not cached by the kernel, since where one in an attached folder leads depends on where it lies.
        let optional = [
            (InitFlags::FUSE_HANDLE_KILLPRIV_V2, modern),
            (InitFlags::FUSE_POSIX_ACL, self.shared.vfs.kernel_checks_access()),
        ];
        for (capability, _) in optional.into_iter().filter(|optional| optional.1) {
            let _ = config.add_capabilities(capability);
        }
        if modern && config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok() {
            self.shared.vfs.allow_direct_maps();
        }
        let _ = config.set_max_write(if modern { MAX_REQUEST_BYTES } else { 128 << 10 });
        // Reads and closes that wait for other nodes must not use up the kernel's allowance.
        let _ = config.set_max_background(1024);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), Errno> {
        self.shared.lock_waits.lock().get(&request).inspect(|wait| wait.notify_one());
        Ok(())
    }

    fn lookup(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (pid, unique, name) = (request.pid(), request.request_id(), owned(name));
        answer!(self, "lookup", reply, |fs| fs.calls.by(pid).find(id(dir), &name).await, |reply, lookup| fs
            .found(unique, reply, lookup));
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.shared.vfs.forget(InodeId(inode.0), lookups);
        self.busy_poll.await_request();
    }

    fn batch_forget(&self, _: &Request, inodes: &[Forget]) {
        inodes.iter().for_each(|forget| self.shared.vfs.forget(InodeId(forget.ino().0), forget.nlookup()));
        self.busy_poll.await_request();
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(self, "getattr", reply, |fs| fs.vfs.getattr(fs.id(inode)).await, attributes);
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>,
        fh: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let pid = request.pid();
        let (atime, mtime) = (atime.map(convert::nanos), mtime.map(convert::nanos));
        // A program that copies the ids that it was shown must not take a file from its true group.
        let (uid, gid) = if convert::ONLY_IDS.is_some() { (None, None) } else { (uid, gid) };
        let set = Attributes { mode, uid, gid, size, atime, mtime, drop_privileges };
        let ctime = ctime.map(|time| convert::nanos(TimeOrNow::SpecificTime(time)));
        let call = async move |fs: &Shared| match fs.vfs.sift_attributes(InodeId(inode.0), set, ctime, fh.is_some())? {
            Some(set) => fs.calls.by(pid).setattr(fs.id(inode), set, fh.is_some()).await,
            None => fs.vfs.attr(fs.id(inode)).await,
        };
        answer!(self, "setattr", reply, |fs| call(&fs).await, attributes);
    }

    fn access(&self, _: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        answer!(self, "access", reply, |fs| fs.vfs.check_access(fs.id(inode), mask.bits() as u32).await, empty);
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        let pid = request.pid();
        answer!(self, "readlink", reply, |fs| fs.calls.by(pid).readlink(fs.id(inode)).await, |reply, target| reply
            .data(&target));
    }

    fn mknod(
        &self,
        request: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let pid = request.pid();
        let name = owned(name);
        answer!(
            self,
            "mknod",
            reply,
            |fs| fs.calls.by(pid).mknod(id(dir), &name, creator(owner, mode, umask), device).await,
            entry
        );
    }

    fn mkdir(
        &self,
        request: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.mknod(request, dir, name, libc::S_IFDIR | mode, umask, 0, owner, reply);
    }

    fn symlink(&self, request: &Request, dir: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        let pid = request.pid();
        let (name, target, creator) =
            (owned(name), owned(target.as_os_str()), creator(owner, libc::S_IFLNK | 0o777, 0));
        answer!(self, "symlink", reply, |fs| fs.calls.by(pid).symlink(id(dir), &name, creator, &target).await, entry);
    }

    fn link(&self, request: &Request, inode: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (pid, unique, name) = (request.pid(), request.request_id(), owned(name));
        answer!(self, "link", reply, |fs| fs.calls.by(pid).link(fs.id(inode), id(dir), &name).await, |reply, attr| fs
            .found(unique, reply, Lookup::Found(attr)));
    }

    fn unlink(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let pid = request.pid();
        let name = owned(name);
        answer!(self, "unlink", reply, |fs| fs.calls.by(pid).remove(id(dir), &name, false).await, empty);
    }

    fn rmdir(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let pid = request.pid();
        let name = owned(name);
        answer!(self, "rmdir", reply, |fs| fs.calls.by(pid).remove(id(dir), &name, true).await, empty);
    }

    fn rename(
        &self,
        request: &Request,
        from: INodeNo,
        old: &OsStr,
        to: INodeNo,
        new: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let pid = request.pid();
        let mode = match flags.bits() {
            0 => Ok(RenameMode::Replace),
            libc::RENAME_NOREPLACE => Ok(RenameMode::NoReplace),
            libc::RENAME_EXCHANGE => Ok(RenameMode::Exchange),
            _ => Err(Error::Invalid),
        };
        let (old, new) = (owned(old), owned(new));
        answer!(
            self,
            "rename",
            reply,
            |fs| fs.calls.by(pid).rename((id(from), &old), (id(to), &new), mode?).await,
            empty
        );
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, drop_privileges: bool, reply: ReplyOpen) {
        let pid = request.pid();
        let opened = |reply: ReplyOpen, (number, flags)| reply.opened(number, flags);
        answer!(
            self,
            "open",
            reply,
            |fs| Ok(fs.keep(fs.calls.by(pid).open(InodeId(inode.0), flags.0, drop_privileges).await?)),
            opened
        );
    }

    fn create(
        &self,
        request: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let pid = request.pid();
        let (name, creator) = (owned(name), creator(owner, libc::S_IFREG | mode, umask));
        answer!(
            self,
            "create",
            reply,
            |fs| fs.calls.by(pid).create(id(dir), &name, creator, flags).await,
            |reply, made| fs.created(reply, made)
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        dir: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let pid = request.pid();
        let creator = creator(owner, libc::S_IFREG | mode, umask);
        answer!(
            self,
            "tmpfile",
            reply,
            |fs| fs.calls.by(pid).create_unnamed(id(dir), creator, flags).await,
            |reply, made| fs.created(reply, made)
        );
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let call = async move |fs: &Shared| {
            let handle = fs.file(fh)?;
            // The kernel names an owner only for a direct read.
            if owner.is_none() {
                handle.note_paging();
            }
            fs.calls.read(&handle, offset, len.into()).await
        };
        answer!(self, "read", reply, |fs| call(&fs).await, |reply, pieces| {
            match pieces.len() {
                // More would not fit in one `writev`.
                0..512 => reply.data_vectored(&pieces.iter().map(|piece| IoSlice::new(piece)).collect::<Vec<_>>()),
                _ => reply.data(&pieces.concat()),
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let pid = request.pid();
        let (data, len) = (data.to_vec(), data.len() as u32);
        let call = async move |fs: &Shared| {
            let handle = fs.file(fh)?;
            let position = match how.contains(WriteFlags::FUSE_WRITE_CACHE) {
                true => Position::Pages(offset),
                false => handle.write_position(offset, flags.0 & libc::O_APPEND != 0),
            };
            fs.calls.by(pid).write(&handle, position, &data, how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID)).await
        };
        answer!(self, "write", reply, |fs| call(&fs).await, |reply, ()| reply.written(len));
    }

    fn flush(&self, _: &Request, _: INodeNo, fh: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        answer!(self, "flush", reply, |fs| fs.vfs.flush(&*fs.file(fh)?, owner.0).await, empty);
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let handle = self.shared.files.write().remove(&fh).ok_or(Error::BadHandle);
        answer!(self, "release", reply, |fs| fs.vfs.release(&*handle?).await, empty);
    }

    fn fsync(&self, _: &Request, _: INodeNo, fh: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(self, "fsync", reply, |fs| fs.vfs.fsync(&*fs.file(fh)?).await, empty);
    }

    fn fallocate(
        &self,
        request: &Request,
        inode: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let pid = request.pid();
        // Unlike a write, this request does not say whether the caller may keep a setuid bit.
        let is_ordinary = request.uid() != Some(0);
        answer!(
            self,
            "fallocate",
            reply,
            |fs| {
                fs.vfs.check_view(InodeId(inode.0))?;
                fs.calls.by(pid).fallocate(&*fs.file(fh)?, offset, len, mode, is_ordinary).await
            },
            empty
        );
    }

    fn lseek(&self, _: &Request, _: INodeNo, fh: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let found = |reply: ReplyLseek, offset: u64| reply.offset(offset as i64);
        answer!(
            self,
            "lseek",
            reply,
            |fs| fs.calls.seek(&*fs.file(fh)?, offset as u64, whence == libc::SEEK_DATA).await,
            found
        );
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        fh: FileHandle,
        _: IoctlFlags,
        code: u32,
        argument: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        let Some((request, offset)) = shared_offset::Request::decode(code, argument) else {
            return reply.error(Errno::ENOTTY);
        };
        let call = async move |fs: &Shared| match request {
            shared_offset::Request::ShareIfAtEnd => fs.vfs.share_offset(&*fs.file(fh)?, offset, false).await,
            shared_offset::Request::Share => fs.vfs.share_offset(&*fs.file(fh)?, offset, true).await,
            shared_offset::Request::Unshare => fs.vfs.unshare_offset(&*fs.file(fh)?, offset).await,
        };
        answer!(self, "ioctl", reply, |fs| call(&fs).await, |reply, is_at_end| reply.ioctl(is_at_end.into(), &[]));
    }

    fn opendir(&self, _: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        answer!(self, "opendir", reply, |fs| fs.vfs.opendir(fs.id(inode)).await, |reply, directory| reply
            .opened(fs.keep_directory(directory), FopenFlags::empty()));
    }

    /// The reply is built here, since fuser cannot list a name without its attributes.
    fn readdirplus(&self, request: &Request, _: INodeNo, fh: FileHandle, offset: u64, reply: ReplyDirectoryPlus) {
        let (pid, unique, room) = (request.pid(), request.request_id(), reply.remaining_capacity());
        let call = async move |fs: &Shared| {
            let (directory, mut body, mut used) = (fs.directory(fh)?, Vec::with_capacity(room), 0);
            let listing = fs.calls.by(pid).readdir(&directory, offset).await?;
            let rest = listing.get(offset as usize..).unwrap_or_default();
            let fitting = rest.iter().take_while(|(name, _)| {
                used += convert::listed_bytes(name);
                used <= room
            });
            let names = &rest[..fitting.count()];
            let described = fs.calls.by(pid).describe(&directory, &listing, names).await;
            for ((named, attr), next) in names.iter().zip(described).zip(offset.saturating_add(1)..) {
                convert::listed(named, attr.as_ref(), next, &mut body);
            }
            fs.device.reply(unique, &body);
            Ok(())
        };
        answer!(self, "readdir", reply, |fs| call(&fs).await, |reply, ()| reply.ok());
    }

    fn releasedir(&self, _: &Request, _: INodeNo, fh: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.shared.directories.lock().remove(&fh);
        reply.ok();
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(self, "fsyncdir", reply, |fs| fs.vfs.sync_names().await, empty);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let space = self.shared.vfs.space();
        let [total, free] = [space.total_bytes, space.free_bytes].map(|bytes| bytes / u64::from(BLOCK_BYTES));
        let free_inodes = u64::from(u32::MAX);
        reply.statfs(
            total,
            free,
            free,
            space.inodes + free_inodes,
            free_inodes,
            BLOCK_BYTES,
            MAX_NAME_BYTES as u32,
            BLOCK_BYTES,
        );
    }

    fn setxattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let pid = request.pid();
        let (name, value, caller) = (owned(name), value.to_vec(), request.uid().unwrap_or(u32::MAX));
        answer!(
            self,
            "setxattr",
            reply,
            |fs| fs.calls.by(pid).setxattr(fs.id(inode), caller, &name, Some(&value), flags).await,
            empty
        );
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let pid = request.pid();
        let (name, caller) = (owned(name), request.uid().unwrap_or(u32::MAX));
        answer!(
            self,
            "removexattr",
            reply,
            |fs| fs.calls.by(pid).setxattr(fs.id(inode), caller, &name, None, 0).await,
            empty
        );
    }

    fn getxattr(&self, _: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let name = owned(name);
        answer!(self, "getxattr", reply, |fs| fs.vfs.getxattr(fs.id(inode), &name).await, xattr(room));
    }

    fn listxattr(&self, _: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        answer!(self, "listxattr", reply, |fs| fs.vfs.listxattr(fs.id(inode)).await, xattr(room));
    }

    fn getlk(
        &self,
        _: &Request,
        _: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let lock = convert::lock(owner, false, (first, last), kind, pid);
        answer!(
            self,
            "getlk",
            reply,
            |fs| fs.vfs.test_lock(&*fs.file(fh)?, lock?).await,
            |reply, blocker| match blocker {
                Some(lock) => reply.locked(lock.first, lock.last, convert::lock_kind(lock.mode), lock.pid),
                None => reply.locked(0, 0, libc::F_UNLCK, 0),
            }
        );
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(request, fh, convert::lock(owner, false, (first, last), kind, pid), wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        fh: FileHandle,
        _: LockOwner,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        // The kernel names the owner by an address, which the next open may get before this one's release has arrived.
        let owner = LockOwner(fh.0);
        self.set_lock(request, fh, convert::lock(owner, true, (0, u64::MAX), kind, pid), wait, reply);
    }
}
