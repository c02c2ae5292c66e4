//! A tier as a request is served in it.

use std::sync::Arc;

use percent_encoding::{CONTROLS, utf8_percent_encode};
use scheduler::request::Tier;

use crate::api::service_tier::FLEX;
use crate::wire::http::fields::write_field;

pub struct NamedTier {
    pub name: Arc<str>,
    pub rules: Tier,
    /// The engine is asked to send a stream's tokens in groups of this many.
    pub tokens_per_event: Option<u32>,
    /// The line that names the tier in a reply.
    pub header: Vec<u8>,
}

impl NamedTier {
    pub fn new(name: &str, rules: Tier, tokens_per_event: Option<u32>) -> Self {
        let mut header = Vec::new();
        write_field(&mut header, "x-expediter-tier", utf8_percent_encode(name, CONTROLS).to_string());
        Self { name: name.into(), rules, tokens_per_event, header }
    }

    pub fn is_flex(&self) -> bool {
        *self.name == *FLEX
    }
}
