//! One connection's exchanges of entries with the other gateways, through Redis.
//!
//! Redis is only where they meet. Each gateway has everything, and after any break it sends and reads
//! everything again, so a Redis that has lost some or all of its data loses nothing.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};

use super::entries::{Entry, PAGE};
use crate::config::quota::QuotaConfig;
use crate::config::redis::RedisConfig;
use crate::redis::{Connection, Script};

/// A gateway that has not called for this long is taken to be dead.
pub const LEASE: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const STAMP_DIGITS: usize = 19;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("mirror.lua")));

pub struct Mirror {
    connection: Connection,
    keys: [String; 2],
    process: String,
    /// The process that had our `state` folder before, which has ended. Redis is told so once.
    dead_process: String,
    epoch: String,
    calls: u64,
    /// Redis counts its changes, and we have had them up to here.
    seen: u64,
}

pub struct Call {
    pub entries: Vec<Entry>,
    /// The names of entries to delete.
    pub forgotten: Vec<String>,
    /// Whether those are all that there is to send. Only then does it acknowledge what we have read.
    pub is_whole: bool,
    pub is_last: bool,
}

pub struct Reply {
    /// Redis may lack anything that it was sent before.
    pub starts_over: bool,
    pub entries: Vec<Entry>,
    /// Redis's count of changes, if we now have them all.
    pub count: Option<u64>,
    /// The other live gateways, each with the count up to which it has the changes in force.
    pub others: Vec<(String, u64)>,
    /// Whether a gateway has lately fallen silent without saying that it stops.
    pub is_anyone_silent: bool,
}

type RawReply = (String, bool, u64, Vec<(Vec<u8>, Vec<u8>)>, Vec<(String, u64)>, u64);

impl Mirror {
    pub async fn connect(redis: &RedisConfig, quota: &QuotaConfig, process: &str, dead_process: &str) -> Result<Self> {
        Ok(Self {
            connection: redis.connect().await?,
            // The braces keep both keys on one node of a Cluster.
            keys: ["{state}:entries", "{state}:changes"].map(|name| quota.key(name)),
            process: process.to_owned(),
            dead_process: dead_process.to_owned(),
            epoch: String::new(),
            calls: 0,
            seen: 0,
        })
    }

    /// The entries of the last reply must be in force by now.
    pub async fn exchange(&mut self, call: Call) -> Result<Reply> {
        let write = |entry: Entry| (entry.name, format!("{:0STAMP_DIGITS$}{}", entry.stamp, entry.value));
        let mut entries = Vec::from_iter(call.entries.into_iter().map(write));
        entries.extend(call.forgotten.into_iter().map(|name| (name, String::new())));
        self.calls += 1;
        let lease_ms = if call.is_last { 0 } else { LEASE.as_millis() };
        let applied = if call.is_whole { self.seen } else { 0 };
        let caller = (&self.process, self.calls, lease_ms, std::mem::take(&mut self.dead_process));
        let epochs = (&self.epoch, format!("{:016x}", fastrand::u64(..)));
        let keys = self.keys.each_ref().map(String::as_str);
        let calling = SCRIPT.run(self.connection.clone(), &keys, (caller, epochs, self.seen, applied, PAGE, &entries));
        let (epoch, starts_over, seen, news, others, silent): RawReply =
            tokio::time::timeout(CALL_TIMEOUT, calling).await.context("Redis does not answer")??;
        self.epoch = epoch;
        self.seen = seen;
        let count = (news.len() < PAGE).then_some(seen);
        let entries = news.into_iter().filter_map(read_entry).collect();
        Ok(Reply { starts_over, count, entries, others, is_anyone_silent: silent > 0 })
    }
}

fn read_entry((name, text): (Vec<u8>, Vec<u8>)) -> Option<Entry> {
    let (stamp, value) = text.split_at_checked(STAMP_DIGITS)?;
    Some(Entry {
        name: String::from_utf8(name).ok()?,
        stamp: str::from_utf8(stamp).ok()?.parse().ok()?,
        value: String::from_utf8_lossy(value).into_owned(),
    })
}
