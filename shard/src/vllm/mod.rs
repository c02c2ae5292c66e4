//! The names and limits that are vLLM's own, and no part of the APIs that it serves.

mod fields;

use std::time::Duration;

pub use self::fields::{FieldClass, WITHHELD_FIELDS, class_of};

/// Engine controls that clients may not set. A name that ends in `-` stands for every name that starts so.
pub const WITHHELD_HEADERS: [&str; 4] = ["x-vllm-", RANK_HEADER, SESSION_HEADER, "endpoint-load-metrics-format"];
/// Chooses one engine of a data-parallel server.
pub const RANK_HEADER: &str = "x-data-parallel-rank";
/// This header and this field each name the session for which an engine keeps KV in another store.
pub const SESSION_HEADER: &str = "x-session-id";
pub const SESSION_FIELD: &str = "session_id";

/// Carries a split request's KV from one replica to the other, and with this value asks for the prefill.
pub const TRANSFER_FIELD: &str = "kv_transfer_params";
pub const PREFILL_ONLY: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null}"#;

/// The oldest release that we support, as its major and minor numbers. Older ones ignore `cache_salt` on `/v1/messages`.
pub const OLDEST_VERSION: (u32, u32) = (0, 27);
/// What a model is for, by the first of these routes that its server has.
pub const KINDS: [(&str, &str); 6] = [
    ("/v1/chat/completions", "generate"),
    ("/v1/audio/transcriptions", "transcribe"),
    ("/v1/embeddings", "embed"),
    ("/v1/rerank", "rerank"),
    ("/classify", "classify"),
    ("/pooling", "pool"),
];

/// A completion's limit, if it sets none.
pub const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// What Whisper reports for a second of sound, where it streams.
pub const TOKENS_PER_AUDIO_SECOND: u64 = 100;
/// The default of `VLLM_MAX_AUDIO_DECODE_DURATION_S`.
pub const MAX_AUDIO_SECONDS: u32 = 600;
/// The ceiling on a request's `n`.
pub const MAX_CHOICES: i64 = 16_384;
/// vLLM closes an idle connection after five seconds, without warning.
pub const MAX_IDLE: Duration = Duration::from_secs(4);
/// Starts a line of a system prompt that differs in every request from some clients. vLLM drops the
/// line, so that such prompts still share a prefix.
pub const BILLING_LINE: &str = "x-anthropic-billing-header";

/// The routes that the poller uses.
pub mod path {
    pub const HEALTH: &str = "/health";
    pub const METRICS: &str = "/metrics";
    pub const VERSION: &str = "/version";
    pub const OPENAPI: &str = "/openapi.json";
    pub const MODELS: &str = "/v1/models";
    pub const LOAD_ADAPTER: &str = "/v1/load_lora_adapter";
    pub const UNLOAD_ADAPTER: &str = "/v1/unload_lora_adapter";
    pub const KV_EVENT_SOURCES: &str = "/kv_event_sources";
}

/// What the poller reads on a metrics page.
#[derive(Clone, Copy)]
pub enum Series {
    Running,
    Waiting,
    KvUsage,
    PrefixQueries,
    PrefixHits,
    /// Tokens that came from another engine or store.
    ExternalHits,
    /// A series that only a replica with `NixlConnector` has.
    Nixl,
    Tokens,
    SleepState,
    Adapters,
    CacheSize,
}

impl Series {
    pub const PREFIX: &str = "vllm:";

    /// `name` follows the prefix.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "num_requests_running" => Self::Running,
            "num_requests_waiting" => Self::Waiting,
            "kv_cache_usage_perc" => Self::KvUsage,
            "prefix_cache_queries_total" => Self::PrefixQueries,
            "prefix_cache_hits_total" => Self::PrefixHits,
            "external_prefix_cache_hits_total" => Self::ExternalHits,
            "nixl_num_failed_transfers_total" => Self::Nixl,
            "generation_tokens_total" | "prompt_tokens_total" => Self::Tokens,
            "engine_sleep_state" => Self::SleepState,
            "lora_requests_info" => Self::Adapters,
            "cache_config_info" => Self::CacheSize,
            _ => return None,
        })
    }
}
