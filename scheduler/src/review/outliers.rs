//! Tells a sick engine from bad requests, and from a fault of the whole pool.
//!
//! A failure counts against its engine by how surprising it is, given how the same prompt, or else
//! the same tenant, fares on the other engines. Each success takes a little off. That is a cumulative
//! sum of log-likelihood ratios (Page, 1954), which rarely grows far by chance.

use std::collections::VecDeque;

use ahash::{AHashMap, AHashSet};

use crate::Time;
use crate::engine::EngineId;
use crate::feedback::AttemptTag;
use crate::request::TenantId;

/// The outcomes that are remembered for each engine of the pool, and at least as many as for four.
const OUTCOMES_PER_ENGINE: usize = 64;
/// What fails this often elsewhere says nothing of an engine.
const COMMON: f64 = 0.25;
/// No failure is more surprising than one in so many. Three such reach [`OUTLIER_SUSPICION`].
const RAREST: f64 = 1.0 / 200.0;
/// What a success takes off an engine's suspicion.
const SUCCESS: f64 = std::f64::consts::LN_2;
/// From this suspicion on, an engine is clearly failing.
const OUTLIER_SUSPICION: f64 = 10.0;
/// So that three successes clear an engine after a fault of the whole pool, however long that was.
const MAX_FAILURES: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Served,
    Failed,
    /// A failure in which the request is still waiting, or was until its client left.
    Silent,
}

/// The pool's latest outcomes at one [stage](crate::feedback::Stage).
#[derive(Default)]
pub(super) struct Outcomes {
    latest: VecDeque<(AttemptTag, Outcome)>,
    has_changed: bool,
    scores: AHashMap<EngineId, FailureScore>,
}

/// How badly one engine has lately done.
#[derive(Clone, Copy, Default)]
pub(super) struct FailureScore {
    /// The recent failures. Each success halves them.
    pub failures: u32,
    /// The cumulative sum.
    suspicion: f64,
    /// Where in the outcomes the present trouble began.
    began: usize,
    /// Where in the outcomes the engine last served.
    last_served: Option<usize>,
    /// When the first silent request of the present trouble was sent.
    silent_since: Option<Time>,
}

/// Requests that may fail for a cause that they share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Everyone,
    Tenant(TenantId),
    Prompt(u64),
}

#[derive(Clone, Copy, Default)]
struct GroupCounts {
    all: f64,
    failed: f64,
    /// The engines on which the group has failed.
    engines: usize,
}

/// For each group that has a failure: its outcomes in the pool, and on each engine.
#[derive(Default)]
struct Tallies {
    pool: AHashMap<Group, GroupCounts>,
    own: AHashMap<(Group, EngineId), GroupCounts>,
}

/// How often each group has failed on each engine so far.
#[derive(Default)]
struct Repeats(AHashMap<(Group, EngineId), f64>);

impl Outcomes {
    pub fn push(&mut self, tag: AttemptTag, outcome: Outcome) {
        self.latest.push_back((tag, outcome));
        if outcome != Outcome::Served || !self.scores.is_empty() {
            self.has_changed = true;
        }
    }

    pub fn forget(&mut self, is_void: impl Fn(&AttemptTag, Outcome) -> bool) {
        self.latest.retain(|(tag, outcome)| !is_void(tag, *outcome));
        self.has_changed = true;
    }

    pub fn score(&self, engine: EngineId) -> FailureScore {
        self.scores.get(&engine).copied().unwrap_or_default()
    }

    /// Whether `engine` is clearly failing, while one of its `peers` has since served without fault.
    pub fn is_outlier(&self, engine: EngineId, peers: &[EngineId]) -> bool {
        let score = self.score(engine);
        let does_better = |peer: FailureScore| peer.is_clean() && peer.last_served > Some(score.began);
        score.suspicion >= OUTLIER_SUSPICION && peers.iter().any(|&peer| does_better(self.score(peer)))
    }

    /// This costs nothing while nothing fails.
    pub fn update_scores(&mut self, engines: usize) {
        if self.has_changed {
            self.has_changed = false;
            self.scores.clear();
            if self.latest.iter().any(|(_, outcome)| *outcome != Outcome::Served) {
                self.score_engines(engines);
            }
        }
        let excess = self.latest.len().saturating_sub(OUTCOMES_PER_ENGINE * engines.max(4));
        self.latest.drain(..excess);
    }

