//! Saving one file, in two steps: preparing, which shows nothing on the target and runs for many files at once, and
//! committing, which does and runs in order.
//!
//! A file is written under a temporary name and renamed, unless a rename would lose something or the edits are few.

use std::sync::Arc;

use ifs_proto::{Attachment, Body, Changed, Edits, Error, Inode, InodeId, Origin, Place, Result, SharedInode, Stamp};
use rustix::process::geteuid;

use super::attributes::Setter;
use super::join::{self, JOINED};
use super::target::{self, Claim, Expected, Likeness, Rival};
use super::writer::{Job, LARGE_BYTES, Method, WRITE_BYTES, Writer, Written};
use crate::attach::global::{GlobalPath, Info, Xattrs, read_xattrs};
use crate::attach::links::SavedForm;

/// What a round knows of a directory on the target.
#[derive(Clone)]
pub struct Directory {
    pub path: GlobalPath,
    pub number: Option<u64>,
    /// It hands down its group or an access control list.
    pub inherits: bool,
    /// This round has made it, so it holds nothing from outside.
    pub is_new: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Create,
    /// The target has older bytes under the name.
    Update,
    /// The target has its bytes.
    Attributes,
}

#[derive(Clone)]
pub struct Save {
    pub id: InodeId,
    /// As it was when the save was put on record.
    pub inode: SharedInode,
    pub attachment: Attachment,
    pub work: Work,
    pub place: Place,
    pub directory: Directory,
    /// For a symbolic link into the pool.
    pub form: Option<SavedForm>,
    /// Whether the round knows of all the changes that came before the inode's.
    pub knows_all: bool,
    /// Whether the job has it open for writing.
    pub is_open: bool,
    /// Whether it is synced by itself, not with others.
    pub syncs: bool,
    pub interruptions: u64,
}

pub enum Prepared {
    /// Lies under its temporary name. `replaces` is what an update has found under the final one.
    Staged {
        written: Written,
        replaces: Option<Stamp>,
        rival: Rival,
    },
    Edit {
        found: Stamp,
        rival: Rival,
    },
    Append,
    Attributes,
    Finished(Outcome),
}

pub enum Outcome {
    /// With `reloads`, the file on the target has other jobs' bytes too.
    Saved { written: Written, rival: Rival, reloads: bool },
    /// The stamp is `None` if the bytes on the target are not the ones that were saved.
    AttributesSet { stamp: Option<Stamp>, notes: Vec<String> },
    /// The target has something newer under the name: another file, or the same one changed.
    Newer { is_same_file: bool },
    /// The target no longer has the file under that name.
    Vanished,
    /// The target's file begins with all that this one has so far, and the job has it open.
    Undecided,
    /// The save has failed, and the target is as it was.
    Unwritten(Error),
}

impl Save {
    pub fn path(&self) -> GlobalPath {
        self.directory.path.join(&self.place.name)
    }

    pub fn temporary(&self) -> GlobalPath {
        self.directory.path.join(&target::temporary_name(self.id, "new"))
    }

    fn origin(&self) -> Result<&Origin> {
        self.inode.origin().ok_or(Error::Stale)
    }

    fn edits(&self) -> Result<&Edits> {
        Ok(&self.origin()?.saving.as_ref().ok_or(Error::Conflict)?.edits)
    }

    fn claim(&self, replaces: Option<Expected>) -> Claim {
        let Inode { size, mtime, ctime, version, .. } = *self.inode;
        // A version is the time of the last write.
        let made = if self.work == Work::Update && version > 0 { version.cast_signed() } else { ctime };
        Claim { replaces, made, size, mtime, knows_all: self.knows_all }
    }

    fn job(&self, path: GlobalPath, inode: SharedInode, changed: Changed, method: Method) -> Job {
        Job { attachment: self.attachment, id: self.id, inode, path: path.plain().into(), changed, method }
    }

    fn creation(&self, inode: SharedInode, changed: Changed) -> Job {
        let Directory { number, inherits, .. } = self.directory;
        self.job(self.temporary(), inode, changed, Method::Create { directory: number, inherits, sync: self.syncs })
    }

    fn edit(&self, found: Stamp) -> Result<Job> {
        Ok(self.job(self.path(), self.inode.clone(), self.origin()?.changed, Method::Edit(found)))
    }

