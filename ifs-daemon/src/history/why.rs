//! Answers `ifs why`: the task that made a file, and those behind it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ifs_proto::history::{Lineage, PastTask};
use ifs_proto::{Error, InodeId, Result};

use super::History;
use super::lookup::Record;
use super::record::{Input, Version};

/// The answer is cut short past this many tasks, or this many bytes of their commands and paths.
const MAX_TASKS: usize = 100_000;
const MAX_TEXT_BYTES: usize = 24 << 20;

fn inputs(record: &Record) -> impl Iterator<Item = &Input> {
    record.details.files.inputs.iter().filter(|input| input.link.is_none() && !input.is_alias)
}

fn files(record: &Record) -> impl Iterator<Item = (InodeId, &OsString)> {
    let outputs = record.details.files.outputs.iter().map(|output| (output.version.inode, &output.path));
    inputs(record).map(|input| (input.version.inode, &input.path)).chain(outputs)
}

impl History {
    pub async fn why(&self, id: InodeId) -> Result<Lineage> {
        let inode = self.vfs.published(id).await?;
        inode.layout()?;
        self.table.flush_all().await;
        let (mut level, mut records) = (vec![Version { inode: id, number: inode.version }], Vec::<Record>::new());
        let (mut seen_files, mut seen_tasks, mut text_bytes) = (BTreeSet::new(), BTreeSet::new(), 0);
        let mut is_cut_short = false;
        while !level.is_empty() && !is_cut_short {
            let made = self.producers(std::mem::take(&mut level)).await?.into_iter().flatten();
            let ids = Vec::from_iter(made.map(|made| made.task).filter(|&task| seen_tasks.insert(task)));
            'level: for batch in ids.chunks(256) {
                for record in self.records(batch).await? {
                    let words = record.details.invocation.argv.iter().chain(files(&record).map(|file| file.1));
                    text_bytes += words.map(|word| word.len() + self.mount.as_os_str().len()).sum::<usize>();
                    is_cut_short = records.len() >= MAX_TASKS || text_bytes > MAX_TEXT_BYTES && !records.is_empty();
                    if is_cut_short {
                        break 'level;
                    }
                    level.extend(inputs(&record).map(|input| input.version).filter(|&file| seen_files.insert(file)));
                    records.push(record);
                }
            }
        }
        // A task has ended after all those that made its inputs.
        records.sort_by_key(|record| -(record.task.started + (record.task.seconds * 1e9) as i64));
        let moved = self.find_moved(&records).await?;
        Ok(Lineage { tasks: records.iter().map(|record| self.describe(record, &moved)).collect(), is_cut_short })
    }

    /// The present paths of the files that are no longer where the records have them.
    async fn find_moved<'a>(&self, records: &'a [Record]) -> Result<BTreeMap<(InodeId, &'a OsString), PathBuf>> {
        let recorded = Vec::from_iter(BTreeSet::from_iter(records.iter().flat_map(files)));
        let found = self.resolve_all(recorded.iter().map(|file| Path::new(file.1))).await;
        let is_there = |(id, _): &(InodeId, _), found: Result<Option<ifs_proto::Entry>>| {
            found.is_ok_and(|found| found.is_some_and(|entry| entry.inode == *id))
        };
        let mut found = found.into_iter();
        let away =
            Vec::from_iter(recorded.into_iter().filter(|file| found.next().is_some_and(|it| !is_there(file, it))));
        let ids = Vec::from_iter(away.iter().map(|file| file.0));
        let inodes = self.namespace.locate_copies(&ids).await?;
        let named = ids.into_iter().zip(inodes).filter(|(_, found)| found.as_ref().is_some_and(|it| it.0.links > 0));
        let paths = BTreeMap::from_iter(self.find_paths(&named.map(|named| named.0).collect()).await?);
        Ok(away.into_iter().filter_map(|file| Some((file, paths.get(&file.0)?.clone()))).collect())
    }

    /// Finds every name of these inodes. Inodes do not know their names, so the tree is walked for them.
    pub async fn find_paths(&self, wanted: &BTreeSet<InodeId>) -> Result<Vec<(InodeId, PathBuf)>> {
        let mut found = Vec::new();
        let mut dirs = VecDeque::from_iter((!wanted.is_empty()).then_some((InodeId::ROOT, PathBuf::new())));
        while let Some((dir, path)) = dirs.pop_front() {
            let listing = match self.namespace.list_loaded(dir).await {
                Err(Error::Stale) => continue,
                listing => listing?,
            };
            for (name, entry) in listing {
                let named = || (entry.inode, path.join(OsStr::from_bytes(&name)));
                dirs.extend(entry.is_dir().then(named));
                found.extend(wanted.contains(&entry.inode).then(named));
            }
        }
        Ok(found)
    }

    fn describe(&self, record: &Record, moved: &BTreeMap<(InodeId, &OsString), PathBuf>) -> PastTask {
        let (Record { task, details }, text) = (record, |word: &OsStr| word.to_string_lossy().into_owned());
        let shown = |file: (InodeId, &OsString)| {
            text(self.shown_path(moved.get(&file).map_or(Path::new(file.1), PathBuf::as_path)).as_os_str())
        };
        let cwd = details.cwd.as_ref().map(|cwd| self.shown_path(Path::new(cwd)).into_os_string());
        let mut paths = Vec::from_iter(files(record).map(shown));
        let outputs = paths.split_off(inputs(record).count());
        PastTask {
            id: task.id,
            argv: details.invocation.argv.iter().map(|word| text(word)).collect(),
            cwd: text(cwd.as_ref().unwrap_or(&details.invocation.cwd)),
            node: task.node.clone(),
            started: task.started as f64 / 1e9,
            seconds: task.seconds,
            status: task.status,
            inputs: paths,
            outputs,
            doubts: details.files.doubts.iter().map(|doubt| doubt.text().into()).collect(),
        }
    }
}
