//! Turns what happened on a pool's engines into what the router believes of them.
//!
//! Attempts send their [feedback](crate::feedback) through a bounded queue. One owner takes it every
//! [`INTERVAL`], learns each engine's speed, and decides which engines are in rotation. The results
//! go into the [`Candidate`]s, so shards see them with the next snapshot.

mod ejection;
mod fit;
mod handover;
mod learner;
mod outliers;
mod splits;
mod strain;
mod surge;
#[cfg(test)]
mod tests;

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
use crate::request::TargetSource;
use crate::scheduler::Scheduler;
use crate::sizing::Sizing;
use crate::speed::{SLOW, Speed};

pub const INTERVAL: Duration = Duration::from_millis(100);
/// What was learned of an engine that has no work fades to the pool's typical speed in about this
/// time. Otherwise one that was slow once would never get the requests that show it to be well.
const MEMORY: Duration = Duration::from_secs(20);
/// An answer that misses its TPOT is the engine's failure if its steps took this many times the typical.
const FAR_SLOWER: f64 = 3.0;
const STAGES: [Stage; 2] = [Stage::BeforeOutput, Stage::AfterOutput];

#[derive(Default)]
pub struct Review {
    engines: AHashMap<EngineId, Tracked>,
    /// By [`Stage`].
    outcomes: [Outcomes; 2],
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
    /// Its place among the candidates of this run.
    index: usize,
}

impl Review {
    /// Takes all of the pool's candidates. Says whether any may have changed.
    pub fn run(&mut self, pool: &Scheduler, candidates: &mut [&mut Candidate], now: Time) -> bool {
        let before = Vec::from_iter(candidates.iter().map(|it| (it.rotation, it.failures, it.speed)));
        self.track(candidates);
        let mut resumed = AHashSet::new();
        for Feedback { tag, finding } in pool.take_feedback() {
            if let Finding::Prefilled(first) | Finding::Started(Some(first)) = finding {
                first
                    .is_as_promised
                    .into_iter()
                    .for_each(|is_in_time| pool.overload(TargetSource::Tier).note_first_token(is_in_time));
            }
            if let Finding::Decoded(steps, Some(target)) = finding
                && self.strain.note_stretch(target.class, steps.seconds > steps.count * target.seconds, now)
            {
                pool.overload(target.class.source).set(
                    target.class.priority,
                    now + strain::HOLD,
                    pool.attempts(),
                    false,
                    now,
                );
            }
            match (finding, self.engines.get(&tag.engine)) {
                (Finding::Resumed, _) => drop(resumed.insert(tag.number)),
                (Finding::Fetched(fetch, seconds), _) => self.splits.handle_fetch(pool, fetch, seconds),
                (finding, Some(tracked)) => self.handle_finding(candidates[tracked.index], tag, finding),
                (_, None) => {}
            }
        }
        let serving = candidates.iter().filter(|candidate| candidate.is_serving()).count();
        for outcomes in &mut self.outcomes {
            if !resumed.is_empty() {
                outcomes.forget(|tag, outcome| outcome == Outcome::Silent && resumed.contains(&tag.number));
            }
            outcomes.update_scores(serving);
        }
        self.rotate(candidates, now);
        self.lend_speeds(candidates);
        if let Some(typical) = self.typical
            && let Some(priority) = self.surge.handle_tick(pool, candidates, typical, now)
        {
            pool.overload(TargetSource::Tier).set(priority, now + strain::HOLD, pool.attempts(), false, now);
        }
        self.splits.handle_tick(pool, now);
        self.sizing.handle_tick(pool, candidates, now);
        !candidates.iter().map(|it| (it.rotation, it.failures, it.speed)).eq(before)
    }

    fn track(&mut self, candidates: &[&mut Candidate]) {
        for (index, candidate) in candidates.iter().enumerate() {
            self.engines.entry(candidate.engine.id).or_default().index = index;
        }
        self.engines.retain(|id, tracked| candidates.get(tracked.index).is_some_and(|it| it.engine.id == *id));
    }

    fn handle_finding(&mut self, candidate: &mut Candidate, tag: AttemptTag, finding: Finding) {
        let tracked = self.engines.get_mut(&tag.engine).expect("every candidate is tracked");
        let is_on_trial = candidate.rotation == Rotation::Trial && tracked.ejection.is_trial(tag.sent);
        let is_late = |steps, target| is_late(self.typical, steps, target);
        let (stage, outcome) = match finding {
            Finding::Prefilled(first) => return tracked.learner.handle_first_token(&mut candidate.speed, first),
            Finding::Started(first) => {
                first.into_iter().for_each(|first| tracked.learner.handle_first_token(&mut candidate.speed, first));
                // The tests of a slow engine keep it prefilling, so that its streams show little more.
                let is_in_doubt = self.outcomes[Stage::AfterOutput as usize].score(tag.engine).failures > 0;
                match self.typical.zip(first).filter(|_| is_in_doubt) {
                    Some((typical, first)) if starts_late(typical, first) => (Stage::AfterOutput, Outcome::Failed),
                    _ => (Stage::BeforeOutput, Outcome::Served),
                }
            }
            Finding::Decoded(steps, target) => {
                tracked.learner.handle_steps(&mut candidate.speed, steps);
                // One slow second may be a prefill that we did not see, so in rotation the learned speed must agree.
                let step = |speed: Speed| speed.step(steps.weight);
                let is_slow = self.typical.is_some_and(|typical| step(candidate.speed) > FAR_SLOWER * step(typical));
                if !((is_on_trial || is_slow) && is_late(steps, target)) {
                    return;
                }
                (Stage::AfterOutput, Outcome::Failed)
            }
            Finding::Completed { steps, tpot_target, had_paused } => {
                steps.into_iter().for_each(|steps| tracked.learner.handle_steps(&mut candidate.speed, steps));
                let is_sound = !steps.is_some_and(|steps| is_late(steps, tpot_target));
                if is_sound && (is_on_trial || had_paused) {
                    tracked.ejection.note_pass();
                }
                (Stage::AfterOutput, if is_sound { Outcome::Served } else { Outcome::Failed })
            }
            Finding::Failed { stage, is_silence } => {
                (stage, if is_silence { Outcome::Silent } else { Outcome::Failed })
            }
            Finding::Resumed | Finding::Fetched(..) => return,
        };
        if outcome == Outcome::Failed && !matches!(finding, Finding::Failed { .. }) {
            candidate.engine.failings.note(Failing::Slow);
        }
        if candidate.rotation == Rotation::In || is_on_trial {
            self.outcomes[stage as usize].push(tag, outcome);
        }
    }

