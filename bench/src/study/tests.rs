//! Short studies. Every run also checks, as it ends, that each reservation has returned.

use std::time::Duration;

use clap::ValueEnum;
use loadgen::engine::{Profile, Sickness, Surprise};
use loadgen::load::Goals;
use loadgen::workload::{Agents, Mix, Popularity, Size};
use scheduler::request::Tier;

use super::agents::Run;
use super::job::Limits;
use super::network::Link;
use super::outcome::{Outcome, Record};
use super::rules::Rule;
use super::scenario::{Policy, Scenario, TIER, WarmUp};
use super::sick::Illness;
use super::world::{Change, Clients};
use super::{gateways, h200, overload, swallowed, untiered};

/// Two replicas, which carry about 13 requests a second.
fn small(requests: usize) -> Scenario {
    let mix = Mix { system_prompts: 150, ..Mix::shared() };
    Scenario { requests, seed: 7, ..Scenario::default().with_fleet(Profile::Linear, 2).with_mix(mix) }
}

fn in_time(outcome: &Outcome) -> f64 {
    outcome.in_time(|_| true)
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
    let changes = vec![(Duration::from_secs(15), Change::Health(false))];
    let scenario = Scenario { gateways: 3, changes, ..small(800).with_mix(Mix::adapters(20)) };
    let outcome = scenario.run(30.0);
    assert!((0.1..0.9).contains(&outcome.share(|_| true, Record::is_served)));
    assert_eq!(outcome.records, scenario.run(30.0).records, "the seed decides everything");
}

#[test]
fn overload_is_shed_where_prefill_times_batch_collapses() {
    let ours = Scenario { warm_up: WarmUp::Steady(1_000), ..small(2_500) }.run(26.0);
    assert!(26.0 * in_time(&ours) > 11.0);
    assert!(ours.in_time(Record::is_served) > 0.9);
    assert!(in_time(&Scenario { policy: Policy::Peer(Rule::PrefillTimesBatch), ..small(1_000) }.run(26.0)) < 0.1);
}

#[test]
fn a_flood_is_refused_before_the_other_tenants() {
    let mix = Mix { system_prompts: 150, large_share: 0.0, ..Mix::tenants(10, 10.0) };
    let outcome = Scenario { warm_up: WarmUp::Steady(1_000), ..small(2_500).with_mix(mix) }.run(25.0);
    assert!(outcome.share(|record| record.tenant != 0, |record| record.meets_ttft(Goals::DEFAULT)) > 0.97);
    assert!(outcome.share(|record| record.tenant == 0, Record::is_served) < 0.8);
}

#[test]
fn long_answers_fill_the_cache_without_preemption() {
    let mix = Mix { system_tokens: 500, question: Size::Around(1_000), output: Size::Around(1_500), ..Mix::shared() };
    let outcome = small(1_500).with_mix(mix).run(4.0);
    assert!(outcome.kv_usage() > 0.72);
    assert_eq!(outcome.preemptions_per_request(), 0.0);
}

/// The share in time and the TTFT at each rate are the real card's.
#[test]
fn the_h200_profile_does_what_the_real_card_did_with_no_gateway() {
    for (rate, in_time, ttft_ms) in [(12.0, 95.2, 119.0), (20.0, 77.5, 230.0), (40.0, 0.0, 4_200.0)] {
        let [[low, _, high], [_, median_ms, _], _] = h200::fit(rate, 30);
        assert!(
            (low..=high).contains(&in_time) && (median_ms / ttft_ms - 1.0).abs() < 0.25,
            "{rate}: {low} to {high}, {median_ms}"
        );
    }
}

#[test]
fn a_light_load_on_one_h200_is_not_refused_for_its_stalls() {
    let [ours, direct] = [Policy::Expediter, h200::DIRECT].map(|policy| h200::run(policy, 12.0, 300.0, 7));
    assert!(in_time(&direct) < 0.99, "no stall came");
    assert_eq!(ours.most_refused(), 0.0);
    assert!(in_time(&ours) > in_time(&direct) - 0.01);
}

