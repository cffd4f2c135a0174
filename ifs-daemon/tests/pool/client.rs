//! File calls by path, made of the requests that a kernel would send.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ifs_daemon::vfs::{Attr, Creator, Handle, Position, RenameMode};
use ifs_proto::control::{Command, Location};
use ifs_proto::{Attributes, Error, InodeId, Lock, LockMode, NodeId, Result};

use crate::harness::{Daemon, MIB};

fn creator(mode: u32) -> Creator {
    Creator { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw(), mode, umask: 0 }
}

impl Daemon {
    pub fn stat(&self, path: impl AsRef<Path>) -> Result<Attr> {
        self.run(async {
            let mut attr = self.node.vfs.getattr(InodeId::ROOT).await?;
            for name in path.as_ref() {
                attr = self.node.vfs.lookup(attr.id, name.as_bytes()).await?;
                self.node.vfs.forget(attr.id, 1);
            }
            Ok(attr)
        })
    }

    fn place<'a>(&self, path: &'a impl AsRef<Path>) -> Result<(InodeId, &'a [u8])> {
        let path = path.as_ref();
        Ok((self.stat(path.parent().unwrap())?.id, path.file_name().unwrap().as_bytes()))
    }

    pub fn mkdir(&self, path: impl AsRef<Path>) -> Result<()> {
        let (dir, name) = self.place(&path)?;
        self.mkdir_in(dir, name)
    }

    pub fn mkdir_in(&self, dir: InodeId, name: &[u8]) -> Result<()> {
        self.run(self.node.vfs.mknod(dir, name, creator(libc::S_IFDIR | 0o700), 0)).map(drop)
    }

    pub fn symlink(&self, target: &str, path: impl AsRef<Path>) -> Result<()> {
        let (dir, name) = self.place(&path)?;
        self.run(self.node.vfs.symlink(dir, name, creator(libc::S_IFLNK | 0o777), target.as_bytes())).map(drop)
    }

    pub fn link(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (id, (dir, name)) = (self.stat(from)?.id, self.place(&to)?);
        self.run(self.node.vfs.link(id, dir, name)).map(drop)
    }

    pub fn remove(&self, path: impl AsRef<Path>, is_dir: bool) -> Result<()> {
        let (dir, name) = self.place(&path)?;
        self.run(self.node.vfs.remove(dir, name, is_dir))
    }

    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>, mode: RenameMode) -> Result<()> {
        self.run(self.node.vfs.rename(self.place(&from)?, self.place(&to)?, mode))
    }

    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<String>> {
        let listing = self.run(self.node.vfs.list(self.stat(path)?.id))?;
        let mut names: Vec<_> = listing[2..].iter().map(|named| String::from_utf8(named.0.to_vec()).unwrap()).collect();
        names.sort();
        Ok(names)
    }

    pub fn hint(&self, path: &str, key: &str, value: &str) {
        let (id, name) = (self.stat(path).unwrap().id, format!("user.ifs.{key}"));
        self.run(self.node.vfs.setxattr(id, creator(0).uid, name.as_bytes(), Some(value.as_bytes()), 0)).unwrap();
    }

    /// The nodes that have all of the file.
    pub fn holders(&self, path: impl AsRef<Path>) -> Vec<String> {
        let inodes = vec![self.stat(path).unwrap().id.0];
        let [Location { size, nodes }] = self.command(Command::Locate { inodes }).unwrap();
        nodes.into_iter().filter(|held| held.1 == size).map(|held| held.0).collect()
    }

    pub fn open(&self, path: impl AsRef<Path>, flags: i32) -> Result<File<'_>> {
        let (id, handle) = match self.stat(&path) {
            Ok(_) if flags & libc::O_EXCL != 0 => return Err(Error::Exists),
            Err(Error::NotFound) if flags & libc::O_CREAT != 0 => {
                let (dir, name) = self.place(&path)?;
                let (attr, handle) =
                    self.run(self.node.vfs.create(dir, name, creator(libc::S_IFREG | 0o600), flags))?;
                self.node.vfs.forget(attr.id, 1);
                (attr.id, handle)
            }
            found => found.and_then(|attr| Ok((attr.id, self.run(self.node.vfs.open(attr.id, flags, false))?)))?,
        };
        Ok(File { daemon: self, id, handle: Box::new(handle) })
    }

    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        let file = self.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)?;
        file.write(Position::At(0), bytes).and(file.close())
    }

    pub fn write_synced(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        let file = self.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC)?;
        file.write(Position::At(0), bytes).and_then(|()| file.sync()).and(file.close())
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let file = self.open(path, libc::O_RDONLY)?;
        let bytes = file.read();
        file.close().and(bytes)
    }

    #[track_caller]
    pub fn expect(&self, path: impl AsRef<Path>, bytes: &[u8]) {
        let (path, found) = (path.as_ref(), self.read(&path));
        let len = found.as_ref().map(Vec::len);
        assert!(found.as_deref() == Ok(bytes), "{}: {path:?} differs: {len:?} bytes of {}", self.name, bytes.len());
    }
}

pub struct File<'a> {
    daemon: &'a Daemon,
    pub id: InodeId,
    /// Its address tells it from other opens.
    handle: Box<Handle>,
}

impl File<'_> {
    pub fn write(&self, position: Position, bytes: &[u8]) -> Result<()> {
        (0..).step_by(MIB).zip(bytes.chunks(MIB)).try_for_each(|(skipped, piece)| {
            let position = if let Position::At(offset) = position { Position::At(offset + skipped) } else { position };
            self.daemon.run(self.daemon.node.vfs.write(&self.handle, position, piece, false))
        })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let pieces = self.daemon.run(self.daemon.node.vfs.read(&self.handle, bytes.len() as u64, MIB as u64))?;
            if pieces.is_empty() {
                return Ok(bytes);
            }
            pieces.iter().for_each(|piece| bytes.extend_from_slice(piece));
        }
    }

    pub fn set(&self, attributes: Attributes) -> Result<()> {
        self.daemon.run(self.daemon.node.vfs.setattr(self.id, attributes, true)).map(drop)
    }

    pub fn punch(&self, offset: u64, len: u64) -> Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        self.daemon.run(self.daemon.node.vfs.fallocate(&self.handle, offset, len, mode, false))
    }

    pub fn lock(&self, flock: bool, mode: LockMode, waits: bool) -> Result<()> {
        self.lock_as(self.owner(), flock, mode, waits)
    }

    pub fn lock_as(&self, owner: u64, flock: bool, mode: LockMode, waits: bool) -> Result<()> {
        let lock = Lock { node: NodeId(0), owner, flock, mode, first: 0, last: u64::MAX, pid: 0 };
        self.daemon.run(self.daemon.node.vfs.lock(&self.handle, lock, waits.then(std::future::pending)))
    }

    pub fn sync(&self) -> Result<()> {
        self.daemon.run(self.daemon.node.vfs.fsync(&self.handle))
    }

    /// As when a duplicate is closed.
    pub fn flush(&self) -> Result<()> {
        self.daemon.run(self.daemon.node.vfs.flush(&self.handle, self.owner()))
    }

    pub fn close(self) -> Result<()> {
        self.flush().and(self.daemon.run(self.daemon.node.vfs.release(&self.handle)))
    }

    fn owner(&self) -> u64 {
        std::ptr::from_ref(&*self.handle).addr() as u64
    }
}
