//! The faults. One strikes at a time, and is mended before the next.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::cluster::{Cluster, eventually};
use crate::doomed::Doomed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The daemon restarts on its old store, after the failover or at once.
    Kill,
    Bounce,
    ShortPause,
    LongPause,
    Partition,
    /// In either order, so that the pool has three to five nodes.
    JoinAndDrain,
}

impl Fault {
    pub const ALL: [Self; 6] =
        [Self::Kill, Self::Bounce, Self::ShortPause, Self::LongPause, Self::Partition, Self::JoinAndDrain];

    /// Strikes a member that is not `spared`.
    pub fn strike(self, cluster: &mut Cluster, spared: &[usize], random: &mut Rng) {
        let (members, seats, begun) = (cluster.members(), cluster.seats.clone(), Instant::now());
        let exposed: Vec<_> = members.iter().copied().filter(|seat| !spared.contains(seat)).collect();
        // The oldest member is the likeliest to lead.
        let victim = exposed[if random.u8(..3) == 0 { 0 } else { random.usize(..exposed.len()) }];
        let rejoins = |cluster: &Cluster| Vec::from_iter(members.iter().map(|&seat| cluster.rejoins(seat)));
        let (seat, mut wanted_rejoins) = (&seats[victim], rejoins(cluster));
        // Mending comes in any phase of the failover.
        let linger = Duration::from_millis(random.u64(..2500));
        println!("{self:?} of n{victim}, among {members:?}");
        if ![Self::ShortPause, Self::JoinAndDrain].contains(&self) {
            seat.absent.set(true);
            seat.dying.set(true);
        }
        match self {
            Self::Kill | Self::Bounce => {
                cluster.signal(victim, Signal::KILL);
                cluster.reap(victim);
                if self == Self::Kill {
                    cluster.await_death(victim);
                    sleep(linger);
                }
                cluster.spawn(victim);
            }
            Self::ShortPause => {
                cluster.signal(victim, Signal::STOP);
                sleep(Duration::from_secs(3));
                cluster.signal(victim, Signal::CONT);
            }
            Self::LongPause | Self::Partition => {
                let (cut, before) = (self == Self::Partition, cluster.rejoins(victim));
                let mut doomed = cut.then(|| Doomed::prepare(&seat.mount));
                set_reachable(cluster, victim, cut, false);
                let acted = doomed.as_mut().is_some_and(|doomed| doomed.act().is_ok());
                cluster.await_death(victim);
                sleep(linger);
                seat.returning.set(true);
                set_reachable(cluster, victim, cut, true);
                eventually("the node rejoins", || cluster.rejoins(victim) > before);
                cluster.settle();
                doomed.into_iter().for_each(|doomed| doomed.check(acted));
                wanted_rejoins[members.iter().position(|&seat| seat == victim).unwrap()] += 1;
            }
            Self::JoinAndDrain => {
                let (joins_first, asked) = (random.bool(), random.choice(members.clone()).unwrap());
                let newcomer = (0..seats.len()).find(|seat| !members.contains(seat)).unwrap();
                if joins_first {
                    cluster.spawn(newcomer);
                    sleep(linger);
                }
                seat.absent.set(true);
                cluster.drain(victim, asked);
                assert!(cluster.reap(victim).success());
                if !joins_first {
                    cluster.spawn(newcomer);
                }
            }
        }
        cluster.settle();
        assert_eq!(rejoins(cluster), wanted_rejoins, "a node was wrongly taken for dead");
        println!("mended after {:.1?}", begun.elapsed());
    }
}

fn set_reachable(cluster: &mut Cluster, seat: usize, by_network: bool, reachable: bool) {
    match cluster.network.as_mut().filter(|_| by_network) {
        Some(network) => network.connect(seat, reachable),
        None => cluster.signal(seat, if reachable { Signal::CONT } else { Signal::STOP }),
    }
}
