//! How long an engine step takes on a given model and hardware.

use std::time::Duration;

/// A model with 16-bit weights on its hardware: A100 80 GB cards, unless it says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    /// Llama-3 8B on one card
    #[default]
    #[value(name = "8b")]
    Llama8b,
    /// Llama-3 70B on two cards
    #[value(name = "70b-tp2")]
    Llama70bTp2,
    /// Llama-3 70B on four cards
    #[value(name = "70b-tp4")]
    Llama70bTp4,
    /// Llama-3 8B on one H200, fitted to vLLM 0.26 there
    H200,
    /// 11 ms, plus 80 µs per token, plus 0.08 µs per token of context
    Linear,
}

/// The work in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    /// Tokens computed: one for each decoding sequence, and the prefill chunks.
    pub tokens: usize,
    /// The summed lengths of the decoding sequences, whose KV the step reads.
    pub decode_context: usize,
    /// For every prefilled token, the positions it attends to.
    pub prefill_pairs: usize,
}

/// The batch sizes at which [`Costs::dense_ms`] is known.
const BATCH_TOKENS: [usize; 8] = [1, 32, 64, 128, 256, 512, 2048, 4096];

struct Costs {
    /// A step without attention. For A100s, it is summed from the per-layer Llama-3 profiles in microsoft/vidur.
    dense_ms: [f64; 8],
    /// For A100s, this follows from the cards' memory bandwidth, and is not measured.
    context_token_ns: f64,
    /// For A100s, this follows from the cards' arithmetic rate, and is not measured.
    prefill_pair_ns: f64,
    /// The least that a step with prefill takes, where only decoding runs from CUDA graphs.
    prefill_step_ms: f64,
}

/// Milliseconds by open streams: what the H200's first tokens took beyond its engine's work.
const H200_API_DELAY: [(f64, f64); 5] = [(0.0, 3.0), (32.0, 72.0), (110.0, 135.0), (185.0, 450.0), (800.0, 2_900.0)];

impl Profile {
    /// The KV cache that fits beside the weights in 90% of the cards' memory. The 70B model on two
    /// cards is given 95%, without which a 32,000-token prompt does not fit.
    pub fn kv_tokens(self) -> usize {
        match self {
            Self::Llama8b => 440_000,
            Self::Llama70bTp2 => 48_000,
            Self::Llama70bTp4 => 470_000,
            Self::H200 => 908_976,
            Self::Linear => 224_000,
        }
    }

    /// vLLM's defaults on the card for the tokens and the sequences in a step.
    pub fn step_limits(self) -> (usize, usize) {
        if self == Self::H200 { (8_192, 1_024) } else { (2_048, 256) }
    }

    pub fn step_time(self, batch: Batch) -> Duration {
        let costs = self.costs();
        let table: [_; 8] = std::array::from_fn(|index| (BATCH_TOKENS[index] as f64, costs.dense_ms[index]));
        let least_ms = if batch.prefill_pairs > 0 { costs.prefill_step_ms } else { 0.0 };
        let dense_ms = interpolate(&table, batch.tokens as f64).max(least_ms);
        let attention_ns =
            costs.context_token_ns * batch.decode_context as f64 + costs.prefill_pair_ns * batch.prefill_pairs as f64;
        Duration::from_nanos((dense_ms * 1e6 + attention_ns).round() as u64)
    }

    /// The seconds that a request spends in front of the engine, on average, beside this many streams.
    pub(super) fn api_delay(self, streams: usize) -> f64 {
        if self == Self::H200 { interpolate(&H200_API_DELAY, streams as f64) / 1e3 } else { 0.0 }
    }

    fn costs(self) -> &'static Costs {
        match self {
            Self::Llama8b => &Costs {
                dense_ms: [9.8, 11.0, 11.3, 13.3, 19.6, 34.8, 143.0, 275.0],
                context_token_ns: 82.0,
                prefill_pair_ns: 2.9,
                prefill_step_ms: 0.0,
            },
            Self::Llama70bTp2 => &Costs {
                dense_ms: [53.0, 58.0, 59.0, 72.0, 99.0, 192.0, 692.0, 1370.0],
                context_token_ns: 102.0,
                prefill_pair_ns: 7.3,
                prefill_step_ms: 0.0,
            },
            Self::Llama70bTp4 => &Costs {
                dense_ms: [28.0, 30.0, 37.0, 42.0, 65.0, 111.0, 397.0, 756.0],
                context_token_ns: 51.0,
                prefill_pair_ns: 3.6,
                prefill_step_ms: 0.0,
            },
            Self::H200 => &Costs {
                dense_ms: [4.93, 5.4, 5.9, 7.4, 10.5, 17.0, 51.0, 97.0],
                context_token_ns: 29.0,
                prefill_pair_ns: 0.96,
                prefill_step_ms: 23.0,
            },
            Self::Linear => &Costs {
                dense_ms: [11.08, 13.56, 16.12, 21.24, 31.48, 51.96, 174.84, 338.68],
                context_token_ns: 80.0,
                prefill_pair_ns: 0.0,
                prefill_step_ms: 0.0,
            },
        }
    }
}

/// Beyond the table, its last segment goes on.
fn interpolate(table: &[(f64, f64)], x: f64) -> f64 {
    let upper = (1..table.len()).find(|&index| x <= table[index].0).unwrap_or(table.len() - 1);
    let (from_x, from_y) = table[upper - 1];
    let (to_x, to_y) = table[upper];
    from_y + (to_y - from_y) * (x - from_x) / (to_x - from_x)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dense(profile: Profile, tokens: usize) -> Duration {
        profile.step_time(Batch { tokens, ..Batch::default() })
    }

    #[test]
    fn times_between_and_beyond_the_table_lie_on_its_segments() {
        assert_eq!(dense(Profile::Llama70bTp2, 2048), Duration::from_millis(692));
        assert_eq!(dense(Profile::Llama70bTp4, 384), Duration::from_millis(88));
        assert_eq!(dense(Profile::Llama8b, 6144), Duration::from_millis(407));
    }

    #[test]
    fn attention_adds_to_the_table() {
        let batch = Batch { tokens: 32, decode_context: 100_000, prefill_pairs: 1_000_000 };
        assert_eq!(Profile::Llama8b.step_time(batch), Duration::from_micros(11_000 + 8_200 + 2_900));
    }

    #[test]
    fn the_h200_decodes_as_it_was_measured_to() {
        let measured = [(1, 100, 4.93), (1, 30_000, 5.91), (16, 2_000, 6.13), (64, 2_000, 9.43), (128, 2_000, 14.71)];
        for (tokens, context, ms) in measured {
            let time = Profile::H200.step_time(Batch { tokens, decode_context: tokens * context, prefill_pairs: 0 });
            assert!((time.as_secs_f64() * 1e3 / ms - 1.0).abs() < 0.03, "{tokens} × {context}: {time:?}");
        }
    }

    #[test]
    fn the_linear_profile_is_linear() {
        for tokens in 1..5000 {
            let time = Profile::Linear.step_time(Batch { tokens, decode_context: 1000, prefill_pairs: 77 });
            assert_eq!(time, Duration::from_micros(11_000 + 80 * tokens as u64 + 80));
        }
    }
}
