//! Reaches hosts over ssh. This also serves for daemons that were started by hand.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ifs_proto::control::{LauncherKind, NodeStatus};

use super::{Launcher, Route};
use crate::machine;

/// Starts the label that gives the destination by which a node was reached.
const LABEL: &str = "ssh=";

pub(super) struct Ssh;

impl Launcher for Ssh {
    fn ifs_on(&self, destination: &str, args: &[&str]) -> Result<Command> {
        let program = [machine::own_program()?.into()].into_iter();
        command(destination, &Vec::from_iter(program.chain(args.iter().map(OsString::from))))
    }

    fn route_to(&self, own_node: &str, node: &NodeStatus, all: &[NodeStatus]) -> Route {
        route(own_node, node, all, ip_of(node).is_some_and(|ip| ip.is_loopback()))
    }

    fn passes_environment(&self) -> bool {
        false
    }

    fn is_busy_refusal(&self, errors: &[String]) -> bool {
        is_busy_refusal(errors)
    }

    fn label(&self, destination: &str) -> Option<String> {
        Some(format!("{LABEL}{destination}"))
    }
}

/// Builds the ssh that runs `remote`, a program and its arguments, at `destination`.
pub(super) fn command(destination: &str, remote: &[OsString]) -> Result<Command> {
    ensure!(!destination.starts_with('-'), "{destination:?} is not a host name");
    let own = std::env::var("IFS_SSH").ok().filter(|words| !words.trim().is_empty());
    let words = shlex::split(own.as_deref().unwrap_or("ssh")).context("IFS_SSH has an open quote")?;
    let (program, options) = words.split_first().context("IFS_SSH names no program")?;
    let remote = [b"exec".as_slice()].into_iter().chain(remote.iter().map(|word| word.as_bytes()));
    let mut ssh = Command::new(program);
    ssh.args(options).args(["-T", "-o", "BatchMode=yes", destination]);
    ssh.arg(OsStr::from_bytes(&shlex::bytes::try_join(remote)?));
    Ok(ssh)
}

/// Makes a word safe to pass through a remote shell.
pub(super) fn quote(word: &OsStr) -> Result<OsString> {
    Ok(OsStr::from_bytes(&shlex::bytes::try_quote(word.as_bytes())?).into())
}

/// sshd drops connections without a reason while more than `MaxStartups` are logging in. A refused login may be dropped
/// in the same way, but comes with a reason, and repeating it could get the user banned.
pub(super) fn is_busy_refusal(errors: &[String]) -> bool {
    let says = |words: &[&str]| errors.iter().any(|line| words.iter().any(|word| line.contains(word)));
    says(&["_exchange_identification", "Connection closed by", "Connection reset by"]) && !says(&["denied"])
}

/// With `may_be_here`, a node that has this machine's host name is taken to be on this machine.
pub(super) fn route(own_node: &str, node: &NodeStatus, all: &[NodeStatus], may_be_here: bool) -> Route {
    let launched_as = node.labels.iter().find_map(|label| label.strip_prefix(LABEL));
    // A host name that several machines go by leads to at most one of them.
    let is_ambiguous = all.iter().any(|other| other.hostname == node.hostname && ip_of(other) != ip_of(node));
    let host = match (launched_as, ip_of(node)) {
        _ if node.name == own_node => return Route::Here,
        (Some(destination), _) => destination.into(),
        _ if may_be_here && node.hostname == machine::hostname() => return Route::Here,
        (_, Some(ip)) if is_ambiguous => ip.to_string(),
        _ => node.hostname.clone(),
    };
    Route::Through { launcher: LauncherKind::Ssh, host }
}

fn ip_of(node: &NodeStatus) -> Option<IpAddr> {
    node.address.parse::<SocketAddr>().ok().map(|address| address.ip())
}

/// The host of a destination such as `user@host`.
pub fn host_of(destination: &str) -> &str {
    destination.rsplit_once('@').map_or(destination, |(_, host)| host)
}
