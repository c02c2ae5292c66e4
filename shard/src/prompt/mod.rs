//! What a request's prompt will cost: its tokens, and the chained hashes of its blocks.
//!
//! Each dialect reads its request into one borrowed conversation, which is rendered and tokenized as
//! vLLM will do it. What cannot be reproduced is estimated from its bytes, with the reason.

mod bounded;
mod cache;
mod chat;
mod conversation;
mod encoder;
mod estimate;
mod excerpt;
mod family;
mod fields;
mod measure;
mod media;
mod memory;
mod messages;
mod patterns;
mod python;
mod recall;
mod recording;
mod render;
mod responses;
mod size;
mod template;
mod tokenizer;
mod turns;

pub use scheduler::demand::Prompt;

pub use self::encoder::prepare_thread;
pub use self::measure::measure;
pub use self::recording::recording_seconds;
pub use self::size::{Fallback, Measured, Settings, TooLong};
pub use self::tokenizer::{FILES, LoadError, Tokenizer};
pub use self::turns::{finish, give_way};
pub use crate::api::route::Form;

/// The memory that the known starts of conversations take.
pub fn remembered_bytes() -> usize {
    std::sync::LazyLock::get(&memory::MEMORY).map_or(0, memory::Memory::bytes)
}
