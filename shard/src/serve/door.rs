//! Lets new requests into a shard only as fast as leaves its open streams flowing.
//!
//! The loop goes round all that is ready, so a stream's pause is the length of a round. Each round lets in a number of
//! requests that falls as rounds lengthen, and the rest wait here unread: by priority, and tenants in turn.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use futures_channel::oneshot;
use scheduler::request::TenantId;

use crate::io::runtime;

/// The requests that a short round lets in. That is some 3 ms of work.
const PLACES: usize = 32;
/// A round of this length lets in only one.
const LONGEST_ROUND: Duration = Duration::from_millis(20);
/// Once a tenant's request has waited in vain, any more than this many are refused at once.
const SHORT_LINE: usize = 2 * PLACES;

#[derive(Default)]
pub struct Door(RefCell<Lines>);

struct Lines {
    places: usize,
    waiting: BTreeMap<Position, Waiter>,
    /// Only those that have a request waiting.
    tenants: AHashMap<TenantId, Line>,
    /// Of the request that was last let in.
    turn: u64,
    arrivals: u64,
    keeper: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    priority: Reverse<i32>,
    turn: u64,
    arrival: u64,
}

struct Waiter {
    tenant: TenantId,
    /// Gets whether the tenant is flooding the shard.
    call: oneshot::Sender<bool>,
}

#[derive(Default)]
struct Line {
    length: usize,
    last_turn: u64,
    /// One of its requests has waited in vain, and the line has not been empty since.
    is_flooding: bool,
}

pub enum Entry<'d> {
    Now,
    Later(Ticket<'d>),
    Refused,
}

/// A place in line, which is given up when this is dropped.
pub struct Ticket<'d> {
    door: &'d Door,
    tenant: TenantId,
    position: Position,
    pub call: oneshot::Receiver<bool>,
}

impl Default for Lines {
    fn default() -> Self {
        Self { places: PLACES, waiting: BTreeMap::new(), tenants: AHashMap::new(), turn: 0, arrivals: 0, keeper: None }
    }
}

impl Lines {
    /// An idle shard has no rounds to count, and is not woken for them.
    fn needs_keeper(&self) -> bool {
        self.places <= PLACES / 2
    }

    fn leave(&mut self, tenant: TenantId) {
        let line = self.tenants.get_mut(&tenant).expect("each waiter is in its tenant's line");
        line.length -= 1;
        if line.length == 0 {
            self.tenants.remove(&tenant);
        }
    }
}

impl Door {
    /// A request that `can_wait` is never refused at once.
    pub fn knock(&self, tenant: TenantId, priority: i32, can_wait: bool) -> Entry<'_> {
        let lines = &mut *self.0.borrow_mut();
        if lines.places > 0 {
            lines.places -= 1;
            if lines.needs_keeper()
                && let Some(keeper) = lines.keeper.take()
            {
                keeper.wake();
            }
            return Entry::Now;
        }
        let line = lines.tenants.entry(tenant).or_default();
        if line.is_flooding && line.length >= SHORT_LINE && !can_wait {
            return Entry::Refused;
        }
        line.length += 1;
        line.last_turn = line.last_turn.max(lines.turn) + 1;
        lines.arrivals += 1;
        let position = Position { priority: Reverse(priority), turn: line.last_turn, arrival: lines.arrivals };
        let (call, called) = oneshot::channel();
        lines.waiting.insert(position, Waiter { tenant, call });
        Entry::Later(Ticket { door: self, tenant, position, call: called })
    }

    /// Times the loop's rounds, for as long as the shard runs.
    pub async fn keep(&self) {
        loop {
            poll_fn(|context| {
                let mut lines = self.0.borrow_mut();
                if lines.needs_keeper() {
                    return Poll::Ready(());
                }
                lines.keeper = Some(context.waker().clone());
                Poll::Pending
            })
            .await;
            let started = Instant::now();
            runtime::sleep(Duration::ZERO).await;
            self.begin_round(started.elapsed());
        }
    }

    fn begin_round(&self, last_round: Duration) {
        let lines = &mut *self.0.borrow_mut();
        let slack = LONGEST_ROUND.saturating_sub(last_round).div_duration_f64(LONGEST_ROUND);
        lines.places = ((slack * PLACES as f64) as usize).max(1);
        while lines.places > 0
            && let Some((position, waiter)) = lines.waiting.pop_first()
        {
            lines.places -= 1;
            lines.turn = position.turn;
            let _ = waiter.call.send(lines.tenants[&waiter.tenant].is_flooding);
            lines.leave(waiter.tenant);
        }
    }
}

impl Ticket<'_> {
    /// The request has waited for as long as it may.
    pub fn expire(self) {
        if let Some(line) = self.door.0.borrow_mut().tenants.get_mut(&self.tenant) {
            line.is_flooding = true;
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut lines = self.door.0.borrow_mut();
        if lines.waiting.remove(&self.position).is_some() {
            lines.leave(self.tenant);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shut_door() -> Door {
        let door = Door::default();
        for _ in 0..PLACES {
            assert!(matches!(door.knock(TenantId(0), 0, false), Entry::Now));
        }
        door
    }

    fn wait(door: &Door, tenant: u64, priority: i32) -> Ticket<'_> {
        match door.knock(TenantId(tenant), priority, false) {
            Entry::Later(ticket) => ticket,
            Entry::Now | Entry::Refused => panic!("it should have had to wait"),
        }
    }

    fn is_called(ticket: &mut Ticket) -> bool {
        matches!(ticket.call.try_recv(), Ok(Some(_)))
    }

    #[test]
    fn the_longer_a_round_the_fewer_it_lets_in() {
        let door = shut_door();
        let mut tickets = Vec::from_iter((0..100).map(|_| wait(&door, 1, 0)));
        for (round, expected) in [(Duration::ZERO, PLACES), (LONGEST_ROUND / 2, PLACES / 2), (9 * LONGEST_ROUND, 1)] {
            door.begin_round(round);
            assert_eq!(tickets.iter_mut().map(is_called).filter(|called| *called).count(), expected);
        }
    }

    #[test]
    fn a_higher_tier_goes_first_and_a_flood_takes_only_its_turns() {
        let door = shut_door();
        let _flood = Vec::from_iter((0..100).map(|_| wait(&door, 1, 0)));
        let mut neighbour = wait(&door, 2, 0);
        let mut higher = wait(&door, 3, 10);
        door.begin_round(LONGEST_ROUND);
        assert!(is_called(&mut higher));
        door.begin_round(LONGEST_ROUND);
        door.begin_round(LONGEST_ROUND);
        assert!(is_called(&mut neighbour));
    }

    #[test]
    fn after_a_wait_in_vain_a_flood_is_refused_at_once_until_its_line_is_empty() {
        let door = shut_door();
        let mut flood = Vec::from_iter((0..100).map(|_| wait(&door, 1, 0)));
        flood.remove(0).expire();
        assert!(matches!(door.knock(TenantId(1), 0, false), Entry::Refused));
        assert!(matches!(door.knock(TenantId(1), 0, true), Entry::Later(_)));
        drop(wait(&door, 2, 0));
        drop(flood);
        assert!(door.0.borrow().tenants.is_empty());
        let _next_burst = Vec::from_iter((0..100).map(|_| wait(&door, 1, 0)));
    }
}
