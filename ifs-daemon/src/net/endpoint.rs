//! The QUIC endpoint. The pool's key is one self-signed certificate: each end presents it and trusts nothing else.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ifs_proto::limits::PROTOCOL_VERSION;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustls::crypto::ring::{cipher_suite, kx_group};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

const SERVER_NAME: &str = "pool.ifs";
/// quinn sends ten packets at a time, and a batch over 64 KiB loses segmentation offload.
const MAX_PACKET_BYTES: u16 = 6500;
/// QUIC requires every path to carry packets of this size.
const MIN_PACKET_BYTES: u16 = 1200;
const IDLE_TIMEOUT_MS: u32 = 10_000;
/// The kernel grants less where the site allows less.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub struct Key {
    certificate: Vec<u8>,
    secret: Vec<u8>,
}

impl Key {
    pub fn generate() -> Result<Self> {
        // Connections open on demand, and a handshake with the default curve, P-384, costs as much as moving a megabyte.
        let secret = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
        let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&secret)?;
        Ok(Self { certificate: certificate.der().to_vec(), secret: secret.serialize_der() })
    }
}

pub struct Endpoint {
    pub quic: quinn::Endpoint,
    server: quinn::ServerConfig,
    client: quinn::ClientConfig,
}

impl Endpoint {
    pub fn new(socket: UdpSocket, key: &Key) -> Result<Self> {
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        let (server, client) = tls(key).context("the pool's key is damaged")?;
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

fn tls(key: &Key) -> Result<(quinn::ServerConfig, quinn::ClientConfig)> {
    #[allow(deprecated, reason = "deprecated only for lacking post-quantum key exchange; ring is far lighter to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    provider.kx_groups = vec![kx_group::X25519];
    let provider = Arc::new(provider);
    let chain = vec![CertificateDer::from(key.certificate.clone())];
    let secret = || PrivatePkcs8KeyDer::from(key.secret.clone()).into();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(chain[0].clone())?;
    let roots = Arc::new(roots);
    let verifier =
        rustls::server::WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain.clone(), secret())?;
    let mut client = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, secret())?;
    server.alpn_protocols = vec![format!("ifs/{PROTOCOL_VERSION}").into_bytes()];
    client.alpn_protocols = server.alpn_protocols.clone();
    Ok((
        quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?)),
        quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?)),
    ))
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
    let mut transport = quinn::TransportConfig::default();
    transport
        .mtu_discovery_config(Some(discovery))
        .initial_rtt(Duration::from_millis(10))
        .max_idle_timeout(Some(quinn::VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
        .keep_alive_interval(Some(Duration::from_secs(3)))
        .max_concurrent_bidi_streams(512u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .stream_receive_window((8u32 << 20).into())
        .send_window(32 << 20)
        .datagram_receive_buffer_size(None)
        // Chunks should arrive one after another, so that the first can be relayed while the next is on its way.
        .send_fairness(false);
    Arc::new(transport)
}
