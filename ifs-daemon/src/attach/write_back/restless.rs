//! Notices files that change too often to come to rest, such as a log that every task appends to.
//!
//! Such a file may speak of others that are still resting, so it cannot be saved before them. Instead, one round lets
//! nothing rest.

use std::collections::BTreeMap;
use std::time::Duration;

use ifs_proto::InodeId;

use crate::runtime::clock::Instant;

/// A file is overdue when it has waited for this many times the write-back delay.
const DELAYS: u32 = 20;

/// Since when each file has been left to rest by every round.
#[derive(Default)]
pub struct Restless(BTreeMap<InodeId, Instant>);

pub struct Resting {
    pub id: InodeId,
    pub is_open: bool,
}

impl Restless {
    /// Takes the files that a round has left to rest, and tells whether a closed one is overdue. All then wait anew.
    pub fn is_overdue(&mut self, resting: &[Resting], delay: Duration) -> bool {
        let now = Instant::now();
        self.0 = resting.iter().map(|file| (file.id, self.0.get(&file.id).copied().unwrap_or(now))).collect();
        let is_overdue =
            resting.iter().any(|file| !file.is_open && now - self.0[&file.id] >= delay.saturating_mul(DELAYS));
        if is_overdue {
            self.0.clear();
        }
        is_overdue
    }
}
