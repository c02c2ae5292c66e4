use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::*;
use crate::candidate::Candidate;
use crate::request::{MAX_WAIT, TargetSource, TenantId, Tier};
use crate::router::{Admission, admit};
use crate::testing::*;

/// One engine, which `holder` fills.
struct Full {
    fleet: Vec<Candidate>,
    queue: Queue<&'static str>,
    holder: Option<Grant>,
    wakes: Arc<AtomicU32>,
}

impl Full {
    fn new(max_tickets: usize) -> Self {
        let wakes = Arc::new(AtomicU32::new(0));
        let counter = Arc::clone(&wakes);
        let pool = Scheduler::new(move || _ = counter.fetch_add(1, Relaxed));
        let fleet = fleet(1);
        let holder = Some(granted(&pool, &fleet, &request(1_000_000..1_090_000)));
        Self { fleet, queue: Queue::new(pool, max_tickets), holder, wakes }
    }

    fn push(&mut self, name: &'static str, priority: i32, tenant: u64, tokens: u32) -> TicketId {
        let tier = Tier { priority, ..Tier::default() };
        let request = Request { tier, tenant: TenantId(tenant), ..request(0..tokens) };
        self.queue.handle_ticket(request, name, ms(0))
    }

    /// The names of the tickets that were granted, and of those refused.
    fn poll(&mut self, now: Time) -> (Vec<&'static str>, Vec<&'static str>) {
        let outcomes = self.queue.poll(&self.fleet, now);
        let names = |ok| outcomes.iter().filter(|(_, result)| result.is_ok() == ok).map(|(name, _)| *name).collect();
        (names(true), names(false))
    }

    fn drain(&mut self) -> Vec<&'static str> {
        self.holder = None;
        std::iter::from_fn(|| Some(self.poll(ms(1)).0).filter(|granted| !granted.is_empty())).flatten().collect()
    }
}

#[test]
fn tiers_go_in_order_and_tenants_take_turns_by_tokens() {
    let mut full = Full::new(100);
    full.push("low", 0, 1, 100);
    for _ in 0..3 {
        full.push("large", 5, 1, 2_300);
    }
    for _ in 0..4 {
        full.push("small", 5, 2, 400);
    }
    assert_eq!(full.drain(), ["large", "small", "small", "small", "large", "small", "large", "low"]);
}

#[test]
fn a_low_tier_that_must_yield_does_not_keep_a_higher_one_from_its_turn() {
    let mut full = Full::new(1_000);
    full.holder = None;
    full.holder = Some(granted(&full.queue.pool, &full.fleet, &request(500_000..500_100)));
    full.queue.pool.overload(TargetSource::Tier).set(5, ms(60_000), 0, None, ms(0));
    for _ in 0..2 * MAX_BLOCKED {
        full.push("low", 0, 1, 10);
    }
    for round in 0..2 * u64::from(MAX_PASSED_OVER) {
        full.push("high", 5, 2, 10);
        assert_eq!(full.poll(RETRY * round as u32), (vec!["high"], vec![]));
    }
}

#[test]
fn refusing_a_tier_that_must_yield_does_not_prolong_the_overload() {
    let mut full = Full::new(100);
    full.queue.pool.overload(TargetSource::Tier).set(5, ms(1_000), 0, None, ms(0));
    let tier = Tier { ttft: Some(ms(400)), tpot: Some(ms(50)), ..Tier::default() };
    full.queue.handle_ticket(Request { tier, ..request(0..100) }, "low", ms(0));
    assert_eq!(full.poll(ms(1)), (vec![], vec!["low"]));
    assert_eq!(full.queue.pool.decisions().refusals, [0, 0]);
}

#[test]
fn a_low_tier_is_not_starved() {
    let mut full = Full::new(100);
    full.push("low", 0, 1, 60_000);
    for _ in 0..40 {
        full.push("high", 5, 2, 60_000);
    }
    assert_eq!(full.drain().iter().position(|&name| name == "low"), Some(MAX_PASSED_OVER as usize));
}

#[test]
fn background_work_never_goes_before_a_higher_tier() {
    let mut full = Full::new(100);
    let tier = Tier { yields_to: Some(Default::default()), ..Tier::default() };
    full.queue.handle_ticket(Request { tier, ..request(0..60_000) }, "background", ms(0));
    for _ in 0..40 {
        full.push("high", 5, 2, 60_000);
    }
    assert_eq!(full.drain().iter().position(|&name| name == "background"), Some(40));
}

