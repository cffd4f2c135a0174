//! What a command and its local daemon say over the Unix socket.
//!
//! A mount's type in `/proc/self/mountinfo` is `fuse.ifs`, and its source is the socket's path. Each line sent is one
//! JSON [`Command`]; each line received is one JSON [`Answer`]. Commands on a connection run one after another, and
//! closing it cancels the one that runs. Files are named by `st_ino`, so the kernel has resolved the path and checked
//! the caller's rights.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::history::{OnceKey, Replay};
use crate::load::{Booking, NodeLoad, SlowChange};
use crate::tasks::{TaskId, TaskRequest};

/// The longest line that either side accepts.
pub const MAX_LINE_BYTES: u64 = 64 << 20;
/// The most inodes in one command.
pub const MAX_INODES: usize = 16_384;

/// A request to a daemon. Each variant's comment says what its [`Answer::Done`] holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answers with an [`Identity`], without asking other nodes.
    Identify,
    /// Answers with a [`PoolStatus`], fresh from every node that responds.
    Status,
    /// Answers with a `Vec<NodeJobs>`, from every node that responds.
    Jobs,
    /// Answers with a `Vec<Option<Location>>` in the order asked, which has `None` for an inode that is gone.
    /// Directories are not walked.
    Locate { inodes: Vec<u64> },
    /// Answers with this node's [`BookingList`](crate::load::BookingList), without asking other nodes.
    Bookings,
    /// Adds the bookings, unless the list's version has moved on from `seen`. Answers with a `bool` that says whether
    /// it did.
    Book { seen: Option<u64>, bookings: Vec<Booking> },
    /// Sends the change to every node, and answers with the [`SlowRule`](crate::load::SlowRule) that then holds.
    Slow(SlowChange),
    /// Answers with a `Vec<LostFile>`.
    Lost,
    /// Shows the absolute path `source` in the empty directory `inode`, and answers with `()`.
    Attach {
        source: OsString,
        inode: u64,
        write_back: bool,
        /// The job sees the folder at the source's own path, so symbolic links keep their text.
        #[serde(default)]
        in_place: bool,
        /// Patterns for the names that are never written back.
        #[serde(default)]
        scratch: Vec<String>,
    },
    /// Flushes the attachments that hold or lie below `inodes`, or all of them if none is given. After
    /// [`Answer::Progress`] lines it answers with a `Vec<Unsaved>`, which on success holds only notes.
    Flush {
        inodes: Vec<u64>,
        /// With a time limit, small files go first, and the answer lists what did not fit.
        #[serde(default)]
        within_ms: Option<u64>,
    },
    /// Looks at the source of this file or tree again, and answers with `()`.
    Refresh { inode: u64 },
    /// Flushes an attached directory and, if that saved everything, removes it from the pool. Answers with a
    /// `Vec<Unsaved>`.
    Detach { inode: u64 },
    /// Copies regular files to `nodes`, or to all if none is given. After [`Answer::Progress`] lines it answers with
    /// `()`.
    Broadcast { inodes: Vec<u64>, nodes: Vec<String> },
    /// Answers with an [`Assignment`](crate::tasks::Assignment) once a node has room for the task. From then on the
    /// connection leads to the task's parent on that node, and closing it ends the task.
    Exec(TaskRequest),
    /// Answers with a `Vec<TaskStatus>`, from every node that responds.
    Tasks,
    /// Answers with a [`Replay`] if an equal task is done, and otherwise with `None` once no equal task runs. Equal
    /// tasks then wait until this connection closes. `is_merged` says that standard output and error go to one place.
    Once { key: OnceKey, is_merged: bool },
    /// Notes that the task for the connection's `Once` has succeeded, and answers with `()`.
    Remember(Replay),
    /// Notes that the task's caller has written its output to these files, and answers with `()`.
    Attribute { task: TaskId, inodes: Vec<u64> },
    /// Answers with the file's [`Lineage`](crate::history::Lineage).
    Why { inode: u64 },
    /// Answers with the job's [`Figures`](crate::figures::Figures).
    Figures,
    /// Starts the resident launcher of every node that lacks one, and answers with the process id of this node's.
    StartLaunchers,
    /// Saves a checkpoint in the absolute path `dir`, and answers with [`Saved`].
    Checkpoint { dir: OsString },
    /// Moves everything off the nodes, and answers with `()` once they can be released.
    Drain {
        nodes: Vec<String>,
        /// The tasks within which the command runs. To wait for them would be to wait for itself.
        #[serde(default)]
        within: Vec<TaskId>,
    },
    /// Counts the files that nothing outside the pool has, and answers with [`Dropped`].
    Dropped,
    /// Has this node report from now on that it is ending, although it is still mounted. Answers with `()`.
    AnnounceEnding,
    /// Stops the pool without flushing. Answers with `()` once every other daemon has unmounted, and then this one
    /// follows.
    Stop,
}

