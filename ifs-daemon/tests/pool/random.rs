//! Random operations from several nodes give what a local file system gives.

use std::fs;

use crate::harness::{Pool, eventually, seed, together};
use crate::model::Model;

#[test]
fn every_node_sees_every_change_at_once_and_all_space_comes_back() {
    let pool = Pool::with(4, 2, 128 << 20);
    pool.nodes[0].mkdir("top").unwrap();
    let mut model = Model::new(seed(), pool.path("reference"), &["top"]);
    for _ in 0..12 {
        // These outlive whatever becomes of their names.
        let mut held = Vec::new();
        for node in &pool.nodes {
            let path = model.path(true);
            if let Ok(file) = node.open(&path, libc::O_RDONLY) {
                held.push((file, fs::File::open(model.reference.join(path)).unwrap()));
            }
        }
        for _ in 0..80 {
            let node = model.random.choice(&pool.nodes).unwrap();
            model.step(node);
        }
        for (file, mut reference) in held {
            let mut wanted = Vec::new();
            std::io::copy(&mut reference, &mut wanted).unwrap();
            assert!(file.read().unwrap() == wanted, "an open file differs from the reference");
            file.close().unwrap();
        }
        let node = model.random.choice(&pool.nodes).unwrap();
        model.check(node);
    }
    for path in crate::model::local_tree(&model.reference).keys().rev() {
        pool.nodes[1].remove(path, model.reference.join(path).is_dir()).unwrap();
    }
    eventually("the stores are empty", || pool.nodes[0].used_bytes() == 0);
}

#[test]
fn trees_that_change_at_the_same_time_stay_apart() {
    let (pool, seed) = (Pool::new(3), seed());
    together(0..4, |number| {
        let top = format!("top{number}");
        pool.nodes[0].mkdir(&top).unwrap();
        let mut model = Model::new(seed * 4 + number, pool.path("reference"), &[&top]);
        for _ in 0..250 {
            let node = model.random.choice(&pool.nodes).unwrap();
            model.step(node);
        }
        pool.nodes.iter().for_each(|node| model.check(node));
    });
}
