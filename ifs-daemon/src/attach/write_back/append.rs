//! Adding what the job appended to a file on the target, with `O_APPEND`, so that what other jobs append survives.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ifs_proto::{Attachment, Error, InodeId, Result, SharedInode};
use rustix::fs::OFlags;

use super::writer::{WRITE_BYTES, Writer, Written, finish_in_place, open_to_write};
use crate::attach::global::{GlobalPath, Info, call, call_writing, is_missing};

/// Up to this much is compared line by line, to tell whether an append has been made already.
const SEARCHED_BYTES: u64 = 64 << 20;
/// Of more, only this much at the end is compared.
const COMPARED_BYTES: u64 = 1 << 20;

/// How many bytes of `ours`, from the start, are in `tail` already, perhaps between other jobs' lines.
fn already_appended(ours: &[u8], tail: &[u8]) -> usize {
    let (mut theirs, mut done) = (tail.split_inclusive(|&byte| byte == b'\n'), 0);
    for line in ours.split_inclusive(|&byte| byte == b'\n') {
        // Only the last line of either can lack its end.
        let Some(found) = theirs.find(|found| found.starts_with(line) || line.starts_with(found)) else { break };
        done += line.len().min(found.len());
    }
    done
}

impl Writer {
    /// Appends what the inode has past its saved size or, if it has never been saved, past a heading of this length.
    pub async fn append(&self, id: InodeId, inode: &SharedInode, path: &GlobalPath, heading: u64) -> Result<Written> {
        let origin = inode.origin().ok_or(Error::Stale)?;
        let (attachment, changed) = (origin.attachment, origin.changed);
        let (mut at, saved_size) =
            origin.saved.stamp.map_or((heading, heading), |stamp| (origin.saved.size, stamp.size));
        if origin.saving.as_ref().is_some_and(|saving| saving.edits.in_doubt) {
            at += self.appended_before(attachment, id, inode, path, (at, saved_size)).await?;
        }
        let (opened, mode) = (path.clone(), inode.mode & 0o777);
        let open = move || match open_to_write(&opened, OFlags::APPEND) {
            // The file has been moved away, as a log is when it is rotated.
            Err(error) if is_missing(&error) => {
                Ok(opened.open(OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE, mode)?.into())
            }
            file => file,
        };
        let file: Arc<File> = Arc::new(self.global.run(attachment, open).await?);
        while at < inode.size {
            let mut bytes = self.transfer.read_version(id, inode, at..inode.size.min(at + WRITE_BYTES)).await?;
            // Another job's append may fall between two writes, so they are cut between lines.
            if let Some(end) = bytes.iter().rposition(|&byte| byte == b'\n').filter(|_| at + WRITE_BYTES < inode.size) {
                bytes.truncate(end + 1);
            }
            at += bytes.len() as u64;
            self.transfer.stats.global_written_bytes.add(bytes.len() as u64);
            let file = file.clone();
            self.global.run(attachment, move || call_writing(|| (&*file).write_all(&bytes))).await?;
        }
        let inode = inode.clone();
        let finish = move || {
            let is_alone = Info::of(&*file)?.stamp.size == inode.size;
            finish_in_place(Arc::into_inner(file).ok_or(Error::Invalid)?, &inode, changed, is_alone)
        };
        self.global.run(attachment, finish).await
    }

    /// How much of the inode, from `ours` on, an earlier attempt has put in the file, from `theirs` on.
    async fn appended_before(
        &self,
        attachment: Attachment,
        id: InodeId,
        inode: &SharedInode,
        path: &GlobalPath,
        (ours, theirs): (u64, u64),
    ) -> Result<u64> {
        let looked_at = path.clone();
        let size = self.global.run(attachment, move || looked_at.look()).await?.map_or(0, |found| found.stamp.size);
        let (pending, grown) = (inode.size.saturating_sub(ours), size.saturating_sub(theirs));
        if pending.min(grown) == 0 {
            return Ok(0);
        }
        if pending.max(grown) > SEARCHED_BYTES {
            let len = pending.min(grown);
            return Ok(if self.ends_alike(attachment, id, inode, path, (ours + len, theirs + len), len).await? {
                len
            } else {
                0
            });
        }
        let tail = self.read_target(attachment, path, theirs, grown).await?;
        Ok(already_appended(&self.transfer.read_version(id, inode, ours..inode.size).await?, &tail) as u64)
    }

    /// Whether the `len` bytes before `ours` in the inode end as those before `theirs` in the file do.
    pub async fn ends_alike(
        &self,
        attachment: Attachment,
        id: InodeId,
        inode: &SharedInode,
        path: &GlobalPath,
        (ours, theirs): (u64, u64),
        len: u64,
    ) -> Result<bool> {
        let len = len.min(COMPARED_BYTES);
        Ok(self.read_target(attachment, path, theirs - len, len).await?
            == self.transfer.read_version(id, inode, ours - len..ours).await?)
    }

    async fn read_target(&self, attachment: Attachment, path: &GlobalPath, offset: u64, len: u64) -> Result<Vec<u8>> {
        let path = path.clone();
        let read = move || {
            let (file, mut bytes) = (File::from(path.open(OFlags::RDONLY, 0)?), vec![0; len as usize]);
            call(|| file.read_exact_at(&mut bytes, offset)).map(|()| bytes)
        };
        self.global.run(attachment, read).await
    }
}

#[cfg(test)]
mod tests {
    use super::already_appended;

    #[test]
    fn lines_are_found_between_those_of_other_jobs() {
        for (tail, done) in [
            ("", 0),
            ("x\n", 0),
            ("11\n", 0),
            ("1\n", 2),
            ("x\n1\ny\n22\nz\n", 5),
            ("x\n1\n2", 3),
            ("1\n22\n3and more\n", 6),
        ] {
            assert_eq!(already_appended(b"1\n22\n3", tail.as_bytes()), done, "{tail:?}");
        }
    }
}
