use super::*;
use crate::adapters::AdapterId;
use crate::attempt::Usage;
use crate::demand::{Demand, Prompt};
use crate::ledger::Load;
use crate::scrape::Scrape;
use crate::testing::*;

fn place_of(grant: &Grant, fleet: &[Candidate]) -> usize {
    fleet.iter().position(|candidate| candidate.engine.id == grant.attempt.engine().id).unwrap()
}

/// Of all the requests on the grant's engine.
fn cached_tokens(grant: &Grant) -> u64 {
    grant.attempt.engine().ledger.load().cached_tokens
}

fn waits(pool: &Arc<Scheduler>, fleet: &[Candidate], request: &Request) -> bool {
    matches!(admit(pool, fleet, request, request.since), Admission::Wait)
}

fn refused(fleet: &[Candidate], request: &Request) -> Option<Refusal> {
    if let Admission::Refused(refusal) = admit(&pool(), fleet, request, ms(0)) { Some(refusal) } else { None }
}

fn running(sequences: u64) -> Scrape {
    Scrape { running: sequences, kv_usage: sequences as f64 * 0.02, ..Scrape::default() }
}

fn with_adapter(name: &str, tokens: std::ops::Range<u32>) -> Request {
    Request { adapter: Some(AdapterId::new(name, "/")), ..request(tokens) }
}

#[test]
fn a_follow_up_goes_to_its_prefix_although_that_engine_is_busier() {
    let pool = pool();
    let fleet = fleet(70);
    let mut first = granted(&pool, &fleet, &request(0..2000));
    first.attempt.handle_event(1, ms(180));
    let second = granted(&pool, &fleet, &request(0..2100));
    assert_eq!((place_of(&second, &fleet), cached_tokens(&second)), (place_of(&first, &fleet), 2000));
}

#[test]
fn a_long_prefill_outweighs_a_cached_prefix() {
    let pool = pool();
    let fleet = fleet(2);
    let long = granted(&pool, &fleet, &request(0..30_000));
    assert_ne!(place_of(&granted(&pool, &fleet, &request(0..1000)), &fleet), place_of(&long, &fleet));
}

#[test]
fn the_only_engine_known_to_be_fast_does_not_get_everything() {
    let pool = pool();
    let mut fleet = fleet(8);
    fleet[0].speed.step_base = 0.004;
    let start = |n: u32| {
        let mut grant = granted(&pool, &fleet, &request(n * 100..n * 100 + 10));
        grant.attempt.handle_event(1, ms(0));
        grant
    };
    let _streams: Vec<_> = (0..64).map(start).collect();
    let batches = Vec::from_iter(fleet.iter().map(|candidate| candidate.engine.ledger.load().sequences));
    assert!((10..32).contains(&batches[0]) && !batches.contains(&0), "{batches:?}");
}

#[test]
fn a_restarted_engine_has_no_cache_credit() {
    let pool = pool();
    let mut fleet = fleet(1);
    drop(granted(&pool, &fleet, &request(0..2000)));
    fleet[0].handle_restart();
    assert_eq!(cached_tokens(&granted(&pool, &fleet, &request(0..2000))), 0);
}

#[test]
fn unknown_or_stale_load_is_not_read_as_none() {
    let mut fleet = fleet(4);
    fleet[1].handle_scrape(&running(0), ms(0));
    fleet[2].handle_scrape(&running(30), ms(6_000));
    fleet[3].handle_scrape(&running(3), ms(6_000));
    assert_eq!(place_of(&granted(&pool(), &fleet, &Request { since: ms(6_000), ..request(0..100) }), &fleet), 3);
}

#[test]
fn ten_streams_stay_ten_across_twenty_scrapes() {
    let pool = pool();
    let mut fleet = fleet(1);
    let _streams: Vec<_> = (0..10).map(|n| granted(&pool, &fleet, &request(n..n + 1_700))).collect();
    for poll in 0..20 {
        fleet[0].handle_scrape(&running(10), ms(poll * 500));
    }
    assert_eq!((fleet[0].engine.ledger.load().sequences, fleet[0].observed.unwrap().foreign.sequences), (10, 0));
}

#[test]
fn unhealthy_and_tried_engines_get_nothing() {
    let mut fleet = fleet(2);
    fleet[0].healthy = false;
    let retry = Request { tried: vec![fleet[1].engine.id], ..request(0..10) };
    assert_eq!(refused(&fleet, &retry), Some(Refusal::NoHealthyReplica));
    assert_eq!(refused(&[], &retry), Some(Refusal::NoHealthyReplica));
}

