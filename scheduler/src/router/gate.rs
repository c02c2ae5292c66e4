//! Whether an engine may take a request now. Times are in seconds.
//!
//! Memory and slots are plain facts. The two targets are judged by forecasts, which rest on what the
//! engine's last requests really took.

use super::choice::{Choice, Obstacle};
use super::cost::PREFILL_WEIGHT;
use super::forecast::{Forecast, Question};
use super::leeway::Leeway;
use super::survey::Survey;
use crate::Time;
use crate::adapters::Residency;
use crate::attempt::GRACE;
use crate::candidate::Candidate;
use crate::engine::Rotation;
use crate::request::{Targets, Tier};

/// An engine cannot meet a TPOT target that leaves less than this over its empty step.
const REACH_MARGIN: f64 = 1.15;
/// The TPOT forecast may be this many times the target in calm: a burst passes before it shows in an answer's mean.
/// Simulated capacity on *Agent*: 11.9 requests/s, and 11.3 without this.
const CALM_LIMIT: f64 = 1.4;
/// In overload the pool stays at its limit, so that must be one that nearly all answers meet.
/// Lower tiers stop there too, which leaves room for a higher one.
/// Simulated in overload: 99% of the admitted requests are in time, and 91% without this.
const OVERLOAD_LIMIT: f64 = 0.8;
/// In overload, each second of its own prefill counts against a request as a TPOT that much higher, up to
/// this. Favouring cached prompts serves more in time than the pool does at its capacity.
/// Simulated in overload: 59.7% of the offered requests are served in time, and 53.4% without this.
const MAX_PREFILL_PENALTY: f64 = 0.2;
/// A wait of this share of the TTFT target is no great matter.
const BRIEF: f64 = 0.5;
/// A long prefill may wait this many times its target behind another, rather than stall a second engine.
/// Simulated capacity on *Shared*: 53.4 requests/s, and 46.2 without this.
const LONG_WAIT: f64 = 2.0;
/// An engine that costs this much more than one that is full is not worth going to. Sending requests
/// away from their caches adds prefill, which fills the pool, which sends more away.
/// Simulated capacity on *Shared*: 53.4 requests/s, and 49.6 without this.
const MAX_DETOUR: f64 = 0.27;
/// An engine with this share of another's load has little to do beside it.
const LIGHT_LOAD: f64 = 0.5;
/// While a higher tier has traffic, background work is admitted up to this share of its TPOT target.
const BACKGROUND_LIMIT: f64 = 0.7;
/// The share of the headroom that higher tiers may use while background work gives way.
const RECLAIMED_HEADROOM: f64 = 0.8;
/// In empty steps. If a client's timeout asks for less than this, it is not load that makes its answers late.
const LEAST_IMPLIED_TPOT: f64 = 2.2;
/// An engine is saturated once reading its weights takes under this share of a token's time, since only that part
/// is shared by a larger batch. No GPU gets there before its cache is full, but a CPU does.
const SATURATED_SHARE: f64 = 0.05;
/// Steps that are quicker than this are timed too roughly to tell.
const LEAST_SATURATED_STEP: f64 = 0.25;

/// How hard the gate is on a request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Strictness {
    /// Lasting overload: only what will surely be in time passes.
    Overload,
    Calm,
    /// The request has waited as long as it may. Late is better than refused.
    LastChance,
}

/// What the gate asks of every engine, worked out once for a request.
pub(super) struct Gate {
    strictness: Strictness,
    max_kv_usage: f64,
    /// The request's targets.
    ttft: Option<f64>,
    tpot: Option<f64>,
    /// Whether most engines could not meet that TPOT, so that holding requests back would not help.
    is_out_of_reach: bool,
    /// The most that an engine's TPOT may be, for the request's sake or for a stricter tier's.
    tpot_limit: Option<f64>,
    /// The wait that is [`BRIEF`] for the pool's strictest tier.
    brief_wait: f64,
    ttft_margin: f64,
    /// A long prefill's own target is so loose that it would always pass. So in overload a long prefill is held
    /// back whenever the pool has just refused an ordinary request.
    takes_long_prefill: bool,
    yields_to_higher_tier: bool,
    /// Only for background work.
    leeway: Option<Leeway>,
    /// What the request may use beyond `max_kv_usage` on an engine whose background work will then give way.
    reclaimed_kv_usage: f64,
}

pub(crate) fn reaches_tpot(empty_step: f64, target: f64) -> bool {
    empty_step * REACH_MARGIN <= target
}

fn usual_proven_step(candidates: &[Candidate]) -> f64 {
    crate::median(&mut Vec::from_iter(candidates.iter().map(Candidate::proven_step))).unwrap_or(0.0)
}

