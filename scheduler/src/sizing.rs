//! How many engines a pool needs for the work that it is offered. Times are in seconds.
//!
//! What the engines are doing is measured, whoever sent it, and scaled up by the share of the gateways'
//! requests that was refused or still waits. Each target then sets a least number of engines.

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::candidate::Candidate;
use crate::engine::Role;
use crate::request::{TTFT_PROMPT_TOKENS, TargetSource};
use crate::scheduler::{Scheduler, WorkTotals};

/// The past fades with this time constant.
const MEMORY: f64 = 10.0;
/// A queue should be gone within this, and a pool that has had no work for this long needs no engine.
const MINUTE: f64 = 60.0;
/// From so little of the offered work, no more can be told of the rest.
const MAX_SCALE: f64 = 10.0;
/// The share of an engine's time that can go to anything but reading its weights.
const MAX_BUSY: f64 = 0.9;
/// Spare engines keep first tokens prompt. As in Erlang's square-root rule, there are this many for the root
/// of those that prefill takes, where 4,000 uncached tokens need all of the TTFT target.
const SPARES: f64 = 2.1;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Sizing {
    /// Both by [`Role`].
    usages: [Utilisation; 2],
    needs: [Need; 2],
    /// In work a second.
    offered: f64,
    granted: f64,
    #[serde(skip)]
    last: Option<Tick>,
    #[serde(skip)]
    worked_at: Option<Time>,
}

#[derive(Clone, Copy)]
struct Tick {
    at: Time,
    work: WorkTotals,
}

/// Summed over engines, so that 1 is all of one engine.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Utilisation {
    prefill: f64,
    /// The part of the steps that grows with their batches.
    batches: f64,
    /// The KV that the sequences would hold if their steps took no longer than empty ones.
    memory: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Need {
    pub engines: f64,
    pub serving: usize,
}

impl Need {
    pub fn wanted(&self) -> u64 {
        self.engines.ceil() as u64
    }

    /// Offered work over what the pool can serve within its targets. A pool with no engine counts as having one.
    pub fn load_ratio(&self) -> f64 {
        self.engines / self.serving.max(1) as f64
    }
}

impl Sizing {
    pub fn need(&self, role: Role) -> Need {
        self.needs[role as usize]
    }

    pub(crate) fn handle_tick(&mut self, pool: &Scheduler, candidates: &[&mut Candidate], now: Time) {
        let work = pool.work();
        let Some(last) = self.last.replace(Tick { at: now, work }) else { return };
        if last.at >= now {
            return;
        }
        let seconds = (now - last.at).as_secs_f64();
        let gain = (seconds / MEMORY).min(1.0);
        approach(&mut self.offered, work.offered.wrapping_sub(last.work.offered) as f64 / seconds, gain);
        // With no engine at work, what the work took is remembered, so that the demand can still be sized.
        let is_working = candidates.iter().any(|candidate| candidate.is_live(now));
        if is_working {
            approach(&mut self.granted, work.granted.wrapping_sub(last.work.granted) as f64 / seconds, gain);
        }
        let scale = (self.offered + work.waiting as f64 / MINUTE) / self.granted.max(1e-9);
        let least_scale = if is_working { 1.0 } else { 0.0 };
        let scale = scale.clamp(least_scale, MAX_SCALE);
        // Background work counts for no more than one engine, but it must wake a pool that has none.
        let has_demand = work.offered != last.work.offered || pool.waiters.any_from(i32::MIN);

        for role in Role::ALL {
            let engines = Vec::from_iter(candidates.iter().map(|it| &**it).filter(|it| it.role == role));
            let mut latest = Utilisation::default();
            for candidate in &engines {
                latest.add(candidate, now);
            }
            let usage = &mut self.usages[role as usize];
            if is_working {
                approach(&mut usage.prefill, latest.prefill, gain);
                approach(&mut usage.batches, latest.batches, gain);
                approach(&mut usage.memory, latest.memory, gain);
            }
            if has_demand
                || engines.iter().any(|it| it.engine.ledger.total_load().sequences > 0)
                || latest.batches > 0.0
            {
                self.worked_at = Some(now);
            }

            let serving = engines.iter().filter(|it| it.is_serving()).count();
            let least = if serving == 0 && role == Role::Decode { 1.0 } else { f64::EPSILON };
            let is_in_use = self.worked_at.is_some_and(|at| (now - at).as_secs_f64() < MINUTE);
            let needed = if is_in_use { usage.engines_needed(scale, pool, &engines, now).max(least) } else { 0.0 };
            self.needs[role as usize] = Need { engines: needed, serving };
        }
    }
}

