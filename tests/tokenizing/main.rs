//! Finding a tokenizer, loading it, and getting from it the ids that vLLM gets.

mod chat;
mod embedding;
mod families;
mod hidden;
mod hub;
mod loading;
mod memory;
mod real_model;
mod toy;
