//! What commands, launchers and daemons say about the tasks that have run.
//!
//! The types that are marked as stored are part of checkpoints. Nothing in them may change or move.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};

use crate::tasks::TaskId;

/// A task that has printed more than this always runs.
pub const MAX_PRINTED_BYTES: usize = 64 << 10;

/// Stored. Why a task's record may not tell all that its result depends on, so that it is never skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Doubt {
    Pipe,
    OutsideOutput,
    SharedOutput,
    ExtendedOutput,
    UsedPool,
    LeftProcesses,
    TooManyFiles,
    Unnamed,
    Unfinished,
}

impl Doubt {
    pub fn text(self) -> &'static str {
        match self {
            Self::Pipe => "it had a pipe, socket or device to read from; `ifs exec -n` closes standard input",
            Self::OutsideOutput => "it was given a socket or device to write to",
            Self::SharedOutput => "others wrote to one of its outputs too",
            Self::ExtendedOutput => "it changed a file that had bytes already",
            Self::UsedPool => "it started other tasks or steps, or gave the pool commands",
            Self::LeftProcesses => "it left processes running",
            Self::TooManyFiles => "it used more files than a record holds",
            Self::Unnamed => "it used a file whose path is not known",
            Self::Unfinished => "its end was not seen",
        }
    }
}

/// Stored. A regular file that a task has open from its start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redirection {
    pub numbers: Vec<i32>,
    /// As the task's node has it.
    pub path: OsString,
    /// A file outside the pool has none.
    pub inode: Option<u64>,
    pub reads: bool,
    pub writes: bool,
    /// `None` if it was opened for appending.
    pub offset: Option<u64>,
}

impl Redirection {
    /// Whether it takes only what the task prints.
    pub fn is_printed(&self) -> bool {
        self.writes && self.numbers.iter().all(|number| [1, 2].contains(number))
    }
}

/// Stored. What a task needs to run again, and may hold secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Environment {
    pub variables: Vec<(OsString, OsString)>,
    pub umask: u32,
    /// The soft limits on the stack's size and on open files.
    pub stack_bytes: u64,
    pub descriptors: u64,
}

/// Stored. What is known of a task before it starts. Its paths are those of its node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Invocation {
    pub argv: Vec<OsString>,
    pub cwd: OsString,
    /// The mount points of the task and of its caller.
    pub mounts: Vec<OsString>,
    pub redirections: Vec<Redirection>,
}

/// A task's parent tells its daemon this, and starts the task once that has answered.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Beginning {
    /// The parent's process id, which is also that of the task's session.
    pub pid: u32,
    pub invocation: Invocation,
    pub environment: Environment,
    pub doubt: Option<Doubt>,
    pub is_once: bool,
}

/// A task's parent tells its daemon this once the task's files are closed, and reports the end when that has answered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    /// As a shell gives it.
    pub status: u8,
    pub doubt: Option<Doubt>,
    /// Why it could not be started.
    pub refusal: Option<String>,
}

/// Has a launcher run a task again, where a hidden folder stands in for the pool.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rerun {
    pub invocation: Invocation,
    pub environment: Environment,
    /// The folder's name at the top of the mount.
    pub folder: OsString,
    /// The mount points of all of the pool's nodes, of which this machine may have several.
    pub mounts: Vec<OsString>,
    /// The read-only attached folders, from the top of the pool. The task sees the real ones.
    pub sources: Vec<OsString>,
}

/// Stands for a command, its directory, and all else that makes two tasks equal.
pub type OnceKey = [u8; 32];

/// Stored. What the caller of a task that is skipped does in its place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    pub task: TaskId,
    pub printed: Printed,
    /// Each input that is a regular file, by its descriptor's number, and where the task left it.
    pub offsets: Vec<(i32, u64)>,
}

/// Stored. A task's standard output and error.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Printed {
    /// Each piece with its descriptor's number.
    pub pieces: Vec<(i32, Vec<u8>)>,
    /// Both went to one place, so it is not known which was which.
    pub is_merged: bool,
}

/// The tasks behind a file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// Each comes before those that made its inputs.
    pub tasks: Vec<PastTask>,
    /// There are more than are listed.
    pub is_cut_short: bool,
}

/// A task that has ended. Its paths are those at which the asking node's job sees the files now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastTask {
    pub id: TaskId,
    pub argv: Vec<String>,
    pub cwd: String,
    pub node: String,
    /// In seconds since 1970.
    pub started: f64,
    pub seconds: f64,
    pub status: u8,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// Why `--once` would not skip it.
    pub doubts: Vec<String>,
}

/// Replaces each mention of the folder `from` in `text`, which may be a script.
pub fn replace_folder(text: &OsStr, from: &OsStr, to: &OsStr) -> OsString {
    let (text, from, mut out, mut at) = (text.as_bytes(), from.as_bytes(), Vec::new(), 0);
    let is_of_name = |at: usize| {
        text.get(at).is_some_and(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"._".contains(byte))
    };
    while at < text.len() {
        let is_mention = !from.is_empty() && text[at..].starts_with(from);
        let end = at + from.len();
        if is_mention && !is_of_name(end) && text.get(end) != Some(&b'-') && !is_of_name(at.wrapping_sub(1)) {
            out.extend(to.as_bytes());
            at = end;
        } else {
            out.push(text[at]);
            at += 1;
        }
    }
    OsString::from_vec(out)
}

#[test]
fn only_whole_folders_are_replaced() {
    let replaced = |text: &str| replace_folder(text.as_ref(), "/m".as_ref(), "/far".as_ref());
    assert_eq!(replaced("cat /m/a >'/m/b'; cd /m; x=/m:/m/c"), "cat /far/a >'/far/b'; cd /far; x=/far:/far/c");
    for same in ["/m2/a", "/m-old", "/home/m/a", "./m", ""] {
        assert_eq!(replaced(same), same);
    }
}
