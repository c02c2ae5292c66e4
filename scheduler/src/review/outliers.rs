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

/// The outcomes that are remembered for each engine of the pool, and at least as many as for four.
const OUTCOMES_PER_ENGINE: usize = 64;
/// What fails this often elsewhere says nothing of an engine.
const COMMON: f64 = 0.25;
/// No failure is more surprising than one in so many. Three such reach [`OUTLIER_SUSPICION`].
const RAREST: f64 = 1.0 / 200.0;
const SUCCESS: f64 = std::f64::consts::LN_2;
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

/// What speaks against one engine.
#[derive(Clone, Copy, Default)]
pub(super) struct FailureScore {
    /// Its recent failures. Each success halves them.
    pub failures: u32,
    suspicion: f64,
    /// Where in the outcomes its present trouble began, and where it last served.
    began: usize,
    last_served: Option<usize>,
    /// When the first request of that trouble that is silent was sent.
    silent_since: Option<Time>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Everyone,
    Tenant(u64),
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
struct Tallies {
    pool: AHashMap<Group, GroupCounts>,
    own: AHashMap<(Group, EngineId), GroupCounts>,
}

impl Outcomes {
    pub fn push(&mut self, tag: AttemptTag, outcome: Outcome) {
        self.latest.push_back((tag, outcome));
        self.has_changed |= outcome != Outcome::Served || !self.scores.is_empty();
    }

    pub fn forget(&mut self, is_void: impl Fn(&AttemptTag, Outcome) -> bool) {
        self.latest.retain(|(tag, outcome)| !is_void(tag, *outcome));
        self.has_changed = true;
    }

    pub fn score(&self, engine: EngineId) -> FailureScore {
        self.scores.get(&engine).copied().unwrap_or_default()
    }

    /// Whether `engine` is clearly failing, while one of its `peers` has since served without fault.
    pub fn is_outlier(&self, engine: EngineId, mut peers: impl Iterator<Item = EngineId>) -> bool {
        let score = self.score(engine);
        let does_better =
            |peer: FailureScore| peer.failures == 0 && peer.suspicion == 0.0 && peer.last_served > Some(score.began);
        score.suspicion >= OUTLIER_SUSPICION && peers.any(|peer| does_better(self.score(peer)))
    }

    /// Brings the scores up to date. It costs nothing while nothing fails.
    pub fn update_scores(&mut self, engines: usize) {
        if std::mem::take(&mut self.has_changed) {
            self.scores.clear();
            if self.latest.iter().any(|(_, outcome)| *outcome != Outcome::Served) {
                self.score_engines(engines);
            }
        }
        self.latest.drain(..self.latest.len().saturating_sub(OUTCOMES_PER_ENGINE * engines.max(4)));
    }

    fn score_engines(&mut self, engines: usize) {
        let tallies = Tallies::of(&self.latest);
        let mut repeats = AHashMap::<(Group, EngineId), f64>::new();
        for (position, (tag, outcome)) in self.latest.iter().enumerate() {
            let score = self.scores.entry(tag.engine).or_default();
            if *outcome == Outcome::Served {
                // An engine that takes no new work may well finish the old.
                if score.silent_since.is_none_or(|since| since < tag.sent) {
                    (score.failures, score.suspicion) = (score.failures / 2, (score.suspicion - SUCCESS).max(0.0));
                    score.last_served = Some(position);
                }
                continue;
            }
            if score.failures == 0 && score.suspicion == 0.0 {
                (score.began, score.silent_since) = (position, None);
            }
            score.silent_since = score.silent_since.or((*outcome == Outcome::Silent).then_some(tag.sent));
            let [_, tenant, prompt] = groups(tag).map(|group| {
                let count = repeats.entry((group, tag.engine)).or_default();
                std::mem::replace(count, *count + 1.0)
            });
            let surprise = (COMMON / tallies.odds(tag, tenant, prompt).max(RAREST)).ln().max(0.0);
            score.suspicion += surprise;
            // A failure that proves nothing still sends the next request elsewhere, until that has been tried too.
            let fails_anywhere = tallies.pool[&Group::Tenant(tag.tenant.0)].engines >= engines;
            score.failures = (score.failures + u32::from(surprise > 0.0 || !fails_anywhere)).min(MAX_FAILURES);
        }
    }
}

impl Tallies {
    fn of(outcomes: &VecDeque<(AttemptTag, Outcome)>) -> Self {
        let failures = || outcomes.iter().filter(|(_, outcome)| *outcome != Outcome::Served);
        let failing: AHashSet<_> = failures().flat_map(|(tag, _)| groups(tag)).collect();
        let mut tallies = Self { pool: AHashMap::new(), own: AHashMap::new() };
        for (tag, outcome) in outcomes {
            let failed = f64::from(*outcome != Outcome::Served);
            for group in groups(tag).into_iter().filter(|group| failing.contains(group)) {
                let (pool, own) =
                    (tallies.pool.entry(group).or_default(), tallies.own.entry((group, tag.engine)).or_default());
                pool.engines += usize::from(failed > own.failed);
                (pool.all, pool.failed, own.all, own.failed) =
                    (pool.all + 1.0, pool.failed + failed, own.all + 1.0, own.failed + failed);
            }
        }
        tallies
    }

    /// How likely the request was to fail on a sound engine, after its tenant and its prompt have
    /// failed on this one so many times.
    fn odds(&self, tag: &AttemptTag, tenant_repeats: f64, prompt_repeats: f64) -> f64 {
        let [everyone, tenant, prompt] = groups(tag).map(|group| {
            let (pool, own) = (self.pool[&group], self.own[&(group, tag.engine)]);
            GroupCounts { all: pool.all - own.all, failed: pool.failed - own.failed, ..pool }
        });
        let share = |tally: GroupCounts| tally.failed / tally.all.max(1.0);
        if prompt.all > 0.0 {
            share(prompt).max(share(tenant))
        } else if prompt_repeats > 0.0 {
            1.0
        } else {
            (tenant.failed + tenant_repeats + share(everyone)) / (tenant.all + tenant_repeats + 1.0)
        }
    }
}

fn groups(tag: &AttemptTag) -> [Group; 3] {
    [Group::Everyone, Group::Tenant(tag.tenant.0), Group::Prompt(tag.prompt)]
}
