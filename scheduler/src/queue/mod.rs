//! Where a pool's requests wait while no engine can take them. A queue has one owner, its own thread.
//!
//! Tickets are tried by tier, and within a tier fairly between tenants. An engine is chosen only on
//! leaving. A ticket that waits for room keeps the emptiest engine from those behind it, so that small
//! requests cannot starve a large one; they may still use the other engines.
//!
//! A ticket that waits by its tier's targets is served late rather than refused, until the queue shows
//! [lasting overload](lasting). From then on, what cannot start in time is refused at once.
//!
//! Each gateway has its own queue. A ticket that one elsewhere should go before takes no room until
//! that gateway has had the time to see the room, and to take it.

mod held;
mod lane;
mod lasting;
mod pace;
mod reclaim;
mod tenants;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use held::{Rank, Waiting};
use lane::Lane;
use lasting::{Counts, Growth, Shedding};
use pace::GrantPace;
use reclaim::Reclaims;
use tenants::{Elsewhere, Standings, TenantRates};

use crate::Time;
use crate::attempt::GRACE;
use crate::candidate::Candidate;
use crate::engine::{EngineId, EngineKey};
use crate::ledger::LONG_PREFILL_TOKENS;
use crate::others::{Claim, Decisions, Waiter};
use crate::request::{Class, Request};
use crate::router::{self, Grant, Obstacle, Placement, Refusal, Strictness};
use crate::scheduler::Scheduler;

/// Prefill drains with time alone, so waiting tickets are tried this often even if nothing wakes us.
const RETRY: Duration = Duration::from_millis(10);
/// Such a poll gives up after this many tickets that cannot go, and those in between after a few.
const MAX_BLOCKED: usize = 128;
const MAX_BLOCKED_BETWEEN: usize = 16;
const FIRST_ORDINARY_ID: u64 = 1 << 63;
/// A lower tier goes first once higher ones have had this many grants in a row.
const MAX_PASSED_OVER: u32 = 16;
/// The time for news to reach another gateway's queue, and for its grant to be heard of here.
const COURTESY: Duration = Duration::from_millis(60);
/// Other gateways are told of the first so many tenants that wait here.
const MAX_CLAIMS: usize = 32;
const RETRY_AFTER: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TicketId(u64);

/// A ticket's payload and its fate. Dropping an unclaimed grant releases it.
pub type Settled<T> = (T, Result<Grant, Refusal>);

/// `T` is whatever takes the outcome back to the request.
pub struct Queue<T> {
    pool: Arc<Scheduler>,
    max_tickets: usize,
    tickets: AHashMap<TicketId, Ticket<T>>,
    lanes: BTreeMap<Reverse<i32>, Lane>,
    held: BTreeMap<Rank, Lane>,
    deadlines: BTreeSet<(Time, TicketId)>,
    outcomes: Vec<Settled<T>>,
    pace: GrantPace,
    reclaims: Reclaims,
    tenant_rates: TenantRates,
    /// As of the last poll.
    elsewhere: Elsewhere,
    /// By [`TargetSource`](crate::request::TargetSource).
    shedding: [Shedding; 2],
    next_id: u64,
    next_retry: Time,
    next_held_retry: Time,
    /// When a ticket came in that no poll has seen.
    unseen_since: Option<Time>,
}

struct Ticket<T> {
    request: Request,
    payload: T,
    tokens: u64,
    deadline: Time,
    /// Why the request could not go when it was last tried.
    obstacle: Option<Obstacle>,
    /// Since when the request could have gone, if it has left the room to another gateway.
    placeable_since: Option<Time>,
    /// The engine that the ticket keeps from those behind it, on other gateways too.
    reserved: Option<EngineKey>,
    waiting: Waiting,
    recalled_at: Time,
    /// Its lane, if the ticket is [held].
    rank: Option<Rank>,
}

impl<T> Ticket<T> {
    /// Keeping an engine makes those behind the ticket late too, so that is for when time runs short.
    fn may_reserve(&self, now: Time) -> bool {
        let since = self.request.since;
        !self.request.waits_by_targets() || now >= since + self.deadline.saturating_sub(since) / 2
    }
}

