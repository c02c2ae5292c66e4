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
use crate::clock;
use crate::limits::allowance::{Holdings, LIMITS};
use crate::reporting::journal::{Journal, Room};
use crate::reporting::record::{Outcome, Record, Sender};
use crate::reporting::stats::Stats;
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
    /// When the request's first byte came, and its last.
    pub started: Time,
    pub received: Time,
    pub route: Option<&'static Route>,
    pub sender: Sender,
    /// Only if the request is sampled.
    pub tracer: Option<Arc<Tracer>>,
    pub(super) caller: Option<Caller>,
    room: Option<Room>,
    pub(super) holdings: Option<Holdings>,
    ended: Option<SystemTime>,
    pub(super) story: Story,
}

impl Account {
    pub fn open(stats: Rc<RefCell<Stats>>, latest: Rc<RefCell<VecDeque<Arc<Record>>>>, id: u128, now: Time) -> Self {
        let (request_id, route, sender, tracer, caller, room, holdings, ended, story) = Default::default();
        Self {
            stats,
            latest,
            id,
            request_id,
            started: now,
            received: now,
            route,
            sender,
            tracer,
            caller,
            room,
            holdings,
            ended,
            story,
        }
    }

    /// A request goes on only if there is room for its record.
    pub fn assign(&mut self, caller: &Caller, journal: Option<&Arc<Journal>>) -> Result<(), ApiError> {
        self.caller = Some(caller.clone());
        self.room = journal.map(Journal::reserve).transpose().map_err(|_| {
            let error = ApiError::new(Code::JournalUnavailable, "Usage cannot be recorded right now.");
            error.with_retry_after(Duration::from_secs(5))
        })?;
        Ok(())
    }

    pub fn dialect(&self) -> Dialect {
        self.route.map(|route| route.dialect).unwrap_or_default()
    }

    pub fn note_order(&mut self, order: &mut Order) {
        order.tenant.state.note_pool(&order.model.pool.name);
        self.story.prefills = order.prefills;
        self.story.recording_seconds = order.recording_seconds;
        let Order { call, model, demand, fallback, moves, .. } = order;
        let (story, mut stats) = (&mut self.story, self.stats.borrow_mut());
        (story.model, story.is_prompt_exact) = (Some(Arc::clone(model)), fallback.is_none());
        (story.prompt_tokens, story.sequences) = (demand.prompt_tokens(), demand.sequences());
        fallback.inspect(|why| *stats.tokenizer_fallbacks.entry(why.name()).or_default() += 1);
        for (pool, lack) in moves.drain(..) {
            *stats.pool(&pool).moves.entry(lack).or_default() += 1;
            story.moves.push((pool, lack.name()));
        }
        let program = (self.caller.as_ref().map(|caller| &caller.key_id), &self.sender.agent, call.is_streamed);
        story.client = ClientId(CLIENT_HASH.hash_one((&order.tenant.name, program)));
        self.sender.user = call.user().map(|user| clip(&user).into());
    }

    pub fn hold(&mut self, holdings: Holdings, now: Time) {
        (self.holdings, self.story.prepared) = (Some(holdings), Some(now));
    }

    /// The first ending counts: a client that leaves after the answer is complete changes nothing. This
    /// settles at once, so that the client's next request finds its balance and its spend up to date.
    pub fn end(&mut self, ending: Ending) {
        self.story.ending.get_or_insert(ending);
        self.settle();
    }

    fn settle(&mut self) -> SystemTime {
        let time = *self.ended.get_or_insert_with(SystemTime::now);
        if let (Some(holdings), Some(model), Some(caller)) = (self.holdings.take(), &self.story.model, &self.caller) {
            let usage = self.story.bill().usage;
            let price = model.price(&caller.tenant, usage, time).unwrap_or_default();
            for allowance in caller.allowances() {
                allowance.meter.add(usage, price);
            }
            let tokens = model.pool.weights.charge(usage);
            caller.tenant.state.charged_tokens.fetch_add(tokens, Relaxed);
            holdings.settle(tokens);
        }
        time
    }

