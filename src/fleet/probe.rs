//! The HTTP requests that the poller makes to a replica.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;

use super::scrape::{self, Scrape};
use crate::config::ReplicaUrl;

/// A real metrics page is 62 kB for each engine.
const MAX_PAGE_BYTES: usize = 16 << 20;
/// vLLM closes an idle connection after five seconds.
const MAX_IDLE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Prober {
    http: reqwest::Client,
    url: ReplicaUrl,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot connect: {0}")]
    Unreachable(String),
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    #[error("status {0}")]
    Status(u16),
    #[error("{0}")]
    Invalid(String),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ModelCard {
    pub id: String,
    /// The hub id or path that the weights came from.
    pub root: Option<String>,
    /// The base model, if this is an adapter.
    pub parent: Option<String>,
    pub max_model_len: Option<u32>,
}

/// Shards connect directly, so the poller too must ignore any proxy in the environment.
pub fn client() -> reqwest::Result<reqwest::Client> {
    crate::tls::choose_provider();
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    builder.pool_idle_timeout(MAX_IDLE).tls_certs_only([]).build()
}

impl Prober {
    pub fn new(http: reqwest::Client, url: ReplicaUrl, timeout: Duration) -> Self {
        Self { http, url, timeout }
    }

    /// Gives the address that answered, which is the one that shards should use.
    pub async fn health(&self) -> Result<SocketAddr, ProbeError> {
        self.get("/health").await?.0.ok_or_else(|| ProbeError::Invalid("its address is unknown".to_owned()))
    }

    pub async fn metrics(&self) -> Result<Scrape, ProbeError> {
        Ok(scrape::parse(&String::from_utf8_lossy(&self.get("/metrics").await?.1)))
    }

    pub async fn models(&self) -> Result<Vec<ModelCard>, ProbeError> {
        #[derive(Deserialize)]
        struct List {
            data: Vec<ModelCard>,
        }
        let list = serde_json::from_slice::<List>(&self.get("/v1/models").await?.1);
        list.map(|list| list.data).map_err(|error| ProbeError::Invalid(format!("not a list of models: {error}")))
    }

    async fn get(&self, path: &str) -> Result<(Option<SocketAddr>, Vec<u8>), ProbeError> {
        let request = self.http.get(format!("{}{path}", self.url)).timeout(self.timeout);
        let mut response = request.send().await.map_err(|error| self.explain(error))?;
        if !response.status().is_success() {
            return Err(ProbeError::Status(response.status().as_u16()));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.explain(error))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_PAGE_BYTES {
                return Err(ProbeError::Invalid("the page is larger than 16 MiB".to_owned()));
            }
        }
        Ok((response.remote_addr(), body))
    }

    fn explain(&self, error: reqwest::Error) -> ProbeError {
        let (is_timeout, is_connect) = (error.is_timeout(), error.is_connect());
        let cause = anyhow::Error::from(error).root_cause().to_string();
        match (is_timeout, is_connect) {
            (true, _) => ProbeError::TimedOut(self.timeout),
            (_, true) => ProbeError::Unreachable(cause),
            _ => ProbeError::Invalid(cause),
        }
    }
}
