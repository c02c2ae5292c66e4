//! `expediter usage`: totals, bills and costs from every gateway's journal.

mod render;
mod sources;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;
use serde::Deserialize;

use self::render::{Format, Report};
use super::output::print;
use crate::bills;
use crate::config;
use crate::config::quota::QuotaConfig;
use crate::config::usage::UsageConfig;
use crate::records::report::period::{TimeRange, instant, month};
use crate::records::report::sheets::{self, Section};
use crate::records::report::{Dimension, Query, Totalling};

#[derive(clap::Args)]
pub struct Args {
    /// Folders or files, plain, gzip or zstd; `-` is standard input [default: the configuration's `path`]
    #[arg(value_name = "JOURNAL")]
    journals: Vec<PathBuf>,
    /// The gateway's configuration, for prices, costs and the Redis through which all gateways are asked
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read only files, and neither ask the gateways nor check that each is there
    #[arg(long)]
    offline: bool,
    /// Give up the journal of a gateway that is gone, so that bills pass without it
    #[arg(long, value_name = "ID", requires = "config", conflicts_with_all = ["journals", "offline"])]
    retire: Option<String>,
    #[command(flatten)]
    period: PeriodArgs,
    /// What to total by
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "tenant,model,adapter,day")]
    by: Vec<Dimension>,
    /// Count only this tenant, and leave out the pools' costs
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[arg(long, default_value = "table")]
    format: Format,
    /// Print one section [default: all that apply; for CSV, totals]
    #[arg(long, value_name = "SECTION")]
    only: Option<Section>,
    /// Leave out lines that are not records, instead of stopping at the first
    #[arg(long)]
    skip_damaged: bool,
    /// Memory for ids; those that do not fit go to files in $TMPDIR
    #[arg(long, value_name = "SIZE", default_value = "512MiB")]
    memory: ByteSize,
}

#[derive(clap::Args)]
#[group(id = "period")]
struct PeriodArgs {
    /// One calendar month in UTC, such as 2026-11
    #[arg(long, value_parser = month, conflicts_with_all = ["from", "to"])]
    month: Option<TimeRange>,
    /// Count requests that ended at or after this UTC date or time, such as 2026-11-01 or 2026-11-01T09:30
    #[arg(long, value_name = "TIME", value_parser = instant)]
    from: Option<Timestamp>,
    /// Count requests that ended before this; a date means the start of that day
    #[arg(long, value_name = "TIME", value_parser = instant)]
    to: Option<Timestamp>,
}

impl PeriodArgs {
    fn resolve(&self) -> Result<TimeRange> {
        if let (Some(from), Some(to)) = (self.from, self.to) {
            ensure!(from < to, "--to must be after --from; the period ends just before --to");
        }
        Ok(self.month.unwrap_or(TimeRange { from: self.from, to: self.to }))
    }
}

pub fn run(args: Args) -> Result<()> {
    let BillingConfig { usage: config, quota } = match &args.config {
        Some(path) => load_config(path)?,
        None => BillingConfig::default(),
    };
    if let Some(id) = &args.retire {
        let name = bills::retire(&quota, id)?;
        return print(|out| writeln!(out, "The gateway {name:?} is retired, and bills will pass without its part."));
    }
    let period = args.period.resolve()?;
    let sections = args.sections(&config)?;
    let query = Query {
        period,
        tenant: args.tenant.as_deref(),
        by: &args.by,
        skip_damaged: args.skip_damaged,
        memory_bytes: args.memory.as_u64(),
    };

    let mut totalling = Totalling::new(&query, &config.prices);
    let mut parts = None;
    if quota.redis.is_some() && !args.offline {
        parts = Some(sources::read_gateways(&mut totalling, &quota, period, &args.journals, config.path.as_deref())?);
    } else {
        let journals = if args.journals.is_empty() { config.path.as_slice() } else { &args.journals };
        ensure!(!journals.is_empty(), "name a journal's folder, or pass --config with a `path` in [usage]");
        if args.journals.is_empty() && period.starts_before_keeping(&config) {
            eprintln!(
                "warning: the period starts longer ago than `keep`, so some of its records may have been deleted"
            );
        }
        sources::read_files(&mut totalling, journals)?;
    }
    let (totals, counts) = totalling.finish()?;

    let covered = period.narrow(totals.span(), Timestamp::now());
    let sheets = sheets::build(&sections, &totals, &config, period, covered)?;
    let report = Report { sheets, period: covered, counts, parts };
    print(|out| report.write(args.format, out))?;
    match report.parts.as_deref().and_then(sources::complaint) {
        Some(complaint) => bail!(complaint),
        None => Ok(()),
    }
}

impl Args {
    fn sections(&self, config: &UsageConfig) -> Result<Vec<Section>> {
        let section = match self.only {
            Some(section) => section,
            None if self.format == Format::Csv => Section::Totals,
            None => {
                return Ok(Section::ALL
                    .into_iter()
                    .filter(|section| self.obstacle(*section, config).is_none())
                    .collect());
            }
        };
        if let Some(reason) = self.obstacle(section, config) {
            bail!(reason);
        }
        Ok(vec![section])
    }

    /// Why a section cannot be printed.
    fn obstacle(&self, section: Section, config: &UsageConfig) -> Option<&'static str> {
        match section {
            Section::Bills if config.prices.is_empty() => Some("bills need --config with [usage.prices.pools.NAME]"),
            Section::Pools if config.costs.pools.is_empty() => {
                Some("costs need --config with [usage.costs.pools.NAME]")
            }
            Section::Pools if self.tenant.is_some() => Some("a pool's cost is shared by all tenants; drop --tenant"),
            _ => None,
        }
    }
}

#[derive(Default, Deserialize)]
pub struct BillingConfig {
    pub usage: UsageConfig,
    #[serde(default)]
    quota: QuotaConfig,
}

/// Reads `[usage]` and `[quota]` alone, so that whoever bills needs none of the keys and files that the rest names.
pub fn load_config(path: &Path) -> Result<BillingConfig> {
    let text = config::read_text(path)?;
    let file = toml::from_str(&text).map_err(|error| config::explain(&error, &text));
    let mut config: BillingConfig = file.with_context(|| path.display().to_string())?;
    let folder = path.with_file_name("");
    config.usage.anchor_paths(&folder);
    if let Some(redis) = &mut config.quota.redis {
        redis.anchor_paths(&folder);
    }
    Ok(config)
}
