//! What file calls need from the layer above, which knows the global file system.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use ifs_proto::{Error, Inode, InodeId, Result, SharedInode};

use super::Vfs;

pub trait AttachedFolders: Send + Sync {
    /// Whether the global file system gives this user the rights `wanted` to the inode.
    fn allows<'a>(&'a self, inode: &'a Inode, wanted: u32) -> BoxFuture<'a, bool>;
    /// Called when a file with bytes at its source is opened for reading, and gives the inode to go on with. `Stale`
    /// says that the source has changed, and that the name now leads to the new file.
    fn before_reading(self: Arc<Self>, id: InodeId, inode: SharedInode) -> BoxFuture<'static, Result<SharedInode>>;
    /// The text with which the link leads, from the mount, to where it leads at the source.
    fn link_text<'a>(&'a self, link: &'a Inode, text: &'a [u8]) -> BoxFuture<'a, Result<Box<[u8]>>>;
    /// Saves all that can be saved, so that the pool may drop it. Gives the number of saves in the pool's life so far.
    fn save_for_room(&self) -> BoxFuture<'_, Result<u64>>;
}

impl Vfs {
    pub(crate) fn set_attached(&self, attached: Weak<dyn AttachedFolders>) {
        self.attached.get_or_init(|| attached);
    }

    pub(super) fn attached(&self) -> Option<Arc<dyn AttachedFolders>> {
        self.attached.get()?.upgrade()
    }

    /// A file server may grant more than the mode bits show, by rules of its own, so it has the last word on a refusal.
    pub(super) async fn permit(&self, inode: &Inode, wanted: u32) -> Result<()> {
        if self.access.allows(inode, wanted) {
            return Ok(());
        }
        let is_foreign = self.access.is_enforced() && inode.uid != self.access.uid && inode.origin().is_some();
        match self.attached().filter(|_| is_foreign) {
            Some(attached) if attached.allows(inode, wanted).await => Ok(()),
            _ => Err(Error::Denied),
        }
    }
}
