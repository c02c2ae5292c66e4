//! Connections to Redis: a single server, the primary that Sentinel names, or a Cluster.
//!
//! A [`Connection`] is not repaired. After an error or a timeout, drop it and connect again, which
//! finds the current primary and reads the passwords and certificates afresh.

mod script;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{AsyncConnectionConfig, Cmd, ConnectionInfo, Pipeline, RedisConnectionInfo, RedisFuture, TlsMode, Value};

pub use self::script::Script;
use crate::config::redis::RedisConfig;
use crate::config::redis::Topology;

/// Covers DNS, Sentinel, TLS and logging in.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Clones share the sockets. A command has no timeout but the one that its caller puts round it.
#[derive(Clone)]
pub enum Connection {
    Primary(MultiplexedConnection),
    Cluster(ClusterConnection),
}

enum Client {
    Server(Box<redis::Client>),
    Sentinel(Box<SentinelClient>),
    Cluster(Box<ClusterClient>),
}

impl RedisConfig {
    /// Reads the passwords and certificates, without connecting.
    pub fn check(&self) -> Result<()> {
        self.client().map(drop)
    }

    /// Needs a tokio runtime, which then drives the connection.
    pub async fn connect(&self) -> Result<Connection> {
        let client = self.client()?;
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connecting = async {
            match client {
                Client::Server(server) => {
                    server.get_multiplexed_async_connection_with_config(&config).await.map(Connection::Primary)
                }
                Client::Sentinel(mut sentinel) => {
                    sentinel.get_async_connection_with_config(&config).await.map(Connection::Primary)
                }
                Client::Cluster(cluster) => cluster.get_async_connection().await.map(Connection::Cluster),
            }
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
            Ok(connected) => connected.map_err(|error| anyhow!("cannot connect to {self}: {error}")),
            Err(_) => Err(anyhow!("cannot connect to {self}: no answer within {CONNECT_TIMEOUT:?}")),
        }
    }

    fn client(&self) -> Result<Client> {
        crate::process::tls::choose_provider();
        let (login, certificates) = (self.login()?, self.certificates()?);
        let node = |url: &ConnectionInfo| url.clone().set_redis_settings(login.clone()).set_tcp_settings(no_delay());
        let client = match (&self.topology, certificates) {
            (Topology::Server, None) => redis::Client::open(node(&self.urls[0].0)).map(Box::new).map(Client::Server),
            (Topology::Server, Some(certificates)) => {
                redis::Client::build_with_tls(node(&self.urls[0].0), certificates).map(Box::new).map(Client::Server)
            }
            (Topology::Sentinel { primary }, certificates) => {
                let mut builder = self.sentinel(primary, &login)?;
                if let Some(certificates) = certificates {
                    builder = builder.set_client_to_sentinel_certificates(certificates.clone());
                    builder = builder.set_client_to_redis_certificates(certificates);
                }
                builder.build().map(Box::new).map(Client::Sentinel)
            }
            (Topology::Cluster, certificates) => {
                // Enough retries to follow a slot that is moving. Waiting out a failure is the caller's choice.
                let builder = ClusterClient::builder(self.urls.iter().map(|url| node(&url.0)));
                let mut builder = builder.tcp_settings(no_delay()).retries(3).min_retry_wait(5).max_retry_wait(20);
                if let Some(certificates) = certificates {
                    builder = builder.certs(certificates);
                }
                builder.build().map(Box::new).map(Client::Cluster)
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

fn no_delay() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

impl ConnectionLike for Connection {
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