    fn score_engines(&mut self, engines: usize) {
        let tallies = Tallies::of(&self.latest);
        let mut repeats = Repeats::default();
        for (position, (tag, outcome)) in self.latest.iter().enumerate() {
            let score = self.scores.entry(tag.engine).or_default();
            if *outcome == Outcome::Served {
                score.note_success(position, tag.sent);
                continue;
            }
            if score.is_clean() {
                score.began = position;
                score.silent_since = None;
            }
            if *outcome == Outcome::Silent && score.silent_since.is_none() {
                score.silent_since = Some(tag.sent);
            }
            let odds = tallies.odds(tag, &repeats);
            repeats.note(tag);
            let surprise = (COMMON / odds.max(RAREST)).ln().max(0.0);
            score.suspicion += surprise;
            // A failure that proves nothing still sends the next request elsewhere, until that has been tried too.
            let fails_anywhere = tallies.pool[&Group::Tenant(tag.tenant)].engines >= engines;
            if surprise > 0.0 || !fails_anywhere {
                score.failures = (score.failures + 1).min(MAX_FAILURES);
            }
        }
    }
}

impl FailureScore {
    fn is_clean(&self) -> bool {
        self.failures == 0 && self.suspicion == 0.0
    }

    fn note_success(&mut self, position: usize, sent: Time) {
        // An engine that takes no new work may well finish the old.
        if self.silent_since.is_some_and(|since| sent <= since) {
            return;
        }
        self.failures /= 2;
        self.suspicion = (self.suspicion - SUCCESS).max(0.0);
        self.last_served = Some(position);
    }
}

impl Tallies {
    fn of(outcomes: &VecDeque<(AttemptTag, Outcome)>) -> Self {
        let failures = outcomes.iter().filter(|(_, outcome)| *outcome != Outcome::Served);
        let failing: AHashSet<_> = failures.flat_map(|(tag, _)| groups(tag)).collect();
        let mut tallies = Self::default();
        for (tag, outcome) in outcomes {
            for group in groups(tag) {
                if failing.contains(&group) {
                    tallies.count(group, tag.engine, *outcome);
                }
            }
        }
        tallies
    }

    fn count(&mut self, group: Group, engine: EngineId, outcome: Outcome) {
        let pool = self.pool.entry(group).or_default();
        let own = self.own.entry((group, engine)).or_default();
        pool.all += 1.0;
        own.all += 1.0;
        if outcome != Outcome::Served {
            if own.failed == 0.0 {
                pool.engines += 1;
            }
            pool.failed += 1.0;
            own.failed += 1.0;
        }
    }

    /// The group's outcomes on the engines other than this one.
    fn elsewhere(&self, group: Group, engine: EngineId) -> GroupCounts {
        let pool = self.pool[&group];
        let own = self.own[&(group, engine)];
        GroupCounts { all: pool.all - own.all, failed: pool.failed - own.failed, ..pool }
    }

    /// How likely the request was to fail on a sound engine, after the `repeats` of its tenant and its
    /// prompt on this one.
    fn odds(&self, tag: &AttemptTag, repeats: &Repeats) -> f64 {
        let tenant = self.elsewhere(Group::Tenant(tag.tenant), tag.engine);
        let prompt = self.elsewhere(Group::Prompt(tag.prompt), tag.engine);
        if prompt.all > 0.0 {
            return prompt.failed_share().max(tenant.failed_share());
        }
        if repeats.of(Group::Prompt(tag.prompt), tag.engine) > 0.0 {
            return 1.0;
        }
        let everyone = self.elsewhere(Group::Everyone, tag.engine);
        let tenant_repeats = repeats.of(Group::Tenant(tag.tenant), tag.engine);
        (tenant.failed + tenant_repeats + everyone.failed_share()) / (tenant.all + tenant_repeats + 1.0)
    }
}

impl GroupCounts {
    fn failed_share(&self) -> f64 {
        self.failed / self.all.max(1.0)
    }
}

impl Repeats {
    fn of(&self, group: Group, engine: EngineId) -> f64 {
        self.0.get(&(group, engine)).copied().unwrap_or(0.0)
    }

    fn note(&mut self, tag: &AttemptTag) {
        for group in groups(tag) {
            *self.0.entry((group, tag.engine)).or_default() += 1.0;
        }
    }
}

fn groups(tag: &AttemptTag) -> [Group; 3] {
    [Group::Everyone, Group::Tenant(tag.tenant), Group::Prompt(tag.prompt)]
}
