//! A tenant's quota as a request sees it: reserve before a GPU is touched, settle at the end.
//!
//! The books are in this process, or with a keeper on the thread that talks to Redis. A keeper
//! reads one queue in order, so a settle reaches it before any later reserve. It answers within
//! twice the Redis timeout, which bounds that queue. Its answer is the guard itself, so one that
//! nobody waits for any more releases.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use futures_channel::{mpsc, oneshot};
use futures_util::FutureExt;
use scheduler::Time;
use scheduler::quota::{Contract, Cost, Denial, Hold, Limiter, Standing};

use crate::clock;

/// One per tenant. It outlives reloads.
pub struct Quota(Store);

enum Store {
    InProcess(Limiter),
    Shared { contract: ArcSwap<Contract>, in_flight: AtomicU64, keeper: mpsc::UnboundedSender<Message> },
}

/// What a keeper is told.
pub enum Message {
    Reserve(Ask),
    /// A request has ended. Its slots have already left [`Quota::in_flight`].
    Settle {
        reserved_tokens: u64,
        used_tokens: u64,
    },
    Amend(Contract),
    /// Dropped once Redis knows of everything before it, or cannot be reached.
    Flush(oneshot::Sender<()>),
}

pub type Inbox = mpsc::UnboundedReceiver<Message>;

impl Quota {
    pub fn in_process(contract: Contract) -> Self {
        Self(Store::InProcess(Limiter::new(contract)))
    }

    /// A quota whose keeper reads the returned inbox.
    pub fn shared(contract: Contract) -> (Self, Inbox) {
        let (keeper, inbox) = mpsc::unbounded();
        (Self(Store::Shared { contract: ArcSwap::from_pointee(contract), in_flight: AtomicU64::new(0), keeper }), inbox)
    }

    /// Applies a contract, and resets no balance or slot.
    pub fn amend(&self, new: Contract) {
        match &self.0 {
            _ if self.contract() == new => {}
            Store::InProcess(limiter) => limiter.amend(new, clock::now()),
            Store::Shared { contract, keeper, .. } => {
                let _ = keeper.unbounded_send(Message::Amend(new));
                contract.store(Arc::new(new));
            }
        }
    }

    /// Waits only for Redis. Dropping the future leaks nothing.
    pub async fn reserve(self: &Arc<Self>, cost: Cost) -> Result<Reservation, Denial> {
        if let Store::InProcess(limiter) = &self.0 {
            return limiter.reserve(cost, clock::now()).map(|(hold, standing)| self.reservation(hold, standing));
        }
        let contract = self.contract();
        let hold = contract.hold_for(cost)?;
        if hold.tokens == 0 && contract.max_in_flight.is_none() {
            return Ok(self.reservation(hold, Standing::default()));
        }
        self.ask_keeper(cost).await
    }

    async fn ask_keeper(self: &Arc<Self>, cost: Cost) -> Result<Reservation, Denial> {
        let (reply, answer) = oneshot::channel();
        if let Store::Shared { keeper, .. } = &self.0 {
            // A keeper that is gone drops the ask, which ends the wait.
            let _ =
                keeper.unbounded_send(Message::Reserve(Ask { cost, asked: clock::now(), quota: self.clone(), reply }));
        }
        answer.await.unwrap_or(Err(Denial::Unavailable))
    }

    /// Refuses if this gateway's own requests have every slot, which takes no call to know.
    pub fn check_slots(&self) -> Result<(), Denial> {
        let Some(slots) = self.contract().max_in_flight.filter(|&slots| self.in_flight() >= slots) else {
            return Ok(());
        };
        let standing = match &self.0 {
            Store::InProcess(limiter) => limiter.standing(clock::now()),
            Store::Shared { .. } => Standing { tokens: None, slots: Some((slots, 0)) },
        };
        Err(Denial::InFlight { standing })
    }

    /// The tokens and the slots that are left, where they are limited and can be learned.
    pub async fn peek(self: &Arc<Self>) -> (Option<u64>, Option<u64>) {
        let standing = match &self.0 {
            Store::InProcess(limiter) => limiter.standing(clock::now()),
            Store::Shared { .. } if self.contract().is_unlimited() => Standing::default(),
            Store::Shared { .. } => match self.ask_keeper(Cost { tokens: 0, certain_tokens: 0, sequences: 0 }).await {
                Ok(reservation) => reservation.standing,
                Err(Denial::Tokens { standing, .. } | Denial::InFlight { standing }) => standing,
                Err(_) => Standing::default(),
            },
        };
        (standing.tokens.map(|balance| balance.remaining_tokens), standing.slots.map(|(_, remaining)| remaining))
    }

    /// What has been spent and not refilled, unless Redis keeps that.
    pub fn shortfall(&self) -> Option<u64> {
        let Store::InProcess(limiter) = &self.0 else { return None };
        Some(limiter.shortfall(clock::now()).ceil() as u64)
    }