    fn count(&self, usage: Usage, refused_by: Option<&str>) {
        let (story, mut stats) = (&self.story, self.stats.borrow_mut());
        let (outcome, _, error) = story.outcome();
        error.inspect(|code| *stats.errors.entry(*code).or_default() += 1);
        let Some(Caller { tenant, .. }) = &self.caller else { return };
        tenant.state.requests[outcome as usize].fetch_add(1, Relaxed);
        let limit = refused_by.and_then(|check| LIMITS.iter().position(|name| *name == check));
        limit.inspect(|&limit| _ = tenant.state.refusals[limit].fetch_add(1, Relaxed));
        let last_pool = tenant.state.last_pool.load();
        let pool_name = match (&story.model, last_pool.as_deref()) {
            (Some(model), _) => &model.pool.name,
            (None, Some(last_pool)) if limit.is_some() => last_pool,
            (None, _) => return,
        };
        let pool = stats.pool(pool_name);
        *pool.requests.entry(outcome).or_default() += 1;
        pool.limited += u64::from(limit.is_some());
        pool.input_tokens += usage.input_tokens;
        pool.output_tokens += usage.output_tokens;
        if story.work.is_some() && story.is_prompt_exact {
            pool.drift_tokens += usage.input_tokens.abs_diff(story.prompt_tokens);
        }
        if story.attempts > 0 {
            pool.queue_time.record(story.queued);
        }
    }

    /// Whether a request with no valid key gets a line in the log, and a record in memory.
    fn log_stranger(&self, check: Option<&str>, now: Time) -> bool {
        let Some(unlogged) = self.stats.borrow_mut().may_log_stranger(now) else { return false };
        let (client, agent) = (self.sender.address.map(tracing::field::display), self.sender.agent.as_deref());
        tracing::warn!(request_id = self.request_id, client, agent, check, unlogged, "a request had no valid key");
        true
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let (time, now) = (self.settle(), clock::now());
        let (Bill { usage, is_estimated }, (outcome, status, error)) = (self.story.bill(), self.story.outcome());
        let refused_by = match self.story.ending {
            Some(Ending::Failed(code, _, check)) => check.or((outcome == Outcome::Rejected).then(|| code.name())),
            _ => None,
        };
        self.count(usage, refused_by);
        self.judge_end(usage.output_tokens, now);
        if self.caller.is_none() && !(error == Some(Code::InvalidApiKey) && self.log_stranger(refused_by, now)) {
            return;
        }
        let (story, caller, since_start) =
            (&mut self.story, self.caller.as_ref(), |time: Time| time.saturating_sub(self.started));
        let model = story.model.as_deref();
        let record = Arc::new(Record {
            id: self.id,
            request_id: std::mem::take(&mut self.request_id),
            time,
            tenant: caller.map(|caller| Arc::clone(&caller.tenant.name)),
            key_id: caller.and_then(|caller| caller.key_id.clone()),
            tier: caller.and_then(|caller| caller.tenant.tier_name.clone()),
            sender: std::mem::take(&mut self.sender),
            route: self.route.map(|route| route.path),
            pool: model.map(|model| Arc::clone(&model.pool.name)),
            model: model.map(|model| Arc::clone(&model.name)),
            is_adapter: model.is_some_and(|model| model.adapter.is_some()),
            outcome,
            status,
            error_code: error.map(Code::name),
            refused_by,
            usage,
            estimated: is_estimated,
            prompt_tokens: Some(story.prompt_tokens).filter(|tokens| *tokens > 0),
            attempts: story.attempts,
            attempt_log: std::mem::take(&mut story.attempt_log),
            moves: std::mem::take(&mut story.moves),
            received: since_start(self.received),
            prepared: story.prepared.map(since_start),
            queue: story.queued,
            ttft: story.committed.map(since_start),
            duration: since_start(now),
        });
        self.room.take().into_iter().for_each(|room| room.write(Arc::clone(&record)));
        self.tracer.iter().for_each(|tracer| tracer.send(Arc::clone(&record)));
        let mut latest = self.latest.borrow_mut();
        if latest.len() == MAX_LATEST {
            latest.pop_front();
        }
        latest.push_back(record);
    }
}
