//! The hidden folder that a task sees in place of the pool when it runs again.
//!
//! It starts with the task's inputs as they were. A program also depends on names that it only examines, which no record
//! has, so other names appear as they are looked up, if the pool has had them unchanged since before the task. A file
//! shows the bytes of its original, and gets a copy of them only when it is opened for writing.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ifs_proto::limits::SEGMENT_BYTES;
use ifs_proto::{Body, Entry, Error, Inode, InodeId, Layout, Name, Nanos, NodeId, Result, SharedInode, Step, Update};
use parking_lot::Mutex;

use super::plan::needed;
use super::{Remake, Twins};
use crate::history::{Left, Record};
use crate::namespace::{Namespace, Template};
use crate::transfer::WriteBuffer;

/// The directory that holds the folders. No name leads to it, and no node makes this number.
const HIDDEN: InodeId = InodeId(2);

/// Removes the folder when it is dropped.
pub struct Folder {
    pub id: InodeId,
    name: String,
    namespace: Arc<Namespace>,
}

impl Drop for Folder {
    fn drop(&mut self) {
        let (namespace, name, id) = (self.namespace.clone(), self.name.clone(), self.id);
        let remove = async move { remove_tree(&namespace, name.as_bytes().into(), id).await };
        self.namespace.cluster.runtime.jobs.spawn("remake.remove_folder", remove);
    }
}

async fn remove_tree(namespace: &Namespace, name: Name, id: InodeId) -> Result<()> {
    let (mut names, mut next) = (vec![(HIDDEN, name, Entry { inode: id, kind: libc::S_IFDIR })], 0);
    while let Some(&(_, _, entry)) = names.get(next) {
        let below = if entry.is_dir() { namespace.list(entry.inode).await? } else { Vec::new() };
        names.extend(below.into_iter().map(|(name, below)| (entry.inode, name, below)));
        next += 1;
    }
    for (dir, name, entry) in names.into_iter().rev() {
        namespace.remove(dir, &name, entry.is_dir()).await?;
    }
    Ok(())
}

/// An inode of this user's, with the permissions and times of `model`.
fn like(model: &Inode, body: Body) -> Template {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let rights = if matches!(body, Body::Directory { .. }) { 0o700 } else { 0o400 };
    let inode = Inode::new(model.mode & !(libc::S_ISUID | libc::S_ISGID) | rights, uid, gid, body, model.ctime);
    let size = if inode.layout().is_ok() { model.size } else { inode.size };
    let inode = Inode { size, atime: model.atime, mtime: model.mtime, ..inode };
    Template { inode, umask: 0, writer: None, keeps_bytes: false }
}

fn plain(kind: u32, body: Body) -> Template {
    like(&Inode::new(kind | 0o755, 0, 0, body.clone(), 0), body)
}

fn directory(parent: InodeId) -> Template {
    plain(libc::S_IFDIR, Body::Directory { parent, home: None })
}

impl Remake {
    pub(super) async fn make_folder(&self) -> Result<Folder> {
        if self.namespace.inode(HIDDEN).await == Err(Error::Stale) {
            let mut hidden = directory(InodeId::ROOT).inode;
            hidden.extra_mut().hints.replicas = Some(1);
            // Another task may be making it too, which the next step shows.
            let _ = self.namespace.transact(vec![Step::NewInode(HIDDEN, Box::new(hidden))]).await;
        }
        let name = format!("{}-{}", self.cluster.me(), self.folders_made.add(1));
        let (id, ..) = self.namespace.make(HIDDEN, name.as_bytes(), &directory(HIDDEN), drop).await?;
        Ok(Folder { id, name, namespace: self.namespace.clone() })
    }

    pub(super) async fn sweep(&self) -> Result<()> {
        for (name, entry) in self.namespace.list(HIDDEN).await? {
            let maker = String::from_utf8_lossy(&name).split('-').next().and_then(|id| id.parse().ok()).map(NodeId);
            if maker.is_none_or(|maker| !self.cluster.routing().view.is_live(maker)) {
                remove_tree(&self.namespace, name, entry.inode).await?;
            }
        }
        Ok(())
    }
}

