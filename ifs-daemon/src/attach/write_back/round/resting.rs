//! What a round leaves for later apart from files' bytes: directories and removals that have not rested for long enough,
//! and directories whose entries' records are not right yet.

use std::collections::BTreeMap;

use ifs_proto::{Error, InodeId};

use super::adoption::is_unadopted;
use super::{Item, Round};

impl Item {
    /// Whether the target has it, and must keep it where it is until all below it has been set right.
    fn is_held_up(&self) -> bool {
        let has_copy = self.inode.origin().is_some_and(|origin| origin.scratch_copy.is_some());
        is_unadopted(&self.inode) && (has_copy || !self.saved.names.is_empty() || !self.is_shown())
    }
}

impl Round<'_> {
    /// Call it once the files have been chosen. `failures` are those of adoption.
    pub(super) async fn choose_the_rest(&mut self, mut failures: BTreeMap<InodeId, Error>) {
        for id in self.chosen(|item| item.inode.is_dir() || item.names.is_empty()) {
            let (item, rests) = (&self.items[&id], self.scope.is_background() && !self.is_settled(id));
            let waits = rests || item.is_held_up();
            if is_unadopted(&item.inode) {
                // It may hide files that are to be saved.
                self.unsaved_since = self.unsaved_since.min(item.inode.ctime);
                self.fail(id, &failures.remove(&id).unwrap_or(Error::Conflict)).await;
            }
            self.items.entry(id).and_modify(|item| item.waits = waits);
        }
        // What is saved needs its directory on the target, and a directory that has one of its names out of the way.
        let mut going = self.chosen(|item| !item.waits);
        while let Some(id) = going.pop() {
            for place in self.items[&id].missing() {
                let parent = self.items.get(&place.dir).filter(|dir| dir.saved.names.is_empty()).map(|_| place.dir);
                for other in parent.into_iter().chain(self.occupants.get(&place).copied()) {
                    let Some(item) = self.items.get_mut(&other) else { continue };
                    if item.waits && item.inode.is_dir() && !item.is_held_up() {
                        item.waits = false;
                        going.push(other);
                    }
                }
            }
        }
        let resting = self.items.iter().filter(|(id, item)| item.waits && !self.is_settled(**id));
        self.report.resting_since = resting.map(|(_, item)| item.inode.ctime).min();
    }
}
