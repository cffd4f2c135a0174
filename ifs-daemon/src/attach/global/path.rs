//! Paths on the global file system: ones that another user cannot redirect, and seeing past the client's caches.
//!
//! Under `--allow-other`, someone who can write to an attached folder could put a symbolic link in a directory's place,
//! and so aim the daemon's reads and writes anywhere. Such paths are walked without following links, and then used
//! through the directory's descriptor.

use std::ffi::OsStr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ifs_proto::{Error, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, openat};

use super::calls::{Info, call, is_missing};

/// Every method that returns a `Result` blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct GlobalPath {
    path: PathBuf,
    is_guarded: bool,
}

/// A path to give to a call. It may lead through a descriptor, which it keeps open.
pub struct Anchored {
    path: PathBuf,
    _handle: Option<OwnedFd>,
}

impl Deref for Anchored {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Anchored {
    /// Leads to what `file` is open on, for as long as it is.
    pub fn of(file: &impl AsRawFd) -> Self {
        Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), _handle: None }
    }

    fn keeping(handle: OwnedFd) -> Self {
        Self { path: Self::of(&handle).path, _handle: Some(handle) }
    }
}

impl GlobalPath {
    pub(super) fn new(path: PathBuf, is_guarded: bool) -> Self {
        Self { path, is_guarded }
    }

    /// For messages, and for sending to another node.
    pub fn plain(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: &[u8]) -> Self {
        Self { path: self.path.join(OsStr::from_bytes(name)), ..*self }
    }

    pub fn sibling(&self, name: &[u8]) -> Self {
        Self { path: self.path.with_file_name(OsStr::from_bytes(name)), ..*self }
    }

    pub fn parent(&self) -> Self {
        Self { path: self.path.parent().unwrap_or(&self.path).into(), ..*self }
    }

    /// Fixes all but the last name, which the caller must not follow.
    pub fn anchor(&self) -> Result<Anchored> {
        let Some((dir, name)) = self.path.parent().zip(self.path.file_name()).filter(|_| self.is_guarded) else {
            return Ok(Anchored { path: self.path.clone(), _handle: None });
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let step = |above: Option<OwnedFd>, name| {
            openat(above.as_ref().map_or(CWD, AsFd::as_fd), name, flags, Mode::empty()).map(Some)
        };
        let mut anchored = Anchored::keeping(call(|| dir.iter().try_fold(None, step))?.ok_or(Error::Invalid)?);
        anchored.path.push(name);
        Ok(anchored)
    }

    pub fn open(&self, flags: OFlags, mode: u32) -> Result<OwnedFd> {
        // Without `NONBLOCK`, a FIFO that had been put in a file's place would hang the call.
        let (path, flags) = (self.anchor()?, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC);
        call(|| openat(CWD, &*path, flags, Mode::from_raw_mode(mode)))
    }

    /// What is at the path now, even if that is a symbolic link or is replaced later.
    pub fn pin(&self) -> Result<(Anchored, Info)> {
        let handle = self.open(OFlags::PATH, 0)?;
        Info::of(&handle).map(|info| (Anchored::keeping(handle), info))
    }

    /// What the server has there, if anything.
    pub fn look(&self) -> Result<Option<Info>> {
        match self.anchor().and_then(|path| Info::at(CWD, &path, AtFlags::STATX_FORCE_SYNC)) {
            Err(error) if is_missing(&error) => Ok(None),
            info => info.map(Some),
        }
    }

    /// As [`Self::look`], but believes a surprise only after it has looked past this node's cached names.
    pub fn look_for(&self, is_expected: impl Fn(Option<&Info>) -> bool) -> Result<Option<Info>> {
        match self.look() {
            Ok(found) if is_expected(found.as_ref()) && found.is_none_or(|found| found.links > 0) => Ok(found),
            _ => {
                self.forget_cached_names();
                self.look()
            }
        }
    }

    /// A client trusts a name for up to a minute, though another node has renamed or replaced what it led to.
    pub fn forget_cached_names(&self) {
        for path in self.path.ancestors().collect::<Vec<_>>().into_iter().rev().skip(1) {
            Self { path: path.into(), ..*self }.forget_cached_name();
        }
    }

    /// Only the last name.
    pub fn forget_cached_name(&self) {
        // Linux asks the server about a name that a call is to create. This call then fails, as it links a directory.
        let _ = self.anchor().and_then(|path| call(|| rustix::fs::linkat(CWD, "/", CWD, &*path, AtFlags::empty())));
    }
}
