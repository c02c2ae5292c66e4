//! Totals any number of journals.
//!
//! [`entry`] reads their lines, [`distinct`] lets each id through once, [`totals`] adds them up and [`sheets`] applies the prices.

mod distinct;
pub mod entry;
pub mod period;
mod person;
pub mod sheets;
mod totals;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use self::distinct::Distinct;
use self::entry::{Billable, LineFlaw};
use self::period::TimeRange;
pub use self::totals::{Dimension, Totals};
use super::files;
use crate::config;
use crate::config::usage::Prices;

/// After this many, skipped lines are only counted.
const MAX_LINE_WARNINGS: u64 = 20;
/// How many tenants' names are kept, to say which one a misspelt `--tenant` may mean.
const MAX_TENANTS: usize = 100_000;

/// Which records to total, and how.
pub struct Query<'a> {
    pub period: TimeRange,
    pub tenant: Option<&'a str>,
    pub by: &'a [Dimension],
    pub skip_damaged: bool,
    /// For ids.
    pub memory_bytes: u64,
}

/// What became of everything that was read.
#[derive(Default, Serialize)]
pub struct RecordCounts {
    pub files: usize,
    pub counted: u64,
    pub duplicates: u64,
    /// Of another period or tenant.
    pub excluded: u64,
    pub torn: u64,
    pub damaged: u64,
}

impl Query<'_> {
    fn wants(&self, record: &Billable) -> bool {
        let is_of_tenant = self.tenant.is_none_or(|name| record.tenant.bytes() == name.as_bytes());
        is_of_tenant && self.period.contains(record.time)
    }
}

pub struct Totalling<'a> {
    query: &'a Query<'a>,
    prices: &'a Prices,
    counts: RecordCounts,
    totals: Totals,
    distinct: Distinct,
    /// The requests that the query asks for, duplicates included.
    wanted: u64,
    /// Those that were seen before the first wanted record.
    excluded_tenants: BTreeSet<Vec<u8>>,
}

impl<'a> Totalling<'a> {
    pub fn new(query: &'a Query<'a>, prices: &'a Prices) -> Self {
        Self {
            query,
            prices,
            counts: RecordCounts::default(),
            totals: Totals::new(query.by),
            distinct: Distinct::new(query.memory_bytes),
            wanted: 0,
            excluded_tenants: BTreeSet::new(),
        }
    }

    pub fn read_path(&mut self, path: &Path) -> Result<()> {
        let name = path.to_string_lossy();
        self.read(&name, files::open_undecoded(path).with_context(|| format!("cannot read {name}"))?)
    }

    /// Takes one file, plain or compressed.
    pub fn read(&mut self, name: &str, content: impl Read) -> Result<()> {
        self.counts.files += 1;
        files::for_each_line_in(name, content, |number, line| {
            entry::read_line(line, |record| match record {
                Ok(record) => self.handle_record(&record),
                Err(flaw) => self.counts.skip(flaw, name, number, self.query.skip_damaged),
            })
        })
    }

    pub fn group_count(&self) -> usize {
        self.totals.group_count()
    }

    fn handle_record(&mut self, record: &Billable) -> Result<()> {
        if !self.query.wants(record) {
            self.exclude(record.tenant.bytes());
            return Ok(());
        }
        let item = self.totals.classify(record, self.prices)?;
        self.wanted += u64::from(item.requests);
        self.distinct.offer(record.id.bytes(), item, &mut |item| self.totals.add(item))
    }

    fn exclude(&mut self, tenant: &[u8]) {
        self.counts.excluded += 1;
        let is_collecting = self.wanted == 0 && self.excluded_tenants.len() < MAX_TENANTS;
        if is_collecting && !self.excluded_tenants.contains(tenant) {
            self.excluded_tenants.insert(tenant.to_vec());
        }
    }

    pub fn finish(self) -> Result<(Totals, RecordCounts)> {
        let Self { query, mut counts, mut totals, distinct, wanted, excluded_tenants, .. } = self;
        if let Some(name) = query.tenant
            && wanted == 0
            && !excluded_tenants.contains(name.as_bytes())
        {
            let hint = config::suggest(name, excluded_tenants.iter().filter_map(|name| str::from_utf8(name).ok()));
            eprintln!("warning: no record is of the tenant {name:?}{hint}");
        }
        distinct.finish(&mut |item| totals.add(item))?;
        counts.counted = totals.groups().map(|(_, sums)| sums.requests()).sum();
        counts.duplicates = wanted - counts.counted;
        if counts.torn + counts.damaged > MAX_LINE_WARNINGS {
            eprintln!("warning: skipped {} torn and {} damaged lines in all", counts.torn, counts.damaged);
        }
        Ok((totals, counts))
    }
}

impl RecordCounts {
    fn skip(&mut self, flaw: LineFlaw, file: &str, line: u64, skip_damaged: bool) -> Result<()> {
        match flaw {
            LineFlaw::Torn => self.torn += 1,
            LineFlaw::Damaged(_) if skip_damaged => self.damaged += 1,
            LineFlaw::Damaged(_) => {
                bail!("{file}: line {line}: {flaw}; --skip-damaged leaves out such lines")
            }
        }
        if self.torn + self.damaged <= MAX_LINE_WARNINGS {
            eprintln!("warning: {file}: line {line} is skipped: {flaw}");
        }
        Ok(())
    }
}
