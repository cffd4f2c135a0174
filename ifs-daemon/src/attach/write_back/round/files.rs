//! A round's work on everything but directories: choosing the files, and keeping many saves under way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use ifs_proto::{Changed, Error, InodeId, OriginUpdate, Place, Result, SavedState, acl};
use tokio::sync::{Semaphore, mpsc};

use super::commit::Ready;
use super::{Item, Round, Scope, Tools};
use crate::attach::links::SavedForm;
use crate::attach::write_back::records::update_all;
use crate::attach::write_back::restless::Resting;
use crate::attach::write_back::save::{Directory, Save, Work};
use crate::attach::write_back::target;
use crate::attach::write_back::writer::LARGE_BYTES;
use crate::runtime::Job;

/// Saves that are put on record together, and the most that are under way ahead of the one being committed.
const BEGUN_AT_ONCE: usize = 512;
const AHEAD: usize = 1024;
/// A file server makes one name at a time in each directory, so more would only use up the pool's calls.
const SMALL_FILES_PER_DIRECTORY: usize = 2;
/// Files whose bytes are in memory or on their way, of each size.
const SMALL_FILES: usize = 128;
const LARGE_FILES: usize = 32;
/// In a round with more files than this, one sync of the file system serves many small ones.
const SYNCED_SINGLY: usize = 128;

impl Item {
    /// A file that the mount has removed lives on under links that the pool has not seen, and they show its changes.
    fn changes_other_links(&self) -> bool {
        let has_edits = ![self.inode.version, SavedState::NO_VERSION].contains(&self.saved.version);
        let is_changed = has_edits || self.inode.origin().is_some_and(|origin| origin.changed != Changed::default());
        self.names.is_empty()
            && !self.saved.names.is_empty()
            && self.saved.other_links > 0
            && self.inode.layout().is_ok()
            && is_changed
    }
}

impl Round<'_> {
    /// Marks the files that this round leaves alone.
    pub(super) async fn choose_files(&mut self) {
        for id in self.chosen(|item| !item.inode.is_dir() && !item.names.is_empty()) {
            let (item, is_settled) = (&self.items[&id], self.is_settled(id));
            let (is_open, needs_bytes) = (self.tools.collector.is_being_written(&item.inode), item.needs_bytes());
            let form = if needs_bytes { self.tools.links.saved_form(&item.inode).await } else { Ok(None) };
            // What a link leads to may not be finished before the job says so.
            let is_copy = matches!(form, Ok(Some(SavedForm::Copy(_) | SavedForm::Dangling)));
            let waits = match self.scope {
                Scope::Rested | Scope::Still => is_open || is_copy || !is_settled,
                Scope::Closed => is_open || is_copy,
                Scope::ForRoom => is_copy,
                Scope::All => false,
            };
            if self.scope == Scope::Rested && !is_settled && !is_copy {
                self.report.resting.push(Resting { id, is_open });
            }
            if waits && needs_bytes && !is_open && !is_copy {
                self.hold_removals(id);
            }
            if let Err(error) = &form {
                self.fail(id, error).await;
            }
            self.items
                .entry(id)
                .and_modify(|item| (item.waits, item.form) = (waits || form.is_err(), form.unwrap_or_default()));
        }
    }

    /// Keeps later removals waiting for a file that stays unsaved.
    pub(super) fn hold_removals(&mut self, id: InodeId) {
        let inode = &self.items[&id].inode;
        // A version is the time of the last write.
        let written = if inode.version == 0 { inode.ctime } else { inode.version.cast_signed() };
        self.unsaved_since = self.unsaved_since.min(written);
    }

    /// Whether the file's names on the target stay as they are, because it is still being written.
    pub(super) fn keeps_hidden(&self, id: InodeId) -> bool {
        self.scope == Scope::ForRoom && self.tools.collector.is_being_written(&self.items[&id].inode)
    }

    pub(super) async fn place_files(&mut self) {
        let mut ids = self.chosen(|item| !item.inode.is_dir() && !item.names.is_empty() && !item.waits);
        if self.hurries {
            // An empty file may say that the others are complete.
            ids.sort_by_key(|id| self.items[id].inode.layout().map_or(0, |layout| layout.data_bytes().wrapping_sub(1)));
        }
        self.park_directories_in_the_way(&ids).await;
        ids.splice(0..0, self.chosen(|item| item.changes_other_links() && !item.waits));
        let (mut saves, mut directories, syncs) = (Vec::new(), BTreeMap::new(), ids.len() <= SYNCED_SINGLY);
        for id in ids {
            match self.plan(id, &mut directories, syncs).await {
                Ok(save) => saves.push(save),
                Err(error) => self.fail_save(id, &error).await,
            }
        }
        let last_in_directory: BTreeMap<_, _> = saves.iter().map(|save| (save.place.dir, save.id)).collect();
        let last_in_directory: BTreeSet<_> = last_in_directory.into_values().collect();
        let (sender, mut receiver) = mpsc::channel(AHEAD);
        let jobs = &self.tools.namespace.cluster.runtime.jobs;
        jobs.spawn("attach.begin_saves", begin_all(self.tools.clone(), saves, self.scope.is_background(), sender));
        let prepared = stream::poll_fn(|context| receiver.poll_recv(context)).buffered(AHEAD);
        let mut batches = prepared.filter_map(|ready| std::future::ready(ready.ok())).ready_chunks(AHEAD);
        while let Some(batch) = batches.next().await {
            self.commit_all(batch, &last_in_directory).await;
        }
    }

    /// Parking a directory changes the paths below it, so that is done before any is worked out.
    async fn park_directories_in_the_way(&mut self, ids: &[InodeId]) {
        for &id in ids {
            for place in self.items[&id].missing() {
                if self.occupants.get(&place).is_some_and(|other| self.items[other].inode.is_dir()) {
                    // If this fails, it fails again when the file's turn comes, and is reported then.
                    let _ = self.clear(&place, id).await;
                }
            }
        }
    }

    pub(super) async fn fail_save(&mut self, id: InodeId, error: &Error) {
        // Removing files is how a full target gets room.
        let is_full = matches!(error, Error::Os(libc::ENOSPC | libc::EDQUOT));
        self.report.target_full |= is_full;
        if self.items[&id].needs_bytes() && !is_full && *error != Error::Stale {
            self.hold_removals(id);
        }
        self.fail(id, error).await;
    }

    async fn plan(&self, id: InodeId, directories: &mut BTreeMap<InodeId, Directory>, syncs: bool) -> Result<Save> {
        let item = &self.items[&id];
        let kept = item.saved.names.iter().find(|name| item.names.binary_search(name).is_ok());
        let (work, place) = match kept.or(item.saved.names.first()).cloned() {
            Some(place) if !item.needs_bytes() => (Work::Attributes, place),
            Some(place) if item.inode.layout().is_ok() => (Work::Update, place),
            Some(place) => (Work::Create, place),
            None if self.keeps_hidden(id) => {
                (Work::Create, Place { dir: item.names[0].dir, name: target::temporary_name(id, "open") })
            }
            None => (Work::Create, item.names[0].clone()),
        };
        let directory = match directories.get(&place.dir) {
            Some(directory) => directory.clone(),
            None => directories.entry(place.dir).or_insert(self.describe(place.dir).await?).clone(),
        };
        let syncs = syncs || item.inode.size >= LARGE_BYTES;
        let (inode, attachment, form) = (item.inode.clone(), item.attachment, item.form.clone());
        Ok(Save {
            id,
            inode,
            attachment,
            work,
            place,
            directory,
            form,
            knows_all: item.is_early,
            is_open: self.tools.collector.is_being_written(&item.inode),
            syncs,
            interruptions: self.interruptions,
        })
    }

    pub(super) async fn describe(&self, id: InodeId) -> Result<Directory> {
        let (path, dir) = (self.dir_path(id).await?, self.tools.namespace.inode(id).await?);
        let visited = self.visited.get(&id).copied().unwrap_or_default();
        // Until the directory's own changes are saved, the target may still hand down what the job has taken away.
        let is_changed = dir.origin().is_some_and(|origin| origin.changed.mode || origin.changed.xattrs);
        let inherits = is_changed || dir.mode & libc::S_ISGID != 0 || dir.xattr(acl::DEFAULT).is_some();
        Ok(Directory { path, number: visited.before.map(|stamp| stamp.inode), inherits, is_new: visited.is_new })
    }
}

