//! Takes a call to a replica and brings its answer back.
//!
//! The client hears nothing until there is output, so an attempt that fails before then is
//! invisible, and an error gets its proper status. From then on nothing is held back.

mod attempt;
mod deliver;

pub use attempt::attempt_until_committed;
pub use deliver::deliver;
use scheduler::ledger::Charge;

use crate::api::error::{ApiError, Code};
use crate::api::stream::EventStream;
use crate::upstream::{Upstream, UpstreamError};

/// What an attempt that succeeded has got so far.
pub struct Answer {
    /// The replica's header lines for the client.
    headers: Vec<u8>,
    content: Content,
    charge: Charge,
}

enum Content {
    Whole { status: u16, body: Vec<u8> },
    Stream { upstream: Box<Upstream>, events: Box<EventStream> },
}

impl From<UpstreamError> for ApiError {
    fn from(error: UpstreamError) -> Self {
        match error {
            UpstreamError::Unreachable(_) => {
                Self::new(Code::ReplicaUnreachable, format!("The replica is unreachable: {error}."))
            }
            _ => Self::new(Code::ReplicaFailed, format!("The replica failed: {error}.")),
        }
    }
}

/// Feeds `events` from one read. May be dropped and called again without losing any.
async fn read_events(upstream: &mut Upstream, events: &mut EventStream) {
    match upstream.read_body(|bytes| events.handle_bytes(bytes)).await {
        Err(error) => events.fail(error.into()),
        // The SDKs would take a stream that just stops for a success.
        Ok(()) if upstream.is_finished() && events.progress.ending.is_none() => {
            events.fail(ApiError::new(Code::ReplicaFailed, "The replica failed: its stream stopped before the end."));
        }
        Ok(()) => {}
    }
}

fn silent_for(wait: std::time::Duration) -> ApiError {
    ApiError::new(Code::ReplicaTimeout, format!("The replica was silent for {wait:.1?}, past silence_timeout."))
}