#[test]
fn overload_is_held_to_its_targets_under_delays_that_the_model_does_not_know() {
    for (profile, surprise, rate, cap) in
        [(Profile::H200, None, 40.0, 110), (Profile::Linear, Some(Surprise::Delay), 13.0, 37)]
    {
        let scenario = Scenario {
            surprise,
            seed: 1,
            requests: 2_500,
            warm_up: WarmUp::Steady(800),
            ..Scenario::shared_on(profile, 1)
        };
        let ours = scenario.run(rate);
        let capped = Scenario { policy: Policy::Capped(cap), ..scenario }.run(rate);
        assert!(ours.in_time(Record::is_served) > 0.9 && in_time(&ours) > 0.9 * in_time(&capped), "{profile:?}");
    }
}

#[test]
fn overload_of_answers_too_short_to_wait_for_is_noticed_too() {
    let mix = Mix { system_prompts: 100_000, ..Mix::fixed(1_000, 8) };
    let outcome =
        Scenario { limits: Limits::Reached, warm_up: WarmUp::Steady(700), ..small(1_500).with_mix(mix) }.run(45.0);
    assert!(outcome.in_time(Record::is_served) > 0.9 && in_time(&outcome) > 0.3);
}

#[test]
fn refusals_end_when_the_overload_does() {
    let slow = |second, sickness| (Duration::from_secs(second), Change::Sickness(0, sickness));
    let changes = vec![slow(20, Some(Sickness::Slow)), slow(50, None)];
    let outcome = Scenario { changes, warm_up: WarmUp::Steady(0), ..small(1_500) }.run(8.0);
    let served_from =
        |seconds: std::ops::Range<u64>| outcome.share(|it| seconds.contains(&it.at.as_secs()), Record::is_served);
    assert!(served_from(35..50) < 0.9);
    assert_eq!(served_from(100..1_000), 1.0);
}

#[test]
fn requests_behind_a_frozen_pool_are_spread_and_served() {
    let frozen = |second, sickness| (Duration::from_secs(second), Change::Sickness(0, sickness));
    let changes = vec![frozen(20, Some(Sickness::Frozen)), frozen(25, None)];
    let scenario = Scenario { changes, requests: 1_000, warm_up: WarmUp::Steady(0), ..Scenario::default() };
    let outcome = scenario.with_fleet(Profile::Llama8b, 4).with_mix(Mix::fixed(500, 150)).run(30.0);
    assert_eq!(outcome.most_refused(), 0.0);
    let share =
        |replica| outcome.share(|it| (20..25).contains(&it.at.as_secs()), |it| it.first_replica == Some(replica));
    let shares = [0, 1, 2, 3].map(share);
    assert!(shares.iter().all(|share| (0.1..0.4).contains(share)), "{shares:?}");
}

#[test]
fn a_sick_replica_of_any_kind_harms_few_and_earns_its_share_back() {
    for sickness in Sickness::value_variants() {
        let illness = Illness::run(*sickness, 4, 14.0, 7);
        let figures = [illness.harm(), illness.worst_harm(), illness.share_after_return()];
        assert!(figures[0] < 0.005 && figures[1] <= 1.0 && figures[2] > 0.8, "{sickness:?}: {figures:?}");
    }
}

#[test]
fn a_swallowed_request_is_sent_again_within_seconds_and_no_stream_that_runs_is() {
    let streams = swallowed::run(2, TIER, true, 200.0, 7);
    assert!(swallowed::delay(&streams, 1.0) < 5.0);
    assert!(streams.records.iter().all(|record| !record.was_restarted));
    assert!(swallowed::delay(&swallowed::run(2, TIER, false, 200.0, 7), 1.0) < 45.0);
}

#[test]
fn with_no_tier_an_overload_completes_what_the_pool_can() {
    for are_streamed in [true, false] {
        let clients = Clients { are_streamed, timeout: Some(Duration::from_secs(30)), ..Clients::PATIENT };
        let scenario = Scenario { clients, tier: Default::default(), warm_up: WarmUp::Steady(0), ..small(4_000) };
        let outcome = scenario.run(28.0);
        assert!(untiered::completed_rate(&outcome, Duration::from_secs(60)) > 13.0);
        assert!(outcome.samples[120].needs[0].wanted() > 2);
        assert!(outcome.records.iter().all(|record| !record.was_restarted));
    }
}