/// Puts the saves on record and starts preparing them, as far ahead as `started` has room. With `only_at_rest`, a file
/// that has changed since it was collected is left for later.
async fn begin_all(tools: Arc<Tools>, mut saves: Vec<Save>, only_at_rest: bool, started: mpsc::Sender<Job<Ready>>) {
    let [small, large] = [SMALL_FILES, LARGE_FILES].map(|count| Arc::new(Semaphore::new(count)));
    let jobs = &tools.namespace.cluster.runtime.jobs;
    let mut directories: BTreeMap<InodeId, Arc<Semaphore>> = BTreeMap::new();
    while !saves.is_empty() {
        let mut batch: Vec<_> = saves.drain(..BEGUN_AT_ONCE.min(saves.len())).collect();
        let begins =
            |save: &Save| save.work != Work::Attributes && save.interruptions == tools.writer.interruptions.get();
        let wanted: Vec<_> = batch.iter().map(begins).collect();
        let begin = |save: &Save| {
            (
                save.id,
                OriginUpdate::BeginSave { place: save.place.clone(), ctime: only_at_rest.then_some(save.inode.ctime) },
            )
        };
        let updates = batch.iter().zip(&wanted).filter(|save| *save.1).map(|save| begin(save.0));
        let mut begun = update_all(&tools.namespace, updates.collect()).await.into_iter();
        let mut may_start = Vec::new();
        for (save, is_begun) in batch.iter_mut().zip(wanted) {
            let begun = if is_begun { begun.next().unwrap_or(Err(Error::Stale)) } else { Ok(save.inode.clone()) };
            may_start.push(begun.and_then(|inode| {
                let is_unchanged = inode.ctime == save.inode.ctime;
                (save.inode, save.knows_all) = (inode, save.knows_all && is_unchanged);
                if only_at_rest && !is_unchanged { Err(Error::Conflict) } else { Ok(()) }
            }));
        }
        let written = batch.iter_mut().filter(|save| save.work != Work::Attributes);
        let written: Vec<_> = written.map(|save| (save.id, &mut save.inode)).collect();
        tools.writer.transfer.inline_small_files(written.into_iter()).await;
        for (save, may_start) in batch.into_iter().zip(may_start) {
            let new_directory = || Arc::new(Semaphore::new(SMALL_FILES_PER_DIRECTORY));
            let queues = match save.inode.size < LARGE_BYTES {
                true => vec![directories.entry(save.place.dir).or_insert_with(new_directory).clone(), small.clone()],
                false => vec![large.clone()],
            };
            let (tools, save) = (tools.clone(), Arc::new(save));
            let prepare = async move {
                let prepared = async {
                    let mut turns = Vec::new();
                    for queue in queues {
                        turns.push(queue.acquire_owned().await);
                    }
                    may_start.and(tools.check_in_charge(save.attachment.root).await)?;
                    tools.writer.prepare(&save).await
                };
                Ready { prepared: prepared.await, save }
            };
            if started.send(jobs.spawn("attach.prepare_save", prepare)).await.is_err() {
                return;
            }
        }
    }
}
