//! What all shards share about one pool. Like a ledger, it outlives snapshots and reloads.

mod answers;
mod figures;
mod strictest;
mod traffic;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use answers::Answers;
pub(crate) use answers::OutputClass;
use crossbeam::queue::{ArrayQueue, SegQueue};
use crossbeam::utils::CachePadded;
pub(crate) use figures::PoolFigures;
use strictest::Strictest;
pub use traffic::CacheAccuracy;
use traffic::Traffic;
use waiters::Waiters;

use crate::engine::Engine;
use crate::estimate::Estimate;
use crate::feedback::Feedback;
use crate::others::{Decisions, Others, Pressure, Totals, stricter};
use crate::overload::Overload;
use crate::patience::{ClientId, Timeouts};
use crate::request::{Class, Request, TargetSource, Tier};
use crate::sessions::{Sessions, Turn};
use crate::speed::Transfer;
use crate::{Time, mix};

pub const DEFAULT_HEADROOM: f64 = 0.15;
/// Enough for 20,000 requests a second between two reviews. Beyond that, the review sees a sample.
const MAX_FEEDBACK: usize = 4096;
/// An output token counts as this many prompt tokens, as in VTC (arXiv 2401.00588).
const OUTPUT_WEIGHT: u64 = 2;
/// The share of a client's patience that its first token may take.
const FIRST_TOKEN_SHARE: f64 = 0.125;
/// The share of a client's patience that an answer of the usual length may take.
const ANSWER_SHARE: f64 = 0.6;
/// What background work is given room for until its answers are known.
const LONG_ANSWER_TOKENS: u32 = 2_400;
/// One request in so many is not fitted to its client's timeouts.
const PROBE_INTERVAL: u64 = 32;

pub struct Scheduler {
    headroom: Estimate,
    pub(crate) waiters: Waiters,
    pub(crate) others: Others,
    strictest_ttft: Strictest,
    strictest_tpot: Strictest,
    pub(crate) answers: Answers,
    /// By [`TargetSource`]. What clients' timeouts ask for must not get requests with a tier refused.
    overloads: [Overload; 2],
    pub timeouts: Timeouts,
    pub sessions: Sessions,
    feedback: ArrayQueue<Feedback>,
    /// Each holds KV room, which bounds their number.
    pub(crate) abandoned_leases: SegQueue<AbandonedLease>,
    transfer_base: Estimate,
    transfer_per_token: Estimate,
    /// Every request writes this, so it is kept away from what requests only read.
    pub(crate) traffic: CachePadded<Traffic>,
}

/// KV that a prefill engine holds for a request that will never read it.
pub(crate) struct AbandonedLease {
    pub engine: Arc<Engine>,
    pub kv_tokens: u64,
    pub until: Time,
}

/// The [work](Scheduler::work_of) that has been asked of a pool and let in since it started, and that waits now.
#[derive(Clone, Copy, Default)]
pub(crate) struct WorkTotals {
    pub offered: u64,
    pub granted: u64,
    pub waiting: u64,
}

