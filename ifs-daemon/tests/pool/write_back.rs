//! After a flush the target is what the mount shows, and files that the mount never saw are intact.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use ifs_daemon::vfs::{Position, RenameMode};
use ifs_proto::control::{Command, NodeJobs, Unsaved};
use ifs_proto::{NodeId, Ring};

use crate::harness::{Daemon, MIB, Pool, eventually, noise, seed};
use crate::model::{Model, Tree, assert_same, local_tree, pool_tree};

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
    let (source, scratch) = (target.into(), Vec::new());
    node.command::<()>(Command::Attach { source, inode, write_back: true, in_place: false, scratch }).unwrap();
}

/// What is not saved, and then the notes.
pub fn flush_with_notes(node: &Daemon) -> (Vec<Unsaved>, Vec<Unsaved>) {
    let lines: Vec<Unsaved> = node.command(Command::Flush { inodes: Vec::new(), within_ms: None }).unwrap();
    lines.into_iter().partition(|line| !line.is_note)
}

pub fn flush(node: &Daemon) -> Vec<Unsaved> {
    flush_with_notes(node).0
}

fn unsaved_paths(node: &Daemon) -> Vec<PathBuf> {
    flush(node).into_iter().map(|unsaved| unsaved.path.into()).collect()
}

/// Two nodes with these folders attached, and the one that did not attach them.
fn with_target(names: &[&str]) -> (Pool, Arc<Daemon>) {
    let pool = Pool::new(2);
    names.iter().for_each(|name| attach(&pool, name, &Model::new(0, pool.path("reference"), &[name])));
    let node = pool.nodes[1].clone();
    // What is put in the target from now on is what the mount never saw.
    names.iter().for_each(|name| drop(pool_tree(&node, Path::new(name))));
    (pool, node)
}

/// A file may have further names outside the folder.
pub fn without_links(top: &Path) -> Tree {
    let mut tree = local_tree(top);
    tree.values_mut().for_each(|item| item.links = 0);
    tree
}

#[track_caller]
fn flush_and_compare(pool: &Pool, name: &str, model: &mut Model) {
    let (unsaved, notes) = flush_with_notes(model.random.choice(&pool.nodes).unwrap());
    println!("flushed: {notes:?}");
    assert!(unsaved.is_empty(), "{unsaved:?}");
    assert_same(&without_links(&pool.path(name)), &without_links(&model.reference.join(name)));
}

pub fn steps(pool: &Pool, model: &mut Model, most: u32) {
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
    let (pool, node) = with_target(&["out"]);
    node.remove("out/a/b/c", false).unwrap();
    let theirs = ["out/theirs", "out/a/b/theirs"].map(|path| pool.path(path));
    theirs.iter().for_each(|path| fs::write(path, "theirs").unwrap());
    fs::write(pool.path("out/b"), "theirs now").unwrap();
    node.remove("out/a/b", true).unwrap();
    node.remove("out/b", false).unwrap();
    let (unsaved, notes) = flush_with_notes(&node);
    assert!(unsaved.is_empty());
    assert_eq!(
        Vec::from_iter(notes.into_iter().map(|note| note.path)),
        ["out/a/b", "out/b"].map(|path| pool.path(path))
    );
    assert!(!pool.path("out/a/b/c").exists());
    theirs.iter().for_each(|path| assert_eq!(fs::read(path).unwrap(), b"theirs"));
    assert_eq!(fs::read(pool.path("out/b")).unwrap(), b"theirs now");
}

#[test]
fn a_directory_never_costs_a_file_from_outside_its_name() {
    let (pool, node) = with_target(&["out"]);
    node.remove("out/a/b/c", false).unwrap();
    node.remove("out/a/a", false).unwrap();
    for path in ["out/new", "out/a/theirs", "out/a/b/theirs"] {
        fs::write(pool.path(path), "theirs").unwrap();
    }
    for dir in ["out/a/b", "out/a"] {
        node.remove(dir, true).unwrap();
    }
    for dir in ["out/a", "out/new"] {
        node.mkdir(dir).unwrap();
    }
    node.write("out/a/b", b"a file now").unwrap();
    assert_eq!(unsaved_paths(&node), [pool.path("out/new")]);
    let kept = local_tree(&pool.path("out")).into_keys().map(|path| path.to_str().unwrap().to_owned());
    let kept: Vec<_> = kept.filter(|path| path.ends_with("theirs")).collect();
    assert!(matches!(&kept[..], [moved, stayed] if !moved.contains("/.") && stayed == "a/theirs"), "{kept:?}");
    fs::rename(pool.path("out/new"), pool.path("aside")).unwrap();
    assert_eq!(fs::read(pool.path("aside")).unwrap(), b"theirs");
    assert!(flush(&node).is_empty() && pool.path("out/new").is_dir());
}

