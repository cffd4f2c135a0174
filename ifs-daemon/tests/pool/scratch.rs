//! Scratch stays in the pool, by whatever name it has now, and the folder's own scratch is never touched.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ifs_daemon::Attached;
use ifs_daemon::vfs::RenameMode::Replace;
use ifs_proto::Error;
use ifs_proto::control::{Command, Dropped, Unsaved};
use ifs_proto::scratch::Patterns;

use crate::harness::{Daemon, MIB, Pool, noise, seed, together};
use crate::model::{Model, Tree, assert_same, local_tree, pool_tree};
use crate::write_back::{flush, flush_with_notes, steps, without_links};

fn owned(patterns: &[&str]) -> Vec<String> {
    patterns.iter().copied().map(String::from).collect()
}

/// Each file holds its own path, over and over.
fn bytes_of(path: &str) -> Vec<u8> {
    path.repeat(100).into()
}

fn fill(top: &Path, files: &[&str]) {
    fs::create_dir_all(top).unwrap();
    for path in files {
        fs::create_dir_all(top.join(path).parent().unwrap()).unwrap();
        fs::write(top.join(path), bytes_of(path)).unwrap();
    }
}

fn attach(pool: &Pool, patterns: &[&str]) {
    let node = &pool.nodes[0];
    node.stat("out").map(drop).or_else(|_| node.mkdir("out")).unwrap();
    let (source, inode, scratch) = (pool.path("out").into(), node.stat("out").unwrap().id.0, owned(patterns));
    node.command::<()>(Command::Attach { source, inode, write_back: true, in_place: false, scratch }).unwrap();
}

fn project(files: &[&str], patterns: &[&str]) -> Pool {
    let pool = Pool::new(2);
    fill(&pool.path("out"), files);
    attach(&pool, patterns);
    pool
}

/// Makes the files in the mount, as `fill` does.
fn write(node: &Daemon, files: &[&str]) {
    for path in files {
        let inside = Path::new("out").join(path);
        for dir in Vec::from_iter(inside.ancestors().skip(1)).into_iter().rev().filter(|dir| node.stat(dir).is_err()) {
            node.mkdir(dir).unwrap();
        }
        node.write(inside, &bytes_of(path)).unwrap();
    }
}

fn rename(node: &Daemon, from: &str, to: &str) {
    node.rename(format!("out/{from}"), format!("out/{to}"), Replace).unwrap();
}

/// After a flush the target has these files. `PATH=FIRST` stands for one with the bytes that FIRST was made with.
#[track_caller]
fn assert_saved(pool: &Pool, files: &[&str]) {
    let unsaved = flush(&pool.nodes[0]);
    assert!(unsaved.is_empty(), "{unsaved:?}");
    let (top, mut found) = (pool.path("out"), BTreeSet::new());
    for path in local_tree(&top).into_keys().filter(|path| top.join(path).is_file()) {
        let (bytes, path) = (fs::read_to_string(top.join(&path)).unwrap(), path.to_str().unwrap().to_owned());
        let first = &bytes[..bytes.len() / 100];
        assert_eq!(bytes.as_bytes(), bytes_of(first));
        let path = if path.starts_with("ifs-displaced-") {
            format!("displaced{}", &path[path.find('/').unwrap()..])
        } else {
            path
        };
        found.insert(if first == path { path } else { format!("{path}={first}") });
    }
    assert_eq!(found, BTreeSet::from_iter(owned(files)));
    assert_eq!(pool.nodes[0].total(|node| node.unsaved_files), 0);
}

fn dropped_scratch(node: &Daemon) -> u64 {
    let dropped: Dropped = node.command(Command::Dropped).unwrap();
    assert_eq!(dropped.total.files, 0);
    dropped.scratch.files
}

#[test]
fn the_present_name_decides() {
    let pool = project(&["old", "data/a", "data/deep/b"], &["work/", "*.tmp", "!keep.tmp"]);
    let node = &pool.nodes[1];
    write(node, &["work/x", "work/run/y", "work/run/deep/z", "work/run/z.tmp", "a.tmp", "b.tmp", "keep.tmp", "new"]);
    assert_saved(&pool, &["old", "data/a", "data/deep/b", "keep.tmp", "new"]);
    assert!(!pool.path("out/work").exists());
    for (from, to) in [("a.tmp", "old"), ("work/run", "run"), ("new", "new.tmp"), ("data", "work/data")] {
        rename(node, from, to);
    }
    node.link("out/work/x", "out/x").unwrap();
    let saved = ["old=a.tmp", "keep.tmp", "run/y=work/run/y", "run/deep/z=work/run/deep/z", "x=work/x"];
    assert_saved(&pool, &saved);
    assert!(!pool.path("out/data").exists());
    pool.nodes[0].expect("out/work/data/deep/b", &bytes_of("data/deep/b"));
    assert_eq!(dropped_scratch(node), 5);
    rename(node, "work/data/deep", "deep");
    assert_saved(&pool, &[&saved[..], &["deep/b=data/deep/b"]].concat());
}

