//! The pool's key, which is one self-signed certificate. Each end of a connection presents it and trusts nothing else.

use std::sync::Arc;

use anyhow::Result;
use ifs_proto::limits::PROTOCOL_VERSION;
use rustls::crypto::ring::{cipher_suite, kx_group};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

pub const SERVER_NAME: &str = "pool.ifs";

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

pub struct Tls {
    pub server: Arc<rustls::ServerConfig>,
    pub client: Arc<rustls::ClientConfig>,
}

impl Tls {
    pub fn new(key: &Key) -> Result<Self> {
        #[allow(
            deprecated,
            reason = "deprecated only for lacking post-quantum key exchange; ring is far lighter to build"
        )]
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
        Ok(Self { server: Arc::new(server), client: Arc::new(client) })
    }
}
