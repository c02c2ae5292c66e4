//! Whether a pool meets its targets, and if not, why. Where the configuration sets none, the
//! reference fleet's apply. Those serve reports alone: admission never sees them.

mod causes;
mod facts;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use shard::limits::money::Money;
use shard::reporting::punctuality::{Holdup, Latency, REFERENCE_MEDIAN_TTFT};
use shard::reporting::stats::TierStats;

use self::causes::{Cause, Miss};
pub use self::facts::Facts;
use super::window::RecentTraffic;
use crate::config::usage::PoolCost;
use crate::millis;

/// The percentiles that targets are for.
const TTFT_PERCENTILE: u8 = 99;
const TPOT_PERCENTILE: u8 = 95;
const MEDIAN: u8 = 50;
/// Clients stop an answer now and then, but not this often before it has begun.
const MAX_LEFT_EARLY: f64 = 0.25;
const IDLE_LOAD: f64 = 0.1;
const REFERENCE_OCCUPANCY: f64 = 0.75;
const REFERENCE_UNSERVED_SHARE: f64 = 0.0005;
/// Per million output tokens.
const REFERENCE_COST_8B: f64 = 0.8;
const REFERENCE_COST_70B: f64 = 9.0;
/// A pool is at its peak once a twentieth of its requests wait for longer than this.
const PEAK_WAIT: Duration = Duration::from_millis(50);

#[derive(Serialize)]
pub struct Targets<T> {
    /// These two are of the tier that does worst.
    pub ttft: T,
    pub tpot: T,
    pub occupancy: T,
    pub cost: T,
    pub unserved: T,
    pub limited: T,
}

#[derive(Serialize)]
pub struct TierVerdicts {
    /// Absent for requests with no tier.
    name: Option<Arc<str>>,
    /// Of the tokens that the pool has served lately, in and out.
    share: Option<f64>,
    pub ttft: TargetVerdict,
    pub tpot: TargetVerdict,
    pub unserved: TargetVerdict,
}

