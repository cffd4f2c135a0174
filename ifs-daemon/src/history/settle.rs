//! Begins a task's trace, and at its end turns that into a record.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use ifs_proto::history::{Beginning, Doubt, Ending, Environment, Invocation, MAX_PRINTED_BYTES};
use ifs_proto::tasks::{LOST, TaskId};
use ifs_proto::{InodeId, Nanos, Result, SharedInode};

use super::database::Entry;
use super::observe::EndVisit;
use super::processes::{Role, Running};
use super::record::{self, Details, Files, Kind, Left, Output, Producer, Task, Version};
use super::trace::{How, Named, Route, Trace, Written, sum_of_listing};
use super::writers::Writer;
use super::{AT_ONCE, History};
use crate::runtime::clock::Instant;
use crate::vfs::Found;

const MAX_COMMAND_BYTES: usize = 200;
const SUM_BLOCK_BYTES: u64 = 1 << 20;

/// Has the calls of a task's processes known as its own, for as long as it lives.
pub struct Registered {
    history: Arc<History>,
    task: Option<Arc<Running>>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            self.history.processes.lock().remove(task.pid);
            self.history.stop_following(task);
        }
    }
}

/// A task that has begun.
pub struct Recording {
    registered: Registered,
    id: TaskId,
    invocation: Invocation,
    environment: Option<Environment>,
    started: (Nanos, Instant),
}

impl History {
    pub fn register(self: &Arc<Self>, pid: u32, role: Role) -> Registered {
        Registered { history: self.clone(), task: Some(self.processes.lock().add(pid, role)) }
    }

    pub async fn begin(self: &Arc<Self>, id: TaskId, beginning: Beginning) -> Recording {
        let Beginning { pid, invocation, environment, doubt, is_once } = beginning;
        let registered = self.register(pid, if is_once { Role::Once } else { Role::Plain });
        if let Some((task, observer)) = registered.task.as_ref().zip(self.observer(&registered.task)) {
            doubt.into_iter().for_each(|doubt| task.doubt(doubt));
            for redirection in &invocation.redirections {
                let Some(id) = redirection.inode.map(InodeId) else { continue };
                let (Some(path), Ok(inode)) = (self.pool_path(&redirection.path), self.vfs.published(id).await) else {
                    task.doubt(Doubt::Unnamed);
                    continue;
                };
                if redirection.writes {
                    let found = Found { inode: id, version: inode.version, is_empty: inode.size == 0 };
                    observer.follow(
                        Some(path.clone()),
                        found,
                        if redirection.is_printed() { Route::Printed } else { Route::Inherited },
                    );
                }
                if redirection.reads && !redirection.is_printed() {
                    task.trace.lock().read(path, Version { inode: id, number: inode.version }, None, false);
                }
            }
        }
        let (environment, started) = (self.config.remake.then_some(environment), self.cluster.net.clock.now());
        self.transfer.stats.started_tasks.add(1);
        Recording { registered, id, invocation, environment, started: (started, Instant::now()) }
    }

