//! The limits that a tenant, a tier or a key may have.

use std::num::NonZeroU64;

use scheduler::quota::Contract;
use shard::limits::meter::SpendingLimit;

use super::mistakes::Mistake;

/// Without `burst_tokens`, a bucket holds a minute's worth, like the per-minute limits that clients know.
const MINUTE: f64 = 60.0;
/// More than any fleet serves, and little enough for Redis's Lua to count exactly.
const MAX_TOKENS: f64 = 1e12;

/// Declares a table that has these limits beside its own keys. serde's `flatten` would let unknown keys pass.
macro_rules! with_limits {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            tokens_per_second: Option<f64>,
            burst_tokens: Option<std::num::NonZeroU64>,
            max_in_flight: Option<std::num::NonZeroU64>,
            requests_per_minute: Option<std::num::NonZeroU64>,
            budget: Option<shard::limits::meter::SpendingLimit>,
            $($fields)*
        }

        impl $name {
            pub fn limits(&self) -> AllowanceConfig {
                let Self { tokens_per_second, burst_tokens, max_in_flight, requests_per_minute, budget, .. } = *self;
                AllowanceConfig { tokens_per_second, burst_tokens, max_in_flight, requests_per_minute, budget }
            }
        }
    };
}
pub(super) use with_limits;

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub struct AllowanceConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst_tokens: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_in_flight: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<SpendingLimit>,
}

impl AllowanceConfig {
    pub fn or(self, defaults: Self) -> Self {
        Self {
            tokens_per_second: self.tokens_per_second.or(defaults.tokens_per_second),
            burst_tokens: self.burst_tokens.or(defaults.burst_tokens),
            max_in_flight: self.max_in_flight.or(defaults.max_in_flight),
            requests_per_minute: self.requests_per_minute.or(defaults.requests_per_minute),
            budget: self.budget.or(defaults.budget),
        }
    }

    /// The first of these limits that allows more than `ceiling` does. A limit that is left out allows everything.
    pub fn first_above(self, ceiling: Self) -> Option<&'static str> {
        fn is_above<T: PartialOrd>(own: Option<T>, ceiling: Option<T>) -> bool {
            ceiling.is_some_and(|ceiling| own.is_none_or(|own| own > ceiling))
        }
        let amount = |limits: Self| limits.budget.map(|budget| budget.amount);
        let verdicts = [
            ("tokens_per_second", is_above(self.tokens_per_second, ceiling.tokens_per_second)),
            ("burst_tokens", is_above(self.contract().burst_tokens, ceiling.contract().burst_tokens)),
            ("max_in_flight", is_above(self.max_in_flight, ceiling.max_in_flight)),
            ("requests_per_minute", is_above(self.requests_per_minute, ceiling.requests_per_minute)),
            ("budget", is_above(amount(self), amount(ceiling))),
        ];
        verdicts.into_iter().find(|(_, is_above)| *is_above).map(|(name, _)| name)
    }

    pub fn contract(&self) -> Contract {
        let default_burst = self.tokens_per_second.map(|rate| (rate * MINUTE).min(MAX_TOKENS).ceil() as u64);
        Contract {
            // With no rate, a burst bounds only the size of one request.
            tokens_per_second: self.tokens_per_second.or(self.burst_tokens.map(|_| MAX_TOKENS)),
            burst_tokens: self.burst_tokens.map(Into::into).or(default_burst),
            max_in_flight: self.max_in_flight.map(Into::into),
            requests_per_minute: self.requests_per_minute.map(Into::into),
        }
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let as_amount = |count: NonZeroU64| count.get() as f64;
        for (key, amount) in [
            ("tokens_per_second", self.tokens_per_second),
            ("burst_tokens", self.burst_tokens.map(as_amount)),
            ("requests_per_minute", self.requests_per_minute.map(as_amount)),
        ] {
            if amount.is_some_and(|amount| !(0.001..=MAX_TOKENS).contains(&amount)) {
                return Err(Mistake::new(key, format!("{key} must be from 0.001 to 10^12; leave it out for no limit")));
            }
        }
        Ok(())
    }
}
