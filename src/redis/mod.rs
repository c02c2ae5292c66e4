//! Connections to Redis: a single server, the primary that Sentinel names, or a Cluster.

mod blocking;
mod script;
mod supervisor;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionInfo, Pipeline, RedisConnectionInfo, RedisFuture, RedisResult,
    TlsCertificates, TlsMode, Value,
};

pub use self::blocking::BlockingConnection;
pub use self::script::Script;
pub use self::supervisor::SupervisedConnection;
use crate::config::redis::{RedisConfig, Topology};

/// Covers DNS, Sentinel, TLS and logging in.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Clones share the sockets. A command has no timeout but the one that its caller puts round it.
#[derive(Clone)]
pub enum RedisConnection {
    Primary(MultiplexedConnection),
    Cluster(ClusterConnection),
}

enum RedisClient {
    Server(Box<redis::Client>),
    Sentinel(Box<SentinelClient>),
    Cluster(Box<ClusterClient>),
}

impl RedisConfig {
    /// Reads the passwords and certificates, without connecting.
    pub fn check(&self) -> Result<()> {
        self.client()?;
        Ok(())
    }

    /// Needs a tokio runtime, which then drives the connection.
    pub async fn connect(&self) -> Result<RedisConnection> {
        let client = self.client()?;
        match tokio::time::timeout(CONNECT_TIMEOUT, client.connect()).await {
            Ok(Ok(connection)) => Ok(connection),
            Ok(Err(error)) => Err(anyhow!("cannot connect to {self}: {error}")),
            Err(_) => Err(anyhow!("cannot connect to {self}: no answer within {CONNECT_TIMEOUT:?}")),
        }
    }

    fn client(&self) -> Result<RedisClient> {
        crate::process::tls::choose_provider();
        let login = self.login()?;
        let certificates = self.certificates()?;
        let node = |url: &ConnectionInfo| url.clone().set_redis_settings(login.clone()).set_tcp_settings(no_delay());
        let client = match &self.topology {
            Topology::Server => RedisClient::for_server(node(&self.urls[0].0), certificates),
            Topology::Sentinel { primary } => RedisClient::for_sentinel(self.sentinel(primary, &login)?, certificates),
            Topology::Cluster => {
                let nodes = self.urls.iter().map(|url| node(&url.0)).collect();
                RedisClient::for_cluster(nodes, certificates)
            }
        };
        client.with_context(|| format!("cannot use {self}"))
    }

    fn sentinel(&self, primary: &str, login: &RedisConnectionInfo) -> Result<SentinelClientBuilder> {
        let addresses = self.urls.iter().map(|url| url.0.addr().clone());
        let mut builder = SentinelClientBuilder::new(addresses, primary, SentinelServerType::Master)?
            .set_client_to_redis_db(login.db())
            .set_client_to_redis_tcp_settings(no_delay());
        if self.uses_tls() {
            builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        if let Some(username) = login.username() {
            builder = builder.set_client_to_redis_username(username);
        }
        if let Some(password) = login.password() {
            builder = builder.set_client_to_redis_password(password);
        }
        let sentinel_login = self.sentinel_login()?;
        if let Some(username) = sentinel_login.username() {
            builder = builder.set_client_to_sentinel_username(username);
        }
        if let Some(password) = sentinel_login.password() {
            builder = builder.set_client_to_sentinel_password(password);
        }
        Ok(builder)
    }
}

impl RedisClient {
    fn for_server(node: ConnectionInfo, certificates: Option<TlsCertificates>) -> RedisResult<Self> {
        let client = match certificates {
            Some(certificates) => redis::Client::build_with_tls(node, certificates)?,
            None => redis::Client::open(node)?,
        };
        Ok(Self::Server(Box::new(client)))
    }

    fn for_sentinel(mut builder: SentinelClientBuilder, certificates: Option<TlsCertificates>) -> RedisResult<Self> {
        if let Some(certificates) = certificates {
            builder = builder.set_client_to_sentinel_certificates(certificates.clone());
            builder = builder.set_client_to_redis_certificates(certificates);
        }
        Ok(Self::Sentinel(Box::new(builder.build()?)))
    }

    fn for_cluster(nodes: Vec<ConnectionInfo>, certificates: Option<TlsCertificates>) -> RedisResult<Self> {
        let mut builder = ClusterClient::builder(nodes).tcp_settings(no_delay());
        // Enough retries to follow a slot that is moving. Waiting out a failure is the caller's choice.
        builder = builder.retries(3).min_retry_wait(5).max_retry_wait(20);
        if let Some(certificates) = certificates {
            builder = builder.certs(certificates);
        }
        Ok(Self::Cluster(Box::new(builder.build()?)))
    }

    async fn connect(self) -> RedisResult<RedisConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        match self {
            Self::Server(server) => {
                server.get_multiplexed_async_connection_with_config(&config).await.map(RedisConnection::Primary)
            }
            Self::Sentinel(mut sentinel) => {
                sentinel.get_async_connection_with_config(&config).await.map(RedisConnection::Primary)
            }
            Self::Cluster(cluster) => cluster.get_async_connection().await.map(RedisConnection::Cluster),
        }
    }
}

fn no_delay() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

impl ConnectionLike for RedisConnection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        match self {
            Self::Primary(primary) => primary.req_packed_command(command),
            Self::Cluster(cluster) => cluster.req_packed_command(command),
        }
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match self {
            Self::Primary(primary) => primary.req_packed_commands(pipeline, offset, count),
            Self::Cluster(cluster) => cluster.req_packed_commands(pipeline, offset, count),
        }
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Primary(primary) => primary.get_db(),
            Self::Cluster(cluster) => cluster.get_db(),
        }
    }
}
