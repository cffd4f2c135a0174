//! Between the pool's records, which change from release to release, and the stored ones, which do not.
//!
//! On the way in, each record is held to all that the layers below take for granted of it.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ifs_proto::limits::{MAX_FILE_BYTES, MAX_LINKS, MAX_NAME_BYTES, MAX_XATTR_BYTES};
use ifs_proto::scratch::Patterns;
use ifs_proto::{
    Attachment, Backing, Body, Change, Changed, Edits, Entry, Extent, Extra, HINT_KEYS, Hints, Home, Inode, InodeId,
    Layout, NODE_BITS, Name, Origin, Packed, Part, PartId, Place, Role, Rules, SERIAL_BITS, SavedState, ScratchCopy,
    Segment, SegmentId, SharedInode, Stamp, StoreId,
};

use super::manifest::{Checkpoint, MAX_COUNT};
use super::{packed_len, v1, v2, v3};

/// `None` for what a checkpoint does not keep. `pack_number` numbers the packs.
pub fn to_stored(change: &Change, pack_number: impl FnMut(&Arc<OsString>) -> u32) -> Option<v3::Record> {
    Some(match change {
        Change::Inode(id, Some(inode)) => v3::Record::Inode(store_inode(*id, inode, pack_number)),
        &Change::Part(id, Some(Part { mtime, ctime, entries, subdirs, role })) => {
            let role = match role {
                Role::Whole => v1::Role::Whole,
                Role::Head => v1::Role::Head,
                Role::Shard => v1::Role::Shard,
            };
            v3::Record::Part { id: store_part(id), mtime, ctime, entries, subdirs, role }
        }
        Change::Entry(part, name, Some(Entry { inode, kind })) => {
            v3::Record::Entry { part: store_part(*part), name: name.to_vec(), inode: inode.0, kind: *kind }
        }
        _ => return None,
    })
}

/// The record that must come before an inode's own, if it has an origin.
pub fn origin_record(change: &Change) -> Option<v3::Record> {
    let Change::Inode(id, Some(inode)) = change else { return None };
    let mut origin = inode.origin()?.clone();
    origin.abandon_save(true);
    let Origin { attachment, imported, saved, edits, changed, rules, scratch_names, scratch_copy, .. } = origin;
    let Rules { in_place, scratch } = rules.as_deref().cloned().unwrap_or_default();
    Some(v3::Record::Origin(v2::Origin {
        inode: id.0,
        device: attachment.device,
        imported,
        saved_size: saved.size,
        // A checkpoint has no bytes of a removed file, so it has none to give to the file's other links either.
        other_links: if inode.links == 0 { 0 } else { saved.other_links },
        cut: edits.cut,
        edited: edits.ranges.iter().map(|range| (range.start, range.end)).collect(),
        overwrites: edits.overwrites,
        changed_mode: changed.mode,
        changed_owner: changed.owner,
        changed_times: changed.times,
        changed_xattrs: changed.xattrs,
        in_place,
        scratch_patterns: v1::List(scratch),
        scratch_names: scratch_names.iter().map(store_place).collect(),
        scratch_copy: scratch_copy.map(|copy| {
            let ScratchCopy { path, anchor, depth, links } = *copy;
            v2::ScratchCopy { path: path.into_vec(), anchor: anchor.0, depth, links }
        }),
    }))
}

fn store_place(place: &Place) -> v1::Place {
    v1::Place { dir: place.dir.0, name: place.name.to_vec() }
}

fn store_part(id: PartId) -> v1::PartId {
    v1::PartId { number: id.number.0, dir: id.dir.0 }
}

fn store_inode(id: InodeId, inode: &Inode, mut pack_number: impl FnMut(&Arc<OsString>) -> u32) -> v1::Inode {
    let &Inode { mode, uid, gid, links, size, atime, mtime, ctime, mtime_set, version, ref body, ref extra } = inode;
    let extent = |Extent { offset, len, segment, at }| v1::Extent { offset, len, segment: segment.0, at };
    let segment = |segment: &Segment| {
        let bytes = match segment.backing.as_deref() {
            None => v1::Bytes::Lost,
            Some(Backing::Inline(bytes)) => v1::Bytes::Inline(bytes.to_vec()),
            Some(Backing::Source) => v1::Bytes::Source,
            Some(Backing::Pack(Packed { file, offset, home })) => {
                v1::Bytes::Packed { pack: pack_number(file), offset: *offset, home: home.0 }
            }
        };
        v1::Segment { id: segment.id.0, len: segment.len, bytes }
    };
    let body = match body {
        Body::File(layout) => v1::Body::File {
            extents: layout.extents.iter().map(extent).collect(),
            segments: layout.segments.iter().map(segment).collect(),
        },
        Body::Directory { parent, home } => v1::Body::Directory {
            parent: parent.0,
            head: home.as_ref().map(|home| store_part(home.head)),
            shards: home.iter().flat_map(|home| &home.shards).map(|&(low, part)| (low, store_part(part))).collect(),
        },
        Body::Symlink(target) => v1::Body::Symlink(target.to_vec()),
        Body::Special { device } => v1::Body::Special { device: *device },
    };
    let xattrs = extra.iter().flat_map(|extra| &extra.xattrs).map(|(name, value)| (name.to_vec(), value.to_vec()));
    let hints = HINT_KEYS.into_iter().filter_map(|key| inode.hints().get(key).map(|value| (key.into(), value)));
    let (id, xattrs, hints, origin) = (id.0, xattrs.collect(), hints.collect(), inode.origin().map(store_origin));
    v1::Inode { id, mode, uid, gid, links, size, atime, mtime, ctime, mtime_set, version, body, xattrs, hints, origin }
}

