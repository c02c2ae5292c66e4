//! Adds up records in groups that are fine enough both for the report's rows and for its prices.

use std::io::{self, Read, Write};

use ahash::RandomState;
use anyhow::{Result, ensure};
use indexmap::{IndexMap, IndexSet};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

use super::entry::{Count, Entry, Text};
use crate::config::usage::{Prices, Used};

/// 10,000 tenants that each use five models on every day of a month make 1.6 million.
const MAX_GROUPS: usize = 4_000_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Dimension {
    Tenant,
    Key,
    /// The request's `user`
    User,
    Pool,
    Model,
    Adapter,
    Day,
}

impl Dimension {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tenant => "tenant",
            Self::Key => "key",
            Self::User => "user",
            Self::Pool => "pool",
            Self::Model => "model",
            Self::Adapter => "adapter",
            Self::Day => "day",
        }
    }
}

/// A position in [`Totals::names`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Group {
    pub tenant: Name,
    pub key: Option<Name>,
    pub user: Option<Name>,
    pub pool: Option<Name>,
    pub model: Option<Name>,
    pub adapter: Option<Name>,
    pub day: Option<Date>,
    /// The first day with its prices.
    pub era: Date,
}

/// What one record adds to its group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    pub group: u32,
    pub outcome: u8,
    pub requests: u32,
    pub estimated: bool,
    pub input_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub audio_seconds: u64,
}

