//! A request as admission sees it: its demand, whose it is, and how long it may take.

use std::sync::Arc;
use std::time::Duration;

use crate::Time;
use crate::adapters::AdapterId;
use crate::demand::Demand;
use crate::replica::ReplicaId;

/// A tier's `ttft` holds for prompts up to this size, and grows in proportion beyond.
pub const TTFT_PROMPT_TOKENS: u64 = 4_000;
/// How long a request waits whose tier sets no bound.
pub const MAX_WAIT: Duration = Duration::from_secs(600);

/// The default has no latency target: its requests wait only for room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    /// Higher goes first.
    pub priority: i32,
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    /// Replaces the wait that `ttft` and `tpot` would allow.
    pub max_queue: Option<Duration>,
}

/// Any number that stays with one tenant, such as a hash of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u64);

#[derive(Clone, Debug)]
pub struct Request {
    pub demand: Arc<Demand>,
    pub tier: Tier,
    pub tenant: TenantId,
    pub adapter: Option<AdapterId>,
    pub is_streamed: bool,
    /// The prompt's size is a guess, so it cannot show that the request will never fit.
    pub is_estimated: bool,
    /// When its wait began: at its arrival, or when its last attempt failed.
    pub since: Time,
    /// Replicas that have failed it.
    pub tried: Vec<ReplicaId>,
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
            adapter: None,
            is_streamed: true,
            is_estimated: false,
            since: now,
            tried: Vec::new(),
            explain: false,
        }
    }

    /// Seconds from `since` by which the first token is due, on a replica whose tokens come `tpot`
    /// seconds apart. An unstreamed answer is only due as a whole, so fast decoding buys it time.
    pub(crate) fn first_token_due(&self, expected_output: u32, tpot: f64) -> Option<f64> {
        let scale = (self.demand.prompt_tokens() as f64 / TTFT_PROMPT_TOKENS as f64).max(1.0);
        let ttft = self.tier.ttft?.as_secs_f64() * scale;
        if self.is_streamed {
            return Some(ttft);
        }
        let output_tokens = f64::from(self.demand.output_limit.unwrap_or(expected_output));
        Some(ttft + output_tokens * (self.tier.tpot?.as_secs_f64() - tpot).max(0.0))
    }

    /// When the request stops waiting.
    pub(crate) fn deadline(&self, expected_output: u32, tpot: f64) -> Time {
        let allowed = || self.first_token_due(expected_output, tpot).map_or(MAX_WAIT, crate::seconds).min(MAX_WAIT);
        self.since.saturating_add(self.tier.max_queue.unwrap_or_else(allowed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{INTERACTIVE, ms, request};

    #[test]
    fn a_stream_waits_for_its_ttft_which_grows_with_a_large_prompt() {
        let deadline = |tokens| Request { tier: INTERACTIVE, ..request(0..tokens) }.deadline(300, 0.02);
        assert_eq!([deadline(10), deadline(4_000), deadline(20_000)], [ms(400), ms(400), ms(2_000)]);
    }

    #[test]
    fn an_unstreamed_request_also_has_the_slack_of_its_output() {
        let unstreamed = Request { tier: INTERACTIVE, is_streamed: false, ..request(0..10) };
        assert_eq!(unstreamed.deadline(100, 0.025), ms(400 + 2_500));
        assert_eq!(unstreamed.deadline(100, 0.060), ms(400));
    }

    #[test]
    fn max_queue_replaces_the_targets_and_no_tier_waits_ten_minutes() {
        let tier = Tier { max_queue: Some(ms(9_000)), ..INTERACTIVE };
        assert_eq!(Request { tier, ..request(0..10) }.deadline(300, 0.02), ms(9_000));
        assert_eq!(request(0..10).deadline(300, 0.02), MAX_WAIT);
    }
}
