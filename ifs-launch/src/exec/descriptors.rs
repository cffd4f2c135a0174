//! The descriptors that a child of the caller would inherit, and how each reaches a task.
//!
//! A task on this node gets them as they are. For another node, a file is opened again there if it can be, and all else
//! is a stream. Afterwards each descriptor is moved on by as much as the task has read or written.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use ifs_daemon::runtime::MAX_DESCRIPTORS;
use ifs_fuse::shared_offset::Request;
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::FdFlags;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use super::inheritance::{Inherited, is_jobserver};
use super::terminal::{self, Terminal};
use crate::task_link::{self, Descriptor, Kind, NULL_DEVICE, Position, SharedFile, Streams, WINDOW_BYTES};

/// The first chunk of an input. It must fit in one page of a pipe.
const FIRST_BYTES: usize = 4096;

struct Open {
    numbers: Vec<RawFd>,
    file: Arc<File>,
    info: Metadata,
    flags: OFlags,
    route: Route,
}

enum Route {
    /// Nothing is left to do here.
    None,
    Passed,
    Terminal,
    /// From this offset.
    FileInput(u64),
    /// With the count of bytes that were sent and are still in the pipe.
    PipeInput(Arc<Peeked>),
    OtherInput,
    Output,
    Socket,
}

#[derive(Default)]
struct Peeked {
    count: AtomicUsize,
    /// Held while they are taken out, so that the process does not end halfway.
    taking: Mutex<()>,
}

pub struct Descriptors {
    open: Vec<Open>,
    pub terminal: Option<Terminal>,
    /// Something has been typed while the task ran.
    pub has_keys: Arc<AtomicBool>,
}

impl Descriptors {
    pub fn find(reads_stdin: bool) -> Result<Self> {
        if !reads_stdin {
            rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        }
        let listed =
            fs::read_dir("/proc/self/fd")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut numbers = Vec::<RawFd>::from_iter(listed);
        numbers.retain(|&number| {
            rustix::io::fcntl_getfd(borrow(number)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
        });
        ensure!(numbers.len() <= MAX_DESCRIPTORS, "a task can inherit at most {MAX_DESCRIPTORS} descriptors");
        let open = |number| {
            let file = File::from(borrow(number).try_clone_to_owned()?);
            let (info, flags) = (file.metadata()?, rustix::fs::fcntl_getfl(&file)?);
            io::Result::Ok(Open { numbers: vec![number], file: Arc::new(file), info, flags, route: Route::None })
        };
        // One that cannot be examined, such as a file of a dead mount, is of no use to the task.
        Ok(Self {
            open: numbers.into_iter().filter_map(|number| open(number).ok()).collect(),
            terminal: None,
            has_keys: Arc::default(),
        })
    }

    /// Call it before [`Self::describe`].
    pub fn inherited(&self) -> Vec<Inherited> {
        let inherited = |it: &Open| Inherited {
            number: it.numbers[0],
            file: it.file.clone(),
            info: it.info.clone(),
            flags: it.flags,
        };
        self.open.iter().map(inherited).collect()
    }

    /// The numbers of the outputs that this process has written for the task, given the streams that have ended elsewhere.
    pub fn relayed(&self, positions: &[(usize, Position)]) -> Vec<RawFd> {
        let is_relayed = |(stream, open): &(usize, &Open)| {
            matches!(open.route, Route::Output) && positions.iter().all(|position| position.0 != *stream)
        };
        self.open.iter().enumerate().filter(is_relayed).map(|(_, open)| open.numbers[0]).collect()
    }

    /// Decides how each is to travel. `moved` gives a path as the task's node has it.
    pub fn describe(&mut self, is_local: bool, pool: u64, moved: impl Fn(&OsStr) -> OsString) -> Vec<Descriptor> {
        let (mut described, mut chosen) = (Vec::<Descriptor>::new(), Vec::<Open>::new());
        for mut open in std::mem::take(&mut self.open) {
            if let Some(at) = chosen.iter().position(|earlier| earlier.also_carries(&open)) {
                chosen[at].numbers.extend(&open.numbers);
                described[at].numbers.extend(open.numbers);
                continue;
            }
            let is_first_terminal = self.terminal.is_none() && open.numbers[0] <= 2 && open.file.is_terminal();
            let terminal = is_first_terminal.then(|| open.file.try_clone().and_then(Terminal::new).ok()).flatten();
            let travel = match terminal {
                Some(terminal) => {
                    let terminal = self.terminal.insert(terminal);
                    Some((Route::Terminal, Kind::Terminal(terminal.window(), terminal.modes())))
                }
                None if is_local => Some((Route::Passed, Kind::Passed)),
                None => open.travel(pool, &moved),
            };
            if let Some((route, kind)) = travel {
                described.push(Descriptor { numbers: open.numbers.clone(), kind });
                open.route = route;
                chosen.push(open);
            }
        }
        self.open = chosen;
        described
    }

    pub fn passed(&self) -> Vec<BorrowedFd<'_>> {
        self.open.iter().filter(|open| matches!(open.route, Route::Passed)).map(|open| open.file.as_fd()).collect()
    }

