//! A lock for what every file call needs. Readers share it, and it adds up how long threads have waited for it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

pub type LockGuard<'a, T> = RwLockWriteGuard<'a, T>;

/// It is aligned so that neighbours in an array share no cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct SharedLock<T> {
    inner: RwLock<T>,
    waited_nanos: AtomicU64,
}

impl<T> SharedLock<T> {
    pub fn new(value: T) -> Self {
        Self { inner: RwLock::new(value), waited_nanos: AtomicU64::new(0) }
    }

    pub fn lock(&self) -> LockGuard<'_, T> {
        self.inner.try_write().unwrap_or_else(|| self.timed(|| self.inner.write()))
    }

    /// A thread that reads already must not read again, since a writer may be waiting in between.
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.inner.try_read().unwrap_or_else(|| self.timed(|| self.inner.read()))
    }

    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.waited_nanos.load(Relaxed))
    }

    #[cold]
    fn timed<G>(&self, wait: impl FnOnce() -> G) -> G {
        let (begun, guard) = (Instant::now(), wait());
        self.waited_nanos.fetch_add(begun.elapsed().as_nanos() as u64, Relaxed);
        guard
    }
}
