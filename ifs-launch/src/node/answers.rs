//! What a node that a launcher has started says before it serves: what it can use, and whom it can reach.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::mounts::{self, Claim};
use crate::network::probe::{MAX_PEERS, Prober};
use crate::protocol::{Instruction, NodeEvent, NodeFacts, Plan, Questions, Report};
use crate::{json_lines, machine, network};

pub fn report(node: &str, event: NodeEvent) {
    let _ = json_lines::send(io::stdout(), &Report { node: node.into(), event });
}

/// Answers `questions` and then probes, until the plan comes. Gives that with the claim on its mount point, or `None` if
/// the start is called off.
pub fn await_plan(node: &str, questions: &Questions, in_userns: bool) -> Result<Option<(Plan, Option<Claim>)>> {
    let claims: Vec<_> = questions.mounts.iter().map(|point| mounts::claim(point)).collect();
    let addresses = network::candidates(questions.interface.as_deref())?;
    let ips: Vec<_> = addresses.iter().map(|address| address.0).collect();
    let listen = |token: &String| Prober::listen(&ips, questions.ports.clone(), token.clone());
    // Nodes that share a machine may leave each other no port to probe on, and one of them is enough.
    let prober = questions.probe_token.as_ref().and_then(|token| listen(token).ok());
    let facts = NodeFacts {
        pid: std::process::id(),
        mount_namespace: machine::namespace_id("mnt"),
        mount_scope: machine::mount_scope(),
        net_namespace: machine::namespace_id("net"),
        in_userns,
        probe_ports: ips.iter().map(|&ip| prober.as_ref()?.port_at(ip)).collect(),
        addresses,
        mounts: claims.iter().map(Option::is_some).collect(),
        pool_dirs: questions.pool_dirs.iter().map(|dir| machine::is_writable(dir)).collect(),
    };
    report(node, NodeEvent::Facts(facts));
    loop {
        // No instruction can be waiting in the input's buffer, since each is sent only after the last was answered.
        if let Some(prober) = &prober {
            prober.answer_until_readable(io::stdin().as_fd())?;
        }
        match json_lines::receive(&mut io::stdin().lock())? {
            Some(Instruction::Probe { members, time }) => {
                report(node, NodeEvent::Probed { fault: probe(node, prober.as_ref(), &members, time)? });
            }
            Some(Instruction::Plan(plan)) => {
                let claim = claims.into_iter().zip(&questions.mounts).find(|(_, point)| **point == plan.mount);
                return Ok(Some((plan, claim.and_then(|(claim, _)| claim))));
            }
            Some(Instruction::Abort) | None => return Ok(None),
        }
    }
}

/// Asks every other member or, in a large pool, the next one and others at even distances round the list.
fn probe(
    node: &str,
    prober: Option<&Prober>,
    members: &[(String, SocketAddr)],
    time: Duration,
) -> Result<Option<String>> {
    let Some(own) = members.iter().position(|(name, _)| name == node) else { return Ok(None) };
    let (others, count) = (members.len() - 1, MAX_PEERS.min(members.len() - 1));
    let peers: Vec<_> = (0..count).map(|turn| &members[(own + 1 + turn * others / count) % members.len()]).collect();
    let addresses: Vec<_> = peers.iter().map(|(_, address)| *address).collect();
    let silent =
        prober.context("this node has no port to probe on")?.find_silent(members[own].1.ip(), &addresses, time)?;
    Ok(silent.map(|at| format!("{node} gets no answer from {} at {}", peers[at].0, peers[at].1.ip())))
}