    /// Call it once the task has been sent.
    pub fn connect(&mut self, streams: &mut Streams) -> io::Result<()> {
        let null = Arc::new(File::options().read(true).write(true).open("/dev/null")?);
        for (stream, open) in self.open.iter_mut().enumerate() {
            open.connect(stream, streams, self.has_keys.clone())?;
            // Whoever is at a pipe's other end must see when the task closes it. Standard error is still needed here.
            let is_kept = open.numbers.contains(&2) || !matches!(open.route, Route::Passed | Route::Output);
            if open.info.file_type().is_fifo() && !is_kept {
                // SAFETY: nothing in this process owns these numbers.
                #[allow(unsafe_code)]
                open.numbers.iter().for_each(|&number| _ = unsafe { libc::dup2(null.as_raw_fd(), number) });
                open.file = null.clone();
            }
        }
        Ok(())
    }

    pub fn advance(&self, stream: usize, position: Position) {
        let Some(open) = self.open.get(stream).filter(|open| !open.flags.contains(OFlags::APPEND)) else { return };
        let goal = match (position, &open.route) {
            (Position::Consumed(count), Route::PipeInput(peeked)) => return peeked.take(&open.file, count as usize),
            (Position::Consumed(count), Route::FileInput(start)) => SeekFrom::Start(start + count),
            (Position::Consumed(_), _) => return,
            (Position::AtEnd, _) => SeekFrom::End(0),
            (Position::At(offset), route) => {
                if matches!(route, Route::Output) {
                    let _ = Request::Unshare.send(open.file.as_fd(), offset);
                }
                SeekFrom::Start(offset)
            }
        };
        let _ = (&*open.file).seek(goal);
    }
}

impl Open {
    /// One that can do both is taken for an input only if it is standard input.
    fn is_input(&self) -> bool {
        let mode = self.flags & OFlags::ACCMODE;
        mode == OFlags::RDONLY || mode == OFlags::RDWR && self.numbers[0] == 0
    }

    /// Two outputs to one place must be one stream, or their writes would lose their order.
    fn also_carries(&self, other: &Self) -> bool {
        let is_same = (self.info.dev(), self.info.ino()) == (other.info.dev(), other.info.ino());
        let is_alike = || !other.is_input() && self.flags == other.flags;
        is_same && (matches!(self.route, Route::Terminal) || matches!(self.route, Route::Output) && is_alike())
    }

    /// Gives `None` for a descriptor that would do harm on another node, or be of no use there.
    fn travel(&self, pool: u64, moved: impl Fn(&OsStr) -> OsString) -> Option<(Route, Kind)> {
        let (number, kind, device) = (self.numbers[0], self.info.file_type(), self.info.rdev());
        let is_pmi = std::env::var("PMI_FD").is_ok_and(|named| named.parse() == Ok(number));
        Some(match () {
            () if kind.is_char_device() && device == NULL_DEVICE => (Route::None, Kind::Null),
            () if kind.is_socket() && is_pmi => (Route::Socket, Kind::Socket),
            () if number > 2 && !(kind.is_file() || kind.is_fifo() && !is_jobserver(number)) => return None,
            () if !self.is_input() => (Route::Output, Kind::Output(self.shared_output(pool, moved))),
            () if kind.is_fifo() => (Route::PipeInput(Arc::default()), Kind::Input(None)),
            () if kind.is_file() => {
                let offset = (&*self.file).stream_position().ok()?;
                (Route::FileInput(offset), Kind::Input(self.shared(pool, Some(offset), moved)))
            }
            () => (Route::OtherInput, Kind::Input(None)),
        })
    }

