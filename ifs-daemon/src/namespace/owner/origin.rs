//! What each change does to an inode's tie to the global file system.

use std::sync::Arc;

use ifs_proto::{
    Attachment, Body, Changed, CopyChange, Destination, Edits, Error, Inode, Layout, Nanos, Origin, OriginUpdate,
    Place, Result, Rules, SavedState, Saving, ScratchCopy, Update, acl,
};

use super::expect;

/// Notes what write-back will have to do about an update that is about to be applied.
pub fn note_change(inode: &mut Inode, update: &Update) {
    let (size, mode) = (inode.size, inode.mode);
    let Some(Origin { edits, changed, saved, .. }) = inode.origin_mut() else { return };
    match update {
        Update::Publish { layout, append, shares_offset, .. } => {
            let shift = if *append { size } else { 0 };
            edits.add(layout.data_ranges().map(|range| range.start + shift..range.end + shift));
            match append {
                true if *shares_offset => edits.appended_bytes = 0,
                true => edits.appended_bytes += layout.end(),
                false => edits.overwrite(),
            }
        }
        Update::Grow(_) => edits.overwrite(),
        Update::Punch(hole) => {
            edits.add([hole.clone()]);
            edits.overwrite();
        }
        Update::Attributes(set) => {
            set.size.into_iter().for_each(|size| edits.truncate(size));
            changed.mode |= set.mode.is_some() || set.drop_privileges && mode & (libc::S_ISUID | libc::S_ISGID) != 0;
            changed.owner |= set.uid.or(set.gid).is_some();
            changed.times |= set.atime.or(set.mtime).is_some();
        }
        Update::Xattr { name, .. } => {
            changed.xattrs = true;
            changed.mode |= **name == *acl::ACCESS;
        }
        Update::Relink { from, to: Some(to), .. } if saved.names.is_empty() => {
            edits.overwrite();
            // The target will make it in a directory other than the one from which it has inherited.
            if from.as_ref().is_none_or(|from| from.dir != to.dir) {
                *changed = Changed::ALL;
            }
        }
        _ => {}
    }
}

/// Gives the inode a name in an attached folder, and an origin if it has none. Returns whether the name was there
/// already, and on the other side of scratch.
pub fn adopt(inode: &mut Inode, into: Destination, name: &Place) -> bool {
    let (is_dir, is_new) = (inode.is_dir(), inode.origin().is_none());
    let origin = inode.extra_mut().origin.get_or_insert_with(|| never_saved(into.attachment));
    if origin.attachment != into.attachment {
        return false;
    }
    let reaches_below = into.affects_below && (!into.is_scratch || !origin.saved.names.is_empty());
    if is_dir && (is_new || origin.is_scratch() != into.is_scratch || reaches_below) {
        origin.mark_unadopted();
    }
    let Origin { names, scratch_names, .. } = origin;
    let (right, wrong) = if into.is_scratch { (scratch_names, names) } else { (names, scratch_names) };
    insert(right, name);
    wrong.binary_search(name).map(|at| wrong.remove(at)).is_ok()
}

/// For a name that has stayed as it is, while a directory above it has moved or the patterns have changed.
fn follow_directory(inode: &mut Inode, into: Destination, name: &Place, now: Nanos) {
    let has_crossed = adopt(inode, into, name);
    let Some(origin) = inode.origin_mut().filter(|_| has_crossed) else { return };
    if !into.is_scratch && origin.saved.names.is_empty() {
        origin.edits.overwrite();
        origin.changed = Changed::ALL;
    } else if into.is_scratch && origin.saved.names.binary_search(name).is_ok() {
        // Its removal from the target takes its turn by this time, after the files that were closed before.
        inode.ctime = now.max(inode.ctime + 1);
    }
}

fn spare(origin: &mut Origin, name: &Place, copy: &ScratchCopy) {
    let was_saved = origin.saved.names.binary_search(name).map(|at| origin.saved.names.remove(at)).is_ok();
    if was_saved || origin.scratch_copy.is_some() {
        let links = origin.scratch_copy.as_ref().map_or(0, |known| known.links) + u32::from(was_saved);
        origin.scratch_copy = Some(Box::new(ScratchCopy { links, ..copy.clone() }));
    }
}

