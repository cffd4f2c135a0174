//! Lists the addresses that nodes could listen on. It only reads the kernel's tables; [`probe`] tries them.

pub mod probe;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const MAX_CANDIDATES: usize = 6;

/// An address, and the length of its network's prefix.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Address(pub IpAddr, u8);

impl Address {
    fn is_beside(self, other: IpAddr) -> bool {
        let shared_bits = match (self.0, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.1.into()
    }
}

/// Lists this machine's addresses, best first: those of `interface`, or else of every interface that leads off the
/// machine. If there are none, the list has the loopback address.
pub fn candidates(interface: Option<&str>) -> Result<Vec<Address>> {
    let mut all = if_addrs::get_if_addrs().context("cannot list the network interfaces")?;
    all.retain(|found| !(found.ip().is_ipv6() && found.is_link_local()));
    let mut names: Vec<_> = all.iter().map(|found| found.name.clone()).collect();
    names.sort();
    names.dedup();
    let fact = |name: &str, what| fs::read_to_string(format!("/sys/class/net/{name}/{what}")).unwrap_or_default();
    all.retain(|found| match interface {
        Some(name) => found.name == name,
        None => !found.is_loopback() && fact(&found.name, "operstate").trim() != "down",
    });
    if let Some(name) = interface {
        ensure!(!all.is_empty(), "no interface {name:?} has an address; there are: {}", names.join(", "));
    }
    all.sort_by_cached_key(|found| {
        let mbit = fact(&found.name, "speed").trim().parse::<u32>().unwrap_or(0);
        (found.ip().is_ipv6(), !found.name.starts_with("ib"), Reverse(mbit))
    });
    let addresses = all.iter().take(MAX_CANDIDATES).map(|found| match &found.addr {
        IfAddr::V4(address) => Address(address.ip.into(), address.prefixlen),
        IfAddr::V6(address) => Address(address.ip.into(), address.prefixlen),
    });
    Ok(addresses.chain(all.is_empty().then_some(Address(LOOPBACK, 8))).collect())
}

/// Lists ways to pick one address for each machine, best first; there is at least one. Networks on which each has an
/// address of its own come before those that need a router. Container bridges have the same address everywhere, and are
/// left out.
pub fn options(machines: &[&[Address]]) -> Vec<Vec<IpAddr>> {
    let on = |network: &Address| -> Option<Vec<IpAddr>> {
        let member = |own: &&[Address]| own.iter().map(|address| address.0).find(|&ip| network.is_beside(ip));
        let members: Vec<_> = machines.iter().map(member).collect::<Option<_>>()?;
        (members.iter().collect::<HashSet<_>>().len() == members.len()).then_some(members)
    };
    let mut holders = HashMap::<_, u32>::new();
    machines.iter().copied().flatten().for_each(|address| *holders.entry(address.0).or_default() += 1);
    let routed = |rank: usize| -> Vec<IpAddr> {
        let member = |own: &&[Address]| {
            let unique = own.iter().filter(|address| holders[&address.0] == 1).take(rank + 1).last();
            unique.or(own.first()).map_or(LOOPBACK, |address| address.0)
        };
        machines.iter().map(member).collect()
    };
    let shared = machines.first().into_iter().copied().flatten().filter_map(on);
    let mut seen = HashSet::new();
    shared.chain((0..MAX_CANDIDATES).map(routed)).filter(|option| seen.insert(option.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(machines: &[&[&str]]) -> Vec<String> {
        let parse = |own: &&[&str]| own.iter().map(|ip| Address(ip.parse().unwrap(), 24)).collect::<Vec<_>>();
        let machines: Vec<_> = machines.iter().map(parse).collect();
        let options = options(&machines.iter().map(Vec::as_slice).collect::<Vec<_>>());
        options.iter().map(|option| Vec::from_iter(option.iter().map(IpAddr::to_string)).join(" ")).collect()
    }

    #[test]
    fn skips_bridges_and_networks_that_some_lack() {
        let nodes: [&[_]; 2] = [&["172.17.0.1", "10.9.0.1", "10.1.0.1"], &["172.17.0.1", "10.1.0.2"]];
        assert_eq!(chosen(&nodes)[0], "10.1.0.1 10.1.0.2");
    }

    #[test]
    fn racks_on_different_networks_use_their_own_addresses() {
        assert_eq!(chosen(&[&["172.17.0.1", "10.1.0.1"], &["172.17.0.1", "10.2.0.1"]]), ["10.1.0.1 10.2.0.1"]);
    }

    #[test]
    fn every_shared_network_and_every_routed_one_is_an_option() {
        let nodes: [&[_]; 2] = [&["10.9.0.1", "10.8.0.1", "10.1.0.1"], &["10.9.0.2", "10.8.0.2", "10.2.0.1"]];
        assert_eq!(chosen(&nodes), ["10.9.0.1 10.9.0.2", "10.8.0.1 10.8.0.2", "10.1.0.1 10.2.0.1"]);
    }
}