fn is_saturated(forecast: &Forecast) -> bool {
    let is_past_knee =
        forecast.step > LEAST_SATURATED_STEP && forecast.speed.step_base < SATURATED_SHARE * forecast.step;
    forecast.has_queue || (is_past_knee && forecast.load.sequences > 0)
}

/// Closes the engines that cost far more than one that is only full for the moment.
fn find_detours(choices: &mut [Choice]) {
    let is_full = |choice: &&Choice| matches!(choice.obstacle, Some(Obstacle::Tpot | Obstacle::KvRoom));
    let Some(least) = choices.iter().filter(is_full).map(Choice::own_cost).min_by(f64::total_cmp) else { return };
    let limit = least + MAX_DETOUR;
    for choice in choices {
        if choice.obstacle.is_none() && choice.own_cost() > limit && choice.forecast.sequences() > 0.0 {
            choice.obstacle = Some(Obstacle::Detour);
        }
    }
}

/// Background work takes what is left over, and a session's turn has [its own rule](super::home).
fn may_await_cache(&Question { request, output_tokens, now, .. }: &Question) -> bool {
    let has_time = now < request.halfway(output_tokens);
    has_time && request.tier.ttft.is_none() && !request.is_background() && request.recall.is_none()
}

/// With no target, what counts is how much the pool gets done. So the request waits for a full engine that has its
/// prefix, unless another has so little to do that the prefix is worth a copy.
/// Simulated, 6,000 requests of *Shared* at once: 146 s, and 175 without this.
fn keep_to_cache(choices: &mut [Choice], now: Time) {
    let cached_tokens = |choice: &Choice| choice.forecast.added.cached_tokens;
    let homes = choices.iter().filter(|choice| will_have_room(choice, now));
    let Some(home) = homes.max_by_key(|choice| cached_tokens(choice)) else { return };
    let home_tokens = cached_tokens(home);
    let light_weight = LIGHT_LOAD * home.forecast.weight();
    for choice in choices.iter_mut().filter(|choice| !choice.is_split) {
        let lost_tokens = home_tokens.saturating_sub(cached_tokens(choice));
        let cost = PREFILL_WEIGHT * lost_tokens as f64 * choice.forecast.speed.prefill_per_token;
        let foreground_weight = choice.forecast.weight() - choice.candidate.engine.ledger.background_weight() as f64;
        if cost > MAX_DETOUR && foreground_weight > light_weight {
            choice.obstacle = Some(Obstacle::Detour);
        }
    }
}

/// Whether the engine is full, mostly of requests that will end and that the queue can keep others from replacing.
fn will_have_room(Choice { candidate, forecast, obstacle, .. }: &Choice, now: Time) -> bool {
    let is_full = matches!(obstacle, Some(Obstacle::KvRoom | Obstacle::Saturated));
    let is_ours = forecast.load.weight() > forecast.foreign.weight();
    is_full && is_ours && candidate.is_sound(now) && candidate.failures == 0
}

impl Gate {
    pub fn new(question: &Question, survey: &Survey, strictness: Strictness) -> Self {
        let Question { pool, request, now, .. } = *question;
        let overload = pool.overload(request.class().source);
        let is_overload = strictness == Strictness::Overload;
        let is_implied = request.patience.is_some();
        // One client's timeout must hold nobody else back.
        let binding = if is_implied || request.is_background() { Tier::default() } else { request.tier };
        let strictest_ttft = pool.strictest_ttft(binding.ttft, now).or(request.tier.ttft);
        let strictest_tpot = pool.strictest_tpot(binding.tpot, now).map(|target| target.as_secs_f64());

        let least_tpot = if is_implied { LEAST_IMPLIED_TPOT * survey.usual_step } else { 0.0 };
        let tpot = request.tier.tpot.map(|target| target.as_secs_f64().max(least_tpot));
        let empty_step =
            if request.is_background() { usual_proven_step(question.candidates) } else { survey.usual_step };
        let is_protected = |target| tpot.is_none_or(|own| own > target) && reaches_tpot(empty_step, target);
        let tpot_limit = match strictest_tpot {
            Some(target) if request.is_background() && is_protected(target) => Some(target * BACKGROUND_LIMIT),
            Some(target) if is_protected(target) => Some(target * OVERLOAD_LIMIT),
            _ if is_overload => tpot.map(|target| target * OVERLOAD_LIMIT),
            _ => tpot.map(|target| target * CALM_LIMIT),
        };
        Self {
            strictness,
            max_kv_usage: if strictness == Strictness::LastChance { 1.0 } else { 1.0 - pool.headroom() },
            ttft: request.ttft_target(),
            tpot,
            is_out_of_reach: tpot.is_some_and(|target| !reaches_tpot(survey.usual_step, target)),
            tpot_limit,
            brief_wait: strictest_ttft.map_or(f64::INFINITY, |target| BRIEF * target.as_secs_f64()),
            ttft_margin: if is_overload { overload.ttft_margin() } else { 1.0 },
            takes_long_prefill: !(is_overload && overload.has_just_refused(pool.attempts())),
            yields_to_higher_tier: !request.is_retry && pool.refuses_above(request.tier.priority, now),
            leeway: request.tier.yields_to.map(|Targets { ttft, tpot }| {
                let tpot = tpot.map(|target| target.as_secs_f64()).filter(|target| reaches_tpot(empty_step, *target));
                Leeway::new(ttft, tpot, request.can_always_stop, survey)
            }),
            reclaimed_kv_usage: if request.is_background() { 0.0 } else { RECLAIMED_HEADROOM * pool.headroom() },
        }
    }

