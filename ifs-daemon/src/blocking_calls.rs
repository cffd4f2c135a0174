//! Blocking calls on one global file system, a bounded number at a time. If it hangs, only the calls on it are held up.

use std::sync::Arc;

use ifs_proto::{Error, Result};
use tokio::sync::Semaphore;

const CALLS: usize = 32;

#[derive(Clone)]
pub struct BlockingCalls(Arc<Semaphore>);

impl Default for BlockingCalls {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(CALLS)))
    }
}

impl BlockingCalls {
    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let turn = self.0.acquire_owned().await.map_err(Error::failed)?;
        tokio::task::spawn_blocking(move || (work(), drop(turn)).0).await.map_err(Error::failed)?
    }
}