#[test]
fn a_patient_client_loses_no_time_in_the_queue() {
    let seconds = |policy| untiered::bulk_seconds(policy, Profile::Llama8b, 1, 800, 7);
    assert!(seconds(Policy::Expediter) < 1.05 * seconds(h200::DIRECT));
}

#[test]
fn a_sudden_overload_is_noticed_within_seconds() {
    let scenario = Scenario { seed: 7, requests: 1_000, warm_up: WarmUp::BeforeRise(400), ..small(0) };
    assert!(overload::in_time_after_rise(&scenario.run(28.0)) > 0.9);
}

#[test]
fn a_dead_pool_goes_on_wanting_what_its_load_needs() {
    let changes = vec![(Duration::from_secs(40), Change::Sickness(0, Some(Sickness::Asleep)))];
    let outcome = Scenario { changes, warm_up: WarmUp::Steady(0), ..small(2_400).resized(4) }.run(20.0);
    let wanted = |second: usize| outcome.samples[second].needs[0].wanted();
    assert!(wanted(39) >= 3 && wanted(110).abs_diff(wanted(39)) <= 1, "{} then {}", wanted(39), wanted(110));
}

#[test]
fn unstreamed_losses_on_every_replica_eject_none() {
    let outcome = swallowed::run(4, Default::default(), false, 300.0, 7);
    assert!(outcome.samples[1..].iter().all(|sample| sample.needs[0].serving == 4));
}

#[test]
fn three_gateways_keep_conversations_on_their_caches_only_while_they_gossip() {
    let one =
        Scenario { requests: 800, seed: 7, ..Scenario::default().with_fleet(Profile::Linear, 4).with_mix(Mix::chat()) };
    let hits = |gateways, link| Scenario { gateways, link, ..one.clone() }.run(12.0).cache_hits(|_| true);
    let alone = hits(1, None);
    assert!(hits(3, Some(Link::USUAL)) > alone - 0.02);
    assert!(hits(3, None) < alone - 0.05);
}

#[test]
fn a_flood_of_a_lower_tier_on_one_gateway_leaves_room_for_a_higher_tier_on_another() {
    let outcome = gateways::two_tiers(2, 1_200).run(22.0);
    assert_eq!(outcome.share(|_| true, Record::is_served), 1.0);
    assert!(outcome.in_time(|record| record.tenant == 1) > 0.9);
}

/// One H200, on which about nine sessions fit.
fn agents_on_one_replica(count: u32) -> Run {
    let run = Run::new(&Agents::synthetic_recordings(), count, 7);
    Run { scenario: run.scenario.resized(1), measured: Duration::from_secs(600), ..run }
}

#[test]
fn agents_keep_their_caches_where_a_hash_of_the_session_loses_them() {
    let ours = agents_on_one_replica(20).measure();
    let hash = agents_on_one_replica(20).by(Policy::Peer(Rule::SessionHash)).measure();
    assert!(ours.tokens_per_second > 1.5 * hash.tokens_per_second && ours.cache_hits > 0.75);
    assert!(ours.failed == 0 && ours.longest_wait < 300.0 && ours.replicas_wanted > 1.5);
    assert!(agents_on_one_replica(20).by(Policy::Gate).measure().cache_hits > hash.cache_hits);
}

#[test]
fn questions_about_more_documents_than_fit_are_not_held_like_agents() {
    let documents = Mix { system_prompts: 100, system_tokens: 25_000, popularity: Popularity::Even, ..Mix::shared() };
    let scenario = Scenario { tier: Tier::default(), ..small(400).with_fleet(Profile::H200, 1).with_mix(documents) };
    assert!(scenario.run(0.8).quantile_ms(0.99, Record::is_served, |served| served.ttft) < 10_000.0);
}

#[test]
fn agents_are_not_held_back_from_host_memory() {
    let figures = agents_on_one_replica(16).with_host_memory(3_200_000, false).measure();
    assert!(figures.cache_hits > 0.93 && figures.longest_wait < 60.0);
}
