//! Fetching a directory's small files ahead of a program that reads one after another.
//!
//! The files that were entered together have consecutive inode numbers, in the order of their names.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use ifs_proto::{Inode, InodeId, NodeId, SharedInode};
use rustc_hash::FxHashSet;

use super::Source;
use crate::runtime::clock::Instant;
use crate::transfer::FetchPath;

const SMALL_FILE_BYTES: u64 = 256 << 10;
const READS_BEFORE_FETCHING: usize = 3;
/// Each file that is read pays for this many to be fetched.
const FILES_PER_READ: usize = 16;
const MAX_FILES_AHEAD: usize = 256;
/// How far the inode numbers are searched for files to fetch.
const SEARCHED_INODES: usize = 2048;
const FETCHES: usize = 32;
const REMEMBER_FOR: Duration = Duration::from_secs(30);
const MAX_REMEMBERED_FILES: usize = 1 << 16;

/// This node's reads in one directory.
pub struct Reader {
    used: Instant,
    reads: usize,
    /// The files that have been read or fetched.
    seen: FxHashSet<InodeId>,
    /// The count of reads at which to look for more files.
    next_search: usize,
}

impl Reader {
    pub fn is_recent(&self) -> bool {
        self.used.elapsed() < REMEMBER_FOR && self.seen.len() < MAX_REMEMBERED_FILES
    }
}

fn directory_of(inode: &Inode) -> Option<InodeId> {
    let origin = inode.origin().filter(|_| inode.size <= SMALL_FILE_BYTES && inode.has_source_bytes())?;
    Some(origin.mount_names().next()?.dir)
}

impl Source {
    /// Called when a source file is opened for reading.
    pub fn read_ahead(&self, id: InodeId, inode: &Inode) {
        let Some(dir) = directory_of(inode) else { return };
        let files = self.next_files(dir, id);
        if files.is_empty() {
            return;
        }
        let transfer = self.transfer.clone();
        self.cluster.runtime.jobs.spawn("attach.read_ahead", async move {
            let transfer: &Arc<_> = &transfer;
            let mut fetches = Vec::new();
            for (id, inode) in &files {
                fetches.extend(
                    transfer
                        .missing(*id, inode, 0..u64::MAX)
                        .map(|chunk| transfer.chunk(inode, chunk.0, FetchPath::Direct)),
                );
            }
            stream::iter(fetches).buffer_unordered(FETCHES).count().await
        });
    }

    fn next_files(&self, dir: InodeId, read: InodeId) -> Vec<(InodeId, SharedInode)> {
        let mut readers = self.readers.lock();
        let new = || Reader {
            used: Instant::now(),
            reads: 0,
            seen: FxHashSet::default(),
            next_search: READS_BEFORE_FETCHING,
        };
        let reader = readers.entry(dir).or_insert_with(new);
        let is_miss = reader.seen.insert(read);
        (reader.used, reader.reads) = (Instant::now(), reader.reads + 1);
        // A program that opens the same few files again and again has not paid for any others.
        let paid_for = (FILES_PER_READ * reader.reads.min(reader.seen.len())).min(reader.reads + MAX_FILES_AHEAD);
        let is_due = reader.reads >= reader.next_search || is_miss && reader.reads < FILES_PER_READ;
        if !is_due || reader.seen.len() < READS_BEFORE_FETCHING {
            return Vec::new();
        }
        reader.next_search = reader.reads + reader.reads.clamp(1, MAX_FILES_AHEAD / 8);
        let wanted = paid_for.saturating_sub(reader.seen.len());
        let starts = [read, InodeId::new(read.slot(), NodeId(0), 0)].into_iter().filter(|_| wanted > 0);
        let candidates = starts.flat_map(|start| self.namespace.cached_after(start, SEARCHED_INODES));
        candidates
            .filter(|(id, inode)| directory_of(inode) == Some(dir) && reader.seen.insert(*id))
            .take(wanted)
            .collect()
    }
}
