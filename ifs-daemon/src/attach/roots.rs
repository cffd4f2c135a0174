//! Attaching a folder, detaching it, and taking attached folders up again in a restored pool.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::join_all;
use ifs_proto::scratch::Patterns;
use ifs_proto::{
    Attachment, Entry, Error, Inode, InodeId, OriginUpdate, Place, Result, Rules, SavedState, Step, Update,
};
use rustix::fs::{Access, AtFlags};

use super::dropping::Scratch;
use super::global::call;
use super::source::Found;
use super::write_back::{Scope, Turn, update_all};
use super::{Attachments, FindRoots, Job};
use crate::config::Attached;
use crate::namespace::dissolve;

fn is_attached_as(dir: &Inode, source: &Inode) -> bool {
    let describe = |inode: &Inode| inode.origin().map(|origin| (origin.root_path.clone(), origin.attachment.writable));
    describe(dir) == describe(source)
}

impl Attachments {
    /// The inode that stands for the folder `source` when it is attached at `root`.
    async fn examine_root(&self, source: &Path, root: InodeId, writable: bool, rules: Rules) -> Result<Inode> {
        if !writable && !rules.scratch.is_empty() {
            return Err(Error::failed("scratch patterns need a folder that is written back"));
        }
        Patterns::new(&rules.scratch).map_err(Error::Failed)?;
        let path = source.to_owned();
        let looked = self.global.run_unlimited(move || {
            let real = call(|| path.canonicalize())?;
            let needs = if writable { Access::WRITE_OK | Access::EXEC_OK } else { Access::EXEC_OK };
            call(|| rustix::fs::access(real.join("."), needs))?;
            let found = Found::at(&real, AtFlags::STATX_FORCE_SYNC)?.filter(|found| found.info.is_dir());
            Ok::<_, Error>((found.ok_or(Error::Os(libc::ENOTDIR))?, real))
        });
        let (found, real) = looked.await.map_err(|error| Error::Failed(format!("{source:?}: {error}")))?;
        let mut inode = self.source.mirror(Attachment { root, writable, device: found.info.device }, None, found);
        if let Some(origin) = inode.origin_mut() {
            (origin.root_path, origin.rules) =
                (Some(real.into()), (rules != Rules::default()).then(|| Arc::new(rules)));
        }
        Ok(inode)
    }

    /// Attaching the same folder at the same place again only sets its rules, so that a resumed job can run its script
    /// anew.
    pub async fn attach(&self, source: PathBuf, root: InodeId, writable: bool, rules: Rules) -> Result<()> {
        if root == InodeId::ROOT {
            return Err(Error::failed("a folder cannot be attached at the mount's root"));
        }
        let source = self.examine_root(&source, root, writable, rules).await?;
        self.cluster
            .retry(|| async {
                let dir = self.namespace.inode(root).await?;
                if dir.origin().is_some() {
                    return match is_attached_as(&dir, &source) {
                        true => self.follow_rules(root, &dir, &source).await,
                        false => Err(Error::Attached),
                    };
                }
                let mut steps = dissolve(root, &dir)?;
                steps.insert(0, Step::Update(root, Update::Origin(OriginUpdate::Attach(Box::new(source.clone())))));
                self.namespace.transact_and_invalidate(steps).await.map(drop)
            })
            .await
    }

    async fn follow_rules(&self, root: InodeId, dir: &Inode, source: &Inode) -> Result<()> {
        if dir.rules() != source.rules() {
            self.order(root, Job::SetRules(source.rules().cloned().unwrap_or_default())).await?;
        }
        Ok(())
    }

    pub(super) async fn remove_tree(&self, root: InodeId) -> Result<()> {
        let (place, entry) = self.name_of(root).await?;
        let dropped = async {
            self.drop_entry(place.clone(), entry, self.drop_below(place.clone(), entry, Scratch::Goes).await?).await
        };
        dropped.await.map_err(|error| match error {
            Error::Conflict | Error::NotEmpty => Error::failed("it is being changed"),
            error => error,
        })
    }

    async fn name_of(&self, id: InodeId) -> Result<(Place, Entry)> {
        let dir = self.namespace.inode(id).await?.parent()?;
        let named = self.namespace.list_loaded(dir).await?.into_iter().find(|(_, entry)| entry.inode == id);
        named.map(|(name, entry)| (Place { dir, name }, entry)).ok_or(Error::NotFound)
    }

    /// Makes a restored pool follow the command line, carries out what it has pending, and reads its sources afresh.
    pub(super) async fn resume_all(&self, wanted: &[Attached]) -> Result<()> {
        for attached in wanted {
            let followed = self.follow_command_line(attached).await;
            followed.map_err(|error| {
                Error::Failed(format!("cannot attach {:?} at {:?}: {error}", attached.source, attached.name))
            })?;
        }
        let roots = self.cluster.with_stable_ring(|_| self.cluster.ask_all(&FindRoots {})).await?.concat();
        for outcome in join_all(roots.into_iter().map(|root| self.order(root, Job::Refresh(root)))).await {
            // The job may not need the folder, and its results stay in the pool until the folder is back.
            if let Err(error) = outcome {
                tracing::warn!("cannot read an attached folder afresh: {error}");
            }
        }
        Ok(())
    }

