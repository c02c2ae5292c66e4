//! What a replica would cost: the delay that the request suffers there and causes others, in seconds.
//!
//! Every gateway in front of a fleet must reach the same answer from its own partial view, so two
//! preferences follow from names alone. A prefix has a *home*, by rendezvous hash. Long prefills
//! gather on the first replicas in one fixed order, which short requests then avoid: the rest of the
//! pool never stalls, and nobody walks into a stall that another gateway has just begun.
//!
//! The constants come from the routing study; see `docs/routing.md`.

use super::Choice;
use super::forecast::{Forecast, Question};
use super::survey::Survey;
use crate::adapters::Residency;
use crate::ledger::LONG_PREFILL_TOKENS;
use crate::mix;
use crate::replica::Candidate;

const BACKLOG_WEIGHT: f64 = 2.0;
/// Prefill delays the request itself, and stalls everyone in the batch.
const OWN_PREFILL_WEIGHT: f64 = 1.5;
const PREFILL_WEIGHT_PER_BATCH: f64 = 4.5;
const TPOT_WEIGHT: f64 = 30.0;
/// What a short request pays on a replica that spends all its time in long prefills.
const STALL_WEIGHT: f64 = 2.0;
/// A long prefill counts this many times more for each factor of e in the replica's rank.
const RANK_WEIGHT: f64 = 18.0;
/// In batches smaller than this, a stall hurts too few to be worth gathering in full.
const FULL_BATCH: f64 = 25.0;
/// A prompt's home follows from this many blocks: more than a chat template's own preamble.
const HOME_BLOCKS: usize = 16;
/// Only this much of a prompt is ever presumed to be at its home.
const HOME_TOKENS: f64 = 2_000.0;
/// What a token is worth, in prefill, that the home may have although our map does not show it.
const HOME_WEIGHT: f64 = 2.0;
/// The more of the traffic others route, the likelier that is, and the more a second copy wastes.
const HOME_WEIGHT_PER_FOREIGN_SHARE: f64 = 18.0;
const LOYALTY_PER_FOREIGN_SHARE: f64 = 3.0;
/// A replica that spends more of its time than this in long prefills is nobody's home.
const HOME_MAX_STALL: f64 = 0.1;
/// Far more than loading takes: slots are scarce, and a second copy takes one from another adapter.
const ADAPTER_COPY: f64 = 2.5;
const ADAPTER_EVICTION: f64 = 0.5;
const ADAPTER_REGISTRATION: f64 = 0.3;
/// Keeps a few requests on a quiet pool from making an adapter look hot.
const QUIET_BATCH: f64 = 16.0;
const AWAY_FROM_HOME: f64 = 1.02;
const OTHER_ZONE: f64 = 1.05;
/// A replica may hold this many times the mean batch before it counts as herded.
const FAIR_CROWDING: f64 = 1.5;
/// Added to both batches in that comparison, so that a few requests may share a cache on a quiet pool.
const FEW_SEQUENCES: f64 = 4.0;

/// Sets the cost of every choice.
pub(super) fn price(choices: &mut [Choice], question: &Question, survey: &Survey) {
    let home = home(choices, question);
    let copies = Copies::of(choices, question, survey);
    let mut order = Vec::new();
    if question.prompt_tokens > LONG_PREFILL_TOKENS {
        order.extend(choices.iter().map(|choice| choice.candidate.replica.name_hash));
        order.sort_unstable();
    }
    let rank_weight = RANK_WEIGHT * (survey.sequences / FULL_BATCH).min(1.0).powi(2);
    for (index, Choice { candidate, forecast, cost, .. }) in choices.iter_mut().enumerate() {
        let crowding = (forecast.sequences() + 1.0) / (survey.sequences + 1.0);
        let delay = BACKLOG_WEIGHT * forecast.backlog
            + (OWN_PREFILL_WEIGHT + PREFILL_WEIGHT_PER_BATCH * crowding) * forecast.prefill
            + TPOT_WEIGHT * forecast.tpot;
        let gathering = if forecast.added.prefill_tokens > LONG_PREFILL_TOKENS {
            let rank = order.partition_point(|&hash| hash <= candidate.replica.name_hash) as f64;
            rank_weight * rank.ln() * forecast.prefill
        } else {
            STALL_WEIGHT * forecast.stall_share
        };
        let is_home = Some(index) == home;
        *cost = (delay + gathering + copies.cost(index, forecast))
            * preference(candidate, crowding, is_home)
            * herding(forecast, survey);
        if is_home {
            *cost -= home_credit(forecast, question, survey) * candidate.ramp;
        }
    }
}