    /// Takes over another process's [`Self::shortfall`].
    pub fn inherit(&self, shortfall: u64) {
        if let Store::InProcess(limiter) = &self.0 {
            limiter.settle(Hold { tokens: 0, sequences: 0 }, shortfall, clock::now());
        }
    }

    pub fn contract(&self) -> Contract {
        match &self.0 {
            Store::InProcess(limiter) => limiter.contract(),
            Store::Shared { contract, .. } => **contract.load(),
        }
    }

    /// The sequences that this gateway is serving.
    pub fn in_flight(&self) -> u64 {
        match &self.0 {
            Store::InProcess(limiter) => limiter.in_flight(),
            Store::Shared { in_flight, .. } => in_flight.load(Relaxed),
        }
    }

    /// Ends when the settles so far have reached Redis, or cannot.
    pub fn flush(&self) -> impl Future<Output = ()> + use<> {
        let (waiter, done) = oneshot::channel();
        if let Store::Shared { keeper, .. } = &self.0 {
            let _ = keeper.unbounded_send(Message::Flush(waiter));
        }
        done.map(drop)
    }

    fn reservation(self: &Arc<Self>, hold: Hold, standing: Standing) -> Reservation {
        if let Store::Shared { in_flight, .. } = &self.0 {
            in_flight.fetch_add(hold.sequences, Relaxed);
        }
        Reservation { quota: self.clone(), hold, standing, used_tokens: 0 }
    }
}

/// A request that waits for its keeper's verdict.
pub struct Ask {
    pub cost: Cost,
    pub asked: Time,
    quota: Arc<Quota>,
    reply: oneshot::Sender<Result<Reservation, Denial>>,
}

impl Ask {
    pub fn answer(self, verdict: Result<(Hold, Standing), Denial>) {
        let _ = self.reply.send(verdict.map(|(hold, standing)| self.quota.reservation(hold, standing)));
    }
}

/// Tokens and slots that a request holds. Dropped unsettled, it has used no tokens.
pub struct Reservation {
    quota: Arc<Quota>,
    hold: Hold,
    standing: Standing,
    used_tokens: u64,
}

impl Reservation {
    /// What the tenant had left once this was taken.
    pub fn standing(&self) -> Standing {
        self.standing
    }

    /// Frees the slots, and refunds what was not used or charges the excess. It never blocks.
    pub fn settle(mut self, used_tokens: u64) {
        self.used_tokens = used_tokens;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self { hold, used_tokens, .. } = *self;
        match &self.quota.0 {
            Store::InProcess(limiter) => limiter.settle(hold, used_tokens, clock::now()),
            Store::Shared { contract, in_flight, keeper } => {
                in_flight.fetch_sub(hold.sequences, Relaxed);
                let was_limited = self.standing != Standing::default();
                if was_limited || !contract.load().is_unlimited() {
                    let _ = keeper.unbounded_send(Message::Settle { reserved_tokens: hold.tokens, used_tokens });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    const CONTRACT: Contract =
        Contract { tokens_per_second: Some(1e-6), burst_tokens: Some(1_000), max_in_flight: Some(4) };
    const COST: Cost = Cost { tokens: 300, certain_tokens: 300, sequences: 2 };

    #[test]
    fn a_dropped_reservation_costs_nothing_and_a_settled_one_what_it_used() {
        let quota = Arc::new(Quota::in_process(CONTRACT));
        let reserve = || quota.reserve(COST).now_or_never().unwrap().unwrap();
        drop(reserve());
        reserve().settle(100);
        let third = reserve();
        assert_eq!((third.standing().tokens.unwrap().remaining_tokens, quota.in_flight()), (600, 2));
    }

    #[test]
    fn a_grant_that_nobody_waits_for_is_given_back() {
        let (quota, mut inbox) = Quota::shared(CONTRACT);
        let quota = Arc::new(quota);
        assert!(quota.reserve(COST).now_or_never().is_none());
        let mut next = || inbox.next().now_or_never().flatten();
        let Some(Message::Reserve(ask)) = next() else { panic!("no ask") };
        ask.answer(Ok((CONTRACT.hold_for(COST).unwrap(), Standing::default())));
        assert!(matches!(next(), Some(Message::Settle { reserved_tokens: 300, used_tokens: 0 })));
        assert_eq!(quota.in_flight(), 0);
    }

    #[test]
    fn an_unlimited_tenant_never_troubles_its_keeper() {
        let (quota, mut inbox) = Quota::shared(Contract::default());
        let quota = Arc::new(quota);
        let reservation = quota.reserve(COST).now_or_never().unwrap().unwrap();
        assert_eq!(quota.in_flight(), 2);
        reservation.settle(300);
        assert!(inbox.next().now_or_never().is_none());
    }
}
