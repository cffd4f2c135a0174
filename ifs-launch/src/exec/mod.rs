//! Runs a command on a node of a running pool, for `ifs exec`.

mod descriptors;
mod guess;
mod inheritance;
mod once;
pub mod rsh;
mod stand_in;
pub mod step;
mod terminal;

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use ifs_client::Client;
use ifs_proto::control::{Command, MAX_INODES};
use ifs_proto::history::{Invocation, Redirection, Replay};
use ifs_proto::tasks::{Assignment, Requirements, TaskId, TaskRequest};

use self::descriptors::Descriptors;
use self::inheritance::Inheritance;
use self::once::Verdict;
use crate::machine;
use crate::pool_paths::MountPoints;
use crate::processes::Variable;
use crate::task::search_path;
use crate::task_link::{Exit, Inherited, Link, Purpose, Start};

/// The daemon keeps this much of a command, for `ifs ps`.
const MAX_SHOWN_BYTES: usize = 4096;

pub struct Request {
    pub argv: Vec<OsString>,
    pub node: Option<String>,
    /// Another node may take the task if that one turns it away.
    pub may_move: bool,
    pub requirements: Requirements,
    pub seconds: f64,
    pub inputs: Inputs,
    pub reads_stdin: bool,
    /// The task is skipped if it is done. These variables count in that.
    pub once: Option<Vec<OsString>>,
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
    let Request { argv, node, may_move, requirements, seconds, inputs, reads_stdin, once } = request;
    let (cwd, mut descriptors) =
        (env::current_dir().context("cannot read the current directory")?, Descriptors::find(reads_stdin)?);
    let points = MountPoints::named_by(&mut client, argv.iter().map(OsString::as_os_str).chain([cwd.as_os_str()]))?;
    let (own_mount, pool) = (client.mount().path().as_os_str().to_owned(), client.mount().device());
    let mut files = Inheritance::new(descriptors.inherited(), pool, once.is_some());
    let redirections = files.redirections();
    let invocation = |mount: &OsStr| {
        let redirected = |it: &Redirection| Redirection { path: points.moved(&it.path, mount), ..it.clone() };
        Invocation {
            argv: argv.iter().map(|word| points.moved(word, mount)).collect(),
            cwd: points.moved(cwd.as_os_str(), mount),
            mounts: BTreeSet::from([mount.into(), own_mount.clone()]).into_iter().collect(),
            redirections: redirections.iter().map(redirected).collect(),
        }
    };
    let asked =
        once.filter(|_| files.doubt.is_none()).map(|names| once::ask(&client, &invocation(&own_mount), &names, &files));
    let turn = match asked.transpose()? {
        Some(Verdict::Done(replay)) => {
            once::replay(&replay, &files)?;
            return attribute(&client, replay.task, files.new_files(&[1, 2])).map(|()| 0);
        }
        Some(Verdict::Run(turn)) => Some(turn),
        None => None,
    };
    files.release_pipes();
    let mut inputs = match inputs {
        _ if node.is_some() => Vec::new(),
        Inputs::Named(paths) => client.inodes_at(&paths)?,
        Inputs::Guessed => guess::inputs(client.mount(), &cwd, &argv),
    };
    inputs.truncate(MAX_INODES);
    let request = TaskRequest { node, may_move, requirements, inputs, seconds, argv: shown(&argv) };
    let assignment: Assignment = client.call(&Command::Exec(request))?;
    let moved = |word: &OsStr| points.moved(word, &assignment.mount);
    let mut env = Vec::from_iter(env::vars_os());
    env.extend([("PATH".into(), search_path(env::var_os("PATH"))?), ("PWD".into(), moved(logical(&cwd).as_os_str()))]);
    let start = Start {
        invocation: invocation(&assignment.mount),
        doubt: files.doubt,
        purpose: if turn.is_some() { Purpose::Once } else { Purpose::Plain },
        env,
        caller_host: machine::hostname(),
        inherited: Inherited::of_this_process(),
        descriptors: descriptors.describe(assignment.is_local, pool, moved),
        assignment: assignment.clone(),
    };
    let Exit { end, positions, printed } =
        stand_in::run(Link::new(client.socket().try_clone()?)?, start, &mut descriptors)?;
    // The task has run, and its status must not depend on what becomes of its record.
    let _ = attribute(&client, assignment.id, files.new_files(&descriptors.relayed(&positions)));
    let is_repeatable = |_: &_| end.status() == 0 && !descriptors.has_keys.load(SeqCst) && !files.has_outside_change();
    if let Some((mut turn, printed)) = turn.zip(printed).filter(is_repeatable) {
        let _ = turn.call::<()>(&Command::Remember(Replay { task: assignment.id, printed, offsets: files.offsets() }));
    }
    drop(descriptors);
    Ok(stand_in::end_like(end, &assignment.node))
}

/// Tells the pool of the files that this process has filled for the task.
fn attribute(client: &Client, task: TaskId, inodes: Vec<u64>) -> Result<()> {
    if inodes.is_empty() {
        return Ok(());
    }
    Ok(Client::connect(client.mount().clone())?.call(&Command::Attribute { task, inodes })?)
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
