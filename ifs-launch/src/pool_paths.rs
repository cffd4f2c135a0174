//! Tells paths inside a pool from those outside it, and names them so that every node understands them.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ifs_client::{Client, Mount};

/// Examines what `path` leads to, and fails unless that is in the pool.
pub fn stat_inside(client: &mut Client, path: &Path) -> Result<Metadata> {
    let info = path.metadata().with_context(|| format!("{path:?}"))?;
    ensure!(client.holds_device(info.dev())?, "{path:?} is not in the pool at {:?}", client.mount().path());
    Ok(info)
}

/// Makes `path` absolute and free of links, and fails if it is in the pool.
pub fn resolve_outside(client: &mut Client, path: &Path) -> Result<PathBuf> {
    let real = Mount::resolve(path).with_context(|| format!("{path:?} is not a usable path"))?;
    let is_outside = MountPoints::of(client)?.inside(&real).is_none();
    ensure!(is_outside, "{path:?} is inside the pool; name a folder of the global file system");
    Ok(real)
}

/// Every place where this machine shows one pool; there are several under `--local`.
pub struct MountPoints(Vec<PathBuf>);

impl MountPoints {
    pub fn of(client: &mut Client) -> Result<Self> {
        let nodes = client.status()?.nodes;
        let listed: HashSet<_> = nodes.iter().filter(|node| node.mounted).map(|node| node.mount.as_path()).collect();
        Self::among(client, |point| listed.contains(point))
    }

    /// Considers only the client's own mount point, and those that [`Self::moved`] would find in `words`.
    pub fn named_by<'a>(client: &mut Client, words: impl Iterator<Item = &'a OsStr>) -> Result<Self> {
        let own = client.mount().path();
        let paths = words.map(|word| Path::new(OsStr::from_bytes(split_key(word).1)));
        let others = Vec::from_iter(paths.filter(|path| path.is_absolute() && !path.starts_with(own)));
        match others.is_empty() {
            true => Ok(Self(vec![own.into()])),
            false => Self::among(client, |point| others.iter().any(|path| path.starts_with(point))),
        }
    }

    /// Only the chosen points are examined, as another pool's daemon may hang.
    fn among(client: &mut Client, is_chosen: impl Fn(&Path) -> bool) -> Result<Self> {
        let mut points = vec![client.mount().path().to_owned()];
        for mount in Mount::all()?.iter().filter(|mount| is_chosen(mount.path())) {
            if client.holds_device(mount.device())? {
                points.push(mount.path().to_owned());
            }
        }
        Ok(Self(points))
    }

    /// Gives `path` from the top of the pool, if it is under one of the points.
    pub fn inside<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.0.iter().find_map(|point| path.strip_prefix(point).ok())
    }

    /// Moves a word that is a path under one of the points, or `KEY=` and such a path, under `mount`.
    pub fn moved(&self, word: &OsStr, mount: &OsStr) -> OsString {
        let (key, path) = split_key(word);
        let mut rests = self.0.iter().filter_map(|point| path.strip_prefix(point.as_os_str().as_bytes()));
        match rests.find(|rest| rest.first().is_none_or(|&byte| byte == b'/')) {
            Some(rest) => OsStr::from_bytes(&[key, mount.as_bytes(), rest].concat()).into(),
            None => word.into(),
        }
    }
}

/// Splits off a leading `KEY=`.
fn split_key(word: &OsStr) -> (&[u8], &[u8]) {
    let bytes = word.as_bytes();
    let key_end = bytes.iter().position(|byte| b"=/ ".contains(byte)).filter(|&at| bytes[at] == b'=');
    bytes.split_at(key_end.map_or(0, |at| at + 1))
}

/// Turns an error of a walk into one line. walkdir's own error would give its cause twice.
pub fn walk_error(error: walkdir::Error) -> anyhow::Error {
    let path = error.path().map(Path::to_owned).unwrap_or_default();
    match error.into_io_error() {
        Some(cause) => anyhow::anyhow!("cannot read {path:?}: {cause}"),
        None => anyhow::anyhow!("{path:?} leads back to a folder above it"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_under_the_mount_move() {
        let moved = |word: &str| MountPoints(vec!["/m/n1".into()]).moved(word.as_ref(), "/far".as_ref());
        assert_eq!(moved("/m/n1"), "/far");
        assert_eq!(moved("/m/n1/a=b/"), "/far/a=b/");
        assert_eq!(moved("--out=/m/n1/x"), "--out=/far/x");
        for same in ["/m/n10/x", "cat /m/n1/x", "echo a=/m/n1", "", "="] {
            assert_eq!(moved(same), same);
        }
    }
}
