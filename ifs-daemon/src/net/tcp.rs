//! TCP connections with TLS, which open on demand and close when unused.
//!
//! No request waits for one to open, so a firewall that drops TCP costs only speed.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use ifs_proto::messages::Lane;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::net::sockopt;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::CancellationToken;

use super::busy_poll::BusyPoll;
use super::channel::{self, Channel};
use super::timeouts::{CONNECT_TIMEOUT, KEEP_ALIVE, SILENCE_MS, UNUSED_AFTER};
use super::tls::{SERVER_NAME, Tls};
use super::transport::Inbox;
use crate::runtime::Runtime;
use crate::runtime::clock::{sleep, timeout};

/// The most connections in each direction. Each takes a descriptor, of which a site may allow only 1,024.
const MAX_CONNECTIONS: usize = 128;
/// Past the first few connections, one request for records in this many opens another. So a peer that is seldom asked
/// seldom gets one.
const MISSES: u32 = 16;
/// After a failure, the peer is left to QUIC for this long.
const REST: Duration = Duration::from_secs(120);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Left to itself, rustls reads 4 KiB and writes 64 KiB at a time.
const READ_BYTES: usize = 64 << 10;
const WRITE_BYTES: usize = 256 << 10;

pub struct Tcp {
    runtime: Arc<Runtime>,
    ip: IpAddr,
    listener: Mutex<Option<TcpListener>>,
    tls: Tls,
    busy_poll: Arc<BusyPoll>,
    links: Mutex<FxHashMap<Route, Link>>,
    /// Counts the requests for records that have found no connection.
    misses: AtomicU32,
    closing: CancellationToken,
}

type Route = (SocketAddr, Lane);

/// The connection for one route. It has no channel while it opens, and for a while after it has failed.
#[derive(Default)]
struct Link {
    channel: Option<Arc<Channel>>,
    was_used: bool,
}

impl Tcp {
    pub fn new(
        runtime: Arc<Runtime>,
        ip: IpAddr,
        listener: Option<std::net::TcpListener>,
        tls: Tls,
        busy_poll: Arc<BusyPoll>,
    ) -> io::Result<Self> {
        let listener = listener.map(|it| it.set_nonblocking(true).and_then(|()| TcpListener::from_std(it)));
        let (links, misses, closing) = Default::default();
        Ok(Self { runtime, ip, listener: Mutex::new(listener.transpose()?), tls, busy_poll, links, misses, closing })
    }

    pub fn serve(self: &Arc<Self>, inbox: Inbox) {
        if let Some(listener) = self.listener.lock().take() {
            self.spawn("net.accept_tcp", self.clone().accept(listener, inbox));
        }
    }

    pub fn close(&self) {
        self.closing.cancel();
    }

    /// Gives the channel to the peer if it is open, and otherwise starts opening it.
    pub fn channel(self: &Arc<Self>, peer: SocketAddr, lane: Lane) -> Option<Arc<Channel>> {
        let mut links = self.links.lock();
        if let Some(link) = links.get_mut(&(peer, lane)) {
            link.was_used = true;
            return link.channel.clone();
        }
        let is_due = lane == Lane::Bulk
            || links.len() < MAX_CONNECTIONS / 8
            || self.misses.fetch_add(1, Relaxed) % MISSES == MISSES - 1;
        if is_due && links.len() < MAX_CONNECTIONS {
            links.insert((peer, lane), Link::default());
            self.spawn("net.tcp_connection", self.clone().keep_link((peer, lane)));
        }
        None
    }

    fn spawn(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.jobs.spawn(name, self.closing.clone().run_until_cancelled_owned(work));
    }

    async fn keep_link(self: Arc<Self>, route: Route) {
        if let Err(error) = self.carry(route).await {
            tracing::info!(?route, %error, "TCP has failed, so QUIC takes its place for a while");
            self.links.lock().insert(route, Link::default());
            sleep(REST).await;
            self.links.lock().remove(&route);
        }
    }

    async fn carry(&self, route @ (peer, _): Route) -> io::Result<()> {
        let connect = async {
            let socket = if peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.bind((self.ip, 0).into())?;
            let (name, stream) = (SERVER_NAME.try_into().map_err(io::Error::other)?, socket.connect(peer).await?);
            let connector = TlsConnector::from(self.tls.client.clone());
            connector.connect_with(name, tuned(stream)?, |tls| tls.set_buffer_limit(Some(WRITE_BYTES))).await
        };
        let (channel, work) = Channel::open(timeout(CONNECT_TIMEOUT, connect).await??, self.busy_poll.clone());
        self.links.lock().insert(route, Link { channel: Some(channel), was_used: true });
        tokio::select! {
            ended = work => ended,
            () = self.remove_when_unused(route) => Ok(()),
        }
    }

    async fn remove_when_unused(&self, route: Route) {
        loop {
            sleep(UNUSED_AFTER).await;
            let mut links = self.links.lock();
            let is_in_use = |link: &mut Link| {
                std::mem::take(&mut link.was_used) || link.channel.iter().any(|it| Arc::strong_count(it) > 1)
            };
            if !links.get_mut(&route).is_some_and(is_in_use) {
                links.remove(&route);
                return;
            }
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, inbox: Inbox) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            match (listener.accept().await, places.clone().try_acquire_owned()) {
                (Ok((stream, peer)), Ok(place)) => {
                    self.spawn("net.tcp_connection", self.clone().answer(stream, peer, inbox.clone(), place))
                }
                (Ok(_refused), Err(_)) => {}
                (Err(_), _) => sleep(ACCEPT_RETRY).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, inbox: Inbox, _place: OwnedSemaphorePermit) {
        let accept = async {
            let acceptor = TlsAcceptor::from(self.tls.server.clone());
            let accepted = acceptor.accept_with(tuned(stream)?, |tls| tls.set_buffer_limit(Some(WRITE_BYTES)));
            timeout(CONNECT_TIMEOUT, accepted).await?
        };
        match accept.await {
            // The other end says so if this ends in a failure.
            Ok(stream) => _ = channel::answer(stream, inbox, &self.runtime.jobs, &self.busy_poll).await,
            Err(error) => tracing::info!(%peer, %error, "refused a connection"),
        }
    }
}

fn tuned(stream: TcpStream) -> io::Result<BufReader<TcpStream>> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEP_ALIVE)?;
    sockopt::set_tcp_keepintvl(&stream, KEEP_ALIVE)?;
    sockopt::set_tcp_user_timeout(&stream, SILENCE_MS)?;
    Ok(BufReader::with_capacity(READ_BYTES, stream))
}
