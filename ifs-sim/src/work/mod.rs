//! The work, and what the contract promises of it. It comes in rounds, each with a directory of its own and one kind of
//! work, and several rounds run at once. Every answer is checked as it comes.

mod appends;
mod locks;
mod names;
mod outputs;
mod reference;
mod register;
mod stripes;
pub mod tree;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::Result;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::chance::{dawdle, one_in, pick, trace};
use crate::pool::TARGET;
use crate::world::{Process, World, is_failure};

pub struct Round {
    pub world: Arc<World>,
    pub dir: String,
    begun: Instant,
    /// The most that a process rests between its steps.
    rest_ms: u64,
}

/// Runs one round. A finished tree may be added to `kept`, in place of being removed.
pub async fn run_round(world: &Arc<World>, kept: &Mutex<Vec<tree::Kept>>) {
    let kind = fastrand::u8(..12);
    let top =
        if world.pool.setup.writes_back && kind < 3 && fastrand::bool() { format!("{TARGET}/") } else { String::new() };
    let (dir, rest_ms) = (format!("{top}round{}", world.next()), pick(&[0, 10, 100, 400]));
    let (round, process) = (Round { world: world.clone(), dir, begun: Instant::now(), rest_ms }, world.process());
    trace!("{} begins, of kind {kind}", round.dir);
    let outcome = async {
        process.mkdir(&round.dir).await?;
        process.sync_names().await?;
        match kind {
            0..3 => return tree::run(&round, kept).await,
            3..6 => register::run(&round).await?,
            6 => appends::run(&round).await?,
            7 => locks::run(&round).await?,
            8 => stripes::run(&round).await?,
            9 => names::race_renames(&round).await?,
            10 => names::race_creates(&round).await?,
            _ => outputs::run(&round).await?,
        }
        Ok(false)
    };
    if round.allow_failure(outcome.await) != Some(true) {
        let _ = world.process().remove_tree(&round.dir).await;
    }
    if one_in(20) {
        world.pool.any().kernel.shrink();
    }
    tokio::time::sleep(Duration::from_millis(100)).await;
}

impl Round {
    fn path(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{name}", self.dir)
    }

    /// A process that reads only bytes which have been synced.
    fn process(&self) -> Process {
        self.world.process()
    }

    /// A process that may meet bytes of this round which have one copy.
    fn hasty_process(&self) -> Process {
        self.world.process().meeting_bytes_from(self.begun)
    }

    async fn rest(&self) {
        dawdle(self.rest_ms).await;
    }

    /// The failures have been judged already. Any other error is a wrong answer.
    fn allow_failure<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| assert!(is_failure(error), "{}: {error}", self.dir)).ok()
    }

    /// Has a few workers take `steps` steps each, at the same time.
    async fn crowd<F: Future<Output = Result<()>>>(&self, steps: usize, step: impl Fn() -> F) {
        let worker = || async {
            for _ in 0..steps {
                self.allow_failure(step().await);
                self.rest().await;
            }
        };
        join_all((0..fastrand::usize(2..5)).map(|_| worker())).await;
    }

    /// Runs `look` once the faults are over, and again if the next one gets in its way.
    async fn audit<T, F: Future<Output = Result<T>>>(&self, look: impl Fn() -> F) -> Result<T> {
        loop {
            self.world.calm().await;
            let begun = Instant::now();
            match look().await {
                Err(error) if is_failure(&error) && self.world.has_had(begun, |_| true) => dawdle(20).await,
                outcome => return outcome,
            }
        }
    }
}
