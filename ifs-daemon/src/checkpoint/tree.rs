//! Reads a checkpoint with no pool running: lists its generations, walks its tree of names, and verifies it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::{Backing, Inode, InodeId, Name, Packed, Segment};
use rustc_hash::{FxHashMap, FxHashSet};

use super::stored::{Checkpoint, Manifest, PackReader, Record, read_records};
use crate::slots::Table;

/// What came of checking or extracting a checkpoint. Paths are relative to the mount.
#[derive(Debug, Default)]
pub struct Report {
    pub generation: u64,
    /// Every generation that the folder holds, newest first.
    pub generations: Vec<Generation>,
    /// The files that the checkpoint holds whole, and their bytes.
    pub files: u64,
    pub bytes: u64,
    /// Files that are damaged or could not be written, each with the cause.
    pub failed: Vec<(PathBuf, String)>,
    /// Files that the pool had lost before it was saved.
    pub lost: Vec<PathBuf>,
    /// Attached folders, each with its path on the global file system.
    pub attached: Vec<(PathBuf, PathBuf)>,
}

/// One saved state in a checkpoint's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation {
    pub number: u64,
    pub saved_at: SystemTime,
    /// The number of files of which the pool had lost bytes. A generation with none is whole.
    pub lost_files: u64,
}

/// The generations that `dir` holds, newest first. Only the manifest is read.
pub fn generations(dir: &Path) -> Result<Vec<Generation>> {
    Ok(list(&Checkpoint::read(dir)?))
}

fn list(checkpoint: &Checkpoint) -> Vec<Generation> {
    let describe = |held: &Manifest| Generation {
        number: held.generation,
        saved_at: SystemTime::UNIX_EPOCH + Duration::from_nanos(held.time.max(0) as u64),
        lost_files: held.lost_files,
    };
    checkpoint.manifest.generations().map(describe).collect()
}

pub struct Tree {
    generations: Vec<Generation>,
    pub checkpoint: Checkpoint,
    pub table: Table,
}

/// A name that the walk has come to.
pub struct Visit<'a> {
    pub path: &'a Path,
    pub id: InodeId,
    pub inode: &'a Inode,
}

impl Tree {
    /// Reads all records, and checks that they form one tree.
    pub fn load(dir: &Path, generation: Option<u64>) -> Result<Self> {
        let newest = Checkpoint::read(dir)?;
        let (generations, checkpoint, mut table) = (list(&newest), newest.select(generation)?, Table::default());
        for file in &checkpoint.manifest.records {
            read_records(&checkpoint, file, |record| {
                if let Record::Change(change) = record {
                    table.apply(&change);
                }
                Ok(())
            })?;
        }
        let tree = Self { generations, checkpoint, table };
        tree.check().with_context(|| format!("{dir:?}: damaged: its records disagree"))?;
        Ok(tree)
    }

    fn check(&self) -> Result<()> {
        let root = self.table.inodes.get(&InodeId::ROOT).filter(|root| root.parent() == Ok(InodeId::ROOT));
        let mut dirs = vec![(InodeId::ROOT, root.context("there is no root")?, 0)];
        let (mut names, mut parts) = (FxHashMap::from_iter([(InodeId::ROOT, 1)]), FxHashSet::default());
        while let Some((id, dir, depth)) = dirs.pop() {
            let Some(home) = dir.home()? else { continue };
            for part in home.parts() {
                let record = self.table.parts.get(&part).filter(|_| part.dir == id && parts.insert(part));
                let record = record.with_context(|| format!("directory {id} lacks a part"))?;
                let (mut entries, mut subdirs) = (0, 0);
                for (name, entry) in self.table.entries_after(part, None) {
                    if entry.is_whiteout() {
                        entries += 1;
                        continue;
                    }
                    let inode = self.table.inodes.get(&entry.inode);
                    let inode =
                        inode.filter(|inode| inode.mode & libc::S_IFMT == entry.kind && home.part_for(name) == part);
                    let inode = inode.with_context(|| format!("\"{}\" leads nowhere", name.escape_ascii()))?;
                    let count = names.entry(entry.inode).or_default();
                    *count += 1;
                    if inode.is_dir() {
                        let fits = *count == 1 && inode.parent() == Ok(id) && depth < MAX_DEPTH;
                        ensure!(fits, "directory {} is out of place", entry.inode);
                        dirs.push((entry.inode, inode, depth + 1));
                    }
                    (entries, subdirs) = (entries + 1, subdirs + u64::from(inode.is_dir()));
                }
                ensure!((record.entries, record.subdirs) == (entries, subdirs), "directory {id} has other entries");
            }
        }
        let miscounted = names.into_iter().find(|(id, count)| self.table.inodes[id].links != *count);
        miscounted.map_or(Ok(()), |(id, _)| anyhow::bail!("inode {id} has another number of names"))
    }

