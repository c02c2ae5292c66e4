//! The relay's transitions. Events and the time go in; an [`Action`] and bytes for the client come out.
//!
//! Its driver first sends the client the outbox, and then works on the latest action until that has an
//! outcome, or until an event that came meanwhile has led to another action.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::attempt::Attempt;

use super::account::Account;
use super::action::{Action, Event, Moving};
use super::answer::Answer;
use super::order::Order;
use super::plan::Plan;
use super::split::Split;
use super::stop::Stop;
use crate::api::error::{ApiError, Code};
use crate::buffers::Share;
use crate::reporting::record::Part;
use crate::settings::Limits;
use crate::table::pool::{Endpoint, Pool};

/// How often an open request is held against its targets.
pub(super) const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A write that takes longer has waited for the client.
const SLOW_WRITE: Duration = Duration::from_millis(50);

pub struct Relay<'a> {
    pub action: Option<Action>,
    /// The header lines of a stream that has yet to begin, and its events.
    pub stream_headers: Option<Vec<u8>>,
    pub outbox: Vec<u8>,
    pub(super) account: &'a mut Account,
    pub(super) pool: Arc<Pool>,
    pub(super) limits: Limits,
    /// It holds the body, so it is dropped as soon as no other attempt can follow.
    pub(super) plan: Option<Box<Plan>>,
    pub(super) leg: Option<Leg>,
    /// Until the first output.
    pub(super) split: Option<Box<Split>>,
    /// When a stream gets its status line, if no output has come by then.
    pub(super) begins_at: Time,
    /// When the client was last offered something, or took it.
    pub(super) spoke_at: Time,
    pub(super) reviewed_at: Time,
    /// The body bytes of the present read, and the room that it was given.
    pub(super) read_bytes: usize,
    pub(super) read_room: usize,
    pub(super) events_sent: u64,
    /// Of the response that the client has been told of.
    pub(super) identity: Option<Box<str>>,
    pub(super) share: Share,
}

/// One attempt.
pub(super) struct Leg {
    pub attempt: Attempt,
    pub endpoint: Arc<Endpoint>,
    pub part: Part,
    pub heard_at: Time,
    pub is_sent: bool,
    pub has_met_404: bool,
    pub answer: Answer,
}

impl<'a> Relay<'a> {
    pub fn new(account: &'a mut Account, order: Box<Order>, limits: Limits, now: Time) -> Self {
        let (pool, share) = (Arc::clone(&order.model.pool), order.share.sibling());
        let patience = limits.begin_stream_after.filter(|_| order.call.is_streamed);
        let begins_at = patience.map_or(Time::MAX, |patience| account.started + patience);
        let limit = order.demand.output_limit.unwrap_or(pool.weights.default_output_tokens);
        account.story.unseen_output = if order.call.is_streamed { 0 } else { limit };
        let plan = Some(Plan::new(order, account.story.client, account.received));
        let (action, stream_headers, outbox, leg, split, read_bytes, read_room, events_sent, identity) =
            Default::default();
        let mut relay = Self {
            action,
            stream_headers,
            outbox,
            account,
            pool,
            limits,
            plan,
            leg,
            split,
            begins_at,
            spoke_at: now,
            reviewed_at: now,
            read_bytes,
            read_room,
            events_sent,
            identity,
            share,
        };
        relay.admit(now);
        relay
    }

    pub fn deadline(&self) -> Time {
        let look = match &self.leg {
            Some(leg) => leg.attempt.next_look(self.limits.silence_timeout),
            None => self.account.output_due().map_or(Time::MAX, |due| due.max(self.reviewed_at) + REVIEW_INTERVAL),
        };
        look.min(self.begins_at).min(self.spoke_at + self.limits.keep_alive_interval)
    }

    pub fn is_streaming(&self) -> bool {
        self.leg.as_ref().is_some_and(|leg| leg.answer.relayed().is_some())
    }

    pub fn handle_bytes(&mut self, bytes: &[u8]) {
        self.read_bytes += bytes.len();
        self.leg.iter_mut().for_each(|leg| leg.answer.handle_bytes(bytes, &mut self.outbox));
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        if matches!(event, Event::Admitted(_) | Event::Stop(_)) {
            let story = &mut self.account.story;
            story.queued += story.queued_at.take().map_or(Duration::ZERO, |since| now - since);
        }
        match (event, &mut self.leg, &self.plan) {
            (Event::Read(read), ..) => self.handle_read(read, now),
            (Event::Written, leg, _) => {
                let took = now.saturating_sub(std::mem::replace(&mut self.spoke_at, now));
                if took > SLOW_WRITE {
                    self.account.story.client_delay += took;
                    if let Some(leg) = leg {
                        leg.attempt.handle_slow_client(now);
                        leg.heard_at = now;
                    }
                }
                self.count_memory();
            }
            (Event::Timeout, ..) => self.handle_timeout(now),
            (Event::Stop(Stop::Left), Some(leg), _)
                if !self.account.story.client_delay.is_zero() && leg.answer.relayed().is_some() =>
            {
                self.action = Some(Action::CatchUp);
            }
            (Event::CaughtUp, ..) => self.end_attempt(Err(Stop::Left), now),
            (Event::Stop(stop), ..) => self.end_attempt(Err(stop), now),
            (Event::Bound(moving), ..) => {
                let Moving { mut order, holdings, .. } = *moving;
                self.account.holdings = Some(holdings);
                self.account.note_order(&mut order);
                self.pool = Arc::clone(&order.model.pool);
                self.plan = Some(Plan::new(order, self.account.story.client, now));
                self.admit(now);
            }
            (Event::Admitted(admitted), ..) => self.seat(admitted.map(|grant| *grant), now),
            (Event::Loaded(true), ..) => self.send(false),
            (Event::Loaded(false), _, Some(plan)) => {
                let name = plan.order.adapter().map_or("", |source| &source.name);
                let error =
                    ApiError::new(Code::AdapterUnavailable, format!("The adapter `{name}` could not be loaded."));
                self.end_attempt(Err(error.into()), now);
            }
            (Event::Sent, Some(leg), _) => leg.is_sent = true,
            (Event::Head(head), Some(leg), Some(plan)) => {
                if let Some(noted) = self.account.story.attempt_log.last_mut() {
                    (noted.headers, noted.status) = (Some(now - self.account.started - noted.began), Some(head.status));
                }
                leg.answer = Answer::begin(head, &plan.order, &self.limits, &self.share);
                self.action = Some(Action::Read(0));
            }
            _ => unreachable!("an outcome comes only for the latest action"),
        }
    }
}
