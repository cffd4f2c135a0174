//! Skips a task that is done, for `ifs exec --once`, and does what its caller would have seen it do.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use ifs_client::Client;
use ifs_proto::codec;
use ifs_proto::control::Command;
use ifs_proto::history::{Invocation, OnceKey, Replay, replace_folder};

use super::inheritance::Inheritance;
use crate::task_link;

pub enum Verdict {
    Done(Replay),
    /// Equal tasks wait until this connection closes.
    Run(Client),
}

/// Waits for equal tasks that are running. `variables` are the names of those that count.
pub fn ask(client: &Client, task: &Invocation, variables: &[OsString], files: &Inheritance) -> Result<Verdict> {
    let (mut client, is_merged) = (Client::connect(client.mount().clone())?, files.is_merged());
    let key = key(client.mount().path(), task, variables)?;
    Ok(client.call::<Option<Replay>>(&Command::Once { key, is_merged })?.map_or(Verdict::Run(client), Verdict::Done))
}

fn key(mount: &Path, task: &Invocation, variables: &[OsString]) -> Result<OnceKey> {
    // No word can hold this byte, and the next job has another mount point.
    let plain = |text: &OsStr| replace_folder(text, mount.as_os_str(), OsStr::from_bytes(b"\0"));
    let stamp = |path: &Path| path.metadata().ok().map(|info| (info.len(), info.mtime(), info.mtime_nsec()));
    let mut variables = Vec::from_iter(variables.iter().map(|name| (name, env::var_os(name).map(|it| plain(&it)))));
    variables.sort();
    variables.dedup();
    // The pool sees no file outside it, so these are compared by their sizes and times.
    let program =
        task.argv.first().filter(|word| word.as_bytes().contains(&b'/')).map(|it| Path::new(&task.cwd).join(it));
    let pool = mount.metadata()?.dev();
    let program = program.filter(|path| path.metadata().is_ok_and(|info| info.dev() != pool)).map(|path| stamp(&path));
    let redirections = task.redirections.iter().filter(|it| !it.is_printed()).map(|it| {
        (
            &it.numbers,
            plain(&it.path),
            it.reads,
            it.writes,
            it.offset.filter(|_| it.reads),
            it.inode.is_none().then(|| stamp(it.path.as_ref())),
        )
    });
    let (argv, redirections) = (Vec::from_iter(task.argv.iter().map(|word| plain(word))), Vec::from_iter(redirections));
    // A task that starts its own command again must not wait for itself.
    let depth = super::enclosing_tasks().len();
    Ok(blake3::hash(&codec::encode(&(argv, plain(&task.cwd), variables, program, redirections, depth))?).into())
}

pub fn replay(Replay { printed, offsets, .. }: &Replay, files: &Inheritance) -> Result<()> {
    files.seek(offsets)?;
    for (number, bytes) in &printed.pieces {
        let Some(file) = files.file(*number) else { continue };
        match task_link::write_all(file, bytes) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => (),
            written => written.context("cannot write the task's output")?,
        }
    }
    Ok(())
}