    /// Visits every name. A directory comes before its entries, which are skipped unless `visit` answers true for it.
    pub fn walk(&self, mut visit: impl FnMut(Visit<'_>) -> bool) {
        let (mut path, mut depth) = (PathBuf::new(), 0);
        let mut pending: Vec<_> = self.entries(&self.table.inodes[&InodeId::ROOT], 0).collect();
        while let Some((level, name, id)) = pending.pop() {
            (level..depth).for_each(|_| _ = path.pop());
            path.push(OsStr::from_bytes(name));
            depth = level + 1;
            let inode = &self.table.inodes[&id];
            if visit(Visit { path: &path, id, inode }) {
                pending.extend(self.entries(inode, depth));
            }
        }
    }

    fn entries<'a>(&'a self, dir: &'a Inode, level: usize) -> impl Iterator<Item = (usize, &'a Name, InodeId)> {
        let parts = dir.home().ok().flatten().into_iter().flat_map(|home| home.parts());
        parts
            .flat_map(|part| self.table.entries_after(part, None))
            .filter(|named| !named.1.is_whiteout())
            .map(move |(name, entry)| (level, name, entry.inode))
    }

    pub fn report(&self) -> Report {
        let generations = self.generations.clone();
        Report { generation: self.checkpoint.manifest.generation, generations, ..Report::default() }
    }
}

impl Report {
    /// Notes what is attached or lost. Returns whether the checkpoint is meant to hold all of the inode.
    pub(super) fn classify(&mut self, &Visit { path, inode, .. }: &Visit<'_>) -> bool {
        let source = inode.origin().and_then(|origin| origin.root_path.as_ref());
        self.attached.extend(source.map(|source| (path.into(), source.into())));
        let lost = segments(inode).iter().any(|segment| segment.backing.is_none());
        self.lost.extend(lost.then(|| path.into()));
        !lost && !inode.has_source_bytes() && (!inode.is_data_saved() || inode.is_unsaved())
    }

    pub(super) fn count(&mut self, inode: &Inode) {
        self.files += u64::from(!inode.is_dir());
        self.bytes = self.bytes.saturating_add(inode.layout().map_or(0, |layout| layout.data_bytes()));
    }
}

fn segments(inode: &Inode) -> &[Segment] {
    inode.layout().map_or(&[], |layout| &layout.segments)
}

/// Reads every record and every byte that a restore would. Fails if the namespace cannot be read.
pub fn verify(dir: &Path, generation: Option<u64>) -> Result<Report> {
    let tree = Tree::load(dir, generation)?;
    let mut packed: Vec<(&Packed, &Segment, InodeId)> = Vec::new();
    for (id, inode) in &tree.table.inodes {
        packed.extend(segments(inode).iter().filter_map(|segment| match segment.backing.as_deref() {
            Some(Backing::Pack(place)) => Some((place, segment, *id)),
            _ => None,
        }));
    }
    packed.sort_unstable_by_key(|(place, ..)| (&place.file, place.offset));
    let (mut reader, mut damaged) = (PackReader::default(), FxHashMap::default());
    for (place, segment, id) in packed {
        if let Some(error) = (0..segment.chunk_count()).find_map(|index| reader.chunk(segment, place, index).err()) {
            damaged.entry(id).or_insert(error);
        }
    }
    let (mut report, mut seen) = (tree.report(), BTreeSet::new());
    tree.walk(|visit| {
        let held = report.classify(&visit);
        match damaged.get(&visit.id) {
            Some(error) => report.failed.push((visit.path.into(), error.to_string())),
            None if held && (visit.inode.links == 1 || seen.insert(visit.id)) => report.count(visit.inode),
            None => {}
        }
        true
    });
    report.failed.sort();
    // A pack may have the wrong length although no file's bytes are affected. A restore would still refuse it.
    if report.failed.is_empty() {
        Checkpoint::open_generation(dir, generation)?;
    }
    Ok(report)
}
