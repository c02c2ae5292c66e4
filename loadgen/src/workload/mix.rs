//! Synthetic traffic: a system prompt that others share, then a question that nobody else asks.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

use super::{Request, Role, Segment};
use crate::random;

const LARGE_QUESTION_TOKENS: RangeInclusive<u32> = 8_000..=32_000;
const TOOL_TOKENS: u32 = 200;
/// An earlier question or tool result, and the answer to it.
const HISTORY: [(Role, u32); 2] = [(Role::User, 1_000), (Role::Assistant, 135)];
/// What an agent is taken to wait for each token of an answer, since the load does not follow the replies.
const AGENT_TPOT: f64 = 0.03;

/// A number of tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Exactly(u32),
    /// Log-normal with this mean, cut off at ten times that.
    Around(u32),
}

/// How requests spread over the system prompts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Popularity {
    Even,
    /// The index is the count × uniform².
    Skewed,
    /// Half of the traffic has the first prompt, and the rest is skewed.
    Hot,
}

/// The time from one turn of a conversation to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    Exactly(Duration),
    /// The answer's own time, then a tool's. Most tools are quick and a few take long; this is their mean.
    Tool(Duration),
}

/// Whom requests belong to. Owners divide the system prompts among themselves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owners {
    One,
    /// Tenant 0 sends `flood` times as much as each of the others.
    Tenants {
        count: u32,
        flood: f64,
    },
    /// Adapters are popular by Zipf's law.
    Adapters {
        count: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mix {
    pub system_prompts: u32,
    pub system_tokens: u32,
    /// With each system prompt come this many tools and earlier messages, always the same.
    pub tools: u32,
    pub history: u32,
    pub popularity: Popularity,
    pub question: Size,
    pub output: Size,
    /// The share of questions that have 8,000 to 32,000 tokens instead.
    pub large_share: f64,
    /// The mean number of turns in a conversation.
    pub turns: f64,
    pub pause: Pause,
    pub owners: Owners,
}

impl Mix {
    /// Many applications, a few of them popular, and now and then a long document.
    pub fn shared() -> Self {
        Self {
            system_prompts: 600,
            system_tokens: 1_500,
            tools: 0,
            history: 0,
            popularity: Popularity::Skewed,
            question: Size::Around(220),
            output: Size::Around(300),
            large_share: 0.005,
            turns: 1.0,
            pause: Pause::Exactly(Duration::from_secs(10)),
            owners: Owners::One,
        }
    }

    pub fn hot() -> Self {
        Self { popularity: Popularity::Hot, ..Self::shared() }
    }

    pub fn chat() -> Self {
        Self { turns: 4.0, large_share: 0.0, ..Self::shared() }
    }

    /// The means of 243 recorded sessions of Claude Code, with their pauses cut at a minute.
    pub fn agent() -> Self {
        Self {
            system_prompts: 1,
            system_tokens: 12_500,
            question: Size::Around(1_200),
            output: Size::Around(430),
            turns: 80.0,
            pause: Pause::Tool(Duration::from_secs(21)),
            ..Self::short_agent()
        }
    }

    /// A few long sets of instructions and tools, and a history that each tool's result adds to.
    pub fn short_agent() -> Self {
        Self {
            system_prompts: 8,
            system_tokens: 10_000,
            question: Size::Around(800),
            output: Size::Around(200),
            large_share: 0.0,
            turns: 30.0,
            pause: Pause::Tool(Duration::from_secs(4)),
            ..Self::shared()
        }
    }

    /// One turn of an agent, for measuring overhead: 30,000 tokens with 20 tools, of which the last 300 are new.
    pub fn agent_turn() -> Self {
        Self { system_prompts: 16, system_tokens: 3_000, tools: 20, history: 40, ..Self::fixed(1_800, 300) }
    }

    pub fn tenants(count: u32, flood: f64) -> Self {
        Self { owners: Owners::Tenants { count, flood }, ..Self::shared() }
    }

    pub fn adapters(count: u32) -> Self {
        Self { owners: Owners::Adapters { count }, ..Self::shared() }
    }

    /// Requests of one size, for measuring overhead. Five sixths of a prompt is one of 200 system prompts.
    pub fn fixed(prompt_tokens: u32, output_tokens: u32) -> Self {
        let question_tokens = prompt_tokens.div_ceil(6);
        Self {
            system_prompts: 200,
            system_tokens: prompt_tokens - question_tokens,
            popularity: Popularity::Even,
            question: Size::Exactly(question_tokens),
            output: Size::Exactly(output_tokens),
            large_share: 0.0,
            ..Self::shared()
        }
    }

    /// One request for each of `times`. A conversation ends when it outgrows `max_prompt_tokens`.
    pub(super) fn requests(
        self,
        times: impl Iterator<Item = Duration>,
        seed: u64,
        max_prompt_tokens: u32,
    ) -> impl Iterator<Item = Request> {
        let mut draws = Draws { mix: self, rng: Rng::with_seed(seed), seed, serial: 0 };
        // Holds the requests of about one pause, in the order that they fall due.
        let mut next_turns: VecDeque<Request> = VecDeque::new();
        times.map(move |at| {
            // A turn that is due takes the next arrival, so conversations leave the rate as it is.
            let due = next_turns.pop_front_if(|turn| turn.at <= at);
            let request = Request { at, ..due.unwrap_or_else(|| draws.first_turn()) };
            if draws.rng.f64() * self.turns > 1.0 {
                let turn = draws.turn_after(&request);
                if turn.prompt_tokens() <= max_prompt_tokens {
                    next_turns.insert(next_turns.partition_point(|other| other.at <= turn.at), turn);
                }
            }
            request
        })
    }
}

struct Draws {
    mix: Mix,
    rng: Rng,
    seed: u64,
    serial: u64,
}

impl Draws {
    fn first_turn(&mut self) -> Request {
        let (tenant, adapter, owners) = match self.mix.owners {
            Owners::One => (0, None, 1),
            Owners::Tenants { count, flood } => {
                let past_the_flood = self.rng.f64() * (f64::from(count) - 1.0 + flood) - flood;
                (past_the_flood.ceil() as u32, None, count)
            }
            Owners::Adapters { count } => (0, Some(random::zipf(&mut self.rng, count as usize) as u32), count),
        };
        let prompts_each = (self.mix.system_prompts / owners.max(1)).max(1);
        let content = u64::from(adapter.unwrap_or(tenant)) * u64::from(prompts_each) + self.prompt_index(prompts_each);
        let system = Segment { role: Role::System, content, tokens: self.mix.system_tokens };
        let own = |place: u32, (role, tokens)| Segment {
            role,
            content: random::scramble(content << 32 | u64::from(place)),
            tokens,
        };
        let tools = (0..self.mix.tools).map(|place| own(place, (Role::Tool, TOOL_TOKENS)));
        let history = (0..self.mix.history).map(|place| own(self.mix.tools + place, HISTORY[place as usize % 2]));
        let mut prompt = Vec::from_iter(tools.chain([system]).chain(history));
        prompt.push(self.question());
        Request { at: Duration::ZERO, prompt, output: self.output(), tenant, adapter }
    }

    fn turn_after(&mut self, earlier: &Request) -> Request {
        let prompt = [&earlier.prompt[..], &[earlier.output, self.question()]].concat();
        let pause = match self.mix.pause {
            Pause::Exactly(pause) => pause,
            Pause::Tool(mean) => {
                let answer = Duration::from_secs_f64(AGENT_TPOT * f64::from(earlier.output.tokens));
                answer + mean.mul_f64(random::log_normal(&mut self.rng, 1.2))
            }
        };
        Request { at: earlier.at.saturating_add(pause), prompt, output: self.output(), ..*earlier }
    }

    fn prompt_index(&mut self, count: u32) -> u64 {
        let fraction = match self.mix.popularity {
            Popularity::Even => self.rng.f64(),
            Popularity::Hot if self.rng.bool() => 0.0,
            Popularity::Hot | Popularity::Skewed => self.rng.f64().powi(2),
        };
        (fraction * f64::from(count)) as u64
    }

    fn question(&mut self) -> Segment {
        let large = self.rng.f64() < self.mix.large_share;
        let size = if large { Size::Exactly(self.rng.u32(LARGE_QUESTION_TOKENS)) } else { self.mix.question };
        self.unique(Role::User, size)
    }

    fn output(&mut self) -> Segment {
        self.unique(Role::Assistant, self.mix.output)
    }

    fn unique(&mut self, role: Role, size: Size) -> Segment {
        let tokens = match size {
            Size::Exactly(tokens) => tokens,
            Size::Around(mean) => (f64::from(mean) * random::log_normal(&mut self.rng, 0.7).min(10.0)).round() as u32,
        };
        self.serial += 1;
        Segment { role, content: random::unique_content(self.seed, self.serial), tokens: tokens.max(1) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::super::{Arrivals, Source, Workload};
    use super::*;

    fn draw(mix: Mix) -> Vec<Request> {
        Workload::new(Source::Mix(mix), Arrivals::Poisson(20.0), 7).requests().take(20_000).collect()
    }

    #[track_caller]
    fn assert_mean(requests: &[Request], expected: f64, tolerance: f64, figure: impl Fn(&Request) -> u32) {
        let mean = requests.iter().map(|request| f64::from(figure(request))).sum::<f64>() / requests.len() as f64;
        assert!((mean / expected - 1.0).abs() < tolerance, "the mean is {mean}, not {expected}");
    }

    #[test]
    fn shared_has_its_sizes_and_its_skew() {
        let mut requests = draw(Mix::shared());
        assert_mean(&requests, 300.0, 0.02, |r| r.output.tokens);
        assert_mean(&requests, 0.5, 0.03, |r| (r.prompt[0].content < 150).into());
        assert_mean(&requests, 0.005, 0.3, |r| (r.prompt[1].tokens >= 8_000).into());
        requests.retain(|r| r.prompt[1].tokens < 8_000);
        assert_mean(&requests, 1_720.0, 0.005, Request::prompt_tokens);
    }

    #[test]
    fn hot_puts_half_of_the_traffic_on_one_prompt() {
        assert_mean(&draw(Mix::hot()), 0.52, 0.03, |r| (r.prompt[0].content == 0).into());
    }

    #[test]
    fn fixed_prompts_share_their_start_and_never_their_end() {
        let requests = draw(Mix::fixed(1_800, 5));
        assert!(requests.iter().all(|r| (r.prompt[0].tokens, r.prompt[1].tokens, r.output.tokens) == (1_500, 300, 5)));
        let distinct = |part: usize| requests.iter().map(|r| r.prompt[part].content).collect::<HashSet<_>>().len();
        assert_eq!((distinct(0), distinct(1)), (200, requests.len()));
    }

    #[test]
    fn a_turn_repeats_the_conversation_ten_seconds_later() {
        let requests = draw(Mix::chat());
        assert_mean(&requests, 0.25, 0.05, |r| (r.prompt.len() == 2).into());
        let by_output: HashMap<u64, &Request> = requests.iter().map(|r| (r.output.content, r)).collect();
        for turn in requests.iter().filter(|r| r.prompt.len() > 2) {
            let (history, latest) = turn.prompt.split_at(turn.prompt.len() - 2);
            let earlier = by_output[&latest[0].content];
            assert_eq!((history, latest[0]), (&earlier.prompt[..], earlier.output));
            assert!((10..15).contains(&(turn.at - earlier.at).as_secs()));
        }
    }

    #[test]
    fn an_agents_history_grows_over_many_turns_with_uneven_pauses() {
        let requests = draw(Mix::short_agent());
        assert_mean(&requests, 20_000.0, 0.1, Request::prompt_tokens);
        let by_output: HashMap<u64, &Request> = requests.iter().map(|r| (r.output.content, r)).collect();
        let pause = |turn: &Request| Some(turn.at - by_output.get(&turn.prompt[turn.prompt.len() - 2].content)?.at);
        let mut pauses: Vec<_> = requests.iter().filter_map(pause).collect();
        pauses.sort();
        let [short, long] = [5, 99].map(|percent| pauses[pauses.len() * percent / 100].as_secs());
        assert!(pauses.len() > 18_000 && short < 4 && long > 30, "{} {short} {long}", pauses.len());
    }

    #[test]
    fn one_tenant_floods_and_each_has_its_own_prompts() {
        let requests = draw(Mix::tenants(11, 10.0));
        assert_mean(&requests, 0.5, 0.03, |r| (r.tenant == 0).into());
        assert_mean(&requests, 0.05, 0.1, |r| (r.tenant == 10).into());
        assert!(requests.iter().all(|r| r.tenant < 11 && r.prompt[0].content / 54 == u64::from(r.tenant)));
    }

    #[test]
    fn every_adapter_is_used_and_the_first_most() {
        let requests = draw(Mix::adapters(60));
        assert_eq!(requests.iter().filter_map(|r| r.adapter).collect::<HashSet<_>>(), (0..60).collect());
        assert_mean(&requests, 0.17, 0.06, |r| (r.adapter == Some(0)).into());
    }
}