    /// The inode for a file that takes the place of `found`, with the attributes of that unless the job has set them.
    fn successor(&self, found: &Info, xattrs: Xattrs) -> Result<SharedInode> {
        let (mut inode, changed) = (Inode::clone(&self.inode), self.origin()?.changed);
        if !changed.owner {
            (inode.uid, inode.gid) = (found.uid, found.gid);
        }
        if !changed.mode && !changed.xattrs {
            (inode.mode, inode.extra_mut().xattrs) = (found.mode, xattrs);
        }
        Ok(SharedInode::new(inode))
    }
}

impl Writer {
    pub async fn prepare(&self, save: &Save) -> Result<Prepared> {
        if self.interruptions.get() != save.interruptions {
            return Err(Error::Interrupted);
        }
        let staged = |written| Prepared::Staged { written, replaces: None, rival: Rival::None };
        match (save.work, &save.form) {
            (Work::Attributes, _) => Ok(Prepared::Attributes),
            (Work::Update, _) => self.prepare_update(save).await,
            (Work::Create, Some(SavedForm::Copy(goal))) => self.stage_copy(save, *goal).await.map(staged),
            (Work::Create, form) => {
                let mut inode = save.inode.clone();
                if let Some(SavedForm::Link(text)) = form {
                    SharedInode::make_mut(&mut inode).body = Body::Symlink(text.clone());
                }
                self.write(save.creation(inode, save.origin()?.changed), save.interruptions).await.map(staged)
            }
        }
    }

    async fn prepare_update(&self, save: &Save) -> Result<Prepared> {
        let (origin, edits, inode, path) = (save.origin()?, save.edits()?, &save.inode, save.path());
        let expected = Expected { stamp: origin.saved.stamp, is_dir: false, next_mtime: None };
        let (likeness, found) = self.global.run(save.attachment, move || expected.look(&path)).await?;
        let (keeps_name, needs_source) = (origin.names.contains(&save.place), inode.has_source_bytes());
        let Some(found) = found.filter(|found| found.kind() == libc::S_IFREG) else {
            let starts_anew = found.is_none() && keeps_name && needs_source && !edits.overwrites;
            return Ok(if starts_anew { Prepared::Append } else { Prepared::Finished(Outcome::Vanished) });
        };
        let is_same_file =
            likeness > Likeness::Other || origin.saved.stamp.is_some_and(|it| it.inode == found.stamp.inode);
        // A name that the mount has given up may have gone to another file, if an earlier pool has been here. The same
        // file may differ because a save of this pool's own has failed half-way.
        if likeness == Likeness::Other && !keeps_name && !(is_same_file && (needs_source || edits.in_doubt)) {
            return Ok(Prepared::Finished(Outcome::Vanished));
        }
        if !edits.overwrites {
            return Ok(Prepared::Append);
        }
        let mut rival = save.claim(Some(expected)).weigh(&found);
        if rival == Rival::Newer && is_same_file && edits.in_doubt && self.is_half_saved(save, found.stamp).await? {
            rival = Rival::None;
        }
        if rival == Rival::Newer {
            return Ok(Prepared::Finished(Outcome::Newer { is_same_file }));
        }
        if !is_same_file && (needs_source && rival == Rival::Older || origin.saved.names.len() > 1) {
            return Ok(Prepared::Finished(Outcome::Vanished));
        }
        let edited = save.edit(found.stamp)?.bytes();
        let is_mine = found.uid == geteuid().as_raw() || geteuid().is_root();
        let is_mostly_new =
            edits.cut == Some(0) || edited >= inode.size / 2 || inode.size < LARGE_BYTES && rival == Rival::None;
        if !needs_source && (!is_same_file || is_mine && found.links == 1 && is_mostly_new) {
            match self.stage_successor(save, found).await? {
                Some(written) => return Ok(Prepared::Staged { written, replaces: Some(found.stamp), rival }),
                None if !is_same_file => return Err(Error::Os(libc::EACCES)),
                None => {}
            }
        }
        if edited > WRITE_BYTES && origin.stale_names().next().is_none() {
            return Ok(Prepared::Finished(self.edit(save, found.stamp, rival).await?));
        }
        Ok(Prepared::Edit { found: found.stamp, rival })
    }

