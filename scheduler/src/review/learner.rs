//! Learns one engine's [`Speed`] from first tokens and from stretches of decoding.
//!
//! A first token's time is fitted to the prefill ahead of it and to the number of streams at once. So
//! a wait that grows with the streams is learned as a delay, and prefill keeps its own speed.

use super::attention::AttentionFit;
use super::fit::{Fit, Term};
use crate::feedback::{Finding, FirstToken, OwnPrefill, Steps};
use crate::speed::{SLOW, Speed};

/// Without these, prefill that we know of may explain all of a stretch.
const MAX_PREFILL_SHARE: f64 = 0.75;
const MAX_UNSURE_SHARE: f64 = 0.25;
/// Above this many streams, or this weight, an error is put down to the load more than to the idle engine.
const FEW_STREAMS: f64 = 8.0;
const LIGHT_WEIGHT: f64 = 20_000.0;
/// The speed of prefill belongs to the hardware, so it is doubted less than a delay is.
const PREFILL_DOUBT: f64 = 0.25;
/// A guess at that speed gives way when the prefill within an answer's time would have left too little for its steps.
const DISCOUNT_GAIN: f64 = 0.005;
const MAX_DISCOUNT: f64 = 0.75;
/// The time of a shorter prefill, or of one that is less of the work before its first token, says little of its own cost.
const TELLING_TOKENS: f64 = 1_024.0;
const TELLING_SHARE: f64 = 0.9;
/// A prefill that is further from its forecast than this factor has probably met another cache than we expected.
const SURPRISE: f64 = 2.5;
/// In reviews: about ten minutes of work.
const LONG_MEMORY: f64 = 6_000.0;

#[derive(Clone, Default, serde::Deserialize, serde::Serialize)]
pub(super) struct Learner {
    first_token: Fit,
    step: Fit,
    #[serde(default)]
    attention: AttentionFit,
    /// How many samples' worth has gone into the speed of prefill.
    prefill_samples: f64,
    /// While that is guessed from the steps: the share by which the guess has proved too slow.
    #[serde(default)]
    prefill_discount: f64,
    has_clean_steps: bool,
    usual: LongRun,
    #[serde(default)]
    usual_step_per_weight: f64,
}

/// An engine's means over the long run. The hand-over holds them as an array.
#[derive(Clone, Copy, Default, serde::Deserialize, serde::Serialize)]
#[serde(from = "[f64; 3]", into = "[f64; 3]")]
struct LongRun {
    /// Of a batch.
    weight: f64,
    /// The time of a step.
    step: f64,
    /// How many went into both.
    reviews: f64,
}

impl From<[f64; 3]> for LongRun {
    fn from([weight, step, reviews]: [f64; 3]) -> Self {
        Self { weight, step, reviews }
    }
}

impl From<LongRun> for [f64; 3] {
    fn from(LongRun { weight, step, reviews }: LongRun) -> Self {
        [weight, step, reviews]
    }
}

impl Learner {
    pub fn is_taught(&self) -> bool {
        !self.first_token.is_new() || !self.step.is_new()
    }

    /// Adds the present to the long run, and gives the [slowness](Self::slowness) before that. Call it at each review.
    pub fn update_slowness(&mut self, speed: Speed, weight: f64) -> f64 {
        if !self.has_clean_steps {
            return 1.0;
        }
        let slowness = self.slowness(speed, weight);
        let usual = &mut self.usual;
        // A slow spell must not soon become what is usual.
        usual.reviews = if slowness < SLOW { (usual.reviews + 1.0).min(LONG_MEMORY) } else { LONG_MEMORY };
        usual.weight += (weight - usual.weight) / usual.reviews;
        usual.step += (speed.step(weight) - usual.step) / usual.reviews;
        self.usual_step_per_weight += (speed.step_per_weight - self.usual_step_per_weight) / usual.reviews;
        slowness
    }

    /// How many times as long as in the long run a step takes now.
    ///
    /// A fit holds only near the weights that it saw, so this must show at the usual weight and at the present one.
    fn slowness(&self, speed: Speed, weight: f64) -> f64 {
        let usual = self.usual;
        if usual.reviews == 0.0 {
            return 1.0;
        }
        let at_usual_weight = speed.step(usual.weight) / usual.step;
        let usual_step_here = usual.step + self.usual_step_per_weight * (weight - usual.weight).max(0.0);
        let at_present_weight = speed.step(weight.max(usual.weight)) / usual_step_here;
        at_usual_weight.min(at_present_weight)
    }

    pub fn handle_finding(&mut self, speed: &mut Speed, finding: Finding) {
        match finding {
            Finding::Prefilled(first) | Finding::Started(Some(first)) => self.handle_first_token(speed, first),
            Finding::Decoded { steps, .. } | Finding::Completed { steps: Some(steps), .. } => {
                self.handle_steps(speed, steps);
            }
            _ => {}
        }
    }

