//! A change to a file with a long layout, which travels in place of its whole inode.

use serde::{Deserialize, Serialize};

use crate::{Backing, Body, ExtentChanges, Inode, Layout, Segment, mix};

/// A layout with fewer extents than this is sent whole.
const LONG_FROM: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    /// The inode as it is afterwards, but with an empty layout.
    rest: Inode,
    /// The sum of the layout before.
    base: u64,
    extents: ExtentChanges,
    /// Those that are new or have changed.
    segments: Vec<Segment>,
}

fn sum(layout: &Layout) -> u64 {
    layout.segments.iter().fold(layout.extents.sum(), |sum, segment| {
        let place = match segment.backing.as_deref() {
            Some(Backing::Pack(packed)) => mix(packed.offset) ^ crate::hash_bytes(packed.file.as_encoded_bytes()),
            other => other.is_some().into(),
        };
        segment.holders.iter().fold(mix(sum ^ place), |sum, holder| mix(sum ^ u64::from(holder.0)))
    })
}

impl Patch {
    /// `None` if the whole inode is as good.
    pub fn between(before: &Inode, after: &Inode) -> Option<Self> {
        let (old, new) = (before.layout().ok()?, after.layout().ok().filter(|new| new.extents.len() >= LONG_FROM)?);
        let extents = old.extents.changes_to(&new.extents)?;
        let segments =
            new.segments.iter().filter(|segment| old.segment(segment.id) != Some(segment)).cloned().collect();
        let rest = Inode { body: Body::File(Layout::default()), extra: after.extra.clone(), ..*after };
        Some(Self { rest, base: sum(old), extents, segments })
    }

    /// Tells whether this is the inode that the patch was made for, as far as that matters.
    pub fn fits(&self, inode: &Inode) -> bool {
        inode.layout().is_ok_and(|layout| sum(layout) == self.base)
    }

    pub fn apply(&self, before: &Inode) -> Inode {
        let Ok(old) = before.layout() else { return before.clone() };
        // Of two segments with one id, the first is kept.
        let layout = Layout::of(old.extents.with_changes(&self.extents), [&*self.segments, &*old.segments].concat());
        Inode { body: Body::File(layout), ..self.rest.clone() }
    }

    /// Estimates its size on the wire.
    pub fn weight(&self) -> usize {
        self.rest.weight() + 32 * (self.extents.removed.len() + self.extents.added.len() + self.segments.len())
    }
}
