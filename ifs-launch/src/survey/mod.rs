//! Finds what suits every node, from their answers to a survey: folders, a network, and a way to see their mounts.

mod candidates;
mod network;

use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

pub use self::candidates::Candidates;
pub use self::network::{Network, choose_network};
use crate::machine;
use crate::node_group::NodeGroup;
use crate::protocol::NodeFacts;

/// Starts the line on which `ifs internal mount-scope` answers, since a login script may print others.
pub const MOUNT_SCOPE_LABEL: &str = "ifs mount scope: ";

/// Each node's name with its answer, in the order of the host list.
pub type Answers = [(String, NodeFacts)];

/// Whether a program that this process starts can see what the node mounts.
pub fn is_within_sight(facts: &NodeFacts) -> bool {
    let is_here = facts.net_namespace == machine::namespace_id("net");
    is_here && (facts.in_userns || facts.mount_namespace == machine::namespace_id("mnt"))
}

/// Whether the launcher gives each program a mount table of its own, as some Slurm plugins and `pam_namespace` do. A
/// command could then reach no node's mount. It takes one more step or login to find out, unless a node is within sight.
pub fn has_private_mounts(group: &NodeGroup, answers: &Answers, patience: Duration) -> bool {
    let is_reachable = |(_, facts): &(_, NodeFacts)| facts.in_userns || is_within_sight(facts);
    let Some((node, facts)) = answers.first() else { return false };
    if group.launcher.is_local() || answers.iter().any(is_reachable) {
        return false;
    }
    let ask = group.host_of(node).and_then(|host| group.launcher.ifs_on(host, &["internal", "mount-scope"]).ok());
    let (Some(mut ask), (sender, said)) = (ask, mpsc::channel()) else { return false };
    thread::spawn(move || sender.send(ask.stdin(Stdio::null()).output()));
    let Ok(Ok(done)) = said.recv_timeout(patience) else { return false };
    let said = String::from_utf8_lossy(&done.stdout);
    let scope = said.lines().find_map(|line| line.split_once(MOUNT_SCOPE_LABEL));
    scope.is_some_and(|(_, scope)| scope.trim() != facts.mount_scope)
}
