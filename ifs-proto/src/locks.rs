//! The flock and fcntl locks on one file. A lock of one kind never blocks one of the other.

use serde::{Deserialize, Serialize};

use crate::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    Shared,
    Exclusive,
    Unlock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub node: NodeId,
    /// The kernel's token for the process, or for the open file.
    pub owner: u64,
    pub flock: bool,
    pub mode: LockMode,
    /// Both ends are included.
    pub first: u64,
    pub last: u64,
    pub pid: u32,
}

impl Lock {
    fn overlaps(&self, other: &Self) -> bool {
        self.flock == other.flock && self.first <= other.last && other.first <= self.last
    }

    fn same_owner(&self, other: &Self) -> bool {
        (self.node, self.owner, self.flock) == (other.node, other.owner, other.flock)
    }

    pub fn blocks(&self, wanted: &Self) -> bool {
        let exclusive = [self.mode, wanted.mode].contains(&LockMode::Exclusive);
        wanted.mode != LockMode::Unlock && exclusive && self.overlaps(wanted) && !self.same_owner(wanted)
    }

    /// Returns the locks `held`, with this one in place of its owner's earlier ones in its range.
    pub fn applied_to(mut self, held: impl Iterator<Item = Self>) -> Vec<Self> {
        let mut kept = Vec::new();
        for lock in held {
            if !lock.same_owner(&self) || !lock.overlaps(&self) {
                kept.push(lock);
                continue;
            }
            if lock.first < self.first {
                kept.push(Self { last: self.first - 1, ..lock });
            }
            if lock.last > self.last {
                kept.push(Self { first: self.last + 1, ..lock });
            }
        }
        if self.mode != LockMode::Unlock {
            kept.retain(|lock| {
                let adjoins = lock.last.saturating_add(1) == self.first || self.last.saturating_add(1) == lock.first;
                let merges = adjoins && lock.same_owner(&self) && lock.mode == self.mode;
                if merges {
                    (self.first, self.last) = (self.first.min(lock.first), self.last.max(lock.last));
                }
                !merges
            });
            kept.push(self);
        }
        kept
    }
}
