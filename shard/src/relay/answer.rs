//! What one replica has answered so far.

use bytes::Bytes;

use super::order::Order;
use crate::api::call::Call;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::stream::EventStream;
use crate::buffers::{Buffer, Share};
use crate::settings::Limits;
use crate::wire::http::response::ResponseHead;

/// An answer or an event up to this size is not thrown away for want of room, since its work is done.
pub const SPARED_BYTES: usize = 64 << 10;

#[expect(clippy::large_enum_variant, reason = "a stream is the usual case, and is read for every token")]
pub enum Answer {
    Awaited,
    /// The body is held until it is whole, so that a truncated one can still be an error.
    Whole(Box<ResponseHead>, Buffer),
    Stream(StreamedAnswer),
}

pub struct StreamedAnswer {
    pub events: EventStream,
    /// Present until there is output. A 200 proves nothing, since vLLM sends it before the prefill,
    /// and may follow it with an error event.
    pub held: Option<Box<Held>>,
    /// How many of the events the relay has acted on.
    pub events_noted: u64,
}

/// What a replica has sent of a stream before its first output.
pub struct Held {
    pub headers: Vec<u8>,
    pub events: Vec<u8>,
}

impl Answer {
    pub fn begin(head: ResponseHead, order: &Order, limits: &Limits, share: &Share) -> Self {
        let Order { call, demand, .. } = order;
        if head.status == 200 && head.is_event_stream && call.is_streamed {
            let prompts = demand.prompts.len() as u32;
            return Self::Stream(StreamedAnswer {
                events: EventStream::new(
                    call.route.dialect,
                    limits.max_event,
                    call.shown_usage,
                    prompts,
                    demand.choices,
                ),
                held: Some(Box::new(Held { headers: head.forwarded, events: Vec::new() })),
                events_noted: 0,
            });
        }
        let mut body = Buffer::new(share.sibling(), head.framing.length(), limits.max_answer);
        body.spared = SPARED_BYTES;
        Self::Whole(Box::new(head), body)
    }

    /// Events that are not held go to `outbox`.
    pub fn handle_bytes(&mut self, bytes: &[u8], outbox: &mut Vec<u8>) {
        match self {
            Self::Awaited => {}
            Self::Whole(_, body) => body.push(bytes),
            Self::Stream(stream) => {
                let out = match &mut stream.held {
                    Some(held) => &mut held.events,
                    None => outbox,
                };
                stream.events.handle_bytes(bytes, out);
            }
        }
    }

    pub fn stream(&self) -> Option<&StreamedAnswer> {
        if let Self::Stream(stream) = self { Some(stream) } else { None }
    }

    /// The stream, once the client is getting it.
    pub fn relayed(&self) -> Option<&EventStream> {
        let stream = self.stream()?;
        stream.held.is_none().then_some(&stream.events)
    }

    /// The memory that events take on their way.
    pub fn held_bytes(&self) -> usize {
        let Some(stream) = self.stream() else { return 0 };
        let held_back = stream.held.as_ref().map_or(0, |held| held.events.capacity());
        stream.events.held_bytes() + held_back
    }
}

/// The counts in a whole answer, or why it is not passed on as it is.
pub fn read_whole(
    head: &ResponseHead,
    body: &Bytes,
    call: &Call,
    has_adapter: bool,
) -> Result<Option<Usage>, ApiError> {
    let failed = |code, cause| ApiError::new(code, format!("The replica answered {}: {cause}.", head.status));
    match head.status {
        200..=299 if call.is_streamed => Err(failed(Code::ReplicaFailed, "it did not stream")),
        200..=299 => call.route.read_answer(body).map_err(|cause| failed(Code::ReplicaFailed, cause)),
        300..=399 => Err(failed(Code::ReplicaFailed, "redirects are not followed")),
        // Passed on, this would tell the client that its own key is wrong.
        401 => Err(failed(Code::ReplicaFailed, "it refuses the gateway's key")),
        404 if has_adapter => Err(failed(Code::AdapterUnavailable, "it does not keep the adapter")),
        // The replica has restarted with another model since it was last asked. A route that it lacks has another body.
        404 if memchr::memmem::find(body, b"does not exist").is_some() => {
            Err(failed(Code::ReplicaUnreachable, "it does not serve the pool's model"))
        }
        status => {
            let mut error = ApiError::from_engine(Some(status), body);
            error.headers.clone_from(&head.forwarded);
            Err(error)
        }
    }
}
