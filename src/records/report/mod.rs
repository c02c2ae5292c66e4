//! Totals any number of journals.
//!
//! [`entry`] reads their lines, [`distinct`] lets each id through once, [`totals`] adds them up and [`sheets`] applies the prices.

mod distinct;
mod entry;
pub mod period;
pub mod sheets;
mod totals;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;

use self::distinct::Distinct;
use self::entry::{Entry, Flaw};
use self::period::Period;
pub use self::totals::Dimension;
use self::totals::Totals;
use super::files;
use crate::config;
use crate::config::usage::Prices;

/// After this many, skipped lines are only counted.
const MAX_LINE_WARNINGS: u64 = 20;
/// Those that are kept to say which one a misspelt `--tenant` may mean.
const MAX_TENANTS: usize = 100_000;

/// Which records to total, and how.
pub struct Query<'a> {
    pub period: Period,
    pub tenant: Option<&'a str>,
    pub by: &'a [Dimension],
    pub skip_damaged: bool,
    /// For ids.
    pub memory_bytes: u64,
}

/// What became of everything that was read.
#[derive(Default, Serialize)]
pub struct Census {
    pub files: usize,
    pub counted: u64,
    pub duplicates: u64,
    /// Of another period or tenant.
    pub excluded: u64,
    pub torn: u64,
    pub damaged: u64,
}

pub fn read(journals: &[PathBuf], query: &Query, prices: &Prices) -> Result<(Totals, Census)> {
    let paths = &files::find(journals)?;
    let mut census = Census { files: paths.len(), ..Census::default() };
    let mut totals = Totals::new(query.by);
    let mut distinct = Distinct::new(query.memory_bytes);
    let is_wanted = |entry: &Entry| {
        query.period.contains(entry.time) && query.tenant.is_none_or(|name| entry.tenant.bytes() == name.as_bytes())
    };
    let (mut wanted, mut tenants) = (0, BTreeSet::new());
    for path in paths {
        files::for_each_line(path, |number, line| {
            entry::for_each(line, |entry| match entry {
                Ok(entry) if is_wanted(&entry) => {
                    let item = totals.classify(&entry, prices)?;
                    wanted += u64::from(item.requests);
                    distinct.offer(entry.id.bytes(), item, &mut |item| totals.add(item))
                }
                Ok(entry) => {
                    if wanted == 0 && tenants.len() < MAX_TENANTS && !tenants.contains(entry.tenant.bytes()) {
                        tenants.insert(entry.tenant.bytes().to_vec());
                    }
                    census.excluded += 1;
                    Ok(())
                }
                Err(flaw) => census.skip(flaw, path, number, query.skip_damaged),
            })
        })?;
    }
    if let Some(name) = query.tenant.filter(|name| wanted == 0 && !tenants.contains(name.as_bytes())) {
        let hint = config::suggest(name, tenants.iter().filter_map(|name| str::from_utf8(name).ok()));
        eprintln!("warning: no record is of the tenant {name:?}{hint}");
    }
    distinct.finish(&mut |item| totals.add(item))?;
    census.counted = totals.groups().map(|(_, sums)| sums.requests()).sum();
    census.duplicates = wanted - census.counted;
    if census.torn + census.damaged > MAX_LINE_WARNINGS {
        eprintln!("warning: skipped {} torn and {} damaged lines in all", census.torn, census.damaged);
    }
    Ok((totals, census))
}

impl Census {
    fn skip(&mut self, flaw: Flaw, path: &Path, line: u64, skip_damaged: bool) -> Result<()> {
        match flaw {
            Flaw::Torn => self.torn += 1,
            Flaw::Damaged(_) if skip_damaged => self.damaged += 1,
            Flaw::Damaged(_) => bail!("{}: line {line}: {flaw}; --skip-damaged leaves out such lines", path.display()),
        }
        if self.torn + self.damaged <= MAX_LINE_WARNINGS {
            eprintln!("warning: {}: line {line} is skipped: {flaw}", path.display());
        }
        Ok(())
    }
}
