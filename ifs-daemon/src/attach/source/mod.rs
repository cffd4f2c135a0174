//! Reading attached folders: their names, attributes and bytes, each once for the whole pool and only when asked for.

mod enter;
mod found;
mod import;
mod read;
mod read_ahead;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::{InodeId, Place};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::global::Global;
use crate::cluster::Cluster;
use crate::namespace::Namespace;
use crate::runtime::SingleFlight;
use crate::runtime::clock::Instant;
use crate::transfer::Transfer;
pub use enter::Arrival;
pub use found::{Found, OpenDirectory};

/// How long write-back may take to record that it has renamed something in the target.
const RENAME_SETTLES: Duration = Duration::from_secs(3);
const EXPIRE_EVERY: Duration = Duration::from_secs(2);

pub struct Source {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    global: Arc<Global>,
    /// The unlisted directories that this node serves and that were asked about lately.
    directories: Mutex<FxHashMap<InodeId, Arc<import::Directory>>>,
    /// By directory and the name's hash.
    lookups: SingleFlight<(InodeId, u64), ()>,
    /// By attachment root.
    linked_files: Mutex<FxHashMap<InodeId, Arc<tokio::sync::Mutex<enter::LinkedFiles>>>>,
    open_files: Mutex<FxHashMap<InodeId, Arc<read::OpenSource>>>,
    pinned: Mutex<FxHashMap<InodeId, found::Pinned>>,
    /// By directory.
    readers: Mutex<FxHashMap<InodeId, read_ahead::Reader>>,
    /// The names whose open has just been sent back to the kernel, and when.
    replaced: Mutex<BTreeMap<Place, Instant>>,
}

impl Source {
    pub fn start(transfer: Arc<Transfer>, global: Arc<Global>) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let lookups = SingleFlight::new(&cluster.runtime.jobs, "attach.look_up");
        let (directories, linked_files, open_files, pinned, readers, replaced) = Default::default();
        let source = Arc::new(Self {
            cluster,
            namespace,
            transfer,
            global,
            directories,
            lookups,
            linked_files,
            open_files,
            pinned,
            readers,
            replaced,
        });
        source.answer_imports();
        source.answer_closes();
        source.answer_linked_files();
        source.transfer.set_source_files(Arc::downgrade(&source) as _);
        source.cluster.runtime.jobs.spawn("attach.expire_sources", source.clone().expire());
        source
    }

    fn close_directories(&self) {
        let closed = std::mem::take(&mut *self.pinned.lock());
        if !closed.is_empty() {
            self.cluster.runtime.jobs.blocking("attach.close_sources", move || drop(closed));
        }
    }

    async fn expire(self: Arc<Self>) {
        loop {
            self.cluster.runtime.tick(EXPIRE_EVERY).await;
            self.directories.lock().retain(|_, directory| Arc::strong_count(directory) > 1 || directory.is_recent());
            self.readers.lock().retain(|_, reader| reader.is_recent());
            self.replaced.lock().retain(|_, at| at.elapsed() < EXPIRE_EVERY);
            drop(self.close_files(false));
            self.close_directories();
        }
    }
}
