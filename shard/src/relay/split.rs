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
use crate::api::error::{ApiError, Code};
use crate::api::route::{Form, Route};
use crate::reporting::record::Part;
use crate::vllm::{PREFILL_ONLY, TRANSFER_FIELD};
use crate::wire::http::response::ResponseHead;
use crate::wire::json::Object;

/// With any of these, the replica that answers has to see the prompt's own tokens, or reads the KV more than once.
const UNSAFE_FIELDS: [&str; 4] = ["prompt_logprobs", "echo", "use_beam_search", "prompt_embeds"];
/// The first leg is not streamed and has one token, so it goes without these.
const DECODE_FIELDS: [&str; 3] = ["stream_options", "stream_interval", "min_tokens"];

/// Where a split request stands. The states follow each other in this order, and the first output ends any of them.
pub enum Split {
    /// The present attempt is the first leg. The second has its room on another replica.
    Prefill { second_leg: Box<(Booking, Grounds)>, changes: Vec<Change> },
    /// The present attempt is the second leg, for which the prefill replica keeps the KV.
    Decode { lease: Lease, changes: Vec<Change> },
    /// The second leg has failed on `decoder`, and the request goes on unsplit. If the same replica now
    /// serves it, the fault was the prefill replica's.
    Undone { lease: Lease, decoder: EngineId },
}

impl Split {
    pub fn begin(route: &Route, second_leg: Box<(Booking, Grounds)>) -> Box<Self> {
        let mut changes = vec![Change::set(TRANSFER_FIELD, PREFILL_ONLY), Change::set("stream", false)];
        for field in route.limit_fields {
            changes.push(Change::set(field, 1));
        }
        for field in DECODE_FIELDS {
            changes.push(Change::set(field, ""));
        }
        Box::new(Self::Prefill { second_leg, changes })
    }

    /// What the present attempt's replica is asked to do.
    pub fn part(&self) -> Part {
        match self {
            Self::Prefill { .. } => Part::Prefill,
            Self::Decode { .. } => Part::Decode,
            Self::Undone { .. } => Part::Whole,
        }
    }

    /// For the body of the present attempt.
    pub fn changes(&self) -> &[Change] {
        match self {
            Self::Prefill { changes, .. } | Self::Decode { changes, .. } => changes,
            Self::Undone { .. } => &[],
        }
    }
}

/// Whether a request may be split.
pub fn is_safe(order: &Order) -> bool {
    let Order { call, demand, .. } = order;
    let is_set = |field: &&str| !["null", "false"].contains(&call.fields().get(field).0);
    matches!(call.route.form, Some(Form::Chat | Form::Completion | Form::Responses | Form::Messages))
        // The KV is freed once it has been read, so there can be only one sequence.
        && demand.sequences() == 1
        && demand.output_limit.is_none_or(|limit| limit > 1)
        // An adapter would need a slot on both replicas.
        && order.adapter().is_none()
        && !order.exceeds_context()
        // The first leg's one token is no tool call, which the engine may take for an error.
        && !defaults::forces_tool(call.fields())
        && !UNSAFE_FIELDS.iter().any(is_set)
}

/// Whether the split itself may have caused a leg's error. Otherwise the replica that was to answer has
/// failed as it would have without one.
pub fn may_have_caused(error: &ApiError, part: Part) -> bool {
    match error.code {
        Code::ShuttingDown => false,
        _ if part == Part::Prefill => true,
        Code::EngineError => matches!(error.status, 400 | 500 | 502),
        Code::ReplicaTimeout => true,
        _ => false,
    }
}

/// What the first leg's replica said.
pub struct PrefillReply {
    /// Tells the second leg's replica where the KV lies.
    pub transfer: Change,
    pub cached_tokens: Option<u64>,
}

impl PrefillReply {
    pub fn read(route: &Route, head: &ResponseHead, body: &[u8]) -> Result<Self, ApiError> {
        if head.status != 200 {
            return Err(ApiError::from_engine(Some(head.status), body));
        }
        let usage = route.read_answer(body).map_err(ApiError::replica_failed)?;
        let reply = str::from_utf8(body).ok().and_then(|text| Object::parse(text).ok());
        match reply.map(|reply| reply.get(TRANSFER_FIELD)) {
            Some(place) if place.at("remote_block_ids").is_array() => Ok(Self {
                transfer: Change::set(TRANSFER_FIELD, place.0),
                cached_tokens: usage.and_then(|usage| usage.cached_tokens),
            }),
            _ => Err(ApiError::replica_failed("it did not say where the prefill lies; does it run NixlConnector?")),
        }
    }
}

/// Where `json` has another count of cached tokens than the prefill replica's. Older releases count what they fetched.
pub fn wrong_count(json: &[u8], cached_tokens: u64) -> Option<Range<usize>> {
    const KEY: &[u8] = b"\"cached_tokens\":";
    let start = memchr::memmem::rfind(json, KEY)? + KEY.len();
    let length = json[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let place = start..start + length;
    let is_wrong = length > 0 && json[place.clone()] != *cached_tokens.to_string().as_bytes();
    is_wrong.then_some(place)
}
