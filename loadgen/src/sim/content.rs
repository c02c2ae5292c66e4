//! What the body of a reply consists of.

use std::task::{Context, Poll};

use bytes::Bytes;

use super::reply::Events;

type PollEvent = dyn FnMut(&mut Context<'_>) -> Poll<Option<Bytes>>;

pub(super) enum Content {
    Whole(Bytes),
    /// Each event goes out as a chunk of its own.
    Events(Box<Events>),
    /// The same, for the APIs whose events have names.
    Named(Box<PollEvent>),
    /// A stream whose events are all known at once.
    Chunks(std::vec::IntoIter<Bytes>),
    /// The connection closes.
    Cut,
    /// Nothing comes, ever.
    Silence,
}
