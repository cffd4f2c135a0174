//! Looking at an attached folder's source again, as far as the pool has seen it, one level of directories at a time.
//!
//! A file whose bytes have changed becomes a new inode, so that no descriptor reads some old bytes and some new. Its name
//! passes to the new inode in one step. What the pool has not saved yet is left alone, and so is scratch, unless the job has
//! only read it.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use ifs_proto::{Entry, Error, Inode, InodeId, Name, OriginUpdate, Place, Result, SharedInode, Step, Update};

use super::Attachments;
use super::dropping::{AT_ONCE, Scratch};
use super::source::{Arrival, OpenDirectory};
use super::write_back::Turn;

/// How a directory in the pool differs from its source.
#[derive(Default)]
struct Differences {
    /// Names for which the pool has no file, each with its whiteout if it has one.
    new: Vec<(Name, Option<Entry>, Option<Inode>)>,
    /// Entries whose files are gone, or are others now.
    outdated: Vec<(Name, Entry, Option<Inode>)>,
    /// Inodes with other attributes at the source.
    changed: Vec<(InodeId, SharedInode, Inode)>,
    subdirectories: Vec<InodeId>,
    /// The directory itself, as the pool and the source have it.
    own: Option<(SharedInode, Inode)>,
}

fn stamp(inode: &Inode) -> Option<ifs_proto::Stamp> {
    inode.origin()?.saved.stamp
}

fn is_same_file(known: &Inode, found: &Inode) -> bool {
    let same_bytes =
        stamp(known).zip(stamp(found)).is_some_and(|(then, now)| then.inode == now.inode && then.has_bytes_of(&now));
    let same_size = known.layout().is_err() || known.size == found.size;
    known.mode & libc::S_IFMT == found.mode & libc::S_IFMT && (known.is_dir() || same_bytes && same_size)
}

/// Whether the pool has not written it, so that any change of its ctime may be one of its bytes.
fn is_only_read(known: &Inode) -> bool {
    let is_as_found = |imported| imported && known.version == 0 && known.has_source_bytes();
    known.origin().is_some_and(|origin| !origin.attachment.writable || is_as_found(origin.imported))
}

fn has_same_attributes(known: &Inode, found: &Inode) -> bool {
    let links = |inode: &Inode| inode.origin().map(|origin| origin.known_links() + origin.saved.other_links);
    let times = |inode: &Inode| {
        let mtime = |stamp: ifs_proto::Stamp| if inode.is_dir() { stamp.mtime } else { inode.mtime };
        stamp(inode).map(|stamp| (mtime(stamp), is_only_read(known).then_some(stamp.ctime)))
    };
    (known.mode, known.uid, known.gid, links(known), times(known))
        == (found.mode, found.uid, found.gid, links(found), times(found))
        && known.xattrs().eq(found.xattrs())
}

fn has_own_changes(dir: &Inode) -> bool {
    dir.is_unsaved() || dir.origin().is_some_and(|origin| origin.is_scratch()) && !dir.is_untouched_scratch()
}

