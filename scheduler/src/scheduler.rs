//! What all shards share about one pool. Like a ledger, it outlives snapshots and reloads.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use crossbeam::queue::{ArrayQueue, SegQueue};
use crossbeam::utils::CachePadded;

use crate::engine::Engine;
use crate::estimate::Estimate;
use crate::feedback::Feedback;
use crate::ledger::Load;
use crate::offers::{Offered, Offers};
use crate::overload::Overload;
use crate::patience::{ClientId, Timeouts};
use crate::request::{Class, Request, TargetSource, Tier};
use crate::speed::Transfer;
use crate::{Time, mix};

pub const DEFAULT_HEADROOM: f64 = 0.15;
/// The mean answer of the reference workload, expected until real ones are seen.
const USUAL_OUTPUT_TOKENS: f64 = 300.0;
const OUTPUT_CLASSES: usize = 512;
const OUTPUT_GAIN: f64 = 1.0 / 32.0;
/// How long after a tier's last request lower tiers still leave room for it.
const PROTECTION: Duration = Duration::from_secs(30);
const HIT_SHARE_GAIN: f64 = 1.0 / 256.0;
/// Enough for 20,000 requests a second between two reviews. Beyond that, the review sees a sample.
const MAX_FEEDBACK: usize = 4096;
/// An output token counts as this many prompt tokens, as in VTC (arXiv 2401.00588).
const OUTPUT_WEIGHT: u64 = 2;
/// The shares of a client's patience that its first token and an answer of the usual length may take.
const FIRST_TOKEN_SHARE: f64 = 0.125;
const ANSWER_SHARE: f64 = 0.6;
const PROBE_INTERVAL: u64 = 32;
const NOBODY: i64 = i64::MIN;

pub struct Scheduler {
    headroom: Estimate,
    /// The highest priority in the queue.
    waiting: AtomicI64,
    is_woken: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
    strictest_ttft: Strictest,
    strictest_tpot: Strictest,
    /// By [`OutputClass`].
    answers: Box<[Answers]>,
    /// By [`TargetSource`]. What clients' timeouts ask for must not get requests with a tier refused.
    overloads: [Overload; 2],
    pub timeouts: Timeouts,
    feedback: ArrayQueue<Feedback>,
    /// Each holds KV room, which bounds their number.
    pub(crate) abandoned_leases: SegQueue<AbandonedLease>,
    /// The fields of [`Transfer`].
    transfer: [Estimate; 2],
    /// The [work](Self::work_of) in the queue.
    waiting_work: AtomicU64,
    traffic: CachePadded<Traffic>,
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

/// What a pool has learned that belongs to no one engine.
#[derive(serde::Deserialize, serde::Serialize)]
pub(crate) struct PoolFigures(Vec<f64>);

/// What answers have lately been like.
struct Answers {
    tokens: Estimate,
    /// Above 1 where the engine sends tokens in groups.
    tokens_per_event: Estimate,
}

/// What every request writes, kept away from what it only reads.
#[derive(Default)]
struct Traffic {
    attempts: AtomicU64,
    offered_work: AtomicU64,
    offers: Offers,
    granted_work: AtomicU64,
    hit_share: Estimate,
    /// The fields of [`CacheAccuracy`].
    cached_tokens: [AtomicU64; 3],
    hides_cache_hits: AtomicBool,
}

/// Totals over the requests for which the engine reported `cached_tokens`.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct CacheAccuracy {
    pub predicted_tokens: u64,
    pub actual_tokens: u64,
    /// The sum of each request's difference, in either direction.
    pub mispredicted_tokens: u64,
}

/// Requests of one tenant and adapter, with about the same limit, give answers of about one length.
#[derive(Clone, Copy)]
pub(crate) struct OutputClass(usize);

impl OutputClass {
    pub fn of(request: &Request) -> Self {
        let limit = request.demand.output_limit.map_or(u32::MAX, |limit| limit.max(1).ilog2());
        let adapter = request.adapter.map_or(0, |adapter| adapter.bits());
        Self(mix(mix(request.tenant.0, adapter.into()), limit.into()) as usize % OUTPUT_CLASSES)
    }
}

