//! Runs a task again for `--remake`, in a mount namespace where a hidden folder stands in for the pool.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ifs_client::Mount;
use ifs_proto::history::{Beginning, Ending, Redirection, Rerun};
use ifs_proto::tasks::{Assignment, TaskId};

use super::daemon::Daemon;
use super::parent;
use crate::settings::LauncherSetup;
use crate::task_link::{Descriptor, Inherited, Kind, Link, Start};
use crate::view::{self, Binding};

/// The daemon is the task's caller, so the task ends if that closes `link`.
pub fn run(setup: &LauncherSetup, link: Link, daemon: OwnedFd) -> Result<()> {
    let (rerun, _) = link.receive_message::<Rerun>()?;
    let daemon = Daemon::begin(daemon, &Beginning { pid: std::process::id(), ..Beginning::default() });
    match enter_folder(setup, &rerun).and_then(|()| describe(setup, rerun)) {
        Ok((start, passed)) => parent::supervise(setup, link, daemon, &start, passed),
        Err(error) => {
            daemon.finish(&Ending { status: 1, doubt: None, refusal: Some(format!("{error:#}")) });
            Ok(())
        }
    }
}

fn enter_folder(setup: &LauncherSetup, rerun: &Rerun) -> Result<()> {
    let (folder, mount) = (setup.mount.join(&rerun.folder), &*setup.mount);
    let is_source = |name: &&std::ffi::OsString| rerun.sources.contains(name);
    let bind = |source: PathBuf, target: &Path, is_needed| Binding { source, target: target.into(), is_needed };
    let is_ours = |point: &&Path| *point != mount && rerun.mounts.iter().any(|ours| ours == point.as_os_str());
    let others = Mount::all()?;
    let mut bindings =
        Vec::from_iter(others.iter().map(Mount::path).filter(is_ours).map(|it| bind(folder.clone(), it, false)));
    bindings.push(bind(folder.clone(), mount, true));
    bindings.extend(rerun.sources.iter().map(|name| bind(mount.join(name), &mount.join(name), false)));
    bindings.extend(setup.binds.iter().map(|it| match it.name.as_ref().filter(|name| !is_source(name)) {
        Some(name) => bind(folder.join(name), &it.path, true),
        None => bind(it.path.to_path_buf(), &it.path, false),
    }));
    view::create_with(bindings, "--remake needs a user namespace")
}

fn describe(setup: &LauncherSetup, Rerun { invocation, environment, .. }: Rerun) -> Result<(Start, Vec<OwnedFd>)> {
    let (mut descriptors, mut passed) = (Vec::new(), Vec::new());
    for Redirection { numbers, path, reads, writes, offset, .. } in invocation.redirections {
        let mut options = File::options();
        let opened = options.read(reads).write(writes).append(writes && offset.is_none()).create(writes).open(&path);
        let mut file = opened.with_context(|| format!("cannot open {path:?}"))?;
        file.seek(SeekFrom::Start(offset.unwrap_or(0)))?;
        descriptors.push(Descriptor { numbers, kind: Kind::Passed });
        passed.push(file.into());
    }
    let unused = (0..3).filter(|number| descriptors.iter().all(|given| !given.numbers.contains(number)));
    descriptors.push(Descriptor { numbers: unused.collect(), kind: Kind::Null });
    let (node, mount, (gpus, caller_gpus)) = (setup.node.clone(), setup.mount.as_os_str().into(), Default::default());
    let start = Start {
        assignment: Assignment { id: TaskId(0), node, mount, is_local: false, gpus, caller_gpus },
        invocation: ifs_proto::history::Invocation { redirections: Vec::new(), ..invocation },
        inherited: Inherited::of_this_process().as_in(&environment),
        env: environment.variables,
        caller_host: String::new(),
        descriptors,
        doubt: None,
        purpose: crate::task_link::Purpose::Rerun,
    };
    Ok((start, passed))
}
