//! Coding agents in a closed loop: each sends its next turn only after the last has been answered.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::recording::{Recording, Turn};
use super::{Request, Role, Segment};
use crate::random;

/// Sessions' tools differ only in how many of these they have.
const TOOL_TOKENS: u32 = 512;
/// History that is new all at once, as after a compaction, comes in exchanges of at most this size.
const EXCHANGE_TOKENS: u32 = 2_048;
const SYNTHETIC_SESSIONS: u64 = 200;

#[derive(Clone, Debug)]
pub struct Agents {
    /// At least one.
    pub recordings: Arc<[Recording]>,
    pub count: u32,
    /// Longer pauses are cut to this.
    pub max_pause: Duration,
    pub seed: u64,
}

/// Works through one session after another, without end.
pub struct Agent {
    agents: Agents,
    rng: Rng,
    recording: usize,
    next_turn: usize,
    session: u64,
    prompt: Vec<Segment>,
}

pub struct AgentTurn {
    /// Since the last answer, or since the start of the run.
    pub pause: Duration,
    /// What the agent would call its session in a header.
    pub session: u64,
    /// Its time is left at zero.
    pub request: Request,
}

impl Agents {
    pub const USUAL_MAX_PAUSE: Duration = Duration::from_secs(60);
    /// As in the SDKs that coding agents use.
    pub const MAX_RETRIES: u32 = 10;

    pub fn synthetic_recordings() -> Vec<Recording> {
        (0..SYNTHETIC_SESSIONS).map(Recording::synthetic).collect()
    }

    /// The pause before a retry, where the server names none.
    pub fn backoff(retries: u32) -> Duration {
        Duration::from_millis(500 << retries.min(4))
    }

    /// Each is somewhere in the course of a session, as on a fleet that has run for long.
    pub fn start(&self) -> impl Iterator<Item = Agent> {
        let all_turns: usize = self.recordings.iter().map(|recording| recording.turns.len()).sum();
        (0..self.count).map(move |number| {
            let mut rng = Rng::with_seed(random::unique_content(self.seed, number.into()));
            let mut next_turn = rng.usize(..all_turns);
            let mut recording = 0;
            while next_turn >= self.recordings[recording].turns.len() {
                next_turn -= self.recordings[recording].turns.len();
                recording += 1;
            }
            let session = rng.u64(..);
            Agent { agents: self.clone(), rng, recording, next_turn, session, prompt: Vec::new() }
        })
    }
}

impl Agent {
    pub fn next_turn(&mut self) -> AgentTurn {
        let is_first = self.prompt.is_empty();
        if self.next_turn == self.agents.recordings[self.recording].turns.len() {
            self.recording = self.rng.usize(..self.agents.recordings.len());
            self.next_turn = 0;
            self.session = self.rng.u64(..);
        }
        let recording = &self.agents.recordings[self.recording];
        let turn = recording.turns[self.next_turn];
        self.next_turn += 1;
        self.write_prompt(recording.tool_tokens, turn);
        let longest = self.agents.max_pause;
        let pause = if is_first { longest.mul_f64(self.rng.f64()) } else { turn.pause.min(longest) };
        let output = self.unique(Role::Assistant, turn.output_tokens);
        let request = Request { at: Duration::ZERO, prompt: self.prompt.clone(), output, tenant: 0, adapter: None };
        AgentTurn { pause, session: self.session, request }
    }

    fn write_prompt(&mut self, tool_tokens: u32, turn: Turn) {
        let mut tokens: u32 = self.prompt.iter().map(|segment| segment.tokens).sum();
        let must_cut = |tokens, last: &mut Segment| tokens > turn.kept_tokens || last.role == Role::Assistant;
        while let Some(last) = self.prompt.pop_if(|last| must_cut(tokens, last)) {
            tokens -= last.tokens;
        }
        let has_question = self.prompt.last().is_some_and(|last| last.role == Role::User);
        if !has_question {
            while tokens + TOOL_TOKENS <= tool_tokens.min(turn.prompt_tokens - 1) {
                self.prompt.push(Segment { role: Role::System, content: tokens.into(), tokens: TOOL_TOKENS });
                tokens += TOOL_TOKENS;
            }
        }
        while tokens < turn.prompt_tokens {
            let added = (turn.prompt_tokens - tokens).min(EXCHANGE_TOKENS);
            let follows_question = self.prompt.last().is_some_and(|last| last.role == Role::User);
            let said = if follows_question { added / 5 } else { 0 };
            for (role, tokens) in [(Role::Assistant, said), (Role::User, added - said)] {
                if tokens > 0 {
                    let segment = self.unique(role, tokens);
                    self.prompt.push(segment);
                }
            }
            tokens += added;
        }
    }

    fn unique(&mut self, role: Role, tokens: u32) -> Segment {
        Segment { role, content: random::unique_content(self.rng.u64(..), 0), tokens }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_have_their_recorded_sizes_and_sessions_share_only_their_tools() {
        let recording = Recording::synthetic(7);
        let agents = Agents { recordings: [recording.clone()].into(), count: 2, max_pause: Duration::MAX / 2, seed: 1 };
        let [mut agent, mut other] = <[Agent; 2]>::try_from(Vec::from_iter(agents.start())).ok().unwrap();
        let common = |a: &Request, b: &Request| a.token_ids().zip(b.token_ids()).take_while(|(a, b)| a == b).count();
        let mut last = agent.next_turn();
        assert_eq!(common(&last.request, &other.next_turn().request), 12_288);
        for _ in 0..20 {
            let turn = agent.next_turn();
            let recorded = recording.turns[agent.next_turn - 1];
            assert_eq!((turn.request.prompt_tokens(), turn.pause), (recorded.prompt_tokens, recorded.pause));
            assert_eq!(turn.session == last.session, agent.next_turn > 1);
            if recorded.kept_tokens > recording.tool_tokens {
                assert_eq!(common(&last.request, &turn.request), recorded.kept_tokens as usize);
            }
            last = turn;
        }
    }
}
