//! A tenant's or a key's quota as a request sees it: reserve before a GPU is touched, settle at the end.
//!
//! The buckets are in this process, or with a keeper on the thread that talks to Redis. A keeper
//! reads one queue in order, so a settle reaches it before any later reserve. It answers within
//! twice the Redis timeout, which bounds that queue. Its answer is the guard itself, so one that
//! nobody waits for any more releases.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use futures_channel::{mpsc, oneshot};
use scheduler::Time;
use scheduler::quota::{BucketKind, Contract, Cost, Denial, Hold, Limiter, SlotBalance, Standing};

use crate::clock;

/// A quota outlives reloads.
pub struct Quota {
    contract: ArcSwap<Contract>,
    buckets: Buckets,
}

enum Buckets {
    InProcess(Limiters),
    Shared(KeeperHandle),
}

struct Limiters {
    tokens: Limiter,
    requests: Limiter,
}

struct KeeperHandle {
    messages: mpsc::UnboundedSender<KeeperMessage>,
    in_flight: AtomicU64,
}

pub enum KeeperMessage {
    Reserve(Ask),
    /// A request has ended. Its slots have already left [`Quota::in_flight`].
    Settle {
        kind: BucketKind,
        reserved_tokens: u64,
        used_tokens: u64,
    },
    Amend(Contract),
    /// Dropped once Redis knows of everything before it, or cannot be reached.
    Flush(oneshot::Sender<()>),
}

pub type KeeperInbox = mpsc::UnboundedReceiver<KeeperMessage>;

impl Limiters {
    fn of(&self, kind: BucketKind) -> &Limiter {
        match kind {
            BucketKind::Tokens => &self.tokens,
            BucketKind::Requests => &self.requests,
        }
    }
}

impl KeeperHandle {
    /// If the keeper is gone the message is dropped, which ends any wait for its answer.
    fn send(&self, message: KeeperMessage) {
        let _ = self.messages.unbounded_send(message);
    }
}

impl Quota {
    pub fn in_process(contract: Contract) -> Self {
        let limiters = Limiters {
            tokens: Limiter::new(contract.limits_of(BucketKind::Tokens)),
            requests: Limiter::new(contract.limits_of(BucketKind::Requests)),
        };
        Self { contract: ArcSwap::from_pointee(contract), buckets: Buckets::InProcess(limiters) }
    }

    /// A quota whose keeper reads the returned inbox.
    pub fn shared(contract: Contract) -> (Self, KeeperInbox) {
        let (messages, inbox) = mpsc::unbounded();
        let keeper = KeeperHandle { messages, in_flight: AtomicU64::new(0) };
        let quota = Self { contract: ArcSwap::from_pointee(contract), buckets: Buckets::Shared(keeper) };
        (quota, inbox)
    }

    pub fn contract(&self) -> Contract {
        **self.contract.load()
    }

    /// Applies a contract, and resets no balance or slot.
    pub fn amend(&self, contract: Contract) {
        if self.contract() == contract {
            return;
        }
        match &self.buckets {
            Buckets::InProcess(limiters) => {
                for kind in BucketKind::ALL {
                    limiters.of(kind).amend(contract.limits_of(kind), clock::now());
                }
            }
            Buckets::Shared(keeper) => keeper.send(KeeperMessage::Amend(contract)),
        }
        self.contract.store(Arc::new(contract));
    }

    /// Waits only for Redis. Dropping the future leaks nothing.
    pub async fn reserve(self: &Arc<Self>, kind: BucketKind, cost: Cost) -> Result<Reservation, Denial> {
        match &self.buckets {
            Buckets::InProcess(limiters) => {
                let (hold, standing) = limiters.of(kind).reserve(cost, clock::now())?;
                Ok(self.reservation(kind, hold, standing))
            }
            Buckets::Shared(keeper) => {
                let limits = self.contract().limits_of(kind);
                let hold = limits.hold_for(cost)?;
                let draws_on_a_limit = hold.tokens > 0 || limits.max_in_flight.is_some();
                if !draws_on_a_limit {
                    return Ok(self.reservation(kind, hold, Standing::default()));
                }
                self.ask(keeper, kind, cost).await
            }
        }
    }

