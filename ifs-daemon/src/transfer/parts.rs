//! Gets parts of chunks, for readers that skip the rest. A part from another node is not cached.

use std::ops::Range;

use bytes::Bytes;
use ifs_proto::messages::{FetchPart, Sum};
use ifs_proto::{ChunkId, Error, Result, Segment};

use super::Transfer;
use super::fetch::sources;
use crate::store::sum_of;

/// Only a whole chunk can be checked, so this many are kept for the parts that are wanted next.
const KEPT_CHUNKS: usize = 16;

impl Transfer {
    /// The chunk must be a published one, which never changes. After `None`, it has to be fetched whole.
    pub(super) async fn part(&self, chunk: ChunkId, segment: &Segment, within: Range<usize>) -> Option<Bytes> {
        if let Some(part) = self.local_part(chunk, within.clone()) {
            self.stats.local_read_bytes.add(part.len() as u64);
            return Some(part);
        }
        let routing = self.cluster.routing();
        let source = sources(chunk, segment, &routing).into_iter().find(|&node| node != routing.me)?;
        let (sum, part) = self.cluster.call_once(source, &FetchPart { chunk, within }, Bytes::new()).await.ok()?;
        Some(self.received(part, sum).ok()?.bytes)
    }

    pub(super) fn serve_part(&self, FetchPart { chunk, within }: FetchPart) -> Result<(Sum, Bytes)> {
        let part = self.local_part(chunk, within).ok_or(Error::Lost)?;
        self.stats.sent_bytes.add(part.len() as u64);
        Ok((sum_of(&part), part))
    }

    fn local_part(&self, chunk: ChunkId, within: Range<usize>) -> Option<Bytes> {
        let kept = self.parted.lock().iter().find(|kept| kept.0 == chunk).map(|kept| kept.1.clone());
        let whole = kept.or_else(|| {
            let (whole, mut parted) = (self.local(chunk)?.bytes, self.parted.lock());
            parted.truncate(KEPT_CHUNKS - 1);
            parted.push_front((chunk, whole.clone()));
            Some(whole)
        })?;
        whole.get(within).map(|part| whole.slice_ref(part))
    }
}
