//! The kernel's connection, for what fuser does not offer.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use fuser::RequestId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const HEADER_BYTES: usize = 16;

#[derive(Default)]
pub struct Device(OnceLock<OwnedFd>);

impl Device {
    /// Call it before the first request is read.
    pub fn set(&self, device: OwnedFd) {
        self.0.get_or_init(|| device);
    }

    pub fn has_request(&self) -> bool {
        let now = Timespec { tv_sec: 0, tv_nsec: 0 };
        self.0.get().is_none_or(|device| poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&now)) != Ok(0))
    }

    /// Answers a request. The kernel ignores the answer that fuser sends afterwards, which only has to be sent too.
    pub fn reply(&self, request: RequestId, body: &[u8]) {
        let parts = [&header(0, request.0, body.len())[..], body];
        let _ = self.0.get().map(|device| rustix::io::writev(device, &parts.map(IoSlice::new)));
    }

    /// Sends one whole message.
    pub fn write(&self, message: &[u8]) -> rustix::io::Result<usize> {
        rustix::io::write(self.0.get().ok_or(rustix::io::Errno::NODEV)?, message)
    }
}

fn header(code: i32, request: u64, body_bytes: usize) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..4].copy_from_slice(&((HEADER_BYTES + body_bytes) as u32).to_ne_bytes());
    header[4..8].copy_from_slice(&code.to_ne_bytes());
    header[8..].copy_from_slice(&request.to_ne_bytes());
    header
}

/// Builds a notification from the parts of its body.
pub fn notification(code: i32, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&header(code, 0, body.len())[..], &body].concat()
}

/// Builds the reply that fails a request. Both have the request's id in the same place.
pub fn refusal(request: &[u8], errno: i32) -> [u8; HEADER_BYTES] {
    let mut reply = header(-errno, 0, 0);
    reply[8..].copy_from_slice(&request[8..HEADER_BYTES]);
    reply
}

/// Splits messages that follow each other, since the kernel takes one in each write.
pub fn each_message(mut messages: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || messages.split_off(..u32::from_ne_bytes(*messages.first_chunk()?) as usize))
}
