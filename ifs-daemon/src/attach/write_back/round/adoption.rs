//! Bringing the records below a directory in line with where the directory is now: after it was moved in from the pool,
//! into scratch or out of it, and after the folder has got other patterns.
//!
//! Such a directory is marked as unadopted until each of its entries is right. Setting a subdirectory right marks that in
//! turn, so whoever takes the work over finds all that is left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::scratch::Patterns;
use ifs_proto::{
    Attachment, CopyChange, Destination, Entry, Error, Inode, InodeId, Name, Origin, OriginUpdate, Place, Result,
    SharedInode, Step, Update,
};

use super::{AT_ONCE, Tools};
use crate::attach::global::{Located, TEMPORARY_PREFIX};
use crate::attach::write_back::records::update_all;
use crate::namespace::ScratchRule;

const DIRECTORIES_AT_ONCE: usize = 16;
const BATCH: usize = 4096;

/// A directory whose entries are being set right.
struct Parent {
    id: InodeId,
    attachment: Attachment,
    rule: ScratchRule,
    patterns: Option<Arc<Patterns>>,
    /// `None` if the target does not have it.
    located: Option<Located>,
}

pub fn is_unadopted(inode: &Inode) -> bool {
    inode.links > 0 && inode.origin().is_some_and(|origin| origin.unadopted)
}

impl Tools {
    /// Goes through the directories and all below them that need it. Returns those that have failed.
    pub async fn adopt_below(&self, mut level: BTreeSet<InodeId>) -> BTreeMap<InodeId, Error> {
        let mut failures = BTreeMap::new();
        for _ in 0..MAX_DEPTH {
            let adopt = async |dir: InodeId| {
                let mut below = Vec::new();
                (dir, self.adopt_entries(dir, &mut below).await, below)
            };
            let adoptions: Vec<_> = std::mem::take(&mut level).into_iter().map(adopt).collect();
            for (dir, outcome, below) in
                stream::iter(adoptions).buffer_unordered(DIRECTORIES_AT_ONCE).collect::<Vec<_>>().await
            {
                failures.remove(&dir);
                failures.extend(outcome.err().filter(|error| *error != Error::Stale).map(|error| (dir, error)));
                level.extend(below);
            }
            if level.is_empty() {
                break;
            }
        }
        failures
    }

    async fn adopt_entries(&self, id: InodeId, below: &mut Vec<InodeId>) -> Result<()> {
        // This returns once no node has an older record of the directory cached. Whoever makes a name that the listing
        // below misses will therefore see the present one, and follow it.
        let dir = self.namespace.update(id, Update::Origin(OriginUpdate::Unadopt)).await?;
        let origin = dir.origin().filter(|_| dir.links > 0).ok_or(Error::Stale)?;
        let (attachment, rule) = (origin.attachment, self.namespace.scratch_rule(&dir).await?);
        let located = match self.global.locate(&dir).await {
            Err(Error::SourceChanged) => None,
            located => Some(located?),
        };
        // Names that the pool has not seen yet must be copied out of scratch, or removed from the target, like the rest.
        let needs_all = located.as_ref().is_some_and(|located| {
            located.is_scratch() != origin.is_scratch() || located.is_moving && rule.depends_on_path()
        });
        if dir.is_unlisted() {
            self.source.finish_lookups(id, needs_all).await?;
        }
        let parent = Parent { id, attachment, rule, patterns: self.namespace.patterns(attachment).await?, located };
        let mut outcome = Ok(());
        for entries in self.namespace.list_loaded(id).await?.chunks(BATCH) {
            outcome = outcome.and(self.adopt_batch(&parent, entries, below).await);
        }
        outcome?;
        self.namespace.update(id, Update::Origin(OriginUpdate::Adopted { marks: origin.marks })).await.map(drop)
    }

    async fn adopt_batch(&self, parent: &Parent, entries: &[(Name, Entry)], below: &mut Vec<InodeId>) -> Result<()> {
        let ids: Vec<_> = entries.iter().map(|named| named.1.inode).collect();
        let (mut updates, mut strangers) = (Vec::new(), Vec::new());
        for ((name, entry), found) in entries.iter().zip(self.namespace.locate_copies(&ids).await?) {
            let Some((inode, _)) = found else { continue };
            let (name, is_dir) = (Place { dir: parent.id, name: name.clone() }, entry.is_dir());
            let is_scratch = parent.rule.covers(&name.name, is_dir);
            let Some(origin) = inode.origin().filter(|origin| origin.has_name(&name)) else {
                let into = Destination { attachment: parent.attachment, is_scratch, affects_below: true };
                strangers.push(self.adopt_stranger(entry.inode, name, into));
                continue;
            };
            let copy = self.copy_change(parent, &inode, origin, &name, is_scratch).await?;
            let was_scratch = origin.scratch_names.binary_search(&name).is_ok();
            let is_right = copy.is_none() && is_scratch == was_scratch;
            let leads_on = is_dir && (!is_scratch || !origin.saved.names.is_empty());
            if origin.attachment.writable && (!is_right || leads_on) {
                updates.push((entry.inode, OriginUpdate::Classify { name, is_scratch, copy }));
            }
        }
        let ids: Vec<_> = updates.iter().map(|update| update.0).collect();
        let mut outcomes: Vec<_> = ids.into_iter().zip(update_all(&self.namespace, updates).await).collect();
        outcomes.extend(stream::iter(strangers).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await);
        below.extend(outcomes.iter().filter(|it| it.1.as_ref().is_ok_and(|it| is_unadopted(it))).map(|it| it.0));
        outcomes.into_iter().filter_map(|it| it.1.err()).find(|error| *error != Error::Stale).map_or(Ok(()), Err)
    }

