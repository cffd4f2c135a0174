//! The namespace as a state machine: steps and a table go in, changes come out. Nothing here waits or sends.

use ifs_proto::limits::MAX_LOCKS_PER_FILE;
use ifs_proto::{
    Change, Entry, Error, Inode, InodeId, Lock, Name, Nanos, Part, PartId, Result, Role, SharedInode, Step, StoreId,
    Update, View,
};

use super::{expect, update};
use crate::slots::Table;

/// The steps' effect so far, laid over the table.
struct Staged<'a> {
    table: &'a Table,
    now: Nanos,
    inodes: Vec<(InodeId, Inode)>,
    parts: Vec<(PartId, Option<Part>)>,
    others: Vec<Change>,
}

/// Checks the steps against the table, and returns the records that they change. No two steps may change the same name.
pub fn run(table: &Table, view: &View, now: Nanos, steps: &[Step]) -> Result<Vec<Change>> {
    let mut staged = Staged { table, now, inodes: Vec::new(), parts: Vec::new(), others: Vec::new() };
    for step in steps {
        staged.step(step, view)?;
    }
    let mut changes = staged.others;
    changes.extend(staged.inodes.into_iter().map(|(id, inode)| Change::Inode(id, Some(SharedInode::new(inode)))));
    changes.extend(staged.parts.into_iter().map(|(id, part)| Change::Part(id, part)));
    Ok(changes)
}

/// Lists the file's locks, without those of dead nodes.
pub fn live_locks(table: &Table, view: &View, inode: InodeId) -> impl Iterator<Item = Lock> {
    table.locks.get(&inode).into_iter().flatten().copied().filter(|lock| view.is_live(lock.node))
}

