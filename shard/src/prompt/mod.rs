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
mod family;
mod measure;
mod media;
mod messages;
mod patterns;
mod python;
mod recording;
mod render;
mod responses;
mod size;
mod stand_ins;
mod template;
mod tokenizer;
mod turns;

pub use scheduler::demand::Prompt;

pub use self::measure::measure;
pub use self::recording::recording_seconds;
pub use self::size::{Fallback, Measured, Settings, TooLong};
pub use self::tokenizer::{FILES, LoadError, Tokenizer};
pub use self::turns::{finish, give_way};
pub use crate::api::route::Form;
