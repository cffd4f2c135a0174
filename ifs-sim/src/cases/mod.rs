//! Set pieces, each of which shows one promise in a situation that random work seldom or never reaches.

mod costs;
mod deaths;
mod sharing;

use std::path::Path;

use ifs_proto::messages::Rpc;

use crate::pool::{Pool, Setup};
use crate::world::{Process, World};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Case {
    RenamesInASharedDirectory,
    TwoWritersAndADetach,
    ReusedLockOwner,
    NamesMadeWhileSlotsMove,
    DeadNodeOfTwo,
    TwoDeaths,
    DeathOfTwoVoters,
    DeathOfAHost,
    LostTier,
    AbandonedSegments,
    RecordsOfTasks,
    ManyExtents,
    FullPool,
    BusyRelays,
    LargeDirectory,
    GrowingPool,
}

impl Case {
    pub async fn run(self, dir: &Path) {
        match self {
            Self::RenamesInASharedDirectory => sharing::renames_in_a_shared_directory(dir).await,
            Self::TwoWritersAndADetach => sharing::two_writers_and_a_detach(dir).await,
            Self::ReusedLockOwner => sharing::reused_lock_owner(dir).await,
            Self::NamesMadeWhileSlotsMove => sharing::names_made_while_slots_move(dir).await,
            Self::DeadNodeOfTwo => deaths::dead_node_of_two(dir).await,
            Self::TwoDeaths => deaths::two_deaths(dir).await,
            Self::DeathOfTwoVoters => deaths::death_of_two_voters(dir).await,
            Self::DeathOfAHost => deaths::death_of_a_host(dir).await,
            Self::LostTier => deaths::lost_tier(dir).await,
            Self::AbandonedSegments => deaths::abandoned_segments(dir).await,
            Self::RecordsOfTasks => deaths::records_of_tasks(dir).await,
            Self::ManyExtents => costs::many_extents(dir).await,
            Self::FullPool => costs::full_pool(dir).await,
            Self::BusyRelays => costs::busy_relays(dir).await,
            Self::LargeDirectory => costs::large_directory(dir).await,
            Self::GrowingPool => costs::growing_pool(dir).await,
        }
    }
}

/// Starts a pool, and a process on each of its nodes. Those may see failures, which each case judges for itself.
async fn start(dir: &Path, setup: Setup) -> (std::sync::Arc<Pool>, Vec<Process>) {
    let world = World::new(Pool::start(dir, setup).await);
    world.excuse_all();
    (world.pool.clone(), world.pool.daemons().into_iter().map(|daemon| world.process_on(daemon)).collect())
}

/// Picks the traffic of one kind of request.
fn of_kind<R: Rpc>(_: usize, kind: u32) -> bool {
    kind == R::KIND
}
