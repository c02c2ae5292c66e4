//! Finds the engines on which [background work](crate::background) has taken too much.

use crate::Time;
use crate::background::{Limit, Shortage};
use crate::candidate::Candidate;
use crate::feedback::Finding;
use crate::router::{MAX_PREFILL_SHARE, reaches_tpot};
use crate::scheduler::Scheduler;

/// Background work may grow this far into the headroom.
const HEADROOM_SHARE: f64 = 0.5;
/// It may slow a higher tier's tokens to this share of their target.
const TPOT_SHARE: f64 = 0.9;
/// A higher tier's prefill takes seconds to show in its rate, so it is taken to need this share from its first request.
const LEAST_PREFILL_SHARE: f64 = 0.2;
/// It may take this share of the sequences that an engine can run.
const SEQUENCES_SHARE: f64 = 0.92;

pub(super) fn note_steps(candidate: &Candidate, finding: Finding) {
    if let Finding::Decoded { steps, .. } | Finding::Completed { steps: Some(steps), .. } = finding
        && !steps.was_filled
    {
        candidate.engine.unfilled_step.set(steps.seconds / steps.count);
    }
}

pub(super) fn limit_background(pool: &Scheduler, candidate: &Candidate, now: Time) {
    let ledger = &candidate.engine.ledger;
    let limit = &candidate.engine.weight_limits.by_review;
    if ledger.background_weight() == 0 {
        return limit.lift();
    }
    let load = ledger.total_load();
    let observed = candidate.observed_at(now);
    let foreign = observed.map(|observed| observed.foreign).unwrap_or_default();

    let shared = observed.map_or(0.0, |observed| observed.sharing) * load.cached_tokens as f64;
    let used = load.kv_tokens as f64 + foreign.kv_tokens as f64 - shared;
    let room = |kv_tokens: u64| kv_tokens as f64 * (1.0 - (1.0 - HEADROOM_SHARE) * pool.headroom());
    let over_memory = candidate.capacity.map_or(0.0, |capacity| used - room(capacity.kv_tokens));

    let speed = candidate.speed;
    let target = pool.strictest_tpot(None, now).map(|target| target.as_secs_f64());
    let over_steps = match target {
        Some(target) if reaches_tpot(candidate.proven_step(), target) => {
            let prefill_share = ledger.foreground_prefill_rate(now) * speed.prefill_per_token;
            let prefill_share = prefill_share.clamp(LEAST_PREFILL_SHARE, MAX_PREFILL_SHARE);
            let longest_step = TPOT_SHARE * target * (1.0 - prefill_share);
            (speed.step(load.weight() + foreign.weight()) - longest_step) / speed.step_per_weight.max(1e-12)
        }
        _ => 0.0,
    };

    let sequences = (load.sequences + foreign.sequences) as f64;
    let over_sequences = match observed.and_then(|observed| observed.census.max_running) {
        Some(most) => (sequences - (SEQUENCES_SHARE * most as f64).floor().max(1.0)) * load.weight() / sequences,
        None => 0.0,
    };

    let excesses =
        [(over_memory, Shortage::Memory), (over_steps, Shortage::Steps), (over_sequences, Shortage::Sequences)];
    match excesses.into_iter().filter(|(excess, _)| *excess > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((excess, shortage)) => limit.set(Limit { weight: (load.weight() - excess) as u64, shortage }, now),
        None => limit.lift(),
    }
}
