//! The sessions of a pool on all its gateways, and where each one's history lies.
//!
//! The names of the fields here, and in the types that they hold, are a format between releases.

use std::collections::BTreeMap;
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::session::{Session, State};
use super::stack::stack;
use super::turn::{Stage, Turn};
use crate::Time;
use crate::candidate::Candidate;
use crate::engine::{EngineKey, Role};
use crate::request::{Recall, TenantId};

/// About 4 MB, with histories of 100,000 tokens. A survey makes room once three quarters are taken.
const MAX_SESSIONS: usize = 8_192;
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(1_800);
/// The share of an engine's time for prefills that push other sessions out, and the wait that would add all of it.
/// Simulated at twice the sessions that fit: 520 tokens/s, and about 230 if every turn is let in.
const LEAST_SWAP_SHARE: f64 = 0.18;
const WAIT_FOR_ALL_TIME: Duration = Duration::from_secs(900);
/// Sessions grow, and do not spread evenly, so they can use only this much of the caches.
const USABLE_SHARE: f64 = 0.9;

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Table {
    sessions: BTreeMap<SessionId, Session>,
    caches: BTreeMap<EngineKey, Cache>,
    last_number: u64,
    counts: SessionCounts,
    /// By each session's last mark, and by its name. A survey makes it anew.
    #[serde(skip)]
    index: AHashMap<(TenantId, u64), SessionId>,
    #[serde(skip)]
    surveyed_at: Option<Time>,
}

type SessionId = u64;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct SessionCounts {
    pub resident: usize,
    pub waiting: usize,
    /// How many engines it takes to keep all of them cached.
    #[serde(skip)]
    pub(crate) engines_needed: f64,
}

impl Table {
    pub fn counts(&self) -> SessionCounts {
        self.counts
    }

    pub fn cache(&self, candidate: &Candidate) -> Option<&Cache> {
        self.caches.get(&candidate.key)
    }

    pub(super) fn shielded_priority(&self) -> Option<i32> {
        self.caches.values().filter_map(Cache::shielded_priority).max()
    }

    pub fn recall(&self, turn: &Turn) -> Recall {
        let Some(session) = self.find(turn).map(|id| &self.sessions[&id]) else { return Recall::default() };
        let Some(reach) = session.home.and_then(|home| Some(&self.caches.get(&home)?.reach)) else {
            return Recall::default();
        };
        let lost_tokens = session.position.lost_by(reach.tokens());
        if !session.is_continued_by(turn) {
            let is_resident = session.is_growing() && session.is_expected() && lost_tokens == 0;
            // Only a history that has shrunk much does, so that a name cannot keep the place for ever.
            let keeps_place = is_resident && turn.tokens <= session.tokens / 2;
            return Recall { keeps_place, ..Recall::default() };
        }
        let history_tokens = session.tokens.min(turn.tokens.saturating_sub(1));
        let kept_tokens = u64::from(history_tokens).saturating_sub(lost_tokens);
        Recall {
            home: session.home,
            kept_tokens,
            loaded_tokens: (session.position.lost_by(reach.gpu_tokens) - lost_tokens).min(kept_tokens),
            load_seconds: reach.load_seconds,
            keeps_place: false,
            history_tokens,
            idle: session.idle,
        }
    }

    /// Whether no gateway holds a turn of a higher tier, or an earlier one of the same tenant.
    pub fn is_next(&self, turn: &Turn) -> bool {
        let Some(own) = self.find(turn).and_then(|id| self.sessions[&id].held_number()) else { return true };
        !self.sessions.values().any(|other| {
            let Some(number) = other.held_number() else { return false };
            other.priority > turn.priority || (other.tenant == turn.tenant && number < own)
        })
    }

    /// By its prefix first, since a client may give one name to several conversations at once.
    fn find(&self, turn: &Turn) -> Option<SessionId> {
        let under = |key: u64| {
            let id = *self.index.get(&(turn.tenant, key))?;
            Some((id, self.sessions.get(&id)?))
        };
        let mut by_marks = turn.marks.iter().rev().filter_map(|&mark| under(mark));
        let by_prefix = by_marks.find(|(_, session)| session.is_continued_by(turn));
        let by_name = || under(turn.name?).filter(|(_, session)| !session.is_running());
        by_prefix.or_else(by_name).map(|(id, _)| id)
    }

    pub(super) fn handle_turn(&mut self, turn: Turn, cold_tokens: u64) {
        if !turn.is_sound() {
            return;
        }
        self.last_number += 1;
        let number = self.last_number;
        let Some(id) = self.find(&turn).or_else(|| self.add(&turn)) else { return };
        let session = self.sessions.get_mut(&id).expect("it was just found");
        match turn.stage {
            // A second request with this history must not send the first to the back.
            Stage::Held if session.is_held() => {}
            Stage::Held => session.state = State::Held { waited: Duration::ZERO, number },
            Stage::Left if session.is_held() => session.state = State::Idle,
            Stage::Left => {}
            Stage::Sent { engine, uncached_tokens, prefill_seconds, cold_seconds } => {
                session.handle_sent(turn, engine, number);
                self.index.extend(session.keys().map(|key| (key, id)));
                let Some(cache) = self.caches.get_mut(&engine) else { return };
                cache.note_turn(cold_seconds.into());
                if u64::from(uncached_tokens) > cold_tokens {
                    cache.note_cold_prefill(uncached_tokens.into(), prefill_seconds.into());
                }
            }
            Stage::Ended(outcome) => {
                let State::Running { returned_from } = session.state else { return };
                session.handle_end(number);
                if let Some(cache) = session.home.and_then(|home| self.caches.get_mut(&home)) {
                    cache.learn(outcome, returned_from.filter(|(position, _)| position.own_tokens > cold_tokens));
                }
            }
        }
    }

