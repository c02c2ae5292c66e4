//! Lets several gateways route as one. Each tells the others what it does in a pool, in a [`Bulletin`].
//!
//! A pool's gossip has one owner, which carries the bulletins. What it hears goes into the same ledgers, prefix maps
//! and slots that this gateway's own requests fill, so a decision reads no message and waits for none. Whatever a
//! gateway has told is forgotten a [`LIFETIME`] later, and the scrapes then show its load as foreign.

mod bulletin;
mod engine;
mod newcomers;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
pub use bulletin::{Bulletin, SenderId};
use engine::SharedEngine;
use newcomers::Histories;

use crate::Time;
use crate::candidate::Candidate;
use crate::engine::EngineKey;
use crate::ledger::Load;
use crate::others::{Claim, Picture, Pressure, Totals};
use crate::prefix::Batch;
use crate::scheduler::Scheduler;

/// Between two polls, while this gateway has requests in the pool and others listen.
pub const TICK: Duration = Duration::from_millis(10);
/// The reader rests this long for each placement that it has heard of, up to a [`TICK`]. News that is rare is so
/// heard at once, and a torrent in batches.
const REST_PER_PLACEMENT: Duration = Duration::from_millis(1);
/// Between two whole bulletins.
const HEARTBEAT: Duration = Duration::from_millis(250);
const LIFETIME: Duration = Duration::from_millis(1_500);
/// Further senders are not listened to.
const MAX_GATEWAYS: usize = 256;
/// A bulletin takes no further prompt or history once it has this many groups of blocks, which is 300 kB.
const MAX_GROUPS: usize = 16_384;

type Engines = AHashMap<EngineKey, SharedEngine>;

pub struct Gossip {
    id: SenderId,
    pool: Arc<Scheduler>,
    started: Time,
    engines: Engines,
    gateways: BTreeMap<SenderId, OtherGateway>,
    /// What all other gateways have counted while we heard them.
    others_totals: Totals,
    histories: Histories,
    last_number: u64,
    next_heartbeat: Time,
    next_poll: Time,
    told: (Pressure, Vec<Claim>),
}

/// As of its last bulletin.
struct OtherGateway {
    number: u64,
    heard_at: Time,
    uptime: Duration,
    /// Whether it and we have mostly the same engines. Only then are its queue and its overload ours too.
    has_our_pool: bool,
    pressure: Pressure,
    totals: Totals,
    claims: Vec<Claim>,
}

/// Another gateway's part in a pool, for operators.
#[derive(serde::Serialize)]
pub struct Neighbour {
    #[serde(skip)]
    pub sender: SenderId,
    /// The engines that both gateways use.
    #[serde(rename = "replicas")]
    pub engines: usize,
    pub load: Load,
    pub has_waiters: bool,
    pub is_overloaded: bool,
}

impl Gossip {
    /// A shard calls `wake` when it has placed a request, at most once a [`TICK`]. `wake` must not block.
    pub fn new(id: SenderId, pool: Arc<Scheduler>, wake: impl Fn() + Send + Sync + 'static, now: Time) -> Self {
        pool.others.open_outbox(wake);
        Self {
            id,
            pool,
            started: now,
            engines: Engines::new(),
            gateways: BTreeMap::new(),
            others_totals: Totals::default(),
            histories: Histories::default(),
            last_number: 0,
            next_heartbeat: now,
            next_poll: now,
            told: Default::default(),
        }
    }

