use super::*;
use crate::adapters::{AdapterId, Residency};
use crate::engine::{Engine, Rotation};
use crate::queue::Queue;
use crate::request::{Request, TargetSource, TenantId, Tier};
use crate::review::Review;
use crate::router::{Admission, Grant, admit};
use crate::scrape::Scrape;
use crate::testing::*;

struct Gateway {
    pool: Arc<Scheduler>,
    fleet: Vec<Candidate>,
    gossip: Gossip,
    queue: Queue<()>,
}

impl Gateway {
    fn new(id: u64, fleet: Vec<Candidate>, now: Time) -> Self {
        let pool = pool();
        let gossip = Gossip::new(SenderId(id), Arc::clone(&pool), || {}, now);
        Self { queue: Queue::new(Arc::clone(&pool), 100), pool, fleet, gossip }
    }

    fn tell(&mut self, now: Time) -> Option<Bulletin> {
        self.gossip.poll(&self.fleet, now)
    }

    fn place(&self, request: Request, now: Time) -> Grant {
        granted(&self.pool, &self.fleet, &Request { since: now, ..request })
    }

    /// The request must be told to wait.
    fn enqueue(&mut self, request: Request, now: Time) {
        let request = Request { since: now, ..request };
        assert!(matches!(admit(&self.pool, &self.fleet, &request, now), Admission::Wait));
        self.queue.handle_ticket(request, (), now);
    }

    fn serve(&mut self, now: Time) -> Vec<Grant> {
        self.queue.poll(&self.fleet, now).into_iter().map(|((), outcome)| outcome.unwrap()).collect()
    }

    fn others_load(&self) -> Load {
        self.fleet.iter().fold(Load::default(), |sum, it| sum + it.engine.ledger.others_load())
    }
}

fn exchange(a: &mut Gateway, b: &mut Gateway, now: Time) {
    let bulletins = [a.tell(now), b.tell(now)];
    a.gossip.handle_bulletins(bulletins.iter().flatten(), now);
    b.gossip.handle_bulletins(bulletins.iter().flatten(), now);
}

fn pair(engines: usize) -> [Gateway; 2] {
    let [mut a, mut b] = [1, 2].map(|id| Gateway::new(id, fleet(engines), ms(0)));
    exchange(&mut a, &mut b, ms(0));
    [a, b]
}

/// An engine holds one at a time.
fn large(number: u32, tenant: u64, priority: i32) -> Request {
    let tier = Tier { priority, ..Tier::default() };
    Request { tier, tenant: TenantId(tenant), ..request(number * 100_000..number * 100_000 + 60_000) }
}

#[test]
fn a_next_turn_on_another_gateway_finds_the_cache_and_the_load() {
    let [mut a, mut b] = pair(8);
    let first = a.place(request(0..4_000), ms(1));
    exchange(&mut a, &mut b, ms(2));
    assert_eq!(b.others_load(), first.attempt.engine().ledger.load());
    let name = first.attempt.engine().name.clone();
    drop(first);
    exchange(&mut a, &mut b, ms(12));
    assert_eq!(b.others_load(), Load::default());
    let second = b.place(request(0..4_500), ms(13));
    assert_eq!(second.attempt.engine().name, name);
    assert_eq!(second.attempt.engine().ledger.load().cached_tokens, 4_000);
}

#[test]
fn a_scrape_counts_a_gateways_load_once_and_as_foreign_only_after_it_falls_silent() {
    let [mut a, mut b] = pair(1);
    let _running = a.place(request(0..4_000), ms(1));
    exchange(&mut a, &mut b, ms(2));
    let foreign_at = |b: &mut Gateway, now| {
        b.tell(now);
        b.fleet[0].handle_scrape(&Scrape { running: 3, ..Scrape::default() }, now);
        b.fleet[0].observed.unwrap().foreign.sequences
    };
    assert_eq!(foreign_at(&mut b, ms(1_000)), 2);
    assert_eq!(foreign_at(&mut b, ms(2_000)), 3);
    assert!(b.gossip.neighbours().is_empty() && !b.pool.others.are_listening());
}

