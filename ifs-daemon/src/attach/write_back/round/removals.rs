//! Removing from the target the names that the mount has given up.

use std::path::Path;

use futures_util::{StreamExt, stream};
use ifs_proto::{Error, InodeId, Name, Place, Result};

use super::leftovers::Shift;
use super::{AT_ONCE, Round};
use crate::attach::global::{Info, TEMPORARY_PREFIX};
use crate::attach::write_back::save::is_own_copy;
use crate::attach::write_back::target::{self, Likeness};

/// Removals that are put on record together.
const BATCH: usize = 1024;

const CHANGED_STAYS: &str = "this job removed it, but it was changed there from outside, so it stays";
const FILLED_STAYS: &str = "this job removed it, but it holds files from outside, so it stays";
const SCRATCH_STAYS: &str = "this job removed it, but it holds scratch or other files that were there, so it stays";

/// A pattern that matches the file and, most likely, others of its kind.
fn scratch_pattern(path: &Path, is_at_top: bool) -> String {
    match (path.parent().and_then(Path::file_name).filter(|_| !is_at_top), path.extension()) {
        (Some(folder), _) => format!("{}/", folder.display()),
        (None, Some(extension)) => format!("*.{}", extension.display()),
        (None, None) => path.file_name().unwrap_or_default().display().to_string(),
    }
}

