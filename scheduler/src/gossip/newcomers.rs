//! How a gateway that has just started learns what each engine has cached: it asks an older one for its maps.

use std::collections::VecDeque;
use std::time::Duration;

use super::bulletin::{Answer, Bulletin, SenderId};
use super::{Engines, MAX_GROUPS};
use crate::Time;
use crate::engine::EngineKey;

/// A question that has had no answer for this long is asked again.
const PATIENCE: Duration = Duration::from_millis(500);
/// The most engines in one question.
const MAX_ASKED: usize = 64;
/// Further questions are dropped, and will be asked again.
const MAX_OWED: usize = 1024;

#[derive(Default)]
pub(super) struct Histories {
    next_question: Time,
    owed: VecDeque<(SenderId, EngineKey)>,
}

impl Histories {
    pub fn ask(
        &mut self,
        oldest: Option<SenderId>,
        engines: &Engines,
        now: Time,
    ) -> Option<(SenderId, Vec<EngineKey>)> {
        let oldest = oldest?;
        if now < self.next_question {
            return None;
        }
        self.next_question = now + PATIENCE;
        let mut wanted = Vec::new();
        for (&key, engine) in engines {
            if !engine.has_history && engine.prefixes.is_new() && engine.load_of(oldest).is_some() {
                wanted.push(key);
            }
        }
        wanted.sort_unstable();
        wanted.truncate(MAX_ASKED);
        (!wanted.is_empty()).then_some((oldest, wanted))
    }

    pub fn owes(&self) -> bool {
        !self.owed.is_empty()
    }

    pub fn answer(&mut self, engines: &Engines) -> Vec<Answer> {
        let mut answers = Vec::new();
        let mut groups = 0;
        while groups < MAX_GROUPS
            && let Some((to, key)) = self.owed.pop_front()
        {
            let Some(engine) = engines.get(&key) else { continue };
            let history = engine.prefixes.history();
            groups += history.iter().map(|batch| batch.groups.len()).sum::<usize>();
            answers.push(Answer { to, engine: key, history });
        }
        answers
    }

    pub fn handle_bulletin(&mut self, own_id: SenderId, bulletin: &Bulletin, engines: &mut Engines) {
        if let Some((asked, keys)) = &bulletin.question
            && *asked == own_id
        {
            for &key in keys.iter().take(MAX_ASKED) {
                if self.owed.len() < MAX_OWED && !self.owed.contains(&(bulletin.sender, key)) {
                    self.owed.push_back((bulletin.sender, key));
                }
            }
        }
        for answer in bulletin.answers.iter().filter(|answer| answer.to == own_id) {
            if let Some(engine) = engines.get_mut(&answer.engine)
                && !engine.has_history
            {
                engine.has_history = true;
                for batch in &answer.history {
                    engine.prefixes.insert_batch(batch);
                }
            }
        }
    }
}