    pub fn obstacle(&self, forecast: &Forecast) -> Option<Obstacle> {
        if self.leeway.is_some() && forecast.would_evict_sessions {
            return Some(Obstacle::Sessions);
        }
        // Two shards that charge at once may each come first on one of the ledger's counters.
        let is_idle = forecast.sequences() == 0.0 && forecast.load.kv_tokens == 0;
        if is_idle {
            return None;
        }
        let reclaimed = if forecast.has_background { self.reclaimed_kv_usage } else { 0.0 };
        if forecast.kv_usage.is_some_and(|usage| usage > (self.max_kv_usage + reclaimed).min(1.0)) {
            return Some(Obstacle::KvRoom);
        }
        if forecast.adapter == Some(Residency::Full) {
            return Some(Obstacle::AdapterSlot);
        }
        if self.yields_to_higher_tier {
            return Some(Obstacle::HigherTier);
        }
        if self.strictness == Strictness::LastChance {
            let is_stuck = forecast.overdue > GRACE.as_secs_f64();
            return is_stuck.then_some(Obstacle::Ttft);
        }
        if self.leeway.as_ref().is_some_and(|leeway| !leeway.allows(forecast)) {
            return Some(Obstacle::Leeway);
        }
        if self.ttft.is_none() && is_saturated(forecast) {
            return Some(Obstacle::Saturated);
        }
        // Even beside foreign load, one request of a gateway must run, or what we have learned would never change.
        let would_be_our_only = forecast.load.sequences == 0 && forecast.backlog == 0.0;
        if self.is_out_of_reach || would_be_our_only {
            return None;
        }
        let is_held_back = forecast.is_long() && !self.takes_long_prefill;
        if is_held_back || forecast.wait() > self.allowed_wait(forecast) {
            return Some(Obstacle::Ttft);
        }
        // Long prefills are thinned already.
        let is_penalised = self.strictness == Strictness::Overload && !forecast.is_long();
        let penalty = if is_penalised { forecast.prefill.min(MAX_PREFILL_PENALTY) } else { 0.0 };
        let is_too_slow = self.tpot_limit.is_some_and(|limit| forecast.tpot * (1.0 + penalty) > limit);
        is_too_slow.then_some(Obstacle::Tpot)
    }

    /// Sets the obstacle of every choice.
    pub fn find_obstacles(&self, choices: &mut [Choice], question: &Question) {
        let has_proven = choices.iter().any(|choice| choice.candidate.rotation == Rotation::In);
        for Choice { candidate, forecast, obstacle, .. } in choices.iter_mut() {
            let is_on_trial = has_proven && candidate.rotation == Rotation::Trial;
            *obstacle = if is_on_trial { Some(Obstacle::Trial) } else { self.obstacle(forecast) };
        }
        if self.is_out_of_reach || self.strictness == Strictness::LastChance {
            return;
        }
        if self.tpot_limit.is_some() {
            find_detours(choices);
        } else if may_await_cache(question) {
            keep_to_cache(choices, question.now);
        }
    }

    pub fn has_room(&self, forecast: &Forecast) -> bool {
        !matches!(self.obstacle(forecast), Some(Obstacle::KvRoom | Obstacle::AdapterSlot))
    }

    /// The request's TTFT target, if it is admitted in overload because it should meet that.
    pub fn promised_ttft(&self, forecast: &Forecast) -> Option<f64> {
        if self.strictness != Strictness::Overload {
            return None;
        }
        self.ttft.filter(|target| forecast.ttft <= *target)
    }

    pub fn reachable_tpot(&self) -> Option<f64> {
        if self.is_out_of_reach { None } else { self.tpot }
    }

    fn allowed_wait(&self, forecast: &Forecast) -> f64 {
        let Some(target) = self.ttft else {
            return if self.tpot_limit.is_some() { self.brief_wait } else { f64::INFINITY };
        };
        if self.strictness == Strictness::Calm {
            return if forecast.is_long() { target * LONG_WAIT } else { target };
        }
        let own_part = forecast.ttft - forecast.wait();
        // A request whose own prefill takes most of its target is still served, perhaps late.
        (self.ttft_margin * target - own_part).max(self.ttft_margin * self.brief_wait)
    }
}
