//! What a task's descriptors mean for its record: the files that it is given, and the sources that no record can hold.

use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::history::{Doubt, Redirection};
use rustix::event::PollFlags;
use rustix::fs::OFlags;

use crate::task_link::{self, NULL_DEVICE};

/// A caller that gives an empty input through a pipe closes that a moment after the start.
const CLOSING_TIME: Duration = Duration::from_millis(250);

/// A descriptor as the caller had it before the task.
pub struct Inherited {
    pub number: RawFd,
    pub file: Arc<File>,
    pub info: Metadata,
    pub flags: OFlags,
}

/// It holds no pipe open, other than standard output and error until they are released.
pub struct Inheritance {
    pool: u64,
    kept: Vec<Inherited>,
    pub doubt: Option<Doubt>,
}

impl Inherited {
    fn mode(&self) -> OFlags {
        self.flags & OFlags::ACCMODE
    }

    fn is_printed(&self) -> bool {
        [1, 2].contains(&self.number)
    }

    fn doubt(&self, patience: Duration) -> Option<Doubt> {
        let kind = self.info.file_type();
        let is_harmless = self.info.rdev() == NULL_DEVICE || kind.is_dir() || self.file.is_terminal();
        let is_spent = || {
            let events = task_link::await_ready(&*self.file, PollFlags::IN, Some(patience));
            kind.is_fifo() && self.mode() == OFlags::RDONLY && events == PollFlags::HUP
        };
        match () {
            () if self.is_printed() || is_harmless || is_jobserver(self.number) => None,
            // Nothing tells one file without a name from the next.
            () if kind.is_file() && self.info.nlink() == 0 && self.mode() != OFlags::WRONLY => Some(Doubt::Unnamed),
            // Programs leak such descriptors, so they count only if the task turns out to have written to them.
            () if kind.is_file() || kind.is_fifo() && self.mode() == OFlags::WRONLY => None,
            () if self.mode() == OFlags::WRONLY => Some(Doubt::OutsideOutput),
            () => (!is_spent()).then_some(Doubt::Pipe),
        }
    }
}

impl Inheritance {
    /// With `is_once`, it waits a moment to see whether a pipe is empty for good.
    pub fn new(mut all: Vec<Inherited>, pool: u64, is_once: bool) -> Self {
        let doubt = all.iter().find_map(|it| it.doubt(if is_once { CLOSING_TIME } else { Duration::ZERO }));
        all.retain(|it| it.info.is_file() || it.is_printed());
        Self { pool, kept: all, doubt }
    }

    /// Whoever reads a pipe must see when the task closes it.
    pub fn release_pipes(&mut self) {
        self.kept.retain(|it| it.info.is_file());
    }

    pub fn file(&self, number: RawFd) -> Option<&File> {
        self.kept.iter().find(|it| it.number == number).map(|it| &*it.file)
    }

    fn files(&self) -> impl Iterator<Item = &Inherited> {
        self.kept.iter().filter(|it| it.info.is_file())
    }

    fn is_declared(&self, file: &Inherited) -> bool {
        file.info.dev() == self.pool || file.mode() != OFlags::WRONLY && !file.is_printed()
    }

    pub fn is_merged(&self) -> bool {
        let places =
            Vec::from_iter(self.kept.iter().filter(|it| it.is_printed()).map(|it| (it.info.dev(), it.info.ino())));
        matches!(places[..], [out, error] if out == error)
    }

    /// Those that the pool needs to know of, with paths of this node.
    pub fn redirections(&self) -> Vec<Redirection> {
        let mut all = Vec::<Redirection>::new();
        for it in self.files().filter(|it| self.is_declared(it)) {
            let (inode, (reads, writes)) = (
                (it.info.dev() == self.pool).then(|| it.info.ino()),
                (it.mode() != OFlags::WRONLY, it.mode() != OFlags::RDONLY),
            );
            if let Some(same) =
                all.iter_mut().find(|other| inode.is_some() && other.inode == inode && other.writes && writes)
            {
                same.numbers.push(it.number);
                continue;
            }
            let path = fs::read_link(format!("/proc/self/fd/{}", it.file.as_raw_fd())).unwrap_or_default().into();
            let offset = (&*it.file).stream_position().ok().filter(|_| !it.flags.contains(OFlags::APPEND));
            all.push(Redirection { numbers: vec![it.number], path, inode, reads, writes, offset });
        }
        all
    }

    /// The inodes of the pool's files that were empty, among the descriptors with these numbers.
    pub fn new_files(&self, numbers: &[RawFd]) -> Vec<u64> {
        let is_new = |it: &&Inherited| it.info.dev() == self.pool && it.info.len() == 0 && numbers.contains(&it.number);
        self.files().filter(is_new).map(|it| it.info.ino()).collect()
    }

    /// Whether a file outside the pool has changed that the task could write to, other than by printing.
    pub fn has_outside_change(&self) -> bool {
        let stamp = |info: &Metadata| (info.len(), info.mtime(), info.mtime_nsec());
        let mut outside = self.files().filter(|it| it.info.dev() != self.pool && it.mode() != OFlags::RDONLY);
        outside.any(|it| !it.is_printed() && it.file.metadata().ok().is_none_or(|now| stamp(&now) != stamp(&it.info)))
    }

    pub fn offsets(&self) -> Vec<(RawFd, u64)> {
        let offset = |it: &Inherited| Some((it.number, (&*it.file).stream_position().ok()?));
        self.files().filter(|it| !it.is_printed() && it.mode() != OFlags::WRONLY).filter_map(offset).collect()
    }

    pub fn seek(&self, offsets: &[(RawFd, u64)]) -> io::Result<()> {
        let files = offsets.iter().filter_map(|&(number, offset)| Some((self.file(number)?, offset)));
        files.into_iter().try_for_each(|(mut file, offset)| file.seek(SeekFrom::Start(offset)).map(drop))
    }
}

/// A stream would copy the tokens in GNU make's pipe. Without the pipe, a make on another node runs one job at a time.
pub fn is_jobserver(number: RawFd) -> bool {
    let flags = std::env::var("MAKEFLAGS").unwrap_or_default();
    let lists = flags.split(' ').filter_map(|flag| flag.strip_prefix("--jobserver-")?.split_once('='));
    lists.flat_map(|(_, list)| list.split(',')).any(|named| named.parse() == Ok(number))
}
