//! The way to the global file system: where an inode is there, and making calls within the pool's limit.

mod calls;
mod limit;
mod located;
mod path;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ifs_proto::limits::MAX_DEPTH;
use ifs_proto::{Attachment, Error, Inode, InodeId, Place, Result, ScratchCopy};

use crate::Config;
use crate::namespace::Namespace;
use crate::stats::Stats;
pub use calls::{Info, Xattrs, call, call_writing, is_missing, read_names, read_xattrs};
use limit::Limit;
pub use located::Located;
pub use path::{Anchored, GlobalPath};

/// Starts the names of write-back's own files in a target, which the mount never shows.
pub const TEMPORARY_PREFIX: &str = ".ifs-tmp-";
/// The anchor of scratch is scratch itself only after the patterns have changed.
const MAX_ANCHORS: u32 = 8;

pub struct Global {
    namespace: Arc<Namespace>,
    pub stats: Arc<Stats>,
    limit: Arc<Limit>,
    guards_paths: bool,
    /// This node's mount point, with links resolved.
    mount: PathBuf,
}

impl Global {
    /// Call it before mounting.
    pub fn start(namespace: Arc<Namespace>, stats: Arc<Stats>, config: &Config) -> Arc<Self> {
        let limit = Limit::start(namespace.cluster.clone(), config.global_calls);
        let mount = config.mount.canonicalize().unwrap_or_else(|_| config.mount.clone());
        Arc::new(Self { namespace, stats, limit, guards_paths: config.allow_other, mount })
    }

    /// Runs `work`, which makes one blocking call at a time on the file system of `attachment`.
    pub async fn run<T: Send + 'static>(
        &self,
        attachment: Attachment,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.limit.turn(attachment.device).await?;
        self.run_unlimited(move || (work(), drop(turn)).0).await
    }

    /// Works like [`Self::run`] without waiting for a turn, for a file system that is not known yet.
    pub async fn run_unlimited<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stats = self.stats.clone();
        let counted = move || {
            let outcome = work();
            stats.global_calls.add(calls::take_count());
            outcome
        };
        self.namespace.cluster.runtime.jobs.blocking("attach.global_call", counted).await?
    }

    pub fn path(&self, path: impl Into<PathBuf>) -> GlobalPath {
        GlobalPath::new(path.into(), self.guards_paths)
    }

    /// `SourceChanged` says that the global file system does not have the inode.
    pub async fn locate(&self, inode: &Inode) -> Result<Located> {
        self.locate_within(inode, MAX_ANCHORS).await
    }

    async fn locate_within(&self, inode: &Inode, anchors: u32) -> Result<Located> {
        let (mut above, mut names, mut is_moving) = (None, Vec::<Place>::new(), false);
        while names.len() <= MAX_DEPTH {
            let origin = above.as_deref().unwrap_or(inode).origin().ok_or(Error::SourceChanged)?;
            let top = match (&origin.root_path, origin.saved.names.first(), &origin.scratch_copy) {
                (Some(root), ..) => Located::at_top(self.path(root)),
                (None, None, Some(copy)) => Box::pin(self.follow_copy(origin.attachment.root, copy, anchors)).await?,
                (None, place, _) => {
                    let place = place.ok_or(Error::SourceChanged)?.clone();
                    is_moving |= origin.names.binary_search(&place).is_err();
                    above = Some(self.namespace.inode(place.dir).await?);
                    names.push(place);
                    continue;
                }
            };
            let top = Located { is_moving: is_moving || top.is_moving, ..top };
            return Ok(
                top.descend(&names.iter().rev().map(|place| OsStr::from_bytes(&place.name)).collect::<PathBuf>())
            );
        }
        Err(Error::NameTooLong)
    }

    pub async fn locate_copy(&self, root: InodeId, copy: &ScratchCopy) -> Result<Located> {
        self.follow_copy(root, copy, MAX_ANCHORS).await
    }

    /// An anchor that the job has removed has stayed on the target, for the sake of the scratch in it.
    async fn follow_copy(&self, root: InodeId, copy: &ScratchCopy, anchors: u32) -> Result<Located> {
        let (path, anchors) = (Path::new(&copy.path), anchors.checked_sub(1).ok_or(Error::SourceChanged)?);
        let located =
            match async { self.locate_within(&*self.namespace.inode(copy.anchor).await?, anchors).await }.await {
                Ok(anchor) => anchor.descend(&copy.below_anchor()),
                Err(Error::Stale | Error::SourceChanged) => {
                    self.locate_within(&*self.namespace.inode(root).await?, anchors).await?.descend(path)
                }
                Err(error) => return Err(error),
            };
        Ok(Located { anchor: Some((copy.anchor, copy.depth)), ..located })
    }

    pub async fn locate_id(&self, id: InodeId) -> Result<Located> {
        self.locate(&*self.namespace.inode(id).await?).await
    }

    /// Where the global file system will have the name, once all directories are in their places.
    pub async fn wanted_path(&self, place: &Place) -> Result<PathBuf> {
        let mut names = vec![place.clone()];
        while names.len() <= MAX_DEPTH {
            let dir = self.namespace.inode(names[names.len() - 1].dir).await?;
            let origin = dir.origin().ok_or(Error::Stale)?;
            if let Some(root) = &origin.root_path {
                return Ok(names
                    .iter()
                    .rev()
                    .fold(root.into(), |path: PathBuf, place| path.join(OsStr::from_bytes(&place.name))));
            }
            names.push(origin.mount_names().chain(&origin.saved.names).next().ok_or(Error::Stale)?.clone());
        }
        Err(Error::NameTooLong)
    }

    /// What is left of `path` below one of the pool's own mount points.
    pub fn below_mount<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let routing = self.namespace.cluster.routing();
        let points = routing.view.members.iter().map(|member| Path::new(&member.profile.mount));
        points.chain([&*self.mount]).find_map(|point| path.strip_prefix(point).ok())
    }

    /// The pool's own mount points that lie directly in `dir`, by name.
    pub fn mounts_in(&self, dir: &Path) -> Vec<Box<[u8]>> {
        let routing = self.namespace.cluster.routing();
        let points = routing.view.members.iter().map(|member| Path::new(&member.profile.mount)).chain([&*self.mount]);
        let inside = points.filter(|point| point.parent() == Some(dir));
        inside.filter_map(|point| Some(point.file_name()?.as_bytes().into())).collect()
    }
}