#[test]
fn a_removal_waits_for_the_file_that_was_made_before_it() {
    let (pool, node) = with_target(&["out"]);
    let bytes = node.read("out/c").unwrap();
    fs::create_dir(pool.path("out/c.gz")).unwrap();
    node.write("out/c.gz", &bytes).unwrap();
    node.remove("out/c", false).unwrap();
    assert_eq!(unsaved_paths(&node), ["out/c", "out/c.gz"].map(|path| pool.path(path)));
    assert_eq!(fs::read(pool.path("out/c")).unwrap(), bytes);
    fs::remove_dir(pool.path("out/c.gz")).unwrap();
    eventually("the removal follows", || !pool.path("out/c").exists());
    assert_eq!(fs::read(pool.path("out/c.gz")).unwrap(), bytes);
}

#[test]
fn an_open_file_is_flushed_and_keeps_its_folder_attached() {
    let (pool, node) = with_target(&["out"]);
    node.link("out/c", "link").unwrap();
    let (linked, file) = (fs::read(pool.path("out/c")).unwrap(), node.open("out/log", libc::O_CREAT | libc::O_RDWR));
    let (file, inode) = (file.unwrap(), node.stat("out").unwrap().id.0);
    let detach = || pool.nodes[0].command::<Vec<Unsaved>>(Command::Detach { inode });
    file.write(Position::At(0), b"one").unwrap();
    assert!(flush(&pool.nodes[0]).is_empty());
    assert_eq!(fs::read(pool.path("out/log")).unwrap(), b"one");
    assert!(detach().unwrap_err().contains("\"log\" is open for writing"));
    assert_eq!(node.list("out").unwrap(), ["a", "b", "c", "log"]);
    file.write(Position::At(3), b"two").and(file.close()).unwrap();
    assert!(detach().unwrap().is_empty());
    assert_eq!(fs::read(pool.path("out/log")).unwrap(), b"onetwo");
    node.expect("link", &linked);
}

/// Returns once the background has saved a file that was written after all before this call.
fn let_the_background_catch_up(pool: &Pool, name: &str) {
    pool.nodes[0].write(format!("out/{name}"), b"later").unwrap();
    eventually("the later file is saved", || pool.path("out").join(name).exists());
}

#[test]
fn a_file_is_open_until_its_last_writer_on_any_node_closes_it() {
    let (pool, node) = with_target(&["out"]);
    let slow = node.open("out/shared", libc::O_CREAT | libc::O_WRONLY).unwrap();
    let quick = pool.nodes[0].open("out/shared", libc::O_WRONLY).unwrap();
    quick.write(Position::At(0), b"one").and(quick.close()).unwrap();
    let_the_background_catch_up(&pool, "later");
    assert!(!pool.path("out/shared").exists());
    slow.write(Position::At(3), b"two").and(slow.close()).unwrap();
    eventually("it is saved whole", || fs::read(pool.path("out/shared")).is_ok_and(|bytes| bytes == b"onetwo"));
}

#[test]
fn a_log_that_is_rotated_while_open_stays_in_sight() {
    let (pool, node) = with_target(&["out"]);
    let (old, log) = (node.read("out/b").unwrap(), node.open("out/b", libc::O_WRONLY | libc::O_APPEND).unwrap());
    node.rename("out/b", "out/b.1", RenameMode::Replace).unwrap();
    node.write("out/b", b"new").unwrap();
    let_the_background_catch_up(&pool, "later");
    assert_eq!(fs::read(pool.path("out/b")).unwrap(), b"new");
    assert!(fs::read(pool.path("out/b.1")).unwrap() == old);
    log.write(Position::End, b"more").and(log.close()).unwrap();
    assert!(flush(&node).is_empty());
    assert!(fs::read(pool.path("out/b.1")).unwrap() == [&old[..], b"more"].concat());
}

#[test]
fn a_marker_follows_the_tree_that_was_moved_in_before_it() {
    let (pool, node) = with_target(&["out"]);
    ["tree", "tree/a", "tree/a/b"].into_iter().for_each(|dir| node.mkdir(dir).unwrap());
    node.write("tree/a/b/result", b"result").unwrap();
    node.rename("tree", "out/tree", RenameMode::Replace).unwrap();
    node.write("out/done", b"").unwrap();
    assert!(flush(&node).is_empty());
    let named = |path: &str| fs::metadata(pool.path(path)).map(|info| (info.ctime(), info.ctime_nsec())).unwrap();
    assert!(named("out/tree/a/b/result") <= named("out/done"));
}

