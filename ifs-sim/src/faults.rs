//! The faults. Each is mended before the next of its group strikes, and says which failures it excuses meanwhile.

use std::time::Duration;

use ifs_daemon::checkpoint;
use ifs_daemon::runtime::Access;
use ifs_proto::control::{Command, Saved};
use tokio::time::{Instant, sleep};

use crate::chance::{dawdle, one_in, pick, trace};
use crate::network::Conditions;
use crate::pool::{Pool, eventually};
use crate::world::{Excuse, World};

pub const MIN_NODES: usize = 3;
pub const MAX_NODES: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Delay,
    Loss,
    Duplicates,
    ClockSkew,
    FullTarget,
    FailingTarget,
    Checkpoint,
    /// One link is cut one way, and both its ends keep their leases.
    CutLink,
    /// A node can send but not receive, or the other way round.
    OneWayPartition,
    Partition,
    ShortPause,
    LongPause,
    /// All nodes are stopped together, as Slurm suspends a job.
    Suspension,
    LostMajority,
    /// The daemon restarts with its store, with a tier of it, or with none.
    Kill,
    KillLosingTier,
    KillLosingStore,
    DiskErrors,
    Join,
    Drain,
}

impl Fault {
    /// These take no node away, and strike on top of the others.
    pub const MILD: &[Self] = &[
        Self::Delay,
        Self::Loss,
        Self::Duplicates,
        Self::ClockSkew,
        Self::FullTarget,
        Self::FailingTarget,
        Self::Checkpoint,
    ];
    pub const GRAVE: &[Self] = &[
        Self::CutLink,
        Self::OneWayPartition,
        Self::Partition,
        Self::ShortPause,
        Self::LongPause,
        Self::Suspension,
        Self::LostMajority,
        Self::Kill,
        Self::KillLosingTier,
        Self::KillLosingStore,
        Self::DiskErrors,
        Self::Join,
        Self::Drain,
    ];

    pub async fn strike(self, world: &World) {
        let seats = world.pool.seats();
        if self == Self::Join && seats.len() == MAX_NODES || self == Self::Drain && seats.len() == MIN_NODES {
            return Box::pin(Self::Kill.strike(world)).await;
        }
        // The oldest member is the likeliest to lead.
        let oldest = world.pool.daemons().into_iter().min_by_key(|daemon| daemon.member());
        let victim = oldest.filter(|_| one_in(3)).map_or_else(|| pick(&seats), |oldest| oldest.machine.seat);
        let alone = Excuse { seats: vec![victim], single_copies: true, ..Excuse::default() };
        let excuse = match self {
            Self::FullTarget | Self::FailingTarget => Excuse { target: true, ..Excuse::default() },
            Self::CutLink | Self::LostMajority => Excuse { everywhere: true, ..alone },
            Self::OneWayPartition | Self::Partition | Self::LongPause | Self::DiskErrors => alone,
            Self::Kill | Self::KillLosingTier | Self::KillLosingStore | Self::Drain => alone,
            _ => Excuse::default(),
        };
        trace!("{self:?} strikes, with n{victim} among {seats:?}");
        let fault = async {
            self.inflict(world, victim).await;
            if Self::GRAVE.contains(&self) {
                world.pool.settle().await;
            }
        };
        world.excusing(excuse, fault).await;
        trace!("{self:?} is mended");
    }

