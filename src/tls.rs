//! TLS set-up.

/// Makes ring the process's cryptography. It builds with nothing but a C compiler.
pub fn choose_provider() {
    // This fails only if the process has chosen already.
    #[allow(deprecated, reason = "rustls deprecates ring for its lack of post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