fn classify(inode: &mut Inode, name: &Place, is_scratch: bool, copy: Option<&CopyChange>, now: Nanos) {
    let is_dir = inode.is_dir();
    let Some(origin) = inode.origin_mut() else { return };
    match copy {
        Some(CopyChange::BecomesScratch(copy)) => spare(origin, name, copy),
        Some(CopyChange::BecomesSaved) if origin.has_name(name) && origin.scratch_copy.take().is_some() => {
            insert(&mut origin.saved.names, name);
        }
        _ => {}
    }
    if is_dir && copy.is_some() {
        origin.mark_unadopted();
    }
    if origin.has_name(name) {
        let into = Destination { attachment: origin.attachment, is_scratch, affects_below: true };
        follow_directory(inode, into, name, now);
    }
}

fn add_link(inode: &mut Inode, name: &Place, is_scratch: bool, copy: Option<&ScratchCopy>) -> Result<()> {
    let origin = inode.origin_mut().ok_or(Error::Stale)?;
    // Scratch that is on its way out of scratch becomes another file on the target.
    let stays_scratch = origin.scratch_copy.is_some() && origin.names.is_empty() && origin.saving.is_none();
    if origin.saved.names.is_empty() && !stays_scratch {
        return Err(Error::Stale);
    }
    insert(if is_scratch { &mut origin.scratch_names } else { &mut origin.names }, name);
    match (copy, &mut origin.scratch_copy) {
        (None, _) => insert(&mut origin.saved.names, name),
        (Some(_), Some(known)) => known.links += 1,
        (Some(copy), unknown) => *unknown = Some(Box::new(copy.clone())),
    }
    origin.saved.other_links = origin.saved.other_links.saturating_sub(1);
    inode.links += 1;
    Ok(())
}

fn never_saved(attachment: Attachment) -> Origin {
    Origin { attachment, edits: Edits::everything(), changed: Changed::ALL, ..Origin::default() }
}

fn insert(names: &mut Vec<Place>, name: &Place) {
    if let Err(at) = names.binary_search(name) {
        names.insert(at, name.clone());
    }
}

pub fn apply(inode: &mut Inode, update: &OriginUpdate, now: Nanos) -> Result<()> {
    match update {
        OriginUpdate::Attach(source) => attach(inode, source)?,
        OriginUpdate::Adopt { into, name } => follow_directory(inode, *into, name, now),
        OriginUpdate::Classify { name, is_scratch, copy } => classify(inode, name, *is_scratch, copy.as_ref(), now),
        OriginUpdate::Demote(segment) => {
            expect(inode.is_data_saved())?;
            inode.body = Body::File(Layout::at_source(*segment, inode.size, inode.layout()?.data_ranges()));
        }
        OriginUpdate::Saved { attachment, gone, state } => record_saved(inode, *attachment, gone, state)?,
        OriginUpdate::Reload { ctime, source, bytes } => {
            expect(inode.ctime == *ctime)?;
            reload(inode, source, *bytes, now)?;
        }
        OriginUpdate::Linked { name, is_scratch, copy } => add_link(inode, name, *is_scratch, copy.as_ref())?,
        _ => update_origin(inode, update)?,
    }
    Ok(())
}

