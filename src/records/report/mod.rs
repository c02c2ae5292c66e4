//! `expediter usage`: totals, bills and costs from any number of journals.
//!
//! [`files`] finds and decodes the segments, [`entry`] reads their lines, [`distinct`] lets each id
//! through once, [`totals`] adds them up, [`sheets`] applies the prices and [`render`] prints.

mod distinct;
mod entry;
pub(super) mod files;
mod period;
mod render;
mod sheets;
mod totals;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use self::distinct::Distinct;
use self::entry::{Entry, Flaw};
use self::period::Period;
pub use self::period::instant;
use self::render::Format;
pub use self::render::{spell_out, write_rows};
use self::sheets::Section;
use self::totals::{Dimension, Totals};
use crate::config;
use crate::config::usage::UsageConfig;

/// After this many, skipped lines are only counted.
const MAX_LINE_WARNINGS: u64 = 20;
/// Those that are kept to say which one a misspelt `--tenant` may mean.
const MAX_TENANTS: usize = 100_000;

#[derive(clap::Args)]
pub struct Args {
    /// Folders or files, plain, gzip or zstd; `-` is standard input [default: the configuration's `path`]
    #[arg(value_name = "JOURNAL")]
    journals: Vec<PathBuf>,
    /// The gateway's configuration, for prices and costs; only [usage] is read
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    period: period::Args,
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

/// What became of everything that was read.
#[derive(Default, Serialize)]
struct Census {
    files: usize,
    counted: u64,
    duplicates: u64,
    /// Of another period or tenant.
    excluded: u64,
    torn: u64,
    damaged: u64,
}

pub fn run(args: Args) -> Result<()> {
    let config = args.config.as_deref().map(load_config).transpose()?.unwrap_or_default();
    let period = args.period.resolve()?;
    let sections = args.sections(&config)?;
    let journals = if args.journals.is_empty() { config.path.as_slice() } else { &args.journals };
    ensure!(!journals.is_empty(), "name a journal's folder, or pass --config with a `path` in [usage]");

    let (totals, census) = read(&files::find(journals)?, period, &args, &config)?;
    let covered = period.narrow(totals.span(), jiff::Timestamp::now());
    let sheets = sheets::build(&sections, &totals, &config, period, covered)?;
    print(|out| render::write(args.format, &sheets, covered, &census, out))
}

/// A reader that stops early, as `head` does, is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the report"),
        _ => Ok(()),
    }
}

impl Args {
    fn sections(&self, config: &UsageConfig) -> Result<Vec<Section>> {
        let obstacle = |section| match section {
            Section::Bills if config.prices.is_empty() => Some("bills need --config with [usage.prices.pools.NAME]"),
            Section::Pools if config.costs.pools.is_empty() => {
                Some("costs need --config with [usage.costs.pools.NAME]")
            }
            Section::Pools if self.tenant.is_some() => Some("a pool's cost is shared by all tenants; drop --tenant"),
            _ => None,
        };
        match self.only.or((self.format == Format::Csv).then_some(Section::Totals)) {
            Some(section) => obstacle(section).map_or(Ok(vec![section]), |reason| bail!(reason)),
            None => Ok(Section::ALL.into_iter().filter(|section| obstacle(*section).is_none()).collect()),
        }
    }
}

/// Reads `[usage]` alone, so that whoever bills needs none of the keys and files that the rest names.
pub fn load_config(path: &Path) -> Result<UsageConfig> {
    #[derive(Deserialize)]
    struct File {
        usage: UsageConfig,
    }
    let text = config::read_text(path)?;
    let file = toml::from_str(&text).map_err(|error| config::explain(&error, &text));
    let File { mut usage } = file.with_context(|| path.display().to_string())?;
    usage.anchor_paths(&path.with_file_name(""));
    Ok(usage)
}

fn read(paths: &[PathBuf], period: Period, args: &Args, config: &UsageConfig) -> Result<(Totals, Census)> {
    let mut census = Census { files: paths.len(), ..Census::default() };
    let mut totals = Totals::new(&args.by);
    let mut distinct = Distinct::new(args.memory.as_u64());
    let is_wanted = |entry: &Entry| {
        period.contains(entry.time) && args.tenant.as_ref().is_none_or(|name| entry.tenant.bytes() == name.as_bytes())
    };
    let (mut wanted, mut tenants) = (0, BTreeSet::new());
    for path in paths {
        files::for_each_line(path, |number, line| {
            entry::for_each(line, |entry| match entry {
                Ok(entry) if is_wanted(&entry) => {
                    let item = totals.classify(&entry, &config.prices)?;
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
                Err(flaw) => census.skip(flaw, path, number, args.skip_damaged),
            })
        })?;
    }
    if let Some(name) = args.tenant.as_ref().filter(|name| wanted == 0 && !tenants.contains(name.as_bytes())) {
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
