//! Carries a task's connection between its two daemons.
//!
//! The bytes go in numbered requests, so the connection outlives one between the daemons, and holds no stream while it is
//! quiet. Its two ends limit what is in flight, which lets a daemon take all that arrives without waiting.

use std::io::ErrorKind;
use std::pin::pin;

use bytes::Bytes;
use ifs_proto::tasks::TaskId;
use ifs_proto::{Error, NodeId};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::ReadHalf;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::messages::Carry;
use crate::cluster::Cluster;

const FIRST_READ_BYTES: usize = 16 << 10;
const MAX_CARRY_BYTES: usize = 256 << 10;

/// Takes in what the other daemon sends, each piece once.
#[derive(Default)]
pub struct Inbox {
    next: u64,
    sender: Option<UnboundedSender<Bytes>>,
}

impl Inbox {
    pub fn open() -> (Self, UnboundedReceiver<Bytes>) {
        let (sender, arriving) = mpsc::unbounded_channel();
        (Self { next: 0, sender: Some(sender) }, arriving)
    }

    pub fn receive(&mut self, carry: &Carry, bytes: Bytes) {
        if let Some(sender) = self.sender.as_ref().filter(|_| carry.number == self.next) {
            self.next += 1;
            let _ = sender.send(bytes);
        }
        self.sender.take_if(|_| carry.is_last);
    }

    pub fn close(&mut self) {
        self.sender = None;
    }
}

pub struct Relay<'a> {
    pub cluster: &'a Cluster,
    pub peer: NodeId,
    pub task: TaskId,
    pub to_host: bool,
}

impl Relay<'_> {
    /// Runs until either end has closed, and all that had arrived by then has been passed on. Returns whether the peer
    /// knows of the end.
    pub async fn run(
        &self,
        mut stream: UnixStream,
        mut arriving: UnboundedReceiver<Bytes>,
        close: impl FnOnce(),
    ) -> bool {
        let ((reader, mut writer), me) = (stream.split(), self.cluster.me());
        let mut pass_on = pin!(async {
            while let Some(bytes) = arriving.recv().await {
                // The reader finds out that this end has closed.
                let _ = writer.write_all(&bytes).await;
            }
        });
        let peer_knows = tokio::select! {
            biased;
            () = &mut pass_on => return true,
            () = self.send_all(reader) => true,
            _ = self.cluster.parted(me, self.peer) => false,
        };
        close();
        pass_on.await;
        peer_knows
    }

    async fn send_all(&self, reader: ReadHalf<'_>) {
        for number in 0.. {
            let (bytes, is_last) = read_some(&reader).await;
            if !self.send(number, bytes, is_last).await || is_last {
                return;
            }
        }
    }

    /// Tries for as long as the peer is a member. Returns whether it still has the task.
    pub async fn send(&self, number: u64, bytes: Bytes, is_last: bool) -> bool {
        let carry = Carry { task: self.task, to_host: self.to_host, number, is_last };
        loop {
            match self.cluster.exchange(self.peer, &carry, bytes.clone()).await {
                Err(Error::Unreachable) if self.cluster.routing().view.is_live(self.peer) => {}
                answer => return answer.is_ok_and(|answer| answer.0),
            }
        }
    }
}

/// Waits for bytes, and takes those that have come. Also says whether they are the last.
async fn read_some(reader: &ReadHalf<'_>) -> (Bytes, bool) {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_CARRY_BYTES {
        if bytes.is_empty() {
            // A quiet task keeps no buffer.
            bytes = Vec::new();
            if reader.readable().await.is_err() {
                return (Bytes::new(), true);
            }
        }
        bytes.reserve(FIRST_READ_BYTES);
        match reader.try_read_buf(&mut bytes) {
            Ok(1..) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock && bytes.is_empty() => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Ok(0) | Err(_) => return (bytes.into(), true),
        }
    }
    (bytes.into(), false)
}
