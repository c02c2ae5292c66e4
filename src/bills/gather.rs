//! Asks each gateway in turn for its part of a period, and says whose is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Error, Result, anyhow, bail, ensure};
use serde::Serialize;

use super::books::{Books, UNWRITTEN};
use super::inventory::Inventory;
use super::link::Link;
use super::parcel::{AnswerFailure, EachFile, Receipt};
use super::question::{Asking, Wanted};
use super::roll::{self, GatewayState, Listing, Roll};
use crate::config::quota::QuotaConfig;
use crate::records::report::period::TimeRange;

/// One gateway's part of a period.
#[derive(Serialize)]
pub struct Part {
    /// Absent where it is not known whose part is missing.
    pub name: Option<String>,
    pub id: Option<String>,
    pub source: Source,
    /// Why the gateway has not given its whole part.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Gateway,
    /// Files that the asker or another gateway has.
    Copy,
    /// Missing, but given up.
    Retired,
    Missing,
}

pub struct Gathering {
    period: TimeRange,
    roll: Roll,
    /// For each gateway that was asked, whether it answered.
    outcomes: BTreeMap<String, Result<()>>,
    copied: BTreeSet<String>,
    /// Why there may be gateways that the roll lacks.
    doubts: Vec<String>,
}

/// Takes a gateway's name, and a file's name and content.
type EachGatewaysFile<'a> = &'a mut dyn FnMut(&str, &str, &mut dyn Read) -> Result<()>;

/// Fails only if `each` does. A gateway that asks for itself passes its `own` books, which need no Redis.
pub fn gather(quota: &QuotaConfig, asking: &Asking, own: Option<&Books>, each: EachGatewaysFile) -> Result<Gathering> {
    let mut gathering = Gathering {
        period: asking.period,
        roll: Roll::default(),
        outcomes: BTreeMap::new(),
        copied: BTreeSet::new(),
        doubts: Vec::new(),
    };
    let mut link = gathering.find_gateways(quota);
    let own_id = own.map(|books| gathering.list_own(books));
    for (id, listing) in &gathering.roll.0 {
        let mut each_file = |file: &str, content: &mut dyn Read| each(&listing.name, file, content);
        let outcome = match (own, &mut link) {
            (Some(books), _) if own_id.as_ref() == Some(id) => ask_own(books, asking, &gathering.roll, &mut each_file),
            (_, Some(link)) if listing.state == GatewayState::Running => asking.ask(link, id, listing, &mut each_file),
            _ => continue,
        };
        let outcome = match outcome {
            Ok(mut receipt) => {
                gathering.copied.append(&mut receipt.held);
                receipt.flaw.map_or(Ok(()), |flaw| Err(anyhow!(flaw)))
            }
            Err(AnswerFailure::Missing(cause)) => Err(cause),
            Err(AnswerFailure::Refused(error)) => return Err(error),
        };
        gathering.outcomes.insert(id.clone(), outcome);
    }
    Ok(gathering)
}

fn ask_own(books: &Books, asking: &Asking, roll: &Roll, each: EachFile) -> Result<Receipt, AnswerFailure> {
    let mut is_refused = false;
    let outcome = books.answer(asking.period, asking.wanted, roll, &mut |name, content| {
        let taken = each(name, content);
        is_refused = taken.is_err();
        taken
    });
    outcome.map_err(if is_refused { AnswerFailure::Refused } else { AnswerFailure::Missing })
}

impl Gathering {
    fn find_gateways(&mut self, quota: &QuotaConfig) -> Option<Link> {
        quota.redis.as_ref()?;
        match self.read_roll(quota) {
            Ok(link) => Some(link),
            Err(error) => {
                self.doubts.push(format!("the gateways cannot be found: {error:#}"));
                None
            }
        }
    }

    fn read_roll(&mut self, quota: &QuotaConfig) -> Result<Link> {
        let mut link = Link::open(quota)?;
        // First, so that a gateway which lists itself meanwhile is not passed over by both.
        let unlisted = roll::count_unlisted(&mut link)?;
        self.roll = Roll::read(&mut link)?;
        if unlisted > 0 {
            self.doubts
                .push(format!("running gateways that keep no journal, or are of an earlier release: {unlisted}"));
        } else if self.roll.0.is_empty() {
            self.doubts.push("Redis lists no gateway under this `prefix`".to_owned());
        }
        Ok(link)
    }

    /// Gives the id under which it is listed.
    fn list_own(&mut self, books: &Books) -> String {
        let id = books.id().unwrap_or_default();
        self.roll.0.entry(id.clone()).or_insert(Listing { name: books.name().to_owned(), ..Listing::default() });
        id
    }

    /// Whether a gateway whose journal is among these has answered.
    pub fn has_heard_from(&self, inventory: &Inventory) -> bool {
        let mut answered = self.outcomes.iter().filter(|(_, outcome)| outcome.is_ok());
        answered.any(|(id, _)| inventory.has_folder(&self.roll.0[id].folder))
    }

    /// Takes note of files that the asker has read by itself.
    pub fn add_copies(&mut self, inventory: &Inventory) {
        self.copied.extend(self.roll.held_by(inventory, self.period));
    }

    /// By name, and then those that have none.
    pub fn parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        for (id, listing) in self.roll.0.iter().filter(|(_, listing)| listing.has_part_in(self.period)) {
            let cause = match self.outcomes.get(id) {
                Some(outcome) => outcome.as_ref().err().map(|cause: &Error| format!("{cause:#}")),
                None if listing.state == GatewayState::Retired => Some("it has been retired".to_owned()),
                None => Some(format!("it stopped at {:.0}", listing.seen)),
            };
            let source = if cause.is_none() {
                Source::Gateway
            } else if self.copied.contains(id) && cause.as_deref() != Some(UNWRITTEN) {
                Source::Copy
            } else if listing.state == GatewayState::Retired {
                Source::Retired
            } else {
                Source::Missing
            };
            parts.push(Part { name: Some(listing.name.clone()), id: Some(id.clone()), source, cause });
        }
        parts.sort_by(|one, other| one.name.cmp(&other.name));
        for doubt in &self.doubts {
            parts.push(Part { name: None, id: None, source: Source::Missing, cause: Some(doubt.clone()) });
        }
        parts
    }
}

impl Part {
    pub fn is_lacking(&self) -> bool {
        matches!(self.source, Source::Retired | Source::Missing)
    }
}

/// Lets bills pass without the gateway that has this id, and gives its name.
pub fn retire(quota: &QuotaConfig, id: &str) -> Result<String> {
    let mut link = Link::open(quota)?;
    let Some(mut listing) = Roll::read(&mut link)?.0.remove(id) else {
        bail!("no gateway has the id {id:?}; a bill that lacks a gateway gives its id beside its name");
    };
    if listing.state == GatewayState::Running {
        let asking = Asking { period: TimeRange::default(), wanted: &Wanted::Nothing, deadline: None };
        let has_answered = asking.ask(&mut link, id, &listing, &mut |_, _| Ok(())).is_ok();
        ensure!(!has_answered, "the gateway {:?} is running", listing.name);
    }
    listing.state = GatewayState::Retired;
    listing.seen = listing.next_seen();
    roll::write(&mut link, id, &listing)?;
    Ok(listing.name)
}
