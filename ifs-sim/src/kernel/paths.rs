//! The system calls that take a path.

use std::sync::Arc;

use ifs_daemon::vfs::{Attr, Creator, RenameMode};
use ifs_proto::{Error, Name, Result};
use tokio::time::Instant;

use super::{File, Inode, Kernel};

fn creator(mode: u32) -> Creator {
    Creator { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw(), mode, umask: 0 }
}

/// After ESTALE, Linux makes the call once more and trusts no cached name.
async fn twice<T, F: Future<Output = Result<T>>>(call: impl Fn(bool) -> F) -> Result<T> {
    match call(true).await {
        Err(Error::Stale) => call(false).await,
        outcome => outcome,
    }
}

fn or_missing(found: Result<Arc<Inode>>) -> Result<Option<Arc<Inode>>> {
    found.map(Some).or_else(|error| if error == Error::NotFound { Ok(None) } else { Err(error) })
}

impl Kernel {
    /// Looks a name up, for a caller that needs no lock on the directory or has taken it.
    async fn child(&self, dir: &Inode, name: &[u8], trusts: bool) -> Result<Arc<Inode>> {
        let cached = dir.cached.lock().names.get(name).cloned();
        if let Some((inode, _)) = cached.filter(|cached| trusts && Instant::now() < cached.1) {
            return Ok(inode);
        }
        let (id, owned, asked) = (dir.id, Name::from(name), self.tick());
        match self.ask(|vfs| async move { vfs.lookup(id, &owned).await }).await {
            Ok(attr) => Ok(self.keep_entry(dir, name, attr, asked).await),
            Err(error) => {
                dir.take_name(name);
                Err(error)
            }
        }
    }

    async fn walk(&self, path: &str, trusts: bool) -> Result<Arc<Inode>> {
        let mut inode = self.root.clone();
        for name in path.split('/').filter(|name| !name.is_empty()).map(str::as_bytes) {
            let cached = inode.cached.lock().names.get(name).cloned();
            inode = match cached.filter(|cached| trusts && Instant::now() < cached.1) {
                Some((child, _)) => child,
                None => {
                    let _shared = inode.lock.read().await;
                    self.child(&inode, name, trusts).await?
                }
            };
        }
        Ok(inode)
    }

