//! What is kept of a request once it has ended: for its bill, for `expediter explain`, and for its spans.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use scheduler::background::Shortage;
use scheduler::engine::Engine;
use scheduler::router::Grounds;

use crate::api::error::Code;
use crate::api::event::Usage;
use crate::wire::http::request::Method;

/// Below an id's time are bits that count from a random start on each shard.
const COUNT_BITS: u32 = 80;

/// Durations are from the request's first byte. An unbilled request has zero tokens.
pub struct Record {
    pub id: u128,
    pub request_id: String,
    /// When the request ended.
    pub time: SystemTime,
    /// Absent if the key was never a tenant's. No journal holds a request that had no valid key.
    pub tenant: Option<Arc<str>>,
    pub key_id: Option<Arc<str>>,
    pub tier: Option<Arc<str>>,
    pub sender: Sender,
    pub route: Option<&'static str>,
    pub pool: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    pub is_adapter: bool,
    pub outcome: Outcome,
    pub status: Option<u16>,
    pub error_code: Option<&'static str>,
    pub refused_by: Option<&'static str>,
    pub usage: Usage,
    /// The counts are ours, not the engine's.
    pub estimated: bool,
    /// Our own count, which a refused request has too.
    pub prompt_tokens: Option<u64>,
    /// Why that count is an estimate, if it is.
    pub prompt_estimate: Option<&'static str>,
    pub attempts: u32,
    /// The first attempts, and the last.
    pub attempt_log: Vec<AttemptRecord>,
    /// Each pool that the request left, and why.
    pub moves: Vec<(Arc<str>, &'static str)>,
    /// The wait for a shard that was behind.
    pub backlog: Duration,
    /// When the body had come.
    pub received: Duration,
    /// When the request had been counted and had its quota.
    pub prepared: Option<Duration>,
    /// The sum of the waits for a replica.
    pub queue: Duration,
    pub ttft: Option<Duration>,
    pub duration: Duration,
}

/// What the client said of itself. Each text is cut to 200 bytes.
#[derive(Default)]
pub struct Sender {
    pub address: Option<IpAddr>,
    pub agent: Option<Box<str>>,
    pub user: Option<Box<str>>,
    /// The route or the model that does not exist.
    pub asked: Option<Box<str>>,
    pub body_bytes: usize,
    pub trace: Option<Trace>,
    /// Only if the request gets spans.
    pub head: Option<Box<TracedHead>>,
}

/// What spans tell of a request's head, and nothing else needs.
pub struct TracedHead {
    pub method: Method,
    pub path: String,
    pub is_secure: bool,
    /// The caller's, if the request joins its trace.
    pub tracestate: Option<String>,
}

/// A tenant's key that did not let its request in, as when it has expired or been revoked.
pub struct RefusedKey {
    pub tenant: Arc<str>,
    pub key_id: Arc<str>,
}

#[derive(Clone, Copy)]
pub struct Trace {
    pub id: u128,
    pub parent: Option<u64>,
    /// Ours, if we make spans for the request.
    pub span: Option<u64>,
}

impl Trace {
    /// Attempts count from 1. Each has two ids, of which the first is for the wait before it.
    pub fn span_of(&self, attempt: u32) -> Option<u64> {
        Some(self.span? + 2 * u64::from(attempt))
    }

    /// The header that puts a replica's spans under an attempt's (W3C Trace Context §3.2).
    pub fn traceparent(&self, attempt: u32) -> Option<String> {
        let span = self.span_of(attempt)?;
        Some(format!("00-{:032x}-{span:016x}-01", self.id))
    }
}

/// One attempt. Its times are from when it `began`.
pub struct AttemptRecord {
    pub number: u32,
    pub replica: Arc<Engine>,
    pub part: Part,
    pub grounds: Grounds,
    /// The wait for a replica that came just before it.
    pub queue: Duration,
    pub began: Duration,
    pub headers: Option<Duration>,
    pub first_token: Option<Duration>,
    pub duration: Duration,
    pub end: AttemptEnd,
    /// The replica's own.
    pub status: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttemptEnd {
    /// The attempt still runs. Only a panic leaves this in a record.
    Open,
    Completed,
    /// The client hung up.
    Left,
    /// Background work was stopped, to be run again.
    GaveWay(Shortage),
    Failed(Code),
}

impl AttemptEnd {
    /// As the journal has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "",
            Self::Completed => "completed",
            Self::Left => "left",
            Self::GaveWay(Shortage::Memory) => "gave_way_memory",
            Self::GaveWay(Shortage::Steps) => "gave_way_steps",
            Self::GaveWay(Shortage::Sequences) => "gave_way_sequences",
            Self::GaveWay(Shortage::AdapterSlot) => "gave_way_adapter",
            Self::Failed(code) => code.name(),
        }
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed(_))
    }

    /// What a span shows as its error.
    pub fn error(self) -> Option<&'static str> {
        match self {
            Self::Completed | Self::Left | Self::GaveWay(_) => None,
            Self::Open | Self::Failed(_) => Some(self.name()),
        }
    }
}

/// Why a pool cannot serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    Down,
    Full,
    Context,
}

impl Lack {
    pub const ALL: [Self; 3] = [Self::Down, Self::Full, Self::Context];

    pub fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Full => "full",
            Self::Context => "context",
        }
    }
}

/// What a replica is asked to do of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    #[default]
    Whole,
    Prefill,
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Completed,
    Cancelled,
    Failed,
    Rejected,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Completed, Self::Cancelled, Self::Failed, Self::Rejected];

    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
            Self::Rejected => "rejected",
        }
    }
}

/// Unique across shards and gateways. An id starts with the time, which tells where to look for its record.
pub fn new_id(time: SystemTime, count: u128) -> u128 {
    let millis = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
    let count = count & ((1 << COUNT_BITS) - 1);
    (millis << COUNT_BITS) | count
}

pub fn time_in(id: u128) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis((id >> COUNT_BITS) as u64)
}
