//! The connection between `ifs exec` and its task's parent, which is a process on the task's node.
//!
//! For a task on the caller's node it is one Unix socket, which can carry descriptors. Otherwise the two daemons relay it.

mod inherited;
mod streams;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::Bytes;
use ifs_daemon::runtime::{receive_with_descriptors, send_with_descriptors};
use ifs_proto::codec;
use ifs_proto::history::{Doubt, Invocation, Printed};
use ifs_proto::tasks::{Assignment, LOST};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::inherited::Inherited;
pub use self::streams::{Streams, WINDOW_BYTES, await_ready, read_some, write_all, write_all_by};

/// The device number of `/dev/null`.
pub const NULL_DEVICE: u64 = libc::makedev(1, 3);
/// Far more than the arguments and environment that Linux lets a program have.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// A stream has the number of its descriptor's place in [`Start::descriptors`].
#[derive(Serialize, Deserialize)]
pub enum Frame {
    Start(Box<Start>),
    /// On a terminal's stream, no bytes stand for the key that ends input.
    Data {
        stream: usize,
        bytes: Bytes,
    },
    End {
        stream: usize,
    },
    /// The stream's source may send this much more.
    Credit {
        stream: usize,
        bytes: usize,
    },
    /// Nobody reads the stream any more.
    Refuse {
        stream: usize,
    },
    Signal {
        number: i32,
        from_terminal: bool,
    },
    Window(Window),
    /// The task has changed its terminal's modes.
    Modes(Modes),
    /// The task has stopped, after it had been sent SIGCONT this often.
    Stopped {
        continues: u64,
    },
    Note(String),
    /// The task has ended, and all its output has been sent.
    Exit(Exit),
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub end: End,
    pub positions: Vec<(usize, Position)>,
    /// All that it has printed, if that was asked for and is not too much.
    pub printed: Option<Printed>,
}

impl Exit {
    pub fn of(end: End) -> Self {
        Self { end, positions: Vec::new(), printed: None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Plain,
    /// It may be skipped next time, so what it prints is kept.
    Once,
    /// It makes lost files again, and nothing of it may stay.
    Rerun,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub assignment: Assignment,
    pub invocation: Invocation,
    pub doubt: Option<Doubt>,
    pub purpose: Purpose,
    pub env: Vec<(OsString, OsString)>,
    pub caller_host: String,
    pub inherited: Inherited,
    pub descriptors: Vec<Descriptor>,
}

/// Something that the caller has open, under one number or several.
#[derive(Serialize, Deserialize)]
pub struct Descriptor {
    pub numbers: Vec<RawFd>,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    /// The descriptor itself comes with the first frame.
    Passed,
    Null,
    Terminal(Window, Modes),
    /// These two are streams, unless they name a file that the task's node can open.
    Input(Option<SharedFile>),
    Output(Option<SharedFile>),
    /// A stream in each direction.
    Socket,
}

#[derive(Serialize, Deserialize)]
pub struct SharedFile {
    pub path: OsString,
    pub inode: u64,
    /// For a file outside the pool, the size and time that show another machine's file to be the same.
    pub stamp: Option<(u64, i64, i64)>,
    /// `None` if it was opened for appending.
    pub offset: Option<u64>,
}

/// How far the task has got in a descriptor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Position {
    At(u64),
    AtEnd,
    /// It has read this much of the stream.
    Consumed(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum End {
    Exited(u8),
    Killed(i32),
    /// Its node has left the pool.
    Lost,
}

impl End {
    /// As a shell gives it.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Killed(signal) => 128 | signal as u8,
            Self::Lost => LOST,
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// The settings of a terminal that decide how typing and line ends are treated.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Modes {
    pub input: u32,
    pub local: u32,
    pub processes_output: bool,
}

/// Any thread may send, and one receives.
#[derive(Clone)]
pub struct Link(Arc<(UnixStream, Mutex<()>)>);

impl Link {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        Ok(Self(Arc::new((socket, Mutex::new(())))))
    }

    /// A failure is not reported, since the receiving thread finds the connection closed.
    pub fn send(&self, frame: &Frame) {
        let _ = self.send_with(frame, &[]);
    }

    pub fn send_with(&self, frame: &Frame, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let bytes = codec::encode_framed(frame).map_err(io::Error::other)?;
        let _turn = self.0.1.lock();
        let sent = send_with_descriptors(self, &bytes, descriptors)?;
        (&self.0.0).write_all(&bytes[sent..])
    }

    /// Gives the next frame, with the descriptors that came with it.
    pub fn receive(&self) -> io::Result<(Frame, Vec<OwnedFd>)> {
        self.receive_message()
    }

    pub fn receive_message<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; 4];
        let (count, descriptors) = receive_with_descriptors(self, &mut length)?;
        (&self.0.0).read_exact(&mut length[count..])?;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|&length| length <= MAX_FRAME_BYTES);
        let mut bytes = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        (&self.0.0).read_exact(&mut bytes)?;
        Ok((codec::decode(&bytes).map_err(io::Error::other)?, descriptors))
    }

    pub fn close(&self) {
        let _ = self.0.0.shutdown(std::net::Shutdown::Both);
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Modes {
    pub fn of(terminal: impl AsFd) -> io::Result<Self> {
        use rustix::termios::{LocalModes, OutputModes};
        let settings = rustix::termios::tcgetattr(terminal)?;
        Ok(Self {
            input: settings.input_modes.bits(),
            local: (settings.local_modes - LocalModes::EXTPROC).bits(),
            processes_output: settings.output_modes.contains(OutputModes::OPOST),
        })
    }

    pub fn copy_to(self, settings: &mut rustix::termios::Termios) {
        settings.input_modes = rustix::termios::InputModes::from_bits_retain(self.input);
        settings.local_modes = rustix::termios::LocalModes::from_bits_retain(self.local);
        settings.output_modes.set(rustix::termios::OutputModes::OPOST, self.processes_output);
    }
}
