//! Work that many callers may want at once, and that should run once.

use std::hash::Hash;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use ifs_proto::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub type Flight<V> = Shared<BoxFuture<'static, Result<V>>>;

pub struct Flights<K, V>(Arc<Mutex<FxHashMap<K, Flight<V>>>>);

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Copy + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> Flights<K, V> {
    /// Starts the work unless it is under way. It runs to its end whether or not anyone waits.
    pub fn join<F: Future<Output = Result<V>> + Send + 'static>(&self, key: K, work: impl FnOnce() -> F) -> Flight<V> {
        let start = || {
            let (flights, work) = (self.0.clone(), work());
            let task = tokio::spawn(async move {
                let outcome = work.await;
                flights.lock().remove(&key);
                outcome
            });
            task.map(|joined| joined.map_err(Error::failed)?).boxed().shared()
        };
        self.0.lock().entry(key).or_insert_with(start).clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }
}
