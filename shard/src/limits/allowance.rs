//! The limits of a tenant or of one of its keys, what a request holds of them, and how they refuse it.

use std::sync::Arc;
use std::time::Duration;

use scheduler::quota::{Balance, Cost, Denial, Standing};
use serde_json::{Value, json};

use super::meter::{Meter, Per, Pledge, Shortage, SpendingLimit};
use super::money::Money;
use super::quota::{Quota, Reservation};
use crate::api::error::{ApiError, Code};
use crate::wire::http::fields::write_field;

/// Nothing says when a slot will come free, and a second is a typical short answer.
const SLOT_RETRY: Duration = Duration::from_secs(1);
const ONE_REQUEST: Cost = Cost { tokens: 1, certain_tokens: 1, sequences: 0 };

/// The settings that can refuse a request: a tenant's, and then a key's.
pub const LIMITS: [&str; 10] = [
    "tokens_per_second",
    "burst_tokens",
    "max_in_flight",
    "requests_per_minute",
    "budget",
    "key.tokens_per_second",
    "key.burst_tokens",
    "key.max_in_flight",
    "key.requests_per_minute",
    "key.budget",
];

#[derive(Clone, Copy)]
pub enum Limit {
    Rate,
    Burst,
    InFlight,
    Requests,
    Budget,
}

pub struct Allowance {
    pub is_of_key: bool,
    pub quota: Arc<Quota>,
    /// A bucket from which each request takes one token.
    pub requests: Option<Arc<Quota>>,
    pub budget: Option<SpendingLimit>,
    pub meter: Arc<Meter>,
}

/// What one request has taken. Dropped unsettled, it has used nothing.
#[derive(Default)]
pub struct Holdings {
    tokens: Vec<Reservation>,
    requests: Vec<Reservation>,
    pub pledges: Vec<Pledge>,
}

impl Allowance {
    /// Like [`Self::reserve`], it waits only for Redis, and dropping the future leaks nothing.
    pub async fn count_request(&self, holdings: &mut Holdings) -> Result<(), ApiError> {
        if let Some(requests) = &self.requests {
            holdings.requests.push(requests.reserve(ONE_REQUEST).await.map_err(|denial| self.explain_count(denial))?);
        }
        Ok(())
    }

    pub fn check_slots(&self) -> Result<(), ApiError> {
        self.quota.check_slots().map_err(|denial| self.explain(denial, ONE_REQUEST, 1.0))
    }

    pub fn is_spent(&self) -> bool {
        self.budget.is_some_and(|budget| self.meter.left_of(budget) == Money(0))
    }

    pub async fn reserve(&self, cost: Cost, token_weight: f64, holdings: &mut Holdings) -> Result<(), ApiError> {
        let reserved = self.quota.reserve(cost).await;
        holdings.tokens.push(reserved.map_err(|denial| self.explain(denial, cost, token_weight))?);
        Ok(())
    }

    pub fn explain_shortage(&self, shortage: Shortage) -> ApiError {
        let amount = self.budget.map(|budget| budget.amount).unwrap_or_default();
        let for_now =
            |message| self.refusal(Limit::Budget, Code::RateLimitExceeded, message).with_retry_after(SLOT_RETRY);
        match shortage {
            Shortage::Spent => {
                let period = self.budget.and_then(|budget| self.meter.period(budget.per));
                let until = period.map(|period| format!(" until {}", period.to)).unwrap_or_default();
                let message = format!("The budget of {amount} is used up{until}.");
                self.refusal(Limit::Budget, Code::InsufficientQuota, message).with_type("insufficient_quota")
            }
            Shortage::Reserved => for_now(format!(
                "Requests in flight have reserved what is left of the budget of {amount}. A lower output limit reserves less."
            )),
            Shortage::Unheard => for_now(format!(
                "This gateway has used its share of what is left of the budget of {amount}, and cannot reach the others."
            )),
            Shortage::Unavailable => unavailable(),
        }
    }

    pub fn refusal(&self, limit: Limit, code: Code, message: String) -> ApiError {
        let message = if self.is_of_key { message + " That limit is this key's own." } else { message };
        ApiError::new(code, message).with_check(LIMITS[limit as usize + usize::from(self.is_of_key) * LIMITS.len() / 2])
    }

    fn explain_count(&self, denial: Denial) -> ApiError {
        let Denial::Tokens { retry_after, standing } = denial else { return unavailable() };
        let message = "There have been too many requests in the last minute.".to_owned();
        let mut error = self.refusal(Limit::Requests, Code::RateLimitExceeded, message).with_retry_after(retry_after);
        write_standing(&mut error.headers, Standing::default(), standing.tokens);
        error
    }

