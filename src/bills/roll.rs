//! The list in Redis of every gateway that has kept a journal, and which of them a period's bill needs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use shard::wire::digest::{hex, sha256};

use super::extent::Extents;
use super::inventory::Inventory;
use super::link::Link;
use crate::records::report::period::TimeRange;

const ID_DIGITS: usize = 12;
const GATEWAYS_KEY: &str = "bills:gateways";
const PROCESSES_KEY: &str = "bills:processes";
/// Where every release keeps the leases of its running processes.
const LEASES_KEY: &str = "gateways";
const PROCESS_MEMORY_SECONDS: i64 = 24 * 3600;

/// By each gateway's id.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Roll(pub BTreeMap<String, Listing>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Listing {
    pub name: String,
    /// The id of its journal's folder.
    pub folder: String,
    pub state: GatewayState,
    /// When it last reported. Of two versions of a listing, the later one holds.
    pub seen: Timestamp,
    pub months: Extents,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GatewayState {
    /// Or killed, or cut off from Redis and still serving.
    #[default]
    Running,
    Stopped,
    /// The operator has given up its journal.
    Retired,
}

/// The same through restarts and upgrades, and for nobody else, even with the same name or on a shared folder.
pub fn gateway_id(folder: &str, name: &str) -> String {
    hex(&sha256(format!("{folder} {name}").as_bytes()))[..ID_DIGITS].to_owned()
}

impl Listing {
    /// The earliest `seen` with which a new version replaces this one.
    pub fn next_seen(&self) -> Timestamp {
        self.seen.checked_add(SignedDuration::from_millis(1)).unwrap_or(self.seen)
    }

    pub fn has_part_in(&self, period: TimeRange) -> bool {
        let had_ended = self.state != GatewayState::Running && period.from.is_some_and(|from| self.seen < from);
        !had_ended && (self.may_have_served_unseen(period) || self.months.has_any_in(period))
    }

    /// Whether `inventory` has all that this gateway is known to have written in `period`.
    pub fn is_held_by(&self, inventory: &Inventory, period: TimeRange) -> bool {
        if !self.months.are_held_by(inventory, &self.name, period) {
            return false;
        }
        if !self.may_have_served_unseen(period) {
            return true;
        }
        self.months.has_end_in(inventory).unwrap_or_else(|| inventory.has_folder(&self.folder))
    }

    fn may_have_served_unseen(&self, period: TimeRange) -> bool {
        self.state == GatewayState::Running && period.to.is_none_or(|to| self.seen < to)
    }
}

impl Roll {
    /// A listing that cannot be read stands for a gateway of which nothing is known, so no bill passes it over.
    pub fn read(link: &mut Link) -> Result<Self> {
        let key = link.key(GATEWAYS_KEY);
        let fields: BTreeMap<String, Vec<u8>> = link.redis.query(redis::cmd("HGETALL").arg(key))?;
        let mut roll = Self::default();
        for (id, text) in fields {
            roll.0.insert(id, serde_json::from_slice(&text).unwrap_or_default());
        }
        Ok(roll)
    }

    /// The gateways whose parts of `period` are in `inventory`.
    pub fn held_by(&self, inventory: &Inventory, period: TimeRange) -> BTreeSet<String> {
        let is_held = |listing: &Listing| listing.has_part_in(period) && listing.is_held_by(inventory, period);
        self.0.iter().filter(|(_, listing)| is_held(listing)).map(|(id, _)| id.clone()).collect()
    }
}

pub fn write(link: &mut Link, id: &str, listing: &Listing) -> Result<()> {
    let key = link.key(GATEWAYS_KEY);
    link.redis.query(redis::cmd("HSET").arg(key).arg(id).arg(serde_json::to_string(listing)?))
}

pub fn forget(link: &mut Link, id: &str) -> Result<()> {
    let key = link.key(GATEWAYS_KEY);
    link.redis.query(redis::cmd("HDEL").arg(key).arg(id))
}

/// Says that the process with this lease belongs to a gateway of the roll.
pub fn note_process(link: &mut Link, process: &str) -> Result<()> {
    let key = link.key(PROCESSES_KEY);
    let now = Timestamp::now().as_second();
    let mut commands = redis::pipe();
    commands.cmd("ZADD").arg(&key).arg(now).arg(process);
    commands.cmd("ZREMRANGEBYSCORE").arg(&key).arg("-inf").arg(now - PROCESS_MEMORY_SECONDS);
    commands.cmd("EXPIRE").arg(&key).arg(PROCESS_MEMORY_SECONDS);
    link.redis.query_all(&commands)
}

/// The running gateways that are not in the roll, since they keep no journal or are of a release without one.
pub fn count_unlisted(link: &mut Link) -> Result<usize> {
    let mut members = |name| {
        let key = link.key(name);
        link.redis.query::<BTreeSet<String>>(redis::cmd("ZRANGEBYSCORE").arg(key).arg("-inf").arg("+inf"))
    };
    let running = members(LEASES_KEY)?;
    let listed = members(PROCESSES_KEY)?;
    Ok(running.difference(&listed).count())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bills::extent::tests::in_november;
    use crate::records::report::period;

    #[test]
    fn a_bill_needs_whoever_served_in_its_period_or_may_have() {
        let needed_for = |state| {
            let listing = Listing {
                state,
                seen: period::instant("2026-11-30T23:00").unwrap(),
                months: in_november(),
                ..Listing::default()
            };
            ["2026-10", "2026-11", "2026-12"].map(|month| listing.has_part_in(period::month(month).unwrap()))
        };
        assert_eq!(needed_for(GatewayState::Running), [false, true, true]);
        assert_eq!(needed_for(GatewayState::Stopped), [false, true, false]);
        assert_eq!(needed_for(GatewayState::Retired), [false, true, false]);
        assert!(Listing::default().has_part_in(period::month("2026-09").unwrap()));
    }
}