    fn rotate(&mut self, candidates: &mut [&mut Candidate], now: Time) {
        // A prefill engine is judged beside those that answer, since they can do without it. It stands in for none.
        let is_in = |candidate: &Candidate| candidate.can_answer() && candidate.rotation == Rotation::In;
        let mut peers = Vec::from_iter(candidates.iter().filter(|it| is_in(it)).map(|it| it.engine.id));
        let failures =
            |outcomes: &[Outcomes; 2], id| outcomes.iter().map(|stage| stage.score(id).failures).sum::<u32>();
        let has_sound_peer = peers.iter().any(|&peer| failures(&self.outcomes, peer) == 0);
        for candidate in candidates {
            let (id, was) = (candidate.engine.id, candidate.rotation);
            let tracked = self.engines.get_mut(&id).expect("every candidate is tracked");
            let fails_at = |stage: &Stage| match (was, &self.outcomes[*stage as usize]) {
                (Rotation::In, outcomes) => outcomes.is_outlier(id, peers.iter().copied()),
                (Rotation::Trial, outcomes) => has_sound_peer && outcomes.score(id).failures > 0,
                (Rotation::Ejected, _) => false,
            };
            candidate.rotation = match STAGES.into_iter().rfind(fails_at) {
                Some(stage) => tracked.ejection.eject(stage, was, now),
                None if was != Rotation::In && (tracked.ejection.has_passed() || peers.is_empty()) => Rotation::In,
                // Once the others fail too, it may be the best that the pool has.
                None if was == Rotation::Ejected && (tracked.ejection.is_over(now) || !has_sound_peer) => {
                    tracked.learner = Learner::default();
                    tracked.ejection.begin_trial(now)
                }
                None => was,
            };
            match candidate.rotation {
                same if same == was => {}
                Rotation::In => candidate.ramp_start = Some(now),
                Rotation::Ejected => {
                    peers.retain(|&peer| peer != id);
                    self.outcomes.iter_mut().for_each(|stage| stage.forget(|tag, _| tag.engine == id));
                }
                Rotation::Trial => {}
            }
            candidate.failures = failures(&self.outcomes, id);
            candidate.engine.vitals.set_out(candidate.is_unresponsive || candidate.rotation != Rotation::In);
        }
    }

    /// An engine of which little is known is taken to be like the others.
    fn lend_speeds(&mut self, candidates: &mut [&mut Candidate]) {
        let is_taught = |candidate: &Candidate| self.engines[&candidate.engine.id].learner.is_taught();
        let measured = candidates
            .iter()
            .filter(|it| it.healthy && it.rotation == Rotation::In && it.role == Role::Decode && is_taught(it));
        self.typical = learner::typical(&Vec::from_iter(measured.map(|it| it.speed))).or(self.typical);
        let Some(typical) = self.typical else { return };
        for candidate in candidates {
            let (load, learner) = (
                candidate.engine.ledger.load(),
                &mut self.engines.get_mut(&candidate.engine.id).expect("every candidate is tracked").learner,
            );
            if !learner.is_taught() {
                candidate.speed = typical;
            } else if load.sequences == 0 {
                candidate.speed = learner::between(candidate.speed, typical, INTERVAL.div_duration_f64(MEMORY));
            } else {
                let beside_peers = candidate.speed.step(load.weight()) / typical.step(load.weight());
                candidate.slowness = learner.slowness(candidate.speed, load.weight()).max(beside_peers);
                candidate.engine.failings.set_slow(candidate.slowness >= SLOW);
            }
        }
    }
}

fn is_late(typical: Option<Speed>, steps: Steps, target: Option<TpotTarget>) -> bool {
    typical.zip(target).is_some_and(|(typical, target)| {
        let prefill = (steps.prefill_tokens + steps.unsure_tokens) * typical.prefill_per_token;
        let usual = prefill + steps.count * typical.step(steps.weight);
        steps.seconds > (steps.count * target.seconds).max(FAR_SLOWER * usual)
    })
}

fn starts_late(typical: Speed, FirstToken { seconds, prefill_tokens, streams, weight, .. }: FirstToken) -> bool {
    let usual = typical.delay(streams) + prefill_tokens * typical.prefill_per_token + typical.step(weight);
    seconds > GRACE.as_secs_f64().max(FAR_SLOWER * usual)
}
