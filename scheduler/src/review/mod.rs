//! Turns what happened on a pool's engines into what the router believes of them.
//!
//! Attempts send their [feedback](crate::feedback) through a bounded queue. One owner takes it every
//! [`INTERVAL`], learns each engine's speed, and decides which engines are in rotation. The results
//! go into the [`Candidate`]s, so shards see them with the next snapshot.

mod attention;
mod ejection;
mod fit;
mod handover;
mod learner;
mod outliers;
mod room;
mod splits;
mod strain;
mod surge;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use ejection::Ejection;
pub use handover::Handover;
use learner::Learner;
use outliers::{Outcome, Outcomes};
use splits::Splits;
use strain::Strain;
use surge::Surge;

use crate::Time;
use crate::attempt::GRACE;
use crate::candidate::Candidate;
use crate::engine::{EngineId, Role, Rotation};
use crate::failings::Failing;
use crate::feedback::{AttemptTag, Feedback, Finding, FirstToken, Stage, Steps, TpotTarget};
use crate::request::{Class, TargetSource};
use crate::scheduler::Scheduler;
use crate::sizing::Sizing;
use crate::speed::{SLOW, Speed};

pub const INTERVAL: Duration = Duration::from_millis(100);
/// What was learned of an engine that has no work fades to the pool's typical speed in about this
/// time. Otherwise one that was slow once would never get the requests that show it to be well.
const MEMORY: Duration = Duration::from_secs(20);
/// An answer that misses its TPOT is the engine's failure if its steps took this many times the typical.
const FAR_SLOWER: f64 = 3.0;

#[derive(Default)]
pub struct Review {
    engines: AHashMap<EngineId, Tracked>,
    before_output: Outcomes,
    after_output: Outcomes,
    /// Among the engines in rotation that have been measured.
    typical: Option<Speed>,
    strain: Strain,
    surge: Surge,
    splits: Splits,
    pub sizing: Sizing,
}

/// What is kept on one engine.
#[derive(Default)]
struct Tracked {
    learner: Learner,
    ejection: Ejection,
    /// The engine's place among the candidates of this run.
    index: usize,
}

/// The part of a candidate whose change calls for a new snapshot.
#[derive(PartialEq)]
struct Published {
    rotation: Rotation,
    failures: u32,
    speed: Speed,
    is_crowded: bool,
    filled_by: Option<i32>,
}

impl Published {
    fn of(candidate: &Candidate) -> Self {
        let &Candidate { rotation, failures, speed, is_crowded, filled_by, .. } = candidate;
        Self { rotation, failures, speed, is_crowded, filled_by }
    }
}

impl Review {
    /// Takes all of the pool's candidates. Says whether any may have changed.
    pub fn run(&mut self, pool: &Scheduler, candidates: &mut [&mut Candidate], now: Time) -> bool {
        let before = Vec::from_iter(candidates.iter().map(|it| Published::of(it)));
        self.track(candidates);
        self.take_feedback(pool, candidates, now);
        let serving = candidates.iter().filter(|candidate| candidate.is_serving()).count();
        self.before_output.update_scores(serving);
        self.after_output.update_scores(serving);
        self.rotate(candidates, now);
        self.lend_speeds(candidates);
        if let Some(typical) = self.typical
            && let Some(priority) = self.surge.handle_tick(pool, candidates, typical, now)
        {
            begin_overload(pool, Class { priority, source: TargetSource::Tier }, now);
        }
        self.splits.handle_tick(pool, now);
        for candidate in candidates.iter() {
            room::limit_background(pool, candidate, now);
        }
        pool.sessions.handle_tick(candidates, now);
        self.sizing.handle_tick(pool, candidates, now);
        candidates.iter().zip(before).any(|(candidate, before)| Published::of(candidate) != before)
    }

    /// Starts to track the engines that have joined, and forgets those that have left.
    fn track(&mut self, candidates: &[&mut Candidate]) {
        for (index, candidate) in candidates.iter().enumerate() {
            self.engines.entry(candidate.engine.id).or_default().index = index;
        }
        self.engines.retain(|id, tracked| candidates.get(tracked.index).is_some_and(|it| it.engine.id == *id));
    }

    fn tracked(&mut self, engine: EngineId) -> &mut Tracked {
        self.engines.get_mut(&engine).expect("every candidate is tracked")
    }