    /// Whether the file is the start of the pool's version, as a pool that was killed while writing it in place left it.
    async fn is_half_saved(&self, save: &Save, found: Stamp) -> Result<bool> {
        Ok(found.mtime == found.ctime
            && found.size <= save.inode.size
            && self
                .ends_alike(save.attachment, save.id, &save.inode, &save.path(), (found.size, found.size), found.size)
                .await?)
    }

    /// `None` if the directory takes no new file, or that could not be given all that the old one has.
    async fn stage_successor(&self, save: &Save, found: Info) -> Result<Option<Written>> {
        let path = save.path();
        let xattrs = self.global.run(save.attachment, move || Ok(read_xattrs(&path.anchor()?, false))).await?;
        match self.write(save.creation(save.successor(&found, xattrs)?, Changed::ALL), save.interruptions).await {
            Err(Error::Os(libc::EACCES | libc::EPERM)) => Ok(None),
            Ok(written) if !written.notes.is_empty() => self.discard(save).await.map(|()| None),
            written => written.map(Some),
        }
    }

    async fn edit(&self, save: &Save, found: Stamp, rival: Rival) -> Result<Outcome> {
        let written = self.write(save.edit(found)?, save.interruptions).await?;
        let reloads = rival == Rival::Older || written.stamp.size != save.inode.size;
        Ok(Outcome::Saved { written, rival, reloads })
    }

    async fn add_to(&self, save: &Save, heading_bytes: u64) -> Result<Outcome> {
        let mut written = self.append(save.id, &save.inode, &save.path(), heading_bytes).await?;
        written.notes.extend((heading_bytes > 0).then(|| JOINED.into()));
        let is_other_file = save.origin()?.saved.stamp.is_none_or(|stamp| stamp.inode != written.stamp.inode);
        let reloads = is_other_file || written.stamp.size != save.inode.size;
        Ok(Outcome::Saved { written, rival: Rival::None, reloads })
    }

    pub async fn discard(&self, save: &Save) -> Result<()> {
        let temporary = save.temporary();
        self.global.run(save.attachment, move || target::remove_copy(&temporary)).await
    }

    /// `occupant` is the pool's own file whose name a new one takes.
    pub async fn commit(&self, save: &Arc<Save>, prepared: Prepared, occupant: Option<Expected>) -> Result<Outcome> {
        let moved = save.clone();
        match prepared {
            Prepared::Finished(outcome) => Ok(outcome),
            Prepared::Edit { found, rival } => self.edit(save, found, rival).await,
            Prepared::Append => self.add_to(save, 0).await,
            Prepared::Attributes => self.global.run(save.attachment, move || set_attributes(&moved)).await,
            Prepared::Staged { written, replaces, rival } => {
                let found = replaces.map(|stamp| Expected { stamp: Some(stamp), is_dir: false, next_mtime: None });
                self.publish_or_join(save, found.or(occupant), written, rival).await
            }
        }
    }

    /// `rival` is what preparing has found.
    async fn publish_or_join(
        &self,
        save: &Arc<Save>,
        replaces: Option<Expected>,
        written: Written,
        rival: Rival,
    ) -> Result<Outcome> {
        let heading_bytes = join::heading_bytes(&save.inode).filter(|_| replaces.is_none());
        let mut is_free = save.directory.is_new && replaces.is_none();
        // Another job may have begun the same table there since the directory was made.
        if let Some(len) = heading_bytes.filter(|_| is_free) {
            is_free = self.has_whole_lines(save.id, &save.inode, len).await == Ok(false);
        }
        let mut published = self.publish(save, replaces, heading_bytes, is_free).await;
        if let (Ok(None), Some(len)) = (&published, heading_bytes) {
            match self.can_join(save.attachment, save.id, &save.inode, save.path(), len).await {
                Ok(false) => published = self.publish(save, replaces, None, false).await,
                can_join => {
                    // What is left of it is replaced at the next attempt.
                    let _ = self.discard(save).await;
                    return match can_join {
                        Err(error) => Ok(Outcome::Unwritten(error)),
                        // A writer that does not append would go on over the other job's rows.
                        _ if save.is_open && len > 0 && len == save.inode.size => Ok(Outcome::Undecided),
                        _ => self.add_to(save, len).await,
                    };
                }
            }
        }
        match published {
            Err(Error::Conflict) | Ok(None) => Ok(Outcome::Unwritten(Error::Conflict)),
            Err(error) => Err(error),
            Ok(Some(Rival::Newer)) => Ok(Outcome::Newer { is_same_file: false }),
            Ok(Some(Rival::Older)) => Ok(Outcome::Saved { written, rival: Rival::Older, reloads: false }),
            Ok(Some(Rival::None)) => Ok(Outcome::Saved { written, rival, reloads: false }),
        }
    }

