//! The network in memory. It behaves as QUIC does to its users: a request arrives whole and late, or its sender learns
//! that the peer is unreachable, which says nothing of whether it has arrived.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_daemon::runtime::JobSupervisor;
use ifs_daemon::{Answering, Frame, Inbox, Transport};
use ifs_proto::messages::Header;
use ifs_proto::messages::Lane;
use ifs_proto::{Error, Result, codec};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::chance::{dawdle, one_in, pick, record};
use crate::machine::Machine;

/// An address that is set aside for documentation. Nothing is ever sent to it.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// QUIC gives up on a new connection after the first, and on a silent one after the second.
const GIVES_UP_AFTER: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(10)];

#[derive(Clone, Default)]
pub struct Conditions {
    /// The most that a message usually takes.
    pub delay_ms: u64,
    /// One message in this many takes 50 times as long, one breaks its connection, and one arrives twice.
    pub late: Option<u32>,
    pub lost: Option<u32>,
    pub doubled: Option<u32>,
    /// The pairs of seats from the first of which nothing reaches the second.
    pub cuts: BTreeSet<(usize, usize)>,
    /// What file data takes on top, for each message.
    pub bulk_delay: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

/// What each seat has sent, by the kind of the request. A reply counts as its request's kind.
#[derive(Default)]
pub struct Sent(BTreeMap<(usize, u32), Traffic>);

impl Sent {
    pub fn total(&self, counts: impl Fn(usize, u32) -> bool) -> Traffic {
        let counted = self.0.iter().filter(|((seat, kind), _)| counts(*seat, *kind));
        counted.fold(Traffic::default(), |sum, (_, it)| Traffic {
            messages: sum.messages + it.messages,
            bytes: sum.bytes + it.bytes,
        })
    }
}

#[derive(Default)]
pub struct Network {
    /// Its watchers must also be woken when a machine stops, goes on or dies.
    pub conditions: watch::Sender<Conditions>,
    ports: Mutex<BTreeMap<u16, Arc<Port>>>,
    sent: Mutex<Sent>,
}

struct Port {
    network: Arc<Network>,
    number: u16,
    machine: Arc<Machine>,
    jobs: JobSupervisor,
    inbox: OnceLock<Inbox>,
}

impl Network {
    /// Takes the place of whoever had the port before.
    pub fn plug_in(self: &Arc<Self>, number: u16, machine: Arc<Machine>, jobs: JobSupervisor) -> Arc<dyn Transport> {
        let port = Arc::new(Port { network: self.clone(), number, machine, jobs, inbox: OnceLock::new() });
        self.ports.lock().insert(number, port.clone());
        port
    }

    /// Gives what has been sent since the last call.
    pub fn take_traffic(&self) -> Sent {
        std::mem::take(&mut self.sent.lock())
    }

    pub fn change(&self, change: impl FnOnce(&mut Conditions)) {
        self.conditions.send_modify(change);
    }

    /// Returns once the connection between the two has been of no use for too long.
    async fn breaks(&self, ends: [&Machine; 2]) {
        let works = |now: &Conditions| {
            let is_cut =
                [(ends[0].seat, ends[1].seat), (ends[1].seat, ends[0].seat)].iter().any(|it| now.cuts.contains(it));
            !is_cut && ends.iter().all(|end| end.is_running())
        };
        let mut conditions = self.conditions.subscribe();
        loop {
            let _ = conditions.wait_for(|now| !works(now)).await;
            if timeout(pick(&GIVES_UP_AFTER), conditions.wait_for(works)).await.is_err() {
                return;
            }
        }
    }

