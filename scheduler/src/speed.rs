//! How fast a replica is, learned from the first tokens and the endings that the gateway sees.
//!
//! Prefill takes a time for each token. A decode step takes a base time, in which the weights are
//! read, plus a time for each token of [weight](crate::ledger::Load::weight) in the batch: a line,
//! fitted to recent answers. Times are in seconds.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::estimate::Estimate;

/// An 8B model on one A100, until the first answer shows otherwise.
const USUAL_STEP: f64 = 0.011;
/// The batch weight that doubles that model's step.
const USUAL_DOUBLING_WEIGHT: f64 = 135_000.0;
/// Prefill tokens that take as long as an empty step: 140 to 160 for Llama-3 8B and 70B on A100s.
const PREFILL_TOKENS_PER_STEP: f64 = 140.0;
/// Until batch weights spread this far, the line's slope owes more to the usual shape than to them.
const TELLING_SPREAD: f64 = 10_000.0;
/// How many samples an estimate remembers.
const MEMORY: u32 = 64;
/// A prefill of this size counts as half a sample: a short one mostly measures the step around it.
const TELLING_PREFILL_TOKENS: f64 = 1_000.0;
/// Keeps ratios finite in front of a replica that answers at once.
const SHORTEST: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Speed {
    pub prefill_per_token: f64,
    pub step_base: f64,
    pub step_per_weight: f64,
}

impl Speed {
    pub fn step(&self, weight: f64) -> f64 {
        self.step_base + self.step_per_weight * weight
    }

    /// What a first token takes besides prefill: the rest of the step in flight, and its own.
    pub(crate) fn first_token_overhead(&self, weight: f64) -> f64 {
        1.5 * self.step(weight)
    }
}

pub(crate) struct Learner {
    prefill_per_token: Estimate,
    step_base: Estimate,
    step_per_weight: Estimate,
    prefill_samples: Estimate,
    step_samples: AtomicU32,
    mean_weight: Estimate,
    mean_step: Estimate,
    variance: Estimate,
    covariance: Estimate,
}

impl Default for Learner {
    fn default() -> Self {
        Self {
            prefill_per_token: Estimate::new(USUAL_STEP / PREFILL_TOKENS_PER_STEP),
            step_base: Estimate::new(USUAL_STEP),
            step_per_weight: Estimate::new(USUAL_STEP / USUAL_DOUBLING_WEIGHT),
            prefill_samples: Estimate::default(),
            step_samples: AtomicU32::new(0),
            mean_weight: Estimate::default(),
            mean_step: Estimate::default(),
            variance: Estimate::default(),
            covariance: Estimate::default(),
        }
    }
}

impl Learner {
    pub fn speed(&self) -> Speed {
        Speed {
            prefill_per_token: self.prefill_per_token.get(),
            step_base: self.step_base.get(),
            step_per_weight: self.step_per_weight.get(),
        }
    }

    /// A first token came `elapsed` after dispatch, behind `tokens` of prefill, its own included.
    pub fn handle_prefill(&self, tokens: f64, weight: f64, elapsed: f64) {
        let speed = self.speed();
        let tokens = tokens.max(1.0);
        let worth = tokens.powi(2) / (tokens.powi(2) + TELLING_PREFILL_TOKENS.powi(2));
        let samples = (self.prefill_samples.get() + worth).min(MEMORY.into());
        self.prefill_samples.set(samples);
        let sample = (elapsed - speed.first_token_overhead(weight)).max(elapsed / 4.0) / tokens;
        let sample = tame(sample, speed.prefill_per_token, samples);
        self.prefill_per_token.approach(sample, worth / samples.max(1.0));
    }

    /// An answer's steps took `step` each, prefill aside, in batches of about `weight`.
    pub fn handle_decode(&self, weight: f64, step: f64) {
        let samples = (self.step_samples.load(Relaxed) + 1).min(MEMORY);
        self.step_samples.store(samples, Relaxed);
        let step = tame(step, self.speed().step(weight), samples.into());
        let gain = 1.0 / f64::from(samples);
        let weight_offset = weight - self.mean_weight.get();
        let (mean_weight, mean_step) = (self.mean_weight.approach(weight, gain), self.mean_step.approach(step, gain));
        let variance = self.variance.approach(weight_offset * (weight - mean_weight), gain);
        let covariance = self.covariance.approach(weight_offset * (step - mean_step), gain);

        let usual_slope = mean_step / (mean_weight + USUAL_DOUBLING_WEIGHT);
        let slope = (covariance + usual_slope * TELLING_SPREAD.powi(2)) / (variance + TELLING_SPREAD.powi(2));
        let slope = slope.max(usual_slope / 8.0).min(0.9 * mean_step / mean_weight.max(1.0));
        let base = mean_step - slope * mean_weight;
        self.step_per_weight.set(slope);
        self.step_base.set(base);
        // A replica that streams nothing shows no first token.
        if self.prefill_samples.get() < 1.0 {
            self.prefill_per_token.set(base / PREFILL_TOKENS_PER_STEP);
        }
    }
}

/// Limits what one slow client or one unseen prefill can do to a settled estimate.
fn tame(sample: f64, expected: f64, samples: f64) -> f64 {
    let factor = 1.3 + 200.0 / samples.max(1.0).powi(2);
    sample.min(expected * factor).max(expected / factor).max(SHORTEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOW: Speed = Speed { prefill_per_token: 340e-6, step_base: 0.053, step_per_weight: 0.1e-6 };

    fn taught(truth: Speed) -> Learner {
        let (learner, mut random) = (Learner::default(), fastrand::Rng::with_seed(1));
        for _ in 0..300 {
            let (weight, tokens) = (random.f64() * 200_000.0, random.f64() * 3_000.0);
            learner.handle_prefill(
                tokens,
                weight,
                truth.first_token_overhead(weight) + tokens * truth.prefill_per_token,
            );
            learner.handle_decode(weight, truth.step(weight) * (0.95 + 0.1 * random.f64()));
        }
        learner
    }

    #[track_caller]
    fn assert_near(learned: Speed, truth: Speed) {
        let figures = |speed: Speed| [speed.prefill_per_token, speed.step(0.0), speed.step(200_000.0)];
        let is_near = figures(learned).iter().zip(figures(truth)).all(|(a, b)| (a / b - 1.0).abs() < 0.1);
        assert!(is_near, "learned {learned:?}");
    }

    #[test]
    fn slow_and_fast_hardware_are_both_learned() {
        let fast = Speed { prefill_per_token: 10e-6, step_base: 0.002, step_per_weight: 0.02e-6 };
        assert_near(taught(SLOW).speed(), SLOW);
        assert_near(taught(fast).speed(), fast);
    }

    #[test]
    fn one_stalled_client_changes_little() {
        let learner = taught(SLOW);
        learner.handle_decode(50_000.0, 60.0);
        learner.handle_prefill(2_000.0, 50_000.0, 600.0);
        assert_near(learner.speed(), SLOW);
    }

    #[test]
    fn without_first_tokens_prefill_follows_the_step() {
        let learner = Learner::default();
        learner.handle_decode(2_000.0, 0.053);
        assert!((300e-6..400e-6).contains(&learner.speed().prefill_per_token));
    }
}
