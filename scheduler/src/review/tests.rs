use super::*;
use crate::feedback::FirstToken;
use crate::request::TenantId;
use crate::testing::{fleet, ms, pool};

struct Reviewed {
    pool: std::sync::Arc<Scheduler>,
    fleet: Vec<Candidate>,
    review: Review,
    attempts: u64,
    now: Time,
}

const EARLY: Finding = Finding::Failed { stage: Stage::BeforeOutput, is_silence: false };
const BROKEN: Finding = Finding::Failed { stage: Stage::AfterOutput, is_silence: false };
const SILENT: Finding = Finding::Failed { stage: Stage::AfterOutput, is_silence: true };

impl Reviewed {
    fn new(engines: usize) -> Self {
        Self { pool: pool(), fleet: fleet(engines), review: Review::default(), attempts: 0, now: ms(0) }
    }

    /// A new attempt, whose prompt is like no other.
    fn tag(&mut self, engine: usize, tenant: u64) -> AttemptTag {
        self.attempts += 1;
        let engine = self.fleet[engine].engine.id;
        let attempt = self.attempts;
        AttemptTag { engine, number: attempt, tenant: TenantId(tenant), prompt: attempt, sent: self.now }
    }

    fn report(&mut self, tag: AttemptTag, finding: Finding) {
        self.pool.send_feedback(Feedback { tag, finding });
        self.pass(ms(10));
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.review.run(&self.pool, &mut Vec::from_iter(&mut self.fleet), self.now);
    }

    fn report_new(&mut self, engine: usize, tenant: u64, finding: Finding) {
        let tag = self.tag(engine, tenant);
        self.report(tag, finding);
    }

    fn serve(&mut self, engine: usize, tenant: u64) {
        let tag = self.tag(engine, tenant);
        self.report(tag, Finding::Started(None));
        self.report(tag, Finding::Completed { steps: None, tpot_target: None, had_paused: false });
    }

    /// Sends each engine that is in rotation `rounds` requests of one tenant. Those below `sick` fail them.
    fn rounds(&mut self, rounds: usize, sick: usize, finding: Finding) {
        for engine in (0..self.fleet.len()).cycle().take(rounds * self.fleet.len()) {
            match self.fleet[engine].rotation {
                Rotation::In if engine < sick => self.report_new(engine, 0, finding),
                Rotation::In => self.serve(engine, 0),
                _ => {}
            }
        }
    }

    fn ejected(&self) -> Vec<usize> {
        (0..self.fleet.len()).filter(|&engine| self.fleet[engine].rotation == Rotation::Ejected).collect()
    }
}

#[test]
fn engines_that_fail_what_others_serve_are_ejected_even_if_they_are_half() {
    for (sick, rounds) in [(1, 4), (2, 12)] {
        let mut reviewed = Reviewed::new(4);
        reviewed.rounds(30, 0, BROKEN);
        for _ in 0..rounds {
            reviewed.rounds(1, sick, BROKEN);
            // What the sick ones lose.
            for _ in 0..10 {
                reviewed.serve(3, 0);
            }
        }
        assert_eq!(reviewed.ejected(), Vec::from_iter(0..sick));
    }
}

#[test]
fn first_tokens_do_not_clear_an_engine_that_breaks_afterwards() {
    let mut reviewed = Reviewed::new(4);
    reviewed.rounds(30, 0, BROKEN);
    for _ in 0..4 {
        for _ in 0..20 {
            reviewed.report_new(0, 0, Finding::Started(None));
        }
        reviewed.rounds(1, 1, BROKEN);
    }
    assert_eq!(reviewed.ejected(), [0]);
}

#[test]
fn a_fault_of_the_whole_pool_ejects_nobody() {
    for engines in [1, 2, 8, 64] {
        let mut reviewed = Reviewed::new(engines);
        reviewed.rounds(10, 0, BROKEN);
        reviewed.rounds(10, engines, BROKEN);
        assert_eq!(reviewed.ejected(), []);
    }
}

#[test]
fn failures_that_fall_on_all_engines_alike_eject_nobody() {
    let mut random = fastrand::Rng::with_seed(5);
    for (share, tenants) in [(0.01, 1), (0.1, 1), (0.3, 1), (0.1, 1_000)] {
        let mut reviewed = Reviewed::new(4);
        for _ in 0..1_500 {
            let engine = random.usize(..4);
            let tenant = random.u64(..tenants);
            if random.f64() < share {
                reviewed.report_new(engine, tenant, EARLY)
            } else {
                reviewed.serve(engine, tenant)
            }
            assert_eq!(reviewed.ejected(), [], "{share} of {tenants}");
        }
    }
}

