//! Follows one descriptor's reads, to tell what is worth fetching beyond what they ask for.

use std::ops::Range;

use ifs_proto::limits::{CHUNK_BYTES, SEGMENT_BYTES};
use ifs_proto::{Extent, Inode};

const MAX_AHEAD_BYTES: u64 = 3 << 20;
/// The kernel's own read-ahead arrives slightly out of order.
const SEQUENTIAL_SLACK: u64 = 1 << 20;
/// A reader with a shorter stride comes back to each chunk so often that fetching it whole is quicker.
const MIN_STRIDE_BYTES: u64 = CHUNK_BYTES / 2;
/// The kernel rounds reads to pages, so equal strides arrive this unequal.
const STRIDE_SLACK: u64 = 8 << 10;

#[derive(Default)]
pub struct Cursor {
    next: u64,
    run: u64,
    fetched_to: u64,
    announced_to: u64,
    stride: Stride,
}

/// A record is what is read between two jumps.
#[derive(Clone, Default)]
struct Stride {
    record: Range<u64>,
    /// How far the record lies from the one before.
    bytes: u64,
    holds: bool,
    /// The largest extent of the last read.
    main: Option<Extent>,
}

/// What to fetch, and what to announce to its holders, on top of one read.
#[derive(Default)]
pub struct Ahead {
    pub(super) sequential: bool,
    pub(super) fetch: Range<u64>,
    pub(super) announce: Range<u64>,
    /// The reader skips much of the file, so only the bytes that it asks for are fetched.
    pub(super) strided: bool,
    /// Its records lie side by side in this extent's segment all the same, as when it reads what one of several writers
    /// wrote. That segment is fetched whole and ahead.
    pub(super) follows: Option<Extent>,
}

impl Stride {
    fn note(&mut self, read: &Range<u64>) {
        if read.start != self.record.end {
            let (bytes, gap) = (read.start.abs_diff(self.record.start), read.start.saturating_sub(self.record.end));
            self.holds = bytes >= MIN_STRIDE_BYTES && 5 * gap >= bytes && bytes.abs_diff(self.bytes) <= STRIDE_SLACK;
            (self.bytes, self.record.start) = (bytes, read.start);
        }
        self.record.end = read.end;
        self.holds &= self.record.end - self.record.start < self.bytes;
    }

    fn followed(&mut self, read: &Range<u64>, inode: &Inode) -> Option<Extent> {
        let main = inode.layout().ok()?.slice(read.clone()).max_by_key(|extent| extent.len)?;
        let before = self.main.replace(main)?;
        (before.segment == main.segment && before.at + before.len == main.at).then_some(main)
    }
}

impl Cursor {
    /// Returns the number of bytes read since the last jump.
    pub fn consumed(&self) -> u64 {
        self.run
    }

    pub fn advance(&mut self, read: &Range<u64>, inode: &Inode) -> Ahead {
        self.stride.note(read);
        let sequential = !self.stride.holds
            && (read.start == 0 || self.run > 0 && read.start.abs_diff(self.next) <= SEQUENTIAL_SLACK.min(self.run));
        if !sequential || read.start == 0 {
            *self = Self { stride: self.stride.clone(), ..Self::default() };
        }
        (self.next, self.run) = (self.next.max(read.end), self.run + (read.end - read.start));
        if self.stride.holds {
            return Ahead { strided: true, follows: self.stride.followed(read, inode), ..Ahead::default() };
        }
        if self.run < CHUNK_BYTES / 2 {
            return Ahead { sequential, ..Ahead::default() };
        }
        let grow = |reached: &mut u64, to: u64| std::mem::replace(reached, to.max(*reached)).max(read.end)..to;
        let window = (2 * self.run).min(MAX_AHEAD_BYTES);
        let fetch = grow(&mut self.fetched_to, self.next + window);
        let announce = grow(&mut self.announced_to, self.next + (2 * window).min(SEGMENT_BYTES));
        Ahead { sequential, fetch, announce, ..Ahead::default() }
    }
}