    /// Gives the bulletin to send, if there is anything to tell. Call it when [due](Self::is_due), which it is at
    /// [`Self::next_poll`] and after a wake.
    pub fn poll(&mut self, candidates: &[Candidate], now: Time) -> Option<Bulletin> {
        self.track(candidates);
        let is_whole = now >= self.next_heartbeat;
        if is_whole {
            self.next_heartbeat = now + HEARTBEAT;
            self.forget(now.saturating_sub(LIFETIME));
        }
        self.next_poll = self.next_heartbeat;
        if !is_whole && self.gateways.is_empty() {
            return None;
        }
        // Before the ledgers are read, so that they already count what is placed.
        let placements = self.take_placements();
        let turns = self.pool.others.take_turns();
        let mut engines = Vec::new();
        for candidate in candidates {
            if let Some(engine) = self.engines.get_mut(&candidate.key)
                && let Some(report) = engine.report(candidate, is_whole, now)
            {
                engines.push(report);
            }
        }
        let has_requests = candidates.iter().any(|candidate| candidate.engine.ledger.load().sequences > 0);
        let is_busy = has_requests || !placements.is_empty() || self.pool.waiters.work() > 0 || self.histories.owes();
        if is_busy && !self.gateways.is_empty() {
            self.next_poll = now + TICK;
        }
        let question = self.histories.ask(self.oldest_gateway(now), &self.engines, now);
        let answers = self.histories.answer(&self.engines);
        let state = (self.pool.own_pressure(now), self.pool.others.own_claims(now));
        let has_lists = !engines.is_empty() || !placements.is_empty() || !turns.is_empty() || !answers.is_empty();
        if !is_whole && !has_lists && question.is_none() && state == self.told {
            return None;
        }
        self.told = state.clone();
        let (pressure, claims) = state;
        self.last_number += 1;
        Some(Bulletin {
            sender: self.id,
            number: self.last_number,
            uptime_ms: now.saturating_sub(self.started).as_millis() as u64,
            is_whole,
            engines,
            placements,
            turns,
            pressure,
            totals: self.pool.own_totals(),
            claims,
            question,
            answers,
        })
    }

    pub fn is_due(&self, now: Time) -> bool {
        now >= self.next_poll || self.pool.others.take_summons()
    }

    pub fn next_poll(&self) -> Time {
        self.next_poll
    }

