//! `GET /v1/usage?month=2026-11&by=key`: one tenant's month, over all gateways.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use jiff::Timestamp;
use serde_json::{Value, json};
use shard::api::error::{ApiError, Code, clip, quote};
use shard::limits::money::Money;

use super::books::Books;
use super::copies::Copies;
use super::gather::{Part, gather};
use super::inventory::month_of;
use super::question::{Asking, Wanted};
use crate::config::Config;
use crate::config::usage::Prices;
use crate::records::report::period::{self, TimeRange};
use crate::records::report::sheets::{self, Cell};
use crate::records::report::{Dimension, Query, Totalling, Totals};

const DIMENSIONS: [Dimension; 5] = [Dimension::Key, Dimension::User, Dimension::Model, Dimension::Tier, Dimension::Day];
/// An answer of this many rows has about 20 MB.
const MAX_ROWS: usize = 100_000;
const MAX_TIME: Duration = Duration::from_secs(45);
const ID_MEMORY_BYTES: u64 = 64 << 20;

pub struct HistoryQuery {
    month: TimeRange,
    by: Vec<Dimension>,
}

#[derive(Debug, thiserror::Error)]
#[error("The answer would have over {MAX_ROWS} rows. Leave `user` or `day` out of `by`.")]
struct TooManyRows;

impl HistoryQuery {
    pub fn parse(query: &str) -> Result<Self, ApiError> {
        let mut month = None;
        let mut by = Vec::new();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "month" if month.is_some() => return Err(invalid("month", "given only once")),
                "month" => month = Some(value.into_owned()),
                "by" => add_dimensions(&value, &mut by)?,
                _ => {
                    let message = format!("There is no parameter {}. This route takes `month` and `by`.", quote(&name));
                    return Err(ApiError::new(Code::InvalidField, message).with_param(clip(&name)));
                }
            }
        }
        let month = month.unwrap_or_else(|| month_of(Timestamp::now()));
        let month = period::month(&month).map_err(|_| invalid("month", "a month, as in 2026-11"))?;
        if by.is_empty() {
            by.push(Dimension::Day);
        }
        Ok(Self { month, by })
    }

    /// Blocks for as long as the gateways take.
    pub fn answer(&self, tenant: &str, config: &Config, own: Option<&Books>) -> Result<Value, ApiError> {
        self.total(tenant, config, own).map_err(|error| {
            if error.is::<TooManyRows>() {
                return ApiError::new(Code::InvalidField, TooManyRows.to_string()).with_param("by");
            }
            tracing::warn!(tenant, error = format!("{error:#}"), "a tenant's usage cannot be totalled");
            ApiError::new(
                Code::JournalUnavailable,
                "This month's usage cannot be totalled. The gateway's log says why.",
            )
        })
    }

    fn total(&self, tenant: &str, config: &Config, own: Option<&Books>) -> Result<Value> {
        let prices = &config.usage.prices;
        let query = Query {
            period: self.month,
            tenant: None,
            by: &self.by,
            skip_damaged: false,
            memory_bytes: ID_MEMORY_BYTES,
        };
        let wanted = Wanted::Summaries { tenant: tenant.to_owned(), by_user: self.by.contains(&Dimension::User) };
        let deadline = Instant::now() + MAX_TIME;
        let asking = Asking { period: self.month, wanted: &wanted, deadline: Some(deadline) };

        let mut totalling = Totalling::new(&query, prices);
        let mut copies = Copies::default();
        let gathering = gather(&config.quota, &asking, own, &mut |gateway, file, lines| {
            if copies.sort_out(gateway, file, lines)? {
                totalling.read(file, lines)?;
            }
            ensure!(totalling.group_count() <= MAX_ROWS, TooManyRows);
            ensure!(Instant::now() < deadline + MAX_TIME, "it takes too long");
            Ok(())
        })?;
        for (file, lines) in copies.without_originals() {
            totalling.read(&file, &mut &lines[..])?;
        }
        let (totals, _) = totalling.finish()?;

        let lacking = Vec::from_iter(gathering.parts().into_iter().filter(Part::is_lacking));
        for Part { name, cause, .. } in &lacking {
            tracing::warn!(tenant, gateway = name, cause, "a tenant's usage was given without a gateway's part");
        }
        // Without Redis there is no roll to say what has been deleted.
        let may_have_expired = config.quota.redis.is_none() && self.month.starts_before_keeping(&config.usage);
        let is_complete = lacking.is_empty() && !may_have_expired;
        let mut answer = json!({
            "object": "usage.report",
            "tenant": tenant,
            "period": self.month,
            "complete": is_complete,
            "total": total_of(&totals, prices)?,
            "data": sheets::totals_by(&self.by, &totals, prices)?,
        });
        if !is_complete {
            answer["warning"] = "Some of this month's records may be missing, so these figures may be too low.".into();
        }
        Ok(answer)
    }
}

/// A month without a request has a total too.
fn total_of(totals: &Totals, prices: &Prices) -> Result<Value> {
    let mut sheet = sheets::totals_by(&[], totals, prices)?;
    if sheet.rows.is_empty() {
        let zero = |column: &&str| if *column == "amount" { Some(Money::default()).into() } else { Cell::Count(0) };
        sheet.rows.push(sheet.columns.iter().map(zero).collect());
    }
    Ok(json!(sheet)[0].take())
}

fn add_dimensions(names: &str, by: &mut Vec<Dimension>) -> Result<(), ApiError> {
    for name in names.split(',') {
        let dimension = Dimension::from_str(name.trim(), false).ok().filter(|found| DIMENSIONS.contains(found));
        let dimension = dimension.ok_or_else(|| invalid("by", "key, user, model, tier or day, or a list of them"))?;
        if !by.contains(&dimension) {
            by.push(dimension);
        }
    }
    Ok(())
}

fn invalid(param: &str, expected: &str) -> ApiError {
    ApiError::new(Code::InvalidField, format!("`{param}` must be {expected}.")).with_param(param)
}
