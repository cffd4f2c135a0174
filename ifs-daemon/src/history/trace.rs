//! What one running task has done to files so far. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ifs_proto::history::Doubt;
use ifs_proto::{Entry, InodeId, Name};

use super::record::{self, Input, Sum, Version};
use crate::vfs::{Found, Listing};

/// The most files, names and directories that one record holds.
const MAX_USES: usize = 250_000;
const MAX_MISSING: usize = 4096;

/// A name that the task has changed.
#[derive(Clone, Copy)]
pub enum Named {
    Removed,
    Given {
        inode: InodeId,
        /// Nothing had the name before, so nothing is left of it if the task removes it again.
        was_free: bool,
        is_made: bool,
        has_new_attributes: bool,
    },
}

/// A file that the task has had open for writing.
#[derive(Clone, Copy)]
pub struct Written {
    pub found: Found,
    pub is_printed: bool,
    is_linked: bool,
}

#[derive(Default)]
pub struct Trace {
    pub inputs: BTreeMap<PathBuf, Input>,
    pub written: BTreeMap<InodeId, Written>,
    pub names: BTreeMap<PathBuf, Named>,
    pub missing: BTreeSet<PathBuf>,
    /// Each directory as it was first listed, without the names that the task had made by then.
    pub listings: BTreeMap<PathBuf, Vec<(Name, u32)>>,
    pub doubts: BTreeSet<Doubt>,
}

impl Trace {
    fn has_room(&mut self) -> bool {
        let has_room = self.inputs.len() + self.names.len() + self.written.len() + self.listings.len() < MAX_USES;
        self.doubts.extend((!has_room).then_some(Doubt::TooManyFiles));
        has_room
    }

    /// Whether all of the file's bytes are the task's own.
    pub fn is_own(&self, id: InodeId) -> bool {
        self.written.get(&id).is_some_and(|written| written.found.is_empty)
    }

    pub fn read(&mut self, path: PathBuf, version: Version, link: Option<Vec<u8>>, is_alias: bool) {
        let is_made = matches!(self.names.get(&path), Some(Named::Given { is_made: true, .. }));
        let is_own = self.is_own(version.inode) || is_made && link.is_some();
        if !is_own && !self.inputs.contains_key(&path) && self.has_room() {
            self.inputs.insert(path.clone(), Input { path: path.into(), version, link, is_alias });
        }
    }

    /// Returns whether the file is new to the trace.
    pub fn write(&mut self, path: Option<PathBuf>, found: Found, is_printed: bool) -> bool {
        if let Some(written) = self.written.get_mut(&found.inode) {
            written.is_printed &= is_printed;
            written.found.is_empty |= found.is_empty;
            return false;
        }
        let has_room = self.has_room();
        if has_room {
            path.into_iter().for_each(|path| self.touch(path, found.inode, false));
            self.written.insert(found.inode, Written { found, is_printed, is_linked: false });
        }
        has_room
    }

    /// Notes the name of something that the task changes, or whose attributes it sets.
    pub fn touch(&mut self, path: PathBuf, id: InodeId, sets_attributes: bool) {
        match self.names.get_mut(&path) {
            Some(Named::Given { inode, has_new_attributes, .. }) if *inode == id => {
                *has_new_attributes |= sets_attributes
            }
            _ => self.give(
                path,
                Named::Given { inode: id, was_free: false, is_made: false, has_new_attributes: sets_attributes },
            ),
        }
    }

    /// Notes a name that was free: a new inode's, or with `is_link` a further one of an inode.
    pub fn make(&mut self, path: PathBuf, inode: InodeId, is_link: bool) {
        let was_free = !self.names.contains_key(&path);
        self.written.entry(inode).and_modify(|written| written.is_linked |= is_link);
        self.give(path, Named::Given { inode, was_free, is_made: !is_link, has_new_attributes: false });
    }

    fn give(&mut self, path: PathBuf, named: Named) {
        self.missing.remove(&path);
        if self.has_room() {
            self.names.insert(path, named);
        }
    }

    /// Returns the file that the task had written and that is now gone, if any.
    pub fn remove(&mut self, path: PathBuf) -> Option<InodeId> {
        let Named::Given { inode, .. } = self.vacate(path)? else { return None };
        let is_gone = self.written.get(&inode).is_some_and(|written| !written.is_linked);
        is_gone.then(|| self.written.remove(&inode).map(|_| inode))?
    }

    fn vacate(&mut self, path: PathBuf) -> Option<Named> {
        let named = self.names.remove(&path);
        if !matches!(named, Some(Named::Given { was_free: true, .. })) {
            self.give(path, Named::Removed);
        }
        named
    }

    /// `back` is what an exchange has moved the other way.
    pub fn rename(&mut self, from: PathBuf, to: PathBuf, moved: Entry, back: Option<Entry>) {
        let moves = [Some((&from, &to, moved)), back.map(|back| (&to, &from, back))];
        let mut arrivals = Vec::new();
        for (old, new, entry) in moves.into_iter().flatten() {
            let (is_made, has_new_attributes) = match self.vacate(old.clone()) {
                Some(Named::Given { is_made, has_new_attributes, .. }) => (is_made, has_new_attributes),
                _ => (false, false),
            };
            arrivals
                .push((new.clone(), Named::Given { inode: entry.inode, was_free: false, is_made, has_new_attributes }));
            let below =
                self.names.range(old.clone()..).skip_while(|it| it.0 == old).take_while(|it| it.0.starts_with(old));
            for path in Vec::from_iter(below.map(|(path, _)| path.clone())) {
                let moved = path.strip_prefix(old).map(|rest| new.join(rest)).ok();
                arrivals.extend(moved.zip(self.names.remove(&path)));
            }
        }
        arrivals.into_iter().for_each(|(path, named)| self.give(path, named));
    }

    pub fn miss(&mut self, path: PathBuf) {
        if self.missing.len() < MAX_MISSING && !self.names.contains_key(&path) {
            self.missing.insert(path);
        }
    }

    pub fn list(&mut self, dir: PathBuf, listing: &Listing) {
        let is_made = matches!(self.names.get(&dir), Some(Named::Given { is_made: true, .. }));
        if !self.listings.contains_key(&dir) && self.has_room() {
            let is_other = |name: &Name| !self.names.contains_key(&dir.join(OsStr::from_bytes(name)));
            let others = listing.iter().skip(2).filter(|(name, _)| is_other(name));
            let others = Vec::from_iter(others.map(|(name, entry)| (name.clone(), entry.kind)));
            // A directory that holds only the task's own work tells it nothing.
            if !is_made || !others.is_empty() {
                self.listings.insert(dir, others);
            }
        }
    }
}

/// Sums the names of a directory and their kinds, apart from those at `own` paths.
pub fn sum_of_listing(dir: &Path, mut names: Vec<(Name, u32)>, own: &BTreeSet<&Path>) -> Sum {
    names.retain(|(name, _)| !own.contains(&*dir.join(OsStr::from_bytes(name))));
    names.sort_unstable();
    let mut hasher = blake3::Hasher::new();
    names.iter().for_each(|(name, kind)| _ = hasher.update(name).update(&[0]).update(&kind.to_le_bytes()));
    record::finish_sum(&hasher)
}
