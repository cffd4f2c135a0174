//! The border with the global file system: folders of it that are attached to the pool, to be read or written back to.
//!
//! Its metadata server is the scarce thing, so calls are few, and overlap. From the bottom up: `global` makes the calls,
//! `links` and `source` read, `write_back` saves, and the rest attaches, refreshes and detaches whole folders.

mod dropping;
mod global;
mod links;
mod refresh;
mod roots;
mod source;
mod write_back;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_proto::control::Unsaved;
use ifs_proto::messages::{ImportName, ListSource};
use ifs_proto::{Error, Inode, InodeId, Result, Rules, SharedInode, rpc};
use rustix::fs::{Access, AtFlags, CWD};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::Config;
use crate::cluster::Cluster;
use crate::config::Attached;
use crate::namespace::{KERNEL_TTL, Namespace};
use crate::runtime::clock::sleep;
use crate::transfer::{FetchPath, Transfer};
use crate::vfs::{AttachedFolders, Vfs};
use global::{Global, call};
use links::Links;
use source::Source;
use write_back::{Scope, WriteBack};

rpc! {
    /// For the node that serves the root, which runs one job at a time.
    Work { root: InodeId, job: Job } -> Vec<Unsaved>;
    /// The roots of attachments that the receiver serves.
    FindRoots {} -> Vec<InodeId>;
    /// For the node that serves the pool's root. Answered once the restored pool's attached folders are up to date.
    Resume {} -> ();
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    Refresh(InodeId),
    Detach,
    SetRules(Rules),
    /// The inode stands for the new folder.
    Rebind(Box<Inode>),
}

pub struct Attachments {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    global: Arc<Global>,
    links: Arc<Links>,
    source: Arc<Source>,
    write_back: Arc<WriteBack>,
    /// What the command line attaches.
    wanted: Vec<Attached>,
    resumed: OnceCell<Result<()>>,
}

