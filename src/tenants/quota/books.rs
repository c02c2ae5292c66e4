//! One gateway's side of one bucket in Redis, with no socket or clock.
//!
//! A report states totals, not changes: the slots held now, and the tokens owed since the last
//! call that was answered. It replaces whatever unanswered calls did in Redis. So a call that is
//! late, lost or repeated leaks nothing and charges nothing twice, and a Redis that has lost its
//! data learns the slots again.

use std::time::Duration;

use redis::{FromRedisValue, ParsingError, RedisWrite, ToRedisArgs, Value};
use scheduler::Time;
use scheduler::quota::{Bucket, BucketLimits, Denial, Hold, Standing};

/// Takes a [`BucketReport`] and gives a [`BucketReply`].
pub const TENANT_SCRIPT: &str = include_str!("tenant.lua");

#[derive(Debug, PartialEq)]
pub struct BucketReply {
    tokens: f64,
    /// One for each request of the report.
    judgements: Vec<ScriptJudgement>,
}

/// Whether a request fits, and the bucket after it.
#[derive(Debug, PartialEq)]
struct ScriptJudgement {
    fits: bool,
    tokens: f64,
    in_flight: u64,
}

impl FromRedisValue for BucketReply {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (tokens, rows): (f64, Vec<(bool, f64, u64)>) = FromRedisValue::from_redis_value(value)?;
        let judgements = rows.into_iter().map(|(fits, tokens, in_flight)| ScriptJudgement { fits, tokens, in_flight });
        Ok(Self { tokens, judgements: judgements.collect() })
    }
}

pub type BucketVerdict = Result<(Hold, Standing), Denial>;

pub struct BucketReport<'a> {
    gateway: &'a str,
    call: u64,
    confirmed_call: u64,
    lease: Duration,
    limits: BucketLimits,
    owed_tokens: f64,
    in_flight: u64,
    requests: &'a [Hold],
}

impl ToRedisArgs for BucketReport<'_> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let or_infinite = |limit: Option<u64>| limit.map_or(f64::INFINITY, |limit| limit as f64);
        self.gateway.write_redis_args(out);
        self.call.write_redis_args(out);
        self.confirmed_call.write_redis_args(out);
        self.lease.as_micros().write_redis_args(out);
        self.limits.tokens_per_second.unwrap_or(0.0).write_redis_args(out);
        or_infinite(self.limits.burst_tokens).write_redis_args(out);
        or_infinite(self.limits.max_in_flight).write_redis_args(out);
        self.owed_tokens.write_redis_args(out);
        self.in_flight.write_redis_args(out);
        for hold in self.requests {
            hold.tokens.write_redis_args(out);
            hold.sequences.write_redis_args(out);
        }
    }
}

pub struct BucketBooks {
    limits: BucketLimits,
    gateways: u64,
    /// This gateway's part of the bucket as Redis last showed it. The share decides while Redis cannot.
    share: Bucket,
    calls: u64,
    confirmed_call: u64,
    /// Since the confirmed call. Refunds can make it negative.
    spent_tokens: f64,
    was_cut_off: bool,
    has_news: bool,
}

impl BucketBooks {
    /// Redis may still have this gateway's last call from books that were freed, and refuses any with a lower number.
    /// So calls are numbered from the present microsecond, which those cannot have reached.
    pub fn new(limits: BucketLimits, now: Time) -> Self {
        let last_call = now.as_micros() as u64;
        Self {
            limits,
            gateways: 1,
            share: Bucket::full(limits),
            calls: last_call,
            confirmed_call: last_call,
            spent_tokens: 0.0,
            was_cut_off: false,
            has_news: false,
        }
    }

    pub fn limits(&self) -> BucketLimits {
        self.limits
    }

    /// Whether what Redis holds may be out of date.
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    pub fn amend(&mut self, limits: BucketLimits, now: Time) {
        if self.limits == limits {
            return;
        }
        self.limits = limits;
        self.has_news = true;
        self.divide_among(self.gateways, now);
    }

    pub fn divide_among(&mut self, gateways: u64, now: Time) {
        self.gateways = gateways;
        self.share.amend(self.limits.share(gateways), now);
    }

    pub fn settle(&mut self, reserved_tokens: u64, used_tokens: u64, now: Time) {
        self.share.settle(Hold { tokens: reserved_tokens, sequences: 0 }, used_tokens, now);
        self.spent_tokens += used_tokens as f64 - reserved_tokens as f64;
        self.has_news = true;
    }

    /// Decides from this gateway's share. A cost above the share takes all of it, and leaves a debt.
    pub fn reserve_alone(&mut self, mut hold: Hold, in_flight: u64, now: Time) -> BucketVerdict {
        hold.tokens = hold.tokens.min(self.share.limits.burst_tokens.unwrap_or(0));
        self.share.in_flight = in_flight;
        let standing = self.share.take(hold, now)?;
        self.spent_tokens += hold.tokens as f64;
        self.was_cut_off = true;
        self.has_news = true;
        Ok((hold, standing))
    }

    pub fn report<'a>(
        &mut self,
        gateway: &'a str,
        lease: Duration,
        in_flight: u64,
        requests: &'a [Hold],
        now: Time,
    ) -> BucketReport<'a> {
        self.calls += 1;
        self.has_news = true;
        // The share's refill has already paid for most of what a long outage spent.
        let unpaid = if self.was_cut_off { self.share.shortfall(now) } else { f64::INFINITY };
        BucketReport {
            gateway,
            call: self.calls,
            confirmed_call: self.confirmed_call,
            lease,
            limits: self.limits,
            owed_tokens: self.spent_tokens.min(unpaid),
            in_flight,
            requests,
        }
    }

    /// Takes the reply to the latest report. Nothing may have been settled in between.
    pub fn confirm(&mut self, requests: &[Hold], reply: BucketReply, now: Time) -> Vec<BucketVerdict> {
        self.confirmed_call = self.calls;
        self.spent_tokens = 0.0;
        self.was_cut_off = false;
        self.has_news = false;
        self.share.tokens = reply.tokens / self.gateways as f64;
        self.share.refilled = now;

        let mut verdicts = Vec::with_capacity(requests.len());
        for (&hold, ScriptJudgement { fits, tokens, in_flight }) in requests.iter().zip(reply.judgements) {
            let bucket = Bucket { limits: self.limits, tokens, in_flight, refilled: now };
            let verdict = if fits { Ok((hold, bucket.standing())) } else { Err(bucket.denial(hold)) };
            verdicts.push(verdict);
        }
        verdicts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: BucketLimits =
        BucketLimits { tokens_per_second: Some(100.0), burst_tokens: Some(1_000), max_in_flight: Some(4) };

    fn one_of_two() -> BucketBooks {
        let mut books = BucketBooks::new(LIMITS, Time::ZERO);
        books.divide_among(2, Time::ZERO);
        books
    }

    fn hold(tokens: u64) -> Hold {
        Hold { tokens, sequences: 1 }
    }

    fn owed(books: &mut BucketBooks, now: Time) -> f64 {
        books.report("", Duration::ZERO, 0, &[], now).owed_tokens
    }

    #[test]
    fn an_outage_starts_from_the_last_balance_and_not_from_a_new_burst() {
        let mut books = one_of_two();
        books.confirm(&[], BucketReply { tokens: 200.0, judgements: Vec::new() }, Time::ZERO);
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
