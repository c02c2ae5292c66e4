//! A tenant's or a key's limits on tokens, on sequences in flight and on requests.
//!
//! A [`Contract`] is kept in two buckets, since a request is counted from its head and its tokens only after its
//! body. [`Bucket`] is the arithmetic, which the Redis script repeats step for step. [`Limiter`] shares one bucket
//! among all cores.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;

use crate::{Time, seconds};

const SECONDS_PER_MINUTE: f64 = 60.0;

/// `None` is unlimited. The rate and the burst are both set or both absent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Contract {
    pub tokens_per_second: Option<f64>,
    pub burst_tokens: Option<u64>,
    pub max_in_flight: Option<u64>,
    pub requests_per_minute: Option<u64>,
}

/// One of a contract's two buckets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BucketKind {
    /// Tokens, and slots for sequences.
    Tokens,
    /// Each request takes one of its tokens, and no slot.
    Requests,
}

/// What a contract allows one bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BucketLimits {
    pub tokens_per_second: Option<f64>,
    pub burst_tokens: Option<u64>,
    pub max_in_flight: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// Already weighted.
    pub tokens: u64,
    /// The part that is explicit and exactly counted. Only this can be too large for good.
    pub certain_tokens: u64,
    pub sequences: u64,
}

/// What a request takes when it is admitted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hold {
    pub tokens: u64,
    pub sequences: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balance {
    pub limit_tokens: u64,
    pub remaining_tokens: u64,
    /// Until the bucket is full.
    pub reset_tokens: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlotBalance {
    pub limit: u64,
    pub remaining: u64,
}

/// What is left in a bucket, of each thing that it limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    pub tokens: Option<Balance>,
    pub slots: Option<SlotBalance>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    /// The bucket is short, or in debt.
    Tokens { retry_after: Duration, standing: Standing },
    /// Too few slots are free.
    InFlight { standing: Standing },
    /// Even a full bucket would be short.
    TokensNeverFit { burst_tokens: u64 },
    /// The request alone has more sequences than the cap.
    SequencesNeverFit { max_in_flight: u64 },
    /// Redis is down, and the operator chose to refuse.
    Unavailable,
}

impl Contract {
    pub fn limits_of(&self, kind: BucketKind) -> BucketLimits {
        match kind {
            BucketKind::Tokens => BucketLimits {
                tokens_per_second: self.tokens_per_second,
                burst_tokens: self.burst_tokens,
                max_in_flight: self.max_in_flight,
            },
            BucketKind::Requests => BucketLimits {
                tokens_per_second: self.requests_per_minute.map(|count| count as f64 / SECONDS_PER_MINUTE),
                burst_tokens: self.requests_per_minute,
                max_in_flight: None,
            },
        }
    }
}

impl BucketKind {
    pub const ALL: [Self; 2] = [Self::Tokens, Self::Requests];
}

impl Cost {
    pub const NOTHING: Self = Self { tokens: 0, certain_tokens: 0, sequences: 0 };
    /// What every request takes from the bucket of requests.
    pub const ONE_REQUEST: Self = Self { tokens: 1, certain_tokens: 1, sequences: 0 };
}

impl BucketLimits {
    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }

    /// What `cost` would take, unless no wait could make it fit. A request takes at most the burst, and
    /// what it uses beyond that becomes a debt.
    pub fn hold_for(&self, cost: Cost) -> Result<Hold, Denial> {
        if let Some(burst_tokens) = self.burst_tokens
            && cost.certain_tokens > burst_tokens
        {
            return Err(Denial::TokensNeverFit { burst_tokens });
        }
        if let Some(max_in_flight) = self.max_in_flight
            && cost.sequences > max_in_flight
        {
            return Err(Denial::SequencesNeverFit { max_in_flight });
        }
        Ok(Hold { tokens: cost.tokens.min(self.burst_tokens.unwrap_or(0)), sequences: cost.sequences })
    }

    /// One gateway's part. No limit rounds down to nothing.
    pub fn share(&self, gateways: u64) -> Self {
        let divide = |limit: u64| (limit / gateways).max(1).min(limit);
        Self {
            tokens_per_second: self.tokens_per_second.map(|rate| rate / gateways as f64),
            burst_tokens: self.burst_tokens.map(divide),
            max_in_flight: self.max_in_flight.map(divide),
        }
    }

    fn rate_and_burst(&self) -> Option<(f64, u64)> {
        self.tokens_per_second.zip(self.burst_tokens)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub limits: BucketLimits,
    /// Negative in debt, and infinite without a token limit.
    pub tokens: f64,
    pub in_flight: u64,
    pub refilled: Time,
}

