//! The member list as this node knows it, its membership lease, and requests to other members.
//!
//! A node serves no records without its lease. It takes a request only from a live member, and first waits for its own
//! view to be as new as the sender's.

mod announce;
mod join;
mod leader;
mod outage;
mod raft;
mod raft_jobs;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use ifs_proto::messages::{Header, Propose, Rpc, Usage};
use ifs_proto::tasks::TaskLoad;
use ifs_proto::{Epoch, Error, NodeId, Proposal, Result, Routing, View, ViewUpdate};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::net::Net;
use crate::pool_dir::{Contacts, PoolDir};
use crate::runtime::Runtime;
use crate::runtime::clock::{Instant, sleep, timeout};
pub use join::discover;
use leader::Leader;
pub use leader::VOTERS;

/// How long a call waits out a failover before it gives EIO. Time in which this daemon is stopped does not count.
pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(20);
/// After trying this long to get a lease, calls fail at once.
const CUT_OFF_AFTER: Duration = Duration::from_secs(12);
const FAN_OUT: usize = 128;

/// The reason why the daemon must end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExitReason {
    Stopped,
    Drained,
    Refused(String),
}

#[derive(Clone, Copy, Default)]
pub struct PoolUsage {
    pub own: Usage,
    /// The other members' usage, as the leader gave it at the last heartbeat.
    pub others: Usage,
}

/// Which nodes have room for a task, as heartbeats carry it.
#[derive(Default)]
pub struct IdleNodes {
    pub own: Option<TaskLoad>,
    pub others: Vec<(NodeId, TaskLoad)>,
}

pub struct Cluster {
    pub runtime: Arc<Runtime>,
    pub net: Arc<Net>,
    pub pool_dir: PoolDir,
    pub pool: u64,
    pub usage: Mutex<PoolUsage>,
    pub idle: Mutex<IdleNodes>,
    /// The newest view. Its watchers are also woken when the lease has come back or has been gone too long.
    routing: watch::Sender<Arc<Routing>>,
    started: Instant,
    lease_end_nanos: AtomicU64,
    /// The time spent asking for a lease since the last ran out, and when that was last counted.
    without_lease: Mutex<(Duration, Instant)>,
    /// The epoch at which the last phase began whose work this node has finished. Heartbeats carry it.
    done: watch::Sender<Epoch>,
    exit_reason: watch::Sender<Option<ExitReason>>,
    /// This is set once nothing depends on this node. Until then, finding itself off the member list means that it was
    /// taken for dead.
    leaving: AtomicBool,
    leader: Arc<Leader>,
    presumed_leader: Mutex<SocketAddr>,
    /// The presumed leaders that have lately given no answer, and when.
    silent_leaders: Mutex<Vec<(SocketAddr, Instant)>>,
    /// The addresses that the pool folder gave at the last look.
    advertised: Mutex<Vec<SocketAddr>>,
    /// As the leader gave them at the last heartbeat.
    pub members: AtomicU32,
    stranded: Mutex<Vec<NodeId>>,
    is_in_outage: watch::Sender<bool>,
    /// Held while a view is made the newest.
    installing: Mutex<()>,
}

impl Cluster {
    pub fn new(net: Arc<Net>, pool_dir: PoolDir, contacts: Contacts) -> Arc<Self> {
        let cluster = Arc::new(Self {
            leader: Leader::start(&net, pool_dir.clone(), contacts.pool),
            presumed_leader: Mutex::new(contacts.addresses.first().copied().unwrap_or(net.address)),
            silent_leaders: Mutex::default(),
            advertised: Mutex::new(contacts.addresses),
            runtime: net.runtime.clone(),
            net,
            pool_dir,
            pool: contacts.pool,
            usage: Mutex::default(),
            idle: Mutex::default(),
            routing: watch::Sender::default(),
            started: Instant::now(),
            lease_end_nanos: AtomicU64::new(0),
            without_lease: Mutex::new((Duration::ZERO, Instant::now())),
            done: watch::Sender::default(),
            exit_reason: watch::Sender::default(),
            leaving: AtomicBool::new(false),
            members: AtomicU32::new(0),
            stranded: Mutex::default(),
            is_in_outage: watch::Sender::default(),
            installing: Mutex::default(),
        });
        cluster.runtime.jobs.spawn("cluster.watch_pool_dir", cluster.clone().watch_pool_dir());
        cluster.runtime.jobs.spawn("cluster.announce_views", cluster.clone().announce_views());
        cluster.runtime.jobs.spawn("cluster.watch_for_outage", cluster.clone().watch_for_outage());
        cluster.answer_announcements();
        cluster
    }