impl Targets<TargetVerdict> {
    /// Each figure as a share of its target.
    pub fn shares(&self) -> Targets<Option<f32>> {
        let share = |verdict: &TargetVerdict| verdict.share().map(|share| share as f32);
        Targets {
            ttft: share(&self.ttft),
            tpot: share(&self.tpot),
            occupancy: share(&self.occupancy),
            cost: share(&self.cost),
            unserved: share(&self.unserved),
            limited: share(&self.limited),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum VerdictState {
    Met,
    Missed,
    /// Occupancy is low for want of demand.
    Spare,
    /// There is no figure, or no target.
    #[default]
    Unknown,
}

/// Times are in milliseconds.
#[derive(Default, Serialize)]
pub struct TargetVerdict {
    pub state: VerdictState,
    /// For a latency, what clients saw. A long prompt may be above the target and still meet its own.
    value: Option<f64>,
    target: Option<f64>,
    /// Whether the target is the reference fleet's.
    is_reference: bool,
    percentile: Option<u8>,
    tier: Option<Arc<str>>,
    /// For a tier: the requests that were judged, and those of them that were late or unserved, ended or not.
    judged: u64,
    late: u64,
    causes: Vec<Cause>,
    why: Vec<String>,
}

impl TargetVerdict {
    fn at_most(value: Option<f64>, target: Option<f64>, is_reference: bool) -> Self {
        let state = match value.zip(target) {
            Some((value, target)) if value > target => VerdictState::Missed,
            Some(_) => VerdictState::Met,
            None => VerdictState::Unknown,
        };
        Self { state, value, target, is_reference, ..Self::default() }
    }

    fn because(self, reason: impl Into<String>) -> Self {
        Self { why: vec![reason.into()], ..self }
    }

    fn caused_by(self, first: String, causes: Vec<Cause>, facts: &Facts) -> Self {
        let mut why = vec![first];
        why.extend(causes.iter().map(|cause| cause.describe(facts)));
        Self { state: VerdictState::Missed, causes, why, ..self }
    }

    fn share(&self) -> Option<f64> {
        Some(self.value? / self.target?)
    }
}

pub fn judge(facts: &Facts) -> Targets<TargetVerdict> {
    let (ttfts, tpots): (Vec<_>, Vec<_>) = judge_tiers(facts).into_iter().map(|tier| (tier.ttft, tier.tpot)).unzip();
    Targets {
        ttft: worst(ttfts),
        tpot: worst(tpots),
        occupancy: occupancy(facts),
        cost: cost(facts),
        unserved: unserved(facts),
        limited: limited(facts),
    }
}

/// A miss is worse than a target that was met, and that says more than no verdict. The share of the target breaks ties.
fn worst(verdicts: Vec<TargetVerdict>) -> TargetVerdict {
    let rank = |verdict: &TargetVerdict| {
        let by_state = match verdict.state {
            VerdictState::Missed => 2,
            VerdictState::Met => 1,
            VerdictState::Spare | VerdictState::Unknown => 0,
        };
        (by_state, verdict.share().unwrap_or(0.0))
    };
    let worst = verdicts.into_iter().max_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal));
    worst.unwrap_or_else(|| TargetVerdict::default().because("No request has had output lately."))
}

/// Each tier that has had requests lately.
pub fn judge_tiers(facts: &Facts) -> Vec<TierVerdicts> {
    let all_tokens: u64 = facts.traffic.tiers.values().map(|stats| stats.tokens).sum();
    let mut verdicts = Vec::new();
    for (name, stats) in &facts.traffic.tiers {
        if is_in_use(stats) {
            verdicts.push(TierVerdicts {
                name: name.clone(),
                share: (all_tokens > 0).then(|| stats.tokens as f64 / all_tokens as f64),
                ttft: latency(facts, Latency::Ttft, name, stats),
                tpot: latency(facts, Latency::Tpot, name, stats),
                unserved: unserved_of_tier(name, stats),
            });
        }
    }
    verdicts
}

fn is_in_use(stats: &TierStats) -> bool {
    let has_ended = stats.requests + stats.unserved > 0;
    let has_output = stats.times[Latency::Ttft as usize].count() > 0;
    let was_judged = stats.tallies.iter().any(|tally| tally.met + tally.missed > 0);
    has_ended || has_output || was_judged
}

fn unserved_of_tier(tier: &Option<Arc<str>>, stats: &TierStats) -> TargetVerdict {
    let share = share_of(stats.unserved, stats.requests);
    let verdict = TargetVerdict::at_most(share, Some(REFERENCE_UNSERVED_SHARE), true);
    TargetVerdict { tier: tier.clone(), judged: stats.requests.max(stats.unserved), late: stats.unserved, ..verdict }
}

/// A request that hangs is counted before it has ended.
fn share_of(count: u64, ended: u64) -> Option<f64> {
    (count + ended > 0).then(|| count as f64 / ended.max(count) as f64)
}

/// By counts, as the metrics and the alerts are, since each request has a target of its own.
fn latency(facts: &Facts, latency: Latency, tier: &Option<Arc<str>>, stats: &TierStats) -> TargetVerdict {
    let tally = stats.tallies[latency as usize];
    let judged = tally.met + tally.missed;
    let is_too_many = |late: u64, percentile: u8| 100 * late > judged * u64::from(100 - percentile);
    let mut percentile = match latency {
        Latency::Ttft => TTFT_PERCENTILE,
        Latency::Tpot => TPOT_PERCENTILE,
    };
    let mut target = latency.target(stats.tier);
    let mut late = tally.missed;
    // The reference fleet bounds the median too. That is shown if it alone is missed.
    if !is_too_many(late, percentile) && is_too_many(late + tally.above_median, MEDIAN) {
        percentile = MEDIAN;
        target = Some(REFERENCE_MEDIAN_TTFT);
        late += tally.above_median;
    }
    let verdict = TargetVerdict {
        value: stats.times[latency as usize].quantile(f64::from(percentile) / 100.0).map(millis),
        target: target.map(millis),
        is_reference: stats.tier.is_none(),
        percentile: Some(percentile),
        tier: tier.clone(),
        judged,
        late,
        ..TargetVerdict::default()
    };
    if target.is_none() {
        return verdict.because("The tier sets no target.");
    }
    if judged == 0 {
        return verdict.because("No answer has gone far enough to tell.");
    }
    if !is_too_many(late, percentile) {
        let verdict = TargetVerdict { state: VerdictState::Met, ..verdict };
        if latency == Latency::Ttft && verdict.value > verdict.target {
            return verdict.because("Prompts of over 4,000 tokens may take longer, in proportion.");
        }
        return verdict;
    }
    let miss = Miss {
        ttft: if latency == Latency::Ttft { target } else { None },
        is_out_of_reach: facts.out_of_reach.contains(&(tier.clone(), latency)),
    };
    let causes = causes::find(facts, miss, Holdup::ALL.into_iter().zip(tally.holdups));
    let mut verdict = verdict.caused_by(format!("{late} of {judged} requests were late."), causes, facts);
    if tier.is_none() {
        verdict.why.push("They have no tier, so admission does not protect them.".to_owned());
    }
    verdict
}

/// The target holds at peak only, and the headroom is a ceiling above it.
fn occupancy(facts: &Facts) -> TargetVerdict {
    let ceiling = 1.0 - facts.headroom;
    let target = REFERENCE_OCCUPANCY.min(ceiling * 0.9);
    let verdict = |state| TargetVerdict {
        state,
        value: facts.gauges.kv_usage,
        target: Some(target),
        is_reference: target == REFERENCE_OCCUPANCY,
        ..TargetVerdict::default()
    };
    let Some(usage) = facts.gauges.kv_usage else {
        return verdict(VerdictState::Unknown).because("No replica in rotation reports its KV usage.");
    };
    let has_refused = facts.traffic.unserved.contains_key(&("overloaded", Holdup::Others));
    let has_waits = match facts.traffic.queue_time.quantile(0.95) {
        Some(wait) => wait > PEAK_WAIT,
        None => facts.waiting > 0,
    };
    let is_at_peak = has_refused || has_waits;
    if usage > ceiling {
        verdict(VerdictState::Missed).because(format!("Less than the {:.0}% headroom is free.", facts.headroom * 100.0))
    } else if usage >= target {
        verdict(VerdictState::Met)
    } else if is_at_peak {
        let cause = "Requests are held back with KV to spare: by latency targets, adapter slots or bursts.";
        verdict(VerdictState::Missed).because(cause)
    } else {
        verdict(VerdictState::Spare).because("Off peak: hardly any request waits.")
    }
}

fn cost(facts: &Facts) -> TargetVerdict {
    let target = cost_target(facts.cost.as_ref(), &facts.model);
    let is_reference = facts.cost.is_none_or(|cost| cost.target.is_none());
    let verdict = |value| TargetVerdict::at_most(value, Some(target), is_reference);
    let rate = facts.traffic.output_tokens as f64 / facts.seconds;
    let millions_an_hour = rate * 3_600.0 / 1e6;
    if facts.traffic.output_tokens == 0 {
        return verdict(None).because("No output lately.");
    }
    let Some(hourly) = facts.cost.map(|cost| amount(cost.hourly)) else {
        let most = millions_an_hour * target;
        return verdict(None).because(format!("Met if the pool costs under {most:.2} an hour. Set [usage.costs]."));
    };
    let verdict = verdict(Some(hourly / millions_an_hour));
    if verdict.state == VerdictState::Met {
        return verdict;
    }
    let needed = hourly / target * 1e6 / 3_600.0;
    let mut why = vec![format!("It takes {needed:.0} output tokens/s, and this gateway gets {rate:.0}.")];
    if occupancy(facts).state == VerdictState::Spare {
        why.push("The pool has room for more traffic.".to_owned());
    }
    TargetVerdict { why, ..verdict }
}

/// A pool that turns requests away can meet every other target.
fn unserved(facts: &Facts) -> TargetVerdict {
    let RecentTraffic { requests, unserved, left_early, .. } = &facts.traffic;
    let share = |count: u64| share_of(count, *requests);
    let verdict = TargetVerdict::at_most(share(unserved.values().sum()), Some(REFERENCE_UNSERVED_SHARE), true);
    // A pool that was scaled to nothing lets nobody down until it is asked for something.
    let is_expected_to_serve = facts.replicas > 0 || *requests > 0 || facts.waiting > 0;
    if facts.need.serving == 0 && is_expected_to_serve {
        let cause = if facts.replicas == 0 { Cause::NoReplica } else { Cause::SickReplica };
        return verdict.caused_by("No replica is in rotation.".to_owned(), vec![cause], facts);
    }
    if verdict.state == VerdictState::Missed {
        return verdict.caused_by(count_by_code(&facts.traffic), causes_of_unserved(facts), facts);
    }
    if let Some(share) = share(*left_early)
        && share > MAX_LEFT_EARLY
        && *left_early > 2
    {
        let reason = format!(
            "{left_early} of {requests} clients left before their first token was due. Their timeouts may be too short."
        );
        return TargetVerdict { state: VerdictState::Missed, value: Some(share), ..verdict }.because(reason);
    }
    verdict
}

fn count_by_code(traffic: &RecentTraffic) -> String {
    let mut counts = BTreeMap::<&str, u64>::new();
    for ((code, _), count) in &traffic.unserved {
        *counts.entry(code).or_default() += count;
    }
    let requests = counts.values().sum::<u64>().max(traffic.requests);
    let codes: Vec<_> = counts.iter().map(|(code, count)| format!("{count} {code}")).collect();
    format!("Of {requests} requests: {}.", codes.join(", "))
}

fn causes_of_unserved(facts: &Facts) -> Vec<Cause> {
    let RecentTraffic { unserved, tiers, .. } = &facts.traffic;
    // On a pool with little to do, an answer that outlasts its client's timeout waited for nobody.
    let is_idle = facts.need.load_ratio() < IDLE_LOAD && unserved.keys().all(|(code, _)| *code == "abandoned");
    let miss = if is_idle {
        Miss { ttft: None, is_out_of_reach: true }
    } else {
        let tightest = tiers.values().filter_map(|stats| Latency::Ttft.target(stats.tier)).min();
        Miss { ttft: tightest, is_out_of_reach: false }
    };
    causes::find(facts, miss, unserved.iter().map(|((_, holdup), count)| (*holdup, *count)))
}

/// A limit that refuses is the gateway doing as it was told, but those clients are turned away all the same.
fn limited(facts: &Facts) -> TargetVerdict {
    let RecentTraffic { requests, limited, .. } = facts.traffic;
    let share = (requests > 0).then(|| limited as f64 / requests as f64);
    let verdict = TargetVerdict::at_most(share, Some(REFERENCE_UNSERVED_SHARE), true);
    if verdict.state != VerdictState::Missed {
        return verdict;
    }
    verdict.caused_by(format!("{limited} of {requests} requests were refused."), vec![Cause::Quota], facts)
}

/// Per million output tokens. With none configured, the size in the model's name, such as `70B`, decides.
pub fn cost_target(cost: Option<&PoolCost>, model: &str) -> f64 {
    let reference = if crate::config::is_large_model(model) { REFERENCE_COST_70B } else { REFERENCE_COST_8B };
    cost.and_then(|cost| cost.target).map_or(reference, amount)
}

fn amount(money: Money) -> f64 {
    money.to_string().parse().expect("money prints as a decimal number")
}
