//! Turns a checkpoint into plain files.
//!
//! The target starts empty, names are single components, and every call makes a new name or fails. So each directory on
//! a path is one that was made here, and no link is ever followed.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_proto::{Backing, Body, Inode, InodeId, Layout, Nanos};
use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use super::stored::PackReader;
use super::tree::{Report, Tree};

/// Extracts all that it can of one generation, by default the newest. A file appears whole or not at all.
pub fn extract(dir: &Path, generation: Option<u64>, target: &Path) -> Result<Report> {
    let tree = Tree::load(dir, generation)?;
    fs::create_dir_all(target).with_context(|| format!("cannot create {target:?}"))?;
    let mut present = fs::read_dir(target).with_context(|| format!("{target:?}"))?;
    ensure!(present.next().is_none(), "{target:?} is not empty");
    let (mut report, mut reader) = (tree.report(), PackReader::default());
    let (mut dirs, mut linked) = (Vec::new(), FxHashMap::<InodeId, PathBuf>::default());
    tree.walk(|visit| {
        if !report.classify(&visit) {
            return false;
        }
        let (path, inode) = (target.join(visit.path), visit.inode);
        let made = match linked.get(&visit.id) {
            Some(first) => fs::hard_link(first, &path),
            None => make(&path, visit.id, inode, &mut reader).inspect(|()| report.count(inode)),
        };
        match &made {
            Ok(()) if inode.is_dir() => dirs.push((visit.path.to_owned(), visit.id)),
            Ok(()) if inode.links > 1 => _ = linked.entry(visit.id).or_insert(path),
            Ok(()) => {}
            Err(error) => report.failed.push((visit.path.into(), error.to_string())),
        }
        made.is_ok()
    });
    // Directories get their attributes last, because a mode may forbid filling one, and filling it moves its times.
    for (path, id) in dirs.into_iter().rev() {
        let inode = &tree.table.inodes[&id];
        let parts = inode.home()?.into_iter().filter_map(|home| tree.table.parts.get(&home.head));
        let mtime = parts.map(|part| part.mtime).next().unwrap_or(inode.mtime);
        report
            .failed
            .extend(set_attributes(&target.join(&path), inode, mtime).err().map(|error| (path, error.to_string())));
    }
    report.failed.sort();
    let synced = File::open(target).and_then(|target| Ok(rustix::fs::syncfs(target)?));
    synced.with_context(|| format!("cannot sync {target:?}"))?;
    Ok(report)
}

fn make(path: &Path, id: InodeId, inode: &Inode, reader: &mut PackReader) -> io::Result<()> {
    match &inode.body {
        Body::Directory { .. } => return DirBuilder::new().mode(0o700).create(path),
        Body::Symlink(target) => symlink(OsStr::from_bytes(target), path)?,
        Body::Special { .. } => match FileType::from_raw_mode(inode.mode) {
            kind @ (FileType::Fifo | FileType::Socket) => rustix::fs::mknodat(CWD, path, kind, Mode::RUSR, 0)?,
            _ => return Err(io::Error::other("devices are not extracted")),
        },
        Body::File(layout) => {
            let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            let filled = fill(&file, id, layout, reader).and_then(|()| file.set_len(inode.size));
            filled.inspect_err(|_| _ = fs::remove_file(path))?;
        }
    }
    set_attributes(path, inode, inode.mtime)
}

/// Writes a file's bytes, and leaves its holes as holes.
fn fill(file: &File, id: InodeId, layout: &Layout, reader: &mut PackReader) -> io::Result<()> {
    for extent in layout.extents.iter() {
        let segment = layout.segment(extent.segment);
        match segment.and_then(|segment| Some((segment, segment.backing.as_deref()?))) {
            Some((_, Backing::Inline(bytes))) => {
                file.write_all_at(&bytes[extent.at as usize..][..extent.len as usize], extent.offset)?;
            }
            Some((segment, Backing::Pack(packed))) => {
                let mut offset = extent.offset;
                for (chunk, within) in extent.chunks(id) {
                    let bytes = reader.chunk(segment, packed, chunk.index)?.bytes.slice(within);
                    file.write_all_at(&bytes, offset)?;
                    offset += bytes.len() as u64;
                }
            }
            _ => return Err(io::Error::other("the checkpoint does not hold its bytes")),
        }
    }
    Ok(())
}

/// Gives the file its attributes. It belongs to the user who extracts it, so it does not keep its set-id bits.
fn set_attributes(path: &Path, inode: &Inode, mtime: Nanos) -> io::Result<()> {
    if !matches!(inode.body, Body::Symlink(_)) {
        let xattrs = inode.extra.iter().flat_map(|extra| &extra.xattrs);
        for (name, value) in xattrs.filter(|(name, _)| name.starts_with(b"user.")) {
            match rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty()) {
                Err(rustix::io::Errno::OPNOTSUPP) => break,
                set => set?,
            }
        }
        let kept = if inode.is_dir() { 0o3777 } else { 0o777 };
        fs::set_permissions(path, Permissions::from_mode(inode.mode & kept))?;
    }
    let time =
        |time: Nanos| Timespec { tv_sec: time.div_euclid(1_000_000_000), tv_nsec: time.rem_euclid(1_000_000_000) };
    let times = Timestamps { last_access: time(inode.atime), last_modification: time(mtime) };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