impl Attachments {
    /// Goes on past a directory that cannot be read, and fails at the end.
    pub(super) async fn refresh_tree(&self, turn: &Turn, top: InodeId) -> Result<()> {
        let inode = self.namespace.inode(top).await?;
        let origin = inode.origin().ok_or(Error::Stale)?;
        let names = origin.mount_names().map(|place| (place.dir, Some(place.name.clone())));
        let (mut level, mut outcome) = (if inode.is_dir() { vec![(top, None)] } else { names.collect() }, Ok(()));
        while !level.is_empty() {
            let comparisons: Vec<_> = level.iter().map(|(dir, only)| self.compare(*dir, only.as_ref())).collect();
            let mut found = Vec::new();
            for ((dir, _), compared) in
                level.iter().zip(stream::iter(comparisons).buffered(AT_ONCE).collect::<Vec<_>>().await)
            {
                match compared {
                    Ok(differences) => found.push((*dir, differences)),
                    Err(Error::Stale) => {}
                    Err(error) => outcome = outcome.and(Err(self.blame(*dir, error).await)),
                }
            }
            level = found.iter().flat_map(|it| &it.1.subdirectories).map(|&dir| (dir, None)).collect();
            // Names that the mount has given up, and the target not yet, must not come back. They are asked for after the
            // comparison, so that none that it has missed in the mount is missed here too.
            let may_return = origin.attachment.writable && found.iter().any(|it| !it.1.new.is_empty());
            let displaced =
                if may_return { self.write_back.collector().collect(turn.root, true).await? } else { Vec::new() };
            let leaving: BTreeSet<_> = displaced
                .iter()
                .filter_map(|item| item.inode.origin())
                .flat_map(|origin| &origin.saved.names)
                .collect();
            let reloads: Vec<_> = found
                .iter_mut()
                .flat_map(|it| it.1.changed.drain(..))
                .map(|(id, known, found)| self.reload(id, known, found))
                .collect();
            if stream::iter(reloads).buffer_unordered(AT_ONCE).count().await > 0 {
                self.source.forget_linked_files(turn.root);
            }
            let updates: Vec<_> = found
                .into_iter()
                .map(|(dir, differences)| self.take_in(turn.root, dir, differences, &leaving))
                .collect();
            outcome = stream::iter(updates)
                .buffer_unordered(AT_ONCE)
                .fold(outcome, async |first, next| first.and(next))
                .await;
        }
        outcome
    }

    async fn blame(&self, dir: InodeId, error: Error) -> Error {
        match self.global.locate_id(dir).await {
            Ok(located) => Error::Failed(format!("{:?}: {error}", located.path.plain())),
            Err(_) => error,
        }
    }

    async fn compare(&self, id: InodeId, only: Option<&Name>) -> Result<Differences> {
        let (dir, mut differences) = (self.source.open_directory(id, true).await?, Differences::default());
        // The target does not have the directory yet, or it stands for the pool's own mount point.
        if stamp(&dir.inode).is_none() && !dir.inode.is_attachment_root() {
            return Ok(differences);
        }
        let own = self.source.examine_directory(&dir).await?;
        if own.is_none() && dir.inode.is_attachment_root() {
            return Err(Error::Os(libc::ENOENT));
        }
        differences.own = own.filter(|_| only.is_none()).map(|own| (dir.inode.clone(), own));
        let mut known: BTreeMap<_, _> = self
            .namespace
            .list_with_whiteouts(id)
            .await?
            .into_iter()
            .map(|(name, entry)| (name, Some(entry)))
            .collect();
        if dir.inode.is_unlisted() {
            self.source.forget_names(id).await?;
        } else if only.is_none() {
            for (name, _) in self.source.read_names(&dir, usize::MAX).await?.unwrap_or_default() {
                known.entry(name).or_default();
            }
        }
        known.retain(|name, _| only.is_none_or(|only| only == name));
        // In an unlisted directory a whiteout can simply go, and the next lookup asks the source. One of scratch may stand
        // for a removal, which the source never hears of.
        let rule = self.namespace.scratch_rule(&dir.inode).await?;
        let may_go = |name: &Name| dir.inode.is_unlisted() && !rule.covers(name, true) && !rule.covers(name, false);
        let whiteouts = known.extract_if(.., |name, entry| entry.is_some_and(|it| it.is_whiteout()) && may_go(name));
        differences.new.extend(whiteouts.map(|(name, entry)| (name, entry, None)));
        let ids: Vec<_> =
            known.values().flatten().filter(|entry| !entry.is_whiteout()).map(|entry| entry.inode).collect();
        let mut inodes = self.namespace.locate_copies(&ids).await?.into_iter().map(|holdings| Some(holdings?.0));
        let mut asked = Vec::new();
        for (name, entry) in known {
            let Some(real) = entry.filter(|entry| !entry.is_whiteout()) else {
                let is_scratch = rule.covers(&name, true) && rule.covers(&name, false);
                asked.extend((!is_scratch).then_some((name, entry, None)));
                continue;
            };
            let Some(inode) = inodes.next().flatten() else { continue };
            match self.is_pools(&dir, &name, &inode).await {
                true => differences.subdirectories.extend(real.is_dir().then_some(real.inode)),
                false => asked.push((name, entry, Some(inode))),
            }
        }
        let names: Vec<_> = asked.iter().map(|asked| asked.0.clone()).collect();
        for ((name, entry, inode), found) in asked.into_iter().zip(self.source.examine(&dir, &names, true).await?) {
            let Some((entry, inode)) = entry.zip(inode) else {
                let found = found.filter(|found| found.origin().is_some_and(|origin| !origin.is_scratch()));
                differences.new.extend(found.map(|found| (name, entry, Some(found))));
                continue;
            };
            match found {
                Some(found) if is_same_file(&inode, &found) && entry.is_dir() => {
                    differences.subdirectories.push(entry.inode)
                }
                Some(found) if is_same_file(&inode, &found) => {
                    differences.changed.extend((!has_same_attributes(&inode, &found)).then_some((
                        entry.inode,
                        inode,
                        found,
                    )));
                }
                found => differences.outdated.push((name, entry, found)),
            }
        }
        Ok(differences)
    }