    /// A name that the restored pool lacks is attached later, like any other.
    async fn follow_command_line(&self, attached: &Attached) -> Result<()> {
        let Attached { name, source, writable, in_place, scratch } = attached;
        let mut root = InodeId::ROOT;
        for name in name {
            let is_plain = self.namespace.inode(root).await?.origin().is_none();
            let found = if is_plain { self.namespace.lookup(root, name.as_bytes()).await? } else { None };
            let Some(entry) = found.filter(Entry::is_dir) else { return Ok(()) };
            root = entry.inode;
        }
        let (dir, rules) = (self.namespace.inode(root).await?, Rules { in_place: *in_place, scratch: scratch.clone() });
        let mut source = self.examine_root(source, root, *writable, rules).await?;
        if is_attached_as(&dir, &source) {
            self.follow_rules(root, &dir, &source).await?;
        } else if dir.is_attachment_root() {
            self.order(root, Job::Rebind(Box::new(source))).await?;
        } else if dir.origin().is_none() && *writable {
            // The job has left its results there before they had a target.
            source.origin_mut().into_iter().for_each(|origin| origin.unadopted = true);
            self.namespace.update(root, Update::Origin(OriginUpdate::Attach(Box::new(source)))).await?;
        }
        Ok(())
    }

    /// Ties the root to another folder. What was saved stays in the old one and leaves the mount, and what was not goes to
    /// the new one, by the new one's patterns. Call it only while nothing uses the mount.
    pub(super) async fn rebind(&self, turn: &Turn, mut source: Inode) -> Result<()> {
        let (root, attachment) = (turn.root, source.attachment().ok_or(Error::Invalid)?);
        if !attachment.writable
            && let Some(unsaved) = self.write_back.save(turn, Scope::All).await?.pop()
        {
            return Err(Error::Failed(format!("{:?} is not saved yet: {}", unsaved.path, unsaved.cause)));
        }
        let (place, entry) = self.name_of(root).await?;
        let (names, mut kept) = (self.names_below(place, entry).await?, std::collections::BTreeSet::new());
        for (place, entry) in names.iter().skip(1) {
            let inode = self.namespace.inode(entry.inode).await?;
            let is_scratch = inode.origin().is_some_and(|origin| origin.is_scratch());
            if inode.is_unsaved() || is_scratch && !inode.is_untouched_scratch() {
                self.write_back
                    .copy_up(entry.inode)
                    .await
                    .map_err(|error| Error::Failed(format!("\"{}\": {error}", place.name.escape_ascii())))?;
                kept.insert(entry.inode);
            }
        }
        for (place, entry) in names.iter().rev() {
            let is_kept = entry.inode == root
                || kept.contains(&entry.inode)
                || self.namespace.inode(entry.inode).await?.origin().is_none();
            if !is_kept {
                self.ready_to_drop(place, entry.inode, Scratch::Goes).await?;
                self.drop_name(place.clone(), *entry, Scratch::Goes).await?;
                continue;
            }
            kept.insert(place.dir);
            for (name, whiteout) in
                if entry.is_dir() { self.namespace.list_with_whiteouts(entry.inode).await? } else { Vec::new() }
            {
                if whiteout.is_whiteout() {
                    self.drop_name(Place { dir: entry.inode, name }, whiteout, Scratch::Goes).await?;
                }
            }
        }
        // What the job has removed stays in the old folder too.
        let removed = self.write_back.collector().collect(root, true).await?;
        let mut updates = Vec::new();
        for (item, origin) in
            removed.iter().filter_map(|item| Some((item, item.inode.origin()?))).filter(|it| it.1.names.is_empty())
        {
            if item.inode.links > 0 {
                self.write_back.copy_up(item.id).await?;
            }
            updates.push((
                item.id,
                OriginUpdate::Saved {
                    attachment: origin.attachment,
                    gone: origin.saved.names.clone(),
                    state: SavedState::default(),
                },
            ));
        }
        let inside: std::collections::BTreeSet<_> =
            names.iter().map(|named| named.1.inode).filter(|id| kept.contains(id) || *id == root).collect();
        updates.extend(inside.into_iter().map(|id| (id, OriginUpdate::Rebind(attachment))));
        update_all(&self.namespace, updates).await.into_iter().try_for_each(|outcome| {
            outcome.map(drop).or_else(|error| if error == Error::Stale { Ok(()) } else { Err(error) })
        })?;
        self.source.forget_linked_files(root);
        source.origin_mut().into_iter().for_each(|origin| origin.unadopted = attachment.writable);
        self.namespace.update(root, Update::Origin(OriginUpdate::Attach(Box::new(source)))).await.map(drop)
    }
}
