//! The flags of `expediter verify`.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use host::cpus;
use loadgen::load::{parse_duration, parse_rate};

use super::{PhaseKind, VerifyPhase};

const MAX_TOKENS: i64 = 200_000;

/// An alias, so that clap takes a list for one value and not for a flag that repeats.
type CpuList = Vec<usize>;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Try this file's tuning and tokenizer. Its ports, replicas, journal and quotas stay untouched
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// The pool of that file whose tokenizer to use [default: the first by name]
    #[arg(long, value_name = "NAME", requires = "config")]
    pub(super) pool: Option<String>,
    /// A hub id or a folder [default: the pool's, or HuggingFaceTB/SmolLM2-135M-Instruct]
    #[arg(long, value_name = "SOURCE")]
    pub(super) tokenizer: Option<String>,
    /// Load no tokenizer, and accept a gateway that estimates from bytes
    #[arg(long, conflicts_with = "tokenizer")]
    pub(super) estimates: bool,

    /// The gateway's CPUs, with a shard on each [default: the file's, or one]
    #[arg(long, value_name = "LIST", value_parser = cpus::parse)]
    pub(super) cpus: Option<CpuList>,
    /// The CPUs of the load generator and the simulated replicas [default: up to eight of the others]
    #[arg(long, value_name = "LIST", value_parser = cpus::parse)]
    pub(super) load_cpus: Option<CpuList>,
    /// How many simulated replicas
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=256))]
    pub(super) replicas: u32,

    /// Requests a second in the first phase
    #[arg(long, default_value_t = 5_000.0, value_parser = parse_rate)]
    rate: f64,
    /// The size of every prompt; five sixths of it is one of 200 system prompts
    #[arg(long, value_name = "N", default_value_t = 1_800, value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    prompt_tokens: u32,
    /// The size of an answer in the first phase
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    output_tokens: u32,
    /// Output tokens a second in the second phase
    #[arg(long, value_name = "RATE", default_value_t = 25_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    token_rate: u32,
    /// The size of an answer in the second phase
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = value_parser!(u32).range(10..=10_000))]
    stream_tokens: u32,
    /// Milliseconds between the tokens of a stream
    #[arg(long, value_name = "MS", default_value_t = 10, value_parser = value_parser!(u32).range(1..=1_000))]
    stream_pace: u32,
    /// Leave out the second phase
    #[arg(long)]
    no_streams: bool,

    /// The timed part of a round, on each side
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    pub(super) duration: Duration,
    /// Rounds in each phase
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1_000))]
    pub(super) rounds: u32,
    /// The most that the gateway may add at p99
    #[arg(long, value_name = "DURATION", default_value = "10ms", value_parser = parse_duration)]
    pub(super) bound: Duration,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Also write the report, with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
}

impl Args {
    pub(super) fn phases(&self) -> Vec<VerifyPhase> {
        let requests = VerifyPhase {
            kind: PhaseKind::Requests,
            requests_per_second: self.rate,
            prompt_tokens: self.prompt_tokens,
            output_tokens: self.output_tokens,
            pace_ms: 0,
        };
        if self.no_streams {
            return vec![requests];
        }
        let streams = VerifyPhase {
            kind: PhaseKind::Streams,
            requests_per_second: f64::from(self.token_rate) / f64::from(self.stream_tokens),
            output_tokens: self.stream_tokens,
            pace_ms: self.stream_pace,
            ..requests
        };
        vec![requests, streams]
    }
}