impl<T> Queue<T> {
    pub fn new(pool: Arc<Scheduler>, max_tickets: usize) -> Self {
        Self {
            pool,
            max_tickets,
            tickets: AHashMap::new(),
            lanes: BTreeMap::new(),
            held: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            outcomes: Vec::new(),
            pace: GrantPace::default(),
            reclaims: Reclaims::default(),
            tenant_rates: TenantRates::default(),
            elsewhere: Elsewhere::default(),
            shedding: Default::default(),
            next_id: 0,
            next_retry: Time::ZERO,
            next_held_retry: Time::ZERO,
            unseen_since: None,
        }
    }

    /// Tickets that are over a lowered limit stay.
    pub fn set_max_tickets(&mut self, max_tickets: usize) {
        self.max_tickets = max_tickets;
    }

    pub fn len(&self) -> usize {
        self.tickets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// Takes a request that was told to wait. Its outcome, even an immediate one, comes from [`Self::poll`].
    pub fn handle_ticket(&mut self, mut request: Request, payload: T, now: Time) -> TicketId {
        // A request that has given way goes before those that have yet to run.
        let id = TicketId(if request.stops == 0 { FIRST_ORDINARY_ID + self.next_id } else { self.next_id });
        self.next_id += 1;
        let tokens = self.pool.work_of(&request);
        let is_turn = self.pool.sessions.may_hold(&request);
        let waiting = if is_turn { held::make_patient(&mut request) } else { Waiting::Ordinary };
        let deadline = request.deadline(self.pool.expected_output(&request));
        let waits_by_targets = request.waits_by_targets();

        if self.lanes.is_empty() {
            self.pace = GrantPace::starting(now);
        }
        self.tenant_rates.note_ticket(request.tenant, tokens, now);
        let lane = self.lanes.entry(Reverse(request.tier.priority)).or_default();
        lane.push(request.tenant, id, tokens);
        lane.is_background = request.is_background();
        if waits_by_targets {
            lane.growth[request.class().source as usize].note_ticket(now);
        }
        self.deadlines.insert((deadline, id));
        let ticket = Ticket {
            request,
            payload,
            tokens,
            deadline,
            obstacle: None,
            placeable_since: None,
            reserved: None,
            waiting,
            recalled_at: now,
            rank: None,
        };
        self.tickets.insert(id, ticket);
        // In the lowest tier, the tenant with the most tickets makes room, so that a flood cannot lock others out.
        if self.tickets.len() > self.max_tickets
            && let Some(last) = self.lowest_lane().and_then(Lane::last_of_longest)
        {
            self.refuse(last, now);
        }
        self.unseen_since.get_or_insert(now);
        self.publish();
        id
    }

    /// The client has left. Returns the payload, unless the ticket's outcome is already decided.
    pub fn handle_cancel(&mut self, id: TicketId) -> Option<T> {
        let ticket = self.remove(id);
        self.publish();
        ticket.map(|ticket| ticket.payload)
    }

    /// Call it after a ticket, a wake or a new snapshot, and at [`Self::next_deadline`].
    pub fn poll(&mut self, candidates: &[Candidate], now: Time) -> Vec<Settled<T>> {
        self.pool.waiters.rearm_wake();
        self.unseen_since = None;
        let is_retry = now >= self.next_retry;
        if is_retry {
            self.next_retry = now + RETRY;
        }
        let max_blocked = if is_retry { MAX_BLOCKED } else { MAX_BLOCKED_BETWEEN };
        self.elsewhere = Elsewhere::of(&self.pool.others.picture().claims);
        self.serve(candidates, max_blocked, now);
        self.reclaims.lift_unasked();
        self.serve_held(candidates, now);
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= now
        {
            self.expire(id, candidates, now);
        }
        self.publish();
        if is_retry || self.lanes.is_empty() {
            self.publish_claims(now);
        }
        std::mem::take(&mut self.outcomes)
    }

    /// When to poll if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        if self.unseen_since.is_some() {
            return self.unseen_since;
        }
        let &(deadline, _) = self.deadlines.first()?;
        Some(deadline.min(if self.lanes.is_empty() { self.next_held_retry } else { self.next_retry }))
    }

    fn serve(&mut self, candidates: &[Candidate], max_blocked: usize, now: Time) {
        let mut reserved = Vec::<EngineId>::new();
        let mut blocked = 0;
        for key in self.lane_order(now) {
            let mut turns = self.lanes[&key].turns();
            while blocked < max_blocked
                && let Some(id) = turns.next(&self.lanes[&key])
            {
                let request = &self.tickets[&id].request;
                let is_overloaded =
                    self.pool.refuses(request.class(), now) && !self.standings(now).is_light(request.tenant);
                let strictness = if is_overloaded { Strictness::Overload } else { Strictness::Calm };
                if self.leaves_room_to_others(id, candidates, strictness, now) {
                    blocked += 1;
                    let kept = self.tickets[&id].reserved;
                    reserved.extend(candidates.iter().find(|it| Some(it.key) == kept).map(|it| it.engine.id));
                    continue;
                }
                let mut closed = self.reserved_elsewhere(id, candidates, now);
                closed.extend(&reserved);
                let ticket = self.tickets.get_mut(&id).expect("every ticket of a lane is in the queue");
                if now >= ticket.recalled_at + held::RECALL_INTERVAL {
                    ticket.request.recall = None;
                }
                let request = &ticket.request;
                let class = request.class();
                match router::place(&self.pool, candidates, request, &closed, strictness, now) {
                    Placement::Granted(grant) => {
                        self.grant(id, grant, now);
                        let has_shed = self.check_growth(class, now);
                        if has_shed {
                            break;
                        }
                    }
                    Placement::Refused(refusal) => self.settle(id, Err(refusal)),
                    Placement::Turn => self.hold_if_cold(id, candidates, now),
                    Placement::Blocked { reserve, obstacle, reclaim } => {
                        ticket.obstacle = obstacle;
                        ticket.placeable_since = None;
                        if is_overloaded && request.waits_by_targets() {
                            self.shed(id, now);
                            continue;
                        }
                        blocked += 1;
                        if let Some((engine, shortage)) = reclaim
                            && let Some(candidate) = candidates.iter().find(|it| it.engine.id == engine)
                        {
                            self.reclaims.ask(&candidate.engine, shortage, now);
                        }
                        ticket.reserved = None;
                        if let Some(engine) = reserve
                            && ticket.may_reserve(now)
                        {
                            reserved.push(engine);
                            ticket.reserved = candidates.iter().find(|it| it.engine.id == engine).map(|it| it.key);
                        }
                    }
                }
            }
        }
    }

    /// Of two with one priority, the longer.
    fn lowest_lane(&self) -> Option<&Lane> {
        let held = self.held.iter().map(|(rank, lane)| (&rank.priority, lane));
        let lanes = self.lanes.iter().chain(held).filter(|(_, lane)| !lane.is_empty());
        lanes.max_by_key(|(priority, lane)| (**priority, lane.len())).map(|(_, lane)| lane)
    }

    fn standings(&self, now: Time) -> Standings<'_> {
        self.tenant_rates.with(&self.elsewhere, now)
    }

    /// The engines that better claims on other gateways are keeping.
    fn reserved_elsewhere(&self, id: TicketId, candidates: &[Candidate], now: Time) -> Vec<EngineId> {
        let standings = self.standings(now);
        let mut engines = Vec::new();
        for key in standings.ahead_of(&self.tickets[&id].request).filter_map(|waiter| waiter.reserved) {
            engines.extend(candidates.iter().find(|it| it.key == key).map(|it| it.engine.id));
        }
        engines
    }

    /// Whether the ticket could go, but must give a better claim on another gateway its chance first.
    fn leaves_room_to_others(
        &mut self,
        id: TicketId,
        candidates: &[Candidate],
        strictness: Strictness,
        now: Time,
    ) -> bool {
        let Ticket { request, placeable_since, .. } = &self.tickets[&id];
        let has_given_chance = placeable_since.is_some_and(|since| now >= since + COURTESY);
        if has_given_chance || self.standings(now).ahead_of(request).next().is_none() {
            return false;
        }
        let is_placeable = router::is_placeable(&self.pool, candidates, request, strictness, now);
        let ticket = self.tickets.get_mut(&id).expect("it was just seen");
        if is_placeable {
            ticket.placeable_since.get_or_insert(now);
        }
        is_placeable
    }

    /// By priority, except that lanes which have been passed over too often go first. One that must yield to a
    /// higher tier would only use up the poll, and background work never goes first.
    fn lane_order(&self, now: Time) -> Vec<Reverse<i32>> {
        let is_promoted = |key: &Reverse<i32>| {
            let lane = &self.lanes[key];
            !lane.is_background && lane.passed_over >= MAX_PASSED_OVER && !self.pool.refuses_above(key.0, now)
        };
        let mut keys = Vec::from_iter(self.lanes.keys().copied());
        keys.sort_by_cached_key(|key| (!is_promoted(key), *key));
        keys
    }

    /// Settles a ticket whose deadline has come.
    fn expire(&mut self, id: TicketId, candidates: &[Candidate], now: Time) {
        if self.tickets[&id].waiting == Waiting::PatientTurn {
            self.force(id, candidates, now);
            return;
        }
        self.recall_anew(id, now);
        let request = &self.tickets[&id].request;
        if !request.waits_by_targets() {
            self.refuse(id, now);
            return;
        }
        // Late is better than refused, unless the client will have left.
        if request.patience.is_some() {
            self.shed(id, now);
            return;
        }
        let class = request.class();
        let placement = router::place(&self.pool, candidates, request, &[], Strictness::LastChance, now);
        let Placement::Granted(grant) = placement else {
            self.refuse(id, now);
            return;
        };
        let is_stall = grant.attempt.engine().ledger.pending_prefill(now).age > GRACE.as_secs_f64();
        self.grant(id, grant, now);
        if !is_stall {
            if let Some(growth) = self.growth(class) {
                growth.note_forced();
            }
            self.check_growth(class, now);
        }
    }

    /// Says whether the queue has shown overload, and so has lost tickets.
    fn check_growth(&mut self, class: Class, now: Time) -> bool {
        let Some(growth) = self.growth(class) else { return false };
        let is_lasting = growth.check(now);
        if is_lasting {
            self.begin_overload(class, now);
        }
        is_lasting
    }

    fn growth(&mut self, class: Class) -> Option<&mut Growth> {
        let lane = self.lanes.get_mut(&Reverse(class.priority))?;
        Some(&mut lane.growth[class.source as usize])
    }

    /// Those who wait are late already, and would make everyone after them late too. Light tenants are
    /// spared, unless they are what is left of the queue in an overload that is already known.
    fn begin_overload(&mut self, class: Class, now: Time) {
        let was_overloaded = self.pool.refuses(class, now);
        let mut must_go = Vec::new();
        for &(_, id) in &self.deadlines {
            let request = &self.tickets[&id].request;
            let is_spared = !was_overloaded && self.standings(now).is_light(request.tenant);
            if request.class() == class && request.waits_by_targets() && !is_spared {
                must_go.push(id);
            }
        }
        for id in must_go {
            self.shed(id, now);
        }
    }

    /// Refuses a ticket for overload, which the refusal begins or prolongs.
    fn shed(&mut self, id: TicketId, now: Time) {
        let request = &self.tickets[&id].request;
        let Class { priority, source } = request.class();
        // Such a refusal is the higher tier's doing. If it counted, it would keep that tier's overload going.
        if self.pool.refuses_above(priority, now) {
            return self.refuse(id, now);
        }
        let overload = self.pool.overload(source);
        overload.note_refusal();
        let Decisions { grants, refusals } = self.pool.decisions();
        let counts = Counts { grants, refusals: refusals[source as usize] };
        let is_overloaded_elsewhere = self.pool.is_overloaded_elsewhere(source, priority);
        let until = self.shedding[source as usize].note_refusal(counts, is_overloaded_elsewhere, now);
        let is_short = request.demand.prompt_tokens() <= LONG_PREFILL_TOKENS;
        overload.set(priority, until, grants, is_short.then(|| self.pool.attempts()), now);
        self.refuse(id, now);
    }

    fn grant(&mut self, id: TicketId, grant: Grant, now: Time) {
        let Ticket { request, tokens, .. } = &self.tickets[&id];
        self.pace.note_grant(*tokens, now);
        self.tenant_rates.note_grant(request.tenant, *tokens, now);
        for (Reverse(priority), lane) in &mut self.lanes {
            if *priority == request.tier.priority {
                lane.note_grant(request.tenant, *tokens);
            } else if *priority < request.tier.priority {
                lane.passed_over += 1;
            }
        }
        self.settle(id, Ok(grant));
    }

    /// Says to come back when those who now wait at its tier or above should have been served.
    fn refuse(&mut self, id: TicketId, now: Time) {
        let Ticket { ref request, obstacle, .. } = self.tickets[&id];
        if obstacle == Some(Obstacle::NoEngine) {
            self.settle(id, Err(Refusal::NoHealthyReplica));
            return;
        }
        let priority = request.tier.priority;
        let ahead: u64 = self.lanes.range(..=Reverse(priority)).map(|(_, lane)| lane.waiting_tokens()).sum();
        let wait = self.pace.time_for(ahead, now).unwrap_or_default();
        let retry_after = wait.clamp(*RETRY_AFTER.start(), *RETRY_AFTER.end());
        self.settle(id, Err(Refusal::Overloaded { retry_after, obstacle }));
    }

    fn settle(&mut self, id: TicketId, result: Result<Grant, Refusal>) {
        if let Some(ticket) = self.remove(id) {
            self.outcomes.push((ticket.payload, result));
        }
    }

    fn remove(&mut self, id: TicketId) -> Option<Ticket<T>> {
        let ticket = self.tickets.remove(&id)?;
        self.deadlines.remove(&(ticket.deadline, id));
        if let Some(rank) = ticket.rank {
            self.release(id, &ticket.request, rank);
            return Some(ticket);
        }
        let lane = self.lanes.get_mut(&Reverse(ticket.request.tier.priority))?;
        lane.remove(ticket.request.tenant, id);
        if ticket.request.waits_by_targets() {
            lane.growth[ticket.request.class().source as usize].note_leaving();
        }
        Some(ticket)
    }

    fn publish(&mut self) {
        self.lanes.retain(|_, lane| !lane.is_empty());
        self.held.retain(|_, lane| !lane.is_empty());
        if self.lanes.is_empty() {
            self.reclaims.lift_all();
        }
        let work = self.lanes.values().filter(|lane| !lane.is_background).map(Lane::waiting_tokens).sum();
        let highest_priority = self.lanes.keys().next().map(|priority| priority.0);
        self.pool.waiters.set(highest_priority, work);
    }

    fn publish_claims(&self, now: Time) {
        if !self.pool.others.are_listening() {
            return;
        }
        let mut claims = Vec::<Claim>::new();
        for id in self.lanes.values().flat_map(Lane::heads).take(MAX_CLAIMS) {
            let Ticket { ref request, reserved, .. } = self.tickets[&id];
            let waited_ms = now.saturating_sub(request.since).as_millis().try_into().unwrap_or(u32::MAX);
            let waiter = Waiter { priority: request.tier.priority, waited_ms, reserved };
            if claims.iter().all(|claim| claim.tenant != request.tenant) {
                claims.push(self.tenant_rates.claim(request.tenant, Some(waiter), now));
            }
        }
        // In overload nobody waits, but the others must still know who floods the pool.
        if let Some(heaviest) = self.tenant_rates.heaviest(now)
            && claims.iter().all(|claim| claim.tenant != heaviest)
        {
            claims.push(self.tenant_rates.claim(heaviest, None, now));
        }
        self.pool.others.set_own_claims(claims, now);
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        self.pool.waiters.set(None, 0);
    }
}
