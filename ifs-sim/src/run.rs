//! One seed: a pool under work and faults, perhaps restored from a checkpoint on the way, and then emptied.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::chance::{dawdle, digest, elapsed, one_in, pick, trace};
use crate::faults::{self, Fault, MAX_NODES, MIN_NODES};
use crate::pool::{Pool, Setup, TARGET, eventually};
use crate::work::run_round;
use crate::work::tree::Kept;
use crate::world::World;

const ROUNDS_AT_ONCE: usize = 3;
const GRAVE_FAULTS: usize = 4;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub calls: u64,
    pub faults: u64,
    pub seconds: u64,
    pub digest: u64,
}

struct Run {
    world: Arc<World>,
    kept: Mutex<Vec<Kept>>,
    faults: AtomicU64,
    is_ending: AtomicBool,
}

pub async fn run(dir: &Path) -> Outcome {
    let mut setup =
        Setup { replicas: 2, writes_back: fastrand::bool(), ..Setup::of(fastrand::usize(MIN_NODES..MAX_NODES)) };
    setup.nodes_per_host = pick(&[1, 1, 2]);
    if fastrand::bool() {
        (setup.ram_bytes, setup.ssd_bytes) = (256 << 10, Some(setup.ram_bytes));
    }
    let (kept, faults, is_ending) = Default::default();
    let run = Run { world: World::new(Pool::start(dir, setup).await), kept, faults, is_ending };
    if one_in(3) {
        let markers = tokio::select! {
            () = run.work() => unreachable!(),
            markers = async { run.strike(GRAVE_FAULTS / 2).await; run.save_under_load().await } => markers,
        };
        run.restore(markers).await;
    }
    tokio::join!(run.work(), async {
        run.strike(GRAVE_FAULTS).await;
        run.is_ending.store(true, Relaxed);
    });
    run.empty().await;
    let (calls, faults) = (run.world.calls.load(Relaxed), run.faults.load(Relaxed));
    Outcome { calls, faults, seconds: elapsed().as_secs(), digest: digest() }
}

impl Run {
    async fn work(&self) {
        let worker = || async {
            while !self.is_ending.load(Relaxed) {
                Box::pin(run_round(&self.world, &self.kept)).await;
            }
        };
        join_all((0..ROUNDS_AT_ONCE).map(|_| worker())).await;
    }

    async fn strike(&self, count: usize) {
        for _ in 0..count {
            dawdle(6000).await;
            let strike = |group: &'static [Fault], happens: bool| async move {
                if happens {
                    dawdle(2000).await;
                    self.faults.fetch_add(1, Relaxed);
                    Box::pin(pick(group).strike(&self.world)).await;
                }
            };
            tokio::join!(strike(Fault::GRAVE, true), strike(Fault::MILD, fastrand::bool()));
            self.check_kept().await;
        }
    }

    async fn check_kept(&self) {
        let kept = self.kept.lock().clone();
        if let Some(kept) = fastrand::choice(kept) {
            kept.check(&self.world.process()).await;
        }
    }

    /// Saves a checkpoint while markers are made one after another. Returns how many it must hold, and the kept trees.
    async fn save_under_load(&self) -> (u64, Vec<Kept>) {
        let (made, world) = (AtomicU64::new(0), &self.world);
        for shelf in 0..3 {
            world.process().mkdir(&format!("markers{shelf}")).await.expect("a shelf");
        }
        let mark = async {
            for number in 0u64.. {
                world.process().mkdir(&format!("markers{}/{number}", number % 3)).await.expect("a marker");
                made.store(number + 1, Relaxed);
                dawdle(3).await;
            }
        };
        let save = async {
            dawdle(100).await;
            let before = (made.load(Relaxed), self.kept.lock().clone());
            assert!(faults::save(world).await);
            dawdle(1000).await;
            before
        };
        tokio::select! {
            () = mark => unreachable!(),
            before = save => before,
        }
    }

    /// The checkpoint is one moment of the pool, so it has the markers up to some number and none after.
    async fn restore(&self, (markers, kept): (u64, Vec<Kept>)) {
        trace!("the pool is restored");
        self.faults.fetch_add(1, Relaxed);
        self.world.pool.restore(fastrand::usize(MIN_NODES..MAX_NODES)).await;
        let (process, mut found) = (self.world.process(), Vec::new());
        for shelf in 0..3 {
            let names = process.list(&format!("markers{shelf}")).await.expect("a shelf");
            found.extend(names.into_iter().map(|(name, _)| name.parse::<u64>().unwrap()));
        }
        found.sort_unstable();
        assert!(
            found.iter().copied().eq(0..markers.max(found.len() as u64)),
            "the checkpoint has the markers {found:?}"
        );
        for kept in &kept {
            kept.check(&process).await;
        }
        *self.kept.lock() = kept;
    }

    /// With no file left, whatever a store still holds has leaked.
    async fn empty(&self) {
        let (process, kept) = (self.world.process(), self.kept.lock().clone());
        for kept in kept {
            kept.check(&process).await;
        }
        sleep(Duration::from_secs(1)).await;
        for top in ["", TARGET].into_iter().take(1 + usize::from(self.world.pool.setup.writes_back)) {
            for (name, _) in process.list(top).await.expect("a listing").into_iter().filter(|it| it.0 != TARGET) {
                process
                    .remove_tree(&format!("{top}/{name}"))
                    .await
                    .unwrap_or_else(|error| panic!("{top}/{name}: {error}"));
            }
        }
        eventually("the stores are empty", || async { process.daemon.used_bytes().await == 0 }).await;
    }
}