    pub fn routing(&self) -> Arc<Routing> {
        self.routing.borrow().clone()
    }

    pub fn me(&self) -> NodeId {
        self.routing.borrow().me
    }

    pub fn is_leader(&self) -> bool {
        self.leader.leading().is_some()
    }

    /// On the leader, fails if a member has long been silent and yet cannot be declared dead.
    pub fn check_members(&self) -> Result<()> {
        self.leader
            .silent_for(FAILOVER_TIMEOUT)
            .map_or(Ok(()), |node| Err(self.with_node_name(node, Error::Unreachable)))
    }

    /// Waits, with no deadline, for a view that satisfies `wanted`.
    pub async fn wait_for_view(&self, mut wanted: impl FnMut(&Routing) -> bool) -> Arc<Routing> {
        let found = self.routing.subscribe().wait_for(|routing| wanted(routing)).await.map(|routing| routing.clone());
        found.unwrap_or_else(|_| self.routing())
    }

    /// Waits a moment for a view newer than `seen`, before a retry.
    pub async fn back_off(&self, seen: &Routing) {
        let _ = timeout(Duration::from_millis(20), self.wait_for_view(|now| now.view.epoch > seen.view.epoch)).await;
    }

    /// Takes the first view of a new membership.
    fn install(&self, view: View, me: NodeId) {
        let _alone = self.installing.lock();
        if view.epoch > self.routing().view.epoch {
            self.set_view(view, me);
        }
    }

    /// Takes a newer view, if it is meant for the member that this node is now.
    fn update_view(&self, update: &ViewUpdate, me: NodeId) {
        let (_alone, earlier) = (self.installing.lock(), self.routing());
        if let Some(view) = update.applied_to(&earlier.view).filter(|_| earlier.me == me) {
            self.set_view(view, me);
        }
    }

    fn set_view(&self, view: View, me: NodeId) {
        tracing::info!(epoch = %view.epoch, phase = ?view.phase, live = view.live().count(), "new view");
        let epoch = view.epoch;
        self.routing.send_replace(Arc::new(Routing::new(view, me, &self.routing())));
        self.net.identify(me, epoch);
    }

    pub fn lease_left(&self) -> Duration {
        self.lease_end().saturating_duration_since(Instant::now())
    }

    fn lease_end(&self) -> Instant {
        self.started + Duration::from_nanos(self.lease_end_nanos.load(Ordering::Acquire))
    }

    fn extend_lease(&self, until: Instant) {
        let before = self.lease_end_nanos.fetch_max((until - self.started).as_nanos() as u64, Ordering::AcqRel);
        if Duration::from_nanos(before) <= self.started.elapsed() {
            self.routing.send_modify(|_| {});
        }
    }

    fn is_cut_off(&self) -> bool {
        self.lease_left().is_zero() && self.lease_end() > self.started && self.without_lease.lock().0 > CUT_OFF_AFTER
    }

    /// Call it after each attempt to get a lease. Each adds no more than an attempt can take, so that time in which the
    /// whole job was suspended does not count.
    fn count_time_without_lease(&self) {
        {
            let (mut without_lease, now) = (self.without_lease.lock(), Instant::now());
            let spent = (now - without_lease.1).min(2 * join::ASK_TIMEOUT);
            *without_lease = (if self.lease_left().is_zero() { without_lease.0 + spent } else { Duration::ZERO }, now);
        }
        if self.is_cut_off() {
            self.routing.send_modify(|_| {});
        }
    }

    /// Returns once this node holds its membership lease, or fails if it has been cut off for too long.
    pub async fn wait_for_lease(&self) -> Result<()> {
        if self.lease_left().is_zero() {
            Box::pin(self.wait_for_view(|_| !self.lease_left().is_zero() || self.is_cut_off())).await;
            if self.is_cut_off() {
                return Err(Error::Fenced);
            }
        }
        Ok(())
    }

