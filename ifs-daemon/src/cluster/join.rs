//! Getting into the pool and staying in it: finding or founding it, joining, and renewing the membership lease.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ifs_proto::limits::{MAX_NODES, PROTOCOL_VERSION};
use ifs_proto::messages::{Admission, FromLeader, Heartbeat, Join, Rpc};
use ifs_proto::{Error, NodeId, Profile, Proposal, Result, StoreId, rpc};
use openraft::BasicNode;

use super::leader::{HEARTBEAT, LEASE, contacts};
use super::raft::Voter;
use super::{Cluster, ExitReason};
use crate::net::Net;
use crate::pool_dir::{Contacts, ENDED_AFTER, PoolDir};
use crate::runtime::clock::{Instant, sleep, timeout};

pub(super) const ASK_TIMEOUT: Duration = Duration::from_millis(1500);
/// After this many looks in a row that find the pool gone from its folder, it is taken to have ended.
const ENDED_AFTER_MISSES: u32 = 5;
const RETRY: Duration = Duration::from_millis(25);

rpc! {
    /// Every daemon answers this, with its pool's id.
    Ping {} -> u64;
}

pub struct Discovery {
    pub contacts: Contacts,
    pub founder: bool,
}

/// Finds the folder's pool, or claims the folder if it has none or only one that has ended.
pub async fn discover(net: &Arc<Net>, pool_dir: &PoolDir) -> anyhow::Result<Discovery> {
    let runtime = &net.runtime;
    let mut silent: Option<(Contacts, Instant)> = None;
    let discovery = loop {
        let found = pool_dir.fetch_contacts(runtime).await?;
        // Under `--ports`, this daemon may have taken the address of one that has died. Even if that is the only one
        // listed, the pool may have other members, whose next leader is yet to list them.
        let others = found.as_ref().filter(|found| !found.are_vacant()).map(|found| found.without(net.address));
        if let Some(found) = &others {
            let theirs = found.protocol;
            ensure!(
                theirs == PROTOCOL_VERSION,
                "the pool speaks protocol version {theirs}, and this ifs {PROTOCOL_VERSION}"
            );
            if answers(net, found).await? {
                break Discovery { contacts: found.clone(), founder: false };
            }
            let since =
                silent.as_ref().filter(|silent| silent.0 == *found).map_or_else(Instant::now, |silent| silent.1);
            silent = Some((found.clone(), since));
            if since.elapsed() < ENDED_AFTER {
                sleep(RETRY).await;
                continue;
            }
        }
        let (dir, contacts) =
            (pool_dir.clone(), Contacts::new(runtime, runtime.random().u64(..1 << 48), vec![net.address]));
        let claimed = contacts.clone();
        if runtime.jobs.blocking("pool_dir.claim", move || dir.claim(&claimed, found.as_ref())).await?? {
            break Discovery { contacts, founder: true };
        }
        sleep(RETRY).await;
    };
    let pool = discovery.contacts.pool;
    net.on(move |_, Ping {}, _| async move { Ok((pool, Bytes::new())) });
    Ok(discovery)
}

async fn answers(net: &Arc<Net>, contacts: &Contacts) -> anyhow::Result<bool> {
    let ping = async |&address| (address, timeout(ASK_TIMEOUT, net.exchange(address, &Ping {}, Bytes::new())).await);
    let mut pings: FuturesUnordered<_> = contacts.addresses.iter().map(ping).collect();
    while let Some((address, outcome)) = pings.next().await {
        match outcome {
            Ok(Ok((pool, _))) if pool == contacts.pool => return Ok(true),
            Ok(Err(Error::Failed(cause))) => bail!("cannot join the pool at {address}: {cause}"),
            _ => {}
        }
    }
    Ok(false)
}

impl Cluster {
    /// Starts the member list, with this node as its first member and only voter.
    pub async fn found(&self, profile: &Profile, first_id: NodeId, expect: u32, replicas: u8) -> anyhow::Result<()> {
        let voter = Voter::start(first_id, self.net.clone()).await?;
        voter.raft.initialize(BTreeMap::from([(first_id.0, BasicNode::new(self.net.address))])).await?;
        voter.raft.wait(None).current_leader(first_id.0, "the first election").await?;
        voter.propose(Proposal::Found { first_id, expect, replicas }).await?;
        voter.propose(Proposal::Join { profile: profile.clone(), store: None }).await?;
        voter.propose(Proposal::Voters(vec![first_id])).await?;
        self.leader.set_voter(voter);
        Ok(())
    }

    /// Becomes a member and starts the heartbeats. `store` is the id that this node's store had in this pool before, if
    /// any. Returns the id that it has now.
    pub async fn join(self: &Arc<Self>, profile: Profile, store: Option<StoreId>) -> anyhow::Result<StoreId> {
        let store = self.enter(&profile, store).await?;
        self.runtime.jobs.spawn("cluster.heartbeat", self.clone().send_heartbeats(profile, store));
        Ok(store)
    }

