//! Deaths that the pool cannot make up for, or that leave something behind.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::Error;
use ifs_proto::control::{Command, NodeState, Saved, Unsaved};
use ifs_proto::history::Lineage;
use tokio::time::{Instant, sleep};

use super::start;
use crate::chance::content;
use crate::pool::{Setup, eventually};
use crate::world::Process;

/// Has each node write a synced file in a directory of its own.
async fn fill(nodes: &[Process]) {
    for node in nodes {
        node.mkdir(&format!("dir{}", node.seat())).await.unwrap();
        node.write(&format!("dir{}/file", node.seat()), &content(node.seat() as u64, 5000), true).await.unwrap();
    }
}

async fn down(node: &Process) -> Vec<String> {
    let nodes = node.daemon.status().await.nodes.into_iter();
    let mut names = Vec::from_iter(nodes.filter(|node| node.state == NodeState::Down).map(|node| node.name));
    names.sort();
    names
}

/// Each command that a job's end needs fails within 30 s, and says why.
async fn assert_explains(node: &Process, words: &[&str]) {
    let (daemon, dir, begun) = (&node.daemon, node.world.pool.checkpoint_dir().into(), Instant::now());
    let flush = daemon.command::<Vec<Unsaved>>(Command::Flush { inodes: Vec::new(), within_ms: None }).await;
    let save = daemon.command::<Saved>(Command::Checkpoint { dir }).await;
    for said in [flush.map(drop), save.map(drop), daemon.lost().await.map(drop)] {
        let said = said.unwrap_err().to_string();
        assert!(words.iter().all(|word| said.contains(word)), "a command says: {said}");
    }
    assert!(begun.elapsed() < Duration::from_secs(30), "the commands took {:?}", begun.elapsed());
}

pub async fn dead_node_of_two(dir: &Path) {
    let (pool, nodes) = start(dir, Setup { writes_back: true, ..Setup::of(2) }).await;
    pool.kill(1).await;
    assert_explains(&nodes[0], &["died", "checkpoint"]).await;
    assert_eq!(down(&nodes[0]).await, ["n1"]);
}

/// The second is the first one's backup.
pub async fn two_deaths(dir: &Path) {
    let (pool, mut nodes) = start(dir, Setup { replicas: 2, writes_back: true, ..Setup::of(5) }).await;
    fill(&nodes).await;
    nodes.sort_by_key(|node| node.member);
    let mut names = [1, 2].map(|at| format!("n{}", nodes[at].seat()));
    names.sort();
    for at in [1, 2] {
        pool.kill(nodes[at].seat()).await;
    }
    sleep(Duration::from_secs(2)).await;
    let read = async |seat: usize| {
        let (begun, read) = (Instant::now(), nodes[0].read(&format!("dir{seat}/file")).await);
        assert!(begun.elapsed() < Duration::from_secs(30), "a read took {:?}", begun.elapsed());
        assert!(read.map_or_else(|error| error.errno() == libc::EIO, |bytes| bytes == content(seat as u64, 5000)));
    };
    let words = [names[0].as_str(), &names[1], "checkpoint"];
    tokio::join!(join_all((0..5).map(read)), assert_explains(&nodes[4], &words));
    assert_eq!(down(&nodes[3]).await, names);
}

/// The others must find the next leader before it takes them for dead, though two of those that they may ask are silent.
pub async fn death_of_two_voters(dir: &Path) {
    let (pool, nodes) = start(dir, Setup::of(48)).await;
    let view = nodes[0].daemon.node.routing().view.clone();
    // The founder leads, and the fourth voter is neither its backup nor backed up by it.
    let (victims, others): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| [nodes[0].member, view.voters[3]].contains(&node.member));
    for victim in &victims {
        pool.kill(victim.seat()).await;
    }
    sleep(Duration::from_secs(10)).await;
    assert!(victims.iter().all(|victim| victim.has_died()));
    assert_eq!(others.iter().filter(|node| node.has_died()).count(), 0, "live nodes were taken for dead");
}

