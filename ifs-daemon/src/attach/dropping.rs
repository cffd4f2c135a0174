//! Taking names of an attached folder out of the pool, while leaving the global file system alone.

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::{Entry, Error, Inode, InodeId, Origin, OriginUpdate, Place, Result, Step, Update};

use super::Attachments;
use crate::namespace::dissolve;

pub const AT_ONCE: usize = 16;

/// What becomes of scratch that only the pool has.
#[derive(Clone, Copy, PartialEq)]
pub enum Scratch {
    Goes,
    /// It counts as unsaved, and so keeps its name and those above it.
    Stays,
}

fn is_scratch_name(inode: &Inode, place: &Place) -> bool {
    inode.origin().is_some_and(|origin| origin.scratch_names.binary_search(place).is_ok())
}

impl Attachments {
    /// The name and all below it that are in the pool, each directory before what it holds.
    pub(super) async fn names_below(&self, place: Place, entry: Entry) -> Result<Vec<(Place, Entry)>> {
        let (mut names, mut next) = (vec![(place, entry)], 0);
        while let Some(&(_, entry)) = names.get(next) {
            next += 1;
            if entry.is_dir() {
                let (dir, listing) = (entry.inode, self.namespace.list_loaded(entry.inode).await?);
                names.extend(listing.into_iter().map(|(name, entry)| (Place { dir, name }, entry)));
            }
        }
        Ok(names)
    }

    /// Drops all that is below the name, and returns the steps that let the name itself go.
    pub(super) async fn drop_below(&self, place: Place, entry: Entry, scratch: Scratch) -> Result<Vec<Step>> {
        let mut names = self.names_below(place.clone(), entry).await?;
        // All are checked first, so that a refusal leaves the tree whole.
        let checks: Vec<_> =
            names.iter().map(|(place, entry)| self.ready_to_drop(place, entry.inode, scratch)).collect();
        stream::iter(checks).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        let (dirs, files): (Vec<_>, Vec<_>) = names.drain(1..).partition(|named| named.1.is_dir());
        let drops = stream::iter(files).map(|(place, entry)| self.drop_name(place, entry, scratch));
        drops.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        for (place, entry) in dirs.into_iter().rev() {
            self.drop_name(place, entry, scratch).await?;
        }
        self.steps_to_forget(place, entry, scratch).await
    }

    /// Fails if the pool has anything under the name that the global file system lacks.
    pub(super) async fn ready_to_drop(&self, place: &Place, id: InodeId, scratch: Scratch) -> Result<()> {
        if self.write_back.collector().stays_open(id).await? {
            return Err(Error::Failed(format!("\"{}\" is open for writing", place.name.escape_ascii())));
        }
        let inode = self.namespace.inode(id).await?;
        let is_saved = |origin: &&Origin| {
            if is_scratch_name(&inode, place) {
                return !inode.is_unsaved() && (scratch == Scratch::Goes || inode.is_untouched_scratch());
            }
            let is_tied = origin.attachment.root == id || origin.saved.names.contains(place);
            is_tied && origin.names == origin.saved.names && origin.saved.version == inode.version && !origin.unadopted
        };
        let origin = inode.origin().filter(is_saved).ok_or(Error::Conflict)?;
        for &node in &origin.writers {
            self.namespace.update(id, Update::Origin(OriginUpdate::Writer { node, is_open: false })).await?;
        }
        // Its names outside the folder stay.
        if !inode.is_dir() && inode.links as usize > origin.mount_names().count() {
            match self.write_back.copy_up(id).await {
                Ok(()) | Err(Error::SourceChanged) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn steps_to_forget(&self, place: Place, entry: Entry, scratch: Scratch) -> Result<Vec<Step>> {
        let inode = self.namespace.inode(entry.inode).await?;
        let mut steps = if entry.is_dir() { dissolve(entry.inode, &inode)? } else { Vec::new() };
        if scratch == Scratch::Stays || !is_scratch_name(&inode, &place) {
            steps.push(Step::Update(entry.inode, Update::Origin(OriginUpdate::Forget(place.clone()))));
        }
        steps.push(Step::Update(entry.inode, Update::Relink { from: Some(place), to: None, into: None }));
        Ok(steps)
    }

    pub(super) async fn drop_name(&self, place: Place, entry: Entry, scratch: Scratch) -> Result<()> {
        let steps =
            if entry.is_whiteout() { Vec::new() } else { self.steps_to_forget(place.clone(), entry, scratch).await? };
        self.drop_entry(place, entry, steps).await
    }

    pub(super) async fn drop_entry(
        &self,
        Place { dir, name }: Place,
        entry: Entry,
        mut steps: Vec<Step>,
    ) -> Result<()> {
        let part = self.namespace.inode(dir).await?.home()?.ok_or(Error::Conflict)?.part_for(&name);
        steps.push(Step::SetEntry { part, name, from: Some(entry.inode), to: None });
        self.namespace.transact_and_invalidate(steps).await.map(drop)
    }
}
