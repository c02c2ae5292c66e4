//! The relay's transitions. Events and the time go in; an [`Action`] and bytes for the client come out.
//!
//! Its driver first sends the client the outbox, and then works on the latest action until that has an
//! outcome, or until an event that came meanwhile has led to another action.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use scheduler::Time;
use scheduler::adapters::Source;
use scheduler::attempt::Lease;
use scheduler::attempt::{Attempt, Silence};
use scheduler::request::Request;
use scheduler::router::{Grant, Refusal};
use scheduler::speed::Transfer;

use super::account::Account;
use super::answer::{self, Answer, SPARED_BYTES, Stream};
use super::judging::HUNG;
use super::order::Order;
use super::plan::Plan;
use super::resume::Resume;
use super::split::{self, Split};
use super::story::{Stop, Work, silent_for};
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::api::route::Form;
use crate::api::tally::BYTES_PER_TOKEN;
use crate::buffers::{Overflow, Share};
use crate::io::socket::{MAX_TRANSFER_BYTES, Pieces, SMALL_WRITE_BYTES};
use crate::limits::allowance::Holdings;
use crate::reporting::punctuality::Holdup;
use crate::reporting::record::Part;
use crate::settings::Limits;
use crate::table::pool::{Dispatch, Endpoint, Pool};
use crate::table::tenant::Caller;
use crate::wire::http::response::ResponseHead;
use crate::wire::sse;

/// How often an open request is held against its targets.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A write that takes longer has waited for the client.
const SLOW_WRITE: Duration = Duration::from_millis(50);
/// What an ordinary stream's events take is part of its connection's cost, and is not asked of the budget.
const UNCOUNTED_BYTES: usize = 2 * SMALL_WRITE_BYTES;

pub enum Action {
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

/// A request between two pools. It holds only its place in `requests_per_minute`.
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

pub enum Event {
    Bound(Box<Moving>),
    Admitted(Result<Box<Grant>, Refusal>),
    Loaded(bool),
    /// The request is leaving, which a connection may delay.
    Sent,
    Head(ResponseHead),
    /// A read is over, whose bytes went to [`Relay::handle_bytes`]. True at the end of the body.
    Read(Result<bool, ApiError>),
    CaughtUp,
    /// The write of the outbox is over.
    Written,
    /// [`Relay::deadline`] has come.
    Timeout,
    Stop(Stop),
}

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
    begins_at: Time,
    /// When the client was last offered something, or took it.
    spoke_at: Time,
    reviewed_at: Time,
    /// The body bytes of the present read, and the room that it was given.
    read_bytes: usize,
    read_room: usize,
    pub(super) events_sent: u64,
    /// Of the response that the client has been told of.
    pub(super) identity: Option<Box<str>>,
    share: Share,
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

    fn handle_read(&mut self, read: Result<bool, ApiError>, now: Time) {
        // Reads grow while they come full, as long as the budget has room.
        self.read_room = (2 * std::mem::take(&mut self.read_bytes)).min(MAX_TRANSFER_BYTES);
        let has_room = self.count_memory();
        self.read_room *= usize::from(has_room);
        self.action = Some(Action::Read(self.read_room));
        let Some(Leg { answer, .. }) = &mut self.leg else { return };
        let (is_cramped, max_answer) = (!has_room && answer.held_bytes() > SPARED_BYTES, self.limits.max_answer);
        match answer {
            Answer::Stream(Stream { events, .. }) => {
                match read {
                    Ok(false) if is_cramped => events.overflow(Overflow::NoRoom),
                    // The SDKs would take a stream that just stops for a success.
                    Ok(true) if events.progress.ending.is_none() => {
                        events.fail(ApiError::replica_failed("its stream stopped before the end"));
                    }
                    Ok(_) => {}
                    Err(error) => events.fail(error),
                }
                self.relay_events(now);
            }
            Answer::Whole(_, body) => {
                let overflow = |why| ApiError::overflow(why, Code::AnswerTooLarge, "answer", max_answer);
                match body.spare().map_err(overflow).and(read) {
                    Ok(false) => {}
                    Ok(true) => self.take_whole(now),
                    Err(error) => self.end_attempt(Err(error.into()), now),
                }
            }
            Answer::Awaited => {}
        }
    }

    /// False if the budget has no room for what the answer holds.
    fn count_memory(&mut self) -> bool {
        let kept = self.plan.as_ref().and_then(|plan| plan.resume.as_ref()).map_or(0, Resume::held_bytes);
        let held = self.leg.as_ref().map_or(0, |leg| leg.answer.held_bytes());
        self.share.resize((self.read_room + held + kept + self.outbox.capacity()).saturating_sub(UNCOUNTED_BYTES))
    }

