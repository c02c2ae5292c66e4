//! The tickets of one priority, in an order that is fair between tenants by tokens.
//!
//! This is the virtual token counter of arXiv 2401.00588: the tenant that has been served least goes
//! next, and one that was away starts level with those who wait, so idling earns no credit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::TicketId;
use super::lasting::Growth;
use crate::request::TenantId;

#[derive(Default)]
pub(super) struct Lane {
    /// Those who wait, and those who have had more than the ones who do.
    tenants: BTreeMap<TenantId, TenantTickets>,
    waiting_tokens: u64,
    tickets: usize,
    /// Grants to higher tiers since this one's last.
    pub passed_over: u32,
    /// As of its last ticket.
    pub is_background: bool,
    /// By [`TargetSource`](crate::request::TargetSource).
    pub growth: [Growth; 2],
}

#[derive(Default)]
struct TenantTickets {
    served_tokens: u64,
    /// With the tokens of each. Ids rise, so this is the order of arrival.
    tickets: BTreeMap<TicketId, u64>,
}

/// One pass over a lane, which may lose tickets meanwhile. The heap holds each tenant's next turn.
pub(super) struct Turns(BinaryHeap<Reverse<Turn>>);

/// Turns are ordered by their fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// What the tenant will have had by then.
    served_tokens: u64,
    ticket: TicketId,
    tenant: TenantId,
}

impl Lane {
    pub fn is_empty(&self) -> bool {
        self.tickets == 0
    }

    pub fn len(&self) -> usize {
        self.tickets
    }

    pub fn waiting_tokens(&self) -> u64 {
        self.waiting_tokens
    }

    pub fn push(&mut self, tenant: TenantId, id: TicketId, tokens: u64) {
        let level = self.waiting().map(|tenant| tenant.served_tokens).min().unwrap_or(0);
        self.tenants.retain(|_, tenant| !tenant.tickets.is_empty() || tenant.served_tokens > level);
        let tenant = self
            .tenants
            .entry(tenant)
            .or_insert_with(|| TenantTickets { served_tokens: level, ..TenantTickets::default() });
        tenant.tickets.insert(id, tokens);
        self.waiting_tokens += tokens;
        self.tickets += 1;
    }

    pub fn remove(&mut self, tenant: TenantId, id: TicketId) {
        if let Some(tenant) = self.tenants.get_mut(&tenant)
            && let Some(tokens) = tenant.tickets.remove(&id)
        {
            self.waiting_tokens -= tokens;
            self.tickets -= 1;
        }
    }

    pub fn note_grant(&mut self, tenant: TenantId, tokens: u64) {
        self.passed_over = 0;
        self.tenants.entry(tenant).or_default().served_tokens += tokens;
    }

    /// The newest ticket of the tenant that has the most tickets.
    pub fn last_of_longest(&self) -> Option<TicketId> {
        let longest = self.waiting().max_by_key(|tenant| (tenant.tickets.len(), tenant.last_ticket()))?;
        longest.last_ticket()
    }

    pub fn turns(&self) -> Turns {
        let mut turns = Vec::new();
        for (&tenant, TenantTickets { served_tokens, tickets, .. }) in &self.tenants {
            if let Some(&ticket) = tickets.keys().next() {
                turns.push(Reverse(Turn { served_tokens: *served_tokens, ticket, tenant }));
            }
        }
        Turns(turns.into())
    }

    /// The first ticket of each tenant that waits, in the order of their turns.
    pub fn heads(&self) -> impl Iterator<Item = TicketId> {
        let Turns(mut turns) = self.turns();
        std::iter::from_fn(move || turns.pop()).map(|Reverse(turn)| turn.ticket)
    }

    fn waiting(&self) -> impl Iterator<Item = &TenantTickets> {
        self.tenants.values().filter(|tenant| !tenant.tickets.is_empty())
    }
}

impl TenantTickets {
    fn last_ticket(&self) -> Option<TicketId> {
        self.tickets.keys().next_back().copied()
    }
}

impl Turns {
    pub fn next(&mut self, lane: &Lane) -> Option<TicketId> {
        let Reverse(Turn { served_tokens, ticket, tenant }) = self.0.pop()?;
        let mut tickets = lane.tenants[&tenant].tickets.range(ticket..);
        if let Some((_, tokens)) = tickets.next()
            && let Some((&next, _)) = tickets.next()
        {
            self.0.push(Reverse(Turn { served_tokens: served_tokens + tokens, ticket: next, tenant }));
        }
        Some(ticket)
    }
}
