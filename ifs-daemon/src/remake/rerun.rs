//! Runs one task again on this node, and gives lost files the bytes that have come out the same.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ifs_proto::history::{Environment, Invocation, Rerun, replace_folder};
use ifs_proto::{Attributes, Error, Result, Update};

use super::stand_in::StandIn;
use super::{Remake, RunAgain, Twins};
use crate::history::{Record, Role};
use crate::transfer::lost_bytes;

/// A task may take this many times as long as it did at first, and this much more.
const SLOWER: f64 = 10.0;
const SLACK: Duration = Duration::from_secs(300);

/// Has a task's calls served by its stand-in, for as long as it lives.
struct Attended<'a>(&'a Remake, u32);

impl Drop for Attended<'_> {
    fn drop(&mut self) {
        self.0.stand_ins.lock().remove(&self.1);
    }
}

impl Remake {
    pub(super) async fn run_here(
        self: &Arc<Self>,
        RunAgain { task: id, folder, twins }: RunAgain,
    ) -> Result<(Twins, bool)> {
        let (record, environment) = (self.history.records(&[id]).await?.pop(), self.history.environment(id).await?);
        let (record, environment) = record.zip(environment).ok_or_else(|| Error::failed("a task's record is gone"))?;
        let stand_in = Arc::new(StandIn::new(self.clone(), folder, &record, &twins).await?);
        let order = self.order(&record, environment, stand_in.name.clone());
        let attend = |pid| {
            self.stand_ins.lock().insert(pid, stand_in.clone());
            (Attended(self, pid), self.history.register(pid, Role::Rerun))
        };
        let patience = SLACK + Duration::try_from_secs_f64(SLOWER * record.task.seconds).unwrap_or_default();
        let ending = self.cluster.runtime.within(patience, self.tasks.rerun(&order, attend)).await;
        let refusal = |cause: &str| Error::Failed(format!("`{}` cannot run again: {cause}", record.task.command));
        let ending = ending.ok_or_else(|| refusal("it took far longer than at first"))??;
        ending.refusal.map_or(Ok(()), |cause| Err(refusal(&cause)))?;
        Ok((self.adopt(&record, &stand_in).await?, ending.status == record.task.status))
    }

    fn order(&self, record: &Record, mut environment: Environment, folder: OsString) -> Rerun {
        let (files, mut invocation) = (&record.details.files, record.details.invocation.clone());
        let Invocation { argv, cwd, mounts, redirections } = &mut invocation;
        // What it writes to a descriptor is wanted only in a file of the pool that holds nothing of others.
        let is_wanted = |inode| files.outputs.iter().any(|it| Some(it.version.inode.0) == inode && it.sum.is_some());
        for unwanted in redirections.iter_mut().filter(|it| it.writes && !is_wanted(it.inode)) {
            if unwanted.inode.is_none() || !unwanted.reads || unwanted.is_printed() {
                unwanted.path = "/dev/null".into();
            }
        }
        let texts = argv.iter_mut().chain([cwd]).chain(redirections.iter_mut().map(|it| &mut it.path));
        for text in texts.chain(environment.variables.iter_mut().map(|variable| &mut variable.1)) {
            mounts.iter().for_each(|mount| *text = replace_folder(text, mount, self.mount.as_os_str()));
        }
        let routing = self.cluster.routing();
        let mounts = BTreeSet::from_iter(routing.view.members.iter().map(|member| member.profile.mount.clone()));
        Rerun { invocation, environment, folder, mounts: mounts.into_iter().collect(), sources: self.sources.clone() }
    }

    async fn adopt(&self, record: &Record, stand_in: &StandIn) -> Result<Twins> {
        let mut twins = Twins::new();
        for output in record.details.files.outputs.iter().filter(|output| output.sum.is_some()) {
            let Some(id) = stand_in.find(Path::new(&output.path)).await? else { continue };
            let twin = self.vfs.published(id).await?;
            if twin.layout().is_err() || Some(self.history.sum_of_file(id, &twin).await?) != output.sum {
                continue;
            }
            // Later tasks may put their inputs' times into what they make, as gzip does.
            let dated = Attributes { mtime: Some(output.mtime), ..Attributes::default() };
            self.namespace.update(id, Update::Attributes(dated)).await?;
            twins.insert(output.version, id);
            let real = self.namespace.locate_copies(&[output.version.inode]).await?.pop().flatten();
            let is_lost = |(inode, cached): &(ifs_proto::SharedInode, Vec<_>)| {
                inode.version == output.version.number && lost_bytes(inode, cached, &self.cluster.routing()) > 0
            };
            if let Some(copies) = real.filter(is_lost) {
                match self.transfer.restore_from(output.version.inode, &copies, (id, &twin)).await {
                    Err(Error::Stale) => {}
                    restored => restored.map(|()| _ = self.transfer.stats.remade_files.add(1))?,
                }
            }
        }
        Ok(twins)
    }
}
