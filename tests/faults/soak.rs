//! The soak: rounds of work with a kill in each. Between rounds everything is checked, and every daemon is measured.

use std::fs;
use std::ops::Range;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::cluster::{Cluster, eventually, ifs, succeed};
use crate::crew::Crew;
use crate::fault::Fault;
use crate::usage::{GAUGES, store_mib};
use crate::work::History;

const LONG_RUN_NODES: usize = 8;
const SHORT_RUN_NODES: usize = 4;
/// A restart would hide a leak, so these are never killed.
const SPARED: [usize; 2] = [2, 3];
/// Commands are given on this node.
const DESK: usize = SPARED[0];
const MIN_ROUNDS: usize = 3;
/// A daemon keeps freed memory for reuse until it has been idle for up to 4 s, and that is no leak.
const REST: Duration = Duration::from_secs(5);
/// More than one segment.
const STREAM_BYTES: usize = 9 << 20;
const SCRATCH: &str = "scratch";
const WRITTEN_BACK: &str = "results";

struct Soak {
    cluster: Cluster,
    histories: Arc<[History; 2]>,
    checkpoints: Arc<AtomicU64>,
    /// By node and gauge, one for each round.
    readings: Vec<[Vec<f64>; GAUGES.len()]>,
}

pub fn soak(mut random: Rng, wanted: Duration) {
    let nodes = if wanted.is_zero() { SHORT_RUN_NODES } else { LONG_RUN_NODES };
    let (mut soak, begun, mut rounds) = (Soak::start(nodes), Instant::now(), 0);
    while rounds < MIN_ROUNDS || begun.elapsed() < wanted {
        let crew = soak.start_work(&mut random);
        soak.histories.iter().for_each(History::await_progress);
        // About 60 rounds in half an hour.
        sleep(wanted / 90);
        [Fault::Bounce, Fault::Kill][rounds % 2].strike(&mut soak.cluster, &SPARED, &mut random);
        soak.histories.iter().for_each(History::await_progress);
        crew.finish();
        soak.audit();
        soak.compare_copies();
        soak.measure(begun.elapsed());
        rounds += 1;
    }
    let (steps, checkpoints) = (soak.histories.iter().map(History::steps).sum::<u64>(), soak.checkpoints.load(SeqCst));
    println!("\n{:.0?}: {steps} steps, {rounds} kills, {checkpoints} checkpoints, nothing lost\n", begun.elapsed());
    let growing = soak.report();
    soak.empty();
    assert!(growing.is_empty(), "these grow: {growing:?}");
}

impl Soak {
    fn start(nodes: usize) -> Self {
        let cluster = Cluster::start(nodes, nodes, None);
        let desk = &cluster.seats[DESK];
        let (target, attached) = (cluster.dir().join(WRITTEN_BACK), desk.mount.join(WRITTEN_BACK));
        succeed(ifs(desk).args(["attach", "--write-back"]).args([target, attached]));
        let histories = [SCRATCH, WRITTEN_BACK].map(|folder| History::new(cluster.seats.clone(), folder, STREAM_BYTES));
        let readings = vec![Default::default(); nodes];
        Self { cluster, histories: Arc::new(histories), checkpoints: Arc::default(), readings }
    }

    fn seats(&self) -> Range<usize> {
        0..self.cluster.seats.len()
    }

    fn start_work(&self, random: &mut Rng) -> Crew {
        let mut crew = Crew::default();
        for seat in self.seats() {
            let histories = self.histories.clone();
            let step = move |random: &mut Rng| histories[random.usize(..histories.len())].step(seat, random);
            crew.add(Duration::from_millis(40), random.fork(), step);
        }
        let save = self.saver();
        crew.add(Duration::from_secs(8), random.fork(), move |_| save());
        crew
    }

    /// Saves a checkpoint, and verifies it.
    fn saver(&self) -> impl Fn() + use<> {
        let (seats, count) = (self.cluster.seats.clone(), self.checkpoints.clone());
        let saved = self.cluster.dir().join("saved");
        move || {
            succeed(ifs(&seats[DESK]).arg("checkpoint").arg(&saved));
            succeed(ifs(&seats[DESK]).args(["checkpoint", "--verify"]).arg(&saved));
            count.fetch_add(1, SeqCst);
        }
    }

    fn audit(&self) {
        for history in self.histories.iter() {
            self.seats().for_each(|seat| history.audit(seat));
            history.assert_clean();
            history.sweep(DESK);
            history.assert_clean();
        }
        assert_eq!(succeed(ifs(&self.cluster.seats[DESK]).arg("lost")), "");
    }

    /// The write-back target and a fresh checkpoint must hold exactly what the mount shows.
    fn compare_copies(&self) {
        let (desk, dir) = (&self.cluster.seats[DESK], self.cluster.dir());
        let extracted = dir.join("extracted");
        succeed(ifs(desk).arg("flush"));
        self.saver()();
        succeed(ifs(desk).args(["checkpoint", "--extract"]).args([&dir.join("saved"), &extracted]));
        for (folder, copy) in [(WRITTEN_BACK, dir), (SCRATCH, &extracted)] {
            succeed(Command::new("diff").arg("-rq").args([desk.mount.join(folder), copy.join(folder)]));
        }
        fs::remove_dir_all(extracted).unwrap();
    }

    fn measure(&mut self, elapsed: Duration) {
        sleep(REST);
        for (index, gauge) in GAUGES.iter().enumerate() {
            let now: Vec<_> = self.seats().map(|seat| (gauge.read)(self.cluster.pid(seat))).collect();
            println!("at {elapsed:.0?}: {}: {now:.0?}", gauge.name);
            self.readings.iter_mut().zip(now).for_each(|(readings, reading)| readings[index].push(reading));
        }
    }

    /// Prints a table of the trends, and gives those that grow.
    fn report(&self) -> Vec<String> {
        let mut growing = Vec::new();
        println!("| Node | {} |\n|---|---|---|---|", GAUGES.map(|gauge| gauge.name).join(" | "));
        for (seat, readings) in self.readings.iter().enumerate() {
            print!("| n{seat}{} |", if SPARED.contains(&seat) { ", never killed" } else { "" });
            for (gauge, readings) in GAUGES.iter().zip(readings) {
                let trend = gauge.trend(readings);
                print!(" {:.0} → {:.0} |", trend.early, trend.late);
                growing.extend(trend.grows.then(|| format!("n{seat}: {}", gauge.name)));
            }
            println!();
        }
        growing
    }

    /// With no file left, whatever a store still holds has leaked.
    fn empty(&self) {
        let desk = &self.cluster.seats[DESK];
        fs::remove_dir_all(desk.mount.join(SCRATCH)).unwrap();
        succeed(ifs(desk).arg("detach").arg(desk.mount.join(WRITTEN_BACK)));
        for seat in self.seats() {
            eventually(&format!("the store of n{seat} empties"), || store_mib(self.cluster.pid(seat)) < 0.1);
        }
    }
}