#[test]
fn only_an_exact_count_can_refuse_a_prompt_for_good() {
    let mut fleet = fleet(2);
    let huge = request(0..120_000);
    assert_eq!(refused(&fleet, &huge), Some(Refusal::NeverFits { prompt_tokens: 120_000, kv_tokens: 100_000 }));
    assert_eq!(refused(&fleet, &Request { is_estimated: true, ..huge.clone() }), None);
    fleet[0].set_capacity(None, None);
    fleet[0].healthy = false;
    assert_eq!(refused(&fleet, &huge), Some(Refusal::NoHealthyReplica));
}

#[test]
fn the_headroom_holds_except_on_an_idle_engine() {
    let pool = pool();
    let fleet = fleet(1);
    drop(granted(&pool, &fleet, &request(0..95_000)));
    let _first = granted(&pool, &fleet, &request(100_000..150_000));
    assert!(waits(&pool, &fleet, &request(200_000..236_000)));
    pool.set_headroom(0.1);
    granted(&pool, &fleet, &request(200_000..236_000));
}

/// The first engine has `0..10_000` cached and is full. The second has room, and `other` running.
fn with_full_home(other: Request) -> (Arc<Scheduler>, Vec<Candidate>, [Grant; 2]) {
    let pool = pool();
    let fleet = fleet(2);
    let on = |index: usize, request: Request| {
        granted(&pool, &fleet, &Request { tried: vec![fleet[1 - index].engine.id], ..request })
    };
    drop(on(0, request(0..10_000)));
    let running = [on(0, request(100_000..180_000)), on(1, other)];
    (pool, fleet, running)
}

#[test]
fn with_no_tier_a_request_waits_for_its_cache_while_that_pays() {
    let cached = request(0..10_100);
    let (pool, mut fleet, _running) = with_full_home(request(200_000..260_000));
    assert!(waits(&pool, &fleet, &cached));
    assert!(!waits(&pool, &fleet, &request(400_000..410_100)));
    let hurried = Request { tier: Tier { max_queue: Some(ms(2_000)), ..Tier::default() }, ..cached.clone() };
    assert!(matches!(admit(&pool, &fleet, &hurried, ms(900)), Admission::Wait));
    fleet[0].failures = 1;
    assert!(!waits(&pool, &fleet, &cached));

    let (pool, fleet, _running) = with_full_home(request(200_000..260_000));
    assert!(matches!(admit(&pool, &fleet, &hurried, ms(1_000)), Admission::Granted(_)));
}

#[test]
fn no_request_waits_for_its_cache_beside_an_engine_that_has_little_but_background_work() {
    let background = Request { tier: BACKGROUND, can_always_stop: true, ..request(200_000..260_000) };
    for other in [request(200_000..210_000), background] {
        let (pool, fleet, _running) = with_full_home(other);
        assert_eq!(place_of(&granted(&pool, &fleet, &request(0..10_100)), &fleet), 1);
    }
}

#[test]
fn an_engine_that_another_shard_has_half_charged_is_not_idle() {
    let fleet = fleet(1);
    fleet[0].engine.ledger.add(crate::ledger::Load { kv_tokens: 60_000, ..Default::default() }, ms(0));
    assert!(waits(&pool(), &fleet, &request(0..60_000)));
}

#[test]
fn racing_shards_never_overfill_an_engine_and_every_charge_returns() {
    let pool = pool();
    let fleet = fleet(1);
    let barrier = std::sync::Barrier::new(4);
    let race = |shard: u32| {
        let request = request(shard * 100_000..shard * 100_000 + 30_000);
        let round = |_| {
            barrier.wait();
            let admission = admit(&pool, &fleet, &request, ms(0));
            barrier.wait();
            let held = fleet[0].engine.ledger.load().sequences;
            barrier.wait();
            drop(admission);
            held
        };
        (0..100).map(round).max()
    };
    std::thread::scope(|scope| {
        let shards = [0, 1, 2, 3].map(|shard| scope.spawn(move || race(shard)));
        for shard in shards {
            assert_eq!(shard.join().unwrap(), Some(2));
        }
    });
    assert_eq!(fleet[0].engine.ledger.load(), Load::default());
}

#[test]
fn answers_teach_the_expected_output_and_the_cache_accuracy() {
    let pool = pool();
    let fleet = fleet(1);
    for _ in 0..200 {
        let usage = Usage { output_tokens: 2_000, cached_tokens: Some(80) };
        granted(&pool, &fleet, &request(0..100)).attempt.complete(Some(usage), ms(20_000));
    }
    assert!(pool.expected_output(&request(0..100)) > 1_950);
    let accuracy = pool.cache_accuracy();
    assert_eq!((accuracy.predicted_tokens, accuracy.actual_tokens), (199 * 96, 200 * 80));
    assert_eq!(accuracy.mispredicted_tokens, 80 + 199 * 16);
}

