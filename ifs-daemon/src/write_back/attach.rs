//! Attaching a folder, looking at its source again, and detaching it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::control::Unsaved;
use ifs_proto::{Attachment, Entry, Error, Inode, InodeId, Name, Origin, OriginUpdate, Place, Result, Step, Update};
use rustc_hash::FxHashMap;

use super::{Job, WriteBack};
use crate::namespace::{dissolve, retry};
use crate::transfer::global::{Listed, is_unchanged, stamp};

const AT_ONCE: usize = 16;
/// The kernel tells of a file's last close only after that has returned.
const CLOSE_LAG: Duration = Duration::from_secs(1);

impl WriteBack {
    pub async fn attach(&self, source: PathBuf, root: InodeId, writable: bool) -> Result<()> {
        if root == InodeId::ROOT {
            return Err(Error::failed("a folder cannot be attached at the mount's root"));
        }
        if self.namespace.inode(root).await?.is_attachment_root() {
            return Err(Error::Attached);
        }
        let path = source.clone();
        let looked = self.transfer.lane(root).run(move || {
            let needs = if writable { rustix::fs::Access::WRITE_OK } else { rustix::fs::Access::READ_OK };
            fs::read_dir(&path).and_then(|_| Ok(rustix::fs::access(&path, needs)?))?;
            Ok((fs::metadata(&path)?, fs::canonicalize(&path)?))
        });
        let (info, real) = looked.await.map_err(|error| Error::Failed(format!("{source:?}: {error}")))?;
        let origin = Origin {
            attachment: Attachment { root, writable },
            root_path: Some(real.into()),
            unlisted: true,
            ..Origin::default()
        };
        let attach = OriginUpdate::Attach {
            origin: Box::new(origin),
            mode: info.mode(),
            owner: (info.uid(), info.gid()),
            mtime: stamp(&info).mtime,
        };
        retry(|| async {
            let mut steps = dissolve(root, &*self.namespace.inode(root).await?)?;
            steps.insert(0, Step::Update(root, Update::Origin(attach.clone())));
            self.namespace.transact_aside(steps).await.map(drop)
        })
        .await
    }

    pub async fn refresh(&self, inode: InodeId) -> Result<()> {
        let attachment = self.namespace.inode(inode).await?.attachment();
        let root = attachment.ok_or_else(|| Error::failed("not in an attached folder"))?.root;
        self.order(root, Job::Refresh(inode)).await.map(drop)
    }

    pub async fn detach(&self, root: InodeId) -> Result<Vec<Unsaved>> {
        self.order(root, Job::Detach).await
    }

    /// A file that has changed becomes a new inode, so that no descriptor reads some old bytes and some new.
    pub(super) async fn refresh_tree(&self, root: InodeId, top: InodeId) -> Result<()> {
        // Names that the mount has given up, and the target not yet, must not come back.
        let displaced = self.collect(root, true).await?;
        let leaving: BTreeSet<_> = displaced
            .iter()
            .filter_map(|item| item.inode.origin())
            .flat_map(|origin| origin.saved.names.clone())
            .collect();
        let inode = self.namespace.inode(top).await?;
        let mut dirs = Vec::from_iter(inode.is_dir().then_some(top));
        for place in inode.origin().filter(|_| !inode.is_dir()).map(|origin| origin.names.clone()).unwrap_or_default() {
            retry(|| self.refresh_directory(place.dir, Some(&place.name), &leaving)).await?;
        }
        while let Some(dir) = dirs.pop() {
            dirs.extend(retry(|| self.refresh_directory(dir, None, &leaving)).await?);
        }
        Ok(())
    }

    /// Returns the subdirectories that stay.
    async fn refresh_directory(
        &self,
        id: InodeId,
        only: Option<&Name>,
        leaving: &BTreeSet<Place>,
    ) -> Result<Vec<InodeId>> {
        let dir = self.namespace.inode(id).await?;
        let in_target =
            |origin: &&Origin| !origin.unlisted && (origin.root_path.is_some() || !origin.saved.names.is_empty());
        let Some(origin) = dir.origin().filter(in_target) else { return Ok(Vec::new()) };
        let path = self.transfer.source_path(&dir).await?;
        let listing = self.transfer.list_source(id, origin.attachment).await;
        let listing = listing.map_err(|error| Error::Failed(format!("{path:?}: {error}")))?;
        let chosen = |name: &Name| {
            only.is_none_or(|only| only == name) && !leaving.contains(&Place { dir: id, name: name.clone() })
        };
        let mut source: FxHashMap<_, _> = listing
            .into_iter()
            .filter(|listed| chosen(&listed.name))
            .map(|listed| (listed.name.clone(), listed))
            .collect();
        let (mut subdirs, mut known) = (Vec::new(), self.namespace.list_loaded(id).await?);
        known.retain(|named| chosen(&named.0));
        for (name, entry) in known {
            let (inode, listed) = (self.namespace.inode(entry.inode).await?, source.remove(&name));
            let is_open = inode.origin().is_none() || self.is_being_written(&inode);
            if inode.is_unsaved() || is_open || listed.as_ref().is_some_and(|listed| is_current(&inode, listed)) {
                subdirs.extend(entry.is_dir().then_some(entry.inode));
            } else {
                self.drop_tree(id, name.clone(), entry).await?;
                source.extend(listed.map(|listed| (name, listed)));
            }
        }
        for listed in source.values() {
            match self.namespace.make_aside(id, &listed.name, self.transfer.mirror(id, &dir, listed)).await {
                Err(Error::Exists) => {}
                made => made?,
            }
        }
        Ok(subdirs)
    }