fn store_origin(origin: &Origin) -> Box<v1::Origin> {
    let Origin { attachment, root_path, names, saved, unlisted, unadopted, .. } = origin;
    Box::new(v1::Origin {
        root: attachment.root.0,
        writable: attachment.writable,
        root_path: root_path.as_ref().map(|path| path.as_bytes().to_vec()),
        names: names.iter().map(store_place).collect(),
        unlisted: *unlisted,
        unadopted: *unadopted,
        saved_names: saved.names.iter().map(store_place).collect(),
        saved_stamp: saved.stamp.map(|Stamp { inode, size, mtime, ctime }| v1::Stamp { inode, size, mtime, ctime }),
        saved_version: saved.version,
        saved_ctime: saved.ctime,
    })
}

/// Takes in the records of one file, in order.
pub struct Intake<'a> {
    checkpoint: &'a Checkpoint,
    /// The paths and lengths of the packs named so far.
    packs: Vec<(Arc<OsString>, u64)>,
    /// For the next inode.
    origin: Option<v2::Origin>,
}

impl<'a> Intake<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, packs: Vec::new(), origin: None }
    }

    pub fn take(&mut self, record: v3::Record) -> Result<Option<Change>> {
        Ok(Some(match record {
            v3::Record::Pack(name) => {
                let listed = &self.checkpoint.manifest.packs;
                let len = listed.get(&name).filter(|_| self.packs.len() < listed.len());
                let len = *len.context("it names a pack that the manifest does not")?;
                self.packs.push((Arc::new(self.checkpoint.dir.join(name).into()), len));
                return Ok(None);
            }
            v3::Record::Inode(inode) => {
                let (id, mut origin) = (self.id(inode.id)?, self.origin.take());
                ensure!(
                    origin.as_ref().is_none_or(|origin| origin.inode == inode.id),
                    "inode {id} has another's origin"
                );
                let inode = self.inode(inode).and_then(|mut inode| {
                    if let Some((origin, stored)) = inode.origin_mut().zip(origin.as_mut()) {
                        self.add_scratch(origin, stored)?;
                    }
                    complete_origin(inode, origin)
                });
                Change::Inode(id, Some(SharedInode::new(inode.with_context(|| format!("inode {id}"))?)))
            }
            v3::Record::History { .. } => return Ok(None),
            v3::Record::Origin(origin) => {
                self.origin = Some(origin);
                return Ok(None);
            }
            v3::Record::Entry { part, name, inode: 0, kind: 0 } => {
                Change::Entry(self.part(part)?, file_name(name)?, Some(Entry::WHITEOUT))
            }
            v3::Record::Part { id, mtime, ctime, entries, subdirs, role } => {
                ensure!(subdirs <= entries && entries < MAX_COUNT, "a directory has an impossible number of entries");
                let role = match role {
                    v1::Role::Whole => Role::Whole,
                    v1::Role::Head => Role::Head,
                    v1::Role::Shard => Role::Shard,
                };
                Change::Part(self.part(id)?, Some(Part { mtime, ctime, entries, subdirs, role }))
            }
            v3::Record::Entry { part, name, inode, kind } => {
                ensure!(kind & !libc::S_IFMT == 0, "an entry has an unknown type");
                Change::Entry(self.part(part)?, file_name(name)?, Some(Entry { inode: self.id(inode)?, kind }))
            }
        }))
    }

    /// An id made by a later node than the manifest knows of would be made again.
    fn id(&self, id: u64) -> Result<InodeId> {
        let creator = (id >> SERIAL_BITS) % (1 << NODE_BITS);
        ensure!(
            id > 0 && id < 1 << 63 && creator < u64::from(self.checkpoint.manifest.next_node),
            "{id} is no inode number"
        );
        Ok(InodeId(id))
    }

    fn part(&self, id: v1::PartId) -> Result<PartId> {
        Ok(PartId { number: self.id(id.number)?, dir: self.id(id.dir)? })
    }

    fn inode(&self, stored: v1::Inode) -> Result<Inode> {
        let v1::Inode { mode, uid, gid, links, size, atime, mtime, ctime, mtime_set, version, .. } = stored;
        let in_range = mode <= 0xffff && links <= MAX_LINKS && size <= MAX_FILE_BYTES;
        ensure!(in_range && ctime < MAX_COUNT as i64 && version < MAX_COUNT, "an attribute is out of range");
        let mut hints = Hints::default();
        for (key, value) in &stored.hints.0 {
            hints.set(key, Some(value)).context("a hint is unknown")?;
        }
        let xattr_bytes: usize = stored.xattrs.0.iter().map(|(name, value)| name.len() + value.len()).sum();
        let named = stored.xattrs.0.iter().all(|(name, _)| !name.is_empty() && !name.contains(&0));
        ensure!(named && xattr_bytes <= MAX_XATTR_BYTES, "its extended attributes are impossible");
        let xattrs = stored.xattrs.0.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let extra = Extra { xattrs, hints, origin: stored.origin.map(|origin| self.origin(*origin)).transpose()? };
        let (extra, body) = ((extra != Extra::default()).then(|| Box::new(extra)), self.body(stored.body, mode, size)?);
        Ok(Inode { mode, uid, gid, links, size, atime, mtime, ctime, mtime_set, version, body, extra })
    }

    fn body(&self, body: v1::Body, mode: u32, size: u64) -> Result<Body> {
        Ok(match (mode & libc::S_IFMT, body) {
            (libc::S_IFREG, v1::Body::File { extents, segments }) => {
                Body::File(self.layout(extents.0, segments.0, size)?)
            }
            (libc::S_IFDIR, v1::Body::Directory { parent, head, shards }) => {
                let shards = shards.0.into_iter().map(|(low, part)| Ok((low, self.part(part)?)));
                let shards: Vec<_> = shards.collect::<Result<_>>()?;
                ensure!(shards.is_sorted_by(|a, b| a.0 < b.0), "its parts are out of order");
                let head = head.map(|head| self.part(head)).transpose()?;
                Body::Directory { parent: self.id(parent)?, home: head.map(|head| Box::new(Home { head, shards })) }
            }
            (libc::S_IFLNK, v1::Body::Symlink(target)) => {
                ensure!(is_path(&target), "its target is no path");
                Body::Symlink(target.into())
            }
            (libc::S_IFIFO | libc::S_IFSOCK | libc::S_IFCHR | libc::S_IFBLK, v1::Body::Special { device }) => {
                Body::Special { device }
            }
            _ => anyhow::bail!("its type and contents disagree"),
        })
    }

    fn layout(&self, extents: Vec<v1::Extent>, segments: Vec<v1::Segment>, size: u64) -> Result<Layout> {
        ensure!(segments.is_sorted_by(|a, b| a.id < b.id), "its segments are out of order");
        let segments: Vec<_> = segments.into_iter().map(|segment| self.segment(segment)).collect::<Result<_>>()?;
        let mut reached = 0;
        let extent = |v1::Extent { offset, len, segment, at }| {
            let found = segments.binary_search_by_key(&segment, |segment| segment.id.0);
            let fits = found.is_ok_and(|found| at.saturating_add(len) <= segments[found].len);
            ensure!(
                fits && len > 0 && reached <= offset && offset.saturating_add(len) <= size,
                "an extent is misplaced"
            );
            reached = offset + len;
            Ok(Extent { offset, len, segment: SegmentId(segment), at })
        };
        let extents = extents.into_iter().map(extent).collect::<Result<_>>()?;
        Ok(Layout::new(extents, segments))
    }

    fn segment(&self, v1::Segment { id, len, bytes }: v1::Segment) -> Result<Segment> {
        let (id, manifest) = (SegmentId(id), &self.checkpoint.manifest);
        ensure!(id.writer().0 < manifest.next_node && len <= MAX_FILE_BYTES, "a segment is out of range");
        let backing = match bytes {
            v1::Bytes::Lost => None,
            v1::Bytes::Source => Some(Backing::Source),
            v1::Bytes::Inline(bytes) => {
                ensure!(bytes.len() as u64 == len, "a segment has the wrong length");
                Some(Backing::Inline(bytes.into()))
            }
            v1::Bytes::Packed { pack, offset, home } => {
                let (file, pack_len) = self.packs.get(pack as usize).context("a segment is in an unknown pack")?;
                ensure!(offset.saturating_add(packed_len(len)) <= *pack_len, "a segment lies past its pack's end");
                ensure!((home as usize) < manifest.home_bytes.len(), "a segment has an unknown home");
                Some(Backing::Pack(Packed { file: file.clone(), offset, home: StoreId(home) }))
            }
        };
        Ok(Segment { id, len, holders: Default::default(), backing: backing.map(Box::new) })
    }

    fn places(&self, places: Vec<v1::Place>) -> Result<Vec<Place>> {
        places.into_iter().map(|place| Ok(Place { dir: self.id(place.dir)?, name: file_name(place.name)? })).collect()
    }

    fn add_scratch(&self, origin: &mut Origin, stored: &mut v2::Origin) -> Result<()> {
        let rules = Rules { in_place: stored.in_place, scratch: std::mem::take(&mut stored.scratch_patterns.0) };
        if rules != Rules::default() {
            Patterns::new(&rules.scratch).map_err(anyhow::Error::msg)?;
            origin.rules = Some(Arc::new(rules));
        }
        origin.scratch_names = self.places(std::mem::take(&mut stored.scratch_names.0))?;
        if let Some(v2::ScratchCopy { path, anchor, depth, links }) = stored.scratch_copy.take() {
            let steps = path
                .split(|&byte| byte == b'/')
                .try_fold(0, |steps, name| file_name(name.into()).map(|_| steps + 1))?;
            ensure!((1..=steps).contains(&(depth as usize)) && links < u32::MAX / 4, "its scratch is out of range");
            let (path, anchor) = (OsString::from_vec(path), self.id(anchor)?);
            origin.scratch_copy = Some(Box::new(ScratchCopy { path, anchor, depth, links }));
        }
        Ok(())
    }

    fn origin(&self, stored: v1::Origin) -> Result<Origin> {
        let absolute = |path: &Vec<u8>| is_path(path) && path.starts_with(b"/");
        ensure!(stored.root_path.as_ref().is_none_or(absolute), "its attached folder has no absolute path");
        let stamp = |v1::Stamp { inode, size, mtime, ctime }| Stamp { inode, size, mtime, ctime };
        Ok(Origin {
            attachment: Attachment { root: self.id(stored.root)?, writable: stored.writable, device: 0 },
            root_path: stored.root_path.map(OsString::from_vec),
            names: self.places(stored.names.0)?,
            saved: SavedState {
                names: self.places(stored.saved_names.0)?,
                stamp: stored.saved_stamp.map(stamp),
                version: stored.saved_version,
                ctime: stored.saved_ctime,
                ..SavedState::default()
            },
            unlisted: stored.unlisted,
            unadopted: stored.unadopted,
            ..Origin::default()
        })
    }
}

