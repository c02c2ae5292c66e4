//! The stretch of time that a report covers, in UTC.

use std::fmt::{self, Display};
use std::time::Duration;

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use serde::Serialize;

/// `to` is not part of it, so that periods which meet share no record.
#[derive(Clone, Copy, Serialize)]
pub struct Period {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

impl Period {
    pub fn contains(self, time: Timestamp) -> bool {
        self.from.is_none_or(|from| from <= time) && self.to.is_none_or(|to| time < to)
    }

    /// The part that hourly costs are counted for. An open end stops at the first or last record, and
    /// hours that are still to come have cost nothing yet.
    pub fn narrow(self, records: Option<(Timestamp, Timestamp)>, now: Timestamp) -> Self {
        let (first, last) = records.unzip();
        let after_last = last.map(|last| last.checked_add(1.millisecond()).unwrap_or(last));
        let from = self.from.or(first);
        let present = [after_last, from].into_iter().flatten().fold(now, Timestamp::max);
        Self { from, to: self.to.map(|to| to.min(present)).or(after_last) }
    }

    pub fn length(self) -> Duration {
        let length = self.from.zip(self.to).and_then(|(from, to)| to.duration_since(from).try_into().ok());
        length.unwrap_or_default()
    }
}

impl Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.from, self.to) {
            (Some(from), Some(to)) => write!(formatter, "From {from} until just before {to}"),
            (Some(from), None) => write!(formatter, "From {from}"),
            (None, Some(to)) => write!(formatter, "Before {to}"),
            (None, None) => write!(formatter, "At any time"),
        }
    }
}

/// A time without an offset is in UTC.
pub fn instant(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let in_utc = |_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
    text.parse().or_else(in_utc).map_err(|_| "write a date or time as in 2026-11-01 or 2026-11-01T09:30:00Z")
}

pub fn month(text: &str) -> Result<Period, &'static str> {
    let start = |day: Date| Offset::UTC.to_timestamp(day.into());
    let period =
        |first: Date| Ok(Period { from: Some(start(first)?), to: Some(start(first.checked_add(1.month())?)?) });
    format!("{}-01", text.trim()).parse().and_then(period).map_err(|_: jiff::Error| "write a month as in 2026-11")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_has_its_own_number_of_hours() {
        for (text, days) in [("2028-02", 29), ("2026-02", 28), ("2026-12", 31)] {
            assert_eq!(month(text).unwrap().length(), Duration::from_secs(days * 86_400));
        }
        assert!(["2026-13", "11/2026", "2026-11-01", "9999-12"].iter().all(|text| month(text).is_err()));
    }

    #[test]
    fn hours_that_are_still_to_come_are_not_counted() {
        let now = instant("2026-11-02T02:00+02:00").unwrap();
        assert_eq!(month("2026-11").unwrap().narrow(None, now).length(), Duration::from_secs(86_400));
        assert_eq!(month("2026-12").unwrap().narrow(None, now).length(), Duration::ZERO);
    }
}