    fn add(&mut self, turn: &Turn) -> Option<SessionId> {
        let is_start = matches!(turn.stage, Stage::Held | Stage::Sent { .. });
        if !is_start || self.sessions.len() >= MAX_SESSIONS {
            return None;
        }
        let id = self.last_number;
        let session = Session::new(turn.clone(), id);
        self.index.extend(session.keys().map(|key| (key, id)));
        self.sessions.insert(id, session);
        Some(id)
    }

    /// Works out anew what each cache holds, if that is due. Says whether it was.
    pub(super) fn survey(&mut self, candidates: &mut [&mut Candidate], unit_tokens: u64, now: Time) -> bool {
        if self.surveyed_at.is_some_and(|at| now < at + SURVEY_INTERVAL) {
            return false;
        }
        let elapsed = now - self.surveyed_at.replace(now).unwrap_or(now);
        self.forget(elapsed);
        let mut by_home = BTreeMap::<_, Vec<&mut Session>>::new();
        let mut held = Vec::new();
        for session in self.sessions.values_mut() {
            if session.is_held() {
                held.push(session.marks.clone());
            }
            by_home.entry(session.home).or_default().push(session);
        }
        let mut caches = BTreeMap::new();
        for candidate in candidates.iter_mut() {
            candidate.is_crowded = false;
            candidate.filled_by = None;
            let Some(capacity) = candidate.capacity.filter(|_| candidate.role == Role::Decode) else { continue };
            let mut cache = self.caches.remove(&candidate.key).unwrap_or_default();
            cache.reach.gpu_tokens = capacity.kv_tokens;
            cache.reach.offloaded_tokens = candidate.prefixes.offloaded_tokens();
            cache.running_tokens = candidate.engine.ledger.total_load().kv_tokens;
            let sessions = by_home.remove(&Some(candidate.key)).unwrap_or_default();
            cache.working_set = stack(sessions, &candidate.prefixes, &cache.reach, unit_tokens, self.last_number);
            candidate.is_crowded = cache.is_crowded();
            candidate.filled_by = cache.filled_by();
            caches.insert(candidate.key, cache);
        }
        self.caches = caches;
        let held_tokens = held.iter().flatten().collect::<AHashSet<_>>().len() as u64 * unit_tokens;
        self.pace_swaps(elapsed);
        self.count(held.len(), held_tokens);
        true
    }

    fn forget(&mut self, elapsed: Duration) {
        self.sessions.retain(|_, session| {
            session.age(elapsed);
            let is_abandoned = session.home.is_none() && !session.is_held();
            session.idle < FORGOTTEN_AFTER && !is_abandoned
        });
        if self.sessions.len() > MAX_SESSIONS * 3 / 4 {
            self.make_room();
        }
        self.index.clear();
        for (&id, session) in &self.sessions {
            self.index.extend(session.keys().map(|key| (key, id)));
        }
    }

    /// The tenant that has the most loses the older half of them, so that none can push out another's.
    fn make_room(&mut self) {
        let mut by_tenant = BTreeMap::<TenantId, Vec<(u64, SessionId)>>::new();
        for (&id, session) in &self.sessions {
            by_tenant.entry(session.tenant).or_default().push((session.used_number, id));
        }
        let mut most = by_tenant.into_values().max_by_key(Vec::len).unwrap_or_default();
        most.sort_unstable();
        for (_, id) in &most[..most.len().div_ceil(2)] {
            self.sessions.remove(id);
        }
    }

    /// The longer turns wait, the more of the engines' time goes to letting them in.
    fn pace_swaps(&mut self, elapsed: Duration) {
        let longest_wait = self.sessions.values().map(Session::waited).max().unwrap_or_default();
        let share = LEAST_SWAP_SHARE + longest_wait.div_duration_f64(WAIT_FOR_ALL_TIME);
        for cache in self.caches.values_mut() {
            cache.handle_time(share, elapsed);
        }
    }

    fn count(&mut self, waiting: usize, held_tokens: u64) {
        let sum = |figure: fn(&Cache) -> u64| self.caches.values().map(figure).sum::<u64>();
        let tokens = sum(|cache| cache.working_set.tokens) + held_tokens;
        let usable_tokens = USABLE_SHARE * sum(|cache| cache.reach.tokens()) as f64;
        self.counts = SessionCounts {
            resident: sum(|cache| cache.working_set.sessions as u64) as usize,
            waiting,
            engines_needed: self.caches.len() as f64 * tokens as f64 / usable_tokens.max(1.0),
        };
    }
}