#[test]
fn whatever_is_lost_late_or_repeated_the_next_whole_bulletin_mends_it() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [mut a, mut b] = pair(3);
        let mut running = Vec::new();
        let mut sent = Vec::new();
        for step in 1..200 {
            let now = ms(step * 10);
            if rng.bool() {
                let start = rng.u32(..1_000_000);
                running.push(a.place(request(start..start + 200), now));
            } else if !running.is_empty() {
                running.swap_remove(rng.usize(..running.len()));
            }
            sent.extend(a.tell(now));
            a.gossip.handle_bulletins(&b.tell(now), now);
            for _ in 0..rng.usize(..3) {
                b.gossip.handle_bulletins(sent.iter().rev().nth(rng.usize(..5)), now);
            }
        }
        exchange(&mut a, &mut b, ms(2_300));
        for (ours, theirs) in a.fleet.iter().zip(&b.fleet) {
            assert_eq!(ours.engine.ledger.load(), theirs.engine.ledger.others_load(), "seed {seed}");
        }
    }
}

#[test]
fn a_gateway_of_another_fleet_changes_nothing() {
    let other_fleet = vec![Candidate::new(Engine::new("elsewhere".to_owned()), Some(CAPACITY))];
    let mut stranger = Gateway::new(3, other_fleet, ms(0));
    let [mut a, _] = pair(1);
    let _running = stranger.place(request(0..4_000), ms(1));
    stranger.pool.overload(TargetSource::Tier).set(0, ms(9_000), 0, None, ms(1));
    exchange(&mut a, &mut stranger, ms(300));
    assert_eq!(a.others_load(), Load::default());
    assert!(!a.pool.is_overloaded(ms(300)) && stranger.gossip.neighbours().is_empty());
}

#[test]
fn a_newcomer_learns_the_prefixes_and_their_ages_even_if_an_answer_is_lost() {
    let mut old = Gateway::new(1, fleet(1), ms(0));
    // A tenth of the cache each, so the first two have been evicted.
    let prompts = Vec::from_iter((0..12).map(|number| prompt(number * 10_000..number * 10_000 + 9_920)));
    for prompt in &prompts {
        old.fleet[0].prefixes.insert(prompt);
    }
    let mut new = Gateway::new(2, fleet(1), ms(60_000));
    let mut has_lost_one = false;
    for step in 0..200 {
        let now = ms(60_000 + 10 * step);
        old.gossip.handle_bulletins(&new.tell(now), now);
        match old.tell(now) {
            Some(bulletin) if !bulletin.answers.is_empty() && !has_lost_one => has_lost_one = true,
            bulletin => drop(new.gossip.handle_bulletins(&bulletin, now)),
        }
    }
    let hits = |gateway: &Gateway| {
        Vec::from_iter(prompts.iter().map(|it| gateway.fleet[0].prefixes.cached_tokens(it) / 1_000))
    };
    assert!(has_lost_one);
    assert_eq!(hits(&new), [0, 0, 9, 9, 9, 9, 9, 9, 9, 9, 9, 9]);
    new.fleet[0].prefixes.note_unknown_tokens(24_000);
    assert_eq!([hits(&new)[3], hits(&new)[5]], [0, 9]);
}

#[test]
fn another_gateways_adapter_holds_its_slot_and_is_not_echoed() {
    let [mut a, mut b] = pair(1);
    a.fleet[0].adapter_slots = Some(1);
    b.fleet[0].adapter_slots = Some(1);
    let [first, second] = ["a", "b"].map(|name| AdapterId::new(name, "/"));
    let residency = |gateway: &Gateway| gateway.fleet[0].engine.slots.residency(second, Some(1));
    let running = a.place(Request { adapter: Some(first), ..request(0..100) }, ms(1));
    let _plain = b.place(request(100..200), ms(1));
    exchange(&mut a, &mut b, ms(250));
    assert_eq!(residency(&b), Residency::Full);
    exchange(&mut a, &mut b, ms(500));
    drop(running);
    exchange(&mut a, &mut b, ms(510));
    assert_eq!([residency(&a), residency(&b)], [Residency::Eviction; 2]);
}

