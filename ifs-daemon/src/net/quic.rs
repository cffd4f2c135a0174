//! Carries each request on one QUIC stream, over a connection that opens on demand and closes when unused.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use ifs_proto::limits::MAX_MESSAGE_BYTES;
use ifs_proto::{Error, Result};
use parking_lot::Mutex;
use quinn::{Connection, ConnectionError, RecvStream, SendStream};
use rustc_hash::FxHashMap;

use super::busy_poll::BusyPoll;
use super::endpoint::Endpoint;
use super::timeouts::{CONNECT_TIMEOUT, UNUSED_AFTER};
use super::tls::Tls;
use super::transport::{Answering, Frame, Inbox};
use crate::runtime::Runtime;
use crate::runtime::clock::{sleep, timeout};

/// TLS alerts travel as QUIC errors from 0x100 up; this one says that no protocol is shared.
const WRONG_PROTOCOL: u64 = 0x100 + 120;

pub struct Quic {
    runtime: Arc<Runtime>,
    endpoint: Endpoint,
    busy_poll: Arc<BusyPoll>,
    links: Mutex<FxHashMap<SocketAddr, Arc<Link>>>,
    inbox: std::sync::OnceLock<Inbox>,
}

/// The connection to one peer. It counts as in use while anyone holds a reference to this.
#[derive(Default)]
struct Link {
    connection: tokio::sync::Mutex<Option<Connection>>,
    used: AtomicBool,
}

impl Quic {
    pub fn new(runtime: Arc<Runtime>, socket: UdpSocket, tls: &Tls, busy_poll: Arc<BusyPoll>) -> anyhow::Result<Self> {
        let (links, inbox) = Default::default();
        Ok(Self { runtime, endpoint: Endpoint::new(socket, tls)?, busy_poll, links, inbox })
    }

    pub fn serve(self: &Arc<Self>, inbox: Inbox) {
        self.inbox.get_or_init(|| inbox);
        self.runtime.jobs.spawn("net.accept", self.clone().accept());
        self.runtime.jobs.spawn("net.close_unused", self.clone().close_unused());
    }

    pub async fn exchange(self: Arc<Self>, to: SocketAddr, frame: Frame) -> Result<Bytes> {
        let link = self.link(to);
        let (mut send, mut receive) = self.connect(&link, to).await?.open_bi().await.map_err(lost)?;
        self.write(&mut send, frame).await.ok_or(Error::Unreachable)?;
        self.read(&mut receive).await.ok_or(Error::Unreachable)
    }

    pub fn close(&self) {
        self.endpoint.quic.close(0u32.into(), b"");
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
        let Answering { reply, cancellable } = self.inbox.get()?(self.read(&mut receive).await?);
        let frame = tokio::select! {
            biased;
            frame = reply => frame,
            _ = async { send.stopped().await }, if cancellable => return None,
        };
        self.write(&mut send, frame).await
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

    async fn write(&self, send: &mut SendStream, mut frame: Frame) -> Option<()> {
        self.busy_poll.note(frame[1].len());
        if !frame[1].is_empty() {
            // File data gives way to the small messages that a file call or a lease waits for.
            send.set_priority(-1).ok()?;
        }
        send.write_all_chunks(&mut frame).await.ok()?;
        send.finish().ok()
    }

    async fn read(&self, receive: &mut RecvStream) -> Option<Bytes> {
        let frame = receive.read_to_end(MAX_MESSAGE_BYTES).await.ok()?;
        self.busy_poll.note(frame.len());
        Some(frame.into())
    }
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
