//! The other gateways, as `/status` lists them.

use std::collections::BTreeMap;
use std::time::Duration;

use scheduler::Time;
use scheduler::gossip::Neighbour;
use serde::Serialize;

use super::message::{Message, ProcessId};

/// A gateway that has been silent for this long is no longer listed.
const MEMORY: Duration = Duration::from_secs(3);
const MAX_GATEWAYS: usize = 1024;

#[derive(Default)]
pub struct Roster(BTreeMap<ProcessId, Sighting>);

struct Sighting {
    name: String,
    is_understood: bool,
    at: Time,
}

#[derive(Serialize)]
pub struct OtherGateway {
    /// During an upgrade, two processes have the same.
    pub name: String,
    /// False if this release cannot read its bulletins, so that its load counts as foreign.
    pub is_understood: bool,
    /// By our names for them.
    pub pools: BTreeMap<String, Neighbour>,
}

impl Roster {
    pub fn note(&mut self, message: &Message, is_understood: bool, now: Time) {
        if !self.0.contains_key(&message.process) {
            self.0.retain(|_, sighting| now < sighting.at + MEMORY);
            if self.0.len() >= MAX_GATEWAYS {
                return;
            }
        }
        self.0.insert(message.process, Sighting { name: message.name.clone(), is_understood, at: now });
    }

    pub fn describe<'a>(&self, pools: impl Iterator<Item = (&'a str, Vec<Neighbour>)>, now: Time) -> Vec<OtherGateway> {
        let mut gateways = BTreeMap::new();
        for (&process, Sighting { name, is_understood, at }) in &self.0 {
            if now < *at + MEMORY {
                let gateway =
                    OtherGateway { name: name.clone(), is_understood: *is_understood, pools: BTreeMap::new() };
                gateways.insert(process, gateway);
            }
        }
        for (pool, neighbours) in pools {
            for neighbour in neighbours {
                if let Some(gateway) = gateways.get_mut(&ProcessId::of(neighbour.sender)) {
                    gateway.pools.insert(pool.to_owned(), neighbour);
                }
            }
        }
        let mut listed = Vec::from_iter(gateways.into_values());
        listed.retain(|gateway| !gateway.pools.is_empty() || !gateway.is_understood);
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        listed
    }
}
