use scheduler::request::Tier;
use scheduler::sizing::Need;

use super::*;
use crate::admin::window::PoolGauges;

const INTERACTIVE: Tier =
    Tier { priority: 1, ttft: Some(Duration::from_secs(1)), tpot: None, max_queue: None, yields_to: None };

/// A minute of two replicas. Each tier has had 100 requests, of which some were late for a reason.
fn facts(tiers: &[(&str, Option<Tier>, u64, Holdup)]) -> Facts {
    let need = Need { engines: 1.0, serving: 2 };
    let mut facts = Facts { seconds: 60.0, headroom: 0.15, replicas: 2, need, ..Facts::default() };
    for &(name, tier, late, holdup) in tiers {
        facts.traffic.requests += 100;
        let stats = facts.traffic.tiers.entry(tier.map(|_| name.into())).or_default();
        stats.times[0].record(Duration::from_secs(2));
        stats.tier = tier;
        stats.tallies[0].met = 100 - late;
        stats.tallies[0].missed = late;
        stats.tallies[0].holdups[holdup as usize] = late;
    }
    facts
}

#[track_caller]
fn assert_says(verdict: TargetVerdict, state: VerdictState, reason: &str) {
    assert_eq!(verdict.state, state);
    assert!(verdict.why.concat().contains(reason), "{:?}", verdict.why);
}

#[test]
fn each_tier_has_its_own_verdict_and_its_own_cause() {
    let own = Some(INTERACTIVE);
    let batch = Some(Tier::default());
    let facts = facts(&[
        ("a", own, 2, Holdup::Failure),
        ("b", own, 50, Holdup::OwnPrefill),
        ("c", own, 1, Holdup::Others),
        ("d", batch, 0, Holdup::Others),
    ]);
    let verdicts = Vec::from_iter(judge_tiers(&facts).into_iter().map(|tier| (tier.ttft.state, tier.ttft.causes)));
    let missed = |cause| (VerdictState::Missed, vec![cause]);
    assert_eq!(
        verdicts,
        [
            missed(Cause::SickReplica),
            missed(Cause::ColdCache),
            (VerdictState::Met, vec![]),
            (VerdictState::Unknown, vec![])
        ]
    );
    assert_eq!(judge(&facts).ttft.state, VerdictState::Missed);
}

#[test]
fn a_long_prompt_shows_its_real_time_and_still_meets_its_target() {
    let verdict = judge(&facts(&[("a", Some(INTERACTIVE), 0, Holdup::Others)])).ttft;
    assert!(verdict.value > Some(1_990.0));
    assert_says(verdict, VerdictState::Met, "may take longer");
}

#[test]
fn the_reference_ttft_also_bounds_the_median() {
    let mut facts = facts(&[("", None, 0, Holdup::Others)]);
    facts.traffic.tiers.get_mut(&None).unwrap().tallies[0].above_median = 51;
    let verdict = judge(&facts).ttft;
    assert_eq!((verdict.state, verdict.percentile, verdict.target), (VerdictState::Missed, Some(50), Some(180.0)));
}

#[test]
fn a_wait_behind_others_is_put_down_to_what_the_pool_shows() {
    let cause = |change: fn(&mut Facts)| {
        let mut facts = facts(&[("a", Some(INTERACTIVE), 50, Holdup::Others)]);
        change(&mut facts);
        judge(&facts).ttft.causes
    };
    fn with_foreign(facts: &mut Facts) {
        facts.gauges.sequences = 10.0;
        facts.gauges.foreign_sequences = 10.0;
    }
    fn with_second_gateway(facts: &mut Facts) {
        facts.gauges.sequences = 10.0;
        facts.gauges.other_gateways_sequences = 10.0;
    }
    fn with_slow_replica(facts: &mut Facts) {
        facts.slow = vec!["r".to_owned()];
        facts.slow_replicas = 1;
    }
    assert_eq!(cause(|_| {}), [Cause::Overload]);
    assert_eq!(cause(with_foreign), [Cause::Bypass]);
    assert_eq!(cause(with_second_gateway), [Cause::Overload]);
    assert_eq!(cause(|facts| facts.need = Need { engines: 1.8, serving: 1 }), [Cause::SickReplica]);
    assert_eq!(cause(|facts| facts.need = Need { engines: 5.0, serving: 1 }), [Cause::Overload]);
    assert_eq!(cause(with_slow_replica), [Cause::SlowReplica]);
    assert_eq!(cause(|facts| facts.slow_replicas = 1), [Cause::Overload]);
    assert_eq!(cause(|facts| facts.gauges.delay = 0.6), [Cause::Delay]);
    assert_eq!(cause(|facts| facts.loop_delay.record(Duration::from_secs(1))), [Cause::Gateway]);
}

#[test]
fn low_occupancy_is_a_miss_only_at_peak() {
    let gauges = |usage| PoolGauges { kv_usage: Some(usage), ..PoolGauges::default() };
    let at = |usage, waiting| judge(&Facts { gauges: gauges(usage), waiting, ..facts(&[]) }).occupancy;
    assert_says(at(0.3, 0), VerdictState::Spare, "Off peak");
    assert_says(at(0.3, 5), VerdictState::Missed, "held back");
    assert_eq!(at(0.8, 5).state, VerdictState::Met);
    assert_says(at(0.9, 5), VerdictState::Missed, "15% headroom");
}

#[test]
fn cost_is_the_hourly_price_over_the_output_and_is_never_guessed() {
    let mut facts = facts(&[]);
    facts.traffic.output_tokens = 60_000;
    assert_says(judge(&facts).cost, VerdictState::Unknown, "under 2.88 an hour");
    facts.cost = Some(PoolCost { hourly: "7.2".parse().unwrap(), target: None });
    assert_says(judge(&facts).cost, VerdictState::Missed, "takes 2500 output tokens/s, and this gateway gets 1000");
    facts.model = "meta-llama/Llama-3.3-70B-Instruct".to_owned();
    let verdict = judge(&facts).cost;
    assert_eq!((verdict.state, verdict.value, verdict.target), (VerdictState::Met, Some(2.0), Some(9.0)));
}

#[test]
fn refusals_impatient_clients_and_a_dead_pool_are_misses() {
    let mut facts = facts(&[("a", Some(INTERACTIVE), 0, Holdup::Others)]);
    assert_eq!(judge(&facts).unserved.state, VerdictState::Met);
    facts.traffic.left_early = 30;
    assert_says(judge(&facts).unserved, VerdictState::Missed, "30 of 100 clients left");
    facts.traffic.unserved.insert(("overloaded", Holdup::Others), 1);
    assert_says(judge(&facts).unserved, VerdictState::Missed, "Of 100 requests: 1 overloaded");
    assert_says(judge(&Facts { replicas: 1, ..Facts::default() }).unserved, VerdictState::Missed, "No replica");
    assert_eq!(judge(&Facts::default()).unserved.state, VerdictState::Unknown);
}
