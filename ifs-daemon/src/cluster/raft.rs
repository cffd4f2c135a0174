//! openraft's storage and transport for the member list.
//!
//! The log is in memory. That is safe because a daemon that restarts or rejoins has a new id, and so no earlier vote.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::io::Cursor;
use std::net::SocketAddr;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ifs_proto::messages::Rpc;
use ifs_proto::{Epoch, Error, NodeId, Phase, Proposal, Result, View, ViewUpdate, codec, rpc};
use openraft::error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse, VoteRequest,
    VoteResponse,
};
use openraft::storage::{LogFlushed, LogState, RaftLogStorage, RaftStateMachine, Snapshot};
use openraft::{
    BasicNode, Entry, EntryPayload, LogId, RaftLogReader, RaftNetwork, RaftNetworkFactory, RaftSnapshotBuilder,
    SnapshotMeta, StorageError, StorageIOError, StoredMembership, Vote,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::raft_jobs::{JOB, RaftJobs};
use crate::net::Net;
use crate::runtime::clock::{Instant, timeout};

/// A node that is more changes behind than this gets the whole view.
const HISTORY: usize = 1024;

openraft::declare_raft_types!(pub Types: D = Proposal, R = (), NodeId = u32, Node = BasicNode, AsyncRuntime = RaftJobs);

pub type Raft = openraft::Raft<Types>;
type Stored<T> = std::result::Result<T, StorageError<u32>>;
type Remote<T, E = openraft::error::Infallible> = std::result::Result<T, RaftError<u32, E>>;
type Sent<T, E = openraft::error::Infallible> = std::result::Result<T, RPCError<u32, BasicNode, RaftError<u32, E>>>;

rpc! {
    RaftAppend { to: u32, request: AppendEntriesRequest<Types> } -> Remote<AppendEntriesResponse<u32>>;
    RaftVote { to: u32, request: VoteRequest<u32> } -> Remote<VoteResponse<u32>>;
    RaftInstall { to: u32, request: InstallSnapshotRequest<Types> }
        -> Remote<InstallSnapshotResponse<u32>, InstallSnapshotError>;
}

/// This node's Raft. It takes part only once the leader has made it a voter.
#[derive(Clone)]
pub struct Voter {
    pub id: NodeId,
    pub raft: Raft,
    pub agreed: watch::Receiver<Arc<View>>,
    state: Arc<Mutex<State>>,
}

impl Voter {
    pub async fn start(id: NodeId, net: Arc<Net>) -> Result<Self> {
        // openraft draws its timeout only once too, but not from the node's seed.
        let election_ms = net.runtime.random().u64(800..1100);
        let config = openraft::Config {
            heartbeat_interval: 300,
            election_timeout_min: election_ms,
            election_timeout_max: election_ms + 1,
            install_snapshot_timeout: 5000,
            // The leader confirms its quorum more often than this would, and that serves as the heartbeat.
            enable_heartbeat: false,
            ..Default::default()
        };
        let (publish, agreed) = watch::channel(Arc::default());
        let storage = Storage { state: Arc::default(), publish };
        let state = storage.state.clone();
        let raft = Raft::new(id.0, Arc::new(config), Transport(net.clone()), storage.clone(), storage);
        let raft = net.runtime.jobs.spawn(JOB, raft).await?;
        Ok(Self { id, raft: raft.map_err(Error::failed)?, agreed, state })
    }

    pub fn view(&self) -> Arc<View> {
        self.agreed.borrow().clone()
    }

    /// Gives what takes a node from the epoch `known` to the newest, unless that needs the whole view.
    pub fn changes_since(&self, known: Epoch) -> Option<ViewUpdate> {
        let State { view, history, .. } = &*self.state.lock();
        let first = history.len().checked_sub(view.epoch.0.saturating_sub(known.0) as usize)?;
        Some(ViewUpdate::Changes { after: known, proposals: history.range(first..).cloned().collect() })
    }

    /// Tells whether the last of the expected nodes has joined within this time.
    pub fn has_formed_within(&self, time: Duration) -> bool {
        self.state.lock().last_forming.is_some_and(|at| at.elapsed() < time)
    }

    pub async fn propose(&self, proposal: Proposal) -> Result<Arc<View>> {
        let written = timeout(Duration::from_secs(3), self.raft.client_write(proposal)).await;
        written.ok().and_then(|written| written.ok()).map(|_| self.view()).ok_or(Error::Unreachable)
    }
}

/// Passes peers' Raft messages to whichever voter this node is at the time.
///
/// While it `has_quorum`, a leader takes no request for a vote. A voter that can send but not receive would otherwise
/// depose one leader after another.
pub fn answer(net: &Net, current: Arc<Mutex<Option<Voter>>>, has_quorum: impl Fn() -> bool + Send + Sync + 'static) {
    let addressed = move |to: u32| {
        let voter = current.lock().clone().filter(|voter| voter.id.0 == to);
        voter.map(|voter| voter.raft).ok_or(Error::Unreachable)
    };
    macro_rules! forward {
        ($message:ty, $method:ident) => {{
            let addressed = addressed.clone();
            net.on(move |_, message: $message, _| {
                let raft = addressed(message.to);
                async move { Ok((raft?.$method(message.request).await, Bytes::new())) }
            });
        }};
    }
    forward!(RaftAppend, append_entries);
    forward!(RaftInstall, install_snapshot);
    net.on(move |_, RaftVote { to, request }, _| {
        let raft = if has_quorum() { Err(Error::Unreachable) } else { addressed(to) };
        async move { Ok((raft?.vote(request).await, Bytes::new())) }
    });
}

struct Transport(Arc<Net>);

struct Peer {
    net: Arc<Net>,
    id: u32,
    address: Option<SocketAddr>,
}

impl RaftNetworkFactory<Types> for Transport {
    type Network = Peer;

    async fn new_client(&mut self, id: u32, node: &BasicNode) -> Peer {
        Peer { net: self.0.clone(), id, address: node.addr.parse().ok() }
    }
}

impl Peer {
    async fn send<T, E: std::error::Error>(&self, message: impl Rpc<Reply = Remote<T, E>>) -> Sent<T, E> {
        let sent = async { self.net.exchange(self.address.ok_or(Error::Unreachable)?, &message, Bytes::new()).await };
        let (reply, _) = sent.await.map_err(|error| RPCError::Unreachable(Unreachable::new(&error)))?;
        reply.map_err(|error| RPCError::RemoteError(RemoteError::new(self.id, error)))
    }
}

impl RaftNetwork<Types> for Peer {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendEntriesResponse<u32>> {
        self.send(RaftAppend { to: self.id, request }).await
    }

    async fn vote(&mut self, request: VoteRequest<u32>, _: RPCOption) -> Sent<VoteResponse<u32>> {
        self.send(RaftVote { to: self.id, request }).await
    }

    async fn install_snapshot(
        &mut self,
        request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Sent<InstallSnapshotResponse<u32>, InstallSnapshotError> {
        self.send(RaftInstall { to: self.id, request }).await
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(Duration::from_millis(100)))
    }
}

#[derive(Clone)]
struct Storage {
    state: Arc<Mutex<State>>,
    publish: watch::Sender<Arc<View>>,
}

#[derive(Default)]
struct State {
    vote: Option<Vote<u32>>,
    log: BTreeMap<u64, Entry<Types>>,
    purged: Option<LogId<u32>>,
    applied: Option<LogId<u32>>,
    membership: StoredMembership<u32, BasicNode>,
    view: View,
    /// The latest proposals that have changed the view, oldest first. It has none from while the pool was forming,
    /// since nodes have only an outline of those views.
    history: VecDeque<Proposal>,
    last_forming: Option<Instant>,
}

impl State {
    fn apply(&mut self, proposal: Proposal) {
        let (epoch, phase) = (self.view.epoch, self.view.phase);
        self.view.apply(proposal.clone());
        if phase == Phase::Forming {
            self.last_forming = Some(Instant::now());
        } else if self.view.epoch != epoch {
            self.history.drain(..self.history.len().saturating_sub(HISTORY));
            self.history.push_back(proposal);
        }
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        Ok(self.state.lock().log.range(range).map(|(_, entry)| entry.clone()).collect())
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let state = self.state.lock();
        let last = state.log.values().next_back().map(|entry| entry.log_id);
        Ok(LogState { last_purged_log_id: state.purged, last_log_id: last.or(state.purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<u32>) -> Stored<()> {
        self.state.lock().vote = Some(*vote);
        Ok(())
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<u32>>> {
        Ok(self.state.lock().vote)
    }

    async fn append<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Stored<()> {
        self.state.lock().log.extend(entries.into_iter().map(|entry| (entry.log_id.index, entry)));
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<u32>) -> Stored<()> {
        self.state.lock().log.retain(|&index, _| index < from.index);
        Ok(())
    }

    async fn purge(&mut self, through: LogId<u32>) -> Stored<()> {
        let mut state = self.state.lock();
        state.log.retain(|&index, _| index > through.index);
        state.purged = Some(through);
        Ok(())
    }
}

impl RaftSnapshotBuilder<Types> for Storage {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let state = self.state.lock();
        let bytes = codec::encode(&state.view).map_err(|error| StorageIOError::write_snapshot(None, &error))?;
        let meta = SnapshotMeta {
            last_log_id: state.applied,
            last_membership: state.membership.clone(),
            // Snapshots of the same entry have the same bytes.
            snapshot_id: format!("{:?}", state.applied),
        };
        Ok(Snapshot { meta, snapshot: Box::new(Cursor::new(bytes)) })
    }
}

impl RaftStateMachine<Types> for Storage {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> Stored<(Option<LogId<u32>>, StoredMembership<u32, BasicNode>)> {
        let state = self.state.lock();
        Ok((state.applied, state.membership.clone()))
    }

    async fn apply<I: IntoIterator<Item = Entry<Types>> + Send>(&mut self, entries: I) -> Stored<Vec<()>> {
        let mut state = self.state.lock();
        let mut replies = Vec::new();
        for entry in entries {
            state.applied = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(proposal) => state.apply(proposal),
                EntryPayload::Membership(voters) => state.membership = StoredMembership::new(state.applied, voters),
            }
            replies.push(());
        }
        self.publish.send_replace(Arc::new(state.view.clone()));
        Ok(replies)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta<u32, BasicNode>,
        bytes: Box<Cursor<Vec<u8>>>,
    ) -> Stored<()> {
        let mut state = self.state.lock();
        state.view = codec::decode(bytes.get_ref()).map_err(|error| StorageIOError::read_snapshot(None, &error))?;
        state.history.clear();
        (state.applied, state.membership) = (meta.last_log_id, meta.last_membership.clone());
        self.publish.send_replace(Arc::new(state.view.clone()));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let started = self.state.lock().applied.is_some();
        if started { self.build_snapshot().await.map(Some) } else { Ok(None) }
    }
}