impl Command {
    /// Whether users other than the pool's own may send it, under `--allow-other`.
    pub fn is_query(&self) -> bool {
        matches!(self, Self::Identify | Self::Status | Self::Jobs | Self::Locate { .. })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer<T> {
    /// More lines follow.
    Progress {
        done_bytes: u64,
        total_bytes: u64,
    },
    Done(T),
    /// One line for the user.
    Failed(String),
}

/// How the daemons were started, and so how a node is reached without them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LauncherKind {
    Local,
    Slurm {
        job: String,
    },
    #[default]
    Ssh,
    Pbs {
        job: String,
    },
    Lsf,
    GridEngine,
    Flux,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub node: String,
    pub mount: OsString,
    pub pool_dir: OsString,
    pub launcher: LauncherKind,
    pub pid: u32,
    /// Where the pool is saved before it ends.
    pub checkpoint: Option<OsString>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    /// The nodes come in the order in which they joined.
    pub nodes: Vec<NodeStatus>,
    /// The number of closed files, node logs and voters that lack a copy or stand-in.
    pub degraded: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    Slow,
    Draining,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub state: NodeState,
    /// `IP:PORT` of its QUIC endpoint.
    pub address: String,
    pub hostname: String,
    pub mount: OsString,
    pub labels: Vec<String>,
    /// This is `None` if the node did not answer.
    pub report: Option<NodeReport>,
}

/// What a node says of itself. Counters run from its daemon's start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeReport {
    pub pid: u32,
    pub mounted: bool,
    /// Whether it has been told to end, and stays mounted only while the job cleans up.
    #[serde(default)]
    pub ending: bool,
    pub ram: TierSpace,
    pub ssd: TierSpace,
    /// Bytes that the kernel asked for and this node held already. Page cache hits never reach the daemon.
    pub local_read_bytes: u64,
    /// Bytes fetched from other nodes.
    pub remote_read_bytes: u64,
    /// Bytes read from the global file system.
    pub global_read_bytes: u64,
    pub written_bytes: u64,
    /// Bytes served to other nodes.
    pub sent_bytes: u64,
    /// File calls that the pool answered.
    #[serde(default)]
    pub requests: u64,
    /// Calls made to the file systems of attached folders.
    #[serde(default)]
    pub global_calls: u64,
    /// Bytes written back to the global file system.
    #[serde(default)]
    pub global_written_bytes: u64,
    /// Files written back to the global file system.
    #[serde(default)]
    pub saved_files: u64,
    /// Bytes of attached files that were read from the pool instead of the global file system.
    #[serde(default)]
    pub cache_hit_bytes: u64,
    /// The write-back backlog among the files whose records this node owns.
    pub unsaved_files: u64,
    pub unsaved_bytes: u64,
    /// The number of files, among those whose records this node owns, that have fewer copies than they should.
    pub degraded_files: u64,
    pub inodes: u64,
    /// The tasks that run or wait on it or have their callers there, and the files that are open.
    #[serde(default)]
    pub in_use: u64,
    /// The tasks that have been started on it, and those of its callers that were skipped as done.
    #[serde(default)]
    pub started_tasks: u64,
    #[serde(default)]
    pub skipped_tasks: u64,
    /// The lost files that it has made again.
    #[serde(default)]
    pub remade_files: u64,
    pub load: NodeLoad,
}

/// One node's background jobs, by their names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeJobs {
    pub name: String,
    pub jobs: BTreeMap<String, JobCount>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct JobCount {
    pub running: u64,
    /// Counts from the daemon's start.
    pub started: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TierSpace {
    pub size_bytes: u64,
    /// Bytes that cannot be evicted.
    pub used_bytes: u64,
    pub cached_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub size: u64,
    /// Bytes by node name, copies included.
    pub nodes: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LostFile {
    /// This is relative to the mount.
    pub path: OsString,
    pub size: u64,
    pub lost_bytes: u64,
}

/// A path that write-back did not bring to the global file system as the pool has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unsaved {
    /// Where it should be on the global file system.
    pub path: OsString,
    pub cause: String,
    /// A note is shown to the user, but is not a failure: for example, a newer file at the target was left alone.
    #[serde(default)]
    pub is_note: bool,
}

/// The regular files that would vanish if the pool stopped now, because no attached folder or checkpoint has them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dropped {
    pub total: FileCount,
    /// The top-level folders with the most of their bytes, largest first. An empty name is the mount's root.
    pub folders: Vec<(OsString, FileCount)>,
    /// The scratch that the job has made or written to, which the figures above leave out.
    #[serde(default)]
    pub scratch: FileCount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileCount {
    pub files: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for FileCount {
    fn add_assign(&mut self, other: Self) {
        self.files += other.files;
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl std::iter::Sum for FileCount {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        let mut total = Self::default();
        counts.for_each(|count| total += count);
        total
    }
}

/// A committed checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Saved {
    pub generation: u64,
    pub files: u64,
    /// The number of files of which the pool had lost bytes.
    pub lost_files: u64,
    /// If files were lost, the older generation that the folder keeps because it has none.
    #[serde(default)]
    pub last_whole_generation: Option<u64>,
    pub written_bytes: u64,
    pub seconds: f64,
}
