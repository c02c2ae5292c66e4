//! The part of an engine that each snapshot replaces.

use std::sync::Arc;
use std::time::Duration;

use crate::Time;
use crate::adapters::AdapterId;
use crate::blocks::BLOCK_TOKENS;
use crate::engine::{Capacity, Engine, EngineKey, Role, Rotation};
use crate::prefix::PrefixMap;
use crate::scrape::{Observed, Scrape, TRUSTED_FOR};
use crate::speed::Speed;

/// What the prefix map assumes of an engine that does not tell: an 8B model on one A100.
const USUAL_CAPACITY: Capacity = Capacity { kv_tokens: 440_000, block_size: 16 };
/// An engine that joins or comes back starts at [`FIRST_SHARE`] of its traffic, and takes this long to reach all of it.
const RAMP: Duration = Duration::from_secs(10);
const FIRST_SHARE: f64 = 0.1;

/// An engine as the router sees it, as old as the last poll. The poller keeps one for each engine,
/// and publishes clones.
#[derive(Clone)]
pub struct Candidate {
    pub engine: Arc<Engine>,
    pub prefixes: Arc<PrefixMap>,
    pub key: EngineKey,
    pub role: Role,
    /// Whether the poller would send the engine requests: it answers its probes, is awake, and is not drained.
    pub healthy: bool,
    /// The engine does not answer, or sleeps, so the requests that it has will get nowhere.
    pub is_unresponsive: bool,
    /// When the engine joined a serving pool, or came back to one.
    pub ramp_start: Option<Time>,
    /// This and the next three are set by the [review](crate::review).
    pub rotation: Rotation,
    /// Those that no success has made up for.
    pub failures: u32,
    pub speed: Speed,
    /// How many times as long its steps take as they used to, or as its peers' do.
    pub slowness: f64,
    /// Whether [sessions](crate::sessions) fill much of its cache. The review sets this and the next too.
    pub is_crowded: bool,
    /// The highest priority among those, if they leave little of it.
    pub filled_by: Option<i32>,
    /// vLLM's `--max-model-len`, if known.
    pub context: Option<u32>,
    /// In the gateway's own zone, which decides only between close scores.
    pub is_local: bool,
    /// Change it with [`Self::set_capacity`]. While it is unknown, KV room holds nothing back.
    pub capacity: Option<Capacity>,
    /// Set by [`Self::handle_scrape`].
    pub observed: Option<Observed>,
    /// vLLM's `--max-loras`, if known.
    pub adapter_slots: Option<u32>,
    /// The adapters that the engine would accept a request for.
    pub adapters: Vec<AdapterId>,
}

impl Candidate {
    /// Healthy, at its full share, and with an empty cache.
    pub fn new(engine: Arc<Engine>, capacity: Option<Capacity>) -> Self {
        Self {
            key: EngineKey::of(&engine.name),
            engine,
            prefixes: Arc::new(PrefixMap::new(capacity.unwrap_or(USUAL_CAPACITY))),
            role: Role::Decode,
            healthy: true,
            is_unresponsive: false,
            ramp_start: None,
            rotation: Rotation::In,
            failures: 0,
            speed: Speed::USUAL,
            slowness: 1.0,
            is_crowded: false,
            filled_by: None,
            context: None,
            is_local: false,
            capacity,
            observed: None,
            adapter_slots: None,
            adapters: Vec::new(),
        }
    }

    /// An engine that comes back starts with a part of its share.
    pub fn set_healthy(&mut self, healthy: bool, now: Time) {
        if healthy && !self.healthy {
            self.ramp_start = Some(now);
        }
        self.healthy = healthy;
    }

    /// The empty step, as far as that has been seen. A fit that knows only an engine full of background work may put
    /// any share of the time down to the empty step, and higher tiers' targets would then seem out of reach.
    pub(crate) fn proven_step(&self) -> f64 {
        self.speed.step_base.min(self.engine.unfilled_step.get())
    }

    /// Whether the engine gets requests, if only on trial.
    pub fn is_serving(&self) -> bool {
        self.healthy && self.rotation != Rotation::Ejected
    }

    pub fn can_answer(&self) -> bool {
        self.is_serving() && self.role == Role::Decode
    }

    /// Whether this engine is worth leaving another for.
    pub fn is_live(&self, now: Time) -> bool {
        self.can_answer() && !self.engine.is_stalled(now)
    }

    /// Whether this engine is worth waiting for.
    pub(crate) fn is_sound(&self, now: Time) -> bool {
        self.is_live(now) && self.rotation == Rotation::In
    }

    /// In (0, 1]: the part of a full share of the traffic that the engine should get.
    pub fn ramp(&self, now: Time) -> f64 {
        if self.rotation == Rotation::Trial {
            return FIRST_SHARE;
        }
        match self.ramp_start {
            Some(start) => now.saturating_sub(start).div_duration_f64(RAMP).clamp(FIRST_SHARE, 1.0),
            None => 1.0,
        }
    }

    /// Call it as soon as the metrics arrive, since it compares them with the ledger as it is now.
    pub fn handle_scrape(&mut self, scrape: &Scrape, now: Time) {
        let observed = Observed::new(scrape, self.observed_at(now), &self.engine, self.capacity, now);
        self.engine.ledger.note_foreign_prefill(observed.foreign.prefill_tokens, now);
        self.prefixes.note_unknown_tokens(observed.foreign.prefill_tokens);
        for &adapter in &scrape.running_adapters {
            self.engine.slots.note_running(adapter, self.adapter_slots);
        }
        self.engine.vitals.set_activity(observed.activity);
        self.engine.vitals.set_missing(observed.census.missing(), observed.census.rises);
        self.observed = Some(observed);
    }

    /// The last scrape's findings, while they can be trusted.
    pub fn observed_at(&self, now: Time) -> Option<&Observed> {
        self.observed.as_ref().filter(|observed| now.saturating_sub(observed.activity.at) <= TRUSTED_FOR)
    }

    /// Either may be known without the other. A change starts a new prefix map.
    pub fn set_capacity(&mut self, kv_tokens: Option<u64>, block_size: Option<u32>) {
        let block_size = block_size.unwrap_or(USUAL_CAPACITY.block_size);
        let capacity = kv_tokens.map(|kv_tokens| Capacity { kv_tokens, block_size });
        let block_tokens = (block_size as usize).max(1).next_multiple_of(BLOCK_TOKENS);
        if capacity != self.capacity || block_tokens != self.prefixes.block_tokens() {
            let assumed = capacity.unwrap_or(Capacity { block_size, ..USUAL_CAPACITY });
            self.prefixes = Arc::new(PrefixMap::new(assumed));
        }
        self.capacity = capacity;
    }

    /// The engine has lost its cache and its adapters.
    pub fn handle_restart(&mut self) {
        self.prefixes.clear();
        self.engine.slots.forget_idle();
        self.adapters.clear();
        self.observed = None;
    }
}
