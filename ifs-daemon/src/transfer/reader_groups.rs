//! Lists the nodes that are reading the same span of a file just now, so that they can form multicast trees. Holders
//! keep the lists, and readers keep copies of them.

use std::time::Duration;

use ifs_proto::limits::{CHUNK_BYTES, SEGMENT_BYTES};
use ifs_proto::{ChunkId, NodeId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::runtime::clock::Instant;

/// This many readers form trees. Fewer are served directly.
const TREE_FROM: usize = 4;
const IDLE: Duration = Duration::from_secs(3);
const SUSPECT_FOR: Duration = Duration::from_secs(10);

/// Returns the first chunk of the span, at most 8 MiB long, that `chunk` lies in.
pub fn span_start(chunk: ChunkId) -> ChunkId {
    ChunkId { index: chunk.index - chunk.index % (SEGMENT_BYTES / CHUNK_BYTES) as u32, ..chunk }
}

#[derive(Default)]
pub struct ReaderGroups {
    served: Mutex<FxHashMap<ChunkId, (Vec<NodeId>, Instant)>>,
    joined: Mutex<FxHashMap<ChunkId, (Vec<NodeId>, Instant)>>,
    stalled: Mutex<FxHashMap<NodeId, Instant>>,
}

impl ReaderGroups {
    /// Adds a reader, on the holder. Returns all of the readers, if they are enough for a tree and more than this one
    /// knows of.
    pub fn add_reader(&self, chunk: ChunkId, reader: NodeId, known: u32) -> Option<Vec<NodeId>> {
        let mut served = self.served.lock();
        let (readers, at) = served.entry(span_start(chunk)).or_insert_with(|| (Vec::new(), Instant::now()));
        *at = Instant::now();
        if let Err(place) = readers.binary_search(&reader) {
            readers.insert(place, reader);
        }
        (readers.len() >= TREE_FROM && readers.len() > known as usize).then(|| readers.clone())
    }

    pub fn learn(&self, chunk: ChunkId, readers: Vec<NodeId>) {
        let mut joined = self.joined.lock();
        if joined.get(&span_start(chunk)).is_none_or(|known| known.0.len() <= readers.len()) {
            joined.insert(span_start(chunk), (readers, Instant::now()));
        }
    }

    pub fn readers(&self, chunk: ChunkId) -> Vec<NodeId> {
        let mut joined = self.joined.lock();
        let Some((readers, at)) = joined.get_mut(&span_start(chunk)) else { return Vec::new() };
        *at = Instant::now();
        readers.clone()
    }

    pub fn suspect(&self, relay: NodeId) {
        self.stalled.lock().insert(relay, Instant::now());
    }

    pub fn is_suspect(&self, relay: NodeId) -> bool {
        self.stalled.lock().contains_key(&relay)
    }

    pub fn expire(&self) {
        for lists in [&self.served, &self.joined] {
            lists.lock().retain(|_, list| list.1.elapsed() < IDLE);
            lists.lock().shrink_to(1024);
        }
        self.stalled.lock().retain(|_, since| since.elapsed() < SUSPECT_FOR);
    }
}
