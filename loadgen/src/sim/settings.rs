//! What a simulated fleet looks like, as flags and as a plain value.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::ensure;
use clap::{Args, Command, FromArgMatches};
use humantime::parse_duration;

use crate::engine::{self, Profile, Sickness, Surprise};

/// A 32,000-token prompt and a long answer fit.
const DEFAULT_CONTEXT_TOKENS: usize = 40_960;

/// Room for 8,000 average requests, so that a gateway's admission stays out of an overhead
/// measurement, yet small enough for the prefix map that a gateway sizes by it.
const FIXED_PACE_KV_TOKENS: usize = 1 << 24;

const MAX_KV_TOKENS: usize = 1 << 28;
const MAX_REPLICAS: usize = 1024;
const MAX_WAIT: Duration = Duration::from_secs(3600);

#[derive(Args, Clone, Debug)]
pub struct Settings {
    /// How many replicas to run
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub replicas: usize,

    /// The first replica's address; the others take the next ports. With port 0 the kernel chooses each
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001")]
    pub listen: SocketAddr,

    /// The name that the replicas serve
    #[arg(long, value_name = "NAME", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,

    /// The model and hardware whose step times to simulate
    #[arg(long, value_enum, default_value_t)]
    pub profile: Profile,

    /// KV cache of each replica [default: the profile's]
    #[arg(long, value_name = "TOKENS")]
    pub kv_tokens: Option<usize>,

    /// Host memory of each replica, for KV that its GPU evicts
    #[arg(long, value_name = "TOKENS", default_value_t = 0)]
    pub host_kv_tokens: usize,

    /// Tokens in a KV block
    #[arg(long, value_name = "TOKENS", default_value_t = 16)]
    pub block_size: usize,

    /// Context length [default: 40960, or the KV cache if that is smaller]
    #[arg(long, value_name = "TOKENS")]
    pub max_model_len: Option<usize>,

    /// Most tokens in one engine step; longer prompts are prefilled in chunks [default: the profile's]
    #[arg(long, value_name = "TOKENS")]
    pub max_step_tokens: Option<usize>,

    /// Most sequences in one engine step [default: the profile's]
    #[arg(long, value_name = "N")]
    pub max_running: Option<usize>,

    /// Answer 503 while this many sequences are waiting or running
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    pub max_queued: usize,

    /// Length of the answer to a chat request that sets neither a limit nor `ignore_eos`
    #[arg(long, value_name = "TOKENS", default_value_t = 300)]
    pub answer_tokens: usize,

    /// The share of answers that end by themselves before their limit, unless the request sets `ignore_eos`
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    pub early_stops: f64,

    /// Make the first replica fail in this way. POST /sim/sickness changes it for any replica
    #[arg(long, value_enum, value_name = "KIND")]
    pub sick: Option<Sickness>,

    /// Give every replica a habit that the engine model does not predict
    #[arg(long, value_enum, value_name = "KIND", conflicts_with = "fixed_pace")]
    pub surprise: Option<Surprise>,

    /// Decides the surprises' sizes and times, the delays, and which answers end early
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// Token ids in a request must be below this
    #[arg(long, value_name = "N", default_value_t = 262_144)]
    pub vocab_size: u32,

    /// Run no engine and no tokenizer: send a token every DURATION, or back to back with 0
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub fixed_pace: Option<Duration>,

    /// Time to the first token, at a fixed pace
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "0", requires = "fixed_pace")]
    pub ttft: Duration,

    /// An adapter to serve from the start; may be repeated
    #[arg(long = "lora", value_name = "NAME=PATH", value_parser = parse_lora)]
    pub loras: Vec<(String, String)>,

    /// Adapter slots: how many adapters one step can use
    #[arg(long, value_name = "N", default_value_t = 8)]
    pub max_loras: usize,

    /// Time to register an adapter, and again to bring it into a slot
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "50ms")]
    pub lora_load_time: Duration,

    /// Refuse to load an adapter whose path does not exist on this host
    #[arg(long)]
    pub check_lora_paths: bool,

    /// Publish KV events over ZMQ. Each replica takes two ports from PORT on, or the kernel chooses
    #[arg(long, value_name = "PORT", num_args = 0..=1, default_missing_value = "0")]
    pub kv_events: Option<u16>,

    /// Require this bearer token under /v1
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,

    /// Close a connection this long after its last reply
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5s")]
    pub keep_alive: Duration,

    /// Leave `cached_tokens` out of usage, as vLLM does without --enable-prompt-tokens-details
    #[arg(long)]
    pub no_cached_tokens: bool,

    /// How fast a prefill comes from another replica, in tokens a second; the default is 25 GB/s for an 8B model
    #[arg(long, value_name = "N", default_value = "190000")]
    pub transfer_speed: std::num::NonZeroU32,

    /// How long a prefill waits for another replica to read it
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub lease: Duration,

    /// Pad /metrics to the 62 kB of a real replica's
    #[arg(long)]
    pub pad_metrics: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let no_flags = Self::augment_args(Command::new("sim")).get_matches_from(["sim"]);
        Self::from_arg_matches(&no_flags).expect("every flag has a default")
    }
}