#[test]
fn one_tenants_or_one_prompts_failures_eject_nobody_though_all_fall_on_one_engine() {
    let mut reviewed = Reviewed::new(4);
    reviewed.rounds(30, 0, BROKEN);
    for _ in 0..30 {
        reviewed.report_new(0, 7, BROKEN);
        let again = AttemptTag { prompt: 0, ..reviewed.tag(1, 0) };
        reviewed.report(again, BROKEN);
        reviewed.serve(3, 0);
    }
    assert_eq!(reviewed.ejected(), []);
    assert!(reviewed.fleet[0].failures > 0, "its traffic must go elsewhere, or nothing is ever learned");
}

#[test]
fn a_tenant_that_fails_everywhere_moves_no_traffic_and_hides_no_sick_engine() {
    let mut reviewed = Reviewed::new(4);
    for round in 0..34 {
        for engine in 0..4 {
            reviewed.report_new(engine, 7, BROKEN);
        }
        reviewed.rounds(1, usize::from(round >= 28), BROKEN);
        assert!(!(2..28).contains(&round) || reviewed.fleet.iter().all(|candidate| candidate.failures == 0));
    }
    assert_eq!(reviewed.ejected(), [0]);
}

#[test]
fn an_engine_earns_its_way_back_and_a_relapse_keeps_it_out_for_longer() {
    let mut reviewed = Reviewed::new(4);
    reviewed.rounds(30, 0, EARLY);
    reviewed.rounds(4, 1, EARLY);
    for seconds in [2, 4, 8, 16, 32, 40, 40] {
        reviewed.pass(ms(seconds * 1_000 - 500));
        assert_eq!(reviewed.fleet[0].rotation, Rotation::Ejected);
        reviewed.pass(ms(500));
        assert_eq!(reviewed.fleet[0].rotation, Rotation::Trial);
        reviewed.report_new(0, 0, EARLY);
    }
    reviewed.pass(ms(40_000));
    let mut rotations = Vec::new();
    for _ in 0..3 {
        reviewed.serve(0, 0);
        rotations.push(reviewed.fleet[0].rotation);
    }
    assert_eq!(rotations, [Rotation::Trial, Rotation::Trial, Rotation::In]);
    assert_eq!([0, 5_000, 20_000].map(|later| reviewed.fleet[0].ramp(reviewed.now + ms(later))), [0.1, 0.5, 1.0]);
}

#[test]
fn late_first_tokens_count_only_against_an_engine_whose_streams_were_slow() {
    for (has_failed, ejected) in [(false, vec![]), (true, vec![1])] {
        let mut reviewed = Reviewed::new(4);
        teach(&mut reviewed, H200, 0..10, 50);
        reviewed.rounds(30, 0, BROKEN);
        if has_failed {
            reviewed.report_new(1, 0, BROKEN);
        }
        let first = FirstToken {
            seconds: 3.0,
            is_as_promised: None,
            own: Default::default(),
            prefill_tokens: 500.0,
            streams: 1.0,
            weight: 1e3,
        };
        for _ in 0..6 {
            reviewed.report_new(1, 0, Finding::Started(Some(first)));
            reviewed.serve(3, 0);
        }
        assert_eq!(reviewed.ejected(), ejected);
    }
}

#[test]
fn a_pause_that_ends_is_no_failure() {
    let mut reviewed = Reviewed::new(4);
    reviewed.rounds(30, 0, SILENT);
    let streams = [(); 5].map(|()| reviewed.tag(0, 0));
    for &stream in &streams {
        reviewed.report(stream, SILENT);
    }
    reviewed.serve(1, 0);
    assert_eq!(reviewed.ejected(), [0]);
    for &stream in &streams[..3] {
        reviewed.report(stream, Finding::Resumed);
        reviewed.report(stream, Finding::Completed { steps: None, tpot_target: None, had_paused: true });
    }
    assert_eq!((reviewed.fleet[0].rotation, reviewed.fleet[0].failures), (Rotation::In, 0));
}

#[test]
fn an_ejected_engine_returns_when_it_is_the_last() {
    let mut reviewed = Reviewed::new(2);
    reviewed.rounds(100, 0, BROKEN);
    reviewed.rounds(5, 1, BROKEN);
    assert!(reviewed.fleet[0].engine.vitals.is_out());
    reviewed.fleet[1].healthy = false;
    reviewed.pass(ms(10));
    assert!(reviewed.fleet[0].rotation == Rotation::In && !reviewed.fleet[0].engine.vitals.is_out());
}

