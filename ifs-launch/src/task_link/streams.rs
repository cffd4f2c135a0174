//! Carries a task's streams over its link, with back-pressure.
//!
//! Each end of a stream has a thread, because a caller's descriptors are shared with other processes and so must stay
//! blocking. A source sends only while it has credit, so the thread that receives frames never has to wait for a sink.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::{Frame, Link};

/// The most that a stream has in flight.
pub const WINDOW_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 128 << 10;

type Write = Box<dyn FnMut(&[u8]) -> io::Result<()> + Send>;

pub struct Streams {
    link: Link,
    credits: HashMap<usize, Sender<usize>>,
    /// A sink gets its thread with its first bytes, since most get none.
    idle_sinks: HashMap<usize, Write>,
    sinks: HashMap<usize, Sender<Bytes>>,
    writers: Vec<JoinHandle<io::Result<()>>>,
}

impl Streams {
    pub fn new(link: Link) -> Self {
        let (credits, idle_sinks, sinks, writers) = Default::default();
        Self { link, credits, idle_sinks, sinks, writers }
    }

    /// `read` fills a buffer, and gives `None` at the end. It is dropped once the stream's last frame has been sent.
    pub fn add_source(
        &mut self,
        stream: usize,
        credit: usize,
        mut read: impl FnMut(&mut [u8]) -> Option<usize> + Send + 'static,
    ) -> io::Result<()> {
        let ((sender, grants), link) = (mpsc::channel(), self.link.clone());
        self.credits.insert(stream, sender);
        let send_all = move || {
            let (mut credit, mut buffer) = (credit as isize, vec![0; CHUNK_BYTES]);
            loop {
                match if credit > 0 { grants.try_recv() } else { grants.recv().map_err(Into::into) } {
                    Ok(bytes) => credit = credit.saturating_add_unsigned(bytes),
                    Err(TryRecvError::Disconnected) => return,
                    Err(TryRecvError::Empty) => {
                        let Some(count) = read(&mut buffer) else { return link.send(&Frame::End { stream }) };
                        credit -= count as isize;
                        link.send(&Frame::Data { stream, bytes: Bytes::copy_from_slice(&buffer[..count]) });
                    }
                }
            }
        };
        thread::Builder::new().spawn(send_all).map(drop)
    }

    /// `write` is dropped at the stream's end.
    pub fn add_sink(&mut self, stream: usize, write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static) {
        self.idle_sinks.insert(stream, Box::new(write));
    }

    /// Acts on a frame that is about a stream, and gives any other back.
    pub fn take(&mut self, frame: Frame) -> io::Result<Option<Frame>> {
        match frame {
            Frame::Data { stream, bytes } => {
                if let Some(write) = self.idle_sinks.remove(&stream) {
                    self.start_sink(stream, write)?;
                }
                self.sinks.get(&stream).map(|sink| sink.send(bytes));
            }
            Frame::End { stream } => drop((self.idle_sinks.remove(&stream), self.sinks.remove(&stream))),
            Frame::Credit { stream, bytes } => _ = self.credits.get(&stream).map(|source| source.send(bytes)),
            Frame::Refuse { stream } => _ = self.credits.remove(&stream),
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    fn start_sink(&mut self, stream: usize, mut write: Write) -> io::Result<()> {
        let ((sender, chunks), link) = (mpsc::channel::<Bytes>(), self.link.clone());
        self.sinks.insert(stream, sender);
        let write_all = move || {
            let mut owed = 0;
            for chunk in chunks {
                write(&chunk).inspect_err(|_| link.send(&Frame::Refuse { stream }))?;
                owed += chunk.len();
                if owed >= WINDOW_BYTES / 4 {
                    link.send(&Frame::Credit { stream, bytes: std::mem::take(&mut owed) });
                }
            }
            Ok(())
        };
        self.writers.push(thread::Builder::new().spawn(write_all)?);
        Ok(())
    }

    /// Has each source end when it next reads or waits for credit.
    pub fn stop_sources(&mut self) {
        self.credits.clear();
    }

    /// Waits until all that has arrived is written. A reader that has gone is no failure.
    pub fn finish(self) -> io::Result<()> {
        drop(self.sinks);
        let outcomes = Vec::from_iter(self.writers.into_iter().filter_map(|writer| writer.join().ok()?.err()));
        outcomes.into_iter().find(|error| error.kind() != ErrorKind::BrokenPipe).map_or(Ok(()), Err)
    }
}

/// Returns the events that `file` has, which are none if `patience` has run out.
pub fn await_ready(file: impl AsFd, events: PollFlags, patience: Option<Duration>) -> PollFlags {
    let (mut polled, patience) =
        ([PollFd::new(&file, events)], patience.and_then(|time| Timespec::try_from(time).ok()));
    while rustix::event::poll(&mut polled, patience.as_ref()) == Err(Errno::INTR) {}
    polled[0].revents()
}

/// Waits for bytes, also where another program has made the descriptor non-blocking. An error counts as the end.
pub fn read_some(file: impl AsFd, buffer: &mut [u8]) -> Option<usize> {
    loop {
        match rustix::io::read(&file, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => _ = await_ready(&file, PollFlags::IN, None),
            read => return read.ok().filter(|&count| count > 0),
        }
    }
}

pub fn write_all(file: impl AsFd, bytes: &[u8]) -> io::Result<()> {
    write_all_by(&file, bytes, |rest| rustix::io::write(&file, rest))
}

/// `write` puts as many of the bytes into `file` as it takes now.
pub fn write_all_by(
    file: impl AsFd,
    mut bytes: &[u8],
    mut write: impl FnMut(&[u8]) -> rustix::io::Result<usize>,
) -> io::Result<()> {
    while !bytes.is_empty() {
        match write(bytes) {
            Err(Errno::AGAIN | Errno::INTR) => _ = await_ready(&file, PollFlags::OUT, None),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
