//! The shards' side of a pool's queue: a ticket goes in, and a grant or a refusal comes back.
//!
//! A grant is the ledger's guard itself, so one that nobody claims releases its replica.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::channel::Sender;
use futures_channel::oneshot;
use scheduler::request::Request;
use scheduler::router::{Grant, Refusal};
use scopeguard::ScopeGuard;

pub type TicketReply = oneshot::Sender<Result<Grant, Refusal>>;

/// A connection has one ticket at a time and wakes are merged, which bounds the channel.
pub enum QueueMessage {
    Ticket {
        number: u64,
        request: Box<Request>,
        reply: TicketReply,
    },
    Cancel {
        number: u64,
    },
    /// Room may have come free.
    Wake,
    /// Nobody can reach the pool any more.
    Close,
}

pub struct WaitingRoom {
    queue: Sender<QueueMessage>,
    next_number: AtomicU64,
}

impl WaitingRoom {
    pub fn new(queue: Sender<QueueMessage>) -> Self {
        Self { queue, next_number: AtomicU64::new(0) }
    }

    /// The queue answers by the request's deadline. Dropping the future gives the ticket up.
    pub async fn wait(&self, request: Box<Request>) -> Result<Grant, Refusal> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let (reply, outcome) = oneshot::channel();
        self.send(QueueMessage::Ticket { number, request, reply });
        let cancel_on_drop = scopeguard::guard((), |()| self.send(QueueMessage::Cancel { number }));
        let outcome = outcome.await;
        ScopeGuard::into_inner(cancel_on_drop);
        outcome.unwrap_or(Err(Refusal::NoHealthyReplica))
    }

    pub fn wake(&self) {
        self.send(QueueMessage::Wake);
    }

    fn send(&self, message: QueueMessage) {
        // The queue runs until we close it.
        let _ = self.queue.send(message);
    }
}

impl Drop for WaitingRoom {
    fn drop(&mut self) {
        self.send(QueueMessage::Close);
    }
}