pub struct StandIn {
    remake: Arc<Remake>,
    top: InodeId,
    /// Under this name at the top of the mount, the task's parent finds the folder.
    pub(super) name: OsString,
    started: Nanos,
    /// The paths at which the task has left something, which is to come from it alone.
    own: BTreeSet<PathBuf>,
    /// Each directory that stands for one of the pool's, with its path.
    dirs: Mutex<BTreeMap<InodeId, PathBuf>>,
    /// The paths that have been dealt with. One that the task removes must not come back.
    settled: Mutex<BTreeSet<PathBuf>>,
    /// The files that have no bytes of their own, with their originals.
    hollow: Mutex<BTreeMap<InodeId, (InodeId, SharedInode)>>,
    filling: tokio::sync::Mutex<()>,
}

impl StandIn {
    pub(super) async fn new(remake: Arc<Remake>, top: InodeId, record: &Record, twins: &Twins) -> Result<Self> {
        let (details, files) = (&record.details, &record.details.files);
        let left = files.names.iter().filter(|(_, left)| *left == Left::Directory).map(|name| &name.0);
        let own = left.chain(files.outputs.iter().map(|output| &output.path)).map(PathBuf::from).collect();
        let (name, dirs) = (format!(".ifs-remake-{top}").into(), Mutex::new(BTreeMap::from([(top, PathBuf::new())])));
        let (settled, hollow, filling) = Default::default();
        let this = Self { remake, top, name, started: record.task.started, own, dirs, settled, hollow, filling };
        let namespace = &this.remake.namespace;
        for (path, file) in needed(details).filter(|(path, _)| !this.is_in_source(path)) {
            let id = twins.get(&file).copied().unwrap_or(file.inode);
            let inode = namespace.inode(id).await?;
            if id == file.inode && inode.version != file.number {
                return Err(Error::Failed(format!("{path:?} has changed")));
            }
            this.add(path, like(&inode, Body::File(Layout::default())), Some((id, inode))).await?;
        }
        for (path, text) in files.inputs.iter().filter_map(|input| Some((Path::new(&input.path), input.link.as_ref()?)))
        {
            if !this.is_in_source(path) {
                this.add(path, plain(libc::S_IFLNK, Body::Symlink(text[..].into())), None).await?;
            }
        }
        for dir in files.folders.iter().chain(&details.cwd).map(Path::new).filter(|dir| !this.is_in_source(dir)) {
            this.make_directories(dir).await?;
        }
        for dir in files.listings.iter().map(|listing| Path::new(&listing.0)).filter(|dir| !this.is_in_source(dir)) {
            let real = this.remake.history.resolve(dir).await?.filter(Entry::is_dir);
            let Some((real, _)) = real.zip(this.make_directories(dir).await?) else { continue };
            for (name, entry) in namespace.list(real.inode).await? {
                this.show(&dir.join(OsStr::from_bytes(&name)), entry, false).await?;
            }
        }
        Ok(this)
    }

    fn is_in_source(&self, path: &Path) -> bool {
        self.remake.sources.iter().any(|source| path.starts_with(source))
    }

    /// Gives `None` if the task makes one of them itself.
    async fn make_directories(&self, path: &Path) -> Result<Option<InodeId>> {
        let (namespace, mut dir, mut above) = (&self.remake.namespace, self.top, PathBuf::new());
        for name in path {
            above.push(name);
            if self.own.contains(&above) {
                return Ok(None);
            }
            dir = match namespace.lookup(dir, name.as_bytes()).await? {
                Some(entry) => entry.inode,
                None => match namespace.make(dir, name.as_bytes(), &directory(dir), drop).await {
                    Err(Error::Exists) => namespace.lookup(dir, name.as_bytes()).await?.ok_or(Error::NotFound)?.inode,
                    made => made?.0,
                },
            };
            self.dirs.lock().entry(dir).or_insert_with(|| above.clone());
            self.settled.lock().insert(above.clone());
        }
        Ok(Some(dir))
    }

