//! The real transport. What file calls wait for goes over TCP wherever that connects, and everything else over QUIC.
//!
//! QUIC reaches any number of peers through one socket. But it takes more processor time than TCP with TLS for a message,
//! and several times as much for file data on frames of 1,500 bytes.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ifs_proto::Result;
use ifs_proto::messages::Lane;

use super::busy_poll::BusyPoll;
use super::ports::bind_both;
use super::quic::Quic;
use super::tcp::Tcp;
use super::tls::{Key, Tls};
use super::transport::{Frame, Inbox, Transport};
use crate::runtime::Runtime;

pub struct Sockets {
    address: SocketAddr,
    quic: Arc<Quic>,
    tcp: Arc<Tcp>,
}

impl Sockets {
    pub fn bind(
        runtime: Arc<Runtime>,
        ip: IpAddr,
        ports: Option<&RangeInclusive<u16>>,
        key: &Key,
    ) -> anyhow::Result<Self> {
        let tls = Tls::new(key).context("the pool's key is damaged")?;
        let (udp, listener) = bind_both(ip, ports, runtime.random().usize(..))?;
        let (address, busy_poll) = (udp.local_addr()?, BusyPoll::start(&runtime));
        let quic = Quic::new(runtime.clone(), udp, &tls, busy_poll.clone())?;
        let tcp = Tcp::new(runtime, ip, listener, tls, busy_poll)?;
        Ok(Self { address, quic: Arc::new(quic), tcp: Arc::new(tcp) })
    }
}

impl Transport for Sockets {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn serve(self: Arc<Self>, inbox: Inbox) {
        self.quic.serve(inbox.clone());
        self.tcp.serve(inbox);
    }

    fn exchange(self: Arc<Self>, to: SocketAddr, frame: Frame, lane: Lane) -> BoxFuture<'static, Result<Bytes>> {
        match (lane != Lane::General).then(|| self.tcp.channel(to, lane)).flatten() {
            Some(channel) => channel.exchange(frame).boxed(),
            None => self.quic.clone().exchange(to, frame).boxed(),
        }
    }

    fn close(&self) {
        self.quic.close();
        self.tcp.close();
    }
}
