//! The task that keeps one tenant's quota in Redis.
//!
//! It has at most one call out. Settles and requests that arrive meanwhile share the next, settles
//! first, so their order survives any redirection or reconnection.

use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::{FutureExt, StreamExt};
use scheduler::quota::{Contract, Denial, Hold};
use shard::clock;
use shard::limits::quota::{Ask, Inbox, Message, Quota};
use tokio::time::{Instant, sleep_until};

use super::books::Books;
use super::link::Link;
use crate::config::quota::WhenDown;

/// Bounds the time for which one call occupies Redis.
const REQUESTS_PER_CALL: usize = 256;

pub struct Keeper {
    link: Arc<Link>,
    key: String,
    quota: Arc<Quota>,
    books: Books,
    /// The requests for the next call, oldest first, and what each would take.
    asks: Vec<Ask>,
    holds: Vec<Hold>,
    flushes: Vec<oneshot::Sender<()>>,
    /// When the lease on this gateway's slots should be renewed.
    renewal: Instant,
}

impl Keeper {
    pub fn new(link: Arc<Link>, name: &str, quota: Arc<Quota>, contract: Contract) -> Self {
        Self {
            key: link.config.key(name),
            link,
            quota,
            books: Books::new(contract),
            asks: Vec::new(),
            holds: Vec::new(),
            flushes: Vec::new(),
            renewal: Instant::now(),
        }
    }

    pub async fn run(mut self, mut inbox: Inbox) {
        let link = self.link.clone();
        loop {
            // The call is boxed to keep thousands of idle keepers small.
            tokio::select! {
                biased;
                Some(message) = inbox.next() => {
                    self.books.divide_among(link.gateways(), clock::now());
                    self.handle(message);
                    while self.asks.len() < REQUESTS_PER_CALL
                        && let Some(Some(message)) = inbox.next().now_or_never()
                    {
                        self.handle(message);
                    }
                    if !self.asks.is_empty() {
                        Box::pin(self.call()).await;
                    }
                }
                _turn = self.report_is_due().then(|()| link.turn()) => Box::pin(self.call()).await,
            }
            if !self.books.has_news() || link.session().is_none() {
                self.flushes.clear();
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Reserve(ask) => match self.books.contract().hold_for(ask.cost) {
                Ok(hold) => {
                    self.asks.push(ask);
                    self.holds.push(hold);
                }
                Err(denial) => ask.answer(Err(denial)),
            },
            Message::Settle { reserved_tokens, used_tokens } => {
                self.books.settle(reserved_tokens, used_tokens, clock::now());
            }
            Message::Amend(contract) => self.books.amend(contract, clock::now()),
            Message::Flush(waiter) => self.flushes.push(waiter),
        }
    }

    /// Ends when Redis should hear from this gateway although no request is waiting.
    async fn report_is_due(&self) {
        if self.books.has_news() {
            return;
        }
        if self.quota.in_flight() == 0 || self.books.contract().is_unlimited() {
            return std::future::pending().await;
        }
        tokio::select! {
            () = sleep_until(self.renewal) => {}
            // The Redis that comes back may have forgotten our slots.
            () = self.link.lost() => {}
        }
    }

    /// Reports to Redis, and answers every waiting request, with Redis or without.
    async fn call(&mut self) {
        let now = clock::now();
        // The one call before theirs cannot have taken so long. The delay is ours, so the breaker stays closed.
        if let overdue @ 1.. = self.asks.iter().take_while(|ask| ask.asked + self.link.config.timeout.0 < now).count() {
            self.link.count_error();
            self.answer_alone(overdue);
        }
        let Self { link, key, quota, books, asks, holds, .. } = self;
        if let Some(session) = link.session() {
            let report = books.report(&link.gateway, link.config.lease.0, quota.in_flight(), holds, now);
            self.renewal = Instant::now() + link.renewal();
            if let Some(reply) = link.report(&session, key, report).await {
                let verdicts = books.confirm(holds, reply, clock::now());
                holds.clear();
                return asks.drain(..).zip(verdicts).for_each(|(ask, verdict)| ask.answer(verdict));
            }
        }
        self.answer_alone(self.asks.len());
    }

    /// Answers the oldest `count` requests as if Redis were down.
    fn answer_alone(&mut self, count: usize) {
        let Self { link, quota, books, asks, holds, .. } = self;
        for (ask, hold) in asks.drain(..count).zip(holds.drain(..count)) {
            ask.answer(match link.config.when_down {
                WhenDown::Share => books.reserve_alone(hold, quota.in_flight(), clock::now()),
                WhenDown::Refuse => Err(Denial::Unavailable),
            });
        }
    }
}
