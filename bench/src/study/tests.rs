//! Short studies. Every run also checks, as it ends, that each reservation has returned.

use std::time::Duration;

use loadgen::engine::Profile;
use loadgen::workload::{Mix, Size};

use super::outcome::{Outcome, Record};
use super::rules::Rule;
use super::scenario::{Change, Policy, Scenario};

/// Two replicas, which carry about 13 requests a second.
fn small(requests: usize) -> Scenario {
    let mix = Mix { system_prompts: 150, ..Mix::shared() };
    Scenario { requests, seed: 7, ..Scenario::default().with_fleet(Profile::Linear, 2).with_mix(mix) }
}

fn in_time(outcome: &Outcome) -> f64 {
    outcome.share(|_| true, Record::is_in_time)
}

#[test]
fn every_policy_serves_a_light_load_and_gives_everything_back() {
    for policy in Policy::all() {
        let outcome = Scenario { policy, ..small(100) }.run(2.0);
        assert_eq!(outcome.records.len(), 80);
        assert!(in_time(&outcome) > 0.9, "{policy:?}");
    }
}

#[test]
fn reservations_return_after_overload_with_adapters_gateways_and_a_lost_replica() {
    let change = Some(Change::Leaves(Duration::from_secs(15)));
    let scenario = Scenario { gateways: 3, change, ..small(800).with_mix(Mix::adapters(20)) };
    let outcome = scenario.run(30.0);
    assert!((0.1..0.9).contains(&outcome.share(|_| true, Record::is_served)));
    assert_eq!(outcome.records, scenario.run(30.0).records, "the seed decides everything");
}

#[test]
fn overload_is_shed_where_prefill_times_batch_collapses() {
    let ours = small(2_500).run(26.0);
    assert!(26.0 * in_time(&ours) > 11.0);
    assert!(ours.share(Record::is_served, Record::is_in_time) > 0.9);
    assert!(in_time(&Scenario { policy: Policy::Peer(Rule::PrefillTimesBatch), ..small(1_000) }.run(26.0)) < 0.1);
}

#[test]
fn a_flood_is_refused_before_the_other_tenants() {
    let mix = Mix { system_prompts: 150, large_share: 0.0, ..Mix::tenants(10, 10.0) };
    let outcome = small(2_000).with_mix(mix).run(19.0);
    assert!(outcome.share(|record| record.tenant != 0, Record::meets_ttft) > 0.97);
    assert!(outcome.share(|record| record.tenant == 0, Record::is_served) < 0.8);
}

#[test]
fn long_answers_fill_the_cache_without_preemption() {
    let mix = Mix { system_tokens: 500, question: Size::Around(1_000), output: Size::Around(1_500), ..Mix::shared() };
    let outcome = small(1_500).with_mix(mix).run(4.0);
    assert!(outcome.kv_usage() > 0.72);
    assert_eq!(outcome.preemptions_per_request(), 0.0);
}
