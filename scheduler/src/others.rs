//! What a pool's requests and its queue know of other gateways, and leave for them. The pool's
//! [gossip](crate::gossip) is at the other end. Without any, nothing is written here.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use crossbeam::queue::ArrayQueue;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::demand::Demand;
use crate::engine::EngineKey;
use crate::offers::Offered;
use crate::request::TenantId;
use crate::sessions::Turn;

/// Enough for 40,000 requests a second while Redis takes a tenth of one. Other gateways never hear of the rest.
const MAX_PLACEMENTS: usize = 4096;
const MAX_TURNS: usize = 512;
const CLAIMS_HOLD_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Others {
    are_listening: AtomicBool,
    picture: ArcSwap<Picture>,
    outbox: OnceLock<Outbox>,
    /// The tenants of this gateway's queue, and when it last told of them.
    own_claims: ArcSwap<(Vec<Claim>, Time)>,
}

struct Outbox {
    placements: ArrayQueue<Placed>,
    turns: ArrayQueue<Turn>,
    /// From a wake until the gossip has nothing left to send.
    is_woken: AtomicBool,
    /// From a wake until the gossip has seen it.
    is_summoned: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

/// The other gateways of a pool, taken together.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Picture {
    pub pressure: Pressure,
    pub totals: Totals,
    /// A tenant may have one from each gateway.
    pub claims: Vec<Claim>,
}

/// What one or more gateways' requests need of a pool now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Pressure {
    /// The [work](crate::Scheduler::work_of) in their queues.
    pub waiting_work: u64,
    /// The highest priority that is in overload, by [`TargetSource`](crate::request::TargetSource).
    pub overloads: [Option<i32>; 2],
    /// Among their last second's requests with targets.
    pub lowest_priority: Option<i32>,
    pub strictest_ttft: Option<Duration>,
    pub strictest_tpot: Option<Duration>,
}

/// What has been asked of a pool since some start. The figures may wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Totals {
    pub offered_work: u64,
    pub granted_work: u64,
    pub decisions: Decisions,
    pub offers: Offered,
}

/// The attempts that were granted, and the requests that were refused for overload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Decisions {
    pub grants: u64,
    /// By [`TargetSource`](crate::request::TargetSource).
    pub refusals: [u64; 2],
}

/// One tenant in one gateway's queue. The rates are in work a second, lately.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Claim {
    pub tenant: TenantId,
    pub brought: f32,
    pub served: f32,
    /// The first of its requests that wait, if any does.
    pub waiter: Option<Waiter>,
}

/// The greater goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct Waiter {
    pub priority: i32,
    pub waited_ms: u32,
    /// The engine whose room it waits for.
    pub reserved: Option<EngineKey>,
}

/// A request that this gateway has sent to an engine.
pub(crate) struct Placed {
    pub engine: EngineKey,
    pub demand: Arc<Demand>,
    pub output_tokens: u64,
}

impl Others {
    /// A pool has one gossip in its life, so later calls do nothing.
    pub fn open_outbox(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.outbox.get_or_init(|| Outbox {
            placements: ArrayQueue::new(MAX_PLACEMENTS),
            turns: ArrayQueue::new(MAX_TURNS),
            is_woken: AtomicBool::new(false),
            is_summoned: AtomicBool::new(false),
            wake: Box::new(wake),
        });
    }

    /// Has the gossip polled at once, unless that is due within a tick.
    pub fn wake(&self) {
        if let Some(outbox) = self.outbox.get()
            && !outbox.is_woken.swap(true, SeqCst)
        {
            outbox.is_summoned.store(true, SeqCst);
            (outbox.wake)();
        }
    }

    pub fn take_summons(&self) -> bool {
        self.outbox.get().is_some_and(|outbox| outbox.is_summoned.swap(false, SeqCst))
    }

    /// A placement that races with this is taken by the caller, or else wakes it.
    pub fn rearm_wake_if_idle(&self) {
        if let Some(outbox) = self.outbox.get()
            && outbox.placements.is_empty()
        {
            outbox.is_woken.store(false, SeqCst);
        }
    }