    fn take_whole(&mut self, now: Time) {
        let (Some(leg), Some(plan)) = (&mut self.leg, &self.plan) else { return };
        let Answer::Whole(head, body) = std::mem::replace(&mut leg.answer, Answer::Awaited) else { return };
        let (body, has_adapter) = (body.freeze(), plan.order.adapter().is_some());
        if leg.part == Part::Prefill {
            return self.hand_over(&head, &body, now);
        }
        // Another gateway may have unloaded the adapter.
        if head.status == 404 && has_adapter && !std::mem::replace(&mut leg.has_met_404, true) {
            return self.send(true);
        }
        match answer::read_whole(&head, &body, &plan.order.call, has_adapter) {
            Ok(counted) => {
                // A translation has no counts, and is little but its text.
                let text_bytes = if plan.order.call.route.form == Some(Form::Audio) { body.len() } else { 0 };
                let seen_tokens = (text_bytes / BYTES_PER_TOKEN) as u64;
                self.account.story.work = Some(Work { counted, seen_tokens, ..Work::default() });
                self.end_split();
                self.release(&Ok(counted), now);
                let cached = self.cached_tokens_to_show();
                let body =
                    match cached.and_then(|tokens| Some((split::wrong_count(&body, tokens)?, tokens.to_string()))) {
                        Some((place, tokens)) => {
                            [&body[..place.start], tokens.as_bytes(), &body[place.end..]].concat().into()
                        }
                        None => body,
                    };
                self.end(Last::Answer(head, body));
            }
            Err(error) => self.end_attempt(Err(error.into()), now),
        }
    }

    /// The prefill replica's count. Messages has no field of that name, except by chance in a tool's input.
    fn cached_tokens_to_show(&self) -> Option<u64> {
        self.account.story.prefill_cached.flatten().filter(|_| self.account.dialect() != Dialect::Messages)
    }

    /// The present attempt has its first output, so the client gets what was held back.
    fn commit(&mut self, [headers, first_events]: [Vec<u8>; 2], now: Time) {
        self.outbox.extend(first_events);
        self.begins_at = Time::MAX;
        self.end_split();
        let Account { story, stats, started, .. } = &mut *self.account;
        story
            .attempt_log
            .last_mut()
            .into_iter()
            .for_each(|noted| noted.first_token = Some(now - *started - noted.began));
        if !std::mem::replace(&mut story.has_begun, true) {
            self.stream_headers = Some(headers);
        }
        if story.committed.is_some() {
            return stats.borrow_mut().pool(&self.pool.name).resumes += 1;
        }
        (story.committed, story.work, story.is_replica_silent) = (Some(now), Some(Work::default()), false);
        self.account.judge_first_output(now);
        self.plan = self.plan.take().and_then(|mut plan| {
            plan.resume = Some(Resume::if_sound(&plan.order)?);
            Some(plan)
        });
    }

    /// This runs for every token.
    fn relay_events(&mut self, now: Time) {
        if let Some(Leg { answer: Answer::Stream(Stream { events, held, events_noted }), .. }) = &mut self.leg
            && let Some(held) = held.take_if(|held| events.has_answer() || held[1].len() > self.limits.max_event)
        {
            (self.identity, *events_noted) = (events.progress.identity.take(), 0);
            self.commit(*held, now);
        }
        let cached_tokens = self.cached_tokens_to_show();
        let Some(Leg { attempt, heard_at, answer: Answer::Stream(stream), .. }) = &mut self.leg else { return };
        let (Stream { events, held, events_noted }, Account { story, stats, .. }) = (stream, &mut *self.account);
        let progress = &mut events.progress;
        let new_events = progress.events_seen - std::mem::replace(events_noted, progress.events_seen);
        if new_events > 0 && (held.is_none() || (progress.has_opened && progress.ending.is_none())) {
            // An event may hold several tokens, and only running counts say how many.
            let counted = progress.running.output_tokens().filter(|_| progress.tally.events > 0);
            attempt.handle_event(counted.map_or(progress.tally.events, |tokens| tokens.max(1)), now);
            *heard_at = now;
        }
        if let Some(work) = story.work.as_mut().filter(|_| held.is_none()) {
            work.counted = progress.usage;
        }
        if let Some(tokens) = cached_tokens.filter(|_| progress.usage.is_some())
            && let Some(place) = split::wrong_count(&self.outbox, tokens)
        {
            self.outbox.splice(place, tokens.to_string().into_bytes());
        }
        if new_events > 0 && held.is_none() {
            self.events_sent += new_events;
            self.spoke_at = if self.outbox.is_empty() { self.spoke_at } else { now };
            stats.borrow_mut().events += new_events;
            if let Some(resume) = self.plan.as_mut().and_then(|plan| plan.resume.as_mut()) {
                resume.follow(&mut self.outbox, story.bill().usage);
            }
        }
        if let Some(ending) = progress.ending.take() {
            let counted = progress.usage;
            self.end_attempt(ending.map(|()| counted).map_err(Stop::Error), now);
        } else if now >= self.reviewed_at + REVIEW_INTERVAL {
            self.review(true, now);
        }
    }