/// Nothing for traffic that shares no prefixes.
fn home_credit(forecast: &Forecast, question: &Question, survey: &Survey) -> f64 {
    let usual_hit = question.pool.hit_share() * (question.prompt_tokens as f64).min(HOME_TOKENS);
    let unseen = (usual_hit - forecast.added.cached_tokens as f64).max(0.0);
    let with_others = HOME_WEIGHT_PER_FOREIGN_SHARE * unseen + LOYALTY_PER_FOREIGN_SHARE * usual_hit;
    (HOME_WEIGHT * unseen + survey.foreign_share * with_others) * forecast.speed.prefill_per_token
}

/// A factor that decides close calls, and holds a ramping replica to its share.
fn preference(candidate: &Candidate, crowding: f64, is_home: bool) -> f64 {
    let ramp = if candidate.ramp < 1.0 { (crowding / candidate.ramp).max(1.0) } else { 1.0 };
    ramp * if candidate.is_local { 1.0 } else { OTHER_ZONE } * if is_home { 1.0 } else { AWAY_FROM_HOME }
}

/// Keeps a light load off the one replica that looks fastest. The others would never get the answers
/// that correct their speeds, and its loss would break most streams.
fn herding(forecast: &Forecast, survey: &Survey) -> f64 {
    ((forecast.sequences() + FEW_SEQUENCES) / (survey.sequences + FEW_SEQUENCES) / FAIR_CROWDING).max(1.0).powi(2)
}

fn home(choices: &[Choice], Question { request, .. }: &Question) -> Option<usize> {
    let start = || request.demand.prompts.first()?.hashes.iter().take(HOME_BLOCKS).next_back().copied();
    let key = request.adapter.map(|adapter| adapter.bits().into()).or_else(start)?;
    let claim = |Choice { candidate, forecast, .. }: &Choice| {
        u64::from(forecast.stall_share < HOME_MAX_STALL) << 63 | mix(key, candidate.replica.name_hash) >> 1
    };
    choices.iter().map(claim).zip(0..).max().map(|(_, index)| index)
}

/// Where the request's adapter is resident.
#[derive(Default)]
struct Copies {
    count: u32,
    /// Its running requests, in mean batches: about how many replicas it would fill alone.
    fill: f64,
    /// Of several copies, the least used.
    spare: Option<usize>,
}

impl Copies {
    fn of(choices: &[Choice], question: &Question, survey: &Survey) -> Self {
        let Some(adapter) = question.request.adapter else { return Self::default() };
        let (mut count, mut all_users, mut least) = (0, 0.0, (u32::MAX, 0));
        for (index, Choice { candidate, forecast, .. }) in choices.iter().enumerate() {
            if forecast.adapter == Some(Residency::Resident) {
                let users = candidate.replica.slots.users(adapter, candidate.adapter_slots);
                (count, all_users, least) = (count + 1, all_users + f64::from(users), least.min((users, index)));
            }
        }
        let batch = (survey.sequences + QUIET_BATCH) * (1.0 - survey.foreign_share);
        Self { count, fill: all_users / batch.max(1.0), spare: (count > 1).then_some(least.1) }
    }

    /// A copy is free once the others are full. A spare one costs half as much to keep as to make,
    /// so one that a passing stall caused goes idle and gives up its slot.
    fn cost(&self, index: usize, forecast: &Forecast) -> f64 {
        let beside = |others: u32| ADAPTER_COPY * (1.0 - (self.fill / f64::from(others.max(1))).powf(1.3)).max(0.0);
        let slot = match forecast.adapter {
            Some(Residency::Resident) if self.spare == Some(index) => beside(self.count - 1) / 2.0,
            None | Some(Residency::Resident) => 0.0,
            Some(Residency::Vacancy) => beside(self.count),
            Some(Residency::Eviction | Residency::Full) => beside(self.count) + ADAPTER_EVICTION,
        };
        slot + if forecast.must_load_adapter { ADAPTER_REGISTRATION } else { 0.0 }
    }
}