    /// Whether what the pool has under the name is its own work, and so not to be compared with the source.
    async fn is_pools(&self, dir: &OpenDirectory, name: &Name, inode: &Inode) -> bool {
        let Some(origin) = inode.origin() else { return true };
        if inode.is_unsaved() || self.write_back.collector().is_being_written(inode) {
            return true;
        }
        if origin.scratch_names.binary_search(&Place { dir: dir.id, name: name.clone() }).is_err() {
            return false;
        }
        // Its directory may have been copied out of scratch without it.
        let here = dir.located.as_ref().map(|dir| dir.path.join(name));
        !inode.is_untouched_scratch() || self.global.locate(inode).await.ok().map(|located| located.path) != here
    }

    /// An inode that the job has changed since it was compared keeps what it has.
    async fn reload(&self, id: InodeId, known: SharedInode, source: Inode) {
        let may_differ = known.mtime != source.mtime || is_only_read(&known);
        let (bytes, mtime) = (known.has_source_bytes() && may_differ, source.mtime);
        let mut steps = vec![Step::Update(
            id,
            Update::Origin(OriginUpdate::Reload { ctime: known.ctime, source: Box::new(source), bytes }),
        )];
        if let Ok(now) = self.namespace.inode(id).await
            && let Ok(Some(home)) = now.home()
        {
            steps.push(Step::TouchPart { part: home.head, mtime, by_hand: true });
        }
        let _ = self.namespace.transact_and_invalidate(steps).await;
    }

    async fn take_in(
        &self,
        root: InodeId,
        dir: InodeId,
        differences: Differences,
        leaving: &BTreeSet<&Place>,
    ) -> Result<()> {
        let Differences { mut new, outdated, own, .. } = differences;
        new.retain(|new| !leaving.contains(&Place { dir, name: new.0.clone() }));
        let is_changed = !outdated.is_empty() || new.iter().any(|new| new.2.is_some());
        let (fresh, whiteouts): (Vec<_>, Vec<_>) = new.into_iter().partition(|new| new.1.is_none());
        self.source
            .enter(
                root,
                dir,
                fresh.into_iter().map(|(name, _, inode)| Arrival { name, inode, replaces: None }).collect(),
            )
            .await?;
        let replace = async |(name, entry, inode): (Name, Entry, Option<Inode>)| {
            let steps = if entry.is_whiteout() {
                Vec::new()
            } else {
                self.drop_below(Place { dir, name: name.clone() }, entry, Scratch::Stays).await?
            };
            self.source.enter(root, dir, vec![Arrival { name, inode, replaces: Some((entry, steps)) }]).await
        };
        let whiteouts = whiteouts.into_iter().map(|(name, _, inode)| (name, Entry::WHITEOUT, inode));
        let replacements: Vec<_> = whiteouts.chain(outdated).map(replace).collect();
        for outcome in stream::iter(replacements).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            // A name that the job has changed meanwhile is the job's.
            outcome.or_else(|error| {
                if matches!(error, Error::Conflict | Error::Stale | Error::NotEmpty) { Ok(()) } else { Err(error) }
            })?;
        }
        if let Some((known, found)) =
            own.filter(|(known, found)| !has_own_changes(known) && (is_changed || !has_same_attributes(known, found)))
        {
            self.reload(dir, known, found).await;
        }
        Ok(())
    }
}
