//! One process's part of one meter's month, and the entry that carries it.

use anyhow::{Result, bail};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use shard::limits::meter::Used;

/// The start of each entry's name, which goes on `MONTH:PROCESS:METER`.
pub const PREFIX: &str = "spend:";

/// Whose part it is, and of which month.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartId {
    pub month: String,
    pub process: String,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub struct SpendPart {
    pub day: Date,
    in_day: Used,
    pub in_month: Used,
    /// The day before `day`, to which the clock may come back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other_day: Option<(Date, Used)>,
    #[serde(default)]
    pub reserved: u128,
    /// Spend that the other gateways may not have heard of. It counts for a successor that cannot reach them either.
    #[serde(default)]
    pub unheard: u128,
}

pub fn month_of(day: Date) -> String {
    day.strftime("%Y-%m").to_string()
}

impl PartId {
    /// Gives the meter's name too, or `None` for an entry of another kind.
    pub fn parse(entry_name: &str) -> Result<Option<(Self, &str)>> {
        let Some(name) = entry_name.strip_prefix(PREFIX) else { return Ok(None) };
        let pieces = Vec::from_iter(name.splitn(3, ':'));
        let [month, process, meter] = pieces[..] else { bail!("its name is cut short") };
        let id = Self { month: month.to_owned(), process: process.to_owned() };
        Ok(Some((id, meter)))
    }

    pub fn entry_name(&self, meter: &str) -> String {
        format!("{PREFIX}{}:{}:{meter}", self.month, self.process)
    }
}

impl SpendPart {
    pub fn starting(day: Date) -> Self {
        Self { day, ..Self::default() }
    }

    pub fn add(&mut self, day: Date, added: Used) {
        if day != self.day {
            let in_day = self.used_on(day);
            self.other_day = Some((self.day, self.in_day));
            self.day = day;
            self.in_day = in_day;
        }
        self.in_day = self.in_day + added;
        self.in_month = self.in_month + added;
    }

    pub fn used_on(&self, day: Date) -> Used {
        if self.day == day {
            return self.in_day;
        }
        match self.other_day {
            Some((other_day, used)) if other_day == day => used,
            _ => Used::default(),
        }
    }
}
