use std::sync::Arc;
use std::time::Duration;

use super::{PATIENCE, Stage, Turn};
use crate::attempt::Usage;
use crate::candidate::Candidate;
use crate::kv_events::{Event, Mirror};
use crate::queue::Queue;
use crate::request::{Request, TenantId, Tier};
use crate::review::Review;
use crate::router::{Admission, Grant, Obstacle, Refusal, admit};
use crate::testing::{self, INTERACTIVE, fleet, ms};
use crate::{Scheduler, Time};

/// Five fill an engine of the tests' size.
const HISTORY: u32 = 20_000;

struct Rig {
    pool: Arc<Scheduler>,
    fleet: Vec<Candidate>,
    review: Review,
    queue: Queue<u32>,
    settled: Vec<(u32, Result<Grant, Refusal>)>,
    now: Time,
}

/// Sessions share nothing.
fn turn(session: u32, tokens: u32) -> Request {
    let start = session * 1_000_000;
    testing::request(start..start + tokens)
}

impl Rig {
    /// Its engines have more work than they could do with no cache.
    fn with_sessions(engines: usize, sessions: u32) -> Self {
        let mut rig = Self::with_quiet_sessions(engines, sessions);
        for (mark, candidate) in (0..).zip(&rig.fleet) {
            let stage =
                Stage::Sent { engine: candidate.key, uncached_tokens: 0, prefill_seconds: 0.0, cold_seconds: 3_000.0 };
            let turn = Turn { tenant: TenantId(9), name: None, priority: 0, tokens: 0, marks: vec![mark], stage };
            rig.pool.sessions.handle_turn(turn);
        }
        rig.pass(ms(600));
        rig
    }

    /// Each of the first sessions has had three turns.
    fn with_quiet_sessions(engines: usize, sessions: u32) -> Self {
        let pool = testing::pool();
        let queue = Queue::new(Arc::clone(&pool), 100);
        let mut rig =
            Self { pool, fleet: fleet(engines), review: Review::default(), queue, settled: Vec::new(), now: ms(0) };
        rig.pass(ms(100));
        for tokens in [HISTORY - 1_000, HISTORY - 500, HISTORY] {
            for session in 0..sessions {
                rig.serve(turn(session, tokens), None);
            }
        }
        rig
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now += ms(100);
            self.review.run(&self.pool, &mut Vec::from_iter(&mut self.fleet), self.now);
            self.poll();
        }
    }

    fn poll(&mut self) {
        while self.queue.next_deadline().is_some_and(|due| due <= self.now) {
            self.settled.extend(self.queue.poll(&self.fleet, self.now));
        }
    }

    /// `None` if it waits. Its outcome then comes with its `label`.
    fn offer(&mut self, label: u32, request: Request) -> Option<Grant> {
        let request = Request { since: self.now, ..request };
        if let Admission::Granted(grant) = admit(&self.pool, &self.fleet, &request, self.now) {
            return Some(grant);
        }
        self.queue.handle_ticket(request, label, self.now);
        self.poll();
        let position = self.settled.iter().position(|(own, _)| *own == label)?;
        self.settled.remove(position).1.ok()
    }

    /// Waits for its grant, and has it answered at once.
    fn serve(&mut self, request: Request, cached_tokens: Option<u64>) {
        let grant = self.offer(u32::MAX, request).unwrap_or_else(|| self.next_outcome().1.ok().unwrap());
        grant.attempt.complete(Some(Usage { output_tokens: 2, cached_tokens }), self.now);
        self.pass(ms(600));
    }

    fn next_outcome(&mut self) -> (u32, Result<Grant, Refusal>) {
        while self.settled.is_empty() {
            assert!(!self.queue.is_empty());
            self.pass(ms(100));
        }
        self.settled.remove(0)
    }

    /// The residents keep coming back, and an engine has just taken a cold turn.
    fn crowded() -> Self {
        let mut rig = Self::with_sessions(1, 4);
        rig.serve(turn(50, HISTORY), None);
        rig
    }
}