    async fn inflict(self, world: &World, victim: usize) {
        let (pool, seats) = (&*world.pool, world.pool.seats());
        let others = Vec::from_iter(seats.iter().copied().filter(|&seat| seat != victim));
        let (from, to) = (others.iter().map(|&other| (victim, other)), others.iter().map(|&other| (other, victim)));
        match self {
            Self::Delay => {
                disturb(pool, |now, on| (now.delay_ms, now.late) = if on { (5, Some(20)) } else { (1, None) }).await
            }
            Self::Loss => disturb(pool, |now, on| now.lost = on.then_some(30)).await,
            Self::Duplicates => disturb(pool, |now, on| now.doubled = on.then_some(5)).await,
            Self::ClockSkew => {
                pool.daemon(victim).machine.state.lock().skew = fastrand::i64(-60_000_000_000..60_000_000_000)
            }
            Self::FullTarget => fail(pool, &seats, &[(Access::WriteGlobal, libc::ENOSPC, 1)]).await,
            Self::FailingTarget => fail(pool, &seats, &[(Access::CallGlobal, libc::EIO, pick(&[1, 20]))]).await,
            Self::DiskErrors => {
                fail(pool, &[victim], &[(Access::ReadStore, libc::EIO, 2), (Access::WriteStore, libc::EIO, 2)]).await;
                sleep(Duration::from_secs(2)).await;
            }
            Self::Checkpoint => _ = save(world).await,
            Self::CutLink => cut(pool, vec![(victim, pick(&others))]).await,
            Self::OneWayPartition => cut(pool, if fastrand::bool() { from.collect() } else { to.collect() }).await,
            Self::Partition => cut(pool, from.chain(to).collect()).await,
            Self::ShortPause => stop(pool, &[victim], 2000).await,
            Self::LongPause => stop(pool, &[victim], 25_000).await,
            Self::Suspension => stop(pool, &seats, 100_000).await,
            Self::LostMajority => stop(pool, &others, 45_000).await,
            Self::Kill | Self::KillLosingTier | Self::KillLosingStore => {
                let (member, store) = (pool.daemon(victim).member(), pool.store_dir(victim));
                pool.kill(victim).await;
                match self {
                    Self::KillLosingTier => _ = std::fs::remove_dir_all(store.join(pick(&["ram", "ssd"]))),
                    Self::KillLosingStore => std::fs::remove_dir_all(store).unwrap(),
                    _ => {}
                }
                if fastrand::bool() {
                    eventually("the node is declared dead", || async { pool.has_died(member) }).await;
                    dawdle(3000).await;
                }
                pool.join(victim).await;
            }
            Self::Join => pool.join((0..).find(|seat| !seats.contains(seat)).unwrap()).await,
            Self::Drain => {
                let asked = pool.daemon(pick(&others));
                let drain = async {
                    let command = Command::Drain { nodes: vec![format!("n{victim}")], within: Vec::new() };
                    asked.command::<()>(command).await.expect("the drain");
                };
                tokio::join!(drain, pool.retire(victim));
            }
        }
    }
}

/// Saves a checkpoint and verifies it. Returns whether that has worked.
pub async fn save(world: &World) -> bool {
    let (dir, begun) = (world.pool.checkpoint_dir(), Instant::now());
    let saved = world.pool.any().command::<Saved>(Command::Checkpoint { dir: dir.clone().into() }).await;
    trace!("the checkpoint: {:?}", saved.as_ref().map(|saved| (saved.generation, saved.files, saved.lost_files)));
    match &saved {
        Ok(_) => {
            _ = checkpoint::verify(&dir, None).unwrap_or_else(|error| panic!("the checkpoint is damaged: {error:#}"))
        }
        Err(error) => {
            assert!(world.has_had(begun, |it| it.single_copies || it.target), "cannot save a checkpoint: {error}")
        }
    }
    saved.is_ok()
}

async fn disturb(pool: &Pool, set: impl Fn(&mut Conditions, bool)) {
    pool.network.change(|now| set(now, true));
    dawdle(8000).await;
    pool.network.change(|now| set(now, false));
}

async fn cut(pool: &Pool, links: Vec<(usize, usize)>) {
    pool.network.change(|now| now.cuts.extend(links));
    dawdle(pick(&[3000, 12_000, 35_000])).await;
    pool.network.change(|now| now.cuts.clear());
    // A lease may be about to run out, and requests that were held up are still on their way.
    sleep(Duration::from_secs(1)).await;
}

async fn stop(pool: &Pool, seats: &[usize], most_ms: u64) {
    seats.iter().for_each(|&seat| pool.set_stopped(seat, true));
    dawdle(most_ms).await;
    for &seat in seats {
        pool.set_stopped(seat, false);
        dawdle(20).await;
    }
    sleep(Duration::from_secs(1)).await;
}

async fn fail(pool: &Pool, seats: &[usize], failing: &[(Access, i32, u32)]) {
    let machines = Vec::from_iter(seats.iter().map(|&seat| pool.daemon(seat).machine));
    machines.iter().for_each(|machine| machine.state.lock().failing.extend(failing));
    dawdle(6000).await;
    machines.iter().for_each(|machine| machine.state.lock().failing.retain(|it| !failing.contains(it)));
}
