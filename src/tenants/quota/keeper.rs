//! The task that keeps one quota in Redis.
//!
//! A keeper has at most one call out for each of the quota's buckets. Settles and requests that arrive meanwhile
//! share the next, settles first, so their order survives any redirection or reconnection.

use std::sync::{Arc, Weak};

use futures_channel::oneshot;
use futures_util::{FutureExt, StreamExt};
use scheduler::quota::{BucketKind, Denial, Hold};
use shard::clock;
use shard::limits::quota::{Ask, KeeperInbox, KeeperMessage, Quota};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep_until};

use super::books::BucketBooks;
use super::link::Link;
use crate::config::quota::WhenDown;

/// Bounds the time for which one call occupies Redis.
const REQUESTS_PER_CALL: usize = 256;

pub struct Keeper {
    link: Arc<Link>,
    /// Weak, so that the quota's count of references tells whether any request holds it.
    quota: Weak<Quota>,
    tokens: KeptBucket,
    requests: KeptBucket,
    flushes: Vec<oneshot::Sender<()>>,
    /// When the lease on this gateway's slots should be renewed.
    renewal: Instant,
}

/// One hash in Redis.
struct KeptBucket {
    key: String,
    books: BucketBooks,
    /// The requests for the next call, oldest first.
    asks: Vec<Ask>,
    /// What each of `asks` would take.
    holds: Vec<Hold>,
}

/// What a bucket is called in Redis, and in the hand-over of an upgrade.
pub fn bucket_name(quota_name: &str, kind: BucketKind) -> String {
    match kind {
        BucketKind::Tokens => quota_name.to_owned(),
        BucketKind::Requests => format!("requests:{quota_name}"),
    }
}

impl Keeper {
    pub fn new(link: Arc<Link>, name: &str, quota: &Arc<Quota>) -> Self {
        let bucket = |kind| KeptBucket {
            key: link.config.key(&bucket_name(name, kind)),
            books: BucketBooks::new(quota.contract().limits_of(kind), clock::now()),
            asks: Vec::new(),
            holds: Vec::new(),
        };
        Self {
            tokens: bucket(BucketKind::Tokens),
            requests: bucket(BucketKind::Requests),
            link,
            quota: Arc::downgrade(quota),
            flushes: Vec::new(),
            renewal: Instant::now(),
        }
    }

    pub async fn run(mut self, mut inbox: KeeperInbox) {
        let link = Arc::clone(&self.link);
        loop {
            // The calls are boxed to keep thousands of idle keepers small.
            tokio::select! {
                biased;
                Some(message) = inbox.next() => {
                    self.handle_waiting(message, &mut inbox);
                    if self.ask_count() > 0 {
                        Box::pin(self.call()).await;
                    }
                }
                _turn = self.background_turn(&link) => {
                    self.renewal = Instant::now();
                    Box::pin(self.call()).await;
                }
            }
            if !self.has_news() || link.session().is_none() {
                self.flushes.clear();
            }
        }
    }

    /// Handles `first`, and as many of the messages behind it as one call has room for.
    fn handle_waiting(&mut self, first: KeeperMessage, inbox: &mut KeeperInbox) {
        let gateways = self.link.gateways();
        for kind in BucketKind::ALL {
            self.bucket(kind).books.divide_among(gateways, clock::now());
        }
        self.handle(first);
        while self.ask_count() < REQUESTS_PER_CALL
            && let Some(message) = inbox.next().now_or_never().flatten()
        {
            self.handle(message);
        }
    }

    fn handle(&mut self, message: KeeperMessage) {
        match message {
            KeeperMessage::Reserve(ask) => self.bucket(ask.kind).add(ask),
            KeeperMessage::Settle { kind, reserved_tokens, used_tokens } => {
                self.bucket(kind).books.settle(reserved_tokens, used_tokens, clock::now());
            }
            KeeperMessage::Amend(contract) => {
                for kind in BucketKind::ALL {
                    self.bucket(kind).books.amend(contract.limits_of(kind), clock::now());
                }
            }
            KeeperMessage::Flush(waiter) => self.flushes.push(waiter),
        }
    }