    async fn parent(&self, path: &str, trusts: bool) -> Result<(Arc<Inode>, Name)> {
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.walk(dir, trusts).await?, name.as_bytes().into()))
    }

    pub async fn stat(&self, path: &str) -> Result<Attr> {
        twice(|trusts| async move { self.attr(&*self.walk(path, trusts).await?).await }).await
    }

    /// Gives each name with whether it is a directory's.
    pub async fn list(&self, path: &str) -> Result<Vec<(String, bool)>> {
        twice(|trusts| async move {
            let dir = self.walk(path, trusts).await?;
            let (id, _shared, asked) = (dir.id, dir.lock.read().await, self.tick());
            let (listing, described) = self
                .ask(|vfs| async move {
                    let listing = vfs.readdir(&vfs.opendir(id).await?, 0).await?;
                    Ok((listing.clone(), vfs.describe(id, &listing, &listing).await))
                })
                .await?;
            for ((name, _), attr) in listing.iter().zip(described) {
                let Some(attr) = attr else { continue };
                self.keep_entry(&dir, name, attr, asked).await;
            }
            let names = listing[2..].iter().map(|(name, entry)| (String::from_utf8_lossy(name).into(), entry.is_dir()));
            Ok(names.collect())
        })
        .await
    }

    pub async fn mkdir(&self, path: &str) -> Result<()> {
        twice(|trusts| async move {
            let (dir, name) = self.parent(path, trusts).await?;
            let _alone = dir.lock.write().await;
            or_missing(self.child(&dir, &name, false).await)?.map_or(Ok(()), |_| Err(Error::Exists))?;
            let (id, owned, asked) = (dir.id, name.clone(), self.tick());
            let attr = self.ask(|vfs| async move { vfs.mknod(id, &owned, creator(libc::S_IFDIR | 0o700), 0).await });
            self.keep_entry(&dir, &name, attr.await?, asked).await;
            self.outdate(&dir);
            Ok(())
        })
        .await
    }

    pub async fn link(&self, from: &str, to: &str) -> Result<()> {
        twice(|trusts| async move {
            let (inode, (dir, name)) = (self.walk(from, trusts).await?, self.parent(to, trusts).await?);
            let _alone = dir.lock.write().await;
            or_missing(self.child(&dir, &name, false).await)?.map_or(Ok(()), |_| Err(Error::Exists))?;
            let (id, into, owned, asked) = (inode.id, dir.id, name.clone(), self.tick());
            let attr = self.ask(|vfs| async move { vfs.link(id, into, &owned).await }).await?;
            self.keep_entry(&dir, &name, attr, asked).await;
            self.outdate(&dir);
            Ok(())
        })
        .await
    }

    pub async fn remove(&self, path: &str, is_dir: bool) -> Result<()> {
        twice(|trusts| async move {
            let (dir, name) = self.parent(path, trusts).await?;
            let _alone = dir.lock.write().await;
            let (inode, id, owned) = (self.child(&dir, &name, trusts).await?, dir.id, name.clone());
            self.ask(|vfs| async move { vfs.remove(id, &owned, is_dir).await }).await?;
            dir.take_name(&name);
            [&dir, &inode].into_iter().for_each(|changed| self.outdate(changed));
            Ok(())
        })
        .await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        twice(|trusts| async move {
            let ((old_dir, old), (new_dir, new)) = (self.parent(from, trusts).await?, self.parent(to, trusts).await?);
            let (_locks, _alone);
            if old_dir.id == new_dir.id {
                _alone = old_dir.lock.write().await;
            } else {
                _locks = (self.renaming.lock().await, old_dir.lock.write().await, new_dir.lock.write().await);
            }
            let moved = self.child(&old_dir, &old, trusts).await?;
            let replaced = or_missing(self.child(&new_dir, &new, trusts).await)?;
            if replaced.as_ref().is_some_and(|replaced| replaced.id == moved.id) {
                return Ok(());
            }
            let (from, to) = ((old_dir.id, old.clone()), (new_dir.id, new.clone()));
            self.ask(|vfs| async move { vfs.rename((from.0, &from.1), (to.0, &to.1), RenameMode::Replace).await })
                .await?;
            // The cached name moves, and keeps its timeout.
            new_dir.take_name(&new);
            old_dir.take_name(&old).into_iter().for_each(|cached| new_dir.set_name(&new, cached));
            [&old_dir, &new_dir, &moved].into_iter().chain(&replaced).for_each(|changed| self.outdate(changed));
            Ok(())
        })
        .await
    }

    pub async fn open(self: &Arc<Self>, path: &str, flags: i32) -> Result<File> {
        twice(|trusts| async move {
            let inode = if flags & libc::O_CREAT == 0 {
                self.walk(path, trusts).await?
            } else {
                let ((dir, name), is_exclusive) = (self.parent(path, trusts).await?, flags & libc::O_EXCL != 0);
                let _alone = dir.lock.write().await;
                match or_missing(self.child(&dir, &name, trusts && !is_exclusive).await)? {
                    Some(_) if is_exclusive => return Err(Error::Exists),
                    Some(inode) => inode,
                    None => {
                        let (id, owned, asked, mode) = (dir.id, name.clone(), self.tick(), libc::S_IFREG | 0o600);
                        let made = self.ask(|vfs| async move { vfs.create(id, &owned, creator(mode), flags).await });
                        let (attr, handle) = made.await?;
                        self.outdate(&dir);
                        let inode = self.keep_entry(&dir, &name, attr, asked).await;
                        return Ok(File::new(self.clone(), inode, handle, flags).await);
                    }
                }
            };
            let id = inode.id;
            let handle = self.ask(|vfs| async move { vfs.open(id, flags, false).await }).await?;
            Ok(File::new(self.clone(), inode, handle, flags).await)
        })
        .await
    }

    /// As `fsync` on a directory.
    pub async fn sync_names(&self) -> Result<()> {
        self.ask(|vfs| async move { vfs.sync_names().await }).await
    }

    pub async fn hint(&self, path: &str, key: &str, value: &'static str) -> Result<()> {
        let (id, name) = (self.walk(path, true).await?.id, format!("user.ifs.{key}"));
        self.ask(
            |vfs| async move { vfs.setxattr(id, creator(0).uid, name.as_bytes(), Some(value.as_bytes()), 0).await },
        )
        .await
    }
}
