//! Work that many callers may want at once, and that should run once.

use std::hash::Hash;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use ifs_proto::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::jobs::JobSupervisor;

pub type Flight<V> = Shared<BoxFuture<'static, Result<V>>>;

pub struct SingleFlight<K, V> {
    jobs: JobSupervisor,
    name: &'static str,
    running: Arc<Mutex<FxHashMap<K, Flight<V>>>>,
}

impl<K: Copy + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> SingleFlight<K, V> {
    pub fn new(jobs: &JobSupervisor, name: &'static str) -> Self {
        Self { jobs: jobs.clone(), name, running: Arc::default() }
    }

    /// Starts the work unless it is under way. It runs to its end whether or not anyone waits.
    pub fn join<F: Future<Output = Result<V>> + Send + 'static>(&self, key: K, work: impl FnOnce() -> F) -> Flight<V> {
        let start = || {
            let (flights, work) = (self.running.clone(), work());
            let task = self.jobs.spawn(self.name, async move {
                let outcome = work.await;
                flights.lock().remove(&key);
                outcome
            });
            task.map(|joined| joined?).boxed().shared()
        };
        self.running.lock().entry(key).or_insert_with(start).clone()
    }

    pub fn is_running(&self, key: &K) -> bool {
        self.running.lock().contains_key(key)
    }

    pub fn count(&self) -> usize {
        self.running.lock().len()
    }
}
