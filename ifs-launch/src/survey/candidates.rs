//! The default mount points and pool folders that are offered to the nodes, which say which of them they can use.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ifs_client::Mount;
use tempfile::TempDir;

use super::Answers;
use crate::launcher::Launcher;
use crate::machine;
use crate::settings::{AbsolutePath, Bind};

/// The folders that were made for the candidates are removed when this is dropped.
pub struct Candidates {
    /// These come best first.
    pub mounts: Vec<AbsolutePath>,
    pub pool_dirs: Vec<AbsolutePath>,
    made: Vec<TempDir>,
    /// This folder is unique to the pool. It holds mount points, so it is never removed recursively.
    pub own_dir: PathBuf,
}

impl Candidates {
    /// Offers nothing yet.
    pub fn new() -> Result<Self> {
        let own_dir = tempfile::Builder::new().prefix("pool-").tempdir_in(machine::user_dir()?)?.keep();
        fs::set_permissions(&own_dir, Permissions::from_mode(0o711))?;
        Ok(Self { mounts: Vec::new(), pool_dirs: Vec::new(), made: Vec::new(), own_dir })
    }

    pub fn offer_mounts(&mut self, launcher: &dyn Launcher) -> Result<()> {
        let [first, in_user_dir] = Mount::defaults();
        let mut points = vec![first, in_user_dir, self.own_dir.with_extension("mnt")];
        // This machine's TMPDIR may be missing on the nodes, or be shared among them.
        if !launcher.is_local() {
            let in_tmp =
                |point: &PathBuf| Some(Path::new("/tmp").join(point.strip_prefix(point.parent()?.parent()?).ok()?));
            let moved = Vec::from_iter(points.iter().filter_map(in_tmp).filter(|moved| !points.contains(moved)));
            points.extend(moved);
        }
        self.mounts = points.into_iter().map(AbsolutePath::new).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// A folder on this machine spares the file server, so it comes first where it may do.
    pub fn offer_pool_dirs(
        &mut self,
        launcher: &dyn Launcher,
        host_count: usize,
        start_dir: Option<&Path>,
    ) -> Result<()> {
        let mut parents = Vec::new();
        if !launcher.is_local() {
            parents.extend(machine::home());
            parents.extend(start_dir.map(PathBuf::from));
        }
        parents.insert(if host_count > 1 { parents.len() } else { 0 }, machine::user_dir()?);
        parents.retain(|parent| !is_in_a_pool(parent));
        let mut builder = tempfile::Builder::new();
        builder.prefix(".ifs-pool-").permissions(Permissions::from_mode(0o700));
        self.made = parents.iter().filter_map(|parent| builder.tempdir_in(parent).ok()).collect();
        self.pool_dirs = self.made.iter().map(AbsolutePath::new).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// A pool folder within an overlay would show there as one of the project's own.
    pub fn prefer_pool_dirs_outside(&mut self, binds: &[Bind]) {
        self.pool_dirs.sort_by_key(|dir| binds.iter().any(|bind| dir.starts_with(&bind.path)));
    }

    /// Chooses a pool folder that every node can write, and removes the others.
    pub fn shared_pool_dir(&mut self, answers: &Answers) -> Option<AbsolutePath> {
        let is_shared = |&at: &usize| answers.iter().all(|(_, facts)| facts.pool_dirs.get(at) == Some(&true));
        let shared = self.pool_dirs[(0..self.pool_dirs.len()).find(is_shared)?].clone();
        self.made.retain(|dir| dir.path() == &*shared);
        Some(shared)
    }

    pub fn free_mount(&self, answers: &Answers) -> Option<AbsolutePath> {
        let all_facts = || answers.iter().map(|(_, facts)| facts);
        // Of the nodes that share a mount table, only one can hold the claim to a mount point.
        let tables: HashSet<_> = all_facts().map(|facts| &facts.mount_namespace).collect();
        let free = (0..self.mounts.len()).find(|&at| {
            let claimed = all_facts().filter(|facts| facts.mounts.get(at) == Some(&true));
            claimed.map(|facts| &facts.mount_namespace).collect::<HashSet<_>>() == tables
        });
        Some(self.mounts[free?].clone())
    }

    pub fn log_file(&self) -> PathBuf {
        self.own_dir.with_extension("log")
    }
}

impl Drop for Candidates {
    fn drop(&mut self) {
        let extra_mounts = fs::read_dir(&self.own_dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for dir in extra_mounts.chain([self.own_dir.with_extension("mnt"), self.own_dir.clone()]) {
            let _ = fs::remove_dir(dir);
        }
    }
}

fn is_in_a_pool(dir: &Path) -> bool {
    Mount::all().is_ok_and(|mounts| mounts.iter().any(|mount| dir.starts_with(mount.path())))
}
