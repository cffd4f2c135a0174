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
        let _ = self.send(0, request.0, body);
    }

    pub fn notify(&self, code: i32, body: &[u8]) -> rustix::io::Result<()> {
        self.send(code, 0, body)
    }

    fn send(&self, code: i32, request: u64, body: &[u8]) -> rustix::io::Result<()> {
        let (len, code) = (((HEADER_BYTES + body.len()) as u32).to_ne_bytes(), code.to_ne_bytes());
        let device = self.0.get().ok_or(rustix::io::Errno::NODEV)?;
        rustix::io::writev(device, &[&len[..], &code, &request.to_ne_bytes(), body].map(IoSlice::new)).map(drop)
    }
}
