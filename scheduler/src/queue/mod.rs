//! Where a pool's requests wait while no replica can take them. It has one owner, its own thread.
//!
//! Tickets are tried by tier, and within a tier fairly between tenants. A replica is chosen only on
//! leaving. A ticket that waits for room keeps the emptiest replica from those behind it, so that small
//! requests cannot starve a large one; they may still use the other replicas.

mod lane;
#[cfg(test)]
mod tests;
mod traffic;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use lane::Lane;
use traffic::{Appetites, Drain};

use crate::Time;
use crate::pool::Pool;
use crate::replica::Candidate;
use crate::request::Request;
use crate::router::{self, Grant, Placement, QueuePlace, Refusal};

/// Prefill drains with time alone, so waiting tickets are tried this often even if nothing wakes us.
const RETRY: Duration = Duration::from_millis(10);
/// Such a poll gives up after this many tickets that cannot go, and those in between after a few.
const MAX_BLOCKED: usize = 128;
const MAX_BLOCKED_BETWEEN: usize = 16;
/// A ticket is refused at once if the wait ahead of it is this many times what it can afford.
const HOPELESS: u32 = 2;
/// A lower tier goes first once higher ones have had this many grants in a row.
const MAX_PASSED_OVER: u32 = 16;
/// An output token counts as this many prompt tokens, as in VTC (arXiv 2401.00588).
const OUTPUT_WEIGHT: u64 = 2;
const RETRY_AFTER: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TicketId(u64);

/// A ticket's payload and its fate. Dropping an unclaimed grant releases it.
pub type Outcome<T> = (T, Result<Grant, Refusal>);

/// `T` is whatever takes the outcome back to the request.
pub struct Queue<T> {
    pool: Arc<Pool>,
    max_tickets: usize,
    tickets: AHashMap<TicketId, Ticket<T>>,
    lanes: BTreeMap<Reverse<i32>, Lane>,
    deadlines: BTreeSet<(Time, TicketId)>,
    outcomes: Vec<Outcome<T>>,
    drain: Drain,
    appetites: Appetites,
    next_id: u64,
    next_retry: Time,
    /// When a ticket came in that no poll has seen.
    unseen_since: Option<Time>,
}

struct Ticket<T> {
    request: Request,
    payload: T,
    tokens: u64,
    deadline: Time,
}

