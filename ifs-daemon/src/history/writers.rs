//! Tells whether a running task has been the only one to write a file.
//!
//! A writer on this node is seen at its calls. One on another node leaves a gap in the versions that this node makes.

use ifs_proto::InodeId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::vfs::{Found, VersionFollower};

#[derive(Clone, Copy)]
pub struct Writer {
    /// The process id of the task's parent.
    task: u32,
    pub version: u64,
    pub has_written: bool,
    pub is_shared: bool,
    /// Others had the file open before the task, and their buffered writes look like its own.
    is_exposed: bool,
}

#[derive(Default)]
struct File {
    writers: Vec<Writer>,
    /// The process that made the last write, which has been dealt with.
    last_pid: Option<u32>,
}

#[derive(Default)]
pub struct Writers(Mutex<FxHashMap<InodeId, File>>);

impl Writers {
    pub fn add(&self, task: u32, found: Found, is_exposed: bool) {
        let mut files = self.0.lock();
        let file = files.entry(found.inode).or_default();
        file.last_pid = None;
        file.writers.push(Writer { task, version: found.version, has_written: false, is_shared: false, is_exposed });
    }

    pub fn remove(&self, task: u32, id: InodeId) -> Option<Writer> {
        let mut files = self.0.lock();
        let writers = &mut files.get_mut(&id)?.writers;
        let writer = writers.iter().position(|writer| writer.task == task).map(|at| writers.swap_remove(at));
        if writers.is_empty() {
            files.remove(&id);
        }
        writer
    }

    /// Whether it matters whose write this is.
    pub fn is_news(&self, id: InodeId, pid: u32) -> bool {
        self.0.lock().get_mut(&id).is_some_and(|file| file.last_pid.replace(pid) != Some(pid))
    }

    /// Notes a write by this task, or by a process outside all tasks.
    pub fn wrote(&self, id: InodeId, task: Option<u32>) {
        self.each(id, |writer| {
            *(if Some(writer.task) == task { &mut writer.has_written } else { &mut writer.is_shared }) = true
        });
    }

    /// The kernel does not say whose stores through a mapping it writes back, so whoever opens the file may be writing.
    pub fn opened(&self, id: InodeId, task: Option<u32>) {
        self.each(id, |writer| writer.is_shared |= Some(writer.task) != task);
    }

    pub fn wrote_back(&self, id: InodeId) {
        self.each(id, |writer| (writer.has_written, writer.is_shared) = (true, writer.is_shared || writer.is_exposed));
    }

    fn each(&self, id: InodeId, change: impl Fn(&mut Writer)) {
        self.0.lock().get_mut(&id).into_iter().flat_map(|file| &mut file.writers).for_each(change);
    }
}

impl VersionFollower for Writers {
    fn changed(&self, id: InodeId, from: u64, to: u64) {
        self.each(id, |writer| (writer.is_shared, writer.version) = (writer.is_shared || writer.version != from, to));
    }
}