    async fn publish(
        &self,
        save: &Arc<Save>,
        replaces: Option<Expected>,
        heading: Option<u64>,
        is_free: bool,
    ) -> Result<Option<Rival>> {
        let moved = save.clone();
        let publish = move || {
            let published = publish(&moved, replaces, heading, is_free);
            if matches!(published, Err(_) | Ok(Some(Rival::Newer))) {
                let _ = target::remove_copy(&moved.temporary());
            }
            published
        };
        self.global.run(save.attachment, publish).await
    }
}

/// Gives the staged file its name, unless a newer one has that. If it has a heading of this length, and another file is
/// there that it may have to join, it stays staged and the answer is `None`. A name that `is_free` is not looked at.
fn publish(
    save: &Save,
    replaces: Option<Expected>,
    heading_bytes: Option<u64>,
    is_free: bool,
) -> Result<Option<Rival>> {
    let (temporary, path) = (save.temporary(), save.path());
    // Unlike a rename, a link fails if another job has been quicker.
    if heading_bytes.is_some_and(|len| len == 0 || len < save.inode.size) {
        match target::link(&temporary, &path) {
            Ok(()) => return target::remove_file(&temporary).map(|()| Some(Rival::None)),
            Err(Error::Os(libc::EEXIST)) => return if save.knows_all { Ok(None) } else { Err(Error::Conflict) },
            // Not every file system has hard links.
            Err(_) => {}
        }
    }
    if save.form.is_some() && is_own_copy(&path, replaces)? {
        target::remove_copy(&path)?;
    }
    let rival = if is_free { Rival::None } else { save.claim(replaces).rival_at(&path)? };
    // A newer file stays in any case, which is all that joining would do with nothing to add.
    if heading_bytes.is_some_and(|len| rival == Rival::Older || rival == Rival::Newer && len < save.inode.size) {
        return Ok(None);
    }
    if rival != Rival::Newer {
        target::rename(&temporary, &path)?;
    }
    Ok(Some(rival))
}

/// Whether a tree that was saved in a link's place is there, with nothing added or removed at its top.
pub fn is_own_copy(path: &GlobalPath, saved: Option<Expected>) -> Result<bool> {
    let Some(stamp) = saved.and_then(|saved| saved.stamp) else { return Ok(false) };
    Ok(path
        .look()?
        .is_some_and(|found| found.is_dir() && (found.stamp.inode, found.stamp.mtime) == (stamp.inode, stamp.mtime)))
}

/// A file that has been replaced or removed from outside is left as it is.
fn set_attributes(save: &Save) -> Result<Outcome> {
    let (inode, origin, path) = (&save.inode, save.origin()?, save.path());
    let mut outcome = Outcome::AttributesSet { stamp: None, notes: Vec::new() };
    if origin.changed == Changed::default() {
        return Ok(outcome);
    }
    let (likeness, found) =
        Expected { stamp: origin.saved.stamp, is_dir: false, next_mtime: Some(inode.mtime) }.look(&path)?;
    let is_same_file =
        |found: &Info| likeness > Likeness::Other || origin.saved.stamp.is_some_and(|it| it.inode == found.stamp.inode);
    if found.is_some_and(|found| found.kind() == inode.mode & libc::S_IFMT && is_same_file(&found)) {
        let (pinned, found) = path.pin()?;
        let mut setter = Setter::new(&pinned, found, inode);
        setter.set_changed(origin.changed, 0)?;
        // An old time must not hide what others have written since.
        if origin.changed.times && (likeness > Likeness::Other || found.stamp.ctime < inode.ctime) {
            setter.set_times(Some(inode.atime), inode.mtime)?;
        }
        let stamp = path.look()?.filter(|_| likeness > Likeness::Other).map(|found| found.stamp);
        outcome = Outcome::AttributesSet { stamp, notes: setter.notes };
    }
    Ok(outcome)
}