#[test]
fn a_pool_that_is_slower_than_its_tier_says_so_and_keeps_serving() {
    let pool = pool();
    let mut fleet = fleet(1);
    assert!(!is_out_of_reach(&fleet, &INTERACTIVE));
    let mut first = granted(&pool, &fleet, &request(0..2_000));
    first.attempt.handle_event(1, ms(750));
    first.attempt.complete(Some(Usage { output_tokens: 101, cached_tokens: None }), ms(750 + 5_500));
    review(&pool, &mut fleet, ms(7_000));
    assert!(is_out_of_reach(&fleet, &INTERACTIVE));
    let send = |n| granted(&pool, &fleet, &Request { tier: INTERACTIVE, since: ms(7_000), ..request(n..n + 2_000) });
    let _all_served: Vec<_> = (1..30).map(send).collect();
}

#[test]
fn one_engine_that_seems_quick_does_not_hold_a_slow_pool_to_its_tier() {
    let pool = pool();
    let mut fleet = fleet(3);
    for candidate in &mut fleet[1..] {
        candidate.speed.step_base = 0.055;
    }
    assert!(is_out_of_reach(&fleet, &INTERACTIVE) && !is_out_of_reach(&fleet[..2], &INTERACTIVE));
    let send = |n| granted(&pool, &fleet, &Request { tier: INTERACTIVE, ..request(n..n + 2_000) });
    let _all_served: Vec<_> = (1..30).map(send).collect();
}

#[test]
fn the_own_zone_wins_only_a_close_call() {
    let pool = pool();
    let mut fleet = fleet(8);
    fleet[5].is_local = true;
    assert_eq!(place_of(&granted(&pool, &fleet, &request(0..100)), &fleet), 5);
    fleet[2].prefixes.insert(&prompt(1_000..3_000));
    assert_eq!(place_of(&granted(&pool, &fleet, &request(1_000..3_100)), &fleet), 2);
}

#[test]
fn an_adapter_stays_where_it_is_and_waits_for_a_slot() {
    let pool = pool();
    let mut fleet = fleet(2);
    for candidate in &mut fleet {
        candidate.adapter_slots = Some(1);
    }
    let first = granted(&pool, &fleet, &with_adapter("a", 0..100));
    assert!(first.must_load_adapter);
    let home = place_of(&first, &fleet);
    fleet[home].adapters.push(AdapterId::new("a", "/"));
    drop(first);
    // Idle, it has left the engine's metrics.
    fleet[home].handle_scrape(&running(0), ms(0));
    let again = granted(&pool, &fleet, &with_adapter("a", 500..600));
    assert_eq!((place_of(&again, &fleet), again.must_load_adapter), (home, false));
    let _other = granted(&pool, &fleet, &with_adapter("b", 0..100));
    assert!(waits(&pool, &fleet, &with_adapter("c", 0..100)));
}

#[test]
fn an_explanation_lists_every_candidate_and_marks_the_choice() {
    let fleet = fleet(3);
    let grant = granted(&pool(), &fleet, &Request { explain: true, ..request(0..100) });
    let chosen: Vec<_> = grant.explanation.iter().flatten().map(|considered| considered.chosen).collect();
    assert_eq!(chosen, [0, 1, 2].map(|index| index == place_of(&grant, &fleet)));
}

#[test]
fn a_scrape_reveals_another_gateways_long_prefill() {
    let pool = pool();
    let mut fleet = fleet(2);
    fleet[0].prefixes.insert(&prompt(0..1_000));
    for (total, now) in [(0, ms(0)), (30_000, ms(500))] {
        fleet[0].handle_scrape(&Scrape { prefill_tokens_total: Some(total), ..running(1) }, now);
        fleet[1].handle_scrape(&running(1), now);
    }
    let request = Request { tier: INTERACTIVE, since: ms(500), ..request(0..1_100) };
    assert_eq!(place_of(&granted(&pool, &fleet, &request), &fleet), 1);
}

#[test]
fn a_ramping_engine_gets_less_than_its_share() {
    let pool = pool();
    let mut fleet = fleet(4);
    fleet[0].ramp_start = Some(ms(0));
    let _grants: Vec<_> = (0..100).map(|n| granted(&pool, &fleet, &request(n * 100..n * 100 + 100))).collect();
    assert!((1..10).contains(&fleet[0].engine.ledger.load().sequences));
}

