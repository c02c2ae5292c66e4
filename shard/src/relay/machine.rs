//! The relay's state and its inputs. Events and the time go in; a [`RelayAction`] and bytes for the client come out.
//!
//! The driver first sends the client the outbox, and then works on the latest action until that has an
//! outcome, or until an event that came meanwhile has led to another action.
//!
//! The transitions are in `starting`, `reading`, `waiting`, `splitting` and `ending`.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::attempt::Attempt;
use scheduler::engine::EngineId;

use super::account::Account;
use super::action::{Moving, RelayAction, RelayEvent};
use super::answer::Answer;
use super::latency::LatencyTracker;
use super::open_request::OpenRequest;
use super::order::Order;
use super::plan::Plan;
use super::split::Split;
use super::stop::Stop;
use crate::api::error::{ApiError, Code};
use crate::buffers::Share;
use crate::reporting::record::Part;
use crate::settings::Limits;
use crate::table::pool::{Endpoint, Pool};
use crate::wire::http::response::ResponseHead;

/// How often an open request is held against its targets.
pub(super) const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A write that takes longer has waited for the client.
const SLOW_WRITE: Duration = Duration::from_millis(50);
const ONLY_LATEST: &str = "an outcome comes only for the latest action";

pub struct Relay<'a> {
    pub action: Option<RelayAction>,
    /// The header lines of a stream that has yet to begin.
    pub stream_headers: Option<Vec<u8>>,
    /// The events that the client has yet to be sent.
    pub outbox: Vec<u8>,
    pub(super) account: &'a mut Account,
    pub(super) latency: &'a mut LatencyTracker,
    pub(super) pool: Arc<Pool>,
    pub(super) limits: Limits,
    /// The plan holds the body, so it is dropped as soon as no other attempt can follow.
    pub(super) plan: Option<Box<Plan>>,
    pub(super) current: Option<OpenAttempt>,
    /// Absent for a request that is not split, and from the first output on.
    pub(super) split: Option<Box<Split>>,
    /// When a stream gets its status line, if no output has come by then.
    pub(super) begins_at: Time,
    /// When the client was last offered something, or took it.
    pub(super) spoke_at: Time,
    pub(super) reviewed_at: Time,
    /// The body bytes of the present read, and the room that the read was given.
    pub(super) read_bytes: usize,
    pub(super) read_room: usize,
    pub(super) events_sent: u64,
    /// Names the response that the client has been told of.
    pub(super) identity: Option<Box<str>>,
    pub(super) share: Share,
}

/// The attempt that is under way.
pub(super) struct OpenAttempt {
    pub attempt: Attempt,
    pub endpoint: Arc<Endpoint>,
    pub heard_at: Time,
    pub is_sent: bool,
    pub has_met_404: bool,
    pub answer: Answer,
}

impl OpenAttempt {
    pub fn engine_id(&self) -> EngineId {
        self.attempt.engine().id
    }
}

impl<'a> Relay<'a> {
    pub fn new(request: &'a mut OpenRequest, order: Box<Order>, limits: Limits, now: Time) -> Self {
        let OpenRequest { account, latency } = request;
        let pool = Arc::clone(&order.model.pool);
        let share = order.share.sibling();
        let begins_at = match limits.begin_stream_after {
            Some(patience) if order.call.is_streamed => account.started + patience,
            _ => Time::MAX,
        };
        if !order.call.is_streamed {
            latency.unseen_output = order.demand.output_limit.unwrap_or(pool.weights.default_output_tokens);
        }
        // A wait for the shard is part of the wait that the tier allows.
        let plan = Plan::new(order, account.story.client, account.received.saturating_sub(account.backlog));
        let mut relay = Self {
            action: None,
            stream_headers: None,
            outbox: Vec::new(),
            account,
            latency,
            pool,
            limits,
            plan: Some(plan),
            current: None,
            split: None,
            begins_at,
            spoke_at: now,
            reviewed_at: now,
            read_bytes: 0,
            read_room: 0,
            events_sent: 0,
            identity: None,
            share,
        };
        relay.admit(now);
        relay
    }