    fn handle_first_token(&mut self, speed: &mut Speed, first: FirstToken) {
        let step = speed.step(first.weight);
        let prefill = speed.prefill_per_token.max(usual_prefill(speed));
        let delay = step + speed.delay_base;
        let terms = [
            Term { coefficient: &mut speed.delay_per_stream, amount: first.streams, doubt: delay / FEW_STREAMS },
            Term { coefficient: &mut speed.delay_base, amount: 1.0, doubt: delay },
            Term {
                coefficient: &mut speed.prefill_per_token,
                amount: first.prefill_tokens,
                doubt: PREFILL_DOUBT * prefill,
            },
        ];
        let share_of_prefill = self.first_token.update(terms, step.min(first.seconds), first.seconds);
        self.prefill_samples += share_of_prefill;
        self.learn_attention(speed, first);
    }

    fn learn_attention(&mut self, speed: &mut Speed, first: FirstToken) {
        let OwnPrefill { tokens, mean_position, weighed_tokens } = first.own;
        if tokens < TELLING_TOKENS || weighed_tokens < TELLING_SHARE * first.prefill_tokens {
            return;
        }
        let prefill_seconds = first.seconds - speed.step(first.weight);
        let expected = weighed_tokens * speed.prefill_per_token;
        let own_seconds = prefill_seconds * weighed_tokens / first.prefill_tokens;
        self.attention.add(tokens, mean_position, own_seconds.max(expected / SURPRISE).min(expected * SURPRISE));
        let Some(attention) = self.attention.attention() else { return };
        // The usual prefill is still to take as long as it was found to.
        let position = self.attention.mean_position();
        speed.prefill_per_token *= (1.0 + speed.attention * position) / (1.0 + attention * position);
        speed.attention = attention;
    }

    fn handle_steps(&mut self, speed: &mut Speed, steps: Steps) {
        let Some(measured) = step_time(speed, steps) else { return };
        // Where prefill took much of the time, an error in its speed would pass for one in the empty step.
        let is_clean = measured * steps.count >= (1.0 - MAX_UNSURE_SHARE) * steps.seconds;
        if is_clean && !self.has_clean_steps {
            self.has_clean_steps = true;
            // The first sample says more of the engine than any guess did.
            let ratio = measured.max(1e-6) / speed.step(steps.weight);
            speed.step_base *= ratio;
            speed.step_per_weight *= ratio;
        }
        let base = speed.step_base.max(1e-6);
        let terms = [
            Term { coefficient: &mut speed.step_per_weight, amount: steps.weight, doubt: base / LIGHT_WEIGHT },
            Term { coefficient: &mut speed.step_base, amount: 1.0, doubt: if is_clean { base } else { 0.0 } },
        ];
        self.step.update(terms, 0.0, measured);
        // An engine that streams nothing, or only short prompts, shows little of its prefill.
        if self.prefill_samples < 1.0 {
            let is_too_slow = steps.prefill_tokens * speed.prefill_per_token > MAX_PREFILL_SHARE * steps.seconds;
            let change = if is_too_slow { DISCOUNT_GAIN } else { -DISCOUNT_GAIN / 10.0 };
            self.prefill_discount = (self.prefill_discount + change).clamp(0.0, MAX_DISCOUNT);
            speed.prefill_per_token = usual_prefill(speed) * (1.0 - self.prefill_discount);
        }
    }
}

/// Prefill on hardware of the usual shape.
fn usual_prefill(speed: &Speed) -> f64 {
    speed.step_base * Speed::USUAL.prefill_per_token / Speed::USUAL.step_base
}

/// What one of the steps took, prefill aside, if that can be told.
fn step_time(speed: &Speed, steps: Steps) -> Option<f64> {
    let share = |tokens: f64| tokens * speed.prefill_per_token / steps.seconds;
    if share(steps.unsure_tokens) <= MAX_UNSURE_SHARE {
        let decoding = 1.0 - share(steps.prefill_tokens).min(MAX_PREFILL_SHARE);
        Some(decoding * steps.seconds / steps.count)
    } else {
        None
    }
}

/// The median of each figure. Of two, that is the faster.
pub(super) fn typical(speeds: &[Speed]) -> Option<Speed> {
    let median = |figure: fn(&Speed) -> f64| crate::median(&mut Vec::from_iter(speeds.iter().map(figure)));
    Some(Speed {
        prefill_per_token: median(|speed| speed.prefill_per_token)?,
        attention: median(|speed| speed.attention)?,
        step_base: median(|speed| speed.step_base)?,
        step_per_weight: median(|speed| speed.step_per_weight)?,
        delay_base: median(|speed| speed.delay_base)?,
        delay_per_stream: median(|speed| speed.delay_per_stream)?,
    })
}

/// Goes `share` of the way from one speed to another.
pub(super) fn between(from: Speed, to: Speed, share: f64) -> Speed {
    let mix = |figure: fn(&Speed) -> f64| figure(&from) + share * (figure(&to) - figure(&from));
    Speed {
        prefill_per_token: mix(|speed| speed.prefill_per_token),
        attention: mix(|speed| speed.attention),
        step_base: mix(|speed| speed.step_base),
        step_per_weight: mix(|speed| speed.step_per_weight),
        delay_base: mix(|speed| speed.delay_base),
        delay_per_stream: mix(|speed| speed.delay_per_stream),
    }
}