impl Staged<'_> {
    fn step(&mut self, step: &Step, view: &View) -> Result<()> {
        let now = self.now;
        match step {
            Step::NewInode(id, inode) => self.inodes.push((*id, Inode::clone(inode))),
            Step::Update(id, change) => {
                check_new_holders(change, view)?;
                update::apply(self.inode(*id)?, change, now)?;
            }
            Step::ExpectParent { dir, parent } => {
                expect(self.table.inodes.get(dir).is_some_and(|dir| dir.parent() == Ok(*parent)))?;
            }
            Step::Lock(id, lock) => self.lock(*id, lock, view)?,
            Step::Cached(id, store, cached) if self.table.inodes.contains_key(id) => {
                self.others.push(Change::Cached(*id, *store, (!cached.is_empty()).then(|| cached.clone())));
            }
            Step::Cached(..) => {}
            Step::SetEntry { part, name, from, to } => self.set_entry(*part, name, *from, *to)?,
            Step::ExpectEntry { part, name, inode } => {
                expect(self.table.entry(*part, name).is_some_and(|entry| entry.inode == *inode))?;
            }
            Step::NewPart { part, record, entries } => self.fill_part(*part, record, entries),
            Step::Import { part, entries } => self.import(*part, entries)?,
            Step::RemovePart(id) => {
                *self.part(*id)? = None;
                if self.table.entries_after(*id, None).any(|(_, entry)| !entry.is_whiteout()) {
                    return Err(Error::NotEmpty);
                }
            }
            Step::SplitPart(id) => {
                let part = self.part(*id)?;
                expect(part.is_some_and(|part| part.role != Role::Head))?;
                let whole = part.filter(|part| part.role == Role::Whole);
                *part = whole.map(|part| Part { entries: 0, subdirs: 0, role: Role::Head, ..part });
            }
            Step::TouchPart { part, mtime, by_hand } => {
                let part = self.part(*part)?.as_mut().ok_or(Error::Conflict)?;
                if *by_hand || *mtime > part.ctime {
                    (part.mtime, part.ctime) = (*mtime, if *by_hand { now } else { *mtime });
                }
            }
        }
        Ok(())
    }

    fn inode(&mut self, id: InodeId) -> Result<&mut Inode> {
        let at = self.inodes.iter().position(|staged| staged.0 == id).unwrap_or(self.inodes.len());
        if at == self.inodes.len() {
            self.inodes.push((id, Inode::clone(self.table.inodes.get(&id).ok_or(Error::Stale)?)));
        }
        Ok(&mut self.inodes[at].1)
    }

    fn part(&mut self, id: PartId) -> Result<&mut Option<Part>> {
        let at = self.parts.iter().position(|staged| staged.0 == id).unwrap_or(self.parts.len());
        if at == self.parts.len() {
            self.parts.push((id, Some(*self.table.parts.get(&id).ok_or(Error::Conflict)?)));
        }
        Ok(&mut self.parts[at].1)
    }

    fn set_entry(&mut self, id: PartId, name: &Name, from: Option<InodeId>, to: Option<Entry>) -> Result<()> {
        let (now, before) = (self.now, self.table.entry(id, name));
        let part = self.part(id)?.as_mut().filter(|part| part.role != Role::Head).ok_or(Error::Conflict)?;
        if from.is_none() && before.is_some() {
            return Err(Error::Exists);
        }
        expect(before.map(|entry| entry.inode) == from)?;
        let dirs = |entry: Option<Entry>| u64::from(entry.is_some_and(|entry| entry.is_dir()));
        part.entries = part.entries + u64::from(to.is_some()) - u64::from(before.is_some());
        part.subdirs = part.subdirs + dirs(to) - dirs(before);
        if before.iter().chain(&to).any(|entry| !entry.is_whiteout()) {
            (part.mtime, part.ctime) = (now, now);
        }
        self.others.push(Change::Entry(id, name.clone(), to));
        Ok(())
    }

    fn import(&mut self, id: PartId, entries: &[(Name, Entry, Option<Inode>)]) -> Result<()> {
        let mut part = self.part(id)?.filter(|part| part.role != Role::Head).ok_or(Error::Conflict)?;
        for (name, entry, inode) in entries {
            match self.table.entry(id, name) {
                Some(_) if inode.is_none() && !entry.is_whiteout() => return Err(Error::Exists),
                Some(_) => continue,
                None => self.others.push(Change::Entry(id, name.clone(), Some(*entry))),
            }
            self.inodes.extend(inode.clone().map(|inode| (entry.inode, inode)));
            part.entries += 1;
            part.subdirs += u64::from(entry.is_dir());
        }
        *self.part(id)? = Some(part);
        Ok(())
    }

    /// A large part is filled by several steps before anything leads to it.
    fn fill_part(&mut self, id: PartId, record: &Part, entries: &[(Name, Entry)]) {
        let mut part = self.table.parts.get(&id).copied().unwrap_or(Part { entries: 0, subdirs: 0, ..*record });
        part.entries += entries.len() as u64;
        part.subdirs += entries.iter().filter(|(_, entry)| entry.is_dir()).count() as u64;
        self.parts.push((id, Some(part)));
        self.others.extend(entries.iter().map(|(name, entry)| Change::Entry(id, name.clone(), Some(*entry))));
    }

    fn lock(&mut self, id: InodeId, wanted: &Lock, view: &View) -> Result<()> {
        self.table.inodes.get(&id).ok_or(Error::Stale)?;
        if live_locks(self.table, view, id).any(|held| held.blocks(wanted)) {
            return Err(Error::Locked);
        }
        let locks = wanted.applied_to(live_locks(self.table, view, id));
        if locks.len() > MAX_LOCKS_PER_FILE {
            return Err(Error::TooManyLocks);
        }
        self.others.push(Change::Locks(id, (!locks.is_empty()).then_some(locks)));
        Ok(())
    }
}

/// Making a copy can outlast its store's drain or death, and good bytes must not give way to such a copy.
fn check_new_holders(update: &Update, view: &View) -> Result<()> {
    let is_up = |store: &StoreId| view.up().any(|member| member.store == *store);
    let all_up = match update {
        Update::Swap { copy, .. } => copy.segments.iter().flat_map(|segment| &segment.holders).all(is_up),
        Update::Holders { from, to, .. } => to.iter().filter(|store| !from.contains(store)).all(is_up),
        _ => true,
    };
    if all_up { Ok(()) } else { Err(Error::NoSpace) }
}

#[cfg(test)]
mod tests {
    use ifs_proto::{Backing, Body, Layout, SegmentId};

    use super::*;

    #[test]
    fn a_copy_on_a_store_that_has_left_replaces_nothing() {
        let (id, mut table) = (InodeId(2), Table::default());
        let [layout, mut copy] = [1, 2].map(|segment| Layout::backed(SegmentId(segment), 9, Backing::Source));
        copy.segments[0].holders.push(StoreId(7));
        let swap = Update::Swap { originals: layout.extents.iter().collect(), copy };
        table.apply(&Change::Inode(id, Some(SharedInode::new(Inode::new(libc::S_IFREG, 0, 0, Body::File(layout), 0)))));
        for update in [swap, Update::Holders { segment: SegmentId(1), from: Vec::new(), to: vec![StoreId(7)] }] {
            assert_eq!(run(&table, &View::default(), 1, &[Step::Update(id, update)]), Err(Error::NoSpace));
        }
    }
}
