use super::*;
use crate::candidate::Candidate;
use crate::request::Request;
use crate::scheduler::Scheduler;
use crate::scrape::Scrape;
use crate::testing::{fleet, granted, ms, pool, request};

const TIMEOUT: Duration = Duration::from_secs(10);

/// One request of 100 tokens, sent at one second.
struct Waiting {
    pool: Arc<Scheduler>,
    candidate: Candidate,
    attempt: Attempt,
}

impl Waiting {
    fn new(is_streamed: bool) -> Self {
        let pool = pool();
        let mut fleet = fleet(1);
        let mut request = Request { is_streamed, since: ms(1_000), ..request(0..100) };
        Arc::make_mut(&mut request.demand).output_limit = Some(200);
        Self { attempt: granted(&pool, &fleet, &request).attempt, pool, candidate: fleet.remove(0) }
    }

    /// Lets time pass, with a scrape each half second, until `end` or until the silence is too much.
    fn wait(&mut self, start: u64, end: u64, has_comments: bool, scrape: impl Fn(u64) -> Scrape) -> (Silence, u64) {
        for time in (start..end).step_by(100) {
            if time % 500 == 0 {
                self.candidate.handle_scrape(&scrape(time), ms(time));
            }
            if self.attempt.next_look(TIMEOUT) <= ms(time)
                && let verdict @ (Silence::Lost | Silence::Stalled | Silence::TimedOut(_)) =
                    self.attempt.handle_silence(TIMEOUT, has_comments, ms(time))
            {
                return (verdict, time);
            }
        }
        (Silence::Bearable, end)
    }

    fn failures(&self) -> usize {
        self.pool.take_feedback().filter(|feedback| matches!(feedback.finding, Finding::Failed { .. })).count()
    }
}

fn idle(_: u64) -> Scrape {
    Scrape { tokens_total: Some(5), ..Scrape::default() }
}

fn working(time: u64) -> Scrape {
    Scrape { running: 1, tokens_total: Some(time), ..Scrape::default() }
}

#[test]
fn a_silence_is_reported_once_and_ends_at_its_timeout_whatever_the_comments() {
    let mut waiting = Waiting::new(true);
    let frozen = |_| Scrape { running: 1, ..idle(0) };
    assert_eq!(waiting.wait(1_000, 60_000, true, frozen), (Silence::Stalled, 4_100));
    assert_eq!(waiting.attempt.handle_silence(TIMEOUT, true, ms(11_900)), Silence::Stalled);
    assert_eq!(waiting.attempt.handle_silence(TIMEOUT, true, ms(12_000)), Silence::TimedOut(ms(11_000)));
    assert_eq!(waiting.failures(), 1);
    waiting.attempt.fail(Fault::Broke, ms(12_000));
    assert_eq!(waiting.pool.take_feedback().count(), 0);
}

#[test]
fn an_engine_at_work_is_not_silent_until_the_answer_must_be_over() {
    for is_streamed in [true, false] {
        let mut waiting = Waiting::new(is_streamed);
        // The second of sending, the timeout, 10 ms for each token of the prompt and 500 for each of the answer.
        assert_eq!(waiting.wait(1_000, 200_000, false, working).1 / 1_000, 1 + 10 + 1 + 100);
        assert_eq!((waiting.failures(), waiting.candidate.engine.ledger.load().prefill_tokens), (0, 0));
    }
}

#[test]
fn an_unstreamed_answer_is_overdue_once_the_engine_shows_no_work() {
    let mut waiting = Waiting::new(false);
    waiting.wait(1_000, 3_600, false, idle);
    assert_eq!(waiting.failures(), 1);
    // With no metrics, only once it should have been whole.
    let mut blind = Waiting::new(false);
    assert_eq!(blind.attempt.handle_silence(TIMEOUT, false, ms(4_000)), Silence::Bearable);
    assert_eq!(blind.failures(), 0);
    blind.attempt.handle_silence(TIMEOUT, false, ms(8_000));
    assert_eq!(blind.failures(), 1);
}

#[test]
fn an_engine_that_is_out_loses_only_the_requests_that_it_does_not_work_on() {
    for (scrape, verdict) in [(idle as fn(u64) -> Scrape, Silence::Stalled), (working, Silence::Bearable)] {
        let mut waiting = Waiting::new(true);
        waiting.candidate.engine.vitals.set_out(true);
        assert_eq!(waiting.wait(1_000, 5_000, false, scrape).0, verdict);
    }
}

#[test]
fn a_long_prefill_explains_the_silence_of_the_streams_that_it_holds_up() {
    let mut waiting = Waiting::new(true);
    waiting.attempt.handle_event(1, ms(1_050));
    let long = Request { since: ms(1_100), ..request(1_000..41_000) };
    let _long = granted(&waiting.pool, std::slice::from_ref(&waiting.candidate), &long);
    waiting.wait(1_100, 6_000, false, idle);
    assert_eq!(waiting.failures(), 0);
    waiting.wait(6_000, 10_000, false, idle);
    assert_eq!(waiting.failures(), 1);
}

#[test]
fn a_client_that_leaves_pays_for_work_that_was_seen_and_counts_as_a_failure_only_when_overdue() {
    let leave = |is_streamed, at, scrape: fn(u64) -> Scrape| {
        let mut waiting = Waiting::new(is_streamed);
        waiting.wait(1_000, at, false, scrape);
        let pool = Arc::clone(&waiting.pool);
        (waiting.attempt.abandon(ms(at)), pool.take_feedback().count())
    };
    assert_eq!(leave(true, 1_020, idle), (Some(0), 0));
    assert_eq!(leave(true, 1_600, idle), (None, 1));
    assert_eq!(leave(false, 5_000, idle), (None, 1));
    assert_eq!(leave(false, 5_000, working), (Some(200), 0));
    assert!(matches!(leave(true, 2_500, working), (Some(80..110), 0)));
}

#[test]
fn events_that_carry_several_tokens_are_not_taken_for_slow_steps() {
    let pool = pool();
    let fleet = fleet(1);
    let mut last_step = 0.0;
    for answer in 0..100 {
        let mut attempt = granted(&pool, &fleet, &Request { since: ms(answer * 10_000), ..request(0..10) }).attempt;
        for events in 1..=50 {
            attempt.handle_event(events, ms(answer * 10_000 + events * 40));
        }
        attempt.complete(Some(Usage { output_tokens: 200, cached_tokens: None }), ms(answer * 10_000 + 2_000));
        for feedback in pool.take_feedback() {
            if let Finding::Decoded { steps, .. } = feedback.finding {
                last_step = steps.seconds / steps.count;
            }
        }
    }
    assert!((0.0095..0.0105).contains(&last_step), "{last_step}");
}

#[test]
fn a_request_that_the_gauges_lack_is_lost() {
    for is_streamed in [true, false] {
        let (verdict, time) =
            Waiting::new(is_streamed).wait(1_000, 60_000, false, |time| Scrape { running: 0, ..working(time) });
        assert!(verdict == Silence::Lost && time < 6_000, "{verdict:?} at {time}");
    }
}

#[test]
fn a_prefill_that_outlasts_its_forecast_has_not_stalled_while_it_takes_blocks() {
    let prefilling = |time| Scrape { running: 1, kv_usage: time as f64 / 1e5, ..idle(0) };
    assert_eq!(Waiting::new(true).wait(1_000, 10_000, false, prefilling).0, Silence::Bearable);
}
