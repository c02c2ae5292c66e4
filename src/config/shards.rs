//! `[shards]` and `[limits]`: overrides laid over the defaults of the `shard` crate.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use shard::settings::{Driver, Limits, ShardSettings};

use super::values::{Cpus, Size, TimeSpan, Timeout};

/// `[shards]`, and without `cpus` and `cpu`, each `[shards.cpu.N]`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShardsConfig {
    pub cpus: Option<Cpus>,
    #[serde(default)]
    cpu: BTreeMap<String, ShardsConfig>,
    driver: Option<Driver>,
    ring_entries: Option<u32>,
    client_buffer: Option<Size>,
    replica_buffer: Option<Size>,
    max_connections: Option<NonZeroUsize>,
    max_idle_per_replica: Option<usize>,
    max_inline_body: Option<Size>,
    max_backlog: Option<Timeout>,
    tcp_nodelay: Option<bool>,
    delay_replica_acks: Option<bool>,
    tcp_keepalive: Option<TimeSpan>,
    socket_receive_buffer: Option<Size>,
    socket_send_buffer: Option<Size>,
}

impl ShardsConfig {
    /// One shard for each of `cpus`, or else for each CPU in `allowed`.
    pub fn settings(&self, allowed: &[usize]) -> Result<Vec<ShardSettings>> {
        let cpus = self.cpus.as_ref().map_or(allowed, |cpus| &cpus.0);
        let mut shards: Vec<_> = cpus.iter().map(|cpu| ShardSettings::new(*cpu)).collect();
        for shard in &mut shards {
            self.apply("shards", shard)?;
        }
        for (key, overrides) in &self.cpu {
            let table = format!("shards.cpu.{key}");
            ensure!(overrides.cpus.is_none() && overrides.cpu.is_empty(), "[{table}] cannot hold `cpus` or `cpu`");
            match shards.iter_mut().find(|shard| key.parse() == Ok(shard.cpu)) {
                Some(shard) => overrides.apply(&table, shard)?,
                None => bail!("[{table}] names no shard: they run on CPUs {}", host::cpus::format(cpus)),
            }
        }
        Ok(shards)
    }

    fn apply(&self, table: &str, shard: &mut ShardSettings) -> Result<()> {
        let bytes = |size: Option<Size>| size.map(|size| size.0);
        set(&mut shard.driver, self.driver);
        set(&mut shard.ring_entries, self.ring_entries);
        set(&mut shard.client_buffer, bytes(self.client_buffer));
        set(&mut shard.replica_buffer, bytes(self.replica_buffer));
        set(&mut shard.max_connections, self.max_connections.map(NonZeroUsize::get));
        set(&mut shard.max_idle_per_replica, self.max_idle_per_replica);
        set(&mut shard.max_inline_body, bytes(self.max_inline_body));
        set(&mut shard.max_backlog, self.max_backlog.map(|timeout| timeout.0));
        set(&mut shard.tcp_nodelay, self.tcp_nodelay);
        set(&mut shard.delay_replica_acks, self.delay_replica_acks);
        if let Some(TimeSpan(time)) = self.tcp_keepalive {
            shard.tcp_keepalive = if time.is_zero() { None } else { Some(time) };
        }
        shard.socket_receive_buffer = bytes(self.socket_receive_buffer).or(shard.socket_receive_buffer);
        shard.socket_send_buffer = bytes(self.socket_send_buffer).or(shard.socket_send_buffer);
        check(table, shard)
    }
}

fn check(table: &str, shard: &ShardSettings) -> Result<()> {
    ensure!((256..=32_768).contains(&shard.ring_entries), "[{table}] ring_entries must be from 256 to 32768");
    let buffers =
        [Some(shard.client_buffer), Some(shard.replica_buffer), shard.socket_receive_buffer, shard.socket_send_buffer];
    for bytes in buffers.into_iter().flatten() {
        ensure!(bytes <= 64 << 20, "[{table}] a buffer must be at most 64MiB");
    }
    let is_in_range = shard.tcp_keepalive.is_none_or(|time| (1..=32_767).contains(&time.as_secs()));
    ensure!(is_in_range, "[{table}] tcp_keepalive must be from 1s to 9h, or 0s for none");
    Ok(())
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LimitsConfig {
    max_head: Option<Size>,
    max_body: Option<Size>,
    max_json_depth: Option<NonZeroUsize>,
    max_buffered: Option<Size>,
    max_event: Option<Size>,
    max_answer: Option<Size>,
    idle_timeout: Option<Timeout>,
    head_timeout: Option<Timeout>,
    body_timeout: Option<Timeout>,
    write_timeout: Option<Timeout>,
    connect_timeout: Option<Timeout>,
    silence_timeout: Option<Timeout>,
    keep_alive_interval: Option<Timeout>,
    begin_stream_after: Option<TimeSpan>,
    max_keys: Option<usize>,
}

impl LimitsConfig {
    /// A tenant with this many keys can make no more by itself.
    pub fn max_keys(&self) -> usize {
        self.max_keys.unwrap_or(100)
    }

    pub fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        // The rest is for tokenizers, connections, and what the allocator keeps.
        limits.max_buffered = limits.max_buffered.min((host::memory::limit() / 4) as usize);
        let bytes = |size: Option<Size>| size.map(|size| size.0);
        let time = |timeout: Option<Timeout>| timeout.map(|timeout| timeout.0);
        set(&mut limits.max_head, bytes(self.max_head));
        set(&mut limits.max_body, bytes(self.max_body));
        set(&mut limits.max_buffered, bytes(self.max_buffered));
        set(&mut limits.max_event, bytes(self.max_event));
        set(&mut limits.max_answer, bytes(self.max_answer));
        set(&mut limits.max_json_depth, self.max_json_depth.map(NonZeroUsize::get));
        set(&mut limits.idle_timeout, time(self.idle_timeout));
        set(&mut limits.head_timeout, time(self.head_timeout));
        set(&mut limits.body_timeout, time(self.body_timeout));
        set(&mut limits.write_timeout, time(self.write_timeout));
        set(&mut limits.connect_timeout, time(self.connect_timeout));
        set(&mut limits.silence_timeout, time(self.silence_timeout));
        set(&mut limits.keep_alive_interval, time(self.keep_alive_interval));
        limits.begin_stream_after = self.begin_stream_after.map(|period| period.0);
        limits
    }
}

fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}
