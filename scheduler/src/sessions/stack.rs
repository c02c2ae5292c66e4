//! Puts one engine's sessions in the order in which it would keep them, and gives each its position.
//!
//! The prefix map counts all that has been sent there since a history was released, chats too. But an engine ages a
//! prompt from the end of its answer, and the map from its start. So the turns that were under way count as well.

use std::cmp::Reverse;

use ahash::AHashSet;

use super::cache::WorkingSet;
use super::reach::{Position, Reach};
use super::session::{Release, Session};
use crate::prefix::PrefixMap;

/// Deeper than this, a history's position is only the sum of those above it.
const MAX_COMPARED: usize = 256;

/// `number` is the table's last.
pub(super) fn stack(
    mut sessions: Vec<&mut Session>,
    prefixes: &PrefixMap,
    reach: &Reach,
    unit_tokens: u64,
    number: u64,
) -> WorkingSet {
    let mut working_set = WorkingSet::default();
    if sessions.is_empty() {
        return working_set;
    }
    sessions.sort_unstable_by_key(|session| Reverse((session.is_running(), session.used_number)));
    let ages = prefixes.ages();
    let mut marks_above = AHashSet::new();
    let mut tokens_above = 0;
    let mut turns_above = Vec::<(u64, u64)>::new();
    for session in sessions {
        let shared_marks = session.marks.iter().filter(|&&mark| !marks_above.insert(mark)).count() as u64;
        let own_tokens = u64::from(session.tokens).saturating_sub(shared_marks * unit_tokens);
        let mut depth = tokens_above;
        if !session.is_running() {
            let released = *session.released.get_or_insert(Release { epoch: ages.current_epoch, number });
            let under_way = turns_above.iter().filter(|(sent_number, _)| *sent_number <= released.number);
            depth = depth.max(ages.tokens_after(released.epoch) + under_way.map(|(_, tokens)| tokens).sum::<u64>());
        }
        session.position = Position { depth, own_tokens };
        tokens_above += own_tokens;
        if turns_above.len() < MAX_COMPARED {
            turns_above.push((session.sent_number, own_tokens));
        }
        add(&mut working_set, session, reach);
    }
    working_set
}

fn add(working_set: &mut WorkingSet, session: &Session, reach: &Reach) {
    let Position { depth, own_tokens } = session.position;
    if session.position.lost_by(reach.tokens()) > 0 {
        working_set.survival.get_or_insert(session.idle.as_secs_f64());
    }
    if !session.is_expected() {
        return;
    }
    working_set.depth = working_set.depth.max(depth + own_tokens);
    if session.is_growing() {
        working_set.sessions += 1;
        working_set.tokens += own_tokens;
        working_set.highest_priority = working_set.highest_priority.max(Some(session.priority));
    }
}
