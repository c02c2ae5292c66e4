//! How fast an engine is. Times are in seconds.

use std::time::Duration;

/// An engine with this [slowness](crate::candidate::Candidate::slowness) is named as slow. Routing does not use it.
pub const SLOW: f64 = 1.5;
pub(crate) const MAX_ATTENTION: f64 = 1.0 / 5_000.0;

/// What an engine takes for each kind of work. The [review](crate::review) learns it.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Speed {
    /// At the start of a prompt.
    pub prefill_per_token: f64,
    /// The share of that by which a token takes longer for each token before it.
    #[serde(default)]
    pub attention: f64,
    /// A decode step takes this, in which the weights are read, and more for each token of
    /// [weight](crate::ledger::Load::weight) in the batch.
    pub step_base: f64,
    pub step_per_weight: f64,
    /// What first tokens take beyond their prefill and one step, whatever the cause: the step in flight, the
    /// network, or an API process that is busy with other streams.
    pub delay_base: f64,
    pub delay_per_stream: f64,
}

impl Speed {
    /// An 8B model on one A100, until the pool's first answers show otherwise.
    pub const USUAL: Self = Self {
        prefill_per_token: 78e-6,
        attention: 0.0,
        step_base: 0.011,
        step_per_weight: 81e-9,
        delay_base: 0.0,
        delay_per_stream: 0.0,
    };

    /// How many tokens at the start of a prompt take as long as `tokens` after `cached_tokens`.
    pub(crate) fn weigh_prefill(&self, tokens: u64, cached_tokens: u64) -> u64 {
        let mean_position = (cached_tokens + tokens / 2) as f64;
        tokens.saturating_add((tokens as f64 * self.attention * mean_position) as u64)
    }

    pub fn step(&self, weight: f64) -> f64 {
        self.step_base + self.step_per_weight * weight
    }

    /// Whether the figures could be those of an engine.
    pub(crate) fn is_plausible(&self) -> bool {
        let must_be_positive = [self.prefill_per_token, self.step_base];
        let may_be_zero = [self.step_per_weight, self.delay_base, self.delay_per_stream];
        let is_time = |seconds: &f64| (0.0..3_600.0).contains(seconds);
        let has_times = must_be_positive.iter().all(|it| is_time(it) && *it > 0.0) && may_be_zero.iter().all(is_time);
        has_times && (0.0..=MAX_ATTENTION).contains(&self.attention)
    }

    pub fn delay(&self, streams: f64) -> f64 {
        self.delay_base + self.delay_per_stream * streams
    }
}

/// What it takes to move a prompt's KV from one engine of a pool to another.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Transfer {
    pub base: f64,
    pub per_token: f64,
}

impl Transfer {
    /// An 8B model over a link of 400 Gbit/s. The guess errs fast, since only a split can correct it.
    pub const USUAL: Self = Self { base: 0.005, per_token: 2.6e-6 };

    /// Two engines' first transfer starts with a handshake, which no forecast knows of.
    pub const HANDSHAKE: Duration = Duration::from_secs(5);

    pub fn time(&self, tokens: f64) -> f64 {
        self.base + self.per_token * tokens
    }
}