impl Scheduler {
    /// Any shard calls `wake` when a waiting request might now be served, at most once between two
    /// polls of the queue. `wake` must not block.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            headroom: Estimate::new(DEFAULT_HEADROOM),
            waiters: Waiters::new(wake),
            others: Others::default(),
            strictest_ttft: Strictest::default(),
            strictest_tpot: Strictest::default(),
            answers: Answers::default(),
            overloads: Default::default(),
            timeouts: Timeouts::default(),
            sessions: Sessions::default(),
            feedback: ArrayQueue::new(MAX_FEEDBACK),
            abandoned_leases: SegQueue::new(),
            transfer_base: Estimate::new(Transfer::USUAL.base),
            transfer_per_token: Estimate::new(Transfer::USUAL.per_token),
            traffic: CachePadded::default(),
        })
    }

    /// The share of each engine's KV cache that admission leaves free.
    pub fn set_headroom(&self, headroom: f64) {
        self.headroom.set(headroom);
    }

    pub(crate) fn headroom(&self) -> f64 {
        self.headroom.get()
    }

    /// Gives a request that has no targets those that its client's timeouts call for.
    pub fn fit_to_client(&self, request: &mut Request, client: ClientId, now: Time) {
        let without_targets = Tier { ttft: None, tpot: None, max_queue: None, ..request.tier };
        // A request that is refused cannot show that its client would now wait longer, so a few are left to try.
        let is_probe = mix(client.0, now.as_nanos() as u64).is_multiple_of(PROBE_INTERVAL);
        if is_probe || request.tier != without_targets {
            return;
        }
        let patience = self.timeouts.of(client, now);
        let tokens = f64::from(self.expected_output(request).max(1));
        request.patience = patience.for_output.into_iter().chain(patience.for_answer).min();
        request.tier.ttft = request.patience.map(|patience| patience.mul_f64(FIRST_TOKEN_SHARE));
        request.tier.tpot = patience.for_answer.map(|patience| patience.mul_f64(ANSWER_SHARE / tokens));
    }

    pub fn cache_accuracy(&self) -> CacheAccuracy {
        self.traffic.cache_accuracy()
    }

    /// For each sequence. Reserving the whole limit would leave the KV cache mostly empty.
    pub(crate) fn expected_output(&self, request: &Request) -> u32 {
        let class = OutputClass::of(request);
        let usual = self.answers.usual_tokens(class);
        // Background work fills what room there is, so a guess that is too low would be paid for by others.
        let is_risky = request.is_background() && !self.answers.is_known(class);
        let expected = if is_risky { usual.max(LONG_ANSWER_TOKENS) } else { usual };
        request.demand.output_limit.map_or(expected, |limit| limit.min(expected))
    }

    /// A request's size in prompt tokens, by which tenants share a queue and load is compared.
    pub(crate) fn work_of(&self, request: &Request) -> u64 {
        let each_answer = u64::from(self.expected_output(request)) * OUTPUT_WEIGHT;
        let answers = request.demand.sequences().saturating_mul(each_answer);
        answers.saturating_add(request.demand.prompt_tokens()).min(u32::MAX.into())
    }

    pub(crate) fn note_offer(&self, request: &Request) {
        if is_demand(request) {
            self.traffic.note_offered(self.work_of(request));
        }
        if request.waits_by_targets() && request.patience.is_none() {
            self.traffic.offers.note(request, self.expected_output(request));
        }
    }

    /// The request would have come here, if the pool had been up.
    pub fn note_diversion(&self, request: &Request) {
        if !request.is_background() {
            self.traffic.note_offered(self.work_of(request));
        }
    }

    pub(crate) fn note_grant(&self, request: &Request) {
        if is_demand(request) {
            self.traffic.note_granted(self.work_of(request));
        }
    }

    /// On all gateways.
    pub(crate) fn work(&self) -> WorkTotals {
        let others = self.others.picture();
        let totals = self.own_totals().plus(others.totals);
        WorkTotals {
            offered: totals.offered_work,
            granted: totals.granted_work,
            waiting: self.waiters.work().saturating_add(others.pressure.waiting_work),
        }
    }

    pub(crate) fn own_totals(&self) -> Totals {
        Totals {
            offered_work: self.traffic.offered_work(),
            granted_work: self.traffic.granted_work(),
            decisions: self.own_decisions(),
            offers: self.traffic.offers.totals(),
        }
    }

    /// On all gateways.
    pub(crate) fn decisions(&self) -> Decisions {
        self.own_decisions().plus(self.others.picture().totals.decisions)
    }

    fn own_decisions(&self) -> Decisions {
        Decisions { grants: self.attempts(), refusals: self.overloads.each_ref().map(Overload::refusals) }
    }

    pub(crate) fn own_pressure(&self, now: Time) -> Pressure {
        Pressure {
            waiting_work: self.waiters.work(),
            overloads: self.overloads.each_ref().map(|overload| overload.priority(now)),
            lowest_priority: self.traffic.offers.lowest_priority(),
            strictest_ttft: self.strictest_ttft.including(None, now),
            strictest_tpot: self.strictest_tpot.including(None, now),
        }
    }

    pub(crate) fn attempts(&self) -> u64 {
        self.traffic.attempts()
    }

    pub fn transfer(&self) -> Transfer {
        Transfer { base: self.transfer_base.get(), per_token: self.transfer_per_token.get() }
    }

    pub(crate) fn set_transfer(&self, transfer: Transfer) {
        self.transfer_base.set(transfer.base);
        self.transfer_per_token.set(transfer.per_token);
    }

    /// Whether any requests are refused at once when no engine can take them.
    pub fn is_overloaded(&self, now: Time) -> bool {
        self.refuses(Class { priority: i32::MIN, source: TargetSource::Timeout }, now)
    }

    pub(crate) fn refuses(&self, class: Class, now: Time) -> bool {
        let by = |source| self.is_overloaded_by(source, class.priority, now);
        by(TargetSource::Tier) || (class.source == TargetSource::Timeout && by(TargetSource::Timeout))
    }

    pub(crate) fn is_overloaded_by(&self, source: TargetSource, priority: i32, now: Time) -> bool {
        self.overload(source).reaches(priority, || self.decisions().grants, now)
            || self.is_overloaded_elsewhere(source, priority)
    }

    pub(crate) fn is_overloaded_elsewhere(&self, source: TargetSource, priority: i32) -> bool {
        self.others.pressure().overloads[source as usize] >= Some(priority)
    }

    /// Whether any gateway is refusing requests of a higher priority. One client's timeout holds nobody else back.
    pub(crate) fn refuses_above(&self, priority: i32, now: Time) -> bool {
        let own = self.overload(TargetSource::Tier).priority(now);
        let elsewhere = self.others.pressure().overloads[TargetSource::Tier as usize];
        own.max(elsewhere) > Some(priority)
    }

    pub(crate) fn overload(&self, source: TargetSource) -> &Overload {
        &self.overloads[source as usize]
    }

    pub(crate) fn report_turn(&self, turn: Turn) {
        self.others.note_turn(&turn);
        self.sessions.handle_turn(turn);
    }

    pub(crate) fn send_feedback(&self, feedback: Feedback) {
        let _ = self.feedback.push(feedback);
    }

    pub(crate) fn take_feedback(&self) -> impl Iterator<Item = Feedback> {
        std::iter::from_fn(|| self.feedback.pop()).take(MAX_FEEDBACK)
    }

    /// The strictest TTFT among `own` and those of the tiers that used the pool lately.
    pub(crate) fn strictest_ttft(&self, own: Option<Duration>, now: Time) -> Option<Duration> {
        stricter(self.strictest_ttft.including(own, now), self.others.pressure().strictest_ttft)
    }

    /// The strictest TPOT among `own` and those of the tiers that used the pool lately.
    pub(crate) fn strictest_tpot(&self, own: Option<Duration>, now: Time) -> Option<Duration> {
        stricter(self.strictest_tpot.including(own, now), self.others.pressure().strictest_tpot)
    }
}

/// Whether the request adds to what the pool must be sized for.
fn is_demand(request: &Request) -> bool {
    !request.is_retry && !request.is_background()
}
