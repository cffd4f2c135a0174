//! How much of an unlisted directory to read, on the node that serves it.
//!
//! One name costs one `stat`. As lookups add up, the names are read, and then all their inodes, each step when the lookups
//! have cost about as much as it would. A large directory is never entered whole just to be listed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::messages::ListSource;
use ifs_proto::{Error, InodeId, Name, OriginUpdate, Place, Result, Step, Update, hash_bytes, rpc};
use parking_lot::Mutex;

use super::Source;
use super::enter::Arrival;
use super::found::OpenDirectory;
use crate::runtime::clock::Instant;

/// A directory with up to this many names is entered whole when it is listed.
const SMALL_DIRECTORY: usize = 2048;
const MAX_NAMES: usize = 16_000_000;
/// Lookups after which the directory's names are first read.
const LOOKUPS_BEFORE_LISTING: usize = 4;
/// What each lookup pays for: names that are read, and inodes that are examined.
const NAMES_PER_LOOKUP: usize = 1024;
const INODES_PER_LOOKUP: usize = 8;
/// The most names that are examined ahead of lookups that go in order.
const MAX_AHEAD: usize = 512;
const MAX_DIRECTORIES_AHEAD: usize = 16;
const PAGE_NAMES: usize = 1 << 16;
const REMEMBER_FOR: Duration = Duration::from_secs(60);

type Names = Arc<Vec<(Name, u32)>>;

rpc! {
    /// A program has listed this subdirectory, so the next ones may follow.
    ListedBelow { place: Place } -> ();
    /// Enters the directory whole if it is small.
    ListAhead { dir: InodeId } -> ();
    ForgetNames { dir: InodeId } -> ();
    /// Answered once the lookups that are under way have ended. With `enters_all`, it then enters the directory whole.
    FinishLookups { dir: InodeId, enters_all: bool } -> ();
}

pub struct Directory {
    /// Shared by lookups. Entering the directory whole excludes them, or one could bring back a name removed after that.
    turn: tokio::sync::RwLock<()>,
    history: Mutex<History>,
}

struct History {
    used: Instant,
    lookups: usize,
    /// The source's names, once they have been read.
    names: Option<Names>,
    /// The position after the last name that was examined, and how many were examined with it.
    ahead: (usize, usize),
    listed_below: usize,
}

fn too_many_names() -> Error {
    Error::Failed(format!("a directory has more than {MAX_NAMES} names"))
}

impl Directory {
    pub fn is_recent(&self) -> bool {
        self.history.lock().used.elapsed() < REMEMBER_FOR
    }
}

impl History {
    /// The names to examine for a lookup of `name`. `None` if the source is known to lack it.
    fn next_batch(&mut self, name: &Name) -> Option<Vec<Name>> {
        let Some(names) = &self.names else { return Some(vec![name.clone()]) };
        let at = names.binary_search_by(|named| named.0.cmp(name)).ok()?;
        let follows = at.checked_sub(self.ahead.0).is_some_and(|gap| gap <= 2);
        let count = if follows { (4 * self.ahead.1).clamp(1, MAX_AHEAD) } else { 1 };
        self.ahead = (at + count, count);
        Some(names[at..].iter().take(count).map(|named| named.0.clone()).collect())
    }
}

