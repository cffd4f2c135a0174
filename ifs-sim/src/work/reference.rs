//! The reference tree: what a local file system does with each operation.

use std::collections::BTreeMap;

use crate::chance::{content, one_in, pick};

/// Each path with its bytes, or `None` for a directory.
pub type Snapshot = BTreeMap<String, Option<Vec<u8>>>;

#[derive(Clone, Debug)]
pub enum Operation {
    Mkdir,
    Create,
    Remove {
        is_dir: bool,
    },
    Link {
        to: String,
    },
    Rename {
        to: String,
    },
    /// Without an offset, it appends.
    Write {
        offset: Option<usize>,
        len: usize,
        number: u64,
    },
    Truncate(usize),
    Read,
    List,
}

#[derive(Clone, Default)]
pub struct Reference {
    /// Paths from the top, each with the index of its file, or `None` for a directory.
    names: BTreeMap<String, Option<usize>>,
    files: Vec<Vec<u8>>,
}

fn parent(path: &str) -> Option<&str> {
    path.rsplit_once('/').map(|split| split.0)
}

fn is_below(path: &str, dir: &str) -> bool {
    path.strip_prefix(dir).is_some_and(|rest| rest.starts_with('/'))
}

/// Around the sizes at which a file leaves its inode, its page and its first chunk.
fn size() -> usize {
    fastrand::usize(1..pick(&[70, 70, 70, 5000, 5000, 5000, 5000, 200_000]))
}

impl Reference {
    pub fn snapshot(&self) -> Snapshot {
        self.names.iter().map(|(path, file)| (path.clone(), file.map(|file| self.files[file].clone()))).collect()
    }

    fn existing(&self, wanted: impl Fn(bool) -> bool) -> String {
        let paths = Vec::from_iter(self.names.iter().filter(|it| wanted(it.1.is_none())).map(|it| it.0));
        fastrand::choice(paths).filter(|_| !one_in(10)).cloned().unwrap_or_else(|| self.fresh())
    }

    /// A path in a directory that exists, which may be taken.
    fn fresh(&self) -> String {
        let dirs = self.names.iter().filter(|it| it.1.is_none()).map(|it| format!("{}/", it.0));
        format!("{}{}", pick(&Vec::from_iter(dirs.chain([String::new()]))), fastrand::char('a'..='d'))
    }

    pub fn choose(&self) -> (String, Operation) {
        let (file, number) = (self.existing(|is_dir| !is_dir), fastrand::u64(..));
        match fastrand::u8(..24) {
            0..2 => (self.fresh(), Operation::Mkdir),
            2..6 => (self.fresh(), Operation::Create),
            6 => (file, Operation::Remove { is_dir: false }),
            7 => (self.existing(|is_dir| is_dir), Operation::Remove { is_dir: true }),
            8 => (file, Operation::Link { to: self.fresh() }),
            9..13 => (self.existing(|_| true), Operation::Rename { to: self.fresh() }),
            13..17 => (file, Operation::Write { offset: pick(&[None, Some(0), Some(size())]), len: size(), number }),
            17 => (file, Operation::Truncate(size() - 1)),
            18..22 => (file, Operation::Read),
            _ => (self.existing(|is_dir| is_dir), Operation::List),
        }
    }

    /// Gives what the operation reads, or `None` if it is refused.
    pub fn apply(&mut self, path: &str, operation: &Operation) -> Option<Vec<u8>> {
        let found = self.names.get(path).copied();
        let is_empty = |dir: &str| !self.names.keys().any(|other| is_below(other, dir));
        match operation {
            Operation::Mkdir => self.add(path, None)?,
            Operation::Create => {
                self.add(path, Some(self.files.len()))?;
                self.files.push(Vec::new());
            }
            Operation::Remove { is_dir } => {
                (found?.is_none() == *is_dir && is_empty(path)).then_some(())?;
                self.names.remove(path);
            }
            Operation::Link { to } => self.add(to, Some(found??))?,
            Operation::Rename { to } if path == to || found?.is_some() && self.names.get(to) == found.as_ref() => {
                _ = found?
            }
            Operation::Rename { to } => {
                let fits =
                    self.names.get(to).is_none_or(|other| other.is_none() == (found == Some(None)) && is_empty(to));
                (fits && !is_below(to, path)).then_some(())?;
                let moved =
                    Vec::from_iter(self.names.extract_if(.., |other, _| other == path || is_below(other, path)));
                self.names.extend(moved.into_iter().map(|(old, file)| (format!("{to}{}", &old[path.len()..]), file)));
            }
            &Operation::Write { offset, len, number } => {
                let bytes = &mut self.files[found??];
                let offset = offset.unwrap_or(bytes.len());
                bytes.resize(bytes.len().max(offset + len), 0);
                bytes[offset..offset + len].copy_from_slice(&content(number, len));
            }
            Operation::Truncate(len) => self.files[found??].resize(*len, 0),
            Operation::Read => return Some(self.files[found??].clone()),
            Operation::List => {
                found?.is_none().then_some(())?;
                let names = self.names.keys().filter(|other| parent(other) == Some(path));
                return Some(names.flat_map(|other| other[path.len() + 1..].bytes()).collect());
            }
        }
        Some(Vec::new())
    }

    fn add(&mut self, path: &str, file: Option<usize>) -> Option<()> {
        (!self.names.contains_key(path)).then(|| _ = self.names.insert(path.into(), file))
    }
}
