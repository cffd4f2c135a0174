//! A full pool, and space that comes back.

use ifs_daemon::vfs::Position;
use ifs_proto::Error;

use crate::harness::{MIB, Pool, eventually, noise, together};

#[test]
fn a_full_pool_refuses_writes_and_keeps_what_it_took() {
    let (pool, block) = (Pool::with(3, 1, 4 * MIB), 100_000);
    let taken = together(&pool.nodes[..2], |node| {
        let file = node.open(&node.name, libc::O_CREAT | libc::O_WRONLY | libc::O_APPEND).unwrap();
        let refusal =
            (0..200).find_map(|number| Some((number, file.write(Position::End, &noise(number, block)).err()?)));
        file.close().unwrap();
        let (taken, error) = refusal.unwrap();
        assert_eq!(error, Error::NoSpace);
        taken
    });
    assert!(taken.iter().sum::<u64>() as usize * block > 11 * MIB, "{taken:?}");
    for (writer, taken) in pool.nodes.iter().zip(taken) {
        pool.nodes[2].expect(&writer.name, &Vec::from_iter((0..taken).map(|number| noise(number, block))).concat());
        pool.nodes[2].remove(&writer.name, false).unwrap();
    }
    pool.nodes[0].write("again", &noise(0, 10 * MIB)).unwrap();
    pool.nodes[1].expect("again", &noise(0, 10 * MIB));
}

#[test]
fn an_unlinked_file_lives_until_its_last_close_anywhere() {
    let (pool, bytes) = (Pool::new(3), noise(0, MIB));
    pool.nodes[0].write("file", &bytes).unwrap();
    pool.nodes[0].write("other", &bytes).unwrap();
    let (reader, writer) = (pool.nodes[1].open("file", libc::O_RDONLY), pool.nodes[2].open("file", libc::O_WRONLY));
    let (reader, writer) = (reader.unwrap(), writer.unwrap());
    ["file", "other"].iter().for_each(|name| pool.nodes[0].remove(name, false).unwrap());
    let newcomer = pool.join("late");
    newcomer.settle();
    eventually("only the closed file is freed", || newcomer.used_bytes() == MIB);
    writer.write(Position::At(MIB as u64), b"more").unwrap();
    writer.close().unwrap();
    assert!(reader.read().unwrap() == [&bytes, &b"more"[..]].concat());
    reader.close().unwrap();
    eventually("the file is freed", || newcomer.used_bytes() == 0);
}

#[test]
fn overwritten_bytes_are_freed_under_a_reader() {
    let (pool, mut wanted) = (Pool::new(3), noise(0, 4 * MIB));
    pool.nodes[0].write("file", &wanted).unwrap();
    let reader = pool.nodes[2].open("file", libc::O_RDONLY).unwrap();
    // Each write leaves a sliver of the one before, which keeps that whole segment in use.
    for round in 1..12 {
        let (file, bytes) = (pool.nodes[round % 2].open("file", libc::O_WRONLY).unwrap(), noise(round as u64, 3 * MIB));
        file.write(Position::At(1000 * round as u64), &bytes).unwrap();
        file.close().unwrap();
        wanted[1000 * round..][..bytes.len()].copy_from_slice(&bytes);
        assert!(reader.read().unwrap() == wanted);
    }
    eventually("the slivers are rewritten", || pool.nodes[0].used_bytes() <= 16 * MIB);
    pool.nodes[0].expect("file", &wanted);
}
