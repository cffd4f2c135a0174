//! Random operations, applied to a pool and to the reference: a folder on the local file system.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use ifs_daemon::vfs::{Position, RenameMode};
use ifs_proto::{Attributes, Error, Result};
use rustix::fs::{CWD, RenameFlags};

use crate::harness::{Daemon, noise};

/// Leads nowhere, so that neither side follows it.
const LINK_TARGET: &str = "no/where";

#[derive(Debug)]
enum Operation {
    Mkdir,
    Symlink,
    Remove { is_dir: bool },
    Link { to: PathBuf },
    Rename { to: PathBuf, flags: RenameFlags },
    Edit { flags: i32, edits: Vec<Edit> },
    Read,
}

#[derive(Debug)]
enum Edit {
    Write { offset: u64, len: usize, seed: u64 },
    Truncate(u64),
    Punch { offset: u64, len: u64 },
    Chmod(u32),
}

#[derive(Debug, PartialEq)]
pub struct Item {
    mode: u32,
    /// Of all but directories.
    pub links: u64,
    len: usize,
    sum: blake3::Hash,
}

pub type Tree = BTreeMap<PathBuf, Item>;

fn item(mode: u32, links: u64, bytes: &[u8]) -> Item {
    let links = if mode & libc::S_IFMT == libc::S_IFDIR { 0 } else { links };
    Item { mode, links, len: bytes.len(), sum: blake3::hash(bytes) }
}

/// Relative to `top`, parents first.
fn paths_below(top: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(top).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            paths.extend(paths_below(&entry.path()).into_iter().map(|below| name.join(below)));
        }
        paths.push(name);
    }
    paths.sort();
    paths
}

pub fn local_tree(top: &Path) -> Tree {
    let look = |path: PathBuf| {
        let info = fs::symlink_metadata(top.join(&path)).unwrap();
        let bytes = if info.is_file() { fs::read(top.join(&path)).unwrap() } else { Vec::new() };
        (path, item(info.mode(), info.nlink(), &bytes))
    };
    paths_below(top).into_iter().map(look).collect()
}

pub fn pool_tree(node: &Daemon, top: &Path) -> Tree {
    let (mut tree, mut dirs) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop() {
        for path in node.list(top.join(&dir)).unwrap().into_iter().map(|name| dir.join(name)) {
            let attr = node.stat(top.join(&path)).unwrap();
            let bytes =
                if attr.mode & libc::S_IFMT == libc::S_IFREG { node.read(top.join(&path)) } else { Ok(Vec::new()) };
            let bytes = bytes.unwrap_or_else(|error| panic!("{path:?}: {error}"));
            dirs.extend((attr.mode & libc::S_IFMT == libc::S_IFDIR).then(|| path.clone()));
            tree.insert(path, item(attr.mode, attr.links.into(), &bytes));
        }
    }
    tree
}

#[track_caller]
pub fn assert_same(found: &Tree, wanted: &Tree) {
    for path in found.keys().chain(wanted.keys()) {
        assert_eq!(found.get(path), wanted.get(path), "{path:?} differs from the reference");
    }
}

pub struct Model {
    pub random: Rng,
    pub reference: PathBuf,
    /// The directories to work below, which exist on both sides.
    tops: Vec<PathBuf>,
}

impl Model {
    pub fn new(seed: u64, reference: PathBuf, tops: &[&str]) -> Self {
        tops.iter().for_each(|top| fs::create_dir_all(reference.join(top)).unwrap());
        Self { random: Rng::with_seed(seed), reference, tops: tops.iter().map(PathBuf::from).collect() }
    }

    #[track_caller]
    pub fn check(&self, node: &Daemon) {
        self.tops.iter().for_each(|top| assert_same(&pool_tree(node, top), &local_tree(&self.reference.join(top))));
    }

    /// Mostly one that exists if `existing`, and else mostly a new one.
    pub fn path(&mut self, existing: bool) -> PathBuf {
        let top = self.random.choice(&self.tops).unwrap();
        let paths: Vec<_> = paths_below(&self.reference.join(top)).into_iter().map(|path| top.join(path)).collect();
        if existing == (self.random.u8(..8) > 0) && !paths.is_empty() {
            return self.random.choice(paths).unwrap();
        }
        let dirs: Vec<_> = paths.iter().filter(|path| self.reference.join(path).is_dir()).chain([top]).collect();
        self.random.choice(dirs).unwrap().join(self.random.char('a'..='d').to_string())
    }

    /// Around the sizes at which a file leaves its inode and its first chunk.
    fn size(&mut self) -> u64 {
        let limit = self.random.choice([70, 70, 5000, 5000, 300_000]).unwrap();
        self.random.u64(1..limit)
    }

    fn edit(&mut self) -> Edit {
        match self.random.u8(..8) {
            0 => Edit::Truncate(self.size() - 1),
            1 => Edit::Punch { offset: self.size(), len: self.size() },
            2 => Edit::Chmod(0o600 | self.random.u32(..0o100)),
            3 => Edit::Write { offset: 0, len: self.size() as usize, seed: self.random.u64(..) },
            _ => Edit::Write { offset: self.size(), len: self.size() as usize, seed: self.random.u64(..) },
        }
    }