#[test]
fn small_requests_do_not_take_the_room_that_a_large_one_waits_for() {
    let mut full = Full::new(100);
    full.holder = None;
    full.holder = Some(granted(&full.queue.pool, &full.fleet, &request(500_000..540_000)));
    full.push("large", 0, 1, 60_000);
    full.push("small", 0, 1, 100);
    assert_eq!(full.poll(ms(0)), (vec![], vec![]));
    assert_eq!(full.drain(), ["large", "small"]);
}

#[test]
fn only_a_higher_tier_overtakes_those_who_wait() {
    let mut full = Full::new(100);
    full.push("waiter", 5, 1, 100);
    full.holder = None;
    let arrive = |priority| {
        let request = Request { tier: Tier { priority, ..Tier::default() }, ..request(0..10) };
        matches!(admit(&full.queue.pool, &full.fleet, &request, ms(0)), Admission::Granted(_))
    };
    assert_eq!([4, 5, 6].map(arrive), [false, false, true]);
}

#[test]
fn a_release_wakes_the_queue_once_and_only_if_someone_waits() {
    let mut full = Full::new(100);
    full.push("waiter", 0, 1, 100);
    full.holder.as_mut().unwrap().attempt.handle_event(1, ms(7_000));
    assert_eq!(full.wakes.load(Relaxed), 1);
    assert_eq!(full.drain(), ["waiter"]);
    assert_eq!(full.wakes.load(Relaxed), 1);
}

#[test]
fn a_full_queue_sheds_the_flood_and_not_the_newcomer() {
    let mut full = Full::new(3);
    for _ in 0..3 {
        full.push("flood", 0, 1, 100);
    }
    full.push("newcomer", 0, 2, 100);
    assert_eq!(full.poll(ms(0)), (vec![], vec!["flood"]));
    assert_eq!(full.queue.len(), 3);
}

#[test]
fn a_cancelled_ticket_leaves_at_once() {
    let mut full = Full::new(100);
    let id = full.push("gone", 0, 1, 100);
    assert_eq!((full.queue.handle_cancel(id), full.queue.handle_cancel(id)), (Some("gone"), None));
    assert_eq!((full.poll(ms(0)), full.queue.next_deadline()), ((vec![], vec![]), None));
    assert!(!full.queue.pool.waiters.any_from(i32::MIN));
}

#[test]
fn a_ticket_is_refused_at_its_deadline_or_when_no_engine_is_left() {
    let mut full = Full::new(100);
    full.push("late", 0, 1, 100);
    assert_eq!(full.poll(MAX_WAIT - ms(1)), (vec![], vec![]));
    assert_eq!(full.queue.next_deadline(), Some(MAX_WAIT));
    assert_eq!(full.poll(MAX_WAIT), (vec![], vec!["late"]));
    full.push("stranded", 0, 1, 100);
    full.fleet[0].healthy = false;
    assert_eq!(full.queue.poll(&full.fleet, ms(0))[0].1.as_ref().err(), Some(&Refusal::NoHealthyReplica));
}

/// A stream of `output_limit` tokens, which may so wait for 400 ms and 50 more for each.
fn stream(number: u32, output_limit: u32, since: Time) -> Request {
    let mut request = Request { tier: INTERACTIVE, since, ..request(number * 100..number * 100 + 100) };
    Arc::make_mut(&mut request.demand).output_limit = Some(output_limit);
    request
}

#[test]
fn a_stream_behind_a_long_prefill_waits_for_it_or_goes_at_its_deadline() {
    let pool = pool();
    let fleet = fleet(1);
    let mut long = granted(&pool, &fleet, &request(100_000..130_000));
    let mut queue = Queue::new(pool, 10);
    queue.handle_ticket(stream(0, 2, ms(0)), "short", ms(0));
    queue.handle_ticket(stream(1, 300, ms(0)), "long", ms(0));
    assert!(queue.poll(&fleet, ms(499)).is_empty());
    assert!(matches!(queue.poll(&fleet, ms(500))[..], [("short", Ok(_))]));
    long.attempt.handle_event(1, ms(2_400));
    assert!(matches!(queue.poll(&fleet, ms(2_400))[..], [("long", Ok(_))]));
}