    fn take_feedback(&mut self, pool: &Scheduler, candidates: &mut [&mut Candidate], now: Time) {
        let mut resumed = AHashSet::new();
        for Feedback { tag, finding } in pool.take_feedback() {
            self.check_targets(pool, finding, now);
            match finding {
                Finding::Resumed => {
                    resumed.insert(tag.number);
                }
                Finding::Fetched { fetch, seconds } => self.splits.handle_fetch(pool, fetch, seconds),
                _ => {
                    let Some(tracked) = self.engines.get_mut(&tag.engine) else { continue };
                    let candidate = &mut *candidates[tracked.index];
                    tracked.learner.handle_finding(&mut candidate.speed, finding);
                    room::note_steps(candidate, finding);
                    self.record_outcome(candidate, tag, finding);
                }
            }
        }
        if !resumed.is_empty() {
            self.forget_outcomes(|tag, outcome| outcome == Outcome::Silent && resumed.contains(&tag.number));
        }
    }

    /// What a finding says of the pool's load.
    fn check_targets(&mut self, pool: &Scheduler, finding: Finding, now: Time) {
        match finding {
            Finding::Prefilled(first) | Finding::Started(Some(first)) => {
                if let Some(is_in_time) = first.is_as_promised {
                    pool.overload(TargetSource::Tier).note_first_token(is_in_time);
                }
            }
            Finding::Decoded { steps, tpot_target: Some(target) } => {
                let is_late = steps.seconds > steps.count * target.seconds;
                let has_lasted = self.strain.note_stretch(target.class, is_late, now);
                if has_lasted {
                    begin_overload(pool, target.class, now);
                }
            }
            _ => {}
        }
    }

    fn record_outcome(&mut self, candidate: &Candidate, tag: AttemptTag, finding: Finding) {
        let was_sent_on_trial = self.tracked(tag.engine).ejection.is_trial(tag.sent);
        let is_on_trial = candidate.rotation == Rotation::Trial && was_sent_on_trial;
        let (stage, outcome) = match finding {
            Finding::Failed { stage, is_silence: true } => (stage, Outcome::Silent),
            Finding::Failed { stage, is_silence: false } => (stage, Outcome::Failed),
            _ if self.shows_slowness(candidate, finding, is_on_trial) => {
                candidate.engine.failings.note(Failing::Slow);
                (Stage::AfterOutput, Outcome::Failed)
            }
            Finding::Started(_) => (Stage::BeforeOutput, Outcome::Served),
            Finding::Completed { had_paused, .. } => {
                if is_on_trial || had_paused {
                    self.tracked(tag.engine).ejection.note_pass();
                }
                (Stage::AfterOutput, Outcome::Served)
            }
            Finding::Prefilled(_) | Finding::Decoded { .. } | Finding::Fetched { .. } | Finding::Resumed => return,
        };
        if candidate.rotation == Rotation::In || is_on_trial {
            match stage {
                Stage::BeforeOutput => self.before_output.push(tag, outcome),
                Stage::AfterOutput => self.after_output.push(tag, outcome),
            }
        }
    }

    /// Whether the engine was so much slower than its peers that this counts as a failure.
    fn shows_slowness(&self, candidate: &Candidate, finding: Finding, is_on_trial: bool) -> bool {
        let Some(typical) = self.typical else { return false };
        match finding {
            // The tests of a slow engine keep it prefilling, so that its streams show little more.
            Finding::Started(Some(first)) => {
                let is_in_doubt = self.after_output.score(candidate.engine.id).failures > 0;
                is_in_doubt && starts_late(typical, first)
            }
            // One slow second may be a prefill that we did not see, so in rotation the learned speed must agree.
            Finding::Decoded { steps, tpot_target: Some(target) } => {
                let is_known_slow = candidate.speed.step(steps.weight) > FAR_SLOWER * typical.step(steps.weight);
                (is_on_trial || is_known_slow) && decodes_late(typical, steps, target)
            }
            Finding::Completed { steps: Some(steps), tpot_target: Some(target), .. } => {
                decodes_late(typical, steps, target)
            }
            _ => false,
        }
    }

    fn forget_outcomes(&mut self, is_void: impl Fn(&AttemptTag, Outcome) -> bool) {
        self.before_output.forget(&is_void);
        self.after_output.forget(&is_void);
    }

    fn failures(&self, engine: EngineId) -> u32 {
        self.before_output.score(engine).failures + self.after_output.score(engine).failures
    }