    /// A silence that the replica's counters explain may be hidden output, so it says nothing of the pace.
    fn review(&mut self, has_event: bool, now: Time) {
        self.reviewed_at = now;
        let is_silent = self.leg.as_ref().is_some_and(|leg| leg.attempt.is_overdue());
        let story = &mut self.account.story;
        story.is_replica_silent = is_silent;
        story.was_slow = self.leg.as_ref().is_some_and(|leg| leg.attempt.is_slow(None, now));
        let quiet = self.leg.as_ref().map_or(Duration::ZERO, |leg| now - leg.heard_at);
        let is_hung = is_silent && quiet >= HUNG;
        // Until then, a replica that has lost the request cannot be told from one that is busy.
        let is_late_stream = story.unseen_output == 0 && quiet >= HUNG / 2;
        match self.leg.as_ref().and_then(|leg| leg.answer.relayed()).map(|events| &events.progress) {
            Some(progress) if has_event || is_silent => {
                let earlier = story.work.map_or(0, |work| work.earlier_tokens);
                let tokens = (earlier + progress.running.output_tokens().unwrap_or(progress.tally.events))
                    / story.sequences.max(1);
                self.account.judge_pace(tokens, now);
            }
            None if is_late_stream || is_silent || self.leg.is_none() => self.account.judge_wait(now),
            _ => {}
        }
        if is_hung {
            self.account.let_down("hung", Holdup::Failure);
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        let (Limits { keep_alive_interval, silence_timeout, .. }, story) = (self.limits, &mut self.account.story);
        let begins = now >= self.begins_at;
        if begins {
            (self.begins_at, self.stream_headers, story.has_begun) = (Time::MAX, Some(Vec::new()), true);
        }
        if begins || now >= self.spoke_at + keep_alive_interval {
            self.spoke_at = now;
            self.outbox.extend_from_slice(if story.has_begun { sse::KEEP_ALIVE } else { &[] });
        }
        let Some(leg) = self.leg.as_mut().filter(|leg| now >= leg.attempt.next_look(silence_timeout)) else {
            return self.review(false, now);
        };
        let has_comments = leg.answer.stream().is_some_and(|stream| stream.events.progress.has_comments);
        let (verdict, quiet) = (leg.attempt.handle_silence(silence_timeout, has_comments, now), now - leg.heard_at);
        let is_unread = |split: &Split| split.lease.as_ref().is_none_or(Lease::is_held);
        let is_stuck_split =
            self.split.as_deref().is_some_and(is_unread) && leg.part != Part::Whole && leg.attempt.is_overdue();
        // An unstreamed answer gives no sign that its KV has been read, but that has most likely happened by now.
        let is_second_leg = leg.part == Part::Decode;
        if is_second_leg && story.unseen_output > 0 && !is_stuck_split && quiet > REVIEW_INTERVAL {
            self.split.iter_mut().flat_map(|split| &mut split.lease).for_each(Lease::free);
        }
        let is_split = leg.part != Part::Whole && self.split.is_some();
        self.review(false, now);
        match verdict {
            Silence::TimedOut(time) => self.end_attempt(Err(silent_for(time).into()), now),
            Silence::Lost | Silence::Stalled if is_split => self.end_attempt(Err(silent_for(quiet).into()), now),
            _ if is_stuck_split && (!is_second_leg || quiet > Transfer::HANDSHAKE) => {
                self.end_attempt(Err(silent_for(quiet).into()), now);
            }
            Silence::Lost | Silence::Stalled => self.escape(verdict == Silence::Lost, quiet, now),
            Silence::Bearable => {}
        }
    }
}
