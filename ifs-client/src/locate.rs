//! From paths to the nodes that hold their bytes. The kernel resolves the paths; the daemon is asked by inode.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{panic, thread};

use walkdir::WalkDir;

use crate::wire::{self, Command, MAX_INODES};
use crate::{Client, Error, Result};

/// A lookup may cross the network, so long lists are looked up side by side.
const LOOKUP_THREADS: usize = 8;
const MIN_PATHS_PER_THREAD: usize = 64;

/// Where a file's bytes are; for a directory, those of all files below it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// In bytes.
    pub size: u64,
    /// Bytes by node name, copies included. Nodes without bytes are left out, so a file outside the pool has none.
    pub nodes: BTreeMap<String, u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct File {
    device: u64,
    inode: u64,
    size: u64,
}

impl Client {
    /// Finds the bytes of each path, in the order asked; `None` for one that does not exist.
    ///
    /// Symbolic links are followed, inside directories too. One call with many paths is much quicker than many calls.
    pub fn locate(&mut self, paths: &[impl AsRef<Path>]) -> Result<Vec<Option<Location>>> {
        let trees = look_up(&paths.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        let trees = trees.into_iter().collect::<Result<Vec<_>>>()?;
        let inodes = self.inodes_of(trees.iter().flatten().flatten())?;
        let mut held = HashMap::with_capacity(inodes.len());
        for batch in inodes.chunks(MAX_INODES) {
            let found: Vec<Option<wire::Location>> = self.query(&Command::Locate { inodes: batch })?;
            held.extend(batch.iter().zip(found).filter_map(|(&inode, found)| Some((inode, found?))));
        }
        trees.iter().map(|tree| tree.as_deref().map(|files| self.add_up(files, &held)).transpose()).collect()
    }

    /// The inodes of the pool's regular files at or below `paths`. Paths that cannot be examined are left out.
    #[doc(hidden)]
    pub fn inodes_at(&mut self, paths: &[impl AsRef<Path>]) -> Result<Vec<u64>> {
        let trees = look_up(&paths.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        self.inodes_of(trees.iter().flatten().flatten().flatten())
    }

    fn inodes_of<'a>(&mut self, files: impl Iterator<Item = &'a File>) -> Result<Vec<u64>> {
        let mut inodes = Vec::new();
        for file in files {
            if self.holds_device(file.device)? {
                inodes.push(file.inode);
            }
        }
        inodes.sort_unstable();
        inodes.dedup();
        Ok(inodes)
    }

    fn add_up(&mut self, files: &[File], held: &HashMap<u64, wire::Location>) -> Result<Location> {
        let mut sum = Location::default();
        for file in files {
            sum.size = sum.size.saturating_add(file.size);
            let found = if self.holds_device(file.device)? { held.get(&file.inode) } else { None };
            for (node, &bytes) in found.iter().flat_map(|found| &found.nodes).filter(|(_, bytes)| **bytes > 0) {
                *sum.nodes.entry(node.clone()).or_default() += bytes;
            }
        }
        Ok(sum)
    }
}

fn look_up(paths: &[&Path]) -> Vec<Result<Option<Vec<File>>>> {
    let each = |part: &[&Path]| part.iter().map(|path| files_at(path)).collect::<Vec<_>>();
    let share = paths.len().div_ceil(LOOKUP_THREADS).max(MIN_PATHS_PER_THREAD);
    if paths.len() <= share {
        return each(paths);
    }
    thread::scope(|scope| {
        let workers: Vec<_> = paths.chunks(share).map(|part| scope.spawn(move || each(part))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap_or_else(|bug| panic::resume_unwind(bug))).collect()
    })
}

/// The distinct regular files at or below `path`.
fn files_at(path: &Path) -> Result<Option<Vec<File>>> {
    let file = |info: std::fs::Metadata| File { device: info.dev(), inode: info.ino(), size: info.len() };
    match path.metadata() {
        Ok(info) if info.is_file() => return Ok(Some(vec![file(info)])),
        Ok(_) => (),
        Err(cause) if is_missing(&cause) => return Ok(None),
        Err(cause) => return Err(Error::File { path: path.to_owned(), cause }),
    }
    let mut files = Vec::new();
    for info in WalkDir::new(path).follow_links(true).into_iter().map(|entry| entry?.metadata()) {
        match info {
            Ok(info) => files.extend(info.is_file().then(|| file(info))),
            Err(error) if error.io_error().is_none_or(is_missing) => (),
            Err(error) => return Err(Error::File { path: error.path().unwrap_or(path).into(), cause: error.into() }),
        }
    }
    files.sort_unstable();
    files.dedup();
    Ok(Some(files))
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        || error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error())
}
