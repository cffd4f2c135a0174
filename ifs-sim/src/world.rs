//! A pool together with what is being done to it, which decides whether a failed call is a fault of ifs.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ifs_proto::{Error, NodeId, Result};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::chance::trace;
use crate::kernel::{File, Kernel};
use crate::pool::{Daemon, Pool};

/// No fault lasts nearly this long.
const HANGS_AFTER: Duration = Duration::from_secs(600);

/// What the contract allows while a fault lasts.
#[derive(Clone, Default)]
pub struct Excuse {
    /// Calls may fail on these seats.
    pub seats: Vec<usize>,
    /// Calls may fail anywhere.
    pub everywhere: bool,
    /// Bytes with one copy may be out of reach.
    pub single_copies: bool,
    /// Calls that need the write-back target may fail.
    pub target: bool,
}

struct Trouble {
    excuse: Excuse,
    ended: Option<Instant>,
}

pub struct World {
    pub pool: Arc<Pool>,
    troubles: Mutex<Vec<Trouble>>,
    running_faults: watch::Sender<u32>,
    pub calls: AtomicU64,
    numbers: AtomicU64,
}

impl World {
    pub fn new(pool: Arc<Pool>) -> Arc<Self> {
        let (troubles, running_faults, calls) = Default::default();
        Arc::new(Self { pool, troubles, running_faults, calls, numbers: AtomicU64::new(1) })
    }

    /// A number that is higher than all before it. It also serves as a clock that never shows one time twice.
    pub fn next(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    pub async fn excusing(&self, excuse: Excuse, fault: impl Future<Output = ()>) {
        let index = self.troubles.lock().len();
        self.troubles.lock().push(Trouble { excuse, ended: None });
        self.running_faults.send_modify(|count| *count += 1);
        fault.await;
        self.troubles.lock()[index].ended = Some(Instant::now());
        self.running_faults.send_modify(|count| *count -= 1);
    }

    pub fn excuse_all(&self) {
        self.troubles.lock().push(Trouble { excuse: Excuse { everywhere: true, ..Excuse::default() }, ended: None });
    }

    /// Whether a fault that `allows` it has been going on at any time from `since` on.
    pub fn has_had(&self, since: Instant, allows: impl Fn(&Excuse) -> bool) -> bool {
        self.troubles.lock().iter().any(|trouble| trouble.ended.is_none_or(|at| at >= since) && allows(&trouble.excuse))
    }

    /// Waits until no fault is going on.
    pub async fn calm(&self) {
        let _ = self.running_faults.subscribe().wait_for(|count| *count == 0).await;
    }

    pub fn process(self: &Arc<Self>) -> Process {
        self.process_on(self.pool.any())
    }

    pub fn process_on(self: &Arc<Self>, daemon: Daemon) -> Process {
        Process { world: self.clone(), member: daemon.member(), daemon, begun: Instant::now(), unsynced_since: None }
    }
}

/// A program on one node. Each of its calls is traced, and must end and have an excuse if it gives EIO.
#[derive(Clone)]
pub struct Process {
    pub world: Arc<World>,
    pub daemon: Daemon,
    /// Its node's id when it began.
    pub member: NodeId,
    begun: Instant,
    /// It may meet bytes that have had only one copy from then on.
    unsynced_since: Option<Instant>,
}

impl Process {
    pub fn meeting_bytes_from(self, since: Instant) -> Self {
        Self { unsynced_since: Some(since), ..self }
    }

    pub fn kernel(&self) -> &Arc<Kernel> {
        &self.daemon.kernel
    }

    pub fn seat(&self) -> usize {
        self.daemon.machine.seat
    }

    /// Whether its work that was not synced, and its locks, may be gone.
    pub fn has_died(&self) -> bool {
        self.world.pool.has_died(self.member)
    }

    pub async fn call<T>(&self, what: impl Debug, call: impl Future<Output = Result<T>>) -> Result<T> {
        let (seat, begun) = (self.seat(), Instant::now());
        let outcome = timeout(HANGS_AFTER, Box::pin(call)).await.unwrap_or_else(|_| panic!("n{seat}: {what:?} hangs"));
        // A node that was cut off has lost its hold on the files that it had open.
        let outcome =
            outcome.map_err(|error| if error == Error::Stale && self.has_died() { Error::Fenced } else { error });
        self.world.calls.fetch_add(1, Relaxed);
        trace!("n{seat}: {what:?}: {:?} after {:?}", outcome.as_ref().map(drop), begun.elapsed());
        if let Err(error) = &outcome {
            assert!(!is_failure(error) || self.is_excused(error), "n{seat}: {what:?} fails for no reason: {error}");
        }
        outcome
    }

    fn is_excused(&self, error: &Error) -> bool {
        let is_target = matches!(error, Error::Os(_) | Error::SourceChanged);
        let allows = |it: &Excuse| it.everywhere || it.seats.contains(&self.seat()) || it.target && is_target;
        let lacks_copy =
            |since| matches!(error, Error::Lost | Error::NoSpace) && self.world.has_had(since, |it| it.single_copies);
        self.world.has_had(self.begun, allows) || self.unsynced_since.is_some_and(lacks_copy)
    }

    pub async fn open(&self, path: &str, flags: i32) -> Result<File> {
        self.call(("open", path, flags), self.kernel().open(path, flags)).await
    }

    pub async fn mkdir(&self, path: &str) -> Result<()> {
        self.call(("mkdir", path), self.kernel().mkdir(path)).await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.call(("rename", from, to), self.kernel().rename(from, to)).await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<(String, bool)>> {
        self.call(("list", path), self.kernel().list(path)).await
    }

    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        let file = self.open(path, libc::O_RDONLY).await?;
        let bytes = self.call(("read", path), file.read()).await?;
        self.call(("close", path), file.close()).await.map(|()| bytes)
    }

    /// Makes or replaces the file's contents.
    pub async fn write(&self, path: &str, bytes: &[u8], syncs: bool) -> Result<()> {
        let file = self.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC).await?;
        self.call(("write", path, bytes.len()), file.write(0, bytes)).await?;
        if syncs {
            self.call(("fsync", path), file.sync()).await?;
        }
        self.call(("close", path), file.close()).await
    }

    /// Succeeds only if the names that this process has changed will last.
    pub async fn sync_names(&self) -> Result<()> {
        self.call("sync names", self.kernel().sync_names()).await?;
        if self.daemon.member() == self.member { Ok(()) } else { Err(Error::Fenced) }
    }

    /// Removes a directory with all that it holds, as far as nobody else has.
    pub async fn remove_tree(&self, path: &str) -> Result<()> {
        let gone_is_fine =
            |outcome: Result<()>| outcome.or_else(|error| if error == Error::NotFound { Ok(()) } else { Err(error) });
        let removal = async {
            for (name, is_dir) in self.list(path).await? {
                let path = format!("{path}/{name}");
                match is_dir {
                    true => Box::pin(self.remove_tree(&path)).await?,
                    false => gone_is_fine(self.call(("unlink", &path), self.kernel().remove(&path, false)).await)?,
                }
            }
            self.call(("rmdir", path), self.kernel().remove(path, true)).await
        };
        gone_is_fine(removal.await)
    }
}

/// Whether the call has not been carried out as asked, and may or may not have had its effect.
pub fn is_failure(error: &Error) -> bool {
    [libc::EIO, libc::ENOSPC].contains(&error.errno())
}