impl Bucket {
    pub fn full(limits: BucketLimits) -> Self {
        let mut bucket = Self { limits, tokens: f64::INFINITY, in_flight: 0, refilled: Time::ZERO };
        bucket.cap_at_burst();
        bucket
    }

    /// The time until `now` refills at the old rate. The balance stays, up to the new burst.
    pub fn amend(&mut self, limits: BucketLimits, now: Time) {
        self.refill(now);
        self.limits = limits;
        self.cap_at_burst();
    }

    pub fn take(&mut self, hold: Hold, now: Time) -> Result<Standing, Denial> {
        self.refill(now);
        if self.lacks_tokens_for(hold) || self.lacks_slots_for(hold) {
            return Err(self.denial(hold));
        }
        self.tokens -= hold.tokens as f64;
        self.in_flight = self.in_flight.wrapping_add(hold.sequences);
        Ok(self.standing())
    }

    pub fn settle(&mut self, hold: Hold, used_tokens: u64, now: Time) {
        self.refill(now);
        self.add(hold.tokens as f64 - used_tokens as f64);
        self.in_flight = self.in_flight.wrapping_sub(hold.sequences);
    }

    /// The tokens that were spent and have not been refilled.
    pub fn shortfall(&mut self, now: Time) -> f64 {
        self.refill(now);
        self.limits.burst_tokens.map_or(0.0, |burst| burst as f64 - self.tokens)
    }

    /// Why `hold` was refused. Tokens come first, because their wait is known.
    pub fn denial(&self, hold: Hold) -> Denial {
        let standing = self.standing();
        let missing = hold.tokens as f64 - self.tokens;
        match self.limits.tokens_per_second {
            Some(rate) if self.lacks_tokens_for(hold) => {
                Denial::Tokens { retry_after: seconds(missing / rate), standing }
            }
            _ => Denial::InFlight { standing },
        }
    }

    pub fn standing(&self) -> Standing {
        let tokens = self.limits.rate_and_burst().map(|(rate, burst)| Balance {
            limit_tokens: burst,
            remaining_tokens: self.tokens as u64,
            reset_tokens: seconds((burst as f64 - self.tokens) / rate),
        });
        let slots = self
            .limits
            .max_in_flight
            .map(|limit| SlotBalance { limit, remaining: limit.saturating_sub(self.in_flight) });
        Standing { tokens, slots }
    }

    /// A debt holds back only what takes tokens.
    fn lacks_tokens_for(&self, hold: Hold) -> bool {
        hold.tokens > 0 && self.tokens < hold.tokens as f64
    }

    /// A request that fits the contract may exceed one gateway's share of the slots. Such a request runs alone.
    fn lacks_slots_for(&self, hold: Hold) -> bool {
        let Some(max_in_flight) = self.limits.max_in_flight else { return false };
        self.in_flight > 0 && self.in_flight.saturating_add(hold.sequences) > max_in_flight
    }

    /// Counts whole microseconds, as Redis's clock does. Cores may bring their times out of order.
    fn refill(&mut self, now: Time) {
        let micros = now.as_micros().saturating_sub(self.refilled.as_micros());
        self.add(micros as f64 * self.limits.tokens_per_second.unwrap_or(0.0) / 1e6);
        self.refilled = self.refilled.max(now);
    }

    fn add(&mut self, tokens: f64) {
        self.tokens += tokens;
        self.cap_at_burst();
    }

    fn cap_at_burst(&mut self) {
        self.tokens = match self.limits.burst_tokens {
            Some(burst) => self.tokens.min(burst as f64),
            None => f64::INFINITY,
        };
    }
}

