//! Makes the descriptors that a task gets in place of its caller's, and tells how far it has got in them.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use ifs_fuse::shared_offset::Request;
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::pipe::{self, PipeFlags};

use super::printed;
use super::terminal::Terminal;
use crate::task_link::{
    self, Descriptor, Frame, Kind, Link, Position, Purpose, SharedFile, Start, Streams, WINDOW_BYTES,
};

/// After the task's end, an output that a process of its still holds is closed once it has been quiet for this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
const USUAL_PIPE_BYTES: usize = 64 << 10;

enum Kept {
    Read(File),
    Written(File),
    /// The reading end of a pipe, and the count of bytes that were put in. That is locked during each write, since
    /// the task may read the bytes and end before the write has returned.
    Pipe(OwnedFd, Arc<Mutex<u64>>),
}

/// What the threads that send the task's output share.
struct Outputs {
    has_task_ended: Arc<AtomicBool>,
    /// Closes when the last of them has ended.
    _running: OwnedFd,
}

pub struct Descriptors {
    /// What the task is to have, under these numbers. This process must close them once the task has started.
    pub for_task: Vec<(OwnedFd, Vec<RawFd>)>,
    pub terminal: Option<Terminal>,
    /// Hangs up once all output has been sent.
    pub outputs_done: OwnedFd,
    pub has_task_ended: Arc<AtomicBool>,
    pub copy: Arc<Mutex<printed::Copy>>,
    kept: Vec<(usize, Kept)>,
}

impl Descriptors {
    pub fn make(start: &Start, passed: Vec<OwnedFd>, link: &Link, streams: &mut Streams) -> io::Result<Self> {
        let ((outputs_done, running), has_task_ended) =
            (pipe::pipe_with(PipeFlags::CLOEXEC)?, Arc::<AtomicBool>::default());
        let outputs = Arc::new(Outputs { has_task_ended: has_task_ended.clone(), _running: running });
        let mut this = Self {
            for_task: Vec::new(),
            terminal: None,
            outputs_done,
            has_task_ended,
            copy: Arc::default(),
            kept: Vec::new(),
        };
        let mut passed = passed.into_iter();
        for (stream, Descriptor { numbers, kind }) in start.descriptors.iter().enumerate() {
            let grant = |bytes| link.send(&Frame::Credit { stream, bytes });
            let theirs = match kind {
                Kind::Passed => passed.next().ok_or_else(|| io::Error::other("a descriptor has not arrived"))?,
                Kind::Null => File::options().read(true).write(true).open("/dev/null")?.into(),
                Kind::Input(Some(shared)) if let Ok(file) = reopen(shared, false) => {
                    this.kept.push((stream, Kept::Read(file.try_clone()?)));
                    file.into()
                }
                Kind::Output(Some(shared)) if let Ok(file) = reopen(shared, true) => {
                    this.kept.push((stream, Kept::Written(file.try_clone()?)));
                    file.into()
                }
                Kind::Input(_) => {
                    let ((theirs, ours), written) =
                        (pipe::pipe_with(PipeFlags::CLOEXEC)?, Arc::<Mutex<u64>>::default());
                    this.kept.push((stream, Kept::Pipe(theirs.try_clone()?, written.clone())));
                    streams.add_sink(stream, feed(ours, written, link.clone(), stream)?);
                    grant(1);
                    theirs
                }
                Kind::Output(_) => {
                    let ((ours, theirs), outputs) = (pipe::pipe_with(PipeFlags::CLOEXEC)?, outputs.clone());
                    streams.add_source(stream, WINDOW_BYTES, move |buffer| outputs.read(&ours, buffer))?;
                    theirs
                }
                Kind::Socket => {
                    let (ours, theirs) = UnixStream::pair()?;
                    let (writer, outputs) = (ours.try_clone()?, outputs.clone());
                    streams.add_sink(stream, move |bytes| task_link::write_all(&writer, bytes));
                    streams.add_source(stream, WINDOW_BYTES, move |buffer| outputs.read(&ours, buffer))?;
                    grant(WINDOW_BYTES);
                    theirs.into()
                }
                Kind::Terminal(window, modes) => {
                    let (terminal, theirs) = Terminal::open(*window, *modes)?;
                    let (keys, outputs, link) = (terminal.clone(), outputs.clone(), link.clone());
                    this.terminal = Some(terminal.clone());
                    streams.add_sink(stream, move |bytes| keys.type_in(bytes));
                    streams.add_source(stream, WINDOW_BYTES, move |buffer| {
                        loop {
                            let count = outputs.read(&terminal.master, buffer)?;
                            if let Some(count) = terminal.unpack(&mut buffer[..count], &link) {
                                return Some(count);
                            }
                        }
                    })?;
                    theirs
                }
            };
            this.for_task.push((theirs, numbers.clone()));
        }
        if start.purpose == Purpose::Once {
            this.copy = printed::interpose(&mut this.for_task, move |pipe, buffer| outputs.read(pipe, buffer))?;
        }
        Ok(this)
    }

