//! What the relay asks its driver to do, and what the driver tells it.

use std::sync::Arc;

use bytes::Bytes;
use scheduler::adapters::Source;
use scheduler::request::Request;
use scheduler::router::{Grant, Refusal};

use super::order::Order;
use super::stop::Stop;
use crate::api::error::ApiError;
use crate::io::socket::Pieces;
use crate::limits::allowance::Holdings;
use crate::table::pool::{Dispatch, Endpoint};
use crate::table::tenant::Caller;
use crate::wire::http::response::ResponseHead;

pub enum RelayAction {
    /// The order has moved to another pool, which counts prompts in its own way, and has its own weight and price.
    Bind(Box<Moving>),
    Queue(Arc<Dispatch>, Box<Request>),
    LoadAdapter(Arc<Endpoint>, Box<Source>),
    Send(Arc<Endpoint>, Pieces),
    /// Read more of the answer, with room for this many bytes. Any other action ends the use of its connection.
    Read(usize),
    /// A slow client has left. Read what the replica had sent meanwhile, for the bill alone.
    CatchUp,
    End(Last),
}

/// A request between two pools, which holds only its place in `requests_per_minute`.
pub struct Moving {
    pub order: Box<Order>,
    pub caller: Caller,
    pub holdings: Holdings,
}

/// What is still to be done for the client.
pub enum Last {
    Answer(Box<ResponseHead>, Bytes),
    /// The outbox ends the stream, and `is_whole` if the replica ended it properly.
    Events {
        is_whole: bool,
    },
    Stop(Stop),
}

pub enum RelayEvent {
    Bound(Box<Moving>),
    Admitted(Result<Box<Grant>, Refusal>),
    /// Whether the replica now has the adapter.
    Loaded(bool),
    /// The request is leaving, which a connection may delay.
    Sent,
    Head(ResponseHead),
    /// A read is over, whose bytes went to [`handle_bytes`](super::Relay::handle_bytes). True at the end of the body.
    Read(Result<bool, ApiError>),
    CaughtUp,
    /// The write of the outbox is over.
    Written,
    /// The relay's [`deadline`](super::Relay::deadline) has come.
    Timeout,
    Stop(Stop),
}
