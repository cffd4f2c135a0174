//! The QUIC endpoint. The pool's key is one self-signed certificate: each end presents it and trusts nothing else.

use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ifs_proto::limits::PROTOCOL_VERSION;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::crypto::ring::cipher_suite;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

pub const SERVER_NAME: &str = "pool.ifs";
/// quinn sends ten packets at a time, and a batch over 64 KiB loses segmentation offload.
const MAX_PACKET_BYTES: u16 = 6500;
/// The kernel grants less where the site allows less.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub struct Key {
    certificate: Vec<u8>,
    secret: Vec<u8>,
}

impl Key {
    pub fn generate() -> Result<Self> {
        let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
        Ok(Self { certificate: made.cert.der().to_vec(), secret: made.signing_key.serialize_der() })
    }
}

pub fn bind(ip: IpAddr, key: &Key) -> Result<quinn::Endpoint> {
    let socket = UdpSocket::bind((ip, 0)).with_context(|| format!("cannot listen on {ip}"))?;
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
    let (mut server, mut client) = tls(key).context("the pool's key is damaged")?;
    let transport = Arc::new(transport()?);
    server.transport_config(transport.clone());
    client.transport_config(transport);
    let mut config = quinn::EndpointConfig::default();
    config.max_udp_payload_size(MAX_PACKET_BYTES)?;
    let mut endpoint = quinn::Endpoint::new(config, Some(server), socket, Arc::new(quinn::TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

fn tls(key: &Key) -> Result<(quinn::ServerConfig, quinn::ClientConfig)> {
    #[allow(deprecated, reason = "deprecated only for lacking post-quantum key exchange; ring is far lighter to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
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

fn transport() -> Result<quinn::TransportConfig> {
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PACKET_BYTES).black_hole_cooldown(Duration::from_secs(2));
    let mut transport = quinn::TransportConfig::default();
    transport
        .mtu_discovery_config(Some(discovery))
        .initial_rtt(Duration::from_millis(10))
        .max_idle_timeout(Some(Duration::from_secs(10).try_into()?))
        .keep_alive_interval(Some(Duration::from_secs(3)))
        .max_concurrent_bidi_streams(512u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .stream_receive_window((8u32 << 20).into())
        .send_window(32 << 20)
        .datagram_receive_buffer_size(None)
        // Chunks should arrive one after another, so that the first can be relayed while the next is on its way.
        .send_fairness(false);
    Ok(transport)
}