/// A bucket that any core may use. As in the generic cell rate algorithm, its tokens are one number that
/// only a request changes: the balance is all the refill so far, less what has been drawn. A refusal writes nothing.
pub struct Limiter {
    term: ArcSwap<ContractTerm>,
    in_flight: AtomicU64,
}

/// The time under one contract. Each term counts from its own start, so a large rate costs the next no precision.
struct ContractTerm {
    limits: BucketLimits,
    since: Time,
    /// The bits of an `f64`.
    drawn: AtomicU64,
}

impl ContractTerm {
    fn starting_from(bucket: Bucket) -> Arc<Self> {
        let drawn = AtomicU64::new((-bucket.tokens).to_bits());
        Arc::new(Self { limits: bucket.limits, since: bucket.refilled, drawn })
    }

    /// All the tokens that have flowed in, or over.
    fn refill(&self, now: Time) -> f64 {
        let micros = now.as_micros().saturating_sub(self.since.as_micros());
        micros as f64 * self.limits.tokens_per_second.unwrap_or(0.0) / 1e6
    }

    fn bucket(&self, drawn: u64, in_flight: u64, now: Time) -> Bucket {
        let tokens = self.refill(now) - f64::from_bits(drawn);
        let mut bucket = Bucket { limits: self.limits, tokens, in_flight, refilled: now };
        bucket.cap_at_burst();
        bucket
    }

    fn drawn(&self, bucket: &Bucket) -> u64 {
        (self.refill(bucket.refilled) - bucket.tokens).to_bits()
    }
}

impl Limiter {
    pub fn new(limits: BucketLimits) -> Self {
        let term = ContractTerm::starting_from(Bucket::full(limits));
        Self { term: ArcSwap::new(term), in_flight: AtomicU64::new(0) }
    }

    pub fn reserve(&self, cost: Cost, now: Time) -> Result<(Hold, Standing), Denial> {
        let term = self.term.load();
        let hold = term.limits.hold_for(cost)?;
        loop {
            let drawn = term.drawn.load(Relaxed);
            let in_flight = self.in_flight();
            let mut bucket = term.bucket(drawn, in_flight, now);
            let standing = bucket.take(hold, now)?;
            if self.in_flight.compare_exchange(in_flight, bucket.in_flight, Relaxed, Relaxed).is_err() {
                continue;
            }
            if term.drawn.compare_exchange(drawn, term.drawn(&bucket), Relaxed, Relaxed).is_ok() {
                return Ok((hold, standing));
            }
            // Another core drew tokens first, so the slots go back until the next try.
            self.in_flight.fetch_sub(hold.sequences, Relaxed);
        }
    }

    pub fn standing(&self, now: Time) -> Standing {
        let term = self.term.load();
        term.bucket(term.drawn.load(Relaxed), self.in_flight(), now).standing()
    }

    pub fn settle(&self, hold: Hold, used_tokens: u64, now: Time) {
        let term = self.term.load();
        term.drawn.update(Relaxed, Relaxed, |drawn| {
            let mut bucket = term.bucket(drawn, 0, now);
            bucket.add(hold.tokens as f64 - used_tokens as f64);
            term.drawn(&bucket)
        });
        self.in_flight.fetch_sub(hold.sequences, Relaxed);
    }

    /// The time until `now` refills at the old rate. The balance stays, up to the new burst. Tokens that
    /// another core takes or returns at this very moment may be missed.
    pub fn amend(&self, limits: BucketLimits, now: Time) {
        let old = self.term.load();
        let mut bucket = old.bucket(old.drawn.load(Relaxed), 0, now);
        bucket.amend(limits, now);
        self.term.store(ContractTerm::starting_from(bucket));
    }

