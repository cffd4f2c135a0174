//! Keeps calls on a local disk off the threads that renew leases.
//!
//! Heartbeats, Raft and all other network work run on tokio's few worker threads. A worker that waited for a stalled
//! disk would let the node's lease run out, and the pool would take a healthy node for dead.

use std::os::fd::AsFd;

use tokio::runtime::{Handle, RuntimeFlavor};

/// From `linux/magic.h`.
const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// The file system under one tier of the store.
#[derive(Clone, Copy)]
pub struct Disk {
    is_memory: bool,
}

impl Disk {
    pub fn holding(file: impl AsFd) -> Self {
        let kind = rustix::fs::fstatfs(file).map(|info| info.f_type as u32);
        Self { is_memory: matches!(kind, Ok(TMPFS_MAGIC | RAMFS_MAGIC)) }
    }

    /// Runs `work` on the calling thread. If that is a worker, it first hands its other tasks to a spare thread.
    ///
    /// FUSE threads are not workers, and a file system in memory never waits for a device, so neither pays for the
    /// hand-over. The caller must hold no lock that a worker may want.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let has_workers = || Handle::try_current().is_ok_and(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread);
        if !self.is_memory && has_workers() { tokio::task::block_in_place(work) } else { work() }
    }
}
