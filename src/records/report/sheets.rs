//! Turns totals into the report's sections, with prices and costs applied.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::{Serialize, Serializer};
use shard::limits::money::Money;
use shard::table::tenant::Purchase;

use super::period::TimeRange;
use super::totals::{Dimension, GroupKey, Sums, Totals};
use crate::config::usage::{PoolCost, Prices, Unpriced, UsageConfig};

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

/// The pools that lack a price, each with what it lacks.
type Gaps = BTreeSet<(String, String)>;

/// `covered` is the part of what was `asked` for that has passed, with an open end at its first or last record.
pub fn build(
    sections: &[Section],
    totals: &Totals,
    config: &UsageConfig,
    asked: TimeRange,
    covered: TimeRange,
) -> Result<Vec<Sheet>> {
    let mut gaps = Gaps::new();
    let billed = TimeRange { from: asked.from.or(covered.from), to: asked.to.or(covered.to) };
    let sheet = |section: &Section| match section {
        Section::Totals => usage("totals", totals.dimensions(), totals, &config.prices, &mut gaps),
        Section::Bills => bills(totals, &config.prices, billed, &mut gaps),
        Section::Pools => pools(totals, &config.costs.pools, covered),
    };
    let sheets = sections.iter().map(sheet).collect();
    for (pool, cause) in gaps {
        eprintln!("warning: amounts that involve the pool {pool:?} are left blank: {cause}");
    }
    sheets
}

/// For a tenant, who is not told why an amount is blank.
pub fn totals_by(by: &[Dimension], totals: &Totals, prices: &Prices) -> Result<Sheet> {
    usage("totals", by, totals, prices, &mut Gaps::new())
}

fn bills(totals: &Totals, prices: &Prices, period: TimeRange, gaps: &mut Gaps) -> Result<Sheet> {
    let mut bills = usage("bills", &[Dimension::Tenant], totals, prices, gaps)?;
    // On every row, so that a bill still names its period once it is taken out of the report.
    for (column, time) in [("from", period.from), ("to", period.to)] {
        bills.columns.push(column);
        for row in &mut bills.rows {
            row.push(time.map_or(Cell::Unknown, |time| Cell::Text(time.to_string())));
        }
    }
    Ok(bills)
}

struct Subtotal {
    sums: Sums,
    /// Unknown if any part of it is: a bill that is too low would look like any other.
    amount: Option<Money>,
}

fn usage(name: &'static str, by: &[Dimension], totals: &Totals, prices: &Prices, gaps: &mut Gaps) -> Result<Sheet> {
    let has_prices = !prices.is_empty();
    let mut subtotals = BTreeMap::<Vec<Option<String>>, Subtotal>::new();
    for (group, sums) in totals.groups() {
        let labels = by.iter().map(|dimension| label(totals, group, *dimension)).collect();
        let subtotal =
            subtotals.entry(labels).or_insert(Subtotal { sums: Sums::default(), amount: Some(Money::default()) });
        subtotal.sums.add(sums);
        let has_usage = sums.input_tokens + sums.output_tokens + sums.audio_seconds > 0;
        if has_prices && has_usage {
            subtotal.amount = match (subtotal.amount, amount_of(totals, group, sums, prices, gaps)?) {
                (Some(so_far), Some(part)) => Some(so_far.checked_add(part).context(TOO_LARGE)?),
                _ => None,
            };
        }
    }

    let has_audio = subtotals.values().any(|subtotal| subtotal.sums.audio_seconds > 0);
    let mut columns: Vec<_> = by.iter().map(|dimension| dimension.name()).collect();
    columns.extend(["requests", "completed", "cancelled", "failed", "rejected", "estimated"]);
    columns.extend(["input_tokens", "cached_tokens", "output_tokens"]);
    if has_prices {
        columns.push("amount");
    }
    // Last, and only where there is any, so that the other columns keep their places.
    if has_audio {
        columns.push("audio_seconds");
    }

    let mut rows = Vec::new();
    for (labels, Subtotal { sums, amount }) in subtotals {
        let mut row: Vec<_> = labels.into_iter().map(|label| label.map_or(Cell::Unknown, Cell::Text)).collect();
        row.push(Cell::Count(sums.requests().into()));
        for count in sums.outcomes {
            row.push(Cell::Count(count.into()));
        }
        row.push(Cell::Count(sums.estimated.into()));
        row.push(Cell::Count(sums.input_tokens));
        row.push(sums.cached_tokens.map_or(Cell::Unknown, Cell::Count));
        row.push(Cell::Count(sums.output_tokens));
        if has_prices {
            row.push(amount.into());
        }
        if has_audio {
            row.push(Cell::Count(sums.audio_seconds));
        }
        rows.push(row);
    }
    Ok(Sheet { name, columns, rows })
}