    /// Takes any gateway's bulletins about any pool, in any order. Our own, old ones and those about others'
    /// engines change nothing. Says how long to rest before reading more.
    pub fn handle_bulletins<'a>(&mut self, bulletins: impl IntoIterator<Item = &'a Bulletin>, now: Time) -> Duration {
        let mut has_news = false;
        let mut rest = Duration::ZERO;
        for bulletin in bulletins {
            if self.is_news(bulletin) {
                self.apply(bulletin, now);
                has_news = true;
                rest += REST_PER_PLACEMENT * bulletin.placements.len() as u32;
            }
        }
        if has_news {
            self.publish();
            self.pool.waiters.wake();
        }
        if self.histories.owes() {
            self.pool.others.wake();
        }
        rest.min(TICK)
    }

    pub fn neighbours(&self) -> Vec<Neighbour> {
        let neighbour = |(&sender, gateway): (_, &OtherGateway)| {
            let loads = || self.engines.values().filter_map(|engine| engine.load_of(sender));
            Neighbour {
                sender,
                engines: loads().count(),
                load: loads().fold(Load::default(), |sum, load| sum + load),
                has_waiters: gateway.pressure.waiting_work > 0,
                is_overloaded: gateway.pressure.overloads.iter().any(Option::is_some),
            }
        };
        self.gateways.iter().map(neighbour).collect()
    }

    fn is_news(&self, bulletin: &Bulletin) -> bool {
        match self.gateways.get(&bulletin.sender) {
            Some(gateway) => bulletin.number > gateway.number,
            None => {
                let has_room = self.gateways.len() < MAX_GATEWAYS;
                has_room && bulletin.sender != self.id && self.common_engines(bulletin) > 0
            }
        }
    }

    fn common_engines(&self, bulletin: &Bulletin) -> usize {
        bulletin.engines.iter().filter(|report| self.engines.contains_key(&report.key)).count()
    }

    fn apply(&mut self, bulletin: &Bulletin, now: Time) {
        let before = self.gateways.remove(&bulletin.sender);
        let mut has_our_pool = before.as_ref().is_some_and(|before| before.has_our_pool);
        if bulletin.is_whole {
            let common = self.common_engines(bulletin);
            if common == 0 {
                return;
            }
            has_our_pool = 2 * common > self.engines.len().max(bulletin.engines.len());
        }
        if let Some(before) = before
            && has_our_pool
        {
            self.others_totals = self.others_totals.plus(bulletin.totals.since(before.totals));
        }
        let gateway = OtherGateway {
            number: bulletin.number,
            heard_at: now,
            uptime: Duration::from_millis(bulletin.uptime_ms),
            has_our_pool,
            pressure: bulletin.pressure,
            totals: bulletin.totals,
            claims: bulletin.claims.clone(),
        };
        self.gateways.insert(bulletin.sender, gateway);
        // A history is older than the placements that come with it.
        self.histories.handle_bulletin(self.id, bulletin, &mut self.engines);
        for report in &bulletin.engines {
            if let Some(engine) = self.engines.get_mut(&report.key) {
                engine.handle_report(bulletin.sender, report, now);
            }
        }
        for (key, batch) in &bulletin.placements {
            if let Some(engine) = self.engines.get(key) {
                engine.prefixes.insert_batch(batch);
            }
        }
        if has_our_pool {
            for turn in &bulletin.turns {
                self.pool.sessions.handle_turn(turn.clone());
            }
        }
    }

    /// Follows the engines that join and leave.
    fn track(&mut self, candidates: &[Candidate]) {
        let is_tracked =
            |candidate: &Candidate| self.engines.get(&candidate.key).is_some_and(|it| it.stands_for(candidate));
        if self.engines.len() == candidates.len() && candidates.iter().all(is_tracked) {
            return;
        }
        let mut before = std::mem::take(&mut self.engines);
        for candidate in candidates {
            let kept = before.remove(&candidate.key).filter(|engine| engine.stands_for(candidate));
            self.engines.insert(candidate.key, kept.unwrap_or_else(|| SharedEngine::new(candidate)));
        }
    }

    /// Forgets what was last heard before `oldest`.
    fn forget(&mut self, oldest: Time) {
        self.gateways.retain(|_, gateway| gateway.heard_at >= oldest);
        for engine in self.engines.values_mut() {
            engine.forget(oldest);
        }
        self.publish();
    }

    fn publish(&self) {
        let mut picture = Picture { totals: self.others_totals, ..Picture::default() };
        for gateway in self.gateways.values().filter(|gateway| gateway.has_our_pool) {
            picture.pressure = picture.pressure.plus(gateway.pressure);
            picture.claims.extend(&gateway.claims);
        }
        let highest_waiting = picture.claims.iter().filter_map(|claim| claim.waiter).max();
        self.pool.waiters.set_elsewhere(highest_waiting.map(|waiter| waiter.priority));
        self.pool.others.set_picture(picture);
        self.pool.others.set_listening(!self.gateways.is_empty());
    }

    fn take_placements(&mut self) -> Vec<(EngineKey, Batch)> {
        // After a bulletin with placements, the next ones wait for the tick.
        self.pool.others.rearm_wake_if_idle();
        let mut placements = Vec::new();
        let mut groups = 0;
        while groups < MAX_GROUPS
            && let Some(placed) = self.pool.others.take_placement()
        {
            let Some(engine) = self.engines.get(&placed.engine) else { continue };
            let mut batch = Batch { groups: Vec::new(), unknown_tokens: placed.output_tokens };
            for prompt in &placed.demand.prompts {
                batch.groups.extend(engine.prefixes.groups(prompt).take(MAX_GROUPS.saturating_sub(batch.groups.len())));
            }
            groups += batch.groups.len();
            placements.push((placed.engine, batch));
        }
        placements
    }

    /// The one that has been in our pool for longest, if that is longer than we have.
    fn oldest_gateway(&self, now: Time) -> Option<SenderId> {
        // Until every gateway has been heard, the oldest so far may be as new as we are.
        if now < self.started + 2 * HEARTBEAT {
            return None;
        }
        let in_pool = self.gateways.iter().filter(|(_, gateway)| gateway.has_our_pool);
        let (&sender, oldest) = in_pool.max_by_key(|(_, gateway)| gateway.uptime)?;
        (oldest.uptime > now.saturating_sub(self.started)).then_some(sender)
    }
}

impl Drop for Gossip {
    fn drop(&mut self) {
        self.forget(Time::MAX);
    }
}
