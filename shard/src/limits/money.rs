//! Exact amounts of money, in whatever currency the prices are in.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

/// An amount has at most this many digits before the point.
const WHOLE_PLACES: usize = 12;
/// A price has at most this many decimal places.
const PRICE_PLACES: usize = 9;
/// Six more, so that a millionth of any price is a whole number of units.
const PLACES: usize = PRICE_PLACES + 6;
const ONE: u128 = 10u128.pow(PLACES as u32);
const MILLION: u128 = 1_000_000;
const MILLISECONDS_PER_HOUR: u128 = 3_600_000;

/// In units of 10⁻¹⁵. Arithmetic gives `None` beyond about 3e23.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub u128);

impl Money {
    pub fn checked_add(self, other: Self) -> Option<Self> {
        self.0.checked_add(other.0).map(Self)
    }

    /// The cost of `tokens` at this price per million. Nothing is rounded.
    pub fn for_tokens(self, tokens: u128) -> Option<Self> {
        (self.0 / MILLION).checked_mul(tokens).map(Self)
    }

    /// The cost of `time` at this price per hour.
    pub fn for_time(self, time: Duration) -> Option<Self> {
        Some(Self(self.0.checked_mul(time.as_millis())? / MILLISECONDS_PER_HOUR))
    }

    /// This cost spread over `tokens`, per million. `None` if there are none.
    pub fn per_million(self, tokens: u128) -> Option<Self> {
        self.0.checked_mul(MILLION)?.checked_div(tokens).map(Self)
    }

    /// To four places, halves up, for the quotients that have no exact form.
    pub fn rounded(self) -> Self {
        let step = ONE / 10_000;
        Self(self.0.saturating_add(step / 2) / step * step)
    }
}

/// As a number, an amount would be read into a float.
impl serde::Serialize for Money {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Display for Money {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fraction = format!("{:0PLACES$}", self.0 % ONE);
        write!(formatter, "{}.{:0<2}", self.0 / ONE, fraction.trim_end_matches('0'))
    }
}

impl FromStr for Money {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let is_empty = whole.is_empty() && fraction.is_empty();
        let is_only_digits = whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        if is_empty || !is_only_digits {
            return Err(format!("`{text}` is not an amount; write it as in 0.15, with no sign, currency or comma"));
        }
        let fraction = fraction.trim_end_matches('0');
        if whole.len() > WHOLE_PLACES || fraction.len() > PRICE_PLACES {
            return Err(format!(
                "`{text}` has more than {WHOLE_PLACES} digits before the point or {PRICE_PLACES} after it"
            ));
        }
        format!("{whole}{fraction:0<PLACES$}").parse().map(Self).map_err(|error| error.to_string())
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            // The shortest digits that give this float, which up to 15 digits are those that were typed.
            number if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
            other => other.to_string(),
        };
        text.trim().parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn money(text: &str) -> Money {
        text.parse().unwrap()
    }

    #[test]
    fn a_bill_is_the_same_however_its_tokens_are_split() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let price = money(&format!("{}.{:09}", random.u32(..100), random.u32(..1_000_000_000)));
            let parts: Vec<_> = (0..50).map(|_| random.u128(..100_000)).collect();
            let sum = parts.iter().try_fold(Money::default(), |sum, part| sum.checked_add(price.for_tokens(*part)?));
            assert_eq!(sum, price.for_tokens(parts.iter().sum()));
            assert_eq!(price.for_tokens(MILLION), Some(price));
            assert_eq!(money(&price.to_string()), price);
        }
    }

    #[test]
    fn amounts_print_every_digit_that_they_have() {
        assert_eq!(money("0.000000001").for_tokens(1).unwrap().to_string(), "0.000000000000001");
        assert_eq!(money("9").to_string(), "9.00");
        assert_eq!(money("2").per_million(3_000_000).unwrap().rounded().to_string(), "0.6667");
    }

    #[test]
    fn what_is_not_plainly_an_amount_is_refused() {
        for text in ["", ".", "-1", "+1", "$1", "0,15", "1.2.3", "NaN", "1e3", "0.0000000001", "1234567890123"] {
            assert!(text.parse::<Money>().is_err(), "{text}");
        }
    }
}
