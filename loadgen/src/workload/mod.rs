//! What to send and when, with no text, clock or I/O.
//!
//! A [`Workload`] is a seeded stream of [`Request`]s whose prompts are lists of [`Segment`]s. A study
//! in virtual time names their blocks by content; a run over sockets turns them into text with [`Prose`].

mod agents;
mod mix;
mod passage;
mod prose;
mod recording;
mod sentence;
mod trace;
mod words;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::random;

pub use agents::{Agent, AgentTurn, Agents};
pub use mix::{Mix, Owners, Pause, Popularity, Size};
pub use prose::{Prose, TokenCounter};
pub use recording::{LONGEST_PROMPT_TOKENS, Recording};
pub use trace::{Trace, TraceError};

/// Prompts above this size cannot meet an ordinary first-token target, and are reported apart.
pub const LARGE_PROMPT_TOKENS: u32 = 4_000;

/// Who speaks in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    /// The segment describes one of the tools that the model may call.
    Tool,
}

/// A stretch of text. Segments with the same `content` and `tokens` read the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub role: Role,
    pub content: u64,
    pub tokens: u32,
}

impl Segment {
    /// Stand-ins for the segment's token ids, which depend only on its content.
    fn token_ids(self) -> impl Iterator<Item = u32> {
        let mut rng = Rng::with_seed(random::scramble(self.content));
        (0..self.tokens).map(move |_| rng.u32(..))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// When it arrives, counted from the start of the run.
    pub at: Duration,
    pub prompt: Vec<Segment>,
    /// What the engine is to generate. The next turn of a conversation has it in its prompt.
    pub output: Segment,
    pub tenant: u32,
    pub adapter: Option<u32>,
}

impl Request {
    pub fn prompt_tokens(&self) -> u32 {
        self.prompt.iter().map(|segment| segment.tokens).sum()
    }

    /// Stand-ins for the prompt's token ids. Prompts share a prefix of these where they share segments.
    /// Tests use them as the reference for what two prompts have in common.
    pub fn token_ids(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().flat_map(|segment| segment.token_ids())
    }

    fn cut_prompt(&mut self, mut room: u32) {
        self.prompt.retain_mut(|segment| {
            segment.tokens = segment.tokens.min(room);
            room -= segment.tokens;
            segment.tokens > 0
        });
    }
}

/// Where sizes and prefixes come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// Drawn at random, without end.
    Mix(Mix),
    /// A trace, played once.
    Trace(Arc<Trace>),
}

/// When requests arrive. Rates are in requests a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    Poisson(f64),
    Even(f64),
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub source: Source,
    /// Without these a trace keeps its recorded times, and a mix, which has none, is empty.
    pub arrivals: Option<Arrivals>,
    /// Decides every draw and all unique content. System prompts are the same under every seed.
    pub seed: u64,
    /// Longer prompts lose their end.
    pub max_prompt_tokens: u32,
}

impl Workload {
    /// The most that a request to the reference fleet holds.
    pub const MAX_PROMPT_TOKENS: u32 = 36_000;

    pub fn new(source: Source, arrivals: Arrivals, seed: u64) -> Self {
        Self { source, arrivals: Some(arrivals), seed, max_prompt_tokens: Self::MAX_PROMPT_TOKENS }
    }

    /// The requests in order of arrival, the same on every call.
    pub fn requests(&self) -> impl Iterator<Item = Request> + Send + use<> {
        let seed = self.seed;
        let room = self.max_prompt_tokens;
        let times = self.arrivals.map(|arrivals| arrivals.times(seed));
        let requests: Box<dyn Iterator<Item = Request> + Send> = match (self.source.clone(), times) {
            (Source::Mix(mix), times) => Box::new(mix.requests(times.into_iter().flatten(), seed, room)),
            (Source::Trace(trace), None) => Box::new(trace.requests(seed)),
            (Source::Trace(trace), Some(times)) => {
                Box::new(trace.requests(seed).zip(times).map(|(request, at)| Request { at, ..request }))
            }
        };
        requests.map(move |mut request| {
            request.cut_prompt(room);
            request
        })
    }
}

impl Arrivals {
    /// Ends at once for a rate of zero or less.
    fn times(self, seed: u64) -> impl Iterator<Item = Duration> + Send {
        // Its own generator, so that a change of rate or spacing leaves the sizes as they were.
        let mut rng = Rng::with_seed(random::scramble(!seed));
        let mut seconds = 0.0;
        (0u64..).map_while(move |index| {
            seconds = match self {
                Self::Poisson(rate) => seconds + random::exponential(&mut rng) / rate,
                Self::Even(rate) => (index as f64 + 0.5) / rate,
            };
            Duration::try_from_secs_f64(seconds).ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(arrivals: Arrivals, seed: u64) -> Workload {
        Workload::new(Source::Mix(Mix::shared()), arrivals, seed)
    }

    #[test]
    fn the_seed_decides_everything() {
        let draw = |seed| shared(Arrivals::Poisson(10.0), seed).requests().take(50).collect::<Vec<_>>();
        assert_eq!(draw(1), draw(1));
        assert_ne!(draw(1), draw(2));
    }

    #[test]
    fn arrivals_keep_their_rate_and_spacing() {
        let share_of_long_gaps = |arrivals| {
            let times: Vec<f64> = shared(arrivals, 1).requests().take(10_000).map(|r| r.at.as_secs_f64()).collect();
            assert!((times[9_999] - 100.0).abs() < 3.0);
            times.windows(2).filter(|pair| pair[1] - pair[0] > 0.02).count() as f64 / 1e4
        };
        assert_eq!(share_of_long_gaps(Arrivals::Even(100.0)), 0.0);
        assert!((share_of_long_gaps(Arrivals::Poisson(100.0)) - (-2f64).exp()).abs() < 0.01);
    }

    #[test]
    fn a_rate_that_is_not_positive_sends_nothing() {
        for rate in [0.0, -1.0, f64::NAN] {
            assert_eq!(shared(Arrivals::Poisson(rate), 1).requests().next(), None);
            assert_eq!(shared(Arrivals::Even(rate), 1).requests().next(), None);
        }
    }

    #[test]
    fn a_cut_prompt_is_a_prefix_of_the_whole() {
        let whole = shared(Arrivals::Even(1.0), 1);
        let cut = Workload { max_prompt_tokens: 1_000, ..whole.clone() };
        let ids = |workload: &Workload| workload.requests().next().unwrap().token_ids().collect::<Vec<_>>();
        assert_eq!(ids(&cut), ids(&whole)[..1_000]);
    }
}
