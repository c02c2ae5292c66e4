//! What an engine would cost: the delay that the request suffers there and causes others, in seconds.
//!
//! Gateways that do not hear from each other must reach the same answer from their partial views, so two
//! preferences follow from names alone. Each prefix has a preferred engine, by rendezvous hash. And
//! long prefills gather on the first engines in one fixed order, so that the rest of the pool never stalls.
//!
//! A tuned constant stays only if its removal costs over 2% somewhere in the routing study. The figures
//! beside the constants are from the study's workloads, on the seeds that it is tuned on.

use super::choice::Choice;
use super::forecast::{Forecast, Question};
use super::survey::Survey;
use crate::adapters::Residency;
use crate::candidate::Candidate;
use crate::mix;

/// Prefill stalls everyone in the batch.
/// Simulated capacity on *Shared*: 53.4 requests/s, and 44.7 without this.
pub(super) const PREFILL_WEIGHT: f64 = 6.0;
/// How many steps of the forecast TPOT count as delay.
/// Simulated capacity on Azure: 41.3 requests/s, and 40.1 without this.
pub(super) const TPOT_WEIGHT: f64 = 42.0;
/// An engine may hold this many times the mean load before it costs more for that alone.
/// Simulated capacity on *Agent*: 11.9 requests/s, and 10.8 without this.
const FAIR_CROWDING: f64 = 1.3;
/// So many requests may share a cache or an adapter on a quiet pool, without making it look crowded.
/// Simulated cache hits at light load: 77%, and 71% without this.
const FEW_SEQUENCES: f64 = 4.0;
/// A long prefill counts this many times more for each factor of e in the engine's rank.
/// Simulated capacity on *Shared*: 53.4 requests/s, and 50.0 without this.
const RANK_WEIGHT: f64 = 30.0;
/// In a larger pool, engines share their ranks. Otherwise all of its long prefills would wait for the same few.
const RANKS: usize = 8;
/// In batches smaller than this, a stall hurts too few to be worth gathering in full.
/// Simulated capacity on Mooncake: 4.5 requests/s, and 2.2 without this.
const FULL_BATCH: f64 = 60.0;
/// A prompt's preferred engine follows from this many blocks: more than a chat template's own preamble.
/// Simulated capacity of three gateways with no Redis: 48.8 requests/s, and 17 without this.
const PREFERENCE_BLOCKS: usize = 16;
/// What prefill is worth that the senders of foreign load have probably done on the preferred engine.
/// Simulated capacity of three gateways with no Redis: 48.8 requests/s, and 26 without this.
const PREFERENCE_WEIGHT: f64 = 22.0;
/// An engine that spends more of its time than this in long prefills is preferred for nothing.
/// Simulated capacity of three gateways with no Redis: 48.8 requests/s, and 45.9 without this.
const PREFERENCE_MAX_STALL: f64 = 0.1;
/// Far more than loading takes: slots are scarce, and a second copy takes one from another adapter.
/// Simulated requests that find their adapter resident: 95.6%, and 92.7% without this.
const ADAPTER_COPY: f64 = 2.5;
/// Gateways that see the same fleet choose the same engine, and hear of each other's choice too late. So each keeps to
/// the engines that it used last, as long as their backlog is no more than brief.
/// Simulated capacity of three gateways on Mooncake: 4.5 requests/s, and 4.1 without this.
const COLLISION: f64 = 0.7;
const BRIEF_BACKLOG: f64 = 0.03;
/// A request whose cached tokens differ by no more than this between engines has no cache to keep to.
const SLIGHT_HIT_TOKENS: u64 = 128;
/// Costs within this factor are a tie, which goes to the gateway's own zone, then to the preferred engine.
pub(super) const CLOSE: f64 = 1.025;

/// Sets the cost of every choice.
pub(super) fn price(choices: &mut [Choice], question: &Question, survey: &Survey) {
    let preferred = preferred(choices, question);
    let avoids_collisions = avoids_collisions(choices, question);
    let copies = Copies::of(choices, question, survey);
    let gathering = Gathering::of(choices, survey);
    for (index, Choice { candidate, forecast, cost, collision_cost, .. }) in choices.iter_mut().enumerate() {
        let ramp = candidate.ramp(question.now);
        let is_preferred = index == preferred;
        let lost_ties = 2 * i32::from(!candidate.is_local) + i32::from(!is_preferred);
        *cost = delay(forecast, survey, ramp) * herding(forecast, survey, ramp);
        *cost += gathering.cost(candidate, forecast);
        *cost += copies.cost(index, forecast);
        *cost *= CLOSE.powi(lost_ties);
        if avoids_collisions && (forecast.backlog > BRIEF_BACKLOG || candidate.engine.ledger.was_last_used_elsewhere())
        {
            *collision_cost = COLLISION;
            *cost += COLLISION;
        }
        // A second for each failure outweighs a cached prefix, unless its prefill costs more than a second attempt.
        *cost += f64::from(candidate.failures);
        if is_preferred {
            let unseen = (question.usual_hit() - forecast.added.cached_tokens as f64).max(0.0);
            *cost -= PREFERENCE_WEIGHT * survey.foreign_share * unseen * forecast.speed.prefill_per_token * ramp;
        }
    }
}

