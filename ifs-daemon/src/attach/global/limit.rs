//! The pool-wide bound on calls in flight, for each file system on its own, so that one that hangs holds up no other.
//!
//! The pool's first node lends the turns. A borrower uses one for call after call, until it has none to make or has had
//! the turn for a while.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use ifs_proto::{Error, NodeId, Result, rpc};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use crate::cluster::Cluster;
use crate::runtime::Queue;
use crate::runtime::clock::{Instant, sleep};
use crate::stats::Counter;

/// Each call in flight takes a thread.
const CALLS_PER_NODE: usize = 64;
const LOAN_TIME: Duration = Duration::from_millis(200);
const IDLE_TIME: Duration = Duration::from_millis(10);

rpc! {
    /// Answered when it is the sender's turn.
    BorrowTurn { device: u32, number: u64 } -> ();
    ReturnTurns { numbers: Vec<u64> } -> ();
}

/// Filled when the borrower's turn has come. A request that is sent twice shares it.
type Lent = OnceCell<OwnedSemaphorePermit>;

struct Loan {
    lender: NodeId,
    number: u64,
    since: Instant,
}

/// This node's part in the calls on one file system.
struct Device {
    threads: Arc<Semaphore>,
    /// All of the pool's turns. They are used only while this node is the lender.
    turns: Arc<Semaphore>,
    /// Calls that are waiting for the lender.
    asking: AtomicUsize,
    /// Loans that are not in use, each with the end of its last call.
    idle: Mutex<Vec<(Loan, Instant)>>,
}

pub struct Limit {
    cluster: Arc<Cluster>,
    calls: usize,
    devices: Mutex<FxHashMap<u32, Arc<Device>>>,
    lent: Mutex<FxHashMap<(NodeId, u64), Arc<Lent>>>,
    borrowed: Counter,
    has_idle: Queue<()>,
}

/// Allows one call at a time until it is dropped.
pub struct Turn {
    limit: Arc<Limit>,
    device: Arc<Device>,
    loan: Option<Loan>,
    _permits: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(loan) = self.loan.take() else { return };
        let mut idle = self.device.idle.lock();
        if self.device.asking.load(SeqCst) == 0 && loan.since.elapsed() < LOAN_TIME {
            idle.push((loan, Instant::now()));
            self.limit.has_idle.push(());
        } else {
            self.limit.cluster.runtime.jobs.spawn("attach.return_turn", self.limit.clone().give_back(vec![loan]));
        }
    }
}

impl Limit {
    pub fn start(cluster: Arc<Cluster>, calls: u32) -> Arc<Self> {
        let (devices, lent, borrowed, has_idle) = Default::default();
        let limit = Arc::new(Self { cluster, calls: calls as usize, devices, lent, borrowed, has_idle });
        limit.cluster.on(&limit, |limit, from, BorrowTurn { device, number }| async move {
            let slot = limit.lent.lock().entry((from, number)).or_default().clone();
            let turns = limit.device(device).turns.clone();
            slot.get_or_try_init(|| turns.acquire_owned()).await.map(drop).map_err(Error::failed)
        });
        limit.cluster.on(&limit, |limit, from, ReturnTurns { numbers }| async move {
            let mut lent = limit.lent.lock();
            numbers.into_iter().for_each(|number| _ = lent.remove(&(from, number)));
            Ok(())
        });
        limit.cluster.runtime.jobs.spawn("attach.return_idle_turns", limit.clone().return_idle_turns());
        limit.cluster.runtime.jobs.spawn("attach.recover_turns", limit.clone().recover_from_the_dead());
        limit
    }

    fn device(&self, device: u32) -> Arc<Device> {
        let new = || {
            let [threads, turns] = [CALLS_PER_NODE, self.calls].map(|count| Arc::new(Semaphore::new(count)));
            Arc::new(Device { threads, turns, asking: AtomicUsize::new(0), idle: Mutex::default() })
        };
        self.devices.lock().entry(device).or_insert_with(new).clone()
    }

    fn lender(&self) -> Result<NodeId> {
        self.cluster.routing().view.live().map(|member| member.id).min().ok_or(Error::Unreachable)
    }

    pub async fn turn(self: &Arc<Self>, key: u32) -> Result<Turn> {
        let (limit, device) = (self.clone(), self.device(key));
        let thread = device.threads.clone().acquire_owned().await.map_err(Error::failed)?;
        if self.lender()? == self.cluster.me() {
            let own = device.turns.clone().acquire_owned().await.map_err(Error::failed)?;
            return Ok(Turn { limit, device, loan: None, _permits: (thread, Some(own)) });
        }
        let loan = {
            let mut idle = device.idle.lock();
            device.asking.fetch_add(idle.is_empty().into(), SeqCst);
            idle.pop().map(|idle| idle.0)
        };
        let mut turn = Turn { limit, device, loan, _permits: (thread, None) };
        if turn.loan.is_some() {
            return Ok(turn);
        }
        // As a task of its own, it gives the turn back even if the caller has stopped waiting.
        let borrow = async move {
            let loan = turn.limit.borrow(key).await;
            turn.device.asking.fetch_sub(1, SeqCst);
            turn.loan = Some(loan?);
            Ok(turn)
        };
        self.cluster.runtime.jobs.spawn("attach.borrow_turn", borrow).await?
    }

    async fn borrow(self: &Arc<Self>, device: u32) -> Result<Loan> {
        loop {
            let (lender, number) = (self.lender()?, self.borrowed.add(1));
            let outcome = self.cluster.call(lender, &BorrowTurn { device, number }).await;
            let loan = Loan { lender, number, since: Instant::now() };
            match outcome {
                Ok(()) => return Ok(loan),
                Err(_) if self.lender()? != lender => {}
                Err(error) => {
                    self.cluster.runtime.jobs.spawn("attach.return_turn", self.clone().give_back(vec![loan]));
                    return Err(error);
                }
            }
        }
    }

    async fn give_back(self: Arc<Self>, loans: Vec<Loan>) {
        for loans in loans.chunk_by(|a, b| a.lender == b.lender) {
            let (lender, numbers) = (loans[0].lender, loans.iter().map(|loan| loan.number).collect());
            let request = ReturnTurns { numbers };
            while self.cluster.call(lender, &request).await.is_err() && self.cluster.routing().view.is_live(lender) {
                sleep(LOAN_TIME).await;
            }
        }
    }

    async fn return_idle_turns(self: Arc<Self>) {
        loop {
            self.has_idle.filled().await;
            sleep(IDLE_TIME).await;
            self.has_idle.take();
            let mut unused = Vec::new();
            for device in self.devices.lock().values() {
                let mut idle = device.idle.lock();
                unused.extend(idle.extract_if(.., |idle| idle.1.elapsed() >= IDLE_TIME).map(|idle| idle.0));
                idle.first().into_iter().for_each(|_| self.has_idle.push(()));
            }
            self.clone().give_back(unused).await;
        }
    }

    /// Takes back the turns of nodes that have left the pool.
    async fn recover_from_the_dead(self: Arc<Self>) {
        loop {
            let view = self.cluster.routing();
            self.lent.lock().retain(|loan, _| view.view.is_live(loan.0));
            self.cluster.wait_for_view(|now| now.view.epoch != view.view.epoch).await;
        }
    }
}