    /// The tokens that have been spent and not refilled.
    pub fn shortfall(&self, now: Time) -> f64 {
        let term = self.term.load();
        term.bucket(term.drawn.load(Relaxed), 0, now).shortfall(now)
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Time = Time::ZERO;

    fn limits(rate: f64, burst: u64, max_in_flight: u64) -> BucketLimits {
        BucketLimits { tokens_per_second: Some(rate), burst_tokens: Some(burst), max_in_flight: Some(max_in_flight) }
    }

    fn exactly(tokens: u64) -> Cost {
        Cost { tokens, certain_tokens: tokens, sequences: 1 }
    }

    fn remaining(limiter: &Limiter, now: Time) -> (u64, u64) {
        let (_, standing) = limiter.reserve(Cost { sequences: 0, ..exactly(0) }, now).unwrap();
        (standing.tokens.unwrap().remaining_tokens, standing.slots.unwrap().remaining)
    }

    #[test]
    fn fifty_threads_share_a_bucket_exactly() {
        let limiter = Limiter::new(limits(1.0, 100_000, 1_000));
        let admitted = || (0..100).filter(|_| limiter.reserve(exactly(300), START).is_ok()).count();
        let total: usize = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..50).map(|_| scope.spawn(admitted)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!((total, remaining(&limiter, START)), (333, (100, 667)));
    }

    #[test]
    fn a_refusal_by_one_limit_takes_nothing_from_the_other() {
        let limiter = Limiter::new(limits(100.0, 1_000, 3));
        limiter.reserve(exactly(600), START).unwrap();
        assert!(matches!(limiter.reserve(Cost { sequences: 3, ..exactly(1) }, START), Err(Denial::InFlight { .. })));
        let Err(Denial::Tokens { retry_after, .. }) = limiter.reserve(exactly(600), START) else { panic!() };
        assert_eq!((retry_after, remaining(&limiter, START)), (Duration::from_secs(2), (400, 2)));
        assert!(limiter.reserve(exactly(600), retry_after).is_ok());
    }

    #[test]
    fn only_what_is_certain_can_never_fit() {
        let limiter = Limiter::new(limits(100.0, 1_000, 2));
        assert_eq!(limiter.reserve(exactly(1_001), START), Err(Denial::TokensNeverFit { burst_tokens: 1_000 }));
        let three = Cost { sequences: 3, ..exactly(1) };
        assert_eq!(limiter.reserve(three, START), Err(Denial::SequencesNeverFit { max_in_flight: 2 }));
        assert_eq!(limiter.reserve(Cost { tokens: 5_000, ..exactly(10) }, START).unwrap().0.tokens, 1_000);
    }

    #[test]
    fn unused_tokens_return_and_overuse_is_a_debt() {
        let limiter = Limiter::new(limits(100.0, 1_000, 2));
        limiter.settle(limiter.reserve(exactly(900), START).unwrap().0, 100, START);
        assert_eq!(remaining(&limiter, START), (900, 2));
        limiter.settle(limiter.reserve(exactly(900), START).unwrap().0, 1_400, START);
        let Err(Denial::Tokens { retry_after, standing }) = limiter.reserve(exactly(100), START) else { panic!() };
        assert_eq!(retry_after, Duration::from_secs(6));
        let in_debt = Balance { limit_tokens: 1_000, remaining_tokens: 0, reset_tokens: Duration::from_secs(15) };
        assert_eq!(standing.tokens, Some(in_debt));
    }

    #[test]
    fn a_new_contract_keeps_the_balance_and_the_slots() {
        let limiter = Limiter::new(limits(100.0, 1_000, 2));
        limiter.reserve(exactly(900), START).unwrap();
        limiter.amend(limits(1.0, 5_000, 10), Time::from_secs(1));
        assert_eq!(remaining(&limiter, Time::from_secs(2)), (201, 9));
    }

    #[test]
    fn a_year_at_a_huge_rate_leaves_a_small_one_exact() {
        let limiter = Limiter::new(limits(1e12, 1_000, 2));
        let year = Time::from_secs(365 * 86_400);
        limiter.amend(limits(1.0, 1_000, 2), year);
        limiter.reserve(exactly(900), year).unwrap();
        assert_eq!(remaining(&limiter, year + Time::from_secs(3)).0, 103);
    }

    #[test]
    fn a_time_that_arrives_late_refills_nothing_twice() {
        let limiter = Limiter::new(limits(100.0, 1_000, 2));
        limiter.reserve(exactly(1_000), START).unwrap();
        assert_eq!([2, 1, 2].map(|second| remaining(&limiter, Time::from_secs(second)).0), [200, 100, 200]);
    }
}