impl<T> Queue<T> {
    pub fn new(pool: Arc<Pool>, max_tickets: usize) -> Self {
        Self {
            pool,
            max_tickets,
            tickets: AHashMap::new(),
            lanes: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            outcomes: Vec::new(),
            drain: Drain::default(),
            appetites: Appetites::default(),
            next_id: 0,
            next_retry: Time::ZERO,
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
    pub fn handle_ticket(&mut self, request: Request, payload: T, candidates: &[Candidate], now: Time) -> TicketId {
        let id = TicketId(self.next_id);
        self.next_id += 1;
        let output_tokens = self.pool.expected_output(&request);
        let outputs = request.demand.sequences().saturating_mul(u64::from(output_tokens) * OUTPUT_WEIGHT);
        let tokens = request.demand.prompt_tokens().saturating_add(outputs).min(u32::MAX.into());
        let steps = candidates.iter().map(|candidate| candidate.replica.speed().step_base);
        let deadline = request.deadline(output_tokens, steps.reduce(f64::min).unwrap_or(0.0));

        if self.is_empty() {
            self.drain = Drain::starting(now);
        }
        self.appetites.note_ticket(request.tenant, tokens, now);
        let lane = self.lanes.entry(Reverse(request.tier.priority)).or_default();
        // Whatever other tenants do, it waits behind its own.
        let least_wait = self.drain.time_for(lane.waiting_tokens_of(request.tenant), now).unwrap_or_default();
        lane.push(request.tenant, id, tokens);
        self.deadlines.insert((deadline, id));
        self.tickets.insert(id, Ticket { request, payload, tokens, deadline });
        if least_wait / HOPELESS > deadline.saturating_sub(now) {
            self.refuse(id, now);
        }
        // In the lowest tier, the tenant with the most tickets makes room, so that a flood cannot lock others out.
        if self.tickets.len() > self.max_tickets
            && let Some(last) = self.lanes.values().rev().find_map(Lane::last_of_longest)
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
    pub fn poll(&mut self, candidates: &[Candidate], now: Time) -> Vec<Outcome<T>> {
        self.pool.rearm_wake();
        self.unseen_since = None;
        let is_retry = now >= self.next_retry;
        if is_retry {
            self.next_retry = now + RETRY;
        }
        self.serve(candidates, if is_retry { MAX_BLOCKED } else { MAX_BLOCKED_BETWEEN }, now);
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.refuse(id, now);
        }
        self.publish();
        std::mem::take(&mut self.outcomes)
    }

    /// When to poll if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        self.unseen_since.or_else(|| self.deadlines.first().map(|&(deadline, _)| deadline.min(self.next_retry)))
    }

    fn serve(&mut self, candidates: &[Candidate], max_blocked: usize, now: Time) {
        let mut order: Vec<_> =
            self.lanes.iter().map(|(&key, lane)| (lane.passed_over < MAX_PASSED_OVER, key)).collect();
        order.sort_unstable();
        let (mut reserved, mut blocked) = (Vec::new(), 0);
        for (_, key) in order {
            let mut turns = self.lanes[&key].turns();
            while blocked < max_blocked
                && let Some(id) = turns.next(&self.lanes[&key])
            {
                let request = &self.tickets[&id].request;
                let queue_place =
                    QueuePlace { reserved: &reserved, is_light: self.appetites.is_light(request.tenant, now) };
                match router::place(&self.pool, candidates, request, &queue_place, now) {
                    Placement::Granted(grant) => self.grant(id, grant, now),
                    Placement::Refused(refusal) => self.settle(id, Err(refusal)),
                    Placement::TooLate if request.tier.max_queue.is_none() && request.tier.ttft.is_some() => {
                        self.refuse(id, now);
                    }
                    Placement::TooLate => blocked += 1,
                    Placement::Blocked { reserve } => {
                        blocked += 1;
                        reserved.extend(reserve);
                    }
                }
            }
        }
    }

    fn grant(&mut self, id: TicketId, grant: Grant, now: Time) {
        let Ticket { request, tokens, .. } = &self.tickets[&id];
        self.drain.note_grant(*tokens, now);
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
        let priority = self.tickets[&id].request.tier.priority;
        let ahead: u64 = self.lanes.range(..=Reverse(priority)).map(|(_, lane)| lane.waiting_tokens()).sum();
        let wait = self.drain.time_for(ahead, now).unwrap_or_default();
        self.pool.note_refusal(now);
        let retry_after = wait.clamp(*RETRY_AFTER.start(), *RETRY_AFTER.end());
        self.settle(id, Err(Refusal::Overloaded { retry_after }));
    }

    fn settle(&mut self, id: TicketId, result: Result<Grant, Refusal>) {
        if let Some(ticket) = self.remove(id) {
            self.outcomes.push((ticket.payload, result));
        }
    }

    fn remove(&mut self, id: TicketId) -> Option<Ticket<T>> {
        let ticket = self.tickets.remove(&id)?;
        self.deadlines.remove(&(ticket.deadline, id));
        self.lanes.get_mut(&Reverse(ticket.request.tier.priority))?.remove(ticket.request.tenant, id);
        Some(ticket)
    }

    fn publish(&mut self) {
        self.lanes.retain(|_, lane| !lane.is_empty());
        self.pool.set_highest_waiting(self.lanes.keys().next().map(|priority| priority.0));
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        self.pool.set_highest_waiting(None);
    }
}