#[test]
fn a_rename_of_a_parent_can_change_what_is_scratch() {
    let pool = project(&["a/logs/held", "b/logs/unseen"], &["/a/logs/"]);
    let node = &pool.nodes[1];
    write(node, &["a/logs/new"]);
    rename(node, "a", "c");
    rename(node, "b", "a");
    assert_saved(&pool, &["c/logs/held=a/logs/held", "c/logs/new=a/logs/new"]);
    node.expect("out/a/logs/unseen", &bytes_of("b/logs/unseen"));
}

#[test]
fn the_folders_own_scratch_is_read_and_never_touched() {
    let held = ["work/changed", "work/removed", "work/moved", "work/run/deep/x", "work/run/y.tmp", "work/read"];
    let pool = project(&held, &["work/", "*.tmp"]);
    let (node, top) = (&pool.nodes[1], pool.path("out/work"));
    let stamps = || {
        let paths = local_tree(&top).into_keys().chain([PathBuf::new()]);
        Vec::from_iter(paths.map(|path| fs::metadata(top.join(path)).map(|it| (it.ctime(), it.ctime_nsec())).unwrap()))
    };
    let before = stamps();
    node.write("out/work/changed", b"other").and(node.remove("out/work/removed", false)).unwrap();
    rename(node, "work/moved", "moved");
    rename(node, "work/run", "run");
    assert_saved(&pool, &[&held[..], &["moved=work/moved", "run/deep/x=work/run/deep/x"]].concat());
    let inode = node.stat("out").unwrap().id.0;
    node.command::<()>(Command::Refresh { inode }).unwrap();
    assert_eq!(node.list("out/work").unwrap(), ["changed", "read"]);
    node.expect("out/work/changed", b"other");
    node.expect("out/run/y.tmp", &bytes_of("work/run/y.tmp"));
    assert_eq!(dropped_scratch(node), 1);
    assert!(node.command::<Vec<Unsaved>>(Command::Detach { inode }).unwrap().is_empty());
    assert_eq!(stamps(), before);
}

#[test]
fn a_directory_takes_the_folders_scratch_along_and_stays_for_it() {
    let pool = project(&["a/result", "a/deep/x.tmp", "a/deep/y.tmp"], &["*.tmp"]);
    let node = &pool.nodes[1];
    rename(node, "a/deep/x.tmp", "x.tmp");
    rename(node, "a", "b");
    let held = ["b/deep/x.tmp=a/deep/x.tmp", "b/deep/y.tmp=a/deep/y.tmp"];
    assert_saved(&pool, &[&held[..], &["b/result=a/result"]].concat());
    for (path, is_dir) in [("b/result", false), ("b/deep/y.tmp", false), ("b/deep", true), ("b", true)] {
        node.remove(format!("out/{path}"), is_dir).unwrap();
    }
    let notes = flush_with_notes(node).1;
    assert!(notes.len() == 2 && notes.iter().all(|note| note.cause.contains("holds scratch")), "{notes:?}");
    assert_saved(&pool, &held);
    // A result that needs the name gets it.
    write(node, &["b"]);
    assert_saved(&pool, &["b", "displaced/deep/x.tmp=a/deep/x.tmp", "displaced/deep/y.tmp=a/deep/y.tmp"]);
    node.expect("out/x.tmp", &bytes_of("a/deep/x.tmp"));
}

#[test]
fn scratch_is_no_work_for_write_back() {
    let pool = Pool::with(2, 1, 4 * MIB);
    fill(&pool.path("out"), &[]);
    attach(&pool, &["work/", "*.tmp"]);
    let node = &pool.nodes[1];
    node.list("out").unwrap();
    let calls = node.total(|node| node.global_calls);
    (0..50).for_each(|number| write(node, &[&format!("work/{number}/file"), &format!("{number}.tmp")]));
    rename(node, "work/0", "work/moved");
    assert_eq!(node.total(|node| node.unsaved_files), 0);
    assert_eq!(node.write("out/work/large", &noise(0, 9 * MIB)), Err(Error::NoSpace));
    assert!(flush(node).is_empty());
    assert_eq!(node.total(|node| node.global_calls), calls);
}