/// Version 1 does not say what has changed of an unsaved inode, so all of it counts as changed.
fn complete_origin(mut inode: Inode, stored: Option<v2::Origin>) -> Result<Inode> {
    let Inode { version, ctime, .. } = inode;
    let Some(origin) = inode.origin_mut() else { return Ok(inode) };
    let is_there = !origin.saved.names.is_empty() || origin.root_path.is_some() || origin.scratch_copy.is_some();
    let has_edits = origin.saved.version != version || !is_there;
    if let Some(stored) = stored {
        let in_range = stored.saved_size <= MAX_FILE_BYTES;
        ensure!(in_range && stored.other_links < u32::MAX / 2, "its origin is out of range");
        (origin.attachment.device, origin.imported) = (stored.device, stored.imported);
        (origin.saved.size, origin.saved.other_links) = (stored.saved_size, stored.other_links);
        origin.edits = Edits { cut: stored.cut, overwrites: stored.overwrites, ..Edits::default() };
        origin.edits.add(stored.edited.0.into_iter().map(|(start, end)| start..end));
        let (mode, owner, times, xattrs) =
            (stored.changed_mode, stored.changed_owner, stored.changed_times, stored.changed_xattrs);
        origin.changed = Changed { mode, owner, times, xattrs };
    } else {
        (origin.imported, origin.saved.size) = (origin.unlisted, origin.saved.stamp.map_or(0, |stamp| stamp.size));
        origin.edits = if has_edits { Edits::everything() } else { Edits::default() };
        origin.changed = if origin.saved.ctime == ctime { Changed::default() } else { Changed::ALL };
    }
    // The pool that was saved may have gone on to make them.
    origin.edits.in_doubt = has_edits;
    Ok(inode)
}

fn is_path(bytes: &[u8]) -> bool {
    (1..=libc::PATH_MAX as usize).contains(&bytes.len()) && !bytes.contains(&0)
}

/// What keeps `--extract` and write-back inside their folders.
fn file_name(name: Vec<u8>) -> Result<Name> {
    ensure!(name.len() <= MAX_NAME_BYTES, "a name is too long");
    let plain = is_path(&name) && !name.contains(&b'/') && name != b"." && name != b"..";
    ensure!(plain, "\"{}\" is no file name", name.escape_ascii());
    Ok(name.into())
}
