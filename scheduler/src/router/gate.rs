//! Whether a replica may take a request now. Times are in seconds.
//!
//! Memory and slots are plain facts about the replica. TPOT is judged mostly for the pool as a whole:
//! turning a request away from a warm replica to a cold one adds prefill, which slows the pool, which
//! turns more away. So near the target it is the requests that bring the most prefill that wait, and
//! the pool then serves more in time than it does at its capacity.
//!
//! The constants come from the routing study; see `docs/routing.md`.

use super::forecast::{Forecast, Question};
use super::survey::Survey;
use crate::adapters::Residency;
use crate::request::TTFT_PROMPT_TOKENS;
use crate::speed::Speed;

/// A replica cannot meet a TPOT target that leaves less than this over its empty step.
const REACH_MARGIN: f64 = 1.15;
/// The pool's part in the TPOT that is judged; the rest is the replica's.
const POOL_SHARE: f64 = 0.7;
/// The forecast may be this many times the target while nobody is refused: a burst passes before it
/// shows in an answer's mean.
const CALM_LIMIT: f64 = 1.15;
/// Under lasting overload the pool stays at its limit, so the limit must be one that 95% can meet.
const OVERLOAD_LIMIT: f64 = 0.8;
/// Lower tiers stop at this part of a higher tier's limit.
const LOWER_TIER_SHARE: f64 = 0.7;
/// Each second of its own prefill counts against a request as a TPOT this much higher, up to `MAX_TOLL`.
const TOLL_PER_SECOND: f64 = 1.0;
const MAX_TOLL: f64 = 0.2;
/// The toll is gone after this long a wait, so that an uncached request is not starved.
const TOLL_LASTS: f64 = 2.0;
/// A tenant that is not the cause of the queue has this much taken off instead.
const LIGHT_TENANT_RELIEF: f64 = 0.5;
/// An own prefill that takes this much of the TTFT target leaves no useful time to wait.
const TIGHT_SHARE: f64 = 0.7;
/// Time in the queue counts this many times, which leaves those who waited a margin for error.
const WAIT_WEIGHT: f64 = 1.5;

/// Why a replica cannot take a request now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    KvRoom,
    AdapterSlot,
    Ttft,
    Tpot,
    /// The pool is near its TPOT target, and the request costs much less on a replica worth waiting for.
    Detour,
}

/// What the gate asks of every replica, worked out once for a request.
pub(super) struct Gate<'a> {
    question: &'a Question<'a>,
    max_kv_usage: f64,
    own_tpot: Option<f64>,
    /// A stricter TPOT target of another tier that uses the pool.
    protected_tpot: Option<f64>,
    /// The backlog that is no great matter to the pool's strictest tier.
    brief_wait: f64,
    pool_tpot: f64,
    limit: f64,
    waited: f64,
    is_light: bool,
}

pub(super) fn reaches_tpot(speed: Speed, target: f64) -> bool {
    speed.step_base * REACH_MARGIN <= target
}

impl<'a> Gate<'a> {
    pub fn new(question: &'a Question, survey: &Survey, is_light: bool) -> Self {
        let Question { pool, request, now, .. } = *question;
        let (strictest_ttft, strictest_tpot) = pool.strictest_targets(&request.tier, now);
        let own_tpot = request.tier.tpot;
        let is_stricter = |target: &_| own_tpot.is_none_or(|own| own > *target);
        Self {
            question,
            max_kv_usage: 1.0 - pool.headroom(),
            own_tpot: own_tpot.map(|target| target.as_secs_f64()),
            protected_tpot: strictest_tpot.filter(is_stricter).map(|target| target.as_secs_f64()),
            brief_wait: strictest_ttft.map_or(f64::INFINITY, |target| target.as_secs_f64() / 2.0),
            pool_tpot: survey.tpot,
            limit: CALM_LIMIT + (OVERLOAD_LIMIT - CALM_LIMIT) * pool.overload(now),
            waited: now.saturating_sub(request.since).as_secs_f64(),
            is_light,
        }
    }

    pub fn obstacle(&self, forecast: &Forecast) -> Option<Obstacle> {
        if forecast.sequences() == 0.0 {
            None
        } else if forecast.kv_usage.is_some_and(|usage| usage > self.max_kv_usage) {
            Some(Obstacle::KvRoom)
        } else if forecast.adapter == Some(Residency::Full) {
            Some(Obstacle::AdapterSlot)
        } else if self.own_tpot.is_some_and(|target| !reaches_tpot(forecast.speed, target)) {
            // Holding requests back would not bring so slow a replica within its target.
            None
        } else if forecast.backlog > self.allowed_backlog(forecast) {
            Some(Obstacle::Ttft)
        } else {
            let is_too_slow = |target| self.judged_tpot(forecast) > target * self.limit;
            self.tpot_target(forecast).is_some_and(is_too_slow).then_some(Obstacle::Tpot)
        }
    }

    /// Whether the pool has no time to spare for detours.
    pub fn is_hot(&self, forecast: &Forecast) -> bool {
        !self.is_light && self.tpot_target(forecast).is_some_and(|target| self.pool_tpot > target * OVERLOAD_LIMIT)
    }

    fn tpot_target(&self, forecast: &Forecast) -> Option<f64> {
        let is_in_reach = |target: &f64| reaches_tpot(forecast.speed, *target);
        let protected = self.protected_tpot.map(|target| target * LOWER_TIER_SHARE);
        protected.filter(is_in_reach).or(self.own_tpot.filter(is_in_reach))
    }

    fn judged_tpot(&self, forecast: &Forecast) -> f64 {
        let toll = (TOLL_PER_SECOND * forecast.prefill).min(MAX_TOLL) * (1.0 - self.waited / TOLL_LASTS).max(0.0);
        let factor = if self.is_light { 1.0 - LIGHT_TENANT_RELIEF } else { 1.0 + toll };
        (POOL_SHARE * self.pool_tpot + (1.0 - POOL_SHARE) * forecast.tpot) * factor
    }

    fn allowed_backlog(&self, forecast: &Forecast) -> f64 {
        let Question { request, prompt_tokens, output_tokens, .. } = *self.question;
        let Some(due) = request.first_token_due(output_tokens, forecast.tpot) else {
            return if self.tpot_target(forecast).is_some() { self.brief_wait } else { f64::INFINITY };
        };
        let waited = if request.tier.max_queue.is_some() { 0.0 } else { self.waited };
        let own = forecast.ttft - forecast.backlog;
        if own <= TIGHT_SHARE * due {
            due - own - WAIT_WEIGHT * waited
        } else if prompt_tokens > TTFT_PROMPT_TOKENS {
            // It may spend its wait behind another long prefill, rather than stall a second replica.
            self.brief_wait + (due - waited)
        } else {
            self.brief_wait
        }
    }
}
