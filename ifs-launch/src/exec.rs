//! Runs a command on a chosen node of a running pool, for `ifs exec`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use ifs_client::Client;
use ifs_proto::control::{Command, Identity, NodeState, PoolStatus};

use crate::launcher;
use crate::pool_paths::MountPoints;
use crate::task::{Target, Task};

/// Runs `argv` on the node of this name, with paths under this machine's mount moved to that node's.
pub fn run_on(mut client: Client, name: &str, argv: Vec<OsString>) -> Result<ExitCode> {
    let own: Identity = client.query(&Command::Identify)?;
    let PoolStatus { nodes, .. } = client.query(&Command::Status)?;
    let node = nodes.iter().rfind(|node| node.name == name).with_context(|| {
        let names: Vec<_> = nodes.iter().take(20).map(|node| node.name.as_str()).collect();
        format!("the pool has no node {name:?}; it has {}", names.join(", "))
    })?;
    let Some(report) = node.report.as_ref().filter(|_| node.state != NodeState::Down) else { bail!("{name} is down") };
    let cwd = std::env::current_dir().context("cannot read the current directory")?;
    let words = || argv.iter().map(OsString::as_os_str).chain([cwd.as_os_str()]);
    let is_named = |point: &&Path| words().any(|word| translate(word, [*point].into_iter(), "".as_ref()) != word);
    let points = MountPoints::among(&mut client, nodes.iter().map(|node| Path::new(&node.mount)).filter(is_named))?;
    let moved = |word: &OsStr| translate(word, points.iter(), &node.mount);
    let task = Task {
        target: Target {
            node: name.into(),
            route: launcher::of(&own.launcher).route_to(&own.node, node, &nodes),
            mount: node.mount.clone(),
            pid: report.pid,
        },
        argv: argv.iter().map(|word| moved(word)).collect(),
        cwd: moved(cwd.as_os_str()),
        env: Vec::new(),
        unset: Vec::new(),
    };
    drop(client);
    Ok(task.exec()?.into())
}

/// Moves a word that is a path under one of `points`, or `KEY=` and such a path, under `mount`.
fn translate<'a>(word: &OsStr, points: impl Iterator<Item = &'a Path>, mount: &OsStr) -> OsString {
    let bytes = word.as_bytes();
    let key_end = bytes.iter().position(|byte| b"=/ ".contains(byte)).filter(|&at| bytes[at] == b'=');
    let (key, path) = bytes.split_at(key_end.map_or(0, |at| at + 1));
    let mut rests = points.filter_map(|point| path.strip_prefix(point.as_os_str().as_bytes()));
    match rests.find(|rest| rest.first().is_none_or(|&byte| byte == b'/')) {
        Some(rest) => OsStr::from_bytes(&[key, mount.as_bytes(), rest].concat()).into(),
        None => word.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_under_the_mount_move() {
        let moved = |word: &str| translate(word.as_ref(), [Path::new("/m/n1")].into_iter(), "/far".as_ref());
        assert_eq!(moved("/m/n1"), "/far");
        assert_eq!(moved("/m/n1/a=b/"), "/far/a=b/");
        assert_eq!(moved("--out=/m/n1/x"), "--out=/far/x");
        for same in ["/m/n10/x", "cat /m/n1/x", "echo a=/m/n1", "", "="] {
            assert_eq!(moved(same), same);
        }
    }
}