    pub fn deadline(&self) -> Time {
        let next_look = match &self.current {
            Some(current) => {
                current.attempt.next_look(self.limits.silence_timeout).min(current.attempt.next_room_check())
            }
            None => match self.latency.output_due(self.account) {
                Some(due) => due.max(self.reviewed_at) + REVIEW_INTERVAL,
                None => Time::MAX,
            },
        };
        let next_keep_alive = self.spoke_at + self.limits.keep_alive_interval;
        next_look.min(self.begins_at).min(next_keep_alive)
    }

    pub fn is_streaming(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.answer.relayed().is_some())
    }

    pub fn handle_bytes(&mut self, bytes: &[u8]) {
        self.read_bytes += bytes.len();
        if let Some(current) = &mut self.current {
            current.answer.handle_bytes(bytes, &mut self.outbox);
        }
    }

    // Each caller has one kind of event, so that only its arm is left.
    #[inline]
    pub fn handle(&mut self, event: RelayEvent, now: Time) {
        match event {
            RelayEvent::Bound(moving) => self.handle_bound(*moving, now),
            RelayEvent::Admitted(admitted) => {
                self.account.story.end_wait(now);
                match admitted {
                    Ok(grant) => self.handle_grant(*grant, now),
                    Err(refusal) => self.handle_refusal(refusal, now),
                }
            }
            RelayEvent::Loaded(true) => self.send(),
            RelayEvent::Loaded(false) => self.handle_missing_adapter(now),
            RelayEvent::Sent => self.current.as_mut().expect(ONLY_LATEST).is_sent = true,
            RelayEvent::Head(head) => self.handle_head(head, now),
            RelayEvent::Read(read) => self.handle_read(read, now),
            RelayEvent::CaughtUp => self.stop_attempt(Stop::Left, now),
            RelayEvent::Written => self.handle_written(now),
            RelayEvent::Timeout => self.handle_timeout(now),
            RelayEvent::Stop(stop) => self.handle_stop(stop, now),
        }
    }

    fn handle_bound(&mut self, moving: Moving, now: Time) {
        let Moving { mut order, holdings, .. } = moving;
        self.account.holdings = Some(holdings);
        self.account.note_order(&mut order);
        self.pool = Arc::clone(&order.model.pool);
        self.plan = Some(Plan::new(order, self.account.story.client, now));
        self.admit(now);
    }

    fn handle_missing_adapter(&mut self, now: Time) {
        let plan = self.plan.as_ref().expect(ONLY_LATEST);
        let name = plan.order.adapter().map_or("", |source| &source.name);
        let error = ApiError::new(Code::AdapterUnavailable, format!("The adapter `{name}` could not be loaded."));
        self.stop_attempt(error.into(), now);
    }

    fn handle_head(&mut self, mut head: ResponseHead, now: Time) {
        // The one token of a first leg must never reach the client, even if its replica streams it.
        if self.part() == Part::Prefill {
            head.is_event_stream = false;
        }
        let current = self.current.as_mut().expect(ONLY_LATEST);
        let plan = self.plan.as_ref().expect(ONLY_LATEST);
        if let Some(logged) = self.account.story.attempt_log.last_mut() {
            logged.headers = Some(now - self.account.started - logged.began);
            logged.status = Some(head.status);
        }
        current.answer = Answer::begin(head, &plan.order, &self.limits, &self.share);
        self.action = Some(RelayAction::Read(0));
    }

    fn handle_written(&mut self, now: Time) {
        let took = now.saturating_sub(self.spoke_at);
        self.spoke_at = now;
        if took > SLOW_WRITE {
            self.latency.client_delay += took;
            if let Some(current) = &mut self.current {
                current.attempt.handle_slow_client(now);
                current.heard_at = now;
            }
        }
        self.count_memory();
    }

    fn handle_stop(&mut self, stop: Stop, now: Time) {
        self.account.story.end_wait(now);
        let may_have_backlog = self.is_streaming() && !self.latency.client_delay.is_zero();
        match stop {
            Stop::Left if may_have_backlog => self.action = Some(RelayAction::CatchUp),
            stop => self.stop_attempt(stop, now),
        }
    }
}