    /// Looks at what the task has left, and empties its trace.
    pub(super) async fn settle(&self, task: &Running) -> Files {
        let Trace { inputs, written, names, missing, listings, folders, doubts } =
            std::mem::take(&mut *task.trace.lock());
        let mut files = Files {
            inputs: inputs.into_values().collect(),
            folders: folders.into_iter().map(Into::into).collect(),
            doubts,
            ..Files::default()
        };
        let given =
            names.values().filter_map(|named| if let Named::Given { inode, .. } = named { Some(*inode) } else { None });
        let read = async |id| Some((id, self.vfs.published(id).await.ok()?));
        let reads = Vec::from_iter(BTreeSet::from_iter(given).into_iter().map(read));
        let inodes: Vec<_> = stream::iter(reads).buffered(AT_ONCE).collect().await;
        let inodes = BTreeMap::from_iter(inodes.into_iter().flatten());
        let writer = |(id, written)| Some((id, (written, self.writers.remove(task.pid, id)?)));
        let written = BTreeMap::from_iter(written.into_iter().filter_map(writer));
        for (path, named) in names {
            let Named::Given { inode: id, how, has_new_attributes, .. } = named else {
                files.names.push((path.into(), Left::Nothing));
                continue;
            };
            // Whoever has removed it meanwhile has had a hand in the result.
            let Some(inode) = inodes.get(&id).filter(|inode| inode.links > 0) else {
                files.doubts.insert(Doubt::SharedOutput);
                continue;
            };
            let (version, is_made) = (Version { inode: id, number: inode.version }, how == How::Made);
            match written.get(&id) {
                Some((written, writer))
                    if writer.has_written || written.found.is_empty && written.route != Route::Inherited =>
                {
                    let output = self.output(path, (id, inode), written, writer, task.role).await;
                    let doubts = [(output.extends, Doubt::ExtendedOutput), (output.shared_since, Doubt::SharedOutput)];
                    files.doubts.extend(doubts.iter().filter(|it| it.0.is_some() && !output.is_printed).map(|it| it.1));
                    files.outputs.push(output);
                }
                Some((written, _)) if written.route != Route::Opened && how == How::Touched && !has_new_attributes => {}
                _ if is_made && inode.is_dir() => files.names.push((path.into(), Left::Directory)),
                _ => {
                    let ctime = (has_new_attributes && !is_made).then_some(inode.ctime);
                    files.names.push((path.into(), Left::File(version, ctime)));
                }
            }
        }
        files.names.extend(missing.into_iter().map(|path| (path.into(), Left::Nothing)));
        let own = files.own_paths();
        let sums = listings
            .into_iter()
            .map(|(dir, names)| (OsString::from(&dir), sum_of_listing(&dir, names, &own)))
            .collect();
        Files { listings: sums, ..files }
    }

    async fn output(
        &self,
        path: PathBuf,
        file: (InodeId, &SharedInode),
        written: &Written,
        writer: &Writer,
        role: Role,
    ) -> Output {
        let ((id, inode), found) = (file, written.found);
        let is_shared = writer.is_shared || writer.version != inode.version;
        let is_printed = written.route == Route::Printed;
        let may_repeat = role == Role::Once && is_printed && inode.size <= MAX_PRINTED_BYTES as u64;
        let is_summed = (self.config.remake || may_repeat) && !is_shared && (found.is_empty || !is_printed);
        Output {
            path: path.into(),
            version: Version { inode: id, number: inode.version },
            mtime: inode.mtime,
            extends: (!found.is_empty).then_some(found.version),
            shared_since: is_shared.then_some(found.version),
            is_printed,
            sum: if is_summed { self.sum_of_file(id, inode).await.ok() } else { None },
        }
    }

    /// Sums the bytes of this version, in a way that does not tell holes from zeros.
    pub async fn sum_of_file(&self, id: InodeId, inode: &SharedInode) -> Result<record::Sum> {
        let (mut hasher, layout, mut at) = (blake3::Hasher::new(), inode.layout()?, 0);
        while let Some(data) = layout.slice(at..inode.size).next().map(|extent| extent.offset) {
            let start = data - data % SUM_BLOCK_BYTES;
            at = inode.size.min(start + SUM_BLOCK_BYTES);
            let bytes = self.transfer.read_version(id, inode, start..at).await?;
            if bytes.iter().any(|&byte| byte != 0) {
                hasher.update(&start.to_le_bytes()).update(&bytes);
            }
            tokio::task::yield_now().await;
        }
        Ok(record::finish_sum(hasher.update(&inode.size.to_le_bytes())))
    }

    fn task_entry(&self, task: Task, details: &Details, entries: &mut Vec<Entry>) {
        let words =
            Vec::from_iter(details.invocation.argv.iter().take(MAX_COMMAND_BYTES).map(|it| it.to_string_lossy()));
        let mut command = words.join(" ");
        if command.len() > MAX_COMMAND_BYTES {
            command.replace_range(command.floor_char_boundary(MAX_COMMAND_BYTES).., "…");
        }
        let task = Task { command, details: self.blobs.pack(details, Kind::Piece, entries), ..task };
        entries.push((Kind::Task.key(&[task.id.0]), record::encode(&task)));
    }

    fn task(&self, id: TaskId, node: String, started: Nanos, seconds: f64, status: u8) -> Task {
        let (command, details) = (String::new(), record::Blob { level: 0, bytes: Default::default() });
        Task { id, pool: self.cluster.pool, node, started, seconds, status, command, details }
    }

