//! The HTTP requests that the poller makes to a replica.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use reqwest::RequestBuilder;
use scheduler::adapters::Source;
use serde::Deserialize;
use serde_json::{Value, json};
use shard::api::error::{ApiError, quote};
use shard::vllm::{MAX_IDLE, path};

use super::scrape::{self, MetricsPage};
use crate::config::{PoolConfig, ReplicaUrl, Secret};

/// A real metrics page is 62 kB for each engine.
const MAX_PAGE_BYTES: usize = 16 << 20;
/// Weights may come over the network.
const ADAPTER_TIMEOUT: Duration = Duration::from_secs(90);

/// What it takes to be let in by a pool's replicas.
#[derive(Clone, Default)]
pub struct Access {
    pub tls: Option<Arc<rustls::ClientConfig>>,
    pub api_key: Option<Secret>,
}

impl Access {
    pub fn to(pool: &PoolConfig) -> anyhow::Result<Self> {
        let mut tls = None;
        if pool.members().any(|replica| replica.url.is_https()) {
            tls = Some(crate::process::tls::toward_replicas(pool.ca_file.as_deref())?);
        }
        Ok(Self { tls, api_key: pool.api_key.clone() })
    }
}

#[derive(Clone)]
pub struct Prober {
    http: reqwest::Client,
    url: ReplicaUrl,
    api_key: Option<Secret>,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    /// Nothing listens on the port.
    #[error("cannot connect: {0}")]
    Refused(String),
    #[error("cannot connect: {0}")]
    Unreachable(String),
    /// The name's lookup failed, or this host ran out of something, which says nothing of the replica.
    #[error("cannot connect: {0}")]
    Local(String),
    /// The connection ended before an answer began.
    #[error("{0}")]
    Dropped(String),
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    /// With what the replica said, if anything.
    #[error("status {0}{1}")]
    Status(u16, String),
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

impl Prober {
    /// With `ip`, the URL's host is not looked up.
    pub fn new(url: &ReplicaUrl, ip: Option<IpAddr>, access: &Access, timeout: Duration) -> reqwest::Result<Self> {
        crate::process::tls::choose_provider();
        // Shards connect directly, so the poller too must ignore any proxy in the environment.
        let mut builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        builder = match &access.tls {
            Some(tls) => builder.tls_backend_preconfigured(rustls::ClientConfig::clone(tls)),
            None => builder.tls_certs_only([]),
        };
        if let Some(ip) = ip {
            builder = builder.resolve(url.host(), (ip, url.port()).into());
        }
        Ok(Self {
            http: builder.pool_idle_timeout(MAX_IDLE).build()?,
            url: url.clone(),
            api_key: access.api_key.clone(),
            timeout,
        })
    }

    /// Gives the address that answered, which is the one that shards should use.
    pub async fn health(&self) -> Result<SocketAddr, ProbeError> {
        let (address, _) = self.get(path::HEALTH).await?;
        address.ok_or_else(|| ProbeError::Invalid("its address is unknown".to_owned()))
    }

    pub async fn metrics(&self) -> Result<MetricsPage, ProbeError> {
        let (_, page) = self.get(path::METRICS).await?;
        // The standard library's lossy decoder goes byte by byte, and would be a tenth of the poller's work.
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&page);
        Ok(scrape::parse(&text))
    }

    pub async fn models(&self) -> Result<Vec<ModelCard>, ProbeError> {
        #[derive(Deserialize)]
        struct List {
            data: Vec<ModelCard>,
        }
        let (_, page) = self.get(path::MODELS).await?;
        match serde_json::from_slice::<List>(&page) {
            Ok(list) => Ok(list.data),
            Err(error) => Err(ProbeError::Invalid(format!("not a list of models: {error}"))),
        }
    }

    /// Another gateway may have loaded it first, which is success if the weights are the same.
    pub async fn load_adapter(&self, source: &Source) -> Result<(), ProbeError> {
        if self.load_unless_taken(source).await? {
            return Ok(());
        }
        self.unload_adapter(source).await?;
        if self.load_unless_taken(source).await? {
            return Ok(());
        }
        Err(ProbeError::Invalid("another path keeps being loaded under its name".to_owned()))
    }

