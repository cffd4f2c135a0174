//! Writing one file to a temporary name in the target, on a node that holds its bytes.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use ifs_proto::{Error, Inode, InodeId, NodeId, Result, Routing, SavedState, SharedInode, rpc};

use super::{WriteBack, target};
use crate::transfer::{Anchored, Cursor};

const WRITE_BYTES: u64 = 4 << 20;

rpc! {
    /// The reply has no names yet.
    Stage { root: InodeId, inode: InodeId, path: OsString } -> SavedState;
}

/// The node with most of the file's bytes.
pub fn best_writer(inode: &Inode, routing: &Routing) -> NodeId {
    let mut bytes = std::collections::BTreeMap::<NodeId, u64>::new();
    for segment in inode.layout().into_iter().flat_map(|layout| &layout.segments) {
        segment
            .holders
            .iter()
            .filter_map(|&store| routing.holder(store))
            .for_each(|member| *bytes.entry(member.id).or_default() += segment.len);
    }
    bytes.into_iter().max_by_key(|held| held.1).map_or(routing.me, |held| held.0)
}

impl WriteBack {
    pub(super) async fn stage(&self, from: NodeId, Stage { root, inode: id, path }: Stage) -> Result<SavedState> {
        // The file that this one replaces may be where some of its bytes come from.
        let inode = self.copy_up(id).await?;
        let path = self.transfer.anchor(root, path.into()).await?;
        // A node that has taken the attachment over uses the same temporary name.
        self.cluster.leased().await?;
        if self.cluster.routing().server(root.slot()) != Some(from) {
            return Err(Error::NotMine);
        }
        let staged = self.write(root, id, &inode, path.clone()).await;
        if staged.is_err() {
            self.transfer.lane(root).run(move || target::remove_file(&path)).await.ok();
        }
        staged
    }

    /// Returns once the inode no longer needs the target's copy, even if this node dies.
    pub(super) async fn copy_up(&self, id: InodeId) -> Result<SharedInode> {
        let inode = self.transfer.copy_up(id, self.namespace.fresh_inode(id).await?).await?;
        self.namespace.slots.backed_up().await.map(|()| inode)
    }

    async fn write(&self, root: InodeId, id: InodeId, inode: &SharedInode, path: Anchored) -> Result<SavedState> {
        let (made, template) = (path.clone(), inode.clone());
        let file = self.transfer.lane(root).run(move || target::create(&made, &template)).await?.map(Arc::new);
        if let Some(file) = &file {
            self.copy_bytes(root, id, inode, file).await?;
        }
        let inode = inode.clone();
        let finish = move || {
            if let Some(file) = file {
                // Some file systems move the time when they flush, so the bytes go first.
                file.set_len(inode.size).and_then(|()| file.sync_all())?;
                // Another attempt may have begun the file again.
                if target::look(&path)?.map(|(stamp, _)| stamp.inode) != Some(file.metadata()?.ino()) {
                    return Err(Error::Conflict);
                }
            }
            let stamp = Some(target::set_attributes(&path, &inode, inode.mtime)?);
            Ok(SavedState { names: Vec::new(), stamp, version: inode.version, ctime: inode.ctime })
        };
        self.transfer.lane(root).run(finish).await
    }

    async fn copy_bytes(&self, root: InodeId, id: InodeId, inode: &SharedInode, file: &Arc<File>) -> Result<()> {
        let (layout, mut cursor, mut offset) = (inode.layout()?, Cursor::default(), 0);
        while let Some(start) = layout.slice(offset..u64::MAX).next().map(|extent| extent.offset) {
            offset = layout.slice(start..start + WRITE_BYTES).last().map_or(start, |extent| extent.end());
            let (range, mut pieces, file) = (start..offset, Vec::new(), file.clone());
            self.transfer.read(id, inode, range.clone(), &cursor.advance(&range), &mut pieces).await?;
            self.transfer.lane(root).run(move || Ok(file.write_all_at(&pieces.concat(), start)?)).await?;
        }
        // A read that meets freed bytes goes on with the newer file, and the target must not get a mix of the two.
        let now = self.namespace.fresh_inode(id).await?;
        let intact =
            layout.segments.iter().all(|segment| now.layout().is_ok_and(|now| now.segment(segment.id).is_some()));
        if now.version == inode.version || intact { Ok(()) } else { Err(Error::Conflict) }
    }
}
