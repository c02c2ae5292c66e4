//! Turns totals into the report's sections, with prices and costs applied.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::{Serialize, Serializer};

use super::period::Period;
use super::totals::{Dimension, Group, Sums, Totals};
use crate::config::usage::{Cost, Prices, Unpriced, UsageConfig};
use shard::limits::money::Money;

const TOO_LARGE: &str = "an amount is too large to be real; check the prices and the records' token counts";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Section {
    /// Requests and tokens, and what they come to if there are prices
    Totals,
    /// What each tenant owes
    Bills,
    /// Each pool's cost per million output tokens, beside its target
    Pools,
}

impl Section {
    pub const ALL: [Self; 3] = [Self::Totals, Self::Bills, Self::Pools];
}

pub struct Sheet {
    pub name: &'static str,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

pub enum Cell {
    Text(String),
    Count(u128),
    /// Digits with a point.
    Decimal(String),
    Flag(bool),
    Unknown,
}

impl From<Option<Money>> for Cell {
    fn from(amount: Option<Money>) -> Self {
        amount.map_or(Self::Unknown, |amount| Self::Decimal(amount.to_string()))
    }
}

/// `covered` is the part of what was `asked` for that has passed, with an open end at its first or last record.
pub fn build(
    sections: &[Section],
    totals: &Totals,
    config: &UsageConfig,
    asked: Period,
    covered: Period,
) -> Result<Vec<Sheet>> {
    let mut unpriced = BTreeSet::new();
    let sheet = |section: &Section| match section {
        Section::Totals => usage("totals", totals.dimensions(), totals, &config.prices, &mut unpriced),
        Section::Bills => {
            usage("bills", &[Dimension::Tenant], totals, &config.prices, &mut unpriced).map(|mut bills| {
                // On every row, so that a bill still names its period once it is taken out of the report.
                let ends = [asked.from.or(covered.from), asked.to.or(covered.to)];
                bills.columns.extend(["from", "to"]);
                bills.rows.iter_mut().for_each(|row| {
                    row.extend(ends.map(|end| end.map_or(Cell::Unknown, |end| Cell::Text(end.to_string()))))
                });
                bills
            })
        }
        Section::Pools => pools(totals, &config.costs.pools, covered),
    };
    let sheets = sections.iter().map(sheet).collect();
    for (pool, cause) in unpriced {
        eprintln!("warning: amounts that involve the pool {pool:?} are left blank: {cause}");
    }
    sheets
}

fn usage(
    name: &'static str,
    by: &[Dimension],
    totals: &Totals,
    prices: &Prices,
    unpriced: &mut BTreeSet<(String, String)>,
) -> Result<Sheet> {
    // An amount is unknown if any part of it is: a bill that is too low would look like any other.
    let mut rows = BTreeMap::<Vec<Option<String>>, (Sums, Option<Money>)>::new();
    for (group, sums) in totals.groups() {
        let key = by.iter().map(|dimension| label(totals, group, *dimension)).collect();
        let (row_sums, amount) = rows.entry(key).or_insert((Sums::default(), Some(Money::default())));
        row_sums.add(sums);
        if prices.is_empty() || sums.input_tokens + sums.output_tokens + sums.audio_seconds == 0 {
            continue;
        }
        let [pool, adapter] = [Dimension::Pool, Dimension::Adapter].map(|dimension| label(totals, group, dimension));
        let cause = match prices
            .find(&totals.text(group.tenant), pool.as_deref(), adapter.as_deref(), group.era)
            .map(|price| price.amount(sums.used()))
        {
            Some(Ok(part)) => {
                *amount = amount.map(|amount| amount.checked_add(part).context(TOO_LARGE)).transpose()?;
                continue;
            }
            Some(Err(Unpriced::TooLarge)) => bail!(TOO_LARGE),
            Some(Err(Unpriced::Missing(key))) => format!("its price has no `{key}`"),
            None => "it is not in [usage.prices.pools]".to_owned(),
        };
        *amount = None;
        unpriced.insert((pool.unwrap_or_default(), cause));
    }

    // Last, and only where there is any, so that the other columns keep their places.
    let has_audio = rows.values().any(|(sums, _)| sums.audio_seconds > 0);
    let mut columns: Vec<_> = by.iter().map(|dimension| dimension.name()).collect();
    columns.extend(["requests", "completed", "cancelled", "failed", "rejected", "estimated"]);
    columns.extend(["input_tokens", "cached_tokens", "output_tokens"]);
    columns.extend((!prices.is_empty()).then_some("amount"));
    columns.extend(has_audio.then_some("audio_seconds"));
    let cells = |(key, (sums, amount)): (Vec<Option<String>>, (Sums, Option<Money>))| {
        let labels = key.into_iter().map(|label| label.map_or(Cell::Unknown, Cell::Text));
        let requests = [sums.requests()].into_iter().chain(sums.outcomes).chain([sums.estimated]);
        let tokens = [Some(sums.input_tokens), sums.cached_tokens, Some(sums.output_tokens)];
        labels
            .chain(requests.map(|count| Cell::Count(count.into())))
            .chain(tokens.map(|count| count.map_or(Cell::Unknown, Cell::Count)))
            .chain((!prices.is_empty()).then(|| amount.into()))
            .chain(has_audio.then_some(Cell::Count(sums.audio_seconds)))
            .collect()
    };
    Ok(Sheet { name, columns, rows: rows.into_iter().map(cells).collect() })
}

fn label(totals: &Totals, group: &Group, dimension: Dimension) -> Option<String> {
    let name = match dimension {
        Dimension::Tenant => Some(group.tenant),
        Dimension::Key => group.key,
        Dimension::User => group.user,
        Dimension::Pool => group.pool,
        Dimension::Model => group.model,
        Dimension::Adapter => group.adapter,
        Dimension::Day => return group.day.map(|day| day.to_string()),
    };
    name.map(|name| totals.text(name))
}

fn pools(totals: &Totals, costs: &BTreeMap<String, Cost>, period: Period) -> Result<Sheet> {
    let mut output_tokens: BTreeMap<_, _> = costs.keys().map(|pool| (pool.clone(), 0)).collect();
    for (group, sums) in totals.groups() {
        if let Some(pool) = group.pool {
            *output_tokens.entry(totals.text(pool)).or_default() += sums.output_tokens;
        }
    }
    let time = period.length();
    let cells = |(pool, tokens): (String, u128)| {
        let (hourly, target) = costs.get(&pool).map_or((None, None), |cost| (Some(cost.hourly), cost.target));
        let cost = hourly.map(|hourly| hourly.for_time(time).context(TOO_LARGE)).transpose()?;
        let per_million = cost.and_then(|cost| cost.per_million(tokens));
        Ok(vec![
            Cell::Text(pool),
            Cell::Decimal(format!("{:.4}", time.as_secs_f64() / 3600.0)),
            cost.map(Money::rounded).into(),
            Cell::Count(tokens),
            per_million.map(Money::rounded).into(),
            target.into(),
            per_million.zip(target).map_or(Cell::Unknown, |(actual, target)| Cell::Flag(actual <= target)),
        ])
    };
    Ok(Sheet {
        name: "pools",
        columns: vec!["pool", "hours", "cost", "output_tokens", "cost_per_million", "target", "meets_target"],
        rows: output_tokens.into_iter().map(cells).collect::<Result<_>>()?,
    })
}

impl Serialize for Sheet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows.iter().map(|cells| Row(&self.columns, cells)))
    }
}

struct Row<'a>(&'a [&'static str], &'a [Cell]);

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}

impl Serialize for Cell {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            // As a number, an amount would be read into a float.
            Self::Text(text) | Self::Decimal(text) => serializer.serialize_str(text),
            Self::Count(count) => serializer.serialize_u128(*count),
            Self::Flag(flag) => serializer.serialize_bool(*flag),
            Self::Unknown => serializer.serialize_none(),
        }
    }
}
