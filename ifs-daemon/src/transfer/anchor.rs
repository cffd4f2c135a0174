//! Paths on the global file system that another user cannot redirect.
//!
//! Under `--allow-other`, someone who can write to an attached folder could put a symlink in a directory's place, and
//! so aim the daemon's reads and writes anywhere. Such paths are walked without following links, and then used through
//! the directory's descriptor.

use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ifs_proto::{Error, InodeId, Result};
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;

use super::Transfer;

/// Stands in for a directory that is not there, so that calls below it fail as they would have.
const NOWHERE: &str = "/proc/self/fd/none";

#[derive(Clone)]
pub struct Anchored {
    path: PathBuf,
    _handle: Option<Arc<OwnedFd>>,
}

impl Deref for Anchored {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl AsRef<Path> for Anchored {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Anchored {
    /// What is at `path` now, even if that is a symlink or is replaced later.
    pub fn exactly(path: &Path) -> Result<Self> {
        let handle = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        Ok(Self::at(handle.map_err(std::io::Error::from)?))
    }

    fn at(handle: OwnedFd) -> Self {
        Self { path: format!("/proc/self/fd/{}", handle.as_raw_fd()).into(), _handle: Some(Arc::new(handle)) }
    }

    fn walk(dir: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match dir.iter().try_fold(None, |above: Option<OwnedFd>, name| {
            openat(above.as_ref().map_or(CWD, std::os::fd::AsFd::as_fd), name, flags, Mode::empty()).map(Some)
        }) {
            Ok(Some(handle)) => Ok(Self::at(handle)),
            Ok(None) | Err(Errno::NOENT) => Ok(Self { path: NOWHERE.into(), _handle: None }),
            Err(error) => Err(Error::Os(error.raw_os_error())),
        }
    }
}

impl Transfer {
    /// The directory itself.
    pub async fn anchor_dir(&self, root: InodeId, path: PathBuf) -> Result<Anchored> {
        if self.guards_paths {
            self.lane(root).run(move || Anchored::walk(&path)).await
        } else {
            Ok(Anchored { path, _handle: None })
        }
    }

    /// All but the last name, which the caller must not follow.
    pub async fn anchor(&self, root: InodeId, path: PathBuf) -> Result<Anchored> {
        let Some((dir, name)) = path.parent().zip(path.file_name()) else {
            return Ok(Anchored { path, _handle: None });
        };
        let mut anchored = self.anchor_dir(root, dir.into()).await?;
        anchored.path.push(name);
        Ok(anchored)
    }
}
