//! A task's parent's connection to its daemon, which records the task. `ifs-daemon/src/tasks/attend.rs` has the other side.
//!
//! Failures are not reported, since the parent finds out by other means that the daemon has gone.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use ifs_proto::codec;
use ifs_proto::history::{Beginning, Ending};
use serde::Serialize;

pub struct Daemon {
    socket: UnixStream,
    has_ended: bool,
}

impl Daemon {
    /// Returns once the daemon takes this session's calls for the task's.
    pub fn begin(socket: OwnedFd, beginning: &Beginning) -> Self {
        let this = Self { socket: socket.into(), has_ended: false };
        let _ = this.socket.set_nonblocking(false);
        this.ask(beginning);
        this
    }

    fn ask(&self, message: &impl Serialize) {
        let sent = codec::encode_framed(message).is_ok_and(|bytes| (&self.socket).write_all(&bytes).is_ok());
        let _ = sent.then(|| (&self.socket).read(&mut [0]));
    }

    /// Frees what the task has reserved.
    pub fn note_end(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            let _ = self.socket.write_all(&[0]);
        }
    }

    /// Returns once the daemon has seen what the task has left.
    pub fn finish(mut self, ending: &Ending) {
        self.note_end();
        self.ask(ending);
    }
}