#[test]
fn untiered_work_leaves_room_for_a_tier_that_used_the_pool_lately() {
    let pool = pool();
    let fleet = fleet(1);
    drop(granted(&pool, &fleet, &Request { tier: INTERACTIVE, ..request(0..10) }));
    let _long = granted(&pool, &fleet, &request(100..10_000));
    assert!(waits(&pool, &fleet, &request(0..10)));
    granted(&pool, &fleet, &Request { since: ms(31_000), ..request(0..10) });
}

#[test]
fn prefill_that_is_overdue_counts_as_more_however_it_trickled_in() {
    let pool = pool();
    let fleet = fleet(1);
    let stream =
        |n: u32| Request { tier: INTERACTIVE, since: ms(52 * u64::from(n)), ..request(n * 500..n * 500 + 500) };
    let admissions: Vec<_> = (0..95).map(|n| admit(&pool, &fleet, &stream(n), stream(n).since)).collect();
    assert!((3..12).contains(&admissions.iter().filter(|it| matches!(it, Admission::Granted(_))).count()));
}

#[test]
fn a_request_goes_to_a_context_that_fits_and_else_to_the_longest() {
    let pool = pool();
    let mut fleet = fleet(2);
    fleet[0].context = Some(2_048);
    fleet[0].is_local = true;
    fleet[1].context = Some(8_192);
    let place = |fleet: &[Candidate], tokens| place_of(&granted(&pool, fleet, &request(tokens)), fleet);
    assert_eq!([place(&fleet, 0..100), place(&fleet, 100..2_000), place(&fleet, 2_000..12_000)], [0, 1, 1]);
    // Without the long one, an answer may be cut short, but a prompt cannot be.
    fleet[1].healthy = false;
    assert_eq!(place(&fleet, 20_000..21_900), 0);
    assert_eq!(refused(&fleet, &request(0..4_000)), Some(Refusal::NoHealthyReplica));
}

#[test]
fn an_engine_in_doubt_gets_one_request_in_turn_and_never_a_retry() {
    let pool = pool();
    let mut fleet = fleet(4);
    for (rotation, failures, interval) in [(Rotation::In, 3, 1_000), (Rotation::Trial, 0, 2_000)] {
        fleet[0].rotation = rotation;
        fleet[0].failures = failures;
        let start = 100_000 * interval;
        let its_share = |spacing: u64, start: u64, tried: &[EngineId]| {
            let is_retry = !tried.is_empty();
            let ask =
                |n: u64| Request { since: ms(start + n * spacing), tried: tried.to_vec(), is_retry, ..request(0..10) };
            (0..100).filter(|&n| place_of(&granted(&pool, &fleet, &ask(n)), &fleet) == 0).count()
        };
        assert_eq!(its_share(interval / 10, start, &[]), 10);
        assert_eq!(its_share(interval, start + 20 * interval, &[]), 25);
        assert_eq!(its_share(interval / 10, start + 200 * interval, &[fleet[1].engine.id]), 0);
    }
}

#[test]
fn extreme_requests_and_scrapes_leave_the_ledger_whole() {
    let pool = pool();
    let mut fleet = fleet(2);
    for (extreme, kv_usage) in [(u64::MAX, f64::INFINITY), (0, f64::NAN), (u64::MAX, -1.0)] {
        let scrape = Scrape { waiting: extreme, kv_usage, prefill_tokens_total: Some(extreme), ..running(extreme) };
        fleet[0].handle_scrape(&scrape, ms(0));
        fleet[1].handle_scrape(&running(0), ms(0));
        let prompts = vec![Prompt { tokens: extreme as u32, hashes: vec![1; 3] }; 3];
        let demand = Demand { prompts, choices: extreme as u32, output_limit: None };
        let request = Request { tier: INTERACTIVE, is_estimated: true, ..Request::new(demand, ms(0)) };
        granted(&pool, &fleet, &request)
            .attempt
            .complete(Some(Usage { output_tokens: extreme, cached_tokens: Some(extreme) }), ms(0));
        review(&pool, &mut fleet, ms(0));
    }
    assert!(fleet.iter().all(|candidate| candidate.engine.ledger.load() == Load::default()));
}

#[test]
fn long_prefills_in_a_large_pool_gather_on_an_eighth_of_it() {
    let pool = pool();
    let mut fleet = fleet(32);
    for candidate in &mut fleet {
        candidate.handle_scrape(&crate::scrape::Scrape { running: 60, ..Default::default() }, ms(0));
    }
    let engine_for = |number: u32| granted(&pool, &fleet, &request(number * 10_000..number * 10_000 + 8_000));
    let chosen = std::collections::BTreeSet::from_iter((0..60).map(|number| engine_for(number).attempt.engine().id));
    assert_eq!(chosen.len(), 4);
}
