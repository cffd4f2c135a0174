//! Takes and frees flock and fcntl locks. Giving one up publishes first, and getting one drops pages that are out of
//! date.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ifs_proto::messages::Blocker;
use ifs_proto::{Error, InodeId, Lock, LockMode, Result, Step};

use super::Vfs;
use super::open_file::{Handle, LockOwner, OpenFile};
use crate::runtime::clock::sleep;

const UNLOCK_RETRY: Duration = Duration::from_millis(250);
const WAIT_MS: u64 = 1000;
/// A non-blocking flock waits this long, because the kernel reports the end of a flock only after its `close` has
/// returned.
const CLOSE_LAG_MS: u64 = 20;

/// Puts the range down to this open, and to no other of the same owner.
fn note_range(handle: &Handle, lock: Lock) {
    let (mut holders, token) = (handle.file().holders.lock(), handle.token());
    if lock.mode != LockMode::Unlock && !holders.iter().any(|holder| holder.owns(&lock) && holder.handle == token) {
        holders.push(LockOwner { owner: lock.owner, flock: lock.flock, handle: token, ranges: Vec::new() });
    }
    for holder in holders.iter_mut().filter(|holder| holder.owns(&lock)) {
        let mode = if holder.handle == token { lock.mode } else { LockMode::Unlock };
        holder.ranges = Lock { mode, ..lock }.applied_to(holder.ranges.iter().copied());
    }
}

impl Vfs {
    async fn blocker(&self, handle: &Handle, wanted: Lock, wait_ms: u64) -> Result<Option<Lock>> {
        let inode = handle.file().id;
        self.namespace.slots.call(inode.slot(), &Blocker { inode, wanted, wait_ms }).await
    }

    pub async fn test_lock(&self, handle: &Handle, wanted: Lock) -> Result<Option<Lock>> {
        self.enter(handle).await?;
        let me = self.cluster.me();
        let blocker = self.blocker(handle, Lock { node: me, ..wanted }, 0).await?;
        // A process id means nothing on another node.
        Ok(blocker.map(|lock| Lock { pid: if lock.node == me { lock.pid } else { 0 }, ..lock }))
    }

    /// Sets a lock. With `interrupted`, it waits for the lock until that future ends, and without, it does not wait.
    /// `wanted.node` is filled in here.
    pub async fn lock(
        &self,
        handle: &Handle,
        wanted: Lock,
        interrupted: Option<impl Future<Output = ()>>,
    ) -> Result<()> {
        self.enter(handle).await?;
        let (file, wanted) = (handle.file(), Lock { node: self.cluster.me(), ..wanted });
        let holds = file.holders.lock().iter().any(|held| held.owns(&wanted));
        if holds && wanted.mode != LockMode::Exclusive && file.mappers.load(SeqCst) > 0 {
            // This is how stores through a mapping get written back.
            self.drop_pages(file.id, 0, 0).await;
        }
        self.publish_for(handle).await?;
        if wanted.mode == LockMode::Unlock {
            return if holds {
                self.set_lock(handle, wanted).await.inspect(|()| note_range(handle, wanted))
            } else {
                Ok(())
            };
        }
        note_range(handle, wanted);
        drop(file.unlocking.lock().await);
        file.member.store(wanted.node.0, SeqCst);
        let acquired = self.acquire(handle, wanted, interrupted).await;
        // Another thread of the process may have closed the file during the wait.
        note_range(handle, wanted);
        acquired?;
        handle.opened.vfs.refresh_pages(file.id, &self.namespace.inode(file.id).await?).await
    }

    async fn acquire(
        &self,
        handle: &Handle,
        wanted: Lock,
        interrupted: Option<impl Future<Output = ()>>,
    ) -> Result<()> {
        let first = self.set_lock(handle, wanted).await;
        if first != Err(Error::Locked) {
            return first;
        }
        if wanted.flock {
            // As on Linux, changing a flock gives the old one up, so that two who upgrade cannot wait for each other.
            self.set_lock(handle, Lock { mode: LockMode::Unlock, ..wanted }).await?;
        }
        let Some(interrupted) = interrupted else {
            let freed = wanted.flock && self.blocker(handle, wanted, CLOSE_LAG_MS).await?.is_none();
            return if freed { self.set_lock(handle, wanted).await } else { first };
        };
        let mut interrupted = pin!(interrupted);
        loop {
            let blocker = tokio::select! {
                () = &mut interrupted => return Err(Error::Interrupted),
                blocker = self.blocker(handle, wanted, WAIT_MS) => blocker?,
            };
            match if blocker.is_none() { self.set_lock(handle, wanted).await } else { Err(Error::Locked) } {
                Err(Error::Locked) => handle.file().check(self.cluster.me())?,
                outcome => return outcome,
            }
        }
    }

    async fn set_lock(&self, handle: &Handle, lock: Lock) -> Result<()> {
        self.namespace.transact(vec![Step::Lock(handle.file().id, lock)]).await.map(drop)
    }

    pub(super) async fn unlock_all(&self, handle: &Handle, ending: impl Fn(&LockOwner) -> bool) -> Result<()> {
        let file = handle.file();
        let ended: Vec<_> = file.holders.lock().extract_if(.., |holder| ending(holder)).collect();
        let mut outcome = Ok(());
        for LockOwner { owner, flock, .. } in ended {
            let unlock = Lock {
                node: self.cluster.me(),
                owner,
                flock,
                mode: LockMode::Unlock,
                first: 0,
                last: u64::MAX,
                pid: 0,
            };
            let published = Box::pin(self.publish_for(handle)).await;
            let unlocked = Box::pin(self.unlock_unless_held(file, unlock)).await;
            if unlocked.is_err() {
                self.cluster
                    .runtime
                    .jobs
                    .spawn("vfs.repeat_unlock", handle.opened.vfs.clone().repeat_unlock(file.id, unlock));
            }
            outcome = outcome.and(published).and(unlocked);
        }
        outcome
    }

    /// The kernel names an open's locks by its address, which the next open may get before this one's release is done.
    /// So the ranges that have been locked through that open stay.
    async fn unlock_unless_held(&self, file: &OpenFile, unlock: Lock) -> Result<()> {
        let _turn = file.unlocking.lock().await;
        let mut ranges = vec![Lock { mode: LockMode::Shared, ..unlock }];
        for kept in file.holders.lock().iter().filter(|holder| holder.owns(&unlock)).flat_map(|holder| &holder.ranges) {
            ranges = Lock { first: kept.first, last: kept.last, ..unlock }.applied_to(ranges.into_iter());
        }
        for range in ranges {
            self.namespace.transact(vec![Step::Lock(file.id, Lock { mode: LockMode::Unlock, ..range })]).await?;
        }
        Ok(())
    }

    /// A node that outlasts an outage keeps its locks, so those of processes that ended meanwhile must still go.
    async fn repeat_unlock(self: Arc<Self>, id: InodeId, unlock: Lock) {
        while self.cluster.me() == unlock.node
            && self.unlock_unless_held(&self.hold_open(id).file, unlock).await.is_err_and(|error| error != Error::Stale)
        {
            sleep(UNLOCK_RETRY).await;
        }
    }
}
