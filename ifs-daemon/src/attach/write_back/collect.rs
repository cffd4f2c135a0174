//! Finding an attachment's unsaved inodes, which lie with their owners all over the pool.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use ifs_proto::{Change, Inode, InodeId, NodeId, Result, ScratchCopy, SharedInode, rpc};
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::namespace::{KernelView, Namespace};
use crate::runtime::clock::{Instant, sleep};
use crate::transfer::Transfer;
use crate::vfs::Vfs;

const PAGE_BYTES: usize = 4 << 20;
/// The kernel tells of a file's last close only after that has returned.
const CLOSE_LAG: Duration = Duration::from_secs(1);

rpc! {
    /// A page of the unsaved inodes that the receiver serves; `displaced` asks only for those with a name to give up.
    Collect { root: InodeId, from: InodeId, displaced: bool } -> Vec<Collected>;
    /// Those of the inodes that are open on the receiver.
    FindOpen { inodes: Vec<InodeId> } -> Vec<InodeId>;
    /// The scratch that the receiver serves and that has one of these anchors.
    FindAnchored { anchors: BTreeSet<InodeId> } -> Vec<(InodeId, ScratchCopy)>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collected {
    pub id: InodeId,
    pub inode: SharedInode,
    /// Some node may have it open.
    pub in_use: bool,
}

pub struct Collector {
    cluster: Arc<Cluster>,
    namespace: Arc<Namespace>,
    transfer: Arc<Transfer>,
    vfs: Arc<Vfs>,
}

impl Collector {
    pub fn start(transfer: Arc<Transfer>, vfs: Arc<Vfs>) -> Arc<Self> {
        let (cluster, namespace) = (transfer.cluster.clone(), transfer.namespace.clone());
        let this = Arc::new(Self { cluster, namespace, transfer, vfs });
        this.cluster.on(&this, |this, _, FindAnchored { anchors }| async move {
            let copy = |inode: &Inode| {
                inode.origin()?.scratch_copy.as_deref().filter(|it| anchors.contains(&it.anchor)).cloned()
            };
            let found = this.transfer.scan(|inode, _| copy(inode).is_some()).await;
            Ok(found.into_iter().filter_map(|(id, inode)| Some((id, copy(&inode)?))).collect())
        });
        this.cluster.on(&this, |this, _, collect| async move { this.page(collect).await });
        this.cluster.on(&this, |this, _, FindOpen { mut inodes }| async move {
            inodes.retain(|&id| this.vfs.is_open_or_special(id));
            Ok(inodes)
        });
        this
    }

    pub fn is_being_written(&self, inode: &Inode) -> bool {
        inode
            .origin()
            .is_some_and(|origin| origin.writers.iter().any(|&node| self.cluster.routing().view.is_live(node)))
    }

    /// Whether the file is open for writing, and not just waiting for the kernel to report its last close.
    pub async fn stays_open(&self, id: InodeId) -> Result<bool> {
        let begun = Instant::now();
        while self.is_being_written(&*self.namespace.inode(id).await?) {
            if begun.elapsed() > CLOSE_LAG {
                return Ok(true);
            }
            sleep(CLOSE_LAG / 50).await;
        }
        Ok(false)
    }

    pub async fn find_open(&self, inodes: Vec<InodeId>) -> Result<Vec<InodeId>> {
        if inodes.is_empty() {
            return Ok(inodes);
        }
        let request = FindOpen { inodes };
        Ok(self.cluster.with_stable_ring(|_| self.cluster.ask_all(&request)).await?.concat())
    }

    pub async fn find_anchored(&self, anchors: BTreeSet<InodeId>) -> Result<Vec<(InodeId, ScratchCopy)>> {
        let request = FindAnchored { anchors };
        Ok(self.cluster.with_stable_ring(|_| self.cluster.ask_all(&request)).await?.concat())
    }

    async fn page(&self, Collect { root, from, displaced }: Collect) -> Result<Vec<Collected>> {
        self.namespace.owner.wait_for_intents().await?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        {
            let state = self.namespace.slots.lock();
            let served = state.table.unsaved.range(from..).filter(|id| state.routing.serves(id.slot()));
            for (&id, inode) in served.filter_map(|id| state.table.inodes.get_key_value(id)) {
                let Some(origin) = inode.origin().filter(|origin| origin.attachment.root == root) else { continue };
                if !displaced || origin.stale_names().next().is_some() {
                    bytes += 256 + Change::Inode(id, Some(inode.clone())).weight();
                    page.push(Collected { id, inode: inode.clone(), in_use: self.namespace.owner.in_use_anywhere(id) });
                }
                if bytes > PAGE_BYTES {
                    break;
                }
            }
        }
        self.namespace.slots.wait_for_backup().await?;
        Ok(page)
    }

    pub async fn collect(&self, root: InodeId, displaced: bool) -> Result<Vec<Collected>> {
        let pages = self.cluster.with_stable_ring(|routing| {
            let members = routing.view.live().map(|member| self.collect_from(member.id, root, displaced));
            try_join_all(members.collect::<Vec<_>>())
        });
        Ok(pages.await?.concat())
    }

    async fn collect_from(&self, node: NodeId, root: InodeId, displaced: bool) -> Result<Vec<Collected>> {
        let mut all: Vec<Collected> = Vec::new();
        loop {
            let from = all.last().map_or(InodeId(0), |last| InodeId(last.id.0 + 1));
            let page = self.cluster.call(node, &Collect { root, from, displaced }).await?;
            if page.is_empty() {
                return Ok(all);
            }
            all.extend(page);
        }
    }
}
