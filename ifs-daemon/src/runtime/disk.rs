//! Keeps calls on disks and on the global file system off the threads that renew leases.
//!
//! Heartbeats, Raft and all other network work run on tokio's few worker threads. A worker that waited for a stalled
//! disk would let the node's lease run out, and the pool would take a healthy node for dead.

use std::os::fd::AsFd;
use std::sync::Arc;

use ifs_proto::{Error, Result};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Semaphore;

use super::jobs::JobSupervisor;

const CALLS_AT_ONCE: usize = 32;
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

    pub fn is_memory(self) -> bool {
        self.is_memory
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

/// Makes blocking calls on one global file system, a bounded number at a time, so that one that hangs cannot take all
/// the threads.
#[derive(Clone)]
pub struct BlockingCalls {
    jobs: JobSupervisor,
    name: &'static str,
    turns: Arc<Semaphore>,
}

impl BlockingCalls {
    pub fn new(jobs: &JobSupervisor, name: &'static str) -> Self {
        Self { jobs: jobs.clone(), name, turns: Arc::new(Semaphore::new(CALLS_AT_ONCE)) }
    }

    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let turn = self.turns.acquire_owned().await.map_err(Error::failed)?;
        self.jobs.blocking(self.name, move || (work(), drop(turn)).0).await?
    }
}
