//! Adds the calls of tasks' processes to their traces.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use ifs_proto::history::Doubt;
use ifs_proto::{Entry, InodeId, Member, Result, rpc};

use super::History;
use super::processes::{Owner, Processes, Role, Running};
use super::record::{Files, Version};
use super::trace::Route;
use crate::vfs::{Found, Listing};

// Under `--local` a task can use the mount of another node, whose daemon then keeps a trace of it too.
rpc! {
    /// Answered with the task's role, if the receiver runs the task whose parent has this process id.
    VisitedBy { pid: u32 } -> Option<Role>;
    EndVisit { pid: u32 } -> Files;
}

/// Forgetting a name that was missed can only have a task run again.
const MAX_MISSED: usize = 65_536;

fn mark(dir: InodeId, name: &[u8]) -> u64 {
    ifs_proto::hash_bytes(name) ^ dir.0
}

/// A task that makes a call.
pub struct Observer<'a> {
    history: &'a History,
    task: &'a Running,
}

impl History {
    pub(super) fn answer_visits(self: &Arc<Self>) {
        self.cluster.on(self, |this, from, VisitedBy { pid }| async move {
            let task = this.processes.lock().get(pid);
            Ok(task.inspect(|task| task.visited.lock().push(from)).map(|task| task.role))
        });
        self.cluster.on(self, |this, _, EndVisit { pid }| async move {
            let Some(task) = this.processes.lock().remove(pid) else { return Ok(Files::default()) };
            Ok(this.settle(&task).await)
        });
    }

    fn neighbours(&self) -> Arc<Vec<ifs_proto::NodeId>> {
        let (routing, mut known) = (self.cluster.routing(), self.neighbours.lock());
        if known.0 != routing.view.epoch {
            let own = routing.view.member(routing.me).map(|me| &me.profile);
            let is_here = |it: &&Member| {
                own.is_some_and(|own| own.hostname == it.profile.hostname || own.machine == it.profile.machine)
            };
            let others = routing.view.live().filter(is_here).map(|member| member.id).filter(|&id| id != routing.me);
            *known = (routing.view.epoch, Arc::new(others.collect()));
        }
        known.1.clone()
    }

    /// The task that this process or thread belongs to.
    pub async fn task_of(&self, pid: u32) -> Option<Arc<Running>> {
        if self.processes.lock().is_empty() && self.neighbours().is_empty() {
            return None;
        }
        match Processes::owner_of(&self.processes, pid) {
            Owner::Task(task) => Some(task),
            Owner::Stranger(parent) => Box::pin(self.welcome(pid, parent)).await,
            Owner::Nobody => None,
        }
    }

    async fn welcome(&self, pid: u32, parent: u32) -> Option<Arc<Running>> {
        let request = VisitedBy { pid: parent };
        let ask = async |node| self.cluster.call_once(node, &request, Bytes::new()).await.ok()?.0;
        let answers = futures_util::future::join_all(Vec::from_iter(self.neighbours().iter().copied().map(ask))).await;
        let mut processes = self.processes.lock();
        let Some(role) = answers.into_iter().flatten().next() else {
            processes.ignore(pid);
            return None;
        };
        // A visitor's own node may have died.
        processes.prune().iter().for_each(|gone| self.stop_following(gone));
        Some(processes.get(parent).unwrap_or_else(|| processes.add(parent, role)))
    }

    pub(super) fn stop_following(&self, task: &Running) {
        task.trace.lock().written.keys().for_each(|&id| _ = self.writers.remove(task.pid, id));
    }

    pub fn observer<'a>(&'a self, task: &'a Option<Arc<Running>>) -> Option<Observer<'a>> {
        task.as_deref().filter(|task| task.role != Role::Rerun).map(|task| Observer { history: self, task })
    }

    /// Whether a task may have missed this name. The kernel must then not cache it, so that the task is seen to find it.
    pub fn was_missed(&self, dir: InodeId, name: &[u8]) -> bool {
        let missed = self.missed.lock();
        !missed.is_empty() && missed.contains(&mark(dir, name))
    }

    /// Call it for every open that may change the file, whoever makes it.
    pub fn note_writable_open(&self, id: InodeId, task: Option<&Running>) {
        self.writers.opened(id, task.map(|task| task.pid));
    }

    /// Call it before every change to the bytes of an open file. The kernel's own writes have the process id 0.
    pub async fn note_write(&self, id: InodeId, pid: u32) {
        match self.writers.is_news(id, pid) {
            true if pid == 0 => self.writers.wrote_back(id),
            true => self.writers.wrote(id, self.task_of(pid).await.map(|task| task.pid)),
            false => {}
        }
    }
}

