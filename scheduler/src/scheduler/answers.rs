//! What a pool's answers have lately been like.

use crate::estimate::Estimate;
use crate::mix;
use crate::request::Request;

/// The mean answer of the reference workload, expected until real ones are seen.
const USUAL_OUTPUT_TOKENS: f64 = 300.0;
const OUTPUT_CLASSES: usize = 512;
const OUTPUT_GAIN: f64 = 1.0 / 32.0;

/// Requests of one tenant and adapter, with about the same limit, give answers of about one length.
#[derive(Clone, Copy)]
pub(crate) struct OutputClass(usize);

impl OutputClass {
    pub fn of(request: &Request) -> Self {
        let limit = request.demand.output_limit.map_or(u32::MAX, |limit| limit.max(1).ilog2());
        let adapter = request.adapter.map_or(0, |adapter| adapter.bits());
        let hash = mix(mix(request.tenant.0, adapter.into()), limit.into());
        Self(hash as usize % OUTPUT_CLASSES)
    }
}

/// By [`OutputClass`].
pub(crate) struct Answers(Box<[UsualAnswer]>);

struct UsualAnswer {
    tokens: Estimate,
    /// Above 1 where the engine sends tokens in groups.
    tokens_per_event: Estimate,
}

impl Default for Answers {
    fn default() -> Self {
        let usual =
            |_| UsualAnswer { tokens: Estimate::new(USUAL_OUTPUT_TOKENS), tokens_per_event: Estimate::new(1.0) };
        Self((0..OUTPUT_CLASSES).map(usual).collect())
    }
}

impl Answers {
    pub fn usual_tokens(&self, class: OutputClass) -> u32 {
        self.0[class.0].tokens.get().ceil() as u32
    }

    pub fn tokens_per_event(&self, class: OutputClass) -> f64 {
        self.0[class.0].tokens_per_event.get()
    }

    /// `events` is how many carried those tokens, if the answer was one stream.
    pub fn note(&self, class: OutputClass, tokens: u64, events: Option<u64>) {
        let usual = &self.0[class.0];
        usual.tokens.approach(tokens as f64, OUTPUT_GAIN);
        if let Some(events) = events {
            let tokens_per_event = (tokens as f64 / events as f64).max(1.0);
            usual.tokens_per_event.approach(tokens_per_event, OUTPUT_GAIN);
        }
    }

    pub(super) fn estimates(&self) -> impl Iterator<Item = &Estimate> {
        self.0.iter().flat_map(|usual| [&usual.tokens, &usual.tokens_per_event])
    }
}