/// Gives `None`, and notes the gap, if a price is missing.
fn amount_of(
    totals: &Totals,
    group: &GroupKey,
    sums: &Sums,
    prices: &Prices,
    gaps: &mut Gaps,
) -> Result<Option<Money>> {
    let pool = label(totals, group, Dimension::Pool);
    let adapter = label(totals, group, Dimension::Adapter);
    let tenant = totals.text(group.tenant);
    let tier = label(totals, group, Dimension::Tier);
    let purchase =
        Purchase { tenant: &tenant, tier: tier.as_deref(), pool: pool.as_deref(), adapter: adapter.as_deref() };
    let price = prices.find(purchase, group.era);
    let cause = match price.map(|price| price.amount(sums.used())) {
        Some(Ok(amount)) => return Ok(Some(amount)),
        Some(Err(Unpriced::TooLarge)) => bail!(TOO_LARGE),
        Some(Err(Unpriced::Missing(key))) => format!("its price has no `{key}`"),
        None => "it is not in [usage.prices.pools]".to_owned(),
    };
    gaps.insert((pool.unwrap_or_default(), cause));
    Ok(None)
}

fn label(totals: &Totals, group: &GroupKey, dimension: Dimension) -> Option<String> {
    let name = match dimension {
        Dimension::Tenant => Some(group.tenant),
        Dimension::Key => group.key,
        Dimension::User => group.user,
        Dimension::Tier => group.tier,
        Dimension::Pool => group.pool,
        Dimension::Model => group.model,
        Dimension::Adapter => group.adapter,
        Dimension::Day => return group.day.map(|day| day.to_string()),
    };
    name.map(|name| totals.text(name))
}

fn pools(totals: &Totals, costs: &BTreeMap<String, PoolCost>, period: TimeRange) -> Result<Sheet> {
    let mut output_tokens: BTreeMap<_, _> = costs.keys().map(|pool| (pool.clone(), 0)).collect();
    for (group, sums) in totals.groups() {
        if let Some(pool) = group.pool {
            *output_tokens.entry(totals.text(pool)).or_default() += sums.output_tokens;
        }
    }
    let time = period.length();
    let mut rows = Vec::new();
    for (pool, tokens) in output_tokens {
        let configured = costs.get(&pool);
        let target = configured.and_then(|cost| cost.target);
        let cost = match configured {
            Some(cost) => Some(cost.hourly.for_time(time).context(TOO_LARGE)?),
            None => None,
        };
        let per_million = cost.and_then(|cost| cost.per_million(tokens));
        let meets_target = match (per_million, target) {
            (Some(actual), Some(target)) => Cell::Flag(actual <= target),
            _ => Cell::Unknown,
        };
        rows.push(vec![
            Cell::Text(pool),
            Cell::Decimal(format!("{:.4}", time.as_secs_f64() / 3600.0)),
            cost.map(Money::rounded).into(),
            Cell::Count(tokens),
            per_million.map(Money::rounded).into(),
            target.into(),
            meets_target,
        ]);
    }
    Ok(Sheet {
        name: "pools",
        columns: vec!["pool", "hours", "cost", "output_tokens", "cost_per_million", "target", "meets_target"],
        rows,
    })
}

impl Serialize for Sheet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows.iter().map(|cells| Row { columns: &self.columns, cells }))
    }
}

struct Row<'a> {
    columns: &'a [&'static str],
    cells: &'a [Cell],
}

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.columns.iter().zip(self.cells))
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
