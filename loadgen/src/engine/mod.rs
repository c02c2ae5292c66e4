//! A model of one vLLM engine: paged KV, a prefix cache, continuous batching, chunked prefill,
//! preemption and LoRA slots. A [`Server`] puts it behind the delays and surprises of a real one.
//!
//! It has no socket, clock or runtime, and the same calls always give the same results. The caller
//! starts a step, lets the time pass, really or virtually, and finishes the step:
//!
//! ```
//! use expediter_loadgen::engine::{Config, Engine, Profile, Request};
//!
//! let mut engine = Engine::new(Config::new(Profile::Llama8b));
//! engine.submit(&Request { id: 1, prompt_tokens: 1800, output_tokens: 300, ..Request::default() })?;
//! let mut now = std::time::Duration::ZERO;
//! while let Some(end) = engine.start_step(now) {
//!     now = end;
//!     for token in engine.finish_step() {
//!         println!("token {} of request {} at {now:?}", token.index, token.request);
//!     }
//! }
//! assert_eq!(engine.stats().generation_tokens, 300);
//! # Ok::<(), expediter_loadgen::engine::Rejected>(())
//! ```

mod adapters;
mod batcher;
mod blocks;
mod host;
mod memory;
mod profile;
mod request;
mod server;
#[cfg(test)]
mod tests;
mod trouble;

use std::time::Duration;

pub use batcher::Engine;
pub use memory::KvEvent;
pub use profile::{Batch, Profile};
pub use request::{AdapterId, BlockHash, Leg, Request, RequestId, block_contents};
pub use server::Server;
pub use trouble::{Sickness, Surprise};

/// An engine's hardware and limits. Every count but the host's must be at least 1.
#[derive(Clone, Debug)]
pub struct Config {
    pub profile: Profile,
    /// Rounded down to whole blocks.
    pub kv_tokens: usize,
    /// Host memory for blocks that the GPU evicts. Zero for none.
    pub host_kv_tokens: usize,
    pub block_size: usize,
    /// vLLM's `--max-num-batched-tokens`.
    pub max_step_tokens: usize,
    /// vLLM's `--max-num-seqs`.
    pub max_running: usize,
    /// How many adapters are resident, and so how many one step can use.
    pub max_loras: usize,
    /// Added to the step that brings an adapter into a slot.
    pub adapter_load_time: Duration,
    /// For KV from another engine, in tokens a second. An engine receives one prompt at a time.
    pub transfer_speed: f64,
    /// vLLM's `kv_lease_duration`.
    pub lease: Duration,
    /// Whether to keep [`KvEvent`]s. They pile up until [`Engine::drain_kv_events`].
    pub kv_events: bool,
    /// These two are for a [`Server`]. The seed decides its delays and the details of its surprise.
    pub surprise: Option<Surprise>,
    pub seed: u64,
}

impl Config {
    pub fn new(profile: Profile) -> Self {
        let (max_step_tokens, max_running) = profile.step_limits();
        Self {
            profile,
            kv_tokens: profile.kv_tokens(),
            host_kv_tokens: 0,
            block_size: 16,
            max_step_tokens,
            max_running,
            max_loras: 8,
            adapter_load_time: Duration::from_millis(50),
            // 25 GB/s, at the 128 KiB that a token of an 8B model takes.
            transfer_speed: 190_000.0,
            lease: Duration::from_secs(30),
            kv_events: false,
            surprise: None,
            seed: 0,
        }
    }
}

/// A token that a step produced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub request: RequestId,
    /// Its place in the answer, from 0.
    pub index: usize,
    pub last: bool,
    /// How much of the request's prompt was found in the cache.
    pub cached_tokens: usize,
}

/// Gauges and counters as of the last step's end. As in vLLM, a step in flight does not show.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// The share of blocks that running sequences hold. Cached blocks that nobody holds are free.
    pub kv_usage: f64,
    /// Prompt tokens, cached or not, of the sequences that reached a first token.
    pub prompt_tokens: u64,
    pub generation_tokens: u64,
    /// Prompt tokens looked up in the prefix cache, leaving out preempted sequences' second tries.
    pub prefix_queries: u64,
    pub prefix_hits: u64,
    /// Prompt tokens that came from another engine.
    pub fetched_tokens: u64,
    /// Prefills that wait to be read, and those that nobody read in time.
    pub leases: usize,
    pub lapsed_leases: u64,
    pub preemptions: u64,
    pub finished: u64,
    pub aborted: u64,
    /// Sequences that started with their adapter resident.
    pub adapter_hits: u64,
    /// Sequences that had to load their adapter into a slot.
    pub adapter_loads: u64,
    /// The summed length of all steps.
    pub busy: Duration,
}

/// Why an engine does not take a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("a request needs at least one prompt token and one output token")]
    Empty,
    #[error("the request's {tokens} tokens can never fit a KV cache of {kv_tokens}")]
    TooLong { tokens: usize, kv_tokens: usize },
}
