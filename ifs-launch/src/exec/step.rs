//! Runs a task as a Slurm step or an ssh login of its own. That is slow, but needs no right to the pool's launchers.

use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, bail, ensure};
use ifs_client::Client;
use ifs_proto::control::{Command, Identity, LauncherKind, NodeState, PoolStatus};

use crate::entry::Entry;
use crate::launcher::{self, Route};
use crate::pool_paths::MountPoints;
use crate::task::{Target, Task};

/// Runs `argv` on the node of this name, by the way that the pool was started. `prefers_ssh` overrides Slurm.
pub fn run_on(mut client: Client, name: &str, argv: Vec<OsString>, prefers_ssh: bool, reads_stdin: bool) -> Result<u8> {
    let own: Identity = client.query(&Command::Identify)?;
    let PoolStatus { nodes, .. } = client.query(&Command::Status)?;
    let node = nodes.iter().rfind(|node| node.name == name).with_context(|| {
        let names: Vec<_> = nodes.iter().take(20).map(|node| node.name.as_str()).collect();
        format!("the pool has no node {name:?}; it has {}", names.join(", "))
    })?;
    let Some(report) = node.report.as_ref().filter(|_| node.state != NodeState::Down) else { bail!("{name} is down") };
    let cwd = std::env::current_dir().context("cannot read the current directory")?;
    let points = MountPoints::named_by(&mut client, argv.iter().map(OsString::as_os_str).chain([cwd.as_os_str()]))?;
    let moved = |word: &OsStr| points.moved(word, &node.mount);
    let (mut argv, mut cwd) = (Vec::from_iter(argv.iter().map(|word| moved(word))), moved(cwd.as_os_str()));
    let is_overridden = prefers_ssh && launcher::of(&own.launcher).job_marker().is_some();
    let route =
        launcher::of(if is_overridden { &LauncherKind::Ssh } else { &own.launcher }).route_to(&own.node, node, &nodes);
    if client.mount().has_binds() {
        ensure!(route != Route::Here || name == own.node, "only --launcher daemon reaches {name}'s view of an overlay");
        argv.splice(..0, Entry::new(&own, Some(name.into()), std::mem::replace(&mut cwd, "/".into())).prefix()?);
    }
    if !reads_stdin {
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    }
    drop(client);
    let target = Target { node: name.into(), route, mount: node.mount.clone(), pid: report.pid };
    Task { target, argv, cwd, env: Vec::new(), unset: Vec::new() }.exec()
}
