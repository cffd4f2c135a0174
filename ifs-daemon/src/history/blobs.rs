//! Keeps large values as pieces that are cut by their content and named by their sums.
//!
//! Tasks of one kind read the same thousand files of a library and have nearly the same environment. Their records then
//! share most of their pieces.

use std::sync::Arc;

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use hashlink::LruCache;
use ifs_proto::Result;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::Entry;
use super::record::{self, Blob, Kind, Sum};
use super::table::Table;

const INLINE_BYTES: usize = 1024;
const PIECE_BYTES: [usize; 3] = [256, 1024, 4096];
const REMEMBERED_PIECES: usize = 16_384;
/// A blob of this level could be far larger than any record.
const MAX_LEVEL: u8 = 6;

pub struct Blobs {
    table: Arc<Table>,
    /// The keys of the pieces that this node has lately put.
    sent: Mutex<LruCache<Bytes, ()>>,
}

impl Blobs {
    pub fn new(table: Arc<Table>) -> Self {
        Self { table, sent: Mutex::new(LruCache::new(REMEMBERED_PIECES)) }
    }

    /// Adds the pieces that are new to `entries`, which the caller must put.
    pub fn pack(&self, value: &impl Serialize, pieces: Kind, entries: &mut Vec<Entry>) -> Blob {
        let (mut blob, [least, usual, most]) = (Blob { level: 0, bytes: record::encode(value) }, PIECE_BYTES);
        while blob.bytes.len() > INLINE_BYTES {
            let mut sums = Vec::new();
            for chunk in FastCDC::new(&blob.bytes, least, usual, most) {
                let piece = blob.bytes.slice(chunk.offset..chunk.offset + chunk.length);
                let sum = record::finish_sum(blake3::Hasher::new().update(&piece));
                let key = pieces.key_of_sum(&sum);
                entries.extend(self.sent.lock().insert(key.clone(), ()).is_none().then_some((key, piece)));
                sums.extend(sum);
            }
            blob = Blob { level: blob.level + 1, bytes: sums.into() };
        }
        blob
    }

    /// Gives `None` if a piece is missing.
    pub async fn unpack<T: DeserializeOwned>(
        &self,
        Blob { level, mut bytes }: Blob,
        pieces: Kind,
    ) -> Result<Option<T>> {
        for _ in 0..level.min(MAX_LEVEL) {
            let keys = bytes.chunks(size_of::<Sum>()).map(|sum| pieces.key_of_sum(sum)).collect();
            let Some(found) = self.table.get(keys).await?.into_iter().collect::<Option<Vec<_>>>() else {
                return Ok(None);
            };
            bytes = found.concat().into();
        }
        record::decode(&bytes).map(Some)
    }

    /// Reads an entry whose value is a blob.
    pub async fn get<T: DeserializeOwned>(&self, key: Bytes, pieces: Kind) -> Result<Option<T>> {
        let Some(value) = self.table.get(vec![key]).await?.pop().flatten() else { return Ok(None) };
        self.unpack(record::decode(&value)?, pieces).await
    }
}
