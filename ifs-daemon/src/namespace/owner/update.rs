//! What each [`Update`] does to an inode.

use ifs_proto::limits::{MAX_EXTENTS, MAX_FILE_BYTES, MAX_LINKS, MAX_XATTR_BYTES};
use ifs_proto::{
    Attributes, Backing, Body, Destination, Error, Extra, Inode, Layout, Name, Nanos, Origin, Place, Result, SegmentId,
    StoreId, Update, acl,
};

use super::expect;
use super::origin;

pub fn apply(inode: &mut Inode, update: &Update, now: Nanos) -> Result<()> {
    let read_only = inode.attachment().is_some_and(|attachment| !attachment.writable);
    origin::note_change(inode, update);
    match update {
        Update::Attributes(_) | Update::Publish { .. } | Update::Grow(_) | Update::Punch(_) | Update::Xattr { .. }
            if read_only =>
        {
            return Err(Error::ReadOnly);
        }
        Update::Attributes(attributes) => set_attributes(inode, attributes, now)?,
        Update::Relink { from, to, into } => relink(inode, from.as_ref(), to.as_ref(), *into, now)?,
        Update::SetHome { from, to } => {
            let Body::Directory { home, .. } = &mut inode.body else { return Err(Error::NotDirectory) };
            if inode.links == 0 {
                return Err(Error::NotFound);
            }
            expect(home == from)?;
            home.clone_from(to);
        }
        Update::Publish { layout, append, written, .. } => {
            let shift = if *append { inode.size } else { 0 };
            set_data(inode, inode.layout()?.overlay(layout, shift), inode.size.max(layout.end() + shift), *written)?;
        }
        Update::Grow(size) => set_data(inode, inode.layout()?.clone(), inode.size.max(*size), now)?,
        Update::Punch(hole) => set_data(inode, inode.layout()?.punch(hole.clone()), inode.size, now)?,
        Update::Swap { originals, copy } => inode.body = Body::File(inode.layout()?.swap(originals, copy)),
        Update::Holders { segment, from, to } => set_holders(inode, *segment, from, to)?,
        Update::Packed(packed) => {
            let Body::File(layout) = &mut inode.body else { return Err(Error::Invalid) };
            for (segment, packed) in packed {
                if let Some(segment) = layout.segment_mut(*segment) {
                    segment.backing = Some(Box::new(Backing::Pack(packed.clone())));
                }
            }
        }
        Update::Xattr { name, value, flags } => set_xattr(inode, name, value.as_deref(), *flags, now)?,
        Update::Hints { from, to } => {
            expect(inode.hints() == from)?;
            inode.extra_mut().hints = to.clone();
        }
        Update::Origin(update) => origin::apply(inode, update, now)?,
    }
    let untied = |origin: &Origin| {
        origin.mount_names().next().is_none()
            && origin.saved.names.is_empty()
            && origin.root_path.is_none()
            && origin.saving.is_none()
    };
    if inode.origin().is_some_and(untied) && !inode.has_source_bytes() {
        inode.extra_mut().origin = None;
    }
    inode.extra.take_if(|extra| **extra == Extra::default());
    Ok(())
}

fn touch(inode: &mut Inode, now: Nanos) {
    inode.ctime = now.max(inode.ctime + 1);
}

fn set_data(inode: &mut Inode, layout: Layout, size: u64, written: Nanos) -> Result<()> {
    if size > MAX_FILE_BYTES || layout.extents.len() > MAX_EXTENTS {
        return Err(Error::TooBig);
    }
    (inode.body, inode.size) = (Body::File(layout), size);
    touch(inode, written);
    // The version is a time rather than a count, so that a node that was fenced never finds the versions of its lost
    // changes in use for other bytes.
    inode.version = (inode.version + 1).max(inode.ctime as u64);
    if written > inode.mtime_set {
        (inode.mtime, inode.mtime_set) = (written, written);
    }
    Ok(())
}

