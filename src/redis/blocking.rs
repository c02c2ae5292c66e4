//! A connection for a thread that has no runtime, and may wait.

use std::time::Duration;

use anyhow::{Result, anyhow};
use redis::{Cmd, FromRedisValue, Pipeline, RedisResult};
use tokio::runtime::Runtime;

use super::RedisConnection;
use crate::config::redis::RedisConfig;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct BlockingConnection {
    connection: RedisConnection,
    runtime: Runtime,
}

impl BlockingConnection {
    pub fn open(config: &RedisConfig) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let connection = runtime.block_on(config.connect())?;
        Ok(Self { connection, runtime })
    }

    pub fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.runtime.block_on(in_time(command.query_async(&mut self.connection)))
    }

    /// For a Cluster's sake, the commands must all be about one key.
    pub fn query_all<T: FromRedisValue>(&mut self, commands: &Pipeline) -> Result<T> {
        self.runtime.block_on(in_time(commands.query_async(&mut self.connection)))
    }
}

async fn in_time<T>(call: impl Future<Output = RedisResult<T>>) -> Result<T> {
    match tokio::time::timeout(CALL_TIMEOUT, call).await {
        Ok(Ok(answer)) => Ok(answer),
        // As text, since the library's error repeats itself in its source.
        Ok(Err(error)) => Err(anyhow!("Redis has failed: {error}")),
        Err(_) => Err(anyhow!("Redis has not answered within {CALL_TIMEOUT:?}")),
    }
}