impl Scheduler {
    /// Any shard calls `wake` when a waiting request might now be served, at most once between two
    /// polls of the queue. It must not block.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            headroom: Estimate::new(DEFAULT_HEADROOM),
            waiting: AtomicI64::new(NOBODY),
            is_woken: AtomicBool::new(false),
            wake: Box::new(wake),
            strictest_ttft: Strictest::default(),
            strictest_tpot: Strictest::default(),
            answers: (0..OUTPUT_CLASSES)
                .map(|_| Answers { tokens: Estimate::new(USUAL_OUTPUT_TOKENS), tokens_per_event: Estimate::new(1.0) })
                .collect(),
            overloads: Default::default(),
            timeouts: Timeouts::default(),
            feedback: ArrayQueue::new(MAX_FEEDBACK),
            abandoned_leases: SegQueue::new(),
            transfer: [Transfer::USUAL.base, Transfer::USUAL.per_token].map(Estimate::new),
            waiting_work: AtomicU64::new(0),
            traffic: CachePadded::default(),
        })
    }

    /// The share of each engine's KV cache that admission leaves free.
    pub fn set_headroom(&self, headroom: f64) {
        self.headroom.set(headroom);
    }

    /// Gives a request that has no targets those that its client's timeouts call for.
    pub fn fit_to_client(&self, request: &mut Request, client: ClientId, now: Time) {
        let Tier { priority, .. } = request.tier;
        // A request that is refused cannot show that its client would now wait longer, so a few are left to try.
        let is_probe = mix(client.0, now.as_nanos() as u64).is_multiple_of(PROBE_INTERVAL);
        if is_probe || request.tier != (Tier { priority, ..Tier::default() }) {
            return;
        }
        let patience = self.timeouts.of(client, now);
        request.patience = patience.for_output.into_iter().chain(patience.for_answer).min();
        request.tier.ttft = request.patience.map(|patience| patience.mul_f64(FIRST_TOKEN_SHARE));
        let tokens = f64::from(self.expected_output(request).max(1));
        request.tier.tpot = patience.for_answer.map(|patience| patience.mul_f64(ANSWER_SHARE / tokens));
    }

    pub fn cache_accuracy(&self) -> CacheAccuracy {
        let [predicted_tokens, actual_tokens, mispredicted_tokens] =
            self.traffic.cached_tokens.each_ref().map(|sum| sum.load(Relaxed));
        CacheAccuracy { predicted_tokens, actual_tokens, mispredicted_tokens }
    }

    pub(crate) fn headroom(&self) -> f64 {
        self.headroom.get()
    }

    /// For each sequence. Reserving the whole limit would leave the KV cache mostly empty.
    pub(crate) fn expected_output(&self, request: &Request) -> u32 {
        let usual = self.answers[OutputClass::of(request).0].tokens.get().ceil() as u32;
        request.demand.output_limit.map_or(usual, |limit| limit.min(usual))
    }

    /// A request's size in prompt tokens, by which tenants share a queue and load is compared.
    pub(crate) fn work_of(&self, request: &Request) -> u64 {
        let each = u64::from(self.expected_output(request)) * OUTPUT_WEIGHT;
        request
            .demand
            .sequences()
            .saturating_mul(each)
            .saturating_add(request.demand.prompt_tokens())
            .min(u32::MAX.into())
    }

    pub(crate) fn note_offer(&self, request: &Request) {
        self.count_work(&self.traffic.offered_work, request);
        if request.waits_by_targets() && request.patience.is_none() {
            self.traffic.offers.note(request, self.expected_output(request));
        }
    }

    /// The request would have come here, if the pool had been up.
    pub fn note_diversion(&self, request: &Request) {
        self.traffic.offered_work.fetch_add(self.work_of(request), Relaxed);
    }

    pub(crate) fn take_offers(&self) -> Offered {
        self.traffic.offers.take()
    }

    pub(crate) fn note_grant(&self, request: &Request) {
        self.count_work(&self.traffic.granted_work, request);
    }

    fn count_work(&self, total: &AtomicU64, request: &Request) {
        if !request.is_retry {
            total.fetch_add(self.work_of(request), Relaxed);
        }
    }

    pub(crate) fn work(&self) -> WorkTotals {
        let [offered, granted, waiting] =
            [&self.traffic.offered_work, &self.traffic.granted_work, &self.waiting_work].map(|sum| sum.load(Relaxed));
        WorkTotals { offered, granted, waiting }
    }

    pub fn transfer(&self) -> Transfer {
        Transfer { base: self.transfer[0].get(), per_token: self.transfer[1].get() }
    }

    pub(crate) fn set_transfer(&self, Transfer { base, per_token }: Transfer) {
        self.transfer[0].set(base);
        self.transfer[1].set(per_token);
    }

    fn estimates(&self) -> impl Iterator<Item = &Estimate> {
        let answers = self.answers.iter().flat_map(|answers| [&answers.tokens, &answers.tokens_per_event]);
        answers.chain(&self.transfer).chain([&self.traffic.hit_share])
    }

    pub(crate) fn habits(&self) -> PoolFigures {
        PoolFigures(self.estimates().map(Estimate::get).collect())
    }

    /// Those of a release that kept other figures are left out.
    pub(crate) fn adopt(&self, PoolFigures(figures): PoolFigures) {
        if figures.len() == self.estimates().count() {
            self.estimates().zip(figures).for_each(|(estimate, figure)| estimate.set(figure));
        }
    }

    /// The share of a prompt that is usually found in a cache.
    pub(crate) fn hit_share(&self) -> f64 {
        self.traffic.hit_share.get()
    }

    pub(crate) fn tokens_per_event(&self, class: OutputClass) -> f64 {
        self.answers[class.0].tokens_per_event.get()
    }

    /// Whether any requests are refused at once when no engine can take them.
    pub fn is_overloaded(&self, now: Time) -> bool {
        self.refuses(Class { priority: i32::MIN, source: TargetSource::Timeout }, now)
    }

    pub(crate) fn refuses(&self, class: Class, now: Time) -> bool {
        let overloads = &self.overloads[..=class.source as usize];
        overloads.iter().any(|overload| overload.reaches(class.priority, || self.attempts(), now))
    }

    pub(crate) fn overload(&self, source: TargetSource) -> &Overload {
        &self.overloads[source as usize]
    }

    pub(crate) fn attempts(&self) -> u64 {
        self.traffic.attempts.load(Relaxed)
    }

    /// Gives the attempt its number.
    pub(crate) fn note_attempt(&self, load: Load, prompt_tokens: u64) -> u64 {
        let hit_share = load.cached_tokens as f64 / prompt_tokens.max(1) as f64;
        self.traffic.offers.note_prefill(load.prefill_tokens, prompt_tokens);
        self.traffic.hit_share.approach(hit_share, HIT_SHARE_GAIN);
        self.traffic.attempts.fetch_add(1, Relaxed) + 1
    }

    /// `events` is how many carried those tokens, if the answer was one stream.
    pub(crate) fn note_answer(&self, class: OutputClass, tokens: u64, events: Option<u64>) {
        let answers = &self.answers[class.0];
        answers.tokens.approach(tokens as f64, OUTPUT_GAIN);
        if let Some(events) = events {
            answers.tokens_per_event.approach((tokens as f64 / events as f64).max(1.0), OUTPUT_GAIN);
        }
    }

    pub(crate) fn send_feedback(&self, feedback: Feedback) {
        let _ = self.feedback.push(feedback);
    }

    pub(crate) fn take_feedback(&self) -> impl Iterator<Item = Feedback> {
        std::iter::from_fn(|| self.feedback.pop()).take(MAX_FEEDBACK)
    }

    /// Whether the last answer came without `cached_tokens`, so that finishing earns no discount either.
    pub(crate) fn hides_cache_hits(&self) -> bool {
        self.traffic.hides_cache_hits.load(Relaxed)
    }

    pub(crate) fn note_cached_tokens(&self, predicted: u64, actual: Option<u64>) {
        self.traffic.hides_cache_hits.store(actual.is_none(), Relaxed);
        let Some(actual) = actual else { return };
        for (sum, tokens) in self.traffic.cached_tokens.iter().zip([predicted, actual, predicted.abs_diff(actual)]) {
            sum.fetch_add(tokens, Relaxed);
        }
    }

    /// The strictest TTFT and TPOT among `tier` and those that used the pool lately.
    pub(crate) fn strictest_targets(&self, tier: &Tier, now: Time) -> (Option<Duration>, Option<Duration>) {
        (self.strictest_ttft.including(tier.ttft, now), self.strictest_tpot.including(tier.tpot, now))
    }

    pub(crate) fn has_waiters_from(&self, priority: i32) -> bool {
        self.waiting.load(Relaxed) >= priority.into()
    }

    pub(crate) fn set_waiting(&self, priority: Option<i32>, work: u64) {
        self.waiting_work.store(work, Relaxed);
        self.waiting.store(priority.map_or(NOBODY, i64::from), SeqCst);
    }

    /// One read of a quiet cache line while nobody waits.
    pub(crate) fn wake_queue(&self) {
        if self.waiting.load(SeqCst) != NOBODY && !self.is_woken.swap(true, SeqCst) {
            (self.wake)();
        }
    }

    pub(crate) fn rearm_wake(&self) {
        self.is_woken.store(false, SeqCst);
    }
}

/// The least target seen lately: microseconds in the high half, the second it lapses in the low.
/// It is written about once a second, so every core keeps it cached.
#[derive(Default)]
struct Strictest(AtomicU64);

impl Strictest {
    fn including(&self, target: Option<Duration>, now: Time) -> Option<Duration> {
        let packed = self.0.load(Relaxed);
        let held = (now.as_secs() < packed & u64::from(u32::MAX)).then_some(packed >> 32);
        let own = target.map(|target| target.as_micros().min(u32::MAX.into()) as u64);
        let least = held.into_iter().chain(own).min()?;
        let renewed = least << 32 | u64::from((now + PROTECTION).as_secs() as u32);
        if own == Some(least) && renewed != packed {
            self.0.store(renewed, Relaxed);
        }
        if own == Some(least) { target } else { Some(Duration::from_micros(least)) }
    }
}
