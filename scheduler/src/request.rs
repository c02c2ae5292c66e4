//! A request as admission sees it: its demand, whose it is, and how long it may take.

use std::sync::Arc;
use std::time::Duration;

use crate::Time;
use crate::adapters::AdapterId;
use crate::background::MAX_STOPS;
use crate::demand::Demand;
use crate::engine::{EngineId, EngineKey};

/// A tier's `ttft` holds for prompts up to this size, and grows in proportion beyond.
pub const TTFT_PROMPT_TOKENS: u64 = 4_000;
/// How long a request waits whose tier sets no bound.
pub const MAX_WAIT: Duration = Duration::from_secs(600);
/// The share of its client's patience that a request may wait. Its answer needs the rest.
pub(crate) const QUEUE_SHARE: f64 = 0.6;

/// How many times its tier's `ttft` a prompt of this size may take.
pub fn ttft_scale(prompt_tokens: u64) -> f64 {
    (prompt_tokens as f64 / TTFT_PROMPT_TOKENS as f64).max(1.0)
}

/// The default has no latency target: its requests wait only for room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    /// Higher goes first.
    pub priority: i32,
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    /// Replaces the wait that `ttft` and `tpot` would allow.
    pub max_queue: Option<Duration>,
    /// Makes the tier's work [background](crate::background), which leaves room for these targets of higher tiers.
    pub yields_to: Option<Targets>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Targets {
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
}

/// Any number that stays with one tenant, such as a hash of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize, serde::Serialize)]
pub struct TenantId(pub u64);

/// Where a request's targets come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TargetSource {
    Tier,
    /// Its client's timeout, as far as that has been learned.
    Timeout,
}

/// Requests that are found to be in overload together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class {
    pub priority: i32,
    pub source: TargetSource,
}

/// Whether a request's prefill may run on another engine than its answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Splitting {
    Never,
    WhereItPays,
    /// As other routers do. The study compares that with ours.
    Always,
}

/// What a pool's [sessions](crate::sessions) show of a turn's history.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recall {
    pub(crate) home: Option<EngineKey>,
    /// What the home still has, and the part of that which it must load.
    pub(crate) kept_tokens: u64,
    pub(crate) loaded_tokens: u64,
    pub(crate) load_seconds: f64,
    /// The session was resident, and has compacted its history.
    pub(crate) keeps_place: bool,
    pub(crate) history_tokens: u32,
    pub(crate) idle: Duration,
}

impl Recall {
    /// On the home. A prefix map that has more than the history has found another conversation's.
    pub(crate) fn cached_tokens(&self, by_prefix_map: u64) -> u64 {
        if by_prefix_map > self.history_tokens.into() { by_prefix_map } else { self.kept_tokens }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub demand: Arc<Demand>,
    pub tier: Tier,
    pub tenant: TenantId,
    /// A hash of what its client calls the session, if it says.
    pub session: Option<u64>,
    /// Set by the queue, once it has looked the request up among the pool's sessions.
    pub recall: Option<Recall>,
    pub adapter: Option<AdapterId>,
    pub is_streamed: bool,
    /// The stream may show nothing while the engine works on it.
    pub hides_start: bool,
    /// How long its replica may need before the engine has it, as to fetch media.
    pub preparation: Duration,
    /// How long its client was seen to wait. If this is set, its tier's targets follow from it.
    pub patience: Option<Duration>,
    /// The prompt's size is a guess, so it cannot show that the request will never fit.
    pub is_estimated: bool,
    /// When its wait began: at its arrival, or when its last attempt failed.
    pub since: Time,
    /// Engines that have failed it.
    pub tried: Vec<EngineId>,
    /// Whether any attempt has been made.
    pub is_retry: bool,
    /// How often it has given way to higher tiers.
    pub stops: u8,
    /// Whether it could give way at any time: it is unstreamed, or its stream can be continued.
    pub can_always_stop: bool,
    /// The request goes there while that engine serves, to show whose fault its last attempt was.
    pub returns_to: Option<EngineId>,
    pub splitting: Splitting,
    /// What an engine had cached of the prompt before a split, after which the prefix map claims that it has all.
    pub cached_before: Option<(EngineId, u64)>,
    /// With no engine in rotation, the request waits for one.
    pub awaits_engine: bool,
    /// Whether its grant should carry every candidate's figures.
    pub explain: bool,
}

impl Request {
    /// A stream with no tier, tenant or adapter.
    pub fn new(demand: impl Into<Arc<Demand>>, now: Time) -> Self {
        Self {
            demand: demand.into(),
            tier: Tier::default(),
            tenant: TenantId::default(),
            session: None,
            recall: None,
            adapter: None,
            is_streamed: true,
            hides_start: false,
            preparation: Duration::ZERO,
            patience: None,
            is_estimated: false,
            since: now,
            tried: Vec::new(),
            is_retry: false,
            stops: 0,
            can_always_stop: false,
            returns_to: None,
            splitting: Splitting::Never,
            cached_before: None,
            awaits_engine: false,
            explain: false,
        }
    }

