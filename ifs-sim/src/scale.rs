//! Measures what a pool costs its leader while it is idle, and when a node dies.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use crate::machine::MEASURES_TIME;
use crate::pool::{Pool, Setup, eventually};

const IDLE: Duration = Duration::from_secs(10);

/// All are divided by the number of nodes.
pub struct Figures {
    forming_bytes: f64,
    idle_messages: f64,
    idle_bytes: f64,
    idle_micros: f64,
    death_leader_bytes: f64,
    death_pool_bytes: f64,
}

type Figure = (&'static str, fn(&Figures) -> f64);

/// Those that a seed fixes, and that must not grow with the pool.
pub const COUNTED: [Figure; 4] = [
    ("Idle: leader's messages a second", |it| it.idle_messages),
    ("Idle: leader's bytes a second", |it| it.idle_bytes),
    ("A death: leader's bytes", |it| it.death_leader_bytes),
    ("A death: all nodes' bytes", |it| it.death_pool_bytes),
];
const OTHERS: [Figure; 2] =
    [("Idle: leader's µs of CPU a second", |it| it.idle_micros), ("Start: leader's bytes", |it| it.forming_bytes)];

pub async fn measure(dir: &Path, nodes: usize) -> Figures {
    let dir = dir.join(nodes.to_string());
    std::fs::create_dir(&dir).unwrap();
    let (pool, each) = (Pool::start(&dir, Setup::of(nodes)).await, |total: u64| total as f64 / nodes as f64);
    // The founder leads.
    let by_leader = |seat, _| seat == 0;
    let (forming, leader) = (pool.network.take_traffic().total(by_leader), pool.daemon(0));
    MEASURES_TIME.set(true);
    sleep(IDLE).await;
    MEASURES_TIME.set(false);
    let (idle, nanos) = (pool.network.take_traffic().total(by_leader), leader.machine.busy_nanos.load(Relaxed));
    let victim = pool.daemon(nodes / 2).member();
    pool.kill(nodes / 2).await;
    eventually("the node is declared dead", || async { !leader.node.routing().view.is_live(victim) }).await;
    eventually("the ring is made anew", || async { leader.node.routing().view.phase == ifs_proto::Phase::Steady })
        .await;
    sleep(Duration::from_secs(1)).await;
    let death = pool.network.take_traffic();
    for daemon in pool.daemons() {
        daemon.node.halt().await;
    }
    Figures {
        forming_bytes: each(forming.bytes),
        idle_messages: each(idle.messages) / IDLE.as_secs_f64(),
        idle_bytes: each(idle.bytes) / IDLE.as_secs_f64(),
        idle_micros: each(nanos) / 1000.0 / IDLE.as_secs_f64(),
        death_leader_bytes: each(death.total(by_leader).bytes),
        death_pool_bytes: each(death.total(|_, _| true).bytes),
    }
}

pub async fn print_table(dir: &Path, sizes: &[usize]) {
    let mut columns = Vec::new();
    for &nodes in sizes {
        columns.push(measure(dir, nodes).await);
    }
    let row = |name: &str, cells: Vec<String>| println!("| {name} | {} |", cells.join(" | "));
    row("For each node", sizes.iter().map(|nodes| format!("{nodes} nodes")).collect());
    println!("|---|{}", "---|".repeat(sizes.len()));
    for (name, figure) in COUNTED.into_iter().chain(OTHERS) {
        row(name, columns.iter().map(|figures| format!("{:.1}", figure(figures))).collect());
    }
}
