//! What carries frames between daemons: real sockets, or a simulator's network.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ifs_proto::Result;
use ifs_proto::messages::Lane;

/// The header with the message, and the bulk bytes. They arrive joined.
pub type Frame = [Bytes; 2];

/// Takes a request that has arrived.
pub type Inbox = Arc<dyn Fn(Bytes) -> Answering + Send + Sync>;

pub struct Answering {
    pub reply: BoxFuture<'static, Frame>,
    /// Whether the work may be dropped when the sender gives up.
    pub cancellable: bool,
}

pub trait Transport: Send + Sync {
    fn address(&self) -> SocketAddr;
    /// Starts passing requests to `inbox`.
    fn serve(self: Arc<Self>, inbox: Inbox);
    /// Sends a request, and gives its reply. After `Unreachable`, it may or may not have been handled.
    fn exchange(self: Arc<Self>, to: SocketAddr, frame: Frame, lane: Lane) -> BoxFuture<'static, Result<Bytes>>;
    fn close(&self);
}