#[test]
fn an_ejection_elsewhere_starts_one_trial_here() {
    let [mut a, mut b] = pair(2);
    let mut review = Review::default();
    let mut after = |rotation, now| {
        a.fleet[0].rotation = rotation;
        b.fleet[0].rotation = Rotation::In;
        exchange(&mut a, &mut b, now);
        review.run(&b.pool, &mut Vec::from_iter(&mut b.fleet), now);
        b.fleet[0].rotation
    };
    assert_eq!(after(Rotation::Ejected, ms(100)), Rotation::Trial);
    assert_eq!(after(Rotation::Trial, ms(200)), Rotation::In);
    assert_eq!(after(Rotation::Ejected, ms(300)), Rotation::In);
}

#[test]
fn a_better_claim_elsewhere_gets_the_room_that_our_own_request_leaves() {
    let higher_tier = large(2, 1, 10);
    let tenant_that_has_had_less = large(2, 2, 0);
    for claimant in [higher_tier, tenant_that_has_had_less] {
        let [mut a, mut b] = pair(1);
        a.queue.handle_ticket(large(0, 1, 0), (), ms(0));
        let running = a.serve(ms(0));
        a.enqueue(large(1, 1, 0), ms(1));
        exchange(&mut a, &mut b, ms(10));
        b.enqueue(claimant, ms(11));
        assert!(b.serve(ms(20)).is_empty());
        exchange(&mut a, &mut b, ms(20));
        drop(running);
        assert!(a.serve(ms(30)).is_empty());
        exchange(&mut a, &mut b, ms(40));
        let granted = b.serve(ms(40));
        assert_eq!(granted.len(), 1);
        exchange(&mut a, &mut b, ms(50));
        assert!(a.serve(ms(200)).is_empty());
    }
}

#[test]
fn room_that_a_better_claim_does_not_wait_for_is_used() {
    let [mut a, mut b] = pair(2);
    let _running = [b.place(large(0, 1, 10), ms(0)), b.place(large(2, 1, 10), ms(0))];
    b.enqueue(large(1, 1, 10), ms(1));
    b.serve(ms(10));
    exchange(&mut a, &mut b, ms(10));
    a.enqueue(request(0..100), ms(11));
    assert!(a.serve(ms(11)).is_empty());
    assert_eq!(a.serve(ms(100)).len(), 1);
}

#[test]
fn no_lower_tier_is_admitted_anywhere_while_a_higher_one_is_refused() {
    let [mut a, mut b] = pair(1);
    let _running = a.place(request(0..100), ms(0));
    a.pool.overload(TargetSource::Tier).set(10, ms(1_000), 0, None, ms(0));
    exchange(&mut a, &mut b, ms(10));
    for gateway in [&mut a, &mut b] {
        gateway.enqueue(request(100..200), ms(20));
        assert!(gateway.serve(ms(900)).is_empty());
    }
    exchange(&mut a, &mut b, ms(1_010));
    assert_eq!(b.serve(ms(1_010)).len(), 1);
}

#[test]
fn small_requests_do_not_take_the_room_that_a_large_one_waits_for_on_another_gateway() {
    let [mut a, mut b] = pair(1);
    let _running = b.place(large(0, 1, 10), ms(0));
    b.enqueue(large(1, 1, 10), ms(1));
    b.serve(ms(10));
    exchange(&mut a, &mut b, ms(10));
    a.enqueue(request(0..100), ms(11));
    assert!(a.serve(ms(11)).is_empty());
    assert!(a.serve(ms(500)).is_empty());
}

#[test]
fn a_higher_tiers_impatient_client_holds_no_lower_tier_back() {
    let [mut a, mut b] = pair(1);
    let _running = a.place(request(0..100), ms(0));
    a.pool.overload(TargetSource::Timeout).set(10, ms(1_000), 0, None, ms(0));
    exchange(&mut a, &mut b, ms(10));
    for gateway in [&a, &b] {
        let admission = admit(&gateway.pool, &gateway.fleet, &request(100..200), ms(20));
        assert!(matches!(admission, Admission::Granted(_)));
    }
}
