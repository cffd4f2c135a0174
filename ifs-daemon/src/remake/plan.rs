//! Finds the least set of tasks that makes a lost file again, before any of them runs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use ifs_proto::history::Doubt;
use ifs_proto::tasks::TaskId;
use ifs_proto::{Error, InodeId, Result};

use super::Remake;
use crate::history::{Details, Record, Version};
use crate::transfer::lost_bytes;

const MAX_TASKS: usize = 100_000;
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// A task to run again.
pub struct Step {
    pub task: TaskId,
    pub command: String,
    pub seconds: f64,
    /// Its inputs that the pool still has.
    pub inputs: Vec<InodeId>,
    /// The places in the plan of the tasks that make its other inputs, each with those files.
    pub needs: Vec<(usize, Vec<Version>)>,
}

/// The regular files whose bytes the task needs, at their paths.
pub fn needed(details: &Details) -> impl Iterator<Item = (&Path, Version)> {
    let files = &details.files;
    let read = files.inputs.iter().filter(|input| input.link.is_none()).map(|input| (&input.path, input.version));
    let extended = files.outputs.iter().filter(|output| !output.is_printed);
    let extended = extended.filter_map(|it| Some((&it.path, Version { number: it.extends?, ..it.version })));
    read.chain(extended).map(|(path, version)| (Path::new(path), version))
}

/// A task whose inputs are being looked at.
struct Visit {
    step: Step,
    /// Its inputs that are gone, with the tasks that made them.
    gone: Vec<(Version, TaskId)>,
    looked_at: usize,
}

impl Remake {
    /// Each step comes after those that it needs, and the last makes `wanted`.
    pub(super) async fn plan(&self, wanted: Version) -> Result<Vec<Step>> {
        let last = self.makers(&[wanted]).await?.pop().flatten();
        let last = last.ok_or_else(|| Error::failed("no task has made it as it is"))?;
        let (mut stack, mut steps) = (vec![self.visit(last, wanted).await?], Vec::<Step>::new());
        // A task has no place for as long as it is on the stack.
        let mut places = BTreeMap::from([(last, None)]);
        while let Some(visit) = stack.last_mut() {
            let Some(&(file, task)) = visit.gone.get(visit.looked_at) else {
                let Some(Visit { mut step, gone, .. }) = stack.pop() else { break };
                let mut needs = BTreeMap::<_, Vec<_>>::new();
                for (file, task) in gone {
                    let at = places[&task].ok_or_else(|| Error::failed("its tasks need each other's outputs"))?;
                    needs.entry(at).or_default().push(file);
                }
                step.needs = needs.into_iter().collect();
                places.insert(step.task, Some(steps.len()));
                steps.push(step);
                continue;
            };
            visit.looked_at += 1;
            if places.len() >= MAX_TASKS {
                return Err(Error::Failed(format!("it would take more than {MAX_TASKS} tasks")));
            }
            if let std::collections::btree_map::Entry::Vacant(place) = places.entry(task) {
                place.insert(None);
                stack.push(self.visit(task, file).await?);
            }
        }
        Ok(steps)
    }

    /// For each file, the task that left exactly this version.
    async fn makers(&self, files: &[Version]) -> Result<Vec<Option<TaskId>>> {
        let made = self.history.producers(files.to_vec()).await?.into_iter().zip(files);
        Ok(made.map(|(made, file)| made.first().filter(|it| it.number == file.number).map(|it| it.task)).collect())
    }

    async fn visit(&self, id: TaskId, makes: Version) -> Result<Visit> {
        let found = self.history.records(&[id]).await?.pop();
        let Record { task, details } = found.ok_or_else(|| Error::failed("the record of one of its tasks is gone"))?;
        let refusal = |cause: &str| Error::Failed(format!("`{}` cannot run again: {cause}", task.command));
        let barred = [Doubt::UsedPool, Doubt::TooManyFiles, Doubt::Unfinished];
        details.files.doubts.iter().find(|it| barred.contains(it)).map_or(Ok(()), |it| Err(refusal(it.text())))?;
        if !details.files.outputs.iter().any(|output| output.version == makes && output.sum.is_some()) {
            return Err(refusal("it was not the only writer of its output, or ran without --remake"));
        }
        match self.differing.lock().get(&makes) {
            Some(None) => return Err(refusal("it does not make the same bytes each time")),
            Some(Some((epoch, at)))
                if *epoch == self.cluster.routing().view.epoch && at.elapsed() < TRY_AGAIN_AFTER =>
            {
                return Err(refusal("it has just failed"));
            }
            _ => {}
        }
        let (paths, files): (Vec<_>, Vec<_>) = needed(&details).unzip();
        let copies = self.namespace.locate_copies(&Vec::from_iter(files.iter().map(|file| file.inode))).await?;
        let (routing, mut inputs, mut gone) = (self.cluster.routing(), Vec::new(), Vec::new());
        for ((path, file), found) in paths.into_iter().zip(files).zip(copies) {
            let found = found.filter(|(inode, _)| inode.version == file.number && inode.links > 0);
            match found.is_some_and(|(inode, cached)| lost_bytes(&inode, &cached, &routing) == 0) {
                true => inputs.push(file.inode),
                false => gone.push((path, file)),
            }
        }
        let makers = self.makers(&Vec::from_iter(gone.iter().map(|gone| gone.1))).await?;
        let with_maker = |((path, file), maker): ((&Path, _), Option<_>)| {
            Ok((
                file,
                maker.ok_or_else(|| refusal(&format!("its input {path:?} is gone or changed, and no task made it")))?,
            ))
        };
        let gone = gone.into_iter().zip(makers).map(with_maker).collect::<Result<_>>()?;
        let step = Step { task: id, command: task.command.clone(), seconds: task.seconds, inputs, needs: Vec::new() };
        Ok(Visit { step, gone, looked_at: 0 })
    }
}
