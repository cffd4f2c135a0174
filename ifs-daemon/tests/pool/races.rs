//! Nodes that work on the same names, bytes and locks at the same time.

use std::collections::BTreeSet;
use std::path::Path;

use fastrand::Rng;
use ifs_daemon::vfs::{Position, RenameMode};
use ifs_proto::{Error, LockMode, Result};

use crate::harness::{Pool, eventually, noise, seed, together};
use crate::model::pool_tree;

/// Whether the call succeeded. Losing a race is its only excuse.
#[track_caller]
fn won(outcome: Result<()>) -> bool {
    use Error::*;
    assert!(matches!(outcome, Ok(()) | Err(NotFound | Exists | NotEmpty | Invalid | Stale)), "{outcome:?}");
    outcome.is_ok()
}

#[test]
fn racing_creates_make_one_file() {
    let pool = Pool::new(4);
    for round in 0..40 {
        pool.nodes[round % 4].mkdir(round.to_string()).unwrap();
        let outcomes = together(&pool.nodes, |node| {
            let file = node.open(format!("{round}/plain"), libc::O_CREAT | libc::O_WRONLY).unwrap();
            let exclusive = node.open(format!("{round}/exclusive"), libc::O_CREAT | libc::O_EXCL | libc::O_WRONLY);
            (file.id, won(exclusive.and_then(|file| file.close())), file.close().unwrap())
        });
        assert!(outcomes.iter().all(|outcome| outcome.0 == outcomes[0].0));
        assert_eq!(outcomes.iter().filter(|outcome| outcome.1).count(), 1);
    }
}

#[test]
fn racing_renames_neither_lose_nor_double_a_file() {
    let (pool, seed) = (Pool::new(4), seed());
    for (number, node) in pool.nodes.iter().enumerate() {
        node.mkdir(number.to_string()).unwrap();
        node.write(format!("{number}/0"), &[number as u8]).unwrap();
    }
    let moves = together(pool.nodes.iter().zip(0..), |(node, number)| {
        let mut random = Rng::with_seed(seed * 4 + number);
        let mut rename = || {
            let [from, to] = [(); 2].map(|()| format!("{}/{}", random.u8(..4), random.u8(..2)));
            node.rename(from, to, if random.bool() { RenameMode::NoReplace } else { RenameMode::Exchange })
        };
        (0..300).filter(|_| won(rename())).count()
    });
    assert!(moves.iter().all(|&count| count > 0));
    for node in &pool.nodes {
        let files = pool_tree(node, Path::new("")).into_iter().filter(|file| file.1.links > 0);
        let mut found: Vec<_> = files.map(|(path, item)| (node.read(path).unwrap()[0], item.links)).collect();
        found.sort();
        assert_eq!(found, [(0, 1), (1, 1), (2, 1), (3, 1)]);
    }
}

#[test]
fn racing_directory_renames_never_orphan_a_subtree() {
    let pool = Pool::new(3);
    for round in 0..40 {
        let dir = |number: usize| format!("{round}/{}", number % 3);
        pool.nodes[0].mkdir(round.to_string()).unwrap();
        (0..3).for_each(|number| pool.nodes[number].mkdir(dir(number)).unwrap());
        let ids = [0, 1, 2].map(|number| pool.nodes[0].stat(dir(number)).unwrap().id);
        let top = pool.nodes[0].stat(round.to_string()).unwrap().id;
        let moved = together(pool.nodes.iter().enumerate(), |(number, node)| {
            let name = [b'0' + number as u8];
            won(node.run(node.node.vfs.rename((top, &name), (ids[(number + 1) % 3], &name), RenameMode::Replace)))
        });
        assert_eq!(moved.iter().filter(|&&moved| moved).count(), 2);
        assert_eq!(pool_tree(&pool.nodes[round % 3], Path::new(&round.to_string())).len(), 3);
    }
}

#[test]
fn a_directory_is_removed_or_filled_but_not_both() {
    let pool = Pool::new(3);
    for round in 0..60 {
        pool.nodes[round % 3].mkdir(round.to_string()).unwrap();
        let outcomes = together(pool.nodes.iter().enumerate(), |(number, node)| match number {
            0 => won(node.remove(round.to_string(), true)),
            _ => won(node.mkdir(format!("{round}/{number}"))),
        });
        assert!(outcomes == [true, false, false] || outcomes == [false, true, true], "{outcomes:?}");
    }
}

#[test]
fn appended_records_stay_whole_through_compaction() {
    let pool = Pool::with(3, 2, 64 << 20);
    let record = |writer: u8, number: u8| {
        [&[writer, number][..], &noise(number.into(), if number == 7 { 124 << 10 } else { 40 + usize::from(number) })]
            .concat()
    };
    together(pool.nodes.iter().zip(0..), |(node, writer)| {
        let file = node.open("log", libc::O_CREAT | libc::O_WRONLY | libc::O_APPEND).unwrap();
        for number in 0..200 {
            file.write(Position::End, &record(writer, number)).unwrap();
            file.flush().unwrap();
        }
        file.close().unwrap();
    });
    for node in &pool.nodes {
        let (log, mut at, mut next) = (node.read("log").unwrap(), 0, [0; 3]);
        while let Some(&writer) = log.get(at) {
            let wanted = record(writer, next[usize::from(writer)]);
            assert!(log[at..].starts_with(&wanted), "the record at {at} is torn or out of order");
            next[usize::from(writer)] += 1;
            at += wanted.len();
        }
        assert_eq!(next, [200; 3]);
    }
    // Each of the 600 pieces took a page, twice.
    eventually("the pieces are joined", || pool.nodes[0].used_bytes() < 600 * 4096);
}

