//! The limits of a tenant or of one of its keys, and how they refuse a request.

use std::sync::Arc;
use std::time::Duration;

use scheduler::quota::{BucketKind, Cost, Denial, Standing};
use serde_json::{Value, json};

pub use super::holdings::Holdings;
use super::meter::{Meter, Per, Shortage, SpendingLimit};
use super::money::Money;
use super::quota::Quota;
use super::rate_headers::RateHeaders;
use crate::api::error::{ApiError, Code};

/// Nothing says when a slot will come free, and a second is a typical short answer.
const SLOT_RETRY: Duration = Duration::from_secs(1);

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

/// In the order of each half of [`LIMITS`].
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
    pub budget: Option<SpendingLimit>,
    pub meter: Arc<Meter>,
}

impl Limit {
    fn name(self, is_of_key: bool) -> &'static str {
        let (of_tenant, of_key) = LIMITS.split_at(LIMITS.len() / 2);
        let names = if is_of_key { of_key } else { of_tenant };
        names[self as usize]
    }
}

impl Allowance {
    /// Like [`Self::reserve`], this waits only for Redis, and dropping the future leaks nothing.
    pub async fn count_request(&self, holdings: &mut Holdings) -> Result<(), ApiError> {
        if self.quota.contract().requests_per_minute.is_none() {
            return Ok(());
        }
        let counted = self.quota.reserve(BucketKind::Requests, Cost::ONE_REQUEST).await;
        let reservation = counted.map_err(|denial| self.explain_count(denial))?;
        holdings.add(reservation);
        Ok(())
    }

    pub fn check_slots(&self) -> Result<(), ApiError> {
        self.quota.check_slots().map_err(|denial| self.explain(denial, Cost::NOTHING, 1.0))
    }

    /// `None` if there is no budget.
    pub fn budget_left(&self) -> Option<Money> {
        self.budget.map(|budget| self.meter.left_of(budget))
    }

    pub fn is_spent(&self) -> bool {
        self.budget_left() == Some(Money(0))
    }

    pub async fn reserve(&self, cost: Cost, token_weight: f64, holdings: &mut Holdings) -> Result<(), ApiError> {
        let reserved = self.quota.reserve(BucketKind::Tokens, cost).await;
        let reservation = reserved.map_err(|denial| self.explain(denial, cost, token_weight))?;
        holdings.add(reservation);
        Ok(())
    }

    pub fn explain_shortage(&self, shortage: Shortage) -> ApiError {
        let amount = self.budget.map(|budget| budget.amount).unwrap_or_default();
        let message = match shortage {
            Shortage::Spent => return self.explain_spent(amount),
            Shortage::Unavailable => return unavailable(),
            Shortage::Reserved => format!(
                "Requests in flight have reserved what is left of the budget of {amount}. A lower output limit reserves less."
            ),
            Shortage::Unheard => format!(
                "This gateway has used its share of what is left of the budget of {amount}, and cannot reach the others."
            ),
        };
        self.refusal(Limit::Budget, Code::RateLimitExceeded, message).with_retry_after(SLOT_RETRY)
    }

    fn explain_spent(&self, amount: Money) -> ApiError {
        let message = match self.budget.and_then(|budget| self.meter.period(budget.per)) {
            Some(period) => format!("The budget of {amount} is used up until {}.", period.to),
            None => format!("The budget of {amount} is used up."),
        };
        self.refusal(Limit::Budget, Code::InsufficientQuota, message).with_type("insufficient_quota")
    }

    pub fn refusal(&self, limit: Limit, code: Code, mut message: String) -> ApiError {
        if self.is_of_key {
            message.push_str(" That limit is this key's own, or that of the key that made it.");
        }
        ApiError::new(code, message).with_check(limit.name(self.is_of_key))
    }

    fn explain_count(&self, denial: Denial) -> ApiError {
        let Denial::Tokens { retry_after, standing } = denial else { return unavailable() };
        let message = "There have been too many requests in the last minute.".to_owned();
        let mut error = self.refusal(Limit::Requests, Code::RateLimitExceeded, message).with_retry_after(retry_after);
        let headers = RateHeaders { requests: standing.tokens, ..RateHeaders::default() };
        headers.write(&mut error.headers);
        error
    }

    fn explain(&self, denial: Denial, cost: Cost, token_weight: f64) -> ApiError {
        match denial {
            Denial::Tokens { retry_after, standing } => {
                let message = format!("The token quota is used up. This request reserves {} tokens.", cost.tokens);
                let error = self.refusal(Limit::Rate, Code::RateLimitExceeded, message);
                with_standing(error.with_retry_after(retry_after), standing)
            }
            Denial::InFlight { standing } => {
                let message = "Too many sequences are in flight.".to_owned();
                let error = self.refusal(Limit::InFlight, Code::TooManyInFlight, message);
                with_standing(error.with_retry_after(SLOT_RETRY), standing)
            }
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

    /// For `GET /v1/usage`. On a gateway that keeps no state, the period began when the gateway `started`.
    pub async fn report(&self, started: jiff::Timestamp) -> Value {
        let period = self.meter.period(self.budget.map_or(Per::Month, |budget| budget.per));
        let used = match period {
            Some(period) => period.used,
            None => self.meter.reading(),
        };
        let contract = self.quota.contract();
        let of_tokens = self.quota.peek(BucketKind::Tokens).await;
        let of_requests = self.quota.peek(BucketKind::Requests).await;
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
                "requests_per_minute": contract.requests_per_minute,
            },
            "remaining": {
                "budget": self.budget_left(),
                "tokens": of_tokens.tokens.map(|balance| balance.remaining_tokens),
                "in_flight": of_tokens.slots.map(|slots| slots.remaining),
                "requests": of_requests.tokens.map(|balance| balance.remaining_tokens),
            },
        })
    }
}

fn with_standing(mut error: ApiError, standing: Standing) -> ApiError {
    let headers = RateHeaders { tokens: standing.tokens, slots: standing.slots, requests: None };
    headers.write(&mut error.headers);
    error
}

pub fn unavailable() -> ApiError {
    ApiError::new(Code::QuotaUnavailable, "Quotas cannot be checked right now.").with_retry_after(SLOT_RETRY)
}
