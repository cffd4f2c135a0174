//! Packs: segments one after another, each chunk preceded by its BLAKE3 sum.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ifs_proto::limits::CHUNK_BYTES;
use ifs_proto::{Packed, Segment};
use parking_lot::Mutex;

use super::before_change;
use super::folder::{create_file, sync};
use super::manifest::open_file;
use crate::store::{Chunk, PACKED_SUM_BYTES};

// Segments of format version 1 are cut at this size, and the pool reads them in place.
const _: () = assert!(CHUNK_BYTES == 128 << 10);

/// The room that a segment of this length takes in a pack.
pub fn packed_len(len: u64) -> u64 {
    len + len.div_ceil(CHUNK_BYTES) * PACKED_SUM_BYTES as u64
}

/// Whether a failure to read a pack means that the bytes are gone, and not just out of reach.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof | ErrorKind::InvalidData)
}

fn naming_file(path: &OsString, error: io::Error) -> io::Error {
    let cause = if error.kind() == ErrorKind::UnexpectedEof { "truncated".into() } else { error.to_string() };
    io::Error::new(error.kind(), format!("{path:?}: {cause}"))
}

/// Takes writes from many threads, each to room that it has reserved. The file is made at the first.
pub struct PackWriter {
    pub path: Arc<OsString>,
    file: Mutex<Option<Arc<File>>>,
    end: AtomicU64,
}

impl PackWriter {
    pub fn new(path: &Path) -> Self {
        Self { path: Arc::new(path.into()), file: Mutex::default(), end: AtomicU64::new(0) }
    }

    pub fn reserve(&self, len: u64) -> u64 {
        self.end.fetch_add(len, Relaxed)
    }

    pub fn write(&self, offset: u64, chunks: &[Chunk]) -> io::Result<()> {
        let write = || {
            let file = match &mut *self.file.lock() {
                Some(file) => file.clone(),
                none => none.insert(Arc::new(create_file(Path::new(&*self.path))?)).clone(),
            };
            let sums = Vec::from_iter(chunks.iter().map(|chunk| blake3::hash(&chunk.bytes)));
            let pieces: Vec<_> =
                chunks.iter().zip(&sums).flat_map(|(chunk, sum)| [sum.as_slice(), &chunk.bytes]).collect();
            before_change();
            file.write_all_at(&pieces.concat(), offset)
        };
        write().map_err(|error| naming_file(&self.path, error))
    }

    /// Syncs, and returns the length: 0 if nothing was written.
    pub fn seal(&self) -> io::Result<u64> {
        let (Some(file), len) = (self.file.lock().clone(), self.end.load(Relaxed)) else { return Ok(0) };
        file.set_len(len).and_then(|()| sync(&file)).map(|()| len).map_err(|error| naming_file(&self.path, error))
    }
}

/// Keeps the last pack open, since the next segment is likely to be in it too.
#[derive(Default)]
pub struct PackReader(Option<(Arc<OsString>, File)>);

impl PackReader {
    pub fn chunk(&mut self, segment: &Segment, packed: &Packed, index: u32) -> io::Result<Chunk> {
        let mut read = || {
            let file = match &mut self.0 {
                Some((path, file)) if *path == packed.file => &*file,
                other => &other.insert((packed.file.clone(), open_file(Path::new(&*packed.file))?)).1,
            };
            let offset = packed.offset + packed_len(u64::from(index) * CHUNK_BYTES);
            let mut stored = vec![0; PACKED_SUM_BYTES + segment.chunk_len(index)];
            file.read_exact_at(&mut stored, offset)?;
            let damaged = || format!("damaged: the checksum at byte {offset} does not match");
            Chunk::unpacked(stored.into()).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, damaged()))
        };
        read().map_err(|error| naming_file(&packed.file, error))
    }
}
