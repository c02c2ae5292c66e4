//! How many engines a pool needs for the work that it is offered. Times are in seconds.
//!
//! What the engines are doing is measured, whoever sent it, and scaled up by the share of our own
//! requests that was refused or still waits. Each target then sets a least number of engines.

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::candidate::Candidate;
use crate::engine::Role;
use crate::request::TTFT_PROMPT_TOKENS;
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
    last: Option<(Time, WorkTotals)>,
    #[serde(skip)]
    worked_at: Option<Time>,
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

    /// Offered work over what the pool can serve within its targets. With no engine, it is as if there were one.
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
        let Some((then, before)) = self.last.replace((now, work)).filter(|(then, _)| *then < now) else { return };
        let seconds = (now - then).as_secs_f64();
        let approach = |figure: &mut f64, sample: f64| *figure += (sample - *figure) * (seconds / MEMORY).min(1.0);
        approach(&mut self.offered, (work.offered - before.offered) as f64 / seconds);
        // With no engine at work, what the work took is remembered, so that the demand can still be sized.
        let is_working = candidates.iter().any(|candidate| candidate.is_live(now));
        if is_working {
            approach(&mut self.granted, (work.granted - before.granted) as f64 / seconds);
        }
        let scale = (self.offered + work.waiting as f64 / MINUTE) / self.granted.max(1e-9);
        let scale = scale.clamp(if is_working { 1.0 } else { 0.0 }, MAX_SCALE);
        let ttft = pool.strictest_ttft(None, now);
        let tpot = pool.strictest_tpot(None, now);
        for role in Role::ALL {
            let engines = || candidates.iter().filter(move |it| it.role == role);
            let (usage, latest) =
                (&mut self.usages[role as usize], engines().fold(Utilisation::default(), |sum, it| sum.with(it, now)));
            if is_working {
                approach(&mut usage.prefill, latest.prefill);
                approach(&mut usage.batches, latest.batches);
                approach(&mut usage.memory, latest.memory);
            }
            if work.offered > before.offered || work.waiting > 0 || latest.batches > 0.0 {
                self.worked_at = Some(now);
            }
            let mean = |figure: fn(&Candidate) -> f64| {
                engines().map(|it| figure(it)).sum::<f64>() / engines().count().max(1) as f64
            };
            let longest_prefill = mean(|it| it.speed.prefill_per_token) * TTFT_PROMPT_TOKENS as f64;
            let tightness = ttft.map_or(0.0, |target| (longest_prefill / target.as_secs_f64()).min(1.0));
            // More engines do nothing for a target that an empty step would miss.
            let empty_step = tpot
                .map(|target| mean(|it| it.speed.step_base) / target.as_secs_f64())
                .filter(|share| *share < MAX_BUSY);
            let (prefill, busy) = (scale * usage.prefill, scale * (usage.prefill + usage.batches));
            let by_ttft = busy / MAX_BUSY + SPARES * tightness * prefill.sqrt();
            let by_tpot = busy / (1.0 - empty_step.unwrap_or(0.0));
            let by_memory = busy + scale * usage.memory / (1.0 - pool.headroom());
            let serving = engines().filter(|it| it.is_serving()).count();
            let least = if serving == 0 && role == Role::Decode { 1.0 } else { f64::EPSILON };
            let is_in_use = self.worked_at.is_some_and(|at| (now - at).as_secs_f64() < MINUTE);
            let engines = if is_in_use { by_ttft.max(by_tpot).max(by_memory).max(least) } else { 0.0 };
            self.needs[role as usize] = Need { engines, serving };
        }
    }
}

impl Utilisation {
    fn with(self, candidate: &Candidate, now: Time) -> Self {
        let (ledger, speed, observed) = (&candidate.engine.ledger, candidate.speed, candidate.observed_at(now));
        let (load, foreign) = (ledger.load(), observed.map(|observed| observed.foreign).unwrap_or_default());
        let prefill = (ledger.prefill_rate(now) * speed.prefill_per_token).min(1.0);
        let weights = (1.0 - prefill) * (speed.step_base / speed.step(load.weight() + foreign.weight()).max(1e-9));
        let shared = observed.map_or(0.0, |observed| observed.sharing) * load.cached_tokens as f64;
        let held = (load.kv_tokens as f64 + foreign.kv_tokens as f64 - shared).max(0.0);
        Self {
            prefill: self.prefill + prefill,
            batches: self.batches + (1.0 - prefill - weights),
            memory: self.memory
                + candidate.capacity.map_or(0.0, |capacity| weights * held / capacity.kv_tokens.max(1) as f64),
        }
    }
}
