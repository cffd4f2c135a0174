//! Attached directories of which the pool has only the names that were asked for.
//!
//! In such a directory, every call on a name first makes sure that the name has an entry, which is a whiteout if the
//! source lacks it, and a removal leaves a whiteout. So only a name that the pool has never seen is sought at the source.

use ifs_proto::messages::{ImportName, ListSource};
use ifs_proto::{Entry, InodeId, Name, Result, SharedInode};
use rustc_hash::FxHashSet;

use super::Namespace;

/// What a listing gives as the inode number of a name that has not been looked up yet.
const UNKNOWN_INODE: InodeId = InodeId(u32::MAX as u64);

impl Namespace {
    /// The directory, once the pool knows whether it has this name.
    pub async fn directory(&self, id: InodeId, name: &[u8]) -> Result<SharedInode> {
        loop {
            let dir = self.inode(id).await?;
            dir.home()?;
            if !dir.is_unlisted() || Box::pin(self.entry_or_whiteout(&dir, name)).await?.0.is_some() {
                return Ok(dir);
            }
            Box::pin(self.slots.call(id.slot(), &ImportName { dir: id, name: name.into() })).await?;
        }
    }

    /// All names in the directory, with those that only its source has so far.
    pub async fn list(&self, dir: InodeId) -> Result<Vec<(Name, Entry)>> {
        let mut at_source: Vec<(Name, u32)> = Vec::new();
        while self.inode(dir).await?.is_unlisted() {
            let after = at_source.last().map(|last| last.0.clone());
            let page = self.slots.call(dir.slot(), &ListSource { dir, after }).await?;
            if page.is_empty() {
                break;
            }
            at_source.extend(page);
        }
        let mut listing = self.list_with_whiteouts(dir).await?;
        if !at_source.is_empty() {
            let known: FxHashSet<_> = listing.iter().map(|named| &named.0).collect();
            at_source.retain(|named| !known.contains(&named.0));
            listing.extend(at_source.into_iter().map(|(name, kind)| (name, Entry { inode: UNKNOWN_INODE, kind })));
            listing.sort_by(|a, b| a.0.cmp(&b.0));
        }
        listing.retain(|named| !named.1.is_whiteout());
        Ok(listing)
    }
}