#[test]
fn a_stream_is_refused_at_its_deadline_rather_than_sent_to_a_silent_engine() {
    let pool = pool();
    let fleet = fleet(1);
    let _lost = granted(&pool, &fleet, &request(100_000..100_100));
    let mut queue = Queue::new(pool, 10);
    queue.handle_ticket(stream(0, 2, ms(3_000)), (), ms(3_000));
    assert!(matches!(queue.poll(&fleet, ms(3_500))[..], [((), Err(Refusal::Overloaded { .. }))]));
}

/// Offers ten streams a second to an engine with room for twenty, each of which it keeps for `hold` steps
/// of 100 ms. Gives the steps at which each refused stream came and was refused.
fn refusals(tier: Tier, hold: impl Fn(u64) -> u64) -> Vec<(u64, u64)> {
    let pool = pool();
    let mut fleet = fleet(1);
    fleet[0].set_capacity(Some(9_500), None);
    let mut queue = Queue::new(pool, 10_000);
    let mut running = Vec::new();
    let mut refusals = Vec::new();
    for step in 0..600 {
        let now = ms(100 * step);
        running.retain(|(end, _)| *end > step);
        queue.handle_ticket(Request { tier, ..stream(step as u32, 300, now) }, step, now);
        for (came, outcome) in queue.poll(&fleet, now) {
            match outcome {
                Ok(mut grant) => {
                    grant.attempt.handle_event(1, now);
                    running.push((step + hold(step), grant));
                }
                Err(_) => refusals.push((came, step)),
            }
        }
    }
    refusals
}

#[test]
fn lasting_overload_is_refused_at_once_and_no_longer_than_it_lasts() {
    let refusals = refusals(INTERACTIVE, |step| if step < 300 { 40 } else { 10 });
    let began = refusals[0].1;
    assert!((80..150).contains(&began), "{began}");
    assert!(refusals.iter().all(|&(came, refused)| refused == came.max(began)));
    assert!((290..350).contains(&refusals.last().unwrap().0));
}

#[test]
fn a_burst_that_drains_and_a_tier_with_max_queue_are_not_refused() {
    assert_eq!(refusals(INTERACTIVE, |step| if step < 20 { 60 } else { 10 }), []);
    assert_eq!(refusals(Tier { max_queue: Some(ms(600_000)), ..INTERACTIVE }, |_| 40), []);
}

#[test]
fn a_ticket_waits_its_whole_max_queue_and_is_told_when_the_queue_will_have_drained() {
    let mut full = Full::new(100);
    for _ in 0..50 {
        full.push("ahead", 0, 1, 60_000);
    }
    full.holder = None;
    for second in 1..=20 {
        assert_eq!(full.poll(ms(second * 1_000)).0, ["ahead"]);
    }
    let tier = Tier { max_queue: Some(ms(5_000)), ..Tier::default() };
    let impatient = Request { tier, tenant: TenantId(1), since: ms(20_000), ..request(0..10) };
    full.queue.handle_ticket(impatient, "impatient", ms(20_000));
    let is_impatient = |(name, _): &Settled<&str>| *name == "impatient";
    assert!(!full.queue.poll(&full.fleet, ms(24_999)).iter().any(is_impatient));
    let outcome = full.queue.poll(&full.fleet, ms(25_000)).into_iter().find(is_impatient);
    let Some((_, Err(Refusal::Overloaded { retry_after, .. }))) = outcome else {
        panic!("it was not refused");
    };
    assert!((30..40).contains(&retry_after.as_secs()), "{retry_after:?}");
}

#[test]
fn an_impatient_client_gets_nobody_else_refused() {
    let mut full = Full::new(100);
    let impatient = Request { tier: INTERACTIVE, patience: Some(ms(2_000)), ..request(0..10) };
    let [own, others] = [impatient.class(), Request { tier: INTERACTIVE, ..request(0..10) }.class()];
    full.queue.handle_ticket(impatient, "impatient", ms(0));
    assert_eq!(full.poll(ms(1_300)), (vec![], vec!["impatient"]));
    assert_eq!([own, others].map(|class| full.queue.pool.refuses(class, ms(1_400))), [true, false]);
}