impl Settings {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        for (flag, value, most) in [
            ("replicas", self.replicas, MAX_REPLICAS),
            ("block-size", self.block_size, 4096),
            ("kv-tokens", self.kv_tokens.unwrap_or(1), MAX_KV_TOKENS),
            ("host-kv-tokens", self.host_kv_tokens.max(1), MAX_KV_TOKENS),
            ("max-model-len", self.max_model_len.unwrap_or(1), MAX_KV_TOKENS),
            ("max-step-tokens", self.max_step_tokens.unwrap_or(1), MAX_KV_TOKENS),
            ("max-running", self.max_running.unwrap_or(1), 1 << 20),
            ("max-queued", self.max_queued, 1 << 20),
            ("answer-tokens", self.answer_tokens, MAX_KV_TOKENS),
            ("max-loras", self.max_loras, 1024),
        ] {
            ensure!((1..=most).contains(&value), "--{flag} must be between 1 and {most}, not {value}");
        }
        for (flag, wait) in [
            ("fixed-pace", self.fixed_pace.unwrap_or_default()),
            ("ttft", self.ttft),
            ("lora-load-time", self.lora_load_time),
            ("keep-alive", self.keep_alive),
        ] {
            ensure!(wait <= MAX_WAIT, "--{flag} must be at most an hour");
        }
        let context = self.context_tokens();
        let cache = self.cache_tokens();
        ensure!(!self.keep_alive.is_zero(), "--keep-alive must be above 0");
        ensure!((0.0..=1.0).contains(&self.early_stops), "--early-stops must be between 0 and 1");
        ensure!(self.can_have(self.sick), "--sick frozen needs an engine, and --fixed-pace runs none");
        ensure!(!self.model.is_empty(), "--model must not be empty");
        ensure!(cache > 0, "--kv-tokens is less than one block of {} tokens", self.block_size);
        ensure!(context <= cache, "--max-model-len {context} does not fit a KV cache of {cache} tokens");
        ensure!(
            self.fixed_pace.is_none() || self.kv_events.is_none(),
            "--kv-events needs the engine's cache, and --fixed-pace runs no engine"
        );
        Ok(())
    }

    /// The size of the KV cache, in whole blocks' worth of tokens.
    pub(super) fn cache_tokens(&self) -> usize {
        let default = if self.fixed_pace.is_some() { FIXED_PACE_KV_TOKENS } else { self.profile.kv_tokens() };
        self.kv_tokens.unwrap_or(default) / self.block_size * self.block_size
    }

    pub(super) fn context_tokens(&self) -> usize {
        self.max_model_len.unwrap_or(DEFAULT_CONTEXT_TOKENS.min(self.cache_tokens()))
    }

    pub(super) fn can_have(&self, sickness: Option<Sickness>) -> bool {
        self.fixed_pace.is_none() || sickness != Some(Sickness::Frozen)
    }

    /// The settings of one replica of the fleet.
    pub(super) fn of_replica(&self, index: usize) -> Self {
        let seed = self.seed.wrapping_mul(MAX_REPLICAS as u64).wrapping_add(index as u64);
        Self { seed, sick: self.sick.filter(|_| index == 0), ..self.clone() }
    }

    pub(super) fn engine(&self) -> engine::Config {
        let usual = engine::Config::new(self.profile);
        engine::Config {
            kv_tokens: self.cache_tokens(),
            host_kv_tokens: self.host_kv_tokens,
            block_size: self.block_size,
            max_step_tokens: self.max_step_tokens.unwrap_or(usual.max_step_tokens),
            max_running: self.max_running.unwrap_or(usual.max_running),
            max_loras: self.max_loras,
            adapter_load_time: self.lora_load_time,
            transfer_speed: self.transfer_speed.get().into(),
            lease: self.lease,
            kv_events: self.kv_events.is_some(),
            surprise: self.surprise,
            seed: self.seed,
            ..usual
        }
    }
}

fn parse_lora(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, path)| (name.to_owned(), path.to_owned())).ok_or("expected NAME=PATH")
}