impl Observer<'_> {
    fn path_in(&self, dir: InodeId, name: &[u8]) -> Option<PathBuf> {
        self.known(self.history.vfs.path_in(dir, name))
    }

    fn known<T>(&self, path: Option<T>) -> Option<T> {
        if path.is_none() {
            self.task.doubt(Doubt::Unnamed);
        }
        path
    }

    /// The paths by which the task may have come to the inode.
    async fn paths_of(&self, id: InodeId) -> Vec<PathBuf> {
        let mut paths = self.known(self.history.vfs.paths_of(id)).unwrap_or_default().into_vec();
        if paths.len() > 1 {
            let found = Box::pin(self.history.resolve_all(paths.iter().map(PathBuf::as_path))).await;
            let mut found = found.into_iter();
            paths.retain(|_| {
                found.next().is_some_and(|found| found.is_ok_and(|it| it.is_some_and(|it| it.inode == id)))
            });
            self.known(paths.first());
        }
        paths
    }

    /// `link` is the text of a symbolic link.
    pub async fn read(&self, inode: InodeId, number: u64, link: Option<&[u8]>) {
        if !self.task.trace.lock().is_own(inode) {
            for (at, path) in self.paths_of(inode).await.into_iter().enumerate() {
                self.task.trace.lock().read(path, Version { inode, number }, link.map(Vec::from), at > 0);
            }
        }
    }

    pub async fn opened_for_writing(&self, found: Found) {
        let is_known = self.task.trace.lock().written.contains_key(&found.inode);
        let paths = if is_known { Vec::new() } else { self.paths_of(found.inode).await };
        self.follow(paths.first().cloned(), found, Route::Opened);
        paths.into_iter().skip(1).for_each(|path| self.task.trace.lock().touch(path, found.inode, false));
    }

    /// Notes a file that the task has made and has open.
    pub fn created(&self, found: Found) {
        self.follow(None, found, Route::Opened);
    }

    pub(super) fn follow(&self, path: Option<PathBuf>, found: Found, route: Route) {
        if self.task.trace.lock().write(path, found, route) {
            let is_exposed = self.history.vfs.buffering_opens(found.inode) > u32::from(route == Route::Opened);
            self.history.writers.add(self.task.pid, found, is_exposed);
        }
    }

    pub async fn set_attributes(&self, id: InodeId) {
        if !self.task.trace.lock().is_own(id) {
            self.paths_of(id).await.into_iter().for_each(|path| self.task.trace.lock().touch(path, id, true));
        }
    }

    pub fn made(&self, dir: InodeId, name: &[u8], id: InodeId, is_link: bool) {
        self.history.missed.lock().remove(&mark(dir, name));
        self.path_in(dir, name).into_iter().for_each(|path| self.task.trace.lock().make(path, id, is_link));
    }

    pub fn removed(&self, dir: InodeId, name: &[u8]) {
        if let Some(gone) = self.path_in(dir, name).and_then(|path| self.task.trace.lock().remove(path)) {
            self.history.writers.remove(self.task.pid, gone);
        }
    }

    /// Call it before the rename, and what it gives afterwards. What a task moves is its input, unless it has made it.
    pub async fn renaming(
        &self,
        from: (InodeId, &[u8]),
        to: (InodeId, &[u8]),
    ) -> Result<impl FnOnce(Entry, Option<Entry>)> {
        if let Some(entry) = self.history.namespace.lookup(from.0, from.1).await? {
            self.takes(entry.inode).await?;
        }
        let paths = self.path_in(from.0, from.1).zip(self.path_in(to.0, to.1));
        Ok(move |moved, back| {
            paths.into_iter().for_each(|(from, to)| self.task.trace.lock().rename(from, to, moved, back))
        })
    }

    /// Notes a regular file that the task moves or links.
    pub async fn takes(&self, id: InodeId) -> Result<()> {
        if !self.task.trace.lock().is_own(id) {
            let inode = self.history.namespace.inode(id).await?;
            if inode.layout().is_ok() {
                self.read(id, inode.version, None).await;
            }
        }
        Ok(())
    }

    pub fn missed(&self, dir: InodeId, name: &[u8]) {
        if let Some(path) = (self.task.role == Role::Once).then(|| self.path_in(dir, name)).flatten() {
            self.task.trace.lock().miss(path);
            let mut missed = self.history.missed.lock();
            if missed.len() >= MAX_MISSED {
                missed.clear();
            }
            missed.insert(mark(dir, name));
        }
    }

    /// A task that has waited for a name does not depend on its being missing.
    pub fn found(&self, dir: InodeId, name: &[u8]) {
        self.history.vfs.path_in(dir, name).inspect(|path| _ = self.task.trace.lock().missing.remove(path));
    }

    /// A FIFO or socket that the task has not made may connect it to anybody.
    pub fn found_channel(&self, dir: InodeId, name: &[u8]) {
        let path = self.path_in(dir, name);
        if path.is_some_and(|path| !self.task.trace.lock().names.contains_key(&path)) {
            self.task.doubt(Doubt::Pipe);
        }
    }

    pub async fn listed(&self, id: InodeId, listing: &Listing) {
        self.paths_of(id).await.into_iter().for_each(|dir| self.task.trace.lock().list(dir, listing));
    }
}
