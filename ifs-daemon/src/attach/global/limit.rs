//! The pool-wide bound on calls in flight, for each file system on its own, so that one that hangs holds up no other.
//!
//! The pool's first node lends the turns. A borrower uses one for call after call, until it has none to make or has had
//! the turn for a while.

use std::sync::Arc;
use std::time::Duration;

use ifs_proto::{Error, NodeId, Result, rpc};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, OnceCell, OwnedSemaphorePermit, Semaphore};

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
    loans: Mutex<Loans>,
    loan_is_idle: Notify,
}

#[derive(Default)]
struct Loans {
    /// Those that are not in use, each with the time since when. An error stands for one that could not be had.
    idle: Vec<(Result<Loan>, Instant)>,
    /// How many have been asked for and have not come yet, and how many calls are waiting for one.
    requested: usize,
    waiting: usize,
}

/// Counts a call as waiting for as long as it lives.
struct Waiting<'a>(&'a Device);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.loans.lock().waiting -= 1;
    }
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
        if loan.since.elapsed() < LOAN_TIME {
            self.limit.offer(&self.device, &mut self.device.loans.lock(), Ok(loan));
        } else {
            self.limit.cluster.runtime.jobs.spawn("attach.return_turn", self.limit.clone().give_back(vec![loan]));
            // A call that was counting on this loan must ask for another.
            self.device.loan_is_idle.notify_one();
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
            Arc::new(Device { threads, turns, loans: Mutex::default(), loan_is_idle: Notify::new() })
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
        let loan = Some(self.take_loan(&device, key).await?);
        Ok(Turn { limit, device, loan, _permits: (thread, None) })
    }

    /// Takes whichever comes first: a new loan, or one that another call here has finished with.
    async fn take_loan(self: &Arc<Self>, device: &Arc<Device>, key: u32) -> Result<Loan> {
        device.loans.lock().waiting += 1;
        let _waiting = Waiting(device);
        loop {
            let mut offered = std::pin::pin!(device.loan_is_idle.notified());
            offered.as_mut().enable();
            {
                let mut loans = device.loans.lock();
                if let Some((loan, _)) = loans.idle.pop() {
                    return loan;
                }
                while loans.requested < loans.waiting {
                    loans.requested += 1;
                    let (limit, device) = (self.clone(), device.clone());
                    self.cluster.runtime.jobs.spawn("attach.borrow_turn", async move {
                        let loan = limit.borrow(key).await;
                        let mut loans = device.loans.lock();
                        loans.requested -= 1;
                        limit.offer(&device, &mut loans, loan);
                    });
                }
            }
            offered.await;
        }
    }

    fn offer(&self, device: &Device, loans: &mut Loans, loan: Result<Loan>) {
        loans.idle.push((loan, Instant::now()));
        device.loan_is_idle.notify_one();
        self.has_idle.push(());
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
                let idle = &mut device.loans.lock().idle;
                unused.extend(idle.extract_if(.., |idle| idle.1.elapsed() >= IDLE_TIME).flat_map(|idle| idle.0));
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
