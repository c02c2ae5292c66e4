//! The stretch of time that a report covers, in UTC.

use std::fmt::{self, Display};
use std::time::Duration;

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};

use crate::config::usage::UsageConfig;

/// `to` is not part of the period, so that periods which meet share no record.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct TimeRange {
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

impl TimeRange {
    pub fn contains(self, time: Timestamp) -> bool {
        self.from.is_none_or(|from| from <= time) && self.to.is_none_or(|to| time < to)
    }

    pub fn overlaps(self, other: Self) -> bool {
        let starts_before_end = |one: Self, other: Self| one.from.zip(other.to).is_none_or(|(from, to)| from < to);
        starts_before_end(self, other) && starts_before_end(other, self)
    }

    /// Whether `keep` may have deleted some of the period's records.
    pub fn starts_before_keeping(self, config: &UsageConfig) -> bool {
        let Some((from, keep)) = self.from.zip(config.keep) else { return false };
        Self { from: Some(from), to: Some(Timestamp::now()) }.length() > keep.0
    }

    /// The part that hourly costs are counted for. An open end stops at the first or last record, and
    /// hours that are still to come have cost nothing yet.
    pub fn narrow(self, records: Option<(Timestamp, Timestamp)>, now: Timestamp) -> Self {
        let (first, last) = records.unzip();
        let after_last = last.map(|last| last.checked_add(1.millisecond()).unwrap_or(last));
        let from = self.from.or(first);
        let present = [after_last, from].into_iter().flatten().fold(now, Timestamp::max);
        let to = match self.to {
            Some(to) => Some(to.min(present)),
            None => after_last,
        };
        Self { from, to }
    }

    pub fn length(self) -> Duration {
        match (self.from, self.to) {
            (Some(from), Some(to)) => to.duration_since(from).try_into().unwrap_or_default(),
            _ => Duration::ZERO,
        }
    }
}

impl Display for TimeRange {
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
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    let in_utc = text.parse::<DateTime>().and_then(|time| Offset::UTC.to_timestamp(time));
    in_utc.map_err(|_| "write a date or time as in 2026-11-01 or 2026-11-01T09:30:00Z")
}

pub fn month(text: &str) -> Result<TimeRange, &'static str> {
    let first_day = format!("{}-01", text.trim()).parse();
    first_day.and_then(month_from).map_err(|_| "write a month as in 2026-11")
}

fn month_from(first_day: Date) -> Result<TimeRange, jiff::Error> {
    let from = Offset::UTC.to_timestamp(first_day.into())?;
    let to = Offset::UTC.to_timestamp(first_day.checked_add(1.month())?.into())?;
    Ok(TimeRange { from: Some(from), to: Some(to) })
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
