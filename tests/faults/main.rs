//! Random work through real mounts, under kills, pauses, partitions, joins and drains, checked against the contract.
//! `docs/testing.md` says how to run these tests for longer.
//!
//! A process that starts while files are open on a paused mount waits for that mount. So they are a binary of their
//! own, and take turns.

mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod crew;
mod doomed;
mod fault;
mod network;
mod soak;
mod usage;
mod work;

use std::env;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::Cluster;
use crew::Crew;
use fastrand::Rng;
use fault::Fault;
use network::Network;
use parking_lot::Mutex;
use work::History;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn skip(what: &str, need: &str) {
    assert!(env::var_os("IFS_TEST_NO_SKIP").is_none(), "this test needs {need}");
    // Past the capture of output, which would hide this for a test that passes.
    std::io::stderr().write_all(format!("SKIPPED {what}: it needs {need}\n").as_bytes()).unwrap();
}

/// Gives `test` its seeded generator, and the time that the variable `seconds` asks for.
fn run(what: &str, seconds: &str, test: fn(Rng, Duration)) {
    static TURN: Mutex<()> = Mutex::new(());
    if std::fs::File::options().read(true).write(true).open("/dev/fuse").is_err() {
        return skip(what, "/dev/fuse");
    }
    let (_turn, seed) = (TURN.lock(), setting("IFS_TEST_SEED").unwrap_or(1));
    println!("IFS_TEST_SEED={seed}");
    test(Rng::with_seed(seed), Duration::from_secs(setting(seconds).unwrap_or(0)));
}

#[test]
fn a_soak_loses_nothing_and_nothing_grows() {
    run("the soak", "IFS_SOAK_SECONDS", soak::soak);
}

#[test]
fn the_contract_holds_under_faults() {
    run("the fault test", "IFS_FAULT_SECONDS", strike_with_every_fault);
}

fn strike_with_every_fault(mut random: Rng, wanted: Duration) {
    const SEATS: usize = 5;
    let (mut faults, network) = (Fault::ALL.to_vec(), Network::new(SEATS));
    faults.retain(|fault| env::var("IFS_FAULT").ok().is_none_or(|only| only == format!("{fault:?}")));
    assert!(!faults.is_empty(), "IFS_FAULT names none of {:?}", Fault::ALL);
    if network.is_none() {
        skip("the partition in the fault test", "root and ip");
        faults.retain(|&fault| fault != Fault::Partition);
    }
    let (mut cluster, mut crew) = (Cluster::start(SEATS, SEATS - 1, network), Crew::default());
    let history = Arc::new(History::new(cluster.seats.clone(), ".", 1 << 20));
    for seat in (0..SEATS).chain(0..SEATS) {
        let history = history.clone();
        crew.add(Duration::from_millis(30), random.fork(), move |random| history.step(seat, random));
    }
    let begun = Instant::now();
    loop {
        random.shuffle(&mut faults);
        for fault in &faults {
            history.await_progress();
            fault.strike(&mut cluster, &[], &mut random);
            history.assert_clean();
        }
        if begun.elapsed() >= wanted {
            break;
        }
    }
    history.await_progress();
    crew.finish();
    cluster.members().into_iter().for_each(|seat| history.audit(seat));
    history.assert_clean();
}
