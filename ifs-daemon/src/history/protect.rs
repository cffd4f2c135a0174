//! Gives a second copy, for `--replicas auto`, to the files that cost more to lose than to copy.

use ifs_proto::protect::{FAILOVER_SECONDS, Link, Risk};
use ifs_proto::{Hints, Inode, InodeId, Result, SharedInode, Update};

use super::History;
use super::record::Files;

/// Until the node has fetched this much, it takes the network for 1 Gbit/s.
const MEASURED_BYTES: u64 = 4 << 20;
const ASSUMED_BYTES_PER_SECOND: f64 = 125e6;
const SECONDS_PER_FILE: f64 = 0.001;
/// No copies are made in a pool that is fuller than this, in percent.
const COPY_UP_TO: u64 = 75;

/// Whether it has a second copy, or is about to have one on the global file system.
fn is_safe(inode: &Inode) -> bool {
    let is_backed = inode.layout().is_ok_and(|layout| layout.segments.iter().all(|it| it.backing.is_some()));
    let is_saved = inode.origin().is_some_and(|origin| !origin.names.is_empty());
    is_backed || is_saved || inode.hints().replicas.is_some_and(|count| count > 1)
}

impl History {
    /// Gives for each output the seconds of work that its loss would still repeat.
    pub(super) async fn protect(&self, files: &Files, seconds: f64) -> Vec<f32> {
        let Some(mtbf) = self.config.mtbf.filter(|_| !files.outputs.is_empty()) else {
            return vec![0.0; files.outputs.len()];
        };
        let risk = Risk { mtbf: mtbf.as_secs_f64(), failover: FAILOVER_SECONDS };
        let exposed = seconds + self.exposed_before(risk, files).await.unwrap_or(0.0);
        let outputs = Vec::from_iter(files.outputs.iter().map(|output| output.version.inode));
        let are_safe = self.copy_worthwhile(risk, &outputs, exposed, seconds).await;
        let are_safe = are_safe.unwrap_or_else(|_| vec![false; outputs.len()]);
        are_safe.into_iter().map(|is_safe| if is_safe { 0.0 } else { exposed as f32 }).collect()
    }

    /// The longest chain of work behind the task's inputs that no copy protects.
    async fn exposed_before(&self, risk: Risk, files: &Files) -> Result<f64> {
        let (mut inputs, mut longest, mut raw) = (Vec::new(), 0.0f32, Vec::new());
        for input in files.inputs.iter().filter(|input| input.link.is_none()) {
            let is_exposed = self.namespace.inode(input.version.inode).await.is_ok_and(|inode| !is_safe(&inode));
            inputs.extend(is_exposed.then_some(input.version));
        }
        for (input, made) in inputs.iter().zip(self.producers(inputs.clone()).await?) {
            raw.extend(made.is_empty().then_some(input.inode));
            longest = made.iter().map(|made| made.exposed).fold(longest, f32::max);
        }
        // No task can make these again, so their loss would cost the whole job so far.
        let age = self.started.elapsed().as_secs_f64();
        self.copy_worthwhile(risk, &raw, age, age).await?;
        Ok(longest.into())
    }

    /// Copies the smallest of the files first, for as long as that pays. Returns which of them are safe then.
    async fn copy_worthwhile(&self, risk: Risk, ids: &[InodeId], exposed: f64, work: f64) -> Result<Vec<bool>> {
        let inodes = self.namespace.locate_copies(ids).await?.into_iter().map(|found| found.map(|found| found.0));
        let mut files = Vec::from_iter(inodes.enumerate().filter_map(|(at, inode)| Some((at, inode?))));
        files.sort_by_key(|(_, inode)| inode.size);
        let (space, mut are_safe, mut copy) = (self.vfs.space(), vec![false; ids.len()], 0.0);
        let mut room = space.free_bytes.saturating_sub(space.total_bytes / 100 * (100 - COPY_UP_TO));
        for (at, inode) in files {
            let bytes = inode.layout()?.data_bytes();
            let more = copy + SECONDS_PER_FILE + bytes as f64 / self.bytes_per_second();
            let is_open = !is_safe(&inode) && inode.hints().replicas.is_none() && bytes <= room;
            if is_open && risk.is_worth_copying(exposed, Link { work, copy: more }) {
                (copy, room, are_safe[at]) = (more, room - bytes, self.copy(ids[at], &inode).await.is_ok());
            }
            are_safe[at] |= is_safe(&inode);
        }
        Ok(are_safe)
    }

    fn bytes_per_second(&self) -> f64 {
        let (bytes, nanos) = (self.transfer.stats.remote_read_bytes.get(), self.transfer.stats.fetching_nanos.get());
        if bytes < MEASURED_BYTES || nanos == 0 { ASSUMED_BYTES_PER_SECOND } else { bytes as f64 / nanos as f64 * 1e9 }
    }

    async fn copy(&self, id: InodeId, inode: &SharedInode) -> Result<()> {
        let from = inode.hints().clone();
        let to = Hints { replicas: Some(2), ..from.clone() };
        self.namespace.update(id, Update::Hints { from, to }).await.map(drop)
    }
}