    /// Returns when the frame has arrived, which it never does on a link that stays cut.
    async fn carry(&self, from: &Machine, to: &Machine, kind: u32, frame: &Frame) -> Bytes {
        {
            let mut sent = self.sent.lock();
            let traffic = sent.0.entry((from.seat, kind)).or_default();
            traffic.messages += 1;
            traffic.bytes += (frame[0].len() + frame[1].len()) as u64;
        }
        let (most_ms, bulk_delay) = {
            let now = self.conditions.borrow();
            (now.delay_ms * if now.late.is_some_and(one_in) { 50 } else { 1 }, now.bulk_delay)
        };
        dawdle(most_ms).await;
        if !frame[1].is_empty() && !bulk_delay.is_zero() {
            sleep(bulk_delay).await;
        }
        let _ = self.conditions.subscribe().wait_for(|now| !now.cuts.contains(&(from.seat, to.seat))).await;
        record(u64::from(kind) << 32 | (from.seat << 16 | to.seat) as u64);
        if frame[1].is_empty() { frame[0].clone() } else { frame.concat().into() }
    }
}

impl Port {
    /// Has `peer` answer one copy of a request. The caller has given up once `replies` is closed.
    async fn deliver(self: Arc<Self>, peer: Arc<Self>, frame: Frame, replies: mpsc::Sender<Bytes>) -> Option<()> {
        let (network, ends) = (&self.network, [&*self.machine, &*peer.machine]);
        let kind = codec::decode_prefix::<Header>(&frame[0]).ok()?.0.kind;
        let request = tokio::select! {
            biased;
            request = network.carry(ends[0], ends[1], kind, &frame) => request,
            () = network.breaks(ends) => return None,
        };
        let (inbox, caller) = (peer.inbox.get()?.clone(), replies.clone());
        let answer = peer.jobs.spawn("net.answer", async move {
            let Answering { reply, cancellable } = inbox(request);
            tokio::select! {
                biased;
                reply = reply => Some(reply),
                () = caller.closed(), if cancellable => None,
            }
        });
        let reply = answer.await.ok()??;
        tokio::select! {
            biased;
            () = replies.closed() => None,
            reply = network.carry(ends[1], ends[0], kind, &reply) => replies.try_send(reply).ok(),
        }
    }
}

impl Transport for Port {
    fn address(&self) -> SocketAddr {
        (ADDRESS, self.number).into()
    }

    fn serve(self: Arc<Self>, inbox: Inbox) {
        self.inbox.get_or_init(|| inbox);
    }

    fn exchange(self: Arc<Self>, to: SocketAddr, frame: Frame, _: Lane) -> BoxFuture<'static, Result<Bytes>> {
        async move {
            let peer = self.network.ports.lock().get(&to.port()).cloned();
            let Some(peer) = peer.filter(|_| !self.machine.state.lock().is_dead) else {
                sleep(pick(&GIVES_UP_AFTER)).await;
                return Err(Error::Unreachable);
            };
            let (is_lost, is_doubled, delay_ms) = {
                let now = self.network.conditions.borrow();
                (now.lost.is_some_and(one_in), now.doubled.is_some_and(one_in), now.delay_ms)
            };
            let (sender, mut replies) = mpsc::channel(2);
            for _ in 0..if is_lost { fastrand::u8(..2) } else { 1 + u8::from(is_doubled) } {
                tokio::spawn(self.clone().deliver(peer.clone(), frame.clone(), sender.clone()));
            }
            drop(sender);
            let reply = async {
                let reply = replies.recv().await;
                if reply.is_none() {
                    sleep(GIVES_UP_AFTER[0]).await;
                }
                reply.ok_or(Error::Unreachable)
            };
            tokio::select! {
                biased;
                reply = reply, if !is_lost => reply,
                () = dawdle(4 * delay_ms), if is_lost => Err(Error::Unreachable),
                () = self.network.breaks([&self.machine, &peer.machine]) => Err(Error::Unreachable),
            }
        }
        .boxed()
    }

    fn close(&self) {
        self.machine.state.lock().is_dead = true;
        self.network.ports.lock().remove(&self.number);
        self.network.change(|_| {});
    }
}