impl Round<'_> {
    pub(super) async fn remove(&mut self) {
        let mut names = Vec::new();
        for id in self.chosen(|item| !item.inode.is_dir()) {
            for place in self.items[&id].stale() {
                match self.decide(id, &place).await {
                    Ok(Some(is_replaced)) => names.push((id, place, is_replaced)),
                    Ok(None) => {}
                    Err(error) => self.fail(id, &error).await,
                }
            }
        }
        for batch in names.chunks(BATCH) {
            self.tools.source.close_everywhere(batch.iter().map(|name| name.0).collect()).await;
            let removals: Vec<_> =
                batch.iter().map(|(id, place, is_replaced)| self.remove_file(*id, place, *is_replaced)).collect();
            let outcomes = stream::iter(removals).buffered(AT_ONCE).collect().await;
            self.record_removals(batch.iter().map(|name| (name.0, &name.1)), outcomes, CHANGED_STAYS).await;
        }
        self.remove_directories().await;
    }

    /// `None` if the name stays for now, and else whether another file has taken it already.
    async fn decide(&mut self, id: InodeId, place: &Place) -> Result<Option<bool>> {
        let (item, namespace) = (&self.items[&id], &self.tools.namespace);
        // A name that the mount has given to another file is replaced in one step, when that file is saved.
        // The source is not asked, since that may wait for this very round.
        let entry = namespace
            .cluster
            .retry(|| async { namespace.entry(&*namespace.inode(place.dir).await?, &place.name).await });
        let mut heir = entry.await?.0.filter(|entry| !entry.is_dir());
        if let Some(entry) = heir
            && let Ok(inode) = namespace.inode(entry.inode).await
            && let Some(origin) = inode.origin()
        {
            if entry.inode != id && origin.saved.names.contains(place) {
                return Ok(Some(true));
            }
            heir.take_if(|_| origin.scratch_names.contains(place));
        }
        let is_still_needed =
            !item.names.is_empty() && !item.names.iter().any(|name| item.saved.names.binary_search(name).is_ok());
        if is_still_needed
            || heir.is_some()
            || !self.is_settled(id)
            || item.inode.ctime >= self.unsaved_since
            || self.report.failed.contains_key(&id)
        {
            return self.postpone().map(|()| None);
        }
        // With several names to remove, the rescue must come before the first, as all go at once.
        if item.names.is_empty() && (item.inode.links > 0 || item.is_open) {
            self.bring_in(id).await?;
        }
        Ok(Some(false))
    }

    /// Returns whether nothing was left that the user should hear of.
    async fn remove_file(&self, id: InodeId, place: &Place, is_replaced: bool) -> Result<bool> {
        if is_replaced {
            return Ok(true);
        }
        let (item, path) = (&self.items[&id], self.path(place).await?);
        let (expected, is_link) = (item.expected(), item.inode.mode & libc::S_IFMT == libc::S_IFLNK);
        if item.inode.links == 0 && item.inode.origin().is_some_and(|origin| !origin.imported) {
            let pattern = scratch_pattern(path.plain(), place.dir == self.root);
            self.tools.global.stats.note_short_lived(pattern, item.saved.size);
        }
        let was_being_saved =
            item.inode.origin().is_some_and(|origin| origin.edits.in_doubt || origin.saving.is_some());
        let is_half_saved =
            move |found: Info| was_being_saved && expected.stamp.is_some_and(|it| it.inode == found.stamp.inode);
        let remove = move || match expected.look(&path)? {
            (_, None) => Ok(true),
            (_, Some(found)) if is_half_saved(found) => target::remove_copy(&path).map(|()| true),
            (Likeness::Other, _) if !(is_link && is_own_copy(&path, Some(expected))?) => Ok(false),
            _ => target::remove_copy(&path).map(|()| true),
        };
        self.on_target(item.attachment, remove).await
    }

    async fn record_removals(
        &mut self,
        names: impl Iterator<Item = (InodeId, &Place)>,
        outcomes: Vec<Result<bool>>,
        stays: &str,
    ) {
        let mut updates = Vec::new();
        for ((id, place), outcome) in names.zip(outcomes) {
            match outcome {
                Ok(is_gone) => {
                    if !is_gone {
                        let note = self.tools.line(self.root, Some(place), stays.into()).await;
                        self.report.notes.push(ifs_proto::control::Unsaved { is_note: true, ..note });
                    }
                    updates.push(self.progress_without(id, place));
                }
                Err(error) => self.fail(id, &error).await,
            }
        }
        let failures = self.record_all(updates).await;
        self.fail_all(failures).await;
    }

    /// The deepest first, each as soon as the target has nothing of the round's in it.
    async fn remove_directories(&mut self) {
        let mut waiting = self.chosen(|item| item.inode.is_dir() && !item.stale().is_empty() && !item.waits);
        loop {
            let is_ready = |id: &mut InodeId| {
                self.items[id].names.is_empty() && self.is_settled(*id) && self.saved_children(*id).next().is_none()
            };
            let ready: Vec<_> = waiting.extract_if(.., is_ready).collect();
            let ready: Vec<_> = ready.into_iter().filter_map(|id| Some((id, self.items[&id].stale().pop()?))).collect();
            if ready.is_empty() {
                return self.fail_all(waiting.into_iter().map(|id| (id, Error::Conflict))).await;
            }
            let remove = async |id: InodeId, place: &Place| {
                let path = self.path(place).await?;
                self.on_target(self.items[&id].attachment, move || target::remove_directory(id, &path)).await
            };
            let removals: Vec<_> = ready.iter().map(|(id, place)| remove(*id, place)).collect();
            let outcomes: Vec<_> = stream::iter(removals).buffered(AT_ONCE).collect().await;
            let left = ready.iter().zip(&outcomes).filter(|it| *it.1 == Ok(false)).map(|((id, place), _)| {
                let is_parked = place.name.starts_with(TEMPORARY_PREFIX.as_bytes());
                let name = if is_parked { target::displaced_name(*id).as_bytes().into() } else { place.name.clone() };
                Shift { from: (*id, Name::default()), to: (place.dir, name) }
            });
            self.follow_scratch(left.collect()).await;
            let stays = if self.has_scratch().await { SCRATCH_STAYS } else { FILLED_STAYS };
            self.record_removals(ready.iter().map(|name| (name.0, &name.1)), outcomes, stays).await;
        }
    }
}