/// What the request suffers on the engine, and causes the others there.
fn delay(forecast: &Forecast, survey: &Survey, ramp: f64) -> f64 {
    let own_weight = forecast.added.weight();
    let crowding = (forecast.weight() / ramp + own_weight) / (survey.weight + own_weight);
    // Short prefill that no engine would spare the request is no reason to choose one.
    let prefill =
        if forecast.is_long() { forecast.prefill } else { (forecast.prefill - survey.least_prefill).max(0.0) };
    forecast.backlog + forecast.delay + PREFILL_WEIGHT * prefill * crowding + TPOT_WEIGHT * forecast.tpot
}

/// A factor for an engine that has more than its share. Without it, a light load would all go to the engine
/// that looks fastest, whose loss would then break most streams.
fn herding(forecast: &Forecast, survey: &Survey, ramp: f64) -> f64 {
    let few = FEW_SEQUENCES * forecast.added.weight();
    let crowding = (forecast.weight() / ramp + few) / (survey.weight + few);
    (crowding / FAIR_CROWDING).max(1.0).powi(2)
}

/// Whether other gateways are choosing too, and no cache or adapter ties the request to an engine.
fn avoids_collisions(choices: &[Choice], question: &Question) -> bool {
    if !question.pool.others.are_listening() || question.request.adapter.is_some() {
        return false;
    }
    if choices.iter().all(|choice| choice.candidate.engine.ledger.others_load().sequences == 0) {
        return false;
    }
    let hits = || choices.iter().map(|choice| choice.forecast.added.cached_tokens);
    hits().max().unwrap_or(0) - hits().min().unwrap_or(0) <= SLIGHT_HIT_TOKENS
}

/// The index of the request's preferred engine. Requests that share nothing have different ones, which
/// spreads them over the caches of an idle pool.
fn preferred(choices: &[Choice], question: &Question) -> usize {
    let key = preference_key(question);
    let claim = |Choice { candidate, forecast, .. }: &Choice| {
        let seldom_stalls = forecast.stall_share < PREFERENCE_MAX_STALL;
        u64::from(seldom_stalls) << 63 | mix(key, candidate.engine.name_hash) >> 1
    };
    (0..choices.len()).max_by_key(|&index| claim(&choices[index])).unwrap_or(0)
}

/// The request's adapter, or else the start of its prompt, or else a number that the next request will not have.
fn preference_key(Question { request, pool, .. }: &Question) -> u64 {
    if let Some(adapter) = request.adapter {
        return adapter.bits().into();
    }
    if let Some(prompt) = request.demand.prompts.first()
        && let Some(&start) = prompt.hashes.iter().take(PREFERENCE_BLOCKS).next_back()
    {
        return start;
    }
    pool.attempts()
}

/// What draws long prefills to the first engines in one fixed order.
struct Gathering {
    /// The hashes of the engines' names, sorted. Empty unless the prefill would be long on some engine.
    order: Vec<u64>,
    rank_weight: f64,
}

impl Gathering {
    fn of(choices: &[Choice], survey: &Survey) -> Self {
        let mut order = Vec::new();
        if choices.iter().any(|choice| choice.forecast.is_long()) {
            order.extend(choices.iter().map(|choice| choice.candidate.engine.name_hash));
            order.sort_unstable();
        }
        let fullness = (survey.sequences / FULL_BATCH).min(1.0);
        Self { order, rank_weight: RANK_WEIGHT * fullness.powi(2) }
    }

    fn cost(&self, candidate: &Candidate, forecast: &Forecast) -> f64 {
        if !forecast.is_long() {
            return 0.0;
        }
        let place = self.order.partition_point(|&hash| hash <= candidate.engine.name_hash);
        let rank = (place * RANKS).div_ceil(self.order.len().max(RANKS)) as f64;
        self.rank_weight * rank.ln() * forecast.prefill
    }
}

/// Where the request's adapter is resident.
#[derive(Default)]
struct Copies {
    count: u32,
    /// The adapter's running requests, in mean batches: about how many engines it would fill alone.
    fill: f64,
    /// Of several copies, the least used.
    spare: Option<usize>,
}

impl Copies {
    fn of(choices: &[Choice], question: &Question, survey: &Survey) -> Self {
        let Some(adapter) = question.request.adapter else { return Self::default() };
        let mut count = 0;
        let mut all_users = 0.0;
        let mut fewest_users = u32::MAX;
        let mut least_used = 0;
        for (index, Choice { candidate, forecast, .. }) in choices.iter().enumerate() {
            if forecast.adapter != Some(Residency::Resident) {
                continue;
            }
            let users = candidate.engine.slots.users(adapter, candidate.adapter_slots);
            count += 1;
            all_users += f64::from(users);
            if users < fewest_users {
                fewest_users = users;
                least_used = index;
            }
        }
        let batch = (survey.sequences + FEW_SEQUENCES) * (1.0 - survey.foreign_share);
        Self { count, fill: all_users / batch.max(1.0), spare: (count > 1).then_some(least_used) }
    }

    /// A copy is free once the others are full. A spare one costs half as much to keep as to make,
    /// so one that a passing stall caused goes idle and gives up its slot.
    fn cost(&self, index: usize, forecast: &Forecast) -> f64 {
        let beside = |others: u32| ADAPTER_COPY * (1.0 - self.fill / f64::from(others.max(1))).max(0.0);
        match forecast.adapter {
            Some(Residency::Resident) if self.spare == Some(index) => beside(self.count - 1) / 2.0,
            None | Some(Residency::Resident) => 0.0,
            // Most adapters that are in no slot are still registered somewhere, which saves reading them.
            Some(_) if forecast.must_load_adapter => beside(self.count) * CLOSE.powi(4),
            Some(_) => beside(self.count),
        }
    }
}
