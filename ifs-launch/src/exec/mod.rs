//! Runs a command on a node of a running pool, for `ifs exec`.

mod descriptors;
mod guess;
pub mod rsh;
mod stand_in;
pub mod step;
mod terminal;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ifs_client::Client;
use ifs_proto::control::{Command, MAX_INODES};
use ifs_proto::tasks::{Assignment, Requirements, TaskId, TaskRequest};

use self::descriptors::Descriptors;
use crate::machine;
use crate::pool_paths::MountPoints;
use crate::processes::Variable;
use crate::task::search_path;
use crate::task_link::{Inherited, Link, Start};

/// The status of a task whose node has died or left. `timeout` and `env` give it for their own failures too.
pub const LOST: u8 = 125;
/// The daemon keeps this much of a command, for `ifs ps`.
const MAX_SHOWN_BYTES: usize = 4096;

pub struct Request {
    pub argv: Vec<OsString>,
    pub node: Option<String>,
    pub requirements: Requirements,
    pub seconds: f64,
    pub inputs: Inputs,
    pub reads_stdin: bool,
}

pub enum Inputs {
    Named(Vec<PathBuf>),
    Guessed,
}

/// Whether this user has started the pool. Another user's daemon would refuse a task, and must not see its environment.
pub fn is_own_pool(client: &Client) -> bool {
    rustix::net::sockopt::socket_peercred(client.socket()).is_ok_and(|daemon| daemon.uid == rustix::process::geteuid())
}

/// The tasks within which this process runs.
pub fn enclosing_tasks() -> Vec<TaskId> {
    env::var(Variable::TASK_CHAIN).unwrap_or_default().split(',').filter_map(|id| id.parse().ok().map(TaskId)).collect()
}

/// Runs the task through a resident launcher, and stands in for it. If a signal ends the task, it ends this process too.
pub fn run(mut client: Client, request: Request) -> Result<u8> {
    let Request { argv, node, requirements, seconds, inputs, reads_stdin } = request;
    let (cwd, mut descriptors) =
        (env::current_dir().context("cannot read the current directory")?, Descriptors::find(reads_stdin)?);
    let points = MountPoints::named_by(&mut client, argv.iter().map(OsString::as_os_str).chain([cwd.as_os_str()]))?;
    let mut inputs = match inputs {
        _ if node.is_some() => Vec::new(),
        Inputs::Named(paths) => client.inodes_at(&paths)?,
        Inputs::Guessed => guess::inputs(client.mount(), &cwd, &argv),
    };
    inputs.truncate(MAX_INODES);
    let request = TaskRequest { node, requirements, inputs, seconds, argv: shown(&argv) };
    let assignment: Assignment = client.call(&Command::Exec(request))?;
    let moved = |word: &OsStr| points.moved(word, &assignment.mount);
    let mut env = Vec::from_iter(env::vars_os());
    env.extend([("PATH".into(), search_path(env::var_os("PATH"))?), ("PWD".into(), moved(logical(&cwd).as_os_str()))]);
    let start = Start {
        argv: argv.iter().map(|word| moved(word)).collect(),
        cwd: moved(cwd.as_os_str()),
        env,
        caller_host: machine::hostname(),
        inherited: Inherited::of_this_process(),
        descriptors: descriptors.describe(assignment.is_local, client.mount().device(), moved),
        assignment: assignment.clone(),
    };
    stand_in::run(Link::new(client.socket().try_clone()?)?, start, descriptors)
}

/// The current directory by the name that the shell knows it by, which may lead through links.
pub fn logical(cwd: &Path) -> PathBuf {
    let identity = |path: &Path| path.metadata().map(|info| (info.dev(), info.ino())).ok();
    let named = env::var_os("PWD").map(PathBuf::from).filter(|named| named.is_absolute());
    named.filter(|named| named == cwd || identity(named) == identity(cwd)).unwrap_or_else(|| cwd.into())
}

fn shown(argv: &[OsString]) -> Vec<String> {
    let mut room = MAX_SHOWN_BYTES;
    let cut = |word: &OsString| {
        let mut word = word.to_string_lossy().into_owned();
        let allowed = Some(room).filter(|&room| room > 0)?;
        room = room.saturating_sub(word.len() + 1);
        if word.len() > allowed {
            word.replace_range(word.floor_char_boundary(allowed).., "…");
        }
        Some(word)
    };
    argv.iter().map_while(cut).collect()
}
