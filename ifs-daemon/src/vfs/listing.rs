//! Lists directories, and gives the kernel the attributes of the names with them where that needs no wait.

use std::sync::Arc;

use ifs_proto::{Entry, Inode, InodeId, Name, Result, SharedInode};
use parking_lot::Mutex;

use super::kernel_cache::EntryReply;
use super::{Attr, READ, SEARCH, Vfs};
use crate::namespace::CACHEABLE_ENTRIES;

/// A directory as it was at one moment, so that changes during a listing neither skip nor repeat other names.
pub type Listing = Arc<Vec<(Name, Entry)>>;

pub struct OpenDirectory {
    pub(crate) id: InodeId,
    listing: Mutex<Option<Listing>>,
}

impl Vfs {
    pub async fn opendir(&self, id: InodeId) -> Result<OpenDirectory> {
        self.permit(&*self.namespace.inode(id).await?, READ).await?;
        Ok(OpenDirectory { id, listing: Mutex::default() })
    }

    /// Returns the listing that `offset` counts into. Reading from the start, as after `rewinddir`, takes a new one.
    pub async fn readdir(&self, directory: &OpenDirectory, offset: u64) -> Result<Listing> {
        if let Some(listing) = directory.listing.lock().clone().filter(|_| offset > 0) {
            return Ok(listing);
        }
        let listing = self.list(directory.id).await?;
        *directory.listing.lock() = Some(listing.clone());
        if let Some(dir) = self.worth_describing(directory.id, &listing).await {
            self.namespace.fetch_listed_inodes(&dir, &listing[2..]).await;
        }
        Ok(listing)
    }

    /// Lists the directory, with `.` and `..` first.
    pub async fn list(&self, id: InodeId) -> Result<Listing> {
        let parent = self.namespace.inode(id).await?.parent()?;
        let dots = [(".", id), ("..", parent)]
            .map(|(name, inode)| (name.as_bytes().into(), Entry { inode, kind: libc::S_IFDIR }));
        let mut listing = self.namespace.list(id).await?;
        listing.splice(0..0, dots);
        Ok(Arc::new(listing))
    }

    /// Does a lookup for each of `names`, which come from `listing`, if this node has the answer. The kernel must get
    /// every answer, since it counts them.
    pub async fn describe(&self, dir: InodeId, listing: &Listing, names: &[(Name, Entry)]) -> Vec<Option<Attr>> {
        let mut described = vec![None; names.len()];
        if self.worth_describing(dir, listing).await.is_some() {
            for ((name, entry), attr) in names.iter().zip(&mut described) {
                *attr = self.find_at_hand(dir, name, *entry).await;
            }
        }
        described
    }

    /// The attributes in a longer listing would expire before a program got to them.
    async fn worth_describing(&self, id: InodeId, listing: &Listing) -> Option<SharedInode> {
        let is_wanted = !self.buffers_writes()
            && listing.len() as u64 <= CACHEABLE_ENTRIES
            && !self.kernel_inodes.of(id).is_fought_over(id);
        let may_search = |dir: &Inode| !dir.is_unlisted() && self.access.allows(dir, SEARCH);
        if is_wanted { self.namespace.inode(id).await.ok().filter(|dir| may_search(dir)) } else { None }
    }

    async fn find_at_hand(&self, dir: InodeId, name: &[u8], listed: Entry) -> Option<Attr> {
        let (begun, id) = (self.namespace.begin_call(), listed.inode);
        self.namespace.entry_at_hand(dir, name).await.filter(|entry| *entry == listed)?;
        // An open file's attributes may have to wait for its writes. Of several links, only a lookup shows which is used.
        let inode =
            self.namespace.inode_at_hand(id).await.filter(|it| it.links == 1 && self.open_file(id).is_none())?;
        if inode.home().is_ok_and(|home| home.is_some_and(|home| !self.namespace.has_head(home))) {
            return None;
        }
        let mut attr = self.attr(id).await.ok()?;
        self.record_reply(begun, &mut attr, Some(EntryReply { dir, name, leased: true }));
        Some(attr)
    }
}