    fn explain(&self, denial: Denial, cost: Cost, token_weight: f64) -> ApiError {
        let limited = |limit, code, message: String, wait, standing| {
            let mut error = self.refusal(limit, code, message).with_retry_after(wait);
            write_standing(&mut error.headers, standing, None);
            error
        };
        match denial {
            Denial::Tokens { retry_after, standing } => {
                let message = format!("The token quota is used up. This request reserves {} tokens.", cost.tokens);
                limited(Limit::Rate, Code::RateLimitExceeded, message, retry_after, standing)
            }
            Denial::InFlight { standing } => limited(
                Limit::InFlight,
                Code::TooManyInFlight,
                "Too many sequences are in flight.".into(),
                SLOT_RETRY,
                standing,
            ),
            Denial::TokensNeverFit { burst_tokens } => {
                let message = format!(
                    "The request needs {} tokens of quota for its prompt and output limit, at this model's token_weight of \
                     {token_weight}, and the quota never holds more than {burst_tokens}. Shorten the prompt or lower the output \
                     limit, or have the operator set the pool's max_output_tokens or raise burst_tokens.",
                    cost.certain_tokens
                );
                self.refusal(Limit::Burst, Code::ExceedsQuota, message)
            }
            Denial::SequencesNeverFit { max_in_flight } => {
                let message = format!(
                    "The request has {} sequences, and at most {max_in_flight} may be in flight.",
                    cost.sequences
                );
                self.refusal(Limit::InFlight, Code::ExceedsQuota, message)
            }
            Denial::Unavailable => unavailable(),
        }
    }

    /// For `GET /v1/usage`. On a gateway that keeps no state, the period began when it `started`.
    pub async fn report(&self, started: jiff::Timestamp) -> Value {
        let period = self.meter.period(self.budget.map_or(Per::Month, |budget| budget.per));
        let (used, contract) =
            (period.map_or_else(|| self.meter.reading(), |period| period.used), self.quota.contract());
        let (tokens, slots) = self.quota.peek().await;
        let requests = match &self.requests {
            Some(requests) => requests.peek().await.0,
            None => None,
        };
        json!({
            "period": {"from": period.map_or(started, |period| period.from), "to": period.map(|period| period.to)},
            "requests": used.requests,
            "input_tokens": used.input_tokens,
            "cached_tokens": used.cached_tokens,
            "output_tokens": used.output_tokens,
            "spend": Money(used.spend),
            "limits": {
                "budget": self.budget,
                "tokens_per_second": contract.tokens_per_second,
                "burst_tokens": contract.burst_tokens,
                "max_in_flight": contract.max_in_flight,
                "requests_per_minute": self.requests.as_ref().and_then(|requests| requests.contract().burst_tokens),
            },
            "remaining": {
                "budget": self.budget.map(|budget| self.meter.left_of(budget)),
                "tokens": tokens,
                "in_flight": slots,
                "requests": requests,
            },
        })
    }
}

impl Holdings {
    pub fn settle(self, used_tokens: u64) {
        for reservation in self.tokens {
            reservation.settle(used_tokens);
        }
        for reservation in self.requests {
            reservation.settle(1);
        }
    }

    /// Gives back what was reserved for one pool. It is still the same request.
    pub fn leave_pool(&mut self) {
        self.tokens.clear();
        self.pledges.clear();
    }

    /// Of a key's limit and its tenant's, the client is told the one with less left.
    pub fn write_standing(&self, out: &mut Vec<u8>) {
        let least = |held: &[Reservation]| {
            held.iter().filter_map(|it| it.standing().tokens).min_by_key(|it| it.remaining_tokens)
        };
        let slots = self.tokens.iter().filter_map(|it| it.standing().slots).min_by_key(|(_, remaining)| *remaining);
        write_standing(out, Standing { tokens: least(&self.tokens), slots }, least(&self.requests));
    }
}

pub fn unavailable() -> ApiError {
    ApiError::new(Code::QuotaUnavailable, "Quotas cannot be checked right now.").with_retry_after(SLOT_RETRY)
}

/// OpenAI's `x-ratelimit-*` headers. With no limit on `requests`, those for requests describe the sequences in flight.
fn write_standing(out: &mut Vec<u8>, standing: Standing, requests: Option<Balance>) {
    let mut number = itoa::Buffer::new();
    if let Some(balance) = standing.tokens {
        write_field(out, "x-ratelimit-limit-tokens", number.format(balance.limit_tokens));
        write_field(out, "x-ratelimit-remaining-tokens", number.format(balance.remaining_tokens));
        write_field(out, "x-ratelimit-reset-tokens", go_duration(balance.reset_tokens));
    }
    if let Some((limit, remaining)) =
        requests.map(|count| (count.limit_tokens, count.remaining_tokens)).or(standing.slots)
    {
        write_field(out, "x-ratelimit-limit-requests", number.format(limit));
        write_field(out, "x-ratelimit-remaining-requests", number.format(remaining));
    }
    requests.inspect(|count| write_field(out, "x-ratelimit-reset-requests", go_duration(count.reset_tokens)));
}

fn go_duration(duration: Duration) -> String {
    match duration.as_micros().div_ceil(1000) {
        milliseconds @ ..1000 => format!("{milliseconds}ms"),
        milliseconds => match milliseconds.div_ceil(1000) {
            seconds @ ..60 => format!("{seconds}s"),
            seconds => format!("{}m{}s", seconds / 60, seconds % 60),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resets_are_written_as_openai_writes_them() {
        assert_eq!([20, 1500, 120_000].map(|ms| go_duration(Duration::from_millis(ms))), ["20ms", "2s", "2m0s"]);
    }
}
