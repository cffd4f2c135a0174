//! Directories that the job has removed, and that stay on the target because they hold the folder's own scratch.
//!
//! The pool may still read that scratch, under names that the job has moved it to, and so must keep track of it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ifs_proto::{Error, InodeId, Name, OriginUpdate, Place, Result, ScratchCopy};

use super::Round;
use crate::attach::write_back::target;

/// A directory on the target that is reached in another way now. Each side is a directory's inode, and a name in that or
/// an empty one for the directory itself.
pub struct Shift {
    pub from: (InodeId, Name),
    pub to: (InodeId, Name),
}

fn as_path(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

impl Round<'_> {
    pub(super) async fn has_scratch(&self) -> bool {
        let root = self.tools.namespace.inode(self.root).await;
        root.is_ok_and(|root| root.rules().is_some_and(|rules| !rules.scratch.is_empty()))
    }

    /// If this fails, the scratch is sought where it was last seen, which is mostly right.
    pub(super) async fn follow_scratch(&self, shifts: Vec<Shift>) {
        if !shifts.is_empty()
            && self.has_scratch().await
            && let Err(error) = self.reanchor(shifts).await
        {
            tracing::warn!(%error, "cannot keep track of scratch in a removed directory");
        }
    }

    async fn reanchor(&self, shifts: Vec<Shift>) -> Result<()> {
        let (anchors, mut goals) = (shifts.iter().map(|shift| shift.from.0).collect(), BTreeMap::new());
        for Shift { from, to } in shifts {
            goals.insert(from, (self.tools.global.locate_id(to.0).await?.inside, to));
        }
        let shift = |copy: &ScratchCopy| {
            let below = copy.below_anchor();
            let ((inside, (anchor, name)), rest) =
                [OsStr::new(""), below.iter().next()?].into_iter().find_map(|first| {
                    Some((goals.get(&(copy.anchor, first.as_bytes().into()))?, below.strip_prefix(first).ok()?))
                })?;
            let names = || as_path(name).iter().chain(rest);
            let (path, depth) = (inside.iter().chain(names()).collect::<PathBuf>().into(), names().count() as u32);
            (depth > 0).then_some(ScratchCopy { path, anchor: *anchor, depth, links: copy.links })
        };
        let mut updates = Vec::new();
        for (id, copy) in self.tools.collector.find_anchored(anchors).await? {
            // Directories that lie in each other may each have been made again.
            let moved = std::iter::successors(shift(&copy), shift).take(goals.len()).last();
            updates.extend(moved.map(|moved| (id, OriginUpdate::Reanchor(moved))));
        }
        let mut failures = self.record_all(updates).await.into_iter().map(|failure| failure.1);
        failures.find(|error| *error != Error::Stale).map_or(Ok(()), Err)
    }

    /// Such a directory must not keep a result from getting its name, so it is moved aside,
    /// and the next round saves the result.
    pub(super) async fn displace_scratch(&mut self) {
        for id in std::mem::take(&mut self.obstructed) {
            for place in self.items[&id].missing() {
                if let Ok(Some(name)) = self.displace(id, &place).await {
                    let (dir, to) = (place.dir, name.as_bytes().into());
                    self.follow_scratch(vec![Shift { from: (dir, place.name), to: (dir, to) }]).await;
                    self.touch(dir);
                    self.note(id, [format!("the scratch that was in its way is now in {name}")]).await;
                    self.report.again.push(id);
                }
            }
        }
    }

    async fn displace(&self, id: InodeId, place: &Place) -> Result<Option<String>> {
        let attachment = self.items[&id].attachment;
        let patterns = self.tools.namespace.patterns(attachment).await?;
        let Some(patterns) = patterns.filter(|_| !self.occupants.contains_key(place)) else { return Ok(None) };
        let inside = self.tools.global.locate_id(place.dir).await?.inside.join(OsStr::from_bytes(&place.name));
        let (path, name) = (self.path(place).await?, target::displaced_name(id));
        let displace = move || match target::holds_only_scratch(&path, &inside, &patterns)? {
            true => target::rename(&path, &path.sibling(name.as_bytes())).map(|()| Some(name)),
            false => Ok(None),
        };
        self.on_target(attachment, displace).await
    }
}
