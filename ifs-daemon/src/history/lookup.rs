//! Reads records, and finds the tasks that have made a version of a file.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use ifs_proto::history::Environment;
use ifs_proto::tasks::TaskId;
use ifs_proto::{Result, rpc};

use super::database::Database;
use super::record::{self, Details, Kind, Producer, Task, Version};
use super::{AT_ONCE, History};

/// The most tasks that are given for one file, as for a log that all of a job's tasks append to.
const MAX_PRODUCERS: usize = 10_000;

rpc! {
    FindProducers { files: Vec<Version> } -> Vec<Vec<Made>>, cancellable;
}

/// A task that has a share in a version of a file.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Made {
    pub task: TaskId,
    /// The version that it left.
    pub number: u64,
    pub exposed: f32,
    pub repeats: Option<Version>,
}

pub struct Record {
    pub task: Task,
    pub details: Details,
}

fn slot_of(file: &Version) -> ifs_proto::SlotId {
    record::slot_of(&Kind::Producer.key(&[file.inode.0]))
}

fn producers_in(database: &Database, file: Version) -> Result<Vec<Made>> {
    let keys = Kind::Producer.key(&[file.inode.0])..=Kind::Producer.key(&[file.inode.0, file.number, u64::MAX]);
    let (mut oldest, mut found) = (file.number, Vec::new());
    for entry in database.range(keys).rev().take(MAX_PRODUCERS) {
        let (key, value) = entry?;
        let (number, Producer { builds_on, exposed, repeats }) = (record::number_in(&key, 1), record::decode(&value)?);
        if number < oldest {
            break;
        }
        oldest = builds_on.map_or(oldest, |earlier| earlier.min(oldest));
        found.push(Made { task: TaskId(record::number_in(&key, 2)), number, exposed, repeats });
    }
    Ok(found)
}

impl History {
    pub(super) fn answer_lookups(self: &Arc<Self>) {
        self.cluster.on(self, |this, _, FindProducers { files }| async move {
            this.table.check_served(files.iter().map(slot_of))?;
            this.table
                .with_database(|database| files.into_iter().map(|file| producers_in(database, file)).collect())
                .await
        });
    }

    /// For each file, the tasks whose bytes it has, the last first.
    pub async fn producers(&self, files: Vec<Version>) -> Result<Vec<Vec<Made>>> {
        self.table.ask(files, slot_of, |files| FindProducers { files }).await
    }

    /// Leaves out the tasks whose records are missing.
    pub async fn records(&self, ids: &[TaskId]) -> Result<Vec<Record>> {
        let found = self.table.get(ids.iter().map(|id| Kind::Task.key(&[id.0])).collect()).await?;
        let complete = async |value: bytes::Bytes| {
            let task: Task = record::decode(&value)?;
            let details = self.blobs.unpack(task.details.clone(), Kind::Piece).await?;
            Result::<_>::Ok(details.map(|details| Record { task, details }))
        };
        let reads = Vec::from_iter(found.into_iter().flatten().map(complete));
        Ok(stream::iter(reads).buffered(AT_ONCE).try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    pub async fn environment(&self, task: TaskId) -> Result<Option<Environment>> {
        self.blobs.get(Kind::Environment.key(&[task.0]), Kind::EnvironmentPiece).await
    }
}