    fn bucket(&mut self, kind: BucketKind) -> &mut KeptBucket {
        match kind {
            BucketKind::Tokens => &mut self.tokens,
            BucketKind::Requests => &mut self.requests,
        }
    }

    fn ask_count(&self) -> usize {
        self.tokens.asks.len() + self.requests.asks.len()
    }

    fn has_news(&self) -> bool {
        self.tokens.books.has_news() || self.requests.books.has_news()
    }

    fn holds_slots_in_redis(&self) -> bool {
        in_flight_of(&self.quota) > 0 && !self.tokens.books.limits().is_unlimited()
    }

    /// Ends when Redis should hear from this gateway although no request is waiting, and has room for that.
    async fn background_turn<'a>(&self, link: &'a Link) -> Option<SemaphorePermit<'a>> {
        if !self.has_news() {
            if !self.holds_slots_in_redis() {
                return std::future::pending().await;
            }
            tokio::select! {
                () = sleep_until(self.renewal) => {}
                // The Redis that comes back may have forgotten our slots.
                () = link.lost() => {}
            }
        }
        link.turn().await
    }

    /// Calls for both buckets at once, so that a flood of requests for one cannot hold up the other.
    async fn call(&mut self) {
        let now = Instant::now();
        let is_renewal_due = self.renewal <= now && self.holds_slots_in_redis();
        let is_for_tokens = is_renewal_due || self.tokens.needs_call();
        let Self { link, quota, tokens, requests, renewal, .. } = self;
        let call_for_tokens = async {
            if is_for_tokens {
                *renewal = now + link.renewal();
                tokens.call(link, || in_flight_of(quota)).await;
            }
        };
        let call_for_requests = async {
            if requests.needs_call() {
                requests.call(link, || 0).await;
            }
        };
        tokio::join!(call_for_tokens, call_for_requests);
        if link.session().is_none() {
            *renewal = now;
        }
    }
}

fn in_flight_of(quota: &Weak<Quota>) -> u64 {
    quota.upgrade().map_or(0, |quota| quota.in_flight())
}

impl KeptBucket {
    fn add(&mut self, ask: Ask) {
        match self.books.limits().hold_for(ask.cost) {
            Ok(hold) => {
                self.asks.push(ask);
                self.holds.push(hold);
            }
            Err(denial) => ask.answer(Err(denial)),
        }
    }

    fn needs_call(&self) -> bool {
        !self.asks.is_empty() || self.books.has_news()
    }

    /// Reports to Redis, and answers every waiting request, with Redis or without. Each answer changes `in_flight`.
    async fn call(&mut self, link: &Link, in_flight: impl Fn() -> u64) {
        let now = clock::now();
        let overdue = self.asks.iter().take_while(|ask| ask.asked + link.config.timeout.0 < now).count();
        if overdue > 0 {
            // The one call before theirs cannot have taken so long. The delay is ours, so the breaker stays closed.
            link.count_error();
            self.answer_alone(overdue, link, &in_flight);
        }
        if let Some(session) = link.session() {
            let report = self.books.report(&link.gateway, link.config.lease.0, in_flight(), &self.holds, now);
            if let Some(reply) = link.report(&session, &self.key, report).await {
                let verdicts = self.books.confirm(&self.holds, reply, clock::now());
                self.holds.clear();
                for (ask, verdict) in self.asks.drain(..).zip(verdicts) {
                    ask.answer(verdict);
                }
                return;
            }
        }
        self.answer_alone(self.asks.len(), link, &in_flight);
    }

    /// Answers the oldest `count` requests as if Redis were down.
    fn answer_alone(&mut self, count: usize, link: &Link, in_flight: impl Fn() -> u64) {
        for (ask, hold) in self.asks.drain(..count).zip(self.holds.drain(..count)) {
            let verdict = match link.config.when_down {
                WhenDown::Share => self.books.reserve_alone(hold, in_flight(), clock::now()),
                WhenDown::Refuse => Err(Denial::Unavailable),
            };
            ask.answer(verdict);
        }
    }
}