impl Attachments {
    pub fn start(config: &Config, transfer: Arc<Transfer>, vfs: Arc<Vfs>) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let global = Global::start(namespace.clone(), transfer.stats.clone(), config);
        let (links, source) =
            (Links::new(namespace.clone(), global.clone()), Source::start(transfer.clone(), global.clone()));
        let delay = config.write_back_delay;
        let write_back =
            WriteBack::start(transfer.clone(), vfs.clone(), global.clone(), source.clone(), links.clone(), delay);
        let (wanted, resumed) = (config.attachments.clone(), OnceCell::new());
        let this = Arc::new(Self { cluster, namespace, transfer, global, links, source, write_back, wanted, resumed });
        this.cluster.on(&this, |this, _, Work { root, job }| async move { this.work(root, job).await });
        this.cluster.on(&this, |this, _, FindRoots {}| async move {
            Ok(this.transfer.scan(|inode, _| inode.is_attachment_root()).await.into_iter().map(|root| root.0).collect())
        });
        this.cluster.on(&this, |this, _, Resume {}| async move {
            this.resumed.get_or_init(|| this.resume_all(&this.wanted)).await.clone()
        });
        this.cluster.on(&this, |this, _, ImportName { dir, name }| async move {
            this.with_saved_rights(dir, || this.source.import_name(dir, name.clone())).await
        });
        this.cluster.on(&this, |this, _, list: ListSource| async move {
            this.with_saved_rights(list.dir, || this.source.list(list.clone())).await
        });
        vfs.set_attached(Arc::downgrade(&this) as _);
        this
    }

    /// Call it once the pool serves files, and before mounting. `was_restored` says that this node has helped to load it.
    pub async fn begin(&self, was_restored: bool) -> Result<()> {
        if was_restored {
            self.namespace.slots.call(InodeId::ROOT.slot(), &Resume {}).await?;
        }
        self.write_back.begin();
        Ok(())
    }

    /// Flushes the attachments that hold or lie below `inodes`; all, if none is given.
    pub async fn flush(&self, inodes: &[InodeId], within: Option<Duration>) -> Result<Vec<Unsaved>> {
        self.write_back.flush(inodes, within).await
    }

    pub async fn refresh(&self, id: InodeId) -> Result<()> {
        let inode = self.namespace.inode(id).await?;
        let attachment = inode.attachment().ok_or_else(|| Error::failed("not in an attached folder"))?;
        let outcome = self.order(attachment.root, Job::Refresh(id)).await;
        if inode.is_dir() && !attachment.writable {
            // Kernels remember missing names there, and are not told of the new ones.
            sleep(KERNEL_TTL).await;
        }
        outcome.map(drop)
    }

    pub async fn detach(&self, root: InodeId) -> Result<Vec<Unsaved>> {
        self.order(root, Job::Detach).await
    }

    async fn order(&self, root: InodeId, job: Job) -> Result<Vec<Unsaved>> {
        let work = Work { root, job };
        self.cluster.with_stable_ring(|_| self.namespace.slots.call(root.slot(), &work)).await
    }

    async fn work(&self, root: InodeId, job: Job) -> Result<Vec<Unsaved>> {
        let turn = self.write_back.turn(root).await?;
        let attachment = self.namespace.inode(root).await?.attachment().filter(|attachment| attachment.root == root);
        let writable = attachment.ok_or_else(|| Error::failed("no folder is attached there"))?.writable;
        match job {
            Job::Refresh(id) => {
                let inode = self.namespace.inode(id).await?;
                if writable && (inode.is_dir() || inode.is_unsaved()) {
                    self.write_back.save(&turn, Scope::Closed).await?;
                }
                self.refresh_tree(&turn, id).await.map(|()| Vec::new())
            }
            Job::Detach => {
                let unsaved = if writable { self.write_back.save(&turn, Scope::All).await? } else { Vec::new() };
                if !unsaved.is_empty() {
                    return Ok(unsaved);
                }
                self.source.forget_linked_files(root);
                self.remove_tree(root).await.map(|()| self.write_back.forget(&turn))
            }
            Job::SetRules(rules) => self.write_back.set_rules(&turn, rules).await.map(|()| Vec::new()),
            Job::Rebind(source) => self.rebind(&turn, *source).await.map(|()| Vec::new()),
        }
    }

    /// The job may have given itself the right to read something, by a `chmod` that the target has not got yet.
    async fn with_saved_rights<T, F: Future<Output = Result<T>>>(
        &self,
        id: InodeId,
        read: impl Fn() -> F,
    ) -> Result<T> {
        let outcome = read().await;
        if !matches!(outcome, Err(Error::Os(libc::EACCES))) {
            return outcome;
        }
        match self.namespace.inode(id).await?.attachment().filter(|attachment| attachment.writable) {
            Some(attachment) => self.write_back.order(attachment.root, Scope::Closed, None).await?,
            None => return outcome,
        };
        read().await
    }

    /// Fetches the file's first bytes, which are about to be read anyway, and so finds out whether it has changed.
    async fn check_source(&self, id: InodeId, inode: SharedInode) -> Result<SharedInode> {
        self.source.read_ahead(id, &inode);
        let is_second_try = self.source.take_replaced(&inode);
        if !self.has_changed(id, &inode).await? {
            return Ok(inode);
        }
        // Linux tries an open only twice, and another job may be adding to the file all the time.
        if is_second_try && self.source.recheck(id, &inode, true).await.is_ok() {
            let now = self.namespace.fresh_inode(id).await?;
            return self.has_changed(id, &now).await.map(|_| now);
        }
        let _ = self.refresh(id).await;
        match self.namespace.fresh_inode(id).await {
            Ok(now) if now.links >= inode.links => Ok(now),
            replaced => {
                self.source.note_replaced(&inode);
                replaced.and(Err(Error::Stale))
            }
        }
    }

    async fn has_changed(&self, id: InodeId, inode: &SharedInode) -> Result<bool> {
        let start = inode.layout()?.extents.iter().next().map_or(0, |extent| extent.offset);
        let Some((chunk, _)) = self.transfer.missing(id, inode, start..start + 1).find(|chunk| chunk.1.is_source())
        else {
            return Ok(false);
        };
        match self.with_saved_rights(id, || self.transfer.chunk(inode, chunk, FetchPath::Tree)).await {
            Err(denied @ Error::Os(libc::EACCES)) => Err(denied),
            // Other failures show when the bytes are read.
            fetched => Ok(fetched.is_err_and(|error| error == Error::SourceChanged)),
        }
    }
}

impl AttachedFolders for Attachments {
    fn allows<'a>(&'a self, inode: &'a Inode, wanted: u32) -> BoxFuture<'a, bool> {
        let ask = async move {
            let (path, attachment) = (self.global.locate(inode).await?.path, inode.attachment().ok_or(Error::Stale)?);
            let access = move || {
                let (pinned, _) = path.pin()?;
                call(|| rustix::fs::accessat(CWD, &*pinned, Access::from_bits_truncate(wanted), AtFlags::empty()))
            };
            self.global.run(attachment, access).await
        };
        ask.map(|allowed| allowed.is_ok()).boxed()
    }

    fn before_reading(self: Arc<Self>, id: InodeId, inode: SharedInode) -> BoxFuture<'static, Result<SharedInode>> {
        async move { self.check_source(id, inode).await }.boxed()
    }

    fn link_text<'a>(&'a self, link: &'a Inode, text: &'a [u8]) -> BoxFuture<'a, Result<Box<[u8]>>> {
        async move { Ok(self.links.text_in_mount(link).await?.unwrap_or_else(|| text.into())) }.boxed()
    }

    fn save_for_room(&self) -> BoxFuture<'_, Result<u64>> {
        self.write_back.save_for_room().boxed()
    }
}
