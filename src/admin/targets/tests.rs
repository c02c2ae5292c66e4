use super::*;

const INTERACTIVE: Option<Tier> =
    Some(Tier { priority: 1, ttft: Some(Duration::from_secs(1)), tpot: None, max_queue: None });
const BATCH: Option<Tier> = Some(Tier { priority: 0, ttft: None, tpot: None, max_queue: None });

/// A minute of two replicas, with a request for each TTFT in milliseconds.
fn facts(ttfts: &[(Option<Tier>, u64)]) -> Facts {
    let mut facts = Facts { seconds: 60.0, headroom: 0.15, replicas: 2, serving: 2, ..Facts::default() };
    for (tier, ttft) in ttfts {
        facts.traffic.requests += 1;
        facts.traffic.tiers.entry(*tier).or_default().ttft.record(Duration::from_millis(*ttft));
    }
    facts
}

#[track_caller]
fn assert_says(verdict: Verdict, state: State, reason: &str) {
    assert_eq!(verdict.state, state);
    assert!(verdict.why.concat().contains(reason), "{:?}", verdict.why);
}

#[test]
fn each_tier_is_held_to_its_own_target() {
    let ttft = |ttfts| judge(&facts(ttfts)).ttft;
    assert_eq!(ttft(&[(INTERACTIVE, 900), (BATCH, 60_000)]).state, State::Met);
    assert_says(ttft(&[(BATCH, 60_000)]), State::Unknown, "no target");
    assert_says(ttft(&[]), State::Unknown, "No streamed request");
    let tierless = judge(&facts(&[(INTERACTIVE, 900), (None, 500)])).ttft;
    assert_eq!((tierless.state, tierless.target, tierless.is_reference), (State::Missed, Some(400.0), true));
}

#[test]
fn tiers_with_equal_settings_are_all_named() {
    let tier_names = ["a", "b"].map(|name| (INTERACTIVE.unwrap(), name.to_owned())).into();
    assert_eq!(judge(&Facts { tier_names, ..facts(&[(INTERACTIVE, 1)]) }).ttft.tier.unwrap(), "a, b");
}

#[test]
fn the_reference_ttft_also_bounds_the_median() {
    let verdict = judge(&facts(&[(None, 300)])).ttft;
    assert_eq!((verdict.state, verdict.percentile, verdict.target), (State::Missed, Some(50), Some(180.0)));
}

#[test]
fn a_slow_first_token_is_put_down_to_its_cause() {
    let mut facts = facts(&[(INTERACTIVE, 2_000)]);
    assert_says(judge(&facts).ttft, State::Missed, "prefill");
    facts.traffic.queue_time.record(Duration::from_secs(1));
    assert_says(judge(&facts).ttft, State::Missed, "wait for a replica");
    facts.overhead.record(Duration::from_secs(1));
    assert_says(judge(&facts).ttft, State::Missed, "The gateway itself");
    facts.out_of_reach.push((INTERACTIVE, Latency::Ttft));
    assert_says(judge(&facts).ttft, State::Missed, "Even an idle replica");
    facts.serving = 1;
    assert_says(judge(&facts).ttft, State::Missed, "Only 1 of 2 replicas");
}

#[test]
fn low_occupancy_is_a_miss_only_at_peak() {
    let at = |usage, waiting| judge(&Facts { kv_usage: Some(usage), waiting, ..facts(&[]) }).occupancy;
    assert_says(at(0.3, 0), State::Spare, "Off peak");
    assert_says(at(0.3, 5), State::Missed, "held back");
    assert_eq!(at(0.8, 5).state, State::Met);
    assert_says(at(0.9, 5), State::Missed, "15% headroom");
}

#[test]
fn cost_is_the_hourly_price_over_the_output_and_is_never_guessed() {
    let mut facts = facts(&[]);
    facts.traffic.output_tokens = 60_000;
    assert_says(judge(&facts).cost, State::Unknown, "under 2.88 an hour");
    facts.cost = Some(Cost { hourly: "7.2".parse().unwrap(), target: None });
    assert_says(judge(&facts).cost, State::Missed, "takes 2500 output tokens/s, and this gateway gets 1000");
    facts.model = "meta-llama/Llama-3.3-70B-Instruct".to_owned();
    let verdict = judge(&facts).cost;
    assert_eq!((verdict.state, verdict.value, verdict.target), (State::Met, Some(2.0), Some(9.0)));
}

#[test]
fn refusals_and_a_dead_pool_are_misses() {
    let mut facts = facts(&[(INTERACTIVE, 1); 4]);
    assert_eq!(judge(&facts).unserved.state, State::Met);
    facts.traffic.unserved.insert(Code::Overloaded, 1);
    assert_says(judge(&facts).unserved, State::Missed, "Of 4 requests: 1 overloaded");
    assert_says(judge(&Facts::default()).unserved, State::Missed, "No replica");
}
