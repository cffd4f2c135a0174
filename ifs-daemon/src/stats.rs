//! Counters that every layer adds to, for `ifs status` and the monitor.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ifs_proto::control::FileCount;
use parking_lot::Mutex;

const MAX_PATTERNS: usize = 256;

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Returns the value that the counter had before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed)
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Stats {
    pub local_read_bytes: Counter,
    pub remote_read_bytes: Counter,
    pub global_read_bytes: Counter,
    pub written_bytes: Counter,
    pub sent_bytes: Counter,
    /// File calls that the pool answered.
    pub requests: Counter,
    /// Calls made to the file systems of attached folders.
    pub global_calls: Counter,
    /// Bytes and files written back to the global file system.
    pub global_written_bytes: Counter,
    pub saved_files: Counter,
    /// Bytes of attached files that were read from the pool instead of the global file system.
    pub cache_hit_bytes: Counter,
    /// Bytes of attached files that have come to this node and have not been passed on yet. Their first use is no hit.
    pub unused_source_bytes: Counter,
    /// Time during which at least one fetch from another node was under way.
    pub fetching_nanos: Counter,
    /// Chunks that the store read or wrote, and the time that took.
    pub served_requests: Counter,
    pub serving_nanos: Counter,
    pub started_tasks: Counter,
    pub skipped_tasks: Counter,
    pub remade_files: Counter,
    /// What was written back and then removed again, by a scratch pattern that would have matched it.
    pub short_lived: Mutex<BTreeMap<String, FileCount>>,
}

impl Stats {
    pub fn note_short_lived(&self, pattern: String, bytes: u64) {
        let mut counts = self.short_lived.lock();
        if counts.len() < MAX_PATTERNS || counts.contains_key(&pattern) {
            *counts.entry(pattern).or_default() += FileCount { files: 1, bytes };
        }
    }

    /// Counts bytes of an attached file that this node has given to a program or to another node.
    pub fn note_source_use(&self, bytes: u64) {
        let unused =
            self.unused_source_bytes.0.fetch_update(Relaxed, Relaxed, |unused| Some(unused.saturating_sub(bytes)));
        self.cache_hit_bytes.add(bytes.saturating_sub(unused.unwrap_or_default()));
    }
}