    fn shared_output(&self, pool: u64, moved: impl Fn(&OsStr) -> OsString) -> Option<SharedFile> {
        if !self.info.is_file() || self.info.dev() != pool || self.flags & OFlags::ACCMODE != OFlags::WRONLY {
            return None;
        }
        let offset = (&*self.file).stream_position().ok().filter(|_| !self.flags.contains(OFlags::APPEND));
        let is_at_end = offset.is_none_or(|at| Request::ShareIfAtEnd.send(self.file.as_fd(), at).unwrap_or(false));
        is_at_end.then(|| self.shared(pool, offset, moved))?
    }

    fn shared(&self, pool: u64, offset: Option<u64>, moved: impl Fn(&OsStr) -> OsString) -> Option<SharedFile> {
        let (info, path) = (&self.info, fs::read_link(format!("/proc/self/fd/{}", self.file.as_raw_fd())).ok()?);
        // Closing a duplicate publishes what this node has written so far, which must come before the task's bytes.
        drop(self.file.try_clone());
        let stamp = (info.dev() != pool).then(|| (info.len(), info.mtime(), info.mtime_nsec()));
        // The same name in these two means another file on another machine.
        let is_portable = info.nlink() > 0 && !path.starts_with("/proc") && !path.starts_with("/sys");
        is_portable.then(|| SharedFile { path: moved(path.as_os_str()), inode: info.ino(), stamp, offset })
    }

    fn connect(&self, stream: usize, streams: &mut Streams, has_keys: Arc<AtomicBool>) -> io::Result<()> {
        let file = self.file.clone();
        if matches!(self.route, Route::Terminal | Route::Output | Route::Socket) {
            // A terminal may be open only for reading as standard input.
            let file = File::from(borrow(self.numbers[self.numbers.len() - 1]).try_clone_to_owned()?);
            streams.add_sink(stream, move |bytes| task_link::write_all(&file, bytes));
        }
        match &self.route {
            Route::Terminal if self.numbers[0] == 0 => streams.add_source(stream, WINDOW_BYTES, move |buffer| {
                terminal::read_keys(&file, buffer).inspect(|_| has_keys.store(true, SeqCst))
            }),
            &Route::FileInput(start) => {
                let mut offset = start;
                streams.add_source(stream, 0, move |buffer| {
                    let size = if offset == start { FIRST_BYTES } else { buffer.len() };
                    let count = file.read_at(&mut buffer[..size], offset).ok().filter(|&count| count > 0)?;
                    offset += count as u64;
                    Some(count)
                })
            }
            Route::PipeInput(peeked) => {
                let (peeked, mut is_first) = (peeked.clone(), true);
                streams.add_source(stream, 0, move |buffer| match std::mem::take(&mut is_first) {
                    true => peeked.peek(&file, buffer),
                    false => {
                        peeked.take(&file, usize::MAX);
                        task_link::read_some(&*file, buffer)
                    }
                })
            }
            Route::OtherInput | Route::Socket => {
                streams.add_source(stream, 0, move |buffer| task_link::read_some(&*file, buffer))
            }
            Route::None | Route::Passed | Route::Terminal | Route::Output => Ok(()),
        }
    }
}

impl Peeked {
    /// Copies the first bytes of the pipe, and leaves them there.
    fn peek(&self, pipe: &File, buffer: &mut [u8]) -> Option<usize> {
        let (copy, into) = pipe::pipe_with(PipeFlags::CLOEXEC).ok()?;
        let count = loop {
            task_link::await_ready(pipe, PollFlags::IN, None);
            match pipe::tee(pipe, &into, FIRST_BYTES, SpliceFlags::NONBLOCK) {
                Err(rustix::io::Errno::AGAIN) => (),
                copied => break copied.ok().filter(|&count| count > 0)?,
            }
        };
        self.count.store(count, SeqCst);
        task_link::read_some(copy, buffer)
    }

    /// Removes up to `most` of those bytes from the pipe, since the task has read them.
    fn take(&self, pipe: &File, most: usize) {
        let _taking = self.taking.lock();
        let count = self.count.swap(0, SeqCst).min(most);
        if count > 0 && task_link::await_ready(pipe, PollFlags::IN, Some(Duration::ZERO)).contains(PollFlags::IN) {
            let _ = rustix::io::read(pipe, &mut [0; FIRST_BYTES][..count]);
        }
    }
}

fn borrow(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: inherited descriptors are never closed in this process, and others are only asked for their flags.
    #[allow(unsafe_code)]
    unsafe {
        BorrowedFd::borrow_raw(number)
    }
}
