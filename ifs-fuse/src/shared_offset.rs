//! The ioctls by which descriptors of one pool file on several nodes act as if they shared an offset.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::ioctl::opcode;

/// Each takes the descriptor's offset, and answers whether that is the file's end.
#[derive(Clone, Copy)]
pub enum Request {
    /// From now on, writes that go on from there are appended, if that is the end now.
    ShareIfAtEnd,
    /// The same, although other descriptors may have written more by now.
    Share,
    Unshare,
}

impl Request {
    fn code(self) -> u32 {
        opcode::write::<u64>(b'i', 0xf0 + self as u8) as _
    }

    pub(crate) fn decode(code: u32, argument: &[u8]) -> Option<(Self, u64)> {
        let request = [Self::ShareIfAtEnd, Self::Share, Self::Unshare].into_iter().find(|it| it.code() == code)?;
        Some((request, u64::from_ne_bytes(argument.try_into().ok()?)))
    }

    /// Call it only for a write-only descriptor of a regular file in a pool.
    pub fn send(self, file: BorrowedFd, offset: u64) -> io::Result<bool> {
        // SAFETY: the kernel reads the eight bytes that the code names, and writes nothing.
        #[allow(unsafe_code)]
        match unsafe { libc::ioctl(file.as_raw_fd(), self.code() as _, &offset) } {
            ..0 => Err(io::Error::last_os_error()),
            answer => Ok(answer == 1),
        }
    }
}