/// Teaches the first engine `truth`, with noise, at up to `streams` streams of 2,500 in weight.
fn teach(reviewed: &mut Reviewed, truth: Speed, streams: std::ops::Range<u32>, samples: usize) {
    let mut random = fastrand::Rng::with_seed(reviewed.attempts);
    for _ in 0..samples {
        let streams = f64::from(random.u32(streams.clone()));
        let weight = 2_500.0 * streams;
        let prefill_tokens = if random.bool() { 200.0 } else { 2_000.0 };
        let mut noise = || 0.9 + 0.2 * random.f64();
        let seconds = noise() * (prefill_tokens * truth.prefill_per_token + truth.step(weight) + truth.delay(streams));
        let first =
            FirstToken { seconds, is_as_promised: None, own: Default::default(), prefill_tokens, streams, weight };
        reviewed.report_new(0, 0, Finding::Started(Some(first)));
        let count = noise() / truth.step(weight);
        let steps = Steps { seconds: 1.0, count, weight, prefill_tokens: 0.0, unsure_tokens: 0.0, was_filled: false };
        reviewed.report_new(0, 0, Finding::Decoded { steps, tpot_target: None });
    }
}

#[track_caller]
fn assert_near(learned: Speed, truth: Speed, streams: f64) {
    let figures = |it: Speed| {
        [it.prefill_per_token, it.step(2_500.0 * streams), it.delay(streams) + 500.0 * it.prefill_per_token]
    };
    let is_near = figures(learned).iter().zip(figures(truth)).all(|(a, b)| (a / b - 1.0).abs() < 0.25);
    assert!(is_near, "learned {learned:?}");
}

const H200: Speed = Speed {
    attention: 0.0,
    prefill_per_token: 26e-6,
    step_base: 0.005,
    step_per_weight: 30e-9,
    delay_base: 0.02,
    delay_per_stream: 0.0,
};

#[test]
fn slow_and_fast_hardware_are_both_learned_and_lent_to_the_unmeasured() {
    let cpu = Speed { prefill_per_token: 2e-3, step_base: 0.05, step_per_weight: 4e-6, delay_base: 0.1, ..H200 };
    for truth in [H200, cpu] {
        let mut reviewed = Reviewed::new(2);
        teach(&mut reviewed, truth, 0..10, 200);
        for candidate in &reviewed.fleet {
            assert_near(candidate.speed, truth, 5.0);
        }
    }
}

#[test]
fn waiting_is_not_learned_as_slow_prefill() {
    let mut reviewed = Reviewed::new(1);
    teach(&mut reviewed, H200, 0..10, 100);
    let crowded = Speed { delay_per_stream: 0.0035, ..H200 };
    teach(&mut reviewed, crowded, 170..200, 40);
    assert_near(reviewed.fleet[0].speed, crowded, 185.0);
}

#[test]
fn one_wild_sample_changes_little_and_none_breaks_the_fit() {
    let mut reviewed = Reviewed::new(1);
    teach(&mut reviewed, H200, 0..10, 100);
    for seconds in [600.0, 0.0] {
        let first = FirstToken {
            seconds,
            is_as_promised: None,
            own: Default::default(),
            prefill_tokens: 2_000.0,
            streams: 5.0,
            weight: 1e4,
        };
        reviewed.report_new(0, 0, Finding::Started(Some(first)));
        assert_near(reviewed.fleet[0].speed, H200, 5.0);
    }
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2_000 {
        let mut any = || random.choice([0.0, 1e-6, 1.0, 1e3, 1e12]).unwrap();
        let first = FirstToken {
            seconds: any(),
            is_as_promised: None,
            own: Default::default(),
            prefill_tokens: any(),
            streams: any(),
            weight: any(),
        };
        reviewed.report_new(0, 0, Finding::Started(Some(first)));
        let steps = Steps {
            seconds: any(),
            count: any().max(1.0),
            weight: any(),
            prefill_tokens: any(),
            unsure_tokens: any(),
            was_filled: false,
        };
        reviewed.report_new(0, 0, Finding::Decoded { steps, tpot_target: None });
    }
    teach(&mut reviewed, H200, 0..10, 600);
    assert_near(reviewed.fleet[0].speed, H200, 5.0);
}