    async fn add(&self, path: &Path, template: Template, bytes: Option<(InodeId, SharedInode)>) -> Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Error::Invalid)?;
        let Some(dir) = self.make_directories(parent).await? else { return Ok(()) };
        if self.settled.lock().insert(path.into()) {
            let note = |id| self.hollow.lock().extend(bytes.clone().map(|bytes| (id, bytes)));
            self.remake.namespace.make(dir, name.as_bytes(), &template, note).await?;
        }
        Ok(())
    }

    /// Lets the task see what the pool has at this path, if it could have seen that the first time.
    async fn show(&self, path: &Path, real: Entry, is_asked_for: bool) -> Result<()> {
        if self.own.contains(path) || self.settled.lock().contains(path) {
            return Ok(());
        }
        let inode = self.remake.namespace.inode(real.inode).await?;
        let is_old = inode.ctime <= self.started;
        match &inode.body {
            Body::Directory { .. } if is_old || is_asked_for => self.make_directories(path).await.map(drop),
            Body::File(_) if is_old => {
                self.add(path, like(&inode, Body::File(Layout::default())), Some((real.inode, inode.clone()))).await
            }
            Body::Symlink(_) if is_old => {
                self.add(path, like(&inode, Body::Symlink(self.remake.vfs.readlink(real.inode).await?)), None).await
            }
            _ => Ok(()),
        }
    }

    /// The folder's top, if this is its name.
    pub fn hidden(&self, dir: InodeId, name: &[u8]) -> Option<InodeId> {
        (dir == InodeId::ROOT && name == self.name.as_bytes()).then_some(self.top)
    }

    /// Call it when the task has not found a name, and then look again.
    pub async fn missed(&self, dir: InodeId, name: &[u8]) -> Result<()> {
        let Some(path) = self.dirs.lock().get(&dir).map(|dir| dir.join(OsStr::from_bytes(name))) else { return Ok(()) };
        let shown = match self.remake.history.resolve(&path).await {
            Ok(Some(real)) => self.show(&path, real, true).await,
            _ => Ok(()),
        };
        self.settled.lock().insert(path);
        shown
    }

    pub(super) fn original(&self, id: InodeId) -> Option<(InodeId, SharedInode)> {
        self.hollow.lock().get(&id).cloned()
    }

    /// Call it before the task changes a file. One that it is about to empty needs no bytes.
    pub async fn fill(&self, id: InodeId, is_needed: bool) -> Result<()> {
        let (_turn, transfer) = (self.filling.lock().await, &self.remake.transfer);
        if let Some((from, source)) = &self.original(id).filter(|_| is_needed) {
            let hints = self.remake.namespace.inode(id).await?.hints().clone();
            let mut buffer = WriteBuffer::new(transfer.clone(), id, hints);
            for range in Vec::from_iter(source.layout()?.data_ranges()) {
                for start in range.clone().step_by(SEGMENT_BYTES as usize) {
                    let bytes =
                        transfer.read_version(*from, source, start..range.end.min(start + SEGMENT_BYTES)).await?;
                    buffer.write(start, &bytes).await?;
                    tokio::task::yield_now().await;
                }
            }
            // A write of this age leaves the file's time as it is.
            let publish = Update::Publish {
                layout: buffer.finish().await?,
                append: false,
                shares_offset: false,
                written: Nanos::MIN,
            };
            self.remake.namespace.update(id, publish).await?;
        }
        self.hollow.lock().remove(&id);
        Ok(())
    }

    /// What the task has left at this path.
    pub(super) async fn find(&self, path: &Path) -> Result<Option<InodeId>> {
        let mut found = Entry { inode: self.top, kind: libc::S_IFDIR };
        for name in path {
            let next =
                if found.is_dir() { self.remake.namespace.lookup(found.inode, name.as_bytes()).await? } else { None };
            let Some(next) = next else { return Ok(None) };
            found = next;
        }
        Ok(Some(found.inode))
    }
}