    /// Closes the files, so that all that the task wrote is published before its caller goes on.
    pub fn finish(&mut self) -> Vec<(usize, Position)> {
        let position = |kept| match kept {
            Kept::Read(mut file) => file.stream_position().ok().map(Position::At),
            Kept::Written(mut file) => {
                let offset = file.stream_position().ok()?;
                let is_at_end = Request::Unshare.send(file.as_fd(), offset).ok()?;
                Some(if is_at_end { Position::AtEnd } else { Position::At(offset) })
            }
            Kept::Pipe(pipe, written) => {
                let written = written.lock();
                Some(Position::Consumed(written.saturating_sub(rustix::io::ioctl_fionread(pipe).ok()?)))
            }
        };
        self.kept.drain(..).filter_map(|(stream, kept)| Some((stream, position(kept)?))).collect()
    }
}

impl Outputs {
    fn read(&self, file: impl AsFd, buffer: &mut [u8]) -> Option<usize> {
        loop {
            let had_ended = self.has_task_ended.load(SeqCst);
            if !task_link::await_ready(&file, PollFlags::IN, Some(QUIET_TIME)).is_empty() {
                return task_link::read_some(file, buffer);
            }
            if had_ended {
                return None;
            }
        }
    }
}

fn reopen(shared: &SharedFile, writes: bool) -> io::Result<File> {
    let is_it = |info: std::fs::Metadata| {
        let stamp = (info.len(), info.mtime(), info.mtime_nsec());
        info.is_file() && info.ino() == shared.inode && shared.stamp.is_none_or(|wanted| wanted == stamp)
    };
    // Only a descriptor that was opened for appending gets each of its writes to the daemon whole.
    let mut file = File::options().read(!writes).append(writes).custom_flags(libc::O_NONBLOCK).open(&shared.path)?;
    if !is_it(file.metadata()?) {
        return Err(ErrorKind::NotFound.into());
    }
    rustix::fs::fcntl_setfl(&file, if shared.offset.is_some() { OFlags::empty() } else { OFlags::APPEND })?;
    if let Some(offset) = shared.offset {
        file.seek(SeekFrom::Start(offset))?;
        if writes {
            Request::Share.send(file.as_fd(), offset)?;
        }
    }
    Ok(file)
}

/// Asks for more only when the task has read all of the first chunk, so a task that reads nothing takes nothing from its
/// caller's input. A pipe of one page shows that moment, by becoming writable.
fn feed(
    pipe: OwnedFd,
    written: Arc<Mutex<u64>>,
    link: Link,
    stream: usize,
) -> io::Result<impl FnMut(&[u8]) -> io::Result<()>> {
    pipe::fcntl_setpipe_size(&pipe, 1)?;
    rustix::io::ioctl_fionbio(&pipe, true)?;
    let mut is_first = true;
    Ok(move |bytes: &[u8]| {
        task_link::write_all_by(&pipe, bytes, |rest| {
            let mut written = written.lock();
            rustix::io::write(&pipe, rest).inspect(|&count| *written += count as u64)
        })?;
        if std::mem::take(&mut is_first) && task_link::await_ready(&pipe, PollFlags::OUT, None) == PollFlags::OUT {
            let _ = pipe::fcntl_setpipe_size(&pipe, USUAL_PIPE_BYTES);
            link.send(&Frame::Credit { stream, bytes: WINDOW_BYTES });
        }
        Ok(())
    })
}