#[test]
fn sessions_are_known_by_their_prefix_and_a_shared_one_counts_once() {
    let mut rig = Rig::with_sessions(1, 0);
    for tokens in [500, 1_000, 1_500] {
        for session in 1..=3 {
            let own = session * 1_000_000..session * 1_000_000 + 4_000 + tokens;
            let mut request = turn(0, 1);
            Arc::make_mut(&mut request.demand).prompts = vec![testing::prompt((0..16_384).chain(own))];
            rig.serve(request, None);
        }
    }
    assert_eq!(rig.pool.sessions.counts().resident, 3);
    assert_eq!(rig.pool.sessions.report_on(&rig.fleet[0]).unwrap().working_set_tokens, 16_384 + 3 * 5_500);
    assert!(!rig.pool.sessions.may_hold(&turn(9, HISTORY)), "they fit");
}

#[test]
fn questions_about_documents_are_no_sessions_whatever_their_names() {
    let mut rig = Rig::with_sessions(1, 0);
    for (round, question) in (0..).zip([100, 200, 200, 50, 150, 180, 300]) {
        for document in 0..3 {
            rig.serve(turn(document, HISTORY + question), None);
        }
        // Each turn of this chat brings other documents.
        rig.serve(Request { session: Some(7), ..turn(10 + round, HISTORY + 100 * round) }, None);
        assert_eq!(rig.pool.sessions.counts().resident, 0);
    }
}

#[test]
fn nothing_is_held_while_the_engines_could_do_without_their_caches() {
    let may_hold = |rig: Rig| rig.pool.sessions.may_hold(&turn(9, HISTORY));
    assert!(may_hold(Rig::with_sessions(1, 4)));
    assert!(!may_hold(Rig::with_quiet_sessions(1, 4)));

    let mut behind = Rig::with_quiet_sessions(1, 4);
    let _open = [0, 1, 2].map(|session| behind.offer(session, turn(session, HISTORY + 500)).unwrap());
    behind.pass(ms(600));
    assert!(may_hold(behind));
}

#[test]
fn a_session_stays_resident_through_retries_and_a_shorter_turn() {
    let mut rig = Rig::with_sessions(1, 1);
    for added in [0, 0, 500, 400, 900] {
        rig.serve(turn(0, HISTORY + added), None);
        assert_eq!(rig.pool.sessions.counts().resident, 1);
    }
}

#[test]
fn a_held_turn_stays_next_when_its_prompt_comes_again() {
    let mut rig = Rig::crowded();
    for (label, session) in [(1, 51), (2, 52), (3, 51)] {
        assert!(rig.offer(label, turn(session, HISTORY)).is_none());
    }
    assert_eq!(rig.next_outcome().0, 1);
}

#[test]
fn a_cold_turn_waits_while_residents_and_chats_go_on() {
    let mut rig = Rig::crowded();
    assert!(!rig.pool.sessions.may_hold(&Request { tier: INTERACTIVE, ..turn(51, HISTORY) }), "it outranks them");
    assert!(rig.offer(2, turn(52, HISTORY)).is_none());
    assert!(matches!(admit(&rig.pool, &rig.fleet, &turn(60, 500), rig.now), Admission::Granted(_)));
    assert!(rig.offer(3, turn(3, HISTORY + 500)).is_some());
    rig.pass(ms(600));
    assert_eq!(rig.pool.sessions.counts().waiting, 1);
    let (label, grant) = rig.next_outcome();
    assert!(label == 2 && grant.ok().unwrap().grounds.was_held);
}

#[test]
fn tenants_take_turns_and_a_rewritten_session_keeps_its_place() {
    let mut rig = Rig::with_sessions(1, 4);
    rig.serve(Request { session: Some(7), ..turn(3, HISTORY + 100) }, None);
    rig.serve(turn(50, HISTORY), None);
    let of = |tenant, session, name| Request { tenant: TenantId(tenant), session: name, ..turn(session, 9_000) };
    let waiting = [of(0, 51, None), of(0, 52, None), of(1, 53, Some(7)), of(0, 54, Some(7))];
    for (label, request) in (1..).zip(waiting) {
        assert!(rig.offer(label, request).is_none());
    }
    assert_eq!([(); 4].map(|()| rig.next_outcome().0), [4, 1, 3, 2], "another tenant's name means nothing");
}

