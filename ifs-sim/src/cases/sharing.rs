//! Several nodes at work on one directory or file.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::control::{Command, Unsaved};
use ifs_proto::{Error, LockMode, Phase};
use tokio::time::{Instant, sleep};

use super::start;
use crate::chance::dawdle;
use crate::pool::{Setup, TARGET};
use crate::world::Process;

/// Three nodes publish files by writing and renaming, to one name or to their own, and read each other's.
pub async fn renames_in_a_shared_directory(dir: &Path) {
    let (_, nodes) = start(dir, Setup::of(3)).await;
    for (dir, names) in [("same", 1), ("own", 3)] {
        nodes[0].mkdir(dir).await.unwrap();
        let publish = async |node: &Process| {
            for _ in 0..100 {
                let (new, begun) = (format!("{dir}/new{}", node.seat()), Instant::now());
                node.write(&new, &[0; 100], false).await.unwrap();
                node.rename(&new, &format!("{dir}/{}", node.seat() % names)).await.unwrap();
                for name in 0..names {
                    let _ = node.read(&format!("{dir}/{name}")).await;
                }
                assert!(begun.elapsed() < Duration::from_millis(500), "a turn in {dir} took {:?}", begun.elapsed());
                dawdle(1).await;
            }
        };
        join_all(nodes.iter().map(publish)).await;
    }
}

/// The folder stays attached until the last of its writers has closed, whichever that is.
pub async fn two_writers_and_a_detach(dir: &Path) {
    let (pool, nodes) = start(dir, Setup { writes_back: true, ..Setup::of(3) }).await;
    let (path, inode) = (format!("{TARGET}/file"), nodes[0].kernel().stat(TARGET).await.unwrap().id.0);
    let first = nodes[1].open(&path, libc::O_WRONLY | libc::O_CREAT).await.unwrap();
    let second = nodes[2].open(&path, libc::O_WRONLY).await.unwrap();
    second.write(3, b"two").await.unwrap();
    second.close().await.unwrap();
    sleep(Duration::from_secs(1)).await;
    first.write(0, b"one").await.unwrap();
    let detach = || nodes[0].daemon.command::<Vec<Unsaved>>(Command::Detach { inode });
    assert!(detach().await.unwrap_err().to_string().contains("open for writing"));
    first.close().await.unwrap();
    assert!(detach().await.unwrap().is_empty());
    assert_eq!(std::fs::read(pool.dir.join(path)).unwrap(), b"onetwo");
}

/// Linux names the owner of an open file description's locks by its address, and may give that to the next open before
/// the daemon has heard of the last one's end.
pub async fn reused_lock_owner(dir: &Path) {
    let (_, nodes) = start(dir, Setup::of(2)).await;
    let open = async |node: &Process| node.open("file", libc::O_RDWR | libc::O_CREAT).await.unwrap();
    let (old, new, rival) = (open(&nodes[0]).await, open(&nodes[0]).await, open(&nodes[1]).await);
    old.lock_range(7, 0..=19, LockMode::Exclusive).await.unwrap();
    new.lock_range(7, 10..=29, LockMode::Exclusive).await.unwrap();
    drop(old);
    sleep(Duration::from_millis(100)).await;
    assert_eq!(rival.lock_range(8, 0..=9, LockMode::Exclusive).await, Ok(()));
    assert_eq!(rival.lock_range(8, 10..=10, LockMode::Exclusive).await, Err(Error::Locked));
}

/// A create gets the lease on its name before the slots move, and its reply comes late, when that lease is void.
pub async fn names_made_while_slots_move(dir: &Path) {
    let (pool, nodes) = start(dir, Setup::of(2)).await;
    let (maker, other, dirs) = (&nodes[0], &nodes[1], Vec::from_iter((0..40).map(|number| format!("dir{number}"))));
    for dir in &dirs {
        other.mkdir(dir).await.unwrap();
        other.write(&format!("{dir}/first"), b"", false).await.unwrap();
    }
    pool.network.change(|conditions| conditions.late = Some(40));
    for seat in 2..8 {
        let replace = async |dir: &String| {
            let (new, path) = (format!("{dir}/new"), format!("{dir}/{seat}"));
            other.write(&new, b"new", false).await.unwrap();
            while maker.daemon.node.routing().view.phase == Phase::Steady {
                sleep(Duration::from_millis(1)).await;
            }
            maker.write(&path, b"old", false).await.unwrap();
            other.rename(&new, &path).await.unwrap();
            assert_eq!(maker.read(&path).await.unwrap(), b"new", "{path}");
        };
        let join = async {
            sleep(Duration::from_millis(1500)).await;
            pool.join(seat).await;
        };
        tokio::join!(join_all(dirs.iter().map(replace)), join);
        pool.settle().await;
    }
}
