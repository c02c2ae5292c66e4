//! What one request holds of its caller's allowances and of the journal.
//!
//! This is a guard: however the request ends, a panic included, dropping it settles the quota,
//! writes the usage record and counts the request, once.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use scheduler::Time;
use scheduler::patience::ClientId;

use super::bill::Bill;
use super::order::Order;
use super::stop::Ending;
use super::story::Story;
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code, clip};
use crate::api::event::Usage;
use crate::api::route::Route;
use crate::batches::line::Line;
use crate::clock;
use crate::limits::allowance::{Holdings, LIMITS};
use crate::prompt::Fallback;
use crate::reporting::journal::{Journal, Room};
use crate::reporting::punctuality::Holdup;
use crate::reporting::record::{Outcome, Record, RefusedKey, Sender};
use crate::reporting::stats::{Refusal, Stats};
use crate::reporting::trace::Tracer;
use crate::table::tenant::Caller;

/// The records that a shard keeps for the page, and for `expediter explain` where there is no journal.
const MAX_LATEST: usize = 1024;
/// The same on every shard.
const CLIENT_HASH: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);

pub struct Account {
    pub(super) stats: Rc<RefCell<Stats>>,
    latest: Rc<RefCell<VecDeque<Arc<Record>>>>,
    pub id: u128,
    /// The client's own, or else `id`.
    pub request_id: String,
    /// When the request's first byte came.
    pub started: Time,
    /// How long it then waited, unread, for a shard that was behind.
    pub backlog: Duration,
    /// When its last byte came.
    pub received: Time,
    pub route: Option<&'static Route>,
    pub sender: Sender,
    /// Only if the request is sampled.
    pub tracer: Option<Arc<Tracer>>,
    /// Only if the request is a line of a batch.
    pub line: Option<Arc<Line>>,
    pub(super) caller: Option<Caller>,
    /// In place of a caller. Boxed, since few requests have one.
    pub refused_key: Option<Box<RefusedKey>>,
    room: Option<Room>,
    pub(super) holdings: Option<Holdings>,
    ended: Option<SystemTime>,
    pub(super) story: Story,
}

impl Account {
    pub fn open(stats: Rc<RefCell<Stats>>, latest: Rc<RefCell<VecDeque<Arc<Record>>>>, id: u128, now: Time) -> Self {
        Self {
            stats,
            latest,
            id,
            request_id: String::new(),
            started: now,
            backlog: Duration::ZERO,
            received: now,
            route: None,
            sender: Sender::default(),
            tracer: None,
            line: None,
            caller: None,
            refused_key: None,
            room: None,
            holdings: None,
            ended: None,
            story: Story::default(),
        }
    }

    /// A request goes on only if there is room for its record.
    pub fn assign(&mut self, caller: &Caller, journal: Option<&Arc<Journal>>) -> Result<(), ApiError> {
        self.caller = Some(caller.clone());
        if let Some(user) = &caller.user {
            self.sender.user = Some(clip(user).into());
        }
        let Some(journal) = journal else { return Ok(()) };
        let Ok(room) = journal.reserve() else {
            let error = ApiError::new(Code::JournalUnavailable, "Usage cannot be recorded right now.");
            return Err(error.with_retry_after(Duration::from_secs(5)));
        };
        self.room = Some(room);
        Ok(())
    }

    /// The request has asked for a lower tier than its key's.
    pub fn lower_to_flex(&mut self) {
        if let Some(caller) = &mut self.caller {
            caller.lower_to_flex();
        }
    }

    pub fn dialect(&self) -> Dialect {
        self.route.map(|route| route.dialect).unwrap_or_default()
    }

    /// False for a route on which only the replica's tokenizer runs.
    pub(super) fn uses_engine(&self) -> bool {
        self.route.is_some_and(|route| route.form.is_some())
    }

