//! Keeps this gateway's listing in the roll up to date.
//!
//! A gateway that has gone cannot list itself again. So each keeps a copy of the whole roll beside its journal, and
//! puts back what Redis has lost.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};

use super::inventory::{self, Inventory};
use super::link::Link;
use super::roll::{self, GatewayState, Listing, Roll};

/// The number is the format's version.
const COPY_FILE: &str = ".gateways-1.json";
/// A gateway that comes or goes is saved at once.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// A gateway that has stopped is forgotten after this long.
const MEMORY: SignedDuration = SignedDuration::from_hours(24 * 800);

pub struct Presence {
    folder: PathBuf,
    name: String,
    /// The name of this process's lease.
    process: String,
    known: Roll,
    next_save: Instant,
}

impl Presence {
    pub fn new(folder: &Path, name: &str, process: &str) -> Self {
        let copy = std::fs::read(folder.join(COPY_FILE)).unwrap_or_default();
        Self {
            folder: folder.to_owned(),
            name: name.to_owned(),
            process: process.to_owned(),
            known: serde_json::from_slice(&copy).unwrap_or_default(),
            next_save: Instant::now(),
        }
    }

    /// Gives this gateway's id. That changes if its folder is wiped, so that what was lost is missed.
    pub fn report(&mut self, link: &mut Link, state: GatewayState) -> Result<String> {
        let states_before = self.states();
        self.reconcile(link)?;

        let folder = inventory::claim_folder(&self.folder).context("cannot give the journal an id")?;
        let id = roll::gateway_id(&folder, &self.name);
        let earliest = self.known.0.get(&id).map(Listing::next_seen).unwrap_or_default();
        let seen = Timestamp::now().max(earliest);
        let mut months = self.known.0.get(&id).map(|listing| listing.months.clone()).unwrap_or_default();
        months.update(&Inventory::of_folder(&self.folder)?, &self.name, &self.folder);
        let listing = Listing { name: self.name.clone(), folder, state, seen, months };
        roll::write(link, &id, &listing)?;
        roll::note_process(link, &self.process)?;
        self.known.0.insert(id.clone(), listing);

        if self.states() != states_before || Instant::now() >= self.next_save {
            self.save();
        }
        Ok(id)
    }

    /// Leaves Redis and this gateway each with the later version of every listing.
    fn reconcile(&mut self, link: &mut Link) -> Result<()> {
        let mut roll = Roll::read(link)?;
        for (id, known) in &self.known.0 {
            if roll.0.get(id).is_none_or(|listed| listed.seen < known.seen) {
                roll::write(link, id, known)?;
                roll.0.insert(id.clone(), known.clone());
            }
        }
        let now = Timestamp::now();
        let is_old =
            |listing: &Listing| listing.state != GatewayState::Running && now.duration_since(listing.seen) > MEMORY;
        for (id, _) in roll.0.extract_if(.., |_, listing| is_old(listing)) {
            roll::forget(link, &id)?;
        }
        self.known = roll;
        Ok(())
    }

    /// Each gateway with its state, and the number of months in which it has served.
    fn states(&self) -> Vec<(String, GatewayState, usize)> {
        self.known.0.iter().map(|(id, listing)| (id.clone(), listing.state, listing.months.month_count())).collect()
    }

    /// A full disk must not keep the gateway out of the roll, and the journal raises the alarm for it.
    fn save(&mut self) {
        self.next_save = Instant::now() + SAVE_INTERVAL;
        let text = serde_json::to_vec(&self.known).expect("a roll has only plain fields");
        if let Ok(draft) = inventory::draft_in(&self.folder, &text) {
            let _ = draft.persist(self.folder.join(COPY_FILE));
        }
    }
}
