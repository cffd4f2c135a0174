//! User xattrs, access control lists, and the `user.ifs.` ones that stand for hints and locations.

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::{
    Attributes, Error, HINT_KEYS, InodeId, Placement, Result, SharedInode, Step, Update, XATTR_PREFIX, acl,
};

use super::{READ, Vfs, WRITE};

const LOCATION: &str = "location";

fn own_key(name: &[u8]) -> Option<&str> {
    name.strip_prefix(XATTR_PREFIX.as_bytes()).map(|key| str::from_utf8(key).unwrap_or_default())
}

impl Vfs {
    pub async fn getxattr(&self, id: InodeId, name: &[u8]) -> Result<Vec<u8>> {
        if acl::is_acl(name) {
            return self.namespace.inode(id).await?.xattr(name).map(Vec::from).ok_or(Error::NoAttribute);
        }
        if !name.starts_with(b"user.") {
            return Err(Error::NoAttribute);
        }
        let inode = self.namespace.inode(id).await?;
        self.permit(&inode, READ).await?;
        let value = match own_key(name) {
            Some(LOCATION) => {
                let location = self.transfer.locate(&[id]).await?.pop().flatten().ok_or(Error::Stale)?;
                Some(serde_json::to_vec(&location).map_err(Error::failed)?)
            }
            Some(key) => inode.hints().get(key).map(String::into_bytes),
            None => inode.xattr(name).map(Vec::from),
        };
        value.ok_or(Error::NoAttribute)
    }

    /// Lists the names, each followed by a NUL.
    pub async fn listxattr(&self, id: InodeId) -> Result<Vec<u8>> {
        let inode = self.namespace.inode(id).await?;
        let hints = HINT_KEYS
            .iter()
            .filter(|key| inode.hints().get(key).is_some())
            .map(|key| format!("{XATTR_PREFIX}{key}").into_bytes());
        let names = inode.xattrs().map(|xattr| xattr.0.to_vec());
        Ok(names.chain(hints).flat_map(|name| name.into_iter().chain([0])).collect())
    }

    /// Sets the attribute, or removes it if `value` is `None`.
    pub async fn setxattr(
        &self,
        id: InodeId,
        caller: u32,
        name: &[u8],
        value: Option<&[u8]>,
        flags: i32,
    ) -> Result<()> {
        if acl::is_acl(name) {
            return self.set_acl(id, name, value).await;
        }
        if !name.starts_with(b"user.") {
            return Err(Error::Unsupported);
        }
        let inode = self.namespace.inode(id).await?;
        let Some(key) = own_key(name) else {
            // Anyone may add files to a sticky directory, but only its owner may change its attributes.
            let is_sticky = inode.is_dir() && inode.mode & libc::S_ISVTX != 0;
            if is_sticky && self.access.is_enforced() && inode.uid != self.access.uid {
                return Err(Error::NotPermitted);
            }
            self.permit(&inode, WRITE).await?;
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

    async fn set_acl(&self, id: InodeId, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let inode = self.namespace.inode(id).await?;
        super::writable(&inode)?;
        let mut updates = vec![Update::Xattr { name: name.into(), value: value.map(Box::from), flags: 0 }];
        if self.access.is_enforced() {
            if inode.uid != self.access.uid {
                return Err(Error::NotPermitted);
            }
            // As with `chmod`, only a member of the file's group can keep its set-group-id bit.
            if name == acl::ACCESS
                && value.is_some()
                && inode.mode & libc::S_ISGID != 0
                && !self.access.is_member(inode.gid)
            {
                let mode = Some(inode.mode & !libc::S_ISGID);
                updates.insert(0, Update::Attributes(Attributes { mode, ..Attributes::default() }));
            }
        }
        // The kernel does not know that the list changes the mode.
        self.namespace
            .transact_and_invalidate(updates.into_iter().map(|update| Step::Update(id, update)).collect())
            .await
            .map(drop)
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

    /// Sets the hint on one inode, and returns the children to go on with.
    async fn hint_one(
        &self,
        id: InodeId,
        key: &str,
        inherited: Option<&str>,
        value: Option<&str>,
    ) -> Result<Vec<InodeId>> {
        let hinted = self.cluster.retry(|| async {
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
            "placement" if inode.hints().placement == Some(Placement::Broadcast) => self.to_broadcast.push(id),
            _ => {}
        }
        Ok(Vec::new())
    }
}