    pub fn note_order(&mut self, order: &mut Order) {
        order.tenant.state.note_pool(&order.model.pool.name);
        let story = &mut self.story;
        story.model = Some(Arc::clone(&order.model));
        story.prompt_tokens = order.demand.prompt_tokens();
        story.fallback = order.fallback;
        story.sequences = order.demand.sequences();
        story.prefills = order.prefills;
        story.recording_seconds = order.recording_seconds;

        let mut stats = self.stats.borrow_mut();
        if let Some(fallback) = order.fallback {
            *stats.tokenizer_fallbacks.entry(fallback.name()).or_default() += 1;
        }
        for (pool, lack) in order.moves.drain(..) {
            *stats.pool(&pool).moves.entry(lack).or_default() += 1;
            story.moves.push((pool, lack.name()));
        }

        let key_id = self.caller.as_ref().map(|caller| &caller.key_id);
        let program = (key_id, &self.sender.agent, order.call.is_streamed);
        story.client = ClientId(CLIENT_HASH.hash_one((&order.tenant.name, program)));
        // Someone who has signed in cannot put a request in another's name.
        if self.sender.user.is_none() {
            self.sender.user = order.call.user().map(|user| clip(&user).into());
        }
    }

    pub fn hold(&mut self, holdings: Holdings, now: Time) {
        self.holdings = Some(holdings);
        self.story.prepared = Some(now);
    }

    /// The first ending counts: a client that leaves after the answer is complete changes nothing. This
    /// settles at once, so that the client's next request finds its balance and its spend up to date.
    pub fn end(&mut self, ending: Ending) {
        self.story.ending.get_or_insert(ending);
        if self.is_line_to_run_again() {
            self.story.work = None;
        }
        self.settle();
    }

    /// A batch's line pays only for the attempt that gives it its result.
    fn is_line_to_run_again(&self) -> bool {
        let Some(line) = &self.line else { return false };
        match self.story.ending {
            Some(Ending::Failed { status, .. }) => Line::waits_after(status),
            Some(Ending::Left) => line.is_waived(),
            Some(Ending::Answered(_)) | None => false,
        }
    }

    /// An attempt that bills nothing keeps its own id, or it would hide the line's bill in a report.
    fn record_id(&self, bill: &Bill) -> u128 {
        match &self.line {
            Some(line) if bill.usage != Usage::default() => line.record_id,
            _ => self.id,
        }
    }

    /// Gives the time at which the request ended.
    fn settle(&mut self) -> SystemTime {
        let time = *self.ended.get_or_insert_with(SystemTime::now);
        let Some(holdings) = self.holdings.take() else { return time };
        let (Some(model), Some(caller)) = (&self.story.model, &self.caller) else { return time };
        let usage = self.story.bill().usage;
        let price = model.price(caller, usage, time).unwrap_or_default();
        for allowance in caller.allowances() {
            allowance.meter.add(usage, price);
        }
        let tokens = model.pool.weights.charge(usage);
        caller.tenant.state.charged_tokens.fetch_add(tokens, Relaxed);
        holdings.settle(tokens);
        time
    }

    fn count(&self, usage: Usage) {
        let story = &self.story;
        let outcome = story.outcome();
        let mut stats = self.stats.borrow_mut();
        if let Some(code) = story.error() {
            *stats.errors.entry(code).or_default() += 1;
        }

        let Some(caller) = &self.caller else { return };
        let tenant = &caller.tenant;
        tenant.state.requests[outcome as usize].fetch_add(1, Relaxed);
        let limit = story.refused_by().and_then(|check| LIMITS.iter().position(|name| *name == check));
        if let Some(limit) = limit {
            tenant.state.refusals[limit].fetch_add(1, Relaxed);
        } else if outcome == Outcome::Rejected
            && let Some(code) = story.error()
        {
            stats.count_refusal(Refusal { tenant: Arc::clone(&tenant.name), cause: code.name(), key_id: None });
        }

        let is_shed = story.error() == Some(Code::GatewayBusy);
        let pool = match &story.model {
            Some(model) => stats.pool(&model.pool.name),
            None => match tenant.state.last_pool.load().as_deref() {
                Some(last_pool) if limit.is_some() || is_shed => stats.pool(last_pool),
                _ => return,
            },
        };
        *pool.requests.entry(outcome).or_default() += 1;
        pool.limited += u64::from(limit.is_some());
        if is_shed {
            *pool.unserved.entry((Code::GatewayBusy.name(), Holdup::Gateway)).or_default() += 1;
            let tier = pool.tiers.entry(caller.tier_name()).or_default();
            tier.tier = caller.tier_rules();
            tier.requests += 1;
            tier.unserved += 1;
        }
        pool.input_tokens += usage.input_tokens;
        pool.output_tokens += usage.output_tokens;
        if story.work.is_some() && story.fallback.is_none() {
            pool.drift_tokens += usage.input_tokens.abs_diff(story.prompt_tokens);
        }
        if story.attempts > 0 {
            pool.queue_time.record(story.queued);
        }
    }