impl Source {
    pub(super) fn answer_imports(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, ListedBelow { place }| async move { this.list_siblings(place).await });
        self.cluster.on(self, |this, _, ListAhead { dir }| async move {
            this.read_directory(dir, SMALL_DIRECTORY, SMALL_DIRECTORY).await.map(drop)
        });
        self.cluster.on(self, |this, _, ForgetNames { dir }| async move {
            this.directory(dir)?.history.lock().names = None;
            this.close_directories();
            Ok(())
        });
        self.cluster.on(self, |this, _, FinishLookups { dir, enters_all }| async move {
            drop(this.directory(dir)?.turn.write().await);
            match if enters_all { this.read_directory(dir, MAX_NAMES, MAX_NAMES).await? } else { return Ok(()) } {
                Some(left) if left.is_empty() => Ok(()),
                Some(_) => Err(Error::Os(libc::EACCES)),
                None => Err(too_many_names()),
            }
        });
    }

    fn directory(&self, id: InodeId) -> Result<Arc<Directory>> {
        if !self.cluster.routing().serves(id.slot()) {
            return Err(Error::NotMine);
        }
        let history = || History { used: Instant::now(), lookups: 0, names: None, ahead: (0, 0), listed_below: 0 };
        let new = || Arc::new(Directory { turn: Default::default(), history: Mutex::new(history()) });
        let directory = self.directories.lock().entry(id).or_insert_with(new).clone();
        directory.history.lock().used = Instant::now();
        Ok(directory)
    }

    /// Has the next lookups in an unlisted directory ask the source again.
    pub async fn forget_names(&self, dir: InodeId) -> Result<()> {
        self.namespace.slots.call(dir.slot(), &ForgetNames { dir }).await
    }

    pub async fn finish_lookups(&self, dir: InodeId, enters_all: bool) -> Result<()> {
        self.namespace.slots.call(dir.slot(), &FinishLookups { dir, enters_all }).await
    }

    pub async fn import_name(self: &Arc<Self>, id: InodeId, name: Name) -> Result<()> {
        let this = self.clone();
        self.lookups.join((id, hash_bytes(&name)), || async move { this.look_up(id, name).await }).await
    }

    async fn look_up(&self, id: InodeId, name: Name) -> Result<()> {
        let directory = self.directory(id)?;
        let (lookups, known) = {
            let mut history = directory.history.lock();
            history.lookups += 1;
            (history.lookups, history.names.as_ref().map(|names| names.len()))
        };
        let pays = match known {
            Some(count) => count <= SMALL_DIRECTORY.min(INODES_PER_LOOKUP * lookups),
            None => lookups >= LOOKUPS_BEFORE_LISTING && lookups.is_power_of_two(),
        };
        if pays {
            // The directory may be one that can be searched but not listed.
            let _ = self
                .read_directory(id, NAMES_PER_LOOKUP * lookups, SMALL_DIRECTORY.min(INODES_PER_LOOKUP * lookups))
                .await;
        }
        let _shared = directory.turn.read().await;
        let inode = self.namespace.inode(id).await?;
        let Some(root) = inode.attachment().filter(|_| inode.is_unlisted()).map(|it| it.root) else { return Ok(()) };
        let Some(names) = directory.history.lock().next_batch(&name) else {
            return self.enter(root, id, vec![Arrival { name, inode: None, replaces: None }]).await;
        };
        self.enter_names(&self.open_directory(id, false).await?, names, true).await
    }

    async fn enter_names(&self, dir: &OpenDirectory, names: Vec<Name>, with_whiteouts: bool) -> Result<()> {
        let found = self.examine(dir, &names, false).await?;
        // A node that has taken the directory over may have entered it whole meanwhile.
        self.directory(dir.id)?;
        let arrivals = names.into_iter().zip(found).filter(|found| with_whiteouts || found.1.is_some());
        let arrivals = arrivals.map(|(name, inode)| Arrival { name, inode, replaces: None });
        self.enter(dir.attachment.root, dir.id, arrivals.collect()).await
    }

    /// Reads up to `most` names, and enters them all if there are at most `small`. `None` if there are more to read.
    async fn read_directory(&self, id: InodeId, most: usize, small: usize) -> Result<Option<Names>> {
        let directory = self.directory(id)?;
        let _alone = directory.turn.write().await;
        if !self.namespace.inode(id).await?.is_unlisted() {
            return Ok(Some(Names::default()));
        }
        let known = directory.history.lock().names.clone();
        if known.as_ref().is_some_and(|names| names.len() > small) {
            return Ok(known);
        }
        let dir = self.open_directory(id, false).await?;
        let Some(names) = self.read_names(&dir, most.min(MAX_NAMES)).await?.map(Arc::new) else { return Ok(None) };
        directory.history.lock().names = Some(names.clone());
        if names.len() > small {
            return Ok(Some(names));
        }
        let entered = self.namespace.list_with_whiteouts(id).await?;
        let entered: rustc_hash::FxHashSet<_> = entered.iter().map(|named| &named.0).collect();
        let new = names.iter().map(|named| &named.0).filter(|name| !entered.contains(name)).cloned().collect();
        match self.enter_names(&dir, new, false).await {
            // The directory can be listed but not searched.
            Err(Error::Os(libc::EACCES)) => return Ok(Some(names)),
            entered => entered?,
        }
        self.namespace.transact_and_invalidate(vec![Step::Update(id, Update::Origin(OriginUpdate::Listed))]).await?;
        directory.history.lock().names = None;
        Ok(Some(Names::default()))
    }

    pub async fn list(self: &Arc<Self>, ListSource { dir, after }: ListSource) -> Result<Vec<(Name, u32)>> {
        let place = self.namespace.inode(dir).await?.origin().and_then(|origin| origin.mount_names().next().cloned());
        if let Some(place) = place.filter(|_| after.is_none()) {
            let slots = self.namespace.slots.clone();
            self.cluster
                .runtime
                .jobs
                .spawn("attach.list_ahead", async move { slots.call(place.dir.slot(), &ListedBelow { place }).await });
        }
        let names = self.read_directory(dir, MAX_NAMES, SMALL_DIRECTORY).await?;
        let names = names.ok_or_else(too_many_names)?;
        let first = after.map_or(0, |after| names.partition_point(|named| named.0 <= after));
        Ok(names[first..].iter().take(PAGE_NAMES).cloned().collect())
    }

    /// A program that has listed two subdirectories is likely to go on to the others.
    async fn list_siblings(&self, Place { dir, name }: Place) -> Result<()> {
        let listed = {
            let directory = self.directory(dir)?;
            let mut history = directory.history.lock();
            history.listed_below += 1;
            history.listed_below
        };
        if listed < 2
            || self.read_directory(dir, SMALL_DIRECTORY, SMALL_DIRECTORY).await?.is_none_or(|names| !names.is_empty())
        {
            return Ok(());
        }
        let mut siblings = self.namespace.list_loaded(dir).await?;
        siblings.retain(|named| named.1.is_dir() && named.0 > name);
        let ahead = siblings.iter().take(MAX_DIRECTORIES_AHEAD.min(4 * listed)).map(|named| named.1.inode);
        join_all(ahead.map(|dir| async move { self.namespace.slots.call(dir.slot(), &ListAhead { dir }).await })).await;
        Ok(())
    }
}
