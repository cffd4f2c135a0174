//! Tells paths inside a pool from those outside it, and names them so that every node understands them.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ifs_client::{Client, Mount};
use ifs_proto::control::Word;

/// Examines what `path` leads to, and fails unless that is in the pool.
pub fn stat_inside(client: &mut Client, path: &Path) -> Result<Metadata> {
    let info = path.metadata().with_context(|| format!("{path:?}"))?;
    ensure!(client.holds_device(info.dev())?, "{path:?} is not in the pool at {:?}", client.mount().path());
    Ok(info)
}

/// Makes `path` absolute and free of links, and fails if it is in the pool.
pub fn resolve_outside(client: &mut Client, path: &Path) -> Result<PathBuf> {
    let real = Mount::resolve(path).with_context(|| format!("{path:?} is not a usable path"))?;
    match MountPoints::of(client)?.word(&real) {
        Word::Plain(_) => Ok(real),
        Word::InPool(_) => bail!("{path:?} is inside the pool; name a folder of the global file system"),
    }
}

/// Every place where this machine shows one pool; there are several under `--local`.
pub struct MountPoints(Vec<PathBuf>);

impl MountPoints {
    pub fn of(client: &mut Client) -> Result<Self> {
        let nodes = client.status()?.nodes;
        Self::among(client, nodes.iter().filter(|node| node.mounted).map(|node| node.mount.as_path()))
    }

    /// Considers only the client's own mount point, and those of `listed` that are on this machine.
    pub fn among<'a>(client: &mut Client, listed: impl Iterator<Item = &'a Path>) -> Result<Self> {
        let listed: HashSet<_> = listed.collect();
        let mut points = vec![client.mount().path().to_owned()];
        // Only the pool's own points are examined, as another pool's daemon may hang.
        for mount in Mount::all()?.iter().filter(|mount| listed.contains(mount.path())) {
            if client.holds_device(mount.device())? {
                points.push(mount.path().to_owned());
            }
        }
        Ok(Self(points))
    }

    /// Names `path` in a way that means the same on every node.
    pub fn word(&self, path: &Path) -> Word {
        match self.0.iter().find_map(|point| path.strip_prefix(point).ok()) {
            Some(inside) => Word::InPool(inside.into()),
            None => Word::Plain(path.into()),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(PathBuf::as_path)
    }
}

/// Turns an error of a walk into one line. walkdir's own error would give its cause twice.
pub fn walk_error(error: walkdir::Error) -> anyhow::Error {
    let path = error.path().map(Path::to_owned).unwrap_or_default();
    match error.into_io_error() {
        Some(cause) => anyhow::anyhow!("cannot read {path:?}: {cause}"),
        None => anyhow::anyhow!("{path:?} leads back to a folder above it"),
    }
}
