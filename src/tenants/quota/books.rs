//! One gateway's side of one tenant's books, with no socket or clock.
//!
//! A report states totals, not changes: the slots held now, and the tokens owed since the last
//! call that was answered. It replaces whatever unanswered calls did in Redis. So a call that is
//! late, lost or repeated leaks nothing and charges nothing twice, and a Redis that has lost its
//! data learns the slots again.

use std::time::Duration;

use redis::{RedisWrite, ToRedisArgs};
use scheduler::Time;
use scheduler::quota::{Bucket, Contract, Denial, Hold, Standing};

/// Takes a [`Report`] and gives a [`Reply`].
pub const TENANT_SCRIPT: &str = include_str!("tenant.lua");

/// The balance, then for each request whether it fits, and the balance and sequences after it.
pub type Reply = (f64, Vec<(bool, f64, u64)>);

pub type Verdict = Result<(Hold, Standing), Denial>;

pub struct Report<'a> {
    gateway: &'a str,
    call: u64,
    confirmed_call: u64,
    lease: Duration,
    contract: Contract,
    owed_tokens: f64,
    in_flight: u64,
    requests: &'a [Hold],
}

impl ToRedisArgs for Report<'_> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let limit = |limit: Option<u64>| limit.map_or(f64::INFINITY, |limit| limit as f64);
        let Contract { tokens_per_second, burst_tokens, max_in_flight } = self.contract;
        (self.gateway, self.call, self.confirmed_call, self.lease.as_micros()).write_redis_args(out);
        (tokens_per_second.unwrap_or(0.0), limit(burst_tokens), limit(max_in_flight)).write_redis_args(out);
        (self.owed_tokens, self.in_flight).write_redis_args(out);
        self.requests.iter().for_each(|hold| (hold.tokens, hold.sequences).write_redis_args(out));
    }
}

pub struct Books {
    contract: Contract,
    gateways: u64,
    /// This gateway's part of the bucket as Redis last showed it. It decides while Redis cannot.
    share: Bucket,
    calls: u64,
    confirmed_call: u64,
    /// Since the confirmed call. Refunds can make it negative.
    spent_tokens: f64,
    was_cut_off: bool,
    has_news: bool,
}

impl Books {
    pub fn new(contract: Contract) -> Self {
        Self {
            contract,
            gateways: 1,
            share: Bucket::full(contract),
            calls: 0,
            confirmed_call: 0,
            spent_tokens: 0.0,
            was_cut_off: false,
            has_news: false,
        }
    }

    pub fn contract(&self) -> Contract {
        self.contract
    }

    /// Whether what Redis holds may be out of date.
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    pub fn amend(&mut self, contract: Contract, now: Time) {
        (self.contract, self.has_news) = (contract, true);
        self.divide_among(self.gateways, now);
    }

    pub fn divide_among(&mut self, gateways: u64, now: Time) {
        self.gateways = gateways;
        self.share.amend(self.contract.share(gateways), now);
    }

    pub fn settle(&mut self, reserved_tokens: u64, used_tokens: u64, now: Time) {
        self.share.settle(Hold { tokens: reserved_tokens, sequences: 0 }, used_tokens, now);
        self.spent_tokens += used_tokens as f64 - reserved_tokens as f64;
        self.has_news = true;
    }

    /// Decides from this gateway's share. A cost above the share takes all of it, and leaves a debt.
    pub fn reserve_alone(&mut self, mut hold: Hold, in_flight: u64, now: Time) -> Verdict {
        hold.tokens = hold.tokens.min(self.share.contract.burst_tokens.unwrap_or(0));
        self.share.in_flight = in_flight;
        let standing = self.share.take(hold, now)?;
        self.spent_tokens += hold.tokens as f64;
        (self.was_cut_off, self.has_news) = (true, true);
        Ok((hold, standing))
    }

    pub fn report<'a>(
        &mut self,
        gateway: &'a str,
        lease: Duration,
        in_flight: u64,
        requests: &'a [Hold],
        now: Time,
    ) -> Report<'a> {
        self.calls += 1;
        self.has_news = true;
        // The share's refill has already paid for most of what a long outage spent.
        let unpaid = if self.was_cut_off { self.share.shortfall(now) } else { f64::INFINITY };
        let Self { calls: call, confirmed_call, contract, .. } = *self;
        let owed_tokens = self.spent_tokens.min(unpaid);
        Report { gateway, call, confirmed_call, lease, contract, owed_tokens, in_flight, requests }
    }

    /// Takes the reply to the latest report. Nothing may have been settled in between.
    pub fn confirm(&mut self, requests: &[Hold], (tokens, verdicts): Reply, now: Time) -> Vec<Verdict> {
        (self.confirmed_call, self.spent_tokens, self.was_cut_off, self.has_news) = (self.calls, 0.0, false, false);
        (self.share.tokens, self.share.refilled) = (tokens / self.gateways as f64, now);
        let verdict = |(&hold, (fits, tokens, in_flight))| {
            let bucket = Bucket { contract: self.contract, tokens, in_flight, refilled: now };
            if fits { Ok((hold, bucket.standing())) } else { Err(bucket.denial(hold)) }
        };
        requests.iter().zip(verdicts).map(verdict).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTRACT: Contract =
        Contract { tokens_per_second: Some(100.0), burst_tokens: Some(1_000), max_in_flight: Some(4) };

    fn one_of_two() -> Books {
        let mut books = Books::new(CONTRACT);
        books.divide_among(2, Time::ZERO);
        books
    }

    fn hold(tokens: u64) -> Hold {
        Hold { tokens, sequences: 1 }
    }

    fn owed(books: &mut Books, now: Time) -> f64 {
        books.report("", Duration::ZERO, 0, &[], now).owed_tokens
    }

    #[test]
    fn an_outage_starts_from_the_last_balance_and_not_from_a_new_burst() {
        let mut books = one_of_two();
        books.confirm(&[], (200.0, Vec::new()), Time::ZERO);
        assert!(matches!(books.reserve_alone(hold(101), 0, Time::ZERO), Err(Denial::Tokens { .. })));
        assert!(books.reserve_alone(hold(100), 0, Time::ZERO).is_ok());
        assert_eq!(owed(&mut books, Time::ZERO), 100.0);
    }

    #[test]
    fn a_long_outage_leaves_no_debt_for_a_tenant_that_kept_to_its_rate() {
        let mut books = one_of_two();
        for second in 0..=3_600 {
            books.reserve_alone(hold(50), 0, Time::from_secs(second)).unwrap();
        }
        assert_eq!(owed(&mut books, Time::from_secs(3_600)), 50.0);
    }

    #[test]
    fn a_request_above_the_share_runs_alone_and_leaves_a_debt() {
        let mut books = one_of_two();
        let large = Hold { tokens: 900, sequences: 4 };
        assert!(matches!(books.reserve_alone(large, 1, Time::ZERO), Err(Denial::InFlight { .. })));
        let (taken, _) = books.reserve_alone(large, 0, Time::ZERO).unwrap();
        books.settle(taken.tokens, 900, Time::ZERO);
        assert_eq!((taken.tokens, owed(&mut books, Time::ZERO)), (500, 900.0));
    }
}