    async fn enter(&self, profile: &Profile, store: Option<StoreId>) -> anyhow::Result<StoreId> {
        let request = Join { profile: profile.clone(), store };
        let mut taken_since = None;
        loop {
            match self.ask_leader(&request).await {
                Ok(Admission::Admitted(id, view)) => {
                    let earlier = self.leader.voter.lock().clone();
                    if earlier.as_ref().is_none_or(|voter| voter.id != id) {
                        self.leader.set_voter(Voter::start(id, self.net.clone()).await?);
                        if let Some(earlier) = earlier {
                            earlier.raft.shutdown().await?;
                        }
                    }
                    let store = view.member(id).context("the leader's member list lacks this node")?.store;
                    self.install(view, id);
                    return Ok(store);
                }
                // A daemon that has just died still counts as a member, until its lease ends.
                Ok(Admission::NameTaken { silent: true }) => taken_since = None,
                Ok(Admission::NameTaken { silent: false }) => {
                    let taken_for = taken_since.get_or_insert_with(Instant::now).elapsed();
                    ensure!(
                        taken_for < 4 * HEARTBEAT,
                        "duplicate node name: the pool already has a node {:?}",
                        profile.name
                    );
                }
                Ok(Admission::Full) => bail!("the pool is at its limit of {MAX_NODES} nodes, or of node ids"),
                Err(_) => {}
            }
            self.count_time_without_lease();
            sleep(RETRY).await;
        }
    }

    /// Renews the lease for as long as the node runs. An answer also brings any change of the view that it has missed.
    async fn send_heartbeats(self: Arc<Self>, profile: Profile, store: StoreId) {
        let mut done = self.done.subscribe();
        loop {
            let routing = self.routing();
            let (known, usage) = (routing.view.epoch, self.usage.lock().own);
            let hold = self.lease_left() > 2 * HEARTBEAT;
            let idle = self.idle.lock().own;
            let beat = Heartbeat {
                known,
                done: *done.borrow_and_update(),
                usage,
                idle,
                hold,
                has_lease: !self.lease_left().is_zero(),
            };
            let sent = Instant::now();
            let answer = tokio::select! {
                answer = self.ask_leader(&beat) => answer,
                _ = done.changed() => continue,
            };
            match answer {
                Ok(Some(renewal)) => {
                    self.usage.lock().others = renewal.others;
                    self.idle.lock().others = renewal.idle;
                    self.members.store(renewal.members, Ordering::Relaxed);
                    *self.stranded.lock() = renewal.stranded;
                    if let Some(update) = renewal.update {
                        self.update_view(&update, routing.me);
                    }
                    self.extend_lease(sent + Duration::from_millis(renewal.lease_ms));
                }
                Ok(None) if self.leaving.load(Ordering::SeqCst) => return self.finish_leaving(),
                Ok(None) => {
                    tracing::warn!("the pool took this node for dead; rejoining");
                    if let Err(error) = self.enter(&profile, Some(store)).await {
                        return self.request_exit(ExitReason::Refused(format!("{error:#}")));
                    }
                }
                Err(_) => sleep(RETRY).await,
            }
            self.count_time_without_lease();
        }
    }

    /// Asks the presumed leader once. After a failure, the next call asks another node that might lead.
    pub(super) async fn ask_leader<T, R: Rpc<Reply = FromLeader<T>>>(&self, request: &R) -> Result<T> {
        let asked = *self.presumed_leader.lock();
        let hint = match timeout(ASK_TIMEOUT, self.net.exchange(asked, request, Bytes::new())).await {
            Ok(Ok((FromLeader::Answer(answer), _))) => return Ok(answer),
            Ok(Ok((FromLeader::Elsewhere(hint), _))) => hint,
            Ok(Err(Error::Fenced)) => return Err(Error::Fenced),
            _ => {
                self.silent_leaders.lock().push((asked, Instant::now()));
                None
            }
        };
        let (candidates, mut silent) = (self.candidates(), self.silent_leaders.lock());
        silent.retain(|(_, since)| since.elapsed() < LEASE);
        let was_silent = |node, within| silent.iter().any(|(other, since)| *other == node && since.elapsed() < within);
        let any_but_silent = |within| {
            let others = Vec::from_iter(candidates.iter().copied().filter(|&other| !was_silent(other, within)));
            self.runtime.random().choice(others)
        };
        // Followers point at a dead leader until they have elected the next. That one waits a lease's length for this
        // node, which is too short to ask each dead voter more than once.
        let next = hint.filter(|&hint| !was_silent(hint, ASK_TIMEOUT));
        let next = next.or_else(|| any_but_silent(LEASE)).or_else(|| any_but_silent(ASK_TIMEOUT));
        *self.presumed_leader.lock() = next.unwrap_or(asked);
        Err(Error::Unreachable)
    }

    fn candidates(&self) -> Vec<SocketAddr> {
        let mut candidates = contacts(&self.routing().view);
        if self.lease_left().is_zero() {
            // The voters may all have changed while this node was away.
            candidates.extend(self.advertised.lock().iter());
        }
        candidates
    }

    /// Rereads the pool folder while this node has no lease. That may hang, so no heartbeat waits for it.
    pub(super) async fn watch_pool_dir(self: Arc<Self>) {
        let mut misses = 0;
        while misses < ENDED_AFTER_MISSES {
            self.runtime.tick(2 * HEARTBEAT).await;
            if !self.lease_left().is_zero() {
                misses = 0;
            } else if let Ok(found) = self.pool_dir.fetch_contacts(&self.runtime).await {
                match found.filter(|found| found.pool == self.pool) {
                    Some(found) => (*self.advertised.lock(), misses) = (found.addresses, 0),
                    None => misses += 1,
                }
            }
        }
        tracing::warn!("the pool ended while this node was away");
        self.request_exit(ExitReason::Stopped);
    }
}
