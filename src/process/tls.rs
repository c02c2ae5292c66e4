//! TLS set-up: toward clients, and toward replicas.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_platform_verifier::ConfigVerifierExt;

use crate::config::{TlsConfig, read_text};

/// Makes ring the process's cryptography, since ring builds with nothing but a C compiler.
pub fn choose_provider() {
    // This fails only if the process has chosen already.
    let _ = provider().install_default();
}

#[allow(deprecated, reason = "rustls deprecates ring for its lack of post-quantum key exchange")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn toward_clients(TlsConfig { cert_file, key_file }: &TlsConfig) -> Result<Arc<ServerConfig>> {
    let key = PrivateKeyDer::from_pem_slice(read_text(key_file)?.as_bytes())
        .ok()
        .with_context(|| format!("{} holds no unencrypted private key in PEM form", key_file.display()))?;
    let builder = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    let mut config = builder
        .with_no_client_auth()
        .with_single_cert(certificates(cert_file)?, key)
        .with_context(|| format!("{} does not go with {}", key_file.display(), cert_file.display()))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    Ok(Arc::new(config))
}

/// Trusts only the authorities in `ca_file`, or without one, the system's.
pub fn toward_replicas(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>> {
    choose_provider();
    let Some(path) = ca_file else {
        return ClientConfig::with_platform_verifier().map(Arc::new).context("cannot read the system's certificates");
    };
    let mut roots = RootCertStore::empty();
    for root in certificates(path)? {
        roots.add(root).with_context(|| path.display().to_string())?;
    }
    let builder = ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_text(path)?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let certificates = certificates.unwrap_or_default();
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM form", path.display());
    Ok(certificates)
}
