//! A remote shell for MPI that starts its command as a task, and so in the job's view and with no login or step.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, NodeState, NodeStatus, PoolStatus};

use super::{Inputs, Request};

/// `words` are options, which are ignored, a host, and a command for the shell.
pub fn run(words: &[OsString]) -> Result<u8> {
    let first = words.iter().position(|word| !word.as_encoded_bytes().starts_with(b"-"));
    let (host, command) = first.and_then(|at| words[at..].split_first()).context("no host is given")?;
    let (host, mut client) = (host.to_string_lossy(), Client::connect(Mount::from_env()?)?);
    let PoolStatus { nodes, .. } = client.query(&Command::Status)?;
    let short = |name: &str| name.split('.').next().unwrap_or(name).to_ascii_lowercase();
    let is_it = |node: &&NodeStatus| match host.parse::<IpAddr>() {
        Ok(ip) => node.address.parse::<SocketAddr>().is_ok_and(|address| address.ip() == ip),
        Err(_) => [&node.name, &node.hostname].into_iter().any(|name| short(name) == short(&host)),
    };
    let node = nodes.iter().filter(|node| node.state != NodeState::Down).find(is_it);
    let node = Some(node.with_context(|| format!("{host} is not a live node of the pool"))?.name.clone());
    let argv = vec!["sh".into(), "-c".into(), command.join(" ".as_ref())];
    super::run(
        client,
        Request {
            argv,
            node,
            may_move: false,
            requirements: Default::default(),
            seconds: 1.0,
            inputs: Inputs::Guessed,
            reads_stdin: true,
            once: None,
        },
    )
}
