//! A request whose prefill runs on one replica and its answer on another, as vLLM's `NixlConnector` has it.
//!
//! The first leg asks for one token, and its reply says where the prompt's KV lies. The second is the
//! client's own request with those words added.

use std::ops::Range;

use scheduler::attempt::{Booking, Lease};
use scheduler::engine::EngineId;
use scheduler::router::Grounds;

use super::order::Order;
use crate::api::call::Change;
use crate::api::defaults;
use crate::api::error::ApiError;
use crate::api::route::{Form, Route};
use crate::vllm::{PREFILL_ONLY, TRANSFER_FIELD};
use crate::wire::http::response::ResponseHead;
use crate::wire::json::Object;

/// With any of these, the replica that answers has to see the prompt's own tokens, or reads the KV more than once.
const UNSAFE_FIELDS: [&str; 4] = ["prompt_logprobs", "echo", "use_beam_search", "prompt_embeds"];

#[derive(Default)]
pub struct Split {
    /// Until the prefill is over.
    pub second_leg: Option<Box<(Booking, Grounds)>>,
    /// For the body of the present leg.
    pub changes: Vec<Change>,
    pub lease: Option<Lease>,
    /// It failed the second leg. If it now serves the request whole, the fault was the prefill replica's.
    pub doubted: Option<EngineId>,
}

/// The KV is freed once it has been read, so there can be only one sequence. An adapter would need a slot on both replicas.
pub fn is_safe(order: &Order) -> bool {
    let Order { call, demand, .. } = order;
    let is_set = |field: &&str| !["null", "false"].contains(&call.fields().get(field).0);
    matches!(call.route.form, Some(Form::Chat | Form::Completion | Form::Responses | Form::Messages))
        && demand.sequences() == 1
        && demand.output_limit.is_none_or(|limit| limit > 1)
        && order.adapter().is_none()
        && !order.exceeds_context()
        // The first leg's one token is no tool call, which the engine may take for an error.
        && !defaults::forces_tool(call.fields())
        && !UNSAFE_FIELDS.iter().any(is_set)
}

impl Split {
    pub fn new(route: &Route, second_leg: Box<(Booking, Grounds)>) -> Box<Self> {
        let mut changes = vec![Change::set(TRANSFER_FIELD, PREFILL_ONLY), Change::set("stream", false)];
        changes.extend(route.limit_fields.iter().map(|field| Change::set(field, 1)));
        changes.extend(["stream_options", "stream_interval", "min_tokens"].map(|field| Change::set(field, "")));
        Box::new(Self { second_leg: Some(second_leg), changes, ..Self::default() })
    }

    /// Readies the second leg from the first one's reply, and gives the cached tokens in that.
    pub fn handle_reply(&mut self, route: &Route, head: &ResponseHead, body: &[u8]) -> Result<Option<u64>, ApiError> {
        if head.status != 200 {
            return Err(ApiError::from_engine(Some(head.status), body));
        }
        let usage = route.read_answer(body).map_err(ApiError::replica_failed)?;
        let reply = str::from_utf8(body).ok().and_then(|text| Object::parse(text).ok());
        let place =
            reply.map(|reply| reply.get(TRANSFER_FIELD)).filter(|place| place.at("remote_block_ids").is_array());
        let place = place.ok_or_else(|| {
            ApiError::replica_failed("it did not say where the prefill lies; does it run NixlConnector?")
        })?;
        self.changes = vec![Change::set(TRANSFER_FIELD, place.0)];
        Ok(usage.and_then(|usage| usage.cached_tokens))
    }
}

/// Where `json` has another count of cached tokens than the prefill replica's. Older releases count what they fetched.
pub fn wrong_count(json: &[u8], cached_tokens: u64) -> Option<Range<usize>> {
    const KEY: &[u8] = b"\"cached_tokens\":";
    let start = memchr::memmem::rfind(json, KEY)? + KEY.len();
    let digits = start..start + json[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    (!digits.is_empty() && json[digits.clone()] != *cached_tokens.to_string().as_bytes()).then_some(digits)
}
