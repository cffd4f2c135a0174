//! Chooses the best network on which the nodes' probes reach each other.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};

use super::Answers;
use crate::network;
use crate::node_group::NodeGroup;
use crate::protocol::{Instruction, NodeEvent, NodeFacts};

/// Every network gets the short time first. The long one is for machines that are too busy to answer within it.
const PROBE_TIMES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(5)];

pub struct Network {
    /// The address to listen on, for each network namespace.
    pub addresses: HashMap<String, IpAddr>,
    /// Why each better network was passed over.
    pub faults: Vec<String>,
}

/// `patience` is how long a node may take to report, beyond the time of the probe itself.
pub fn choose_network(group: &mut NodeGroup, answers: &Answers, patience: Duration) -> Result<Network> {
    let mut seen = HashSet::new();
    let machines: Vec<_> = answers.iter().filter(|(_, facts)| seen.insert(&facts.net_namespace)).collect();
    let options = network::options(&Vec::from_iter(machines.iter().map(|(_, facts)| facts.addresses.as_slice())));
    let (names, mut faults) = (Vec::from_iter(answers.iter().map(|(name, _)| name.clone())), Vec::new());
    for time in PROBE_TIMES {
        faults.clear();
        for option in &options {
            let members = machines.iter().zip(option).map(|((name, facts), &ip)| probe_address(name, facts, ip));
            let fault = match members.collect() {
                _ if machines.len() == 1 => None,
                Ok(members) => {
                    group.tell(&Instruction::Probe { members, time });
                    let pick = |event| if let NodeEvent::Probed { fault } = event { Some(fault) } else { None };
                    group.collect(&names, Some(time + patience), drop, pick)?.into_iter().flatten().next()
                }
                Err(fault) => Some(fault),
            };
            let Some(fault) = fault else {
                let namespaces = machines.iter().map(|(_, facts)| facts.net_namespace.clone());
                return Ok(Network { addresses: namespaces.zip(option.iter().copied()).collect(), faults });
            };
            faults.push(fault);
        }
    }
    bail!(
        "no network carries UDP between the nodes: {}. If a firewall leaves some ports open, give --ports their range",
        faults.join("; ")
    )
}

fn probe_address(node: &str, facts: &NodeFacts, ip: IpAddr) -> Result<(String, SocketAddr), String> {
    let port = facts.addresses.iter().zip(&facts.probe_ports).find_map(|(own, port)| port.filter(|_| own.0 == ip));
    port.map(|port| (node.into(), (ip, port).into())).ok_or_else(|| format!("{node} cannot listen on {ip}"))
}
