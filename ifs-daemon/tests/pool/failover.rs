//! Deaths and damage: what survives, what gives EIO, and what is repaired.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use ifs_daemon::vfs::{Position, RenameMode};
use ifs_proto::control::NodeState;
use ifs_proto::{Error, LockMode, Result};

use crate::harness::{Daemon, MIB, Pool, eventually, noise, together};

#[track_caller]
fn gives_eio<T>(outcome: Result<T>) {
    assert_eq!(outcome.err().map(|error| error.errno()), Some(libc::EIO));
}

/// Flips a byte in every chunk of the node's store.
fn corrupt(node: &Daemon) {
    let folder = fs::read_dir(&node.store).unwrap().next().unwrap().unwrap().path();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("cells") {
            let (file, bytes) = (fs::File::options().write(true).open(entry.path()), fs::read(entry.path()).unwrap());
            let file = file.unwrap();
            (9..bytes.len()).step_by(128 << 10).for_each(|at| file.write_all_at(&[!bytes[at]], at as u64).unwrap());
        }
    }
}

#[test]
fn the_leader_dies_right_after_an_fsync_and_then_the_next_node_does() {
    let pool = Pool::with(4, 2, 64 * MIB);
    pool.nodes[0].settle();
    let (survivor, mut written) = (&pool.nodes[3], Vec::new());
    for victim in &pool.nodes[..2] {
        victim.mkdir(&victim.name).unwrap();
        let locked = victim.open(format!("{}/lock", victim.name), libc::O_CREAT | libc::O_RDWR).unwrap();
        for flock in [true, false] {
            locked.lock(flock, LockMode::Exclusive, false).unwrap();
        }
        let waiter = survivor.open(format!("{}/lock", victim.name), libc::O_RDWR).unwrap();
        assert_eq!(waiter.lock(false, LockMode::Shared, false), Err(Error::Locked));
        // The last lives in its inode, so only the log can save it.
        for len in [9 * MIB, 5000, 9] {
            written.push((format!("{}/{len}", victim.name), noise(written.len() as u64, len)));
            written.last().map(|(path, bytes)| victim.write_synced(path, bytes)).unwrap().unwrap();
        }
        victim.kill();
        for flock in [true, false] {
            waiter.lock(flock, LockMode::Exclusive, true).unwrap();
        }
        survivor.settle();
    }
    for (path, bytes) in &written {
        assert!(bytes.len() < 64 || survivor.holders(path) == ["n2", "n3"]);
        survivor.expect(path, bytes);
    }
}

#[test]
fn only_files_without_the_replicas_hint_are_lost_and_they_can_be_made_again() {
    let (pool, bytes) = (Pool::new(3), noise(0, MIB));
    let (survivor, victim) = (&pool.nodes[0], &pool.nodes[1]);
    survivor.mkdir("dear").unwrap();
    survivor.hint("dear", "replicas", "2");
    for path in ["dear/file", "hinted-later", "rewritten", "removed"] {
        victim.write(path, &bytes).unwrap();
    }
    survivor.hint("hinted-later", "replicas", "2");
    survivor.settle();
    assert_eq!([survivor.holders("dear/file").len(), survivor.holders("removed").len()], [2, 1]);
    victim.run(victim.node.vfs.sync_names()).unwrap();
    victim.kill();
    gives_eio(survivor.read("removed"));
    assert_eq!(survivor.lost(), ["removed", "rewritten"].map(Path::new));
    for path in ["dear/file", "hinted-later"] {
        survivor.expect(path, &bytes);
    }
    survivor.remove("removed", false).unwrap();
    survivor.write("rewritten", &bytes).unwrap();
    assert!(survivor.lost().is_empty());
    survivor.settle();
}

#[test]
fn a_store_that_was_away_while_a_file_was_rewritten_frees_its_old_bytes() {
    let pool = Pool::with(3, 3, 64 * MIB);
    let (writer, victim) = (&pool.nodes[0], &pool.nodes[2]);
    writer.write_synced("file", &noise(0, MIB)).unwrap();
    writer.settle();
    victim.kill();
    eventually("it is down", || writer.status().nodes.iter().any(|node| node.state == NodeState::Down));
    writer.hint("file", "replicas", "1");
    writer.write_synced("file", &noise(1, MIB)).unwrap();
    let _returned = pool.revive(victim);
    writer.settle();
    writer.remove("file", false).unwrap();
    eventually("all is freed", || writer.used_bytes() == 0);
}

