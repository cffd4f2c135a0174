//! Learns what each task has read and written, and keeps that for `why`, `--once`, `--remake` and `report`.
//!
//! The kernel names the process behind a call, which leads to a task (`processes`). Its calls add to its trace (`observe`),
//! and at its end that becomes a record (`settle`). Records are entries of a table that is spread like the slots (`table`).

mod blobs;
mod database;
mod figures;
mod lookup;
mod observe;
mod once;
mod processes;
mod protect;
mod record;
mod settle;
mod table;
mod trace;
mod why;
mod writers;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use ifs_proto::{Entry, Epoch, Error, InodeId, NodeId, Phase, Result, Routing};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::cluster::Cluster;
use crate::config::{Attached, Config, HistoryConfig};
use crate::namespace::Namespace;
use crate::runtime::clock::Instant;
use crate::transfer::Transfer;
use crate::vfs::Vfs;
use blobs::Blobs;
pub use database::{Entry as HistoryEntry, MAX_ENTRY_BYTES};
pub use lookup::Record;
pub use once::{Turn, Verdict};
pub use processes::{PARENT_NAME, Role, Running};
use record::Kind;
pub use record::{Details, Left, Version};
use table::Table;
use writers::Writers;

const AT_ONCE: usize = 32;

pub struct History {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    vfs: Arc<Vfs>,
    config: HistoryConfig,
    node: String,
    mount: PathBuf,
    /// The folders that the job sees at their own paths, the deepest first.
    in_place: Vec<Attached>,
    started: Instant,
    table: Arc<Table>,
    blobs: Blobs,
    processes: Mutex<processes::Processes>,
    writers: Arc<Writers>,
    /// Marks of the names that running tasks have missed.
    missed: Mutex<FxHashSet<u64>>,
    /// The other daemons on this machine, as of that view.
    neighbours: Mutex<(Epoch, Arc<Vec<NodeId>>)>,
    turns: Mutex<once::Turns>,
    samples: Mutex<figures::Samples>,
}

impl History {
    pub(crate) fn start(config: &Config, transfer: Arc<Transfer>, vfs: Arc<Vfs>) -> Arc<Self> {
        let table = Table::start(transfer.cluster.clone(), config.history.dir.clone());
        let mut in_place = Vec::from_iter(config.attachments.iter().filter(|it| it.in_place).cloned());
        in_place.sort_by_key(|it| std::cmp::Reverse(it.source.components().count()));
        let (processes, writers, missed, neighbours, turns, samples) = Default::default();
        let this = Arc::new(Self {
            cluster: transfer.cluster.clone(),
            namespace: transfer.namespace.clone(),
            transfer,
            vfs,
            config: config.history.clone(),
            node: config.name.clone(),
            mount: config.mount.clone(),
            in_place,
            started: Instant::now(),
            blobs: Blobs::new(table.clone()),
            table,
            processes,
            writers,
            missed,
            neighbours,
            turns,
            samples,
        });
        this.vfs.set_follower(Arc::downgrade(&this.writers) as _);
        this.answer_visits();
        this.answer_lookups();
        this.answer_turns();
        this.answer_figures();
        this
    }

    /// Does this layer's part in the phase: it copies entries to the next ring.
    pub(crate) async fn run_phase(&self, routing: &Routing) -> Result<()> {
        if routing.view.phase == Phase::Moving { self.table.hand_over(routing).await } else { Ok(()) }
    }

    /// Returns once the records of this node's tasks are with the nodes that keep them.
    pub(crate) async fn flush(&self) {
        self.table.flush().await;
    }

    /// The entries that a checkpoint is to have from this node. Going through them blocks.
    pub(crate) fn entries_to_save(&self, routing: Arc<Routing>) -> impl Iterator<Item = Result<HistoryEntry>> {
        self.table.served(routing, Bytes::new()..=Kind::Node.key(&[]))
    }

    /// Takes in a checkpoint's entries.
    pub(crate) async fn load(&self, mut entries: Vec<HistoryEntry>) -> Result<()> {
        let is_secret = |key: &[u8]| Kind::Environment.is_of(key) || Kind::EnvironmentPiece.is_of(key);
        entries.retain(|entry| self.config.remake || !is_secret(&entry.0));
        self.table.store(&entries).await
    }

    /// Gives a path that this node's job sees from the top of the pool, if it is in the pool.
    fn pool_path(&self, seen: impl AsRef<Path>) -> Option<PathBuf> {
        let folders = self.in_place.iter().map(|it| (&*it.source, &*it.name));
        let mut folders = [(&*self.mount, Path::new(""))].into_iter().chain(folders);
        folders.find_map(|(top, name)| Some(name.iter().chain(seen.as_ref().strip_prefix(top).ok()?).collect()))
    }

    /// Does the reverse of [`Self::pool_path`].
    fn shown_path(&self, path: &Path) -> PathBuf {
        let in_place = self.in_place.iter().find_map(|it| Some((&it.source, path.strip_prefix(&it.name).ok()?)));
        let (top, rest) = in_place.unwrap_or((&self.mount, path));
        top.iter().chain(rest).collect()
    }

    /// Follows a path from the top of the pool, through directories only.
    pub(crate) async fn resolve(&self, path: &Path) -> Result<Option<Entry>> {
        let mut found = Entry { inode: InodeId::ROOT, kind: libc::S_IFDIR };
        for name in path.iter().map(OsStr::as_bytes) {
            let dir = Some(found).filter(Entry::is_dir).ok_or(Error::NotDirectory)?;
            let Some(next) = self.namespace.lookup(dir.inode, name).await? else { return Ok(None) };
            found = next;
        }
        Ok(Some(found))
    }

    async fn resolve_all(&self, paths: impl Iterator<Item = &Path>) -> Vec<Result<Option<Entry>>> {
        let lookups = Vec::from_iter(paths.map(|path| self.resolve(path)));
        stream::iter(lookups).buffered(AT_ONCE).collect().await
    }
}
