//! Keeps a connection to Redis for quotas, for the shared state or for the journal's copy.
//!
//! A connection is never repaired. After any failure it is dropped and another is made, which finds the current
//! primary and reads the passwords and certificates afresh. Each user has a socket of its own, so that a page of
//! entries or of records never stands in front of a request's call.

use std::time::Duration;

use anyhow::{Error, Result};
use tokio::time::{Instant, sleep_until};

use super::RedisConnection;
use crate::config::redis::RedisConfig;

/// From a failure to the next attempt to connect.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub struct SupervisedConnection {
    config: RedisConfig,
    state: ConnectionState,
}

enum ConnectionState {
    Untried,
    Up(RedisConnection),
    Failed { retry_at: Instant },
}

impl SupervisedConnection {
    /// Nothing connects until there is work.
    pub fn new(config: RedisConfig) -> Self {
        Self { config, state: ConnectionState::Untried }
    }

    /// Does `work` once, after connecting if need be. Any error of the work ends the connection.
    pub async fn run<T, F>(&mut self, work: impl FnOnce(RedisConnection) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let outcome = match self.connect().await {
            Ok(connection) => work(connection).await,
            Err(error) => Err(error),
        };
        if outcome.is_err() {
            self.state = ConnectionState::Failed { retry_at: Instant::now() + RETRY_PAUSE };
        }
        outcome
    }

    /// Starts `work` again on a new connection after each failure, until it ends without one.
    pub async fn keep_running<F>(mut self, work: impl Fn(RedisConnection) -> F, on_failure: impl Fn(Error))
    where
        F: Future<Output = Result<()>>,
    {
        while let Err(error) = self.run(&work).await {
            on_failure(error);
        }
    }

    async fn connect(&mut self) -> Result<RedisConnection> {
        match &self.state {
            ConnectionState::Up(connection) => return Ok(connection.clone()),
            ConnectionState::Failed { retry_at } => sleep_until(*retry_at).await,
            ConnectionState::Untried => {}
        }
        let connection = self.config.connect().await?;
        self.state = ConnectionState::Up(connection.clone());
        Ok(connection)
    }
}