    fn rotate(&mut self, candidates: &mut [&mut Candidate], now: Time) {
        // A prefill engine is compared with those that answer, since they can do without it, but is nobody's peer.
        let is_peer = |candidate: &Candidate| candidate.can_answer() && candidate.rotation == Rotation::In;
        let mut peers = Vec::from_iter(candidates.iter().filter(|it| is_peer(it)).map(|it| it.engine.id));
        let has_sound_peer = peers.iter().any(|&peer| self.failures(peer) == 0);
        for candidate in candidates {
            let id = candidate.engine.id;
            let failing_stage = self.failing_stage(candidate, &peers, has_sound_peer);
            let was_ejected_elsewhere = candidate.engine.hearsay.was_ejected.swap(false, Relaxed);
            let tracked = self.tracked(id);
            let may_return = tracked.ejection.has_passed() || peers.is_empty();
            // Once the others fail too, an ejected engine may be the best that the pool has.
            let may_begin_trial = tracked.ejection.is_over(now) || !has_sound_peer;
            if let Some(stage) = failing_stage {
                tracked.ejection.begin(stage, candidate.rotation, now);
                candidate.rotation = Rotation::Ejected;
                peers.retain(|&peer| peer != id);
                self.forget_outcomes(|tag, _| tag.engine == id);
            } else if was_ejected_elsewhere
                && candidate.rotation == Rotation::In
                && peers.iter().any(|&peer| peer != id)
            {
                // The fault may lie with that gateway or its network, so our own tests decide.
                tracked.ejection.begin_trial(now);
                candidate.rotation = Rotation::Trial;
                peers.retain(|&peer| peer != id);
            } else if candidate.rotation != Rotation::In && may_return {
                candidate.rotation = Rotation::In;
                candidate.ramp_start = Some(now);
            } else if candidate.rotation == Rotation::Ejected && may_begin_trial {
                tracked.ejection.begin_trial(now);
                tracked.learner = Learner::default();
                candidate.rotation = Rotation::Trial;
            }
            candidate.failures = self.failures(id);
            candidate.engine.vitals.set_out(candidate.is_unresponsive || candidate.rotation != Rotation::In);
        }
    }

    /// The later of the stages at which the engine does badly enough to be ejected.
    fn failing_stage(&self, candidate: &Candidate, peers: &[EngineId], has_sound_peer: bool) -> Option<Stage> {
        let id = candidate.engine.id;
        let fails = |outcomes: &Outcomes| match candidate.rotation {
            Rotation::In => outcomes.is_outlier(id, peers),
            Rotation::Trial => has_sound_peer && outcomes.score(id).failures > 0,
            Rotation::Ejected => false,
        };
        if fails(&self.after_output) {
            Some(Stage::AfterOutput)
        } else if fails(&self.before_output) {
            Some(Stage::BeforeOutput)
        } else {
            None
        }
    }

    /// An engine of which little is known is taken to be as other gateways find it, or else like its peers.
    fn lend_speeds(&mut self, candidates: &mut [&mut Candidate]) {
        let mut measured = Vec::new();
        for candidate in candidates.iter() {
            let is_peer = candidate.healthy && candidate.rotation == Rotation::In && candidate.role == Role::Decode;
            if is_peer && self.tracked(candidate.engine.id).learner.is_taught() {
                measured.push(candidate.speed);
            }
        }
        self.typical = learner::typical(&measured).or(self.typical);
        for candidate in candidates {
            let heard = candidate.engine.hearsay.speed.load().as_deref().copied();
            let Some(lent) = heard.or(self.typical) else { continue };
            let typical = self.typical.unwrap_or(lent);
            let weight = candidate.engine.ledger.total_load().weight();
            let learner = &mut self.tracked(candidate.engine.id).learner;
            if !learner.is_taught() {
                candidate.speed = lent;
            } else if candidate.engine.ledger.load().sequences == 0 {
                candidate.speed = learner::between(candidate.speed, lent, INTERVAL.div_duration_f64(MEMORY));
            } else {
                let beside_peers = candidate.speed.step(weight) / typical.step(weight);
                let beside_usual = learner.update_slowness(candidate.speed, weight);
                candidate.slowness = beside_usual.max(beside_peers);
                candidate.engine.failings.set_slow(candidate.slowness >= SLOW);
            }
        }
    }
}

fn begin_overload(pool: &Scheduler, class: Class, now: Time) {
    pool.overload(class.source).set(class.priority, now + strain::HOLD, pool.decisions().grants, None, now);
}

fn decodes_late(typical: Speed, steps: Steps, target: TpotTarget) -> bool {
    steps.seconds > (steps.count * target.seconds).max(FAR_SLOWER * steps.seconds_at(typical))
}

fn starts_late(typical: Speed, first: FirstToken) -> bool {
    first.seconds > GRACE.as_secs_f64().max(FAR_SLOWER * first.seconds_at(typical))
}