    /// Records a task whose own node could not, because it has died.
    pub async fn record_lost(&self, id: TaskId, node: String, argv: &[String], seconds: f64) {
        if self.table.get(vec![Kind::Task.key(&[id.0])]).await.is_ok_and(|found| found == [None]) {
            let (mut details, mut entries) = (Details::default(), Vec::new());
            details.invocation.argv = argv.iter().map(Into::into).collect();
            details.files.doubts.insert(Doubt::Unfinished);
            let started = self.cluster.net.clock.now() - (seconds * 1e9) as Nanos;
            self.task_entry(self.task(id, node, started, seconds, LOST), &details, &mut entries);
            self.table.put(entries).await;
        }
    }

    /// Takes the files as they are now for the task's work, which its caller has written for it.
    pub async fn attribute(&self, task: TaskId, inodes: &[InodeId]) -> Result<()> {
        let outputs = self.records(&[task]).await?.pop().map(|record| record.details.files.outputs).unwrap_or_default();
        for &id in inodes {
            let inode = self.vfs.published(id).await?;
            let sum =
                if inode.size <= MAX_PRINTED_BYTES as u64 { Some(self.sum_of_file(id, &inode).await?) } else { None };
            let repeats = outputs.iter().find(|output| sum.is_some() && output.sum == sum).map(|output| output.version);
            let version = Version { inode: id, number: inode.version };
            self.table.put(vec![producer_entry(version, task, Producer { repeats, ..Producer::default() })]).await;
        }
        self.table.flush().await;
        Ok(())
    }
}

fn producer_entry(version: Version, task: TaskId, producer: Producer) -> Entry {
    (Kind::Producer.key(&[version.inode.0, version.number, task.0]), record::encode(&producer))
}

impl Recording {
    /// Returns once the record is on its way. Where something rests on it, it has arrived.
    pub async fn end(self, Ending { status, doubt, .. }: Ending) {
        let Self { mut registered, id, invocation, environment, started } = self;
        let (history, seconds) = (registered.history.clone(), started.1.elapsed().as_secs_f64());
        let Some(task) = registered.task.take() else { return };
        {
            let mut processes = history.processes.lock();
            processes.remove(task.pid);
            if processes.is_empty() {
                history.missed.lock().clear();
            }
        }
        let mut files = history.settle(&task).await;
        files.doubts.extend(doubt);
        let visited = BTreeSet::from_iter(std::mem::take(&mut *task.visited.lock()));
        for node in visited {
            match history.cluster.call(node, &EndVisit { pid: task.pid }).await {
                Ok(seen) => merge(&mut files, seen),
                Err(_) => _ = files.doubts.insert(Doubt::Unfinished),
            }
        }
        let exposed = Box::pin(history.protect(&files, seconds)).await;
        let produced = files.outputs.iter().zip(exposed).map(|(output, exposed)| {
            producer_entry(
                output.version,
                id,
                Producer { builds_on: output.extends.or(output.shared_since), exposed, repeats: None },
            )
        });
        let mut entries = Vec::from_iter(produced);
        if let Some(environment) = environment.filter(|_| !files.outputs.is_empty()) {
            let blob = history.blobs.pack(&environment, Kind::EnvironmentPiece, &mut entries);
            entries.push((Kind::Environment.key(&[id.0]), record::encode(&blob)));
        }
        let is_relied_on = history.config.remake || history.config.mtbf.is_some();
        let must_arrive = task.role == Role::Once || is_relied_on && !files.outputs.is_empty();
        let details = Details { cwd: history.pool_path(&invocation.cwd).map(Into::into), invocation, files };
        history.task_entry(history.task(id, history.node.clone(), started.0, seconds, status), &details, &mut entries);
        history.table.put(entries).await;
        if must_arrive {
            history.table.flush().await;
        }
    }
}

fn merge(files: &mut Files, seen: Files) {
    files.inputs.extend(seen.inputs);
    files.outputs.extend(seen.outputs);
    files.names.extend(seen.names);
    files.listings.extend(seen.listings);
    files.doubts.extend(seen.doubts);
    let made = BTreeSet::from_iter(files.outputs.iter().map(|output| output.version));
    files.inputs.retain(|input| !made.contains(&input.version));
}