/// Each host has two daemons. Neither a record's backup nor a file's second copy is beside the first.
pub async fn death_of_a_host(dir: &Path) {
    let (pool, nodes) = start(dir, Setup { replicas: 2, nodes_per_host: 2, ..Setup::of(8) }).await;
    fill(&nodes).await;
    for number in 0..20 {
        nodes[2].write(&format!("dir2/{number}"), &content(number, 5000), true).await.unwrap();
    }
    pool.kill(2).await;
    pool.kill(3).await;
    for seat in 0..8 {
        assert_eq!(nodes[0].read(&format!("dir{seat}/file")).await, Ok(content(seat, 5000)));
    }
    for number in 0..20 {
        assert_eq!(nodes[0].read(&format!("dir2/{number}")).await, Ok(content(number, 5000)));
    }
    pool.settle().await;
}

/// A daemon comes back with its SSD and without its RAM. Files with a second copy are made whole, and the others listed.
pub async fn lost_tier(dir: &Path) {
    let (pool, nodes) = start(dir, Setup { ssd_bytes: Some(1 << 24), ..Setup::of(3) }).await;
    for (name, key, value) in [("in-ram", "tier", "ram"), ("on-ssd", "tier", "ssd"), ("thrice", "replicas", "3")] {
        nodes[1].mkdir(name).await.unwrap();
        nodes[1].kernel().hint(name, key, value).await.unwrap();
        nodes[1].write(&format!("{name}/file"), &content(0, 300_000), true).await.unwrap();
    }
    pool.kill(1).await;
    std::fs::remove_dir_all(pool.store_dir(1).join("ram")).unwrap();
    pool.join(1).await;
    assert_eq!(nodes[0].daemon.lost().await.unwrap(), ["in-ram/file"]);
    pool.settle().await;
    assert_eq!(nodes[0].daemon.used_bytes().await, 4 * 300_000u64.next_multiple_of(4096));
    assert_eq!(nodes[0].read("in-ram/file").await, Err(Error::Lost));
    assert_eq!(nodes[0].read("on-ssd/file").await, Ok(content(0, 300_000)));
}

/// A writer gives up bytes that it has put in a store which is away. The file stays, and the store frees them.
pub async fn abandoned_segments(dir: &Path) {
    let (pool, nodes) = start(dir, Setup::of(3)).await;
    nodes[0].write("file", &[], true).await.unwrap();
    nodes[0].kernel().hint("file", "placement", "stripe").await.unwrap();
    let (file, member) = (nodes[0].open("file", libc::O_WRONLY).await.unwrap(), nodes[1].member);
    file.write(0, &content(0, 6 << 20)).await.unwrap();
    pool.kill(1).await;
    nodes[0].write("file", &[], false).await.unwrap();
    eventually("the node is declared dead", || async { pool.has_died(member) }).await;
    sleep(Duration::from_secs(1)).await;
    pool.join(1).await;
    eventually("the stores are empty", || async { nodes[0].daemon.used_bytes().await == 0 }).await;
}

/// Tasks go on ending while each of the first nodes dies or is drained, and others join.
pub async fn records_of_tasks(dir: &Path) {
    const CHAIN: usize = 600;
    let (pool, _) = start(dir, Setup::of(4)).await;
    pool.network.change(|it| (it.late, it.lost, it.doubled) = (Some(50), Some(500), Some(50)));
    let daemon = pool.daemon(0);
    crate::history::write(&daemon, "0", b"raw").await;
    let work = async {
        for at in 0..CHAIN {
            let (input, output) = (at.to_string(), (at + 1).to_string());
            crate::history::run_task(&daemon, &input, &output, Duration::from_millis(100), b"made").await.unwrap();
        }
    };
    let change = async {
        for seat in 1..5 {
            pool.join(seat + 3).await;
            pool.settle().await;
            let drain = daemon.command::<()>(Command::Drain { nodes: vec![format!("n{seat}")], within: Vec::new() });
            match seat % 2 {
                0 => tokio::join!(drain, pool.retire(seat)).0.unwrap(),
                _ => pool.kill(seat).await,
            }
            pool.settle().await;
        }
    };
    tokio::join!(work, change);
    let inode = daemon.kernel.stat(&CHAIN.to_string()).await.unwrap().id.0;
    let count = async || pool.any().command::<Lineage>(Command::Why { inode }).await.unwrap().tasks.len();
    assert_eq!(count().await, CHAIN);
    pool.kill(0).await;
    pool.settle().await;
    assert_eq!(count().await, CHAIN);
    pool.any().command::<Saved>(Command::Checkpoint { dir: pool.checkpoint_dir().into() }).await.unwrap();
    pool.restore(2).await;
    assert_eq!(count().await, CHAIN);
}
