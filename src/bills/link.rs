//! One thread's connection to the Redis where the gateways meet.

use anyhow::{Context, Result};

use crate::config::quota::QuotaConfig;
use crate::redis::BlockingConnection;

pub struct Link {
    pub redis: BlockingConnection,
    quota: QuotaConfig,
}

impl Link {
    pub fn open(quota: &QuotaConfig) -> Result<Self> {
        let redis = quota.redis.as_ref().context("there is no `redis` in [quota]")?;
        Ok(Self { redis: BlockingConnection::open(redis)?, quota: quota.clone() })
    }

    pub fn key(&self, name: &str) -> String {
        self.quota.key(name)
    }
}
