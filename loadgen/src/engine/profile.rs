//! How long an engine step takes on a given model and hardware.

use std::time::Duration;

/// A model on its hardware: A100 80 GB cards with 16-bit weights.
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
    /// A step without attention, summed from the per-layer Llama-3 profiles in microsoft/vidur.
    dense_ms: [f64; 8],
    /// Derived from the cards' memory bandwidth, not measured.
    context_token_ns: f64,
    /// Derived from the cards' arithmetic rate, not measured.
    prefill_pair_ns: f64,
}

impl Profile {
    /// The KV cache that fits beside the weights in 90% of the cards' memory. The 70B model on two
    /// cards is given 95%, without which a 32,000-token prompt does not fit.
    pub fn kv_tokens(self) -> usize {
        match self {
            Self::Llama8b => 440_000,
            Self::Llama70bTp2 => 48_000,
            Self::Llama70bTp4 => 470_000,
            Self::Linear => 224_000,
        }
    }

    pub fn step_time(self, batch: Batch) -> Duration {
        let costs = self.costs();
        // Beyond the table, its last segment goes on.
        let upper =
            (1..BATCH_TOKENS.len()).find(|&i| batch.tokens <= BATCH_TOKENS[i]).unwrap_or(BATCH_TOKENS.len() - 1);
        let (from, to) = (BATCH_TOKENS[upper - 1] as f64, BATCH_TOKENS[upper] as f64);
        let (from_ms, to_ms) = (costs.dense_ms[upper - 1], costs.dense_ms[upper]);
        let dense_ms = from_ms + (to_ms - from_ms) * (batch.tokens as f64 - from) / (to - from);
        let attention_ns =
            costs.context_token_ns * batch.decode_context as f64 + costs.prefill_pair_ns * batch.prefill_pairs as f64;
        Duration::from_nanos((dense_ms * 1e6 + attention_ns).round() as u64)
    }

    fn costs(self) -> &'static Costs {
        match self {
            Self::Llama8b => &Costs {
                dense_ms: [9.8, 11.0, 11.3, 13.3, 19.6, 34.8, 143.0, 275.0],
                context_token_ns: 82.0,
                prefill_pair_ns: 2.9,
            },
            Self::Llama70bTp2 => &Costs {
                dense_ms: [53.0, 58.0, 59.0, 72.0, 99.0, 192.0, 692.0, 1370.0],
                context_token_ns: 102.0,
                prefill_pair_ns: 7.3,
            },
            Self::Llama70bTp4 => &Costs {
                dense_ms: [28.0, 30.0, 37.0, 42.0, 65.0, 111.0, 397.0, 756.0],
                context_token_ns: 51.0,
                prefill_pair_ns: 3.6,
            },
            Self::Linear => &Costs {
                dense_ms: [11.08, 13.56, 16.12, 21.24, 31.48, 51.96, 174.84, 338.68],
                context_token_ns: 80.0,
                prefill_pair_ns: 0.0,
            },
        }
    }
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
    fn the_linear_profile_is_linear() {
        for tokens in 1..5000 {
            let time = Profile::Linear.step_time(Batch { tokens, decode_context: 1000, prefill_pairs: 77 });
            assert_eq!(time, Duration::from_micros(11_000 + 80 * tokens as u64 + 80));
        }
    }
}
