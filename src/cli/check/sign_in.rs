//! Whether the provider of `[sign_in]` gives keys that tokens can be checked with.

use super::Findings;
use crate::config::{Config, SignInConfig};
use crate::sign_in::{Provider, SigningKeys};

pub fn check_file(config: &Config, findings: &mut Findings) {
    let Some(settings) = &config.sign_in else { return };
    if let Err(error) = Provider::new(settings) {
        findings.problem(format_args!("[sign_in]: {error:#}"), "point `ca_file` at the authority's PEM certificate");
    }
    if config.server.state.is_none() {
        let what = "after a restart while the provider of [sign_in] is down, no token would work";
        findings.warning(what, "set `state` in [server], where its keys are then kept");
    }
}

pub async fn check_provider(settings: &SignInConfig) -> Findings {
    let mut findings = Findings::default();
    let fetch = async { Provider::new(settings)?.fetch_keys().await };
    match fetch.await.map(|jwks| SigningKeys::new(&jwks).count()) {
        Ok(0) => findings.problem(
            "it has no signing key that can be used",
            "have it sign with RSA of 2,048 bits or more, P-256, P-384 or Ed25519",
        ),
        Ok(count) => findings.fine(format_args!("signing keys: {count}")),
        Err(error) => findings.problem(
            format_args!("{error:#}"),
            "spell `issuer` exactly as a token's `iss`, and for a private authority set `ca_file`",
        ),
    }
    findings
}
