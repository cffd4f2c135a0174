//! Random operations, one after another and each on any node, give what the reference tree gives. In the write-back
//! folder, a flush leaves the same in the target.

use std::path::Path;

use ifs_proto::control::{Command, Unsaved};
use ifs_proto::{Error, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Round;
use super::reference::{Operation, Reference, Snapshot};
use crate::chance::{content, one_in, pick};
use crate::pool::TARGET;
use crate::world::{Process, is_failure};

const MAX_KEPT: usize = 4;

/// A tree that is synced and left alone, and so must last through all that follows.
#[derive(Clone)]
pub struct Kept {
    dir: String,
    snapshot: Snapshot,
}

impl Kept {
    pub async fn check(&self, process: &Process) {
        let found = read_tree(process, &self.dir).await.unwrap_or_else(|error| panic!("{}: {error}", self.dir));
        assert_same(&self.dir, &found, &self.snapshot);
    }
}

/// Returns whether the tree is kept.
pub async fn run(round: &Round, kept: &Mutex<Vec<Kept>>) -> Result<bool> {
    let (mut reference, syncs, mut unsynced) = (Reference::default(), !one_in(3), Vec::<Process>::new());
    let process = || if syncs { round.process() } else { round.hasty_process() };
    for _ in 0..fastrand::usize(20..80) {
        let ((path, operation), before) = (reference.choose(), reference.clone());
        let is_write = matches!(operation, Operation::Write { .. });
        let process = if is_write { round.hasty_process() } else { process() };
        let (wanted, found) =
            (reference.apply(&path, &operation), apply(round, &process, &path, &operation, syncs).await);
        unsynced.extend((!syncs).then(|| process.clone()));
        match found {
            _ if unsynced.iter().any(Process::has_died) => return Ok(false),
            Err(error) if is_failure(&error) && (is_write || !syncs) => return Ok(false),
            Err(error) if is_failure(&error) || process.has_died() => {
                let found = round.audit(|| async { read_tree(&round.process(), &round.dir).await }).await?;
                if found != before.snapshot() {
                    assert_same(&round.dir, &found, &reference.snapshot());
                }
                return Ok(false);
            }
            found => assert!(
                found.as_ref().ok() == wanted.as_ref() && found != Err(Error::Stale),
                "{}: {operation:?} gives {:?}, and the reference {:?}",
                round.path(path),
                found.map(|bytes| bytes.len()),
                wanted.map(|bytes| bytes.len()),
            ),
        }
        round.rest().await;
    }
    let (snapshot, dir) = (reference.snapshot(), round.dir.clone());
    let found = round.audit(|| async { read_tree(&process(), &dir).await }).await;
    let saved = if dir.starts_with(TARGET) { Some(round.audit(|| flush(round)).await) } else { None };
    if unsynced.iter().any(Process::has_died) {
        return Ok(false);
    }
    for found in [found].into_iter().chain(saved) {
        assert_same(&dir, &found?, &snapshot);
    }
    let (mut kept, begun) = (kept.lock(), Kept { dir, snapshot });
    let keeps = syncs && kept.len() < MAX_KEPT && one_in(3);
    kept.extend(keeps.then_some(begun));
    Ok(keeps)
}

async fn apply(round: &Round, process: &Process, path: &str, operation: &Operation, syncs: bool) -> Result<Vec<u8>> {
    let (path, kernel) = (&round.path(path), process.kernel());
    match operation {
        Operation::Mkdir => process.mkdir(path).await?,
        Operation::Create => drop(process.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL).await?),
        Operation::Remove { is_dir } => process.call((operation, path), kernel.remove(path, *is_dir)).await?,
        Operation::Link { to } => process.call((operation, path), kernel.link(path, &round.path(to))).await?,
        Operation::Rename { to } => process.rename(path, &round.path(to)).await?,
        &Operation::Write { offset, len, number } => {
            let flags = pick(&[libc::O_WRONLY, libc::O_RDWR]) | offset.map_or(libc::O_APPEND, |_| 0);
            let file = process.open(path, flags).await?;
            process.call((operation, path), file.write(offset.unwrap_or(0) as u64, &content(number, len))).await?;
            if syncs {
                process.call(("fsync", path), file.sync()).await?;
            }
            process.call(("close", path), file.close()).await?;
        }
        Operation::Truncate(len) => {
            let file = process.open(path, libc::O_WRONLY).await?;
            process.call((operation, path), file.truncate(*len as u64)).await?;
        }
        Operation::Read => return process.read(path).await,
        Operation::List => return Ok(process.list(path).await?.into_iter().flat_map(|it| it.0.into_bytes()).collect()),
    }
    if syncs {
        process.sync_names().await?;
    }
    Ok(Vec::new())
}

async fn read_tree(process: &Process, top: &str) -> Result<Snapshot> {
    let (mut found, mut dirs) = (Snapshot::new(), vec![String::new()]);
    while let Some(dir) = dirs.pop() {
        for (name, is_dir) in process.list(&format!("{top}/{dir}")).await? {
            let path = format!("{dir}{name}");
            dirs.extend(is_dir.then(|| format!("{path}/")));
            let bytes = if is_dir { None } else { Some(process.read(&format!("{top}/{path}")).await?) };
            found.insert(path, bytes);
        }
    }
    Ok(found)
}

/// Flushes, and gives what the target then has of the round.
async fn flush(round: &Round) -> Result<Snapshot> {
    let (process, begun) = (round.process(), Instant::now());
    let flushed = process.daemon.command::<Vec<Unsaved>>(Command::Flush { inodes: Vec::new(), within_ms: None }).await;
    let top = round.world.pool.dir.join(&round.dir);
    let is_ours = |unsaved: &Unsaved| !unsaved.is_note && Path::new(&unsaved.path).starts_with(&top);
    if let Some(cause) =
        flushed.map_or_else(|error| Some(error.to_string()), |it| it.into_iter().find(is_ours).map(|it| it.cause))
    {
        let is_excused =
            round.world.has_had(round.begun, |excuse| excuse.single_copies) || round.world.has_had(begun, |_| true);
        assert!(is_excused, "{} cannot be saved: {cause}", round.dir);
        return Err(Error::Failed(cause));
    }
    let entries = walkdir::WalkDir::new(&top).min_depth(1).into_iter().map(|entry| entry.unwrap().into_path());
    let look =
        |path: std::path::PathBuf| (path.strip_prefix(&top).unwrap().display().to_string(), std::fs::read(path).ok());
    Ok(entries.map(look).collect())
}

fn assert_same(top: &str, found: &Snapshot, wanted: &Snapshot) {
    for path in found.keys().chain(wanted.keys()) {
        let [found_len, wanted_len] =
            [found, wanted].map(|tree| tree.get(path).map(|bytes| bytes.as_ref().map(Vec::len)));
        assert!(
            found.get(path) == wanted.get(path),
            "{top}/{path} differs from the reference: {found_len:?}, {wanted_len:?}"
        );
    }
}
