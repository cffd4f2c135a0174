//! After a flush the target is what the mount shows, and files that the mount never saw are intact.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ifs_proto::control::{Command, Unsaved};
use ifs_proto::{NodeId, Ring};

use crate::harness::{Daemon, MIB, Pool, eventually, noise, seed};
use crate::model::{Model, Tree, assert_same, local_tree};

fn attach(pool: &Pool, name: &str, model: &Model) {
    let target = pool.path(name);
    for top in [&target, &model.reference.join(name)] {
        fs::create_dir_all(top.join("a/b")).unwrap();
        for (number, path) in (0..).zip(["a/a", "a/b/c", "b", "c"]) {
            fs::write(top.join(path), noise(number, 60_000 * number as usize + 9)).unwrap();
        }
    }
    let node = &pool.nodes[0];
    node.mkdir(name).unwrap();
    let inode = node.stat(name).unwrap().id.0;
    node.command::<()>(Command::Attach { source: target.into(), inode, write_back: true }).unwrap();
}

fn flush(node: &Daemon) -> Vec<Unsaved> {
    node.command(Command::Flush { inodes: Vec::new() }).unwrap()
}

/// A file may have further names outside the folder.
fn without_links(top: &Path) -> Tree {
    let mut tree = local_tree(top);
    tree.values_mut().for_each(|item| item.links = 0);
    tree
}

#[track_caller]
fn flush_and_compare(pool: &Pool, name: &str, model: &mut Model) {
    let unsaved = flush(model.random.choice(&pool.nodes).unwrap());
    println!("flushed");
    assert!(unsaved.is_empty(), "{unsaved:?}");
    assert_same(&without_links(&pool.path(name)), &without_links(&model.reference.join(name)));
}

fn steps(pool: &Pool, model: &mut Model, most: u32) {
    for _ in 0..model.random.u32(1..most) {
        let node = model.random.choice(&pool.nodes).unwrap();
        model.step(node);
    }
}

#[test]
fn random_changes_reach_the_target() {
    let pool = Pool::new(3);
    let mut model = Model::new(seed(), pool.path("reference"), &["out"]);
    attach(&pool, "out", &model);
    for _ in 0..20 {
        steps(&pool, &mut model, 60);
        flush_and_compare(&pool, "out", &mut model);
    }
    model.check(&pool.nodes[1]);
}

#[test]
fn files_and_trees_move_in_and_out() {
    let pool = Pool::new(3);
    let mut model = Model::new(seed(), pool.path("reference"), &["out", "scratch"]);
    pool.nodes[0].mkdir("scratch").unwrap();
    attach(&pool, "out", &model);
    for _ in 0..20 {
        steps(&pool, &mut model, 60);
        flush_and_compare(&pool, "out", &mut model);
    }
    model.check(&pool.nodes[1]);
}

#[test]
fn changes_during_a_flush_are_not_lost() {
    let pool = Pool::new(3);
    let mut model = Model::new(seed(), pool.path("reference"), &["out"]);
    attach(&pool, "out", &model);
    for _ in 0..6 {
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let changes = scope.spawn(|| steps(&pool, &mut model, 200));
            while !done.swap(changes.is_finished(), SeqCst) {
                flush(&pool.nodes[2]);
            }
        });
        flush_and_compare(&pool, "out", &mut model);
    }
    model.check(&pool.nodes[1]);
}

#[test]
fn files_that_the_mount_never_saw_stay() {
    let pool = Pool::new(2);
    attach(&pool, "out", &Model::new(0, pool.path("reference"), &["out"]));
    let node = &pool.nodes[1];
    node.remove("out/a/b/c", false).unwrap();
    let theirs = ["out/theirs", "out/a/b/theirs"].map(|path| pool.path(path));
    theirs.iter().for_each(|path| fs::write(path, "theirs").unwrap());
    fs::write(pool.path("out/b"), "theirs now").unwrap();
    node.remove("out/a/b", true).unwrap();
    node.remove("out/b", false).unwrap();
    assert!(flush(node).is_empty());
    assert!(!pool.path("out/a/b/c").exists());
    theirs.iter().for_each(|path| assert_eq!(fs::read(path).unwrap(), b"theirs"));
    assert_eq!(fs::read(pool.path("out/b")).unwrap(), b"theirs now");
}

#[test]
fn saved_files_give_way_when_the_pool_is_full() {
    let pool = Pool::with(2, 1, 4 * MIB);
    attach(&pool, "out", &Model::new(0, pool.path("reference"), &["out"]));
    for number in 0..8 {
        pool.nodes[0].write(format!("out/{number}"), &noise(number, 3 * MIB)).unwrap();
        assert!(flush(&pool.nodes[0]).is_empty());
    }
    (0..8).for_each(|number| pool.nodes[1].expect(format!("out/{number}"), &noise(number, 3 * MIB)));
}

#[test]
fn flushes_go_on_while_every_node_is_replaced() {
    let mut pool = Pool::new(2);
    let mut model = Model::new(seed(), pool.path("reference"), &["out"]);
    attach(&pool, "out", &model);
    for number in 0..2 {
        let (old, new) = (pool.nodes.remove(0), pool.join(&format!("new{number}")));
        pool.nodes.push(new.clone());
        std::thread::scope(|scope| {
            let drain = scope.spawn(|| new.drain(&[&old]).unwrap());
            while !drain.is_finished() {
                steps(&pool, &mut model, 30);
                flush_and_compare(&pool, "out", &mut model);
            }
        });
    }
    model.check(&pool.nodes[0]);
}

#[test]
fn a_flush_outlasts_the_death_of_the_node_that_runs_it() {
    let mut pool = Pool::with(3, 2, 128 * MIB);
    let mut model = Model::new(seed(), pool.path("reference"), &["out"]);
    attach(&pool, "out", &model);
    steps(&pool, &mut model, 300);
    let (root, ring) = (pool.nodes[0].stat("out").unwrap().id, Ring::new((1..=3).map(NodeId).collect()));
    // The founder has the first id, and made the folder in a slot of its own.
    assert_eq!(ring.owner(root.slot()), Some(NodeId(1)));
    let victim = pool.nodes.remove(0);
    victim.settle();
    victim.run(victim.node.vfs.sync_names()).unwrap();
    let entries =
        || fs::read_dir(pool.path("out")).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>();
    for number in 0..20 {
        pool.nodes[0].write_synced(format!("out/last{number}"), &noise(number, 5000)).unwrap();
        let mut file = fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(model.reference.join(format!("out/last{number}")))
            .unwrap();
        file.write_all(&noise(number, 5000)).unwrap();
    }
    let before = entries();
    std::thread::scope(|scope| {
        scope.spawn(|| flush(&pool.nodes[0]));
        eventually("the round has begun", || entries() != before || pool.path("out/last0").exists());
        victim.kill();
    });
    flush_and_compare(&pool, "out", &mut model);
}
