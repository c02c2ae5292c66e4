//! Simulated replicas that speak vLLM's HTTP over real sockets.
//!
//! A replica lives on one thread, so its state needs no locks. Its tokens come from the
//! [engine model](crate::engine), run in real time, or at a fixed pace for measuring overhead.

mod adapters;
mod as_chat;
mod completion;
mod connection;
mod content;
mod driver;
mod embeddings;
mod error;
mod fields;
mod fleet;
mod kv_events;
mod messages;
mod metrics;
mod named;
mod pace;
mod replica;
mod reply;
mod request;
mod responses;
mod routes;
mod settings;
mod sickness;
mod transfer;
mod words;

pub use fleet::Fleet;
pub use settings::Settings;

/// A model's tokenizer and chat template.
pub trait Tokenize: Send + Sync {
    fn text(&self, text: &str) -> Vec<u32>;

    /// The prompt of a chat request, or `None` if the template cannot render it.
    fn chat(&self, request_body: &str) -> Option<Vec<u32>>;
}

/// The vLLM release whose replies are imitated. As a macro, it can be part of a constant.
macro_rules! vllm_version {
    () => {
        "0.33.0"
    };
}
use vllm_version;

/// Seconds since the Unix epoch.
fn unix_time() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
