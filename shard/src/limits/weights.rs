//! What a call reserves from a quota, and what it takes in the end.

use scheduler::demand::Demand;
use scheduler::quota::Cost;

use crate::api::event::Usage;
use crate::api::tally::BYTES_PER_TOKEN;
use crate::prompt::Fallback;
use crate::vllm::TOKENS_PER_AUDIO_SECOND;

/// For a pool whose replicas have not said.
const USUAL_CONTEXT: u32 = 131_072;

/// How a pool's tokens count against quotas.
#[derive(Clone, Copy)]
pub struct Weights {
    pub token_weight: f64,
    pub cached_token_weight: f64,
    /// Reserved for each sequence of a request without an output limit. No answer is cut short by it.
    pub default_output_tokens: u32,
    /// Larger output limits are lowered to this.
    pub max_output_tokens: Option<u32>,
}

impl Weights {
    /// What a request that has ended takes from the quota.
    pub fn charge(self, usage: Usage) -> u64 {
        let cached = usage.cached_tokens.unwrap_or(0).min(usage.input_tokens);
        let audio = TOKENS_PER_AUDIO_SECOND * u64::from(usage.audio_seconds.unwrap_or(0));
        let others = usage.input_tokens - cached + usage.output_tokens + audio;
        (others as f64 * self.token_weight + cached as f64 * self.cached_token_weight).ceil() as u64
    }

    fn weigh(self, tokens: u64) -> u64 {
        (tokens as f64 * self.token_weight).ceil() as u64
    }

    /// The most that a request can use.
    pub fn most(self, demand: &Demand, fallback: Option<Fallback>, max_model_len: Option<u32>) -> Usage {
        let context = max_model_len.unwrap_or(USUAL_CONTEXT);
        let limit = demand.output_limit.or(self.max_output_tokens).unwrap_or(u32::MAX);
        let mut most = Usage::default();
        for prompt in &demand.prompts {
            let input_tokens = match fallback {
                None => prompt.tokens,
                Some(Fallback::Media) => context,
                // No token is shorter than a byte.
                Some(_) => prompt.tokens.saturating_mul(BYTES_PER_TOKEN as u32).min(context),
            };
            // A prompt that was only estimated may leave the whole context to the answer.
            let room = if fallback.is_some() { context } else { context.saturating_sub(prompt.tokens) };
            most.input_tokens += u64::from(input_tokens.max(prompt.tokens));
            most.output_tokens += u64::from(demand.choices) * u64::from(limit.min(room));
        }
        most
    }

    /// A prompt counts once however many choices it has, as in the engine's own counts.
    pub fn cost(self, demand: &Demand, is_estimated: bool, max_model_len: Option<u32>) -> Cost {
        let context = max_model_len.unwrap_or(u32::MAX);
        let wanted = demand.output_limit.unwrap_or(self.default_output_tokens);
        let limit = wanted.min(self.max_output_tokens.unwrap_or(u32::MAX));
        let mut input = 0u64;
        let mut output = 0u64;
        for prompt in &demand.prompts {
            let tokens = prompt.tokens.min(context);
            input += u64::from(tokens);
            let per_choice = limit.min(context - tokens);
            output = output.saturating_add(u64::from(demand.choices) * u64::from(per_choice));
        }
        let certain_input = if is_estimated { 0 } else { input };
        let certain_output = if demand.output_limit.is_some() { output } else { 0 };
        Cost {
            tokens: self.weigh(output.saturating_add(input)),
            certain_tokens: self.weigh(certain_output.saturating_add(certain_input)),
            sequences: demand.sequences(),
        }
    }
}

#[cfg(test)]
mod tests {
    use scheduler::demand::Prompt;

    use super::*;

    const WEIGHTS: Weights =
        Weights { token_weight: 10.0, cached_token_weight: 10.0, default_output_tokens: 50, max_output_tokens: None };

    fn cost(prompts: &[u32], choices: u32, output_limit: Option<u32>, is_estimated: bool) -> (u64, u64, u64) {
        let prompts = prompts.iter().map(|&tokens| Prompt { tokens, hashes: Vec::new() }).collect();
        let cost = WEIGHTS.cost(&Demand { prompts, choices, output_limit }, is_estimated, Some(1000));
        (cost.tokens, cost.certain_tokens, cost.sequences)
    }

    #[test]
    fn choices_and_prompt_lists_multiply_within_the_context() {
        assert_eq!(cost(&[10, 20], 3, Some(5), false), (600, 600, 6));
        assert_eq!(cost(&[900], 2, Some(u32::MAX), false), (11_000, 11_000, 2));
        assert_eq!(cost(&[5000], 1, Some(1), false).0, 10_000);
    }

    #[test]
    fn media_may_fill_the_context_whatever_it_counts_as() {
        let demand =
            Demand { prompts: vec![Prompt { tokens: 10, hashes: Vec::new() }], choices: 1, output_limit: None };
        let most = |fallback| WEIGHTS.most(&demand, fallback, Some(1000)).input_tokens;
        assert_eq!([None, Some(Fallback::NoTokenizer), Some(Fallback::Media)].map(most), [10, 40, 1000]);
    }

    #[test]
    fn defaults_and_estimates_are_reserved_but_not_certain() {
        assert_eq!(cost(&[10], 1, None, false), (600, 100, 1));
        assert_eq!(cost(&[10], 1, Some(5), true), (150, 50, 1));
    }
}