#[test]
fn a_wait_ends_with_a_grant_unless_the_tier_allows_less() {
    let mut rig = Rig::crowded();
    let began = rig.now;
    rig.offer(1, Request { tier: Tier { max_queue: Some(ms(3_000)), ..Tier::default() }, ..turn(52, HISTORY) });
    rig.offer(2, Request { tier: Tier { priority: 0, ..INTERACTIVE }, ..turn(53, HISTORY) });
    let refusal = rig.next_outcome().1.err().unwrap();
    assert!(matches!(refusal, Refusal::Overloaded { obstacle: Some(Obstacle::Sessions), .. }));
    assert_eq!(rig.now, began + ms(3_000));
    // With no review, no room ever comes.
    rig.now = began + PATIENCE - ms(1);
    rig.poll();
    assert!(rig.settled.is_empty());
    rig.now = began + PATIENCE;
    rig.poll();
    assert!(rig.settled.remove(0).1.is_ok());
}

#[test]
fn a_turn_waits_for_its_own_engine() {
    let mut rig = Rig::with_sessions(2, 8);
    let home = rig.offer(0, turn(0, HISTORY)).unwrap().attempt.engine().id;
    let filler = Request { returns_to: Some(home), is_retry: true, ..turn(70, 70_000) };
    let filler = rig.offer(1, filler).unwrap();
    assert!(rig.offer(2, turn(0, HISTORY + 500)).is_none());
    drop(filler);
    assert_eq!(rig.next_outcome().1.ok().unwrap().attempt.engine().id, home);
}

#[test]
fn replies_show_how_far_an_engine_remembers() {
    let mut rig = Rig::with_sessions(1, 0);
    let remembered = |rig: &Rig| rig.pool.sessions.report_on(&rig.fleet[0]).unwrap().remembered_tokens;
    for session in 0..8 {
        rig.serve(turn(session, HISTORY), Some(0));
    }
    rig.serve(turn(0, HISTORY + 100), Some(0));
    assert_eq!(remembered(&rig), 100_000);
    rig.serve(turn(1, HISTORY + 100), Some(HISTORY.into()));
    assert!(remembered(&rig) >= 160_000);
    rig.serve(turn(2, HISTORY + 100), Some(0));
    assert!(remembered(&rig) < 160_000);
}

#[test]
fn a_history_in_host_memory_is_not_cold() {
    let mut rig = Rig::with_sessions(1, 8);
    let offloaded = Event::Offloaded { medium: "CPU".to_owned(), hashes: (0..20_000).collect(), block_size: 0 };
    let dropped = Event::Dropped { medium: "CPU".to_owned(), hashes: vec![0] };
    Mirror::default().handle_batch(0, &[offloaded, dropped], &rig.fleet[0].prefixes).unwrap();
    rig.pass(ms(600));
    assert_eq!(rig.pool.sessions.report_on(&rig.fleet[0]).unwrap().remembered_tokens, 19_999 * 16);
    assert_eq!(rig.offer(0, turn(0, HISTORY + 100)).unwrap().grounds.cached_tokens, HISTORY);
}

#[test]
fn a_tenant_that_floods_the_table_loses_only_its_own_entries() {
    let rig = Rig::with_sessions(1, 3);
    let mut fleet = rig.fleet;
    let stage = Stage::Sent { engine: fleet[0].key, uncached_tokens: 0, prefill_seconds: 0.0, cold_seconds: 0.0 };
    for round in 0..20 {
        for number in 0..1_000 {
            let marks = vec![round * 1_000 + number];
            let turn = Turn { tenant: TenantId(1), name: None, priority: 0, tokens: 1, marks, stage };
            rig.pool.sessions.handle_turn(turn);
        }
        rig.pool.sessions.handle_tick(&mut Vec::from_iter(&mut fleet), rig.now + ms(600 * (round + 1)));
    }
    assert_eq!(rig.pool.sessions.counts().resident, 3);
}

#[test]
fn a_full_queue_drops_a_lower_tiers_ticket_and_not_a_held_turn() {
    let mut rig = Rig::crowded();
    rig.queue.set_max_tickets(1);
    assert!(rig.offer(1, turn(51, HISTORY)).is_none());
    let lower = Request { tier: Tier { priority: -1, ..Tier::default() }, since: rig.now, ..turn(60, 500) };
    rig.queue.handle_ticket(lower, 2, rig.now);
    rig.poll();
    assert!(matches!(rig.settled[..], [(2, Err(_))]));
}
