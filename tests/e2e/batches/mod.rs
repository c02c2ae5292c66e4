//! OpenAI's Batch API.

mod client;
mod endings;
mod files;
mod lines;
mod takeover;
