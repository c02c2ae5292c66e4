//! What a pool's answers have lately been like.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::estimate::Estimate;
use crate::mix;
use crate::request::Request;

/// The mean answer of the reference workload, expected until real ones are seen.
const USUAL_OUTPUT_TOKENS: f64 = 300.0;
const OUTPUT_CLASSES: usize = 512;
const OUTPUT_GAIN: f64 = 1.0 / 32.0;
const ANSWERS_TO_KNOW: u64 = 64;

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
    answers: AtomicU64,
}

impl Default for Answers {
    fn default() -> Self {
        let usual = |_| UsualAnswer {
            tokens: Estimate::new(USUAL_OUTPUT_TOKENS),
            tokens_per_event: Estimate::new(1.0),
            answers: 0.into(),
        };
        Self((0..OUTPUT_CLASSES).map(usual).collect())
    }
}

impl Answers {
    pub fn usual_tokens(&self, class: OutputClass) -> u32 {
        self.0[class.0].tokens.get().ceil() as u32
    }

    /// Whether [`Self::usual_tokens`] rests on the class's own answers, and hardly on the first guess.
    pub fn is_known(&self, class: OutputClass) -> bool {
        self.0[class.0].answers.load(Relaxed) >= ANSWERS_TO_KNOW
    }

    pub fn tokens_per_event(&self, class: OutputClass) -> f64 {
        self.0[class.0].tokens_per_event.get()
    }

    /// `events` is how many carried those tokens, if the answer was one stream.
    pub fn note(&self, class: OutputClass, tokens: u64, events: Option<u64>) {
        let usual = &self.0[class.0];
        usual.tokens.approach(tokens as f64, OUTPUT_GAIN);
        if !self.is_known(class) {
            usual.answers.fetch_add(1, Relaxed);
        }
        if let Some(events) = events {
            let tokens_per_event = (tokens as f64 / events as f64).max(1.0);
            usual.tokens_per_event.approach(tokens_per_event, OUTPUT_GAIN);
        }
    }

    pub(super) fn estimates(&self) -> impl Iterator<Item = &Estimate> {
        self.0.iter().flat_map(|usual| [&usual.tokens, &usual.tokens_per_event])
    }
}