#[test]
fn a_checkpoint_keeps_scratch_and_the_next_jobs_patterns_win() {
    let mut pool = project(&["work/held", "work/removed", "logs/old", "logs/unseen"], &["work/", "*.tmp"]);
    write(&pool.nodes[1], &["work/new", "logs/saved", "a.tmp"]);
    pool.nodes[1].remove("out/work/removed", false).unwrap();
    let mut saved = vec!["work/held", "work/removed", "logs/old", "logs/unseen", "logs/saved"];
    assert_saved(&pool, &saved);
    pool.checkpoint();
    pool.restore(1);
    assert_eq!(pool.nodes[0].list("out/work").unwrap(), ["held", "new"]);
    assert_saved(&pool, &saved);
    pool.checkpoint();
    let (name, source, scratch) = ("out".into(), pool.path("out"), owned(&["logs/", "*.tmp"]));
    pool.attachments = vec![Attached { name, source, writable: true, in_place: false, scratch }];
    let held = fs::metadata(pool.path("out/work/held")).unwrap().ino();
    pool.restore(2);
    let node = &pool.nodes[1];
    write(node, &["logs/new"]);
    node.expect("out/logs/saved", &bytes_of("logs/saved"));
    ["old", "saved", "unseen"].into_iter().for_each(|name| node.remove(format!("out/logs/{name}"), false).unwrap());
    saved.push("work/new");
    assert_saved(&pool, &saved);
    assert_eq!(fs::metadata(pool.path("out/work/held")).unwrap().ino(), held);
    // So do those of a script that attaches the folder again.
    attach(&pool, &["logs/"]);
    saved.push("a.tmp");
    assert_saved(&pool, &saved);
}

#[test]
fn files_that_are_made_while_their_directory_leaves_scratch_are_saved() {
    let pool = project(&[], &["work/"]);
    for turn in 0..10 {
        write(&pool.nodes[0], &[&format!("work/{turn}/deep/first")]);
        let (node, dir) = (&pool.nodes[1], pool.nodes[1].stat(format!("out/work/{turn}/deep")).unwrap().id);
        together([true, false], |moves| match moves {
            true => drop((rename(&pool.nodes[0], &format!("work/{turn}"), &turn.to_string()), flush(&pool.nodes[0]))),
            false => (0..40).for_each(|number| node.mkdir_in(dir, number.to_string().as_bytes()).unwrap()),
        });
        assert!(flush(node).is_empty());
        assert_eq!(local_tree(&pool.path(format!("out/{turn}/deep"))).len(), 41);
    }
}

/// Without scratch, and without the directories that write-back has left or moved aside for the folder's own.
fn results(top: &Path, patterns: &Patterns, reference: &Path) -> Tree {
    let mut tree = without_links(top);
    tree.retain(|path, _| {
        let is_dir = top.join(path).is_dir();
        !patterns.match_path(path, is_dir) && (!is_dir || reference.join(path).is_dir())
    });
    tree
}

fn random_changes(patterns: &[&str], files: &[&str], restores: bool) {
    let (mut pool, compiled) = (project(files, patterns), Patterns::new(&owned(patterns)).unwrap());
    let mut model = Model::new(seed(), pool.path("reference"), &["out"]);
    let (target, reference) = (pool.path("out"), pool.path("reference/out"));
    fill(&reference, files);
    let scratch = || {
        let paths =
            local_tree(&target).into_keys().filter(|path| compiled.match_path(path, target.join(path).is_dir()));
        let files = paths.map(|path| target.join(path)).filter(|path| !path.is_dir());
        BTreeSet::from_iter(files.map(|path| (fs::metadata(&path).unwrap().ino(), fs::read(path).unwrap())))
    };
    let held = scratch();
    for turn in 0..20 {
        steps(&pool, &mut model, 40);
        if restores && turn % 5 == 4 {
            pool.checkpoint();
            pool.restore(2);
        }
        let unsaved = flush(&pool.nodes[turn % 2]);
        assert!(unsaved.is_empty(), "{unsaved:?}");
        assert_same(&results(&target, &compiled, &reference), &results(&reference, &compiled, &reference));
        assert!(scratch() == held);
    }
    assert_same(&pool_tree(&pool.nodes[1], Path::new("out")), &local_tree(&reference));
}

#[test]
fn random_changes_leave_the_folders_scratch_as_it_is() {
    random_changes(&["d"], &["a/a", "a/b/c", "a/b/d", "a/d/a", "b", "c/d", "d/a/b", "d/b", "d/c/d"], false);
}

#[test]
fn random_changes_cross_patterns_that_name_parents() {
    random_changes(&["c/", "/a/b", "b/*/a", "**/d/d"], &["a/a", "a/d/b/a", "b/a", "d/b/a", "d/b/d/a"], true);
}