    pub(super) async fn remove_tree(&self, root: InodeId) -> Result<()> {
        let parent = self.namespace.inode(root).await?.parent()?;
        let named = self.namespace.list(parent).await?.into_iter().find(|(_, entry)| entry.inode == root);
        let (name, entry) = named.ok_or(Error::NotFound)?;
        self.drop_tree(parent, name, entry).await.map_err(|error| match error {
            Error::Conflict | Error::NotEmpty => Error::failed("it is being changed"),
            error => error,
        })
    }

    /// Takes a name and all below it out of the pool, and leaves the global file system alone.
    async fn drop_tree(&self, dir: InodeId, name: Name, entry: Entry) -> Result<()> {
        let (mut names, mut next) = (vec![(Place { dir, name }, entry)], 0);
        while let Some(&(_, entry)) = names.get(next) {
            next += 1;
            if entry.is_dir() {
                let (dir, listing) = (entry.inode, self.namespace.list_loaded(entry.inode).await?);
                names.extend(listing.into_iter().map(|(name, entry)| (Place { dir, name }, entry)));
            }
        }
        // All are checked first, so that a refusal leaves the tree whole.
        stream::iter(0..names.len())
            .map(|at| self.ready_to_drop(&names[at].0, names[at].1.inode))
            .buffer_unordered(AT_ONCE)
            .try_collect::<()>()
            .await?;
        let (dirs, files): (Vec<_>, Vec<_>) = names.into_iter().partition(|named| named.1.is_dir());
        let drops = stream::iter(files).map(|(place, entry)| self.drop_name(place, entry));
        drops.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        for (place, entry) in dirs.into_iter().rev() {
            self.drop_name(place, entry).await?;
        }
        Ok(())
    }

    /// Fails if the pool has anything under the name that the global file system lacks.
    async fn ready_to_drop(&self, place: &Place, id: InodeId) -> Result<()> {
        let (mut inode, begun) = (self.namespace.inode(id).await?, Instant::now());
        while self.is_being_written(&inode) {
            if begun.elapsed() > CLOSE_LAG {
                return Err(Error::Failed(format!("\"{}\" is open for writing", place.name.escape_ascii())));
            }
            tokio::time::sleep(CLOSE_LAG / 50).await;
            inode = self.namespace.inode(id).await?;
        }
        let is_saved = |origin: &&Origin| {
            let is_tied = origin.attachment.root == id || origin.saved.names.contains(place);
            is_tied && origin.names == origin.saved.names && origin.saved.version == inode.version && !origin.unadopted
        };
        let origin = inode.origin().filter(is_saved).ok_or(Error::Conflict)?;
        if origin.writer.is_some() {
            self.namespace.update(id, Update::Origin(OriginUpdate::Writer(None))).await?;
        }
        // Its names outside the folder stay.
        if !inode.is_dir() && inode.links as usize > origin.names.len() {
            match self.copy_up(id).await {
                Ok(_) | Err(Error::SourceChanged) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn drop_name(&self, place: Place, entry: Entry) -> Result<()> {
        let part = self.namespace.inode(place.dir).await?.home()?.ok_or(Error::Conflict)?.part_for(&place.name);
        let mut steps = if entry.is_dir() {
            dissolve(entry.inode, &*self.namespace.inode(entry.inode).await?)?
        } else {
            Vec::new()
        };
        steps.push(Step::SetEntry { part, name: place.name.clone(), from: Some(entry.inode), to: None });
        let updates = [
            Update::Origin(OriginUpdate::Forget(place.clone())),
            Update::Relink { from: Some(place), to: None, into: None },
        ];
        steps.extend(updates.map(|update| Step::Update(entry.inode, update)));
        self.namespace.transact_aside(steps).await.map(drop)
    }
}

fn is_current(inode: &Inode, listed: &Listed) -> bool {
    let same_kind = inode.mode & libc::S_IFMT == listed.info.mode() & libc::S_IFMT;
    same_kind
        && (inode.is_dir()
            || inode.mode == listed.info.mode()
                && inode.origin().is_some_and(|origin| is_unchanged(origin, stamp(&listed.info))))
}
