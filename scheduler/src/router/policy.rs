//! Which replicas may take a request, and what each would cost. Times are in seconds.

use super::forecast::{Forecast, Question};
use crate::adapters::Residency;
use crate::replica::Candidate;
use crate::speed::Speed;

/// A replica cannot meet a TPOT target that leaves less than this over its empty step.
const REACH_MARGIN: f64 = 1.15;
/// An own prefill that takes this much of the TTFT target leaves no useful time to wait.
const TIGHT_SHARE: f64 = 0.7;
/// Lower tiers stop at this part of a higher tier's TPOT target.
const LOWER_TIER_SHARE: f64 = 0.85;
const PREFILL_WEIGHT: f64 = 2.0;
const TPOT_WEIGHT: f64 = 15.0;
const ADAPTER_LOAD: f64 = 0.3;
const OTHER_ZONE: f64 = 1.05;

/// Why a replica cannot take a request now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    KvRoom,
    AdapterSlot,
    Ttft,
    Tpot,
}

pub(super) struct Policy<'a> {
    pub question: Question<'a>,
    pub headroom: f64,
    /// The strictest targets of the tiers that use the pool.
    pub pool_ttft: Option<f64>,
    pub pool_tpot: Option<f64>,
    pub mean_sequences: f64,
}

pub(super) fn reaches_tpot(speed: Speed, target: f64) -> bool {
    speed.step_base * REACH_MARGIN <= target
}

impl Policy<'_> {
    pub fn obstacle(&self, candidate: &Candidate, forecast: &Forecast) -> Option<Obstacle> {
        let request = self.question.request;
        if forecast.sequences() == 0.0 {
            return None;
        }
        if forecast.kv_usage.is_some_and(|usage| usage > 1.0 - self.headroom) {
            return Some(Obstacle::KvRoom);
        }
        if forecast.adapter == Some(Residency::Full) {
            return Some(Obstacle::AdapterSlot);
        }
        let speed = candidate.replica.speed();
        let own_tpot = request.tier.tpot.map(|tpot| tpot.as_secs_f64());
        // Holding requests back would not bring a slow replica within its target.
        if own_tpot.is_some_and(|target| !reaches_tpot(speed, target)) {
            return None;
        }
        let protected = self.pool_tpot.filter(|&target| reaches_tpot(speed, target));
        let protected = protected.filter(|&target| own_tpot.is_none_or(|own| target < own * 0.999));
        if protected.map(|target| target * LOWER_TIER_SHARE).or(own_tpot).is_some_and(|limit| forecast.tpot > limit) {
            return Some(Obstacle::Tpot);
        }
        let brief_wait = self.pool_ttft.map_or(f64::INFINITY, |ttft| ttft / 2.0);
        let allowed_backlog = match request.first_token_due(self.question.output_tokens, forecast.tpot) {
            Some(due) => {
                let own = forecast.ttft - forecast.backlog;
                let waited = self.question.now.saturating_sub(request.since).as_secs_f64();
                let waited = if request.tier.max_queue.is_some() { 0.0 } else { waited };
                if own > TIGHT_SHARE * due { brief_wait } else { due - own - waited }
            }
            None if protected.is_some() => brief_wait,
            None => f64::INFINITY,
        };
        (forecast.backlog > allowed_backlog).then_some(Obstacle::Ttft)
    }

    /// The delay that the request would suffer and cause.
    pub fn cost(&self, candidate: &Candidate, forecast: &Forecast) -> f64 {
        let crowding = (forecast.sequences() + 1.0) / (self.mean_sequences + 1.0);
        let mut cost =
            forecast.backlog + forecast.prefill * PREFILL_WEIGHT * (1.0 + crowding) + TPOT_WEIGHT * forecast.tpot;
        cost += match forecast.adapter {
            None | Some(Residency::Resident) => 0.0,
            Some(Residency::Vacancy) => ADAPTER_LOAD,
            Some(Residency::Eviction | Residency::Full) => 2.0 * ADAPTER_LOAD,
        };
        if forecast.must_load_adapter {
            cost += ADAPTER_LOAD;
        }
        if candidate.ramp < 1.0 {
            cost *= (crowding / candidate.ramp).max(1.0);
        }
        if candidate.is_local { cost } else { cost * OTHER_ZONE }
    }
}
