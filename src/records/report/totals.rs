//! Adds up records in groups that are fine enough both for the report's rows and for its prices.

use std::io::{self, Read, Write};

use ahash::RandomState;
use anyhow::{Result, ensure};
use indexmap::{IndexMap, IndexSet};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use shard::reporting::record::Outcome;

use super::entry::{Billable, RawText};
use crate::config::usage::{BilledUse, Prices};
use crate::records::line::Count;

/// 10,000 tenants that each use five models on every day of a month make 1.6 million.
const MAX_GROUPS: usize = 4_000_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Dimension {
    Tenant,
    Key,
    /// The request's `user`
    User,
    Tier,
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
            Self::Tier => "tier",
            Self::Pool => "pool",
            Self::Model => "model",
            Self::Adapter => "adapter",
            Self::Day => "day",
        }
    }
}

/// A position in [`Totals::names`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NameId(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupKey {
    pub tenant: NameId,
    pub key: Option<NameId>,
    pub user: Option<NameId>,
    pub tier: Option<NameId>,
    pub pool: Option<NameId>,
    pub model: Option<NameId>,
    pub adapter: Option<NameId>,
    pub day: Option<Date>,
    /// The first day on which the group's prices held.
    pub era: Date,
}

/// What one record adds to its group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    pub group: u32,
    pub outcome: Outcome,
    pub requests: u32,
    pub estimated: bool,
    pub input_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub audio_seconds: u64,
}

impl Item {
    pub fn write_to(self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.group.to_le_bytes())?;
        out.write_all(&[self.outcome as u8])?;
        out.write_all(&self.requests.to_le_bytes())?;
        out.write_all(&[self.estimated.into()])?;
        out.write_all(&self.input_tokens.to_le_bytes())?;
        out.write_all(&[self.cached_tokens.is_some().into()])?;
        if let Some(tokens) = self.cached_tokens {
            out.write_all(&tokens.to_le_bytes())?;
        }
        out.write_all(&self.output_tokens.to_le_bytes())?;
        out.write_all(&self.audio_seconds.to_le_bytes())
    }

    /// The fields are read in the order in which they stand here.
    pub fn read_from(source: &mut impl Read) -> io::Result<Self> {
        Ok(Self {
            group: u32::from_le_bytes(take(source)?),
            outcome: Outcome::ALL[usize::from(u8::from_le_bytes(take(source)?))],
            requests: u32::from_le_bytes(take(source)?),
            estimated: take::<1>(source)? == [1],
            input_tokens: u64::from_le_bytes(take(source)?),
            cached_tokens: if take::<1>(source)? == [1] { Some(u64::from_le_bytes(take(source)?)) } else { None },
            output_tokens: u64::from_le_bytes(take(source)?),
            audio_seconds: u64::from_le_bytes(take(source)?),
        })
    }
}

fn take<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}

#[derive(Clone, Copy, Default)]
pub struct Sums {
    /// In the order of [`Outcome::ALL`].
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

    pub fn used(&self) -> BilledUse {
        let Self { input_tokens, output_tokens, audio_seconds, .. } = *self;
        BilledUse { input_tokens, cached_tokens: self.cached_tokens.unwrap_or(0), output_tokens, audio_seconds }
    }

    pub fn add(&mut self, other: &Self) {
        for (sum, count) in self.outcomes.iter_mut().zip(other.outcomes) {
            *sum += count;
        }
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
    groups: IndexMap<GroupKey, Sums, RandomState>,
    span: Option<(Timestamp, Timestamp)>,
}

impl Totals {
    pub fn new(dimensions: &[Dimension]) -> Self {
        let mut by = Vec::new();
        for dimension in dimensions {
            if !by.contains(dimension) {
                by.push(*dimension);
            }
        }
        Self { by, names: IndexSet::default(), groups: IndexMap::default(), span: None }
    }

    /// Finds the record's group. Nothing is counted until [`Self::add`].
    pub fn classify(&mut self, entry: &Billable, prices: &Prices) -> Result<Item> {
        let Count(input_tokens) = entry.input_tokens;
        let Count(output_tokens) = entry.output_tokens;
        let is_served = entry.is_served();
        let day = Offset::UTC.to_datetime(entry.time).date();
        let group = GroupKey {
            tenant: self.intern(&entry.tenant),
            key: self.intern_if_totalled_by(Dimension::Key, entry.key_id.as_ref()),
            user: self.intern_person(entry),
            era: prices.era(day),
            tier: entry.tier.as_ref().map(|name| self.intern(name)),
            pool: entry.pool.as_ref().map(|name| self.intern(name)),
            model: if is_served { self.intern_if_totalled_by(Dimension::Model, entry.model.as_ref()) } else { None },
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
            outcome: entry.outcome,
            requests: entry.requests(),
            estimated: entry.estimated,
            input_tokens,
            cached_tokens: entry.cached_tokens.map(|Count(tokens)| tokens.min(input_tokens)),
            output_tokens,
            audio_seconds: entry.audio_seconds.map_or(0, |Count(seconds)| seconds),
        })
    }

    pub fn add(&mut self, item: Item) {
        let mut outcomes = [0; 4];
        outcomes[item.outcome as usize] = item.requests.into();
        self.groups[item.group as usize].add(&Sums {
            outcomes,
            estimated: if item.estimated { item.requests.into() } else { 0 },
            input_tokens: item.input_tokens.into(),
            cached_tokens: item.cached_tokens.map(u128::from),
            output_tokens: item.output_tokens.into(),
            audio_seconds: item.audio_seconds.into(),
        });
    }

    pub fn dimensions(&self) -> &[Dimension] {
        &self.by
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&GroupKey, &Sums)> {
        self.groups.iter().filter(|(_, sums)| sums.requests() > 0)
    }

    /// The times of the first and the last record.
    pub fn span(&self) -> Option<(Timestamp, Timestamp)> {
        self.span
    }

    /// The bytes of a lone surrogate are spelled out, so that names which differ stay apart.
    pub fn text(&self, NameId(position): NameId) -> String {
        let mut text = String::new();
        for chunk in self.names[position as usize].utf8_chunks() {
            text += chunk.valid();
            text += &chunk.invalid().escape_ascii().to_string();
        }
        text
    }

    fn intern_if_totalled_by(&mut self, dimension: Dimension, name: Option<&RawText>) -> Option<NameId> {
        if !self.by.contains(&dimension) {
            return None;
        }
        Some(self.intern(name?))
    }

    fn intern_person(&mut self, entry: &Billable) -> Option<NameId> {
        if !self.by.contains(&Dimension::User) {
            return None;
        }
        Some(self.intern_bytes(entry.person()?))
    }

    fn intern(&mut self, name: &RawText) -> NameId {
        self.intern_bytes(name.bytes())
    }

    fn intern_bytes(&mut self, name: &[u8]) -> NameId {
        // Looking first spares a known name its copy.
        if let Some(position) = self.names.get_index_of(name) {
            return NameId(position as u32);
        }
        let (position, _) = self.names.insert_full(name.into());
        NameId(position as u32)
    }
}
