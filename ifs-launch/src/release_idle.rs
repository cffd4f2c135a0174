//! Drains the nodes that a job's tail no longer needs, and gives them back to the batch system, for `--release-idle`.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use ifs_client::{Client, Mount};
use ifs_proto::control::{Command, Identity, NodeReport, NodeState, PoolStatus};

use crate::launcher::{self, Launcher};
use crate::terminal::{self, some_of};

/// The nodes that stay are left no fuller than this, in percent.
const FILL_UP_TO: u64 = 75;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Goes on until it is killed, or the batch system refuses. At least `least` nodes stay.
pub fn run(idle_time: Duration, least: usize) -> Result<()> {
    let mut client = Client::connect(Mount::from_env()?)?;
    let own: Identity = client.query(&Command::Identify)?;
    let (launcher, mut seen) = (launcher::of(&own.launcher), HashMap::<String, ((u64, u64), Instant)>::new());
    loop {
        let Ok(PoolStatus { nodes, .. }) = client.query(&Command::Status) else { return Ok(()) };
        let nodes = nodes.into_iter().filter(|node| [NodeState::Up, NodeState::Slow].contains(&node.state));
        let nodes = Vec::from_iter(nodes.filter_map(|node| Some((node.name, node.report?))));
        for (name, report) in &nodes {
            let counts = (report.started_tasks, report.requests);
            if report.in_use > 0 || *name == own.node || seen.get(name).is_none_or(|last| last.0 != counts) {
                seen.insert(name.clone(), (counts, Instant::now()));
            }
        }
        let is_idle = |name: &String| *name != own.node && seen[name].1.elapsed() >= idle_time;
        // Nodes that fall idle at about the same time go together, since a job may get only one resize.
        let quiet = Vec::from_iter(nodes.iter().map(|node| seen[&node.0].1.elapsed()));
        let awaits_more = quiet.iter().any(|time| (idle_time / 3..idle_time).contains(time))
            && quiet.iter().all(|&time| time < 2 * idle_time);
        if !awaits_more && !choose(&nodes, is_idle, least).is_empty() {
            // A node on which that cannot be found out may have a step.
            let occupied = launcher.occupied_nodes().unwrap_or_else(|_| seen.keys().cloned().collect());
            let chosen = choose(&nodes, |name| is_idle(name) && !occupied.contains(name), least);
            if let Err(error) = release(&mut client, &*launcher, &chosen) {
                terminal::note(format_args!("idle nodes stay in the job, which cannot be shrunk: {error:#}"));
                return Ok(());
            }
            // Those that have stayed are looked at again only after another idle time.
            let stayed = Vec::from_iter(nodes.iter().map(|node| &node.0).filter(|name| is_idle(name)));
            stayed.into_iter().for_each(|name| _ = seen.remove(name));
        }
        thread::sleep((idle_time / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// The idle nodes that the pool can do without, the emptiest first.
fn choose(nodes: &[(String, NodeReport)], is_idle: impl Fn(&String) -> bool, least: usize) -> Vec<String> {
    let used = |report: &NodeReport| report.ram.used_bytes + report.ssd.used_bytes;
    let size = |report: &NodeReport| report.ram.size_bytes + report.ssd.size_bytes;
    let (held, mut room) = nodes.iter().fold((0, 0), |sums, node| (sums.0 + used(&node.1), sums.1 + size(&node.1)));
    let mut idle = Vec::from_iter(nodes.iter().filter(|node| is_idle(&node.0)));
    idle.sort_by_key(|node| used(&node.1));
    idle.retain(|node| {
        let fits = held <= (room - size(&node.1)) / 100 * FILL_UP_TO;
        room -= if fits { size(&node.1) } else { 0 };
        fits
    });
    idle.into_iter().take(nodes.len().saturating_sub(least)).map(|node| node.0.clone()).collect()
}

/// Fails only if the batch system refuses.
fn release(client: &mut Client, launcher: &dyn Launcher, nodes: &[String]) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    // A node that cannot be given back is of more use in the pool.
    launcher.check_shrinkable()?;
    if let Err(error) = client.call::<()>(&Command::Drain { nodes: nodes.into(), within: Vec::new() }) {
        terminal::note(format_args!("cannot release {}: {error}", some_of(nodes)));
        return Ok(());
    }
    let occupied = launcher.occupied_nodes()?;
    let free = Vec::from_iter(nodes.iter().filter(|node| !occupied.contains(node)).cloned());
    if !free.is_empty() {
        launcher.give_back(&free)?;
        terminal::note(format_args!("released {}, which had been idle", some_of(&free)));
    }
    Ok(())
}

#[test]
fn nodes_stay_for_the_data_and_for_its_copies() {
    let node = |name: &str, used_bytes| {
        let ram = ifs_proto::control::TierSpace { size_bytes: 1000, used_bytes, cached_bytes: 0 };
        (name.to_owned(), NodeReport { ram, ..NodeReport::default() })
    };
    let nodes = [node("busy", 100), node("full", 900), node("half", 400), node("empty", 0)];
    assert_eq!(choose(&nodes, |name| name != "busy", 1), ["empty", "half"]);
    assert_eq!(choose(&nodes, |name| name != "busy", 3), ["empty"]);
}