    /// For an inode whose origin, if it has one, knows nothing of this name.
    async fn adopt_stranger(&self, id: InodeId, name: Place, into: Destination) -> (InodeId, Result<SharedInode>) {
        let namespace = &self.namespace;
        let adopted = namespace.cluster.retry(|| async {
            let dir = namespace.inode(name.dir).await?;
            // Whoever has changed the name since has seen the directory's origin.
            namespace.entry(&dir, &name.name).await?.0.filter(|entry| entry.inode == id).ok_or(Error::Stale)?;
            let part = dir.home()?.ok_or(Error::Conflict)?.part_for(&name.name);
            let still_there = Step::ExpectEntry { part, name: name.name.clone(), inode: id };
            let adopt = Update::Origin(OriginUpdate::Adopt { into, name: name.clone() });
            namespace.transact(vec![still_there, Step::Update(id, adopt)]).await?;
            // Another folder may have had the inode at that moment, and let go of it since.
            Some(namespace.inode(id).await?).filter(|inode| inode.origin().is_some()).ok_or(Error::Conflict)
        });
        let is_ours = |inode: SharedInode| match inode.attachment() == Some(into.attachment) {
            true => Ok(inode),
            false => {
                Err(Error::Failed(format!("its \"{}\" belongs to another attached folder", name.name.escape_ascii())))
            }
        };
        (id, adopted.await.and_then(is_ours))
    }

    /// What the target has under the very name that the mount has becomes scratch, or stops being so, where it lies.
    async fn copy_change(
        &self,
        parent: &Parent,
        inode: &Inode,
        origin: &Origin,
        place: &Place,
        is_scratch: bool,
    ) -> Result<Option<CopyChange>> {
        let Some(dir) = &parent.located else { return Ok(None) };
        let copy = || dir.copy_of(place);
        let is_kept = dir.holds_as_scratch(parent.patterns.as_deref(), &place.name, inode.is_dir(), is_scratch);
        if origin.saved.names.binary_search(place).is_ok() {
            return Ok(is_kept.then(|| CopyChange::BecomesScratch(copy())));
        }
        let Some(known) = origin.scratch_copy.as_deref() else { return Ok(None) };
        if self.global.locate_copy(origin.attachment.root, known).await?.path != dir.path.join(&place.name) {
            return Ok(None);
        }
        Ok(match is_scratch || dir.is_scratch() {
            true => Some(copy()).filter(|copy| copy.anchor != known.anchor).map(CopyChange::BecomesScratch),
            false => Some(CopyChange::BecomesSaved),
        })
    }

    /// Calls off the pending removals and renames of what new patterns have made scratch on the target.
    pub async fn spare_scratch(&self, attachment: Attachment) -> Result<()> {
        let Some(patterns) = self.namespace.patterns(attachment).await? else { return Ok(()) };
        let items = self.collector.collect(attachment.root, true).await?;
        let mut looks = Vec::new();
        for item in &items {
            for place in item.inode.origin().into_iter().flat_map(Origin::stale_names) {
                looks.push(async {
                    let dir = match self.global.locate_id(place.dir).await {
                        Err(Error::SourceChanged | Error::Stale) => return Ok(None),
                        dir => dir?,
                    };
                    let is_kept = !place.name.starts_with(TEMPORARY_PREFIX.as_bytes())
                        && dir.holds_as_scratch(Some(&patterns), &place.name, item.inode.is_dir(), true);
                    let copy = dir.copy_of(place);
                    Ok::<_, Error>(is_kept.then(|| (item.id, OriginUpdate::Spare { name: place.clone(), copy })))
                });
            }
        }
        let updates: Vec<_> = stream::iter(looks).buffered(AT_ONCE).try_collect().await?;
        let outcomes = update_all(&self.namespace, updates.into_iter().flatten().collect()).await;
        outcomes.into_iter().filter_map(Result::err).find(|error| *error != Error::Stale).map_or(Ok(()), Err)
    }
}