impl Utilisation {
    fn add(&mut self, candidate: &Candidate, now: Time) {
        let ledger = &candidate.engine.ledger;
        let speed = candidate.speed;
        let load = ledger.total_load();
        let observed = candidate.observed_at(now);
        let foreign = observed.map(|observed| observed.foreign).unwrap_or_default();

        let prefill = (ledger.prefill_rate(now) * speed.prefill_per_token).min(1.0);
        let step = speed.step(load.weight() + foreign.weight()).max(1e-9);
        let reading_weights = (1.0 - prefill) * (speed.step_base / step);
        // Background work can wait, and so needs no engine of its own.
        let foreground =
            1.0 - (ledger.background_weight() as f64 / (load.weight() + foreign.weight()).max(1.0)).min(1.0);
        self.prefill += (ledger.foreground_prefill_rate(now) * speed.prefill_per_token).min(1.0);
        self.batches += foreground * (1.0 - prefill - reading_weights);

        if let Some(capacity) = candidate.capacity {
            let shared = observed.map_or(0.0, |observed| observed.sharing) * load.cached_tokens as f64;
            let held = (load.kv_tokens as f64 + foreign.kv_tokens as f64 - shared).max(0.0);
            self.memory += foreground * reading_weights * held / capacity.kv_tokens.max(1) as f64;
        }
    }

    /// How many like these `engines` it takes to do `scale` times as much within the pool's targets.
    fn engines_needed(&self, scale: f64, pool: &Scheduler, engines: &[&Candidate], now: Time) -> f64 {
        let mean = |figure: fn(&Candidate) -> f64| {
            engines.iter().map(|it| figure(it)).sum::<f64>() / engines.len().max(1) as f64
        };
        let prefill = scale * self.prefill;
        let busy = scale * (self.prefill + self.batches);

        let longest_prefill = mean(|it| it.speed.prefill_per_token) * TTFT_PROMPT_TOKENS as f64;
        let tightness = match pool.strictest_ttft(None, now) {
            Some(target) => (longest_prefill / target.as_secs_f64()).min(1.0),
            None => 0.0,
        };
        let by_ttft = busy / MAX_BUSY + SPARES * tightness * prefill.sqrt();

        let empty_step_share = match pool.strictest_tpot(None, now) {
            Some(target) => mean(|it| it.speed.step_base) / target.as_secs_f64(),
            None => 0.0,
        };
        // More engines do nothing for a target that an empty step would miss.
        let by_tpot = if empty_step_share < MAX_BUSY { busy / (1.0 - empty_step_share) } else { busy };

        let by_memory = busy + scale * self.memory / (1.0 - pool.headroom());

        // Clients' timeouts set no target for the pool, but a pool that refuses requests for them is full.
        let is_full = pool.is_overloaded_by(TargetSource::Timeout, i32::MIN, now);
        let answering = engines.iter().filter(|engine| engine.can_answer()).count();
        let by_refusals = if is_full { scale * answering as f64 } else { 0.0 };
        let by_sessions = if answering > 0 { pool.sessions.counts().engines_needed } else { 0.0 };
        by_ttft.max(by_tpot).max(by_memory).max(by_refusals).max(by_sessions)
    }
}

/// Moves `figure` by `gain` of the way to `sample`.
fn approach(figure: &mut f64, sample: f64, gain: f64) {
    *figure += (sample - *figure) * gain;
}
