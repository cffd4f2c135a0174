//! Requests between daemons. Each takes one QUIC stream, on a connection that opens on demand and closes when unused.
//!
//! A frame is a header, a message, and then raw bulk bytes, which do not pass through the codec.

mod busy_poll;
mod clock;
mod endpoint;
mod ports;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_proto::limits::MAX_MESSAGE_BYTES;
use ifs_proto::messages::{Header, Rpc};
use ifs_proto::{Epoch, Error, NodeId, Result, codec};
use parking_lot::{Mutex, RwLock};
use quinn::{Connection, ConnectionError, RecvStream, SendStream};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::runtime::Runtime;
use crate::runtime::clock::{sleep, timeout};
use busy_poll::BusyPoll;
pub use clock::Clock;
use endpoint::Endpoint;
pub use endpoint::Key;
pub use ports::bind_udp;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const BULK_BYTES: usize = 64 << 10;
const UNUSED_AFTER: Duration = Duration::from_secs(15);
/// TLS alerts travel as QUIC errors from 0x100 up; this one says that no protocol is shared.
const WRONG_PROTOCOL: u64 = 0x100 + 120;

type Frame = [Bytes; 2];
type Handler = Arc<dyn Fn(Arc<Net>, Header, Bytes) -> BoxFuture<'static, Frame> + Send + Sync>;

pub struct Net {
    pub runtime: Arc<Runtime>,
    pub address: SocketAddr,
    pub clock: Clock,
    endpoint: Endpoint,
    busy_poll: Arc<BusyPoll>,
    identity: Mutex<(NodeId, Epoch)>,
    links: Mutex<FxHashMap<SocketAddr, Arc<Link>>>,
    handlers: RwLock<FxHashMap<u32, (Handler, bool)>>,
}

/// The connection to one peer. It counts as in use while anyone holds a reference to this.
#[derive(Default)]
struct Link {
    connection: tokio::sync::Mutex<Option<Connection>>,
    used: AtomicBool,
}

impl Net {
    pub fn bind(
        runtime: Arc<Runtime>,
        ip: IpAddr,
        ports: Option<&RangeInclusive<u16>>,
        key: &Key,
    ) -> anyhow::Result<Arc<Self>> {
        let socket = bind_udp(ip, ports, runtime.random().usize(..))?;
        let endpoint = Endpoint::new(socket, key)?;
        let net = Arc::new(Self {
            address: endpoint.quic.local_addr()?,
            clock: Clock::new(runtime.clone()),
            endpoint,
            busy_poll: BusyPoll::start(&runtime),
            identity: Mutex::default(),
            links: Mutex::default(),
            handlers: RwLock::default(),
            runtime,
        });
        net.runtime.jobs.spawn("net.accept", net.clone().accept());
        net.runtime.jobs.spawn("net.close_unused", net.clone().close_unused());
        Ok(net)
    }

    /// Sets the node id and epoch that this node's messages carry.
    pub fn identify(&self, node: NodeId, epoch: Epoch) {
        *self.identity.lock() = (node, epoch);
    }

    /// Closes every connection. It also drops the handlers, whose references would keep the layers above alive.
    pub fn close(&self) {
        self.endpoint.quic.close(0u32.into(), b"");
        self.handlers.write().clear();
    }

    /// Registers the one handler for requests of type `R`.
    pub fn on<R: Rpc, F>(&self, handle: impl Fn(Header, R, Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<(R::Reply, Bytes)>> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |net, header, body| {
            let work = codec::decode_prefix(&body).map(|(request, used)| handle(header, request, body.slice(used..)));
            async move {
                let outcome = async { work?.await }.await;
                let framed = outcome.and_then(|(reply, bulk)| net.frame(0, &Ok::<_, Error>(reply), bulk));
                framed.unwrap_or_else(|error| net.refusal(error))
            }
            .boxed()
        });
        let earlier = self.handlers.write().insert(R::KIND, (handler, R::CANCELLABLE));
        assert!(earlier.is_none(), "two handlers for {}", std::any::type_name::<R>());
    }

    /// Sends a request once, and waits for its reply. After `Unreachable`, it may or may not have been handled.
    pub async fn exchange<R: Rpc>(
        self: &Arc<Self>,
        to: SocketAddr,
        request: &R,
        bulk: Bytes,
    ) -> Result<(R::Reply, Bytes)> {
        let frame = self.frame(R::KIND, request, bulk)?;
        let reply = if to == self.address {
            let (work, cancellable) = self.dispatch(frame.concat().into());
            let frame = if cancellable { work.await } else { self.runtime.jobs.spawn("net.answer", work).await? };
            frame.concat().into()
        } else {
            let link = self.link(to);
            let (mut send, mut receive) = self.connect(&link, to).await?.open_bi().await.map_err(lost)?;
            write(&mut send, frame).await.ok_or(Error::Unreachable)?;
            read(&mut receive).await.ok_or(Error::Unreachable)?
        };
        let (_, body) = self.open(reply)?;
        let (outcome, used) = codec::decode_prefix::<Result<R::Reply>>(&body)?;
        Ok((outcome?, body.slice(used..)))
    }