    async fn ask(self: &Arc<Self>, keeper: &KeeperHandle, kind: BucketKind, cost: Cost) -> Result<Reservation, Denial> {
        let (reply, answer) = oneshot::channel();
        keeper.send(KeeperMessage::Reserve(Ask { kind, cost, asked: clock::now(), quota: Arc::clone(self), reply }));
        answer.await.unwrap_or(Err(Denial::Unavailable))
    }

    /// Refuses if this gateway's own requests have every slot, which takes no call to know.
    pub fn check_slots(&self) -> Result<(), Denial> {
        let Some(limit) = self.contract().max_in_flight else { return Ok(()) };
        if self.in_flight() < limit {
            return Ok(());
        }
        let standing = match &self.buckets {
            Buckets::InProcess(limiters) => limiters.tokens.standing(clock::now()),
            Buckets::Shared(_) => Standing { tokens: None, slots: Some(SlotBalance { limit, remaining: 0 }) },
        };
        Err(Denial::InFlight { standing })
    }

    /// What is left in a bucket, as far as that can be learned.
    pub async fn peek(self: &Arc<Self>, kind: BucketKind) -> Standing {
        let keeper = match &self.buckets {
            Buckets::InProcess(limiters) => return limiters.of(kind).standing(clock::now()),
            Buckets::Shared(keeper) => keeper,
        };
        if self.contract().limits_of(kind).is_unlimited() {
            return Standing::default();
        }
        match self.ask(keeper, kind, Cost::NOTHING).await {
            Ok(reservation) => reservation.standing,
            Err(Denial::Tokens { standing, .. } | Denial::InFlight { standing }) => standing,
            Err(_) => Standing::default(),
        }
    }

    /// What has been spent and not refilled, and would be forgotten with this process. Redis keeps its own.
    pub fn shortfall(&self, kind: BucketKind) -> u64 {
        match &self.buckets {
            Buckets::InProcess(limiters) => limiters.of(kind).shortfall(clock::now()).ceil() as u64,
            Buckets::Shared(_) => 0,
        }
    }

    /// Takes over another process's [`Self::shortfall`].
    pub fn inherit(&self, kind: BucketKind, shortfall: u64) {
        if let Buckets::InProcess(limiters) = &self.buckets {
            limiters.of(kind).settle(Hold { tokens: 0, sequences: 0 }, shortfall, clock::now());
        }
    }

    /// The sequences that this gateway is serving.
    pub fn in_flight(&self) -> u64 {
        match &self.buckets {
            Buckets::InProcess(limiters) => limiters.tokens.in_flight(),
            Buckets::Shared(keeper) => keeper.in_flight.load(Relaxed),
        }
    }

    /// Ends when the settles so far have reached Redis, or cannot.
    pub fn flush(&self) -> impl Future<Output = ()> + use<> {
        let (waiter, done) = oneshot::channel();
        if let Buckets::Shared(keeper) = &self.buckets {
            keeper.send(KeeperMessage::Flush(waiter));
        }
        async move {
            let _ = done.await;
        }
    }

    fn reservation(self: &Arc<Self>, kind: BucketKind, hold: Hold, standing: Standing) -> Reservation {
        if let Buckets::Shared(keeper) = &self.buckets {
            keeper.in_flight.fetch_add(hold.sequences, Relaxed);
        }
        Reservation { quota: Arc::clone(self), kind, hold, standing, used_tokens: 0 }
    }
}

/// A request that waits for its keeper's answer.
pub struct Ask {
    pub kind: BucketKind,
    pub cost: Cost,
    pub asked: Time,
    quota: Arc<Quota>,
    reply: oneshot::Sender<Result<Reservation, Denial>>,
}

impl Ask {
    pub fn answer(self, verdict: Result<(Hold, Standing), Denial>) {
        let answer = verdict.map(|(hold, standing)| self.quota.reservation(self.kind, hold, standing));
        let _ = self.reply.send(answer);
    }
}