    /// Gives `false` if other weights have the name.
    async fn load_unless_taken(&self, Source { name, path }: &Source) -> Result<bool, ProbeError> {
        let refusal = match self.post(path::LOAD_ADAPTER, json!({"lora_name": name, "lora_path": path})).await {
            Ok(()) => return Ok(true),
            Err(refusal @ ProbeError::Status(400, _)) => refusal,
            Err(error) => return Err(error),
        };
        let card = self.models().await?.into_iter().find(|card| card.id == *name).ok_or(refusal)?;
        Ok(card.root.is_some_and(|root| Source::new(name, &root).path == *path))
    }

    pub async fn unload_adapter(&self, source: &Source) -> Result<(), ProbeError> {
        match self.post(path::UNLOAD_ADAPTER, json!({"lora_name": source.name})).await {
            Err(ProbeError::Status(404, _)) => Ok(()),
            result => result,
        }
    }

    /// Gives the address that answered, and the page.
    pub async fn get(&self, path: &str) -> Result<(Option<SocketAddr>, Vec<u8>), ProbeError> {
        let get = || self.send(self.http.get(format!("{}{path}", self.url)), self.timeout);
        match get().await {
            // The replica may close an idle connection just as it is used again (RFC 9112, section 9.3.1).
            Err(ProbeError::Dropped(_)) => get().await,
            result => result,
        }
    }

    async fn post(&self, path: &str, body: Value) -> Result<(), ProbeError> {
        self.ask(path, body, ADAPTER_TIMEOUT).await?;
        Ok(())
    }

    pub async fn ask(&self, path: &str, body: Value, timeout: Duration) -> Result<Vec<u8>, ProbeError> {
        let request = self.http.post(format!("{}{path}", self.url)).header("content-type", "application/json");
        let (_, answer) = self.send(request.body(body.to_string()), timeout).await?;
        Ok(answer)
    }

    async fn send(
        &self,
        mut request: RequestBuilder,
        timeout: Duration,
    ) -> Result<(Option<SocketAddr>, Vec<u8>), ProbeError> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key.expose());
        }
        let mut response = request.timeout(timeout).send().await.map_err(|error| explain(error, timeout))?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| explain(error, timeout))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_PAGE_BYTES {
                return Err(ProbeError::Invalid("the page is larger than 16 MiB".to_owned()));
            }
        }
        match response.status().as_u16() {
            200..300 => Ok((response.remote_addr(), body)),
            status if body.is_empty() => Err(ProbeError::Status(status, String::new())),
            status => {
                let error = ApiError::from_engine(Some(status), &body);
                Err(ProbeError::Status(status, format!(": {}", quote(error.message()))))
            }
        }
    }
}

fn explain(error: reqwest::Error, timeout: Duration) -> ProbeError {
    let root = anyhow::Chain::new(&error).last().unwrap_or(&error);
    let cause = root.to_string();
    let io_error = root.downcast_ref::<io::Error>();
    if error.is_timeout() {
        ProbeError::TimedOut(timeout)
    } else if error.is_dns() || io_error.is_some_and(shard::is_exhaustion) {
        ProbeError::Local(cause)
    } else if io_error.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
        ProbeError::Refused(cause)
    } else if error.is_connect() {
        ProbeError::Unreachable(cause)
    } else if error.is_request() {
        ProbeError::Dropped(cause)
    } else {
        ProbeError::Invalid(cause)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use socket2::{Domain, Socket, Type};

    use super::*;

    /// Bound, but not listening yet.
    fn port() -> (Socket, Prober) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let url = socket.local_addr().unwrap().as_socket().unwrap().to_string().parse().unwrap();
        (socket, Prober::new(&url, None, &Access::default(), Duration::from_secs(60)).unwrap())
    }

    #[tokio::test]
    async fn a_get_whose_connection_closes_is_sent_once_more() {
        let (socket, prober) = port();
        socket.listen(1).unwrap();
        std::thread::spawn(move || {
            for reply in ["", "HTTP/1.1 204 X\r\nconnection: close\r\n\r\n", "", ""] {
                let (connection, _) = socket.accept().unwrap();
                BufReader::new(&connection).lines().find(|line| line.as_ref().unwrap().is_empty());
                (&connection).write_all(reply.as_bytes()).unwrap();
            }
        });
        prober.health().await.unwrap();
        assert!(matches!(prober.health().await, Err(ProbeError::Dropped(_))));
    }

    #[tokio::test]
    async fn a_closed_port_is_told_from_other_failures() {
        let (_socket, prober) = port();
        assert!(matches!(prober.health().await, Err(ProbeError::Refused(_))));
    }
}