    fn operation(&mut self) -> (PathBuf, Operation) {
        let (existing, operation) = match self.random.u8(..20) {
            0..2 => (false, Operation::Mkdir),
            2 => (false, Operation::Symlink),
            3..7 => (true, Operation::Remove { is_dir: self.random.u8(..3) == 0 }),
            7 => (true, Operation::Link { to: self.path(false) }),
            8..11 => (true, Operation::Rename { to: self.path(false), flags: RenameFlags::empty() }),
            11 => (true, Operation::Rename { to: self.path(true), flags: RenameFlags::empty() }),
            12 => {
                let flags = self.random.choice([RenameFlags::EXCHANGE, RenameFlags::NOREPLACE]).unwrap();
                (true, Operation::Rename { to: self.path(flags == RenameFlags::EXCHANGE), flags })
            }
            13..18 => {
                let flags = self.random.choice([0, 0, libc::O_TRUNC, libc::O_APPEND, libc::O_EXCL]).unwrap();
                let edits = (0..self.random.u8(..5)).map(|_| self.edit()).collect();
                (self.random.bool(), Operation::Edit { flags: flags | libc::O_CREAT | libc::O_RDWR, edits })
            }
            _ => (true, Operation::Read),
        };
        (self.path(existing), operation)
    }

    /// Both sides must refuse, or both succeed and read the same.
    pub fn step(&mut self, node: &Daemon) {
        let (path, operation) = self.operation();
        let found = in_pool(node, &path, &operation);
        println!("{}: {path:?} {operation:?}: {:?}", node.name, found.as_ref().map(Vec::len));
        if found == Err(Error::CrossesAttachment) && self.tops.len() > 1 {
            return;
        }
        match (found, in_reference(&self.reference, &path, &operation)) {
            (Ok(found), Ok(wanted)) => assert!(found == wanted, "{path:?} differs from the reference"),
            (Err(error), Err(_)) if ![libc::EIO, libc::ESTALE].contains(&error.errno()) => {}
            (found, wanted) => panic!("{path:?} {operation:?}: {:?}, not {:?}", found.map(drop), wanted.map(drop)),
        }
    }
}

fn in_pool(node: &Daemon, path: &Path, operation: &Operation) -> Result<Vec<u8>> {
    match operation {
        Operation::Mkdir => node.mkdir(path)?,
        Operation::Symlink => node.symlink(LINK_TARGET, path)?,
        Operation::Remove { is_dir } => node.remove(path, *is_dir)?,
        Operation::Link { to } => node.link(path, to)?,
        Operation::Rename { to, flags: RenameFlags::EXCHANGE } => node.rename(path, to, RenameMode::Exchange)?,
        Operation::Rename { to, flags: RenameFlags::NOREPLACE } => node.rename(path, to, RenameMode::NoReplace)?,
        Operation::Rename { to, .. } => node.rename(path, to, RenameMode::Replace)?,
        Operation::Read => return node.read(path),
        Operation::Edit { flags, edits } => {
            let file = node.open(path, *flags)?;
            for edit in edits {
                match *edit {
                    Edit::Write { offset, len, seed } => {
                        let position = if flags & libc::O_APPEND == 0 { Position::At(offset) } else { Position::End };
                        file.write(position, &noise(seed, len))?;
                    }
                    Edit::Truncate(size) => file.set(Attributes { size: Some(size), ..Attributes::default() })?,
                    Edit::Punch { offset, len } => file.punch(offset, len)?,
                    Edit::Chmod(mode) => file.set(Attributes { mode: Some(mode), ..Attributes::default() })?,
                }
            }
            let unpublished = file.read();
            return file.close().and(unpublished);
        }
    }
    Ok(Vec::new())
}

fn in_reference(root: &Path, path: &Path, operation: &Operation) -> io::Result<Vec<u8>> {
    let path = root.join(path);
    match operation {
        Operation::Mkdir => fs::DirBuilder::new().mode(0o700).create(path)?,
        Operation::Symlink => std::os::unix::fs::symlink(LINK_TARGET, path)?,
        Operation::Remove { is_dir: true } => fs::remove_dir(path)?,
        Operation::Remove { is_dir: false } => fs::remove_file(path)?,
        Operation::Link { to } => fs::hard_link(path, root.join(to))?,
        Operation::Rename { to, flags } => rustix::fs::renameat_with(CWD, path, CWD, root.join(to), *flags)?,
        Operation::Read => return fs::read(path),
        Operation::Edit { flags, edits } => {
            let mut file = fs::File::options().write(true).mode(0o600).custom_flags(*flags).open(&path)?;
            for edit in edits {
                match *edit {
                    Edit::Write { len, seed, .. } if flags & libc::O_APPEND != 0 => {
                        file.write_all(&noise(seed, len))?
                    }
                    Edit::Write { offset, len, seed } => file.write_all_at(&noise(seed, len), offset)?,
                    Edit::Truncate(size) => file.set_len(size)?,
                    Edit::Punch { offset, len } => {
                        let zeros = vec![0; len.min(file.metadata()?.len().saturating_sub(offset)) as usize];
                        fs::File::options().write(true).open(&path)?.write_all_at(&zeros, offset)?;
                    }
                    Edit::Chmod(mode) => file.set_permissions(fs::Permissions::from_mode(mode))?,
                }
            }
            return fs::read(path);
        }
    }
    Ok(Vec::new())
}