/// What a request holds of one bucket. Dropped unsettled, it has used no tokens.
pub struct Reservation {
    quota: Arc<Quota>,
    kind: BucketKind,
    hold: Hold,
    standing: Standing,
    used_tokens: u64,
}

impl Reservation {
    pub fn kind(&self) -> BucketKind {
        self.kind
    }

    /// What the bucket had left once this was taken.
    pub fn standing(&self) -> Standing {
        self.standing
    }

    /// Frees the slots, and refunds what was not used or charges the excess. Settling never blocks.
    pub fn settle(mut self, used_tokens: u64) {
        self.used_tokens = used_tokens;
    }

    fn is_news_to_redis(&self) -> bool {
        let changes_bucket = self.hold.sequences > 0 || self.used_tokens != self.hold.tokens;
        let was_limited = self.standing != Standing::default();
        changes_bucket && (was_limited || !self.quota.contract().limits_of(self.kind).is_unlimited())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self { kind, hold, used_tokens, .. } = *self;
        match &self.quota.buckets {
            Buckets::InProcess(limiters) => limiters.of(kind).settle(hold, used_tokens, clock::now()),
            Buckets::Shared(keeper) => {
                keeper.in_flight.fetch_sub(hold.sequences, Relaxed);
                if self.is_news_to_redis() {
                    keeper.send(KeeperMessage::Settle { kind, reserved_tokens: hold.tokens, used_tokens });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt};
    use scheduler::quota::BucketKind::{Requests, Tokens};

    use super::*;

    const CONTRACT: Contract = Contract {
        tokens_per_second: Some(1e-6),
        burst_tokens: Some(1_000),
        max_in_flight: Some(4),
        requests_per_minute: Some(2),
    };
    const COST: Cost = Cost { tokens: 300, certain_tokens: 300, sequences: 2 };

    #[test]
    fn a_dropped_reservation_costs_nothing_and_a_settled_one_what_it_used() {
        let quota = Arc::new(Quota::in_process(CONTRACT));
        let reserve = || quota.reserve(Tokens, COST).now_or_never().unwrap().unwrap();
        drop(reserve());
        reserve().settle(100);
        let third = reserve();
        assert_eq!((third.standing().tokens.unwrap().remaining_tokens, quota.in_flight()), (600, 2));
    }

    #[test]
    fn a_grant_that_nobody_waits_for_is_given_back() {
        let (quota, mut inbox) = Quota::shared(CONTRACT);
        let quota = Arc::new(quota);
        assert!(quota.reserve(Tokens, COST).now_or_never().is_none());
        let mut next = || inbox.next().now_or_never().flatten();
        let Some(KeeperMessage::Reserve(ask)) = next() else { panic!("no ask") };
        ask.answer(Ok((CONTRACT.limits_of(Tokens).hold_for(COST).unwrap(), Standing::default())));
        assert!(matches!(next(), Some(KeeperMessage::Settle { kind: Tokens, reserved_tokens: 300, used_tokens: 0 })));
        assert_eq!(quota.in_flight(), 0);
    }

    #[test]
    fn an_unlimited_tenant_never_troubles_its_keeper() {
        let (quota, mut inbox) = Quota::shared(Contract::default());
        let quota = Arc::new(quota);
        let reservation = quota.reserve(Tokens, COST).now_or_never().unwrap().unwrap();
        assert_eq!(quota.in_flight(), 2);
        reservation.settle(300);
        assert!(inbox.next().now_or_never().is_none());
    }

    #[test]
    fn a_counted_request_troubles_its_keeper_again_only_for_a_refund() {
        let (quota, mut inbox) = Quota::shared(CONTRACT);
        let quota = Arc::new(quota);
        let counted = || quota.reservation(Requests, Hold { tokens: 1, sequences: 0 }, Standing::default());
        counted().settle(1);
        assert!(inbox.next().now_or_never().is_none());
        drop(counted());
        let refund = inbox.next().now_or_never().flatten();
        assert!(matches!(refund, Some(KeeperMessage::Settle { kind: Requests, reserved_tokens: 1, used_tokens: 0 })));
    }
}