    fn frame(&self, kind: u32, message: &impl Serialize, bulk: Bytes) -> Result<Frame> {
        self.busy_poll.note(bulk.len() > BULK_BYTES);
        let (from, epoch) = *self.identity.lock();
        let mut head = Vec::with_capacity(256);
        codec::encode_into(&(Header { kind, from, epoch, clock: self.clock.now() }, message), &mut head)?;
        Ok([head.into(), bulk])
    }

    fn refusal(&self, error: Error) -> Frame {
        self.frame(0, &Err::<(), _>(error), Bytes::new()).unwrap_or_default()
    }

    fn open(&self, frame: Bytes) -> Result<(Header, Bytes)> {
        let (header, used) = codec::decode_prefix::<Header>(&frame)?;
        self.clock.observe(header.clock);
        self.busy_poll.note(frame.len() > BULK_BYTES);
        Ok((header, frame.slice(used..)))
    }

    fn dispatch(self: &Arc<Self>, frame: Bytes) -> (BoxFuture<'static, Frame>, bool) {
        let found = self.open(frame).and_then(|(header, body)| {
            // A daemon that is starting or stopping has no handlers.
            let (handler, cancellable) = self.handlers.read().get(&header.kind).cloned().ok_or(Error::Unreachable)?;
            Ok((handler(self.clone(), header, body), cancellable))
        });
        found.unwrap_or_else(|error| (std::future::ready(self.refusal(error)).boxed(), true))
    }

    fn link(&self, peer: SocketAddr) -> Arc<Link> {
        let link = self.links.lock().entry(peer).or_default().clone();
        link.used.store(true, Relaxed);
        link
    }

    async fn connect(self: &Arc<Self>, link: &Link, to: SocketAddr) -> Result<Connection> {
        let attempt = async {
            let mut current = link.connection.lock().await;
            if let Some(connection) = current.as_ref().filter(|connection| connection.close_reason().is_none()) {
                return Ok(connection.clone());
            }
            let connecting = self.endpoint.connect(to).map_err(|_| Error::Unreachable)?;
            let connection = connecting.await.map_err(lost)?;
            self.listen(connection.clone());
            Ok(current.insert(connection).clone())
        };
        timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or(Err(Error::Unreachable))
    }

    async fn accept(self: Arc<Self>) {
        while let Some(incoming) = self.endpoint.quic.accept().await {
            let net = self.clone();
            self.runtime.jobs.spawn("net.handshake", async move {
                let peer = incoming.remote_address();
                match net.endpoint.accept(incoming).await {
                    Ok(connection) => {
                        // The newest connection is the likeliest to be alive, so requests to the peer use it too.
                        if let Ok(mut current) = net.link(peer).connection.try_lock() {
                            *current = Some(connection.clone());
                        }
                        net.listen(connection);
                    }
                    Err(error) => tracing::info!(%peer, %error, "refused a connection"),
                }
            });
        }
    }

    fn listen(self: &Arc<Self>, connection: Connection) {
        let net = self.clone();
        self.runtime.jobs.spawn("net.connection", async move {
            loop {
                match timeout(4 * UNUSED_AFTER, connection.accept_bi()).await {
                    Ok(Ok((send, receive))) => {
                        let link = net.link(connection.remote_address());
                        net.runtime.jobs.spawn("net.answer", net.clone().answer(link, send, receive));
                    }
                    Err(_) if net.links.lock().contains_key(&connection.remote_address()) => {}
                    _ => return connection.close(0u32.into(), b""),
                }
            }
        });
    }

    async fn answer(self: Arc<Self>, _link: Arc<Link>, mut send: SendStream, mut receive: RecvStream) -> Option<()> {
        let (work, cancellable) = self.dispatch(read(&mut receive).await?);
        let frame = tokio::select! {
            biased;
            frame = work => frame,
            _ = async { send.stopped().await }, if cancellable => return None,
        };
        write(&mut send, frame).await
    }

    async fn close_unused(self: Arc<Self>) {
        loop {
            sleep(UNUSED_AFTER).await;
            self.links.lock().retain(|_, link| {
                let in_use = link.used.swap(false, Relaxed) || Arc::strong_count(link) > 1;
                if !in_use && let Some(connection) = link.connection.try_lock().ok().and_then(|mut slot| slot.take()) {
                    connection.close(0u32.into(), b"");
                }
                in_use
            });
        }
    }
}

async fn write(send: &mut SendStream, mut frame: Frame) -> Option<()> {
    if !frame[1].is_empty() {
        // File data gives way to the small messages that a file call or a lease waits for.
        send.set_priority(-1).ok()?;
    }
    send.write_all_chunks(&mut frame).await.ok()?;
    send.finish().ok()
}

async fn read(receive: &mut RecvStream) -> Option<Bytes> {
    receive.read_to_end(MAX_MESSAGE_BYTES).await.ok().map(Bytes::from)
}

fn lost(error: ConnectionError) -> Error {
    let code = match error {
        ConnectionError::TransportError(error) => u64::from(error.code),
        ConnectionError::ConnectionClosed(close) => u64::from(close.error_code),
        _ => 0,
    };
    match code {
        WRONG_PROTOCOL => Error::failed("the peer speaks another protocol version"),
        0x100..0x200 => Error::failed("the peer has another key"),
        _ => Error::Unreachable,
    }
}