    pub fn are_listening(&self) -> bool {
        self.are_listening.load(Relaxed)
    }

    pub fn set_listening(&self, are_listening: bool) {
        if self.are_listening() != are_listening {
            self.are_listening.store(are_listening, Relaxed);
        }
    }

    pub fn picture(&self) -> Guard<Arc<Picture>> {
        self.picture.load()
    }

    /// Costs a lone gateway one read of a quiet cache line.
    pub fn pressure(&self) -> Pressure {
        if self.are_listening() { self.picture().pressure } else { Pressure::default() }
    }

    pub fn set_picture(&self, picture: Picture) {
        if **self.picture() != picture {
            self.picture.store(Arc::new(picture));
        }
    }

    pub fn set_own_claims(&self, claims: Vec<Claim>, now: Time) {
        let had_waiters = self.own_claims.load().0.iter().any(|claim| claim.waiter.is_some());
        let has_waiters = claims.iter().any(|claim| claim.waiter.is_some());
        self.own_claims.store(Arc::new((claims, now)));
        if has_waiters && !had_waiters {
            self.wake();
        }
    }

    /// An empty queue is not polled, so what it last said is dropped once its rates would have faded.
    pub fn own_claims(&self, now: Time) -> Vec<Claim> {
        let (claims, told_at) = &**self.own_claims.load();
        if now < *told_at + CLAIMS_HOLD_FOR { claims.clone() } else { Vec::new() }
    }

    pub fn note_placement(&self, engine: EngineKey, demand: &Arc<Demand>, output_tokens: u64) {
        if self.are_listening()
            && let Some(outbox) = self.outbox.get()
        {
            let _ = outbox.placements.push(Placed { engine, demand: Arc::clone(demand), output_tokens });
            self.wake();
        }
    }

    /// The next bulletin takes it, and one is soon due while a gateway has requests.
    pub fn note_turn(&self, turn: &Turn) {
        if self.are_listening()
            && let Some(outbox) = self.outbox.get()
        {
            let _ = outbox.turns.push(turn.clone());
        }
    }

    pub fn take_turns(&self) -> Vec<Turn> {
        std::iter::from_fn(|| self.outbox.get()?.turns.pop()).take(MAX_TURNS).collect()
    }

    pub fn take_placement(&self) -> Option<Placed> {
        self.outbox.get()?.placements.pop()
    }
}

impl Pressure {
    pub fn plus(self, other: Self) -> Self {
        Self {
            waiting_work: self.waiting_work.saturating_add(other.waiting_work),
            overloads: std::array::from_fn(|source| self.overloads[source].max(other.overloads[source])),
            lowest_priority: self.lowest_priority.into_iter().chain(other.lowest_priority).min(),
            strictest_ttft: stricter(self.strictest_ttft, other.strictest_ttft),
            strictest_tpot: stricter(self.strictest_tpot, other.strictest_tpot),
        }
    }
}

impl Totals {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            offered_work: self.offered_work.wrapping_sub(earlier.offered_work),
            granted_work: self.granted_work.wrapping_sub(earlier.granted_work),
            decisions: self.decisions.since(earlier.decisions),
            offers: self.offers.since(earlier.offers),
        }
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            offered_work: self.offered_work.wrapping_add(more.offered_work),
            granted_work: self.granted_work.wrapping_add(more.granted_work),
            decisions: self.decisions.plus(more.decisions),
            offers: self.offers.plus(more.offers),
        }
    }
}

impl Decisions {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            grants: self.grants.wrapping_sub(earlier.grants),
            refusals: std::array::from_fn(|source| self.refusals[source].wrapping_sub(earlier.refusals[source])),
        }
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            grants: self.grants.wrapping_add(more.grants),
            refusals: std::array::from_fn(|source| self.refusals[source].wrapping_add(more.refusals[source])),
        }
    }
}

pub(crate) fn stricter(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}
