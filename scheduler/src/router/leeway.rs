//! What [background work](crate::background) must leave for higher tiers, even while they send nothing.

use std::time::Duration;

use super::forecast::Forecast;
use super::survey::Survey;

/// Background work starts only behind less prefill than this share of a higher tier's TTFT target.
const BACKLOG_SHARE: f64 = 0.1;
/// It may slow an engine's steps to this share of a higher tier's TPOT target.
const STEP_SHARE: f64 = 0.8;
/// A background stream that cannot be stopped starts only in a KV cache that it leaves less full than this.
/// Simulated: chat that arrives at such streams loses no point of its share in time, and 14 to 27 without this.
const UNSTOPPABLE_KV_USAGE: f64 = 0.78;

pub(super) struct Leeway {
    max_backlog: f64,
    max_step: f64,
    max_kv_usage: f64,
    /// Less than half of the pool is in a long prefill.
    may_stall: bool,
}

impl Leeway {
    /// Takes the higher tiers' targets, as far as they are in reach.
    pub fn new(ttft: Option<Duration>, tpot: Option<f64>, can_stop: bool, survey: &Survey) -> Self {
        Self {
            max_backlog: ttft.map_or(f64::INFINITY, |target| BACKLOG_SHARE * target.as_secs_f64()),
            max_step: tpot.map_or(f64::INFINITY, |target| STEP_SHARE * target),
            max_kv_usage: if can_stop { 1.0 } else { UNSTOPPABLE_KV_USAGE },
            may_stall: ttft.is_none() || survey.stalled_share < 0.5,
        }
    }

    pub fn allows(&self, forecast: &Forecast) -> bool {
        !forecast.would_encroach
            && forecast.backlog <= self.max_backlog
            && forecast.step <= self.max_step
            && forecast.kv_usage.is_none_or(|usage| usage <= self.max_kv_usage)
            && (self.may_stall || !forecast.is_long())
    }
}
