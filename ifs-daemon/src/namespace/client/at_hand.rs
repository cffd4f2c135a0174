//! Reads for a listing, which has too many names to ask another node about each.

use futures_util::{StreamExt, stream};
use ifs_proto::{Entry, Error, Guard, Home, Inode, InodeId, Leased, Name, SharedInode};

use super::Namespace;
use crate::slots::Table;

/// A directory's inodes are fetched together once more than one in this many is missing.
const MISSING_SHARE: usize = 64;

impl Namespace {
    /// Gives the inode if this node has it under a lease.
    pub async fn inode_at_hand(&self, id: InodeId) -> Option<SharedInode> {
        let (inode, leased) = self.local_inode(id).await.ok()??;
        leased.then_some(inode)
    }

    /// Gives the entry if this node has it under a lease.
    pub async fn entry_at_hand(&self, dir: InodeId, name: &[u8]) -> Option<Entry> {
        let part = self.inode(dir).await.ok()?.home().ok()??.part_for(name);
        let own = |table: &Table| table.entry(part, name).ok_or(Error::NotFound);
        let key = |entry: &Entry| Leased::Entry(part, name.into(), entry.inode);
        let found = self.read_locally(Guard::Part(part), own, |cache| cache.entry(part, name).flatten(), key).await;
        let (entry, leased) = found.ok()??;
        leased.then_some(entry)
    }

    /// Tells whether this node has a directory's times.
    pub fn has_head(&self, home: &Home) -> bool {
        self.cluster.routing().serves(home.head.slot()) || self.cache.read().part(home.head).is_some()
    }

    /// Caches the inodes of the directory's leased parts. A failure leaves them to be fetched when they are looked up.
    pub async fn fetch_listed_inodes(&self, dir: &Inode, listing: &[(Name, Entry)]) {
        let Ok(Some(home)) = dir.home() else { return };
        let routing = self.cluster.routing();
        // A part's owner sends only the inodes that it has itself.
        let would_come = |(name, entry): &&(Name, Entry)| {
            !self.is_local(entry.inode)
                && routing.server(entry.inode.slot()) == routing.server(home.part_for(name).slot())
        };
        if listing.iter().filter(would_come).count() > listing.len() / MISSING_SHARE {
            let leased = home.parts().filter(|&part| self.cache.read().part(part).is_some());
            let fetches = Vec::from_iter(leased.map(|part| self.ask_listing(part, true)));
            stream::iter(fetches).buffer_unordered(16).count().await;
        }
    }
}
