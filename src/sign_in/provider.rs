//! Fetches the provider's keys, by OpenID Connect Discovery.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::redirect::Policy;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shard::api::error::quote;
use url::Url;

use crate::config::{SignInConfig, is_on_loopback};
use crate::process::tls;

/// For both documents together.
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_KEYS: usize = 256;

pub struct Provider {
    issuer: String,
    /// Only tests and a proxy on this host do without TLS.
    is_local: bool,
    http: reqwest::Client,
}

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: String,
}

#[derive(Deserialize)]
struct Jwks {
    keys: Vec<Value>,
}

impl Provider {
    pub fn new(config: &SignInConfig) -> Result<Self> {
        tls::choose_provider();
        let is_local = is_on_loopback(&config.issuer.parse()?);
        let mut builder = reqwest::Client::builder().redirect(Policy::none()).pool_max_idle_per_host(0);
        builder = builder.user_agent(concat!("expediter/", env!("CARGO_PKG_VERSION")));
        if is_local {
            builder = builder.no_proxy().tls_certs_only([]);
        } else {
            let tls = tls::toward_replicas(config.ca_file.as_deref())?;
            builder = builder.tls_backend_preconfigured(rustls::ClientConfig::clone(&tls));
        }
        Ok(Self { issuer: config.issuer.clone(), is_local, http: builder.build()? })
    }

    pub async fn fetch_keys(&self) -> Result<Vec<Value>> {
        let fetched = tokio::time::timeout(FETCH_TIMEOUT, self.discover_keys()).await;
        fetched.map_err(|_| anyhow!("{} has not answered within {FETCH_TIMEOUT:?}", self.issuer))?
    }

    async fn discover_keys(&self) -> Result<Vec<Value>> {
        let address = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        let Discovery { issuer, jwks_uri } = self.get(address.parse()?).await?;
        // Discovery §4.3.
        ensure!(issuer == self.issuer, "the provider calls itself {}, and not `{}`", quote(&issuer), self.issuer);
        let is_safe = |url: &Url| if self.is_local { is_on_loopback(url) } else { url.scheme() == "https" };
        let Some(address) = jwks_uri.parse().ok().filter(is_safe) else {
            let expected = if self.is_local { "on loopback" } else { "https://" };
            return Err(anyhow!("the provider's jwks_uri {} is not {expected}, as its issuer is", quote(&jwks_uri)));
        };
        let Jwks { keys } = self.get(address).await?;
        ensure!(keys.len() <= MAX_KEYS, "the provider has more than {MAX_KEYS} keys");
        Ok(keys)
    }

    async fn get<T: DeserializeOwned>(&self, address: Url) -> Result<T> {
        let read = async {
            let request = self.http.get(address.clone()).header("accept", "application/json");
            let mut reply = request.send().await.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?;
            ensure!(reply.status() == 200, "it answered {}", reply.status());
            let mut body = Vec::new();
            while let Some(piece) = reply.chunk().await? {
                ensure!(body.len() + piece.len() <= MAX_DOCUMENT_BYTES, "it is over {MAX_DOCUMENT_BYTES} bytes");
                body.extend_from_slice(&piece);
            }
            Ok(serde_json::from_slice(&body)?)
        };
        read.await.with_context(|| format!("cannot read {address}"))
    }
}