impl Item {
    pub fn write_to(self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&[self.outcome, self.estimated.into(), self.cached_tokens.is_some().into()])?;
        out.write_all([self.group, self.requests].map(u32::to_le_bytes).as_flattened())?;
        let tokens = [self.input_tokens, self.cached_tokens.unwrap_or(0), self.output_tokens, self.audio_seconds];
        out.write_all(tokens.map(u64::to_le_bytes).as_flattened())
    }

    pub fn read_from(source: &mut impl Read) -> io::Result<Self> {
        let (mut flags, mut numbers, mut tokens) = ([0; 3], [[0; 4]; 2], [[0; 8]; 4]);
        for part in [&mut flags[..], numbers.as_flattened_mut(), tokens.as_flattened_mut()] {
            source.read_exact(part)?;
        }
        let [outcome, estimated, has_cached] = flags;
        let [input_tokens, cached_tokens, output_tokens, audio_seconds] = tokens.map(u64::from_le_bytes);
        let [group, requests] = numbers.map(u32::from_le_bytes);
        Ok(Self {
            group,
            outcome,
            requests,
            estimated: estimated != 0,
            input_tokens,
            cached_tokens: (has_cached != 0).then_some(cached_tokens),
            output_tokens,
            audio_seconds,
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Sums {
    /// In the order of [`super::entry::Outcome`].
    pub outcomes: [u64; 4],
    pub estimated: u64,
    pub input_tokens: u128,
    /// `None` if no record knew.
    pub cached_tokens: Option<u128>,
    pub output_tokens: u128,
    pub audio_seconds: u128,
}

impl Sums {
    pub fn requests(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    pub fn used(&self) -> Used {
        let Self { input_tokens, output_tokens, audio_seconds, .. } = *self;
        Used { input_tokens, cached_tokens: self.cached_tokens.unwrap_or(0), output_tokens, audio_seconds }
    }

    pub fn add(&mut self, other: &Self) {
        self.outcomes.iter_mut().zip(other.outcomes).for_each(|(sum, count)| *sum += count);
        self.estimated += other.estimated;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.audio_seconds += other.audio_seconds;
        if let Some(tokens) = other.cached_tokens {
            *self.cached_tokens.get_or_insert(0) += tokens;
        }
    }
}

pub struct Totals {
    by: Vec<Dimension>,
    names: IndexSet<Box<[u8]>, RandomState>,
    groups: IndexMap<Group, Sums, RandomState>,
    span: Option<(Timestamp, Timestamp)>,
}

impl Totals {
    pub fn new(dimensions: &[Dimension]) -> Self {
        let is_first = |(position, dimension): &(usize, &Dimension)| !dimensions[..*position].contains(dimension);
        let by = dimensions.iter().enumerate().filter(is_first).map(|(_, dimension)| *dimension).collect();
        Self { by, names: IndexSet::default(), groups: IndexMap::default(), span: None }
    }

    /// Finds the record's group. Nothing is counted until [`Self::add`].
    pub fn classify(&mut self, entry: &Entry, prices: &Prices) -> Result<Item> {
        let (Count(input_tokens), Count(output_tokens)) = (entry.input_tokens, entry.output_tokens);
        // A request that reached no pool may name any model at all, and must not get a row for each.
        let is_served = entry.pool.is_some() || input_tokens > 0 || output_tokens > 0;
        let model = entry.model.as_ref().filter(|_| is_served && self.by.contains(&Dimension::Model));
        let key = entry.key_id.as_ref().filter(|_| self.by.contains(&Dimension::Key));
        let user = entry.user.as_ref().filter(|_| self.by.contains(&Dimension::User));
        let day = Offset::UTC.to_datetime(entry.time).date();
        let group = Group {
            tenant: self.intern(&entry.tenant),
            key: key.map(|name| self.intern(name)),
            user: user.map(|name| self.intern(name)),
            era: prices.era(day),
            pool: entry.pool.as_ref().map(|name| self.intern(name)),
            model: model.map(|name| self.intern(name)),
            adapter: entry.adapter.as_ref().map(|name| self.intern(name)),
            day: self.by.contains(&Dimension::Day).then_some(day),
        };
        let slot = self.groups.entry(group);
        let position = slot.index();
        slot.or_default();
        ensure!(
            position < MAX_GROUPS,
            "there are over {MAX_GROUPS} totals; leave `day` or `user` out of --by, or use --tenant"
        );

        let (first, last) = self.span.unwrap_or((entry.time, entry.time));
        self.span = Some((first.min(entry.time), last.max(entry.time)));
        Ok(Item {
            group: position as u32,
            outcome: entry.outcome as u8,
            requests: entry.count.map_or(1, |Count(count)| count.clamp(1, u32::MAX.into()) as u32),
            estimated: entry.estimated,
            input_tokens,
            cached_tokens: entry.cached_tokens.map(|Count(tokens)| tokens.min(input_tokens)),
            output_tokens,
            audio_seconds: entry.audio_seconds.map_or(0, |Count(seconds)| seconds),
        })
    }

    pub fn add(&mut self, item: Item) {
        self.groups[item.group as usize].add(&Sums {
            outcomes: [0, 1, 2, 3].map(|outcome| if outcome == item.outcome { item.requests.into() } else { 0 }),
            estimated: item.estimated.into(),
            input_tokens: item.input_tokens.into(),
            cached_tokens: item.cached_tokens.map(u128::from),
            output_tokens: item.output_tokens.into(),
            audio_seconds: item.audio_seconds.into(),
        });
    }

    pub fn dimensions(&self) -> &[Dimension] {
        &self.by
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Group, &Sums)> {
        self.groups.iter().filter(|(_, sums)| sums.requests() > 0)
    }

    /// The times of the first and the last record.
    pub fn span(&self) -> Option<(Timestamp, Timestamp)> {
        self.span
    }

    /// The bytes of a lone surrogate are spelled out, so that names which differ stay apart.
    pub fn text(&self, Name(position): Name) -> String {
        let chunks = self.names[position as usize].utf8_chunks();
        chunks.fold(String::new(), |text, chunk| text + chunk.valid() + &chunk.invalid().escape_ascii().to_string())
    }

    fn intern(&mut self, name: &Text) -> Name {
        let known = self.names.get_index_of(name.bytes());
        Name(known.unwrap_or_else(|| self.names.insert_full(name.bytes().into()).0) as u32)
    }
}
