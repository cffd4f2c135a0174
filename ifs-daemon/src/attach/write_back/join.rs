//! Telling whether a new file belongs with one that another job has made under the same name.
//!
//! Jobs that share a table each write its heading if they find none, and then append rows. They cannot see each other's
//! pools, so each finds none. If the later save replaced the earlier, rows would be lost that a plain folder keeps.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ifs_proto::{Attachment, Error, Inode, InodeId, Result, SharedInode};
use rustix::fs::OFlags;

use super::writer::Writer;
use crate::attach::global::{GlobalPath, call};

/// A job that meant to start the file anew looks the same, so the user is told.
pub const JOINED: &str = "another job made it too, with the same first lines, so it has the rows of both";
const MAX_HEADING_BYTES: u64 = 64 << 10;

/// For a file that is being saved for the first time, gives the length of what was not appended, if that may be a heading.
pub fn heading_bytes(inode: &Inode) -> Option<u64> {
    let origin = inode.origin().filter(|origin| origin.saved.stamp.is_none() && inode.layout().is_ok())?;
    let edits = &origin.saving.as_ref()?.edits;
    if !edits.overwrites {
        return Some(0);
    }
    let len = inode.size.saturating_sub(edits.appended_bytes);
    Some(len).filter(|len| (1..=MAX_HEADING_BYTES).contains(len) && origin.names.len() == 1)
}

impl Writer {
    /// Whether the first `len` bytes of the file are whole lines.
    pub async fn has_whole_lines(&self, id: InodeId, inode: &SharedInode, len: u64) -> Result<bool> {
        Ok(len == 0 || self.transfer.read_version(id, inode, len - 1..len).await? == b"\n"[..])
    }

    /// Whether `path` is a file that the user may add to, and begins with the inode's heading. Its last line may be
    /// unfinished, since another job may be appending, or an earlier attempt may have failed half-way.
    pub async fn can_join(
        &self,
        attachment: Attachment,
        id: InodeId,
        inode: &SharedInode,
        path: GlobalPath,
        heading_bytes: u64,
    ) -> Result<bool> {
        let heading = self.transfer.read_version(id, inode, 0..heading_bytes).await?;
        let has_rows = inode.size > heading_bytes;
        let compare = move || {
            let Some(found) = path.look()?.filter(|found| found.kind() == libc::S_IFREG) else { return Ok(false) };
            let file = match path.open(if heading.is_empty() { OFlags::WRONLY } else { OFlags::RDWR }, 0) {
                // Rows that the job has only appended must not replace the file, so their save fails and says why.
                Err(Error::Os(libc::EACCES | libc::EPERM)) => return Ok(heading.is_empty() && has_rows),
                file => File::from(file?),
            };
            if !heading.ends_with(b"\n") || found.stamp.size < heading_bytes {
                return Ok(heading.is_empty());
            }
            let mut start = vec![0; heading.len()];
            call(|| file.read_exact_at(&mut start, 0)).map(|()| start == heading)
        };
        self.global.run(attachment, compare).await
    }
}