/// The updates that change nothing but the origin, and nothing at all if there is none.
fn update_origin(inode: &mut Inode, update: &OriginUpdate) -> Result<()> {
    let (version, size, mtime, now_ctime, is_dir) =
        (inode.version, inode.size, inode.mtime, inode.ctime, inode.is_dir());
    let Some(origin) = inode.origin_mut() else { return Ok(()) };
    match update {
        OriginUpdate::Rebind(attachment) => {
            let (Origin { names, scratch_names, unadopted, .. }, fresh) =
                (std::mem::take(origin), never_saved(*attachment));
            *origin = Origin { names, scratch_names, imported: is_dir, unlisted: is_dir, unadopted, ..fresh };
        }
        OriginUpdate::SetRules(rules) => {
            origin.rules = (*rules != Rules::default()).then(|| Arc::new(rules.clone()));
            if origin.attachment.writable {
                origin.mark_unadopted();
            }
        }
        OriginUpdate::Spare { name, copy } => spare(origin, name, copy),
        OriginUpdate::Reanchor(copy) => {
            origin
                .scratch_copy
                .iter_mut()
                .for_each(|known| **known = ScratchCopy { links: known.links, ..copy.clone() });
        }
        OriginUpdate::Unadopt => origin.mark_unadopted(),
        OriginUpdate::Adopted { marks } if *marks == origin.marks => origin.unadopted = false,
        OriginUpdate::Listed => origin.unlisted = false,
        OriginUpdate::Writer { node, is_open } => {
            origin.writers.retain(|writer| writer != node);
            origin.writers.extend(is_open.then_some(*node));
        }
        OriginUpdate::BeginSave { place, ctime } if ctime.is_none_or(|ctime| ctime == now_ctime) => {
            origin.abandon_save(true);
            let edits = std::mem::take(&mut origin.edits);
            origin.saving = Some(Box::new(Saving { place: place.clone(), edits, version, size, mtime }));
        }
        OriginUpdate::AbandonSave { in_doubt } => origin.abandon_save(*in_doubt),
        OriginUpdate::Restamp(stamp) => origin.saved.stamp = Some(*stamp),
        OriginUpdate::Forget(place) => {
            // Forgetting one name of several moves the ctime, which does not make the others unsaved.
            expect(origin.names == origin.saved.names && origin.saved.version == version && origin.writers.is_empty())?;
            origin.saved.names.retain(|name| name != place);
            origin.root_path = None;
        }
        OriginUpdate::GiveWay { place, ctime } => {
            expect(*ctime == now_ctime)?;
            origin.saved.names.retain(|name| name != place);
        }
        _ => {}
    }
    Ok(())
}

fn attach(inode: &mut Inode, source: &Inode) -> Result<()> {
    // A directory that has been rebound has an origin already, but no names.
    if inode.origin().is_some_and(|origin| origin.root_path.is_some() || origin.mount_names().next().is_some()) {
        return Err(Error::Attached);
    }
    let mut origin = source.origin().cloned().ok_or(Error::Invalid)?;
    (origin.saved.ctime, origin.saved.version) = (inode.ctime, inode.version);
    copy_attributes(inode, source);
    inode.extra_mut().origin = Some(origin);
    Ok(())
}

fn copy_attributes(inode: &mut Inode, source: &Inode) {
    (inode.mode, inode.uid, inode.gid) = (source.mode, source.uid, source.gid);
    (inode.atime, inode.mtime) = (source.atime, source.mtime);
    inode.extra_mut().xattrs = source.xattrs().map(|(name, value)| (name.clone(), value.clone())).collect();
}

fn record_saved(inode: &mut Inode, attachment: Attachment, gone: &[Place], state: &SavedState) -> Result<()> {
    let is_current = state.ctime == inode.ctime;
    // The inode may have lost its last name, and with it its origin, while it was being saved.
    let origin = inode.extra_mut().origin.get_or_insert_with(|| never_saved(attachment));
    expect(origin.attachment == attachment)?;
    let mut names = std::mem::take(&mut origin.saved.names);
    if names.is_empty() && !state.names.is_empty() {
        // The target has a new file, and the pool reads from that one now.
        (origin.scratch_copy, origin.saved.other_links) = (None, 0);
    }
    names.retain(|name| gone.binary_search(name).is_err());
    names.extend_from_slice(&state.names);
    names.sort();
    names.dedup();
    origin.saved = SavedState { names, other_links: origin.saved.other_links, ..*state };
    origin.saving.take_if(|saving| saving.version == state.version && !origin.saved.names.is_empty());
    if is_current {
        origin.changed = Changed::default();
    }
    Ok(())
}

fn reload(inode: &mut Inode, source: &Inode, bytes: bool, now: Nanos) -> Result<()> {
    let theirs = &source.origin().ok_or(Error::Invalid)?.saved;
    copy_attributes(inode, source);
    inode.ctime = now.max(inode.ctime + 1);
    if bytes {
        (inode.body, inode.size) = (source.body.clone(), source.size);
        inode.version = (inode.version + 1).max(inode.ctime as u64);
    }
    let (version, size, ctime) = (inode.version, inode.size, inode.ctime);
    let origin = inode.origin_mut().ok_or(Error::Stale)?;
    let other_links = (theirs.other_links + 1).saturating_sub(origin.known_links());
    let names = std::mem::take(&mut origin.saved.names);
    origin.saved = SavedState { names, stamp: theirs.stamp, version, size, ctime, other_links };
    (origin.edits, origin.changed, origin.saving) = Default::default();
    Ok(())
}
