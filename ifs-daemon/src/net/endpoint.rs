//! The QUIC endpoint, and the settings of its connections.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::timeouts::{KEEP_ALIVE, SILENCE_MS};
use super::tls::{SERVER_NAME, Tls};

/// quinn sends ten packets at a time, and a batch over 64 KiB loses segmentation offload.
const MAX_PACKET_BYTES: u16 = 6500;
/// QUIC requires every path to carry packets of this size.
const MIN_PACKET_BYTES: u16 = 1200;
/// A packet that only acknowledges costs as much as a message, so one is sent for this many and one more.
const PACKETS_UNACKNOWLEDGED: u32 = 9;
/// The kernel grants less where the site allows less.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;

pub struct Endpoint {
    pub quic: quinn::Endpoint,
    server: quinn::ServerConfig,
    client: quinn::ClientConfig,
}

impl Endpoint {
    pub fn new(socket: UdpSocket, tls: &Tls) -> Result<Self> {
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        let server = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls.server.clone())?));
        let client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls.client.clone())?));
        let mut config = quinn::EndpointConfig::default();
        config.max_udp_payload_size(MAX_PACKET_BYTES)?;
        let quic = quinn::Endpoint::new(config, Some(server.clone()), socket, Arc::new(quinn::TokioRuntime))?;
        Ok(Self { quic, server, client })
    }

    pub fn connect(&self, peer: SocketAddr) -> Result<quinn::Connecting, quinn::ConnectError> {
        let mut client = self.client.clone();
        client.transport_config(transport(peer));
        self.quic.connect_with(client, peer, SERVER_NAME)
    }

    pub async fn accept(&self, incoming: quinn::Incoming) -> Result<quinn::Connection, quinn::ConnectionError> {
        let mut server = self.server.clone();
        server.transport_config(transport(incoming.remote_address()));
        incoming.accept_with(Arc::new(server))?.await
    }
}

/// Returns the largest payload that the kernel's route to `peer` takes. Asking sends no packet.
fn route_payload(peer: SocketAddr) -> std::io::Result<u32> {
    let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::connect(&socket, &peer)?;
    let (mtu, header_bytes) = if peer.is_ipv4() { (ip_mtu(socket)?, 28) } else { (ipv6_mtu(socket)?, 48) };
    Ok(mtu.saturating_sub(header_bytes))
}

fn transport(peer: SocketAddr) -> Arc<quinn::TransportConfig> {
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PACKET_BYTES).black_hole_cooldown(Duration::from_secs(2));
    if let Ok(payload) = route_payload(peer) {
        // The route's size is tried at once. A search for it would take eight probes, each costly to parse.
        let bytes = payload.clamp(MIN_PACKET_BYTES.into(), MAX_PACKET_BYTES.into()) as u16;
        discovery.upper_bound(bytes).minimum_change((bytes - MIN_PACKET_BYTES) / 2 + 1);
    }
    let mut acknowledging = quinn::AckFrequencyConfig::default();
    acknowledging.ack_eliciting_threshold(PACKETS_UNACKNOWLEDGED.into());
    let mut transport = quinn::TransportConfig::default();
    transport
        .ack_frequency_config(Some(acknowledging))
        .mtu_discovery_config(Some(discovery))
        .initial_rtt(Duration::from_millis(10))
        .max_idle_timeout(Some(quinn::VarInt::from_u32(SILENCE_MS).into()))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_concurrent_bidi_streams(512u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .stream_receive_window((8u32 << 20).into())
        .send_window(32 << 20)
        .datagram_receive_buffer_size(None)
        // Chunks should arrive one after another, so that the first can be relayed while the next is on its way.
        .send_fairness(false);
    Arc::new(transport)
}
