//! Where cold turns wait while a pool's caches are full of [sessions](crate::sessions).
//!
//! They are apart from the other tickets, so that nothing queues behind them.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Queue, Ticket, TicketId};
use crate::Time;
use crate::candidate::Candidate;
use crate::engine::EngineId;
use crate::request::{QUEUE_SHARE, Recall, Request};
use crate::router::{self, Grant, Obstacle, Placement, Strictness};
use crate::sessions::{PATIENCE, Stage};

/// Room comes with the pool's surveys of its sessions, which are further apart than this.
const RETRY: Duration = Duration::from_millis(100);
/// A turn that waits for its own engine may lose its history meanwhile, so it is looked up again this often.
pub(super) const RECALL_INTERVAL: Duration = Duration::from_secs(1);
/// A turn that no engine could take anyway must not stop those behind it.
const MAX_BLOCKED: usize = 4;

/// The lesser goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub priority: Reverse<i32>,
    keeps_place: Reverse<bool>,
}

/// How a ticket waits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Waiting {
    Ordinary,
    /// As a turn, for as long as its tier or its client allows.
    BoundedTurn,
    /// As a turn, which goes in after [`PATIENCE`] whatever that costs.
    PatientTurn,
}

/// Lets a turn wait whatever its targets.
pub(super) fn make_patient(request: &mut Request) -> Waiting {
    let own_bound = request.tier.max_queue.or(request.patience.map(|patience| patience.mul_f64(QUEUE_SHARE)));
    request.tier.max_queue = Some(own_bound.unwrap_or(PATIENCE));
    if own_bound.is_some() { Waiting::BoundedTurn } else { Waiting::PatientTurn }
}

impl<T> Queue<T> {
    /// Looks a turn up among the sessions, and holds it unless an engine has nearly all of it.
    pub(super) fn hold_if_cold(&mut self, id: TicketId, candidates: &[Candidate], now: Time) {
        let recall = self.recall_anew(id, now);
        let sessions = &self.pool.sessions;
        let ticket = self.tickets.get_mut(&id).expect("only a ticket is held");
        // A ticket from before the caches were crowded has no signs of life, and keeps its own deadline.
        let turn = sessions.turn(&ticket.request, Stage::Held).filter(|_| ticket.waiting != Waiting::Ordinary);
        self.unseen_since = Some(now);
        let is_home =
            |it: &Candidate| it.is_sound(now) && uncached_tokens(&ticket.request, it) <= sessions.cold_tokens();
        let is_warm = candidates.iter().any(is_home);
        let Some(turn) = turn.filter(|_| !is_warm) else { return };

        let Ticket { request, tokens, .. } = &*ticket;
        let rank = Rank { priority: Reverse(request.tier.priority), keeps_place: Reverse(recall.keeps_place) };
        self.held.entry(rank).or_default().push(request.tenant, id, *tokens);
        if let Some(lane) = self.lanes.get_mut(&rank.priority) {
            lane.remove(request.tenant, id);
        }
        ticket.rank = Some(rank);
        ticket.obstacle = Some(Obstacle::Sessions);
        self.pool.report_turn(turn);
        self.next_held_retry = now;
    }

    pub(super) fn serve_held(&mut self, candidates: &[Candidate], now: Time) {
        if now < self.next_held_retry {
            return;
        }
        self.next_held_retry = now + RETRY;
        let mut blocked = 0;
        for rank in Vec::from_iter(self.held.keys().copied()) {
            let mut turns = self.held[&rank].turns();
            while blocked < MAX_BLOCKED
                && let Some(id) = turns.next(&self.held[&rank])
            {
                self.recall_anew(id, now);
                let request = &self.tickets[&id].request;
                let closed = self.closed_to(request, rank, candidates);
                match router::place(&self.pool, candidates, request, &closed, Strictness::Calm, now) {
                    Placement::Granted(grant) => self.grant_turn(id, grant, now),
                    Placement::Refused(refusal) => self.settle(id, Err(refusal)),
                    Placement::Blocked { .. } | Placement::Turn => blocked += 1,
                }
            }
        }
    }

    /// The turn has waited for as long as it may. Late is better than refused.
    pub(super) fn force(&mut self, id: TicketId, candidates: &[Candidate], now: Time) {
        self.recall_anew(id, now);
        let request = &self.tickets[&id].request;
        match router::place(&self.pool, candidates, request, &[], Strictness::LastChance, now) {
            Placement::Granted(grant) => self.grant_turn(id, grant, now),
            _ => self.refuse(id, now),
        }
    }

    /// The ticket is leaving the queue.
    pub(super) fn release(&mut self, id: TicketId, request: &Request, rank: Rank) {
        if let Some(lane) = self.held.get_mut(&rank) {
            lane.remove(request.tenant, id);
        }
        if let Some(turn) = self.pool.sessions.turn(request, Stage::Left) {
            self.pool.report_turn(turn);
        }
    }

    pub(super) fn recall_anew(&mut self, id: TicketId, now: Time) -> Recall {
        let sessions = &self.pool.sessions;
        let Ticket { request, recalled_at, .. } = self.tickets.get_mut(&id).expect("only a ticket is looked up");
        *recalled_at = now;
        let recall = sessions.turn(request, Stage::Held).map(|turn| sessions.table().recall(&turn));
        *request.recall.insert(recall.unwrap_or_default())
    }

    fn grant_turn(&mut self, id: TicketId, mut grant: Grant, now: Time) {
        let Ticket { ref request, tokens, rank, .. } = self.tickets[&id];
        let Some(lane) = rank.and_then(|rank| self.held.get_mut(&rank)) else { return self.grant(id, grant, now) };
        lane.note_grant(request.tenant, tokens);
        grant.grounds.was_held = now > request.since + RETRY;
        self.settle(id, Ok(grant));
    }

    /// The engines on which the request would now push out too much.
    fn closed_to(&self, request: &Request, rank: Rank, candidates: &[Candidate]) -> Vec<EngineId> {
        let sessions = &self.pool.sessions;
        let table = sessions.table();
        let Reverse(keeps_place) = rank.keeps_place;
        let is_next = keeps_place || sessions.turn(request, Stage::Held).is_none_or(|turn| table.is_next(&turn));
        // A cold prefill stalls its engine for seconds, so half of the pool is kept for what is short.
        let answering = || candidates.iter().filter(|candidate| candidate.can_answer());
        let stalled = answering().filter(|it| it.engine.ledger.total_load().prefill_tokens > sessions.cold_tokens());
        let may_stall = 2 * stalled.count() < answering().count();
        let is_closed = |candidate: &&Candidate| {
            let Some(cache) = table.cache(candidate).filter(|cache| cache.shields_from(request.tier.priority)) else {
                return false;
            };
            let tokens = uncached_tokens(request, candidate);
            tokens > sessions.cold_tokens() && !(may_stall && cache.admits(tokens, is_next))
        };
        candidates.iter().filter(is_closed).map(|candidate| candidate.engine.id).collect()
    }
}

fn uncached_tokens(request: &Request, candidate: &Candidate) -> u64 {
    let by_map = request.demand.prompts.iter().map(|prompt| u64::from(candidate.prefixes.cached_tokens(prompt))).sum();
    let cached_tokens = match request.recall {
        Some(recall) if recall.home == Some(candidate.key) => recall.cached_tokens(by_map),
        _ => by_map,
    };
    request.demand.prompt_tokens() - cached_tokens
}