#[test]
fn what_is_gone_within_the_delay_costs_the_target_nothing() {
    let pool = Pool::with_delay(2, 1, 4 * MIB, Duration::from_secs(3600));
    attach(&pool, "out", &Model::new(0, pool.path("reference"), &["out"]));
    let (node, calls) = (&pool.nodes[1], || pool.nodes[0].total(|node| node.global_calls));
    node.list("out").unwrap();
    let before = calls();
    node.mkdir("out/brief").and(node.write("out/brief/file", b"brief")).and(node.write("out/kept", b"kept")).unwrap();
    eventually("a round has passed them over", || {
        let nodes: Vec<NodeJobs> = node.command(Command::Jobs).unwrap();
        nodes.iter().filter_map(|node| node.jobs.get("attach.round")).any(|rounds| rounds.started > rounds.running)
    });
    node.remove("out/brief/file", false).and(node.remove("out/brief", true)).unwrap();
    assert_eq!(calls(), before);
    // Neither a flush nor a pool that is short of room waits for the delay.
    assert!(flush(node).is_empty() && pool.path("out/kept").exists());
    (0..5).for_each(|number| node.write(format!("out/{number}"), &noise(number, 3 * MIB)).unwrap());
    (0..5).for_each(|number| node.expect(format!("out/{number}"), &noise(number, 3 * MIB)));
}

#[test]
fn a_missing_name_costs_one_call_for_the_whole_pool() {
    let pool = Pool::new(3);
    let (source, node, calls) = (pool.path("in"), &pool.nodes[0], || pool.nodes[0].total(|node| node.global_calls));
    fs::create_dir(&source).unwrap();
    (0..100).for_each(|number| fs::write(source.join(format!("file{number}")), "").unwrap());
    node.mkdir("in").unwrap();
    let (source, inode, scratch) = (source.into(), node.stat("in").unwrap().id.0, Vec::new());
    node.command::<()>(Command::Attach { source, inode, write_back: false, in_place: true, scratch }).unwrap();
    assert!(calls() > 0, "the calls of attaching must be counted at once, and not with a later call");
    let miss = |node: &Daemon, count| (0..count).all(|number| node.stat(format!("in/missing{number}")).is_err());
    assert!(miss(node, 1));
    let before = calls();
    assert!(pool.nodes.iter().all(|node| miss(node, 3)));
    // The directory may have been closed meanwhile, and opening it again takes up to three calls.
    assert!(calls() - before <= 2 + 3, "{} calls", calls() - before);
    // Many misses pay for reading the directory, with two calls a file, and further ones are free.
    assert!(pool.nodes.iter().all(|node| miss(node, 500)));
    assert!(calls() - before <= 2 * 100 + 20, "{} calls", calls() - before);
    let answers = || pool.nodes.iter().map(|node| node.node.runtime.jobs.counts()["net.answer"].started).sum::<u64>();
    eventually("the nodes remember them, and only heartbeats cross the network", || {
        let before = answers();
        pool.nodes.iter().all(|node| miss(node, 500)) && answers() - before < 100
    });
}

#[test]
fn a_file_cannot_slip_unsaved_from_one_folder_into_another() {
    let (pool, node) = with_target(&["first", "second"]);
    node.mkdir("tree").unwrap();
    node.link("first/b", "tree/b").unwrap();
    node.rename("tree", "second/tree", RenameMode::Replace).unwrap();
    assert_eq!(unsaved_paths(&node), [pool.path("second/tree")]);
    node.remove("first/b", false).unwrap();
    eventually("it arrives", || flush(&node).is_empty());
    assert_eq!(fs::read(pool.path("second/tree/b")).unwrap(), fs::read(pool.path("reference/first/b")).unwrap());
}

#[test]
fn a_restored_pool_does_not_rotate_names_a_second_time() {
    let (mut pool, node) = with_target(&["out"]);
    for name in ["a", "b"] {
        node.rename(format!("out/{name}"), format!("out/{name}.1"), RenameMode::Replace).unwrap();
    }
    node.mkdir("out/a").unwrap();
    for path in ["out/a/new", "out/b"] {
        node.write(path, b"new").unwrap();
    }
    pool.checkpoint();
    assert!(flush(&node).is_empty());
    let wanted = local_tree(&pool.path("out"));
    pool.restore(1);
    assert!(flush(&pool.nodes[0]).is_empty());
    assert_same(&local_tree(&pool.path("out")), &wanted);
    assert_same(&pool_tree(&pool.nodes[0], Path::new("out")), &wanted);
}

#[test]
fn what_a_checkpoint_has_pending_may_or_may_not_have_been_done() {
    let mut pool = Pool::new(2);
    let mut model = Model::new(seed(), pool.path("reference"), &["out", "scratch"]);
    pool.nodes[0].mkdir("scratch").unwrap();
    attach(&pool, "out", &model);
    for turn in 0..12 {
        steps(&pool, &mut model, 100);
        pool.checkpoint();
        if turn % 4 > 0 {
            flush_and_compare(&pool, "out", &mut model);
        }
        pool.restore(1 + turn % 2);
        flush_and_compare(&pool, "out", &mut model);
        model.check(&pool.nodes[0]);
    }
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
    let (root, ring) = (pool.nodes[0].stat("out").unwrap().id, Ring::new((1..=3).map(NodeId).collect(), Vec::new()));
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
