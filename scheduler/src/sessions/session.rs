//! One session, as the table keeps it. *Numbers* are the table's, and rise with each report.

use std::cmp::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::reach::Position;
use super::turn::Turn;
use crate::blocks::BlockHash;
use crate::engine::EngineKey;
use crate::request::TenantId;

/// A session that has been idle for longer is no longer expected back. Four in five recorded pauses are shorter.
const LEASE: Duration = Duration::from_secs(70);
/// Each turn of a session is its longest so far. Questions about one document have the same marks too, and by chance
/// one may be the longest, but seldom this many in a row. Holding others back for those would only leave engines idle.
const TELLING_GROWTHS: u8 = 2;
/// A gateway that has died reports no end of a wait or a turn, so those end after this long too.
const LONGEST_STATE: Duration = Duration::from_secs(600);

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Session {
    pub tenant: TenantId,
    name: Option<u64>,
    pub priority: i32,
    /// Of the last turn that was sent, or else of the first.
    pub tokens: u32,
    pub marks: Vec<BlockHash>,
    pub home: Option<EngineKey>,
    pub state: State,
    /// The most tokens of any turn with this history.
    longest: u32,
    /// Rises with each turn that is the longest so far, and falls with each that is shorter.
    growths: u8,
    pub sent_number: u64,
    /// Of the last turn's start or end.
    pub used_number: u64,
    pub idle: Duration,
    /// Set by the first survey that finds it at rest.
    pub released: Option<Release>,
    /// As of the last survey.
    pub position: Position,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum State {
    Idle,
    Held {
        waited: Duration,
        number: u64,
    },
    Running {
        /// Where its history lay and how long that was, if it went back home.
        returned_from: Option<(Position, u32)>,
    },
}

/// The moment from which a history ages, by its home's prefix map and by the table.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Release {
    pub epoch: u32,
    pub number: u64,
}

impl Session {
    pub fn new(turn: Turn, number: u64) -> Self {
        Self {
            tenant: turn.tenant,
            name: turn.name,
            priority: turn.priority,
            tokens: turn.tokens,
            marks: turn.marks,
            home: None,
            state: State::Idle,
            longest: turn.tokens,
            growths: 0,
            sent_number: number,
            used_number: number,
            idle: Duration::ZERO,
            released: None,
            position: Position::default(),
        }
    }

    pub fn handle_sent(&mut self, turn: Turn, engine: EngineKey, number: u64) {
        let is_return = self.home.is_some() && self.is_continued_by(&turn);
        let is_back_home = is_return && self.home == Some(engine);
        let state = State::Running { returned_from: is_back_home.then_some((self.position, self.tokens)) };
        let mut next = Self { home: Some(engine), state, ..Self::new(turn, number) };
        if is_return {
            next.longest = next.tokens.max(self.longest);
            next.growths = match next.tokens.cmp(&self.longest) {
                Ordering::Greater => self.growths.saturating_add(1).min(2 * TELLING_GROWTHS),
                // A retry.
                Ordering::Equal => self.growths,
                Ordering::Less => self.growths.saturating_sub(1),
            };
        }
        *self = next;
    }

    /// Whether it is a conversation that goes on. Most long prompts are not.
    pub fn is_growing(&self) -> bool {
        self.growths >= TELLING_GROWTHS
    }

    pub fn handle_end(&mut self, number: u64) {
        self.state = State::Idle;
        self.used_number = number;
        self.idle = Duration::ZERO;
    }

    pub fn age(&mut self, elapsed: Duration) {
        self.idle += elapsed;
        let lasted = match &mut self.state {
            State::Idle => return,
            State::Held { waited, .. } => {
                *waited += elapsed;
                *waited
            }
            State::Running { .. } => self.idle,
        };
        if lasted > LONGEST_STATE {
            self.state = State::Idle;
        }
    }

    pub fn is_expected(&self) -> bool {
        match self.state {
            State::Idle => self.idle < LEASE,
            State::Held { .. } => false,
            State::Running { .. } => true,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn is_held(&self) -> bool {
        self.held_number().is_some()
    }

    pub fn held_number(&self) -> Option<u64> {
        if let State::Held { number, .. } = self.state { Some(number) } else { None }
    }

    pub fn waited(&self) -> Duration {
        if let State::Held { waited, .. } = self.state { waited } else { Duration::ZERO }
    }

    pub fn is_continued_by(&self, turn: &Turn) -> bool {
        turn.marks.starts_with(&self.marks)
    }

    /// Its last mark and its name.
    pub fn keys(&self) -> impl Iterator<Item = (TenantId, u64)> {
        self.marks.last().copied().into_iter().chain(self.name).map(|key| (self.tenant, key))
    }
}
