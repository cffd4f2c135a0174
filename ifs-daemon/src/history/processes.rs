//! Finds the task that a process belongs to.
//!
//! A task's parent leads its session and adopts its orphans. So the session's id names the task, unless a process has
//! begun a session of its own, and then its ancestors do.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::history::Doubt;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::trace::Trace;
use crate::runtime::clock::Instant;

/// The name that a task's parent gives itself.
pub const PARENT_NAME: &std::ffi::CStr = c"ifs-task";
/// What was found out about other sessions is forgotten this often, since their ids are used again.
const FORGET_EVERY: Duration = Duration::from_secs(1);
const MAX_ANCESTORS: usize = 4096;

/// A task that is running on this machine.
pub struct Running {
    /// That of its parent.
    pub pid: u32,
    pub role: Role,
    pub(super) trace: Mutex<Trace>,
    /// The other daemons on this machine whose mounts it has used.
    pub(super) visited: Mutex<Vec<ifs_proto::NodeId>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Role {
    Plain,
    /// It may be skipped next time, so the names that it misses count too.
    Once,
    /// It makes lost files again, and gets no record.
    Rerun,
}

impl Running {
    pub fn doubt(&self, doubt: Doubt) {
        self.trace.lock().doubts.insert(doubt);
    }
}

pub enum Owner {
    Task(Arc<Running>),
    /// The process id of the parent of a task that is not known here.
    Stranger(u32),
    Nobody,
}

#[derive(Default)]
pub struct Processes {
    tasks: FxHashMap<u32, Arc<Running>>,
    /// For other sessions, the parent of the task that they lie within.
    sessions: FxHashMap<u32, Option<u32>>,
    since: Option<Instant>,
}

impl Processes {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn add(&mut self, pid: u32, role: Role) -> Arc<Running> {
        let (trace, visited) = Default::default();
        self.sessions.retain(|&session, parent| session != pid && *parent != Some(pid));
        self.tasks.entry(pid).insert_entry(Arc::new(Running { pid, role, trace, visited })).get().clone()
    }

    pub fn get(&self, pid: u32) -> Option<Arc<Running>> {
        self.tasks.get(&pid).cloned()
    }

    pub fn remove(&mut self, pid: u32) -> Option<Arc<Running>> {
        self.tasks.remove(&pid)
    }

    /// Forgets the tasks whose parents are gone.
    pub fn prune(&mut self) -> Vec<Arc<Running>> {
        self.tasks.extract_if(|&pid, _| session_of(pid) != Some(pid)).map(|gone| gone.1).collect()
    }

    /// `pid` may be a thread's.
    pub fn owner_of(this: &Mutex<Self>, pid: u32) -> Owner {
        let Some(session) = session_of(pid) else { return Owner::Nobody };
        {
            let mut this = this.lock();
            if let Some(task) = this.get(session) {
                return Owner::Task(task);
            }
            if this.since.is_none_or(|since| since.elapsed() > FORGET_EVERY) {
                (this.sessions, this.since) = (FxHashMap::default(), Some(Instant::now()));
            }
            if let Some(parent) = this.sessions.get(&session) {
                return parent.and_then(|parent| this.get(parent)).map_or(Owner::Nobody, Owner::Task);
            }
        }
        let Ok(parent) = parent_above(pid) else { return Owner::Nobody };
        let mut this = this.lock();
        let task = parent.map(|parent| this.get(parent).ok_or(parent));
        if let Some(Err(parent)) = task {
            return Owner::Stranger(parent);
        }
        this.sessions.insert(session, parent);
        task.and_then(Result::ok).map_or(Owner::Nobody, Owner::Task)
    }

    /// Notes that no daemon of the pool knows the stranger to whom this process belongs.
    pub fn ignore(&mut self, pid: u32) {
        self.sessions.extend(session_of(pid).map(|session| (session, None)));
    }
}

fn session_of(pid: u32) -> Option<u32> {
    // rustix takes the 0 that stands for a session outside this namespace for impossible.
    let session = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(pid.try_into().ok().filter(|&pid| pid > 0)?)));
    session.ok()?.as_raw().try_into().ok().filter(|&session| session > 0)
}

/// The nearest ancestor that is a task's parent. It reads `status`, because reading `stat` waits while the process is in
/// `execve`, which may be waiting for this daemon.
fn parent_above(pid: u32) -> Result<Option<u32>, ()> {
    let (mut at, mut restarts) = (pid, 0);
    for _ in 0..MAX_ANCESTORS {
        let Ok(status) = std::fs::read(format!("/proc/{at}/status")) else {
            // An ancestor has just ended, and its children have a new parent.
            (at, restarts) = (pid, restarts + 1);
            if restarts > 3 {
                return Err(());
            }
            continue;
        };
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let number = |name| field(name).and_then(|text| text.parse::<u32>().ok());
        if field("Name:").is_some_and(|name| name.as_bytes() == PARENT_NAME.to_bytes()) {
            return Ok(number("Tgid:"));
        }
        let Some(parent) = number("PPid:").filter(|&parent| parent > 1) else { break };
        at = parent;
    }
    Ok(None)
}