    /// Readies the request for another engine. Its target is missed already, and a late answer is better
    /// than none, so it may now wait for `patience`, or as long as its tier would have if that is more.
    pub fn retry(&mut self, failed: EngineId, patience: Duration, now: Time) {
        self.tried.push(failed);
        self.start_again(patience, now);
    }

    pub fn is_background(&self) -> bool {
        self.tier.yields_to.is_some()
    }

    pub(crate) fn has_used_its_stops(&self) -> bool {
        self.stops >= MAX_STOPS
    }

    /// The request has given way after it `ran` for that long, which is no part of its wait.
    pub fn note_stop(&mut self, ran: Duration) {
        self.stops = self.stops.saturating_add(1);
        self.since += ran;
        self.splitting = Splitting::Never;
    }

    /// The request was taken for lost. In case that was wrong, the next attempt gets longer.
    pub fn note_loss(&mut self, stays_on_engine: bool) {
        let factor = if stays_on_engine { 2 } else { 1 };
        self.preparation = factor * self.preparation + Duration::from_secs(1);
    }

    /// Readies the request again, with no engine ruled out. What has failed once is not split.
    pub fn start_again(&mut self, patience: Duration, now: Time) {
        self.since = now;
        self.is_retry = true;
        self.awaits_engine = false;
        self.splitting = Splitting::Never;
        self.returns_to = None;
        let tier_wait = self.tier.max_queue.or(self.tier.ttft).unwrap_or(MAX_WAIT);
        self.tier.max_queue = Some(tier_wait.max(patience));
    }

    /// The tier's TTFT for a prompt of this size, in seconds. A client's patience does not grow with the prompt.
    pub(crate) fn ttft_target(&self) -> Option<f64> {
        let scale = if self.patience.is_some() { 1.0 } else { ttft_scale(self.demand.prompt_tokens()) };
        Some(self.tier.ttft?.as_secs_f64() * scale)
    }

    pub(crate) fn class(&self) -> Class {
        let source = if self.patience.is_some() { TargetSource::Timeout } else { TargetSource::Tier };
        Class { priority: self.tier.priority, source }
    }

    /// Whether the tier's targets decide how long the request waits. Lasting overload then refuses it at once.
    pub(crate) fn waits_by_targets(&self) -> bool {
        let has_targets = self.tier.ttft.is_some() && (self.is_streamed || self.tier.tpot.is_some());
        has_targets && self.tier.max_queue.is_none()
    }

    /// When the request stops waiting. By its targets, that is when the whole answer was due.
    pub(crate) fn deadline(&self, expected_output: u32) -> Time {
        self.since.saturating_add(self.longest_wait(expected_output))
    }

    /// When it has waited for half as long as it may.
    pub(crate) fn halfway(&self, expected_output: u32) -> Time {
        self.since.saturating_add(self.longest_wait(expected_output) / 2)
    }

    fn longest_wait(&self, expected_output: u32) -> Duration {
        if !self.waits_by_targets() {
            return self.tier.max_queue.unwrap_or(MAX_WAIT);
        }
        if let Some(patience) = self.patience {
            return patience.mul_f64(QUEUE_SHARE);
        }
        let ttft = self.ttft_target().unwrap_or_default();
        let tpot = self.tier.tpot.unwrap_or_default().as_secs_f64();
        let output_tokens = f64::from(self.demand.output_limit.unwrap_or(expected_output));
        crate::seconds(ttft + output_tokens * tpot).min(MAX_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{INTERACTIVE, ms, request};

    #[test]
    fn a_request_waits_until_its_whole_answer_was_due() {
        for is_streamed in [true, false] {
            let deadline = |tokens| Request { tier: INTERACTIVE, is_streamed, ..request(0..tokens) }.deadline(100);
            assert_eq!([deadline(10), deadline(4_000), deadline(20_000)], [ms(5_400), ms(5_400), ms(7_000)]);
        }
    }

    #[test]
    fn without_a_tpot_only_a_stream_has_a_deadline() {
        let tier = Tier { tpot: None, ..INTERACTIVE };
        let deadline = |is_streamed| Request { tier, is_streamed, ..request(0..10) }.deadline(100);
        assert_eq!([deadline(true), deadline(false)], [ms(400), MAX_WAIT]);
    }

    #[test]
    fn max_queue_replaces_the_targets_and_no_tier_waits_ten_minutes() {
        let tier = Tier { max_queue: Some(ms(9_000)), ..INTERACTIVE };
        assert_eq!(Request { tier, ..request(0..10) }.deadline(300), ms(9_000));
        assert_eq!(request(0..10).deadline(300), MAX_WAIT);
    }
}
