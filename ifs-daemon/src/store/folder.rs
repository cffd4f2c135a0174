//! A daemon's own folder within a tier's directory, and the clean-up of folders that ended pools left.
//!
//! A folder is known as ours by its label file, which its daemon keeps locked. Only files with our names are deleted.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ifs_proto::{StoreId, hash_bytes};
use serde::{Deserialize, Serialize};

use crate::pool_dir::PoolDir;
use crate::runtime::Runtime;
use crate::runtime::clock::timeout;

const PREFIX: &str = "ifs-store-";
const LABEL: &str = "label";
pub const INDEX: &str = "index";
/// Writes to one file take turns in the kernel, so cells are dealt over a few.
pub const DATA_FILES: [&str; 4] = ["cells-0", "cells-1", "cells-2", "cells-3"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Label {
    pub pool_dir: OsString,
    pub pool: u64,
    pub store: Option<StoreId>,
}

pub enum Folder {
    Named {
        path: PathBuf,
        label: File,
    },
    /// The files lie in the tier's directory without names, so nothing is left of them once the daemon has ended.
    Unnamed {
        dir: PathBuf,
    },
}

impl Folder {
    /// Opens and locks the folder. Also returns the id that the store had in this pool, if a daemon of this name left
    /// it behind.
    pub fn open(dir: &Path, tier: &str, name: &str, label: &Label) -> Result<(Self, Option<StoreId>)> {
        let path = dir.join(format!("{PREFIX}{:012x}-{:016x}-{tier}", label.pool, hash_bytes(name.as_bytes())));
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        ensure!(is_own(&path), "{path:?} belongs to another user");
        let file = open_file(&path.join(LABEL))?;
        file.try_lock().map_err(|_| anyhow!("duplicate node name: a daemon {name:?} is using it"))?;
        let store = read_label(&path).and_then(|earlier| earlier.store);
        let folder = Self::Named { path, label: file };
        folder.relabel(&Label { store, ..label.clone() })?;
        Ok((folder, store))
    }

    pub fn unnamed(dir: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        Ok(Self::Unnamed { dir: dir.to_owned() })
    }

    pub fn relabel(&self, label: &Label) -> Result<()> {
        let Self::Named { label: file, .. } = self else { return Ok(()) };
        let text = serde_json::to_vec(label)?;
        file.write_all_at(&text, 0)?;
        Ok(file.set_len(text.len() as u64)?)
    }

    pub fn file(&self, name: &str) -> Result<File> {
        match self {
            Self::Named { path, .. } => open_file(&path.join(name)),
            Self::Unnamed { dir } => Ok(tempfile::tempfile_in(dir)?),
        }
    }

    pub fn remove(&self) {
        if let Self::Named { path, .. } = self {
            remove_folder(path);
        }
    }
}

fn remove_folder(path: &Path) {
    for name in DATA_FILES.into_iter().chain([INDEX, LABEL]) {
        let _ = fs::remove_file(path.join(name));
    }
    let _ = fs::remove_dir(path);
}

/// A folder of another pool that no daemon has locked.
struct Unlocked {
    path: PathBuf,
    label: Label,
    label_file: File,
}

/// Removes abandoned folders in `dir`, but not those of a running pool, whose daemon may yet come back.
pub async fn sweep(runtime: &Arc<Runtime>, dir: PathBuf, own_pool: u64) -> Result<()> {
    for folder in runtime.jobs.blocking("store.sweep", move || unlocked_folders(&dir, own_pool)).await? {
        let removal = runtime.jobs.spawn("store.sweep", remove_if_ended(runtime.clone(), folder));
        // Finding out may take seconds, or hang with the global file system, and the start must not wait for that.
        let _ = timeout(Duration::from_millis(100), removal).await;
    }
    Ok(())
}

/// Lists this user's folders of other pools that no daemon has locked.
fn unlocked_folders(dir: &Path, own_pool: u64) -> Vec<Unlocked> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    let unlocked = ours.map(|entry| entry.path()).filter(|path| is_own(path)).filter_map(|path| {
        let label = read_label(&path).filter(|label| label.pool != own_pool)?;
        let file = File::open(path.join(LABEL)).ok().filter(|file| file.try_lock_shared().is_ok())?;
        let _ = file.unlock();
        Some(Unlocked { path, label, label_file: file })
    });
    unlocked.collect()
}

async fn remove_if_ended(runtime: Arc<Runtime>, Unlocked { path, label, label_file }: Unlocked) -> Result<()> {
    if PoolDir(label.pool_dir.into()).has_ended(&runtime, label.pool).await? {
        runtime.jobs.blocking("store.sweep", move || label_file.try_lock().map(|()| remove_folder(&path))).await??;
    }
    Ok(())
}

fn is_own(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|info| info.is_dir() && info.uid() == rustix::process::geteuid().as_raw())
}

fn read_label(folder: &Path) -> Option<Label> {
    serde_json::from_slice(&fs::read(folder.join(LABEL)).ok()?).ok()
}

fn open_file(path: &Path) -> Result<File> {
    let opened = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    opened.with_context(|| format!("cannot open {path:?}"))
}
