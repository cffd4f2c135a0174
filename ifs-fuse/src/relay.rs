//! Passes the notifications that may wait to the kernel, from a process of their own.
//!
//! Dropping a name or a page waits for a lock, and no signal ends that wait. The lock's holder may be waiting for the
//! daemon. If the daemon were killed with a thread in that state, its connection would stay open, the holder would never
//! be answered, and neither process could ever end.
//!
//! The relay has a clone of the connection, so the daemon's death fails the requests that it had read. The relay fails
//! the later ones until its last notification is through.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use ifs_daemon::runtime::{receive_with_descriptors, send_with_descriptors};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;

use crate::device::{self, Device};

/// The arguments with which this program becomes the relay.
const COMMAND: [&str; 2] = ["internal", "relay"];
/// `FUSE_DEV_IOC_CLONE` in `linux/fuse.h`.
const CLONE: libc::Ioctl = libc::_IOR::<u32>(229, 0);
/// This many lines stay open. More are opened while notifications wait.
const LASTING_LINES: usize = 4;
/// The kernel gives no request to a buffer that is too small for the largest.
const REQUEST_BYTES: usize = 2 << 20;
const POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// The daemon's end. Each line to the relay has a thread there, so that one notification holds up no other.
pub struct Relay {
    control: UnixStream,
    idle_lines: Mutex<Vec<UnixStream>>,
}

impl Relay {
    pub fn start(connection: BorrowedFd) -> io::Result<Self> {
        let clone = File::options().read(true).write(true).open("/dev/fuse")?;
        let original = connection.as_raw_fd() as u32;
        // SAFETY: the call only reads the number that it is pointed to.
        #[allow(unsafe_code)]
        if unsafe { libc::ioctl(clone.as_raw_fd(), CLONE, &raw const original) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let (control, theirs) = UnixStream::pair()?;
        let mut relay = Command::new("/proc/self/exe");
        relay.arg0("ifs-relay").args(COMMAND).current_dir("/").process_group(0);
        relay.stdin(OwnedFd::from(theirs)).stdout(clone).stderr(Stdio::null()).spawn()?;
        let lines = (0..LASTING_LINES).map(|_| open_line(&control)).collect::<io::Result<_>>()?;
        Ok(Self { control, idle_lines: Mutex::new(lines) })
    }

    /// Returns when the kernel has taken all the messages. If the relay has been killed, they go to `device`.
    pub fn notify(&self, device: &Device, messages: &[u8]) {
        if self.send(messages).is_err() {
            device::each_message(messages).for_each(|message| _ = device.write(message));
        }
    }

    fn send(&self, messages: &[u8]) -> io::Result<()> {
        let idle = self.idle_lines.lock().pop();
        let mut line = idle.map_or_else(|| open_line(&self.control), Ok)?;
        line.write_all(&[&messages.len().to_ne_bytes(), messages].concat())?;
        line.read_exact(&mut [0])?;
        let mut idle = self.idle_lines.lock();
        if idle.len() < LASTING_LINES {
            idle.push(line);
        }
        Ok(())
    }
}

fn open_line(control: &UnixStream) -> io::Result<UnixStream> {
    let (line, theirs) = UnixStream::pair()?;
    send_with_descriptors(control, &[0], &[theirs.as_fd()])?;
    Ok(line)
}

/// Is the relay, until the daemon has gone. Its input is the daemon's socket, and its output the kernel's connection.
#[expect(clippy::unused_io_amount, reason = "the kernel gives and takes whole messages")]
pub fn run() -> io::Result<()> {
    rustix::thread::set_name(c"ifs-relay")?;
    let connection = Arc::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let mut lines = Vec::<JoinHandle<_>>::new();
    while let Ok((1, mut passed)) = receive_with_descriptors(io::stdin(), &mut [0]) {
        // With no descriptor to spare, the line is lost, and the daemon sends that notification itself.
        let Some(line) = passed.pop().map(UnixStream::from) else { continue };
        let connection = connection.clone();
        lines.retain(|line| !line.is_finished());
        lines.push(thread::Builder::new().spawn(move || serve(line, &connection))?);
    }
    rustix::fs::fcntl_setfl(&connection, OFlags::NONBLOCK)?;
    let mut request = vec![0; REQUEST_BYTES];
    while !lines.iter().all(JoinHandle::is_finished) {
        match (&*connection).read(&mut request) {
            Ok(_) => _ = (&*connection).write(&device::refusal(&request, libc::ENOTCONN)),
            Err(_) => _ = poll(&mut [PollFd::new(&connection, PollFlags::IN)], Some(&POLL)),
        }
    }
    Ok(())
}

fn serve(mut line: UnixStream, mut connection: &File) -> io::Result<()> {
    loop {
        let mut length = [0; size_of::<usize>()];
        line.read_exact(&mut length)?;
        let mut messages = vec![0; usize::from_ne_bytes(length)];
        line.read_exact(&mut messages)?;
        device::each_message(&messages).for_each(|message| _ = connection.write(message));
        line.write_all(&[0])?;
    }
}
