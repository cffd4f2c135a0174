//! The pseudo-terminal of a task whose caller has a terminal.
//!
//! The caller's own terminal goes on editing lines, echoing and turning keys into signals, so that many tasks can share
//! it. This one is told so by `EXTPROC`, and reports each change of its modes, which the caller then copies.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Winsize};

use crate::task_link::{self, Frame, Link, Modes, Window};

/// The first byte of a packet of output. Any other first byte is news of the terminal itself.
const DATA_PACKET: u8 = 0;
const QUEUE_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Terminal {
    pub master: Arc<OwnedFd>,
}

impl Terminal {
    /// Gives the task's end too. It becomes the controlling terminal of this process, which must lead a session.
    pub fn open(window: Window, modes: Modes) -> io::Result<(Self, OwnedFd)> {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&master)?;
        let terminal = Self { master: Arc::new(master) };
        let slave = terminal.slave()?;
        terminal.set(modes)?;
        terminal.resize(window);
        rustix::process::ioctl_tiocsctty(&slave)?;
        // SAFETY: the kernel reads one integer.
        #[allow(unsafe_code)]
        if unsafe { libc::ioctl(terminal.master.as_raw_fd(), libc::TIOCPKT, &1) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((terminal, slave))
    }

    fn slave(&self) -> io::Result<OwnedFd> {
        Ok(pty::ioctl_tiocgptpeer(&self.master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?)
    }

    fn set(&self, modes: Modes) -> io::Result<()> {
        let mut settings = termios::tcgetattr(&self.master)?;
        modes.copy_to(&mut settings);
        settings.local_modes |= LocalModes::EXTPROC;
        // The caller's terminal adds the carriage returns.
        settings.output_modes -= OutputModes::ONLCR;
        Ok(termios::tcsetattr(&self.master, OptionalActions::Now, &settings)?)
    }

    pub fn resize(&self, Window { rows, columns }: Window) {
        let _ =
            termios::tcsetwinsize(&self.master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 });
    }

    /// Keeps what the task has left running from being hung up on when this process ends.
    pub fn take_foreground(&self) {
        let _ = self.slave().map(|slave| termios::tcsetpgrp(slave, rustix::process::getpgrp()));
    }

    /// Turns a packet into the output that it holds, or passes on its news and gives `None`.
    pub fn unpack(&self, packet: &mut [u8], link: &Link) -> Option<usize> {
        if packet[0] == DATA_PACKET {
            packet.copy_within(1.., 0);
            return Some(packet.len() - 1).filter(|&count| count > 0);
        }
        let (modes, settings) = (Modes::of(&self.master).ok()?, termios::tcgetattr(&self.master).ok()?);
        if !settings.local_modes.contains(LocalModes::EXTPROC) {
            let _ = self.set(modes);
        }
        link.send(&Frame::Modes(modes));
        None
    }

    pub fn type_in(&self, bytes: &[u8]) -> io::Result<()> {
        if !bytes.is_empty() {
            return task_link::write_all(&self.master, bytes);
        }
        // Linux takes the key for the end of input only if it is alone in the queue.
        self.await_empty_queue()?;
        let key = termios::tcgetattr(&self.master)?.special_codes[SpecialCodeIndex::VEOF];
        task_link::write_all(&self.master, &[key])?;
        self.await_empty_queue()
    }

    fn await_empty_queue(&self) -> io::Result<()> {
        loop {
            std::thread::sleep(QUEUE_POLL);
            if rustix::io::ioctl_fionread(self.slave()?)? == 0 {
                return Ok(());
            }
        }
    }
}
