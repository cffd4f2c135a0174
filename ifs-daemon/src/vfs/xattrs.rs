//! User xattrs, and the `user.ifs.` ones that stand for hints and locations.

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::{Error, HINT_KEYS, InodeId, Placement, Result, SharedInode, Update, XATTR_PREFIX};

use super::{READ, Vfs, WRITE};
use crate::namespace::retry;

const LOCATION: &str = "location";

fn own_key(name: &[u8]) -> Option<&str> {
    name.strip_prefix(XATTR_PREFIX.as_bytes()).map(|key| str::from_utf8(key).unwrap_or_default())
}

impl Vfs {
    pub async fn getxattr(&self, id: InodeId, name: &[u8]) -> Result<Vec<u8>> {
        if !name.starts_with(b"user.") {
            return Err(Error::NoAttribute);
        }
        let inode = self.namespace.inode(id).await?;
        self.access.check(&inode, READ)?;
        let value = match own_key(name) {
            Some(LOCATION) => {
                let location = self.transfer.locate(&[id]).await?.pop().flatten().ok_or(Error::Stale)?;
                Some(serde_json::to_vec(&location).map_err(Error::failed)?)
            }
            Some(key) => inode.hints().get(key).map(String::into_bytes),
            None => inode.extra.as_ref().and_then(|extra| extra.xattrs.get(name)).map(|value| value.to_vec()),
        };
        value.ok_or(Error::NoAttribute)
    }

    /// The names, each followed by a NUL.
    pub async fn listxattr(&self, id: InodeId) -> Result<Vec<u8>> {
        let inode = self.namespace.inode(id).await?;
        let hints = HINT_KEYS
            .iter()
            .filter(|key| inode.hints().get(key).is_some())
            .map(|key| format!("{XATTR_PREFIX}{key}").into_bytes());
        let names = inode.extra.iter().flat_map(|extra| extra.xattrs.keys()).map(|name| name.to_vec());
        Ok(names.chain(hints).flat_map(|name| name.into_iter().chain([0])).collect())
    }

    /// `None` removes it.
    pub async fn setxattr(
        &self,
        id: InodeId,
        caller: u32,
        name: &[u8],
        value: Option<&[u8]>,
        flags: i32,
    ) -> Result<()> {
        if !name.starts_with(b"user.") {
            return Err(Error::Unsupported);
        }
        let inode = self.namespace.inode(id).await?;
        let Some(key) = own_key(name) else {
            self.access.check(&inode, WRITE)?;
            return self
                .namespace
                .update(id, Update::Xattr { name: name.into(), value: value.map(Box::from), flags })
                .await
                .map(drop);
        };
        let value = value.map(str::from_utf8).transpose().map_err(|_| Error::Invalid)?;
        inode.hints().clone().set(key, value)?;
        match inode.hints().get(key) {
            // Hints spend the pool's space, and reach files below a directory that the caller may not own.
            _ if caller != self.access.uid => Err(Error::NotPermitted),
            Some(_) if flags & libc::XATTR_CREATE != 0 => Err(Error::Exists),
            None if flags & libc::XATTR_REPLACE != 0 || value.is_none() => Err(Error::NoAttribute),
            inherited => self.hint_tree(id, key, inherited.as_deref(), value).await,
        }
    }

    /// Sets the hint on `top`, and on everything below it that had the same value and so had inherited it.
    async fn hint_tree(&self, top: InodeId, key: &str, inherited: Option<&str>, value: Option<&str>) -> Result<()> {
        let mut level = vec![top];
        while !level.is_empty() {
            let hints: Vec<_> = level.into_iter().map(|id| self.hint_one(id, key, inherited, value)).collect();
            level = stream::iter(hints).buffer_unordered(32).try_concat().await?;
        }
        Ok(())
    }

    /// Returns the children to go on with.
    async fn hint_one(
        &self,
        id: InodeId,
        key: &str,
        inherited: Option<&str>,
        value: Option<&str>,
    ) -> Result<Vec<InodeId>> {
        let hinted = retry(|| async {
            let from = self.namespace.inode(id).await?.hints().clone();
            if from.get(key).as_deref() != inherited {
                return Ok(None);
            }
            let mut to = from.clone();
            to.set(key, value)?;
            self.namespace.update(id, Update::Hints { from, to }).await.map(Some)
        });
        let inode: SharedInode = match hinted.await {
            Ok(None) | Err(Error::Stale) => return Ok(Vec::new()),
            Ok(Some(inode)) => inode,
            Err(error) => return Err(error),
        };
        if inode.is_dir() {
            let children = self.namespace.list_loaded(id).await?;
            return Ok(children
                .into_iter()
                .filter(|child| [libc::S_IFREG, libc::S_IFDIR].contains(&child.1.kind))
                .map(|child| child.1.inode)
                .collect());
        }
        match key {
            "tier" | "pin" if inode.size > 0 => self.transfer.spread_hints(id).await?,
            "placement" if inode.hints().placement == Some(Placement::Broadcast) => self.unbroadcast.push(id),
            _ => {}
        }
        Ok(Vec::new())
    }
}
