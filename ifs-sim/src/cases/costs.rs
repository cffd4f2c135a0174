//! What things cost in messages, which must not grow with the file or the pool.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_daemon::vfs::Creator;
use ifs_proto::Error;
use ifs_proto::control::Command;
use ifs_proto::messages::{Fetch, Read};
use tokio::time::{Instant, sleep};

use super::{of_kind, start};
use crate::chance::content;
use crate::pool::{Setup, eventually};
use crate::scale;

/// One small synced write sends as little with 5,000 extents as with 500, from the owner or not, and the backup ends up
/// with the same file.
pub async fn many_extents(dir: &Path) {
    let (pool, nodes) = start(dir, Setup { replicas: 2, ..Setup::of(3) }).await;
    nodes[0].mkdir("dir").await.unwrap();
    let mut files = Vec::new();
    for writer in &nodes[..2] {
        let mut costs = Vec::new();
        for extents in [500, 5000] {
            let (path, mut bytes) = (format!("dir/{}-{extents}", writer.seat()), vec![0; 16 * extents - 8]);
            let file = writer.open(&path, libc::O_WRONLY | libc::O_CREAT).await.unwrap();
            let mut write = async |number: usize, value: u64| {
                bytes[16 * number..][..8].copy_from_slice(&value.to_le_bytes());
                file.write(16 * number as u64, &value.to_le_bytes()).await.unwrap();
            };
            for number in 0..extents {
                write(number, 1).await;
            }
            for number in 0..40 {
                if number == 20 {
                    pool.network.take_traffic();
                }
                write(number * 7, 2 + number as u64).await;
                file.sync().await.unwrap();
            }
            costs.push(pool.network.take_traffic().total(|_, _| true).bytes);
            files.push((path, bytes));
        }
        assert!(costs[1] < 2 * costs[0], "20 writes from n{} send {costs:?} bytes", writer.seat());
    }
    pool.kill(0).await;
    for (path, bytes) in files {
        assert!(nodes[2].read(&path).await == Ok(bytes), "{path} differs at the backup");
    }
}

/// Writes that find no room do not each ask every node, and room that comes free anywhere is found at once.
pub async fn full_pool(dir: &Path) {
    let (pool, nodes) = start(dir, Setup { ram_bytes: 256 << 10, ..Setup::of(24) }).await;
    let block = content(0, 128 << 10);
    for number in 0..48 {
        nodes[1].write(&number.to_string(), &block, false).await.unwrap();
    }
    let file = nodes[0].open("more", libc::O_WRONLY | libc::O_CREAT).await.unwrap();
    assert_eq!(file.write(0, &block).await, Err(Error::NoSpace));
    pool.network.take_traffic();
    for _ in 0..50 {
        assert_eq!(file.write(0, &block).await, Err(Error::NoSpace));
    }
    let sent = pool.network.take_traffic().total(|seat, _| seat == 0).messages;
    assert!(sent < 50 * 10, "50 writes have sent {sent} messages");
    nodes[2].kernel().remove("7", false).await.unwrap();
    // The kernel that has looked the file up may yet open it.
    nodes.iter().for_each(|node| node.kernel().shrink());
    sleep(Duration::from_millis(10)).await;
    assert_eq!(file.write(0, &block).await, Ok(()));
}

/// On a network on which each chunk takes 2 s, readers still relay it. A relay that has stopped is passed over.
pub async fn busy_relays(dir: &Path) {
    let (pool, nodes) = start(dir, Setup::of(16)).await;
    let bytes = content(0, 512 << 10);
    for name in ["slow", "stalled"] {
        nodes[0].write(name, &bytes, true).await.unwrap();
    }
    let broadcast = async |name: &str| {
        let inodes = vec![nodes[0].kernel().stat(name).await.unwrap().id.0];
        nodes[0].daemon.command::<()>(Command::Broadcast { inodes, nodes: Vec::new() }).await
    };
    pool.network.change(|now| now.bulk_delay = Duration::from_secs(2));
    pool.network.take_traffic();
    broadcast("slow").await.unwrap();
    let sent = pool.network.take_traffic().total(|seat, kind| seat == 0 && of_kind::<Fetch>(seat, kind)).bytes;
    assert!(sent < 2 * bytes.len() as u64, "the holder has sent {} copies", sent / bytes.len() as u64);

    pool.network.change(|now| now.bulk_delay = Duration::from_millis(100));
    let stall = async {
        sleep(Duration::from_millis(50)).await;
        pool.network.change(|now| now.cuts.extend((2..16).map(|seat| (1, seat))));
        let begun = Instant::now();
        join_all(nodes[2..].iter().map(|node| async { assert!(node.read("stalled").await == Ok(bytes.clone())) }))
            .await;
        assert!(begun.elapsed() < Duration::from_secs(8), "the reads took {:?}", begun.elapsed());
    };
    let _ = tokio::join!(broadcast("stalled"), stall);
}

/// One node fills a directory, which then spreads. Another reads more of it than it can cache, and keeps most of that.
pub async fn large_directory(dir: &Path) {
    const NAMES: usize = 200_100;
    let (pool, nodes) = start(dir, Setup::of(3)).await;
    nodes[0].mkdir("large").await.unwrap();
    let (dir, vfs) = (nodes[0].kernel().stat("large").await.unwrap().id, &nodes[0].daemon.node.vfs);
    let name = |number: usize| format!("{number:06}");
    for number in 0..NAMES {
        let creator = Creator { uid: 0, gid: 0, mode: libc::S_IFREG | 0o600, umask: 0 };
        vfs.forget(vfs.mknod(dir, name(number).as_bytes(), creator, 0).await.unwrap().id, 1);
        if number == 70_000 {
            let reader = &nodes[1].daemon.node.vfs;
            let mut inodes = Vec::new();
            for number in 0..52_000 {
                inodes.push(reader.lookup(dir, name(number).as_bytes()).await.unwrap().id);
            }
            sleep(Duration::from_secs(3)).await;
            pool.network.take_traffic();
            for &inode in inodes.iter().step_by(100) {
                reader.getattr(inode).await.unwrap();
            }
            let misses = pool.network.take_traffic().total(of_kind::<Read>).messages / 2;
            assert!((1..130).contains(&misses), "{misses} of 520 inodes had left the cache");
        }
    }
    // A directory that has been split has a link count of 1.
    eventually("it is split", || async { nodes[2].kernel().stat("large").await.unwrap().links == 1 }).await;
    assert_eq!(nodes[2].list("large").await.unwrap().len(), NAMES);
}

/// Neither a change of the members nor idling costs the leader more for each node in a larger pool.
pub async fn growing_pool(dir: &Path) {
    let [small, large] = [scale::measure(dir, 16).await, scale::measure(dir, 96).await];
    for (name, figure) in scale::COUNTED {
        let (small, large) = (figure(&small), figure(&large));
        assert!(large < 1.3 * small, "{name}: {small:.0} for each of 16 nodes, and {large:.0} for each of 96");
    }
}