    fn count_refused_key(&self) {
        let (Some(key), Some(cause)) = (&self.refused_key, self.story.refused_by()) else { return };
        let refusal = Refusal { tenant: Arc::clone(&key.tenant), cause, key_id: Some(Arc::clone(&key.key_id)) };
        self.stats.borrow_mut().count_refusal(refusal);
    }

    /// Logs a request that was refused for its key, unless there have been too many. Says whether it did.
    fn log_stranger(&self, now: Time) -> bool {
        if self.story.error() != Some(Code::InvalidApiKey) && self.refused_key.is_none() {
            return false;
        }
        let Some(unlogged) = self.stats.borrow_mut().may_log_stranger(now) else { return false };
        tracing::warn!(
            request_id = self.request_id,
            client = self.sender.address.map(tracing::field::display),
            agent = self.sender.agent.as_deref(),
            check = self.story.refused_by(),
            tenant = self.refused_key.as_ref().map(|key| &*key.tenant),
            key_id = self.refused_key.as_ref().map(|key| &*key.key_id),
            unlogged,
            "a request had no valid key"
        );
        true
    }

    fn take_record(&mut self, bill: Bill, time: SystemTime, now: Time) -> Record {
        let id = self.record_id(&bill);
        let story = &mut self.story;
        let caller = self.caller.as_ref();
        let (tenant, key_id) = match (caller, &self.refused_key) {
            (Some(caller), _) => (Some(Arc::clone(&caller.tenant.name)), caller.key_id.clone()),
            (None, Some(key)) => (Some(Arc::clone(&key.tenant)), Some(Arc::clone(&key.key_id))),
            (None, None) => (None, None),
        };
        let model = story.model.as_deref();
        let since_start = |time: Time| time.saturating_sub(self.started);
        Record {
            id,
            request_id: std::mem::take(&mut self.request_id),
            time,
            tenant,
            key_id,
            tier: caller.and_then(Caller::tier_name),
            sender: std::mem::take(&mut self.sender),
            route: self.route.map(|route| route.path),
            pool: model.map(|model| Arc::clone(&model.pool.name)),
            model: model.map(|model| Arc::clone(&model.name)),
            is_adapter: model.is_some_and(|model| model.adapter.is_some()),
            outcome: story.outcome(),
            status: story.status(),
            error_code: story.error().map(Code::name),
            refused_by: story.refused_by(),
            usage: bill.usage,
            estimated: bill.is_estimated,
            prompt_tokens: (story.prompt_tokens > 0).then_some(story.prompt_tokens),
            prompt_estimate: story.fallback.map(Fallback::name),
            attempts: story.attempts,
            attempt_log: std::mem::take(&mut story.attempt_log),
            moves: std::mem::take(&mut story.moves),
            backlog: self.backlog,
            received: since_start(self.received),
            prepared: story.prepared.map(since_start),
            queue: story.queued,
            ttft: story.committed.map(since_start),
            duration: since_start(now),
        }
    }

    fn publish(&mut self, record: Arc<Record>) {
        if let Some(room) = self.room.take() {
            room.write(Arc::clone(&record));
        }
        if let Some(tracer) = &self.tracer {
            tracer.send(Arc::clone(&record));
        }
        let mut latest = self.latest.borrow_mut();
        if latest.len() == MAX_LATEST {
            latest.pop_front();
        }
        latest.push_back(record);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let time = self.settle();
        let now = clock::now();
        let bill = self.story.bill();
        self.count(bill.usage);
        if self.caller.is_none() {
            self.count_refused_key();
            // A request with no valid key has a record, in memory, only if it has a line in the log.
            let is_logged = self.log_stranger(now);
            if !is_logged {
                return;
            }
        }
        let record = self.take_record(bill, time, now);
        self.publish(Arc::new(record));
    }
}
