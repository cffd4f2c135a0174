//! The folder that a checkpoint is being saved in: its lock, the commit, and pruning.
//!
//! No file is written twice and no name used twice. The rename of the manifest is the commit, and all that the manifest
//! names is synced before it.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::FlockOperation;
use rustix::io::Errno;

use super::before_change;
use super::file_names::{Kind, Tag};
use super::manifest::{Checkpoint, MANIFEST, Manifest, check_length};

const LOCK: &str = "ifs.lock";

/// Like the pool's files, a checkpoint's are private.
pub(super) fn create_file(path: &Path) -> io::Result<File> {
    before_change();
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

pub(super) fn sync(file: &File) -> io::Result<()> {
    before_change();
    file.sync_all()
}

fn sync_dir(dir: &Path) -> Result<()> {
    match File::open(dir).and_then(|dir| sync(&dir)) {
        // Some network file systems have nothing to sync in a directory.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        synced => synced.with_context(|| format!("{dir:?}")),
    }
}

pub struct Folder {
    pub dir: PathBuf,
    /// What was committed when the lock was taken.
    pub earlier: Option<Manifest>,
    _lock: File,
}

impl Folder {
    /// Locks the folder, and makes it if need be. Gives `None` while another process saves there.
    pub fn lock(dir: &Path) -> Result<Option<Self>> {
        if !dir.is_dir() {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
            made.with_context(|| format!("cannot create {dir:?}"))?;
            // The parent may be closed to reading.
            let _ = dir.parent().map(sync_dir);
        }
        let dir = dir.canonicalize().with_context(|| format!("{dir:?}"))?;
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let lock = options.open(dir.join(LOCK)).with_context(|| format!("cannot write to {dir:?}"))?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            // Where the file system has no locks, `commit` still notices another writer.
            Ok(()) | Err(Errno::NOSYS | Errno::NOLCK | Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot lock {dir:?}")),
        }
        let earlier = committed(&dir).context("will not replace what it cannot read")?;
        Ok(Some(Self { dir, earlier, _lock: lock }))
    }

    pub fn next_generation(&self) -> u64 {
        self.earlier.as_ref().map_or(1, |earlier| earlier.generation + 1)
    }

    /// The newest committed generation that has no lost files.
    pub fn last_whole(&self) -> Option<&Manifest> {
        self.earlier.as_ref()?.generations().find(|held| held.lost_files == 0)
    }

    /// The length of a pack of an earlier generation, if it is still there and whole.
    pub fn whole_pack(&self, name: &str) -> Option<u64> {
        let len = *self.earlier.as_ref()?.generations().find_map(|held| held.packs.get(name))?;
        check_length(&self.dir.join(name), len).ok().map(|()| len)
    }

    pub fn commit(&self, tag: Tag, manifest: &Manifest) -> Result<()> {
        let mut files = manifest.files();
        let seen = files.try_for_each(|(name, len)| check_length(&self.dir.join(name), len));
        seen.context("all nodes must see the same folder")?;
        let (draft, text) = (self.dir.join(tag.name(0, Kind::NewManifest)), manifest.encode()?);
        let write = || {
            let mut file = create_file(&draft)?;
            before_change();
            file.write_all(&text)?;
            sync(&file)
        };
        write().with_context(|| format!("{draft:?}"))?;
        sync_dir(&self.dir)?;
        ensure!(committed(&self.dir)? == self.earlier, "another pool saved in {:?} meanwhile", self.dir);
        before_change();
        fs::rename(&draft, self.dir.join(MANIFEST)).with_context(|| format!("{draft:?}"))?;
        sync_dir(&self.dir)
    }

    /// Removes what attempts at the next generation left behind, unless one was committed after all.
    pub fn sweep(&self, attempt: Option<Tag>) -> Result<()> {
        if committed(&self.dir)? != self.earlier {
            return Ok(());
        }
        // If the manifest was removed by hand, the files may be all that a running pool has of some bytes.
        let never_committed = |tag: Tag| self.earlier.is_some() && tag.generation == self.next_generation();
        self.remove(|_, tag| attempt.map_or(never_committed(tag), |attempt| tag == attempt))
    }

    /// Removes the files of checkpoints that neither `manifest` nor the pool needs.
    pub fn prune(&self, manifest: &Manifest, in_use: &BTreeSet<String>) -> Result<()> {
        ensure!(committed(&self.dir)?.as_ref() == Some(manifest), "another pool saved in {:?} meanwhile", self.dir);
        let listed: BTreeSet<_> =
            manifest.generations().flat_map(Manifest::files).map(|(name, _)| name.as_str()).collect();
        self.remove(|name, _| !listed.contains(name) && !in_use.contains(name))
    }

    fn remove(&self, unwanted: impl Fn(&str, Tag) -> bool) -> Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            if name.to_str().is_some_and(|name| Tag::of(name).is_some_and(|(tag, _)| unwanted(name, tag))) {
                before_change();
                fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
            }
        }
        Ok(())
    }
}

fn committed(dir: &Path) -> Result<Option<Manifest>> {
    Ok(Checkpoint::find(dir)?.map(|checkpoint| checkpoint.manifest))
}
