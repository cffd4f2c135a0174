//! Hands work to a background job.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A set that wakes its worker when it stops being empty.
pub struct Queue<T> {
    items: Mutex<BTreeSet<T>>,
    filled: Notify,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: Mutex::default(), filled: Notify::new() }
    }
}

impl<T: Ord> Queue<T> {
    pub fn push(&self, item: T) {
        let mut items = self.items.lock();
        if items.insert(item) && items.len() == 1 {
            self.filled.notify_one();
        }
    }

    pub fn contains(&self, item: &T) -> bool {
        self.items.lock().contains(item)
    }

    pub fn items(&self) -> BTreeSet<T>
    where
        T: Clone,
    {
        self.items.lock().clone()
    }

    pub fn take(&self) -> BTreeSet<T> {
        std::mem::take(&mut self.items.lock())
    }

    pub async fn filled(&self) {
        while self.items.lock().is_empty() {
            self.filled.notified().await;
        }
    }
}