#[test]
fn writes_to_interleaved_bytes_all_survive() {
    let (pool, wanted) = (Pool::new(3), noise(1, 9000));
    together(pool.nodes.iter().enumerate(), |(number, node)| {
        let file = node.open("shared", libc::O_CREAT | libc::O_RDWR).unwrap();
        for at in (number..wanted.len()).step_by(3) {
            file.write(Position::At(at as u64), &wanted[at..=at]).unwrap();
            if at % 100 == 0 {
                file.flush().unwrap();
            }
        }
        file.close().unwrap();
    });
    pool.nodes.iter().for_each(|node| node.expect("shared", &wanted));
}

#[test]
fn a_counter_under_a_lock_loses_no_increment() {
    let pool = Pool::new(3);
    for flock in [true, false] {
        pool.nodes[0].write("counter", &[0; 100]).unwrap();
        together(pool.nodes.iter().chain(&pool.nodes), |node| {
            let file = node.open("counter", libc::O_RDWR).unwrap();
            for _ in 0..30 {
                file.lock(flock, LockMode::Exclusive, true).unwrap();
                file.write(Position::At(0), &[file.read().unwrap()[99] + 1; 100]).unwrap();
                file.lock(flock, LockMode::Unlock, false).unwrap();
            }
            file.close().unwrap();
        });
        pool.nodes[1].expect("counter", &[180; 100]);
    }
}

#[test]
fn a_late_release_leaves_the_lock_of_the_next_open_at_its_address() {
    const ADDRESS: u64 = 7;
    let pool = Pool::new(2);
    pool.nodes[0].write("file", b"").unwrap();
    let [closed, next, rival] = [0, 0, 1].map(|node| pool.nodes[node].open("file", libc::O_RDWR).unwrap());
    closed.lock_as(ADDRESS, false, LockMode::Exclusive, false).unwrap();
    next.lock_as(ADDRESS, false, LockMode::Exclusive, false).unwrap();
    closed.close().unwrap();
    assert_eq!(rival.lock(false, LockMode::Shared, false), Err(Error::Locked));
    next.close().unwrap();
    assert_eq!(rival.lock(false, LockMode::Shared, false), Ok(()));
}

#[test]
fn a_file_that_is_replaced_reads_whole_and_never_older() {
    let pool = Pool::new(3);
    let version = |number: u8| vec![number; 200_000];
    pool.nodes[0].write("file", &version(0)).unwrap();
    together(pool.nodes.iter().enumerate(), |(role, node)| {
        let mut last = 0;
        while last < 100 && role == 0 {
            last += 1;
            node.write("new", &version(last)).unwrap();
            node.rename("new", "file", RenameMode::Replace).unwrap();
        }
        while last < 100 {
            // The kernel answers ESTALE by walking the path again.
            let bytes = match node.read("file") {
                Err(Error::Stale) => continue,
                read => read.unwrap(),
            };
            assert!(bytes[0] >= last && bytes == version(bytes[0]));
            last = bytes[0];
        }
    });
}

#[test]
fn a_hot_directory_splits_and_loses_no_name() {
    let pool = Pool::new(4);
    pool.nodes[0].mkdir("hot").unwrap();
    let made = together(&pool.nodes, |node| {
        let mut names = Vec::new();
        // A split directory does not count its subdirectories.
        let mut after_split = 0;
        for number in 0..20_000 {
            let name = format!("{}-{number}", node.name);
            node.symlink("target", format!("hot/{name}")).unwrap();
            match number % 10 {
                0 => node.remove(format!("hot/{name}"), false).unwrap(),
                1 => {
                    node.rename(format!("hot/{name}"), format!("hot/{name}+"), RenameMode::NoReplace).unwrap();
                    names.push(name + "+");
                }
                _ => names.push(name),
            }
            after_split += u32::from(node.stat("hot").unwrap().links == 1);
            if after_split == 50 {
                return names;
            }
        }
        panic!("the directory has not split");
    });
    let wanted = Vec::from_iter(BTreeSet::from_iter(made.concat()));
    pool.nodes.iter().for_each(|node| assert!(node.list("hot").unwrap() == wanted));
    assert_eq!(pool.nodes[1].remove("hot", true), Err(Error::NotEmpty));
    together(pool.nodes.iter().zip(made.iter().rev()), |(node, names)| {
        names.iter().for_each(|name| node.remove(format!("hot/{name}"), false).unwrap());
    });
    pool.nodes[2].remove("hot", true).unwrap();
}
