//! Packs trees into a tar. Members keep their order, while a bounded number of files are fetched ahead of the writer.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use anyhow::{Context, Result, ensure};
use ifs_launch::{pool_paths, terminal};
use parking_lot::Mutex;
use tar::{EntryType, Header, HeaderMode};
use walkdir::WalkDir;

/// This much of a file is fetched ahead. The rest streams under the daemon's own read-ahead.
const HEAD_BYTES: u64 = 2 << 20;

/// A file's device and inode number.
pub type FileId = (u64, u64);

struct Member {
    path: PathBuf,
    info: Metadata,
    head: Vec<u8>,
    rest: Option<File>,
}

type Order = (PathBuf, SyncSender<Result<Member>>);

/// Writes a tar of `roots` to `sink`. Files in `skip` are left out, so that an archive never holds itself. `progress`
/// gets each member's size.
pub fn pack(roots: &[PathBuf], skip: &[FileId], jobs: usize, sink: impl Write, progress: impl Fn(u64)) -> Result<()> {
    let (orders, queue) = mpsc::channel::<Order>();
    let queue = Mutex::new(queue);
    let (tickets, in_order) = mpsc::sync_channel(2 * jobs);
    thread::scope(|scope| {
        scope.spawn(move || walk(roots, &orders, &tickets));
        for _ in 0..jobs {
            scope.spawn(|| {
                let next = || queue.lock().recv();
                while let Ok((path, answer)) = next() {
                    let _ = answer.send(fetch(&path).with_context(|| format!("cannot read {path:?}")));
                }
            });
        }
        let mut writer = Writer { tar: tar::Builder::new(sink), linked: HashMap::new() };
        for ticket in in_order {
            let member = ticket.recv()??;
            if !skip.contains(&(member.info.dev(), member.info.ino())) {
                progress(member.info.len());
                let path = member.path.clone();
                writer.append(member).with_context(|| format!("cannot pack {path:?}"))?;
            }
        }
        Ok(writer.tar.into_inner()?.flush()?)
    })
}

fn walk(roots: &[PathBuf], orders: &mpsc::Sender<Order>, tickets: &SyncSender<Receiver<Result<Member>>>) {
    for entry in roots.iter().flat_map(|root| WalkDir::new(root).follow_root_links(false).sort_by_file_name()) {
        let (answer, ticket) = mpsc::sync_channel(1);
        if tickets.send(ticket).is_err() {
            return;
        }
        match entry {
            Ok(entry) => _ = orders.send((entry.into_path(), answer)),
            Err(error) => _ = answer.send(Err(pool_paths::walk_error(error))),
        }
    }
}

fn fetch(path: &Path) -> io::Result<Member> {
    let mut member = Member { path: path.into(), info: path.symlink_metadata()?, head: Vec::new(), rest: None };
    if member.info.is_file() {
        let file = File::open(path)?;
        member.info = file.metadata()?;
        let wanted = member.info.len().min(HEAD_BYTES);
        member.head.reserve_exact(wanted as usize);
        (&file).take(wanted).read_to_end(&mut member.head)?;
        member.rest = (member.info.len() > HEAD_BYTES).then_some(file);
    }
    Ok(member)
}

struct Writer<W: Write> {
    tar: tar::Builder<W>,
    /// The first name of each file that has several.
    linked: HashMap<FileId, Vec<u8>>,
}

impl<W: Write> Writer<W> {
    fn append(&mut self, Member { path, info, head, rest }: Member) -> Result<()> {
        if info.file_type().is_socket() {
            terminal::note(format_args!("{path:?} is a socket, and is left out"));
            return Ok(());
        }
        let name = member_name(path.as_os_str().as_bytes(), info.is_dir());
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(&info, HeaderMode::Complete);
        header.set_mode(info.mode() & 0o7777);
        header.set_device_major(rustix::fs::major(info.rdev()))?;
        header.set_device_minor(rustix::fs::minor(info.rdev()))?;
        let mut link = Vec::new();
        if info.is_symlink() {
            link = fs::read_link(&path)?.as_os_str().as_bytes().into();
        } else if !info.is_dir() && info.nlink() > 1 {
            match self.linked.entry((info.dev(), info.ino())) {
                Entry::Vacant(first) => _ = first.insert(name.clone()),
                Entry::Occupied(first) => {
                    link.clone_from(first.get());
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                }
            }
        }
        self.set_text(&mut header.as_old_mut().linkname, &link, EntryType::GNULongLink)?;
        self.set_text(&mut header.as_old_mut().name, &name, EntryType::GNULongName)?;
        header.set_cksum();
        let rest: Box<dyn Read> = match rest {
            Some(file) => Box::new(io::BufReader::with_capacity(1 << 20, file)),
            None => Box::new(io::empty()),
        };
        let mut data = head.chain(rest).take(header.entry_size()?);
        self.tar.append(&header, &mut data)?;
        ensure!(data.limit() == 0, "it shrank while it was read");
        Ok(())
    }

    /// Sets a name or link in a header. The tar crate's own setters would tidy it, where `tar -c` keeps it as written.
    fn set_text(&mut self, field: &mut [u8; 100], text: &[u8], long_kind: EntryType) -> io::Result<()> {
        field.iter_mut().zip(text).for_each(|(place, &byte)| *place = byte);
        if text.len() <= field.len() {
            return Ok(());
        }
        let mut long = Header::new_gnu();
        long.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
        long.set_entry_type(long_kind);
        long.set_mode(0o644);
        long.set_uid(0);
        long.set_gid(0);
        long.set_size(text.len() as u64 + 1);
        long.set_cksum();
        self.tar.append(&long, text.chain(&[0][..]))
    }
}

/// Names a member as GNU tar does: with nothing up to the last `..`, no leading slash, and a slash after a directory.
fn member_name(path: &[u8], is_dir: bool) -> Vec<u8> {
    let steps: Vec<_> = path.split(|&byte| byte == b'/').collect();
    let safe = steps.rsplit(|step| *step == b"..").next().unwrap_or_default();
    let start = safe.iter().take_while(|step| step.is_empty()).count();
    let end = safe.iter().rposition(|step| !step.is_empty()).map_or(start, |last| last + 1);
    let mut name = if start == end { b".".to_vec() } else { safe[start..end].join(&b'/') };
    name.extend(is_dir.then_some(b'/'));
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_members_as_tar_does() {
        let cases =
            [("./a", "./a/"), ("//x/y//", "x/y/"), ("../../a", "a/"), ("a/../b", "b/"), ("..", "./"), ("/", "./")];
        for (path, name) in cases {
            assert_eq!(member_name(path.as_bytes(), true), name.as_bytes(), "{path}");
        }
    }
}