fn set_attributes(inode: &mut Inode, set: &Attributes, now: Nanos) -> Result<()> {
    if let Some(size) = set.size {
        set_data(inode, inode.layout()?.punch(size..u64::MAX), size, now)?;
    } else {
        touch(inode, now);
    }
    if set.drop_privileges && !inode.is_dir() {
        // Without group execution the bit means mandatory locking, and stays.
        inode.mode &= !(libc::S_ISUID | if inode.mode & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 });
    }
    if let Some(mode) = set.mode {
        inode.mode = inode.mode & libc::S_IFMT | mode & !libc::S_IFMT;
        acl::follow_mode(inode);
    }
    inode.uid = set.uid.unwrap_or(inode.uid);
    inode.gid = set.gid.unwrap_or(inode.gid);
    inode.atime = set.atime.unwrap_or(inode.atime);
    if let Some(mtime) = set.mtime {
        (inode.mtime, inode.mtime_set) = (mtime, now);
    }
    Ok(())
}

fn relink(
    inode: &mut Inode,
    from: Option<&Place>,
    to: Option<&Place>,
    into: Option<Destination>,
    now: Nanos,
) -> Result<()> {
    // An attached folder cannot be moved, like a mount point. After `mv results old; mkdir results`, output would
    // silently stay in the pool.
    if inode.is_attachment_root() {
        return Err(Error::Attached);
    }
    // Write-back brings in the bytes of a file that leaves its folder, but it does not look at scratch.
    let is_bound = |origin: &Origin| {
        let reads_scratch = origin.scratch_copy.is_some() && inode.has_source_bytes();
        inode.is_dir() || !origin.attachment.writable || reads_scratch
    };
    let crosses = |origin: &Origin| into.map_or_else(|| is_bound(origin), |into| into.attachment != origin.attachment);
    if to.is_some() && inode.origin().is_some_and(crosses) {
        return Err(Error::CrossesAttachment);
    }
    let links = (inode.links + u32::from(to.is_some())).checked_sub(from.is_some().into()).ok_or(Error::Conflict)?;
    if links > MAX_LINKS {
        return Err(Error::TooManyLinks);
    }
    inode.links = links;
    touch(inode, now);
    if let (Body::Directory { parent, .. }, Some(to)) = (&mut inode.body, to) {
        *parent = to.dir;
    }
    if let (Some(into), Some(to)) = (into, to) {
        origin::adopt(inode, into, to);
    }
    if let Some(origin) = inode.origin_mut() {
        origin.names.retain(|name| Some(name) != from);
        origin.scratch_names.retain(|name| Some(name) != from);
    }
    Ok(())
}

fn set_holders(inode: &mut Inode, segment: SegmentId, from: &[StoreId], to: &[StoreId]) -> Result<()> {
    let Body::File(layout) = &mut inode.body else { return Err(Error::Invalid) };
    let holders = &mut layout.segment_mut(segment).ok_or(Error::Stale)?.holders;
    expect(holders.as_slice() == from)?;
    *holders = to.into();
    Ok(())
}

fn set_xattr(inode: &mut Inode, name: &Name, value: Option<&[u8]>, flags: i32, now: Nanos) -> Result<()> {
    if acl::is_acl(name) {
        acl::set(inode, name, value)?;
    } else {
        set_plain_xattr(inode, name, value, flags)?;
    }
    if inode.xattrs().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_XATTR_BYTES {
        return Err(Error::NoSpace);
    }
    touch(inode, now);
    Ok(())
}

fn set_plain_xattr(inode: &mut Inode, name: &Name, value: Option<&[u8]>, flags: i32) -> Result<()> {
    let xattrs = &mut inode.extra_mut().xattrs;
    let existed = match value {
        Some(value) => xattrs.insert(name.clone(), value.into()),
        None => xattrs.remove(name),
    };
    match existed {
        Some(_) if flags & libc::XATTR_CREATE != 0 => Err(Error::Exists),
        None if flags & libc::XATTR_REPLACE != 0 || value.is_none() => Err(Error::NoAttribute),
        _ => Ok(()),
    }
}
