//! Giving prepared files their names, and putting the outcomes on record.
//!
//! No file is named before all that were changed before it have been written and synced. Within a directory the names
//! then follow in that order, while directories go side by side. A file that may well say that others are complete
//! waits for all their names: an empty one, a link, an append, and the last in its directory.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::sync::Arc;

use futures_util::future::join_all;
use ifs_proto::{Error, InodeId, OriginUpdate, Result, SavedState, Step, Update};
use tokio::sync::watch;

use super::Round;
use super::moves::{NEWER_STAYS, OLDER_REPLACED};
use crate::attach::links::SavedForm;
use crate::attach::write_back::save::{Outcome, Prepared, Save, Work};
use crate::attach::write_back::target::{self, Rival};

pub struct Ready {
    pub save: Arc<Save>,
    pub prepared: Result<Prepared>,
}

struct Commit {
    save: Arc<Save>,
    prepared: Result<Prepared>,
    /// The item whose name it takes.
    occupant: Option<InodeId>,
    waits_for_all: bool,
}

struct Committed {
    save: Arc<Save>,
    outcome: Result<Outcome>,
    occupant: Option<InodeId>,
    /// After a failure, whether the file under the final name may have been changed.
    may_have_written: bool,
}

impl Round<'_> {
    pub(super) async fn commit_all(&mut self, mut batch: Vec<Ready>, last_in_directory: &BTreeSet<InodeId>) {
        self.sync(&mut batch).await;
        let mut together = Vec::new();
        for Ready { save, prepared } in batch {
            self.items.entry(save.id).and_modify(|item| item.inode = save.inode.clone());
            let waits_for_all = save.inode.size == 0
                || save.inode.layout().is_err()
                || matches!(prepared, Ok(Prepared::Append))
                || last_in_directory.contains(&save.id);
            let mut commit = Commit {
                prepared,
                occupant: None,
                waits_for_all: waits_for_all && save.work != Work::Attributes,
                save,
            };
            if self.is_simple(&mut commit) {
                together.push(commit);
            } else {
                self.commit_together(std::mem::take(&mut together)).await;
                self.commit_alone(commit).await;
            }
        }
        self.commit_together(together).await;
    }

    /// One call for each file system makes the bytes of all the small files safe.
    async fn sync(&self, batch: &mut [Ready]) {
        let mut synced = BTreeMap::new();
        for Ready { save, prepared } in batch {
            if save.syncs || !matches!(prepared, Ok(Prepared::Staged { .. })) {
                continue;
            }
            if let btree_map::Entry::Vacant(first) = synced.entry(save.attachment.device) {
                let file = save.temporary();
                first.insert(self.on_target(save.attachment, move || target::sync_file_system(&file)).await);
            }
            if let Err(error) = synced[&save.attachment.device].clone() {
                self.call_off(save, prepared, error).await;
            }
        }
    }

    async fn call_off(&self, save: &Save, prepared: &mut Result<Prepared>, error: Error) {
        if matches!(prepared, Ok(Prepared::Staged { .. })) {
            // What is left of it is replaced at the next attempt.
            let _ = self.tools.writer.discard(save).await;
        }
        *prepared = Err(error);
    }

    /// Whether the commit changes no name but its own, and so can run beside others. Finds its occupant if so.
    fn is_simple(&self, commit: &mut Commit) -> bool {
        let (save, item) = (&commit.save, &self.items[&commit.save.id]);
        if commit.prepared.is_err() {
            return true;
        }
        if save.work != Work::Create {
            return item.names == item.saved.names && item.names.binary_search(&save.place).is_ok();
        }
        commit.occupant = self.occupants.get(&save.place).copied();
        let is_dispensable = |other: &super::Item| {
            !other.inode.is_dir() && other.names.is_empty() && other.saved.other_links == 0 && !other.needs_rescue()
        };
        item.names == [save.place.clone()]
            && item.saved.names.is_empty()
            && commit.occupant.is_none_or(|other| is_dispensable(&self.items[&other]))
    }

    async fn commit_alone(&mut self, mut commit: Commit) {
        let (save, id) = (commit.save.clone(), commit.save.id);
        let cleared = match save.work {
            Work::Create => self.clear(&save.place, id).await.map(|occupant| commit.occupant = occupant),
            // The file has been parked since its path was worked out.
            _ if !self.items[&id].saved.names.contains(&save.place) => Err(Error::Conflict),
            _ => Ok(()),
        };
        if let Err(error) = cleared {
            self.call_off(&save, &mut commit.prepared, error).await;
        }
        let is_done = self.commit_together(vec![commit]).await;
        if is_done
            && !self.keeps_hidden(id)
            && let Err(error) = self.move_file(id).await
        {
            self.fail_save(id, &error).await;
        }
    }

    /// Returns whether all were saved.
    async fn commit_together(&mut self, commits: Vec<Commit>) -> bool {
        let mut by_directory: BTreeMap<InodeId, Vec<(usize, Commit)>> = BTreeMap::new();
        let unfinished = &watch::Sender::new(BTreeSet::from_iter(0..commits.len()));
        for (turn, commit) in commits.into_iter().enumerate() {
            by_directory.entry(commit.save.place.dir).or_default().push((turn, commit));
        }
        let round = &*self;
        let directories = by_directory.into_values().map(|commits| async move {
            let mut done = Vec::new();
            for (turn, commit) in commits {
                if commit.waits_for_all {
                    let _ = unfinished.subscribe().wait_for(|turns| turns.first() == Some(&turn)).await;
                }
                done.push(round.commit(commit).await);
                unfinished
                    .send_if_modified(|turns| turns.remove(&turn) && turns.first().is_none_or(|&first| first > turn));
            }
            done
        });
        let done = join_all(directories).await.into_iter().flatten().collect();
        self.record_outcomes(done).await
    }

    async fn commit(&self, Commit { save, mut prepared, occupant, .. }: Commit) -> Committed {
        let is_marker = save.inode.size == 0 && save.work == Work::Create;
        let was_interrupted = self.tools.writer.interruptions.get() != self.interruptions;
        let may_go = if is_marker && was_interrupted {
            Err(Error::Interrupted)
        } else {
            self.tools.check_in_charge(self.root).await
        };
        if let Err(error) = may_go {
            self.call_off(&save, &mut prepared, error).await;
        }
        let may_have_written = match &prepared {
            Ok(Prepared::Staged { .. }) => save.work == Work::Create,
            Ok(_) => true,
            Err(error) => save.work == Work::Update && *error != Error::Interrupted && !self.is_untouched(&save).await,
        };
        let expected = occupant
            .or(Some(save.id).filter(|id| self.occupants.get(&save.place) == Some(id)))
            .map(|id| self.items[&id].expected());
        let outcome = match prepared {
            Ok(prepared) => self.tools.writer.commit(&save, prepared, expected).await,
            Err(error) => Err(error),
        };
        Committed { save, outcome, occupant, may_have_written }
    }

    /// Whether the target still has the file as it was last saved.
    async fn is_untouched(&self, save: &Save) -> bool {
        let (path, expected) = (save.path(), self.items[&save.id].expected());
        let looked = self.on_target(save.attachment, move || expected.look(&path)).await;
        looked.is_ok_and(|looked| looked.0 > target::Likeness::Other)
    }

    async fn record_outcomes(&mut self, done: Vec<Committed>) -> bool {
        let (mut updates, mut later, mut all_saved) = (Vec::new(), Vec::new(), true);
        for Committed { save, outcome, occupant, may_have_written } in done {
            let (id, inode, abandon) = (save.id, &save.inode, (save.id, OriginUpdate::AbandonSave { in_doubt: false }));
            all_saved &= matches!(outcome, Ok(Outcome::Saved { .. } | Outcome::AttributesSet { .. }));
            match outcome {
                Ok(Outcome::Saved { written, rival, reloads }) => {
                    updates.extend(occupant.map(|other| self.progress_without(other, &save.place)));
                    updates.push(self.progress(id, |saved| {
                        let mut names = std::mem::take(&mut saved.names);
                        names.extend((!names.contains(&save.place)).then(|| save.place.clone()));
                        *saved = SavedState {
                            names,
                            stamp: Some(written.stamp),
                            version: inode.version,
                            size: inode.size,
                            ctime: inode.ctime,
                            ..*saved
                        };
                    }));
                    self.touch(save.place.dir);
                    self.report.saved_files += 1;
                    self.note_saved(&save, written.notes, rival).await;
                    later.extend(reloads.then_some((save, None)));
                }
                Ok(Outcome::AttributesSet { stamp, notes }) => {
                    updates.push(
                        self.progress(id, |saved| (saved.stamp, saved.ctime) = (stamp.or(saved.stamp), inode.ctime)),
                    );
                    self.note(id, notes).await;
                }
                Ok(Outcome::Vanished) => {
                    updates.extend([abandon, self.progress_without(id, &save.place)]);
                    self.hold_removals(id);
                    self.report.again.push(id);
                }
                Ok(Outcome::Newer { is_same_file }) => {
                    updates.push(abandon);
                    later.push((save, Some(is_same_file)));
                }
                Ok(Outcome::Undecided) => {
                    updates.push(abandon);
                    // The kernel tells of a close a little late.
                    if self.tools.collector.stays_open(id).await != Ok(true) {
                        self.report.again.push(id);
                    }
                }
                Ok(Outcome::Unwritten(error)) => {
                    updates.push(abandon);
                    self.fail_save(id, &error).await;
                }
                Err(error) => {
                    updates.extend((!may_have_written && save.work != Work::Attributes).then_some(abandon));
                    self.fail_save(id, &error).await;
                }
            }
        }
        for (id, error) in self.record_all(updates).await {
            all_saved = false;
            self.fail_save(id, &error).await;
        }
        for (save, newer) in later {
            let outcome = match newer {
                // If the job has written more meanwhile, the next save takes the other jobs' bytes in.
                None => self.reload(&save).await.or(Ok(())),
                Some(true) => self.take_newer_bytes(&save).await,
                Some(false) => self.give_way(save.id, &save.place).await,
            };
            if let Err(error) = outcome {
                self.fail_save(save.id, &error).await;
            }
        }
        all_saved
    }

    async fn note_saved(&mut self, save: &Save, mut notes: Vec<String>, rival: Rival) {
        notes.extend((rival == Rival::Older).then(|| OLDER_REPLACED.into()));
        if let Some(form) = &save.form {
            notes.extend(
                (*form == SavedForm::Dangling)
                    .then(|| "it is a link into the pool, and leads nowhere once the job has ended".into()),
            );
            self.report.links.push((save.id, self.tools.links.sum(form).await));
        }
        if self.tools.links.leads_to_scratch(&save.inode, save.form.as_ref()).await == Ok(true) {
            notes.push("it is a link into scratch, and what the job has put there is not saved".into());
        }
        self.note(save.id, notes).await;
    }

    async fn take_newer_bytes(&mut self, save: &Save) -> Result<()> {
        self.refuse_while_open(save.id).await?;
        self.reload(save).await?;
        self.note(save.id, [NEWER_STAYS.into()]).await;
        Ok(())
    }

    /// Makes the inode stand for the file as the target has it now, unless the job has changed it since the save began.
    async fn reload(&mut self, save: &Save) -> Result<()> {
        let source = self.examine(&save.place).await?;
        source.layout().map_err(|_| Error::Conflict)?;
        let reload = OriginUpdate::Reload { ctime: save.inode.ctime, source: Box::new(source), bytes: true };
        self.tools.namespace.transact_and_invalidate(vec![Step::Update(save.id, Update::Origin(reload))]).await?;
        self.look_again(save.id).await
    }
}
