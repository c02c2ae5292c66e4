//! OpenAI's Batch API.

pub mod client;
mod endings;
mod files;
mod lines;
mod takeover;
