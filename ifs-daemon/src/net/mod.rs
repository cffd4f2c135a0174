//! Requests between daemons: their encoding, and the handler for each kind.
//!
//! A frame is a header, a message, and then raw bulk bytes, which do not pass through the codec.

mod busy_poll;
mod channel;
mod clock;
mod endpoint;
mod ports;
mod quic;
mod sockets;
mod tcp;
mod timeouts;
mod tls;
mod transport;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_proto::messages::{Header, Rpc};
use ifs_proto::{Epoch, Error, NodeId, Result, codec};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::runtime::Runtime;
pub use clock::Clock;
pub use ports::bind_udp;
pub use sockets::Sockets;
pub use tls::Key;
pub use transport::{Answering, Frame, Inbox, Transport};

type Handler = Arc<dyn Fn(Arc<Net>, Header, Bytes) -> BoxFuture<'static, Frame> + Send + Sync>;

pub struct Net {
    pub runtime: Arc<Runtime>,
    pub address: SocketAddr,
    pub clock: Clock,
    transport: Arc<dyn Transport>,
    identity: Mutex<(NodeId, Epoch)>,
    handlers: RwLock<FxHashMap<u32, (Handler, bool)>>,
}

impl Net {
    pub fn start(runtime: Arc<Runtime>, transport: Arc<dyn Transport>) -> Arc<Self> {
        let (address, clock, (identity, handlers)) =
            (transport.address(), Clock::new(runtime.clone()), Default::default());
        let net = Arc::new(Self { runtime, address, clock, transport, identity, handlers });
        let this = Arc::downgrade(&net);
        let gone = || Answering { reply: std::future::pending().boxed(), cancellable: true };
        net.transport.clone().serve(Arc::new(move |frame| this.upgrade().map_or_else(gone, |net| net.dispatch(frame))));
        net
    }

    /// Sets the node id and epoch that this node's messages carry.
    pub fn identify(&self, node: NodeId, epoch: Epoch) {
        *self.identity.lock() = (node, epoch);
    }

    /// Closes every connection. It also drops the handlers, whose references would keep the layers above alive.
    pub fn close(&self) {
        self.transport.close();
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
            let Answering { reply, cancellable } = self.dispatch(frame.concat().into());
            let frame = if cancellable { reply.await } else { self.runtime.jobs.spawn("net.answer", reply).await? };
            frame.concat().into()
        } else {
            self.transport.clone().exchange(to, frame, R::LANE).await?
        };
        let (_, body) = self.open(reply)?;
        let (outcome, used) = codec::decode_prefix::<Result<R::Reply>>(&body)?;
        Ok((outcome?, body.slice(used..)))
    }

    fn frame(&self, kind: u32, message: &impl Serialize, bulk: Bytes) -> Result<Frame> {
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
        Ok((header, frame.slice(used..)))
    }

    fn dispatch(self: &Arc<Self>, frame: Bytes) -> Answering {
        let found = self.open(frame).and_then(|(header, body)| {
            // A daemon that is starting or stopping has no handlers.
            let (handler, cancellable) = self.handlers.read().get(&header.kind).cloned().ok_or(Error::Unreachable)?;
            Ok(Answering { reply: handler(self.clone(), header, body), cancellable })
        });
        found.unwrap_or_else(|error| Answering {
            reply: std::future::ready(self.refusal(error)).boxed(),
            cancellable: true,
        })
    }
}
