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

/// A name that the task has changed.
#[derive(Clone, Copy)]
pub enum Named {
    Removed,
    Given {
        inode: InodeId,
        how: How,
        /// Nothing had the name before, so nothing is left of it if the task removes it again.
        was_free: bool,
        has_new_attributes: bool,
    },
}

/// How the task has come to change a name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum How {
    /// It has changed what was there.
    Touched,
    Made,
    /// It has moved or linked something there that it has not made.
    Brought,
}

/// How the task has come to have a file open for writing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// As standard output or error.
    Printed,
    Inherited,
    Opened,
}

/// A file that the task has had open for writing.
#[derive(Clone, Copy)]
pub struct Written {
    pub found: Found,
    pub route: Route,
    is_linked: bool,
}

#[derive(Default)]
pub struct Trace {
    pub inputs: BTreeMap<PathBuf, Input>,
    pub written: BTreeMap<InodeId, Written>,
    pub names: BTreeMap<PathBuf, Named>,
    pub missing: BTreeSet<PathBuf>,
    /// Each directory as it was first listed, without the names that the task had given by then.
    pub listings: BTreeMap<PathBuf, Vec<(Name, u32)>>,
    pub folders: BTreeSet<PathBuf>,
    pub doubts: BTreeSet<Doubt>,
}

impl Trace {
    fn has_room(&mut self) -> bool {
        let has_room =
            self.inputs.len() + self.names.len() + self.written.len() + self.listings.len() + self.missing.len()
                < MAX_USES;
        self.doubts.extend((!has_room).then_some(Doubt::TooManyFiles));
        has_room
    }

    /// Whether all of the file's bytes are the task's own.
    pub fn is_own(&self, id: InodeId) -> bool {
        self.written.get(&id).is_some_and(|written| written.found.is_empty)
    }

    fn how(&self, path: &Path) -> Option<How> {
        if let Named::Given { how, .. } = self.names.get(path)? { Some(*how) } else { None }
    }

    /// What the task has moved or linked is an input already, under its earlier name.
    pub fn read(&mut self, path: PathBuf, version: Version, link: Option<Vec<u8>>, is_alias: bool) {
        let is_known = self.how(&path) == Some(if link.is_some() { How::Made } else { How::Brought });
        if !is_known && !self.is_own(version.inode) && !self.inputs.contains_key(&path) && self.has_room() {
            self.inputs.insert(path.clone(), Input { path: path.into(), version, link, is_alias });
        }
    }

    /// Returns whether the file is new to the trace.
    pub fn write(&mut self, path: Option<PathBuf>, found: Found, route: Route) -> bool {
        if let Some(written) = self.written.get_mut(&found.inode) {
            written.route = written.route.max(route);
            written.found.is_empty |= found.is_empty;
            return false;
        }
        let has_room = self.has_room();
        if has_room {
            path.into_iter().for_each(|path| self.touch(path, found.inode, false));
            self.written.insert(found.inode, Written { found, route, is_linked: false });
        }
        has_room
    }

    /// Notes the name of something that the task changes, or whose attributes it sets.
    pub fn touch(&mut self, path: PathBuf, id: InodeId, has_new_attributes: bool) {
        match self.names.get_mut(&path) {
            Some(Named::Given { inode, has_new_attributes: known, .. }) if *inode == id => *known |= has_new_attributes,
            _ => self.give(path, Named::Given { inode: id, how: How::Touched, was_free: false, has_new_attributes }),
        }
    }

    /// Notes a name that was free: a new inode's, or with `is_link` a further one of an inode.
    pub fn make(&mut self, path: PathBuf, inode: InodeId, is_link: bool) {
        let (was_free, how) = (!self.names.contains_key(&path), if is_link { How::Brought } else { How::Made });
        self.written.entry(inode).and_modify(|written| written.is_linked |= is_link);
        self.give(path, Named::Given { inode, how, was_free, has_new_attributes: false });
    }

    fn give(&mut self, path: PathBuf, named: Named) {
        self.missing.remove(&path);
        if self.has_room() {
            let is_new =
                |dir: &&Path| !self.folders.contains(*dir) && self.how(dir).is_none_or(|how| how == How::Touched);
            let folder = path.parent().filter(is_new).map(Path::to_owned);
            self.folders.extend(folder);
            self.names.insert(path, named);
        }
    }

    /// Returns the file that the task had written and that is now gone, if any.
    pub fn remove(&mut self, path: PathBuf) -> Option<InodeId> {
        self.listings.remove(&path);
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
        let (mut arrivals, mut listings) = (Vec::new(), Vec::new());
        for (old, new, entry) in moves.into_iter().flatten() {
            let (how, has_new_attributes) = match self.vacate(old.clone()) {
                Some(Named::Given { how: How::Made, has_new_attributes, .. }) => (How::Made, has_new_attributes),
                Some(Named::Given { has_new_attributes, .. }) => (How::Brought, has_new_attributes),
                _ => (How::Brought, false),
            };
            let was_free = self.missing.contains(new);
            arrivals.push((new.clone(), Named::Given { inode: entry.inode, how, was_free, has_new_attributes }));
            let vacated = self.names.remove(old);
            arrivals.extend(take_below(&mut self.names, old, new));
            self.names.extend(vacated.map(|named| (old.clone(), named)));
            listings.extend(take_below(&mut self.listings, old, new));
        }
        arrivals.into_iter().for_each(|(path, named)| self.give(path, named));
        self.listings.extend(listings);
    }

    pub fn miss(&mut self, path: PathBuf) {
        if !self.names.contains_key(&path) && self.has_room() {
            self.missing.insert(path);
        }
    }

    pub fn list(&mut self, dir: PathBuf, listing: &Listing) {
        if !self.listings.contains_key(&dir) && self.has_room() {
            let is_other =
                |name: &Name| self.how(&dir.join(OsStr::from_bytes(name))).is_none_or(|how| how == How::Touched);
            let others = listing.iter().skip(2).filter(|(name, _)| is_other(name));
            let others = Vec::from_iter(others.map(|(name, entry)| (name.clone(), entry.kind)));
            self.listings.insert(dir, others);
        }
    }
}

/// Takes out what lies at `old` or below it, and gives it with the paths that it has below `new`.
fn take_below<T>(map: &mut BTreeMap<PathBuf, T>, old: &Path, new: &Path) -> Vec<(PathBuf, T)> {
    let below =
        Vec::from_iter(map.range(old.to_owned()..).map(|it| it.0).take_while(|it| it.starts_with(old)).cloned());
    let moved = |path: PathBuf| Some((new.iter().chain(path.strip_prefix(old).ok()?).collect(), map.remove(&path)?));
    below.into_iter().filter_map(moved).collect()
}

/// Sums the names of a directory and their kinds, apart from those at `own` paths.
pub fn sum_of_listing(dir: &Path, mut names: Vec<(Name, u32)>, own: &BTreeSet<&Path>) -> Sum {
    names.retain(|(name, _)| !own.contains(&*dir.join(OsStr::from_bytes(name))));
    names.sort_unstable();
    let mut hasher = blake3::Hasher::new();
    names.iter().for_each(|(name, kind)| _ = hasher.update(name).update(&[0]).update(&kind.to_le_bytes()));
    record::finish_sum(&hasher)
}