    /// Tells the leader that this node has done the work of the phase that began at `since`.
    pub fn finish_phase(&self, since: Epoch) {
        self.done.send_replace(since);
    }

    pub fn request_exit(&self, exit_reason: ExitReason) {
        self.exit_reason.send_modify(|current| _ = current.get_or_insert(exit_reason));
    }

    pub fn is_ending(&self) -> bool {
        self.exit_reason.borrow().is_some()
    }

    /// Frees the pool folder for the next pool, unless the global file system hangs.
    pub async fn end_pool(&self) {
        let (pool_dir, pool) = (self.pool_dir.clone(), self.pool);
        *self.leader.voter.lock() = None;
        let ended = self.runtime.jobs.blocking("pool_dir.end", move || pool_dir.end(pool));
        let _ = timeout(Duration::from_secs(1), ended).await;
    }

    /// Takes this node, which has been drained, off the member list.
    pub async fn leave(&self) -> Result<()> {
        let me = self.me();
        self.leaving.store(true, Ordering::SeqCst);
        match self.propose(Proposal::Leave(me)).await {
            Ok(view) if view.is_live(me) => return Err(Error::Conflict),
            // An earlier attempt got through.
            Ok(_) | Err(Error::Fenced) => self.finish_leaving(),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn finish_leaving(&self) {
        let routing = self.routing();
        let mut view = routing.view.clone();
        view.apply(Proposal::Leave(routing.me));
        self.install(view, routing.me);
        self.request_exit(ExitReason::Drained);
    }

    pub async fn exit_reason(&self) -> ExitReason {
        self.exit_reason
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|exit_reason| exit_reason.clone())
            .unwrap_or(ExitReason::Stopped)
    }

    /// Has the leader put a change to the vote. Returns the view afterwards, in which the change may have been refused.
    pub async fn propose(&self, proposal: Proposal) -> Result<View> {
        let (request, begun) = (Propose { proposal }, self.runtime.stopwatch());
        loop {
            match self.ask_leader(&request).await {
                Err(Error::Unreachable) if begun.elapsed() < FAILOVER_TIMEOUT => sleep(Duration::from_millis(25)).await,
                outcome => return outcome,
            }
        }
    }

    /// Registers a handler for requests from members. It is passed `layer`, the sender and the request.
    pub fn on<L: Send + Sync + 'static, R: Rpc, F>(self: &Arc<Self>, layer: &Arc<L>, handle: fn(Arc<L>, NodeId, R) -> F)
    where
        F: Future<Output = Result<R::Reply>> + Send + 'static,
    {
        self.on_bulk(layer, move |layer, from, request, _| async move {
            Ok((handle(layer, from, request).await?, Bytes::new()))
        });
    }

    /// Does what [`Self::on`] does, for requests or replies that carry file data.
    pub fn on_bulk<L: Send + Sync + 'static, R: Rpc, F>(
        self: &Arc<Self>,
        layer: &Arc<L>,
        handle: impl Fn(Arc<L>, NodeId, R, Bytes) -> F + Copy + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<(R::Reply, Bytes)>> + Send + 'static,
    {
        let (cluster, layer) = (self.clone(), layer.clone());
        self.net.on(move |header, request, bulk| {
            let (cluster, layer) = (cluster.clone(), layer.clone());
            async move {
                cluster.admit(header).await?;
                handle(layer, header.from, request, bulk).await
            }
        });
    }

    async fn admit(&self, header: Header) -> Result<()> {
        let mut routing = self.routing();
        if routing.view.epoch < header.epoch {
            let caught_up = timeout(Duration::from_secs(1), self.wait_for_view(|now| now.view.epoch >= header.epoch));
            routing = caught_up.await.map_err(|_| Error::Unreachable)?;
        }
        if routing.view.is_live(header.from) { Ok(()) } else { Err(Error::Fenced) }
    }

    /// Sends a request once. The wait ends early if either side leaves the pool.
    pub async fn call_once<R: Rpc>(&self, node: NodeId, request: &R, bulk: Bytes) -> Result<(R::Reply, Bytes)> {
        let routing = self.routing();
        let member = routing.view.member(node).filter(|member| member.is_live()).ok_or(Error::Unreachable)?;
        tokio::select! {
            biased;
            outcome = self.net.exchange(member.profile.address, request, bulk) => match outcome {
                // If the other is cut off, a third may soon take its place. If this node is, it finds that out itself.
                Err(Error::Fenced) if node != routing.me => Err(Error::Unreachable),
                outcome => outcome,
            },
            error = self.parted(routing.me, node) => Err(error),
        }
    }

    /// Waits until `node` has left the pool, or this one, which was `me`, has left it or been cut off from it.
    pub async fn parted(&self, me: NodeId, node: NodeId) -> Error {
        let now = self.wait_for_view(|now| !now.view.is_live(node) || now.me != me || self.is_cut_off()).await;
        if now.view.is_live(node) { Error::Fenced } else { Error::Unreachable }
    }

    /// Sends a request, and sends it again while the node is a member but cannot be reached, so it must be safe to
    /// repeat. There is no limit on how long the node may take to answer.
    pub async fn exchange<R: Rpc>(&self, node: NodeId, request: &R, bulk: Bytes) -> Result<(R::Reply, Bytes)> {
        let begun = self.runtime.stopwatch();
        loop {
            let routing = self.routing();
            match self.call_once(node, request, bulk.clone()).await {
                Err(Error::Unreachable) if routing.view.is_live(node) && begun.elapsed() < FAILOVER_TIMEOUT => {
                    self.back_off(&routing).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn call<R: Rpc>(&self, node: NodeId, request: &R) -> Result<R::Reply> {
        Ok(self.exchange(node, request, Bytes::new()).await?.0)
    }

    /// Asks every live member, this one included. The cost grows with the pool, so the only file call that comes to
    /// this is a write that finds no room, unless the pool is known to be full.
    pub async fn call_all<R: Rpc>(&self, request: &R) -> Vec<(NodeId, Result<R::Reply>)> {
        let nodes: Vec<_> = self.routing().view.live().map(|member| member.id).collect();
        let calls = stream::iter(nodes).map(|node| async move { (node, self.call(node, request).await) });
        calls.buffered(FAN_OUT).collect().await
    }

    /// Does what [`Self::call_all`] does, but fails if any node does, and names that node.
    pub async fn ask_all<R: Rpc>(&self, request: &R) -> Result<Vec<R::Reply>> {
        self.call_all(request)
            .await
            .into_iter()
            .map(|(node, reply)| reply.map_err(|error| self.with_node_name(node, error)))
            .collect()
    }

    /// Runs `query`, which asks the owners of all slots, again until no slot has moved meanwhile.
    pub async fn with_stable_ring<T, F: Future<Output = Result<T>>>(
        &self,
        query: impl Fn(Arc<Routing>) -> F,
    ) -> Result<T> {
        loop {
            let settled = self.runtime.within(FAILOVER_TIMEOUT, self.wait_for_view(Routing::may_cache)).await;
            let settled = settled.ok_or(Error::Unreachable)?;
            let outcome = query(settled.clone()).await;
            let now = self.routing();
            if now.may_cache() && now.view.ring == settled.view.ring {
                return outcome;
            }
        }
    }

    /// Runs `attempt` again for as long as it finds that what it read has changed.
    pub async fn retry<T, F: Future<Output = Result<T>>>(&self, mut attempt: impl FnMut() -> F) -> Result<T> {
        let (mut conflicts, mut begun) = (0u32, None);
        loop {
            match attempt().await {
                Err(Error::Conflict)
                    if begun.get_or_insert_with(|| self.runtime.stopwatch()).elapsed() < FAILOVER_TIMEOUT =>
                {
                    conflicts += 1
                }
                outcome => return outcome,
            }
            if conflicts > 1 {
                let wait_ms = self.runtime.random().u64(..=u64::from(conflicts.min(50)));
                Box::pin(sleep(Duration::from_millis(wait_ms))).await;
            }
        }
    }

    pub fn with_node_name(&self, node: NodeId, error: Error) -> Error {
        match self.routing().view.member(node) {
            Some(member) => Error::Failed(format!("{}: {error}", member.profile.name)),
            None => error,
        }
    }
}
