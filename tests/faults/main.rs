//! Random work through real mounts, under kills, pauses, partitions, joins and drains, checked against the contract.
//! `docs/testing.md` says how to run it for longer.
//!
//! It is a binary of its own because a process that starts while files are open on a paused mount waits for that mount.

mod cluster;
mod doomed;
mod fault;
mod network;
mod work;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use cluster::{Cluster, SEATS, eventually};
use fastrand::Rng;
use fault::Fault;
use network::Network;
use work::History;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn skip(what: &str, need: &str) {
    assert!(env::var_os("IFS_TEST_NO_SKIP").is_none(), "this test needs {need}");
    // Past the capture of output, which would hide this for a test that passes.
    writeln!(std::io::stderr(), "SKIPPED {what}: it needs {need}").unwrap();
}

#[test]
fn the_contract_holds_under_faults() {
    if std::fs::File::options().read(true).write(true).open("/dev/fuse").is_err() {
        return skip("the fault test", "/dev/fuse");
    }
    let (seed, mut faults, network) = (setting("IFS_TEST_SEED").unwrap_or(1), Fault::ALL.to_vec(), Network::new());
    println!("IFS_TEST_SEED={seed}");
    faults.retain(|fault| env::var("IFS_FAULT").ok().is_none_or(|only| only == format!("{fault:?}")));
    assert!(!faults.is_empty(), "IFS_FAULT names none of {:?}", Fault::ALL);
    if network.is_none() {
        skip("the partition in the fault test", "root and ip");
        faults.retain(|&fault| fault != Fault::Partition);
    }
    let (mut random, mut cluster) = (Rng::with_seed(seed), Cluster::start(network));
    let history = Arc::new(History::new(cluster.seats.clone()));
    let stop = Arc::new(AtomicBool::new(false));
    let start_worker = |seat| {
        let (history, stop, mut random) = (history.clone(), stop.clone(), random.fork());
        thread::spawn(move || {
            while !stop.load(SeqCst) {
                history.step(seat, &mut random);
                thread::sleep(Duration::from_millis(random.u64(..30)));
            }
        })
    };
    let workers: Vec<_> = (0..SEATS).chain(0..SEATS).map(start_worker).collect();

    let (begun, wanted) = (Instant::now(), Duration::from_secs(setting("IFS_FAULT_SECONDS").unwrap_or(0)));
    loop {
        random.shuffle(&mut faults);
        for fault in &faults {
            history.await_progress();
            fault.strike(&mut cluster, &mut random);
            history.assert_clean();
        }
        if begun.elapsed() >= wanted {
            break;
        }
    }
    history.await_progress();
    stop.store(true, SeqCst);
    eventually("every call returns", || workers.iter().all(|worker| worker.is_finished()));
    workers.into_iter().for_each(|worker| worker.join().unwrap());
    cluster.members().into_iter().for_each(|seat| history.audit(seat));
    history.assert_clean();
}