#[test]
fn without_a_majority_calls_give_eio_within_30_seconds_and_the_pool_resumes_with_one() {
    let pool = Pool::new(3);
    let survivor = &pool.nodes[0];
    for node in &pool.nodes {
        node.mkdir(&node.name).unwrap();
        node.write(format!("{}/file", node.name), &noise(0, MIB)).unwrap();
    }
    let open = survivor.open("n0/file", libc::O_RDWR).unwrap();
    survivor.write("n0/own", b"held here").unwrap();
    let own = survivor.open("n0/own", libc::O_RDONLY).unwrap();
    let paused: Vec<_> = pool.nodes[1..].iter().map(|node| node.pause()).collect();
    let begun = Instant::now();
    together(0..5, |call| match call {
        0 => gives_eio(survivor.read("n1/file")),
        1 => gives_eio(survivor.mkdir("n2/dir")),
        2 => gives_eio(survivor.rename("n0/file", "n1/moved", RenameMode::Replace)),
        3 => gives_eio(survivor.list("n2")),
        _ => gives_eio(open.write(Position::At(0), b"new").and_then(|()| open.sync())),
    });
    assert!(begun.elapsed() < Duration::from_secs(30), "{:?}", begun.elapsed());
    // The lease has run out by now, so even what needs no other node may be out of date.
    gives_eio(own.read());
    drop(paused);
    eventually("the pool serves again", || survivor.read("n1/file") == Ok(noise(0, MIB)));
    survivor.settle();
    // The rename that failed is done or undone.
    eventually("the file has one name", || survivor.stat("n0/file").is_ok() != survivor.stat("n1/moved").is_ok());
}

#[test]
fn a_corrupt_chunk_is_read_from_another_holder_and_mended() {
    let (pool, bytes) = (Pool::with(2, 2, 64 * MIB), noise(0, MIB));
    pool.nodes[0].write_synced("file", &bytes).unwrap();
    for node in &pool.nodes {
        corrupt(node);
        node.expect("file", &bytes);
        eventually("both copies are whole", || node.used_bytes() == 2 * MIB);
    }
}

#[test]
fn a_corrupt_only_copy_gives_eio_and_is_listed_as_lost() {
    let pool = Pool::new(2);
    pool.nodes[0].write("file", &noise(0, MIB)).unwrap();
    corrupt(&pool.nodes[0]);
    pool.nodes.iter().rev().for_each(|node| gives_eio(node.read("file")));
    eventually("it is listed", || pool.nodes[1].lost() == [Path::new("file")]);
    pool.nodes[1].remove("file", false).unwrap();
    eventually("it is freed", || pool.nodes[1].used_bytes() == 0);
}

#[test]
fn fsync_fails_if_there_is_no_room_for_the_second_copy() {
    let pool = Pool::with(2, 2, 4 * MIB);
    pool.nodes[1].mkdir("cheap").unwrap();
    pool.nodes[1].hint("cheap", "replicas", "1");
    pool.nodes[1].write("cheap/ballast", &noise(0, 3 * MIB)).unwrap();
    assert_eq!(pool.nodes[0].write_synced("file", &noise(1, 2 * MIB)), Err(Error::NoSpace));
    assert!(pool.nodes[0].status().degraded > 0);
    pool.nodes[1].remove("cheap/ballast", false).unwrap();
    pool.nodes[0].settle();
    assert_eq!(pool.nodes[0].holders("file"), ["n0", "n1"]);
}

#[test]
fn a_node_dies_while_another_is_drained() {
    let pool = Pool::with(4, 2, 64 * MIB);
    for (number, node) in (0..).zip(&pool.nodes) {
        node.mkdir(&node.name).unwrap();
        node.write_synced(format!("{}/file", node.name), &noise(number, MIB)).unwrap();
    }
    let [victim, leaving, survivor, _] = &pool.nodes[..] else { unreachable!() };
    survivor.settle();
    std::thread::scope(|scope| {
        let drain = scope.spawn(|| survivor.drain(&[leaving]).unwrap());
        let is_draining = || survivor.status().nodes.iter().any(|node| node.state == NodeState::Draining);
        eventually("the drain has begun", || drain.is_finished() || is_draining());
        victim.kill();
    });
    (0..4).for_each(|number| survivor.expect(format!("n{number}/file"), &noise(number, MIB)));
    survivor.settle();
}
