//! Saving a copy of a file or tree that stays in the pool, in the place of a symbolic link that leads to it.

use ifs_proto::{Changed, Error, InodeId, Result, SharedInode};

use super::attributes::Setter;
use super::save::Save;
use super::target;
use super::writer::{Job, Method, Writer, Written};
use crate::attach::global::GlobalPath;
use crate::attach::links::tree_below;

impl Writer {
    pub(super) async fn stage_copy(&self, save: &Save, goal: InodeId) -> Result<Written> {
        self.discard(save).await?;
        let staged = self.copy_tree(save, goal).await;
        if staged.is_err() {
            self.discard(save).await?;
        }
        staged
    }

    async fn copy_tree(&self, save: &Save, goal: InodeId) -> Result<Written> {
        let tree = tree_below(&self.transfer.namespace, goal).await?;
        let (mut paths, mut last) = (Vec::<GlobalPath>::new(), None);
        for member in &tree {
            let path =
                member.place.as_ref().map_or_else(|| save.temporary(), |(parent, name)| paths[*parent].join(name));
            paths.push(path.clone());
            if member.inode.is_dir() {
                let mode = member.inode.mode;
                self.global.run(save.attachment, move || target::make_directory(&path, mode)).await?;
            } else {
                let method = Method::Create { directory: None, inherits: false, sync: true };
                let (id, inode, path, changed) =
                    (member.id, member.inode.clone(), path.plain().into(), Changed::default());
                let job = Job { attachment: save.attachment, id, inode, path, changed, method };
                last = Some(self.write(job, save.interruptions).await?);
            }
        }
        // A directory's time is set after all in it has been made, and so the top's comes last.
        for (member, path) in tree.iter().zip(paths).rev().filter(|(member, _)| member.inode.is_dir()) {
            let inode = member.inode.clone();
            last = Some(self.global.run(save.attachment, move || finish_directory(&path, &inode)).await?);
        }
        let mut written = last.ok_or(Error::Stale)?;
        written.notes.push("it is a link to something that stays in the pool, so a copy of that was saved".into());
        Ok(written)
    }
}

fn finish_directory(path: &GlobalPath, inode: &SharedInode) -> Result<Written> {
    let (pinned, found) = path.pin()?;
    let mut setter = Setter::new(&pinned, found, inode);
    setter.set_times(Some(inode.atime), inode.mtime)?;
    target::sync_directory(path)?;
    Ok(Written { stamp: path.look()?.ok_or(Error::Conflict)?.stamp, notes: setter.notes })
}
