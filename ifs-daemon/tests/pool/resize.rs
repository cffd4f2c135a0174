//! Joins and drains, under running work.

use std::sync::Arc;
use std::thread;

use ifs_daemon::vfs::Position;
use ifs_proto::control::NodeState;
use ifs_proto::{Error, LockMode};
use parking_lot::RwLock;

use crate::harness::{Daemon, MIB, Pool, eventually, noise, seed};
use crate::model::Model;

#[test]
fn every_node_is_replaced_under_random_operations() {
    let (pool, seed) = (Pool::new(3), seed());
    let serving = RwLock::new(pool.nodes.clone());
    thread::scope(|scope| {
        let resizes = Arc::new(scope.spawn(|| {
            for old in &pool.nodes {
                let new = pool.join(&format!("after-{}", old.name));
                serving.write().push(new.clone());
                serving.write().retain(|node| node.name != old.name);
                new.drain(&[old]).unwrap();
            }
        }));
        for number in 0..2 {
            let (pool, serving, resizes) = (&pool, &serving, resizes.clone());
            scope.spawn(move || {
                let top = format!("top{number}");
                serving.read()[0].mkdir(&top).unwrap();
                let mut model = Model::new(seed * 2 + number, pool.path("reference"), &[&top]);
                while !resizes.is_finished() {
                    let serving = serving.read();
                    let node = model.random.choice(serving.iter()).unwrap();
                    model.step(node);
                }
                serving.read().iter().for_each(|node| model.check(node));
            });
        }
    });
}

fn names(node: &Daemon) -> Vec<(String, NodeState)> {
    node.status().nodes.into_iter().map(|node| (node.name, node.state)).collect()
}

#[test]
fn the_leader_drains_itself_and_all_others_but_one() {
    let pool = Pool::with(4, 2, 64 * MIB);
    for (number, node) in (0..).zip(&pool.nodes) {
        node.mkdir(&node.name).unwrap();
        node.write(format!("{}/file", node.name), &noise(number, MIB)).unwrap();
    }
    let [a, b, last, c] = &pool.nodes[..] else { unreachable!() };
    a.drain(&[a, b, c]).unwrap();
    last.settle();
    assert_eq!(names(last), [("n2".into(), NodeState::Up)]);
    assert!(last.drain(&[last]).unwrap_err().contains("no node would be left"));
    let newcomer = pool.join("late");
    newcomer.settle();
    (0..4).for_each(|number| newcomer.expect(format!("n{number}/file"), &noise(number, MIB)));
}

#[test]
fn a_drain_without_room_is_refused_before_anything_moves() {
    let pool = Pool::with(3, 1, 4 * MIB);
    pool.nodes.iter().for_each(|node| node.write(&node.name, &noise(0, 3 * MIB)).unwrap());
    let refusal = pool.nodes[0].drain(&[&pool.nodes[1]]).unwrap_err();
    assert!(refusal.contains("not enough space"), "{refusal}");
    assert!(names(&pool.nodes[0]).iter().all(|node| node.1 == NodeState::Up));
    assert_eq!(pool.nodes[0].holders("n1"), ["n1"]);
}

#[test]
fn locks_and_unpublished_bytes_outlive_the_node_that_held_them() {
    let (pool, bytes) = (Pool::with(3, 1, 4 * MIB), noise(0, 5 * MIB + 77));
    let writer = &pool.nodes[0];
    let spare = pool.join("spare");
    spare.settle();
    pool.nodes[1].write("file", b"").unwrap();
    let file = writer.open("file", libc::O_RDWR).unwrap();
    file.lock(true, LockMode::Exclusive, false).unwrap();
    // More than its own node has room for.
    file.write(Position::At(0), &bytes[..5 * MIB - 9]).unwrap();
    writer.drain(&[&pool.nodes[1], &pool.nodes[2]]).unwrap();
    file.write(Position::At(5 * MIB as u64 - 9), &bytes[5 * MIB - 9..]).unwrap();
    assert_eq!(spare.open("file", libc::O_RDWR).unwrap().lock(true, LockMode::Shared, false), Err(Error::Locked));
    file.close().unwrap();
    spare.expect("file", &bytes);
}

#[test]
fn a_draining_node_that_is_taken_for_dead_brings_its_bytes_back() {
    let pool = Pool::with(3, 1, 4 * MIB);
    let [first, _, leaving] = &pool.nodes[..] else { unreachable!() };
    // The others have the room together but neither has it alone, which holds the drain up.
    pool.nodes[..2].iter().for_each(|node| node.write(&node.name, &noise(0, 2 * MIB)).unwrap());
    leaving.write_synced("only-copy", &noise(1, 3 * MIB)).unwrap();
    thread::scope(|scope| {
        let drain = scope.spawn(|| first.drain(&[leaving]));
        eventually("it drains", || names(leaving).iter().any(|node| node.1 == NodeState::Draining));
        let _paused = leaving.pause();
        eventually("it is down", || names(first).contains(&("n2".into(), NodeState::Down)));
        drain.join().unwrap().unwrap_err();
    });
    eventually("it is back", || names(first).contains(&("n2".into(), NodeState::Up)));
    first.expect("only-copy", &noise(1, 3 * MIB));
}
